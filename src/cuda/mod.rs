//! Reaching CUDA devices without a panic where there are none. Needs feature `cuda`.
//!
//! The driver is loaded on first use. Streams are cudarc's: make them from [`context`], or from a
//! `CudaContext` of your own.

// cudarc's own types panic without a driver, leave their context current on the calling thread,
// and report one call's error from another. So this wraps its raw layer, and its contexts and
// streams serve only as handles.

mod context;
mod driver;
mod event;
mod fence;
pub(crate) mod memory;
mod module;
mod slice;
mod status;

// `absent.rs` has the same names for builds without CUDA.
pub(crate) use cudarc::driver::CudaStream as Stream;

#[cfg(feature = "extension-module")]
pub(crate) use self::context::replace_scoped_stream;
pub(crate) use self::context::{
    beside_captures, default_stream, enter, is_primary, legacy_stream, ordinal, ordinal_for,
    prefetch_stream, scoped_stream, stream_for, synchronize, synchronize_all_users, upload_stream,
};
pub use self::context::{context, stream_handle};
#[cfg(feature = "python")]
pub(crate) use self::context::{current_ordinal, foreign_stream, on_device_of};
pub use self::driver::device_count;
pub(crate) use self::driver::{can_follow_contexts, ignore_other_threads_captures, is_background};
pub(crate) use self::event::{Event, enqueue, follow_event};
pub(crate) use self::fence::Fence;
pub(crate) use self::module::Module;
pub(crate) use self::slice::Slice;
pub(crate) use self::status::check;

pub(crate) const IS_BUILT: bool = true;
