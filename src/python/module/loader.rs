//! The native half of the Python `Loader`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyIterator, PyTuple};

use super::arguments;
use crate::loader::schedule::Stream;
use crate::loader::{Epoch, Loader, LoaderOptions, Output};
use crate::memory::{Allocator, Pool, scope};
use crate::python::feed::{Feed, FeedState};
use crate::python::source::Source;
use crate::python::{POOL, run};
use crate::table::batch::{Batch, columns};
use crate::{Device, Error};

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// All loaders for a device share its pool, so that one cap holds and `release_memory` reaches it.
static DEVICE_POOLS: Mutex<Vec<(Device, Arc<Pool>)>> = Mutex::new(Vec::new());

fn pool(device: Device) -> Result<Arc<dyn Allocator>, Error> {
    if device == Device::Cpu {
        return Ok(POOL.clone());
    }
    let (new, mut pools) = (Arc::new(scope::result_pool(device)?), lock(&DEVICE_POOLS));
    if let Some((_, pool)) = pools.iter().find(|(own, _)| *own == device) {
        return Ok(pool.clone());
    }
    pools.push((device, new.clone()));
    Ok(new)
}

pub(super) fn trim_device_pools() {
    let pools = lock(&DEVICE_POOLS).clone();
    pools.iter().for_each(|(_, pool)| pool.trim(0));
}

#[pyclass(name = "Loader", module = "arrow_device._native")]
pub(super) struct PyLoader {
    loader: Mutex<Loader>,
    /// The columns that the outputs read, unless that is all of them.
    wanted: Option<Vec<String>>,
}

/// The crate's advice is for its functions, and a loader's options go by other names.
fn explain(py: Python<'_>, error: Error) -> PyErr {
    let advice = match error {
        Error::Null { .. } | Error::Fill { .. } => "Output.column(fill=...)",
        Error::Cast { .. } => "Output.column(dtype=...)",
        Error::Ragged { hint, .. } if hint.contains("`pad`") => "Output.padded()",
        _ => return error.into(),
    };
    let error = PyErr::from(error);
    let message = format!("{}. In a Loader, that is columns={{name: {advice}}}", error.value(py));
    PyErr::from_type(error.get_type(py), message)
}

/// One entry of `columns`: its name, and the Python `Output`.
fn output(name: String, spec: &Bound<'_, PyAny>) -> PyResult<Output> {
    let optional =
        |attribute| Ok::<_, PyErr>(Some(spec.getattr(attribute)?).filter(|it| !it.is_none()));
    let source = optional("_source")?;
    let column = || source.as_ref().map_or_else(|| Ok(name.clone()), |column| column.extract());
    let mut output = match (&source, optional("_padding")?) {
        (Some(names), _) if names.is_instance_of::<PyTuple>() => {
            Output::matrix("", arguments::names("names", names)?)
        }
        (_, Some(padding)) => {
            let (length, side, truncate): (_, String, _) = padding.extract()?;
            Output::padded(
                column()?,
                arguments::padding(
                    [length, optional("_max_length")?, optional("_multiple_of")?],
                    &side,
                    truncate,
                )?,
            )
        }
        _ => Output::column(column()?),
    };
    output.options = arguments::options(
        optional("_dtype")?,
        optional("_fill")?,
        optional("_shape")?,
        optional("_stored")?,
        None,
    )?;
    output = match spec.getattr("_mask")? {
        name if name.is_instance_of::<pyo3::types::PyString>() => {
            output.mask(Some(name.extract()?))
        }
        flag if flag.is_truthy()? => output,
        _ => output.mask(None),
    };
    Ok(output.named(name))
}

#[pymethods]
impl PyLoader {
    /// `table` is `None` for a stream. `settings` has the Python class's arguments as attributes.
    #[new]
    fn new(table: Option<Bound<'_, PyAny>>, settings: &Bound<'_, PyAny>) -> PyResult<Self> {
        let count = |name| arguments::count(name, &settings.getattr(name)?);
        let mut options = LoaderOptions::new(count("batch_size")?)
            .shuffle(settings.getattr("shuffle")?.is_truthy()?)
            .seed(settings.getattr("seed")?.extract()?)
            .drop_last(settings.getattr("drop_last")?.is_truthy()?)
            .window(count("window")?)
            .shard(count("rank")?, count("world_size")?)
            .prefetch(count("prefetch")?)
            .device(arguments::device(&settings.getattr("device")?)?);
        if !settings.getattr("rows")?.is_none() {
            options = options.rows(count("rows")?);
        }
        let mut wanted: Option<Vec<String>> = None;
        for (name, spec) in settings.getattr("columns")?.cast::<PyDict>()? {
            let output = output(name.extract()?, &spec)?;
            wanted.get_or_insert_default().extend_from_slice(output.columns());
            options = options.output(output);
        }
        let table =
            table.map(|table| Source::with_columns(&table, wanted.as_deref())).transpose()?;
        let loader = run(settings.py(), || {
            Ok(match table {
                Some(table) => Loader::from_table(table.read()?.into_table()?, options),
                None => Loader::from_streams(
                    || Err(Error::invalid("each epoch is given its stream")),
                    options,
                ),
            })
        })?;
        let loader = loader.and_then(|loader| loader.with_pool(pool));
        Ok(Self {
            loader: Mutex::new(loader.map_err(|error| explain(settings.py(), error))?),
            wanted,
        })
    }

    fn batches(&self) -> Option<usize> {
        lock(&self.loader).num_batches()
    }

    /// `stream` is `None` for a table. With `rest`, it is the first item of that iterator.
    fn epoch(
        &self,
        stream: Option<Bound<'_, PyAny>>,
        rest: Option<Bound<'_, PyIterator>>,
        number: u64,
        worker: (usize, usize),
    ) -> PyResult<PyEpoch> {
        let (stream, feed) =
            stream.map(|stream| open(&stream, rest, self.wanted.as_deref())).transpose()?.unzip();
        let epoch = lock(&self.loader).epoch_of(stream, number, worker)?;
        Ok(PyEpoch {
            names: epoch.names.clone(),
            epoch: Mutex::new(Some(epoch)),
            feed: feed.flatten(),
            process: std::process::id(),
        })
    }
}

/// One epoch's batches, and the Python iterator behind them if there is one.
fn open(
    stream: &Bound<'_, PyAny>,
    rest: Option<Bound<'_, PyIterator>>,
    wanted: Option<&[String]>,
) -> PyResult<(Stream, Option<Arc<FeedState>>)> {
    let source = if rest.is_some() {
        Feed::import(stream, wanted)?.into()
    } else {
        Source::with_columns(stream, wanted)?
    };
    let rest = rest.map(|rest| Feed::new(rest, wanted));
    let (field, array, stream, feed) = match source {
        Source::Array(array) => (array.field().clone(), Some(array), None, rest),
        Source::Stream(stream) => (stream.field().clone(), None, Some(stream), rest),
        Source::Reader(field, feed) => (field, None, None, Some(feed)),
    };
    let (fields, state) = (columns(&field)?.clone(), feed.as_ref().map(Feed::state));
    let batches = array
        .map(Ok)
        .into_iter()
        .chain(stream.into_iter().flatten())
        .chain(feed.into_iter().flatten());
    let batches =
        Box::new(batches.map(|batch| Batch::from_device_array(batch?.to_device(Device::Cpu)?)));
    Ok((Stream { fields, batches }, state))
}

#[pyclass(name = "Epoch", module = "arrow_device._native", weakref)]
pub(super) struct PyEpoch {
    names: Vec<String>,
    /// Reached only through `&mut`. The mutex is there to be `Sync`.
    epoch: Mutex<Option<Epoch>>,
    feed: Option<Arc<FeedState>>,
    process: u32,
}

/// Threads that were told to stop and may still be inside Python code, each with its process.
static STOPPING: Mutex<Vec<(u32, JoinHandle<()>)>> = Mutex::new(Vec::new());

impl PyEpoch {
    fn epoch(&mut self) -> &mut Option<Epoch> {
        self.epoch.get_mut().unwrap_or_else(PoisonError::into_inner)
    }

    fn next<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        if self.process != std::process::id() {
            return Err(PyRuntimeError::new_err(
                "this epoch was started before a fork; iterate over the loader again",
            ));
        }
        while let Some(epoch) = self.epoch() {
            let next = run(py, || Ok(epoch.poll(Duration::from_millis(50))))?;
            if let Some(interrupt) = self.feed.as_ref().and_then(|feed| feed.take_interrupt()) {
                self.close();
                return Err(interrupt);
            }
            match next {
                Poll::Ready(None) => break,
                Poll::Ready(Some(tensors)) => {
                    return pyo3::types::IntoPyDict::into_py_dict(
                        self.names.iter().zip(tensors.map_err(|error| explain(py, error))?),
                        py,
                    )
                    .map(Some);
                }
                Poll::Pending => py.check_signals().inspect_err(|_| self.close())?,
            }
        }
        Ok(None)
    }
}

#[pymethods]
impl PyEpoch {
    fn __iter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    fn __next__<'py>(slf: &Bound<'py, Self>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let busy = |_| {
            PyRuntimeError::new_err(
                "another thread is reading this epoch; take turns under a lock, or give each thread a loader with its own `rank`",
            )
        };
        slf.try_borrow_mut().map_err(busy)?.next(slf.py())
    }

    /// A source often refers to the object that holds its epoch.
    fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> Result<(), pyo3::PyTraverseError> {
        self.feed.as_ref().map_or(Ok(()), |feed| feed.traverse(&visit))
    }

    fn __clear__(&mut self) {
        self.close();
    }

    /// Stops the background thread without waiting for it.
    fn close(&mut self) {
        let (process, epoch) = (self.process, self.epoch().take());
        if process != std::process::id() {
            // Its thread and its channel's locks are the parent's.
            return std::mem::forget(epoch);
        }
        // This may release the source, whose threads may need the GIL.
        let thread = Python::try_attach(|py| py.detach(|| epoch?.stop())).flatten();
        Python::try_attach(|py| self.feed.take().map(|feed| feed.clear(py)));
        let mut stopping = lock(&STOPPING);
        stopping.extract_if(.., |(owner, _)| *owner != process).for_each(std::mem::forget);
        stopping.retain(|(_, thread)| !thread.is_finished());
        stopping.extend(thread.map(|thread| (process, thread)));
    }
}

impl Drop for PyEpoch {
    fn drop(&mut self) {
        self.close();
    }
}

/// Gives stopped threads up to two seconds to leave Python code, before the interpreter ends.
#[pyfunction]
pub(super) fn wait_for_loaders(py: Python<'_>) {
    let deadline = Instant::now() + Duration::from_secs(2);
    let running = || {
        lock(&STOPPING)
            .iter()
            .any(|(process, thread)| *process == std::process::id() && !thread.is_finished())
    };
    while running() && Instant::now() < deadline {
        py.detach(|| std::thread::sleep(Duration::from_millis(2)));
    }
}
