//! The native half of the Python `Loader`.

mod epoch;
mod errors;
mod settings;
mod sources;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
use pyo3::prelude::*;
use pyo3::types::PyIterator;

pub(super) use self::epoch::{PyEpoch, PyProgress, wait_for_loaders};
use self::errors::explain;
use crate::array::{DeviceArray, Holding};
use crate::error::Error;
use crate::loader::source::fragments::{Catalog, merged};
use crate::loader::state::{Position, default_seed};
use crate::loader::{Loader, LoaderOptions, Output, files};
use crate::python::source::ArrowData;
use crate::python::{frames, lock, pools, run};

#[pyclass(name = "Loader", module = "arrow_device._native")]
pub(super) struct PyLoader {
    loader: Mutex<Loader>,
    /// The columns that the outputs read, unless that is all of them.
    wanted: Option<Vec<String>>,
}

#[pymethods]
impl PyLoader {
    /// `kind` says what `source` is: a table, a list of tables, a list of files, fragments, or nothing
    /// yet for a stream.
    #[new]
    fn new(
        kind: &str,
        source: &Bound<'_, PyAny>,
        settings: &Bound<'_, PyAny>,
        store: Option<Py<PyAny>>,
        filter: Option<Bound<'_, PyAny>>,
    ) -> PyResult<Self> {
        let (py, mut options) = (source.py(), settings::options(settings)?);
        filter.map_or(Ok(()), |filter| sources::add_filter(&mut options, &filter))?;
        let wanted = options.columns();
        let loader = match kind {
            "table" => {
                let holding =
                    if options.copies_all() { Holding::Whole } else { Holding::EachColumn };
                let table = ArrowData::with_columns(source, wanted.as_deref(), holding)?;
                run(py, || Ok(Loader::from_table(table.read_table()?, options)))?
            }
            "tables" => {
                let rest =
                    source.get_item(pyo3::types::PySlice::new(py, 1, isize::MAX, 1))?.try_iter()?;
                let (stream, _) =
                    sources::open(&source.get_item(0)?, Some(rest), wanted.as_deref())?;
                run(py, || Ok(Loader::from_collected(stream, options)))?
            }
            "files" => {
                let paths: Vec<PathBuf> = source.extract()?;
                run(py, || Ok(Loader::from_found(sources::store(store), paths, options)))?
            }
            "fragments" => {
                let catalog = sources::catalog(source)?;
                run(py, || Ok(Loader::from_catalog(catalog, options)))?
            }
            _ => Loader::from_streams(options),
        };
        let loader = loader.and_then(|loader| loader.with_pools(pools::pool));
        Ok(Self { loader: Mutex::new(loader.map_err(|error| explain(py, error))?), wanted })
    }

    fn batches(&self) -> Option<usize> {
        lock(&self.loader).num_batches()
    }

    fn warnings(&self) -> Vec<String> {
        lock(&self.loader).warnings()
    }

    /// The fewest and the most batches that any rank has.
    fn extremes(&self) -> Option<[usize; 2]> {
        lock(&self.loader).extremes()
    }

    fn write_state(&self, seed: u64, epoch: u64, step: usize) -> String {
        lock(&self.loader).write_state(Position { seed, epoch, step })
    }

    /// The seed, the epoch, the step, and whether no rank has a step left.
    fn read_state(&self, state: &str) -> PyResult<(u64, u64, usize, bool)> {
        let (Position { seed, epoch, step }, is_finished) = lock(&self.loader).read_state(state)?;
        Ok((seed, epoch, step, is_finished))
    }

    /// An epoch that has yet to be started. With `rest`, `stream` is the first item of that iterator.
    fn prepare(
        &self,
        stream: Option<Bound<'_, PyAny>>,
        rest: Option<Bound<'_, PyIterator>>,
    ) -> PyResult<PyEpoch> {
        let open = |stream| sources::open(&stream, rest, self.wanted.as_deref());
        let (stream, feed) = stream.map(open).transpose()?.unzip();
        Ok(PyEpoch::new(lock(&self.loader).prepare(stream)?, feed.flatten()))
    }
}

/// The columns that a loader's outputs read, or none if that is all of them, and its seed unless it was
/// given one. That is made from the `random` bits.
#[pyfunction]
pub(super) fn read_settings(
    settings: &Bound<'_, PyAny>,
    random: u64,
) -> PyResult<(Vec<String>, u64)> {
    let options = settings::options(settings)?;
    Ok((options.columns().unwrap_or_default(), default_seed(&options, random)))
}

/// The `known` columns that are `wanted` or may hold one that is, or else all of them.
#[pyfunction]
pub(super) fn outermost(known: Vec<String>, wanted: Vec<String>) -> Vec<String> {
    let (positions, _) = frames::outermost(&known, &wanted);
    if positions.is_empty() {
        known
    } else {
        positions.iter().map(|&it| known[it].clone()).collect()
    }
}

/// The epoch and the step at which an iteration starts that is asked for the epoch `wanted`.
#[pyfunction]
pub(super) fn resumed(
    epoch: u64,
    step: usize,
    is_finished: bool,
    wanted: Option<u64>,
) -> (u64, usize) {
    let start = Position { seed: 0, epoch, step }.resumed(is_finished, wanted);
    (start.epoch, start.step)
}

/// The data files among paths, folders and globs, and warnings for the user.
#[pyfunction]
pub(super) fn find_files(
    py: Python<'_>,
    paths: Vec<PathBuf>,
    store: Option<Py<PyAny>>,
) -> PyResult<(Vec<OsString>, Vec<String>)> {
    let found = run(py, || Ok(files::find(sources::store(store).as_deref(), paths)))?;
    let (files, warnings) = found.map_err(|error| explain(py, error))?;
    Ok((files.into_iter().map(PathBuf::into_os_string).collect(), warnings))
}

/// The values of each file's `name=value` folders.
#[pyfunction]
pub(super) fn partitions(files: Vec<PathBuf>) -> PyResult<DeviceArray> {
    Ok(DeviceArray::from_record_batch(files::partitions(&files)?).map_err(Error::from)?)
}

/// A batch without rows that has every column of these files.
#[pyfunction]
pub(super) fn file_columns(
    py: Python<'_>,
    files: Vec<PathBuf>,
    store: Option<Py<PyAny>>,
) -> PyResult<DeviceArray> {
    let options = LoaderOptions::new(1).output(Output::row_index(""));
    let catalog = run(py, || Ok(files::catalog(sources::store(store), files, &options)))?;
    let Catalog { fields, variants, .. } = catalog.map_err(|error| explain(py, error))?;
    let fields = variants.iter().fold(fields, |all, (_, own)| merged(&all, own));
    run(py, || {
        Ok(DeviceArray::from_record_batch(RecordBatch::new_empty(Schema::new(fields).into()))?)
    })
}
