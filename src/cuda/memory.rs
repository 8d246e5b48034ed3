//! Allocating, copying and clearing through the driver. No length here is 0.

use std::sync::Arc;

use cudarc::driver::{CudaContext, CudaStream as Stream, DriverError, result, sys};

use super::context::{context, enter};
use super::status::{check, retry_once};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ptr::SharedPtr;

/// Device, pinned or managed memory, aligned to at least 256 bytes and freed on drop.
pub(crate) struct Allocation {
    ptr: SharedPtr,
    device: Device,
    context: Arc<CudaContext>,
}

/// Memory on `device`, through the GPU with this ordinal.
pub(crate) fn allocate(ordinal: u32, device: Device, bytes: usize) -> Result<Allocation> {
    let context = context(ordinal)?;
    if device == Device::CudaManaged {
        check_managed(&context)?;
    }
    let ptr = enter(&context, || {
        // SAFETY: a context is current, and the result is treated as uninitialised.
        let (call, outcome) = unsafe {
            match device {
                // Portable, and not write-combined, which the host would read slowly.
                Device::CudaPinned => (
                    "cuMemHostAlloc",
                    result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_PORTABLE).map(<*mut _>::cast),
                ),
                Device::CudaManaged => (
                    "cuMemAllocManaged",
                    result::malloc_managed(bytes, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL)
                        .map(pointer),
                ),
                _ => ("cuMemAlloc", result::malloc_sync(bytes).map(pointer)),
            }
        };
        match outcome {
            Err(DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => {
                Err(Error::OutOfMemory { bytes, device })
            }
            outcome => check(call, outcome),
        }
    })?;
    Ok(Allocation { ptr: SharedPtr::new(ptr), device, context })
}

impl Allocation {
    pub(crate) fn ptr(&self) -> *mut u8 {
        self.ptr.get()
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the memory is ours. Its owner has waited for the work on it, or would have leaked it.
        let free = || unsafe {
            match self.device {
                Device::CudaPinned => check("cuMemFreeHost", result::free_host(self.ptr().cast())),
                _ => check("cuMemFree", result::free_sync(address(self.ptr()))),
            }
        };
        retry_once(|| enter(&self.context, free));
    }
}

/// Without this ability, the host faults on any managed memory while any kernel runs.
pub(crate) fn check_managed(context: &CudaContext) -> Result<()> {
    let attribute = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS;
    // SAFETY: the context keeps its device valid.
    match check("cuDeviceGetAttribute", unsafe {
        result::device::get_attribute(context.cu_device(), attribute)
    })? {
        0 => Err(Error::CudaUnavailable {
            reason: "on this system the host cannot use managed memory beside a running kernel; use pinned memory",
        }),
        _ => Ok(()),
    }
}

/// Where the memory at `ptr` lives, as the driver knows it.
#[cfg(feature = "python")]
pub(crate) fn device_of(ptr: *const u8) -> Result<Device> {
    use sys::CUpointer_attribute::*;
    super::device_count()?;
    let get = |attribute| {
        let mut value = 0_u32;
        // SAFETY: each of these attributes has at most four bytes, and no memory is read.
        let status =
            unsafe { sys::cuPointerGetAttribute((&raw mut value).cast(), attribute, address(ptr)) };
        check("cuPointerGetAttribute", status.result()).map(|()| value)
    };
    Ok(if get(CU_POINTER_ATTRIBUTE_IS_MANAGED)? != 0 {
        Device::CudaManaged
    } else if get(CU_POINTER_ATTRIBUTE_MEMORY_TYPE)? == sys::CUmemorytype::CU_MEMORYTYPE_HOST as u32
    {
        Device::CudaPinned
    } else {
        Device::Cuda(get(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)?)
    })
}

pub(crate) fn pointer(address: sys::CUdeviceptr) -> *mut u8 {
    std::ptr::with_exposed_provenance_mut(address as usize)
}

fn address(ptr: *const u8) -> sys::CUdeviceptr {
    ptr.expose_provenance() as sys::CUdeviceptr
}

/// Queues a copy of which at least one end is on a CUDA device.
///
/// # Safety
/// The stream's context is current. Both ranges stay valid, and nothing else writes either or
/// reads the target, until the copy has run.
pub(crate) unsafe fn copy(
    stream: &Stream,
    (from, source): (Device, *const u8),
    (to, target): (Device, *mut u8),
    len: usize,
) -> Result<()> {
    let stream = stream.cu_stream();
    // SAFETY: passed on from the caller.
    unsafe {
        match (from, to) {
            (Device::Cuda(from), Device::Cuda(to)) if from != to => {
                let (from, to) = (context(from)?.cu_ctx(), context(to)?.cu_ctx());
                check(
                    "cuMemcpyPeerAsync",
                    sys::cuMemcpyPeerAsync(address(target), to, address(source), from, len, stream)
                        .result(),
                )
            }
            (Device::Cuda(_), Device::Cuda(_)) => check(
                "cuMemcpyDtoDAsync",
                sys::cuMemcpyDtoDAsync_v2(address(target), address(source), len, stream).result(),
            ),
            (Device::Cuda(_), _) => check(
                "cuMemcpyDtoHAsync",
                sys::cuMemcpyDtoHAsync_v2(target.cast(), address(source), len, stream).result(),
            ),
            _ => check(
                "cuMemcpyHtoDAsync",
                sys::cuMemcpyHtoDAsync_v2(address(target), source.cast(), len, stream).result(),
            ),
        }
    }
}

/// Queues a copy from memory that may be on the host or on a device, which the driver knows.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn copy_from_anywhere(
    stream: &Stream,
    source: *const u8,
    target: *mut u8,
    len: usize,
) -> Result<()> {
    // SAFETY: passed on from the caller.
    check(
        "cuMemcpyAsync",
        unsafe { sys::cuMemcpyAsync(address(target), address(source), len, stream.cu_stream()) }
            .result(),
    )
}

/// Queues a copy of `rows` runs of `width` bytes, `pitch` apart, to adjacent ones on one device.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn copy_rows(
    stream: &Stream,
    source: *const u8,
    target: *mut u8,
    [rows, width, pitch]: [usize; 3],
) -> Result<()> {
    let copy = sys::CUDA_MEMCPY2D {
        srcXInBytes: 0,
        srcY: 0,
        srcMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        srcHost: std::ptr::null(),
        srcDevice: address(source),
        srcArray: std::ptr::null_mut(),
        srcPitch: pitch,
        dstXInBytes: 0,
        dstY: 0,
        dstMemoryType: sys::CUmemorytype::CU_MEMORYTYPE_DEVICE,
        dstHost: std::ptr::null_mut(),
        dstDevice: address(target),
        dstArray: std::ptr::null_mut(),
        dstPitch: width,
        WidthInBytes: width,
        Height: rows,
    };
    // SAFETY: passed on from the caller.
    check(
        "cuMemcpy2DAsync",
        unsafe { sys::cuMemcpy2DAsync_v2(&raw const copy, stream.cu_stream()) }.result(),
    )
}

/// Whether [`copy_rows`] failed for its pitch. The driver may refuse one that it did not choose.
pub(crate) fn is_refused_pitch(error: &Error) -> bool {
    matches!(error, Error::Cuda { code, .. } if *code == sys::CUresult::CUDA_ERROR_INVALID_VALUE as u32)
}

/// Queues the zeroing of device memory.
///
/// # Safety
/// As for [`copy`].
pub(crate) unsafe fn zero(stream: &Stream, target: *mut u8, len: usize) -> Result<()> {
    // SAFETY: passed on from the caller.
    check("cuMemsetD8Async", unsafe {
        result::memset_d8_async(address(target), 0, len, stream.cu_stream())
    })
}
