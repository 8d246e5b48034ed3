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
    pub fn into_dlpack_on(
        mut self,
        stream: Option<&CudaStream>,
    ) -> Result<versioned::Dlpack, Rejected<Self>> {
        let flags = self.flags_to_give_away();
        or_reject!(stream.map_or(Ok(()), |stream| self.order_before(stream)), self);
        Ok(self.export(self.device(), flags))
    }
}
