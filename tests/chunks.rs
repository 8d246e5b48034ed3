//! Data that arrives in pieces has one row type, however it is cut and stored.

mod common;

use std::sync::Arc;

use arrow_array::types::{Float32Type, Int32Type};
use arrow_array::*;
use arrow_buffer::OffsetBuffer;
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{
    ArrowOptions, Column, ColumnKind, DType, Device, DeviceArray, DeviceStream, Error, Options,
    Order, PadOptions, RowType, Table, Tensor,
};
use arrow_schema::{DataType, Field};
use common::random::{Sample, Value};
use common::{arange, batch, extension, fixed_list, floats};
use fastrand::Rng;

type Found = Vec<(Vec<usize>, Vec<f64>)>;

fn stream(batches: &[RecordBatch], options: LoaderOptions) -> Result<Loader, Error> {
    let reader = RecordBatchIterator::new(
        Vec::from_iter(batches.iter().cloned().map(Ok)),
        batches[0].schema(),
    );
    Ok(Loader::from_reader(reader, options)?)
}

/// The shape and values of `x` in each batch.
fn epoch(loader: Result<Loader, Error>) -> Result<Found, Error> {
    let batches = loader?.epoch(0)?;
    batches
        .map(|batch| batch.map(|batch| (batch["x"].shape().to_vec(), floats(&batch["x"]))))
        .collect()
}

fn named(array: impl Array + 'static) -> RecordBatch {
    RecordBatch::try_from_iter([("x", Arc::new(array) as ArrayRef)]).unwrap()
}

fn lists(rows: &[Option<&[i32]>]) -> RecordBatch {
    let rows = rows.iter().map(|row| row.map(|row| row.iter().copied().map(Some)));
    named(ListArray::from_iter_primitive::<Int32Type, _, _>(rows))
}

fn nest(values: ArrayRef, lengths: impl IntoIterator<Item = usize>) -> ListArray {
    let item = Field::new_list_field(values.data_type().clone(), true);
    ListArray::new(item.into(), OffsetBuffer::from_lengths(lengths), values, None)
}

/// The rows in random chunks, each in a layout of its own. Runs of null rows become chunks of their
/// own, and empty chunks come anywhere.
fn cut(sample: &Sample, rng: &mut Rng) -> Vec<RecordBatch> {
    let (mut parts, apart): (Vec<&[Value]>, _) = (vec![&[]; rng.usize(..2)], rng.bool());
    let mut together = |a: &Value, b: &Value| {
        rng.u8(..4) > 0 && !(apart && (a == &Value::Null) != (b == &Value::Null))
    };
    parts.extend(sample.rows.chunk_by(&mut together));
    parts.push(&[]);
    parts.insert(rng.usize(..parts.len()), &[]);
    let mut store = |rows: &[Value]| {
        let is_untyped = rows.iter().all(|row| row == &Value::Null) && rng.u8(..4) == 0;
        if is_untyped {
            named(NullArray::new(rows.len()))
        } else {
            batch([sample.store(rng, rows, false)])
        }
    };
    let mut batches: Vec<_> = parts.into_iter().map(&mut store).collect();
    // Something has to say what the type is, before the first row that is yielded.
    if sample.rows.iter().all(|row| row == &Value::Null) {
        batches.insert(0, batch([sample.store(rng, &[], false)]));
    }
    batches
}

#[test]
fn any_cut_of_a_column_gives_the_same_batches() {
    for seed in 0..600 {
        let rng = &mut Rng::with_seed(seed);
        let (padded, batch_size) = (seed % 3 == 0, rng.usize(1..7));
        let mut sample = Sample::new(rng, Some(padded));
        sample.rows.splice(..0, vec![Value::Null; [0, 0, 7][rng.usize(..3)]]);
        sample.rows.extend(vec![Value::Null; [0, 3][rng.usize(..2)]]);
        let mut shape = sample.shape();
        let output = if padded {
            shape[0] = 3;
            Output::padded("x", PadOptions::new().length(3))
        } else {
            Output::column("x")
        };
        let plain =
            LoaderOptions::new(batch_size).prefetch(0).output(output.dtype(DType::F64).fill(-1));
        let expected = |rows: &[Value]| {
            let values = rows.iter().flat_map(|row| row.flatten(&shape, -1.0)).collect();
            ([&[rows.len()], &shape[..]].concat(), values)
        };
        let in_order: Found = sample.rows.chunks(batch_size).map(expected).collect();
        let (shuffled, mut orders) =
            (plain.clone().shuffle(true).seed(seed).window(64), Vec::new());
        for _ in 0..3 {
            let batches = cut(&sample, rng);
            let table = || Table::from_batches(&batches).unwrap();
            assert_eq!(epoch(stream(&batches, plain.clone())).unwrap(), in_order, "seed {seed}");
            assert_eq!(
                epoch(Loader::from_table(table(), plain.clone())).unwrap(),
                in_order,
                "seed {seed}"
            );
            orders.push(epoch(stream(&batches, shuffled.clone())).unwrap());

            let (column, options) = (
                Column::from_batches(&batches, "x").unwrap(),
                Options::new().dtype(DType::F64).fill(-1),
            );
            let whole = match padded {
                true => column.pad(&PadOptions::new().length(3), &options).unwrap().0,
                false => column.to_tensor(&options).unwrap(),
            };
            assert_eq!(
                (whole.shape().to_vec(), floats(&whole)),
                expected(&sample.rows),
                "seed {seed}"
            );
            for order in [Order::RowMajor, Order::ColumnMajor].into_iter().filter(|_| !padded) {
                assert_eq!(floats(&table().to_matrix(order, &options).unwrap()), floats(&whole));
            }
        }
        assert!(orders[0] == orders[1] && orders[1] == orders[2], "seed {seed}");
    }
}

#[test]
fn a_stream_reads_one_window_ahead_and_then_asks_for_the_shape() {
    let batches =
        [lists(&[None, None]), lists(&[None, None]), lists(&[Some(&[1, 2]), Some(&[3, 4])])];
    let options =
        |window, output: Output| LoaderOptions::new(2).window(window).output(output.fill(0));
    let expected =
        [vec![0.0; 4], vec![0.0; 4], vec![1.0, 2.0, 3.0, 4.0]].map(|values| (vec![2, 2], values));
    assert_eq!(epoch(stream(&batches, options(4, Output::column("x")))).unwrap(), expected);
    assert_error!(epoch(stream(&batches, options(2, Output::column("x")))), Error::InvalidArgument { reason, .. } if reason.contains("`shape`"));
    assert_eq!(
        epoch(stream(&batches, options(2, Output::column("x").row_shape(&[2])))).unwrap(),
        expected
    );

    let empty_first = [lists(&[Some(&[]), Some(&[])]), batches[2].clone()];
    assert_error!(
        epoch(stream(&empty_first, options(4, Output::column("x")))),
        Error::Ragged { row: 2, .. }
    );
}

#[test]
fn a_padded_stream_keeps_its_items_shape_through_empty_rows() {
    let points = |lengths: [usize; 4]| {
        let items = vec![Some([Some(1.0); 4]); lengths.iter().sum()];
        named(nest(Arc::new(ListArray::from_iter_primitive::<Float32Type, _, _>(items)), lengths))
    };
    let (some, none) = (points([1, 3, 0, 2]), points([0; 4]));
    for batches in [[some.clone(), none.clone(), some.clone()], [none.clone(), some, none]] {
        let options =
            LoaderOptions::new(4).output(Output::padded("x", PadOptions::new().length(3)));
        let found = epoch(stream(&batches, options)).unwrap();
        assert_eq!(Vec::from_iter(found.into_iter().map(|batch| batch.0)), [[4, 3, 4]; 3]);
    }
}

#[test]
fn columns_may_come_in_another_order() {
    let [a, b] = [("a", 1), ("b", 2)]
        .map(|(name, value)| Tensor::from(vec![value]).into_arrow(name).unwrap());
    let batches = [batch([a.clone(), b.clone()]), batch([b, a.clone()])];
    let matrix = Table::from_batches(&batches).unwrap().to_matrix(Order::RowMajor, &Options::new());
    assert_eq!(floats(&matrix.unwrap()), [1.0, 2.0, 1.0, 2.0]);
    let options = LoaderOptions::new(2).output(Output::matrix("x", ["a", "b"]));
    assert_eq!(epoch(stream(&batches, options.clone())).unwrap()[0].1, [1.0, 2.0, 1.0, 2.0]);
    let lacking = epoch(stream(&[batches[0].clone(), batch([a])], options));
    assert!(lacking.unwrap_err().to_string().starts_with("in batch 1, there is no column \"b\""));
}

#[test]
fn another_element_type_needs_a_stated_dtype_and_another_unit_is_refused() {
    let batches = [named(Int64Array::from(vec![1, 2])), named(Float64Array::from(vec![1.5, 2.0]))];
    let (column, table) =
        (Column::from_batches(&batches, "x").unwrap(), Table::from_batches(&batches).unwrap());
    let text = column.to_tensor(&Options::new()).unwrap_err().to_string();
    assert!(
        ["\"x\"", "batch 1", "Int64", "Float64", "`dtype`"].iter().all(|part| text.contains(part)),
        "{text}"
    );
    assert_error!(table.to_matrix(Order::RowMajor, &Options::new()), Error::MalformedColumn { .. });
    let mut loaded = stream(&batches, LoaderOptions::new(2)).unwrap().epoch(0).unwrap();
    assert_eq!(floats(&loaded.next().unwrap().unwrap()["x"]), [1.0, 2.0]);
    assert_error!(loaded.next().unwrap(), Error::MalformedColumn { .. });

    let stated = Options::new().dtype(DType::F32);
    assert_eq!(floats(&column.to_tensor(&stated).unwrap()), [1.0, 2.0, 1.5, 2.0]);
    assert_eq!(floats(&column.take(&[2, 0], &stated).unwrap()), [1.5, 1.0]);
    assert_eq!(floats(&table.to_matrix(Order::RowMajor, &stated).unwrap()), [1.0, 2.0, 1.5, 2.0]);
    assert_eq!(floats(&column.validity(&Options::new()).unwrap()), [1.0; 4]);
    assert_error!(column.to_tensor(&Options::new().dtype(DType::I64)), Error::Cast { row: 2, .. });

    let times = [
        named(TimestampSecondArray::from(vec![1])),
        named(TimestampMillisecondArray::from(vec![1])),
    ];
    assert_error!(Column::from_batches(&times, "x"), Error::MalformedColumn { reason, .. } if reason.contains("one unit"));
}

#[test]
fn tensors_of_another_shape_or_permutation_are_refused() {
    let flat = fixed_list(arange(&[36]).into_arrow("").unwrap().1, 36);
    let tensors =
        |json: &str| batch([(extension(&flat, "arrow.fixed_shape_tensor", json), flat.clone())]);
    let first = tensors(r#"{"shape":[6,6],"dim_names":["h","w"]}"#);
    for other in [
        r#"{"shape":[4,9]}"#,
        r#"{"shape":[36]}"#,
        r#"{"shape":[6,6],"permutation":[1,0]}"#,
        r#"{"shape":[6,6],"dim_names":["w","h"]}"#,
    ] {
        let batches = [first.clone(), tensors(other)];
        assert_error!(Column::from_batches(&batches, "x"), Error::MalformedColumn { .. });
        assert_error!(Table::from_batches(&batches), Error::MalformedColumn { .. });
        assert_error!(
            epoch(stream(&batches, LoaderOptions::new(1))),
            Error::MalformedColumn { .. }
        );
        let reader = RecordBatchIterator::new(batches.map(Ok), first.schema());
        let arrays: Result<Vec<DeviceArray>, _> =
            DeviceStream::from_reader(reader, Device::Cpu).collect();
        assert_error!(arrays, Error::MalformedColumn { .. });
    }
    let lists =
        arange(&[1, 6, 6]).into_arrow_with("x", &ArrowOptions::new().kind(ColumnKind::List));
    let column = Column::from_batches(&[first, batch([lists.unwrap()])], "x").unwrap();
    assert_eq!(
        floats(&column.to_tensor(&Options::new()).unwrap()),
        floats(&arange(&[36])).repeat(2)
    );
}

#[test]
fn a_row_type_goes_to_a_field_and_back() {
    for (dtype, shape) in [(DType::F32, &[][..]), (DType::BF16, &[3]), (DType::Bool, &[2, 0, 5])] {
        let row = RowType::new(dtype, shape).unwrap();
        for options in
            [ArrowOptions::new(), ArrowOptions::new().kind(ColumnKind::FixedSizeList).bool8(true)]
        {
            let field = row.to_field("y", &options).unwrap();
            let tensor = Tensor::zeros(&[&[2], shape].concat(), dtype, Device::Cpu).unwrap();
            assert_eq!(field, tensor.into_arrow_with("y", &options).unwrap().0);
            assert_eq!(RowType::of(&field).unwrap(), row);
        }
    }
    let turned =
        arange(&[1, 2, 3]).with_dim_names(["", "h", "w"]).unwrap().permute(&[0, 2, 1]).unwrap();
    let [kept, copied] = [true, false].map(|permuted| ArrowOptions::new().permuted(permuted));
    let row = RowType::of(&turned.clone().into_arrow_with("y", &kept).unwrap().0).unwrap();
    assert_eq!(row.shape(), [Some(3), Some(2)]);
    for options in [kept, copied] {
        assert_eq!(
            row.to_field("y", &options).unwrap(),
            turned.clone().into_arrow_with("y", &options).unwrap().0
        );
    }
    let tokens = Field::new("y", DataType::new_list(DataType::Int32, true), true);
    assert_eq!(RowType::of(&tokens).unwrap().to_field("y", &ArrowOptions::new()).unwrap(), tokens);
    assert_error!(
        RowType::of(&Field::new("y", DataType::Utf8, true)),
        Error::UnsupportedType { .. }
    );
    assert_error!(RowType::new(DType::U8, &[1; 64]), Error::Limit { .. });
}

#[test]
fn a_stated_shape_is_checked_against_the_field_and_the_rows() {
    let column = |batch: RecordBatch| Column::from_batches(&[batch], "x").unwrap();
    let shaped = |shape: &[Option<usize>]| Options::new().row_shape(shape);
    let flat = column(lists(&[Some(&[0, 1, 2, 3]), Some(&[4, 5, 6, 7])]));
    for stated in [[Some(2), Some(2)], [None, Some(2)], [Some(2), None]] {
        let tensor = flat.to_tensor(&shaped(&stated)).unwrap();
        assert_eq!((tensor.shape(), floats(&tensor)), (&[2, 2, 2][..], floats(&arange(&[8]))));
    }
    assert_error!(flat.to_tensor(&shaped(&[Some(3)])), Error::Ragged { row: 0, .. });
    assert_error!(flat.to_tensor(&shaped(&[None, Some(3)])), Error::MalformedColumn { .. });
    assert_error!(flat.to_tensor(&shaped(&[None, None])), Error::InvalidArgument { .. });
    let tensors = column(batch([arange(&[1, 2, 3]).into_arrow("x").unwrap()]));
    assert_eq!(tensors.to_tensor(&shaped(&[None, Some(3)])).unwrap().shape(), [1, 2, 3]);
    for stated in [&[Some(3), Some(2)][..], &[Some(6)]] {
        assert_error!(tensors.to_tensor(&shaped(stated)), Error::InvalidArgument { .. });
    }

    let (points, pairs) = (
        column(lists(&[Some(&[9]), Some(&[1, 2]), Some(&[3, 4, 5, 6])]).slice(1, 2)),
        shaped(&[None, Some(2)]),
    );
    let (values, mask) = points.pad(&PadOptions::new(), &pairs).unwrap();
    assert_eq!((values.shape(), floats(&mask)), (&[2, 2, 2][..], vec![1.0, 0.0, 1.0, 1.0]));
    assert_eq!(floats(&values), [1.0, 2.0, 0.0, 0.0, 3.0, 4.0, 5.0, 6.0]);
    let ragged = points.to_ragged(&pairs).unwrap();
    assert_eq!(
        (ragged.values().shape(), floats(ragged.offsets())),
        (&[3, 2][..], vec![0.0, 1.0, 3.0])
    );
}

/// A single array and a small table each have a short way, which has to agree with the general one.
#[test]
fn the_short_ways_give_what_the_general_one_gives() {
    let text = |result: Result<Tensor, Error>| {
        result.map(|it| (it.dtype(), it.shape().to_vec(), floats(&it))).map_err(|it| it.to_string())
    };
    for seed in 0..3000 {
        let rng = &mut Rng::with_seed(seed);
        let sample = Sample::new(rng, None);
        let ((field, array), options) =
            (sample.store(rng, &sample.rows, true), common::random::options(rng));
        let single = DeviceArray::from_arrow(field.clone(), array.clone()).unwrap();
        // A second chunk rules the short way out, and being empty changes nothing else.
        let column = Column::new(field, [array.slice(0, 0), array]);
        for options in [options.clone(), options.copy(arrow_device::CopyPolicy::Never)] {
            assert_eq!(
                text(single.to_tensor(&options)),
                text(column.to_tensor(&options)),
                "seed {seed}"
            );
        }
    }
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let (rows, width) = ([1, 7, 70, 1100][rng.usize(..4)], [1, 5, 23, 75][rng.usize(..4)]);
        let (nulls, limit) = ([0, 0, 50][rng.usize(..3)], [100, 100, 130][rng.usize(..3)]);
        let mut column = |index: usize| -> (String, ArrayRef) {
            let values = (0..rows + 3).map(|_| (rng.u8(..) >= nulls).then(|| rng.i32(0..limit)));
            let array: ArrayRef = match (seed as usize + index * (seed as usize % 2)) % 3 {
                0 => Arc::new(Int32Array::from_iter(values)),
                1 => Arc::new(Float32Array::from_iter(values.map(|it| it.map(|it| it as f32)))),
                _ => Arc::new(BooleanArray::from_iter(values.map(|it| it.map(|it| it % 2 == 0)))),
            };
            (index.to_string(), array)
        };
        let whole = RecordBatch::try_from_iter((0..width).map(&mut column)).unwrap();
        let table =
            Table::from_batches(&[whole.slice(3, rows), whole.slice(0, 0), whole.slice(1, 2)])
                .unwrap();
        let table = if rng.bool() {
            table.select((0..width).rev().map(|it| it.to_string())).unwrap()
        } else {
            table
        };
        let options = common::random::options(rng);
        let dtype = table.to_matrix(Order::RowMajor, &options).map(|it| it.dtype());
        let dtype = dtype.unwrap_or(if format!("{options:?}").contains("I8") {
            DType::I8
        } else {
            DType::F32
        });
        let mut out = Tensor::zeros(&[rows + 2, width], dtype, Device::Cpu).unwrap();
        let expected = text(table.write_matrix(&mut out, &options).map(|()| out));
        for order in [Order::RowMajor, Order::ColumnMajor] {
            assert_eq!(text(table.to_matrix(order, &options)), expected, "seed {seed}");
        }
    }
}
