//! Where batches are made, and where they go.

use std::sync::Arc;

use crate::column::Selection;
use crate::cuda;
use crate::device::Device;
use crate::error::Result;
use crate::loader::options::LoaderOptions;
use crate::loader::window::opened::{BatchValue, Opened};
use crate::memory::cuda::{Purpose, own_pool};
use crate::memory::deferred::Limit;
use crate::memory::{Allocator, Pool, Room};
use crate::tensor::{CopyPolicy, Options};

/// The batches that may have been dropped and still be in use on a GPU. Making another waits for the
/// oldest, so the host cannot run ahead without bound, and the GPU still has later steps to work on.
const DROPPED: usize = 4;

/// The pools that a loader's batches come from, with room for all that it has in flight.
pub(in crate::loader) struct Pools {
    results: Room,
    /// Where the batches for a GPU are made.
    pinned: Option<Room>,
}

impl Pools {
    pub(in crate::loader) fn new(results: Arc<Pool>, device: Device) -> Arc<Self> {
        let pinned = if let Device::Cuda(ordinal) = device {
            Some(own_pool(ordinal, Purpose::Batches))
        } else {
            None
        };
        Arc::new(Self { results: Room::new(results), pinned: pinned.map(Room::new) })
    }

    fn rooms(&self) -> impl Iterator<Item = &Room> {
        std::iter::once(&self.results).chain(&self.pinned)
    }
}

#[derive(Clone)]
pub(in crate::loader) struct Destination {
    device: Device,
    /// For the tensors that are yielded.
    result: Options,
    /// For those that are made on the host, which may be the same.
    assembly: Options,
    pools: Arc<Pools>,
    /// The most batches that are in use at once: prefetched, being made, held, and dropped.
    in_flight: usize,
    /// The tensors of the last batch.
    tensors: usize,
}

impl Destination {
    /// Without an `allocator`, the pools serve.
    pub(in crate::loader) fn new(
        options: &LoaderOptions,
        allocator: Option<Arc<dyn Allocator>>,
        pools: Arc<Pools>,
    ) -> Result<Self> {
        let copy = if options.writable { CopyPolicy::Always } else { CopyPolicy::IfNeeded };
        let mut result =
            Options::new().allocator(allocator.unwrap_or_else(|| pools.results.pool().clone()));
        let mut assembly = result.clone().copy(copy);
        if let (Device::Cuda(ordinal), Some(pinned)) = (options.device, &pools.pinned) {
            result.stream = Some(cuda::prefetch_stream(ordinal)?);
            assembly = assembly.allocator(pinned.pool().clone());
        }
        if options.device.is_opaque() {
            // The upload is the copy that makes a batch writable.
            (result.backend, assembly.copy) = (options.backend.clone(), CopyPolicy::IfNeeded);
        }
        let in_flight = options.prefetch.saturating_add(DROPPED + 5);
        Ok(Self { device: options.device, result, assembly, pools, in_flight, tensors: 0 })
    }

    /// The loader's own pool, if batches are made there and stay there. Any other memory is asked for batch by batch.
    pub(in crate::loader) fn own_pool(&self) -> Option<Arc<dyn Allocator>> {
        let own: Arc<dyn Allocator> = self.pools.results.pool().clone();
        let is_used = self.result.allocator.as_ref().is_some_and(|it| Arc::ptr_eq(it, &own));
        (is_used && self.device == Device::Cpu).then_some(own)
    }

    /// Prepares a thread that does nothing but make batches.
    pub(in crate::loader) fn adopt_thread(&self) {
        if !matches!(self.device, Device::Cpu | Device::Other(_)) {
            cuda::ignore_other_threads_captures();
        }
    }

    /// Arrow arrays stay on the host.
    pub(in crate::loader) fn make(
        &mut self,
        opened: &Opened,
        rows: &Selection<'_>,
    ) -> Result<Vec<BatchValue>> {
        if self.device == Device::Cpu {
            return opened.make(rows, &self.assembly);
        }
        if self.tensors > 0 {
            let limit = Limit { bytes: usize::MAX, blocks: DROPPED * self.tensors };
            self.pools.rooms().for_each(|room| _ = room.pool().wait_until_within(limit));
        }
        let mut values = opened.make(rows, &self.assembly)?;
        let tensors = values
            .iter_mut()
            .filter_map(|value| if let BatchValue::Tensor(it) = value { Some(it) } else { None });
        let tensors: Vec<_> = tensors.collect();
        // A pool rounds each size up by at most an eighth.
        let bytes: usize = tensors.iter().map(|it| it.len() * it.dtype().size() / 8 * 9).sum();
        self.pools.rooms().for_each(|room| room.grow_to(bytes.saturating_mul(self.in_flight)));
        self.tensors = tensors.len();
        for tensor in tensors {
            *tensor = tensor.to_device_with(self.device, &self.result)?;
        }
        Ok(values)
    }
}
