//! Sharing large copies among threads.

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use once_cell::race::OnceBox;
use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// Below this many bytes for each thread, waking one costs more than it saves.
const BYTES_PER_THREAD: usize = 1 << 20;
/// Threads take work in pieces of at least this size, so a late or slow one holds nobody up.
const TASK_BYTES: usize = 1 << 19;

/// 0 means no limit.
static MAX_THREADS: AtomicUsize = AtomicUsize::new(0);

/// Limits how many threads work on one copy, the caller's included, in the whole process. It also
/// limits those that decode a loader's files.
///
/// 1 keeps all work on the caller's thread, and 0 restores the default: one for each core, or
/// `RAYON_NUM_THREADS` if that is set. Copies below 2 MiB never use another thread, and nor do
/// those that are called from a rayon thread. Others use only cores that no other copy is using.
///
/// ```
/// use arrow_device::Tensor;
/// use arrow_device::set_max_threads;
///
/// set_max_threads(1); // a server that already keeps every core busy
/// let matrix = Tensor::from_vec(vec![1_u8; 1 << 22], &[2048, 2048])?;
/// assert!(matrix.permute(&[1, 0])?.contiguous()?.is_contiguous());
/// # set_max_threads(0);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub fn set_max_threads(threads: usize) {
    MAX_THREADS.store(threads, Ordering::Relaxed);
}

struct Workers {
    /// A forked child has none of its parent's threads, and notices by this.
    process: u32,
    cores: usize,
    /// One thread fewer than there are cores, started when one is first wanted.
    pool: OnceBox<Option<ThreadPool>>,
    /// The callers that are in large copies, and the helpers that they have claimed.
    busy: AtomicUsize,
    /// A forked child's own workers. A `OnceBox` takes no lock, which a fork could leave locked.
    child: OnceBox<Workers>,
}

impl Workers {
    fn new(cores: usize) -> Self {
        let (process, busy) = (std::process::id(), AtomicUsize::new(0));
        Self { process, cores, pool: OnceBox::new(), busy, child: OnceBox::new() }
    }

    fn of_process() -> &'static Self {
        static FIRST: OnceBox<Workers> = OnceBox::new();
        let start = || {
            let stated = std::env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.parse().ok());
            let cores = stated.or_else(|| std::thread::available_parallelism().ok());
            Box::new(Self::new(cores.map_or(1, NonZero::get)))
        };
        let (process, mut latest) = (std::process::id(), FIRST.get_or_init(start));
        while latest.process != process || latest.child.get().is_some() {
            latest = latest.child.get_or_init(start);
        }
        latest
    }

    /// `None` if the threads cannot be started.
    fn pool(&self) -> Option<&ThreadPool> {
        let start = || {
            let builder = ThreadPoolBuilder::new().thread_name(|it| format!("arrow-device-{it}"));
            Box::new(builder.num_threads(self.cores - 1).build().ok())
        };
        self.pool.get_or_init(start).as_ref()
    }

    /// Counts a caller, which works whether or not a core is free.
    fn enter(&self) -> Busy<'_> {
        self.busy.fetch_add(1, Ordering::Relaxed);
        Busy(self)
    }

    /// Counts a helper if a core is free. One of the pool's threads is then idle, so the caller never
    /// waits for another's copy.
    fn claim_helper(&self) -> Option<Busy<'_>> {
        let claim = |busy| (busy < self.cores).then_some(busy + 1);
        self.busy.fetch_update(Ordering::Relaxed, Ordering::Relaxed, claim).ok().map(|_| Busy(self))
    }

    fn is_crowded(&self) -> bool {
        self.busy.load(Ordering::Relaxed) > self.cores
    }
}

/// One thread's count among the busy ones.
struct Busy<'a>(&'a Workers);

impl Drop for Busy<'_> {
    fn drop(&mut self) {
        self.0.busy.fetch_sub(1, Ordering::Relaxed);
    }
}

/// What has been set, however many cores there are.
pub(crate) fn thread_limit() -> usize {
    NonZero::new(MAX_THREADS.load(Ordering::Relaxed)).map_or(usize::MAX, NonZero::get)
}

/// How many threads may work on one job.
pub(crate) fn max_threads() -> usize {
    thread_limit().min(Workers::of_process().cores)
}

/// Calls `task` on ranges that cover `0..items` once, where an item moves about `item_bytes`.
/// Every range starts at a multiple of `grain`. Of several errors, the earliest range's is returned.
pub(super) fn for_ranges<E: Send>(
    items: usize,
    item_bytes: usize,
    grain: usize,
    task: &(dyn Fn(Range<usize>) -> Result<(), E> + Sync),
) -> Result<(), E> {
    for_parts(items, item_bytes, grain, &mut |_| (), &|range, ()| task(range))
}

/// [`for_ranges`], where each task also gets its own part of the output. `part` makes those, for one
/// range after the other.
pub(super) fn for_parts<P, E: Send>(
    items: usize,
    item_bytes: usize,
    grain: usize,
    part: &mut (dyn FnMut(Range<usize>) -> P + Send),
    task: &(dyn Fn(Range<usize>, P) -> Result<(), E> + Sync),
) -> Result<(), E> {
    let mut threads = items.saturating_mul(item_bytes) / BYTES_PER_THREAD;
    threads = threads.min(items.div_ceil(grain));
    if let limit @ 1.. = MAX_THREADS.load(Ordering::Relaxed) {
        threads = threads.min(limit);
    }
    if threads < 2 {
        return task(0..items, part(0..items));
    }
    share(Workers::of_process(), threads, [items, item_bytes, grain], part, task)
}

/// [`for_parts`] on the caller's thread, and on helpers up to `threads` in all, as far as they have a free core.
fn share<P, E: Send>(
    workers: &Workers,
    threads: usize,
    [items, item_bytes, grain]: [usize; 3],
    part: &mut (dyn FnMut(Range<usize>) -> P + Send),
    task: &(dyn Fn(Range<usize>, P) -> Result<(), E> + Sync),
) -> Result<(), E> {
    let _caller = workers.enter();
    // A rayon thread would run its own pool's other jobs while it waits, under the caller's locks.
    let wanted = if rayon_core::current_thread_index().is_none() { threads - 1 } else { 0 };
    let claims: Vec<Busy<'_>> = (0..wanted).map_while(|_| workers.claim_helper()).collect();
    let (helpers, Some(pool)) = (claims.len(), claims.first().and_then(|_| workers.pool())) else {
        return task(0..items, part(0..items));
    };

    // Long pieces keep the prefetcher's streams going, and enough of them even out the threads.
    let step =
        TASK_BYTES.div_ceil(item_bytes).max(items / (12 * (helpers + 1))).next_multiple_of(grain);
    let next = Mutex::new((0_usize, part));
    let take = || {
        let (next, part) = &mut *next.lock().unwrap_or_else(PoisonError::into_inner);
        let range = *next..items.min(next.saturating_add(step));
        *next = range.end;
        (!range.is_empty()).then(|| (range.clone(), part(range)))
    };
    let failure = Mutex::new(None::<(usize, E)>);
    // A helper gives its core up to a caller that has come since.
    let work = |is_helper: bool| {
        while let Some((range, part)) = (!is_helper || !workers.is_crowded()).then(take).flatten() {
            let start = range.start;
            if let Err(error) = task(range, part) {
                // Earlier ranges are taken already and run to their end, so none is missed.
                next.lock().unwrap_or_else(PoisonError::into_inner).0 = items;
                let mut failure = failure.lock().unwrap_or_else(PoisonError::into_inner);
                if failure.as_ref().is_none_or(|&(earliest, _)| start < earliest) {
                    *failure = Some((start, error));
                }
            }
        }
    };
    pool.in_place_scope(|scope| {
        for claim in claims {
            scope.spawn(|_| {
                work(true);
                drop(claim);
            });
        }
        work(false);
    });
    let failure = failure.into_inner().unwrap_or_else(PoisonError::into_inner);
    failure.map_or(Ok(()), |(_, error)| Err(error))
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;
    use std::sync::{Barrier, RwLock};
    use std::thread;

    use super::*;

    fn copy(workers: &Workers, task: impl Fn(Range<usize>) + Sync) {
        let task = |range, ()| {
            task(range);
            Ok::<_, ()>(())
        };
        share(workers, 8, [100, TASK_BYTES, 1], &mut |_| (), &task).unwrap();
    }

    #[test]
    fn a_copy_neither_waits_for_the_helpers_of_another_nor_adds_to_them() {
        let (workers, gate, (entered, entries)) = (Workers::new(3), RwLock::new(()), channel());
        let closed = gate.write().unwrap();
        thread::scope(|scope| {
            scope.spawn(|| copy(&workers, |_| drop((entered.send(()), gate.read()))));
            (0..3).for_each(|_| entries.recv().unwrap());
            let caller = thread::current().id();
            copy(&workers, |range| assert_eq!((range, thread::current().id()), (0..100, caller)));
            drop(closed);
        });
        assert_eq!(workers.busy.load(Ordering::Relaxed), 0);
    }

    #[test]
    fn a_helper_leaves_when_another_caller_needs_its_core() {
        let (workers, both, pieces) = (Workers::new(2), Barrier::new(2), Mutex::new(Vec::new()));
        let (caller, other) = (thread::current().id(), Mutex::new(None));
        copy(&workers, |range| {
            let is_first = {
                let mut pieces = pieces.lock().unwrap();
                pieces.push((thread::current().id(), range.len()));
                pieces.len() <= 2
            };
            if is_first && both.wait().is_leader() {
                *other.lock().unwrap() = Some(workers.enter());
            }
            if is_first {
                both.wait();
            }
            // The helper is still counted until it has seen the crowd.
            while thread::current().id() == caller && workers.is_crowded() {
                thread::yield_now();
            }
        });
        let pieces = pieces.into_inner().unwrap();
        assert_eq!(pieces.iter().filter(|(thread, _)| *thread != caller).count(), 1);
        assert_eq!(pieces.iter().map(|(_, len)| len).sum::<usize>(), 100);
    }
}
