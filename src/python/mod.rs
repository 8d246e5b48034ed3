//! Our types as the arguments and results of your own PyO3 functions. Needs feature `python`.
//!
//! | Type | Taken from | Returned as |
//! |---|---|---|
//! | [`Tensor`](crate::Tensor) | anything with `__dlpack__`, `__cuda_array_interface__` or the buffer protocol, or a capsule | an object with the first two |
//! | [`DeviceArray`](crate::DeviceArray) | anything with Arrow's PyCapsule protocols, in one chunk | an object with them |
//! | [`Column`](crate::Column), [`Table`](crate::Table) | the same in any number of chunks, and a `Column` only on the host | |
//!
//! `?` turns an [`Error`](crate::Error) into the usual Python exception. A `Vec` finds its owner
//! again only within the extension module that made it.

mod array;
mod buffer;
mod capsules;
mod cuda_array;
mod dlpack;
mod errors;
mod feed;
mod frames;
mod indexing;
#[cfg(feature = "extension-module")]
mod module;
mod pickle;
mod pools;
mod pytorch;
mod source;
mod tensor;
mod versions;

use std::sync::{Mutex, MutexGuard, PoisonError};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;

use crate::memory::scope;
use crate::unwind;

/// Runs work that may copy or wait: without the GIL, on Python's allocator, and with a panic turned
/// into an ordinary exception.
fn run<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> crate::error::Result<T> + Send,
) -> PyResult<T> {
    let allocator = scope::allocator().unwrap_or_else(pools::results);
    match py.detach(|| unwind::catch(|| scope::with_allocator(Some(allocator), work))) {
        Ok(result) => Ok(result?),
        Err(text) => {
            Err(PyRuntimeError::new_err(format!("arrow_device failed internally: {text}")))
        }
    }
}

/// Drops what may wait for a device or a thread, which in turn may be waiting for the GIL.
fn drop_detached(value: impl Send) {
    Python::try_attach(|py| py.detach(|| drop(value)));
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Python's `copy` argument.
fn copy_policy(copy: Option<bool>) -> crate::CopyPolicy {
    match copy {
        None => crate::CopyPolicy::IfNeeded,
        Some(false) => crate::CopyPolicy::Never,
        Some(true) => crate::CopyPolicy::Always,
    }
}

/// The name of an object's type, for a message.
fn type_name(object: &Bound<'_, PyAny>) -> String {
    object
        .get_type()
        .fully_qualified_name()
        .map_or_else(|_| "this object".into(), |name| name.to_string())
}
