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
/// those that are called from a rayon thread.
pub fn set_max_threads(threads: usize) {
    MAX_THREADS.store(threads, Ordering::Relaxed);
}

struct Workers {
    /// A forked child has none of its parent's threads, and notices by this.
    process: u32,
    pool: Option<ThreadPool>,
    /// Those of a forked child. It takes no lock, which a fork could leave locked.
    child: OnceBox<Workers>,
}

/// The helper threads, or `None` if there is one core or they cannot be started.
fn workers() -> Option<&'static ThreadPool> {
    static FIRST: OnceBox<Workers> = OnceBox::new();
    let process = std::process::id();
    let start = || Box::new(Workers { process, pool: start_pool(), child: OnceBox::new() });
    let mut latest = FIRST.get_or_init(start);
    while latest.process != process || latest.child.get().is_some() {
        latest = latest.child.get_or_init(start);
    }
    latest.pool.as_ref()
}

fn cores() -> usize {
    let stated = std::env::var("RAYON_NUM_THREADS").ok().and_then(|text| text.parse().ok());
    stated.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZero::get)
}

/// How many threads may work on one job.
pub(crate) fn max_threads() -> usize {
    NonZero::new(MAX_THREADS.load(Ordering::Relaxed)).map_or(usize::MAX, NonZero::get).min(cores())
}

fn start_pool() -> Option<ThreadPool> {
    let helpers = NonZero::new(cores() - 1)?;
    let builder = ThreadPoolBuilder::new().thread_name(|index| format!("arrow-device-{index}"));
    builder.num_threads(helpers.get()).build().ok()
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
    // A rayon thread would run its own pool's other jobs while it waits, under the caller's locks.
    let shares = threads > 1 && rayon_core::current_thread_index().is_none();
    let Some(pool) = shares.then(workers).flatten() else {
        return task(0..items, part(0..items));
    };

    let helpers = pool.current_num_threads().min(threads - 1);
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
    let work = || {
        while let Some((range, part)) = take() {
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
        for _ in 0..helpers {
            scope.spawn(|_| work());
        }
        work();
    });
    let failure = failure.into_inner().unwrap_or_else(PoisonError::into_inner);
    failure.map_or(Ok(()), |(_, error)| Err(error))
}
