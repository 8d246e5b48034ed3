//! Binary values as lists of numbers.
//!
//! A row may start at any byte, and in a view type in any buffer. So that rows are still ranges of
//! slots, each buffer has a separate range of slots for each misalignment. Adjacent rows of whole
//! numbers then have adjacent slots.

use std::ops::Range;

use crate::array::{Node, Region};
use crate::column::fault::{Outcome, malformed};
use crate::column::schema::Binary;

/// An array of a binary type, whose bytes are numbers of `size` bytes.
#[derive(Clone, Copy)]
pub(crate) struct Bytes<'a> {
    pub(crate) node: &'a Node,
    pub(crate) binary: Binary,
    pub(crate) size: u32,
}

impl<'a> Bytes<'a> {
    /// How many slot numbers are set aside for each pair of a buffer and a misalignment.
    fn stride(self) -> usize {
        isize::MAX as usize / self.node.buffers().len() / self.size as usize
    }

    /// The buffers that hold nothing but values.
    pub(crate) fn data(self) -> &'a [Region] {
        &self.node.buffers()[usize::from(!matches!(self.binary, Binary::Fixed(_)))..]
    }

    /// The slots of one row.
    pub(crate) fn span(self, row: usize) -> Outcome<Range<usize>> {
        let (size, stride) = (self.size as usize, self.stride());
        let inside = |(buffer, bytes): &(usize, Range<usize>)| {
            let len = self.node.buffers().get(*buffer).map(Region::len);
            bytes.start <= bytes.end
                && len.is_some_and(|len| bytes.end <= len && len / size < stride)
        };
        let Some((buffer, bytes)) = self.find(row).filter(inside) else {
            return malformed("an offset points outside its bytes", row);
        };
        if !bytes.len().is_multiple_of(size) {
            let len = bytes.len();
            return malformed(
                format!(
                    "{len} bytes are not a whole number of {size}-byte values; state another `stored` type, or drop such rows"
                ),
                row,
            );
        }
        let first = (buffer * size + bytes.start % size) * stride + bytes.start / size;
        Ok(first..first + bytes.len() / size)
    }

    /// A row's buffer, and its bytes there.
    pub(crate) fn find(self, row: usize) -> Option<(usize, Range<usize>)> {
        let slot = self.node.offset() + row;
        match self.binary {
            Binary::Fixed(width) => Some((0, slot * width as usize..(slot + 1) * width as usize)),
            Binary::Offsets(dtype) => Some((1, self.node.integers(0, dtype).between(row)?)),
            Binary::Views => self.node.view(row),
        }
    }

    /// The buffer that holds these slots of rows, and where they lie in it.
    #[inline]
    pub(crate) fn locate(self, slots: Range<usize>) -> (&'a Region, Range<usize>) {
        let (size, stride) = (self.size as usize, self.stride());
        let (part, first) = (slots.start / stride, slots.start % stride);
        let start = first * size + part % size;
        (&self.node.buffers()[part / size], start..start + slots.len() * size)
    }
}
