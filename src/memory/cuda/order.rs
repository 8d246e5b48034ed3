//! Ordering the caller's streams with a buffer's pending work.

use cudarc::driver::CudaStream;

use crate::error::Result;
use crate::memory::DeviceBuffer;

impl DeviceBuffer {
    /// Makes later work on `stream` wait for the transfers to and from this memory, without
    /// blocking. Call it before your own kernel uses [`device_ptr`](Self::device_ptr).
    ///
    /// Needs feature `cuda`.
    ///
    /// ```no_run
    /// use arrow_device::{Device, Tensor, cuda};
    ///
    /// let stream = cuda::context(0)?.default_stream();
    /// let buffer = Tensor::from(vec![1_f32; 4]).to_device(Device::Cuda(0))?.into_buffer()?;
    /// buffer.order_before(&stream)?;
    /// assert!(buffer.device_ptr().is_some()); // launch your kernel on `stream` with this address
    /// buffer.order_after(&stream)?;
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Cuda`](crate::Error::Cuda) if the driver reports a failure.
    pub fn order_before(&self, stream: &CudaStream) -> Result<()> {
        self.lend_to(stream)
    }

    /// Counts the work that is now queued on `stream` as writing this memory, so that later
    /// transfers, exports and host reads wait for it.
    ///
    /// Needs feature `cuda`.
    ///
    /// # Errors
    /// [`Error::Cuda`](crate::Error::Cuda) if the driver reports a failure.
    pub fn order_after(&self, stream: &CudaStream) -> Result<()> {
        self.fence().map_or(Ok(()), |fence| fence.order_after(stream))
    }
}
