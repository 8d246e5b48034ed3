//! DLPack exchange that orders CUDA streams instead of blocking.

use cudarc::driver::CudaStream;
use dlpark::{Managed, ManagedTensorBase, versioned};

use crate::cuda;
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

    /// Like [`from_dlpack`](Self::from_dlpack), for a tensor that is ready once the work now queued
    /// on `stream` has run. Whatever reads the result waits for that.
    ///
    /// # Safety
    /// As for `from_dlpack`, except that work on `stream` may be pending.
    pub unsafe fn from_dlpack_on<M: ManagedTensorBase + 'static>(
        dlpack: Managed<M>,
        stream: &CudaStream,
    ) -> Result<Self, Rejected<Managed<M>>> {
        // SAFETY: passed on from the caller.
        let empty = or_reject!(unsafe { super::import::describe(&dlpack) }, dlpack).len == 0;
        // Recorded first, so that a failure can still hand the input back.
        let ready =
            if empty { None } else { Some(or_reject!(cuda::enqueue(stream, || Ok(())), dlpack)) };
        // SAFETY: passed on from the caller. Nothing reads the tensor before its fence is set.
        let tensor = unsafe { Self::from_dlpack(dlpack) }?;
        if let Some((fence, ready)) = tensor.buffer.fence().zip(ready) {
            fence.add_write(&ready);
        }
        Ok(tensor)
    }
}
