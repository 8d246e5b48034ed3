//! Asking a Python object for its tensor.
//!
//! dlpark's own negotiation refuses null strides and never retries an old producer.

use std::ffi::CStr;

use dlpark::ffi::{
    DLDevice, DLDeviceType, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion,
};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use pyo3::exceptions::{PyBufferError, PyException, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyCapsule, PyDict};

use super::{buffer, cuda_array, pytorch, type_name};
use crate::cuda::{self, Stream};
use crate::device::Device;
use crate::error::Error;
use crate::tensor::Tensor;

pub(super) fn is_tensor(object: &Bound<'_, PyAny>) -> PyResult<bool> {
    Ok(object.is_instance_of::<PyCapsule>()
        || object.hasattr(intern!(object.py(), "__dlpack__"))?
        || object.hasattr(intern!(object.py(), "__cuda_array_interface__"))?)
}

/// The object's tensor, and whether its producer says that writing it changes the object.
pub(super) fn import_foreign(
    object: &Bound<'_, PyAny>,
    may_copy: bool,
) -> PyResult<(Tensor, bool)> {
    let py = object.py();
    if let Ok(capsule) = object.cast::<PyCapsule>() {
        return consume(capsule, may_copy, None);
    }
    if let Some(managed) = pytorch::export(object)? {
        let writable = !managed.flags().contains(DlpackFlags::READ_ONLY);
        let tensor = import_after(managed, None)?;
        return pytorch::check_storage(object, &tensor).map(|()| (tensor, writable));
    }
    if !object.hasattr(intern!(py, "__dlpack__"))? {
        if let Some(imported) = cuda_array::import(object)? {
            return Ok(imported);
        }
        let is_arrow =
            object.hasattr("__arrow_c_array__")? || object.hasattr("__arrow_c_stream__")?;
        if !is_arrow && let Some(imported) = buffer::import(object)? {
            return Ok(imported);
        }
        let advice = match is_arrow {
            true => "for Arrow data, use `to_tensor`",
            false if object.hasattr("toarray")? => "for a sparse matrix, use its `toarray()`",
            false => "make it a `numpy.asarray`",
        };
        return Err(PyTypeError::new_err(format!(
            "{} has no `__dlpack__`; {advice}",
            type_name(object)
        )));
    }
    // NumPy's masked arrays export what lies under the mask.
    if object.hasattr(intern!(py, "hardmask"))?
        && object.getattr("mask")?.call_method0("any")?.is_truthy()?
    {
        return Err(PyValueError::new_err(
            "DLPack cannot carry a mask; use its `filled(value)`, or `pyarrow.array` for nulls",
        ));
    }
    // Each attribute that is missing costs an exception, so other libraries are asked for only one.
    if !object.hasattr(intern!(py, "is_conj"))? {
        // Before 2.1, NumPy does not export a read-only array.
        return negotiate(object, may_copy).or_else(|error| {
            match error.is_instance_of::<PyBufferError>(py)
                || error.is_instance_of::<PyTypeError>(py)
            {
                true => buffer::import(object).ok().flatten().filter(|it| !it.1).ok_or(error),
                false => Err(error),
            }
        });
    }
    let resolved = pytorch::resolve(object, may_copy)?;
    let object = resolved.as_ref().unwrap_or(object);
    let (tensor, writable) = negotiate(object, may_copy)?;
    pytorch::check_storage(object, &tensor)?;
    Ok((tensor, writable && resolved.is_none()))
}

fn negotiate(object: &Bound<'_, PyAny>, may_copy: bool) -> PyResult<(Tensor, bool)> {
    let py = object.py();
    let device = object
        .getattr_opt(intern!(py, "__dlpack_device__"))?
        .map(|method| parse_device(&method.call0()?))
        .transpose()?;
    // Without a usable device there is no stream, and the tensor can only pass through.
    let device = device.filter(|device| matches!(device, Device::Cuda(_) | Device::CudaManaged));
    let Some((device, stream)) = device.and_then(|it| Some((it, cuda::stream_for(it).ok()?)))
    else {
        return consume(&ask(object, None, may_copy)?, may_copy, None);
    };
    // Asked on its own stream, a library has nothing to order.
    let current =
        pytorch::exchange_api(object).ok().flatten().and_then(|api| api.current_work_stream);
    let stream = pytorch::current_stream(current, device).unwrap_or(stream);
    let with_stream = || match ask(object, Some(cuda::stream_handle(&stream)), may_copy) {
        Ok(capsule) => Ok((capsule, Some(&*stream))),
        // TensorFlow takes no stream, and nor does NumPy for managed memory.
        Err(error) if error.is_instance_of::<PyException>(py) => {
            ask(object, None, may_copy).map(|capsule| (capsule, None)).map_err(|_| error)
        }
        Err(error) => Err(error),
    };
    let (capsule, stream) =
        cuda::on_device_of(&stream, || pytorch::on_its_device(object, device, with_stream))??;
    let (tensor, writable) = consume(&capsule, may_copy, stream)?;
    if let Some(fence) =
        tensor.buffer.fence().filter(|_| current.is_some() && tensor.device() == device)
    {
        fence.set_owners_stream(move || pytorch::current_stream(current, device));
    }
    Ok((tensor, writable))
}

/// Calls `__dlpack__`, and again without the newer keywords if it does not know them.
fn ask<'py>(
    object: &Bound<'py, PyAny>,
    stream: Option<usize>,
    may_copy: bool,
) -> PyResult<Bound<'py, PyCapsule>> {
    let (py, arguments) = (object.py(), PyDict::new(object.py()));
    if let Some(handle) = stream {
        arguments.set_item(intern!(py, "stream"), handle)?;
    }
    let old_arguments = arguments.copy()?;
    arguments.set_item(
        intern!(py, "max_version"),
        (DLPackVersion::CURRENT.major, DLPackVersion::CURRENT.minor),
    )?;
    if !may_copy {
        arguments.set_item(intern!(py, "copy"), false)?;
    }
    let call = |arguments| object.call_method(intern!(py, "__dlpack__"), (), Some(arguments));
    let capsule = call(&arguments).or_else(|error| {
        if error.is_instance_of::<PyTypeError>(py) { call(&old_arguments) } else { Err(error) }
    })?;
    Ok(capsule.cast_into()?)
}

pub(super) fn parse_device(pair: &Bound<'_, PyAny>) -> PyResult<Device> {
    let (device_type, device_id) = pair.extract()?;
    Ok(DLDevice { device_type: DLDeviceType(device_type), device_id }.into())
}

fn consume(
    capsule: &Bound<'_, PyCapsule>,
    may_copy: bool,
    stream: Option<&Stream>,
) -> PyResult<(Tensor, bool)> {
    fn take<M: ManagedTensorBase>(
        capsule: &Bound<'_, PyCapsule>,
        name: &CStr,
        used: &'static CStr,
    ) -> PyResult<Option<Managed<M>>> {
        // Without a GIL, two threads could both find the old name.
        with_critical_section(capsule, || {
            if !capsule.is_valid_checked(Some(name)) {
                return Ok(None);
            }
            let raw = capsule.pointer_checked(Some(name))?;
            // SAFETY: the new name is static, and tells the capsule's destructor that the tensor is
            // ours. By its old name, the capsule held a managed tensor of this type.
            unsafe {
                if pyo3::ffi::PyCapsule_SetName(capsule.as_ptr(), used.as_ptr()) != 0 {
                    return Err(PyErr::fetch(capsule.py()));
                }
                Managed::from_raw(raw.as_ptr().cast())
                    .map(Some)
                    .map_err(|error| Error::descriptor(error.to_string()).into())
            }
        })
    }
    let (tensor, writable) = if let Some(managed) = take::<DLManagedTensorVersioned>(
        capsule,
        c"dltensor_versioned",
        c"used_dltensor_versioned",
    )? {
        let flags = managed.flags();
        if flags.contains(DlpackFlags::IS_COPIED) && !may_copy {
            return Err(PyBufferError::new_err(
                "the producer made a copy; pass copy=None to allow it",
            ));
        }
        (
            import_after(managed, stream)?,
            !flags.intersects(DlpackFlags::READ_ONLY | DlpackFlags::IS_COPIED),
        )
    } else if let Some(managed) = take::<DLManagedTensor>(capsule, c"dltensor", c"used_dltensor")? {
        (import_after(managed, stream)?, false)
    } else {
        return Err(PyValueError::new_err(
            "the capsule holds no DLPack tensor, or has been consumed; ask its producer for another",
        ));
    };
    // Without a stream PyTorch orders nothing, so its work may be on any.
    if let Some(fence) = tensor.buffer.fence().filter(|_| stream.is_none() && !tensor.is_empty()) {
        capsule.py().detach(|| fence.order_after_all_streams())?;
    }
    Ok((tensor, writable))
}

/// Imports a tensor that is ready once the work now queued on `stream` has run. A producer that was given
/// none has made it ready for CUDA's default stream.
pub(super) fn import_after<M: ManagedTensorBase + 'static>(
    managed: Managed<M>,
    stream: Option<&Stream>,
) -> PyResult<Tensor> {
    // SAFETY: a Python producer keeps DLPack's contract, and its pending work enters the fence
    // before anything reads. That Python does not write during a call is the user's part, as with
    // NumPy. If it does, values change, but nothing that an address is computed from.
    let tensor = unsafe { Tensor::from_dlpack(managed) }?;
    if let Some(fence) = tensor.buffer.fence().filter(|_| !tensor.is_empty()) {
        let default = if stream.is_none() { cuda::legacy_stream(tensor.device())? } else { None };
        stream.or(default.as_deref()).map_or(Ok(()), |stream| fence.order_after(stream))?;
    }
    Ok(tensor)
}

/// The allocator that a tensor, its class, or the module that has that class as `Tensor` offers.
#[cfg(feature = "extension-module")]
pub(super) fn allocator_of(
    framework: &Bound<'_, PyAny>,
) -> PyResult<std::sync::Arc<dyn crate::Allocator>> {
    let class = framework.getattr_opt("Tensor")?.unwrap_or_else(|| framework.clone());
    let refusal = || {
        PyTypeError::new_err(format!(
            "{} offers no allocator through DLPack's C exchange API; PyTorch 2.10 and later does",
            type_name(framework)
        ))
    };
    let api = pytorch::exchange_api(&class)?.ok_or_else(refusal)?;
    // SAFETY: the allocator of a known version keeps DLPack's contract and gives new memory. Device work
    // that a framework may have left on it is waited for.
    let waiting = unsafe { crate::env::from_dlpack_allocator(api.managed_tensor_allocator) }
        .ok_or_else(refusal)?;
    let is_ours = class.is(framework.py().get_type::<super::tensor::PyTensor>())
        || class.is_instance_of::<super::tensor::PyTensor>();
    let (Some(allocate), current, false) =
        (api.managed_tensor_allocator, api.current_work_stream, is_ours)
    else {
        return Ok(waiting);
    };
    Ok(std::sync::Arc::new(crate::env::Foreign(
        allocate,
        Some(Box::new(move |device| pytorch::current_stream(current, device))),
    )))
}
