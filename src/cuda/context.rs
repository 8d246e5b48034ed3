//! Finding the driver, and each device's context and stream.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, CudaStream as Stream, result, sys};

use super::status::{check, retry_once};
use crate::device::Device;
use crate::error::{Error, Result};

/// Our stream on each device that has been used. They last as long as the process.
fn opened() -> MutexGuard<'static, BTreeMap<u32, Arc<Stream>>> {
    static OPENED: Mutex<BTreeMap<u32, Arc<Stream>>> = Mutex::new(BTreeMap::new());
    OPENED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Another crate, such as candle, may have cudarc link the driver, and then the program would not have
/// started without one.
#[allow(dead_code, unused_imports, reason = "which of the two is used depends on that")]
fn has_driver() -> bool {
    unsafe fn is_culib_present() -> bool {
        true
    }
    // cudarc has this function only when it loads the driver, and then the inner import wins.
    {
        use sys::*;
        // SAFETY: this opens the driver's library, whose initialisers are sound to run.
        unsafe { is_culib_present() }
    }
}

/// The number of CUDA devices, or an error that says what is missing if there is none.
pub fn device_count() -> Result<u32> {
    static PRESENT: AtomicBool = AtomicBool::new(false);
    if !PRESENT.load(Ordering::Relaxed) && !has_driver() {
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

/// Our stream for work on `device`'s memory. Host memory has no device, so one in use is preferred,
/// because opening a device costs it hundreds of megabytes.
pub(crate) fn stream_for(device: Device) -> Result<Arc<Stream>> {
    if let Device::Cuda(ordinal) = device {
        return default_stream(ordinal);
    }
    let first = opened().values().next().cloned();
    first.map_or_else(|| default_stream(0), Ok)
}

/// The device that a stream belongs to.
pub(crate) fn ordinal(stream: &Stream) -> u32 {
    stream.context().ordinal() as u32
}

/// The device through which memory on `device` is allocated.
pub(crate) fn ordinal_for(device: Device) -> Result<u32> {
    match device {
        Device::Cuda(ordinal) => Ok(ordinal),
        _ => Ok(ordinal(&*stream_for(device)?)),
    }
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

/// The default stream for memory on `device`, where frameworks work unless told otherwise. `None`
/// if it has none, or this machine lacks the device.
pub(crate) fn legacy_stream(device: Device) -> Result<Option<Arc<Stream>>> {
    if !matches!(device, Device::Cuda(_) | Device::CudaManaged) {
        return Ok(None);
    }
    Ok(if_present(stream_for(device))?.map(|stream| stream.context().default_stream()))
}

/// Memory that only passes through a machine without its device has no work on it.
fn if_present<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::CudaUnavailable { .. } | Error::NoSuchDevice { .. }) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Waits for all work in `context`, on any library's streams.
pub(crate) fn synchronize(context: &CudaContext) -> Result<()> {
    enter(context, || check("cuCtxSynchronize", result::ctx::synchronize()))
}

/// Waits for all work that any library might have on `device`'s memory in a primary context.
pub(crate) fn synchronize_all_users(device: Device) -> Result<()> {
    synchronize_users(device, None)
}

/// The same for memory that belongs to the `owning` context, if that is given.
pub(super) fn synchronize_users(device: Device, owning: Option<&CudaContext>) -> Result<()> {
    owning.map_or(Ok(()), synchronize)?;
    let wait_for = |ordinal| synchronize(&*context(ordinal)?);
    match (device, owning) {
        (Device::Cuda(ordinal), None) => if_present(wait_for(ordinal)).map(drop),
        // Any device can reach these, also one that only another library has opened. If we have
        // not used CUDA at all, the memory is another library's, and so is the waiting.
        (Device::CudaPinned | Device::CudaManaged, _)
            if owning.is_some() || !opened().is_empty() =>
        {
            (0..device_count()?)
                .try_for_each(|it| if is_active(it)? { wait_for(it) } else { Ok(()) })
        }
        _ => Ok(()),
    }
}

/// Whether anything in the process uses the device.
fn is_active(ordinal: u32) -> Result<bool> {
    let device = check("cuDeviceGet", result::device::get(ordinal.cast_signed()))?;
    let (mut flags, mut active) = (0, 0);
    // SAFETY: the device is the driver's own answer, and both pointers are valid for a write.
    let status =
        unsafe { sys::cuDevicePrimaryCtxGetState(device, &raw mut flags, &raw mut active) };
    check("cuDevicePrimaryCtxGetState", status.result()).map(|()| active != 0)
}

/// A context or stream of cudarc's. Dropping the last one makes its context current, which this
/// undoes.
#[derive(Debug)]
pub(crate) struct Held<T>(Option<Arc<T>>);

impl<T> From<Arc<T>> for Held<T> {
    fn from(value: Arc<T>) -> Self {
        Self(Some(value))
    }
}

impl<T> Deref for Held<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("it is taken only by the drop")
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        if let Some(last) = self.0.take().and_then(Arc::into_inner) {
            let _restore = Restore::current();
            drop(last);
        }
    }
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
        retry_once(|| check("cuCtxSetCurrent", unsafe { result::ctx::set_current(self.0) }));
    }
}
