//! Pickling. A pickle calls `arrow_device._unpickle(version, kind, data, *details)`, and that name
//! and each version's arguments are kept for good:
//!
//! | Version | Kind | Data | Details |
//! |---|---|---|---|
//! | 1 | `"tensor"` | the elements, row-major and little-endian | dtype, shape, axis names or `None`, writable |
//! | 1 | `"arrow"` | an Arrow IPC stream of one batch, whose one column is the array | |
//! | 1 | `"element_type"` | the name of a pyarrow extension type; the package's Python half serves it | |

use std::ffi::c_int;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use super::run;
use super::tensor::PyTensor;
use crate::device::Device;
use crate::device_array::DeviceArray;
use crate::memory::{DeviceBuffer, Lease};

const VERSION: u32 = 1;

/// Host bytes under Python's buffer protocol.
#[pyclass(module = "arrow_device", frozen)]
struct Memory {
    buffer: DeviceBuffer,
    writable: bool,
    _lease: Lease,
}

impl Memory {
    fn new(buffer: DeviceBuffer, writable: bool) -> Self {
        Self { _lease: buffer.lease(), buffer, writable }
    }
}

#[pymethods]
impl Memory {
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
    memory: Memory,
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
    PyTensor { tensor, writable, .. }: &PyTensor,
    protocol: u8,
) -> PyResult<Bound<'py, PyTuple>> {
    check_host(tensor.device())?;
    let memory = Memory::new(run(py, || tensor.contiguous())?.into_span(), *writable);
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
        let values = array.to_checked_arrow()?;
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
    reduce(py, "arrow", Memory::new(bytes.into(), false), protocol, PyTuple::empty(py))
}

/// Rebuilds what was pickled, without a copy where the buffer allows that.
#[cfg(feature = "extension-module")]
#[pyfunction(signature = (version, kind, data, *details))]
pub(super) fn unpickle<'py>(
    version: u32,
    kind: &str,
    data: &Bound<'py, PyAny>,
    details: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    use pyo3::exceptions::PyValueError;

    use crate::{CopyPolicy, DType, Error, Options, Tensor};

    let py = data.py();
    if version != VERSION || !matches!(kind, "tensor" | "arrow") {
        return Err(PyValueError::new_err(format!(
            "this pickle holds a {kind:?} of format {version}; upgrade arrow_device to read it"
        )));
    }
    let memory = pyo3::buffer::PyUntypedBuffer::get(data)?;
    if !memory.is_c_contiguous() {
        return Err(PyValueError::new_err("a pickle's buffer has to be contiguous"));
    }
    let (ptr, len, can_write) = (memory.buf_ptr(), memory.len_bytes(), !memory.readonly());
    // SAFETY: the exporter keeps these bytes in place until the buffer is released. They may still
    // change, which an import's values are allowed to. An array's offsets are copied below.
    let buffer = unsafe {
        DeviceBuffer::from_backing(
            ptr.cast(),
            len,
            Device::Cpu,
            crate::memory::Backing::Imported(Arc::new(memory)),
        )
    };

    if kind == "arrow" {
        // Arrow trusts offsets once it has checked them, so they must not be able to change. A
        // read-only view does not promise that: `pickle` puts one around any out-of-band buffer.
        let is_frozen = data.is_exact_instance_of::<PyBytes>();
        let array = run(py, || {
            let buffer = if is_frozen { buffer } else { buffer.copy(64, None)? };
            let batch =
                arrow_ipc::reader::StreamDecoder::new().decode(&mut buffer.into_arrow()?)?;
            let batch = batch
                .filter(|batch| batch.num_columns() == 1)
                .ok_or_else(|| Error::invalid("the pickle holds no array"))?;
            Ok(DeviceArray::from_arrow(
                batch.schema_ref().fields()[0].clone(),
                batch.column(0).clone(),
            )?)
        })?;
        return array.into_pyobject(py);
    }
    let (dtype, shape, names, writable): (String, Vec<usize>, Option<Vec<String>>, bool) =
        details.extract()?;
    let dtype = DType::from_name(&dtype)
        .ok_or_else(|| PyValueError::new_err(format!("the pickle's dtype {dtype:?} is unknown")))?;
    let mut tensor = Tensor::row_major(buffer, dtype, &shape)?;
    if let Some(names) = names {
        tensor = tensor.with_dim_names(names)?;
    }
    let copy = if writable && !can_write { CopyPolicy::Always } else { CopyPolicy::IfNeeded };
    PyTensor::create(py, run(py, || tensor.contiguous_with(&Options::new().copy(copy)))?, writable)
}
