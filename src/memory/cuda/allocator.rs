//! Allocators for the three kinds of CUDA memory.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use crate::cuda;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{Allocator, Block, Pool, Request};

/// Device, pinned or managed memory straight from the driver.
///
/// The driver is slow to allocate, and waits for the device when it frees, so put a
/// [`Pool`] over this where memory is taken often. Pinned and managed memory also serve requests
/// for `Device::Cpu`, so any result can be made in them.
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

/// The most idle pinned memory that is kept for each device.
const PINNED_CAP: usize = 128 << 20;

static PINNED: Mutex<BTreeMap<u32, Arc<Pool>>> = Mutex::new(BTreeMap::new());

/// The pinned memory that the crate's own transfers reuse.
pub(crate) fn pinned_pool(ordinal: u32) -> Arc<dyn Allocator> {
    let mut pools = PINNED.lock().unwrap_or_else(PoisonError::into_inner);
    let new = || Arc::new(Pool::with_source(PINNED_CAP, Arc::new(CudaAllocator::pinned(ordinal))));
    pools.entry(ordinal).or_insert_with(new).clone()
}

pub(super) fn release_pinned_pools() {
    let pools = std::mem::take(&mut *PINNED.lock().unwrap_or_else(PoisonError::into_inner));
    pools.values().for_each(|pool| pool.trim(0));
}
