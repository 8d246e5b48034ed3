//! The pinned memory that pageable data passes through.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::allocator::{pinned_pool, release_pinned_pools};
use crate::device::Device;
use crate::error::Result;
use crate::memory::{Block, DeviceBuffer, Request};

/// Large transfers go in pieces of this size, so that the host fills one while another travels.
pub(crate) const CHUNK: usize = 16 << 20;

/// An upload waits for the oldest piece once this many bytes, or this many pieces, are travelling.
const IN_FLIGHT: (usize, usize) = (3 * CHUNK, 64);

/// Pieces whose upload may be running. Dropping one waits for that and returns it to its pool.
fn in_flight() -> MutexGuard<'static, VecDeque<DeviceBuffer>> {
    static PIECES: Mutex<VecDeque<DeviceBuffer>> = Mutex::new(VecDeque::new());
    PIECES.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn acquire(ordinal: u32, len: usize) -> Result<Block> {
    while let Some(piece) = take_oldest() {
        drop(piece);
    }
    // Powers of two, so that a few blocks serve every size.
    let size = len.next_power_of_two().max(4096);
    Ok(Block::allocate(&Request::bytes(size, Device::CudaPinned)?, pinned_pool(ordinal))?
        .truncate(len))
}

/// The oldest piece, if it has arrived or has to be waited for.
fn take_oldest() -> Option<DeviceBuffer> {
    let mut pieces = in_flight();
    let full = pieces.len() >= IN_FLIGHT.1
        || pieces.iter().map(DeviceBuffer::len).sum::<usize>() >= IN_FLIGHT.0;
    let arrived =
        || pieces.front().and_then(DeviceBuffer::fence).is_some_and(|fence| fence.is_idle());
    if full || arrived() { pieces.pop_front() } else { None }
}

/// Keeps a piece until its upload has ended, so that the caller need not wait.
pub(super) fn retire(piece: DeviceBuffer) {
    in_flight().push_back(piece);
}

/// Waits for uploads from pageable memory, and frees the pinned memory that is kept for transfers:
/// at most 128 MiB for each device, and 64 MiB in flight. Later transfers allocate it again.
pub fn release_cuda_staging() {
    let pieces = std::mem::take(&mut *in_flight());
    drop(pieces);
    release_pinned_pools();
}
