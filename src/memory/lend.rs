//! `Vec`s that come home by themselves, when the last holder of their memory drops it.

use std::alloc::{Layout, handle_alloc_error};
use std::fmt;
use std::sync::Arc;

use arrow_array::{Array, RecordBatch};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use bytemuck::{NoUninit, Pod};

use super::DeviceBuffer;
use super::backing::{Backing, Hooked};
use super::fork::Lock;
use super::heap::Heap;
use super::ledger::{Ledger, PoolStats, size_class};

impl DeviceBuffer {
    /// Like [`from_vec`](Self::from_vec), and gives the `Vec` to `home` when the last holder of the memory
    /// drops it: once, on that holder's thread, be it an Arrow array, a `Bytes`, a C array or a DLPack tensor.
    ///
    /// If [`into_vec`](Self::into_vec) or a similar call takes the memory first, `home` is dropped without
    /// a call. A panic in it is reported and goes no further.
    ///
    /// ```
    /// use std::sync::mpsc::channel;
    /// use arrow_device::DeviceBuffer;
    ///
    /// let (sender, returned) = channel();
    /// let buffer = DeviceBuffer::from_vec_with(vec![1, 2], move |values| _ = sender.send(values));
    /// let arrow = buffer.into_arrow()?;
    /// std::thread::spawn(move || drop(arrow));
    /// assert_eq!(returned.recv(), Ok(vec![1, 2]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn from_vec_with<T: Pod + Send + Sync>(
        values: Vec<T>,
        home: impl FnOnce(Vec<T>) + Send + 'static,
    ) -> Self {
        const { assert!(size_of::<T>() != 0, "elements cannot be zero-sized") };
        let (len, mut buffer) = (values.len(), Self::from_vec(values));
        // SAFETY: this is the `Vec`'s own block. A buffer's bytes stay initialised, and any bytes are a `T`.
        let restore = move |heap: Heap| unsafe { heap.into_vec(len) };
        buffer.lend(|_| move |heap: Option<Heap>| _ = heap.map(restore).map(home));
        buffer
    }

    /// Has the memory go to a hook, if this is the only holder of a plain `Vec`. `hook` makes that from the
    /// capacity in bytes. It gets `None` if the `Vec` has been handed back instead.
    fn lend<F: FnOnce(Option<Heap>) + Send + 'static>(&mut self, hook: impl FnOnce(usize) -> F) {
        if let Ok(owner) = self.owner.get_mut()
            && let Backing::Vec(heap) = &owner.backing
        {
            let hook = hook(heap.layout.size());
            let inner = std::mem::take(&mut owner.backing);
            owner.backing = Backing::Lent(Hooked::new(inner, |mut inner| hook(inner.take_heap())));
        }
    }
}

/// An idle `Vec` serves requests down to this fraction of its capacity, so that one which has grown is reused.
const MOST_SPARE: usize = 8;

/// Keeps the memory of `Vec`s that Arrow is done with, for the next batch. Clones share one pool.
///
/// The cap bounds the bytes that lie idle. Past it, the `Vec`s that have waited longest are freed. A lent
/// `Vec` that outlives the pool is freed as usual.
///
/// ```
/// use arrow_device::VecPool;
///
/// let pool = VecPool::new(64 << 20);
/// for _ in 0..3 {
///     let mut values: Vec<f32> = pool.vec(1024);
///     values.resize(1024, 0.5);
///     let arrow = pool.lend(values).into_arrow()?;
///     drop(arrow); // anywhere, on any thread
/// }
/// assert_eq!((pool.stats().misses, pool.stats().hits), (1, 2));
/// pool.trim(0);
/// assert_eq!(pool.stats().idle_bytes, 0);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone)]
pub struct VecPool(Arc<Lock<Ledger<Heap>>>);

impl VecPool {
    /// A pool that keeps at most `cap` idle bytes.
    pub fn new(cap: usize) -> Self {
        Self(Arc::new(Lock::new(Ledger::new(cap))))
    }

    /// An empty `Vec` with at least this capacity. It reuses the smallest idle memory that has `T`'s
    /// alignment and is not far larger (about eight times, or 512 bytes), so ask for about as much as you will fill.
    ///
    /// # Panics
    /// Where [`Vec::with_capacity`] does.
    pub fn vec<T>(&self, capacity: usize) -> Vec<T> {
        let layout = |capacity| Layout::array::<T>(capacity).expect("capacity overflow");
        let size = layout(capacity).size();
        if size == 0 {
            return Vec::new();
        }
        let suits = |heap: &Heap| {
            heap.layout.align() == align_of::<T>()
                && heap.layout.size().is_multiple_of(size_of::<T>())
        };
        let idle = self.0.with(|ledger| {
            let idle = ledger.take(size..=size_class(size).saturating_mul(MOST_SPARE), suits);
            ledger.stats.misses += u64::from(idle.is_none());
            idle.ok_or(ledger.rounded(size))
        });
        let heap = idle.unwrap_or_else(|size| {
            let layout = layout(size.div_ceil(size_of::<T>()));
            Heap::allocate(layout, false).unwrap_or_else(|| handle_alloc_error(layout))
        });
        // SAFETY: either block has the layout of a whole number of `T`s, which are not zero-sized.
        unsafe { heap.into_vec(0) }
    }

    /// A buffer whose `Vec` returns to the pool when the last holder drops it. Any `Vec` will do, and
    /// [`DeviceBuffer::into_vec`] can still take it. [`ArrowOptions::lend`](crate::ArrowOptions::lend) does
    /// this for a whole batch.
    pub fn lend<T: NoUninit + Send + Sync>(&self, values: Vec<T>) -> DeviceBuffer {
        let mut buffer = DeviceBuffer::from_vec(values);
        self.adopt(&mut buffer);
        buffer
    }

    /// Has the buffer's memory return to the pool, if this is the only holder of a plain `Vec`.
    pub(crate) fn adopt(&self, buffer: &mut DeviceBuffer) {
        buffer.lend(|size| {
            self.0.with(|ledger| ledger.stats.used_bytes += size);
            // Weak, so that dropping the pool frees its idle memory while other `Vec`s are still lent.
            let pool = Arc::downgrade(&self.0);
            move |heap| _ = pool.upgrade().map(|pool| Self(pool).keep(heap, size))
        });
    }

    /// Makes `heap` idle, and counts `lent` bytes as returned.
    fn keep(&self, heap: Option<Heap>, lent: usize) {
        drop(self.0.with(|ledger| {
            ledger.stats.used_bytes -= lent;
            heap.filter(|heap| heap.layout.size() > 0)
                .map(|heap| ledger.put(heap.layout.size(), heap))
        }));
    }

    /// Drops a batch of any column types, and keeps each buffer that has no other holder and that a `Vec`
    /// could own. That includes the results of many of Arrow's kernels.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::VecPool;
    /// use arrow_device::arrow_array::{ArrayRef, Int64Array, RecordBatch};
    ///
    /// let ids: ArrayRef = Arc::new(Int64Array::from(vec![7; 100]));
    /// let pool = VecPool::new(1 << 20);
    /// pool.reclaim(RecordBatch::try_from_iter([("id", ids)])?);
    /// assert_eq!(pool.stats().idle_bytes, 800);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn reclaim(&self, batch: RecordBatch) {
        fn list(data: &ArrayData, all: &mut Vec<DeviceBuffer>) {
            let buffers =
                data.nulls().map(|nulls| nulls.buffer()).into_iter().chain(data.buffers());
            all.extend(buffers.map(Buffer::clone).map(DeviceBuffer::from));
            data.child_data().iter().for_each(|child| list(child, all));
        }
        // An array of the C interface holds all its buffers, so each finds its owner before any is taken.
        let mut buffers = Vec::new();
        batch.columns().iter().for_each(|column| list(&column.to_data(), &mut buffers));
        drop(batch);
        // Borrowed memory goes first, since it may be what holds the rest.
        buffers.sort_by_key(|buffer| buffer.owner.is_exclusive());
        buffers.into_iter().for_each(|buffer| self.keep(buffer.into_heap(), 0));
    }

    /// The present figures. `used_bytes` counts the `Vec`s that are lent.
    pub fn stats(&self) -> PoolStats {
        self.0.with(|ledger| ledger.stats)
    }

    /// Frees idle memory, oldest first, until at most `bytes` remain. `trim(0)` frees it all.
    pub fn trim(&self, bytes: usize) {
        drop(self.0.with(|ledger| ledger.evict(bytes)));
    }
}

impl fmt::Debug for VecPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (cap, stats) = self.0.with(|ledger| (ledger.cap, ledger.stats));
        f.debug_struct("VecPool").field("cap", &cap).field("stats", &stats).finish()
    }
}
