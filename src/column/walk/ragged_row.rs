//! One list or tensor of a ragged column.

use std::ops::Range;

use super::{Level, Place, Sparse};
use crate::column::fault::Outcome;
use crate::layout::Axes;

/// A row as a sequence of items: a list's, or a tensor's elements.
pub(crate) struct RaggedRow<'a> {
    level: Level<'a>,
    slot: usize,
    /// The row's slots on the level below, or for a sparse row the range of its elements.
    span: Range<usize>,
    pub(crate) sparse: Option<Sparse<'a>>,
    /// How many of the level's axes are ragged. The others make up one item of `per_item` slots.
    axes: usize,
    per_item: usize,
}

impl<'a> RaggedRow<'a> {
    /// Finds a row, or `None` if it is null. The caller has to [relocate](crate::column::fault) a fault.
    #[inline(always)]
    pub(crate) fn find(rows: Place<'a>, row: usize) -> Outcome<Option<Self>> {
        rows.list_at(row)?.map(|(level, slot)| Self::new(level, slot)).transpose()
    }

    /// A valid slot of the chunk's outermost lists.
    #[inline(always)]
    pub(crate) fn new(level: Level<'a>, slot: usize) -> Outcome<Self> {
        let mut row =
            Self { level, slot, span: level.span(slot)?, sparse: None, axes: 1, per_item: 1 };
        if !level.is_plain_list() {
            row.sparse = level.sparse(slot)?;
            row.span = row.sparse.map_or(row.span, |sparse| 0..sparse.len);
            row.axes = level.child.layout.ragged_axes.unwrap_or(0);
            row.per_item = level.shape(slot)?[row.axes..].iter().product();
        }
        Ok(row)
    }

    /// The number of items.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        if self.per_item == 1 { self.span.len() } else { self.span.len() / self.per_item }
    }

    /// The lengths of the ragged axes, in the stored order.
    #[inline]
    pub(crate) fn shape(&self) -> Outcome<Axes<usize>> {
        if self.axes == 1 {
            return Ok(Axes::from_buf_and_len([self.len(), 0, 0, 0], 1));
        }
        self.level.shape(self.slot)
    }

    /// The array that holds the items.
    #[inline]
    pub(crate) fn place(&self) -> Place<'a> {
        self.level.child
    }

    /// The slots of some of the row's `items` in [`place`](Self::place).
    #[inline]
    pub(crate) fn slots(&self, items: Range<usize>) -> Range<usize> {
        self.span.start + items.start * self.per_item..self.span.start + items.end * self.per_item
    }
}
