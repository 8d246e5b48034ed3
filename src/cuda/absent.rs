//! What the rest of the crate sees of CUDA without feature `cuda`.
//!
//! The types have no values, so code that uses one is compiled and never runs. Each function that
//! would make one fails instead.
#![allow(dead_code, reason = "some of it serves only other features")]

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;

use crate::device::Device;
use crate::error::{Error, Result};

pub(crate) const IS_BUILT: bool = false;

#[derive(Debug)]
pub(crate) enum Absent {}

pub(crate) use Absent as Event;
pub(crate) use Absent as Fence;
pub(crate) use Absent as Slice;
pub(crate) use Absent as Stream;

/// Declares functions that always fail.
macro_rules! unavailable {
    ($(fn $name:ident$(<$generic:ident>)?($($argument:ty),*) -> $result:ty;)*) => {$(
        pub(crate) fn $name$(<$generic>)?($(_: $argument),*) -> Result<$result> {
            Err(Error::CudaUnavailable {
                reason: "arrow-device was built without it; enable its `cuda` feature",
            })
        }
    )*};
}

/// Declares functions that take an [`Absent`], and so cannot be called.
macro_rules! unreachable_methods {
    ($(fn $name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {$(
        pub(crate) fn $name(&self, $(_: $argument),*) $(-> $result)? {
            match *self {}
        }
    )*};
}

impl Absent {
    #[inline]
    pub(crate) fn new(_: Device) -> Option<Self> {
        None
    }

    unreachable_methods! {
        fn add_read(&Arc<Event>);
        fn add_write(&Arc<Event>);
        fn handle_ptr() -> *const c_void;
        fn has_events() -> bool;
        fn is_exported() -> bool;
        fn is_done() -> bool;
        fn can_defer() -> bool;
        fn follow_earlier_use(&Arc<Event>);
        fn earlier_use() -> Option<Arc<Event>>;
        fn is_idle() -> bool;
        fn last_uses() -> Option<Vec<Arc<Event>>>;
        fn set_owners_stream(impl Fn() -> Option<Arc<Stream>>);
        fn mark_exported();
        fn order_after(&Stream) -> Result<()>;
        fn order_after_all_streams() -> Result<()>;
        fn order_before(&Stream, bool) -> Result<()>;
        fn precede(&Stream) -> Result<()>;
        fn ptr() -> *mut u8;
        fn may_be_in_use() -> bool;
        fn suits_kernels() -> bool;
        fn synchronize() -> Result<()>;
        fn value() -> Option<&Arc<dyn Any + Send + Sync>>;
        fn wait(bool) -> Result<()>;
        fn wait_before_free() -> bool;
        fn wait_until_unused() -> Result<()>;
        fn writes() -> Vec<Arc<Event>>;
    }
}

unavailable! {
    fn default_stream(u32) -> Arc<Stream>;
    fn enqueue(&Stream, impl FnOnce() -> Result<()>) -> Arc<Event>;
    fn follow_event(&Stream, *const c_void) -> Arc<Event>;
    fn foreign_stream(u32, usize) -> Arc<Stream>;
    fn on_device_of<R>(&Stream, impl FnOnce() -> R) -> R;
    fn ordinal_for(Device) -> u32;
    fn prefetch_stream(u32) -> Arc<Stream>;
    fn upload_stream(u32) -> Arc<Stream>;
    fn stream_for(Device) -> Arc<Stream>;
}

pub(crate) fn legacy_stream(_: Device) -> Result<Option<Arc<Stream>>> {
    Ok(None)
}

pub(crate) fn synchronize_all_users(_: Device) -> Result<()> {
    Ok(())
}

pub(crate) fn ignore_other_threads_captures() {}

pub(crate) fn beside_captures<R>(body: impl FnOnce() -> R) -> Option<R> {
    Some(body())
}

pub(crate) fn is_background() -> bool {
    false
}

pub(crate) fn scoped_stream() -> Option<Arc<Stream>> {
    None
}

pub(crate) fn can_follow_contexts() -> bool {
    false
}

pub(crate) fn current_ordinal() -> Option<u32> {
    None
}

pub(crate) fn ordinal(stream: &Stream) -> u32 {
    match *stream {}
}

pub(crate) fn stream_handle(stream: &Stream) -> usize {
    match *stream {}
}

pub(crate) mod memory {
    use super::*;

    pub(crate) type Allocation = Absent;

    unavailable! {
        fn allocate(u32, Device, usize) -> Allocation;
        fn copy(&Stream, (Device, *const u8), (Device, *mut u8), usize) -> ();
        fn copy_from_anywhere(&Stream, *const u8, *mut u8, usize) -> ();
        fn copy_rows(&Stream, *const u8, *mut u8, [usize; 3]) -> ();
        fn device_of(*const u8) -> Device;
        fn zero(&Stream, *mut u8, usize) -> ();
    }

    pub(crate) fn is_refused_pitch(_: &Error) -> bool {
        false
    }
}
