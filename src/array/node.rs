//! The tree of an array's buffers, wherever they live.

use std::ops::{Deref, Range};
use std::sync::Arc;

use arrow_buffer::bit_chunk_iterator::UnalignedBitChunk;
use arrow_buffer::bit_iterator::BitSliceIterator;
use arrow_buffer::bit_util::get_bit;
use smallvec::SmallVec;

use super::integers::Integers;
use super::region::Region;
use crate::dtype::DType;
use crate::error::Result;
use crate::memory::AnyBackend;

/// Arrow's `ArrayData` without the type, and with buffers that need not be readable.
///
/// Whoever makes one has checked the sizes that follow from its length, and its children's types.
/// Offsets, keys and run ends may lie in memory that foreign code can change, so whoever reads one
/// checks it.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub(super) len: usize,
    /// The first slot of each buffer but the validity. A struct, a fixed-size list and a sparse union
    /// pass it on to their children.
    pub(super) offset: usize,
    /// `Some(0)` if there is no validity bitmap.
    pub(super) null_count: Option<usize>,
    /// The bitmap, and the first slot's bit in it.
    pub(super) validity: Option<(Region, usize)>,
    pub(super) buffers: SmallVec<[Region; 1]>,
    /// A dictionary's values count as its child.
    pub(super) children: Vec<Node>,
    /// The C interface does not say how long string data is. If that cannot be read, the data
    /// buffers have the right address and a length of 0, and this holds what tells their lengths:
    /// the last offset, or a view type's list of them.
    pub(super) lengths: Option<Box<Region>>,
}

impl Node {
    /// `len` slots without nulls.
    #[inline(always)]
    pub(crate) fn new(
        len: usize,
        buffers: impl IntoIterator<Item = Region>,
        children: Vec<Self>,
    ) -> Self {
        // Most have one buffer or none, for which `collect` takes longer than all the rest.
        let mut rest = buffers.into_iter();
        let mut buffers =
            rest.next().map_or_else(SmallVec::new, |first| SmallVec::from_buf([first]));
        rest.for_each(|buffer| buffers.push(buffer));
        Self {
            len,
            offset: 0,
            null_count: Some(0),
            validity: None,
            buffers,
            children,
            lengths: None,
        }
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn offset(&self) -> usize {
        self.offset
    }

    #[inline]
    pub(crate) fn buffers(&self) -> &[Region] {
        &self.buffers
    }

    #[inline]
    pub(crate) fn children(&self) -> &[Self] {
        &self.children
    }

    /// False if it is known without reading the bitmap that there are none.
    #[inline]
    pub(crate) fn may_have_nulls(&self) -> bool {
        self.null_count != Some(0)
    }

    /// Whether it is known without reading the bitmap that there are some.
    #[cfg(feature = "cuda")]
    pub(crate) fn has_counted_nulls(&self) -> bool {
        self.null_count.is_some_and(|count| count > 0)
    }

    /// The validity bitmap, which has to be readable, unless it is known to hold no nulls.
    #[inline]
    pub(crate) fn nulls(&self) -> Option<Nulls<'_>> {
        let (bits, offset) = self.validity()?;
        Some(Nulls { bits: bits.bytes(), offset: *offset })
    }

    /// The validity bitmap on any device, and the first slot's bit in it.
    #[inline]
    pub(crate) fn validity(&self) -> Option<&(Region, usize)> {
        self.validity.as_ref().filter(|_| self.may_have_nulls())
    }

    /// One of the buffers, which has to be readable, from this node's first slot.
    #[inline]
    pub(crate) fn integers(&self, buffer: usize, dtype: DType) -> Integers<'_> {
        Integers::new(&self.buffers[buffer], dtype).skip(self.offset)
    }

    /// The buffer that holds one row of a string or binary view type, and the row's bytes there. Neither
    /// has been checked.
    pub(crate) fn view(&self, row: usize) -> Option<(usize, Range<usize>)> {
        let (words, slot) = (Integers::new(&self.buffers[0], DType::U32), self.offset + row);
        let (buffer, start, len) = match words.get(4 * slot)? {
            // Up to 12 bytes lie in the view itself.
            len @ ..=12 => (0, 16 * slot + 4, len),
            len => (words.get(4 * slot + 2)?.checked_add(1)?, words.get(4 * slot + 3)?, len),
        };
        Some((buffer, start..start.checked_add(len)?))
    }

    #[inline]
    pub(crate) fn slice(&self, slots: Range<usize>) -> Self {
        assert!(slots.start <= slots.end && slots.end <= self.len);
        let mut part = self.clone();
        part.null_count = match self.null_count {
            _ if slots.is_empty() => Some(0),
            count if slots.len() == self.len => count,
            count => count.filter(|&count| count == 0),
        };
        (part.len, part.offset) = (slots.len(), self.offset + slots.start);
        part.validity.iter_mut().for_each(|(_, offset)| *offset += slots.start);
        part
    }

    /// One field of a struct, without the struct's own nulls.
    #[inline]
    pub(crate) fn field(&self, index: usize) -> Self {
        let start = if self.len == 0 { 0 } else { self.offset };
        self.children[index].slice(start..start + self.len)
    }

    /// This node with a bitmap that has a bit for each slot, of which `null_count` are clear.
    pub(crate) fn with_validity(self, bits: Region, null_count: Option<usize>) -> Self {
        assert!(self.offset == 0 && bits.len() >= self.len.div_ceil(8));
        Self { null_count, validity: Some((bits, 0)), ..self }
    }

    /// This node's length and nulls, with these buffers and children.
    pub(crate) fn with_contents(
        self,
        buffers: impl IntoIterator<Item = Region>,
        children: Vec<Self>,
    ) -> Self {
        Self {
            null_count: self.null_count,
            validity: self.validity,
            ..Self::new(self.len, buffers, children)
        }
    }

    /// A struct of these fields, with this struct's nulls.
    pub(crate) fn with_fields(&self, fields: Vec<Self>) -> Self {
        let (null_count, validity) = (self.null_count, self.validity.clone());
        Self { null_count, validity, ..Self::new(self.len, [], fields) }
    }

    /// A struct's fields as [`field`](Self::field) gives them, and the struct without any.
    pub(crate) fn into_fields(mut self) -> (Arc<[Self]>, Self) {
        let rows = if self.len == 0 { 0..0 } else { self.offset..self.offset + self.len };
        let mut fields = std::mem::take(&mut self.children);
        for field in fields.iter_mut().filter(|field| field.len != rows.len()) {
            *field = field.slice(rows.clone());
        }
        (fields.into(), Self { offset: 0, ..self })
    }

    /// Whether [`count_nulls`](Self::count_nulls) has anything to count.
    #[inline]
    pub(crate) fn has_uncounted_nulls(&self) -> bool {
        self.null_count.is_none() || self.children.iter().any(Self::has_uncounted_nulls)
    }

    /// Counts the nulls of the whole tree where that has not been done, and drops bitmaps that hold
    /// none. Bitmaps that the host cannot read stay as they are.
    #[inline]
    pub(crate) fn count_nulls(&mut self) {
        if let (Some((bits, offset)), None) = (&self.validity, self.null_count)
            && bits.is_readable()
        {
            let valid = UnalignedBitChunk::new(bits.bytes(), *offset, self.len).count_ones();
            self.null_count = Some(self.len - valid);
        }
        if !self.may_have_nulls() {
            self.validity = None;
        }
        self.children.iter_mut().for_each(Self::count_nulls);
    }

    /// Waits for transfers into pinned or managed memory. Device memory is an error.
    pub(crate) fn make_readable(&mut self) -> Result<()> {
        self.try_for_each_buffer(&mut Region::make_readable)
    }

    /// Visits the buffers of the whole tree, always in the same order.
    pub(crate) fn try_for_each_buffer(
        &mut self,
        visit: &mut dyn FnMut(&mut Region) -> Result<()>,
    ) -> Result<()> {
        let validity = self.validity.iter_mut().map(|(bits, _)| bits);
        validity.chain(&mut self.buffers).try_for_each(&mut *visit)?;
        self.children.iter_mut().try_for_each(|child| child.try_for_each_buffer(visit))
    }

    /// The backend of the first buffer that has one.
    pub(crate) fn backend(&self) -> Option<Arc<AnyBackend>> {
        let mut backend = None;
        self.any_buffer(&mut |region| {
            backend = region.backend();
            backend.is_some()
        });
        backend
    }

    /// Whether any buffer of the whole tree passes `test`.
    pub(crate) fn any_buffer(&self, test: &mut dyn FnMut(&Region) -> bool) -> bool {
        self.validity.iter().map(|(bits, _)| bits).chain(&self.buffers).any(&mut *test)
            || self.children.iter().any(|child| child.any_buffer(test))
    }
}

/// A validity bitmap that the host can read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Nulls<'a> {
    pub(crate) bits: &'a [u8],
    /// The bit of slot 0.
    pub(crate) offset: usize,
}

impl<'a> Nulls<'a> {
    #[inline]
    pub(crate) fn is_null(self, slot: usize) -> bool {
        !get_bit(self.bits, self.offset + slot)
    }

    /// The runs of valid slots among `slots`.
    #[inline]
    pub(crate) fn valid_runs(self, slots: Range<usize>) -> impl Iterator<Item = Range<usize>> + 'a {
        BitSliceIterator::new(self.bits, self.offset + slots.start, slots.len())
            .map(move |(start, end)| slots.start + start..slots.start + end)
    }

    /// The null slots among `slots`.
    pub(crate) fn nulls(self, slots: Range<usize>) -> impl Iterator<Item = usize> + 'a {
        let after = move |start| self.first_null(start..slots.end);
        std::iter::successors(after(slots.start), move |&slot| after(slot + 1))
    }

    #[inline]
    pub(crate) fn first_null(self, slots: Range<usize>) -> Option<usize> {
        let first = self.valid_runs(slots.clone()).next().filter(|run| run.start == slots.start);
        Some(first.map_or(slots.start, |run| run.end)).filter(|&slot| slot < slots.end)
    }
}

/// A node among others that were allocated together, such as the columns of one batch. Sharing it
/// costs no allocation and touches none of its buffers.
#[derive(Clone)]
pub(crate) struct SharedNode {
    nodes: Arc<[Node]>,
    index: usize,
}

impl SharedNode {
    #[inline]
    pub(crate) fn new(nodes: &Arc<[Node]>, index: usize) -> Self {
        Self { nodes: Arc::clone(nodes), index }
    }

    /// The node for changing it, from now on apart from the others.
    pub(crate) fn make_mut(&mut self) -> &mut Node {
        if self.nodes.len() > 1 {
            *self = Node::clone(self).into();
        }
        &mut Arc::make_mut(&mut self.nodes)[0]
    }

    pub(crate) fn into_inner(mut self) -> Node {
        std::mem::replace(self.make_mut(), Node::new(0, [], Vec::new()))
    }
}

impl From<Node> for SharedNode {
    #[inline]
    fn from(node: Node) -> Self {
        Self { nodes: Arc::new([node]), index: 0 }
    }
}

impl Deref for SharedNode {
    type Target = Node;

    #[inline]
    fn deref(&self) -> &Node {
        &self.nodes[self.index]
    }
}
