//! The mapping between columns and tensors, in both directions.

#[path = "../common/mod.rs"]
mod common;
mod export;
mod masked;
mod metadata;
mod writers;

use std::sync::Arc;

use arrow_array::types::{Int8Type, Int32Type};
use arrow_array::*;
use arrow_buffer::{Buffer, NullBuffer, OffsetBuffer, i256};
use arrow_device::half::bf16;
use arrow_device::num_complex::Complex;
use arrow_device::{
    ArrowOptions, Column, ColumnKind, CopyPolicy, CopyReason, DType, Error, Options, Tensor,
};
use arrow_schema::{DataType, Field};
use common::{arange, column, extension, fixed_list, floats};
use proptest::prelude::*;

fn ints(values: impl IntoIterator<Item = i32>) -> ArrayRef {
    Arc::new(Int32Array::from_iter_values(values))
}

fn lists(rows: &[Option<&[Option<i32>]>]) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
        rows.iter().map(|row| row.map(<[_]>::to_vec)),
    ))
}

fn item(values: &ArrayRef) -> Arc<Field> {
    Field::new_list_field(values.data_type().clone(), true).into()
}

fn never() -> Options {
    Options::new().copy(CopyPolicy::Never)
}

/// The address of the innermost values.
fn address(array: &ArrayRef) -> *const u8 {
    let data = array.to_data();
    data.child_data()
        .first()
        .map_or_else(|| data.buffers()[0].as_ptr(), |child| address(&make_array(child.clone())))
}

/// Asserts that the column is a view that starts `skip` elements into its values.
#[track_caller]
fn view(column: &Column, skip: usize) -> Tensor {
    let tensor = column.to_tensor(&never()).unwrap();
    assert_eq!(
        tensor.host_ptr(),
        Some(address(&column.chunks()[0]).wrapping_add(skip * tensor.dtype().size()))
    );
    tensor
}

/// Asserts that the column needs a copy for `reason`, and makes it.
#[track_caller]
fn copy(column: &Column, options: Options, reason: CopyReason) -> Tensor {
    assert_error!(column.to_tensor(&options.clone().copy(CopyPolicy::Never)), Error::CopyRequired { reason: found, .. } if *found == reason);
    column.to_tensor(&options).unwrap()
}

fn tensors(values: ArrayRef, size: i32, json: &str) -> Column {
    let array = fixed_list(values, size);
    Column::new(extension(&array, "arrow.fixed_shape_tensor", json), [array])
}

#[test]
fn numbers_and_times_are_views() {
    let arrays: [(ArrayRef, DType); 7] = [
        (Arc::new(UInt16Array::from(vec![1, 2])), DType::U16),
        (Arc::new(Float64Array::from(vec![1.0, 2.0])), DType::F64),
        (Arc::new(Date32Array::from(vec![1, 2])), DType::I32),
        (Arc::new(Date64Array::from(vec![1, 2])), DType::I64),
        (Arc::new(Time32SecondArray::from(vec![1, 2])), DType::I32),
        (Arc::new(TimestampNanosecondArray::from(vec![1, 2]).with_timezone("+01:00")), DType::I64),
        (Arc::new(DurationSecondArray::from(vec![1, 2])), DType::I64),
    ];
    for (array, dtype) in arrays {
        let tensor = view(&column(array), 0);
        assert_eq!((tensor.dtype(), floats(&tensor)), (dtype, vec![1.0, 2.0]));
    }
}

#[test]
fn slices_of_tensors_and_lists_are_views_of_their_own_rows() {
    let hundred = tensors(ints(0..1200), 12, r#"{"shape":[3,4]}"#);
    let two = Column::new(hundred.field().clone(), [hundred.chunks()[0].slice(0, 2)]);
    assert_eq!(view(&two, 0).shape(), [2, 3, 4]);

    let values = ints(0..6);
    let all: [ArrayRef; 4] = [
        Arc::new(ListArray::new(
            item(&values),
            OffsetBuffer::from_lengths([2; 3]),
            values.clone(),
            None,
        )),
        Arc::new(LargeListArray::new(
            item(&values),
            OffsetBuffer::from_lengths([2; 3]),
            values.clone(),
            None,
        )),
        Arc::new(ListViewArray::new(
            item(&values),
            vec![0, 2, 4].into(),
            vec![2; 3].into(),
            values.clone(),
            None,
        )),
        Arc::new(LargeListViewArray::new(
            item(&values),
            vec![0, 2, 4].into(),
            vec![2; 3].into(),
            values.clone(),
            None,
        )),
    ];
    for lists in all {
        let tensor = view(&column(lists.slice(1, 2)), 2);
        assert_eq!((tensor.shape(), floats(&tensor)), (&[2, 2][..], vec![2.0, 3.0, 4.0, 5.0]));
    }
    assert_eq!(
        view(&column(fixed_list(fixed_list(ints(0..24), 4), 3).slice(1, 1)), 0)
            .to_vec::<i32>()
            .unwrap(),
        (12..24).collect::<Vec<_>>()
    );
}

#[test]
fn rows_that_are_not_adjacent_are_copied() {
    let values = ints(0..6);
    let shuffled =
        ListViewArray::new(item(&values), vec![4, 0, 1].into(), vec![2; 3].into(), values, None);
    assert_eq!(
        floats(&copy(&column(Arc::new(shuffled)), Options::new(), CopyReason::NotContiguous)),
        [4.0, 5.0, 0.0, 1.0, 1.0, 2.0]
    );

    let field = Field::new("x", DataType::Int32, true);
    let chunked = Column::new(field.clone(), [ints([1]), ints([]), ints([2, 3])]);
    assert_eq!(floats(&copy(&chunked, Options::new(), CopyReason::Chunks)), [1.0, 2.0, 3.0]);
    assert_eq!(floats(&view(&Column::new(field.clone(), [ints([1]), ints([])]), 0)), [1.0]);
    assert_eq!(Column::new(field, []).to_tensor(&never()).unwrap().shape(), [0]);
}

#[test]
fn two_rows_of_width_zero_stay_two_rows() {
    for kind in [ColumnKind::FixedShapeTensor, ColumnKind::FixedSizeList, ColumnKind::List] {
        let (field, array) =
            arange(&[2, 0]).into_arrow_with("x", &ArrowOptions::new().kind(kind)).unwrap();
        assert_eq!(array.len(), 2);
        assert_eq!(Tensor::from_arrow(&field, array).unwrap().shape(), [2, 0]);
    }
}

#[test]
fn a_null_at_any_depth_is_named_or_filled() {
    let inner = column(lists(&[Some(&[Some(1), None]), Some(&[Some(3), Some(4)])]));
    let error = inner.to_tensor(&Options::new()).unwrap_err();
    assert_eq!(
        error.to_string(),
        "column \"x\" has a null in row 0; give a `fill` value, or drop such rows. For whole rows that are null, `to_masked` also serves"
    );
    assert_eq!(
        floats(&copy(&inner, Options::new().fill(-1), CopyReason::Nulls)),
        [1.0, -1.0, 3.0, 4.0]
    );
    assert_eq!(
        inner.validity(&Options::new()).unwrap().as_slice::<bool>().unwrap(),
        [true, false, true, true]
    );

    let rows = lists(&[None, Some(&[Some(3), Some(4)]), None]);
    let outer =
        Column::new(column(rows.clone()).field().clone(), [rows.slice(1, 1), rows.slice(1, 2)]);
    assert_error!(outer.to_tensor(&Options::new()), Error::Null { row: 2, .. });
    assert_eq!(
        floats(&column(rows.clone()).to_tensor(&Options::new().fill(9)).unwrap()),
        [9.0, 9.0, 3.0, 4.0, 9.0, 9.0]
    );
    assert_eq!(floats(&view(&column(rows.slice(1, 1)), 0)), [3.0, 4.0]);

    assert_error!(
        inner.to_tensor(&Options::new().fill(f64::NAN)),
        Error::Fill { dtype: DType::I32, .. }
    );
    let nothing = column(Arc::new(NullArray::new(2)));
    assert_error!(nothing.to_tensor(&Options::new()), Error::Null { row: 0, .. });
    assert_eq!(
        nothing
            .to_tensor(&Options::new().dtype(DType::U8).fill(7))
            .unwrap()
            .as_slice::<u8>()
            .unwrap(),
        [7, 7]
    );
    assert_eq!(nothing.validity(&Options::new()).unwrap().as_slice::<bool>().unwrap(), [false; 2]);
}

#[test]
fn nulls_outside_the_viewed_range_do_not_count() {
    let array: ArrayRef = Arc::new(Int32Array::from(vec![None, Some(1), Some(2)]));
    assert_eq!(floats(&view(&column(array.slice(1, 2)), 0)), [1.0, 2.0]);
    assert_eq!(
        floats(&view(&column(lists(&[Some(&[None]), Some(&[Some(5)])]).slice(1, 1)), 1)),
        [5.0]
    );
}

#[test]
fn a_cast_names_its_row_and_ignores_what_lies_under_nulls() {
    let values = Int64Array::new(
        vec![1, 1 << 40, 3, 1 << 41].into(),
        Some(NullBuffer::from(vec![true, false, true, true])),
    );
    let (pairs, narrow) =
        (fixed_list(Arc::new(values), 2), Options::new().dtype(DType::I32).fill(0));
    assert_eq!(floats(&column(pairs.slice(0, 1)).to_tensor(&narrow).unwrap()), [1.0, 0.0]);
    let error = column(pairs).to_tensor(&narrow).unwrap_err();
    assert_eq!(
        error.to_string(),
        "column \"x\", row 1: 2199023255552 does not fit int32; choose a `dtype` that holds it"
    );
    copy(&column(ints([1])), Options::new().dtype(DType::F32), CopyReason::Cast);
}

#[test]
fn encoded_columns_take_one_copy() {
    let bits = column(Arc::new(BooleanArray::from(vec![true, false, true, true]).slice(1, 3)));
    assert_eq!(
        copy(&bits, Options::new(), CopyReason::Booleans).into_vec::<bool>().unwrap(),
        [false, true, true]
    );

    let words = Arc::new(Float32Array::from(vec![Some(0.5), None, Some(1e9)]));
    let dictionary = column(Arc::new(DictionaryArray::<Int8Type>::new(
        vec![Some(0), None, Some(1), Some(0)].into(),
        words,
    )));
    assert_error!(dictionary.to_tensor(&Options::new()), Error::Null { row: 1, .. });
    assert_eq!(
        floats(&copy(&dictionary, Options::new().fill(2).dtype(DType::F16), CopyReason::Encoded)),
        [0.5, 2.0, 2.0, 0.5]
    );

    let runs = RunArray::<Int32Type>::try_new(
        &vec![2, 3, 6].into(),
        &Int64Array::from(vec![Some(7), None, Some(9)]),
    )
    .unwrap();
    let runs = column(Arc::new(runs.slice(1, 4)));
    assert_error!(runs.to_tensor(&Options::new()), Error::Null { row: 1, .. });
    assert_eq!(
        floats(&copy(&runs, Options::new().fill(0), CopyReason::Encoded)),
        [7.0, 0.0, 9.0, 9.0]
    );
}

#[test]
fn decimals_round_to_floats_on_request() {
    let arrays: [(ArrayRef, f64); 5] = [
        (
            Arc::new(Decimal32Array::from(vec![-1234]).with_precision_and_scale(9, 2).unwrap()),
            -12.34,
        ),
        (
            Arc::new(Decimal64Array::from(vec![12]).with_precision_and_scale(9, -3).unwrap()),
            12_000.0,
        ),
        (Arc::new(Decimal128Array::from(vec![3]).with_precision_and_scale(38, 1).unwrap()), 0.3),
        (
            Arc::new(
                Decimal128Array::from(vec![11 * 10_i128.pow(29)])
                    .with_precision_and_scale(38, 30)
                    .unwrap(),
            ),
            1.1,
        ),
        (
            Arc::new(
                Decimal256Array::from(vec![-i256::from_parts(0, 1)])
                    .with_precision_and_scale(76, 0)
                    .unwrap(),
            ),
            -(2_f64.powi(128)),
        ),
    ];
    for (array, expected) in arrays {
        assert_error!(column(array.clone()).to_tensor(&Options::new()), Error::UnsupportedType { hint, .. } if hint.contains("float `dtype`"));
        assert_eq!(
            floats(&copy(&column(array), Options::new().dtype(DType::F64), CopyReason::Encoded)),
            [expected]
        );
    }
}

#[test]
fn bool8_is_a_view_unless_it_holds_other_truths() {
    let bool8 = |bytes: Vec<i8>| {
        let array: ArrayRef = Arc::new(Int8Array::from(bytes));
        Column::new(extension(&array, "arrow.bool8", ""), [array])
    };
    assert_eq!(view(&bool8(vec![1, 0]), 0).to_vec::<bool>().unwrap(), [true, false]);
    assert_eq!(
        copy(&bool8(vec![-2, 0]), Options::new(), CopyReason::Booleans).to_vec::<bool>().unwrap(),
        [true, false]
    );
}

#[test]
fn misaligned_values_are_copied() {
    let bytes = Buffer::from_vec(vec![0_u16, 0x8000, 0x3f]).slice_with_length(3, 2);
    let array: ArrayRef = Arc::new(FixedSizeBinaryArray::new(2, bytes, None));
    let halves = Column::new(extension(&array, "lance.bfloat16", ""), [array]);
    assert_eq!(
        copy(&halves, Options::new(), CopyReason::Misaligned).as_slice::<bf16>().unwrap(),
        [bf16::ONE]
    );
}

#[test]
fn other_types_name_the_call_that_serves_them() {
    let ragged = lists(&[Some(&[Some(1)]), Some(&[Some(2)]), Some(&[])]);
    let rejected = Tensor::from_arrow(column(ragged.clone()).field(), ragged.clone()).unwrap_err();
    assert!(
        matches!(rejected.error(), Error::Ragged { row: 2, .. })
            && rejected.to_string().contains("`pad`")
    );
    assert!(Arc::ptr_eq(&rejected.into_inner(), &ragged));

    let record =
        StructArray::from(vec![(Arc::new(Field::new("a", DataType::Int32, true)), ints([1]))]);
    assert_error!(column(Arc::new(record)).to_tensor(&never()), Error::UnsupportedType { hint, .. } if hint.contains("`to_matrix`"));
    assert_error!(
        column(Arc::new(StringArray::from(vec!["a"]))).to_tensor(&never()),
        Error::UnsupportedType { data_type: DataType::Utf8, .. }
    );
    assert_error!(
        Tensor::from_arrow(&Field::new("x", DataType::Float32, true), ints([1])),
        Error::MalformedColumn { .. }
    );
}

#[test]
fn a_row_too_large_for_memory_is_an_error_even_without_rows() {
    let array = new_empty_array(&DataType::new_list(DataType::Float64, true));
    let column = Column::new(
        extension(&array, "arrow.fixed_shape_tensor", r#"{"shape":[2305843009213693952]}"#),
        [array],
    );
    assert_error!(column.to_tensor(&Options::new()), Error::Overflow);
    assert_error!(column.take::<u32>(&[], &Options::new()), Error::Overflow);
}

#[test]
fn offsets_that_change_under_us_are_an_error() {
    let values = ints(0..4);
    for offsets in [vec![0, 2, 9], vec![2, 0, 2], vec![-2, 0, 2]] {
        let lists = arrow_data::ArrayData::builder(DataType::ListView(item(&values))).len(3);
        let lists = lists
            .add_buffer(offsets.clone().into())
            .add_buffer(vec![2, 2, 3].into())
            .add_child_data(values.to_data());
        // SAFETY: deliberately invalid, and read only by the code under test.
        let lists = make_array(unsafe { lists.build_unchecked() });
        assert_error!(column(lists).to_tensor(&Options::new()), Error::MalformedColumn { .. });
    }
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn the_digits_file() {
    let batches = common::read_parquet(
        std::fs::File::open(common::test_data("digits.parquet")).unwrap(),
        500,
    );
    for (name, shape, sum) in [
        ("image", &[1797, 8, 8][..], 561_718.0),
        ("pixels", &[1797, 64], 561_718.0),
        ("label", &[1797], 8070.0),
    ] {
        let tensor =
            Column::from_batches(&batches, name).unwrap().to_tensor(&Options::new()).unwrap();
        assert_eq!((tensor.shape(), floats(&tensor).iter().sum::<f64>()), (shape, sum));
    }
}

proptest! {
    #![proptest_config(common::config(500))]

    #[test]
    fn any_layout_keeps_its_values_in_any_kind_of_column(layout in common::any_layout(), kind in 0..3_usize, permuted: bool) {
        prop_assume!(layout.rank() > 0);
        let tensor = Tensor::new(arange(&[common::ROOM]).into_buffer().unwrap(), DType::I32, layout.clone()).unwrap();
        let kind = [ColumnKind::FixedShapeTensor, ColumnKind::FixedSizeList, ColumnKind::List][kind];
        let (field, array) = tensor.into_arrow_with("x", &ArrowOptions::new().kind(kind).permuted(permuted)).unwrap();
        array.to_data().validate_full().unwrap();
        let back = Tensor::from_arrow(&field, array).unwrap();
        prop_assert!(back.shape() == layout.shape() || (kind == ColumnKind::List && layout.is_empty()));
        prop_assert!(floats(&back).into_iter().map(|value| value as usize).eq(common::positions(&layout)));
    }

    #[test]
    fn every_permutation_of_dense_rows_stays_a_view(axes in Just(vec![1_usize, 2, 3, 4]).prop_shuffle(), shape in prop::collection::vec(1..4_usize, 5)) {
        let tensor = arange(&shape).permute(&[&[0], &axes[..]].concat()).unwrap();
        let (field, array) = tensor.clone().into_arrow_with("x", &ArrowOptions::new().permuted(true).copy(CopyPolicy::Never)).unwrap();
        let back = Tensor::from_arrow(&field, array).unwrap();
        prop_assert_eq!((back.shape(), back.host_ptr(), floats(&back)), (tensor.shape(), tensor.host_ptr(), floats(&tensor)));
    }

    #[test]
    fn nulls_slices_and_chunks_agree_with_a_plain_loop(
        rows in prop::collection::vec(prop::option::weighted(0.9, prop::collection::vec(prop::option::weighted(0.9, any::<i32>()), 3)), 1..150),
        cuts in (0..150_usize, 0..150_usize),
        fixed: bool,
    ) {
        prop_assume!(fixed || rows.last().unwrap().is_some());
        let array: ArrayRef = match fixed {
            true => Arc::new(FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(rows.clone(), 3)),
            false => Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows.clone())),
        };
        let start = cuts.0 % rows.len();
        let middle = cuts.1 % (rows.len() - start);
        let chunks = [array.slice(start, middle), array.slice(start + middle, rows.len() - start - middle)];
        let column = Column::new(column(array).field().clone(), chunks);

        let cells: Vec<Option<i32>> = rows[start..].iter().flat_map(|row| row.clone().unwrap_or(vec![None; 3])).collect();
        let filled = column.to_tensor(&Options::new().dtype(DType::F64).fill(0.5)).unwrap();
        prop_assert_eq!(floats(&filled), cells.iter().map(|cell| cell.map_or(0.5, f64::from)).collect::<Vec<_>>());
        prop_assert_eq!(column.validity(&Options::new()).unwrap().to_vec::<bool>().unwrap(), cells.iter().map(Option::is_some).collect::<Vec<_>>());
        match (column.to_tensor(&Options::new()), cells.iter().position(Option::is_none)) {
            (Err(Error::Null { row, .. }), Some(cell)) => prop_assert_eq!(row, cell / 3),
            (outcome, first_null) => prop_assert!(outcome.is_ok() && first_null.is_none()),
        }
    }
}
