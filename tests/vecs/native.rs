//! Buffers that Arrow owns, the sizes that it counts, and tensors from Rust's other containers.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Float32Type;
use arrow_array::{Array, ArrayRef, Float32Array};
use arrow_device::half::bf16;
use arrow_device::{ArrowOptions, CopyPolicy, CopyReason, DType, Error, Options, Ragged, Tensor};
use bytemuck::{Pod, Zeroable};

fn native() -> ArrowOptions {
    ArrowOptions::new().native(true)
}

fn double_in_place(array: ArrayRef) -> Result<Float32Array, Float32Array> {
    let numbers = array.as_primitive::<Float32Type>().clone();
    drop(array);
    numbers.unary_mut(|x| 2.0 * x)
}

#[test]
fn arrows_in_place_kernels_work_on_a_native_cast() {
    let cast =
        || Tensor::from(vec![1_u8, 2]).contiguous_with(&Options::new().dtype(DType::F32)).unwrap();
    assert!(double_in_place(cast().into_arrow("x").unwrap().1).is_err());
    let tensor = cast();
    let pointer = tensor.host_ptr().unwrap();
    let (_, array) = tensor.into_arrow_with("x", &native().copy(CopyPolicy::Never)).unwrap();
    let doubled = double_in_place(array).unwrap();
    assert_eq!(
        (doubled.values().as_ptr().cast(), &doubled.values()[..]),
        (pointer, &[2.0, 4.0][..])
    );
}

#[test]
fn memory_that_arrow_cannot_own_is_copied_or_refused() {
    let held = Tensor::from(vec![1_f32, 2.0]);
    let tail = Tensor::from(vec![0_f32, 1.0, 2.0]).slice(0, 1.., 1).unwrap();
    let borrowed = Tensor::from_owner([1_f32, 2.0], &[2]).unwrap();
    for tensor in [held.clone(), tail, borrowed] {
        let refused = tensor.into_arrow_with("x", &native().copy(CopyPolicy::Never)).unwrap_err();
        assert!(matches!(
            refused.error(),
            Error::CopyRequired { reason: CopyReason::NotNative, .. }
        ));
        assert!(refused.to_string().contains("the `copy` option, or leave `native` out"));
        let (tensor, never) = (refused.into_inner(), ArrowOptions::new().copy(CopyPolicy::Never));
        let (_, view) = tensor.clone().into_arrow_with("x", &never).unwrap();
        assert_eq!(view.as_primitive::<Float32Type>().values(), &[1.0, 2.0]);
        let (_, array) = tensor.into_arrow_with("x", &native()).unwrap();
        assert_eq!(double_in_place(array).unwrap().values(), &[2.0, 4.0]);
    }
    assert_eq!(held.as_slice::<f32>().unwrap(), [1.0, 2.0]);
}

#[test]
fn every_call_that_makes_arrays_can_make_them_native() {
    let matrix = Tensor::from_vec(vec![1_f32, 2.0, 3.0, 4.0], &[2, 2]).unwrap();
    let (_, columns, _) = matrix.into_record_batch(["a", "b"], &native()).unwrap().into_parts();
    let doubled: Vec<_> =
        columns.into_iter().map(|it| double_in_place(it).unwrap().values().to_vec()).collect();
    assert_eq!(doubled, [[2.0, 6.0], [4.0, 8.0]]);

    let lists = Ragged::new(vec![1_f32, 2.0].into(), vec![0, 2].into()).unwrap();
    let (_, offsets, items, _) =
        lists.into_arrow_with("x", &native()).unwrap().1.as_list::<i32>().clone().into_parts();
    assert_eq!(offsets.into_inner().into_inner().into_vec::<i32>(), Ok(vec![0, 2]));
    assert_eq!(double_in_place(items).unwrap().values(), &[2.0, 4.0]);

    let halves = Tensor::from(vec![bf16::ONE; 3]);
    let pointer = halves.host_ptr().unwrap();
    let bytes = halves
        .into_arrow_with("x", &native().copy(CopyPolicy::Never))
        .unwrap()
        .1
        .to_data()
        .buffers()[0]
        .clone();
    assert_eq!(bytes.into_mutable().unwrap().as_ptr(), pointer);
}

#[test]
fn arrow_counts_the_whole_allocation_that_a_slice_keeps_alive() {
    let tensor = Tensor::from(vec![0_i64; 1 << 20]);
    for rows in [0..10, 500..510] {
        let (_, array) = tensor.slice(0, rows, 1).unwrap().into_arrow("x").unwrap();
        assert_eq!((array.len(), array.get_buffer_memory_size()), (10, 8 << 20));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Point {
    x: f32,
    y: f32,
    z: f32,
}

#[test]
fn structs_come_back_from_a_view_of_one_field() {
    let mut points = Vec::with_capacity(7);
    points.extend([0.0, 10.0].map(|x| Point { x, y: x + 1.0, z: x + 2.0 }));
    let (pointer, matrix) = (points.as_ptr(), Tensor::from_vec_of_structs::<f32, _>(points));
    assert_eq!(matrix.shape(), [2, 3]);
    let export = matrix.select(1, 2).unwrap().slice(0, .., -1).unwrap().into_dlpack().unwrap();
    // SAFETY: our own export.
    let zs = unsafe { Tensor::from_dlpack(export) }.unwrap();
    assert_eq!(zs.to_vec::<f32>().unwrap(), [12.0, 2.0]);

    let refused = zs.into_vec_of_structs::<Point>().unwrap_err();
    assert!(matches!(refused.error(), Error::Shared));
    drop(matrix);
    let refused = refused.into_inner().into_vec_of_structs::<[f32; 2]>().unwrap_err();
    assert!(matches!(refused.error(), Error::AllocationLayout { .. }));
    let points = refused.into_inner().into_vec_of_structs::<Point>().unwrap();
    assert_eq!(
        (points.as_ptr(), points.len(), points.capacity(), points[1].y),
        (pointer, 2, 7, 11.0)
    );
}

#[test]
fn a_box_or_an_arc_comes_back_from_any_sole_view() {
    let boxed: Box<[i32]> = Box::new([1, 2, 3, 4]);
    let pointer = boxed.as_ptr();
    let boxed = Tensor::from_owner_mut(boxed, &[3]).unwrap_err().into_inner();
    let mut column = Tensor::from_owner_mut(boxed, &[2, 2]).unwrap().select(1, 1).unwrap();
    column.view_mut::<i32>().unwrap()[[0]] = 9;
    let boxed: Box<[i32]> = column.into_owner().unwrap();
    assert_eq!((boxed.as_ptr(), &*boxed), (pointer, &[1, 9, 3, 4][..]));

    let shared: Arc<[f32]> = Arc::from([0.5; 4]);
    let (field, array) =
        Tensor::from_owner(shared.clone(), &[2, 2]).unwrap().into_arrow("x").unwrap();
    let mut row = Tensor::from_arrow(&field, array).unwrap().select(0, 1).unwrap();
    assert!(matches!(row.as_mut_slice::<f32>(), Err(Error::NotExclusive)));
    assert!(Arc::ptr_eq(&row.into_owner::<Arc<[f32]>>().unwrap(), &shared));
}
