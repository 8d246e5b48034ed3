//! The innermost values of a column.

use std::ops::Range;

use super::bytes::Bytes;
use crate::array::{Node, Nulls, Region};
use crate::column::schema::{Binary, Encoding};

/// The array that holds a column's values, under all its lists and dictionaries.
#[derive(Clone, Copy)]
pub(crate) struct Leaf<'a> {
    pub(crate) node: &'a Node,
    pub(crate) encoding: Encoding,
    /// Set if the values are the bytes of a binary type: that type, and the size of one value.
    pub(crate) bytes: Option<(Binary, u32)>,
}

impl<'a> Leaf<'a> {
    /// The buffers that hold values, as opposed to offsets or views.
    pub(crate) fn buffers(self) -> &'a [Region] {
        self.bytes.map_or(self.node.buffers(), |(binary, size)| {
            Bytes { node: self.node, binary, size }.data()
        })
    }

    /// Whether the values are the bytes of a binary type, and so have no array of their own.
    pub(crate) fn is_bytes(self) -> bool {
        self.bytes.is_some()
    }

    #[inline]
    pub(crate) fn nulls(self) -> Option<Nulls<'a>> {
        self.node.nulls().filter(|_| self.bytes.is_none())
    }

    /// Whether there is a bitmap that may hold nulls. The bitmap is not read, so it may be on a GPU.
    #[inline]
    pub(crate) fn may_have_nulls(self) -> bool {
        self.bytes.is_none() && self.node.may_have_nulls()
    }

    #[inline]
    pub(crate) fn first_null(self, slots: Range<usize>) -> Option<usize> {
        match self.encoding {
            Encoding::Null => slots.min(),
            _ => self.nulls()?.first_null(slots),
        }
    }

    /// The buffer that holds the values in `slots`, and their bytes there. Not for bit-packed booleans.
    #[inline]
    pub(crate) fn locate(self, slots: Range<usize>) -> (&'a Region, Range<usize>) {
        if let Some((binary, size)) = self.bytes {
            return Bytes { node: self.node, binary, size }.locate(slots);
        }
        let size = match self.encoding {
            Encoding::Decimal { width, .. } => width.into(),
            encoding => encoding.dtype().size(),
        };
        let offset = self.node.offset();
        (&self.node.buffers()[0], (offset + slots.start) * size..(offset + slots.end) * size)
    }

    /// The bytes of the values in `slots`, which the host has to be able to read.
    #[inline]
    pub(crate) fn bytes(self, slots: Range<usize>) -> &'a [u8] {
        let (region, bytes) = self.locate(slots);
        if bytes.is_empty() { &[] } else { &region.bytes()[bytes] }
    }

    /// The bitmap of booleans, and the bit of `slot`.
    pub(crate) fn bits(self, slot: usize) -> (&'a [u8], usize) {
        (self.node.buffers()[0].bytes(), self.node.offset() + slot)
    }
}
