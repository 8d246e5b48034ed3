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
mod slice;
mod status;

// `absent.rs` has the same names for builds without CUDA.
pub(crate) use cudarc::driver::CudaStream as Stream;

#[cfg(feature = "python")]
pub(crate) use self::context::foreign_stream;
pub(crate) use self::context::{
    Held, default_stream, enter, legacy_stream, new_stream, ordinal, ordinal_for, stream_for,
    synchronize, synchronize_all_users,
};
pub use self::context::{context, device_count, stream_handle};
pub(crate) use self::event::{Event, enqueue, follow_event};
pub(crate) use self::fence::Fence;
pub(crate) use self::slice::Slice;
pub(crate) use self::status::check;

pub(crate) const IS_BUILT: bool = true;
