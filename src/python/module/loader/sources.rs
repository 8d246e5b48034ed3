//! Python's objects as a loader's streams and fragments.

use std::sync::Arc;

use arrow_schema::Fields;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use crate::array::{DeviceArray, Holding};
use crate::device::Device;
use crate::error::Result;
use crate::loader::source::BatchStream;
use crate::loader::source::fragments::{Batches, Catalog, Fragment, Wanted};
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
    let fragment = |(name, rows): (String, _)| Fragment { name: name.into(), rows, seeks: false };
    let read = source.getattr("read")?.unbind();
    Ok(Catalog {
        fields: Fields::clone(columns(&schema)?),
        variants: Vec::new(),
        fragments: counts.into_iter().map(fragment).collect(),
        read: Box::new(move |Wanted { fragment, rows, columns, .. }| {
            attached(|py| {
                let arguments = (fragment, rows.start, rows.end, columns).into_pyobject(py)?;
                let batches = park_if_ended(|| read.bind(py).call1(&arguments))?;
                Ok(on_host(Feed::new(batches.try_iter()?, None)))
            })
        }),
    })
}
