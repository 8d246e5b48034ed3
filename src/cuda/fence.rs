//! The device work that is pending on one allocation.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cudarc::driver::{CudaContext, CudaStream as Stream};

use super::context::{Held, beside_captures, other_users, synchronize_users};
use super::driver::can_follow_contexts;
use super::event::{Event, enqueue};
use super::status::retry_once;
use crate::device::Device;
use crate::error::Result;

/// A fence with nothing pending never calls the driver. No lock is held while the host waits.
#[derive(Debug)]
pub(crate) struct Fence(Box<Inner>);

/// Boxed, so that host memory's owners stay small.
#[derive(Debug)]
struct Inner {
    device: Device,
    /// Where it is not the device's primary one.
    context: Option<Held<CudaContext>>,
    state: Mutex<FenceState>,
    /// The end of the work of the memory's previous holder, which even its first write has to follow.
    earlier_use: OnceLock<Arc<Event>>,
    owners_stream: OnceLock<CurrentStream>,
}

/// Asks the library that holds the memory for this thread's stream.
struct CurrentStream(Box<dyn Fn() -> Option<Arc<Stream>> + Send + Sync>);

impl fmt::Debug for CurrentStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("CurrentStream")
    }
}

#[derive(Debug, Default)]
struct FenceState {
    /// The memory is ready when all of these are done.
    writes: Vec<Arc<Event>>,
    /// Every one is kept, since readers on different streams finish in any order.
    reads: Vec<Arc<Event>>,
    /// Whether streams that we cannot see may be using the memory.
    exported: bool,
}

impl Fence {
    /// `None` for memory that CUDA does not manage.
    #[inline]
    pub(crate) fn new(device: Device) -> Option<Self> {
        Self::in_context(device, None)
    }

    #[inline]
    pub(crate) fn in_context(device: Device, context: Option<Arc<CudaContext>>) -> Option<Self> {
        let managed = matches!(device, Device::Cuda(_) | Device::CudaPinned | Device::CudaManaged);
        managed.then(|| {
            Self(Box::new(Inner {
                device,
                context: context.map(Held::from),
                state: Mutex::default(),
                earlier_use: OnceLock::new(),
                owners_stream: OnceLock::new(),
            }))
        })
    }

    fn state(&self) -> MutexGuard<'_, FenceState> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn add_write(&self, event: &Arc<Event>) {
        add(&mut self.state().writes, event);
    }

    pub(crate) fn add_read(&self, event: &Arc<Event>) {
        add(&mut self.state().reads, event);
    }

    pub(crate) fn follow_earlier_use(&self, event: &Arc<Event>) {
        self.add_write(self.0.earlier_use.get_or_init(|| Arc::clone(event)));
    }

    pub(crate) fn earlier_use(&self) -> Option<Arc<Event>> {
        self.0.earlier_use.get().cloned()
    }

    #[cfg(feature = "python")]
    pub(crate) fn set_owners_stream(
        &self,
        current: impl Fn() -> Option<Arc<Stream>> + Send + Sync + 'static,
    ) {
        _ = self.0.owners_stream.set(CurrentStream(Box::new(current)));
    }

    pub(crate) fn owners_stream(&self) -> Option<Arc<Stream>> {
        self.0.owners_stream.get()?.0()
    }

    pub(crate) fn mark_exported(&self) {
        self.state().exported = true;
    }

    /// Whether our kernels can reach the memory, since they run in its device's primary context.
    pub(crate) fn suits_kernels(&self) -> bool {
        self.0.context.as_ref().is_none_or(|context| context.is_primary())
    }

    pub(crate) fn is_exported(&self) -> bool {
        self.state().exported
    }

    /// The events that a reader has to wait for.
    pub(crate) fn writes(&self) -> Vec<Arc<Event>> {
        self.state().writes.clone()
    }

    /// The events that a writer has to wait for.
    fn accesses(&self) -> Vec<Arc<Event>> {
        let state = self.state();
        state.writes.iter().chain(&state.reads).cloned().collect()
    }

    fn pending(&self, writing: bool) -> Vec<Arc<Event>> {
        if writing { self.accesses() } else { self.writes() }
    }

    #[cfg(feature = "python")]
    pub(crate) fn has_events(&self) -> bool {
        let state = self.state();
        !state.writes.is_empty() || !state.reads.is_empty()
    }

    /// Makes later work on `stream` wait until it may read the memory, or also write it.
    pub(crate) fn order_before(&self, stream: &Stream, writing: bool) -> Result<()> {
        self.pending(writing).iter().try_for_each(|event| event.precede(stream))
    }

    /// Counts the work that is now queued on `stream` as writing the memory.
    pub(crate) fn order_after(&self, stream: &Stream) -> Result<()> {
        enqueue(stream, || Ok(())).map(|done| self.add_write(&done))
    }

    /// Counts all work that is now queued on the memory's devices as writing it, for a producer whose
    /// stream is unknown. With an older driver, this waits for that work.
    #[cfg(feature = "python")]
    pub(crate) fn order_after_all_streams(&self) -> Result<()> {
        match self.after_all_streams()? {
            Some(events) => events.iter().for_each(|event| self.add_write(event)),
            None => synchronize_users(self.0.device, self.0.context.as_deref())?,
        }
        Ok(())
    }

    fn after_all_streams(&self) -> Result<Option<Vec<Arc<Event>>>> {
        if self.0.context.is_some() {
            return Ok(None);
        }
        other_users(self.0.device, false)?.iter().map(Event::after_context).collect()
    }

    /// Whether [`last_uses`](Self::last_uses) can tell.
    pub(crate) fn can_defer(&self) -> bool {
        !self.is_exported() || (self.0.context.is_none() && can_follow_contexts())
    }

    /// Whether nothing is known to use the memory. Asking leaves a capture valid.
    pub(crate) fn is_idle(&self) -> bool {
        let events = self.accesses();
        !self.is_exported()
            && (events.is_empty()
                || beside_captures(|| events.iter().all(|it| it.is_done())) == Some(true))
    }

    /// The events after which nothing uses the memory. Only its last holder may ask. For exported memory, asking
    /// invalidates any capture of a graph.
    pub(crate) fn last_uses(&self) -> Option<Vec<Arc<Event>>> {
        let mut events = self.accesses();
        if self.is_exported() {
            events.extend(self.after_all_streams().ok()??);
        }
        Some(events)
    }

    /// Whether [`wait_until_unused`](Self::wait_until_unused) might block.
    pub(crate) fn may_be_in_use(&self) -> bool {
        self.is_exported() || !self.accesses().is_empty()
    }

    /// Blocks until the memory may be read, or also written, as far as our own work goes.
    pub(crate) fn wait(&self, writing: bool) -> Result<()> {
        for event in self.pending(writing) {
            event.synchronize()?;
            let mut state = self.state();
            state.writes.retain(|other| !Arc::ptr_eq(other, &event));
            state.reads.retain(|other| !Arc::ptr_eq(other, &event));
        }
        Ok(())
    }

    /// Blocks until nothing uses the memory. Only its last or only holder may ask.
    pub(crate) fn wait_until_unused(&self) -> Result<()> {
        self.wait(true)?;
        if !self.is_exported() {
            return Ok(());
        }
        synchronize_users(self.0.device, self.0.context.as_deref())?;
        self.state().exported = false;
        Ok(())
    }

    /// Blocks until nothing uses the memory, for a drop. After false, the memory must not be freed.
    pub(crate) fn wait_before_free(&self) -> bool {
        retry_once(|| self.wait_until_unused())
    }
}

/// Forgets finished events now and then, so that memory which is used often keeps few.
fn add(events: &mut Vec<Arc<Event>>, event: &Arc<Event>) {
    if events.last().is_some_and(|last| Arc::ptr_eq(last, event)) {
        return;
    }
    if events.len() >= 8 && events.len().is_power_of_two() {
        events.retain(|event| !event.is_done());
    }
    events.push(Arc::clone(event));
}
