//! Moving an array's buffers to another device, as one allocation.

use std::collections::HashMap;

use super::DeviceArray;
use super::import::learn_lengths;
use super::node::Node;
use super::region::Region;
use crate::device::Device;
use crate::error::{CopyReason, Error, Result};
use crate::kernel::Out;
use crate::layout::checked_size;
use crate::memory::cuda::{CHUNK, Transfer};
use crate::memory::{Block, DeviceBuffer, Request, scope};
use crate::tensor::Options;

/// Each buffer starts on a multiple of this and is padded to one, as Arrow recommends and as kernels
/// that read whole words need.
const PADDING: usize = 64;

type RegionFilter<'a> = &'a dyn Fn(&Region) -> bool;

impl DeviceArray {
    /// This array if its memory serves `device` already, else a copy there in one allocation.
    ///
    /// From the host, only the rows in view are carried, except for a dictionary's values, a view
    /// type's data and a dense union's children. An upload is one transfer for each 16 MiB, and may
    /// still be running when this returns. On a [`Backend`](crate::Backend), each buffer is one of
    /// its own, and what comes back from there is validated.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{ArrayRef, StringArray};
    /// use arrow_device::arrow_schema::{DataType, Field};
    /// use arrow_device::{Device, DeviceArray};
    ///
    /// let names: ArrayRef = Arc::new(StringArray::from(vec!["a", "b"]));
    /// let array = DeviceArray::from_arrow(Field::new("name", DataType::Utf8, false), names.clone())?;
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// assert_eq!(&array.to_device(device)?.to_device(Device::Cpu)?.to_arrow()?, &names);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Tensor::to_device`](crate::Tensor::to_device).
    pub fn to_device(&self, device: Device) -> Result<Self> {
        self.to_device_with(device, &Options::new())
    }

    /// Like [`to_device`](Self::to_device), with the options' copy policy, allocator, stream and backend.
    ///
    /// # Errors
    /// Those of `to_device`, and [`Error::CopyRequired`]. A `dtype` or `fill` is refused, since an
    /// array keeps its type and its nulls.
    pub fn to_device_with(&self, device: Device, options: &Options) -> Result<Self> {
        if options.dtype.is_some() || options.fill.is_some() {
            return Err(Error::invalid(
                "an array moves as it is; give the `dtype` or `fill` to `to_tensor`",
            ));
        }
        options.check_backend()?;
        if !options.copy.decide((!self.device.serves(device)).then_some(CopyReason::Device))? {
            return Ok(self.clone());
        }
        let (mut node, source) = (Node::clone(&self.node), self.node.backend());
        let options = &options.inheriting(source.clone(), device);
        let target = options.backend_for(device);
        if source.is_some() && target.is_none() {
            return self.download(device, options);
        } else if self.device.is_host_accessible() {
            node.make_readable()?;
            node = node.trimmed(self.field.data_type())?;
        } else if source.is_none() && target.is_some() {
            return self
                .to_device_with(Device::Cpu, &options.for_step())?
                .to_device_with(device, options);
        } else {
            learn_lengths(&mut node, options)?;
        }
        let device = match target {
            Some(backend) => node.upload(backend).map(|()| device),
            None => node.move_buffers(&|_| true, self.device, device, options),
        }?;
        Ok(Self::new(self.field.clone(), device, node))
    }

    /// The readable buffers of the rows in view.
    pub(crate) fn to_parts(&self) -> Result<Node> {
        let mut node = Node::clone(&self.node);
        node.make_readable()?;
        node.trimmed(self.field.data_type())
    }

    /// This array of a backend's on a device without one. A backend is safe code, so Arrow must not trust
    /// the bytes that it gives.
    fn download(&self, device: Device, options: &Options) -> Result<Self> {
        let last = if device == Device::Cpu { options.for_upload() } else { options.for_step() };
        let mut node = Node::clone(&self.node);
        node.download(&|_| true, &last)?;
        let unchecked = Self::new(self.field.clone(), Device::Cpu, node);
        let array = Self::from_arrow(self.field.clone(), Self::join(&self.field, &[unchecked])?)?;
        array.to_device_with(device, &options.for_upload())
    }

    /// This host array in one block of the options' allocator. A dictionary's values and a view type's
    /// data stay where they are, since other arrays share them.
    #[cfg(feature = "files")]
    pub(crate) fn repacked(self, options: &Options) -> Result<Self> {
        use arrow_schema::DataType;
        fn list_own(node: &Node, data_type: &DataType, own: &mut Vec<*const Region>) {
            let count = arrow_data::layout(data_type).buffers.len();
            own.extend(node.buffers.iter().take(count).map(std::ptr::from_ref));
            if !matches!(data_type, DataType::Dictionary(..)) {
                let children = node.children.iter().zip(super::types::child_types(data_type));
                children.for_each(|(child, data_type)| list_own(child, data_type, own));
            }
        }
        let (mut node, mut own) = (self.node.into_inner(), Vec::new());
        list_own(&node, self.field.data_type(), &mut own);
        own.sort_unstable();
        let is_own = |region: &Region| own.binary_search(&std::ptr::from_ref(region)).is_ok();
        node.move_buffers(&is_own, Device::Cpu, Device::Cpu, options)?;
        Ok(Self::new(self.field, Device::Cpu, node))
    }
}

impl Node {
    /// Makes the buffers that are `wanted` readable. Those on a device are replaced by copies.
    pub(crate) fn fetch(&mut self, wanted: RegionFilter<'_>, options: &Options) -> Result<()> {
        learn_lengths(self, options)?;
        let is_away = |region: &Region| {
            !region.is_readable() && !region.device().is_host_accessible() && wanted(region)
        };
        self.move_to(Device::Cpu, &is_away, options)?;
        self.try_for_each_buffer(&mut |region| match region.device().is_host_accessible() {
            true => region.make_readable(),
            false => Ok(()),
        })
    }

    /// Brings the `chosen` buffers to `to`, from whichever one device they are on.
    pub(crate) fn move_to(
        &mut self,
        to: Device,
        chosen: RegionFilter<'_>,
        options: &Options,
    ) -> Result<()> {
        self.download(chosen, &options.for_step())?;
        let mut from = None;
        self.any_buffer(&mut |region| {
            from = (chosen(region) && !region.is_empty()).then(|| region.device());
            from.is_some()
        });
        from.map_or(Ok(()), |from| {
            self.move_buffers(chosen, from, to, &options.for_step()).map(drop)
        })
    }

    /// Replaces the `chosen` buffers by copies in one new allocation, and returns the device of that.
    fn move_buffers(
        &mut self,
        chosen: RegionFilter<'_>,
        from: Device,
        to: Device,
        options: &Options,
    ) -> Result<Device> {
        let (mut packing, mut starts) = (Packing::default(), Vec::new());
        self.try_for_each_buffer(&mut |region| {
            starts.push(chosen(region).then(|| packing.push(region)));
            Ok(())
        })?;
        let request = Request::bytes(checked_size(Some(packing.len))?, to)?.aligned(PADDING)?;
        let block = scope::allocate(&request, options.allocator.as_ref(), None)?;
        let whole = if block.is_empty() {
            block.into_zeroed()
        } else if from.is_host_accessible() && to.is_host_accessible() {
            block.fill(|out| packing.write(0, out))
        } else {
            packing.transfer(from, block, options)
        }?;
        let mut starts = starts.into_iter();
        self.try_for_each_buffer(&mut |region| {
            if let Some(start) = starts.next().flatten() {
                *region = whole.clone().narrow(start, region.len()).into();
            }
            Ok(())
        })?;
        Ok(whole.device())
    }
}

/// Buffers, each with its place in the new allocation.
#[derive(Default)]
struct Packing {
    parts: Vec<(usize, Region)>,
    /// The place of each large buffer by its address and length. Columns may share a dictionary, and
    /// a joined view type lists its data once for each chunk.
    places: HashMap<(usize, usize), usize>,
    len: usize,
}

impl Packing {
    /// Returns the buffer's place.
    fn push(&mut self, region: &Region) -> usize {
        let start = self.len;
        if region.len() >= 1024 {
            let place = *self.places.entry((region.ptr().addr(), region.len())).or_insert(start);
            if place != start {
                return place;
            }
        }
        self.len = start.saturating_add(region.len().next_multiple_of(PADDING));
        self.parts.push((start, region.clone()));
        start
    }

    /// Fills `out` with the packed bytes from `start` on.
    fn write(&self, start: usize, out: &mut Out<'_>) -> Result<()> {
        out.share_rows(out.remaining(), 1, |range, out| {
            let first = self.parts.partition_point(|(place, _)| *place <= start + range.start) - 1;
            for (place, region) in &self.parts[first..] {
                let skip = start + range.start + out.position() - place;
                let len = (region.len().next_multiple_of(PADDING) - skip).min(out.remaining());
                let bytes = region.bytes().get(skip..).unwrap_or_default();
                out.push(&bytes[..bytes.len().min(len)]);
                out.push_byte(0, len.saturating_sub(bytes.len()));
                if out.remaining() == 0 {
                    break;
                }
            }
            Ok(())
        })
    }

    fn transfer(&self, from: Device, block: Block, options: &Options) -> Result<DeviceBuffer> {
        let stream = Transfer::stream(from, block.device(), options.stream.as_ref())?;
        let mut transfer = Transfer::new(block, stream);
        if from.is_host_accessible() {
            for start in (0..self.len).step_by(CHUNK) {
                transfer.push_with(CHUNK.min(self.len - start), |out| self.write(start, out))?;
            }
        } else if let Some(packed) = self.already_packed() {
            transfer.push(&packed)?;
        } else {
            for (_, region) in &self.parts {
                transfer.push(&region.to_buffer())?;
                transfer.push_zeros(region.len().next_multiple_of(PADDING) - region.len())?;
            }
        }
        Ok(transfer.finish())
    }

    /// All the parts as one buffer, if they lie so in one allocation, as after an upload.
    fn already_packed(&self) -> Option<DeviceBuffer> {
        let mut parts = self.parts.iter().filter(|(_, region)| !region.is_empty());
        let first = parts.next()?.1.to_buffer();
        let in_place = parts.all(|(start, region)| {
            region.ptr() == first.ptr().wrapping_add(*start)
                && region.to_buffer().shares_owner(&first)
        });
        first.widened(self.len).filter(|_| in_place)
    }
}
