//! Python's objects as a loader's streams, fragments, stores and filters.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_array::cast::AsArray;
use bytes::Bytes;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::PyIterator;

use crate::array::{DeviceArray, Holding};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::loader::options::Filter;
use crate::loader::source::BatchStream;
use crate::loader::source::fragments::{Batches, Catalog, Fragment, Wanted};
use crate::loader::{LoaderOptions, Store};
use crate::python::capsules::find_field;
use crate::python::feed::{Feed, FeedState, attached, park_if_ended};
use crate::python::source::ArrowData;
use crate::table::batch::{Batch, columns};

/// One epoch's batches, and the Python iterator behind them if there is one. With `rest`, `stream`
/// is the first item of that iterator.
pub(super) fn open(
    stream: &Bound<'_, PyAny>,
    rest: Option<Bound<'_, PyIterator>>,
    wanted: Option<&[String]>,
) -> PyResult<(BatchStream, Option<Arc<FeedState>>)> {
    let source = match rest {
        Some(_) => ArrowData::Stream(Feed::import(stream, wanted)?),
        None => ArrowData::with_columns(stream, wanted, Holding::EachColumn)?,
    };
    let rest = rest.map(|rest| Feed::new(rest, wanted));
    let (field, stream, feed) = match source {
        ArrowData::Array(array) => (array.field().clone(), Some(array.into_stream()), rest),
        ArrowData::Stream(stream) => (stream.field().clone(), Some(stream), rest),
        ArrowData::Reader(field, feed) => (field, None, Some(feed)),
    };
    let (fields, state) = (columns(&field)?.clone(), feed.as_ref().map(Feed::state));
    let batches = stream.into_iter().flatten().chain(feed.into_iter().flatten());
    Ok((BatchStream { fields, batches: on_host(batches) }, state))
}

fn on_host(arrays: impl Iterator<Item = Result<DeviceArray>> + Send + 'static) -> Batches {
    Box::new(arrays.map(|array| Batch::from_device_array(array?.to_device(Device::Cpu)?)))
}

/// `source` is one of the `Fragments` in `_sources.py`.
pub(super) fn catalog(source: &Bound<'_, PyAny>) -> PyResult<Catalog> {
    let schema = find_field(&source.getattr("schema")?)?;
    let schema = schema.ok_or_else(|| PyTypeError::new_err("the source has no Arrow schema"))?;
    let counts: Vec<(String, usize)> = source.getattr("counts")?.extract()?;
    let fragment = |(name, rows): (String, _)| Fragment::new(name.into(), rows, false);
    let (read, fragments) =
        (source.getattr("read")?.unbind(), counts.into_iter().map(fragment).collect());
    Ok(Catalog::new(
        columns(&schema)?.clone(),
        fragments,
        move |Wanted { fragment, rows, columns, .. }| {
            attached(|py| {
                let arguments = (fragment, rows.start, rows.end, columns).into_pyobject(py)?;
                let batches = park_if_ended(|| read.bind(py).call1(&arguments))?;
                Ok(on_host(Feed::new(batches.try_iter()?, None)))
            })
        },
    ))
}

/// One of the stores in `_stores.py`.
struct PyStore(Py<PyAny>);

pub(super) fn store(object: Option<Py<PyAny>>) -> Option<Arc<dyn Store>> {
    object.map(|it| Arc::new(PyStore(it)) as _)
}

impl Store for PyStore {
    fn list(&self, path: &str) -> Result<Vec<String>> {
        attached(|py| park_if_ended(|| self.0.call_method1(py, "list", (path,)))?.extract(py))
    }

    fn head(&self, file: &str) -> Result<(u64, String)> {
        attached(|py| park_if_ended(|| self.0.call_method1(py, "head", (file,)))?.extract(py))
    }

    fn read(&self, file: &str, version: &str, bytes: Range<u64>) -> Result<Bytes> {
        let arguments = (file, version, bytes.start, bytes.end);
        attached(|py| {
            let read = park_if_ended(|| self.0.call_method1(py, "read", arguments))?;
            Ok(Bytes::from_owner(read.extract::<PyBackedBytes>(py)?))
        })
    }
}

/// `filter` is a `Filter` of `_filter.py`.
pub(super) fn add_filter(options: &mut LoaderOptions, filter: &Bound<'_, PyAny>) -> PyResult<()> {
    let (columns, passes) =
        (filter.getattr("columns")?.extract()?, filter.getattr("passes")?.unbind());
    let predicate = Arc::new(move |batch: &RecordBatch| {
        let batch = DeviceArray::from_record_batch(batch.clone())?;
        let answer: DeviceArray =
            attached(|py| park_if_ended(|| passes.call1(py, (batch,)))?.extract(py))?;
        let flags = answer.to_arrow()?.as_boolean_opt().cloned();
        flags.ok_or_else(|| {
            Error::invalid("the `filter` has to give booleans; compare its value with another")
        })
    });
    options.filters.push(Filter { columns, predicate });
    options.candidates = filter.getattr("candidates")?.extract()?;
    Ok(())
}
