//! Reading Arrow data from a Python iterator.
//!
//! A C stream carries one schema, and `pyarrow.RecordBatchReader.from_batches` never checks that its
//! batches have it. So each item is imported by itself, with its own schema.

use std::sync::{Arc, Mutex};

use pyo3::exceptions::{PyException, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyIterator;

use super::capsules::{find_array, find_stream};
use super::{lock, type_name};
use crate::array::{DeviceArray, DeviceStream, Holding};
use crate::error::{Error, Result};

/// The arrays of a Python iterator's items. Any thread can read it, and ends it by dropping it.
pub(super) struct Feed {
    state: Arc<FeedState>,
    /// The item that is being read.
    current: Option<DeviceStream>,
    /// The columns that are read, unless all are.
    wanted: Option<Vec<String>>,
}

/// The part of a [`Feed`] that a Python object can hold too, while another thread reads.
pub(super) struct FeedState {
    iterator: Mutex<Option<Py<PyIterator>>>,
    interrupt: Mutex<Option<PyErr>>,
}

impl Feed {
    pub(super) fn new(iterator: Bound<'_, PyIterator>, wanted: Option<&[String]>) -> Self {
        let (iterator, interrupt) = (Mutex::new(Some(iterator.unbind())), Mutex::new(None));
        Self {
            state: Arc::new(FeedState { iterator, interrupt }),
            current: None,
            wanted: wanted.map(<[_]>::to_vec),
        }
    }

    /// The Arrow data of one item.
    pub(super) fn import(
        item: &Bound<'_, PyAny>,
        wanted: Option<&[String]>,
    ) -> PyResult<DeviceStream> {
        if let Some(array) = find_array(item, Holding::EachColumn)? {
            return Ok(array.into_stream());
        }
        find_stream(item, wanted, Holding::EachColumn)?.ok_or_else(|| {
            let found = type_name(item);
            PyTypeError::new_err(format!("`source` yields {found}; yield record batches, tables or frames, or for files give a list of paths"))
        })
    }

    fn next_item(&self, py: Python<'_>) -> PyResult<Option<DeviceStream>> {
        let mut iterator = lock(&self.state.iterator).as_ref().map(|it| it.bind(py).clone());
        let Some(item) = park_if_ended(|| iterator.as_mut()?.next()).transpose()? else {
            return Ok(None);
        };
        park_if_ended(|| Self::import(&item, self.wanted.as_deref())).map(Some)
    }
}

/// Runs Python code that may outlast the interpreter. Python 3.11 then ends the thread by unwinding it,
/// which would drop our objects without the GIL. So the thread stops here, as later versions stop it.
pub(super) fn park_if_ended<T>(call: impl FnOnce() -> T) -> T {
    struct Park;
    impl Drop for Park {
        fn drop(&mut self) {
            while !std::thread::panicking() {
                std::thread::park();
            }
        }
    }
    let park = Park;
    let result = call();
    std::mem::forget(park);
    result
}

/// Runs a source's Python code from any thread. An ordinary exception becomes the cause of a
/// `ValueError`, and Ctrl-C stays what it is.
pub(super) fn attached<T>(body: impl FnOnce(Python<'_>) -> PyResult<T>) -> Result<T> {
    let failure = |py: Python<'_>, cause: PyErr| {
        if !cause.is_instance_of::<PyException>(py) {
            return Error::External(cause.into());
        }
        let error = PyValueError::new_err(format!("the source failed with {cause}"));
        error.set_cause(py, Some(cause));
        Error::External(error.into())
    };
    Python::try_attach(|py| body(py).map_err(|cause| failure(py, cause)))
        .unwrap_or_else(|| Err(Error::invalid("the interpreter ended before the source did")))
}

impl Iterator for Feed {
    type Item = Result<DeviceArray>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Some(array) = self.current.as_mut().and_then(Iterator::next) {
                return Some(array);
            }
            let item = attached(|py| {
                self.next_item(py).inspect_err(|error| {
                    if !error.is_instance_of::<PyException>(py) {
                        *lock(&self.state.interrupt) = Some(error.clone_ref(py));
                    }
                })
            });
            match item.transpose()? {
                Ok(stream) => self.current = Some(stream),
                Err(error) => return Some(Err(error)),
            }
        }
    }
}

impl Drop for Feed {
    fn drop(&mut self) {
        Python::try_attach(|py| self.state.clear(py));
    }
}

impl FeedState {
    /// Lets go of the iterator, which runs a generator's `finally` unless a read is in progress.
    pub(super) fn clear(&self, _: Python<'_>) {
        let iterator = lock(&self.iterator).take();
        park_if_ended(|| drop(iterator));
    }
}

#[cfg(feature = "extension-module")]
impl Feed {
    pub(super) fn state(&self) -> Arc<FeedState> {
        Arc::clone(&self.state)
    }
}

#[cfg(feature = "extension-module")]
impl FeedState {
    /// Shows the iterator to the garbage collector. Only one Python object may do that.
    pub(super) fn traverse(&self, visit: &pyo3::PyVisit<'_>) -> Result<(), pyo3::PyTraverseError> {
        self.iterator.try_lock().map_or(Ok(()), |iterator| visit.call(&*iterator))
    }

    /// The `KeyboardInterrupt` or `SystemExit` that ended the feed, which should not wait its turn.
    pub(super) fn take_interrupt(&self) -> Option<PyErr> {
        lock(&self.interrupt).take()
    }
}
