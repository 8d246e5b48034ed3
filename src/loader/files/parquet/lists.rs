//! Lists of numbers without nulls, such as embeddings and tokens, through the crate's column reader.
//!
//! Its Arrow reader decodes the same pages, and then spends as long again on looking at each value's
//! levels for nulls. Here the column reader's own counts show that there are none.

use std::sync::Arc;

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::{ArrowNativeType, Buffer};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::DataType as Physical;
use parquet::errors::ParquetError;

use super::column::ColumnPages;
use crate::loader::files::handle::Handle;

/// Appends the repetition levels of so many rows, and returns their values unless any is missing.
type ReadRows = dyn FnMut(usize, &mut Vec<i16>) -> Result<Option<Buffer>, ParquetError> + Send;

pub(super) struct Lists {
    data_type: DataType,
    item: DataType,
    read_rows: Box<ReadRows>,
    /// One for each value, which is 0 where a row starts.
    levels: Vec<i16>,
}

impl Lists {
    /// A column from the row `start` on, if its field is of this kind.
    pub(super) fn open(
        field: &Field,
        column: &ColumnPages,
        file: &Arc<Handle>,
        start: usize,
    ) -> Result<Option<Self>, ParquetError> {
        use DataType::*;
        let (List(item) | LargeList(item) | FixedSizeList(item, _)) = field.data_type() else {
            return Ok(None);
        };
        if !item.data_type().is_numeric() {
            return Ok(None);
        }
        let reader = get_column_reader(column.descriptor(), column.pages(file)?);
        let read_rows = match (reader, item.data_type()) {
            (ColumnReader::FloatColumnReader(it), Float32) => typed(it, start, Buffer::from_vec),
            (ColumnReader::DoubleColumnReader(it), Float64) => typed(it, start, Buffer::from_vec),
            (ColumnReader::Int64ColumnReader(it), Int64 | UInt64) => {
                typed(it, start, Buffer::from_vec)
            }
            (ColumnReader::Int32ColumnReader(it), Int32 | UInt32) => {
                typed(it, start, Buffer::from_vec)
            }
            // Parquet has no narrower integers, and keeps these in the low bits.
            (ColumnReader::Int32ColumnReader(it), Int16 | UInt16) => {
                typed(it, start, |wide| wide.iter().map(|&it| it as u16).collect())
            }
            (ColumnReader::Int32ColumnReader(it), Int8 | UInt8) => {
                typed(it, start, |wide| wide.iter().map(|&it| it as u8).collect())
            }
            _ => return Ok(None),
        };
        let (data_type, item) = (field.data_type().clone(), item.data_type().clone());
        Ok(Some(Self { data_type, item, read_rows: read_rows?, levels: Vec::new() }))
    }

    /// The next rows, or `None` if they are not all lists of at least one number, and of the right size.
    pub(super) fn read(&mut self, rows: usize) -> Result<Option<ArrayRef>, ParquetError> {
        self.levels.clear();
        let Some(values) = (self.read_rows)(rows, &mut self.levels)? else { return Ok(None) };
        let offsets = match self.data_type {
            DataType::FixedSizeList(_, size) => {
                let size = usize::try_from(size).unwrap_or(0);
                let fits = rows.checked_mul(size) == Some(self.levels.len());
                (fits && self.levels.iter().step_by(size).all(|&level| level == 0)).then(Vec::new)
            }
            DataType::List(_) => self.offsets::<i32>(rows),
            _ => self.offsets::<i64>(rows),
        };
        let Some(offsets) = offsets else { return Ok(None) };
        let items = ArrayData::builder(self.item.clone()).len(self.levels.len()).add_buffer(values);
        let lists = ArrayData::builder(self.data_type.clone()).len(rows).buffers(offsets);
        Ok(Some(make_array(lists.add_child_data(items.build()?).build()?)))
    }

    fn offsets<O: ArrowNativeType>(&self, rows: usize) -> Option<Vec<Buffer>> {
        let (mut offsets, end) = (Vec::with_capacity(rows + 1), O::from_usize(self.levels.len())?);
        for (block, levels) in self.levels.chunks(16).enumerate() {
            // Without a branch for each level, this is one vector comparison.
            if levels.iter().fold(false, |any, &level| any | (level == 0)) {
                let starts = (16 * block..).zip(levels).filter(|&(_, &level)| level == 0);
                offsets.extend(starts.map(|(start, _)| O::usize_as(start)));
            }
        }
        offsets.push(end);
        (offsets.len() == rows + 1 && offsets[0].as_usize() == 0).then(|| vec![offsets.into()])
    }
}

fn typed<T: Physical>(
    mut reader: ColumnReaderImpl<T>,
    start: usize,
    to_buffer: fn(Vec<T::T>) -> Buffer,
) -> Result<Box<ReadRows>, ParquetError> {
    if reader.skip_records(start)? != start {
        return Err(ParquetError::EOF("a column has too few rows".into()));
    }
    let mut definitions = Vec::new();
    Ok(Box::new(move |rows, levels| {
        let mut values = Vec::with_capacity(definitions.len());
        definitions.clear();
        let counts =
            reader.read_records(rows, Some(&mut definitions), Some(levels), &mut values)?;
        Ok((counts == (rows, levels.len(), levels.len())).then(|| to_buffer(values)))
    }))
}
