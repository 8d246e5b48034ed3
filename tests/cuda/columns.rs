//! A column on a device gives what it gives on the host, and stays there.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, StructArray};
use arrow_device::{
    ArrowOptions, Column, CopyPolicy, DType, Device, DeviceArray, Error, Options, Order,
    PadOptions, Ragged, Side, Table, Tensor,
};
use arrow_schema::Field;
use fastrand::Rng;

use crate::common::arrays::{other_writers, through_c};
use crate::common::options::{call, lists, table};
use crate::common::random::{Sample, Value, options};
use crate::common::{arange, batch, extension};
use crate::{Driver, GPU, downloads, driver, outcome};

/// What a call may download, whatever the number of rows: its reports, and a few rows' offsets.
const FEW: u64 = 700;

/// An array on the GPU, which is still being uploaded and is sliced there.
fn upload(driver: &Driver, field: &Field, array: &ArrayRef, skip: usize) -> DeviceArray {
    let on_host = DeviceArray::from_arrow(field.clone(), array.clone()).unwrap();
    let there =
        on_host.to_device_with(GPU, &Options::new().stream(driver.stream_behind(2))).unwrap();
    if skip == 0 { through_c(there) } else { through_c(there).slice(skip..).unwrap() }
}

/// The same rows on the host and on the GPU, and how the calls on them have ended.
struct Twins<T> {
    sides: [T; 2],
    /// Whether the kernels can read every chunk.
    stays: bool,
    label: String,
}

impl<T> Twins<T> {
    /// Tells whether the call succeeded.
    fn agree(&self, name: &str, call: impl Fn(&T, Device) -> Result<Vec<Tensor>, Error>) -> bool {
        let outcomes = |results: Result<Vec<Tensor>, Error>, device| match results {
            Ok(results) => results.into_iter().map(|it| outcome(Ok(it), device)).collect(),
            Err(error) => vec![outcome(Err(error), device)],
        };
        let expected = outcomes(call(&self.sides[0], Device::Cpu), Device::Cpu);
        let (bytes, found) = downloads(|| call(&self.sides[1], GPU));
        assert_eq!(outcomes(found, GPU), expected, "{name}, {}", self.label);
        assert!(bytes <= FEW || !self.stays, "{name} downloaded {bytes} bytes, {}", self.label);
        expected[0].is_ok()
    }
}

fn stays(field: &Field) -> bool {
    let name = format!("{:?}", field.data_type());
    !["RunEnd", "Decimal", "indices"].iter().any(|word| name.contains(word))
}

fn twins(driver: &Driver, chunks: &[(Field, ArrayRef, usize)], label: String) -> Twins<Column> {
    let on_host = chunks.iter().map(|(field, array, skip)| {
        batch([(field.clone(), array.slice(*skip, array.len() - skip))])
    });
    let there: Vec<_> =
        chunks.iter().map(|(field, array, skip)| upload(driver, field, array, *skip)).collect();
    let on_host = Column::from_batches(&on_host.collect::<Vec<_>>(), "x").unwrap();
    let stays = chunks.iter().all(|(field, ..)| stays(field));
    Twins { sides: [on_host, Column::from_device_arrays(&there).unwrap()], stays, label }
}

/// Every 25th has thousands of rows, so that downloading even a bitmap would show.
fn sample(rng: &mut Rng, seed: u64, regular: Option<bool>) -> Sample {
    let mut sample = Sample::new(rng, regular);
    if seed.is_multiple_of(25) && sample.dims.len() < 3 {
        let nulls = vec![Value::Null; if rng.bool() { 3000 } else { 0 }];
        sample.rows =
            nulls.into_iter().chain(sample.rows.iter().cycle().take(7000).cloned()).collect();
    }
    sample
}

fn chunks(rng: &mut Rng, sample: &Sample) -> Vec<(Field, ArrayRef, usize)> {
    let mut borders: Vec<_> =
        (0..[0, 0, 1, 3][rng.usize(..4)]).map(|_| rng.usize(..=sample.rows.len())).collect();
    borders.extend([0, sample.rows.len()]);
    borders.sort_unstable();
    let chunk = |rows: &[usize]| {
        let (field, array) = sample.store(rng, &sample.rows[rows[0]..rows[1]], true);
        (field, array, rng.usize(..=3.min(rows[1] - rows[0])))
    };
    borders.windows(2).map(chunk).collect()
}

fn padding(rng: &mut Rng, axes: usize) -> PadOptions {
    let side = |rng: &mut Rng| if rng.bool() { Side::Left } else { Side::Right };
    let padding = match rng.u8(..5) {
        0 => PadOptions::new().length(rng.usize(..5)),
        1 => PadOptions::new().max_length(rng.usize(..4)).multiple_of(2),
        2 => PadOptions::new()
            .lengths(&(0..axes).map(|_| rng.bool().then(|| rng.usize(..4))).collect::<Vec<_>>()),
        _ => PadOptions::new(),
    };
    if rng.bool() { padding.side(side(rng)).truncate(side(rng)) } else { padding.side(side(rng)) }
}

/// Counts the views, the copies and the errors of `to_tensor`.
fn uniform_jobs(
    column: &Twins<Column>,
    rows: usize,
    options: &Options,
    rng: &mut Rng,
    ends: &mut [usize; 3],
) {
    let [view, any, _] =
        [CopyPolicy::Never, CopyPolicy::IfNeeded, CopyPolicy::Always].map(|policy| {
            column
                .agree("to_tensor", |it, _| Ok(vec![it.to_tensor(&options.clone().copy(policy))?]))
        });
    ends[usize::from(!view) + usize::from(!any)] += 1;
    column.agree("validity", |it, _| Ok(vec![it.validity(options)?]));

    // The bitmap is a result on the host, and what lies under it in a view is anything.
    let masked = [CopyPolicy::Never, CopyPolicy::IfNeeded, CopyPolicy::Always]
        .map(|it| options.clone().copy(it));
    for options in masked {
        let [(_, expected), (bytes, found)] =
            column.sides.each_ref().map(|it| downloads(|| it.to_masked(&options)));
        assert!(bytes <= FEW + rows as u64 / 8 || !column.stays, "{bytes} bytes, {}", column.label);
        let valid_rows = |result: Result<(Tensor, Option<arrow_buffer::NullBuffer>), Error>,
                          device| {
            let nulls = result.as_ref().ok().and_then(|it| it.1.clone());
            let (dtype, shape, bytes) = outcome(result.map(|it| it.0), device)?;
            let rows = bytes.chunks((bytes.len() / rows.max(1)).max(1)).enumerate();
            let valid = rows.filter(|(row, _)| nulls.as_ref().is_none_or(|it| it.is_valid(*row)));
            Ok::<_, String>((
                dtype,
                shape,
                valid.flat_map(|it| it.1.to_vec()).collect::<Vec<_>>(),
                nulls,
            ))
        };
        assert_eq!(valid_rows(found, GPU), valid_rows(expected, Device::Cpu), "{}", column.label);
    }

    let bound = rows as i64 + i64::from(rng.u8(..4) == 0);
    let indices: Vec<i64> = (0..2 * rng.usize(..=rows))
        .map(|_| rng.i64(-i64::from(bound > rows as i64)..bound.max(1)))
        .collect();
    column.agree("take", |it, _| Ok(vec![it.take(&indices, options)?]));
    let indices = Tensor::from_vec(indices.clone(), &[indices.len() / 2, 2]).unwrap();
    let narrow = Options::new().dtype([DType::I16, DType::I32, DType::I64][rng.usize(..3)]);
    column.agree("take_at", |it, device| {
        Ok(vec![it.take_at(&indices.to_device_with(device, &narrow)?.permute(&[1, 0])?, options)?])
    });
}

/// Tells whether the rows could be padded.
fn ragged_jobs(column: &Twins<Column>, axes: usize, options: &Options, rng: &mut Rng) -> bool {
    let padding = padding(rng, axes);
    let is_padded = column.agree(&format!("{padding:?}"), |it, _| {
        it.pad(&padding, options).map(|it| vec![it.0, it.1])
    });
    if axes == 1 {
        column.agree("unpad", |it, _| {
            let (values, mask) = it.pad(&padding, options)?;
            let (values, offsets, _) =
                Ragged::from_padded(&values, &mask, &Options::new())?.into_parts();
            Ok(vec![values, offsets])
        });
    }
    // Its offsets are a result on the host.
    let column = Twins { sides: column.sides.clone(), stays: false, label: column.label.clone() };
    column.agree("to_ragged", |it, device| {
        let (values, offsets, shapes) = it.to_ragged(options)?.into_parts();
        [values]
            .into_iter()
            .map(Ok)
            .chain([offsets].into_iter().chain(shapes).map(|it| it.to_device(device)))
            .collect()
    });
    is_padded
}

#[test]
fn a_random_column_gives_the_same_result_or_the_same_error() {
    let (driver, mut ends) = (driver(), [0; 3]);
    for seed in 0..700 {
        let rng = &mut Rng::with_seed(seed);
        let sample = sample(rng, seed, None);
        let chunks = chunks(rng, &sample);
        let rows = chunks.iter().map(|(_, array, skip)| array.len() - skip).sum();
        uniform_jobs(
            &twins(&driver, &chunks, format!("seed {seed}")),
            rows,
            &options(rng),
            rng,
            &mut ends,
        );
    }
    assert!(ends.iter().all(|&count| count > 40), "{ends:?}");
}

#[test]
fn random_ragged_rows_give_the_same_result_or_the_same_error() {
    let (driver, mut padded) = (driver(), 0);
    for seed in 0..400 {
        let rng = &mut Rng::with_seed(seed);
        let sample = sample(rng, seed, (seed % 4 > 0).then_some(true));
        let column = twins(&driver, &chunks(rng, &sample), format!("seed {seed}"));
        padded += usize::from(ragged_jobs(&column, 1, &options(rng), rng));
    }
    assert!((150..350).contains(&padded), "{padded}");
}

#[test]
fn a_random_table_gives_the_same_matrix_or_the_same_error() {
    let (driver, mut matrices) = (driver(), 0);
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (rows, width) = if seed.is_multiple_of(25) {
            (7000, 2)
        } else {
            (rng.usize(..300), [1, 3, 6, 20][rng.usize(..4)])
        };
        let mut samples: Vec<_> = std::iter::repeat_with(|| Sample::new(rng, Some(false)))
            .filter(|it| !it.rows.is_empty() && it.dims.len() < 3)
            .take(width)
            .collect();
        samples
            .iter_mut()
            .for_each(|it| it.rows = it.rows.iter().cycle().take(rows).cloned().collect());
        let border = rng.usize(..=rows);
        let batches = [0..border, border..rows].map(|rows| {
            let columns = samples.iter().enumerate().map(|(index, sample)| {
                let (field, array) = sample.store(rng, &sample.rows[rows.clone()], true);
                (field.with_name(format!("c{index}")), array)
            });
            let (name, wide) = (
                "wide",
                arange(&[rows.len(), 5, 8])
                    .permute(&[0, 1 + seed as usize % 2, 2 - seed as usize % 2])
                    .unwrap(),
            );
            let wide = (seed % 3 == 1)
                .then(|| wide.into_arrow_with(name, &ArrowOptions::new().permuted(true)).unwrap());
            let columns: Vec<_> = columns.chain(wide).collect();
            let (fields, arrays): (Vec<_>, _) = columns.into_iter().unzip();
            RecordBatch::try_new(Arc::new(arrow_schema::Schema::new(fields)), arrays).unwrap()
        });
        let there = batches.each_ref().map(|batch| {
            let field = Field::new_struct("", batch.schema().fields().clone(), false);
            upload(&driver, &field, &(Arc::new(StructArray::from(batch.clone())) as _), 0)
        });
        let table = Twins {
            sides: [
                Table::from_batches(&batches).unwrap(),
                Table::from_device_arrays(&there).unwrap(),
            ],
            stays: batches.iter().all(|batch| batch.schema().fields().iter().all(|it| stays(it)))
                && width < 6,
            label: format!("seed {seed}"),
        };
        let options =
            Options::new().dtype([DType::F32, DType::F64, DType::F16, DType::I8][rng.usize(..4)]);
        let options = if rng.u8(..4) > 0 { options.fill(1) } else { options };
        for order in [Order::RowMajor, Order::ColumnMajor] {
            matrices += usize::from(
                table.agree("to_matrix", |it, _| Ok(vec![it.to_matrix(order, &options)?])),
            );
        }
        table.agree("write_matrix", |it, device| {
            let model = it.to_matrix(Order::RowMajor, &options.clone().fill(1))?;
            let shape = [model.shape()[0], 2 * model.shape()[1]];
            let mut out =
                Tensor::zeros(&shape, model.dtype(), device)?.slice(0, .., -1)?.slice(1, .., 2)?;
            it.write_matrix(&mut out, &options).map(|()| vec![out])
        });
    }
    assert!((100..350).contains(&matrices), "{matrices}");
}

#[test]
fn a_decimal_column_is_the_only_one_of_its_table_to_be_downloaded() {
    let driver = driver();
    let cents = arrow_array::Decimal128Array::from_iter_values(0..1000)
        .with_precision_and_scale(9, 2)
        .unwrap();
    let wide = arange(&[1000, 64]).into_arrow("x").unwrap().1;
    let on_host =
        RecordBatch::try_from_iter([("x", wide), ("price", Arc::new(cents) as _)]).unwrap();
    let there = DeviceArray::from_record_batch(on_host.clone())
        .unwrap()
        .to_device_with(GPU, &Options::new().stream(driver.busy_stream()))
        .unwrap();
    let matrix = |table: Table| table.to_matrix(Order::RowMajor, &Options::new().dtype(DType::F32));
    let (bytes, found) = downloads(|| matrix(Table::from_device_arrays(&[there]).unwrap()));
    assert_eq!(outcome(found, GPU), outcome(matrix(on_host.into()), Device::Cpu));
    assert!(bytes <= 16_000 + FEW, "{bytes}");
}

#[test]
fn other_writers_columns_give_the_same_result() {
    let (driver, mut ends) = (driver(), [0; 3]);
    for (number, (batch, options)) in other_writers().into_iter().enumerate() {
        let (field, rng) = (batch.schema_ref().field(0), &mut Rng::with_seed(number as u64));
        for count in [1, 2] {
            let column = twins(
                &driver,
                &vec![(field.clone(), batch.column(0).clone(), 1); count],
                format!("writer {number}"),
            );
            let reshaped = options.clone().row_shape(&[Some(2), None]);
            for options in [
                options.clone(),
                options.clone().dtype(DType::F16),
                reshaped,
                options.clone().row_shape(&[None, Some(2)]),
            ] {
                uniform_jobs(&column, 3 * count, &options, rng, &mut ends);
                (1..=3).for_each(|axes| _ = ragged_jobs(&column, axes, &options, rng));
            }
        }
    }
    assert!(ends[0] >= 9 && ends[1] >= 20, "{ends:?}");
}

#[test]
fn tensors_of_any_shape_are_padded_alike() {
    let (driver, mut padded) = (driver(), 0);
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let (rows, rank, is_uniform) = (rng.usize(1..9), rng.usize(1..4), seed % 4 == 0);
        let shapes: Vec<i32> = (0..rows * rank)
            .map(|index| if is_uniform { 1 + (index % rank) as i32 } else { rng.i32(0..5) })
            .collect();
        let ends = shapes.chunks(rank).scan(0, |end, shape| {
            *end += shape.iter().product::<i32>();
            Some(*end)
        });
        let offsets: Vec<i32> = [0].into_iter().chain(ends).collect();
        let lists = Ragged::new(arange(&[offsets[rows] as usize]), offsets.into()).unwrap();
        let (_, array) = lists
            .with_shapes(Tensor::from_vec(shapes, &[rows, rank]).unwrap())
            .unwrap()
            .into_arrow("x")
            .unwrap();
        let nulls = (seed % 3 == 0).then(|| (0..rows).map(|_| rng.u8(..3) > 0).collect());
        let array =
            arrow_array::make_array(array.to_data().into_builder().nulls(nulls).build().unwrap());
        let mut axes: Vec<usize> = (0..rank).collect();
        rng.shuffle(&mut axes);
        let field = extension(
            &array,
            "arrow.variable_shape_tensor",
            &format!(r#"{{"permutation": {axes:?}}}"#),
        );
        let column = twins(&driver, &[(field.with_name("x"), array, 0)], format!("seed {seed}"));
        padded += usize::from(ragged_jobs(&column, rank, &options(rng), rng));
        uniform_jobs(&column, rows, &options(rng), rng, &mut [0; 3]);
    }
    assert!(padded > 60, "{padded}");
}

#[test]
fn two_devices_and_the_host_may_each_have_chunks() {
    let _driver = driver();
    let chunk = |device| {
        DeviceArray::from_arrow(Field::new("x", lists(true).data_type().clone(), true), lists(true))
            .unwrap()
            .to_device(device)
            .unwrap()
    };
    let tensor = |devices: [Device; 4]| {
        Column::from_device_arrays(&devices.map(chunk))?.to_tensor(&Options::new().fill(7))
    };
    let mixed = tensor([Device::Cpu, GPU, Device::CudaPinned, Device::Cuda(1)]);
    assert_eq!(outcome(mixed, GPU), outcome(tensor([Device::Cpu; 4]), Device::Cpu));
}

/// A call that uses the options' stream notices that this one is of a third party's device.
#[test]
fn two_devices_tell_which_calls_use_a_stream() {
    let _driver = driver();
    let elsewhere = arrow_device::cuda::context(1).unwrap().new_stream().unwrap();
    let options = Options::new().stream(elsewhere).copy(CopyPolicy::Always);
    for (name, _, stated) in table().into_iter().filter(|cell| cell.1 == "stream") {
        let found = match call(name, &options, &lists(false), GPU) {
            Err(error) if error.to_string().starts_with("a stream of cuda:1") => "honours",
            outcome => outcome.map(|_| "no use").unwrap(),
        };
        assert_eq!(found, stated, "{name}");
    }
}
