//! Blocks that have been dropped while a device may still use them.
//!
//! Each waits here with the events that end its use, so that the drop does not have to. Nothing runs
//! in the background: allocations release the blocks that have finished.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use super::backing::{Backing, PoolId};
use super::fork::Lock;
use crate::cuda::Event;
use crate::unwind::drop_quietly;

/// Past this many bytes or blocks, a drop waits for the oldest.
const MOST: Limit = Limit { bytes: 512 << 20, blocks: 1 << 16 };

/// What loaders need for their batches, which raises that limit if it is more.
pub(super) static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// How many blocks have been released. It lags behind the queue while a thread is releasing some.
static RELEASED: AtomicU64 = AtomicU64::new(0);

/// Blocks mostly finish in order, so a search for finished ones gives up after this many others.
const PATIENCE: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) bytes: usize,
    pub(crate) blocks: usize,
}

struct Waiting {
    /// Rises along the queue.
    number: u64,
    events: Vec<Arc<Event>>,
    backing: Backing,
    group: PoolId,
    bytes: usize,
}

struct Backlog {
    blocks: VecDeque<Waiting>,
    bytes: usize,
    next_number: u64,
}

/// A block is dropped outside this lock, since its release takes its pool's.
static QUEUE: Lock<Backlog> =
    Lock::new(Backlog { blocks: VecDeque::new(), bytes: 0, next_number: 0 });

impl Backlog {
    fn remove(&mut self, index: usize) -> Option<Waiting> {
        self.blocks.remove(index).inspect(|block| self.bytes -= block.bytes)
    }

    /// The number of the newest block that has to go if the `group`'s, or all, are to keep `limit`.
    fn last_excess(&self, group: Option<PoolId>, limit: Limit) -> Option<u64> {
        if self.bytes <= limit.bytes && self.blocks.len() <= limit.blocks {
            return None;
        }
        let (mut bytes, mut blocks) = (0, 0);
        let mut members = self.blocks.iter().rev().filter(|block| block.is_in(group));
        let excess = members.find(|block| {
            (bytes, blocks) = (bytes + block.bytes, blocks + 1);
            bytes > limit.bytes || blocks > limit.blocks
        });
        excess.map(|block| block.number)
    }
}

impl Waiting {
    fn is_in(&self, group: Option<PoolId>) -> bool {
        group.is_none_or(|group| group == self.group)
    }

    fn release(self) {
        drop_quietly(self.backing);
        RELEASED.fetch_add(1, Ordering::Release);
    }
}

/// Keeps a block of this many bytes until all `events` are done.
pub(super) fn push(backing: Backing, group: PoolId, bytes: usize, events: Vec<Arc<Event>>) {
    QUEUE.with(|queue| {
        (queue.bytes, queue.next_number) = (queue.bytes + bytes, queue.next_number + 1);
        let number = queue.next_number;
        queue.blocks.push_back(Waiting { number, events, backing, group, bytes });
    });
    keep_within_bound();
}

pub(super) fn keep_within_bound() {
    let bytes = MOST.bytes.max(RESERVED.load(Ordering::Relaxed));
    wait_until_within(None, Limit { bytes, ..MOST });
}

/// Releases the blocks that have finished, without waiting.
pub(super) fn collect() {
    let finished = QUEUE.with(|queue| {
        let (mut finished, mut index) = (Vec::new(), 0);
        while let Some(block) = queue.blocks.get(index).filter(|_| index < PATIENCE) {
            match block.events.iter().all(|event| event.is_done()) {
                true => finished.extend(queue.remove(index)),
                false => index += 1,
            }
        }
        finished
    });
    finished.into_iter().for_each(Waiting::release);
}

/// Waits for all blocks, and releases them.
pub(super) fn drain() {
    wait_until_within(None, Limit { bytes: 0, blocks: 0 });
}

pub(super) fn released() -> u64 {
    RELEASED.load(Ordering::Acquire)
}

/// [`drain`], which also waits for the blocks that other threads are releasing. Returns [`released`].
pub(super) fn release_all() -> u64 {
    drain();
    let taken = QUEUE.with(|queue| queue.next_number - queue.blocks.len() as u64);
    while released() < taken {
        std::thread::yield_now();
    }
    released()
}

/// Waits for the oldest blocks of the `group`, or of any, until the rest keep `limit`. Tells whether
/// there were too many. A block whose wait fails stays, and is tried again later.
pub(crate) fn wait_until_within(group: Option<PoolId>, limit: Limit) -> bool {
    let Some(last) = QUEUE.with(|queue| queue.last_excess(group, limit)) else { return false };
    let mut done = 0;
    // A block stays in the queue during the wait, so that another thread's wait includes it.
    while let Some((number, events)) = QUEUE.with(|queue| {
        let rest = queue.blocks.range(queue.blocks.partition_point(|block| block.number <= done)..);
        let next = rest.take_while(|block| block.number <= last).find(|block| block.is_in(group));
        next.map(|block| (block.number, block.events.clone()))
    }) {
        done = number;
        if events.iter().all(|event| event.wait_before_free()) {
            let block = QUEUE.with(|queue| {
                queue.remove(queue.blocks.binary_search_by_key(&number, |block| block.number).ok()?)
            });
            block.into_iter().for_each(Waiting::release);
        }
    }
    true
}
