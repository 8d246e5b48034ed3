//! One epoch, as a Python iterator.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, TryLockError};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;

use super::errors::explain;
use crate::array::DeviceArray;
use crate::loader::Epoch;
use crate::loader::run::epoch::Progress;
use crate::loader::run::prepared::Prepared;
use crate::loader::source::budget;
use crate::loader::state::Position;
use crate::loader::window::opened::BatchValue;
use crate::python::array::PyArray;
use crate::python::feed::FeedState;
use crate::python::{lock, run};

#[pyclass(name = "Epoch", module = "arrow_device._native", frozen, weakref)]
pub(in crate::python::module) struct PyEpoch {
    /// Locked while a batch is waited for, so it is only ever tried.
    stage: Mutex<Stage>,
    /// Tells a reader that holds the stage to close it.
    is_closed: AtomicBool,
    feed: Option<Arc<FeedState>>,
    process: AtomicU32,
    /// The loader's, unless it has been warned of.
    excess: Mutex<Option<Arc<OnceLock<usize>>>>,
}

enum Stage {
    Prepared(Box<Prepared>),
    Started(Epoch),
    Closed,
}

/// How far an epoch has been taken, without a hold on its thread.
#[pyclass(name = "Progress", module = "arrow_device._native", frozen)]
pub(in crate::python::module) struct PyProgress(Arc<Progress>);

#[pymethods]
impl PyProgress {
    /// The seed, the epoch and the next step. With `rolls_over`, the end of one epoch is the start of
    /// the next.
    fn position(&self, rolls_over: bool) -> (u64, u64, usize) {
        let Position { seed, epoch, step } =
            if rolls_over { self.0.position() } else { self.0.in_epoch() };
        (seed, epoch, step)
    }

    /// Goes back to `step`, because the batches since then never reached the caller.
    fn rewind(&self, step: usize) {
        self.0.rewind(step);
    }
}

/// Threads that were told to stop and may still be inside Python code, each with its process.
static STOPPING: Mutex<Vec<(u32, JoinHandle<()>)>> = Mutex::new(Vec::new());

impl PyEpoch {
    pub(super) fn new(prepared: Prepared, feed: Option<Arc<FeedState>>) -> Self {
        Self {
            excess: Mutex::new(Some(prepared.excess()).filter(|it| it.get().is_none())),
            stage: Mutex::new(Stage::Prepared(prepared.into())),
            is_closed: AtomicBool::new(false),
            feed,
            process: std::process::id().into(),
        }
    }

    fn stage(&self) -> PyResult<MutexGuard<'_, Stage>> {
        self.stage.try_lock().or_else(|error| match error {
            TryLockError::Poisoned(poison) => Ok(poison.into_inner()),
            TryLockError::WouldBlock => Err(PyRuntimeError::new_err(
                "another thread is reading this epoch; take turns under a lock, or give each thread a loader with its own `rank`",
            )),
        })
    }

    fn is_closed(&self) -> bool {
        self.is_closed.load(Ordering::SeqCst)
    }

    fn is_inherited(&self) -> bool {
        self.process.load(Ordering::Relaxed) != std::process::id()
    }

    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        let mut stage = match self.stage() {
            Err(_) if self.is_closed() => return Ok(None),
            stage => stage?,
        };
        while let Stage::Started(epoch) = &mut *stage
            && !self.is_closed()
        {
            let next = run(py, || Ok(epoch.poll(Duration::from_millis(50))))?;
            if let Some(interrupt) = self.feed.as_ref().and_then(|feed| feed.take_interrupt()) {
                self.close();
                return Err(interrupt);
            }
            match next {
                Poll::Ready(None) => break,
                Poll::Ready(Some(values)) => {
                    let values = values.map_err(|error| explain(py, error))?;
                    return to_dict(py, &epoch.names, values).map(Some);
                }
                Poll::Pending => py.check_signals().inspect_err(|_| self.close())?,
            }
        }
        Ok(None)
    }

    fn stop(&self, stage: Stage) {
        if self.is_inherited() {
            // Its thread and its channel's locks are the parent's.
            return std::mem::forget(stage);
        }
        // This may release the source, whose threads may need the GIL.
        let stop = || if let Stage::Started(mut epoch) = { stage } { epoch.stop() } else { None };
        let thread = Python::try_attach(|py| py.detach(stop)).flatten();
        Python::try_attach(|py| self.feed.as_ref().map(|feed| feed.clear(py)));
        let (mut stopping, process) = (lock(&STOPPING), std::process::id());
        stopping.extract_if(.., |(owner, _)| *owner != process).for_each(std::mem::forget);
        stopping.retain(|(_, thread)| !thread.is_finished());
        stopping.extend(thread.map(|thread| (process, thread)));
    }
}

fn to_dict<'py>(
    py: Python<'py>,
    names: &[String],
    values: Vec<BatchValue>,
) -> PyResult<Bound<'py, PyDict>> {
    let batch = PyDict::new(py);
    for (name, value) in names.iter().zip(values) {
        match value {
            BatchValue::Tensor(tensor) => batch.set_item(name, tensor)?,
            BatchValue::Arrow(field, array) => {
                batch.set_item(name, PyArray(DeviceArray::from_arrow(field, array)?))?
            }
        }
    }
    Ok(batch)
}

#[pymethods]
impl PyEpoch {
    /// Takes `step`, and every `stride`th after it.
    fn start(
        &self,
        seed: u64,
        epoch: u64,
        step: usize,
        stride: std::num::NonZero<usize>,
    ) -> PyResult<PyProgress> {
        let mut stage = self.stage()?;
        let prepared = match std::mem::replace(&mut *stage, Stage::Closed) {
            Stage::Prepared(prepared) => prepared,
            other => {
                *stage = other;
                return Err(PyValueError::new_err(
                    "the stream has been read; give a function that opens one for each epoch",
                ));
            }
        };
        let epoch = prepared.start(Position { seed, epoch, step }, stride.get())?;
        let progress = PyProgress(Arc::clone(&epoch.progress));
        *stage = Stage::Started(epoch);
        self.process.store(std::process::id(), Ordering::Relaxed);
        Ok(progress)
    }

    fn __iter__(slf: Bound<'_, Self>) -> Bound<'_, Self> {
        slf
    }

    fn __next__<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        if self.is_inherited() {
            return Err(PyRuntimeError::new_err(
                "this epoch was started before a fork; iterate over the loader again",
            ));
        }
        // Before a batch is taken, since a warning may be raised as an error.
        let excess = lock(&self.excess).take_if(|it| it.get().is_some());
        if let Some(&bytes) = excess.as_ref().and_then(|it| it.get()) {
            py.import("warnings")?.call_method1("warn", (budget::overrun(bytes),))?;
        }
        let next = self.next(py);
        if self.is_closed() {
            self.close();
        }
        next
    }

    /// A source often refers to the object that holds its epoch.
    fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> Result<(), pyo3::PyTraverseError> {
        self.feed.as_ref().map_or(Ok(()), |feed| feed.traverse(&visit))
    }

    fn __clear__(&self) {
        self.close();
    }

    /// Stops the background thread without waiting for it. During a read, the reader does that.
    fn close(&self) {
        self.is_closed.store(true, Ordering::SeqCst);
        if let Ok(stage) = self.stage().map(|mut it| std::mem::replace(&mut *it, Stage::Closed)) {
            self.stop(stage);
        }
    }
}

impl Drop for PyEpoch {
    fn drop(&mut self) {
        let stage = self.stage.get_mut().unwrap_or_else(PoisonError::into_inner);
        let stage = std::mem::replace(stage, Stage::Closed);
        self.stop(stage);
    }
}

/// Gives stopped threads up to two seconds to leave Python code, before the interpreter ends.
#[pyfunction]
pub(in crate::python::module) fn wait_for_loaders(py: Python<'_>) {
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
