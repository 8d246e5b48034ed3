//! Pickling. A pickle calls `arrow_device._unpickle(version, kind, data, *details)`, and that name
//! and each version's arguments are kept for good:
//!
//! | Version | Kind | Data | Details |
//! |---|---|---|---|
//! | 1 | `"tensor"` | the elements, row-major and little-endian | dtype, shape, axis names or `None`, writable |
//! | 1 | `"arrow"` | an Arrow IPC stream of one batch, whose one column is the array | |
//! | 1 | `"ragged"` | the values, a `Tensor` | offsets, shapes or `None`, a row's axis names or `None`, its permutation or `None` |
//! | 1 | `"element_type"` | the name of a pyarrow extension type; the package's Python half serves it | |

use std::ffi::c_int;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use super::run;
use crate::array::DeviceArray;
use crate::device::Device;
use crate::memory::{DeviceBuffer, Lease};
use crate::tensor::Tensor;

pub(super) const VERSION: u32 = 1;

/// Host bytes under Python's buffer protocol.
#[pyclass(name = "Memory", module = "arrow_device", frozen)]
struct PyMemory {
    buffer: DeviceBuffer,
    writable: bool,
    _lease: Lease,
}

impl PyMemory {
    fn new(buffer: DeviceBuffer, writable: bool) -> Self {
        Self { _lease: buffer.lease(), buffer, writable }
    }
}

#[pymethods]
impl PyMemory {
    unsafe fn __getbuffer__(
        slf: Bound<'_, Self>,
        view: *mut pyo3::ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let Self { buffer, writable, .. } = slf.get();
        let bytes = buffer.as_slice::<u8>()?;
        let ptr = if bytes.is_empty() { bytes.as_ptr().cast_mut() } else { buffer.ptr() };
        // SAFETY: Python passes a view to fill, which then holds this object and so the bytes.
        match unsafe {
            pyo3::ffi::PyBuffer_FillInfo(
                view,
                slf.as_ptr(),
                ptr.cast(),
                bytes.len() as isize,
                c_int::from(!writable),
                flags,
            )
        } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(slf.py())),
        }
    }
}

fn check_host(device: Device) -> PyResult<()> {
    if device.is_host_accessible() {
        return Ok(());
    }
    Err(PyTypeError::new_err(format!(
        "data on {device} cannot be pickled; use to_device(data, \"cpu\") first"
    )))
}

fn reduce<'py>(
    py: Python<'py>,
    kind: &str,
    memory: PyMemory,
    protocol: u8,
    details: Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyTuple>> {
    let data = match protocol {
        5.. => py.import("pickle")?.call_method1("PickleBuffer", (memory,))?,
        _ => PyBytes::new(py, memory.buffer.as_slice()?).into_any(),
    };
    let arguments = (VERSION, kind, data).into_pyobject(py)?.add(details)?;
    (py.import("arrow_device")?.getattr("_unpickle")?, arguments).into_pyobject(py)
}

pub(super) fn reduce_tensor<'py>(
    py: Python<'py>,
    tensor: &Tensor,
    writable: bool,
    protocol: u8,
) -> PyResult<Bound<'py, PyTuple>> {
    check_host(tensor.device())?;
    let memory = PyMemory::new(run(py, || tensor.contiguous())?.into_span(), writable);
    let details = (
        tensor.dtype().to_string(),
        PyTuple::new(py, tensor.shape())?,
        tensor.dim_names(),
        writable,
    );
    reduce(py, "tensor", memory, protocol, details.into_pyobject(py)?)
}

pub(super) fn reduce_array<'py>(
    py: Python<'py>,
    array: &DeviceArray,
    protocol: u8,
) -> PyResult<Bound<'py, PyTuple>> {
    check_host(array.device())?;
    let bytes = run(py, || {
        let values = array.to_stored()?;
        let field = array
            .field()
            .as_ref()
            .clone()
            .with_nullable(array.field().is_nullable() || values.null_count() > 0);
        let batch = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![values])?;
        let mut writer = arrow_ipc::writer::StreamWriter::try_new(Vec::new(), batch.schema_ref())?;
        writer.write(&batch)?;
        Ok(writer.into_inner()?)
    })?;
    reduce(py, "arrow", PyMemory::new(bytes.into(), false), protocol, PyTuple::empty(py))
}

/// The bytes of an object with Python's buffer protocol, and whether it lets them be written.
#[cfg(feature = "extension-module")]
pub(super) fn borrow_bytes(data: &Bound<'_, PyAny>) -> PyResult<(DeviceBuffer, bool)> {
    let memory = pyo3::buffer::PyUntypedBuffer::get(data)?;
    if !memory.is_c_contiguous() {
        return Err(pyo3::exceptions::PyValueError::new_err(
            "a pickle's buffer has to be contiguous",
        ));
    }
    let (ptr, len, can_write) = (memory.buf_ptr(), memory.len_bytes(), !memory.readonly());
    // SAFETY: the exporter keeps these bytes in place until the buffer is released. They may still
    // change, which an import's values are allowed to. An array's offsets are copied before they are read.
    let buffer = unsafe {
        DeviceBuffer::from_backing(
            ptr.cast(),
            len,
            Device::Cpu,
            crate::memory::Backing::Imported(Arc::new(memory)),
        )
    };
    Ok((buffer, can_write))
}
