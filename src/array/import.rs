//! Taking an array from a producer of the C Device Data Interface.

use std::sync::{Arc, OnceLock};

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_data::{BufferSpec, layout};
use arrow_schema::{DataType, FieldRef};

use super::DeviceArray;
use super::arrow::zero_offset;
use super::ffi::{ArrowDeviceArray, RawArray};
use super::node::Node;
use super::region::Region;
use super::schema::import_field;
use super::types::{check_readable, child_types, is_unreadable, offset_type, slots_per_row};
use crate::cuda::{self, Event};
use crate::device::Device;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::layout::checked_size;
use crate::memory::cuda::{Transfer, staging};
use crate::memory::{Backing, DeviceBuffer};
use crate::tensor::Options;

impl DeviceArray {
    /// Imports an array without a copy. Device memory is not read, and whatever reads it later
    /// waits for the array's `sync_event`. Memory that left from a `DeviceBuffer` finds its owner.
    ///
    /// On the CPU, each column of a record batch is released by itself, when nothing uses it any more.
    ///
    /// ```
    /// use arrow_device::arrow_array::Array;
    /// use arrow_device::arrow_array::Int32Array;
    /// use arrow_device::arrow_array::ffi::to_ffi;
    /// use arrow_device::{DeviceArray, Options};
    ///
    /// let (array, schema) = to_ffi(&Int32Array::from(vec![7, 8]).to_data())?; // or any library's
    /// // SAFETY: Arrow's export follows the specification.
    /// let ids = unsafe { DeviceArray::from_ffi(array.into(), &schema) }?;
    /// assert_eq!(ids.to_tensor(&Options::new())?.as_slice::<i32>()?, [7, 8]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If either structure is released or malformed, if they do not agree, or if the type is one
    /// that Arrow's crates lack or is nested more than 64 deep.
    ///
    /// # Safety
    /// Counts, lengths and null pointers are checked. Beyond those, both structures follow the
    /// specification, the data is valid for the schema's type, and nothing writes it.
    pub unsafe fn from_ffi(
        array: ArrowDeviceArray,
        schema: &FFI_ArrowSchema,
    ) -> Result<Self, Rejected<ArrowDeviceArray>> {
        let field = or_reject!(import_field(schema), array);
        or_reject!(check_readable(&field), array);
        // SAFETY: passed on from the caller.
        unsafe { Self::import(array, field, Holding::EachColumn) }
    }

    /// # Safety
    /// As for [`from_ffi`](Self::from_ffi). The field comes from [`import_field`].
    pub(crate) unsafe fn import(
        array: ArrowDeviceArray,
        field: FieldRef,
        holding: Holding,
    ) -> Result<Self, Rejected<ArrowDeviceArray>> {
        let mut importer = or_reject!(Importer::new(&array), array);
        let root = Arc::default();
        // SAFETY: passed on from the caller.
        let node = unsafe {
            let (raw, splits) = (&array.array, holding == Holding::EachColumn);
            let plain = importer.plain(raw, field.data_type(), &root);
            plain.map_or_else(|| importer.node(raw, field.data_type(), &root, splits), Ok)
        };
        let node = or_reject!(node, array);
        for (column, holder) in importer.columns {
            // SAFETY: `column` is a live descendant of the array, which is ours. The specification
            // lets a consumer move a child out if it releases the parent at once. A parent that is
            // split has no buffer to hold it, so that happens below.
            let column = unsafe {
                let moved = column.read();
                (*column).release = None;
                moved
            };
            _ = holder.set(ArrowDeviceArray::new(column, importer.device));
        }
        // If its columns have been moved out, no buffer holds the root, and this releases it.
        _ = root.set(array);
        Ok(Self::new(field, importer.device, node))
    }
}

/// What the columns of an imported batch keep alive.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Holding {
    /// Only themselves.
    EachColumn,
    /// The whole batch, which is cheaper for one that is only read and dropped. A stream's tiny chunks are then merged.
    #[cfg_attr(not(feature = "python"), expect(dead_code))]
    Whole,
}

/// What keeps imported buffers alive. It gets its array only once the whole import has succeeded,
/// so that a refused one can be handed back unchanged.
type SharedImport = Arc<OnceLock<ArrowDeviceArray>>;

struct Importer {
    device: Device,
    /// The event after which the data is ready.
    ready: Option<Arc<Event>>,
    /// Whether owners are looked up now. A device's memory needs its fence, and an export of ours
    /// should end here, since it counts as a foreign writer.
    finds_owners: bool,
    /// The columns to move out of their parent, each with its own holder.
    columns: Vec<(*mut RawArray, SharedImport)>,
}

impl Importer {
    fn new(root: &ArrowDeviceArray) -> Result<Self> {
        let device = root.device()?;
        let ready = match device {
            _ if root.is_released() => {
                return Err(Error::descriptor("the array has been released"));
            }
            _ if root.sync_event.is_null() || device == Device::Cpu => None,
            // Dropping the event would let the next consumer read too early.
            Device::Other(_) => return Err(Error::UnsupportedDevice { device }),
            // SAFETY: on CUDA's devices, `sync_event` points to an event that lives with the array.
            _ => Some(unsafe { cuda::follow_event(&*cuda::stream_for(device)?, root.sync_event) }?),
        };
        let finds_owners = device != Device::Cpu || root.array.is_own();
        Ok(Self { device, ready, finds_owners, columns: Vec::new() })
    }

    /// With `may_split`, no parent has buffers, so a struct's columns can get holders of their own.
    ///
    /// # Safety
    /// `raw` follows the specification for `data_type`, and is a part of the array that `holder` gets.
    unsafe fn node(
        &mut self,
        raw: &RawArray,
        data_type: &DataType,
        holder: &SharedImport,
        may_split: bool,
    ) -> Result<Node> {
        let malformed =
            |what: &str| Error::descriptor(format!("an array of {data_type} has {what}"));
        let count = |count: i64| usize::try_from(count).map_err(|_| malformed("a negative count"));
        let (len, offset) = (count(raw.length)?, count(raw.offset)?);
        let (n_buffers, n_children) = (count(raw.n_buffers)?, count(raw.n_children)?);
        // An empty array may have empty buffers, whatever its offset.
        let offset = if len == 0 { 0 } else { offset };
        let end = checked_size(len.checked_add(offset))?;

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
        // Equal handles need not mean equal memory, so only our own export can tell their owners.
        let owners = raw.owners();
        let is_unchanged = |(index, owner): (usize, &Option<DeviceBuffer>)| {
            let given = owner.as_ref().filter(|it| !it.is_empty());
            address(index) == given.map_or(std::ptr::null(), DeviceBuffer::exported_ptr)
        };
        let has_owners = owners.len() == n_buffers
            && owners.iter().flatten().next().is_some_and(|it| it.device() == self.device)
            && owners.iter().enumerate().all(is_unchanged);
        let buffer = |index: usize, bytes: Option<usize>| {
            let bytes = checked_size(bytes)?;
            if let Some(Some(owner)) = owners.get(index).filter(|_| has_owners) {
                let is_enough = owner.len() >= bytes || len == 0;
                return is_enough
                    .then(|| owner.clone().into())
                    .ok_or_else(|| malformed("a buffer that is too short"));
            }
            let ptr = address(index);
            if ptr.is_null() && bytes > 0 && len > 0 {
                return Err(malformed("a null buffer"));
            }
            // SAFETY: the specification gives the buffer this many bytes.
            Ok(unsafe { self.buffer(ptr, if ptr.is_null() { 0 } else { bytes }, holder) })
        };

        let mut node = Node { offset, ..Node::new(len, [], Vec::with_capacity(types.len())) };
        if spec.can_contain_null_mask
            && len > 0
            && raw.null_count != 0
            && (raw.null_count > 0 || !address(0).is_null())
        {
            node.validity = Some((buffer(0, Some(end.div_ceil(8)))?, offset));
            node.null_count = usize::try_from(raw.null_count).ok();
        }
        let extra = usize::from(offset_type(data_type).is_some());
        for (index, kind) in spec.buffers.iter().enumerate() {
            let len = match kind {
                BufferSpec::FixedWidth { byte_width, .. } => (end + extra).checked_mul(*byte_width),
                BufferSpec::BitMap => Some(end.div_ceil(8)),
                BufferSpec::VariableWidth | BufferSpec::AlwaysNull => Some(0),
            };
            node.buffers.push(buffer(first + index, len)?);
        }
        if let (Some(dtype), 0, Device::Cpu) = (offset_type(data_type), len, self.device) {
            // Arrow C++ lets an empty array lack its one offset too.
            node.buffers[0] = zero_offset(dtype.size()).into();
        }
        if spec.variadic && n_buffers > expected {
            for index in expected - 1..n_buffers - 1 {
                node.buffers.push(buffer(index, Some(0))?);
            }
            node.lengths = Some(buffer(n_buffers - 1, (n_buffers - expected).checked_mul(8))?)
                .filter(|lengths| !lengths.is_empty())
                .map(Box::new);
        } else if let (Some(dtype), true) = (offset_type(data_type), types.is_empty() && len > 0) {
            node.lengths =
                Some(node.buffers[0].slice(end * dtype.size()..(end + 1) * dtype.size()).into());
        }
        // An owner knows its length.
        node.lengths.take_if(|_| has_owners);
        if let Some(mut lengths) = node.lengths.take_if(|_| self.device.is_host_accessible()) {
            lengths.make_readable()?;
            // SAFETY: these are the lengths that the producer gave for these buffers.
            unsafe { set_lengths(&mut node.buffers[1..], lengths.bytes()) }?;
        }

        let is_dictionary = matches!(data_type, DataType::Dictionary(..));
        if n_children + usize::from(is_dictionary) != types.len()
            || (n_children > 0 && raw.children.is_null())
        {
            return Err(malformed(&format!("{n_children} children")));
        }
        let child = |index: usize| match is_dictionary {
            true => raw.dictionary,
            // SAFETY: the table has `n_children` entries.
            false => unsafe { raw.children.add(index).read_unaligned() },
        };
        // SAFETY: each child is null or an array.
        let children = (0..types.len()).map(|index| unsafe { child(index).as_ref() });
        let splits = may_split
            && self.device == Device::Cpu
            && matches!(data_type, DataType::Struct(_))
            && node.validity.is_none()
            && children.clone().all(|child| child.is_some_and(|child| owns_itself(child, raw)));
        for (index, (raw, child_type)) in children.zip(types).enumerate() {
            let (raw, own) =
                (raw.ok_or_else(|| malformed("a null child"))?, splits.then(SharedImport::default));
            if matches!(data_type, DataType::Struct(fields) if is_unreadable(&fields[index])) {
                node.children.push(Node::new(end, [], Vec::new()));
                continue;
            }
            // SAFETY: passed on from the caller.
            let imported = unsafe {
                let holder = own.as_ref().unwrap_or(holder);
                let plain = self.plain(raw, child_type, holder);
                plain.map_or_else(|| self.node(raw, child_type, holder, splits), Ok)
            }?;
            // A column that no buffer holds, such as a struct that was split too, goes with the root.
            self.columns.extend(
                own.filter(|own| Arc::strong_count(own) > 1).map(|own| (child(index), own)),
            );
            let child = imported;
            if slots_per_row(data_type).is_some_and(|slots| {
                len > 0 && end.checked_mul(slots).is_none_or(|needed| child.len < needed)
            }) {
                return Err(malformed("a child that is too short"));
            }
            node.children.push(child);
        }
        Ok(node)
    }

    /// Some numbers without nulls. Most columns are that, and wide batches have many.
    ///
    /// # Safety
    /// As for [`node`](Self::node).
    #[inline(always)]
    unsafe fn plain(
        &self,
        raw: &RawArray,
        data_type: &DataType,
        holder: &SharedImport,
    ) -> Option<Node> {
        let (len, offset) = (usize::try_from(raw.length).ok()?, usize::try_from(raw.offset).ok()?);
        let bytes = len.checked_add(offset)?.checked_mul(data_type.primitive_width()?)?;
        let is_plain = (raw.null_count, raw.n_buffers, raw.n_children) == (0, 2, 0);
        if !is_plain
            || self.device.is_opaque()
            || len == 0
            || isize::try_from(bytes).is_err()
            || raw.buffers.is_null()
        {
            return None;
        }
        // SAFETY: the table has two entries, and the second points to this many bytes.
        let values = unsafe {
            let values = Some(raw.buffers.add(1).read_unaligned()).filter(|it| !it.is_null())?;
            self.buffer(values.cast(), bytes, holder)
        };
        Some(Node { offset, ..Node::new(len, [values], Vec::new()) })
    }

    /// # Safety
    /// `ptr` points to `len` bytes that live as long as the array that `holder` gets.
    #[inline(always)]
    unsafe fn buffer(&self, ptr: *const u8, len: usize, holder: &SharedImport) -> Region {
        if !self.finds_owners {
            // SAFETY: passed on from the caller, and the device is the CPU.
            return unsafe { Region::imported(ptr, len, holder.clone()) };
        }
        // SAFETY: passed on from the caller.
        unsafe { self.owned_buffer(ptr, len, holder) }
    }

    /// # Safety
    /// As for [`buffer`](Self::buffer).
    unsafe fn owned_buffer(&self, ptr: *const u8, len: usize, holder: &SharedImport) -> Region {
        // Equal handles on other devices need not mean equal memory.
        let known = !self.device.is_opaque();
        let own = known.then(|| DeviceBuffer::find((), ptr, 0, len, self.device).ok()).flatten();
        // SAFETY: passed on from the caller.
        let buffer = own.unwrap_or_else(|| unsafe {
            DeviceBuffer::from_backing(ptr, len, self.device, Backing::Imported(holder.clone()))
        });
        if let Some((fence, ready)) = buffer.fence().zip(self.ready.as_ref()) {
            fence.add_write(ready);
        }
        let mut region = Region::from(buffer);
        if self.device == Device::Cpu {
            // Our pinned memory, which was ready when it left. Should that fail, it is tried again.
            _ = region.make_readable();
        }
        region
    }
}

/// The specification has every child keep its own memory alive. Some producers keep all of it in the
/// root, and show that by giving a child no private data of its own.
fn owns_itself(child: &RawArray, parent: &RawArray) -> bool {
    child.release.is_some()
        && !child.private_data.is_null()
        && child.private_data != parent.private_data
}

/// Fetches the lengths of the data buffers that an import could not read.
pub(super) fn learn_lengths(node: &mut Node, options: &Options) -> Result<()> {
    if let Some(lengths) = node.lengths.take() {
        let stream = Transfer::stream(lengths.device(), Device::Cpu, options.stream.as_ref())
            .or_else(|_| Transfer::stream(lengths.device(), Device::Cpu, None))?;
        let block = staging::pinned(cuda::ordinal(&stream), lengths.len())?;
        let mut transfer = Transfer::new(block, stream);
        transfer.push_from_anywhere(&lengths.to_buffer())?;
        // SAFETY: these are the lengths that the producer gave for these buffers.
        unsafe { set_lengths(&mut node.buffers[1..], transfer.finish().as_slice()?) }?;
    }
    node.children.iter_mut().try_for_each(|child| learn_lengths(child, options))
}

/// Gives data buffers, which have an address and no length yet, the lengths in `bytes`: one
/// integer of 4 or 8 bytes for each.
///
/// # Safety
/// Each buffer's address starts that many bytes, which live as long as the buffer.
unsafe fn set_lengths(buffers: &mut [Region], bytes: &[u8]) -> Result<()> {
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
        *buffer = unsafe { buffer.with_len(len) };
    }
    Ok(())
}
