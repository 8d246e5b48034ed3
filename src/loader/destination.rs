//! Where batches are made, and where they go.

use std::sync::Arc;

use super::opened::{Opened, Value};
use crate::column::Selection;
use crate::cuda::{self, Held, Stream};
use crate::device::Device;
use crate::error::Result;
use crate::memory::Allocator;
use crate::memory::cuda::pinned_pool;
use crate::tensor::{CopyPolicy, Options, Tensor};

pub(super) struct Destination {
    device: Device,
    /// For the tensors that are yielded.
    result: Options,
    /// For those that are made on the host, which may be the same.
    assembly: Options,
    /// Dropping pinned memory waits for its upload, so that is put off by one batch.
    uploading: Vec<Tensor>,
    /// Last, so that it outlives the options' hold on the same stream.
    _stream: Option<Held<Stream>>,
}

impl Destination {
    pub(super) fn new(
        device: Device,
        allocator: Arc<dyn Allocator>,
        copy: CopyPolicy,
    ) -> Result<Self> {
        let mut result = Options::new().allocator(allocator);
        let mut assembly = result.clone().copy(copy);
        if let Device::Cuda(ordinal) = device {
            result.stream = Some(cuda::new_stream(ordinal)?);
            assembly = assembly.allocator(pinned_pool(ordinal));
        }
        let _stream = result.stream.clone().map(Into::into);
        Ok(Self { device, result, assembly, uploading: Vec::new(), _stream })
    }

    /// Arrow arrays stay on the host.
    pub(super) fn make(&mut self, opened: &Opened, rows: &Selection<'_>) -> Result<Vec<Value>> {
        let mut values = opened.make(rows, &self.assembly)?;
        if self.device == Device::Cpu {
            return Ok(values);
        }
        let mut sources = Vec::with_capacity(values.len());
        for value in &mut values {
            if let Value::Tensor(tensor) = value {
                let moved = tensor.to_device_with(self.device, &self.result)?;
                sources.push(std::mem::replace(tensor, moved));
            }
        }
        if !self.device.is_host_accessible() {
            self.uploading = sources;
        }
        Ok(values)
    }
}
