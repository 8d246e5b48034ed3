//! Tensors and cudarc's types: its slices, and the caller's streams.

use std::sync::Arc;

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, PinnedHostSlice, UnifiedSlice, ValidAsZeroBits};

use super::{Options, Tensor};
use crate::dtype::{Element, dtype_of};
use crate::error::{Rejected, Result};

impl Tensor {
    /// See [`DeviceBuffer::order_before`](crate::DeviceBuffer::order_before). Needs feature `cuda`.
    ///
    /// # Errors
    /// [`Error::Cuda`](crate::Error::Cuda) if the driver reports a failure.
    pub fn order_before(&self, stream: &CudaStream) -> Result<()> {
        self.buffer.order_before(stream)
    }

    /// See [`DeviceBuffer::order_after`](crate::DeviceBuffer::order_after). Needs feature `cuda`.
    ///
    /// # Errors
    /// [`Error::Cuda`](crate::Error::Cuda) if the driver reports a failure.
    pub fn order_after(&self, stream: &CudaStream) -> Result<()> {
        self.buffer.order_after(stream)
    }
}

impl Options {
    /// Queues transfers and kernels on this stream, of the device at either end, and not on one of
    /// our own. Needs feature `cuda`.
    pub fn stream(self, stream: Arc<CudaStream>) -> Self {
        Self { stream: Some(stream), ..self }
    }
}

macro_rules! from_slices {
    ($($slice:ident $(: $bound:ident)?),*) => {$(
        /// A tensor of rank 1, as `DeviceBuffer::try_from` takes the slice over.
        impl<T: Element + Pod $(+ $bound)?> TryFrom<$slice<T>> for Tensor {
            type Error = Rejected<$slice<T>>;

            fn try_from(slice: $slice<T>) -> Result<Self, Self::Error> {
                let len = slice.len();
                let tensor = Self::row_major(slice.try_into()?, dtype_of::<T>(), &[len]);
                Ok(tensor.expect("the buffer has the slice's elements"))
            }
        }
    )*};
}
from_slices!(CudaSlice, PinnedHostSlice: ValidAsZeroBits, UnifiedSlice: ValidAsZeroBits);
