//! Layouts, views and copies, against brute force.

mod common;

use arrow_device::half::{bf16, f16};
use arrow_device::num_complex::Complex;
use arrow_device::{
    CopyPolicy, CopyReason, DType, Device, DeviceBuffer, Element, Error, Layout, Options, Tensor,
};
use common::{ROOM, any_layout, arange, indices, positions};
use proptest::prelude::*;

/// Each element's value is its position.
fn over_positions(layout: Layout) -> Tensor {
    Tensor::new(arange(&[ROOM]).into_buffer().unwrap(), DType::I32, layout).unwrap()
}

fn values(tensor: &Tensor) -> Vec<usize> {
    tensor.to_vec::<i32>().unwrap().into_iter().map(|value| value as usize).collect()
}

proptest! {
    #![proptest_config(common::config(1000))]

    #[test]
    fn views_and_copies_read_the_layouts_positions(layout in any_layout()) {
        let (tensor, expected) = (over_positions(layout.clone()), positions(&layout));
        let view = tensor.view::<i32>().unwrap();
        prop_assert_eq!(&values(&tensor), &expected);
        prop_assert!(view.iter().map(|&value| value as usize).eq(expected.iter().copied()));
        prop_assert!(indices(layout.shape()).iter().map(|index| *view.get(index).unwrap() as usize).eq(expected.iter().copied()));
        prop_assert!(common::floats(&tensor).iter().map(|&value| value as usize).eq(expected.iter().copied()));
        if let Ok(rows) = view.rows() {
            prop_assert!(rows.flatten().map(|&value| value as usize).eq(expected.iter().copied()));
        }
        let adjacent = expected.windows(2).all(|pair| pair[1] == pair[0] + 1);
        prop_assert_eq!(layout.is_contiguous(), adjacent);
        prop_assert_eq!(tensor.contiguous().unwrap().host_ptr() == tensor.host_ptr(), adjacent);
    }

    #[test]
    fn a_layout_fits_exactly_the_buffers_that_hold_its_last_element(layout in any_layout()) {
        let needed = positions(&layout).into_iter().max().map_or(0, |last| last + 1);
        let fits = |len| Tensor::new(vec![0_u16; len].into(), DType::U16, layout.clone()).is_ok();
        prop_assert!(fits(needed) && (needed == 0 || !fits(needed - 1)));
    }

    #[test]
    fn reshape_is_a_view_whenever_strides_can_say_it(layout in any_layout(), cut in 1..7_usize, again in 1..4_usize) {
        let expected = positions(&layout);
        prop_assume!(!expected.is_empty());
        let first = (1..=cut).rfind(|part| expected.len().is_multiple_of(*part)).unwrap();
        let second = (1..=again).rfind(|part| (expected.len() / first).is_multiple_of(*part)).unwrap();
        let shape = [first, second, expected.len() / first / second];

        let step = |at: usize| expected.get(at).map_or(0, |&next| next as isize - expected[0] as isize);
        let only_candidate = Layout::strided(&shape, &[step(shape[1] * shape[2]), step(shape[2]), step(1)], expected[0]);
        let possible = only_candidate.is_ok_and(|candidate| positions(&candidate) == expected);
        match layout.reshape(&shape) {
            Ok(reshaped) => prop_assert_eq!(positions(&reshaped), expected),
            Err(error) => prop_assert!(!possible, "{}", error),
        }
    }

    #[test]
    fn slices_pick_the_right_indices(layout in any_layout(), axis in 0..4_usize, a in 0..5_usize, b in 0..5_usize, step in -3..4_isize) {
        prop_assume!(layout.rank() > 0 && step != 0);
        let axis = axis % layout.rank();
        let (start, end) = (a.min(b).min(layout.shape()[axis]), a.max(b).min(layout.shape()[axis]));
        let mut picked: Vec<usize> = (start..end).collect();
        if step < 0 {
            picked.reverse();
        }
        let picked: Vec<usize> = picked.into_iter().step_by(step.unsigned_abs()).collect();

        let tensor = over_positions(layout);
        let (view, sliced) = (tensor.view::<i32>().unwrap(), tensor.slice(axis, start..end, step).unwrap());
        prop_assert_eq!(sliced.shape()[axis], picked.len());
        let expected = indices(sliced.shape()).into_iter().map(|mut index| {
            index[axis] = picked[index[axis]];
            *view.get(&index).unwrap() as usize
        });
        prop_assert_eq!(values(&sliced), expected.collect::<Vec<_>>());
    }
}

#[test]
fn large_strided_copies_and_casts_cross_block_borders() {
    let tensor = arange(&[3, 701, 523]);
    for view in [
        tensor.permute(&[0, 2, 1]).unwrap(),
        tensor.permute(&[1, 2, 0]).unwrap(),
        tensor.slice(2, .., -1).unwrap(),
        tensor.slice(1, 1.., 2).unwrap(),
        tensor.reshape(&[tensor.len()]).unwrap().slice(0, .., -1).unwrap(),
    ] {
        let expected: Vec<i32> = view.view::<i32>().unwrap().iter().copied().collect();
        assert!(view.to_vec::<i32>().unwrap() == expected);
        assert!(common::floats(&view).into_iter().eq(expected.into_iter().map(f64::from)));
    }
}

#[test]
fn bad_shapes_are_errors_that_hand_the_input_back() {
    let rejected = Tensor::from_vec(vec![1_u8, 2, 3], &[2, 2]).unwrap_err();
    assert_eq!(rejected.to_string(), "the shape [2, 2] needs 4 values, and 3 were given");
    assert_eq!(rejected.into_inner(), [1, 2, 3]);
    assert_error!(Layout::row_major(&[usize::MAX, 2]), Error::Overflow);
    assert_error!(Layout::row_major(&[0, 1 << 62, 4]), Error::Overflow);
    assert_error!(Layout::row_major(&[1; 65]), Error::Limit { limit: 64, found: 65, .. });
    assert_error!(Layout::strided(&[3], &[isize::MIN], 0), Error::Overflow);
    assert_error!(Layout::strided(&[3], &[-1], 1), Error::OutOfBounds { index: -1, .. });
    assert_error!(Layout::strided(&[2], &[1], usize::MAX), Error::Overflow);
    assert_error!(Layout::strided(&[2], &[], 0), Error::InvalidArgument { .. });
    assert_error!(
        Tensor::new(vec![0_u8].into(), DType::F64, Layout::row_major(&[1 << 61]).unwrap()),
        Error::Overflow
    );

    let tensor = arange(&[2, 3]);
    assert_error!(tensor.reshape(&[4]), Error::InvalidArgument { .. });
    assert_error!(tensor.permute(&[0, 0]), Error::InvalidArgument { .. });
    assert_error!(tensor.slice(2, .., 1), Error::OutOfBounds { .. });
    assert_error!(tensor.slice(0, ..3, 1), Error::OutOfBounds { .. });
    assert_error!(tensor.slice(0, .., 0), Error::InvalidArgument { .. });
    assert_error!(tensor.select(1, 3), Error::OutOfBounds { .. });
    assert_error!(tensor.broadcast(&[4, 3]), Error::InvalidArgument { .. });
    assert_error!(
        tensor.as_slice::<f32>(),
        Error::WrongDType { expected: DType::F32, found: DType::I32, .. }
    );
    assert_eq!(tensor.slice(1, .., isize::MIN).unwrap().to_vec::<i32>().unwrap(), [2, 5]);
}

#[test]
fn wild_strides_on_axes_of_one_element_are_harmless() {
    let tensor =
        over_positions(Layout::strided(&[1, 3, 1], &[isize::MAX, 2, isize::MIN], 1).unwrap());
    assert_eq!(values(&tensor), [1, 3, 5]);
    assert_eq!(values(&tensor.slice(0, .., -5).unwrap().reshape(&[3]).unwrap()), [1, 3, 5]);
    assert_eq!(tensor.view::<i32>().unwrap().iter().sum::<i32>(), 9);
}

#[test]
fn a_copy_that_cannot_be_had_is_an_error() {
    let huge = Tensor::from(vec![1_u8]).broadcast(&[1 << 60]).unwrap();
    assert_error!(huge.contiguous(), Error::OutOfMemory { bytes, .. } if *bytes == 1 << 60);
    assert_error!(huge.contiguous_with(&Options::new().dtype(DType::F64)), Error::Overflow);
    assert!(Tensor::from(vec![true]).broadcast(&[1 << 60]).unwrap().view::<bool>().is_ok());
}

#[test]
fn the_copy_policy_is_obeyed() {
    let (tensor, never) = (arange(&[2, 3]), Options::new().copy(CopyPolicy::Never));
    assert_eq!(tensor.contiguous_with(&never).unwrap().host_ptr(), tensor.host_ptr());
    assert_ne!(
        tensor.contiguous_with(&Options::new().copy(CopyPolicy::Always)).unwrap().host_ptr(),
        tensor.host_ptr()
    );
    assert_error!(
        tensor.permute(&[1, 0]).unwrap().contiguous_with(&never),
        Error::CopyRequired { reason: CopyReason::NotContiguous, .. }
    );
    assert_error!(
        tensor.contiguous_with(&never.dtype(DType::F32)),
        Error::CopyRequired { reason: CopyReason::Cast, .. }
    );
}

fn cast<S: Element, D: Element>(value: S) -> Option<D> {
    match Tensor::from(vec![value]).contiguous_with(&Options::new().dtype(D::DTYPE)) {
        Ok(tensor) => Some(tensor.to_vec::<D>().unwrap()[0]),
        Err(Error::Cast { row: 0, .. }) => None,
        Err(error) => panic!("{error}"),
    }
}

#[test]
fn casts_round_into_floats_and_never_change_an_integer() {
    assert_eq!((cast::<i64, i32>(1 << 31), cast::<i64, i32>(-(1 << 31))), (None, Some(i32::MIN)));
    assert_eq!((cast::<i8, u64>(-1), cast::<u64, i64>((1 << 63) + 1)), (None, None));
    assert_eq!([0.5, f64::NAN, f64::INFINITY, 2_f64.powi(63)].map(cast::<f64, i64>), [None; 4]);
    assert_eq!(
        (cast::<f64, i64>(-(2_f64.powi(63))), cast::<f32, u8>(-0.0)),
        (Some(i64::MIN), Some(0))
    );
    assert_eq!([0, 1, 2].map(cast::<u8, bool>), [Some(false), Some(true), None]);
    assert_eq!(cast::<i64, f32>((1 << 24) + 1), Some(16_777_216.0));
    assert_eq!(
        (cast::<f64, f32>(1e300), cast::<f64, f32>(f64::INFINITY)),
        (None, Some(f32::INFINITY))
    );
    assert_eq!((cast::<i32, f16>(65_519), cast::<i32, f16>(65_520)), (Some(f16::MAX), None));
    assert_eq!((cast::<f32, bf16>(f32::MAX), cast::<f64, f16>(1e300)), (None, None));
    assert!(cast::<f64, bf16>(f64::NAN).unwrap().is_nan());
    assert_eq!(cast(Complex::new(1.5_f64, -2.0)), Some(Complex::new(1.5_f32, -2.0)));
    assert_error!(
        Tensor::from(vec![Complex::new(1_f32, 0.0)])
            .contiguous_with(&Options::new().dtype(DType::F32)),
        Error::UnsupportedCast { .. }
    );

    // Just past a tie, which rounding to f32 first would turn into the tie.
    assert_eq!(
        cast::<f64, f16>(1.0 + 2_f64.powi(-11) + 2_f64.powi(-40)).unwrap().to_f64(),
        1.0 + 2_f64.powi(-10)
    );
    assert_eq!(
        cast::<u64, bf16>((1 << 60) + (1 << 52) + 1).unwrap().to_f64(),
        ((1_u64 << 60) + (1 << 53)) as f64
    );

    let error = arange(&[100, 3]).contiguous_with(&Options::new().dtype(DType::I8)).unwrap_err();
    assert_eq!(error.to_string(), "row 42: 128 does not fit int8; choose a `dtype` that holds it");
}

#[test]
fn reinterpret_changes_the_last_axis() {
    let tensor = arange(&[3, 4]).slice(0, .., -2).unwrap();
    let wide = tensor.reinterpret(DType::I64).unwrap();
    assert_eq!(
        (wide.shape(), wide.strides(), wide.host_ptr()),
        (&[2, 2][..], &[-4, 1][..], tensor.host_ptr())
    );
    assert_eq!(
        values(&wide.reinterpret(DType::U8).unwrap().reinterpret(DType::I32).unwrap()),
        [8, 9, 10, 11, 0, 1, 2, 3]
    );
    assert_error!(arange(&[3]).reinterpret(DType::I64), Error::ElementSize { .. });
    assert_error!(
        tensor.slice(1, 1..3, 1).unwrap().reinterpret(DType::I64),
        Error::Misaligned { .. }
    );
    assert_error!(
        tensor.slice(1, .., 2).unwrap().reinterpret(DType::U8),
        Error::CopyRequired { .. }
    );
}

#[test]
fn writing_needs_sole_ownership_and_distinct_elements() {
    let mut tensor = arange(&[2, 2]).permute(&[1, 0]).unwrap();
    let pointer = tensor.host_ptr();
    tensor.view_mut::<i32>().unwrap()[[0, 1]] = 9;
    assert_eq!((values(&tensor), tensor.host_ptr()), (vec![0, 9, 1, 3], pointer));

    let other = tensor.clone();
    assert_error!(tensor.view_mut::<i32>(), Error::Shared);
    tensor.make_mut::<i32>().unwrap().fill(5);
    assert_eq!((values(&tensor), values(&other)), (vec![5; 4], vec![0, 9, 1, 3]));

    let mut repeated = arange(&[2]).broadcast(&[2, 2]).unwrap();
    assert_error!(repeated.view_mut::<i32>(), Error::Overlap { .. });
    repeated.make_mut::<i32>().unwrap()[[1, 1]] = 7;
    assert_eq!(values(&repeated), [0, 1, 0, 7]);
}

#[test]
fn a_tensor_gives_its_vec_only_in_its_own_order() {
    let transposed = arange(&[2, 2]).permute(&[1, 0]).unwrap();
    let transposed = transposed.into_vec::<i32>().unwrap_err().into_inner();
    assert_eq!(transposed.into_vec_or_copy::<i32>().unwrap(), [0, 2, 1, 3]);

    let whole = arange(&[2, 2]);
    let (pointer, last) = (whole.host_ptr(), whole.select(0, 1).unwrap());
    drop(whole);
    let shifted =
        last.into_vec::<i32>().unwrap_err().into_inner().into_vec_or_copy::<i32>().unwrap();
    assert_eq!((Some(shifted.as_ptr().cast()), shifted), (pointer, vec![2, 3]));
}

#[test]
fn names_follow_their_axes() {
    let tensor = arange(&[1, 2, 3]).with_dim_names(["", "h", "w"]).unwrap();
    assert_eq!(
        tensor.permute(&[2, 0, 1]).unwrap().contiguous().unwrap().dim_names().unwrap(),
        ["w", "", "h"]
    );
    assert_eq!(tensor.select(1, 0).unwrap().dim_names().unwrap(), ["", "w"]);
    assert_eq!(tensor.reshape(&[6]).unwrap().dim_names(), None);
    assert_error!(tensor.with_dim_names(["a"]), Error::InvalidArgument { .. });
}

#[test]
fn debug_shows_a_summary_and_never_reads_a_device() {
    assert_eq!(
        format!("{:?}", arange(&[2, 4])),
        "Tensor { shape: [2, 4], dtype: int32, device: cpu, values: [0, 1, 2, 3, 4, 5, ...] }"
    );
    assert!(format!("{:?}", Tensor::from(vec![Complex::new(1_f32, -2.0)])).contains("[1.0-2.0i]"));
    // SAFETY: nothing here can read this device, so any address will do.
    let buffer = unsafe {
        DeviceBuffer::from_raw(std::ptr::without_provenance(64), 4, Device::Cuda(0), || ())
    };
    let tensor = Tensor::new(buffer, DType::F32, Layout::row_major(&[]).unwrap()).unwrap();
    assert_eq!(format!("{tensor:?}"), "Tensor { shape: [], dtype: float32, device: cuda:0 }");
}

#[cfg(feature = "ndarray")]
mod with_ndarray {
    use ndarray::{Array, ArrayViewD, ArrayViewMutD, s};

    use super::*;

    #[test]
    fn owned_arrays_go_in_and_out_without_a_copy() {
        let whole = || Array::from_iter(0..60).into_shape_with_order((3, 4, 5)).unwrap();
        for array in [
            whole().into_dyn(),
            whole().reversed_axes().into_dyn(),
            whole().slice_move(s![1.., ..;-1, 1..;2]).into_dyn(),
            whole().slice_move(s![.., 2, 3..]).into_dyn(),
            whole().slice_move(s![2, 3, 4]).into_dyn(),
        ] {
            let (expected, pointer) = (array.to_owned(), array.as_ptr());
            let tensor = Tensor::from_ndarray(array).unwrap();
            assert_eq!(tensor.host_ptr(), Some(pointer.cast()));
            assert!(tensor.to_vec::<i32>().unwrap().iter().eq(&expected));
            let array = tensor.into_ndarray::<i32>().unwrap();
            assert_eq!((array.as_ptr(), array), (pointer, expected));
        }
    }

    proptest! {
        #![proptest_config(common::config(1000))]

        #[test]
        fn any_layout_is_an_ndarray_view(layout in any_layout()) {
            let (mut tensor, expected) = (over_positions(layout.clone()), positions(&layout));
            let same = |array: ArrayViewD<'_, i32>| array.shape() == layout.shape() && array.iter().map(|&value| value as usize).eq(expected.iter().copied());
            prop_assert!(same(tensor.view().unwrap().into()));
            if let Ok(Ok(array)) = tensor.view_mut().map(ArrayViewMutD::try_from) {
                prop_assert!(same(array.view()));
            }
            if let Ok(array) = tensor.into_ndarray() {
                prop_assert!(same(array.view()));
            }
        }
    }
}
