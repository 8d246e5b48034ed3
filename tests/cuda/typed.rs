//! The typed kernels give the host's bits and errors, at every border of their tiles.

use std::sync::Arc;

use arrow_array::{ArrayRef, BooleanArray, LargeListArray, ListArray, RecordBatch, make_array};
use arrow_buffer::{NullBuffer, OffsetBuffer};
use arrow_device::{
    Column, CopyPolicy, DType, Device, DeviceArray, Error, Options, Order, PadOptions, Side, Table,
    Tensor,
};
use arrow_schema::Field;
use fastrand::Rng;

use crate::common::batch;
use crate::kernels::{flat, hard_values};
use crate::{GPU, driver, is_real, outcome, stand_in};

const TYPES: [DType; 7] =
    [DType::U8, DType::I32, DType::I64, DType::F16, DType::BF16, DType::F32, DType::F64];

/// The call gives the same on both sides, and a success needs no kernel but those whose names start so.
fn agree(
    kernel: &std::ffi::CStr,
    label: &str,
    call: impl Fn(Device) -> Result<Tensor, Error>,
) -> bool {
    let counts = || if is_real() { [0; 2] } else { [kernel, c"kernel "].map(stand_in::count) };
    let (before, found, after) = (counts(), call(GPU), counts());
    let expected = outcome(call(Device::Cpu), Device::Cpu);
    assert!(outcome(found, GPU) == expected, "{label}: {:?}", expected.map(|it| it.1));
    let [own, all] = [0, 1].map(|it| after[it] - before[it]);
    assert!(
        is_real() || (own > 0 && (own == all || expected.is_err())),
        "{label}: {own} of {all} launches"
    );
    expected.is_ok()
}

fn small_numbers(rng: &mut Rng, len: usize, dtype: DType) -> Tensor {
    let bytes = Tensor::from(Vec::from_iter((0..len).map(|_| rng.u8(..))));
    bytes.contiguous_with(&Options::new().dtype(dtype)).unwrap()
}

fn with_nulls(array: ArrayRef, valid: impl Iterator<Item = bool>) -> ArrayRef {
    make_array(
        array.to_data().into_builder().nulls(Some(NullBuffer::from_iter(valid))).build().unwrap(),
    )
}

/// The rows after the first `skip`, which are sliced on the device.
fn on(device: Device, batch: &RecordBatch, skip: usize) -> DeviceArray {
    DeviceArray::from_record_batch(batch.clone())
        .unwrap()
        .to_device(device)
        .unwrap()
        .slice(skip..)
        .unwrap()
}

fn column(device: Device, batch: &RecordBatch, skip: usize) -> Column {
    Column::from_device_arrays(&[on(device, batch, skip).column("x").unwrap()]).unwrap()
}

#[test]
fn each_cast_is_the_hosts_in_whole_vectors_and_in_a_matrix() {
    let _driver = driver();
    for (from, to) in TYPES.iter().flat_map(|&from| TYPES.map(|to| (from, to))) {
        let (options, label) =
            (Options::new().dtype(to).copy(CopyPolicy::Always), format!("{from} to {to}"));
        let cast = |bytes: &[u8], device| flat(bytes, 0, from, device).contiguous_with(&options);
        let matrix = |bytes: &[u8], device| {
            let column = |name| flat(bytes, 0, from, Device::Cpu).into_arrow(name).unwrap();
            Table::from_device_arrays(&[on(device, &batch(["a", "b"].map(column)), 0)])?
                .to_matrix(Order::RowMajor, &options)
        };
        let (fit, misfit): (Vec<_>, Vec<_>) =
            hard_values(from).into_iter().partition(|it| cast(it, Device::Cpu).is_ok());
        // Each thread gets one vector of them and then zeros, so that few unusual numbers send others the slow way.
        let mut apart = vec![0; 16384 + 3 * from.size()];
        for values in fit.chunks(4096 / from.size().max(to.size())) {
            apart[..values.len() * from.size()].copy_from_slice(&values.concat());
            // The driver makes a plain copy.
            assert!(from == to || agree(c"kernel cast_", &label, |device| cast(&apart, device)));
        }
        assert!(agree(c"kernel join_", &label, |device| matrix(&fit.concat(), device)));
        for value in misfit.iter().step_by(misfit.len() / 6 + 1) {
            apart[..from.size()].copy_from_slice(value);
            assert!(!agree(c"kernel cast_", &label, |device| cast(&apart[..16384], device)));
            assert!(!agree(c"kernel join_", &label, |device| matrix(&apart[..2048], device)));
        }
    }
}

#[test]
fn a_cast_of_any_length_ends_where_its_tensor_does() {
    let (_driver, rng) = (driver(), &mut Rng::with_seed(0));
    for len in [2, 3, 4, 5, 1023, 3072, 3073, 3077, 4095, 4096, 4097, 8191] {
        let (values, options) =
            (small_numbers(rng, len, DType::F32), Options::new().dtype(DType::F16));
        assert!(agree(c"kernel cast_", &len.to_string(), |device| values
            .to_device(device)?
            .contiguous_with(&options)));
    }
}

#[test]
fn columns_of_any_types_nulls_and_slices_become_the_hosts_matrix() {
    let (_driver, mut errors) = (driver(), 0);
    for seed in 0..120 {
        let rng = &mut Rng::with_seed(seed);
        let width = [2, 3, 17, 33, 64, 65, 130][rng.usize(..7)];
        let (rows, skip) = ([1, 31, 97, 128, 129, 8300 / width][rng.usize(..6)], rng.usize(..11));
        let has_nulls = rng.bool();
        let columns = Vec::from_iter((0..width).map(|index| {
            let (name, dtype) = (index.to_string(), rng.choice(TYPES).unwrap());
            let (field, array) = match rng.u8(..8) {
                0 => (
                    Field::new(name, arrow_schema::DataType::Boolean, true),
                    Arc::new(BooleanArray::from_iter((0..rows + skip).map(|_| Some(rng.bool()))))
                        as _,
                ),
                _ => small_numbers(rng, rows + skip, dtype)
                    .into_arrow(&name)
                    .map(|it| (it.0, it.1))
                    .unwrap(),
            };
            let array = if has_nulls && rng.bool() {
                with_nulls(array, (0..rows + skip).map(|_| rng.u8(..4) > 0))
            } else {
                array
            };
            (field.with_nullable(true), array)
        }));
        let (columns, options) = (batch(columns), Options::new().dtype(rng.choice(TYPES).unwrap()));
        let options = if rng.u8(..4) > 0 { options.fill(7) } else { options };
        let matrix = |device| {
            Table::from_device_arrays(&[on(device, &columns, skip)])?
                .to_matrix(Order::RowMajor, &options)
        };
        errors += usize::from(!agree(c"kernel join_", &format!("seed {seed}"), matrix));
    }
    assert!((5..40).contains(&errors), "{errors}");
}

#[test]
fn a_number_under_a_null_need_not_fit() {
    let _driver = driver();
    let (field, array) =
        Tensor::from(Vec::from_iter((0..300).map(|it| if it % 7 == 0 { 1e300 } else { 1.0 })))
            .into_arrow("x")
            .unwrap();
    let rows =
        batch([(field.with_nullable(true), with_nulls(array, (0..300).map(|it| it % 7 > 0)))]);
    assert!(agree(c"kernel join_", "", |device| column(device, &rows, 3)
        .to_tensor(&Options::new().dtype(DType::F32).fill(2))));
}

#[test]
fn any_matrix_is_transposed() {
    let (_driver, rng) = (driver(), &mut Rng::with_seed(0));
    for dtype in [DType::U8, DType::I16, DType::F32, DType::F64] {
        for [rows, width] in
            [[65, 2], [4200, 3], [129, 48], [130, 65], [257, 131], [3, 500], [32, 130]]
        {
            let matrix =
                small_numbers(rng, rows * (width + 1), dtype).reshape(&[rows, width + 1]).unwrap();
            let kernel = if rows < 64 { c"kernel join_" } else { c"kernel split_" };
            let transposed =
                |device| matrix.to_device(device)?.slice(1, 1.., 1)?.permute(&[1, 0])?.contiguous();
            assert!(agree(kernel, &format!("{rows} x {width} of {dtype}"), transposed));
        }
    }
}

#[test]
fn rows_of_any_size_are_taken() {
    let (_driver, rng) = (driver(), &mut Rng::with_seed(0));
    for (width, count, skip) in [1, 2, 3, 4, 8, 12, 16, 48, 1200]
        .into_iter()
        .zip([1025, 1, 700, 1024, 5].into_iter().cycle())
        .flat_map(|it| [0, 1].map(|skip| (it.0, it.1, skip)))
    {
        let rows = batch([small_numbers(rng, (9 + skip) * width, DType::U8)
            .reshape(&[9 + skip, width])
            .unwrap()
            .into_arrow("x")
            .unwrap()]);
        let (mut picks, label) =
            (Vec::from_iter((0..count).map(|_| rng.usize(..9))), format!("{count} of {width}"));
        assert!(agree(c"kernel take_", &label, |device| column(device, &rows, skip)
            .take(&picks, &Options::new())));
        for (last, dtype) in [8, 9, -1, i32::MAX.into()]
            .into_iter()
            .flat_map(|it: i64| [(it, DType::I32), (it, DType::I64)])
        {
            picks[count - 1] = last as usize;
            let indices = Tensor::from(Vec::from_iter(picks.iter().map(|&it| it as i64)))
                .contiguous_with(&Options::new().dtype(dtype))
                .unwrap();
            let take = |device| {
                column(device, &rows, skip).take_at(&indices.to_device(device)?, &Options::new())
            };
            assert_eq!(agree(c"kernel take_", &label, take), last == 8);
        }
    }
}

#[test]
fn lists_are_padded_and_masked_in_one_launch() {
    let (_driver, mut errors) = (driver(), 0);
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let (rows, skip, room) =
            (rng.usize(1..90), rng.usize(..10), [1, 3, 16, 100][rng.usize(..4)]);
        let longest = room + rng.usize(..2) * 4;
        let lengths = Vec::from_iter((0..rows + skip).map(|_| rng.usize(..=longest)));
        let (dtype, nulls) = (
            rng.choice(TYPES).unwrap(),
            rng.bool().then(|| NullBuffer::from_iter(lengths.iter().map(|_| rng.u8(..4) > 0))),
        );
        let (item, values) =
            small_numbers(rng, lengths.iter().sum(), dtype).into_arrow("item").unwrap();
        let lists: ArrayRef = match rng.bool() {
            true => Arc::new(ListArray::new(
                item.into(),
                OffsetBuffer::from_lengths(lengths),
                values,
                nulls,
            )),
            false => Arc::new(LargeListArray::new(
                item.into(),
                OffsetBuffer::from_lengths(lengths),
                values,
                nulls,
            )),
        };
        let (lists, sides) = (
            batch([(Field::new("x", lists.data_type().clone(), true), lists)]),
            [Side::Left, Side::Right],
        );
        let padding = PadOptions::new().length(room).side(rng.choice(sides).unwrap());
        let padding =
            if rng.u8(..3) > 0 { padding.truncate(rng.choice(sides).unwrap()) } else { padding };
        let options = Options::new().fill(5).dtype(if dtype == DType::I32 && rng.bool() {
            DType::I64
        } else {
            dtype
        });
        let (pad, label) =
            (|device| column(device, &lists, skip).pad(&padding, &options), format!("seed {seed}"));
        errors += usize::from(!agree(c"kernel pad_", &label, |device| Ok(pad(device)?.0)));
        agree(c"kernel pad_", &label, |device| Ok(pad(device)?.1));
    }
    assert!((5..50).contains(&errors), "{errors}");
}

#[test]
fn a_padded_length_that_overflows_is_the_hosts_error() {
    let _driver = driver();
    let (item, values) = Tensor::from(vec![1, 2, 3, 4]).into_arrow("item").unwrap();
    let lists: ArrayRef =
        Arc::new(ListArray::new(item.into(), OffsetBuffer::from_lengths([1; 4]), values, None));
    let lists = batch([(Field::new("x", lists.data_type().clone(), true), lists)]);
    let [found, expected] = [GPU, Device::Cpu].map(|device| {
        let padded =
            column(device, &lists, 0).pad(&PadOptions::new().length(1 << 62), &Options::new());
        padded.unwrap_err().to_string()
    });
    assert_eq!(found, expected);
}
