//! Moving a tensor to another device.

use super::{CopyPolicy, Options, Tensor};
use crate::device::Device;
use crate::error::{CopyReason, Result};

impl Tensor {
    /// This tensor if its memory serves `device` already, else a row-major copy there.
    ///
    /// Pinned and managed memory serve `Device::Cpu`. A copy to a CUDA device or to pinned memory
    /// may still be running when this returns, and whatever reads the result waits for it.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        self.to_device_with(device, &Options::new())
    }

    /// Like [`to_device`](Self::to_device), and can also cast, force or forbid the copy, and choose
    /// its allocator and stream.
    pub fn to_device_with(&self, device: Device, options: &Options) -> Result<Self> {
        let obstacle = match options.dtype {
            _ if !self.device().serves(device) => Some(CopyReason::Device),
            Some(dtype) if dtype != self.dtype => Some(CopyReason::Cast),
            _ => None,
        };
        if options.copy.decide(obstacle)? {
            self.copy_to(device, options)
        } else {
            Ok(self.clone())
        }
    }

    /// Blocks until transfers into this tensor have ended. Reading it on the host does that too.
    pub fn synchronize(&self) -> Result<()> {
        self.buffer.synchronize()
    }

    /// A row-major copy on `device`.
    pub(super) fn copy_to(&self, device: Device, options: &Options) -> Result<Self> {
        let options = &Options { copy: CopyPolicy::Always, ..options.clone() };
        let dtype = options.dtype.unwrap_or(self.dtype);
        let buffer = if self.is_empty() {
            self.cast_to(dtype)?;
            self.allocate(device, dtype, options)?.into_zeroed()?
        } else if self.device().is_host_accessible() && device.is_host_accessible() {
            self.copy_on_host(device, dtype, options)?
        } else {
            self.transfer(device, options)?
        };
        Ok(Self { names: self.names.clone(), ..Self::row_major(buffer, dtype, self.shape())? })
    }

    #[cfg(not(feature = "cuda"))]
    fn transfer(&self, device: Device, _: &Options) -> Result<crate::memory::DeviceBuffer> {
        Err(crate::error::Error::unreachable_device(if device.is_host_accessible() {
            self.device()
        } else {
            device
        }))
    }
}
