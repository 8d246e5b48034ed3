//! Fetching blocks of a store's files in large ranges, ahead of their readers.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::thread::JoinHandle;

use bytes::Bytes;

use super::store::{MOST_CALLS, Object};
use crate::error::{Error, Result};

/// The most bytes that are fetched before any reader has come to them, unless the loader has less `memory`.
pub(super) const MOST_AHEAD: u64 = 128 << 20;
/// The sizes between which neighbouring blocks become one read, and the gap that this may span.
const READ_BYTES: [u64; 2] = [1 << 20, 8 << 20];
const WIDEST_GAP: u64 = 8 << 10;

/// Bytes that no reader has come to yet.
#[derive(Default)]
struct Ahead {
    planned: AtomicU64,
    fetched: AtomicU64,
}

/// The blocks of a failed read share its error: the first reader takes that, and the others its text.
type Failure = Arc<(Mutex<Option<Error>>, String)>;

/// A range of a file, which is fetched once and lives as long as a reader may want it.
pub(super) struct Block {
    object: Arc<Object>,
    pub(super) bytes: Range<u64>,
    outcome: OnceLock<Result<Bytes, Failure>>,
    ahead: Arc<Ahead>,
    /// Whether it counts in each figure of `ahead`.
    is_planned: AtomicBool,
    is_fetched: AtomicBool,
}

impl Block {
    fn len(&self) -> u64 {
        self.bytes.end - self.bytes.start
    }

    fn stop_counting(&self) {
        let Ahead { planned, fetched } = &*self.ahead;
        for (counts, figure) in [(&self.is_planned, planned), (&self.is_fetched, fetched)] {
            figure.fetch_sub(if counts.swap(false, Relaxed) { self.len() } else { 0 }, Relaxed);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.stop_counting();
    }
}

/// One read: rising blocks of one file.
struct Read {
    blocks: Vec<Weak<Block>>,
    /// Whether a reader waits for it.
    is_urgent: bool,
}

#[derive(Default)]
struct Queue {
    reads: VecDeque<Read>,
    is_closed: bool,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    /// For the threads that fetch, and for the readers.
    has_work: Condvar,
    has_arrived: Condvar,
    ahead: Arc<Ahead>,
    most_ahead: u64,
}

pub(super) struct Fetcher {
    shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    most_threads: usize,
}

impl Fetcher {
    /// Without threads, a reader fetches what it waits for.
    pub(super) fn new(has_threads: bool, most_ahead: u64) -> Self {
        let most_threads = if has_threads { MOST_CALLS } else { 0 };
        Self {
            shared: Arc::new(Shared { most_ahead, ..Shared::default() }),
            threads: Mutex::default(),
            most_threads,
        }
    }

    pub(super) fn most_ahead(&self) -> u64 {
        self.shared.most_ahead
    }

    /// The bytes of the blocks that no reader has come to.
    pub(super) fn planned(&self) -> u64 {
        self.shared.ahead.planned.load(Relaxed)
    }

    /// A block that has to be [sent](Self::send) before it is waited for.
    pub(super) fn block(&self, object: &Arc<Object>, bytes: Range<u64>) -> Arc<Block> {
        self.shared.ahead.planned.fetch_add(bytes.end - bytes.start, Relaxed);
        let (object, ahead) = (Arc::clone(object), Arc::clone(&self.shared.ahead));
        let (outcome, is_planned, is_fetched) = (OnceLock::new(), true.into(), false.into());
        Arc::new(Block { object, bytes, outcome, ahead, is_planned, is_fetched })
    }

    /// Queues new blocks, which come in the order in which they will be needed.
    pub(super) fn send(&self, blocks: Vec<Arc<Block>>) {
        let total: u64 = blocks.iter().map(|it| it.len()).sum();
        let longest = (total / MOST_CALLS as u64).clamp(READ_BYTES[0], READ_BYTES[1]);
        let mut blocks = Vec::from_iter(blocks.iter().enumerate());
        blocks.sort_by_key(|(_, it)| (Arc::as_ptr(&it.object), it.bytes.start));
        // Each read with the turn of its earliest block.
        let mut reads: Vec<(usize, Vec<&Arc<Block>>)> = Vec::new();
        for (turn, block) in blocks {
            let joins = |(_, own): &&mut (_, Vec<&Arc<Block>>)| {
                Arc::ptr_eq(&own[0].object, &block.object)
                    && block.bytes.start <= own[own.len() - 1].bytes.end + WIDEST_GAP
                    && block.bytes.end - own[0].bytes.start <= longest
            };
            match reads.last_mut().filter(joins) {
                Some(read) => (read.0, ()) = (read.0.min(turn), read.1.push(block)),
                None => reads.push((turn, vec![block])),
            }
        }
        reads.sort_by_key(|(turn, _)| *turn);

        let mut threads = self.threads.lock().unwrap_or_else(PoisonError::into_inner);
        for (_, blocks) in reads {
            let blocks = blocks.into_iter().map(Arc::downgrade).collect();
            self.shared.lock().reads.push_back(Read { blocks, is_urgent: false });
            if threads.len() < self.most_threads {
                let shared = Arc::clone(&self.shared);
                let thread = std::thread::Builder::new().name("arrow-device-fetcher".into());
                threads.extend(thread.spawn(move || shared.serve()));
            }
        }
        self.shared.has_work.notify_all();
    }

    /// The block's bytes. It goes before all that nobody waits for.
    pub(super) fn wait(&self, block: &Arc<Block>) -> Result<Bytes> {
        if block.is_planned.load(Relaxed) || block.outcome.get().is_none() {
            let is_alone = self.threads.lock().unwrap_or_else(PoisonError::into_inner).is_empty();
            let mut queue = self.shared.lock();
            block.stop_counting();
            let has_it =
                |read: &Read| read.blocks.iter().any(|it| it.as_ptr() == Arc::as_ptr(block));
            let position =
                block.outcome.get().is_none().then(|| queue.reads.iter().position(has_it));
            match position.flatten().and_then(|it| queue.reads.remove(it)) {
                Some(read) if is_alone => queue = self.shared.fetch(queue, &read),
                Some(read) => queue.reads.push_front(Read { is_urgent: true, ..read }),
                None => {}
            }
            if !queue.reads.is_empty() {
                self.shared.has_work.notify_all();
            }
            drop(self.shared.has_arrived.wait_while(queue, |_| block.outcome.get().is_none()));
        }
        block.outcome.get().expect("it has arrived").clone().map_err(|failure| {
            let original = failure.0.lock().unwrap_or_else(PoisonError::into_inner).take();
            original.unwrap_or_else(|| Error::invalid(failure.1.clone()))
        })
    }
}

impl Drop for Fetcher {
    /// Waits for reads in progress, which may be inside Python code.
    fn drop(&mut self) {
        self.shared.lock().is_closed = true;
        self.shared.has_work.notify_all();
        let threads = self.threads.get_mut().unwrap_or_else(PoisonError::into_inner);
        threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn serve(&self) {
        let has_room = || {
            self.ahead.fetched.load(Relaxed) + READ_BYTES[1].min(self.most_ahead) <= self.most_ahead
        };
        let mut queue = self.lock();
        while !queue.is_closed {
            let may_start = queue.reads.front().is_some_and(|it| it.is_urgent || has_room());
            queue = match may_start.then(|| queue.reads.pop_front()).flatten() {
                Some(read) => self.fetch(queue, &read),
                None => self.has_work.wait(queue).unwrap_or_else(PoisonError::into_inner),
            };
        }
    }

    /// Fetches the blocks that are still wanted, without the lock.
    fn fetch<'a>(&'a self, queue: MutexGuard<'a, Queue>, read: &Read) -> MutexGuard<'a, Queue> {
        let blocks = Vec::from_iter(read.blocks.iter().filter_map(Weak::upgrade));
        let Some((first, end)) = blocks.first().zip(blocks.iter().map(|it| it.bytes.end).max())
        else {
            return queue;
        };
        for block in blocks.iter().filter(|it| it.is_planned.load(Relaxed)) {
            block.is_fetched.store(true, Relaxed);
            self.ahead.fetched.fetch_add(block.len(), Relaxed);
        }
        drop(queue);
        let outcome = first.object.read(first.bytes.start..end).map_err(|error| {
            let text = error.to_string();
            Arc::new((Mutex::new(Some(error)), text))
        });
        for block in &blocks {
            let start = (block.bytes.start - first.bytes.start) as usize;
            // A slice would keep the whole read alive.
            let own = |all: Bytes| match blocks.len() {
                1 => all,
                _ => Bytes::copy_from_slice(&all[start..][..block.len() as usize]),
            };
            _ = block.outcome.set(outcome.clone().map(own));
        }
        drop((outcome, blocks));
        let queue = self.lock();
        self.has_arrived.notify_all();
        queue
    }
}
