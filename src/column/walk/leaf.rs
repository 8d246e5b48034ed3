//! The innermost values of a column.

use std::ops::Range;

use super::bytes::Bytes;
use crate::array::{Node, Nulls, Region};
use crate::column::schema::{Binary, Encoding};

/// The innermost values.
#[derive(Clone, Copy)]
pub(crate) struct Leaf<'a> {
    pub(crate) node: &'a Node,
    pub(crate) encoding: Encoding,
    /// The level above, if the values are its bytes.
    pub(crate) bytes: Option<(Binary, u32)>,
}

impl<'a> Leaf<'a> {
    #[inline]
    pub(crate) fn len(self) -> usize {
        self.node.len()
    }

    /// The buffers that hold values, and no structure.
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

    /// The same without reading the bitmap.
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

    /// The buffer that holds these values of whole bytes, and where they lie in it.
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

    /// Their bytes, which have to be readable.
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
