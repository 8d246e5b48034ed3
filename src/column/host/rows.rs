//! Reading adjacent slots of a column, level by level.

use std::ops::Range;

use super::values::Converter;
use crate::column::fault::{Outcome, Problem};
use crate::column::input::{ResolvedColumn, Selection};
use crate::column::job::Content;
use crate::column::schema::Encoding;
use crate::column::walk::{Place, Run, Slots, Sparse};
use crate::error::Result;
use crate::kernel::{Isa, Out};

/// One pass over a column, which writes either its values or its validity mask.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub(super) column: &'a ResolvedColumn,
    pub(super) content: Content,
    pub(super) isa: Isa,
}

impl<'a> Pass<'a> {
    #[inline]
    pub(super) fn new(column: &'a ResolvedColumn, content: Content) -> Self {
        Self { column, content, isa: Isa::best() }
    }

    /// The bytes of one element of the result.
    #[inline]
    pub(super) fn size(self) -> usize {
        if self.content == Content::Values { self.column.dtype().size() } else { 1 }
    }

    /// What is written for a null at the depth of the stored `axis`, where 0 is a whole row.
    #[inline]
    pub(super) fn fill(self, axis: usize) -> Option<&'a [u8]> {
        if self.content == Content::Values { self.column.fill(axis) } else { Some(&[0]) }
    }

    /// Checks rows that have no values to copy, but may still have nulls or ragged lists to report.
    pub(super) fn check(self, rows: &Selection<'_>) -> Result<()> {
        let mut survey = self.column.survey(self.content == Content::Validity);
        self.column.for_each_part(rows, |chunk, rows| survey.visit(chunk.rows(), rows))
    }

    /// Appends the values under `slots`, in their stored order. Slots without values go to `check` instead.
    #[inline]
    pub(super) fn read(self, place: Place<'_>, slots: Range<usize>, out: &mut Out<'_>) -> Outcome {
        if !place.is_leaf() {
            return self.read_lists(place, slots, out);
        }
        let (leaf, axis) = (place.leaf(), place.axis());
        match (leaf.encoding, self.content) {
            _ if slots.is_empty() => Ok(()),
            (Encoding::Null, _) => self.nulls(axis, slots, out),
            (_, Content::Values) => self.converter(leaf.encoding, axis).read(leaf, slots, out),
            (_, Content::Validity) => {
                super::values::validity(self.isa, leaf, slots, out);
                Ok(())
            }
        }
    }

    #[inline]
    pub(super) fn converter(self, encoding: Encoding, axis: usize) -> Converter<'a> {
        Converter { cast: self.column.cast(encoding), fill: self.column.fill(axis), isa: self.isa }
    }

    fn read_lists(self, place: Place<'_>, slots: Range<usize>, out: &mut Out<'_>) -> Outcome {
        let level = place.level().expect("it is not the values");
        if let Slots::Dictionary(_) | Slots::RunEnd { .. } = level.slots
            && self.decode(place, slots.clone(), out).is_some()
        {
            return Ok(());
        }
        level.runs(slots, &self.column.dims()[level.axes()], &mut |run| match run {
            Run::Null(slots) => self.nulls(place.axis(), slots, out),
            Run::Sparse(sparse) => self.read_sparse(level.child, sparse, 0..sparse.len, out),
            Run::Child(children) => self.read(level.child, children, out),
            Run::Repeat { child, count } => {
                let start = out.position();
                self.read(level.child, child..child + 1, out)?;
                out.repeat_since(start, count - 1);
                Ok(())
            }
        })
    }

    /// Appends the `wanted` elements of a sparse vector whose values are at `place`.
    pub(super) fn read_sparse(
        self,
        place: Place<'_>,
        sparse: Sparse<'_>,
        wanted: Range<usize>,
        out: &mut Out<'_>,
    ) -> Outcome {
        let (zero, size, mut next) =
            (u8::from(self.content == Content::Validity), self.size(), wanted.start);
        sparse.for_each(|index, slot| {
            if !wanted.contains(&index) {
                return Ok(());
            }
            out.push_byte(zero, (index - std::mem::replace(&mut next, index + 1)) * size);
            self.read(place, slot..slot + 1, out)
        })?;
        out.push_byte(zero, (wanted.end - next) * size);
        Ok(())
    }

    /// Appends the fill for null `slots` that have the stored axes from `axis` on.
    fn nulls(self, axis: usize, slots: Range<usize>, out: &mut Out<'_>) -> Outcome {
        let Some(fill) = self.fill(axis) else { return Problem::Null.at(slots.start) };
        out.repeat(fill, slots.len() * self.column.width(axis));
        Ok(())
    }
}
