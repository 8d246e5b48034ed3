//! Each device's context and streams.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use cudarc::driver::{CudaContext, CudaStream as Stream, result, sys};

use super::driver::{RELAXED, context_device, device_count, swap_capture_mode};
use super::status::{check, retry_once};
use crate::device::Device;
use crate::error::{Error, Result};

/// The process that first entered a context, or 0.
static USER: AtomicU32 = AtomicU32::new(0);

/// A forked child must not call the driver, and may find our locks held by threads that it lacks. So
/// what it drops is left to the parent.
pub(super) fn check_process() -> Result<()> {
    match USER.load(Ordering::Relaxed) {
        user if user == 0 || user == std::process::id() => Ok(()),
        _ => Err(Error::CudaUnavailable {
            reason: "this process was forked from one that used it; start the process with \"spawn\" instead",
        }),
    }
}

/// Runs `body` so that its queries and frees leave another thread's graph capture valid. A forked child, which
/// must not call the driver, gets `None`.
pub(crate) fn beside_captures<R>(body: impl FnOnce() -> R) -> Option<R> {
    struct Restore(std::ffi::c_int);
    impl Drop for Restore {
        fn drop(&mut self) {
            swap_capture_mode(self.0);
        }
    }
    check_process().ok()?;
    let _restore = Restore(swap_capture_mode(RELAXED));
    Some(body())
}

/// Our streams on each device that has been used. They last as long as the process.
fn opened() -> Result<MutexGuard<'static, BTreeMap<u32, Streams>>> {
    static OPENED: Mutex<BTreeMap<u32, Streams>> = Mutex::new(BTreeMap::new());
    check_process().map(|()| OPENED.lock().unwrap_or_else(PoisonError::into_inner))
}

struct Streams {
    default: Arc<Stream>,
    /// For uploads, and for those of loaders.
    uploads: [Option<Arc<Stream>>; 2],
}

thread_local! {
    static SCOPED: RefCell<Option<Arc<Stream>>> = const { RefCell::new(None) };
}

/// The stream that this thread has named for all its calls.
pub(crate) fn scoped_stream() -> Option<Arc<Stream>> {
    SCOPED.try_with(|it| it.borrow().clone()).ok().flatten()
}

/// Names that stream, and returns the previous one.
#[cfg(feature = "extension-module")]
pub(crate) fn replace_scoped_stream(stream: Option<Arc<Stream>>) -> Option<Arc<Stream>> {
    SCOPED.replace(stream)
}

/// A device's primary context, which PyTorch, CuPy and JAX use too.
///
/// Unlike `CudaContext::new`, this does not panic without a driver, and leaves the thread's current
/// context as it is.
///
/// # Errors
/// [`Error::CudaUnavailable`] without a driver or a GPU, [`Error::NoSuchDevice`] for a wrong
/// ordinal, or [`Error::Cuda`].
pub fn context(ordinal: u32) -> Result<Arc<CudaContext>> {
    Ok(Arc::clone(default_stream(ordinal)?.context()))
}

/// The stream for a device's work when the caller names none.
pub(crate) fn default_stream(ordinal: u32) -> Result<Arc<Stream>> {
    let mut opened = opened()?;
    if let Some(streams) = opened.get(&ordinal) {
        return Ok(Arc::clone(&streams.default));
    }
    let count = device_count()?;
    if ordinal >= count {
        return Err(Error::NoSuchDevice { ordinal, count });
    }
    let _restore = RestoreContext::current()?;
    let context = check("cuDevicePrimaryCtxRetain", CudaContext::new(ordinal as usize))?;
    let default = lasting_stream(&context)?;
    opened.insert(ordinal, Streams { default: Arc::clone(&default), uploads: [None, None] });
    Ok(default)
}

/// The stream for loaders' uploads, which other work should not queue behind.
pub(crate) fn prefetch_stream(ordinal: u32) -> Result<Arc<Stream>> {
    stream_of_uploads(ordinal, 1)
}

/// The stream for other uploads. The default one waits for the libraries whose tensors are imported.
pub(crate) fn upload_stream(ordinal: u32) -> Result<Arc<Stream>> {
    stream_of_uploads(ordinal, 0)
}

fn stream_of_uploads(ordinal: u32, index: usize) -> Result<Arc<Stream>> {
    let context = context(ordinal)?;
    let mut opened = opened()?;
    let slot = &mut opened.get_mut(&ordinal).expect("it has just been opened").uploads[index];
    let stream = slot.clone().map_or_else(|| lasting_stream(&context), Ok)?;
    Ok(Arc::clone(slot.insert(stream)))
}

/// cudarc's own way to make a stream waits for the whole context.
fn lasting_stream(context: &Arc<CudaContext>) -> Result<Arc<Stream>> {
    let kind = result::stream::StreamKind::NonBlocking;
    let stream = enter(context, || check("cuStreamCreate", result::stream::create(kind)))?;
    // SAFETY: the stream was just made in this context, and is never destroyed.
    Ok(unsafe { context.wrap_borrowed_stream(stream) })
}

/// The device of the thread's current context, which is what a framework calls its current device.
pub(crate) fn current_ordinal() -> Option<u32> {
    let (get, mut device) = (check_process().ok().and_then(|()| context_device())?, 0);
    result::ctx::get_current().ok()??;
    // SAFETY: the pointer is valid for a write.
    (unsafe { get(&raw mut device) } == 0).then_some(device.cast_unsigned())
}

/// Our stream for work on `device`'s memory. Host memory has no device, so one in use is preferred,
/// because opening a device costs it hundreds of megabytes.
pub(crate) fn stream_for(device: Device) -> Result<Arc<Stream>> {
    let known = if let Device::Cuda(ordinal) = device { Some(ordinal) } else { None };
    let known = known.or_else(|| opened().ok()?.keys().next().copied()).or_else(current_ordinal);
    default_stream(match known {
        Some(ordinal) => ordinal,
        None => active_ordinals()?.first().copied().unwrap_or(0),
    })
}

/// The device that a stream belongs to.
pub(crate) fn ordinal(stream: &Stream) -> u32 {
    stream.context().ordinal() as u32
}

/// Whether a stream belongs to its device's primary context.
pub(crate) fn is_primary(stream: &Stream) -> bool {
    stream.context().is_primary()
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

/// Runs another library's code with the stream's device as the thread's current one.
#[cfg(feature = "python")]
pub(crate) fn on_device_of<R>(stream: &Stream, body: impl FnOnce() -> R) -> Result<R> {
    enter(stream.context(), || Ok(body()))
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

/// Like [`synchronize_all_users`], and waits for the `owning` context too.
pub(super) fn synchronize_users(device: Device, owning: Option<&CudaContext>) -> Result<()> {
    owning.map_or(Ok(()), synchronize)?;
    other_users(device, owning.is_some())?.iter().try_for_each(|context| synchronize(context))
}

/// The primary contexts that might have work on `device`'s memory, beside the context that owns it.
pub(super) fn other_users(device: Device, is_owned: bool) -> Result<Vec<Arc<CudaContext>>> {
    match device {
        Device::Cuda(ordinal) if !is_owned => Ok(Vec::from_iter(if_present(context(ordinal))?)),
        // Any device can reach these, also one that only another library has opened. If we have
        // not used CUDA at all, the memory is another library's, and so is the waiting.
        Device::CudaPinned | Device::CudaManaged if is_owned || !opened()?.is_empty() => {
            active_ordinals()?.into_iter().map(context).collect()
        }
        _ => Ok(Vec::new()),
    }
}

fn active_ordinals() -> Result<Vec<u32>> {
    let active = |ordinal| is_active(ordinal).map(|it| it.then_some(ordinal)).transpose();
    (0..device_count()?).filter_map(active).collect()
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

/// A context of cudarc's. Dropping the last one makes it current, which this undoes.
#[derive(Debug)]
pub(super) struct Held<T>(Option<Arc<T>>);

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
            let _restore = RestoreContext::current();
            drop(last);
        }
    }
}

/// Runs `body` with `context` current. The thread's own is put back, or a framework would find
/// its device changed.
pub(crate) fn enter<R>(context: &CudaContext, body: impl FnOnce() -> Result<R>) -> Result<R> {
    check_process()?;
    USER.store(std::process::id(), Ordering::Relaxed);
    let restore = RestoreContext::current()?;
    if restore.0 != context.cu_ctx() {
        // SAFETY: `context` keeps its handle valid.
        check("cuCtxSetCurrent", unsafe { result::ctx::set_current(context.cu_ctx()) })?;
    }
    body()
}

struct RestoreContext(sys::CUcontext);

impl RestoreContext {
    fn current() -> Result<Self> {
        Ok(Self(
            check("cuCtxGetCurrent", result::ctx::get_current())?.unwrap_or(std::ptr::null_mut()),
        ))
    }
}

impl Drop for RestoreContext {
    fn drop(&mut self) {
        // SAFETY: the handle is null, which means none, or was this thread's context.
        retry_once(|| check("cuCtxSetCurrent", unsafe { result::ctx::set_current(self.0) }));
    }
}
