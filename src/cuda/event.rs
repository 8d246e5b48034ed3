//! Points in a stream's work.

use std::ffi::c_void;
use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream as Stream, result, sys};

use super::context::{Held, check_process, enter};
use super::driver::record_context;
use super::status::{check, check_code, retry_once};
use crate::error::Result;

/// The end of the work that was queued on a stream at one time. It is recorded only once.
#[derive(Debug)]
pub(crate) struct Event {
    handle: sys::CUevent,
    context: Held<CudaContext>,
}

// SAFETY: the driver lets any thread use an event.
unsafe impl Send for Event {}
// SAFETY: the driver's event calls are thread-safe.
unsafe impl Sync for Event {}

/// Lets `work` queue on `stream`, and returns the event that ends it. After an error it waits for
/// whatever was queued, though that wait can fail too.
pub(crate) fn enqueue(stream: &Stream, work: impl FnOnce() -> Result<()>) -> Result<Arc<Event>> {
    enter(stream.context(), || {
        let event = Event::new(stream.context())?;
        let handle = event.handle;
        // SAFETY: both handles are live and of the current context.
        let record =
            || check("cuEventRecord", unsafe { result::event::record(handle, stream.cu_stream()) });
        if let Err(error) = work().and_then(|()| record()) {
            retry_once(|| {
                // SAFETY: the stream is live.
                check("cuStreamSynchronize", unsafe {
                    result::stream::synchronize(stream.cu_stream())
                })
            });
            return Err(error);
        }
        Ok(Arc::new(event))
    })
}

/// An event of our own that follows another library's, which we may not keep.
///
/// # Safety
/// `foreign` points to the handle of a live event, as Arrow's `sync_event` does.
pub(crate) unsafe fn follow_event(stream: &Stream, foreign: *const c_void) -> Result<Arc<Event>> {
    // SAFETY: passed on from the caller.
    enqueue(stream, || unsafe { wait_for(stream, foreign.cast::<sys::CUevent>().read_unaligned()) })
}

impl Event {
    /// One that has yet to be recorded. `context` is current.
    fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING;
        let handle = check("cuEventCreate", result::event::create(flags))?;
        Ok(Self { handle, context: Arc::clone(context).into() })
    }

    /// The end of all work that is now queued in `context`, on any library's streams. `None` if the
    /// driver is older than CUDA 12.5.
    pub(super) fn after_context(context: &Arc<CudaContext>) -> Result<Option<Arc<Self>>> {
        let Some(record) = record_context() else { return Ok(None) };
        enter(context, || {
            let event = Self::new(context)?;
            // SAFETY: both handles are live, and the event is of that context.
            check_code("cuCtxRecordEvent", unsafe { record(context.cu_ctx(), event.handle) })?;
            Ok(Some(Arc::new(event)))
        })
    }

    /// The address of the handle, which is what Arrow's `sync_event` holds.
    pub(crate) fn handle_ptr(&self) -> *const c_void {
        (&raw const self.handle).cast()
    }

    /// Blocks until the work is done.
    pub(crate) fn synchronize(&self) -> Result<()> {
        enter(&self.context, || {
            // SAFETY: the event is live.
            check("cuEventSynchronize", unsafe { result::event::synchronize(self.handle) })
        })
    }

    /// Blocks until the work is done, for a drop. False means that the work may still be running.
    pub(crate) fn wait_before_free(&self) -> bool {
        retry_once(|| self.synchronize())
    }

    /// Whether the work is known to be done.
    pub(crate) fn is_done(&self) -> bool {
        // SAFETY: the event is live.
        check_process().is_ok() && unsafe { result::event::query(self.handle) }.is_ok()
    }

    /// Makes later work on `stream` wait for this, without blocking the host.
    pub(crate) fn precede(&self, stream: &Stream) -> Result<()> {
        // SAFETY: the event is live.
        enter(stream.context(), || unsafe { wait_for(stream, self.handle) })
    }
}

/// # Safety
/// `event` is live, and the stream's context is current.
unsafe fn wait_for(stream: &Stream, event: sys::CUevent) -> Result<()> {
    let flags = sys::CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT;
    // SAFETY: passed on from the caller.
    check("cuStreamWaitEvent", unsafe {
        result::stream::wait_event(stream.cu_stream(), event, flags)
    })
}

impl Drop for Event {
    fn drop(&mut self) {
        retry_once(|| {
            enter(&self.context, || {
                // SAFETY: the event is live. The driver keeps what pending work still needs of it.
                check("cuEventDestroy", unsafe { result::event::destroy(self.handle) })
            })
        });
    }
}
