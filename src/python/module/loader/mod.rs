//! The native half of the Python `Loader`.

mod epoch;
mod errors;
mod settings;
mod sources;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Mutex;

use pyo3::prelude::*;
use pyo3::types::PyIterator;

pub(super) use self::epoch::{PyEpoch, PyProgress, wait_for_loaders};
use self::errors::explain;
use crate::array::Holding;
use crate::loader::state::{Position, default_seed};
use crate::loader::{Loader, files};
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
    fn new(kind: &str, source: &Bound<'_, PyAny>, settings: &Bound<'_, PyAny>) -> PyResult<Self> {
        let (py, options) = (source.py(), settings::options(settings)?);
        let wanted = options.columns();
        let loader = match kind {
            "table" => {
                let table =
                    ArrowData::with_columns(source, wanted.as_deref(), Holding::EachColumn)?;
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
                let catalog = || files::catalog(paths, wanted.clone());
                run(py, || Ok(catalog().and_then(|it| Loader::from_catalog(it, options))))?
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

/// The data files among paths, folders and globs.
#[pyfunction]
pub(super) fn find_files(py: Python<'_>, paths: Vec<PathBuf>) -> PyResult<Vec<OsString>> {
    let found = run(py, || Ok(files::find(paths)))?.map_err(|error| explain(py, error))?;
    Ok(found.into_iter().map(PathBuf::into_os_string).collect())
}
