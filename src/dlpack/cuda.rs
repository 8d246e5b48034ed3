//! A DLPack export that orders CUDA streams instead of blocking.

use cudarc::driver::CudaStream;
use dlpark::versioned;

use crate::error::{Rejected, Result, or_reject};
use crate::tensor::Tensor;

impl Tensor {
    /// Like [`into_dlpack`](Self::into_dlpack), for a consumer that will use `stream`. That is made
    /// to wait for pending transfers, and the host is not.
    ///
    /// With `None` nothing waits, as with Python's `stream=-1`, and ordering is the consumer's job.
    ///
    /// Needs feature `cuda`.
    ///
    /// ```no_run
    /// use arrow_device::{Device, Tensor, cuda};
    ///
    /// let stream = cuda::context(0)?.default_stream();
    /// let export = Tensor::from(vec![1, 2]).to_device(Device::Cuda(0))?.into_dlpack_on(Some(&stream))?;
    /// // SAFETY: the export is our own, and is ready on that stream.
    /// let consumer = unsafe { Tensor::from_dlpack_on(export, &stream) }?;
    /// assert_eq!(consumer.to_device(Device::Cpu)?.to_vec::<i32>()?, [1, 2]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Cuda`](crate::Error::Cuda) if the driver reports a failure.
    pub fn into_dlpack_on(
        mut self,
        stream: Option<&CudaStream>,
    ) -> Result<versioned::Dlpack, Rejected<Self>> {
        let flags = self.flags_to_give_away();
        or_reject!(stream.map_or(Ok(()), |stream| self.order_before(stream)), self);
        Ok(self.export(self.device(), flags))
    }
}
