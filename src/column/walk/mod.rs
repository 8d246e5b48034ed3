//! Following a tree of buffers from its rows to its values, as its [`ColumnLayout`] directs.
//!
//! A slot is an index into one array of the tree. The host has to be able to read the offsets, keys and
//! bitmaps, and each offset and key is checked as it is read. The values may lie on any device.

mod bytes;
mod leaf;
mod ragged_row;
mod structs;
mod tree;

use std::ops::Range;

pub(super) use self::bytes::Bytes;
pub(super) use self::leaf::Leaf;
pub(super) use self::ragged_row::RaggedRow;
pub(super) use self::structs::Sparse;
pub(super) use self::tree::{Chunks, Parts, Tree};
use crate::array::{Integers, Node, Nulls, run_of};
use crate::column::fault::{Outcome, Problem, malformed, relocate};
use crate::column::row_type::describe_shape;
use crate::column::schema::{Binary, ColumnLayout, Encoding, LevelType, Link};
use crate::layout::Axes;

/// One array of the tree, and the levels that lead from it to the values.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    node: &'a Node,
    levels: &'a [LevelType],
    layout: &'a ColumnLayout,
}

/// An array of the tree whose slots each refer to slots of a child, as a list or a dictionary does.
#[derive(Clone, Copy)]
pub(crate) struct Level<'a> {
    kind: &'a LevelType,
    node: &'a Node,
    pub(crate) slots: Slots<'a>,
    pub(crate) child: Place<'a>,
}

/// A [`Link`] with its buffers.
#[derive(Clone, Copy)]
pub(crate) enum Slots<'a> {
    Fixed { size: usize, offset: usize },
    List(Integers<'a>),
    ListView { starts: Integers<'a>, sizes: Integers<'a> },
    Dictionary(Integers<'a>),
    RunEnd { ends: Integers<'a>, offset: usize },
    Bytes(Bytes<'a>),
}

/// What some consecutive slots of a level hold.
pub(crate) enum Run<'a> {
    /// These slots are null.
    Null(Range<usize>),
    /// These slots of the level below.
    Child(Range<usize>),
    /// One slot of the level below, `count` times.
    Repeat {
        child: usize,
        count: usize,
    },
    Sparse(Sparse<'a>),
}

impl<'a> Place<'a> {
    #[inline]
    pub(crate) fn new(node: &'a Node, layout: &'a ColumnLayout) -> Self {
        Self { node, levels: &layout.levels, layout }
    }

    #[inline]
    pub(crate) fn node(self) -> &'a Node {
        self.node
    }

    #[inline]
    pub(crate) fn is_leaf(self) -> bool {
        self.levels.is_empty()
    }

    /// The index of the first stored axis that lies inside a slot of this array.
    #[inline]
    pub(crate) fn axis(self) -> usize {
        match self.levels.first() {
            Some(level) => level.axes.start,
            None => self.layout.levels.last().map_or(0, |level| level.axes.end),
        }
    }

    /// The next level down, or `None` if this array holds the values.
    #[inline(always)]
    pub(crate) fn level(self) -> Option<Level<'a>> {
        let (kind, levels) = self.levels.split_first()?;
        let (lists, skip) = match &kind.tensors {
            None => (self.node, 0),
            Some(tensors) => (&self.node.children()[tensors.values], self.node.offset()),
        };
        // A binary type has no child array: its bytes are in its own buffers.
        let child = Place { node: lists.children().last().unwrap_or(lists), levels, ..self };
        Some(Level { kind, node: self.node, slots: Slots::new(kind.link, lists, skip), child })
    }

    /// The array of values under this place, found without reading a buffer.
    #[inline(always)]
    pub(crate) fn leaf(self) -> Leaf<'a> {
        let mut node = self.node;
        for level in self.levels {
            node = level.path().fold(node, |node, child| &node.children()[child]);
        }
        let bytes = match self.layout.levels.last() {
            Some(&LevelType { link: Link::Bytes(binary, size), .. }) => Some((binary, size)),
            _ => None,
        };
        Leaf { node, encoding: self.layout.encoding, bytes }
    }

    /// The innermost slot at which slot 0 starts, if every level is a fixed-size list without nulls.
    #[inline]
    pub(crate) fn dense_start(self) -> Option<usize> {
        let (mut node, mut start) = (self.node, 0);
        for level in self.levels {
            let size = match level.link {
                _ if level.tensors.is_some() || node.may_have_nulls() => return None,
                Link::Fixed(size) => size,
                Link::Bytes(Binary::Fixed(width), size) if width.is_multiple_of(size) => {
                    (width / size) as usize
                }
                _ => return None,
            };
            (start, node) =
                ((node.offset() + start) * size, node.children().first().unwrap_or(node));
        }
        (self.layout.encoding != Encoding::Null).then_some(start)
    }

    /// Whether some level is run-end encoded, so that a slot is found by a search.
    pub(crate) fn has_runs(self) -> bool {
        self.levels.iter().any(|level| matches!(level.link, Link::RunEnd(_)))
    }

    /// Whether all slots here have equally many values, whatever the buffers say.
    pub(crate) fn has_fixed_sizes(self) -> bool {
        let is_fixed = |level: &LevelType| {
            matches!(level.link, Link::Fixed(_) | Link::Bytes(Binary::Fixed(_), _))
        };
        self.levels.iter().all(is_fixed)
    }

    /// The value slots under `slots`, null or not, provided that each slot has `width` of them.
    pub(crate) fn slots_under_nulls(
        mut self,
        mut slots: Range<usize>,
        width: usize,
    ) -> Option<Range<usize>> {
        let expected = slots.len() * width;
        while let Some(level) = self.level().filter(|_| !slots.is_empty()) {
            if !matches!(
                level.kind.link,
                Link::Fixed(_) | Link::List(_) | Link::Bytes(Binary::Fixed(_), _)
            ) {
                return None;
            }
            (self, slots) = (level.child, level.span_of_all(slots).ok()?);
        }
        Some(slots).filter(|slots| slots.len() == expected)
    }

    /// The outermost list or tensor in `slot`, with its slot there. `None` if that is null.
    #[inline(always)]
    pub(crate) fn list_at(mut self, mut slot: usize) -> Outcome<Option<(Level<'a>, usize)>> {
        while let Some(level) = self.level().filter(|level| !level.is_null(slot)) {
            if !level.kind.is_transparent {
                return Ok(Some((level, slot)));
            }
            (self, slot) = (level.child, level.span(slot)?.start);
        }
        Ok(None)
    }

    /// The array that holds the items of the outermost lists or tensors.
    pub(crate) fn items(self) -> Self {
        match self.level() {
            Some(level) if level.kind.is_transparent => level.child.items(),
            level => level.map_or(self, |level| level.child),
        }
    }

    /// Visits the outermost lists or tensors in `slots`. A run is visited once, however long it is.
    pub(crate) fn for_each_list(
        self,
        slots: Range<usize>,
        visit: &mut dyn FnMut(Level<'a>, Range<usize>) -> Outcome,
    ) -> Outcome {
        match self.level() {
            None => Ok(()),
            Some(level) if !level.kind.is_transparent => visit(level, slots),
            Some(level) => level.runs(slots, &[], &mut |run| match run {
                Run::Null(_) | Run::Sparse(_) => Ok(()),
                Run::Child(slots) => level.child.for_each_list(slots, visit),
                Run::Repeat { child, .. } => level.child.for_each_list(child..child + 1, visit),
            }),
        }
    }
}

impl<'a> Slots<'a> {
    /// The slots of `node`, without the first `skip`.
    #[inline(always)]
    pub(crate) fn new(link: Link, node: &'a Node, skip: usize) -> Self {
        let integers = |buffer, dtype| node.integers(buffer, dtype).skip(skip);
        match link {
            Link::Fixed(size) => Self::Fixed { size, offset: node.offset() + skip },
            Link::Bytes(Binary::Fixed(width), size) if width.is_multiple_of(size) => {
                Self::Fixed { size: (width / size) as usize, offset: node.offset() }
            }
            Link::Bytes(binary, size) => Self::Bytes(Bytes { node, binary, size }),
            Link::List(dtype) => Self::List(integers(0, dtype)),
            Link::ListView(dtype) => {
                Self::ListView { starts: integers(0, dtype), sizes: integers(1, dtype) }
            }
            Link::Dictionary(dtype) => Self::Dictionary(integers(0, dtype)),
            Link::RunEnd(dtype) => {
                Self::RunEnd { ends: node.children()[0].integers(0, dtype), offset: node.offset() }
            }
        }
    }

    /// The child slots of `slot`, checked against a child of `len` slots.
    #[inline(always)]
    pub(crate) fn span(&self, slot: usize, len: usize) -> Outcome<Range<usize>> {
        #[inline(always)]
        fn span(slots: &Slots<'_>, slot: usize, len: usize) -> Option<Range<usize>> {
            match *slots {
                Slots::Fixed { size, offset } => {
                    Some((offset + slot) * size..(offset + slot + 1) * size)
                }
                Slots::List(offsets) => offsets.between(slot),
                Slots::ListView { starts, sizes } => {
                    let start = starts.get(slot)?;
                    Some(start..start.checked_add(sizes.get(slot)?)?)
                }
                Slots::Dictionary(keys) => {
                    keys.get(slot).and_then(|key| Some(key..key.checked_add(1)?))
                }
                Slots::Bytes(_) => None,
                Slots::RunEnd { ends, offset } => {
                    let run = run_of(ends, len, offset + slot);
                    Some(run..run + 1)
                }
            }
        }
        match span(self, slot, len) {
            Some(span) if span.start <= span.end && span.end <= len => Ok(span),
            _ => malformed("an offset or key points outside its values", slot),
        }
    }
}

impl<'a> Level<'a> {
    /// The stored axes that this level adds.
    #[inline]
    pub(crate) fn axes(&self) -> Range<usize> {
        self.kind.axes.clone()
    }

    /// The lengths of this level's axes, as far as the field declares or the caller states them.
    #[inline]
    fn declared(&self) -> &'a [Option<usize>] {
        &self.child.layout.dims[self.axes()]
    }

    #[inline]
    pub(crate) fn nulls(&self) -> Option<Nulls<'a>> {
        self.node.nulls()
    }

    /// Whether the level stores nothing for each slot, not even a bit, so that a few bytes can
    /// describe billions of slots.
    pub(crate) fn is_implicit(&self) -> bool {
        matches!(self.slots, Slots::Fixed { .. } | Slots::RunEnd { .. })
            && self.kind.tensors.is_none()
            && !self.node.may_have_nulls()
    }

    /// Whether each slot is a list of any length, with nothing to check but its offsets.
    #[inline]
    pub(crate) fn is_plain_list(&self) -> bool {
        self.kind.tensors.is_none() && matches!(self.declared(), [None])
    }

    /// Whether this level is a struct that holds its list beside other fields, such as a shape.
    pub(crate) fn has_parts(&self) -> bool {
        self.kind.tensors.is_some()
    }

    #[inline(always)]
    pub(crate) fn is_null(&self, slot: usize) -> bool {
        self.nulls().is_some_and(|nulls| nulls.is_null(slot))
            || (self.kind.tensors.is_some() && self.lacks_a_part(slot))
    }

    /// The children of one slot.
    #[inline(always)]
    pub(crate) fn span(&self, slot: usize) -> Outcome<Range<usize>> {
        match (&self.slots, self.kind.link) {
            (Slots::Bytes(bytes), _) => bytes.span(slot),
            (slots, Link::Bytes(..)) => slots.span(slot, usize::MAX),
            (slots, _) => slots.span(slot, self.child.node.len()),
        }
    }

    /// The children of some slots of an implicit level, or of one slot of any.
    pub(crate) fn span_of_all(&self, slots: Range<usize>) -> Outcome<Range<usize>> {
        Ok(self.span(slots.start)?.start..self.span(slots.end - 1)?.end)
    }

    /// The children of some `slots`, if they are plain lists that each have `size`.
    #[inline]
    pub(crate) fn even_span(&self, slots: Range<usize>, size: usize) -> Option<Range<usize>> {
        let is_even = match self.slots {
            Slots::Fixed { size: own, .. } => own == size,
            Slots::List(offsets) => offsets.rise_evenly(slots.clone(), size),
            _ => false,
        };
        let count =
            slots.len().checked_mul(size).filter(|_| is_even && self.kind.tensors.is_none())?;
        self.span_of_all(slots).ok().filter(|span| span.len() == count)
    }

    /// The stored shape of a slot. It is checked against the declared one.
    pub(crate) fn shape(&self, slot: usize) -> Outcome<Axes<usize>> {
        let len = self.sparse(slot)?.map_or(self.span(slot)?.len(), |sparse| sparse.len);
        let declared = self.declared();
        let (shape, is_right) = match self.stored_shape(slot)? {
            Some(shape) if product(&shape) != len => {
                return malformed(
                    format!("a tensor of the shape {shape:?} has {len} values"),
                    slot,
                );
            }
            Some(shape) => {
                let agree =
                    |(&found, known): (&usize, &Option<usize>)| known.is_none_or(|it| it == found);
                let is_right =
                    shape.len() == declared.len() && shape.iter().zip(declared).all(agree);
                (shape, is_right)
            }
            None => {
                let known =
                    declared.iter().flatten().fold(1, |all: usize, &it| all.saturating_mul(it));
                let free = len.checked_div(known).unwrap_or(0);
                let shape: Axes<usize> = declared.iter().map(|dim| dim.unwrap_or(free)).collect();
                if product(&shape) == len {
                    (shape, true)
                } else {
                    (Axes::from_slice(&[len]), false)
                }
            }
        };
        if is_right {
            return Ok(shape);
        }
        match declared.iter().copied().collect::<Option<Vec<usize>>>() {
            Some(expected) => {
                let hint = "the field or the stated `shape` gives every row that shape, so mend that or drop such rows";
                Problem::Ragged { expected, found: shape.to_vec(), hint }.at(slot)
            }
            None => malformed(
                format!(
                    "values of the shape {shape:?} cannot have the shape {}, which the field or the stated `shape` gives them; mend that, or drop such rows",
                    describe_shape(declared)
                ),
                slot,
            ),
        }
    }

    /// Visits what `slots` hold, in order and each slot once, checking that lists have `shape`.
    pub(crate) fn runs(
        &self,
        slots: Range<usize>,
        shape: &[usize],
        visit: &mut dyn FnMut(Run<'a>) -> Outcome,
    ) -> Outcome {
        let mut next = slots.start;
        let mut valid = |run: Range<usize>| {
            if next < run.start {
                relocate(visit(Run::Null(next..run.start)), |_| next)?;
            }
            next = run.end;
            if run.is_empty() { Ok(()) } else { self.valid_runs(run, shape, visit) }
        };
        let end = slots.end..slots.end;
        match self.nulls() {
            _ if self.kind.tensors.is_some() => {
                slots.filter(|&slot| !self.is_null(slot)).try_for_each(|slot| valid(slot..slot + 1))
            }
            Some(nulls) => nulls.valid_runs(slots).try_for_each(&mut valid),
            None => valid(slots),
        }?;
        valid(end)
    }

    fn valid_runs(
        &self,
        slots: Range<usize>,
        shape: &[usize],
        visit: &mut dyn FnMut(Run<'a>) -> Outcome,
    ) -> Outcome {
        if let Some(sparse) = self.sparse(slots.start)? {
            self.check_shape(slots.start, shape)?;
            return relocate(visit(Run::Sparse(sparse)), |_| slots.start);
        }
        let size = product(shape);
        let mut children = |first: usize, span: Range<usize>| {
            relocate(visit(Run::Child(span.clone())), |child| {
                first + child.saturating_sub(span.start) / size.max(1)
            })
        };
        if let Some(span) =
            (slots.len() >= 8).then(|| self.even_span(slots.clone(), size)).flatten()
        {
            return children(slots.start, span);
        }
        match self.slots {
            Slots::RunEnd { ends, offset } => self.repeats(ends, offset, slots, visit),
            Slots::Fixed { size: own, .. } if own == size && self.kind.tensors.is_none() => {
                children(slots.start, self.span_of_all(slots)?)
            }
            _ => {
                let (mut first, mut run) =
                    (slots.start, self.span_of_shape(slots.start, shape, size)?);
                for slot in slots.start + 1..slots.end {
                    match self.span_of_shape(slot, shape, size) {
                        Ok(span) if span.start == run.end => run.end = span.end,
                        // The earlier slots come first, so that the fault does not depend on the chunks.
                        span => {
                            children(first, run)?;
                            (first, run) = (slot, span?);
                        }
                    }
                }
                children(first, run)
            }
        }
    }

    #[inline(always)]
    fn span_of_shape(&self, slot: usize, shape: &[usize], size: usize) -> Outcome<Range<usize>> {
        let span = self.span(slot)?;
        if span.len() != size || self.kind.tensors.is_some() {
            self.check_shape(slot, shape)?;
            if span.len() != size {
                return malformed("the offsets changed while they were read", slot);
            }
        }
        Ok(span)
    }

    fn check_shape(&self, slot: usize, expected: &[usize]) -> Outcome {
        let found = self.shape(slot)?;
        if found[..] == *expected {
            return Ok(());
        }
        let hint = match self.kind.axes.start {
            0 => {
                "use `pad` or `to_ragged`, and for chosen rows give those the result of Arrow's own `take`"
            }
            _ => {
                "only the outermost lists may differ in length, so pad the inner ones by themselves (`flatten()` in pyarrow and `values()` in Rust give them)"
            }
        };
        Problem::Ragged { expected: expected.to_vec(), found: found.to_vec(), hint }.at(slot)
    }

    fn repeats(
        &self,
        ends: Integers<'_>,
        offset: usize,
        slots: Range<usize>,
        visit: &mut dyn FnMut(Run<'a>) -> Outcome,
    ) -> Outcome {
        let runs = self.child.node.len();
        let (mut slot, mut child) = (slots.start, run_of(ends, runs, offset + slots.start));
        while slot < slots.end {
            let Some(end) = ends.get(child).filter(|&end| end > offset + slot && child < runs)
            else {
                return malformed("the run ends do not cover the rows in rising order", slot);
            };
            let count = (end - offset).min(slots.end) - slot;
            relocate(visit(Run::Repeat { child, count }), |_| slot)?;
            (slot, child) = (slot + count, child + 1);
        }
        Ok(())
    }
}

/// The number of elements. It saturates, since a shape that comes from data may be anything.
fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &extent| extent.saturating_mul(product))
}
