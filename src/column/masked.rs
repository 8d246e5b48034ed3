//! Which rows of a column are null.

use std::ops::Range;

use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer, bit_util};

use super::device;
use super::fault::Outcome;
use super::level::{Place, Run};
use super::reader::Reader;
use super::storage::Encoding;
use crate::error::Result;
use crate::memory::vec_with_capacity;
use crate::tensor::{Options, gpu};

impl Reader {
    /// `None` if no row is null. A single chunk's own bitmap is shared, and not copied.
    pub(crate) fn row_nulls(&self, options: &Options) -> Result<Option<NullBuffer>> {
        if self.is_away() {
            let flags = device::row_validity(self, options)?;
            let Some(bits) = flags.map_or(Ok(None), |it| it.pack_on_gpu(&options.for_step()))?
            else {
                return self.fetched(false, options)?.row_nulls(options);
            };
            let bits = BooleanBuffer::new(
                gpu::fetch(bits, options)?.into_arrow()?,
                0,
                self.chunks().len(),
            );
            return Ok(Some(NullBuffer::new(bits)).filter(|nulls| nulls.null_count() > 0));
        }
        let chunks = self.chunks().list();
        match chunks {
            [only] if has_own_nulls(only.rows()) => return only.rows().node().to_nulls(),
            _ if chunks
                .iter()
                .all(|it| has_own_nulls(it.rows()) && !it.rows().node().may_have_nulls()) =>
            {
                return Ok(None);
            }
            _ => {}
        }
        let rows = self.chunks().len();
        let mut valid = Bits { bytes: vec_with_capacity(rows.div_ceil(8))?, len: 0 };
        valid.bytes.resize(rows.div_ceil(8), 0);
        self.for_each_part(&self.all(), |chunk, rows| valid.push_rows(chunk.rows(), rows))?;
        let nulls = NullBuffer::new(BooleanBuffer::new(Buffer::from_vec(valid.bytes), 0, rows));
        Ok(Some(nulls).filter(|nulls| nulls.null_count() > 0))
    }

    /// The same as one bool for each row, on the column's device.
    #[cfg(feature = "extension-module")]
    pub(crate) fn valid_rows(&self, options: &Options) -> Result<crate::Tensor> {
        use crate::{CopyPolicy, Tensor};
        let (device, rows) = (self.chunks().device(), self.chunks().len());
        if rows > 0
            && let Some(flags) = device::row_validity(self, options)?
        {
            return Ok(flags);
        }
        let flags = match self.row_nulls(options)? {
            Some(nulls) => {
                let field = arrow_schema::Field::new("", arrow_schema::DataType::Boolean, false);
                let flags = arrow_array::BooleanArray::new(nulls.into_inner(), None);
                Tensor::from_arrow(&field, std::sync::Arc::new(flags))?
            }
            None => Tensor::from(vec![true])
                .broadcast(&[rows])?
                .contiguous_with(&Options::new().copy(CopyPolicy::Always))?,
        };
        flags.to_device(device)
    }
}

/// Whether the outermost array's bitmap alone says which rows are null.
fn has_own_nulls(place: Place<'_>) -> bool {
    match place.level() {
        Some(level) => level.child.axis() > 0 && !level.has_parts(),
        None => place.leaf().encoding != Encoding::Null,
    }
}

/// A bitmap of zeros that has room for every row, and is written up to `len`.
struct Bits {
    bytes: Vec<u8>,
    len: usize,
}

impl Bits {
    fn push(&mut self, is_valid: bool, count: usize) {
        if is_valid {
            (self.len..self.len + count).for_each(|row| bit_util::set_bit(&mut self.bytes, row));
        }
        self.len += count;
    }

    fn push_rows(&mut self, place: Place<'_>, slots: Range<usize>) -> Outcome {
        match place.level() {
            // A slot of the level below is still a whole row.
            Some(level) if level.child.axis() == 0 => {
                return level.runs(slots, &[], &mut |run| {
                    match run {
                        Run::Null(slots) => self.push(false, slots.len()),
                        Run::Sparse(_) => self.push(true, 1),
                        Run::Child(slots) => self.push_rows(level.child, slots)?,
                        Run::Repeat { child, count } => {
                            self.push_rows(level.child, child..child + 1)?;
                            self.push(bit_util::get_bit(&self.bytes, self.len - 1), count - 1);
                        }
                    }
                    Ok(())
                });
            }
            Some(level) => slots.for_each(|slot| self.push(!level.is_null(slot), 1)),
            None => {
                let leaf = place.leaf();
                let is_null = |slot| leaf.nulls().is_some_and(|nulls| nulls.is_null(slot));
                slots.for_each(|slot| {
                    self.push(leaf.encoding != Encoding::Null && !is_null(slot), 1)
                });
            }
        }
        Ok(())
    }
}
