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

pub(crate) use {Absent as Event, Absent as Fence, Absent as Slice, Absent as Stream};

fn unavailable<T>() -> Result<T> {
    Err(Error::CudaUnavailable {
        reason: "arrow-device was built without it; enable its `cuda` feature",
    })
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
        fn last_uses() -> Option<Vec<Arc<Event>>>;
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

pub(crate) fn default_stream(_: u32) -> Result<Arc<Stream>> {
    unavailable()
}

pub(crate) use default_stream as prefetch_stream;

pub(crate) fn foreign_stream(_: u32, _: usize) -> Result<Arc<Stream>> {
    unavailable()
}

pub(crate) fn stream_for(_: Device) -> Result<Arc<Stream>> {
    unavailable()
}

pub(crate) fn ordinal_for(_: Device) -> Result<u32> {
    unavailable()
}

pub(crate) fn legacy_stream(_: Device) -> Result<Option<Arc<Stream>>> {
    Ok(None)
}

pub(crate) fn synchronize_all_users(_: Device) -> Result<()> {
    Ok(())
}

pub(crate) fn ignore_other_threads_captures() {}

pub(crate) fn can_follow_contexts() -> bool {
    false
}

pub(crate) fn current_ordinal() -> Option<u32> {
    None
}

pub(crate) fn on_device_of<R>(stream: &Stream, _: impl FnOnce() -> R) -> Result<R> {
    match *stream {}
}

pub(crate) fn ordinal(stream: &Stream) -> u32 {
    match *stream {}
}

pub(crate) fn stream_handle(stream: &Stream) -> usize {
    match *stream {}
}

pub(crate) fn follow_event(stream: &Stream, _: *const c_void) -> Result<Arc<Event>> {
    match *stream {}
}

pub(crate) fn enqueue(stream: &Stream, _: impl FnOnce() -> Result<()>) -> Result<Arc<Event>> {
    match *stream {}
}

pub(crate) mod memory {
    use super::*;

    pub(crate) type Allocation = Absent;

    pub(crate) fn allocate(_: u32, _: Device, _: usize) -> Result<Allocation> {
        unavailable()
    }

    pub(crate) fn copy(
        stream: &Stream,
        _: (Device, *const u8),
        _: (Device, *mut u8),
        _: usize,
    ) -> Result<()> {
        match *stream {}
    }

    pub(crate) fn copy_from_anywhere(
        stream: &Stream,
        _: *const u8,
        _: *mut u8,
        _: usize,
    ) -> Result<()> {
        match *stream {}
    }

    pub(crate) fn copy_rows(
        stream: &Stream,
        _: *const u8,
        _: *mut u8,
        _: [usize; 3],
    ) -> Result<()> {
        match *stream {}
    }

    pub(crate) fn zero(stream: &Stream, _: *mut u8, _: usize) -> Result<()> {
        match *stream {}
    }

    pub(crate) fn device_of(_: *const u8) -> Result<Device> {
        unavailable()
    }

    pub(crate) fn is_refused_pitch(_: &Error) -> bool {
        false
    }
}
