//! Moving an array's buffers to and from a backend. Each has a backend buffer of its own, because the C
//! interface has no offset to go with a handle.

use std::collections::HashMap;
use std::sync::Arc;

use super::node::Node;
use super::region::Region;
use crate::device::Device;
use crate::error::Result;
use crate::memory::{AnyBackend, DeviceBuffer, Request};
use crate::tensor::Options;

/// The alignment that Arrow recommends, which suits every type.
const ALIGN: usize = 64;

impl Node {
    /// Replaces every buffer, of the host or of any backend, by a copy on `backend`.
    pub(super) fn upload(&mut self, backend: &Arc<AnyBackend>) -> Result<()> {
        self.copy_each(&|_| true, &|buffer| backend.receive(buffer))
    }

    /// Replaces those `chosen` buffers that a backend holds by copies on the host, which are not validated.
    pub(super) fn download(
        &mut self,
        chosen: &dyn Fn(&Region) -> bool,
        options: &Options,
    ) -> Result<()> {
        self.copy_each(&|region| region.backend().is_some() && chosen(region), &|buffer| {
            let request = Request::bytes(buffer.len(), Device::Cpu)?.aligned(ALIGN)?;
            buffer.download(&request, options.allocator.as_ref())
        })
    }

    /// A buffer that is used several times, as a shared dictionary's are, is copied once.
    fn copy_each(
        &mut self,
        chosen: &dyn Fn(&Region) -> bool,
        copy: &dyn Fn(&DeviceBuffer) -> Result<DeviceBuffer>,
    ) -> Result<()> {
        // Each source is kept, so that no later one can have its place.
        let mut copies: HashMap<_, (DeviceBuffer, Region)> = HashMap::new();
        self.try_for_each_buffer(&mut |region| {
            if !chosen(region) {
                return Ok(());
            }
            let source = region.to_buffer();
            if let Some((_, known)) = copies.get(&source.identity()) {
                *region = known.clone();
            } else {
                *region = copy(&source)?.into();
                copies.insert(source.identity(), (source, region.clone()));
            }
            Ok(())
        })
    }

    /// Plain values of `width` bytes that start inside a backend's buffer, as a slice of all its values.
    pub(super) fn as_slice_of_backend_buffer(&self, width: usize) -> Option<Self> {
        let values = self.buffers.first().filter(|it| it.device().is_opaque() && !it.is_empty())?;
        let (whole, skipped) = values.to_buffer().with_skipped_bytes()?;
        (self.validity.is_none() && skipped > 0 && skipped.is_multiple_of(width)).then(|| Self {
            offset: self.offset + skipped / width,
            ..Self::new(self.len, [whole.into()], Vec::new())
        })
    }
}

/// `buffer`, or a copy if it starts inside a backend's.
pub(super) fn at_handle(buffer: DeviceBuffer) -> Result<DeviceBuffer> {
    match buffer.backend().zip(buffer.with_skipped_bytes()) {
        Some((backend, (_, 1..))) => backend.receive(&buffer),
        _ => Ok(buffer),
    }
}
