//! Ordering the caller's streams with a buffer's pending work.

use cudarc::driver::CudaStream;

use crate::error::Result;
use crate::memory::DeviceBuffer;

impl DeviceBuffer {
    /// Makes later work on `stream` wait for the transfers to and from this memory, without
    /// blocking. Call it before your own kernel uses [`device_ptr`](Self::device_ptr).
    pub fn order_before(&self, stream: &CudaStream) -> Result<()> {
        self.lend_to(stream)
    }

    /// Counts the work that is now queued on `stream` as writing this memory, so that later
    /// transfers, exports and host reads wait for it.
    pub fn order_after(&self, stream: &CudaStream) -> Result<()> {
        self.fence().map_or(Ok(()), |fence| fence.order_after(stream))
    }
}
