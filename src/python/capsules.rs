//! Taking Arrow data from a Python object.

use std::ffi::CStr;
use std::ptr::NonNull;

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use arrow_schema::{DataType, FieldRef, Fields};
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyRange, PyString};

use super::array::{PyArray, PyBatch};
use super::{run, type_name};
use crate::column::Column;
use crate::column::plan::unsupported;
use crate::device::Device;
use crate::device_array::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream, RawStream};
use crate::device_array::stream::Item;
use crate::device_array::{DeviceArray, DeviceStream};
use crate::error::Result;
use crate::table::Table;

/// Arrow data as its producer offers it.
pub(super) enum Source {
    Array(DeviceArray),
    Stream(DeviceStream),
}

fn pointer<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> PyResult<NonNull<T>> {
    Ok(capsule.cast::<PyCapsule>()?.pointer_checked(Some(name))?.cast())
}

/// The result of a method, if the object has it.
fn call<'py>(
    object: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    object.getattr_opt(name)?.map(|method| method.call0()).transpose()
}

/// A pandas frame exports any index but a range as one more column, which would end up among the
/// features. This shares its columns under a plain index.
fn without_index<'py>(object: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
    let (py, class) = (object.py(), object.get_type());
    if !(class.hasattr(intern!(py, "iloc"))? && class.hasattr(intern!(py, "columns"))?) {
        return Ok(object.clone());
    }
    let frame = object.call_method1(intern!(py, "copy"), (false,))?;
    frame.setattr(intern!(py, "index"), PyRange::new(py, 0, object.len()?.cast_signed())?)?;
    Ok(frame)
}

impl Source {
    /// `None` if the object has none of the protocols. The device ones come first, because the
    /// others may copy or fail for data on a device.
    pub(super) fn find(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let py = object.py();
        if let Ok(own) = object.cast::<PyArray>() {
            return Ok(Some(Self::Array(own.get().0.clone())));
        }
        if let Ok(own) = object.cast::<PyBatch>() {
            return Ok(Some(Self::Array(own.get().0.clone())));
        }
        if let Some(pair) = call(object, intern!(py, "__arrow_c_device_array__"))? {
            return Self::array::<ArrowDeviceArray>(&pair, c"arrow_device_array").map(Some);
        }
        if let Some(pair) = call(object, intern!(py, "__arrow_c_array__"))? {
            return Self::array::<FFI_ArrowArray>(&pair, c"arrow_array").map(Some);
        }
        let object = &without_index(object)?;
        if let Some(capsule) = call(object, intern!(py, "__arrow_c_device_stream__"))? {
            let raw = pointer(&capsule, c"arrow_device_array_stream")?;
            // SAFETY: by its name the capsule holds a stream, and is left with a released one.
            let stream = unsafe { ArrowDeviceArrayStream::from_raw(raw.as_ptr()) };
            // SAFETY: as for an array's import.
            return Ok(Some(Self::Stream(
                py.detach(|| unsafe { DeviceStream::from_ffi(stream) })?,
            )));
        }
        let Some(capsule) = call(object, intern!(py, "__arrow_c_stream__"))? else {
            return Ok(None);
        };
        let raw = pointer::<RawStream<(), FFI_ArrowArray>>(&capsule, c"arrow_array_stream")?;
        // SAFETY: by its name the capsule holds a stream, and is left with a released one.
        let mut stream = unsafe { raw.replace(RawStream::default()) };
        // SAFETY: its producer keeps the specification.
        let field = py.detach(|| unsafe { stream.field() })?;
        // SAFETY: as for an array's import.
        Ok(Some(Self::Stream(unsafe { DeviceStream::import(stream, field, Device::Cpu) })))
    }

    /// `name` is that of the capsule which holds an `I`.
    fn array<I: Item>(pair: &Bound<'_, PyAny>, name: &CStr) -> PyResult<Self> {
        let (schema, array): (Bound<'_, PyAny>, Bound<'_, PyAny>) = pair.extract()?;
        let schema = pointer::<FFI_ArrowSchema>(&schema, c"arrow_schema")?;
        // SAFETY: by its name the capsule holds an array, and is left with a released one.
        let array = unsafe { pointer::<I>(&array, name)?.replace(I::released()) };
        // SAFETY: the schema's capsule is alive, and the producer keeps the specification. Python
        // can still write its buffers, so we check offsets as we read them, and validate an array
        // before Arrow's kernels get it.
        Ok(Self::Array(unsafe { DeviceArray::from_ffi(array.into(), schema.as_ref()) }?))
    }

    pub(super) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::find(object)?.ok_or_else(|| {
            let advice = match super::dlpack::is_tensor(object) {
                Ok(true) => "for a tensor, use `from_dlpack`",
                _ => "make it a `pyarrow.array` or `pyarrow.table`, or collect it if it is lazy",
            };
            PyTypeError::new_err(format!(
                "{} is not Arrow data: it has neither `__arrow_c_array__` nor `__arrow_c_stream__`; {advice}",
                type_name(object)
            ))
        })
    }

    #[cfg(feature = "extension-module")]
    pub(super) fn into_stream(self) -> DeviceStream {
        match self {
            Self::Array(array) => {
                DeviceStream::new(array.field().clone(), array.device(), [Ok(array)])
            }
            Self::Stream(stream) => stream,
        }
    }

    /// Reads a stream to its end. Call it without the GIL, which the producer's threads may need.
    pub(super) fn read(self) -> Result<Chunked> {
        match self {
            Self::Array(array) => Ok(Chunked { field: array.field().clone(), chunks: vec![array] }),
            Self::Stream(stream) => Ok(Chunked {
                field: stream.field().clone(),
                chunks: stream.collect::<Result<_>>()?,
            }),
        }
    }
}

/// Arrow data that has been read.
pub(super) struct Chunked {
    pub(super) field: FieldRef,
    pub(super) chunks: Vec<DeviceArray>,
}

/// The columns of a record batch or a plain struct.
pub(super) fn as_columns(field: &FieldRef) -> Option<&Fields> {
    match field.data_type() {
        DataType::Struct(fields) if field.extension_type_name().is_none() => Some(fields),
        _ => None,
    }
}

pub(super) fn columns(field: &FieldRef) -> Result<&Fields> {
    as_columns(field).ok_or_else(|| {
        unsupported(
            field,
            "a table, record batch or struct is needed here; `to_tensor` serves a single column",
        )
    })
}

impl Chunked {
    /// A table of one column stands for that column, which is how a query gives one.
    pub(super) fn into_single_column(self) -> Result<Self> {
        match as_columns(&self.field).map(|fields| &fields[..]) {
            Some([only]) if self.chunks.iter().all(|chunk| chunk.null_count() == Some(0)) => {
                Ok(Self {
                    chunks: self
                        .chunks
                        .iter()
                        .map(|chunk| chunk.column(only.name()))
                        .collect::<Result<_>>()?,
                    field: only.clone(),
                })
            }
            _ => Ok(self),
        }
    }

    pub(super) fn to_column(&self) -> Result<Column> {
        Ok(Column::new(
            self.field.clone(),
            self.chunks.iter().map(DeviceArray::to_arrow).collect::<Result<Vec<_>>>()?,
        ))
    }

    pub(super) fn to_table(&self) -> Result<Table> {
        Table::from_data(
            columns(&self.field)?.clone(),
            self.chunks.iter().map(DeviceArray::to_data).collect::<Result<Vec<_>>>()?,
        )
    }
}

impl<'py> FromPyObject<'_, 'py> for DeviceArray {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let source = Source::new(&object)?;
        let chunks = <[Self; 1]>::try_from(run(object.py(), || source.read())?.chunks);
        chunks.map(|[only]| only).map_err(|chunks| {
            PyValueError::new_err(format!(
                "the data has {} chunks where one is needed; combine them",
                chunks.len()
            ))
        })
    }
}

impl<'py> FromPyObject<'_, 'py> for Column {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let source = Source::new(&object)?;
        run(object.py(), || source.read()?.into_single_column()?.to_column())
    }
}

impl<'py> FromPyObject<'_, 'py> for Table {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let source = Source::new(&object)?;
        run(object.py(), || source.read()?.to_table())
    }
}
