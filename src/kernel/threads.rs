//! Sharing large copies among threads.

use std::num::NonZero;
use std::ops::Range;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::Out;
use crate::ptr::SharedPtr;

/// Below this many bytes for each thread, waking one costs more than it saves.
const BYTES_PER_THREAD: usize = 1 << 20;
/// Threads take work in pieces of at least this size, so a late or slow one holds nobody up.
const TASK_BYTES: usize = 1 << 19;

/// 0 means no limit.
static MAX_THREADS: AtomicUsize = AtomicUsize::new(0);

/// Limits how many threads work on one copy, the caller's included, in the whole process.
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
}

/// The helper threads, or `None` if there is one core or they cannot be started.
fn workers() -> Option<&'static ThreadPool> {
    static WORKERS: AtomicPtr<Workers> = AtomicPtr::new(ptr::null_mut());
    let process = std::process::id();
    loop {
        let current = WORKERS.load(Ordering::Acquire);
        // SAFETY: the pointer is null or a box that was published below and is never freed.
        if let Some(workers) = unsafe { current.as_ref() }.filter(|w| w.process == process) {
            return workers.pool.as_ref();
        }
        let fresh = Box::into_raw(Box::new(Workers { process, pool: start_pool() }));
        if WORKERS.compare_exchange(current, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
            // SAFETY: the box was never published.
            drop(unsafe { Box::from_raw(fresh) });
        }
    }
}

fn start_pool() -> Option<ThreadPool> {
    let threads = std::env::var("RAYON_NUM_THREADS")
        .ok()
        .and_then(|text| text.parse::<NonZero<usize>>().ok());
    let threads = threads.or_else(|| std::thread::available_parallelism().ok())?;
    let helpers = NonZero::new(threads.get() - 1)?;
    let builder = ThreadPoolBuilder::new().thread_name(|index| format!("arrow-device-{index}"));
    builder.num_threads(helpers.get()).build().ok()
}

/// Calls `task` on ranges that cover `0..items` once, where an item moves about `item_bytes`.
/// Every range starts at a multiple of `grain`. Of several errors, the earliest range's is returned.
pub(crate) fn for_ranges<E: Send>(
    items: usize,
    item_bytes: usize,
    grain: usize,
    task: &(dyn Fn(Range<usize>) -> Result<(), E> + Sync),
) -> Result<(), E> {
    let mut threads = items.saturating_mul(item_bytes) / BYTES_PER_THREAD;
    threads = threads.min(items.div_ceil(grain));
    if let limit @ 1.. = MAX_THREADS.load(Ordering::Relaxed) {
        threads = threads.min(limit);
    }
    // A rayon thread would run its own pool's other jobs while it waits, under the caller's locks.
    let shares = threads > 1 && rayon_core::current_thread_index().is_none();
    let Some(pool) = shares.then(workers).flatten() else {
        return task(0..items);
    };

    let helpers = pool.current_num_threads().min(threads - 1);
    // Long pieces keep the prefetcher's streams going, and enough of them even out the threads.
    let step =
        TASK_BYTES.div_ceil(item_bytes).max(items / (12 * (helpers + 1))).next_multiple_of(grain);
    let next = AtomicUsize::new(0);
    let failure = Mutex::new(None::<(usize, E)>);
    let work = || {
        while let start = next.fetch_add(step, Ordering::Relaxed)
            && start < items
        {
            if let Err(error) = task(start..items.min(start + step)) {
                // Earlier ranges are taken already and run to their end, so none is missed.
                next.store(items, Ordering::Relaxed);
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

/// [`for_ranges`] over the `rows` equal parts of `out`, giving each task its own rows' bytes.
/// Nothing is called when `out` is empty.
pub(crate) fn for_rows<E: Send>(
    out: &mut Out,
    rows: usize,
    task: impl Fn(Range<usize>, &mut Out) -> Result<(), E> + Sync,
) -> Result<(), E> {
    for_rows_moving(out, rows, 1, task)
}

/// [`for_rows`], where each byte of output is as much work as moving `weight` bytes.
pub(crate) fn for_rows_moving<E: Send>(
    out: &mut Out,
    rows: usize,
    weight: usize,
    task: impl Fn(Range<usize>, &mut Out) -> Result<(), E> + Sync,
) -> Result<(), E> {
    if out.is_empty() {
        return Ok(());
    }
    let row_bytes = out.len() / rows;
    assert_eq!(row_bytes * rows, out.len());
    let base = SharedPtr::new(out.as_mut_ptr().cast());
    // Whole cache lines and whole words of a bitmap, unless rows are too long to care.
    let grain = if row_bytes < 1024 { 64 } else { 1 };
    for_ranges(rows, row_bytes.saturating_mul(weight), grain, &|range| {
        // SAFETY: the ranges are disjoint parts of `0..rows`, so these are disjoint parts of
        // `out`, which is borrowed until every task has ended.
        let part = unsafe {
            let start = base.get().add(range.start * row_bytes);
            std::slice::from_raw_parts_mut(start.cast(), range.len() * row_bytes)
        };
        task(range, part)
    })
}

/// Copies `source` into `out`, which is as long.
pub(crate) fn copy(source: &[u8], out: &mut Out) {
    assert_eq!(source.len(), out.len());
    let Ok(()) = for_rows::<std::convert::Infallible>(out, source.len(), |range, out| {
        super::write(&source[range], out);
        Ok(())
    });
}
