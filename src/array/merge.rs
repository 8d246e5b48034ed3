//! Copying a C stream's tiny chunks into larger ones as they arrive.
//!
//! Keeping a chunk takes longer, and more memory, than copying a few hundred values does. One that is released at
//! once leaves its producer's structures in the cache for the next.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::NullBuffer;
use arrow_buffer::builder::BooleanBufferBuilder;
use arrow_schema::DataType;

use super::DeviceArray;
use super::ffi::RawArray;
use super::node::Node;
use super::types::{child_types, fixed_width, native_dtype, offset_type};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::gather::prefetch_line;
use crate::memory::{Allocator, DeviceBuffer};

/// A chunk is tiny if none of its buffers has more bytes than this, and so many of those become one.
const TINY: usize = 4 << 10;
const MERGED: usize = 64 << 10;

/// A stream's first chunks stay as they are, so that a short one can give a view. So do as many after one that is not tiny.
const KEPT: usize = 32;

/// The chunks of a stream, of which tiny ones are merged into `scratch`, if there is that. `next` shows each array to its argument,
/// and imports the first that this does not take.
///
/// # Safety
/// The arrays that it shows are on the CPU, and follow the specification for the type of those that it imports.
pub(super) unsafe fn tiny_chunks(
    mut next: impl FnMut(&mut dyn FnMut(&RawArray) -> bool) -> Option<Result<DeviceArray>>,
    scratch: Option<Arc<dyn Allocator>>,
) -> impl Iterator<Item = Result<DeviceArray>> {
    let (mut ready, mut kept, mut is_over) = (VecDeque::new(), 0, false);
    std::iter::from_fn(move || {
        if !ready.is_empty() || is_over {
            return ready.pop_front();
        }
        let model = match next(&mut |_| false)? {
            Ok(model) => model,
            error => return Some(error),
        };
        kept += usize::from(!model.is_empty());
        if let Some(scratch) =
            scratch.as_ref().filter(|_| kept >= KEPT && model.device == Device::Cpu)
            && let Some(mut merged) = Merged::like(&model.node, model.field.data_type())
        {
            // A `take` that failed leaves `merged` half emptied, so nothing more may use it.
            let has_failed = |ready: &VecDeque<_>| matches!(ready.back(), Some(Err(_)));
            let last = next(&mut |raw| {
                // SAFETY: passed on from the caller.
                let has_room = unsafe { merged.push(raw) };
                if has_room == Some(false) {
                    ready.extend(merged.take(&model, scratch));
                }
                has_room.is_some() && !has_failed(&ready)
            });
            if !has_failed(&ready) {
                ready.extend(merged.take(&model, scratch));
            }
            (kept, is_over) = (0, last.is_none() || has_failed(&ready));
            ready.extend(last.filter(|_| !is_over));
        }
        Some(Ok(model))
    })
}

/// Rows of several chunks, laid end to end.
struct Merged {
    len: usize,
    /// Empty until a chunk may have nulls.
    validity: BooleanBufferBuilder,
    /// The values, keys, offsets or run ends.
    bytes: Vec<u8>,
    kind: Kind,
    children: Vec<Merged>,
}

enum Kind {
    Values(usize),
    Bits(BooleanBufferBuilder),
    /// A struct, or a fixed-size list of this size.
    Slots(usize),
    Lists(DType),
    /// The one child holds the bytes of the strings.
    Text(DType),
    /// Keys of this size, into values that have the same place in every chunk.
    Keys(usize, Node),
    Runs(DType),
}

impl Merged {
    /// No rows yet, of chunks that are like `model`. `None` for a type that is never merged.
    fn like(model: &Node, data_type: &DataType) -> Option<Self> {
        use DataType::*;
        let kind =
            match data_type {
                Boolean => Kind::Bits(BooleanBufferBuilder::new(0)),
                Struct(_) => Kind::Slots(1),
                FixedSizeList(_, size) => Kind::Slots(usize::try_from(*size).ok()?),
                List(_) | LargeList(_) => Kind::Lists(offset_type(data_type)?),
                Utf8 | LargeUtf8 | Binary | LargeBinary => Kind::Text(offset_type(data_type)?),
                Dictionary(keys, values) if values.is_primitive() => {
                    Kind::Keys(fixed_width(keys)?, model.children[0].clone())
                }
                RunEndEncoded(ends, _) => Kind::Runs(native_dtype(ends.data_type())?),
                Dictionary(..) => return None,
                _ => Kind::Values(fixed_width(data_type).filter(|_| {
                    data_type.is_primitive() || matches!(data_type, FixedSizeBinary(_))
                })?),
            };
        let children = model.children.iter().zip(child_types(data_type));
        let children = match kind {
            Kind::Text(_) => vec![Self::like(model, &UInt8)?],
            Kind::Values(_) | Kind::Keys(..) => Vec::new(),
            Kind::Runs(_) => {
                children.skip(1).map(|(node, it)| Self::like(node, it)).collect::<Option<_>>()?
            }
            _ => children.map(|(node, it)| Self::like(node, it)).collect::<Option<_>>()?,
        };
        Some(Self {
            len: 0,
            validity: BooleanBufferBuilder::new(0),
            bytes: Vec::new(),
            kind,
            children,
        })
    }

    /// Appends all of a chunk, and tells whether there is room for another. `None` if it is not tiny, or anything
    /// about it is unusual. Its own import then deals with that, and only [`take`](Self::take) may follow.
    ///
    /// # Safety
    /// `raw` is an array on the CPU that follows the specification for the model's type.
    unsafe fn push(&mut self, raw: &RawArray) -> Option<bool> {
        let len = usize::try_from(raw.length).ok()?;
        // SAFETY: passed on from the caller.
        unsafe { self.append(raw, 0..len) }.map(|largest| largest < MERGED)
    }

    /// Returns the size of its largest buffer.
    ///
    /// # Safety
    /// As for [`push`](Self::push).
    unsafe fn append(&mut self, raw: &RawArray, rows: Range<usize>) -> Option<usize> {
        let (len, offset) = (usize::try_from(raw.length).ok()?, usize::try_from(raw.offset).ok()?);
        let (buffers, children) = match self.kind {
            Kind::Values(_) | Kind::Bits(_) | Kind::Keys(..) => (2, 0),
            Kind::Slots(_) => (1, self.children.len()),
            Kind::Lists(_) => (2, 1),
            Kind::Text(_) => (3, 0),
            Kind::Runs(_) => (0, 2),
        };
        let is_whole = (raw.n_buffers, raw.n_children) == (buffers, children as i64)
            && (buffers == 0 || !raw.buffers.is_null())
            && (children == 0 || !raw.children.is_null());
        (is_whole && rows.end <= len && rows.len() <= 8 * TINY).then_some(())?;
        if rows.is_empty() {
            return Some(0);
        }
        let slots = offset.checked_add(rows.start)?
            ..offset.checked_add(rows.end).filter(|&it| it < isize::MAX as usize)?;
        // SAFETY: the table has been checked to have these entries, each of which is null or an array.
        let child = |index: usize| unsafe { raw.children.add(index).read_unaligned().as_ref() };
        let bits = || (slots.start / 8..slots.end.div_ceil(8), slots.start % 8);

        // SAFETY: the specification gives each buffer the entries of the array's slots, which these are among.
        // Offsets have one more, and the last tells how many bytes of text there are. A child is an array of its own type.
        let largest = unsafe {
            match &mut self.kind {
                Kind::Keys(_, values) if !is_same(raw.dictionary.as_ref()?, values) => return None,
                Kind::Values(size) | Kind::Keys(size, _) => {
                    extend(&mut self.bytes, entries(raw, 1, slots.clone(), *size)?)
                }
                Kind::Bits(all) => {
                    let (bytes, first) = bits();
                    all.append_packed_range(first..first + rows.len(), entries(raw, 1, bytes, 1)?);
                    all.len() / 2
                }
                Kind::Slots(size) => {
                    let (own, mut largest) =
                        (slots.start.checked_mul(*size)?..slots.end.checked_mul(*size)?, self.len);
                    for (index, merged) in self.children.iter_mut().enumerate() {
                        largest = largest.max(merged.append(child(index)?, own.clone())?);
                    }
                    largest
                }
                Kind::Lists(dtype) | Kind::Text(dtype) => {
                    let (dtype, items) = (*dtype, &mut self.children[0]);
                    let offsets = entries(raw, 1, slots.start..slots.end + 1, dtype.size())?;
                    let own = shift(&mut self.bytes, offsets, dtype, items.len)?;
                    self.bytes.len().max(match children {
                        0 if own.is_empty() => 0,
                        0 => {
                            // Only the last offset tells the buffer's size.
                            let end = offset.checked_add(len)?;
                            let size = entries(raw, 1, end..end.checked_add(1)?, dtype.size())?;
                            (own.end <= usize::try_from(integer(size)).ok()?).then_some(())?;
                            items.len += own.len();
                            extend(&mut items.bytes, entries(raw, 2, own, 1)?)
                        }
                        _ => items.append(child(0)?, own)?,
                    })
                }
                Kind::Runs(dtype) => {
                    let own =
                        cut_runs(&mut self.bytes, (child(0)?, *dtype), slots.clone(), self.len)?;
                    self.children[0].append(child(1)?, own)?.max(self.len / 2)
                }
            }
        };
        // SAFETY: as above.
        match (raw.null_count != 0 && buffers > 0).then(|| unsafe { entries(raw, 0, bits().0, 1) })
        {
            Some(Some(own)) => {
                self.validity.append_n(self.len - self.validity.len(), true);
                self.validity.append_packed_range(bits().1..bits().1 + rows.len(), own);
            }
            Some(None) if raw.null_count > 0 || rows.len() > TINY => return None,
            _ => {}
        }
        self.len += rows.len();
        Some(largest)
    }

    /// Takes the rows so far out, under the model's field, unless there are none.
    fn take(
        &mut self,
        model: &DeviceArray,
        scratch: &Arc<dyn Allocator>,
    ) -> Option<Result<DeviceArray>> {
        let array = |node| DeviceArray::new(model.field.clone(), model.device, node);
        (self.len > 0).then(|| self.take_node(scratch).map(array))
    }

    /// After a chunk that was refused, buffers and children may have more than the node's rows need.
    fn take_node(&mut self, scratch: &Arc<dyn Allocator>) -> Result<Node> {
        let children: Result<Vec<_>> =
            self.children.iter_mut().map(|it| it.take_node(scratch)).collect();
        let (mut children, len) = (children?, std::mem::take(&mut self.len));
        if let (Kind::Lists(dtype) | Kind::Text(dtype), true) = (&self.kind, self.bytes.is_empty())
        {
            self.bytes.resize(dtype.size(), 0);
        }
        // Fresh pages cost more than this copy, and the `Vec` stays in the cache for the next rows.
        let bytes = DeviceBuffer::from_vec(std::mem::take(&mut self.bytes));
        let (size, own) = (bytes.len(), bytes.copy(64, Some(scratch))?.into());
        self.bytes = bytes.into_vec()?;
        self.bytes.clear();
        let buffers = match &mut self.kind {
            Kind::Values(_) | Kind::Lists(_) => vec![own],
            Kind::Bits(bits) => vec![bits.finish().into_inner().into()],
            Kind::Slots(_) => Vec::new(),
            Kind::Text(_) => vec![own, children.remove(0).buffers.remove(0)],
            Kind::Keys(_, values) => {
                children.push(values.clone());
                vec![own]
            }
            Kind::Runs(dtype) => {
                let runs = (size / dtype.size()).min(children[0].len);
                children = vec![Node::new(runs, [own], Vec::new()), children[0].slice(0..runs)];
                Vec::new()
            }
        };
        let nulls = (!self.validity.is_empty()).then(|| {
            self.validity.append_n(len - self.validity.len(), true);
            NullBuffer::new(self.validity.finish())
        });
        Ok(Node::new(len, buffers, children).with_nulls(nulls.as_ref()))
    }
}

/// Returns the new length.
fn extend(all: &mut Vec<u8>, more: &[u8]) -> usize {
    if all.capacity() == 0 {
        all.reserve_exact(MERGED + TINY);
    }
    // The next chunk is often the next slice of one array, and arrives before the processor would fetch it.
    (0..more.len()).step_by(64).for_each(|line| {
        prefetch_line(more.as_ptr().wrapping_add(more.len() + line));
        prefetch_line(all.as_ptr().wrapping_add(all.len() + more.len() + line));
    });
    all.extend_from_slice(more);
    all.len()
}

/// Some entries of `size` bytes in one of an array's buffers, if that is there and they are few.
///
/// # Safety
/// The array has this buffer, which is null or has these entries.
unsafe fn entries(
    raw: &RawArray,
    buffer: usize,
    entries: Range<usize>,
    size: usize,
) -> Option<&[u8]> {
    let len = entries.len().checked_mul(size).filter(|&len| len <= TINY)?;
    let start = entries.start.checked_mul(size).filter(|&it| it <= isize::MAX as usize - TINY)?;
    // SAFETY: passed on from the caller.
    unsafe {
        let bytes = raw.buffers.add(buffer).read_unaligned().cast::<u8>();
        (!bytes.is_null()).then(|| std::slice::from_raw_parts(bytes.add(start), len))
    }
}

/// Whether `raw` holds the same numbers without nulls as `values`, whose memory is alive and so not reused.
///
/// # Safety
/// `raw` follows the specification.
unsafe fn is_same(raw: &RawArray, values: &Node) -> bool {
    let counts = [raw.length, raw.offset, raw.null_count, raw.n_buffers];
    counts == [values.len as i64, values.offset as i64, 0, 2]
        && !values.may_have_nulls()
        && !raw.buffers.is_null()
        // SAFETY: the table has two entries.
        && unsafe { raw.buffers.add(1).read_unaligned() } == values.buffers[0].ptr().cast()
}

fn integer(bytes: &[u8]) -> i64 {
    match *bytes {
        [a, b] => i16::from_ne_bytes([a, b]).into(),
        [a, b, c, d] => i32::from_ne_bytes([a, b, c, d]).into(),
        _ => bytemuck::pod_read_unaligned(bytes),
    }
}

/// Appends `offsets` but the first, moved so that they go on from `end`, and returns their items if they rise.
fn shift(all: &mut Vec<u8>, offsets: &[u8], dtype: DType, end: usize) -> Option<Range<usize>> {
    fn shift<const N: usize>(
        all: &mut Vec<u8>,
        offsets: &[u8],
        end: usize,
    ) -> Option<Range<usize>> {
        all.resize(all.len().max(N), 0);
        let (first, start) = (integer(&offsets[..N]), all.len());
        extend(all, &offsets[N..]);
        // The copy is checked, since its source may change.
        let (mut last, mut rises) = (first, first >= 0);
        for entry in all[start..].as_chunks_mut::<N>().0 {
            let offset = integer(entry);
            rises &= std::mem::replace(&mut last, offset) <= offset;
            *entry =
                *offset.wrapping_sub(first).wrapping_add(end as i64).to_le_bytes().first_chunk()?;
        }
        Some(usize::try_from(first).ok()?..usize::try_from(last).ok()?).filter(|_| rises)
    }
    if dtype.size() == 4 { shift::<4>(all, offsets, end) } else { shift::<8>(all, offsets, end) }
}

/// Appends the ends of the runs in `slots`, moved so that they go on from `end`, and returns those runs.
///
/// # Safety
/// `ends` follows the specification for `dtype`.
unsafe fn cut_runs(
    all: &mut Vec<u8>,
    (ends, dtype): (&RawArray, DType),
    slots: Range<usize>,
    end: usize,
) -> Option<Range<usize>> {
    let (count, offset) = (usize::try_from(ends.length).ok()?, usize::try_from(ends.offset).ok()?);
    (ends.n_buffers == 2 && !ends.buffers.is_null() && dtype.size() > 2).then_some(())?;
    let end_of = |run: usize| {
        let slot = offset.checked_add(run).filter(|_| run < count)?;
        // SAFETY: the array has this buffer, and the slot is one of its own.
        usize::try_from(integer(unsafe { entries(ends, 1, slot..slot + 1, dtype.size()) }?)).ok()
    };
    let (mut first, mut past) = (0, count);
    while first < past {
        let middle = first.midpoint(past);
        (first, past) =
            if end_of(middle)? <= slots.start { (middle + 1, past) } else { (first, middle) };
    }
    let (mut run, mut slot) = (first, slots.start);
    while slot < slots.end {
        (slot, run) = (end_of(run).filter(|&next| next > slot)?.min(slots.end), run + 1);
        extend(all, &((end + slot - slots.start) as u64).to_le_bytes()[..dtype.size()]);
    }
    Some(first..run)
}
