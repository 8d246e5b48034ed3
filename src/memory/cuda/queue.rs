//! The one way in which work that uses buffers is queued on a device.

use std::slice::from_ref;
use std::sync::Arc;

use crate::cuda::{self, Fence, Stream};
use crate::device::Device;
use crate::error::Result;
use crate::memory::DeviceBuffer;

/// The buffers of some work, all of which are CUDA's.
#[derive(Clone, Copy, Default)]
pub(super) struct Uses<'a> {
    pub(super) reads: &'a [DeviceBuffer],
    /// New memory, which nothing has used but earlier work on the same stream, and its previous holder.
    pub(super) fills: &'a [DeviceBuffer],
    /// Memory that other work may still be reading or writing.
    pub(super) overwrites: &'a [DeviceBuffer],
}

impl<'a> Uses<'a> {
    pub(super) fn copy(source: &'a DeviceBuffer, target: &'a DeviceBuffer) -> Self {
        Self { reads: from_ref(source), fills: from_ref(target), overwrites: &[] }
    }
}

/// Queues `work` after whatever its buffers have to wait for, and enters it in their fences. None of
/// them is then freed, reused or written by the host before it has run.
///
/// Another library that holds a buffer knows nothing of fences. So the work also takes its turn on the
/// default stream, or for host memory ends before this returns.
pub(super) fn queue(
    stream: &Stream,
    uses: Uses<'_>,
    work: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let foreign = uses.reads.iter().chain(uses.overwrites).find(|buffer| buffer.is_foreign());
    let foreign = foreign.map(DeviceBuffer::device);
    let theirs = foreign.map_or(Ok(None), cuda::legacy_stream)?;
    if let Some(theirs) = &theirs {
        cuda::enqueue(theirs, || Ok(()))?.precede(stream)?;
    }
    // The chunks of an import share one event.
    let mut writes: Vec<_> = fences(uses.reads).flat_map(Fence::writes).collect();
    writes.extend(fences(uses.fills).filter_map(Fence::earlier_use));
    writes.sort_unstable_by_key(Arc::as_ptr);
    writes.dedup_by_key(|event| Arc::as_ptr(event));
    writes.iter().try_for_each(|event| event.precede(stream))?;
    fences(uses.overwrites).try_for_each(|fence| fence.order_before(stream, true))?;
    // No event tells when failed work ends, so its buffers have to outlast the whole context.
    let used = [uses.reads, uses.fills, uses.overwrites].into_iter().flat_map(fences);
    let done = cuda::enqueue(stream, work).inspect_err(|_| used.for_each(Fence::mark_exported))?;
    fences(uses.reads).for_each(|fence| fence.add_read(&done));
    fences(uses.fills).chain(fences(uses.overwrites)).for_each(|fence| fence.add_write(&done));
    match (foreign, theirs) {
        (Some(Device::Cuda(_)), Some(theirs)) => done.precede(&theirs),
        (Some(_), _) => done.synchronize(),
        (None, _) => Ok(()),
    }
}

fn fences(buffers: &[DeviceBuffer]) -> impl Iterator<Item = &Fence> {
    buffers.iter().map(|buffer| buffer.fence().expect("CUDA's memory has a fence"))
}
