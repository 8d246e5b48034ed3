//! Taking a tensor from a DLPack producer.

use dlpark::ffi::{DLDeviceType, DLPackVersion, DLTensor};
use dlpark::{DlpackFlags, Managed, ManagedTensorBase};

use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::layout::{Axes, Layout, check_rank};
use crate::memory::{Backing, DeviceBuffer, Import};
use crate::ptr::SharedPtr;
use crate::tensor::Tensor;

impl Tensor {
    /// Imports a versioned or legacy tensor without a copy, in any layout and on any device.
    ///
    /// Memory that left from a `DeviceBuffer` finds its owner again. Any other is borrowed, and is
    /// never written. Null strides mean row-major at every version.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let export = Tensor::from_vec(vec![0.5_f32; 6], &[2, 3])?.into_dlpack()?; // or any library's
    /// // SAFETY: the export is our own, and nothing else holds its memory.
    /// let (_, column) = unsafe { Tensor::from_dlpack(export) }?.into_arrow("point")?;
    /// assert_eq!(column.len(), 2);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the descriptor contradicts itself, overflows, has more than 64 axes, is of a later major
    /// version, or has elements that do not fill whole bytes.
    ///
    /// # Safety
    /// The descriptor is checked for consistency, but its pointers cannot be:
    /// - `shape` and `strides` are null or point to `ndim` values.
    /// - The elements are initialised, lie in one allocation on the stated device, and stay valid
    ///   until the deleter is called. Pending device work on them has finished.
    /// - If the memory is from [`env::dlpack_allocator`](crate::env::dlpack_allocator), all that was
    ///   allocated is initialised, because it becomes ours to read and write again.
    /// - Nothing writes them while Rust code reads or borrows them.
    pub unsafe fn from_dlpack<M: ManagedTensorBase + 'static>(
        dlpack: Managed<M>,
    ) -> Result<Self, Rejected<Managed<M>>> {
        // SAFETY: passed on from the caller.
        let described = or_reject!(unsafe { describe(&dlpack) }, dlpack);
        let CheckedDescriptor { dtype, device, layout, data, lowest, len } = described;
        // SAFETY: `dlpack` owns a header of a version that `describe` accepted.
        let header = unsafe { &*dlpack.as_ptr() };
        let legacy = header.version().is_none();

        // SAFETY: the context of an export with our deleter is a live lease.
        let own = super::is_own(header).then(|| unsafe {
            DeviceBuffer::from_lease(header.manager_ctx(), lowest, len, device)
        });
        let found = match own.flatten() {
            Some(buffer) => Ok(buffer),
            // Equal handles on other devices need not mean equal memory.
            None if device.is_opaque() => Err(dlpack),
            None => DeviceBuffer::find(dlpack, lowest, 0, len, device),
        };
        let buffer = found.unwrap_or_else(|dlpack| {
            let import =
                Import { _deleter: dlpack.into_deleter(), data: SharedPtr::new(data), legacy };
            // SAFETY: the caller vouches for the elements until the deleter runs, and a tensor
            // reads nothing between them.
            unsafe { DeviceBuffer::from_backing(lowest, len, device, Backing::Dlpack(import)) }
        });
        Ok(Self::new(buffer, dtype, layout).expect("the buffer is the layout's span"))
    }

    /// Like [`from_dlpack`](Self::from_dlpack), for a tensor that is ready once the work now queued
    /// on `stream` has run. Whatever reads the result waits for that.
    ///
    /// Needs feature `cuda`.
    ///
    /// # Errors
    /// Those of `from_dlpack`, and [`Error::Cuda`] if the driver reports a failure.
    ///
    /// # Safety
    /// As for `from_dlpack`, except that work on `stream` may be pending.
    #[cfg(feature = "cuda")]
    pub unsafe fn from_dlpack_on<M: ManagedTensorBase + 'static>(
        dlpack: Managed<M>,
        stream: &crate::cuda::Stream,
    ) -> Result<Self, Rejected<Managed<M>>> {
        // SAFETY: passed on from the caller.
        let empty = or_reject!(unsafe { describe(&dlpack) }, dlpack).len == 0;
        // Recorded first, so that a failure can still hand the input back.
        let ready = if empty {
            None
        } else {
            Some(or_reject!(crate::cuda::enqueue(stream, || Ok(())), dlpack))
        };
        // SAFETY: passed on from the caller. Nothing reads the tensor before its fence is set.
        let tensor = unsafe { Self::from_dlpack(dlpack) }?;
        if let Some((fence, ready)) = tensor.buffer.fence().zip(ready) {
            fence.add_write(&ready);
        }
        Ok(tensor)
    }
}

/// A descriptor that has been checked.
pub(crate) struct CheckedDescriptor {
    pub(crate) dtype: DType,
    pub(crate) device: Device,
    /// From the lowest element.
    pub(crate) layout: Layout,
    data: *mut u8,
    pub(crate) lowest: *mut u8,
    /// The bytes from the lowest element to the end of the highest.
    pub(crate) len: usize,
}

/// # Safety
/// `shape` and `strides` are null or point to `ndim` values.
pub(crate) unsafe fn describe<M: ManagedTensorBase>(
    dlpack: &Managed<M>,
) -> Result<CheckedDescriptor> {
    // SAFETY: `dlpack` owns a header, and every version of it starts with the version.
    if let Some(version) = unsafe { &*dlpack.as_ptr() }.version()
        && !version.is_compatible_with(DLPackVersion::CURRENT)
    {
        return Err(Error::descriptor(format!(
            "its DLPack major version is {}, and only 1 is known",
            version.major
        )));
    }
    // SAFETY: the version is one whose fields are known.
    let tensor = unsafe { dlpack.tensor() };
    // SAFETY: passed on from the caller.
    let (shape, dtype, device) = unsafe { prototype(tensor) }?;
    if dlpack.flags().contains(DlpackFlags::IS_SUBBYTE_TYPE_PADDED) && tensor.dtype.bits % 8 != 0 {
        return Err(Error::descriptor(
            "its elements are padded sub-byte values; convert them to a type of whole bytes",
        ));
    }
    let layout = if tensor.strides.is_null() {
        Layout::row_major(&shape)?
    } else {
        // SAFETY: the caller vouches for the pointer, and `prototype` checked the rank.
        let strides = unsafe { read_axes(tensor.strides, shape.len()) };
        let strides: Result<Axes<_>, _> = strides.map(isize::try_from).collect();
        Layout::from_lowest(&shape, &strides.map_err(|_| Error::Overflow)?)?
    };

    let (data, len) = (tensor.data.cast::<u8>(), layout.byte_span(dtype.size())?.end);
    if len == 0 {
        let lowest = std::ptr::null_mut();
        return Ok(CheckedDescriptor { dtype, device, layout, data, lowest, len });
    }
    if data.is_null() {
        return Err(Error::descriptor("it has elements and a null data pointer"));
    }
    let first =
        usize::try_from(tensor.byte_offset).ok().and_then(|offset| data.addr().checked_add(offset));
    let lowest = first.and_then(|first| first.checked_sub(layout.offset() * dtype.size()));
    let lowest = lowest
        .filter(|&lowest| lowest != 0 && lowest.checked_add(len).is_some())
        .ok_or(Error::Overflow)?;
    Ok(CheckedDescriptor { dtype, device, layout, data, lowest: data.with_addr(lowest), len })
}

/// The shape, element type and device.
///
/// # Safety
/// `shape` is null or points to `ndim` values.
pub(crate) unsafe fn prototype(tensor: &DLTensor) -> Result<(Axes<usize>, DType, Device)> {
    let rank = usize::try_from(tensor.ndim)
        .map_err(|_| Error::descriptor(format!("its rank is {}", tensor.ndim)))?;
    check_rank(rank)?;
    if rank != 0 && tensor.shape.is_null() {
        return Err(Error::descriptor("its shape is a null pointer"));
    }
    // SAFETY: the caller vouches for the pointer.
    let shape = unsafe { read_axes(tensor.shape, rank) }
        .map(|extent| {
            usize::try_from(extent)
                .map_err(|_| Error::descriptor(format!("an axis has the length {extent}")))
        })
        .collect::<Result<_>>()?;
    let dtype = DType::from_dlpack(tensor.dtype).ok_or_else(|| {
        let (bits, lanes) = (tensor.dtype.bits, tensor.dtype.lanes);
        Error::descriptor(format!(
            "its elements have {lanes} x {bits} bits; convert them to a type of whole bytes"
        ))
    })?;
    let device = tensor.device;
    if device.device_type.0 == 0
        || (device.device_type == DLDeviceType::CUDA && device.device_id < 0)
    {
        return Err(Error::descriptor(format!(
            "no device has type {} and id {}",
            device.device_type.0, device.device_id
        )));
    }
    Ok((shape, dtype, device.into()))
}

/// # Safety
/// `values` points to `rank` values while the iterator is used.
unsafe fn read_axes(values: *const i64, rank: usize) -> impl Iterator<Item = i64> {
    // SAFETY: the index is below `rank`.
    (0..rank).map(move |axis| unsafe { values.add(axis).read_unaligned() })
}
