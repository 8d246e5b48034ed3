//! Python's buffer protocol as a source of tensors, and NumPy's array interface as the way to an array.
//!
//! A `Tensor` offers neither. `torch.asarray` would prefer a buffer to DLPack, and read `int64` as `float32`.

use std::ffi::CString;
use std::sync::Arc;

use pyo3::buffer::{ElementType, PyUntypedBuffer};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyMemoryView, PyTuple};

use super::cuda_array::{strided_layout, type_string};
use crate::device::Device;
use crate::dtype::DType;
use crate::memory::{Backing, DeviceBuffer};
use crate::tensor::Tensor;

fn dtype(format: &str, size: usize) -> Option<DType> {
    let code = format.strip_prefix(['@', '<', '=']).unwrap_or(format);
    let name = match (code.as_bytes(), ElementType::from_format(&CString::new(format).ok()?)) {
        ([b'>' | b'!', ..] | [b'c'], _) => return None,
        (b"Zf" | b"Zd", _) => "complex",
        (_, ElementType::Bool) => return (size == 1).then_some(DType::Bool),
        (_, ElementType::SignedInteger { .. }) => "int",
        (_, ElementType::UnsignedInteger { .. }) => "uint",
        (_, ElementType::Float { .. }) => "float",
        _ => return None,
    };
    DType::from_name(&format!("{name}{}", 8 * size))
}

/// A view of an object that has the protocol, and whether it may be written.
pub(super) fn import(object: &Bound<'_, PyAny>) -> PyResult<Option<(Tensor, bool)>> {
    // SAFETY: the object is alive, and the thread is attached.
    if unsafe { pyo3::ffi::PyObject_CheckBuffer(object.as_ptr()) } == 0 {
        return Ok(None);
    }
    // A memoryview fills in the strides that ctypes leaves out.
    let whole = PyMemoryView::from(object)?.into_any();
    let format: String = whole.getattr("format")?.extract()?;
    let dtype = dtype(&format, whole.getattr("itemsize")?.extract()?).ok_or_else(|| {
        PyTypeError::new_err(format!(
            "a tensor has no elements of the format {format:?}; cast them to numbers in native byte order"
        ))
    })?;
    let shape: Vec<usize> = whole.getattr("shape")?.extract()?;
    let strides: Vec<isize> = whole.getattr("strides")?.extract()?;
    let layout = strided_layout(&shape, Some(&strides), dtype)?;
    // PyO3 refuses a view of rank 0.
    let view = if shape.is_empty() { whole.call_method1("cast", ("B",))? } else { whole };
    let view = PyUntypedBuffer::get(&view)?;
    if view.suboffsets().is_some() {
        return Err(PyTypeError::new_err("a tensor cannot view a buffer that has suboffsets"));
    }
    let (len, writable) = (layout.byte_span(dtype.size())?.end, !view.readonly());
    let lowest = view.buf_ptr().cast::<u8>().wrapping_sub(if len == 0 {
        0
    } else {
        layout.offset() * dtype.size()
    });
    // SAFETY: the exporter keeps the elements in place until the view is released. They may still change, as an import's may.
    let buffer = unsafe {
        DeviceBuffer::from_backing(lowest, len, Device::Cpu, Backing::Imported(Arc::new(view)))
    };
    Ok(Some((Tensor::new(buffer, dtype, layout)?, writable)))
}

/// The base of a NumPy array, which keeps its memory alive.
#[pyclass(module = "arrow_device._native", frozen)]
struct ArrayBase {
    #[pyo3(get, name = "__array_interface__")]
    interface: Py<PyDict>,
    _holder: Py<PyAny>,
}

/// A NumPy array over a tensor that the host may read, and that `holder` keeps alive. Before NumPy 2.1, DLPack has no
/// read-only flag, and so would give a copy. `None` if NumPy has no name for the elements.
pub(super) fn to_numpy<'py>(
    holder: &Bound<'py, PyAny>,
    tensor: &Tensor,
    writable: bool,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    let (py, dtype) = (holder.py(), tensor.dtype());
    let Some(name) = type_string(dtype).filter(|_| !tensor.is_empty()) else { return Ok(None) };
    let strides = tensor.strides().iter().map(|it| it.wrapping_mul(dtype.size().cast_signed()));
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("shape", PyTuple::new(py, tensor.shape())?)?;
    interface.set_item("strides", PyTuple::new(py, strides)?)?;
    interface.set_item("typestr", name)?;
    interface.set_item("data", (tensor.ptr().expose_provenance(), !writable))?;
    let base = ArrayBase { interface: interface.unbind(), _holder: holder.clone().unbind() };
    py.import("numpy")?.call_method1("asarray", (base,)).map(Some)
}
