//! Moving a whole array to another device, as one allocation.

use std::ops::Range;

use super::DeviceArray;
use super::node::Node;
use crate::device::Device;
use crate::error::{CopyReason, Error, Result};
use crate::kernel::{self, Out, threads};
use crate::layout::checked_size;
use crate::memory::{Block, DeviceBuffer, Request, scope};
use crate::tensor::Options;

/// Each buffer starts on a multiple of this and is padded to one, as Arrow recommends and as kernels
/// that read whole words need.
const PADDING: usize = 64;

impl DeviceArray {
    /// This array if its memory serves `device` already, else a copy there in one allocation.
    ///
    /// From the host, only the rows in view are carried, except for a dictionary's values, a view
    /// type's data and a dense union's children. An upload is one transfer for each 16 MiB, and may
    /// still be running when this returns.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        self.to_device_with(device, &Options::new())
    }

    /// Like [`to_device`](Self::to_device), with the options' copy policy, allocator and stream.
    /// A `dtype` or `fill` is refused, since an array keeps its type and its nulls.
    pub fn to_device_with(&self, device: Device, options: &Options) -> Result<Self> {
        if options.dtype.is_some() || options.fill.is_some() {
            return Err(Error::invalid(
                "an array moves as it is; give the `dtype` or `fill` to `to_tensor`",
            ));
        }
        if !options.copy.decide((!self.device.serves(device)).then_some(CopyReason::Device))? {
            return Ok(self.clone());
        }
        let mut node = if self.device.is_host_accessible() {
            Node::from_data(&self.to_arrow()?.to_data(), true)?
        } else {
            let mut node = self.node.clone();
            node.learn_lengths(self.field.data_type(), options)?;
            node
        };
        let device = node.move_to(self.device, device, options)?;
        Ok(Self { field: self.field.clone(), device, node })
    }
}

impl Node {
    /// Replaces the buffers by copies in one new allocation, and returns the device of that.
    pub(super) fn move_to(
        &mut self,
        from: Device,
        to: Device,
        options: &Options,
    ) -> Result<Device> {
        let mut packing = Packing::default();
        self.for_each_buffer(&mut |buffer| packing.push(buffer.clone()));
        let request = Request::bytes(checked_size(Some(packing.len))?, to)?.aligned(PADDING)?;
        let block = scope::allocate(&request, options.allocator.as_ref(), None)?;
        let whole = if block.is_empty() || (from.is_host_accessible() && to.is_host_accessible()) {
            packing.on_host(block)
        } else {
            packing.transfer(from, block, options)
        }?;
        let mut parts = packing.parts.iter();
        self.for_each_buffer(&mut |buffer| {
            let (start, _) = parts.next().expect("the same buffers are visited");
            *buffer = whole.clone().narrow(*start, buffer.len());
        });
        Ok(whole.device())
    }

    #[cfg(not(feature = "cuda"))]
    fn learn_lengths(&mut self, _: &arrow_schema::DataType, _: &Options) -> Result<()> {
        Ok(())
    }
}

/// Buffers, each with its place in the new allocation.
#[derive(Default)]
struct Packing {
    parts: Vec<(usize, DeviceBuffer)>,
    len: usize,
}

impl Packing {
    fn push(&mut self, buffer: DeviceBuffer) {
        let end = self.len.saturating_add(buffer.len().next_multiple_of(PADDING));
        self.parts.push((std::mem::replace(&mut self.len, end), buffer));
    }

    fn on_host(&self, block: Block) -> Result<DeviceBuffer> {
        if block.is_empty() {
            return block.into_zeroed();
        }
        // SAFETY: `write` writes all of `out`.
        unsafe { block.init(|out| self.write(0, out)) }
    }

    /// Writes all of `out` with the packed bytes from `start` on.
    fn write(&self, start: usize, out: &mut Out) -> Result<()> {
        threads::for_rows(out, out.len(), |range: Range<usize>, mut out| {
            let mut position = start + range.start;
            let first = self.parts.partition_point(|(start, _)| *start <= position) - 1;
            for (start, buffer) in &self.parts[first..] {
                let bytes = buffer.as_slice::<u8>()?;
                let len = (start + bytes.len().next_multiple_of(PADDING) - position).min(out.len());
                let bytes = bytes.get(position - start..).unwrap_or_default();
                let (values, padding) = crate::column::reader::advance(&mut out, len)
                    .split_at_mut(bytes.len().min(len));
                kernel::write(&bytes[..values.len()], values);
                kernel::fill::repeat(&[0], padding);
                position += len;
                if out.is_empty() {
                    break;
                }
            }
            assert!(out.is_empty());
            Ok(())
        })
    }

    #[cfg(not(feature = "cuda"))]
    fn transfer(&self, from: Device, block: Block, _: &Options) -> Result<DeviceBuffer> {
        Err(Error::unreachable_device(if from.is_host_accessible() {
            block.device()
        } else {
            from
        }))
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use arrow_schema::DataType;

    use super::*;
    use crate::device_array::import::set_lengths;
    use crate::device_array::node::child_types;
    use crate::memory::cuda::{CHUNK, Transfer, pinned_pool};

    impl Packing {
        pub(super) fn transfer(
            &self,
            from: Device,
            block: Block,
            options: &Options,
        ) -> Result<DeviceBuffer> {
            let stream = Transfer::stream(from, block.device(), options.stream.as_ref())?;
            let mut transfer = Transfer::new(block, stream);
            if from.is_host_accessible() {
                for start in (0..self.len).step_by(CHUNK) {
                    // SAFETY: `write` writes all of `out`.
                    unsafe {
                        transfer
                            .push_with(CHUNK.min(self.len - start), |out| self.write(start, out))
                    }?;
                }
            } else if let Some(packed) = self.already_packed() {
                transfer.push(&packed)?;
            } else {
                for (_, buffer) in &self.parts {
                    transfer.push(buffer)?;
                    transfer.push_zeros(buffer.len().next_multiple_of(PADDING) - buffer.len())?;
                }
            }
            Ok(transfer.finish())
        }

        /// All the parts as one buffer, if they lie so in one allocation, as after an upload.
        fn already_packed(&self) -> Option<DeviceBuffer> {
            let mut parts = self.parts.iter().filter(|(_, buffer)| !buffer.is_empty());
            let first = &parts.next()?.1;
            let in_place = parts.all(|(start, buffer)| {
                buffer.shares_owner(first) && buffer.ptr() == first.ptr().wrapping_add(*start)
            });
            first.widened(self.len).filter(|_| in_place)
        }
    }

    impl Node {
        /// Fetches the lengths that an import could not read.
        pub(super) fn learn_lengths(
            &mut self,
            data_type: &DataType,
            options: &Options,
        ) -> Result<()> {
            if let Some(lengths) = self.lengths.take() {
                let stream =
                    Transfer::stream(lengths.device(), Device::Cpu, options.stream.as_ref())
                        .or_else(|_| Transfer::stream(lengths.device(), Device::Cpu, None))?;
                let pool = pinned_pool(stream.context().ordinal() as u32);
                let mut transfer = Transfer::new(
                    Block::allocate(&Request::bytes(lengths.len(), Device::CudaPinned)?, pool)?,
                    stream,
                );
                transfer.push_from_anywhere(&lengths)?;
                // SAFETY: these are the lengths that the producer gave for these buffers.
                unsafe { set_lengths(&mut self.buffers[1..], transfer.finish().as_slice()?) }?;
            }
            let mut children = self.children.iter_mut().zip(child_types(data_type));
            children.try_for_each(|(child, data_type)| child.learn_lengths(data_type, options))
        }
    }
}
