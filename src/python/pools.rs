//! Where results come from, unless the caller chose an allocator.

use std::sync::{Arc, LazyLock, Mutex};

use super::lock;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{Allocator, Block, Pool, Request, scope};

/// All results and loaders on a device share its pool, so that one cap holds and `release_memory`
/// reaches it.
#[derive(Debug)]
struct Results {
    /// Aligned to 64 bytes, or JAX would copy them.
    host: Arc<Pool>,
    devices: Mutex<Vec<(Device, Arc<Pool>)>>,
}

static RESULTS: LazyLock<Arc<Results>> = LazyLock::new(|| {
    let host = Arc::new(scope::result_pool(Device::Cpu).expect("the CPU is always there"));
    Arc::new(Results { host, devices: Mutex::default() })
});

pub(super) fn results() -> Arc<dyn Allocator> {
    RESULTS.clone()
}

pub(super) fn pool(device: Device) -> Result<Arc<Pool>> {
    if device == Device::Cpu {
        return Ok(Arc::clone(&RESULTS.host));
    }
    let mut pools = lock(&RESULTS.devices);
    if let Some((_, pool)) = pools.iter().find(|(own, _)| *own == device) {
        return Ok(Arc::clone(pool));
    }
    let new = Arc::new(scope::result_pool(device)?);
    pools.push((device, Arc::clone(&new)));
    Ok(new)
}

#[cfg(feature = "extension-module")]
pub(super) fn trim() {
    RESULTS.host.trim(0);
    let pools = lock(&RESULTS.devices).clone();
    pools.iter().for_each(|(_, pool)| pool.trim(0));
}

impl Allocator for Results {
    fn allocate(&self, request: &Request) -> Result<Block> {
        match request.device() {
            Device::Cpu => self.host.allocate(request),
            // The driver waits for the whole GPU whenever it frees.
            device @ Device::Cuda(_) => pool(device)?.allocate(request),
            device => Err(Error::UnsupportedDevice { device }),
        }
    }
}
