//! Where results come from, unless the caller chose an allocator.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock};

use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::fork::Lock;
use crate::memory::{Allocator, Block, Pool, Request, Room, scope};

/// All results and loaders on a device share its pool, so that one cap holds and `release_memory`
/// reaches it.
#[derive(Debug)]
struct Results {
    /// Aligned to 64 bytes, or JAX would copy them.
    host: Arc<Pool>,
    devices: Lock<HashMap<Device, Arc<Pool>>>,
}

/// A result of more bytes gets room for two of its kind, or a loop would allocate, wait and free in each call.
const LARGE: usize = 256 << 20;

/// That room, until `release_memory`.
static ROOMS: Lock<Vec<(Device, Arc<Room>)>> = Lock::new(Vec::new());

fn keep_room_for(pool: &Arc<Pool>, request: &Request) {
    let room = ROOMS.with(|rooms| {
        let index = rooms.iter().position(|it| it.0 == request.device()).unwrap_or_else(|| {
            rooms.push((request.device(), Arc::new(Room::new(Arc::clone(pool)))));
            rooms.len() - 1
        });
        Arc::clone(&rooms[index].1)
    });
    // A pool rounds each size up by at most an eighth.
    room.grow_to((request.size() / 4).saturating_mul(9));
}

static RESULTS: LazyLock<Arc<Results>> = LazyLock::new(|| {
    let host = Arc::new(scope::result_pool(Device::Cpu).expect("the CPU is always there"));
    Arc::new(Results { host, devices: Lock::default() })
});

pub(super) fn results() -> Arc<dyn Allocator> {
    RESULTS.clone()
}

pub(super) fn pool(device: Device) -> Result<Arc<Pool>> {
    if device == Device::Cpu {
        return Ok(Arc::clone(&RESULTS.host));
    }
    if let Some(pool) = RESULTS.devices.with(|pools| pools.get(&device).cloned()) {
        return Ok(pool);
    }
    let new = Arc::new(scope::result_pool(device)?);
    Ok(RESULTS.devices.with(|pools| Arc::clone(pools.entry(device).or_insert(Arc::clone(&new)))))
}

#[cfg(feature = "extension-module")]
pub(super) fn trim() {
    drop(ROOMS.with(std::mem::take));
    RESULTS.host.trim(0);
    let pools = RESULTS.devices.with(|pools| pools.clone());
    pools.values().for_each(|pool| pool.trim(0));
}

impl Allocator for Results {
    fn allocate(&self, request: &Request) -> Result<Block> {
        match request.device() {
            Device::Cpu => self.host.allocate(request),
            // The driver waits for the whole GPU whenever it frees.
            device @ Device::Cuda(_) => {
                let pool = pool(device)?;
                let block = pool.allocate(request)?;
                if request.size() > LARGE {
                    keep_room_for(&pool, request);
                }
                Ok(block)
            }
            device => Err(Error::UnsupportedDevice { device }),
        }
    }
}
