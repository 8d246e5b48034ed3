//! The memory that data passes through on its way to or from a device.

use super::allocator::{Purpose, own_pool};
use crate::device::Device;
use crate::error::Result;
use crate::memory::deferred::Limit;
use crate::memory::{Block, Request};

/// Large transfers go in pieces of this size, so that the host fills one while another travels.
pub(crate) const CHUNK: usize = 16 << 20;

/// A new piece waits for the oldest while more than this is travelling.
const IN_FLIGHT: Limit = Limit { bytes: 2 * CHUNK, blocks: 256 };

/// Pinned memory for a transfer.
pub(crate) fn pinned(ordinal: u32, len: usize) -> Result<Block> {
    acquire(ordinal, Purpose::Staging, Device::CudaPinned, len)
}

/// Device memory for a kernel's table, or for what one kernel tells the next.
pub(crate) fn on_device(ordinal: u32, len: usize) -> Result<Block> {
    acquire(ordinal, Purpose::Tables, Device::Cuda(ordinal), len)
}

fn acquire(ordinal: u32, purpose: Purpose, device: Device, len: usize) -> Result<Block> {
    let pool = own_pool(ordinal, purpose);
    pool.wait_until_within(IN_FLIGHT);
    // Powers of two, so that a few blocks serve every size.
    let size = if len > CHUNK { len } else { len.next_power_of_two().max(4096) };
    Ok(Block::allocate(&Request::bytes(size, device)?.aligned(8)?, pool)?.truncate(len))
}
