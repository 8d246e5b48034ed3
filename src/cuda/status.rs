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

/// Turns the status of a driver function that cudarc did not call into our error.
pub(super) fn check_code(call: &'static str, code: u32) -> Result<()> {
    let name = match code {
        0 => return Ok(()),
        2 => "CUDA_ERROR_OUT_OF_MEMORY",
        700 => "CUDA_ERROR_ILLEGAL_ADDRESS",
        900 => "CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        _ => "an error that `cuda.h` lists",
    };
    Err(Error::Cuda { call, code, name: name.into() })
}

/// For cleaning up, where no error can be returned. Tells whether one of two attempts succeeded.
pub(crate) fn retry_once(attempt: impl Fn() -> Result<()>) -> bool {
    attempt().or_else(|_| attempt()).is_ok()
}
