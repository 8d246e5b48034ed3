//! Arrow data from any Python object.

use arrow_schema::FieldRef;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;

use super::array::{PyArray, PyBatch};
use super::feed::Feed;
use super::{capsules, run, type_name};
use crate::array::types::check_readable;
use crate::array::{DeviceArray, DeviceStream, Holding};
use crate::column::Column;
use crate::error::Result;
use crate::table::Table;
use crate::table::batch::columns;

/// Arrow data that has not been read yet.
pub(super) enum ArrowData {
    Array(DeviceArray),
    Stream(DeviceStream),
    /// A reader's field, and its batches, whose own fields may differ from that.
    Reader(FieldRef, Feed),
}

impl ArrowData {
    /// `None` if the object has none of Arrow's protocols.
    #[cfg(feature = "extension-module")]
    pub(super) fn find(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        Self::find_columns(object, None, Holding::EachColumn)
    }

    #[inline]
    fn find_columns(
        object: &Bound<'_, PyAny>,
        wanted: Option<&[String]>,
        holding: Holding,
    ) -> PyResult<Option<Self>> {
        let py = object.py();
        if let Ok(own) = object.cast_exact::<PyArray>() {
            return Ok(Some(Self::Array(own.get().0.clone())));
        }
        if let Ok(own) = object.cast_exact::<PyBatch>() {
            return Ok(Some(Self::Array(own.get().0.clone())));
        }
        if let Some(array) = capsules::find_array(object, holding)? {
            return Ok(Some(Self::Array(array)));
        }
        if object.get_type().hasattr(intern!(py, "read_next_batch"))?
            && let Some(schema) = object.getattr_opt(intern!(py, "schema"))?
            && let Some(field) = capsules::find_field(&schema)?
            && let Ok(batches) = object.try_iter()
        {
            return Ok(Some(Self::Reader(field, Feed::new(batches, None))));
        }
        Ok(capsules::find_stream(object, wanted, holding)?.map(Self::Stream))
    }

    #[inline]
    pub(super) fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        Self::with_columns(object, None, Holding::EachColumn)
    }

    /// Data of which only the `wanted` columns will be read.
    #[inline]
    pub(super) fn with_columns(
        object: &Bound<'_, PyAny>,
        wanted: Option<&[String]>,
        holding: Holding,
    ) -> PyResult<Self> {
        Self::find_columns(object, wanted, holding)?.ok_or_else(|| {
            if let Err(too_old) = super::versions::check_version(object) {
                return too_old;
            }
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

    /// The field and every chunk. Call this and the next two without the GIL, which the threads of a
    /// stream's producer may need.
    pub(super) fn read(self) -> Result<(FieldRef, Vec<DeviceArray>)> {
        Ok(match self {
            Self::Array(array) => (array.field().clone(), vec![array]),
            Self::Stream(stream) => (stream.field().clone(), stream.collect::<Result<_>>()?),
            Self::Reader(field, feed) => (field, feed.collect::<Result<_>>()?),
        })
    }

    /// A table of one column stands for that column, which is how a query gives one.
    pub(super) fn read_column(self) -> Result<Column> {
        let (field, chunks) = self.read()?;
        match columns(&field).ok().map(|fields| &fields[..]) {
            Some([only]) if chunks.iter().all(|chunk| chunk.null_count() == Some(0)) => {
                let chunks = chunks.iter().map(|chunk| chunk.column(only.name()));
                Ok(Column::of_arrays(only.clone(), chunks.collect::<Result<_>>()?))
            }
            _ => Ok(Column::of_arrays(field, chunks)),
        }
    }

    pub(super) fn read_table(self) -> Result<Table> {
        self.read().and_then(|(field, chunks)| Table::of_arrays(&field, chunks))
    }
}

impl<'py> FromPyObject<'_, 'py> for DeviceArray {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let source = ArrowData::new(&object)?;
        let (field, chunks) = run(object.py(), || source.read())?;
        check_readable(&field)?;
        let chunks = <[Self; 1]>::try_from(chunks);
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
        let source = ArrowData::new(&object)?;
        run(object.py(), || {
            let column = source.read_column()?;
            check_readable(column.field()).and_then(|()| column.with_arrow_chunks())
        })
    }
}

impl<'py> FromPyObject<'_, 'py> for Table {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let source = ArrowData::new(&object)?;
        run(object.py(), || source.read_table())
    }
}
