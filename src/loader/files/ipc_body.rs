//! Reading only some columns and rows of an IPC message.
//!
//! `arrow-ipc` decodes a whole body that is in memory. So the wanted bytes are read into a smaller
//! body, and a copy of the header is corrected to describe that.

use std::ops::Range;

use arrow_buffer::{BooleanBuffer, Buffer};
use arrow_data::{BufferSpec, layout};
use arrow_ipc::{MetadataVersion, root_as_message};
use arrow_schema::{DataType, FieldRef, Fields};

use super::handle::{Handle, damaged};
use crate::array::types::{child_fields, offset_type, slots_per_row};
use crate::error::Result;
use crate::memory::vec_with_capacity;

pub(super) struct Message {
    pub(super) start: u64,
    /// It has been verified.
    header: Vec<u8>,
    pub(super) body: Range<u64>,
}

pub(super) fn to_size(declared: i64) -> Result<usize> {
    usize::try_from(declared).map_err(|_| damaged(format!("it declares a size of {declared}")))
}

/// Whether some rows of this type can be read without the others.
pub(super) fn has_slices(data_type: &DataType) -> bool {
    use DataType::*;
    let is_scattered = matches!(
        data_type,
        Utf8View | BinaryView | ListView(_) | LargeListView(_) | Union(..) | RunEndEncoded(..)
    );
    !is_scattered && child_fields(data_type).iter().all(|child| has_slices(child.data_type()))
}

impl Message {
    /// The message at `start`, or `None` for the marker of the end.
    pub(super) fn read(file: &Handle, start: u64) -> Result<Option<Self>> {
        let word = |at| file.read(at, 4).map(|it| i32::from_le_bytes([it[0], it[1], it[2], it[3]]));
        // Before Arrow 0.15 the length came first.
        let (len, at) = match word(start)? {
            -1 => (word(start + 4)?, start + 8),
            len => (len, start + 4),
        };
        if len == 0 {
            return Ok(None);
        }
        let header = file.read(at, to_size(len.into())?)?;
        let body_len = to_size(root_as_message(&header).map_err(damaged)?.bodyLength())?;
        let body = at + header.len() as u64..at + header.len() as u64 + body_len as u64;
        if body.end > file.len() {
            return Err(damaged("it ends inside a batch"));
        }
        Ok(Some(Self { start, header, body }))
    }

    pub(super) fn read_again(file: &Handle, start: u64) -> Result<Self> {
        Self::read(file, start)?.ok_or_else(|| damaged("it has changed"))
    }

    pub(super) fn header(&self) -> arrow_ipc::Message<'_> {
        root_as_message(&self.header).expect("it has been verified")
    }

    pub(super) fn is_compressed(&self) -> bool {
        self.header().header_as_record_batch().is_some_and(|batch| batch.compression().is_some())
    }

    /// The header and the body of a record batch that has only the rising `columns`, and with `rows`
    /// only those.
    pub(super) fn select(
        &self,
        file: &Handle,
        fields: &Fields,
        columns: &[usize],
        rows: Option<Range<usize>>,
    ) -> Result<(Vec<u8>, Buffer)> {
        let mut selection = self.selection(file)?;
        for (position, field) in fields.iter().enumerate() {
            match (columns.binary_search(&position).is_ok(), &rows) {
                (true, Some(rows)) => selection.slice(field.data_type(), rows.clone())?,
                (is_read, _) => _ = selection.whole(field.data_type(), is_read)?,
            }
        }
        if let Some((rows, at)) = rows.zip(selection.length) {
            selection.write(at, &[rows.len()]);
        }
        Ok((selection.header, Buffer::from_vec(selection.body)))
    }

    /// The bytes of the rising `columns`.
    pub(super) fn size_of(
        &self,
        file: &Handle,
        fields: &Fields,
        columns: &[usize],
    ) -> Result<usize> {
        let (mut selection, mut total) = (self.selection(file)?, 0_usize);
        for (position, field) in fields.iter().enumerate() {
            let bytes = selection.whole(field.data_type(), false)?;
            total = total.saturating_add(columns.binary_search(&position).map_or(0, |_| bytes));
        }
        Ok(total)
    }

    /// About the bytes of each column once it is decompressed. That size is in the body, so for any but a type of a
    /// fixed width it is taken to be four times the stored one.
    pub(super) fn decoded_sizes(&self, file: &Handle, fields: &Fields) -> Result<Vec<usize>> {
        fn width(data_type: &DataType) -> Option<usize> {
            match data_type {
                DataType::FixedSizeList(item, size) => {
                    width(item.data_type())?.checked_mul(usize::try_from(*size).ok()?)
                }
                _ => data_type.primitive_width(),
            }
        }
        let rows = to_size(self.header().header_as_record_batch().map_or(0, |it| it.length()))?;
        let (mut selection, factor) =
            (self.selection(file)?, if self.is_compressed() { 4 } else { 1 });
        let size = |field: &FieldRef| {
            let stored = selection.whole(field.data_type(), false)?.saturating_mul(factor);
            Ok(width(field.data_type()).map_or(stored, |it| it.saturating_mul(rows)))
        };
        fields.iter().map(size).collect()
    }

    /// Where the file has each column's buffers.
    pub(super) fn buffers(&self, file: &Handle, fields: &Fields) -> Result<Vec<Vec<Range<u64>>>> {
        let mut selection = self.selection(file)?;
        let column = |field: &FieldRef| {
            let first = selection.buffers.start;
            selection.whole(field.data_type(), false)?;
            let range = |at| {
                let (_, [offset, len]) = BodySelection::next(&self.header, &mut (at..at + 16))?;
                let [start, end] = [offset as u64, offset as u64 + len as u64];
                let place = |it| self.body.start.saturating_add(it).min(self.body.end);
                Ok(place(start)..place(end))
            };
            (first..selection.buffers.start).step_by(16).map(range).collect()
        };
        fields.iter().map(column).collect()
    }

    fn selection<'a>(&self, file: &'a Handle) -> Result<BodySelection<'a>> {
        let (message, missing) = (self.header(), || damaged("a batch lacks its buffers"));
        let batch = message.header_as_record_batch().ok_or_else(missing)?;
        let place = |bytes: &[u8]| {
            let start = bytes.as_ptr().addr() - self.header.as_ptr().addr();
            start..start + bytes.len()
        };
        let length = batch._tab.vtable().get(arrow_ipc::RecordBatch::VT_LENGTH);
        Ok(BodySelection {
            file,
            source: self.body.clone(),
            header: self.header.clone(),
            length: (length > 0).then(|| batch._tab.loc() + usize::from(length)),
            nodes: place(batch.nodes().ok_or_else(missing)?.bytes()),
            buffers: place(batch.buffers().ok_or_else(missing)?.bytes()),
            variadic: Vec::from_iter(batch.variadicBufferCounts().into_iter().flatten())
                .into_iter(),
            unions_have_nulls: message.version() < MetadataVersion::V5,
            is_compressed: self.is_compressed(),
            body: Vec::new(),
        })
    }
}

struct BodySelection<'a> {
    file: &'a Handle,
    /// Where the file has the whole body.
    source: Range<u64>,
    header: Vec<u8>,
    /// Where the header has the number of rows, unless that is 0.
    length: Option<usize>,
    /// Where the header has the arrays and the buffers that are still to come. Each is two `i64`: a
    /// length and a null count, or an offset and a length.
    nodes: Range<usize>,
    buffers: Range<usize>,
    variadic: std::vec::IntoIter<i64>,
    unions_have_nulls: bool,
    is_compressed: bool,
    body: Vec<u8>,
}

/// An entry's place in the header, and its two numbers.
type HeaderEntry = (usize, [usize; 2]);

impl BodySelection<'_> {
    fn next(header: &[u8], entries: &mut Range<usize>) -> Result<HeaderEntry> {
        let at =
            entries.step_by(16).next().ok_or_else(|| damaged("a batch has too few buffers"))?;
        entries.start = at + 16;
        let number = |at| to_size(i64::from_le(bytemuck::pod_read_unaligned(&header[at..at + 8])));
        Ok((at, [number(at)?, number(at + 8)?]))
    }

    fn write(&mut self, at: usize, numbers: &[usize]) {
        for (bytes, &number) in self.header[at..].chunks_exact_mut(8).zip(numbers) {
            bytes.copy_from_slice(&(number as u64).to_le_bytes());
        }
    }

    /// Copies some `items` of the next buffer, which have this width, or else all of it. Returns the
    /// places of its entry and of its bytes.
    fn copy(&mut self, items: Option<(Range<usize>, usize)>) -> Result<(usize, usize)> {
        let (at, [offset, len]) = Self::next(&self.header, &mut self.buffers)?;
        let (items, width) = items.unwrap_or((0..len, 1));
        let fits = items.end.checked_mul(width).is_some_and(|end| end <= len)
            && offset as u64 + len as u64 <= self.source.end - self.source.start;
        if !fits && !items.is_empty() {
            return Err(damaged("a buffer is too short, or lies outside its batch"));
        }
        let start = self.body.len().next_multiple_of(16);
        self.body.resize(start, 0);
        if !items.is_empty() {
            let from = self.source.start + (offset + items.start * width) as u64;
            self.file.append(from, items.len() * width, &mut self.body)?;
        }
        self.write(at, &[start, self.body.len() - start]);
        Ok((at, start))
    }

    /// Copies an array as it is, or passes over it. Returns its size.
    fn whole(&mut self, data_type: &DataType, is_read: bool) -> Result<usize> {
        Self::next(&self.header, &mut self.nodes)?;
        let layout = layout(data_type);
        let has_bitmap = layout.can_contain_null_mask
            || (self.unions_have_nulls && matches!(data_type, DataType::Union(..)));
        let variadic = if layout.variadic { self.variadic.next().unwrap_or(-1) } else { 0 };
        let mut size = 0_usize;
        for _ in 0..usize::from(has_bitmap) + layout.buffers.len() + to_size(variadic)? {
            let (_, [_, len]) = Self::next(&self.header, &mut self.buffers.clone())?;
            size = size.saturating_add(len);
            let (_, start) = self.copy((!is_read).then_some((0..0, 0)))?;
            // A compressed buffer starts with its size, and Arrow 58 and 59 abort if they cannot have that.
            if let Some(&size) = self.body[start..].first_chunk().filter(|_| self.is_compressed) {
                std::hint::black_box(vec_with_capacity::<u8>(to_size(
                    i64::from_le_bytes(size).max(0),
                )?)?);
            }
        }
        for child in child_fields(data_type) {
            size = size.saturating_add(self.whole(child.data_type(), is_read)?);
        }
        Ok(size)
    }

    /// Copies some rows of an array whose type [`has_slices`].
    fn slice(&mut self, data_type: &DataType, rows: Range<usize>) -> Result<()> {
        let (node, [len, nulls]) = Self::next(&self.header, &mut self.nodes)?;
        if rows.end > len {
            return Err(damaged("an array is too short for its rows"));
        }
        let layout = layout(data_type);
        let valid = match (layout.can_contain_null_mask, nulls) {
            (false, _) => 0,
            (true, 0) => self.copy(Some((0..0, 0))).map(|_| rows.len())?,
            (true, _) => self.bits(rows.clone())?,
        };
        self.write(node, &[rows.len(), rows.len() - valid]);
        let slots = slots_per_row(data_type).unwrap_or(0);
        let mut inner = rows.start.saturating_mul(slots)..rows.end.saturating_mul(slots);
        for spec in layout.buffers {
            match spec {
                BufferSpec::FixedWidth { byte_width, .. } if offset_type(data_type).is_some() => {
                    inner = self.offsets(rows.clone(), byte_width)?
                }
                BufferSpec::FixedWidth { byte_width, .. } => {
                    _ = self.copy(Some((rows.clone(), byte_width)))?
                }
                BufferSpec::VariableWidth => _ = self.copy(Some((inner.clone(), 1)))?,
                BufferSpec::BitMap | BufferSpec::AlwaysNull => _ = self.bits(rows.clone())?,
            }
        }
        child_fields(data_type).iter().try_for_each(|it| self.slice(it.data_type(), inner.clone()))
    }

    /// Copies these bits of the next buffer, and counts those that are set.
    fn bits(&mut self, bits: Range<usize>) -> Result<usize> {
        let (at, start) = self.copy(Some((bits.start / 8..bits.end.div_ceil(8), 1)))?;
        let bytes = Buffer::from_vec(self.body.split_off(start));
        let bits = BooleanBuffer::new(bytes, bits.start % 8, bits.len());
        self.body.extend_from_slice(&bits.sliced());
        self.write(at, &[start, self.body.len() - start]);
        Ok(bits.count_set_bits())
    }

    /// Copies the offsets of `rows` so that they start at 0, and returns the slots that they spanned.
    /// `arrow-ipc` checks that they rise.
    fn offsets(&mut self, rows: Range<usize>, width: usize) -> Result<Range<usize>> {
        if rows.is_empty() {
            let (at, start) = self.copy(Some((0..0, 0)))?;
            self.body.resize(start + width, 0);
            self.write(at, &[start, width]);
            return Ok(0..0);
        }
        let (_, start) = self.copy(Some((rows.start..rows.end + 1, width)))?;
        let (mut first, mut last) = (None, 0);
        for bytes in self.body[start..].chunks_exact_mut(width) {
            last = match width {
                4 => bytemuck::pod_read_unaligned::<i32>(bytes).into(),
                _ => bytemuck::pod_read_unaligned::<i64>(bytes),
            };
            let moved = last.saturating_sub(*first.get_or_insert(last));
            match width {
                4 => bytes.copy_from_slice(&i32::try_from(moved).unwrap_or(-1).to_ne_bytes()),
                _ => bytes.copy_from_slice(&moved.to_ne_bytes()),
            }
        }
        let first = to_size(first.unwrap_or(0))?;
        Ok(first..to_size(last)?.max(first))
    }
}
