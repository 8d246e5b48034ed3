//! Finding the driver, and each device's context and stream.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, result, sys};

use super::{Stream, check, insist};
use crate::error::{Error, Result};

/// Our stream on each device that has been used. They last as long as the process.
fn opened() -> MutexGuard<'static, BTreeMap<u32, Arc<Stream>>> {
    static OPENED: Mutex<BTreeMap<u32, Arc<Stream>>> = Mutex::new(BTreeMap::new());
    OPENED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The number of CUDA devices, or an error that says what is missing if there is none.
pub fn device_count() -> Result<u32> {
    static PRESENT: AtomicBool = AtomicBool::new(false);
    // SAFETY: this opens the driver's library, whose initialisers are sound to run.
    if !PRESENT.load(Ordering::Relaxed) && !unsafe { sys::is_culib_present() } {
        return Err(Error::CudaUnavailable {
            reason: "no NVIDIA driver (libcuda) was found; install one",
        });
    }
    PRESENT.store(true, Ordering::Relaxed);
    let count = match result::init() {
        Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NO_DEVICE => 0,
        outcome => check("cuInit", outcome)
            .and_then(|()| check("cuDeviceGetCount", result::device::get_count()))?,
    };
    match u32::try_from(count) {
        Ok(count @ 1..) => Ok(count),
        _ => Err(Error::CudaUnavailable {
            reason: "the driver sees no GPU; check CUDA_VISIBLE_DEVICES",
        }),
    }
}

/// A device's primary context, which PyTorch, CuPy and JAX use too.
///
/// Unlike `CudaContext::new`, this does not panic without a driver, and leaves the thread's current
/// context as it is.
pub fn context(ordinal: u32) -> Result<Arc<CudaContext>> {
    Ok(Arc::clone(default_stream(ordinal)?.context()))
}

/// The stream for a device's work when the caller names none.
pub(crate) fn default_stream(ordinal: u32) -> Result<Arc<Stream>> {
    let mut opened = opened();
    if let Some(stream) = opened.get(&ordinal) {
        return Ok(Arc::clone(stream));
    }
    let count = device_count()?;
    if ordinal >= count {
        return Err(Error::NoSuchDevice { ordinal, count });
    }
    let _restore = Restore::current()?;
    let context = check("cuDevicePrimaryCtxRetain", CudaContext::new(ordinal as usize))?;
    let stream =
        check("cuStreamCreate", result::stream::create(result::stream::StreamKind::NonBlocking))?;
    // SAFETY: the stream was just made in this context, and is never destroyed.
    let stream = unsafe { context.wrap_borrowed_stream(stream) };
    Ok(Arc::clone(opened.entry(ordinal).or_insert(stream)))
}

/// A stream of the caller's own on a device.
pub(crate) fn new_stream(ordinal: u32) -> Result<Arc<Stream>> {
    let context = context(ordinal)?;
    enter(&context, || check("cuStreamCreate", context.new_stream()))
}

/// A stream for host memory, which has no device. One in use is preferred, because opening a
/// device costs it hundreds of megabytes.
pub(crate) fn any_stream() -> Result<Arc<Stream>> {
    let first = opened().values().next().cloned();
    first.map_or_else(|| default_stream(0), Ok)
}

/// Another library's stream, from its handle in DLPack's convention.
///
/// # Safety
/// `handle` is 0, 1, 2, or a stream of the device's primary context that outlives the result.
#[cfg(feature = "python")]
pub(crate) unsafe fn foreign_stream(ordinal: u32, handle: usize) -> Result<Arc<Stream>> {
    // SAFETY: passed on from the caller.
    Ok(unsafe {
        context(ordinal)?.wrap_borrowed_stream(std::ptr::with_exposed_provenance_mut(handle))
    })
}

/// A stream as the `stream` argument of Python's `__dlpack__`, where the default stream is 1.
pub fn stream_handle(stream: &Stream) -> usize {
    stream.cu_stream().expose_provenance().max(1)
}

/// Waits for all work in `context`, on any library's streams. For `None` that is every device
/// that has been used.
pub(crate) fn synchronize(context: Option<&Arc<CudaContext>>) -> Result<()> {
    let Some(context) = context else {
        let streams: Vec<_> = opened().values().cloned().collect();
        return streams.iter().try_for_each(|stream| synchronize(Some(stream.context())));
    };
    enter(context, || check("cuCtxSynchronize", result::ctx::synchronize()))
}

/// Runs `body` with `context` current. The thread's own is put back, or a framework would find
/// its device changed.
pub(crate) fn enter<R>(context: &CudaContext, body: impl FnOnce() -> Result<R>) -> Result<R> {
    let restore = Restore::current()?;
    if restore.0 != context.cu_ctx() {
        // SAFETY: `context` keeps its handle valid.
        check("cuCtxSetCurrent", unsafe { result::ctx::set_current(context.cu_ctx()) })?;
    }
    body()
}

struct Restore(sys::CUcontext);

impl Restore {
    fn current() -> Result<Self> {
        Ok(Self(
            check("cuCtxGetCurrent", result::ctx::get_current())?.unwrap_or(std::ptr::null_mut()),
        ))
    }
}

impl Drop for Restore {
    fn drop(&mut self) {
        // SAFETY: the handle is null, which means none, or was this thread's context.
        insist(|| check("cuCtxSetCurrent", unsafe { result::ctx::set_current(self.0) }));
    }
}
