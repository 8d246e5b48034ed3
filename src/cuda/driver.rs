//! Finding the driver, and those of its functions that it may lack.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use cudarc::driver::sys::{CUcontext, CUdevice, CUevent, CUfunction, CUmodule};
use cudarc::driver::{result, sys};

use super::status::check;
use crate::error::{Error, Result};

/// Another crate, such as candle, may have cudarc link the driver, and then the program would not have
/// started without one.
#[allow(dead_code, unused_imports, reason = "which of the two is used depends on that")]
fn has_driver() -> bool {
    unsafe fn is_culib_present() -> bool {
        true
    }
    static PRESENT: AtomicBool = AtomicBool::new(false);
    // cudarc has this function only when it loads the driver, and then the inner import wins.
    let is_present = PRESENT.load(Ordering::Relaxed) || {
        use sys::*;
        // SAFETY: this opens the driver's library, whose initialisers are sound to run.
        unsafe { is_culib_present() }
    };
    PRESENT.fetch_or(is_present, Ordering::Relaxed) || is_present
}

/// The number of CUDA devices.
///
/// ```
/// use arrow_device::{Device, Tensor, cuda};
///
/// let device = cuda::device_count().map_or(Device::Cpu, |_| Device::Cuda(0));
/// assert_eq!(Tensor::from(vec![1, 2]).to_device(device)?.device(), device);
/// # Ok::<(), arrow_device::Error>(())
/// ```
///
/// # Errors
/// [`Error::CudaUnavailable`] says what is missing if there is none.
pub fn device_count() -> Result<u32> {
    if !has_driver() {
        return Err(Error::CudaUnavailable {
            reason: "no NVIDIA driver (libcuda) was found; install one",
        });
    }
    let count = match result::init() {
        Err(error) if error.0 == sys::CUresult::CUDA_ERROR_NO_DEVICE => 0,
        Err(error) if error.0 == sys::CUresult::CUDA_ERROR_STUB_LIBRARY => {
            return Err(Error::CudaUnavailable {
                reason: "the libcuda.so that was found is a CUDA toolkit's stub, and not the driver; take its `stubs` folder off LD_LIBRARY_PATH",
            });
        }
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

/// cudarc declares a function only if the build chose a version that has it, and panics if the driver
/// lacks it. So these are looked up here, and each is `None` if it is missing. They return a
/// `CUresult`, which may be a code that cudarc does not know.
macro_rules! optional_functions {
    ($($name:ident = $symbol:literal($($argument:ty),*);)*) => {$(
        pub(super) fn $name() -> Option<unsafe extern "C" fn($($argument),*) -> u32> {
            static FOUND: OnceLock<Option<unsafe extern "C" fn($($argument),*) -> u32>> = OnceLock::new();
            // SAFETY: `cuda.h` gives the function this type.
            has_driver().then(|| *FOUND.get_or_init(|| unsafe { find($symbol) }))?
        }
    )*};
}

optional_functions! {
    context_device = "cuCtxGetDevice"(*mut CUdevice);
    record_context = "cuCtxRecordEvent"(CUcontext, CUevent);
    exchange_capture_mode = "cuThreadExchangeStreamCaptureMode"(*mut c_int);
    load_module = "cuModuleLoadDataEx"(*mut CUmodule, *const c_void, u32, *mut u32, *mut *mut c_void);
    module_function = "cuModuleGetFunction"(*mut CUfunction, CUmodule, *const c_char);
}

/// # Safety
/// There is a driver, and if it has this symbol, that is an `F`.
#[allow(dead_code, unused_imports, clippy::useless_conversion, reason = "as for `has_driver`")]
unsafe fn find<F: Copy>(symbol: &str) -> Option<F> {
    /// The driver that the program was linked with.
    unsafe fn culib() -> Option<&'static libloading::Library> {
        let name = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
        // SAFETY: the library is open already, so no initialiser runs.
        Some(Box::leak(Box::new(unsafe { libloading::Library::new(name) }.ok()?)))
    }
    {
        use sys::*;
        // SAFETY: passed on from the caller, and the library is never closed.
        unsafe {
            let library: Option<&libloading::Library> = culib().into();
            library?.get::<F>(symbol).ok().map(|function| *function)
        }
    }
}

/// Whether one event can follow all of a context's work, as from CUDA 12.5.
pub(crate) fn can_follow_contexts() -> bool {
    record_context().is_some()
}

thread_local! {
    static IS_BACKGROUND: Cell<bool> = const { Cell::new(false) };
}

/// Whether this thread is one of ours, which goes on while the user's capture a graph.
pub(crate) fn is_background() -> bool {
    IS_BACKGROUND.get()
}

/// Lets this thread allocate and wait while another captures a CUDA graph, which by default forbids
/// that in the whole process.
pub(crate) fn ignore_other_threads_captures() {
    IS_BACKGROUND.set(true);
    swap_capture_mode(RELAXED);
}

pub(super) const RELAXED: c_int = 2;

pub(super) fn swap_capture_mode(mut mode: c_int) -> c_int {
    // SAFETY: the pointer is valid for a read and a write. On a failure the mode stays as it is.
    _ = exchange_capture_mode().map(|exchange| unsafe { exchange(&raw mut mode) });
    mode
}
