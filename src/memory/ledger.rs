//! A pool's bookkeeping: which memory lies idle, and which is freed first.

use std::collections::{BTreeMap, VecDeque};
use std::ops::RangeInclusive;

/// What a [`Pool`](super::Pool) or a [`VecPool`](super::VecPool) holds and has done.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{DType, Device, Pool, Tensor};
///
/// let pool = Arc::new(Pool::new(1 << 20));
/// let tensor = Tensor::zeros_in(&[1024], DType::U8, Device::Cpu, pool.clone())?;
/// assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (1024, 0));
/// drop(tensor);
/// assert_eq!((pool.stats().used_bytes, pool.stats().idle_bytes), (0, 1024));
/// # Ok::<(), arrow_device::Error>(())
/// ```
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

/// Idle memory of the type `T`. Methods return what is to be freed, because freeing may be slow or come
/// back to the pool, and so must not happen under its lock.
pub(super) struct Ledger<T> {
    /// By size, each with the time of its release, oldest first. No queue is empty.
    idle: BTreeMap<usize, VecDeque<(u64, T)>>,
    /// The limit on idle bytes is the greater of these: the caller's cap, and the room that loaders reserve.
    pub(super) cap: usize,
    pub(super) reserved: usize,
    clock: u64,
    /// The ledger counts `idle_bytes` and `hits`, and its pool the rest.
    pub(super) stats: PoolStats,
}

/// The size that a request is rounded up to. Eight sizes to each power of two waste at most an eighth.
pub(super) fn size_class(size: usize) -> usize {
    let size = size.max(64);
    size.next_multiple_of((1 << size.ilog2()) / 8)
}

impl<T> Ledger<T> {
    pub(super) fn new(cap: usize) -> Self {
        Self { idle: BTreeMap::new(), cap, reserved: 0, clock: 0, stats: PoolStats::default() }
    }

    pub(super) fn limit(&self) -> usize {
        self.cap.max(self.reserved)
    }

    /// How much to allocate for a request. What is too large to be kept is not rounded.
    pub(super) fn rounded(&self, size: usize) -> usize {
        Some(size_class(size)).filter(|&class| class <= self.limit()).unwrap_or(size.max(64))
    }

    /// The newest of the smallest that suit, which is the likeliest to be in the cache.
    pub(super) fn take(
        &mut self,
        sizes: RangeInclusive<usize>,
        suits: impl Fn(&T) -> bool,
    ) -> Option<T> {
        let newest = |(&size, queue): (_, &VecDeque<(u64, T)>)| {
            Some((size, queue.iter().rposition(|(_, memory)| suits(memory))?))
        };
        let (size, index) = self.idle.range(sizes).find_map(newest)?;
        self.stats.hits += 1;
        self.remove(size, index)
    }

    pub(super) fn put(&mut self, size: usize, memory: T) -> Vec<T> {
        let Some(room) = self.limit().checked_sub(size) else { return vec![memory] };
        let evicted = self.evict(room);
        self.clock += 1;
        self.stats.idle_bytes += size;
        self.idle.entry(size).or_default().push_back((self.clock, memory));
        evicted
    }

    pub(super) fn evict(&mut self, keep: usize) -> Vec<T> {
        let mut evicted = Vec::new();
        while self.stats.idle_bytes > keep
            && let Some((&size, _)) = self.idle.iter().min_by_key(|(_, queue)| queue[0].0)
        {
            evicted.extend(self.remove(size, 0));
        }
        evicted
    }

    fn remove(&mut self, size: usize, index: usize) -> Option<T> {
        let queue = self.idle.get_mut(&size)?;
        let (_, memory) = queue.remove(index)?;
        if queue.is_empty() {
            self.idle.remove(&size);
        }
        self.stats.idle_bytes -= size;
        Some(memory)
    }
}
