//! The caller's allocator, for code that makes tensors on someone else's behalf.
//!
//! A scope sets this thread's allocator. Inside it, [`zeros`] and [`allocate`] use that one, and so
//! does every call in this crate that makes a tensor and was not given an allocator of its own.
//!
//! ```
//! use std::sync::Arc;
//! use arrow_device::{DType, Device, Error, Pool, Tensor, env};
//!
//! fn kernel() -> Result<Tensor, Error> {
//!     env::zeros(&[2, 3], DType::F32, Device::Cpu)
//! }
//!
//! let pool = Arc::new(Pool::new(1 << 20));
//! let result = env::with_allocator(Some(pool.clone()), kernel)?;
//! assert_eq!(pool.stats().misses, 1);
//! assert!(matches!(kernel(), Err(Error::NoAllocator)));
//! # Ok::<(), Error>(())
//! ```

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::sync::Arc;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLManagedTensorVersioned, DLPackManagedTensorAllocator, DLTensor};
use dlpark::versioned::Dlpack;

use crate::device::Device;
use crate::dlpack::import::{describe, prototype};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Axes, Layout};
pub use crate::memory::scope::{allocator, with_allocator};
use crate::memory::{Allocator, Block, Request, deferred, scope};
use crate::tensor::Tensor;
use crate::unwind;

/// Uninitialised memory from this thread's allocator.
///
/// # Errors
/// [`Error::NoAllocator`] outside a scope, and the allocator's own errors as they are.
pub fn allocate(request: &Request) -> Result<Block> {
    scope::allocate_from_scope(request).unwrap_or(Err(Error::NoAllocator))
}

/// A row-major tensor of zero bytes from this thread's allocator.
///
/// # Errors
/// Those of [`Request::new`], [`allocate`] and [`Block::into_zeroed`].
pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Result<Tensor> {
    let block = allocate(&Request::new(shape, dtype, device)?.zeroed())?;
    Tensor::row_major(block.into_zeroed()?, dtype, shape)
}

/// This thread's allocator for a C library such as tvm-ffi, or null if there is none.
///
/// A C function carries no state, so it uses the allocator of the thread that calls it, at that
/// time, and reports an error if there is none then.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{Pool, env};
///
/// assert!(env::dlpack_allocator().is_none());
/// env::with_allocator(Some(Arc::new(Pool::new(1 << 20))), || {
///     assert!(env::dlpack_allocator().is_some()); // hand it to the C library, and call that here
/// });
/// ```
pub fn dlpack_allocator() -> DLPackManagedTensorAllocator {
    allocator().map(|_| OWN)
}

/// A C library's allocator as one of ours, or `None` for a null pointer. What it returns is checked
/// against what was asked for, and its errors keep their kind and message. A CUDA device is waited
/// for after each allocation, because a caching allocator may have work pending on the block.
///
/// # Safety
/// `allocate` follows DLPack's contract on any thread for as long as the result lives, and each
/// tensor that it returns is new memory that nothing else uses.
pub unsafe fn from_dlpack_allocator(
    allocate: DLPackManagedTensorAllocator,
) -> Option<Arc<dyn Allocator>> {
    match allocate? {
        // It would call whatever is set later, which is likely to be itself.
        allocate if std::ptr::fn_addr_eq(allocate, OWN) => allocator(),
        allocate => Some(Arc::new(Foreign(allocate, None))),
    }
}

type SetError = unsafe extern "C" fn(*mut c_void, *const c_char, *const c_char);
type Allocate = unsafe extern "C" fn(
    *mut DLTensor,
    *mut *mut DLManagedTensorVersioned,
    *mut c_void,
    Option<SetError>,
) -> c_int;

static OWN: Allocate = allocate_for_c;

/// # Safety
/// The arguments follow DLPack's contract for an allocator.
unsafe extern "C" fn allocate_for_c(
    prototype: *mut DLTensor,
    out: *mut *mut DLManagedTensorVersioned,
    context: *mut c_void,
    set_error: Option<SetError>,
) -> c_int {
    let outcome = unwind::catch(|| {
        // SAFETY: each pointer is null or valid, and so is the prototype's shape.
        let result = match unsafe { (prototype.as_ref(), out.is_null()) } {
            // SAFETY: as above.
            (Some(prototype), false) => unsafe { allocate_like(prototype, allocate) },
            _ => Err(Error::descriptor("the prototype or the output is a null pointer")),
        };
        result.map_err(kind_and_message)
    });
    let (kind, message) = match outcome {
        Ok(Ok(tensor)) => {
            // SAFETY: `out` is not null, so it is valid for a write.
            unsafe { out.write(tensor.into_raw()) };
            return 0;
        }
        Ok(Err(failure)) => failure,
        Err(text) => ("RuntimeError".into(), format!("the allocator panicked: {text}")),
    };
    if let Some(set_error) = set_error {
        let text = |text: String| CString::new(text.replace('\0', "\\0")).unwrap_or_default();
        // SAFETY: both strings outlive the call.
        unsafe { set_error(context, text(kind).as_ptr(), text(message).as_ptr()) };
    }
    -1
}

/// An uninitialised, writable tensor with the prototype's shape, element type and device.
///
/// # Safety
/// The prototype's `shape` is null or points to `ndim` values.
pub(crate) unsafe fn allocate_like(
    like: &DLTensor,
    allocate: impl FnOnce(&Request) -> Result<Block>,
) -> Result<Dlpack> {
    // SAFETY: passed on from the caller.
    let (shape, dtype, device) = unsafe { prototype(like) }?;
    let block = allocate(&Request::new(&shape, dtype, device)?)?;
    // SAFETY: nothing here reads the bytes, and importing them again promises that they are written.
    let tensor = Tensor::row_major(unsafe { block.assume_init() }, dtype, &shape)?;
    tensor.synchronize()?;
    Ok(tensor.export(device, DlpackFlags::empty()))
}

/// The name of the exception that Python would raise, as DLPack's interface has it.
fn kind_and_message(error: Error) -> (String, String) {
    let kind = match error {
        Error::Allocator { kind, message } => return (kind, message),
        Error::OutOfMemory { .. } => "MemoryError",
        Error::Descriptor { .. }
        | Error::Overflow
        | Error::Limit { .. }
        | Error::UnsupportedDevice { .. } => "ValueError",
        _ => "RuntimeError",
    };
    (kind.into(), error.to_string())
}

/// With a way to find the stream on which its blocks were last used, nothing waits. Only the crate may then write them.
pub(crate) struct Foreign(pub(crate) Allocate, pub(crate) Option<Box<CurrentStream>>);

type CurrentStream = dyn Fn(Device) -> Option<Arc<crate::cuda::Stream>> + Send + Sync;

impl std::fmt::Debug for Foreign {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Foreign").field(&self.0).finish()
    }
}

impl Allocator for Foreign {
    fn allocate(&self, request: &Request) -> Result<Block> {
        // Blocks of its own may be among the dropped ones that wait for the GPU.
        let tensor = match request.device() {
            Device::Cuda(_) => deferred::with_room(|| self.call(request)),
            _ => self.call(request),
        }?;
        let wrong = |message: String| Error::Allocator { kind: "RuntimeError".into(), message };
        // SAFETY: the allocator follows DLPack's contract.
        let found = unsafe { describe(&tensor) }.map_err(|error| wrong(error.to_string()))?;
        let read_only = tensor.flags().contains(DlpackFlags::READ_ONLY);
        if (found.dtype, found.layout.shape()) != (request.dtype(), request.shape())
            || !found.layout.is_contiguous()
            || read_only
        {
            return Err(wrong(format!(
                "it returned {}{} with shape {:?} and strides {:?} for writable, row-major {} with shape {:?}",
                if read_only { "read-only " } else { "" },
                found.dtype,
                found.layout.shape(),
                found.layout.strides(),
                request.dtype(),
                request.shape(),
            )));
        }
        // PyTorch hands a block out again while its own streams still use it.
        let earlier_use = self
            .1
            .as_ref()
            .and_then(|it| it(request.device()))
            .map(|it| crate::cuda::enqueue(&it, || Ok(())))
            .transpose()?;
        if earlier_use.is_none() {
            crate::cuda::synchronize_all_users(request.device())?;
        }
        // SAFETY: the elements are adjacent and ours alone until the deleter runs.
        let block =
            unsafe { Block::from_raw(found.lowest, found.len, found.device, move || drop(tensor)) };
        Ok(if earlier_use.is_some() {
            block.deferrable(deferred::IMPORTS, earlier_use)
        } else {
            block
        })
    }
}

impl Foreign {
    fn call(&self, request: &Request) -> Result<Dlpack> {
        /// # Safety
        /// `context` is the `Option<Error>` below, and the strings are null or valid.
        unsafe extern "C" fn set_error(
            context: *mut c_void,
            kind: *const c_char,
            message: *const c_char,
        ) {
            let text = |text: *const c_char| {
                // SAFETY: passed on from the caller.
                let text = if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } };
                text.to_string_lossy().into_owned()
            };
            // SAFETY: passed on from the caller.
            if let Some(slot) = unsafe { context.cast::<Option<Error>>().as_mut() } {
                *slot = Some(Error::Allocator { kind: text(kind), message: text(message) });
            }
        }

        let layout = Layout::row_major(request.shape())?;
        let (mut shape, mut strides): (Axes<i64>, Axes<i64>) =
            layout.axes().map(|(extent, stride)| (extent as i64, stride as i64)).unzip();
        let mut prototype = DLTensor {
            data: std::ptr::null_mut(),
            device: request.device().into(),
            ndim: layout.rank() as i32,
            dtype: request.dtype().to_dlpack(),
            shape: shape.as_mut_ptr(),
            strides: strides.as_mut_ptr(),
            byte_offset: 0,
        };
        let (mut out, mut error) = (std::ptr::null_mut(), None::<Error>);
        // SAFETY: every pointer is valid for the call, and the function follows DLPack's contract.
        let status = unsafe {
            self.0(&raw mut prototype, &raw mut out, (&raw mut error).cast(), Some(set_error))
        };
        let failure = |message| Error::Allocator { kind: "RuntimeError".into(), message };
        if status != 0 {
            return Err(error
                .unwrap_or_else(|| failure(format!("it returned {status} and gave no reason"))));
        }
        // SAFETY: on success `out` is a tensor that is now ours. Null is refused.
        unsafe { Dlpack::from_raw(out) }.map_err(|error| failure(error.to_string()))
    }
}
