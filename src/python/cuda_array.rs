//! `__cuda_array_interface__`, version 3, in both directions.

use std::sync::Arc;

use pyo3::exceptions::{PyAttributeError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};

use crate::cuda;
use crate::device::Device;
use crate::dtype::DType;
use crate::layout::Layout;
use crate::memory::{Backing, DeviceBuffer};
use crate::tensor::Tensor;

/// NumPy's names, without the byte order.
const TYPES: [(&str, DType); 14] = [
    ("b1", DType::Bool),
    ("i1", DType::I8),
    ("i2", DType::I16),
    ("i4", DType::I32),
    ("i8", DType::I64),
    ("u1", DType::U8),
    ("u2", DType::U16),
    ("u4", DType::U32),
    ("u8", DType::U64),
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("c8", DType::Complex64),
    ("c16", DType::Complex128),
];

/// The `typestr` of this interface, and of NumPy's.
pub(super) fn type_string(dtype: DType) -> Option<String> {
    let (name, _) = TYPES.iter().find(|it| it.1 == dtype)?;
    Some(format!("{}{name}", if dtype.size() == 1 { '|' } else { '<' }))
}

/// The layout of elements whose `strides`, if they are not row-major, count bytes.
pub(super) fn strided_layout(
    shape: &[usize],
    strides: Option<&[isize]>,
    dtype: DType,
) -> PyResult<Layout> {
    let (size, layout) = (dtype.size().cast_signed(), Layout::row_major(shape)?);
    let Some(strides) = strides.filter(|_| !layout.is_empty()) else { return Ok(layout) };
    if strides.iter().zip(shape).any(|(stride, &extent)| extent > 1 && stride % size != 0) {
        return Err(PyValueError::new_err(
            "the array has strides that are not whole elements; make it contiguous",
        ));
    }
    Ok(Layout::from_lowest(shape, &strides.iter().map(|it| it / size).collect::<Vec<_>>())?)
}

/// The interface of a tensor whose memory the object that is asked keeps alive. Consumers look for the
/// attribute with `hasattr`, so whatever cannot have it raises `AttributeError`.
pub(super) fn describe<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    writable: bool,
) -> PyResult<Bound<'py, PyDict>> {
    let (dtype, device) = (tensor.dtype(), tensor.device());
    let (Some(name), Device::Cuda(_)) = (type_string(dtype), device) else {
        return Err(PyAttributeError::new_err(format!(
            "`__cuda_array_interface__` cannot describe {dtype} on {device}; use `__dlpack__`"
        )));
    };
    // Some consumers pass over the stream, and work on the default one.
    let stream = if tensor.buffer.has_pending_work() { cuda::legacy_stream(device)? } else { None };
    stream.iter().try_for_each(|stream| tensor.buffer.lend_to(stream))?;
    tensor.buffer.mark_exported();
    let bytes = |stride: &isize| stride.wrapping_mul(dtype.size().cast_signed());
    let strides =
        (!tensor.is_contiguous()).then(|| PyTuple::new(py, tensor.strides().iter().map(bytes)));
    let address = if tensor.is_empty() { 0 } else { tensor.ptr().expose_provenance() };
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
    interface.set_item("typestr", name)?;
    interface.set_item("data", (address, !writable))?;
    interface.set_item("strides", strides.transpose()?)?;
    interface.set_item("stream", stream.as_deref().map(cuda::stream_handle))?;
    Ok(interface)
}

/// The tensor of an object that has the interface, and whether it may be written.
pub(super) fn import(object: &Bound<'_, PyAny>) -> PyResult<Option<(Tensor, bool)>> {
    let Some(interface) = object.getattr_opt(intern!(object.py(), "__cuda_array_interface__"))?
    else {
        return Ok(None);
    };
    let optional = |key: &str| {
        Ok::<_, PyErr>(Some(interface.call_method1("get", (key,))?).filter(|it| !it.is_none()))
    };
    let invalid =
        |what: &str| PyValueError::new_err(format!("the `__cuda_array_interface__` has {what}"));
    let required = |key: &str| optional(key)?.ok_or_else(|| invalid(&format!("no {key:?}")));
    if optional("mask")?.is_some() {
        return Err(invalid(
            "a mask, which a tensor cannot carry; fill the nulls first, or pass it as Arrow data",
        ));
    }
    let name: String = required("typestr")?.extract()?;
    let own =
        name.strip_prefix(['<', '|', '=']).and_then(|name| TYPES.iter().find(|it| it.0 == name));
    let &(_, dtype) = own.ok_or_else(|| {
        PyTypeError::new_err(format!("a tensor has no elements of the `typestr` {name:?}; cast them to numbers in native byte order"))
    })?;
    let shape: Vec<usize> =
        required("shape")?.extract().map_err(|_| invalid("a shape that is not lengths"))?;
    let strides: Option<Vec<isize>> = optional("strides")?.map(|it| it.extract()).transpose()?;
    let layout = strided_layout(&shape, strides.as_deref(), dtype)?;
    let (address, is_read_only): (usize, Bound<'_, PyAny>) = required("data")?.extract()?;
    let (len, ptr) =
        (layout.byte_span(dtype.size())?.end, std::ptr::with_exposed_provenance::<u8>(address));
    let device = match (len, address) {
        (0, _) => Device::Cuda(cuda::current_ordinal().unwrap_or(0)),
        (_, 0) => return Err(invalid("a null address")),
        _ => cuda::memory::device_of(ptr)?,
    };
    let lowest = ptr.wrapping_sub(if len == 0 { 0 } else { layout.offset() * dtype.size() });
    let backing = Backing::Imported(Arc::new(HeldObject(Some(object.clone().unbind()))));
    // SAFETY: by the protocol, the elements are valid for as long as the object lives. Its pending work
    // enters the fence before anything reads.
    let buffer = unsafe { DeviceBuffer::from_backing(lowest, len, device, backing) };
    if let Some((stream, fence)) = optional("stream")?.zip(buffer.fence()).filter(|_| len > 0) {
        let handle @ 1.. = stream.extract()? else {
            return Err(invalid("the stream 0, where the default one is 1"));
        };
        match device {
            Device::Cuda(ordinal) => {
                // SAFETY: by the protocol it is a live stream of that device, or one of the two default ones.
                let stream = unsafe { cuda::foreign_stream(ordinal, handle) }?;
                fence.order_after(&stream)?;
                // It lasts as long as the object. The thread's own default stream is another one in each thread.
                fence.set_owners_stream(move || Some(Arc::clone(&stream)).filter(|_| handle != 2));
            }
            // Nothing says which device the stream belongs to.
            _ => {
                cuda::stream_for(device)?;
                object.py().detach(|| fence.order_after_all_streams())?;
            }
        }
    }
    Ok(Some((Tensor::new(buffer, dtype, layout)?, !is_read_only.is_truthy()?)))
}

/// Lets go of a Python object at once, on any thread.
struct HeldObject(Option<Py<PyAny>>);

impl Drop for HeldObject {
    fn drop(&mut self) {
        Python::try_attach(|_| drop(self.0.take()));
    }
}
