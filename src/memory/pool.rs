//! An allocator that reuses another's blocks.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};

use super::backing::{Backing, PoolId};
use super::deferred::{self, Limit};
use super::fork::Lock;
use super::ledger::{Ledger, PoolStats};
use super::mapping::Mapping;
use super::{AlignedAllocator, Allocator, Block, Request};
use crate::error::{Error, Result};

/// Keeps released blocks for the next request of a similar size, which saves the page faults of
/// fresh memory, or a call to the CUDA driver.
///
/// The cap bounds the bytes that lie idle in the pool, not those in use. Past it, the blocks that
/// have waited longest are freed. A block that is dropped while a GPU may still use it counts as used
/// until that work has ended.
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
    state: Arc<Lock<Ledger<Block>>>,
    /// Whether it has handed out a block whose release can be put off. Other pools never call CUDA.
    defers: AtomicBool,
    /// Whether its blocks never leave the crate, so that our own events tell when they are free.
    is_internal: bool,
}

impl Pool {
    /// A pool of host memory aligned to 64 bytes, which keeps at most `cap` idle bytes.
    pub fn new(cap: usize) -> Self {
        Self::with_source(cap, Arc::new(AlignedAllocator::default()))
    }

    /// A pool of `source`'s blocks, which keeps at most `cap` idle bytes.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::{AlignedAllocator, DType, Device, Pool, Tensor};
    ///
    /// let pool = Pool::with_source(1 << 20, Arc::new(AlignedAllocator::new(4096)?));
    /// let tensor = Tensor::zeros_in(&[10], DType::F32, Device::Cpu, Arc::new(pool))?;
    /// assert_eq!(tensor.host_ptr().unwrap().addr() % 4096, 0);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn with_source(cap: usize, source: Arc<dyn Allocator>) -> Self {
        let state = Arc::new(Lock::new(Ledger::new(cap)));
        Self { source, state, defers: AtomicBool::new(false), is_internal: false }
    }

    pub(super) fn internal(self) -> Self {
        Self { is_internal: true, ..self }
    }

    /// The present figures.
    pub fn stats(&self) -> PoolStats {
        self.collect();
        self.state.with(|state| state.stats)
    }

    /// Frees idle blocks, oldest first, until at most `bytes` remain. `trim(0)` frees them all.
    /// Blocks that were dropped while a GPU still used them are waited for first.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::{DType, Device, Pool, Tensor};
    ///
    /// let pool = Arc::new(Pool::new(1 << 20));
    /// drop(Tensor::zeros_in(&[1024], DType::U8, Device::Cpu, pool.clone())?);
    /// pool.trim(0);
    /// assert_eq!(pool.stats().idle_bytes, 0);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn trim(&self, bytes: usize) {
        self.wait_until_within(Limit { bytes: 0, blocks: 0 });
        drop(self.state.with(|state| state.evict(bytes)));
    }

    /// Waits for the oldest of its dropped blocks that a GPU still uses, until the rest keep `limit`.
    pub(crate) fn wait_until_within(&self, limit: Limit) -> bool {
        self.defers.load(Ordering::Relaxed)
            && deferred::wait_until_within(Some(self.group()), limit)
    }

    fn collect(&self) {
        if self.defers.load(Ordering::Relaxed) {
            deferred::collect();
        }
    }

    /// Each block has a weak hold on the state, so no other pool gets its address meanwhile.
    fn group(&self) -> PoolId {
        Arc::as_ptr(&self.state).addr()
    }

    fn fresh(&self, size: usize, request: &Request) -> Result<Block> {
        let rounded = Request::bytes(size, request.device())?.aligned(request.align())?;
        let rounded = if request.is_zeroed() { rounded.zeroed() } else { rounded };
        match Block::checked(&rounded, &*self.source) {
            Err(Error::OutOfMemory { .. })
                if self.wait_until_within(Limit { bytes: 0, blocks: 0 })
                    || self.stats().idle_bytes > 0 =>
            {
                self.trim(0);
                Block::checked(&rounded, &*self.source)
            }
            result => result,
        }
    }
}

impl Allocator for Pool {
    fn allocate(&self, request: &Request) -> Result<Block> {
        if self.defers.load(Ordering::Relaxed) {
            deferred::make_room(None);
        }
        let (size, idle) = self.state.with(|state| {
            let size = state.rounded(request.size());
            let idle = state.take(size..=size, |block| block.suits(request));
            state.stats.used_bytes += idle.as_ref().map_or(0, Block::len);
            (size, idle)
        });
        let block = match idle {
            Some(block) => block,
            None => {
                let block = self.fresh(size, request)?;
                // Another process may still read shared memory after its release here.
                let is_kept = Mapping::find(block.ptr.get(), size).is_none();
                self.state.with(|state| {
                    state.stats.misses += 1;
                    state.stats.used_bytes += if is_kept { size } else { 0 };
                });
                if !is_kept {
                    return Ok(block);
                }
                block
            }
        };
        // Another source's block may have a callback of the user's, which has to run before a drop returns.
        let defers = self.is_internal || matches!(block.backing, Backing::Deferrable(..));
        // Weak, so that dropping the pool frees its idle blocks while others are still in use.
        let state = Arc::downgrade(&self.state);
        let block = block.always_released_to(move |block| {
            if let Some(state) = state.upgrade() {
                drop(state.with(|state| {
                    state.stats.used_bytes -= block.len();
                    state.put(block.len(), block)
                }));
            }
        });
        if !defers {
            return Ok(block);
        }
        self.defers.store(true, Ordering::Relaxed);
        Ok(block.deferrable(self.group(), None))
    }
}

/// Raises a pool's cap for as long as it lives, so that a loader can reuse batches of any size.
pub(crate) struct Room {
    pool: Arc<Pool>,
    bytes: AtomicUsize,
}

impl Room {
    pub(crate) fn new(pool: Arc<Pool>) -> Self {
        Self { pool, bytes: AtomicUsize::new(0) }
    }

    pub(crate) fn pool(&self) -> &Arc<Pool> {
        &self.pool
    }

    pub(crate) fn grow_to(&self, bytes: usize) {
        // Far more than any device has, and little enough that the sums cannot overflow.
        let bytes = bytes.min(usize::MAX >> 16);
        let more = bytes.saturating_sub(self.bytes.fetch_max(bytes, Ordering::Relaxed));
        if more > 0 {
            deferred::RESERVED.fetch_add(more, Ordering::Relaxed);
            self.pool.state.with(|state| state.reserved += more);
        }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let bytes = *self.bytes.get_mut();
        if bytes == 0 {
            return;
        }
        deferred::RESERVED.fetch_sub(bytes, Ordering::Relaxed);
        drop(self.pool.state.with(|state| {
            state.reserved -= bytes;
            state.evict(state.limit())
        }));
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool")
            .field("source", &self.source)
            .field("cap", &self.state.with(|state| state.cap))
            .field("stats", &self.stats())
            .finish()
    }
}
