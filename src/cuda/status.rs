//! The driver's results as ours.

use cudarc::driver::DriverError;

use crate::error::{Error, Result};

/// Names the call that failed. Formatting a `DriverError` would call the driver again.
pub(crate) fn check<T>(call: &'static str, result: Result<T, DriverError>) -> Result<T> {
    result.map_err(|DriverError(code)| Error::Cuda {
        call,
        code: code as u32,
        name: format!("{code:?}"),
    })
}

/// For cleaning up, where no error can be returned. Tells whether one of two attempts succeeded.
pub(crate) fn retry_once(attempt: impl Fn() -> Result<()>) -> bool {
    attempt().or_else(|_| attempt()).is_ok()
}
