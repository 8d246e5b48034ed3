//! cudarc's slices as owners.
//!
//! cudarc tracks a slice's use on only some streams, and only its latest reader. So the context is
//! synchronised once when a slice is taken over, and from then on the fence knows everything.

use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{
    CudaContext, CudaSlice, DevicePtr, DeviceSlice, PinnedHostSlice, UnifiedSlice, ValidAsZeroBits,
};

use crate::cuda::{self, Fence, Slice, check};
use crate::device::Device;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::memory::DeviceBuffer;
use crate::memory::backing::Backing;
use crate::memory::owner::Owner;

fn adopt<S: Any + Send + Sync>(
    mut slice: S,
    context: Arc<CudaContext>,
    device: Device,
    (len, size): (usize, usize),
    address: impl FnOnce(&mut S) -> Result<*mut u8>,
) -> Result<DeviceBuffer, Rejected<S>> {
    let len = or_reject!(crate::layout::checked_size(len.checked_mul(size)), slice);
    let find_address =
        || cuda::synchronize(&context).and_then(|()| cuda::enter(&context, || address(&mut slice)));
    let ptr = if len == 0 { std::ptr::null_mut() } else { or_reject!(find_address(), slice) };
    let backing = Backing::Cuda(Slice::new(slice, Arc::clone(&context)));
    let mut owner = Owner::new(ptr, len, device, backing);
    owner.fence = Fence::in_context(device, Some(context));
    Ok(DeviceBuffer::whole(owner))
}

/// Waits for the slice's context, and takes the slice over. [`into_owner`](Self::into_owner) hands
/// it back.
impl<T: Pod> TryFrom<CudaSlice<T>> for DeviceBuffer {
    type Error = Rejected<CudaSlice<T>>;

    fn try_from(slice: CudaSlice<T>) -> Result<Self, Self::Error> {
        let (context, device, len) =
            (Arc::clone(slice.context()), Device::Cuda(slice.ordinal() as u32), slice.len());
        adopt(slice, context, device, (len, size_of::<T>()), |slice| {
            let address = slice.device_ptr(slice.stream()).0;
            check("cuEventRecord", slice.context().check_err())
                .map(|()| cuda::memory::pointer(address))
        })
    }
}

/// Like a `CudaSlice`. The buffer can become an ordinary Arrow buffer.
impl<T: Pod + ValidAsZeroBits> TryFrom<PinnedHostSlice<T>> for DeviceBuffer {
    type Error = Rejected<PinnedHostSlice<T>>;

    fn try_from(slice: PinnedHostSlice<T>) -> Result<Self, Self::Error> {
        let (context, len) = (Arc::clone(slice.context()), slice.len());
        adopt(slice, context, Device::CudaPinned, (len, size_of::<T>()), |slice| {
            check("cuEventSynchronize", slice.as_mut_ptr()).map(<*mut T>::cast)
        })
    }
}

/// Like a `CudaSlice`. The buffer can become an ordinary Arrow buffer.
impl<T: Pod + ValidAsZeroBits> TryFrom<UnifiedSlice<T>> for DeviceBuffer {
    type Error = Rejected<UnifiedSlice<T>>;

    fn try_from(slice: UnifiedSlice<T>) -> Result<Self, Self::Error> {
        let (context, len) = (Arc::clone(slice.stream().context()), slice.len());
        or_reject!(cuda::memory::check_managed(&context), slice);
        adopt(slice, context, Device::CudaManaged, (len, size_of::<T>()), |slice| {
            Ok::<_, Error>(check("cuEventSynchronize", slice.as_mut_slice())?.as_mut_ptr().cast())
        })
    }
}
