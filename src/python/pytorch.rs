//! What PyTorch's tensors need beyond DLPack's protocol, and the short way to their memory.

use std::sync::Arc;

use dlpark::ffi::{DLDeviceType, DLPACK_MAJOR_VERSION, DLPackCurrentWorkStream, DLPackExchangeAPI};
use dlpark::versioned::Dlpack;
use pyo3::exceptions::PyBufferError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyCapsule, PyType};

use crate::cuda::{self, Stream};
use crate::device::Device;
use crate::tensor::Tensor;

/// The table of DLPack's C exchange API that a tensor class offers, if it has one of our major version.
pub(super) fn exchange_api(
    class: &Bound<'_, PyAny>,
) -> PyResult<Option<&'static DLPackExchangeAPI>> {
    let Some(capsule) = class.getattr_opt("__dlpack_c_exchange_api__")? else { return Ok(None) };
    let pointer = capsule.cast::<PyCapsule>()?.pointer_checked(Some(c"dlpack_exchange_api"))?;
    let mut api = pointer.cast::<DLPackExchangeAPI>().as_ptr();
    // SAFETY: by its name the capsule holds a chain of tables that live as long as the process, each
    // starting with its header.
    unsafe {
        while !api.is_null() && (*api).header.version.major != DLPACK_MAJOR_VERSION {
            api = (*api).header.prev_api.cast();
        }
        Ok(api.as_ref())
    }
}

/// The stream on which the library of this table now works on a GPU, in this thread.
pub(super) fn current_stream(ask: DLPackCurrentWorkStream, device: Device) -> Option<Arc<Stream>> {
    let (ask, Device::Cuda(ordinal), mut handle) = (ask?, device, std::ptr::null_mut()) else {
        return None;
    };
    Python::try_attach(|py| {
        // SAFETY: the pointer is valid for a write, and the thread is attached, since a failure sets an exception.
        let status = unsafe { ask(DLDeviceType::CUDA, ordinal.cast_signed(), &raw mut handle) };
        (status == 0).then_some(()).ok_or_else(|| PyErr::take(py)).ok()
    })??;
    // SAFETY: it is a stream of that device, and stays current during the call that it is used for.
    unsafe { cuda::foreign_stream(ordinal, handle.expose_provenance()) }.ok()
}

/// A tensor on the CPU, without the several microseconds of PyTorch's `__dlpack__`. `None` for any other
/// object, and for whatever that method would refuse or we would have to resolve.
pub(super) fn export(object: &Bound<'_, PyAny>) -> PyResult<Option<Dlpack>> {
    type Export = unsafe extern "C" fn(
        *mut std::ffi::c_void,
        *mut *mut dlpark::ffi::DLManagedTensorVersioned,
    ) -> std::ffi::c_int;
    static KNOWN: PyOnceLock<(Py<PyType>, Option<Export>)> = PyOnceLock::new();
    let (py, class) = (object.py(), object.get_type());
    // A subclass may have its own idea of its data.
    if KNOWN.get(py).is_none() && class.name()? == "Tensor" && class.module()? == "torch" {
        let api = exchange_api(&class).ok().flatten();
        _ = KNOWN.set(
            py,
            (class.clone().unbind(), api.and_then(|api| api.managed_tensor_from_py_object_no_sync)),
        );
    }
    let Some((_, Some(export))) = KNOWN.get(py).filter(|known| known.0.is(&class)) else {
        return Ok(None);
    };
    if object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        || object.call_method0(intern!(py, "is_conj"))?.is_truthy()?
        || object.call_method0(intern!(py, "is_neg"))?.is_truthy()?
    {
        return Ok(None);
    }
    let mut raw = std::ptr::null_mut();
    // SAFETY: the object is of the class whose function this is, and the thread is attached. On success the
    // tensor is ours, and its version is the table's.
    unsafe {
        if export(object.as_ptr().cast(), &raw mut raw) != 0 {
            _ = PyErr::take(py);
            return Ok(None);
        }
        Ok(Dlpack::from_raw(raw)
            .ok()
            .filter(|it| it.tensor().device.device_type == DLDeviceType::CPU))
    }
}

/// Refuses the import of a tensor that has no memory, as a functionalized, fake or freed one has none.
/// PyTorch exports a slice of one at the null address plus the slice's offset.
pub(super) fn check_storage(object: &Bound<'_, PyAny>, imported: &Tensor) -> PyResult<()> {
    let method = object.getattr_opt(intern!(object.py(), "storage_offset"))?;
    let offset = method.and_then(|method| method.call0().ok()?.extract::<usize>().ok());
    let bytes = offset.and_then(|offset| offset.checked_mul(imported.dtype().size()));
    if bytes == Some(imported.ptr().addr()) && !imported.is_empty() {
        return Err(PyBufferError::new_err(
            "the tensor has no memory, since it is functionalized or fake, or its storage was freed; convert a real tensor, outside the transform",
        ));
    }
    Ok(())
}

/// The tensor with its lazy conjugation and negation done, which DLPack does not carry, if it has those.
pub(super) fn resolve<'py>(
    object: &Bound<'py, PyAny>,
    may_copy: bool,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, mut resolved) = (object.py(), None);
    for (flag, resolve) in
        [(intern!(py, "is_conj"), "resolve_conj"), (intern!(py, "is_neg"), "resolve_neg")]
    {
        let object = resolved.as_ref().unwrap_or(object);
        if let Some(is_set) = object.getattr_opt(flag)?
            && is_set.call0()?.is_truthy()?
        {
            if !may_copy {
                return Err(PyBufferError::new_err(format!(
                    "a copy is needed because the tensor's {flag}() is set; pass copy=None to allow it"
                )));
            }
            resolved = Some(object.call_method0(resolve)?);
        }
    }
    Ok(resolved)
}

/// PyTorch exports only from its current device, of which it keeps a record of its own.
pub(super) fn on_its_device<T>(
    object: &Bound<'_, PyAny>,
    device: Device,
    body: impl FnOnce() -> PyResult<T>,
) -> PyResult<T> {
    let py = object.py();
    let torch = py.import("sys")?.getattr("modules")?.call_method1("get", ("torch",))?;
    let is_torch =
        torch.getattr_opt("Tensor")?.map_or(Ok(false), |class| object.is_instance(&class))?;
    let (Device::Cuda(ordinal), true) = (device, is_torch) else { return body() };
    let scope = torch.getattr("cuda")?.call_method1("device", (ordinal,))?;
    scope.call_method0("__enter__")?;
    let result = body();
    scope.call_method1("__exit__", (py.None(), py.None(), py.None()))?;
    result
}
