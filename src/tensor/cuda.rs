//! Tensors on CUDA devices: transfers of any layout, cudarc's slices, and the caller's streams.

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, PinnedHostSlice, UnifiedSlice, ValidAsZeroBits, sys};

use super::copy::pieces;
use super::{Options, Tensor};
use crate::device::Device;
use crate::dtype::{Element, dtype_of};
use crate::error::{Error, Rejected, Result};
use crate::memory::DeviceBuffer;
use crate::memory::cuda::{CHUNK, Transfer};

impl Tensor {
    /// See [`DeviceBuffer::order_before`].
    pub fn order_before(&self, stream: &CudaStream) -> Result<()> {
        self.buffer.order_before(stream)
    }

    /// See [`DeviceBuffer::order_after`].
    pub fn order_after(&self, stream: &CudaStream) -> Result<()> {
        self.buffer.order_after(stream)
    }

    /// The row-major bytes on `device`, for a tensor with elements that the host cannot just copy.
    pub(super) fn transfer(&self, device: Device, options: &Options) -> Result<DeviceBuffer> {
        let stream = Transfer::stream(self.device(), device, options.stream.as_ref())?;
        let start = || {
            Ok::<_, Error>(Transfer::new(
                self.allocate(device, self.dtype, options)?,
                stream.clone(),
            ))
        };
        let step = options.for_step();
        let casts = options.dtype.is_some_and(|dtype| dtype != self.dtype);
        let size = self.dtype.size();

        if self.is_contiguous() && !casts {
            let mut transfer = start()?;
            transfer.push(&self.clone().into_span())?;
            return Ok(transfer.finish());
        }
        if self.device().is_host_accessible() {
            if casts {
                return self
                    .copy_to(Device::Cpu, &Options { dtype: options.dtype, ..step })?
                    .transfer(device, options);
            }
            let mut transfer = start()?;
            // SAFETY: `gather` writes all of `out`.
            pieces(&self.layout, (CHUNK / size).max(1), &mut |part| unsafe {
                transfer.push_with(part.len() * size, |out| self.gather(part, out))
            })?;
            return Ok(transfer.finish());
        }
        if let Some(rows) = self.pitched_rows() {
            let last_step = device == self.device() && !casts;
            let stream = Transfer::stream(self.device(), self.device(), options.stream.as_ref())
                .or_else(|_| Transfer::stream(self.device(), self.device(), None))?;
            let mut transfer = Transfer::new(
                self.allocate(self.device(), self.dtype, if last_step { options } else { &step })?,
                stream,
            );
            match transfer.push_rows(&self.clone().into_span(), rows[0], rows[1], rows[2]) {
                Ok(()) if last_step => return Ok(transfer.finish()),
                Ok(()) => {
                    return Self::row_major(transfer.finish(), self.dtype, self.shape())?
                        .transfer(device, options);
                }
                // The driver may refuse a pitch that it did not choose.
                Err(Error::Cuda { code, .. })
                    if code == sys::CUresult::CUDA_ERROR_INVALID_VALUE as u32 => {}
                Err(error) => return Err(error),
            }
        }
        // By way of the host, with whatever lies between the elements.
        let span = self.clone().into_span();
        let step = Options {
            stream: step
                .stream
                .filter(|stream| Device::Cuda(stream.context().ordinal() as u32) == self.device()),
            ..Options::new()
        };
        let bytes = Self::row_major(span.clone(), self.dtype, &[span.len() / size])?
            .transfer(Device::Cpu, &step)?;
        let on_host = Self::new(bytes, self.dtype, self.layout.rebased())?;
        let stream = options
            .stream
            .clone()
            .filter(|stream| Device::Cuda(stream.context().ordinal() as u32) == device);
        let allocator = options
            .allocator
            .clone()
            .or_else(|| self.buffer.allocator().filter(|_| device == self.device()).cloned());
        Ok(on_host.copy_to(device, &Options { stream, allocator, ..options.clone() })?.buffer)
    }

    /// The number, width and pitch in bytes of evenly spaced runs with gaps, which the driver can
    /// gather in one copy.
    fn pitched_rows(&self) -> Option<[usize; 3]> {
        let (rows, pitch, width) = match self.layout.merged()[..] {
            [(rows, pitch)] => (rows, pitch, 1),
            [(rows, pitch), (width, 1)] => (rows, pitch, width),
            _ => return None,
        };
        let (pitch, width) =
            (usize::try_from(pitch).ok()? * self.dtype.size(), width * self.dtype.size());
        (width < pitch && i32::try_from(pitch).is_ok()).then_some([rows, width, pitch])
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
