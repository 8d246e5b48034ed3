//! Ragged lists and variable-shape tensors as values plus offsets.

mod common;

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, ListArray, ListViewArray, NullArray};
use arrow_buffer::OffsetBuffer;
use arrow_device::{
    ArrowOptions, Column, ColumnKind, CopyPolicy, CopyReason, DType, DeviceArray, Error, Options,
    PadOptions, Ragged, Tensor,
};
use arrow_schema::{DataType, Field};
use common::{arange, column, floats};

fn never() -> Options {
    Options::new().copy(CopyPolicy::Never)
}

fn rows(ragged: &Ragged) -> Vec<Vec<i32>> {
    (0..ragged.len()).map(|row| ragged.row(row).unwrap().to_vec().unwrap()).collect()
}

/// Rows of the given shapes over 0, 1, 2, ..., under this metadata.
fn tensors(shapes: &[[i32; 2]], json: &str) -> Column {
    let ends = shapes.iter().scan(0, |end, [a, b]| {
        *end += a * b;
        Some(*end)
    });
    let offsets: Vec<i32> = [0].into_iter().chain(ends).collect();
    let ragged = Ragged::new(arange(&[offsets[shapes.len()] as usize]), offsets.into()).unwrap();
    let ragged =
        ragged.with_shapes(Tensor::from_vec(shapes.concat(), &[shapes.len(), 2]).unwrap()).unwrap();
    let (field, array) = ragged.into_arrow("x").unwrap();
    assert_eq!(
        (field.extension_type_name(), field.extension_type_metadata()),
        (Some("arrow.variable_shape_tensor"), Some("{}"))
    );
    Column::new(common::extension(&array, "arrow.variable_shape_tensor", json), [array])
}

#[test]
fn lists_go_both_ways_as_views() {
    for offsets in [Tensor::from(vec![0_i32, 1, 1, 4]), Tensor::from(vec![0_i64, 1, 1, 4])] {
        let values = arange(&[4, 2]);
        let pointers = (values.host_ptr(), offsets.host_ptr());
        let (field, array) = Ragged::new(values, offsets.clone()).unwrap().into_arrow("x").unwrap();
        assert_eq!(
            matches!(field.data_type(), DataType::LargeList(_)),
            offsets.dtype() == DType::I64
        );

        let ragged = Column::new(field, [array]).to_ragged(&never()).unwrap();
        assert_eq!((ragged.values().host_ptr(), ragged.offsets().host_ptr()), pointers);
        assert_eq!(ragged.row(2).unwrap().shape(), [3, 2]);
        assert_eq!(rows(&ragged), [vec![0, 1], vec![], vec![2, 3, 4, 5, 6, 7]]);
        assert_eq!(ragged.into_parts().0.into_vec::<i32>().unwrap().len(), 8);
    }
}

#[test]
fn a_slice_has_its_own_values_and_offsets_from_zero() {
    let lists = [Some(vec![None]), Some(vec![Some(1), Some(2)]), None, Some(vec![Some(3)])];
    let array: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(lists));
    assert_error!(column(array.slice(1, 3)).to_ragged(&never()), Error::Null { row: 1, .. });
    assert_error!(column(array.slice(0, 2)).to_ragged(&never()), Error::Null { row: 0, .. });

    let ragged = column(array.slice(1, 3)).to_ragged(&never().fill(0)).unwrap();
    assert_eq!(
        (floats(ragged.offsets()), floats(ragged.values())),
        (vec![0.0, 2.0, 2.0, 3.0], vec![1.0, 2.0, 3.0])
    );

    let chunked = Column::new(column(array.clone()).field().clone(), [array.slice(3, 1), array]);
    assert_error!(
        chunked.to_ragged(&never().fill(9)),
        Error::CopyRequired { reason: CopyReason::Chunks, .. }
    );
    assert_eq!(
        rows(&chunked.to_ragged(&Options::new().fill(9)).unwrap()),
        [vec![3], vec![9], vec![1, 2], vec![], vec![3]]
    );
}

#[test]
fn list_views_are_laid_end_to_end() {
    let (_, values) = arange(&[5]).into_arrow("x").unwrap();
    let item = Field::new_list_field(DataType::Int32, true);
    let views = column(Arc::new(ListViewArray::new(
        item.into(),
        vec![3, 0, 1].into(),
        vec![2, 0, 3].into(),
        values,
        None,
    )));
    assert_eq!(
        rows(&views.to_ragged(&Options::new()).unwrap()),
        [vec![3, 4], vec![], vec![1, 2, 3]]
    );
}

#[test]
fn each_row_of_a_variable_shape_tensor_is_a_view() {
    for json in ["", "{}", r#"{"uniform_shape":[2,null],"permutations":null}"#] {
        let ragged = tensors(&[[2, 1], [2, 3]], json).to_ragged(&never()).unwrap();
        let second = ragged.row(1).unwrap();
        assert_eq!(
            (second.shape(), second.host_ptr()),
            (&[2, 3][..], ragged.values().host_ptr().map(|start| start.wrapping_add(8)))
        );
        assert_error!(ragged.row(2), Error::OutOfBounds { .. });
    }
    let json = r#"{"dim_names":["h","w"],"permutation":[1,0]}"#;
    let permuted = tensors(&[[1, 1], [2, 3]], json);
    let sliced = Column::new(permuted.field().clone(), [permuted.chunks()[0].slice(1, 1)])
        .to_ragged(&never())
        .unwrap();
    assert_eq!(rows(&sliced), [[1, 4, 2, 5, 3, 6]]);
    assert_eq!(sliced.row(0).unwrap().dim_names().unwrap(), ["w", "h"]);

    let stored = common::through_parquet(&common::batch([sliced.into_arrow("x").unwrap()]));
    assert_eq!(stored.schema().field(0).extension_type_metadata(), Some(json));
    assert_eq!(
        rows(&Column::from_batches(&[stored], "x").unwrap().to_ragged(&never()).unwrap()),
        [[1, 4, 2, 5, 3, 6]]
    );
}

#[test]
fn variable_shapes_that_agree_are_one_tensor() {
    assert_eq!(
        tensors(&[[2, 3]; 2], r#"{"permutation":[1,0]}"#).to_tensor(&never()).unwrap().shape(),
        [2, 3, 2]
    );
    assert_error!(tensors(&[[2, 3], [3, 2]], "{}").to_tensor(&never()), Error::Ragged { row: 1, found, .. } if found == &[3, 2]);
}

#[test]
fn bad_offsets_and_shapes_are_handed_back() {
    for offsets in [vec![], vec![0, 5], vec![2, 1], vec![-1, 0]] {
        let (values, returned) =
            Ragged::new(arange(&[4]), Tensor::from(offsets.clone())).unwrap_err().into_inner();
        assert_eq!((values.len(), returned.to_vec::<i32>().unwrap()), (4, offsets));
    }
    assert_error!(Ragged::new(arange(&[4]), vec![0_f32].into()), Error::WrongDType { .. });
    let ragged = Ragged::new(arange(&[4]), vec![0, 4].into()).unwrap();
    assert_error!(ragged.clone().with_shapes(arange(&[1, 2])), Error::InvalidArgument { .. });
    assert_error!(ragged.with_shapes(arange(&[2, 2])), Error::WrongShape { .. });
    assert_error!(
        column(arange(&[2]).into_arrow("x").unwrap().1).to_ragged(&never()),
        Error::UnsupportedType { .. }
    );
}

#[test]
fn offsets_that_foreign_code_could_change_are_copied_for_arrow() {
    let offsets = Tensor::from(vec![0, 4]);
    let _export = offsets.clone().into_dlpack().unwrap();
    let (_, array) = Ragged::new(arange(&[4]), offsets.clone()).unwrap().into_arrow("x").unwrap();
    assert_ne!(Some(array.to_data().buffers()[0].as_ptr()), offsets.host_ptr());
}

#[test]
fn lists_of_only_nulls_are_not_tensors() {
    let images = tensors(&[[1, 2]], "{}");
    let images =
        DeviceArray::from_arrow(images.field().clone(), images.chunks()[0].clone()).unwrap();
    let mut lists: ArrayRef = Arc::new(NullArray::new(1));
    for _ in 0..2 {
        let item = Field::new_list_field(lists.data_type().clone(), true).into();
        lists = Arc::new(ListArray::new(item, OffsetBuffer::from_lengths([1]), lists, None));
        let field = Field::new("x", lists.data_type().clone(), true);
        let lists = DeviceArray::from_arrow(field, lists.clone()).unwrap();
        for chunks in [[images.clone(), lists.clone()], [lists, images.clone()]] {
            let padded = Column::from_device_arrays(&chunks)
                .unwrap()
                .pad(&PadOptions::new(), &Options::new());
            assert_error!(padded, Error::MalformedColumn { reason, .. } if reason.contains("batch 1"));
        }
    }
}

#[test]
fn tensors_without_axes_keep_their_one_value() {
    let lists = ArrowOptions::new().kind(ColumnKind::FixedSizeList);
    let (field, array) = arange(&[3, 1]).into_arrow_with("x", &lists).unwrap();
    let declared = field.clone().with_metadata(HashMap::from([
        ("ARROW:extension:name".to_owned(), "arrow.fixed_shape_tensor".to_owned()),
        ("ARROW:extension:metadata".to_owned(), r#"{"shape":[]}"#.to_owned()),
    ]));
    for field in [field, declared] {
        let (column, options) =
            (Column::new(field, [array.clone()]), Options::new().row_shape::<usize>(&[]));
        let (values, mask) = column.pad(&PadOptions::new(), &options).unwrap();
        assert_eq!((floats(&values), floats(&mask)), (vec![0.0, 1.0, 2.0], vec![1.0; 3]));
        assert_eq!(rows(&column.to_ragged(&options).unwrap()), [[0], [1], [2]]);
    }
}
