//! Leaving out what no row refers to, before an array is copied.

use std::ops::Range;

use arrow_buffer::Buffer;
use arrow_buffer::bit_chunk_iterator::BitChunks;
use arrow_data::{BufferSpec, layout};
use arrow_schema::DataType;

use super::arrow::zero_offset;
use super::integers::run_of;
use super::node::Node;
use super::region::Region;
use super::types::{child_types, native_dtype, offset_type, slots_per_row};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::memory::vec_with_capacity;

impl Node {
    /// The same rows of a readable array, with known null counts and buffers that start at the first
    /// row. A dictionary's values, a view type's data and a dense union's children stay whole.
    pub(crate) fn trimmed(&self, data_type: &DataType) -> Result<Self> {
        let (len, rows) = (self.len, self.offset..self.offset + self.len);
        let mut node = self.with_fields(Vec::new());
        node.count_nulls();
        if let Some((bits, offset)) = &mut node.validity {
            (*bits, *offset) = (slice_bits(bits, *offset..*offset + len)?, 0);
        }
        let mut specs = layout(data_type).buffers.into_iter();
        let extra = usize::from(offset_type(data_type).is_some());
        for buffer in &self.buffers {
            node.buffers.push(match specs.next() {
                _ if buffer.is_empty() => buffer.clone(),
                Some(BufferSpec::BitMap) => slice_bits(buffer, rows.clone())?,
                Some(BufferSpec::FixedWidth { byte_width, .. }) => {
                    buffer.slice(rows.start * byte_width..(rows.end + extra) * byte_width)
                }
                _ => buffer.clone(),
            });
        }
        let used = match (data_type, offset_type(data_type)) {
            (_, Some(dtype)) => Some(node.rebase_offsets(dtype)?),
            (DataType::ListView(_), _) => Some(node.rebase_views(DType::I32)?),
            (DataType::LargeListView(_), _) => Some(node.rebase_views(DType::I64)?),
            (DataType::RunEndEncoded(..), _) if len == 0 => Some(0..0),
            // The ends stay as they are, so the array keeps its offset.
            (DataType::RunEndEncoded(ends, _), _) => {
                node.offset = rows.start;
                let dtype = native_dtype(ends.data_type()).expect("run ends are integers");
                let (ends, runs) = (self.children[0].integers(0, dtype), self.children[0].len);
                Some(run_of(ends, runs, rows.start)..run_of(ends, runs, rows.end - 1) + 1)
            }
            _ => slots_per_row(data_type).map(|slots| rows.start * slots..rows.end * slots),
        };
        if let (Some(used), [_, bytes], []) = (&used, &mut node.buffers[..], &self.children[..]) {
            *bytes = bytes.slice(within(used, bytes.len())?);
        }
        for (child, data_type) in self.children.iter().zip(child_types(data_type)) {
            node.children.push(match &used {
                Some(used) => child.slice(within(used, child.len)?).trimmed(data_type)?,
                None => child.trimmed(data_type)?,
            });
        }
        Ok(node)
    }

    /// Makes the offsets start at 0, and returns the range that they covered.
    fn rebase_offsets(&mut self, dtype: DType) -> Result<Range<usize>> {
        if self.len == 0 {
            self.buffers[0] = zero_offset(dtype.size()).into();
            return Ok(0..0);
        }
        let offsets = self.integers(0, dtype);
        let used =
            offsets.get(0).ok_or_else(outside)?..offsets.get(self.len).ok_or_else(outside)?;
        self.subtract(used.start, self.len + 1, dtype).map(|()| used)
    }

    /// Makes the lowest offset of list views 0, and returns the range that their rows covered.
    fn rebase_views(&mut self, dtype: DType) -> Result<Range<usize>> {
        let (starts, sizes, mut used) = (self.integers(0, dtype), self.integers(1, dtype), None);
        for row in 0..self.len {
            let (start, size) = starts.get(row).zip(sizes.get(row)).ok_or_else(outside)?;
            let all: &mut Range<usize> = used.get_or_insert(start..start);
            *all = all.start.min(start)..all.end.max(start.saturating_add(size));
        }
        let used = used.unwrap_or(0..0);
        self.subtract(used.start, self.len, dtype).map(|()| used)
    }

    /// Lowers the `count` integers of the first buffer by `amount`.
    fn subtract(&mut self, amount: usize, count: usize, dtype: DType) -> Result<()> {
        fn collect<T: arrow_buffer::ArrowNativeType>(
            values: impl ExactSizeIterator<Item = Option<usize>>,
        ) -> Result<Buffer> {
            let mut all = vec_with_capacity(values.len())?;
            for value in values {
                all.push(value.and_then(T::from_usize).ok_or_else(outside)?);
            }
            Ok(Buffer::from_vec(all))
        }
        if amount > 0 {
            let offsets = self.integers(0, dtype);
            let lowered = (0..count).map(|index| offsets.get(index)?.checked_sub(amount));
            let lowered =
                if dtype == DType::I32 { collect::<i32>(lowered) } else { collect::<i64>(lowered) };
            self.buffers[0] = lowered?.into();
        }
        Ok(())
    }
}

/// These bits from the start of a byte, which takes a copy unless they start one.
pub(super) fn slice_bits(bitmap: &Region, bits: Range<usize>) -> Result<Region> {
    if bits.start.is_multiple_of(8) {
        return Ok(bitmap.slice(bits.start / 8..bits.end.div_ceil(8)));
    }
    let mut words = vec_with_capacity(bits.len() / 64 + 1)?;
    words.extend(
        BitChunks::new(bitmap.bytes(), bits.start, bits.len()).iter_padded().map(u64::to_le),
    );
    Ok(Buffer::from_vec(words).slice_with_length(0, bits.len().div_ceil(8)).into())
}

pub(super) fn within(range: &Range<usize>, len: usize) -> Result<Range<usize>> {
    if range.start <= range.end && range.end <= len { Ok(range.clone()) } else { Err(outside()) }
}

pub(super) fn outside() -> Error {
    Error::invalid(
        "an offset or key points outside its values; validate the array where it is made, and do not write its buffers while it is in use",
    )
}
