//! DLPack in both directions, against a producer and a consumer that are not ours.

mod common;

use std::ffi::c_void;

use arrow_device::{CopyPolicy, CopyReason, DType, Device, Error, OwnerKind, Tensor};
use common::{Counter, arange};
use dlpark::ffi::{
    DLDataType, DLDataTypeCode, DLDevice, DLDeviceType, DLManagedTensorVersioned, DLTensor,
};
use dlpark::versioned::Dlpack;
use dlpark::{DlpackFlags, ManagedTensorBase, TryFromDlpack};

/// A C-style producer of the values 0..24, whose descriptor a test may change.
struct Producer {
    values: Vec<i32>,
    shape: Vec<i64>,
    strides: Vec<i64>,
    deleted: Counter,
}

fn produce_raw<M: ManagedTensorBase>(
    shape: &[i64],
    strides: &[i64],
    deleted: &Counter,
    change: impl FnOnce(&mut M),
) -> *mut M {
    unsafe extern "C" fn delete<M: ManagedTensorBase>(managed: *mut M) {
        // SAFETY: both boxes were leaked below, and a deleter runs once.
        unsafe { Box::from_raw(Box::from_raw(managed).manager_ctx().cast::<Producer>()) }
            .deleted
            .bump();
    }
    let producer = Box::leak(Box::new(Producer {
        values: (0..24).collect(),
        shape: shape.to_vec(),
        strides: strides.to_vec(),
        deleted: deleted.clone(),
    }));
    let tensor = DLTensor {
        data: producer.values.as_mut_ptr().cast(),
        device: DLDevice::CPU,
        ndim: shape.len() as i32,
        dtype: DType::I32.to_dlpack(),
        shape: producer.shape.as_mut_ptr(),
        strides: if strides.is_empty() {
            std::ptr::null_mut()
        } else {
            producer.strides.as_mut_ptr()
        },
        byte_offset: 0,
    };
    let mut managed = M::from_parts(tensor, std::ptr::from_mut(producer).cast(), Some(delete::<M>));
    change(&mut managed);
    Box::into_raw(Box::new(managed))
}

fn produce(
    shape: &[i64],
    strides: &[i64],
    deleted: &Counter,
    change: impl FnOnce(&mut DLTensor),
) -> Dlpack {
    // SAFETY: a fresh managed tensor.
    unsafe {
        Dlpack::from_raw(produce_raw(
            shape,
            strides,
            deleted,
            |managed: &mut DLManagedTensorVersioned| change(&mut managed.dl_tensor),
        ))
    }
    .unwrap()
}

fn import<M: ManagedTensorBase + 'static>(
    dlpack: dlpark::Managed<M>,
) -> Result<Tensor, arrow_device::Rejected<dlpark::Managed<M>>> {
    // SAFETY: every descriptor here that passes the checks describes its producer's values.
    unsafe { Tensor::from_dlpack(dlpack) }
}

fn header(dlpack: &Dlpack) -> DLTensor {
    // SAFETY: the version is the current one.
    *unsafe { dlpack.tensor() }
}

#[test]
fn another_consumer_reads_our_export_in_place() {
    let tensor = arange(&[2, 3, 4]).select(1, 1).unwrap();
    let export = tensor.clone().into_dlpack().unwrap();
    // SAFETY: host memory that nobody writes.
    let view = unsafe { ndarray::ArrayViewD::<i32>::try_from_dlpack(&export, ()) }.unwrap();
    assert_eq!(view, ndarray::array![[4, 5, 6, 7], [16, 17, 18, 19]].into_dyn());
    assert_eq!((Some(view.as_ptr().cast()), header(&export).byte_offset), (tensor.host_ptr(), 0));
}

#[test]
fn an_import_is_a_view_and_is_deleted_once_after_its_last_holder() {
    let deleted = Counter::default();
    let dlpack = produce(&[2, 3], &[-12, 2], &deleted, |tensor| tensor.byte_offset = 48);
    let first = header(&dlpack).data.cast::<u8>().wrapping_add(48).cast_const();
    let mut tensor = import(dlpack).unwrap();
    assert_eq!((tensor.host_ptr(), tensor.owner_kind()), (Some(first), OwnerKind::Dlpack));
    assert_eq!(tensor.to_vec::<i32>().unwrap(), [12, 14, 16, 0, 2, 4]);
    assert_error!(tensor.view_mut::<i32>(), Error::NotExclusive);
    assert_error!(tensor.clone().into_buffer(), Error::CopyRequired { .. });

    let export = tensor.into_dlpack().unwrap();
    assert_eq!((export.flags(), deleted.get()), (DlpackFlags::READ_ONLY, 0));
    drop(export);
    assert_eq!(deleted.get(), 1);
}

#[test]
fn a_byte_offset_is_honoured_and_folded_on_export() {
    let dlpack = produce(&[4], &[1], &Counter::default(), |tensor| tensor.byte_offset = 32);
    let data = header(&dlpack).data;
    let tensor = import(dlpack).unwrap();
    assert_eq!(tensor.as_slice::<i32>().unwrap(), [8, 9, 10, 11]);
    let export = tensor.into_dlpack().unwrap();
    assert_eq!(
        (header(&export).data, header(&export).byte_offset),
        (data.wrapping_byte_add(32), 0)
    );
}

#[test]
fn null_strides_are_row_major_at_any_version() {
    let deleted = Counter::default();
    for minor in [0, 1, 2, 3, 99] {
        let raw = produce_raw(&[2, 3], &[], &deleted, |managed: &mut DLManagedTensorVersioned| {
            managed.version.minor = minor
        });
        // SAFETY: a fresh managed tensor.
        assert_eq!(import(unsafe { Dlpack::from_raw(raw) }.unwrap()).unwrap().strides(), [3, 1]);
    }
    // SAFETY: a fresh managed tensor.
    let legacy =
        unsafe { dlpark::legacy::Dlpack::from_raw(produce_raw(&[2, 3], &[], &deleted, |_| ())) }
            .unwrap();
    assert_eq!(import(legacy).unwrap().strides(), [3, 1]);
    assert_eq!(deleted.get(), 6);
}

#[test]
fn strides_of_single_axes_do_not_force_a_copy() {
    for (shape, strides) in [(&[1, 7][..], &[1, 1][..]), (&[1], &[0])] {
        let tensor = import(produce(shape, strides, &Counter::default(), |_| ())).unwrap();
        let pointer = tensor.host_ptr();
        let (field, array) = tensor.into_arrow("x").unwrap();
        assert_eq!(Tensor::from_arrow(&field, array).unwrap().host_ptr(), pointer);
    }
}

#[test]
fn an_empty_tensor_has_null_data_both_ways() {
    let deleted = Counter::default();
    let tensor =
        import(produce(&[0, 3], &[0, 0], &deleted, |tensor| tensor.data = std::ptr::null_mut()))
            .unwrap();
    let (field, array) = tensor.into_arrow("x").unwrap();
    assert_eq!((array.len(), deleted.get()), (0, 1));
    let tensor = Tensor::from_arrow(&field, array).unwrap();
    assert_eq!(tensor.shape(), [0, 3]);
    assert!(header(&tensor.into_dlpack().unwrap()).data.is_null());
}

#[test]
fn a_malformed_descriptor_is_handed_back_and_deleted_once() {
    type Change = fn(&mut DLTensor);
    let cases: [(&[i64], &[i64], Change); 13] = [
        (&[-1], &[1], |_| ()),
        (&[1 << 62, 4], &[], |_| ()),
        (&[3], &[i64::MAX], |_| ()),
        (&[3], &[-(1 << 58)], |_| ()),
        (&[1; 65], &[], |_| ()),
        (&[2], &[1], |tensor| tensor.ndim = -1),
        (&[2], &[1], |tensor| tensor.shape = std::ptr::null_mut()),
        (&[2], &[1], |tensor| tensor.data = std::ptr::null_mut()),
        (&[2], &[1], |tensor| tensor.byte_offset = u64::MAX),
        (&[2], &[1], |tensor| tensor.dtype.bits = 4),
        (&[2], &[1], |tensor| tensor.dtype.lanes = 0),
        (&[2], &[1], |tensor| tensor.device.device_type = DLDeviceType(0)),
        (&[2], &[1], |tensor| tensor.device = DLDevice::cuda(-1)),
    ];
    for (shape, strides, change) in cases {
        let deleted = Counter::default();
        let (input, error) =
            import(produce(shape, strides, &deleted, change)).unwrap_err().into_parts();
        assert!(
            matches!(error, Error::Descriptor { .. } | Error::Overflow | Error::Limit { .. }),
            "{error}"
        );
        assert_eq!(deleted.get(), 0);
        drop(input);
        assert_eq!(deleted.get(), 1);
    }
}

#[test]
fn a_foreign_major_version_is_only_deleted() {
    let deleted = Counter::default();
    let dlpack = produce(&[2], &[1], &deleted, |tensor| tensor.shape = std::ptr::dangling_mut());
    // SAFETY: the header is ours to change.
    unsafe { (*dlpack.as_ptr()).version.major = 2 };
    assert_error!(import(dlpack), Error::Descriptor { reason, .. } if reason.contains("major version is 2"));
    assert_eq!(deleted.get(), 1);
}

#[test]
fn a_null_deleter_is_not_called() {
    let (deleted, mut deleter) = (Counter::default(), None);
    let raw = produce_raw(&[2], &[1], &deleted, |managed: &mut DLManagedTensorVersioned| {
        deleter = managed.deleter.take()
    });
    // SAFETY: a fresh managed tensor.
    drop(import(unsafe { Dlpack::from_raw(raw) }.unwrap()).unwrap());
    assert_eq!(deleted.get(), 0);
    // SAFETY: nothing has freed it.
    unsafe { deleter.unwrap()(raw) };
}

#[test]
fn only_the_sole_owner_of_its_memory_exports_writable() {
    let flags = |tensor: Tensor| tensor.into_dlpack().unwrap().flags();
    let shared = arange(&[4]);
    assert_eq!(flags(shared.clone()), DlpackFlags::READ_ONLY);
    assert_eq!(flags(shared), DlpackFlags::empty());
    let repeated = arange(&[1]).broadcast(&[3]).unwrap();
    assert_eq!(flags(repeated), DlpackFlags::READ_ONLY);

    let array = std::sync::Arc::new(arrow_array::Int32Array::from(vec![1, 2]));
    let view = |array| common::column(array).to_tensor(&Default::default()).unwrap();
    assert_eq!(flags(view(array.clone())), DlpackFlags::READ_ONLY);
    assert_eq!(flags(view(array)), DlpackFlags::empty());
}

#[test]
fn a_legacy_export_copies_what_is_read_only() {
    let tensor = arange(&[4]);
    let pointer = tensor.host_ptr();
    assert_error!(
        tensor.clone().into_legacy_dlpack(CopyPolicy::Never),
        Error::CopyRequired { reason: CopyReason::ReadOnly, .. }
    );
    let copy = import(tensor.clone().into_legacy_dlpack(CopyPolicy::IfNeeded).unwrap()).unwrap();
    assert_ne!(copy.host_ptr(), pointer);
    assert_eq!(copy.to_vec::<i32>().unwrap(), [0, 1, 2, 3]);
    let values = import(tensor.into_legacy_dlpack(CopyPolicy::Never).unwrap())
        .unwrap()
        .into_vec::<i32>()
        .unwrap();
    assert_eq!(Some(values.as_ptr().cast()), pointer);
}

#[test]
fn our_own_export_finds_its_owner_even_from_the_middle() {
    let tail = arange(&[6]).slice(0, 2.., -1).unwrap();
    let mut tail = import(tail.into_dlpack().unwrap()).unwrap();
    assert_eq!(tail.owner_kind(), OwnerKind::Vec);
    tail.view_mut::<i32>().unwrap()[[0]] = 9;
    assert_eq!(tail.to_vec::<i32>().unwrap(), [9, 4, 3, 2]);
}

#[test]
fn a_vec_comes_back_from_another_librarys_wrapper() {
    let export = arange(&[6]).into_dlpack().unwrap();
    let data = header(&export).data;
    let mut wrapper =
        dlpark::metadata::Dynamic::new([6], [-1]).initialize(Box::new(export)).unwrap();
    wrapper
        .set_data(data)
        .set_byte_offset(20)
        .set_dtype(DType::I32.to_dlpack())
        .set_device(DLDevice::CPU);
    // SAFETY: the wrapper holds the export, and describes its values in reverse.
    let reversed = import(unsafe { wrapper.finish() }).unwrap();
    let tensor = reversed.slice(0, .., -1).unwrap();
    drop(reversed);
    let values = tensor.into_vec::<i32>().unwrap();
    assert_eq!(values.as_ptr(), data.cast());
}

#[test]
fn unreadable_devices_pass_through_untouched() {
    let handle = std::ptr::without_provenance_mut::<c_void>(0x7000);
    for device_type in [DLDeviceType::OPENCL, DLDeviceType::ROCM, DLDeviceType(21)] {
        let (deleted, device) = (Counter::default(), DLDevice { device_type, device_id: 3 });
        let tensor = import(produce(&[2, 3], &[1, 2], &deleted, |tensor| {
            (tensor.data, tensor.byte_offset, tensor.device) = (handle, 64, device)
        }))
        .unwrap();
        assert!(matches!(tensor.device(), Device::Other(_)));
        assert_eq!(tensor.device(), device.into());
        assert_eq!(DLDevice::from(tensor.device()).device_id, 3);
        assert_error!(
            tensor.contiguous(),
            Error::NotOnHost { .. } | Error::UnsupportedDevice { .. }
        );
        assert_error!(tensor.view::<i32>(), Error::NotOnHost { .. });
        let export = tensor.into_arrow("x").unwrap_err().into_inner().into_dlpack().unwrap();
        let out = header(&export);
        assert_eq!((out.data, out.byte_offset, out.device), (handle, 64, device));
        assert_eq!(export.validate().unwrap().strides().unwrap(), [1, 2]);
        drop(export);
        assert_eq!(deleted.get(), 1);
    }
}

#[test]
fn every_type_of_whole_bytes_survives_a_copy_and_a_column() {
    for (code, bits, lanes) in (0..20).flat_map(|code| {
        [
            (code, 8, 1),
            (code, 16, 1),
            (code, 32, 1),
            (code, 64, 1),
            (code, 128, 1),
            (code, 8, 3),
            (code, 4, 2),
        ]
    }) {
        let described = DLDataType { code: DLDataTypeCode(code), bits, lanes };
        let tensor = import(produce(&[2, 3], &[1, 2], &Counter::default(), |tensor| {
            tensor.dtype = described
        }))
        .unwrap();
        let dtype = tensor.dtype();
        assert_eq!((dtype.to_dlpack(), dtype.to_string().parse().ok()), (described, Some(dtype)));
        if dtype == DType::Bool {
            continue;
        }
        let bytes = |tensor: &Tensor| {
            tensor.contiguous().unwrap().into_buffer().unwrap().to_vec::<u8>().unwrap()
        };
        let (field, array) = tensor.clone().into_arrow("x").unwrap();
        let back = Tensor::from_arrow(&field, array).unwrap();
        assert_eq!(
            (back.dtype(), back.shape(), bytes(&back)),
            (dtype, &[2, 3][..], bytes(&tensor))
        );
        assert_eq!(header(&back.into_dlpack().unwrap()).dtype, described);
    }
}

#[test]
fn floats_at_an_odd_address_cost_one_copy() {
    let tensor = import(produce(&[2], &[1], &Counter::default(), |tensor| {
        (tensor.dtype, tensor.byte_offset) = (DType::F32.to_dlpack(), 1)
    }))
    .unwrap();
    assert_error!(tensor.as_slice::<f32>(), Error::Misaligned { .. });
    let never = arrow_device::ArrowOptions::new().copy(CopyPolicy::Never);
    assert_error!(
        tensor.clone().into_arrow_with("x", &never),
        Error::CopyRequired { reason: CopyReason::Misaligned, .. }
    );
    let expected = tensor.clone().into_buffer().unwrap().to_vec::<u8>().unwrap();
    assert_eq!(tensor.into_arrow("x").unwrap().1.to_data().buffers()[0].as_slice(), expected);
}
