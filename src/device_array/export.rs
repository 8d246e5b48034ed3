//! Handing an array to a consumer of the C Device Data Interface.

use std::any::Any;
use std::ffi::c_void;
use std::ptr::null_mut;

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_data::layout;
use arrow_schema::DataType;

use super::DeviceArray;
use super::ffi::{ArrowDeviceArray, RawArray, describe};
use super::node::{Node, child_types};
use super::schema::export_field;
use crate::device::Device;
use crate::error::{Rejected, Result, or_reject};
use crate::memory::{DeviceBuffer, Lease};

impl DeviceArray {
    /// Exports the array and its field without a copy, and without waiting: pending transfers are
    /// behind the array's `sync_event`.
    pub fn into_ffi(self) -> Result<(ArrowDeviceArray, FFI_ArrowSchema), Rejected<Self>> {
        Ok(or_reject!(
            export_field(&self.field).and_then(|schema| Ok((self.export(self.device)?, schema))),
            self
        ))
    }

    /// Labels the memory as on `device`, which it has to serve.
    pub(crate) fn export(&self, device: Device) -> Result<ArrowDeviceArray> {
        let mut buffers = Vec::new();
        let array = self.node.export(self.field.data_type(), device, &mut buffers)?;
        buffers.iter().for_each(DeviceBuffer::mark_exported);
        let (device_type, device_id) = describe(device);
        let mut exported = ArrowDeviceArray {
            array,
            device_id,
            device_type,
            sync_event: null_mut(),
            reserved: [0; 3],
        };
        if device == Device::Cpu {
            // The CPU has no events.
            buffers.iter().try_for_each(DeviceBuffer::check_host)?;
        } else {
            attach_event(&mut exported, &buffers, device)?;
        }
        Ok(exported)
    }
}

/// One event stands for all the tree's pending writes.
#[cfg(feature = "cuda")]
fn attach_event(
    exported: &mut ArrowDeviceArray,
    buffers: &[DeviceBuffer],
    device: Device,
) -> Result<()> {
    use crate::cuda;
    let fences = buffers.iter().filter_map(DeviceBuffer::fence);
    let mut pending: Vec<_> = fences.flat_map(|fence| fence.writes()).collect();
    pending.sort_by_key(std::sync::Arc::as_ptr);
    pending.dedup_by_key(|event| std::sync::Arc::as_ptr(event));
    let event = match &pending[..] {
        [] => return Ok(()),
        [only] => only.clone(),
        several => {
            let stream = cuda::stream_for(device)?;
            cuda::enqueue(&stream, || several.iter().try_for_each(|event| event.precede(&stream)))?
        }
    };
    exported.sync_event = event.handle_ptr().cast_mut().cast();
    // SAFETY: `Node::export` just made this array, and nothing else has it yet.
    unsafe { (*exported.array.private_data.cast::<Private>())._event = Some(Box::new(event)) };
    Ok(())
}

#[cfg(not(feature = "cuda"))]
fn attach_event(_: &mut ArrowDeviceArray, _: &[DeviceBuffer], _: Device) -> Result<()> {
    Ok(())
}

/// What one exported array holds. Each child has its own, since a consumer may move it out.
struct Private {
    _leases: Vec<Lease>,
    _event: Option<Box<dyn Any + Send>>,
    pointers: Vec<*const c_void>,
    _children: Vec<RawArray>,
    child_pointers: Vec<*mut RawArray>,
}

unsafe extern "C" fn release(array: *mut RawArray) {
    // SAFETY: the consumer passes a live array of ours, once. Dropping the children releases those
    // that it has not moved out, and an owner's drop does not unwind.
    unsafe {
        drop(Box::from_raw((*array).private_data.cast::<Private>()));
        (*array).release = None;
    }
}

impl Node {
    /// Also adds every buffer of the tree to `all`.
    fn export(
        &self,
        data_type: &DataType,
        device: Device,
        all: &mut Vec<DeviceBuffer>,
    ) -> Result<RawArray> {
        if matches!(data_type, DataType::Struct(_))
            && self.null_count == Some(0)
            && self.children.iter().any(|child| child.len != self.len)
        {
            // Consumers take a record batch only if its columns carry the slice.
            let columns =
                self.children.iter().map(|child| child.slice(self.offset, self.len)).collect();
            return Self::new(self.len, Vec::new(), columns).export(data_type, device, all);
        }
        let spec = layout(data_type);
        let lengths = spec.variadic.then(|| self.data_lengths(device)).transpose()?;
        let validity = spec.can_contain_null_mask.then_some(self.validity.as_ref());
        let slots: Vec<Option<&DeviceBuffer>> =
            validity.into_iter().chain(self.buffers.iter().chain(&lengths).map(Some)).collect();
        // An empty buffer's address may be dangling, unless only its length is unknown.
        let address = |buffer: &DeviceBuffer| {
            (!buffer.is_empty() || self.lengths.is_some()).then(|| buffer.ptr().cast_const().cast())
        };
        let pointers =
            slots.iter().map(|slot| slot.and_then(address).unwrap_or(std::ptr::null())).collect();
        let leases = slots.iter().flatten().map(|buffer| buffer.lease()).collect();
        all.extend(slots.into_iter().flatten().cloned());

        let children = self
            .children
            .iter()
            .zip(child_types(data_type))
            .map(|(child, data_type)| child.export(data_type, device, all));
        let mut children: Vec<RawArray> = children.collect::<Result<_>>()?;
        let first = children.as_mut_ptr();
        let mut child_pointers: Vec<_> =
            (0..children.len()).map(|index| first.wrapping_add(index)).collect();
        let dictionary =
            if matches!(data_type, DataType::Dictionary(..)) { child_pointers.pop() } else { None };

        let mut private = Private {
            _leases: leases,
            _event: None,
            pointers,
            _children: children,
            child_pointers,
        };
        Ok(RawArray {
            length: self.len as i64,
            null_count: if data_type == &DataType::Null { Some(self.len) } else { self.null_count }
                .map_or(-1, |count| count as i64),
            offset: self.offset as i64,
            n_buffers: private.pointers.len() as i64,
            n_children: private.child_pointers.len() as i64,
            buffers: private.pointers.as_mut_ptr(),
            children: private.child_pointers.as_mut_ptr(),
            dictionary: dictionary.unwrap_or(null_mut()),
            release: Some(release),
            private_data: Box::into_raw(Box::new(private)).cast(),
        })
    }

    /// The last buffer of a view type. Libraries disagree on whether it lives on the host or the
    /// device, so for CUDA it is pinned, where both can read it.
    fn data_lengths(&self, device: Device) -> Result<DeviceBuffer> {
        if let Some(lengths) = &self.lengths {
            return Ok(lengths.clone());
        }
        let lengths = DeviceBuffer::from_vec(
            self.buffers[1..].iter().map(|buffer| buffer.len() as i64).collect(),
        );
        match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(ordinal) => {
                lengths.copy(align_of::<i64>(), Some(&crate::memory::cuda::pinned_pool(ordinal)))
            }
            _ => Ok(lengths),
        }
    }
}
