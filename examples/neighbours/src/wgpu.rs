//! Any GPU that wgpu drives, as a `Backend`.

use std::sync::mpsc::channel;

use arrow_device::{Backend, Device, Error};
use wgpu::{Buffer, BufferDescriptor, BufferUsages as Usage, ErrorFilter, MapMode, PollType};

pub struct Gpu {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
}

fn failed(error: impl ToString) -> Error {
    Error::External(error.to_string().into())
}

impl Gpu {
    /// Returns the errors of `work`, on which wgpu would panic.
    fn checked<T>(&self, work: impl FnOnce() -> T) -> Result<T, Error> {
        let outer = self.device.push_error_scope(ErrorFilter::Validation);
        let inner = self.device.push_error_scope(ErrorFilter::OutOfMemory);
        let value = work();
        let errors = [inner, outer].map(|scope| pollster::block_on(scope.pop()));
        errors.into_iter().flatten().next().map_or(Ok(value), |error| Err(failed(error)))
    }

    fn buffer(&self, size: usize, usage: Usage) -> Result<Buffer, Error> {
        let size = size as u64;
        let descriptor = BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.checked(|| self.device.create_buffer(&descriptor))
    }
}

impl Backend for Gpu {
    type Buffer = Buffer;

    fn device(&self) -> Device {
        "webgpu".parse().expect("the name is known")
    }

    fn allocate(&self, size: usize) -> Result<Buffer, Error> {
        self.buffer(size, Usage::STORAGE | Usage::COPY_SRC | Usage::COPY_DST)
    }

    fn upload(&self, source: &[u8], target: &mut Buffer, offset: usize) -> Result<(), Error> {
        self.checked(|| {
            self.queue.write_buffer(target, offset as u64, source);
            self.queue.submit([]); // or its staging memory would wait for the next submission
        })
    }

    fn download(&self, source: &Buffer, offset: usize, target: &mut [u8]) -> Result<(), Error> {
        let mut staging = self.buffer(target.len(), Usage::MAP_READ | Usage::COPY_DST)?;
        self.copy(source, offset, &mut staging, target.len())?;
        let (sender, mapped) = channel();
        staging.map_async(MapMode::Read, .., move |outcome| _ = sender.send(outcome));
        self.device.poll(PollType::wait_indefinitely()).map_err(failed)?;
        mapped.recv().map_err(failed)?.map_err(failed)?;
        target.copy_from_slice(&staging.get_mapped_range(..).map_err(failed)?);
        Ok(())
    }

    fn copy(
        &self,
        source: &Buffer,
        offset: usize,
        target: &mut Buffer,
        len: usize,
    ) -> Result<(), Error> {
        self.checked(|| {
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(source, offset as u64, target, 0, len as u64);
            self.queue.submit([encoder.finish()]);
        })
    }
}
