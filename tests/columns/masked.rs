//! Null rows aside and back, and a tensor under a field that is given.

use std::sync::Arc;

use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::NullBuffer;
use arrow_device::{ArrowOptions, Column, ColumnKind, DType, Error, Options, Tensor};
use arrow_schema::{DataType, Field, TimeUnit};
use fastrand::Rng;

use crate::common::random::Sample;
use crate::common::{arange, batch, column, floats, through_parquet};
use crate::{address, assert_error, never};

#[test]
fn null_rows_go_both_ways_without_a_copy() {
    let nulls = NullBuffer::from_iter((0..1797).map(|row| row != 9));
    for kind in [ColumnKind::FixedShapeTensor, ColumnKind::FixedSizeList, ColumnKind::List] {
        let tensor = arange(&[1797, 2, 3]);
        let (field, _) =
            tensor.clone().into_arrow_with("x", &ArrowOptions::new().kind(kind)).unwrap();
        let (field, start) = (field.with_nullable(true), tensor.host_ptr());
        let array = tensor.into_array(&field, Some(nulls.clone())).unwrap();
        array.to_data().validate_full().unwrap();
        assert_eq!(Some(address(&array)), start);
        assert_eq!(array.nulls().unwrap().buffer().as_ptr(), nulls.buffer().as_ptr());

        let (values, found) = Column::new(field, [array.slice(5, 20)]).to_masked(&never()).unwrap();
        assert_eq!(values.host_ptr(), start.map(|start| start.wrapping_add(5 * 24)));
        assert_eq!(found, Some(nulls.slice(5, 20)));
        assert_eq!(found.unwrap().buffer().as_ptr(), nulls.buffer().as_ptr());
    }
}

#[test]
fn a_random_column_masks_the_rows_that_are_null() {
    let mut masked = 0;
    for seed in 0..500 {
        let rng = &mut Rng::with_seed(seed);
        let sample = Sample::new(rng, Some(false));
        let (field, array) = sample.store(rng, &sample.rows, true);
        let cut = rng.usize(..=array.len());
        let column = Column::new(field, [array.slice(0, cut), array.slice(cut, array.len() - cut)]);
        let options = Options::new().dtype(DType::F64).fill(1);
        let (values, nulls) = column.to_masked(&options).unwrap();
        assert_eq!(nulls, array.logical_nulls().filter(|it| it.null_count() > 0), "seed {seed}");
        let (found, expected) = (
            floats(&values),
            sample
                .rows
                .iter()
                .flat_map(|row| row.flatten(&sample.shape(), 1.0))
                .collect::<Vec<_>>(),
        );
        let width = expected.len().checked_div(array.len()).unwrap_or(0);
        for row in (0..array.len()).filter(|&row| nulls.as_ref().is_none_or(|it| it.is_valid(row)))
        {
            assert_eq!(
                found[row * width..][..width],
                expected[row * width..][..width],
                "seed {seed}"
            );
        }
        masked += usize::from(nulls.is_some());
    }
    assert!(masked > 50, "{masked}");
}

#[test]
fn a_cast_skips_what_lies_under_a_null_row() {
    let field =
        Field::new_fixed_size_list("x", Field::new_list_field(DataType::Int32, true), 2, true);
    let tensor = Tensor::from_vec(vec![1, 2, 999, 999], &[2, 2]).unwrap();
    let array = tensor.into_array(&field, Some(vec![true, false].into())).unwrap();
    let (values, _) = column(array).to_masked(&Options::new().dtype(DType::I8)).unwrap();
    assert_eq!(values.as_slice::<i8>().unwrap(), [1, 2, 0, 0]);
}

#[test]
fn an_array_has_exactly_its_fields_type() {
    let item = |inner| Arc::new(Field::new("element", inner, false));
    let stamp = DataType::Timestamp(TimeUnit::Second, Some("+01:00".into()));
    let lists = [DataType::List, DataType::LargeList, DataType::ListView, DataType::LargeListView];
    for list in lists {
        let field =
            Field::new("x", list(item(DataType::FixedSizeList(item(stamp.clone()), 3))), true);
        let tensor = Tensor::from_vec((0..24_i64).collect(), &[4, 2, 3]).unwrap();
        let array = tensor.clone().into_array(&field, None).unwrap();
        array.to_data().validate_full().unwrap();
        assert_eq!(
            (array.data_type(), Some(address(&array))),
            (field.data_type(), tensor.host_ptr())
        );
        assert_eq!(floats(&Tensor::from_arrow(&field, array).unwrap()), floats(&tensor));
    }
}

#[test]
fn a_tensor_fits_the_schema_of_its_file() {
    let turned = arange(&[4, 2, 3]).permute(&[0, 2, 1]).unwrap();
    let written = turned.clone().into_arrow_with("x", &ArrowOptions::new().permuted(true)).unwrap();
    let file = through_parquet(&batch([written]));
    for tensor in [turned.clone(), turned.contiguous().unwrap()] {
        let array: ArrayRef = tensor.into_array(file.schema_ref().field(0), None).unwrap();
        assert_eq!(&make_array(array.to_data()), file.column(0));
    }
}

#[test]
fn a_refused_tensor_comes_back() {
    let pairs = |item, nullable| {
        Field::new_fixed_size_list("x", Field::new_list_field(item, true), 2, nullable)
    };
    let valid = |flags: &[bool]| Some(NullBuffer::from(flags));
    for (shape, field, nulls, message) in [
        ([3, 2], pairs(DataType::Int64, true), None, "int64"),
        ([2, 3], pairs(DataType::Int32, true), None, "reshape it"),
        (
            [3, 2],
            pairs(DataType::Int32, true),
            valid(&[true; 2]),
            "\"x\" has 3 rows, and its validity has 2",
        ),
        ([3, 2], pairs(DataType::Int32, false), valid(&[true, false, true]), "row 1 is null"),
        ([3, 2], pairs(DataType::Decimal32(5, 0), true), None, "cast the array"),
    ] {
        let tensor = arange(&shape);
        let start = tensor.host_ptr();
        let (tensor, error) = tensor.into_array(&field, nulls).unwrap_err().into_parts();
        assert!(error.to_string().contains(message), "{error}");
        assert_eq!(Some(tensor.into_vec::<i32>().unwrap().as_ptr().cast()), start);
    }
    assert_error!(
        arange(&[]).into_array(&pairs(DataType::Int32, true), None),
        Error::WrongRank { .. }
    );
}
