//! Binary values as lists of numbers.
//!
//! A row may start at any byte, and in a view type in any buffer. So that rows are still ranges of
//! slots, each buffer has a separate range of slots for each misalignment. Adjacent rows of whole
//! numbers then have adjacent slots.

use std::ops::Range;

use bytemuck::pod_read_unaligned as read;

use super::fault::{Outcome, malformed};
use crate::array::{Node, Region};
use crate::dtype::DType;

/// How a binary type finds each row's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Binary {
    Fixed(u32),
    /// By offsets of this type.
    Offsets(DType),
    Views,
}

/// An array of a binary type, whose bytes are numbers of `size` bytes.
#[derive(Clone, Copy)]
pub(super) struct Bytes<'a> {
    pub(super) node: &'a Node,
    pub(super) binary: Binary,
    pub(super) size: u32,
}

impl<'a> Bytes<'a> {
    /// The slots that each buffer has for each misalignment.
    fn stride(self) -> usize {
        isize::MAX as usize / self.node.buffers().len() / self.size as usize
    }

    /// The buffers that hold nothing but values.
    pub(super) fn data(self) -> &'a [Region] {
        &self.node.buffers()[usize::from(!matches!(self.binary, Binary::Fixed(_)))..]
    }

    /// The slots of one row.
    pub(super) fn span(self, row: usize) -> Outcome<Range<usize>> {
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
    pub(super) fn find(self, row: usize) -> Option<(usize, Range<usize>)> {
        let slot = self.node.offset() + row;
        match self.binary {
            Binary::Fixed(width) => Some((0, slot * width as usize..(slot + 1) * width as usize)),
            Binary::Offsets(dtype) => {
                let offsets = self.node.integers(0, dtype);
                Some((1, offsets.get(row)?..offsets.get(row + 1)?))
            }
            Binary::Views => {
                let view: [u32; 4] =
                    read(self.node.buffers()[0].bytes().get(slot * 16..slot * 16 + 16)?);
                let [len, _, buffer, start] = view.map(|word| word as usize);
                // Up to 12 bytes lie in the view itself.
                let (buffer, start) =
                    if len <= 12 { (0, slot * 16 + 4) } else { (buffer.checked_add(1)?, start) };
                Some((buffer, start..start.checked_add(len)?))
            }
        }
    }

    /// The buffer that holds these slots of rows, and where they lie in it.
    #[inline]
    pub(super) fn locate(self, slots: Range<usize>) -> (&'a Region, Range<usize>) {
        let (size, stride) = (self.size as usize, self.stride());
        let (part, first) = (slots.start / stride, slots.start % stride);
        let start = first * size + part % size;
        (&self.node.buffers()[part / size], start..start + slots.len() * size)
    }
}
