//! Matrices, padding and taking, against plain loops.

mod common;

use std::sync::Arc;

use arrow_array::types::{Int16Type, Int32Type};
use arrow_array::*;
use arrow_buffer::NullBuffer;
use arrow_device::{
    ArrowOptions, Column, CopyPolicy, DType, Device, Error, Layout, Options, Order, PadOptions,
    Ragged, Side, Table, Tensor,
};
use common::{arange, batch, column, floats};
use proptest::prelude::*;

/// Column `index` of a test table, of the given kind, and its cells with -1 for null.
fn generated(kind: usize, index: usize, rows: usize) -> (ArrayRef, Vec<Vec<f64>>) {
    let value = |row: usize| ((row * 7 + index * 13) % 100) as i32;
    let maybe = |row: usize| (row % 5 != index % 7).then(|| value(row));
    let scalars = |cell: &dyn Fn(usize) -> Option<i32>| {
        (0..rows).map(|row| vec![cell(row).unwrap_or(-1).into()]).collect()
    };
    let all = || 0..rows;
    match kind {
        0 => (
            Arc::new(Float32Array::from_iter_values(all().map(|row| value(row) as f32))),
            scalars(&|row| Some(value(row))),
        ),
        1 if index.is_multiple_of(2) => (
            Arc::new(Float32Array::from_iter(
                all().map(|row| maybe(row).map(|value| value as f32)),
            )),
            scalars(&maybe),
        ),
        1 => (
            Arc::new(Int64Array::from_iter(all().map(|row| maybe(row).map(i64::from)))),
            scalars(&maybe),
        ),
        2 => (
            Arc::new(BooleanArray::from_iter(
                all().map(|row| maybe(row).map(|value| value % 2 == 1)),
            )),
            scalars(&|row| maybe(row).map(|value| value % 2)),
        ),
        3 => {
            let words = Arc::new(Float64Array::from_iter_values((0..100).rev().map(f64::from)));
            (
                Arc::new(DictionaryArray::<Int16Type>::new(
                    all().map(|row| maybe(row).map(|value| 99 - value as i16)).collect(),
                    words,
                )),
                scalars(&maybe),
            )
        }
        _ => {
            let width = [0, 1, 3, 300][kind - 4];
            let list = |row| {
                maybe(row).map(|first| (0..width).map(move |step| Some((first + step) % 100)))
            };
            let cells = all().map(|row| {
                list(row).map_or(vec![-1.0; width as usize], |list| {
                    list.flatten().map(f64::from).collect()
                })
            });
            let values = Int32Array::from_iter(
                all().flat_map(|row| (0..width).map(move |step| (value(row) + step) % 100)),
            );
            let (item, nulls) = (
                arrow_schema::Field::new_list_field(values.data_type().clone(), true),
                all().map(|row| maybe(row).is_some()),
            );
            let lists = FixedSizeListArray::try_new_with_length(
                item.into(),
                width,
                Arc::new(values),
                Some(nulls.collect()),
                rows,
            );
            (Arc::new(lists.unwrap()), cells.collect())
        }
    }
}

fn cut<T>(len: usize, cuts: &[usize], slice: impl Fn(usize, usize) -> T) -> Vec<T> {
    let mut borders: Vec<usize> = cuts.iter().map(|cut| cut % (len + 1)).chain([0, len]).collect();
    borders.sort_unstable();
    borders.windows(2).map(|pair| slice(pair[0], pair[1] - pair[0])).collect()
}

fn generated_table(kinds: &[usize], rows: usize, cuts: &[usize]) -> (Table, Vec<f64>) {
    let (arrays, cells): (Vec<_>, Vec<_>) =
        kinds.iter().enumerate().map(|(index, &kind)| generated(kind, index, rows)).unzip();
    let batch = RecordBatch::try_from_iter(
        arrays.into_iter().enumerate().map(|(index, array)| (index.to_string(), array)),
    )
    .unwrap();
    let expected = (0..rows)
        .flat_map(|row| cells.iter().flat_map(move |column| column[row].clone()))
        .collect();
    (Table::from_batches(&cut(rows, cuts, |start, len| batch.slice(start, len))).unwrap(), expected)
}

fn lists(rows: &[Option<Vec<Option<i32>>>], cuts: &[usize]) -> Column {
    let array: ArrayRef =
        Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows.to_vec()));
    Column::new(
        column(array.clone()).field().clone(),
        cut(rows.len(), cuts, |start, len| array.slice(start, len)),
    )
}

fn any_cuts() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(0..1000_usize, 0..4)
}

proptest! {
    #![proptest_config(common::config(60))]

    #[test]
    fn any_table_becomes_its_matrix(
        kinds in prop::collection::vec(prop_oneof![8 => Just(0_usize), 4 => 1..4_usize, 1 => 4..8_usize], 1..150),
        rows in prop_oneof![0..20_usize, 0..1200_usize],
        cuts in any_cuts(),
        dtype in prop::sample::select(&[DType::I8, DType::F16, DType::F32, DType::F32, DType::I64][..]),
        (down, across) in (prop::sample::select(&[1_isize, -1, 2][..]), prop::sample::select(&[1_isize, 1, -2][..])),
    ) {
        let (table, expected) = generated_table(&kinds, rows, &cuts);
        let options = Options::new().dtype(dtype).fill(-1);
        let matrix = table.to_matrix(Order::RowMajor, &options).unwrap();
        prop_assert!(matrix.is_contiguous() && floats(&matrix) == expected);
        let fortran = table.to_matrix(Order::ColumnMajor, &options).unwrap();
        prop_assert!(fortran.permute(&[1, 0]).unwrap().is_contiguous() && floats(&fortran) == expected);

        let room = [rows * down.unsigned_abs(), matrix.shape()[1] * across.unsigned_abs()];
        let mut out = Tensor::zeros(&room, dtype, Device::Cpu).unwrap().slice(0, .., down).unwrap();
        out = { out }.slice(1, .., across).unwrap();
        table.write_matrix(&mut out, &Options::new().fill(-1)).unwrap();
        prop_assert!(floats(&out) == expected);
    }

    #[test]
    fn take_reads_the_chosen_rows(kind in 0..8_usize, rows in 1..300_usize, cuts in any_cuts(), indices in prop::collection::vec(0..300_usize, 0..50), cast: bool) {
        let (array, cells) = generated(kind, 1, rows);
        let column = Column::new(column(array.clone()).field().clone(), cut(rows, &cuts, |start, len| array.slice(start, len)));
        let indices: Vec<usize> = indices.into_iter().map(|index| index % rows).collect();
        let options = if cast || kind == 2 { Options::new().dtype(DType::F64) } else { Options::new() };
        let taken = column.take(&indices, &options.clone().fill(-1)).unwrap();
        prop_assert_eq!(floats(&taken), indices.iter().flat_map(|&row| cells[row].clone()).collect::<Vec<_>>());
        match (column.take(&indices, &options), indices.iter().find(|&&row| array.is_null(row))) {
            (Err(Error::Null { row, .. }), Some(&null)) => prop_assert_eq!(row, null),
            (outcome, null) => prop_assert!(outcome.is_ok() && null.is_none()),
        }
    }

    #[test]
    fn pad_and_its_reverse_agree_with_a_plain_loop(
        rows in prop::collection::vec(prop::option::weighted(0.9, prop::collection::vec(prop::option::weighted(0.9, 1..100_i32), 0..9)), 0..30),
        cuts in any_cuts(),
        length in prop::option::of(0..10_usize),
        (pad_left, cut_left) in any::<(bool, bool)>(),
    ) {
        let side = |left| if left { Side::Left } else { Side::Right };
        let padding = length.into_iter().fold(PadOptions::new().side(side(pad_left)).truncate(side(cut_left)), PadOptions::length);
        let (values, mask) = lists(&rows, &cuts).pad(&padding, &Options::new().fill(-1)).unwrap();

        let room = length.unwrap_or_else(|| rows.iter().flatten().map(Vec::len).max().unwrap_or(0));
        let kept = rows.iter().map(|row| row.clone().unwrap_or_default()).map(|row| match cut_left {
            true => row[row.len().saturating_sub(room)..].to_vec(),
            false => row[..row.len().min(room)].to_vec(),
        });
        let cells: Vec<Option<i32>> = kept.clone().flat_map(|row| {
            let padding = vec![None; room - row.len()];
            if pad_left { [padding, row] } else { [row, padding] }.concat()
        }).collect();
        prop_assert_eq!((values.shape(), mask.shape()), (&[rows.len(), room][..], &[rows.len(), room][..]));
        prop_assert_eq!(values.to_vec::<i32>().unwrap(), cells.iter().map(|cell| cell.unwrap_or(-1)).collect::<Vec<_>>());
        prop_assert_eq!(mask.to_vec::<bool>().unwrap(), cells.iter().map(Option::is_some).collect::<Vec<_>>());

        let back = Ragged::from_padded(&values, &mask, &Options::new()).unwrap();
        for (row, expected) in kept.enumerate() {
            prop_assert_eq!(back.row(row).unwrap().to_vec::<i32>().unwrap(), expected.into_iter().flatten().collect::<Vec<_>>());
        }
    }
}

#[test]
fn large_results_are_right_on_any_number_of_threads() {
    let (table, expected) =
        generated_table(&[0, 0, 1, 0, 2, 3, 6, 0, 0, 0, 0, 0, 0, 0, 1], 70_001, &[999, 40_000]);
    for threads in [1, 0] {
        arrow_device::set_max_threads(threads);
        for order in [Order::RowMajor, Order::ColumnMajor] {
            assert!(
                floats(
                    &table.to_matrix(order, &Options::new().dtype(DType::F32).fill(-1)).unwrap()
                ) == expected
            );
        }
    }
    let rows: Vec<_> = (0..9000).map(|row| Some((0..row % 300).map(Some).collect())).collect();
    let (values, mask) = lists(&rows, &[500]).pad(&PadOptions::new(), &Options::new()).unwrap();
    let back = Ragged::from_padded(&values, &mask, &Options::new()).unwrap();
    assert!(
        back.values().as_slice::<i32>().unwrap().iter().eq(rows
            .iter()
            .flatten()
            .flatten()
            .flatten())
    );
    assert!(
        floats(lists(&rows, &[500]).to_ragged(&Options::new()).unwrap().values())
            == floats(back.values())
    );
}

fn table_of(dtypes: &[DType]) -> Table {
    let column = |(index, &dtype): (usize, _)| {
        Tensor::zeros(&[1], dtype, Device::Cpu).unwrap().into_arrow(&index.to_string()).unwrap()
    };
    batch(dtypes.iter().enumerate().map(column)).into()
}

#[test]
fn promotion_never_changes_an_integer() {
    use DType::*;
    let promoted = |dtypes: &[DType]| {
        table_of(dtypes).to_matrix(Order::RowMajor, &Options::new()).map(|matrix| matrix.dtype())
    };
    for (dtypes, expected) in [
        (&[Bool, Bool][..], Bool),
        (&[Bool, I8], I8),
        (&[U8, I8], I16),
        (&[U8, I8, F16], F16),
        (&[U16, U32], U32),
        (&[U16, I16], I32),
        (&[U32, I8], I64),
        (&[I16, F16], F32),
        (&[F16, BF16], F32),
        (&[I32, F32], F64),
        (&[Complex64, Complex128], Complex128),
        (&[F8E5M2, F8E5M2], F8E5M2),
    ] {
        assert_eq!(promoted(dtypes).unwrap(), expected, "{dtypes:?}");
    }
    for dtypes in [[I64, F64], [U64, I8], [F32, Complex64], [Bool, F8E5M2]] {
        assert_error!(promoted(&dtypes), Error::NoCommonDType { column, .. } if column == "1");
    }
}

#[test]
fn int64_beside_a_large_uint64_is_an_error_or_floats() {
    let table = Table::from(batch([
        Tensor::from(vec![-1_i64]).into_arrow("a").unwrap(),
        Tensor::from(vec![(1_u64 << 63) + 1]).into_arrow("b").unwrap(),
    ]));
    let matrix = |options| table.to_matrix(Order::RowMajor, &options);
    assert_error!(matrix(Options::new()), Error::NoCommonDType { .. });
    assert_error!(matrix(Options::new().dtype(DType::I64)), Error::Cast { column: Some(column), row: 0, .. } if column == "b");
    assert_eq!(floats(&matrix(Options::new().dtype(DType::F64)).unwrap()), [-1.0, 2_f64.powi(63)]);
}

#[test]
fn errors_name_the_column_and_the_row() {
    let names: ArrayRef = Arc::new(StringArray::from(vec!["a"; 600]));
    let late_null: ArrayRef =
        Arc::new(Int32Array::from_iter((0..600).map(|row| (row != 555).then_some(row))));
    let prices: ArrayRef = Arc::new(Decimal128Array::from(vec![1; 600]));
    let whole =
        RecordBatch::try_from_iter([("name", names), ("n", late_null), ("price", prices)]).unwrap();
    let table = Table::from_batches(&[whole.slice(0, 100), whole.slice(100, 500)]).unwrap();
    let numbers = table.select(["n", "n"]).unwrap();
    for order in [Order::RowMajor, Order::ColumnMajor] {
        assert_error!(table.to_matrix(order, &Options::new()), Error::UnsupportedType { column, .. } if column == "name");
        assert_error!(numbers.to_matrix(order, &Options::new()), Error::Null { column, row: 555, .. } if column == "n");
        assert_error!(
            numbers.to_matrix(order, &Options::new().dtype(DType::U8).fill(0)),
            Error::Cast { row: 256, .. }
        );
    }
    assert_error!(
        table.select(["price"]).unwrap().to_matrix(Order::RowMajor, &Options::new()),
        Error::UnsupportedType { .. }
    );
    assert_eq!(
        table.select(["N"]).unwrap_err().to_string(),
        r#"there is no column "N"; choose among ["name", "n", "price"]"#
    );
    assert_error!(numbers.select(["n"]), Error::InvalidArgument { .. });
    assert_error!(
        Table::from_batches(&[whole.clone(), whole.project(&[1]).unwrap()]),
        Error::InvalidArgument { .. }
    );

    let mut out = arange(&[600, 3]);
    assert_error!(numbers.write_matrix(&mut out, &Options::new()), Error::WrongShape { expected, .. } if expected == &[600, 2]);
    assert_error!(numbers.write_matrix(&mut out.clone(), &Options::new()), Error::Shared);
    let mut repeated = Tensor::new(
        out.into_buffer().unwrap(),
        DType::I32,
        Layout::strided(&[600, 2], &[1, 1], 0).unwrap(),
    )
    .unwrap();
    assert_error!(numbers.write_matrix(&mut repeated, &Options::new()), Error::Overlap { .. });

    let column = Column::from_batches(&[whole], "n").unwrap();
    assert_error!(
        column.take(&[0, 600], &Options::new()),
        Error::NoSuchRow { index: 600, rows: 600, .. }
    );
    assert_error!(column.take(&[-1], &Options::new()), Error::NoSuchRow { index: -1, .. });
    assert_error!(
        column.take(&[3, 300], &Options::new().dtype(DType::U8)),
        Error::Cast { row: 300, .. }
    );
    assert_error!(column.pad(&PadOptions::new(), &Options::new()), Error::UnsupportedType { .. });
    for length in [0, 1] {
        let rows = lists(&[None, Some(vec![Some(1); 2])], &[1]);
        assert_error!(
            rows.pad(&PadOptions::new().length(length), &Options::new()),
            Error::TooLong { row: 1, len: 2, .. }
        );
    }
}

#[test]
fn null_structs_and_permuted_tensors_in_a_matrix() {
    let permuted = arange(&[2, 2, 3])
        .permute(&[0, 2, 1])
        .unwrap()
        .into_arrow_with("t", &ArrowOptions::new().permuted(true))
        .unwrap();
    let (fields, arrays, _) =
        StructArray::from(batch([arange(&[2]).into_arrow("n").unwrap(), permuted])).into_parts();
    let structs: ArrayRef =
        Arc::new(StructArray::new(fields, arrays, Some(NullBuffer::from(vec![false, true]))));
    let table = Table::from_structs(&column(structs)).unwrap();
    assert_error!(table.to_matrix(Order::RowMajor, &Options::new()), Error::Null { row: 0, .. });
    let matrix = table.to_matrix(Order::RowMajor, &Options::new().fill(-1)).unwrap();
    assert_eq!(
        matrix.to_vec::<i32>().unwrap(),
        [-1, -1, -1, -1, -1, -1, -1, 1, 6, 9, 7, 10, 8, 11]
    );
    assert_eq!(
        table.select([""; 0]).unwrap().to_matrix(Order::RowMajor, &Options::new()).unwrap().shape(),
        [2, 0]
    );
}

#[test]
fn a_matrix_becomes_views_or_one_allocation() {
    let addresses = |batch: &RecordBatch| {
        batch
            .columns()
            .iter()
            .map(|column| column.to_data().buffers()[0].as_ptr())
            .collect::<Vec<_>>()
    };
    let never = ArrowOptions::new().copy(CopyPolicy::Never);
    let fortran = arange(&[2, 4]).slice(1, ..3, 1).unwrap().permute(&[1, 0]).unwrap();
    let base = fortran.host_ptr().unwrap();
    assert_eq!(
        addresses(&fortran.into_record_batch(["a", "b"], &never).unwrap()),
        [base, base.wrapping_add(16)]
    );

    let matrix = arange(&[3, 2]).into_record_batch(["a", "b"], &never).unwrap_err().into_inner();
    let matrix = matrix.into_record_batch(["a"], &ArrowOptions::new()).unwrap_err().into_inner();
    let batch = matrix.into_record_batch(["a", "b"], &ArrowOptions::new()).unwrap();
    assert_eq!(addresses(&batch)[1], addresses(&batch)[0].wrapping_add(12));
    assert_eq!(batch["b"].to_data().buffer::<i32>(0), [1, 3, 5]);
    assert_eq!(arange(&[3, 0]).into_record_batch([""; 0], &never).unwrap().num_rows(), 3);
}

#[test]
fn tensors_and_lists_of_vectors_are_padded() {
    let shapes = Tensor::from_vec(vec![1, 3, 2, 1], &[2, 2]).unwrap();
    let (_, array) = Ragged::new(arange(&[5]), vec![0, 3, 5].into())
        .unwrap()
        .with_shapes(shapes)
        .unwrap()
        .into_arrow("x")
        .unwrap();
    let tensors = |json| {
        Column::new(common::extension(&array, "arrow.variable_shape_tensor", json), [array.clone()])
    };
    let (values, mask) = tensors("{}").pad(&PadOptions::new(), &Options::new().fill(9)).unwrap();
    assert_eq!(
        (values.shape(), values.to_vec::<i32>().unwrap()),
        (&[2, 2, 3][..], vec![0, 1, 2, 9, 9, 9, 3, 9, 9, 4, 9, 9])
    );
    assert_eq!(floats(&mask), [1, 1, 1, 0, 0, 0, 1, 0, 0, 1, 0, 0].map(f64::from));

    let padding = PadOptions::new().length(2).side(Side::Left).truncate(Side::Left);
    let (values, _) = tensors(r#"{"permutation":[1,0],"dim_names":["h","w"]}"#)
        .pad(&padding, &Options::new().fill(9))
        .unwrap();
    assert_eq!(
        (values.dim_names().unwrap()[1].as_str(), values.to_vec::<i32>().unwrap()),
        ("w", vec![9, 1, 9, 2, 9, 9, 3, 4])
    );
    assert_error!(
        tensors("{}").pad(&PadOptions::new().length(1), &Options::new()),
        Error::TooLong { row: 1, .. }
    );

    let (field, array) =
        Ragged::new(arange(&[3, 2]), vec![0, 1, 3].into()).unwrap().into_arrow("x").unwrap();
    let (values, mask) =
        Column::new(field, [array.clone()]).pad(&PadOptions::new(), &Options::new()).unwrap();
    assert_eq!((values.shape(), floats(&mask)), (&[2, 2, 2][..], vec![1.0, 0.0, 1.0, 1.0]));
    assert_eq!(
        &Ragged::from_padded(&values, &mask, &Options::new()).unwrap().into_arrow("x").unwrap().1,
        &array
    );
}

#[test]
fn an_array_whose_nested_names_contradict_its_schema_is_refused() {
    use arrow_array::{Array, RecordBatch, RecordBatchOptions, StructArray, cast::AsArray};
    let rows = arrow_device::Ragged::new(arange(&[2]), vec![0, 2].into()).unwrap();
    let shapes = Tensor::from_vec(vec![2], &[1, 1]).unwrap();
    let (field, array) = rows.with_shapes(shapes).unwrap().into_arrow("x").unwrap();
    let parts = ["shape", "data"].into_iter().zip(array.as_struct().columns().to_vec());
    let renamed = parts.map(|(name, part)| {
        (arrow_schema::Field::new(name, part.data_type().clone(), true).into(), part)
    });
    let batch = RecordBatch::try_new_with_options(
        arrow_schema::Schema::new(vec![field]).into(),
        vec![Arc::new(StructArray::from(renamed.collect::<Vec<_>>()))],
        &RecordBatchOptions::new().with_match_field_names(false),
    );
    assert_error!(
        Table::from(batch.unwrap()).to_matrix(Order::RowMajor, &Options::new()),
        Error::MalformedColumn { .. }
    );
}

#[test]
fn inner_lists_after_an_empty_one_are_not_dropped_by_pad() {
    let lists = |values: ArrayRef, lengths: &[usize]| -> ArrayRef {
        let item = arrow_schema::Field::new_list_field(values.data_type().clone(), true);
        let offsets = arrow_buffer::OffsetBuffer::from_lengths(lengths.iter().copied());
        Arc::new(arrow_array::ListArray::new(item.into(), offsets, values, None))
    };
    let nested = lists(lists(arange(&[2]).into_arrow("x").unwrap().1, &[0, 2]), &[1, 1]);
    let padded = common::column(nested).pad(&PadOptions::new(), &Options::new());
    assert_error!(padded, Error::Ragged { row: 1, .. });
}
