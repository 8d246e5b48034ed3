//! Blocks that have been dropped while a device may still use them.
//!
//! A drop can come on any thread while another captures a CUDA graph, so it only puts the block here. A later
//! call finds the events that end the block's use, and releases the blocks that have finished. Nothing runs in the background.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use super::allocator::Allocator;
use super::backing::{Backing, PoolId};
use super::fork::Lock;
use crate::cuda::{self, Event, Fence};
use crate::error::{Error, Result};
use crate::unwind::drop_quietly;

/// Past this many bytes or blocks, an allocation or an import waits for the oldest.
const MOST: Limit = Limit { bytes: 512 << 20, blocks: 1 << 16 };

/// The group of other libraries' memory, whose release may need Python's lock.
pub(crate) const IMPORTS: PoolId = 1;

/// What loaders need for their batches, which raises that limit if it is more.
pub(super) static RESERVED: AtomicUsize = AtomicUsize::new(0);

/// How many blocks have been released. It lags behind the queue while a thread is releasing some.
static RELEASED: AtomicU64 = AtomicU64::new(0);

/// Blocks mostly finish in order, so a search for finished ones gives up after this many others.
const PATIENCE: usize = 8;

/// Runs what may wait for a device in a deleter or an import. Both are called with Python's lock held, so `python`
/// sets this to let go of it.
pub(crate) static AROUND_WAIT: OnceLock<fn(Wait)> = OnceLock::new();

type Wait = Box<dyn FnOnce() + Send>;

#[derive(Clone, Copy)]
pub(crate) struct Limit {
    pub(crate) bytes: usize,
    pub(crate) blocks: usize,
}

struct Waiting {
    /// Rises along the queue.
    number: u64,
    /// `None` until a call has asked the `fence`.
    events: Option<Vec<Arc<Event>>>,
    fence: Fence,
    backing: Backing,
    /// Dropping a pool frees its idle blocks, which has to wait too.
    allocators: Vec<Arc<dyn Allocator>>,
    group: PoolId,
    bytes: usize,
}

struct Backlog {
    blocks: VecDeque<Waiting>,
    bytes: usize,
    next_number: u64,
    /// The blocks up to this number have their events.
    known: u64,
}

/// A block is dropped outside this lock, since its release takes its pool's.
static QUEUE: Lock<Backlog> =
    Lock::new(Backlog { blocks: VecDeque::new(), bytes: 0, next_number: 0, known: 0 });

impl Backlog {
    fn remove(&mut self, index: usize) -> Option<Waiting> {
        self.blocks.remove(index).inspect(|block| self.bytes -= block.bytes)
    }

    /// Finds the events of the blocks that have been dropped since. An event over a whole context would invalidate a
    /// capture, so a thread of ours leaves exported blocks to the user's calls.
    fn find_events(&mut self) {
        let (first, mut is_complete) =
            (self.blocks.partition_point(|it| it.number <= self.known), true);
        for block in self.blocks.range_mut(first..) {
            if block.events.is_none() && !(cuda::is_background() && block.fence.is_exported()) {
                block.events = block.fence.last_uses();
            }
            is_complete &= block.events.is_some();
            if is_complete {
                self.known = block.number;
            }
        }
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
    /// Whether it is of the `group`, and this thread can wait for it and release it.
    fn is_in(&self, group: Option<PoolId>) -> bool {
        let is_ours = self.events.is_some() && !(self.group == IMPORTS && cuda::is_background());
        is_ours && group.is_none_or(|group| group == self.group)
    }

    fn release(self) {
        drop_quietly(self.backing);
        self.allocators.into_iter().for_each(drop_quietly);
        RELEASED.fetch_add(1, Ordering::Release);
    }
}

/// Keeps a block of this many bytes until its `fence` allows its release. It makes no call to the driver.
pub(super) fn push(
    backing: Backing,
    allocators: Vec<Arc<dyn Allocator>>,
    group: PoolId,
    bytes: usize,
    fence: Fence,
) {
    QUEUE.with(|queue| {
        (queue.bytes, queue.next_number) = (queue.bytes + bytes, queue.next_number + 1);
        let number = queue.next_number;
        let block = Waiting { number, events: None, fence, backing, allocators, group, bytes };
        queue.blocks.push_back(block);
    });
}

/// Releases the blocks that have finished, and waits for the oldest if too many have not. `around` runs that wait.
pub(super) fn make_room(around: Option<fn(Wait)>) {
    collect();
    let most = Limit { bytes: MOST.bytes.max(RESERVED.load(Ordering::Relaxed)), ..MOST };
    if QUEUE.with(|queue| queue.last_excess(None, most)).is_some() {
        let wait = move || _ = wait_until_within(None, most);
        around.map_or_else(wait, |around| around(Box::new(wait)));
    }
}

/// Makes room and allocates. If the allocator refuses, it is asked again once all blocks have been released.
pub(crate) fn with_room<T>(allocate: impl Fn() -> Result<T>) -> Result<T> {
    make_room(None);
    let before = RELEASED.load(Ordering::Acquire);
    match allocate() {
        // A framework does not say whether it lacks memory.
        Err(Error::OutOfMemory { .. } | Error::Allocator { .. }) if release_all() > before => {
            allocate()
        }
        outcome => outcome,
    }
}

/// Releases the blocks that have finished, without waiting.
pub(crate) fn collect() {
    if QUEUE.with(|queue| !queue.blocks.is_empty()) {
        cuda::beside_captures(release_finished);
    }
}

fn release_finished() {
    let finished = QUEUE.with(|queue| {
        queue.find_events();
        let (mut finished, mut index) = (Vec::new(), 0);
        while let Some(block) = queue.blocks.get(index).filter(|_| index < PATIENCE) {
            match block.is_in(None) && block.events.iter().flatten().all(|event| event.is_done()) {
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
    // A release may drop more, as that of an import of our own export does.
    for _ in 0..8 {
        wait_until_within(None, Limit { bytes: 0, blocks: 0 });
    }
}

/// [`drain`], which also waits for the blocks that other threads are releasing. Returns [`RELEASED`].
fn release_all() -> u64 {
    drain();
    let (taken, start) =
        (QUEUE.with(|queue| queue.next_number - queue.blocks.len() as u64), Instant::now());
    // Not for long: an import's release may be what called this, or need Python's lock from this thread.
    while RELEASED.load(Ordering::Acquire) < taken && start.elapsed() < Duration::from_secs(2) {
        std::thread::yield_now();
    }
    RELEASED.load(Ordering::Acquire)
}

/// Waits for the oldest blocks of the `group`, or of any, until the rest keep `limit`. Tells whether
/// there were too many. A block whose wait fails stays, and is tried again later.
pub(crate) fn wait_until_within(group: Option<PoolId>, limit: Limit) -> bool {
    QUEUE.with(Backlog::find_events);
    let Some(last) = QUEUE.with(|queue| queue.last_excess(group, limit)) else { return false };
    let mut done = 0;
    // A block stays in the queue during the wait, so that another thread's wait includes it.
    while let Some((number, events)) = QUEUE.with(|queue| {
        let rest = queue.blocks.range(queue.blocks.partition_point(|block| block.number <= done)..);
        let next = rest.take_while(|block| block.number <= last).find(|block| block.is_in(group));
        next.and_then(|block| Some((block.number, block.events.clone()?)))
    }) {
        done = number;
        if events.iter().all(|event| event.is_done() || event.wait_before_free()) {
            let block = QUEUE.with(|queue| {
                queue.remove(queue.blocks.binary_search_by_key(&number, |block| block.number).ok()?)
            });
            block.into_iter().for_each(Waiting::release);
        }
    }
    true
}
