//! Reaching CUDA devices without a panic where there are none.
//!
//! The driver is loaded on first use. Streams are cudarc's: make them from [`context`], or from a
//! `CudaContext` of your own.

// cudarc's own types panic without a driver, leave their context current on the calling thread,
// and report one call's error from another. So this wraps its raw layer, and its contexts and
// streams serve only as handles.

mod context;
mod event;
mod fence;
pub(crate) mod memory;

pub(crate) use cudarc::driver::CudaStream as Stream;
use cudarc::driver::DriverError;

#[cfg(feature = "python")]
pub(crate) use self::context::foreign_stream;
pub(crate) use self::context::{
    Held, default_stream, enter, legacy_stream, new_stream, settle, stream_for, synchronize,
};
pub use self::context::{context, device_count, stream_handle};
pub(crate) use self::event::{Event, enqueue};
pub(crate) use self::fence::Fence;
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
pub(crate) fn insist(attempt: impl Fn() -> Result<()>) -> bool {
    attempt().or_else(|_| attempt()).is_ok()
}
