//! Handing an array to a consumer of the C Device Data Interface.

use std::sync::Arc;

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_buffer::{Buffer, bit_mask};
use arrow_data::{BufferSpec, layout};
use arrow_schema::DataType;

use super::DeviceArray;
use super::backend::at_handle;
use super::ffi::{ArrowDeviceArray, RawArray};
use super::node::Node;
use super::region::Region;
use super::schema::export_field;
use super::types::child_types;
use crate::cuda::{self, Event};
use crate::device::Device;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::memory::cuda::{Purpose, own_pool};
use crate::memory::{DeviceBuffer, Lease, vec_with_capacity};
use crate::tensor::{Options, move_bytes};

impl DeviceArray {
    /// Exports the array and its field without a copy. Pending transfers are behind the array's
    /// `sync_event`, and only two things are waited for: the offsets of strings and binary values, which
    /// Arrow C++ reads before it looks at the event, and the null count of a slice, which cuDF needs.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Device, Tensor};
    ///
    /// let ids = Tensor::from(vec![7, 8]).into_device_array("id", &ArrowOptions::new())?;
    /// let (array, schema) = ids.into_ffi()?; // pass both to C by pointer
    /// assert_eq!((array.device()?, schema.format()), (Device::Cpu, "i"));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the field cannot be written as an `ArrowSchema`, or the driver reports a failure.
    pub fn into_ffi(self) -> Result<(ArrowDeviceArray, FFI_ArrowSchema), Rejected<Self>> {
        Ok(or_reject!(
            export_field(&self.field).and_then(|schema| Ok((self.export(self.device)?, schema))),
            self
        ))
    }

    /// Labels the memory as on `device`, which it has to serve.
    pub(crate) fn export(&self, device: Device) -> Result<ArrowDeviceArray> {
        let (mut buffers, event) = (Vec::new(), Arc::new(std::sync::OnceLock::new()));
        let array = self.node.export(self.field.data_type(), device, &event, &mut buffers)?;
        buffers.iter().for_each(DeviceBuffer::mark_exported);
        let mut exported = ArrowDeviceArray::new(array, device);
        if device == Device::Cpu {
            // The CPU has no events.
            buffers.iter().try_for_each(DeviceBuffer::check_host)?;
        } else if let Some(pending) = pending_writes(&buffers, device)? {
            exported.sync_event = event.get_or_init(|| pending).handle_ptr().cast_mut();
        }
        Ok(exported)
    }
}

/// Keeps an export's `sync_event` alive. That is known only once the whole tree has been visited.
type EventSlot = Arc<std::sync::OnceLock<Arc<Event>>>;

/// One event that stands for all pending writes to `buffers`, if there are any.
fn pending_writes(buffers: &[DeviceBuffer], device: Device) -> Result<Option<Arc<Event>>> {
    let fences = buffers.iter().filter_map(DeviceBuffer::fence);
    let mut pending: Vec<_> = fences.flat_map(|fence| fence.writes()).collect();
    pending.sort_by_key(Arc::as_ptr);
    pending.dedup_by_key(|event| Arc::as_ptr(event));
    if pending.len() <= 1 {
        return Ok(pending.pop());
    }
    let stream = cuda::stream_for(device)?;
    cuda::enqueue(&stream, || pending.iter().try_for_each(|event| event.precede(&stream))).map(Some)
}

/// The number of set bits among `len` of a bitmap's on any device, from the bit `offset` on.
fn count_bits(bitmap: DeviceBuffer, offset: usize, len: usize) -> Result<usize> {
    let bitmap = bitmap.slice(offset / 8..(offset + len).div_ceil(8))?;
    #[cfg(feature = "cuda")]
    if let Some(count) = crate::tensor::gpu::count_bits(&bitmap, offset % 8, len)? {
        return Ok(count);
    }
    let bitmap = move_bytes(bitmap, Device::Cpu, &Options::new())?;
    Ok(UnalignedBitChunk::new(bitmap.as_slice()?, offset % 8, len).count_ones())
}

impl Node {
    /// Also adds every buffer of the tree to `all`.
    fn export(
        &self,
        data_type: &DataType,
        device: Device,
        event: &EventSlot,
        all: &mut Vec<DeviceBuffer>,
    ) -> Result<RawArray> {
        if matches!(data_type, DataType::Struct(_))
            && !self.may_have_nulls()
            && self.children.iter().any(|child| child.len != self.len)
        {
            // Consumers take a record batch only if its columns carry the slice.
            let columns = (0..self.children.len()).map(|index| self.field(index)).collect();
            return Self::new(self.len, [], columns).export(data_type, device, event, all);
        }
        if let Some(slice) =
            data_type.primitive_width().and_then(|width| self.as_slice_of_backend_buffer(width))
        {
            return slice.export(data_type, device, event, all);
        }
        let (spec, first) = (layout(data_type), all.len());
        let mut pointers = Vec::with_capacity(self.buffers.len() + 2);
        match self.validity_at_offset()? {
            Some(bits) => all.push(bits.to_buffer()),
            None => pointers.extend(spec.can_contain_null_mask.then_some(std::ptr::null())),
        }
        all.extend(self.buffers.iter().map(Region::to_buffer));
        all.extend(spec.variadic.then(|| self.data_lengths(device)).transpose()?);
        if device != Device::Cpu && spec.buffers.contains(&BufferSpec::VariableWidth) {
            self.buffers[0].to_buffer().synchronize()?;
        }
        let mut owners = Vec::new();
        if device.is_opaque() && self.lengths.is_none() {
            owners.resize(pointers.len(), None);
            for buffer in &mut all[first..] {
                *buffer = at_handle(buffer.clone())?;
                owners.push(Some(buffer.clone()));
            }
        }
        // An empty buffer's address may be dangling, unless only its length is unknown.
        pointers.extend(all[first..].iter().map(|buffer| {
            match buffer.is_empty() && self.lengths.is_none() {
                true => std::ptr::null(),
                false => buffer.exported_ptr().cast(),
            }
        }));
        let leases: Vec<Lease> = all[first..].iter().map(DeviceBuffer::lease).collect();

        let children = self.children.iter().zip(child_types(data_type));
        let children =
            children.map(|(child, data_type)| child.export(data_type, device, event, all));
        let mut array = RawArray::export(
            pointers,
            children.collect::<Result<_>>()?,
            matches!(data_type, DataType::Dictionary(..)),
            Box::new((leases, Arc::clone(event))),
            owners,
        );
        let null_count = match (self.null_count, device) {
            _ if data_type == &DataType::Null => Some(self.len),
            // cuDF takes an unknown count for 0.
            (None, Device::Cuda(_) | Device::CudaPinned | Device::CudaManaged) => {
                self.count_own_nulls()?
            }
            (count, _) => count,
        };
        array.null_count = null_count.map_or(-1, |count| count as i64);
        (array.length, array.offset) = (self.len as i64, self.offset as i64);
        Ok(array)
    }

    /// `None` for memory that only passes through a machine without its device.
    fn count_own_nulls(&self) -> Result<Option<usize>> {
        let Some((bits, offset)) = &self.validity else { return Ok(Some(0)) };
        match count_bits(bits.to_buffer(), *offset, self.len) {
            Err(Error::CudaUnavailable { .. } | Error::NoSuchDevice { .. }) => Ok(None),
            valid => Ok(Some(self.len - valid?)),
        }
    }

    /// The C interface has one offset for all buffers, and Arrow's own arrays have one for their
    /// bitmap alone. Only such a bitmap, which is on the host, can need a copy.
    fn validity_at_offset(&self) -> Result<Option<Region>> {
        let Some((bits, offset)) = &self.validity else { return Ok(None) };
        if let Some(skip) = offset.checked_sub(self.offset).filter(|skip| skip.is_multiple_of(8)) {
            return Ok(Some(bits.slice(skip / 8..bits.len())));
        }
        let mut shifted = vec_with_capacity((self.offset + self.len).div_ceil(8))?;
        shifted.resize((self.offset + self.len).div_ceil(8), 0_u8);
        bit_mask::set_bits(&mut shifted, bits.bytes(), self.offset, *offset, self.len);
        Ok(Some(Buffer::from_vec(shifted).into()))
    }

    /// The last buffer of a view type. Libraries disagree on whether it lives on the host or the
    /// device, so for CUDA it is pinned, where both can read it.
    fn data_lengths(&self, device: Device) -> Result<DeviceBuffer> {
        if let Some(lengths) = &self.lengths {
            return Ok(lengths.to_buffer());
        }
        let lengths = DeviceBuffer::from_vec(
            self.buffers[1..].iter().map(|buffer| buffer.len() as i64).collect(),
        );
        match device {
            Device::Cuda(ordinal) if cuda::IS_BUILT => {
                lengths.copy(align_of::<i64>(), Some(&(own_pool(ordinal, Purpose::Staging) as _)))
            }
            _ => Ok(lengths),
        }
    }
}
