//! An allocator that reuses another's blocks.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::sync::Arc;

use super::fork::Lock;
use super::{AlignedAllocator, Allocator, Block, Request};
use crate::error::{Error, Result};

/// Keeps released blocks for the next request of a similar size, which saves the page faults of
/// fresh memory, or a call to the CUDA driver.
///
/// The cap bounds the bytes that lie idle in the pool, not those in use. Past it, the blocks that
/// have waited longest are freed.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{DType, Device, Pool, Tensor};
///
/// let pool = Arc::new(Pool::new(1 << 20));
/// for _ in 0..3 {
///     Tensor::zeros_in(&[100, 100], DType::F32, Device::Cpu, pool.clone())?;
/// }
/// assert_eq!((pool.stats().misses, pool.stats().hits), (1, 2));
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct Pool {
    source: Arc<dyn Allocator>,
    cap: usize,
    state: Arc<Lock<State>>,
}

/// What a [`Pool`] holds and has done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolStats {
    /// The bytes waiting to be reused, never more than the cap.
    pub idle_bytes: usize,
    /// The bytes handed out and not yet released.
    pub used_bytes: usize,
    /// The requests that reused a block.
    pub hits: u64,
    /// The requests that needed a new block.
    pub misses: u64,
}

#[derive(Default)]
struct State {
    /// By size, each with the time of its release, oldest first. No queue is empty.
    idle: BTreeMap<usize, VecDeque<(u64, Block)>>,
    clock: u64,
    stats: PoolStats,
}

impl Pool {
    /// A pool of host memory aligned to 64 bytes, which keeps at most `cap` idle bytes.
    pub fn new(cap: usize) -> Self {
        Self::with_source(cap, Arc::new(AlignedAllocator::default()))
    }

    /// A pool of `source`'s blocks, which keeps at most `cap` idle bytes.
    pub fn with_source(cap: usize, source: Arc<dyn Allocator>) -> Self {
        Self { source, cap, state: Arc::default() }
    }

    /// The present figures.
    pub fn stats(&self) -> PoolStats {
        self.state.with(|state| state.stats)
    }

    /// Frees idle blocks, oldest first, until at most `bytes` remain. `trim(0)` frees them all.
    pub fn trim(&self, bytes: usize) {
        drop(self.state.with(|state| state.evict(bytes)));
    }

    fn fresh(&self, size: usize, request: &Request) -> Result<Block> {
        let rounded = Request::bytes(size, request.device())?.aligned(request.align())?;
        let rounded = if request.is_zeroed() { rounded.zeroed() } else { rounded };
        let block = match Block::checked(&rounded, &*self.source) {
            Err(Error::OutOfMemory { .. }) if self.stats().idle_bytes > 0 => {
                self.trim(0);
                Block::checked(&rounded, &*self.source)
            }
            result => result,
        }?;
        self.state.with(|state| {
            state.stats.misses += 1;
            state.stats.used_bytes += size;
        });
        Ok(block)
    }
}

impl Allocator for Pool {
    fn allocate(&self, request: &Request) -> Result<Block> {
        // Eight sizes to each power of two waste at most an eighth. What cannot be kept is exact.
        let size = request.size().max(64);
        let rounded = size.next_multiple_of((1 << size.ilog2()) / 8);
        let size = if rounded <= self.cap { rounded } else { size };
        let block = match self.state.with(|state| state.take(size, request)) {
            Some(block) => block,
            None => self.fresh(size, request)?,
        };
        // Weak, so that dropping the pool frees its idle blocks while others are still in use.
        let (state, cap) = (Arc::downgrade(&self.state), self.cap);
        Ok(block.always_released_to(move |block| {
            if let Some(state) = state.upgrade() {
                drop(state.with(|state| state.put(block, cap)));
            }
        }))
    }
}

/// Methods return the blocks to free, because freeing may be slow or come back to the pool.
impl State {
    /// The newest suitable block, which is the likeliest to be in the cache.
    fn take(&mut self, size: usize, request: &Request) -> Option<Block> {
        let index = self.idle.get(&size)?.iter().rposition(|(_, block)| block.suits(request))?;
        self.stats.hits += 1;
        self.stats.used_bytes += size;
        self.remove(size, index)
    }

    fn put(&mut self, block: Block, cap: usize) -> Vec<Block> {
        self.stats.used_bytes -= block.len();
        let Some(room) = cap.checked_sub(block.len()) else {
            return vec![block];
        };
        let evicted = self.evict(room);
        self.clock += 1;
        self.stats.idle_bytes += block.len();
        self.idle.entry(block.len()).or_default().push_back((self.clock, block));
        evicted
    }

    fn evict(&mut self, keep: usize) -> Vec<Block> {
        let mut evicted = Vec::new();
        while self.stats.idle_bytes > keep
            && let Some((&size, _)) = self.idle.iter().min_by_key(|(_, queue)| queue[0].0)
        {
            evicted.extend(self.remove(size, 0));
        }
        evicted
    }

    fn remove(&mut self, size: usize, index: usize) -> Option<Block> {
        let queue = self.idle.get_mut(&size)?;
        let (_, block) = queue.remove(index)?;
        if queue.is_empty() {
            self.idle.remove(&size);
        }
        self.stats.idle_bytes -= size;
        Some(block)
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("source", &self.source)
            .field("cap", &self.cap)
            .field("stats", &self.stats())
            .finish()
    }
}
