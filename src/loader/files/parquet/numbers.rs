//! Numbers and lists of them, straight from their pages.
//!
//! The crate's Arrow reader expands two levels for each value, and then looks at each. Here they stay runs, and
//! a run without nulls costs nothing for each of its values.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::{ArrowNativeType, BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};
use bytemuck::Pod;
use parquet::basic::Type;

use super::column::ColumnPages;
use super::hybrid::Run;
use super::values::{OpenPage, reserve};
use crate::error::Result;
use crate::kernel::{Isa, packed};
use crate::loader::files::handle::{Handle, damaged};

pub(super) struct Numbers {
    page: OpenPage,
    data_type: DataType,
    item: DataType,
    /// The bytes of a stored value.
    size: usize,
    is_list: bool,
    /// The definition level of a value, and the lowest one of an item, null or not.
    defined: u8,
    listed: u8,
    /// How many values the last rows had.
    expected: usize,
}

/// The levels of some rows.
#[derive(Default)]
struct Levels {
    len: usize,
    /// For lists, the first of each row.
    starts: Vec<usize>,
    /// For lists. They end after the last that is not a value's.
    definitions: Vec<u8>,
    /// For any other column, a set bit for each null. It ends in the same way.
    bits: Vec<u8>,
}

impl Numbers {
    /// A column from the row `start` on, if it is of this kind.
    pub(super) fn open(
        field: &Field,
        column: &ColumnPages,
        file: &Arc<Handle>,
        start: usize,
    ) -> Result<Option<Self>> {
        use DataType::*;
        let descriptor = column.descriptor();
        let (item, is_list) = match field.data_type() {
            List(item) | LargeList(item) | FixedSizeList(item, 1..) => (item.data_type(), true),
            other => (other, false),
        };
        let size = match (descriptor.physical_type(), item) {
            (Type::FLOAT, Float32)
            | (Type::INT32, Int8 | Int16 | Int32 | UInt8 | UInt16 | UInt32 | Date32) => 4,
            (Type::DOUBLE, Float64) | (Type::INT64, Int64 | UInt64 | Timestamp(..)) => 8,
            (Type::FIXED_LEN_BYTE_ARRAY, Float16) if descriptor.type_length() == 2 => 2,
            _ => return Ok(None),
        };
        let (defined, repeated) = (descriptor.max_def_level(), descriptor.max_rep_level());
        if !column.has_usual_encodings
            || repeated != i16::from(is_list)
            || defined > 1 + 2 * repeated
        {
            return Ok(None);
        }
        let (defined, (own, file)) = (defined as u8, (column.clone(), Arc::clone(file)));
        let widths = [usize::from(is_list), (u8::BITS - defined.leading_zeros()) as usize];
        let page = OpenPage::new(
            own.pages(&file).map_err(damaged)?,
            move || own.dictionary(&file),
            widths,
        )?;
        let listed = defined - u8::from(descriptor.self_type().is_optional());
        let (data_type, item) = (field.data_type().clone(), item.clone());
        let mut numbers =
            Self { page, data_type, item, size, is_list, defined, listed, expected: 0 };
        let skipped = numbers.page.skip_pages(start).and_then(|skipped| {
            let parts = (skipped..start).step_by(1024).map(|row| (start - row).min(1024));
            { parts }.try_for_each(|rows| match size {
                2 => numbers.decode::<u16>(rows, None).map(drop),
                4 => numbers.decode::<u32>(rows, None).map(drop),
                _ => numbers.decode::<u64>(rows, None).map(drop),
            })
        });
        if numbers.page.is_foreign { Ok(None) } else { skipped.map(|()| Some(numbers)) }
    }

    /// The next rows, or `None` at a page that only the crate's reader can decode.
    pub(super) fn read(&mut self, rows: usize) -> Result<Option<ArrayRef>> {
        if let Some(array) = self.view(rows)? {
            return Ok(Some(array));
        }
        // Parquet has no narrower integers, and keeps these in the low bits.
        let array = match (self.size, self.item.primitive_width()) {
            (4, Some(1)) => {
                self.typed(rows, |all: Vec<u32>| all.iter().map(|&it| it as u8).collect())
            }
            (4, Some(2)) => {
                self.typed(rows, |all: Vec<u32>| all.iter().map(|&it| it as u16).collect())
            }
            (2, _) => self.typed::<u16>(rows, Buffer::from_vec),
            (4, _) => self.typed::<u32>(rows, Buffer::from_vec),
            _ => self.typed::<u64>(rows, Buffer::from_vec),
        };
        if self.page.is_foreign { Ok(None) } else { array.map(Some) }
    }

    /// The next rows without a copy, if they are numbers without nulls that one page holds as Arrow would.
    fn view(&mut self, rows: usize) -> Result<Option<ArrayRef>> {
        if self.is_list || self.item.primitive_width() != Some(self.size) || self.page.left < rows {
            return Ok(None);
        }
        if self.defined > 0
            && !matches!(self.page.definitions.peek(rows)?, (Run::Repeated(1), len) if len == rows)
        {
            return Ok(None);
        }
        let Some(bytes) = self.page.borrow(rows, self.size) else { return Ok(None) };
        self.page.definitions.advance(rows * usize::from(self.defined));
        self.page.left -= rows;
        let array =
            ArrayData::builder(self.item.clone()).len(rows).add_buffer(bytes.into()).build();
        Ok(Some(make_array(array.map_err(damaged)?)))
    }

    fn typed<T: Pod>(&mut self, rows: usize, to_buffer: fn(Vec<T>) -> Buffer) -> Result<ArrayRef> {
        let mut values = Vec::new();
        reserve(&mut values, self.expected + self.expected / 8)?;
        let mut levels = self.decode(rows, Some(&mut values))?;
        self.expected = values.len();
        let (mut lists, mut items) = (None, None);
        if !levels.definitions.is_empty() {
            levels.definitions.resize(levels.len, self.defined);
            lists = Some(self.remove_missing_lists(&mut levels)?);
            let all = &levels.definitions;
            items = (all.len() > values.len())
                .then(|| BooleanBuffer::collect_bool(all.len(), |it| all[it] == self.defined));
        } else if !self.is_list && values.len() < rows {
            levels.bits.resize(rows.div_ceil(8), 0);
            let present = !&BooleanBuffer::new(std::mem::take(&mut levels.bits).into(), 0, rows);
            items = Some(present);
        }
        if let Some(valid) = &items {
            values = spread(values, valid)?;
        }
        let items = ArrayData::builder(self.item.clone())
            .len(values.len())
            .nulls(items.map(NullBuffer::new));
        let items = items.add_buffer(to_buffer(values)).build().map_err(damaged)?;
        levels.starts.push(items.len());
        let offsets = match self.data_type {
            DataType::List(_) => vec![offsets::<i32>(&levels.starts)?],
            DataType::LargeList(_) => vec![offsets::<i64>(&levels.starts)?],
            DataType::FixedSizeList(_, size) => {
                let is_even = levels
                    .starts
                    .iter()
                    .enumerate()
                    .all(|(row, &start)| start == row * size as usize);
                is_even
                    .then(Vec::new)
                    .ok_or_else(|| damaged("a list has another size than its type"))?
            }
            _ => return Ok(make_array(items)),
        };
        let lists =
            ArrayData::builder(self.data_type.clone()).len(rows).nulls(lists).buffers(offsets);
        Ok(make_array(lists.add_child_data(items).build().map_err(damaged)?))
    }

    /// Takes the levels and values of so many rows, which may span pages.
    fn decode<T: Pod>(&mut self, rows: usize, mut values: Option<&mut Vec<T>>) -> Result<Levels> {
        let (mut levels, mut is_complete) = (Levels::default(), false);
        while !is_complete && self.page.fill()? {
            let count = if self.is_list {
                self.find_rows(rows, &mut levels)?
            } else {
                self.page.left.min(rows - levels.len)
            };
            let defined = self.define(count, &mut levels)?;
            self.page.values(defined, values.as_deref_mut())?;
            self.page.left -= count;
            // Only the next level tells that a list has ended.
            is_complete = if self.is_list { self.page.left > 0 } else { levels.len == rows };
        }
        match levels.starts.first() {
            Some(0) if levels.starts.len() == rows => Ok(levels),
            None if !self.is_list && levels.len == rows => Ok(levels),
            _ => Err(damaged("a column has too few rows")),
        }
    }

    /// Notes where rows start among the page's next levels, up to the start of one more than `rows`. It returns the
    /// number of those levels.
    fn find_rows(&mut self, rows: usize, levels: &mut Levels) -> Result<usize> {
        let mut count = 0;
        while count < self.page.left {
            let (at, wanted) = (levels.len + count, rows - levels.starts.len());
            let (run, len) = self.page.repetitions.peek(self.page.left - count)?;
            let used = match run {
                Run::Repeated(1) => len,
                Run::Repeated(0) => {
                    levels.starts.extend(at..at + len.min(wanted));
                    len.min(wanted)
                }
                Run::Repeated(_) => return Err(damaged("a level is too high")),
                Run::Packed(bytes, first) => {
                    let mut starts = (0..len)
                        .filter(|it| bytes[(first + it) / 8] >> ((first + it) % 8) & 1 == 0);
                    levels.starts.extend(starts.by_ref().take(wanted).map(|it| at + it));
                    starts.next().unwrap_or(len)
                }
            };
            self.page.repetitions.advance(used);
            count += used;
            if used < len {
                break;
            }
        }
        Ok(count)
    }

    /// Takes the page's next `count` definition levels, and returns how many of them are values'.
    fn define(&mut self, count: usize, levels: &mut Levels) -> Result<usize> {
        let (end, top, width) =
            (levels.len + count, u32::from(self.defined), self.page.definitions.width);
        let (mut missing, mut unpacked) = (0, [0; 512]);
        while levels.len < end && top > 0 {
            let (run, mut len) = self.page.definitions.peek(end - levels.len)?;
            if matches!(run, Run::Repeated(level) if level == top) {
                // Nothing is noted.
            } else if !self.is_list {
                missing += note_nulls(run, levels.len..levels.len + len, &mut levels.bits)?;
            } else {
                len = len.min(unpacked.len());
                let own = &mut unpacked[..len];
                match run {
                    Run::Repeated(level) => own.fill(level),
                    Run::Packed(bytes, first) => {
                        packed::unpack(Isa::best(), bytes, width, first, own)
                    }
                }
                if own.iter().fold(false, |any, &level| any | (level > top)) {
                    return Err(damaged("a level is too high"));
                }
                missing += own.iter().map(|&level| u32::from(level < top)).sum::<u32>() as usize;
                let more = levels.len + len - levels.definitions.len();
                reserve(&mut levels.definitions, more)?;
                levels.definitions.resize(levels.len, self.defined);
                levels.definitions.extend(own.iter().map(|&level| level as u8));
            }
            self.page.definitions.advance(len);
            levels.len += len;
        }
        levels.len = end;
        Ok(count - missing)
    }

    /// Leaves one level for each item, and returns the lists' nulls. An empty or null list has a level and no item, but a
    /// null one of a fixed size gets that many null items.
    fn remove_missing_lists(&self, levels: &mut Levels) -> Result<NullBuffer> {
        let (all, mut items) = (&levels.definitions, Vec::new());
        let size =
            if let DataType::FixedSizeList(_, size) = self.data_type { size as usize } else { 0 };
        let valid = BooleanBuffer::collect_bool(levels.starts.len(), |row| {
            all[levels.starts[row]] + 1 >= self.listed
        });
        reserve(&mut items, all.len().max(size.saturating_mul(valid.len())))?;
        for row in 0..levels.starts.len() {
            let own =
                &all[levels.starts[row]..levels.starts.get(row + 1).copied().unwrap_or(all.len())];
            levels.starts[row] = items.len();
            match *own {
                [level] if level < self.listed => {
                    items.resize(items.len() + if valid.value(row) { 0 } else { size }, 0)
                }
                _ if own.iter().fold(false, |any, &level| any | (level < self.listed)) => {
                    return Err(damaged("a list that is empty or null has items"));
                }
                _ => items.extend_from_slice(own),
            }
        }
        levels.definitions = items;
        Ok(NullBuffer::new(valid))
    }
}

/// Sets the bit of each of these `rows` whose level of one bit is 0, and returns their number.
fn note_nulls(run: Run<'_>, rows: Range<usize>, bits: &mut Vec<u8>) -> Result<usize> {
    if bits.len() < rows.end / 8 + 2 {
        bits.resize(rows.end / 8 + 64, 0);
    }
    let mut count = 0;
    for done in (0..rows.len()).step_by(8) {
        let levels = match run {
            Run::Repeated(0) => 0,
            Run::Repeated(_) => return Err(damaged("a level is too high")),
            Run::Packed(bytes, first) => {
                let (at, next) = ((first + done) / 8, bytes.get((first + done) / 8 + 1));
                u16::from_le_bytes([bytes[at], next.copied().unwrap_or(0)]) >> (first % 8)
            }
        };
        let (nulls, at) = (!levels & ((1 << (rows.len() - done).min(8)) - 1), rows.start + done);
        let [low, high] = (nulls << (at % 8)).to_le_bytes();
        (bits[at / 8], bits[at / 8 + 1]) = (bits[at / 8] | low, high);
        count += usize::from(SET_BEFORE[usize::from(nulls)][8]);
    }
    Ok(count)
}

/// For each byte, how many of its bits are set before each bit and in all.
static SET_BEFORE: [[u8; 9]; 256] = {
    let (mut table, mut index) = ([[0; 9]; 256], 0);
    while index < 256 * 9 {
        table[index / 9][index % 9] = ((index / 9) & ((1 << (index % 9)) - 1)).count_ones() as u8;
        index += 1;
    }
    table
};

/// Moves `values` apart to where `valid` has its set bits. A null gets the next value, which takes no branch.
fn spread<T: Pod>(mut values: Vec<T>, valid: &BooleanBuffer) -> Result<Vec<T>> {
    let (mut all, mut next) = (Vec::<[T; 8]>::new(), 0);
    reserve(&mut all, valid.len().div_ceil(8))?;
    values.extend([T::zeroed(); 8]);
    all.extend(valid.sliced().iter().take(valid.len().div_ceil(8)).map(|&byte| {
        let (own, before) = (&values[next..][..8], &SET_BEFORE[usize::from(byte)]);
        next += usize::from(before[8]);
        std::array::from_fn(|it| own[usize::from(before[it] & 7)])
    }));
    let mut all = all.into_flattened();
    all.truncate(valid.len());
    Ok(all)
}

fn offsets<O: ArrowNativeType>(starts: &[usize]) -> Result<Buffer> {
    O::from_usize(starts[starts.len() - 1])
        .ok_or_else(|| damaged("a few rows have more items than a list can count"))?;
    Ok(starts.iter().map(|&start| O::usize_as(start)).collect())
}
