//! Allocators for the three kinds of CUDA memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::cuda;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::fork::Lock;
use crate::memory::{Allocator, Block, Pool, Request, deferred};

/// Device, pinned or managed memory straight from the driver.
///
/// The driver is slow to allocate, and waits for the device when it frees, so put a
/// [`Pool`] over this where memory is taken often. Pinned and managed memory also serve requests
/// for `Device::Cpu`, so any result can be made in them.
///
/// Needs feature `cuda`.
///
/// ```no_run
/// # #[cfg(feature = "cuda")] {
/// use std::sync::Arc;
/// use arrow_device::{CudaAllocator, Device, Options, Pool, Tensor};
///
/// let pool = Arc::new(Pool::with_source(1 << 30, Arc::new(CudaAllocator::device(0))));
/// let options = Options::new().allocator(pool.clone());
/// let batch = Tensor::from(vec![0_f32; 1024]).to_device_with(Device::Cuda(0), &options)?;
/// assert_eq!((batch.device(), pool.stats().used_bytes), (Device::Cuda(0), 4096));
/// # }
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct CudaAllocator {
    device: Device,
    ordinal: u32,
}

impl CudaAllocator {
    /// The memory of this device.
    pub const fn device(ordinal: u32) -> Self {
        Self { device: Device::Cuda(ordinal), ordinal }
    }

    /// Page-locked host memory, allocated through this device and usable with all.
    pub const fn pinned(ordinal: u32) -> Self {
        Self { device: Device::CudaPinned, ordinal }
    }

    /// Managed memory, allocated through this device.
    pub const fn managed(ordinal: u32) -> Self {
        Self { device: Device::CudaManaged, ordinal }
    }

    /// The allocator for `device` when nobody chose one.
    pub(crate) fn default_for(device: Device) -> Result<Self> {
        match device {
            Device::Cpu | Device::Other(_) => Err(Error::UnsupportedDevice { device }),
            _ => Ok(Self { device, ordinal: cuda::ordinal_for(device)? }),
        }
    }
}

impl Allocator for CudaAllocator {
    fn allocate(&self, request: &Request) -> Result<Block> {
        if !self.device.serves(request.device()) {
            return Err(Error::UnsupportedDevice { device: request.device() });
        }
        Block::from_driver(self.ordinal, self.device, request)
    }
}

/// What one of the crate's own pools for a device holds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Purpose {
    /// Pinned memory that transfers pass through.
    Staging,
    /// Pinned memory in which loaders make their batches.
    Batches,
    /// Device memory for what kernels are told.
    Tables,
}

static POOLS: Lock<BTreeMap<(u32, Purpose), Arc<Pool>>> = Lock::new(BTreeMap::new());

pub(crate) fn own_pool(ordinal: u32, purpose: Purpose) -> Arc<Pool> {
    let (cap, source) = match purpose {
        Purpose::Staging | Purpose::Batches => (128 << 20, CudaAllocator::pinned(ordinal)),
        Purpose::Tables => (16 << 20, CudaAllocator::device(ordinal)),
    };
    let new = || Arc::new(Pool::with_source(cap, Arc::new(source)).internal());
    POOLS.with(|pools| Arc::clone(pools.entry((ordinal, purpose)).or_insert_with(new)))
}

/// Frees the CUDA memory that the crate still holds: blocks that were dropped while a GPU used them,
/// which are waited for, and idle memory for transfers and kernels. Later calls allocate that again.
///
/// Needs feature `cuda`.
pub fn release_cuda_staging() {
    deferred::drain();
    let pools = POOLS.with(|pools| pools.clone());
    pools.values().for_each(|pool| pool.trim(0));
}
