//! Taking an array from a producer of the C Device Data Interface.

use std::sync::Arc;

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_data::{BufferSpec, layout};
use arrow_schema::{DataType, FieldRef};

use super::DeviceArray;
use super::ffi::{ArrowDeviceArray, RawArray};
use super::node::{Node, child_types, offset_width, slots_per_row};
use super::schema::import_field;
use crate::device::Device;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::layout::checked_size;
use crate::memory::{Backing, DeviceBuffer};

impl DeviceArray {
    /// Imports an array without a copy. Device memory is not read, and whatever reads it later
    /// waits for the array's `sync_event`. Memory that left from a `DeviceBuffer` finds its owner.
    ///
    /// # Safety
    /// Counts, lengths and null pointers are checked. Beyond those, both structures follow the
    /// specification, the data is valid for the schema's type, and nothing writes it.
    pub unsafe fn from_ffi(
        array: ArrowDeviceArray,
        schema: &FFI_ArrowSchema,
    ) -> Result<Self, Rejected<ArrowDeviceArray>> {
        let field = or_reject!(import_field(schema), array);
        // SAFETY: passed on from the caller.
        unsafe { Self::import(array, field) }
    }

    /// # Safety
    /// As for [`from_ffi`](Self::from_ffi). The field comes from [`import_field`].
    pub(super) unsafe fn import(
        array: ArrowDeviceArray,
        field: FieldRef,
    ) -> Result<Self, Rejected<ArrowDeviceArray>> {
        let array = Arc::new(array);
        let imported = Importer::new(&array).and_then(|importer| {
            // SAFETY: passed on from the caller.
            Ok((importer.device, unsafe { importer.node(&array.array, field.data_type()) }?))
        });
        match imported {
            Ok((device, node)) => Ok(Self { field, device, node }),
            Err(error) => {
                Err(error
                    .reject(Arc::into_inner(array).expect("the buffers that held it are gone")))
            }
        }
    }
}

struct Importer<'a> {
    root: &'a Arc<ArrowDeviceArray>,
    device: Device,
    #[cfg(feature = "cuda")]
    ready: Option<Arc<crate::cuda::Event>>,
}

impl<'a> Importer<'a> {
    fn new(root: &'a Arc<ArrowDeviceArray>) -> Result<Self> {
        let device = root.device()?;
        let importer = Self {
            root,
            device,
            #[cfg(feature = "cuda")]
            ready: None,
        };
        match device {
            _ if root.is_released() => Err(Error::descriptor("the array has been released")),
            _ if root.sync_event.is_null() || device == Device::Cpu => Ok(importer),
            #[cfg(feature = "cuda")]
            Device::Cuda(_) | Device::CudaPinned | Device::CudaManaged => {
                use crate::cuda;
                let stream = cuda::stream_for(device)?;
                // SAFETY: on these devices, `sync_event` points to an event that lives with the array.
                let ready = unsafe {
                    cuda::Event::after_foreign(
                        &stream,
                        root.sync_event.cast::<cudarc::driver::sys::CUevent>().read_unaligned(),
                    )
                }?;
                Ok(Self { ready: Some(ready), ..importer })
            }
            // Dropping the event would let the next consumer read too early.
            _ => Err(Error::unreachable_device(device)),
        }
    }

    /// # Safety
    /// `raw` is part of the root, and follows the specification for `data_type`.
    unsafe fn node(&self, raw: &RawArray, data_type: &DataType) -> Result<Node> {
        let malformed =
            |what: &str| Error::descriptor(format!("an array of {data_type} has {what}"));
        let count = |count: i64| usize::try_from(count).map_err(|_| malformed("a negative count"));
        let (len, offset) = (count(raw.length)?, count(raw.offset)?);
        let (n_buffers, n_children) = (count(raw.n_buffers)?, count(raw.n_children)?);
        let end = checked_size(len.checked_add(offset))?;

        // SAFETY: passed on from the caller.
        if let Some(values) = unsafe { self.plain_values(raw, data_type, end) } {
            return Ok(Node {
                offset: if len == 0 { 0 } else { offset },
                ..Node::new(len, vec![values], Vec::new())
            });
        }
        let (spec, types) = (layout(data_type), child_types(data_type));
        let first = usize::from(spec.can_contain_null_mask);
        let expected = first + spec.buffers.len() + usize::from(spec.variadic);
        // Polars gives the null type a validity buffer.
        let tolerated = spec.variadic || (data_type == &DataType::Null && n_buffers == 1);
        if n_buffers < expected
            || (n_buffers > expected && !tolerated)
            || (n_buffers > 0 && raw.buffers.is_null())
        {
            return Err(malformed(&format!("{n_buffers} buffers where {expected} are needed")));
        }
        // SAFETY: the table has `n_buffers` entries, and every index below is less.
        let address =
            |index: usize| unsafe { raw.buffers.add(index).read_unaligned() }.cast::<u8>();
        let buffer = |index: usize, bytes: Option<usize>| {
            let bytes = checked_size(bytes)?;
            match address(index) {
                ptr if ptr.is_null() && bytes > 0 && len > 0 => Err(malformed("a null buffer")),
                // SAFETY: the specification gives the buffer this many bytes.
                ptr => Ok(unsafe { self.buffer(ptr, if ptr.is_null() { 0 } else { bytes }) }),
            }
        };

        let mut node = Node {
            offset: if len == 0 { 0 } else { offset },
            ..Node::new(len, Vec::with_capacity(spec.buffers.len()), Vec::new())
        };
        if spec.can_contain_null_mask
            && len > 0
            && raw.null_count != 0
            && (raw.null_count > 0 || !address(0).is_null())
        {
            node.validity = Some(buffer(0, Some(end.div_ceil(8)))?);
            node.null_count = usize::try_from(raw.null_count).ok();
        }
        let extra = usize::from(offset_width(data_type).is_some());
        for (index, kind) in spec.buffers.iter().enumerate() {
            node.buffers.push(buffer(
                first + index,
                match kind {
                    BufferSpec::FixedWidth { byte_width, .. } => {
                        (end + extra).checked_mul(*byte_width)
                    }
                    BufferSpec::BitMap => Some(end.div_ceil(8)),
                    BufferSpec::VariableWidth | BufferSpec::AlwaysNull => Some(0),
                },
            )?);
        }
        if spec.variadic && n_buffers > expected {
            for index in expected - 1..n_buffers - 1 {
                node.buffers.push(buffer(index, Some(0))?);
            }
            node.lengths = Some(buffer(n_buffers - 1, (n_buffers - expected).checked_mul(8))?)
                .filter(|lengths| !lengths.is_empty());
        } else if let (Some(width), true) = (offset_width(data_type), types.is_empty() && len > 0) {
            node.lengths = Some(node.buffers[0].slice(end * width..)?);
        }
        if let Some(lengths) = node.lengths.take_if(|_| self.device.is_host_accessible()) {
            // SAFETY: these are the lengths that the producer gave for these buffers.
            unsafe { set_lengths(&mut node.buffers[1..], lengths.as_slice()?) }?;
        }

        let is_dictionary = matches!(data_type, DataType::Dictionary(..));
        if n_children + usize::from(is_dictionary) != types.len()
            || (n_children > 0 && raw.children.is_null())
        {
            return Err(malformed(&format!("{n_children} children")));
        }
        for (index, child_type) in types.into_iter().enumerate() {
            // SAFETY: the table has `n_children` entries, each null or an array of the root.
            let child = unsafe {
                if is_dictionary {
                    raw.dictionary
                } else {
                    raw.children.add(index).read_unaligned()
                }
                .as_ref()
            };
            // SAFETY: passed on from the caller.
            let child =
                unsafe { self.node(child.ok_or_else(|| malformed("a null child"))?, child_type) }?;
            if slots_per_row(data_type).is_some_and(|slots| {
                len > 0 && end.checked_mul(slots).is_none_or(|needed| child.len < needed)
            }) {
                return Err(malformed("a child that is too short"));
            }
            node.children.push(child);
        }
        Ok(node)
    }

    /// The one buffer of numbers without nulls. Most columns are that, and wide batches have many.
    ///
    /// # Safety
    /// As for [`node`](Self::node), where the array's slots end at `end`.
    unsafe fn plain_values(
        &self,
        raw: &RawArray,
        data_type: &DataType,
        end: usize,
    ) -> Option<DeviceBuffer> {
        let bytes = checked_size(end.checked_mul(data_type.primitive_width()?)).ok()?;
        if (raw.null_count, raw.n_buffers, raw.n_children) != (0, 2, 0) || raw.buffers.is_null() {
            return None;
        }
        // SAFETY: the table has two entries, and the second points to this many bytes.
        unsafe {
            let values = raw.buffers.add(1).read_unaligned();
            (!values.is_null()).then(|| self.buffer(values.cast(), bytes))
        }
    }

    /// # Safety
    /// `ptr` points to `len` bytes that live as long as the root.
    unsafe fn buffer(&self, ptr: *const u8, len: usize) -> DeviceBuffer {
        // Equal handles on other devices need not mean equal memory.
        let known = !matches!(self.device, Device::Other { .. });
        let own = known.then(|| DeviceBuffer::find((), ptr, 0, len, self.device).ok()).flatten();
        // SAFETY: passed on from the caller.
        let buffer = own.unwrap_or_else(|| unsafe {
            DeviceBuffer::from_backing(ptr, len, self.device, Backing::Imported(self.root.clone()))
        });
        #[cfg(feature = "cuda")]
        if let Some((fence, ready)) = buffer.fence().zip(self.ready.as_ref()) {
            fence.add_write(ready);
        }
        buffer
    }
}

/// Gives data buffers, which have an address and no length yet, the lengths in `bytes`: one
/// integer of 4 or 8 bytes for each.
///
/// # Safety
/// Each buffer's address starts that many bytes, which live as long as the buffer.
pub(super) unsafe fn set_lengths(buffers: &mut [DeviceBuffer], bytes: &[u8]) -> Result<()> {
    for (length, buffer) in bytes.chunks_exact(bytes.len() / buffers.len()).zip(buffers) {
        let length = if length.len() == 4 {
            bytemuck::pod_read_unaligned::<i32>(length).into()
        } else {
            bytemuck::pod_read_unaligned::<i64>(length)
        };
        let len = usize::try_from(length).ok().filter(|&len| len == 0 || !buffer.ptr().is_null());
        let len = len.ok_or_else(|| {
            Error::descriptor(format!("a data buffer is null or has the length {length}"))
        })?;
        // SAFETY: passed on from the caller. Reading the lengths has waited for the array's event.
        *buffer = unsafe {
            DeviceBuffer::from_backing(
                buffer.ptr(),
                len,
                buffer.device(),
                Backing::Imported(Arc::new(buffer.clone())),
            )
        };
    }
    Ok(())
}
