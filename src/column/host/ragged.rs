//! Ragged rows, laid end to end or padded.

use std::ops::Range;

use super::gather::PICK_WEIGHT;
use super::rows::Pass;
use crate::column::chunks::Chunk;
use crate::column::fault::{Outcome, malformed, relocate};
use crate::column::job::{Content, Items};
use crate::column::level::Slots;
use crate::column::padding::PadOptions;
use crate::column::ragged_row::RaggedRow;
use crate::column::reader::{Pick, Selection};
use crate::error::Result;
use crate::kernel::{Out, Scratch, gather, strided};
use crate::layout::Layout;

impl Pass<'_> {
    /// Fills `out` with the items of all rows.
    pub(super) fn join(self, items: &Items, out: &mut Out<'_>) -> Result<()> {
        if out.remaining() == 0 {
            return self
                .check_items(&Selection::Range(0..self.column.chunks().len()), |len| Ok(0..len));
        }
        out.share_rows(items.len(), 1, |wanted, out| {
            let rows = items.row_of(wanted.start)..items.row_of(wanted.end - 1) + 1;
            let mut borders = items.offsets[rows.start..].windows(2);
            self.for_each_row(&Selection::Range(rows), |chunk, row| {
                let Some(&[start, end]) = borders.next() else {
                    unreachable!("each row has offsets")
                };
                let (start, end) = (start as usize, end as usize);
                match RaggedRow::find(chunk, row)? {
                    _ if start == end => Ok(()),
                    Some(row) if row.len() == end - start => {
                        let part = wanted.start.saturating_sub(start)..wanted.end.min(end) - start;
                        self.read_items(&row, part, out)
                    }
                    _ => malformed("the offsets changed while they were read", 0),
                }
            })
        })
    }

    /// Fills `out` with `rows`, each padded to `room`. Their validity has one element for each item.
    pub(super) fn pad(
        self,
        rows: &Selection<'_>,
        padding: &PadOptions,
        room: &[usize],
        out: &mut Out<'_>,
    ) -> Result<()> {
        if let (&[room], 0, Content::Values) = (room, out.remaining(), self.content) {
            // With no room, the rows have been checked to be empty or cut.
            return if room == 0 {
                Ok(())
            } else {
                self.check_items(rows, |len| Ok(padding.fit(len, room)?.0))
            };
        }
        let weight = if matches!(rows, Selection::Picks(_)) { PICK_WEIGHT } else { 1 };
        out.share_rows(rows.len(), weight, |part, out| {
            let (rows, mut scratch, mut index) = (rows.part(part), Scratch::default(), 0);
            self.for_each_row(&rows, |chunk, row| {
                if let (Selection::Picks(picks), Content::Values) = (&rows, self.content) {
                    self.prefetch(&picks[index..]);
                    index += 1;
                }
                match (RaggedRow::find(chunk, row)?, room) {
                    (row, &[room]) => self.pad_list(row, padding, room, &mut scratch, out),
                    (row, _) => self.pad_tensor(row, padding, room, &mut scratch, out),
                }
            })
        })
    }

    /// Whatever `visit` finds wrong is wrong with its row.
    #[inline]
    fn for_each_row(
        self,
        rows: &Selection<'_>,
        mut visit: impl FnMut(&Chunk, usize) -> Outcome,
    ) -> Result<()> {
        self.column.for_each_part(rows, |chunk, mut rows| {
            rows.try_for_each(|row| relocate(visit(chunk, row), |_| row))
        })
    }

    /// For items without values, which may still have nulls or ragged lists to report. `kept` tells
    /// which of a row's count.
    fn check_items(
        self,
        rows: &Selection<'_>,
        kept: impl Fn(usize) -> Outcome<Range<usize>>,
    ) -> Result<()> {
        let mut survey = self.column.survey(false);
        self.for_each_row(rows, |chunk, row| match RaggedRow::find(chunk, row)? {
            Some(row) => survey.visit_new(row.place(), row.slots(kept(row.len())?)),
            None => Ok(()),
        })
    }

    #[inline]
    fn read_items(self, row: &RaggedRow<'_>, items: Range<usize>, out: &mut Out<'_>) -> Outcome {
        self.read(row.place(), row.slots(items), out)
    }

    /// Starts fetching for lists of plain values, when `picks` are the next ones: the values of one
    /// that comes soon, and the offsets of a later one.
    #[inline]
    fn prefetch(self, picks: &[Pick]) {
        let lists = |index: usize| {
            let &Pick { chunk, row } = picks.get(index)?;
            Some((self.column.chunks().list()[chunk].rows().level()?, row))
        };
        if let Some((level, row)) = lists(16)
            && let Slots::List(offsets) = level.slots
        {
            gather::prefetch_line(offsets.address(row));
        }
        if let Some((level, row)) = lists(6).filter(|_| self.column.plain_dtype().is_some())
            && level.child.is_leaf()
            && let Ok(span) = level.span(row)
        {
            gather::prefetch(level.child.leaf().bytes(span));
        }
    }

    #[inline]
    fn pad_list(
        self,
        row: Option<RaggedRow<'_>>,
        padding: &PadOptions,
        room: usize,
        scratch: &mut Scratch,
        out: &mut Out<'_>,
    ) -> Outcome {
        let (fill, width) = (self.fill(0).expect("padding has a fill"), self.column.width(1));
        let per_item = if self.content == Content::Values { width } else { 1 };
        let Some(row) = row else {
            out.repeat(fill, room * per_item);
            return Ok(());
        };
        let (kept, before) = padding.fit(row.len(), room)?;
        let (count, after) = (kept.len(), room - before - kept.len());
        out.repeat(fill, before * per_item);
        match width {
            _ if width == per_item => self.read_items(&row, kept, out)?,
            0 => out.push_byte(1, count),
            // An item that holds a null counts as null.
            _ => {
                let cells = scratch.fill(count * width, |out| self.read_items(&row, kept, out))?;
                out.extend(cells.chunks_exact(width).map(|item| [u8::from(!item.contains(&0))]));
            }
        }
        out.repeat(fill, after * per_item);
        Ok(())
    }

    fn pad_tensor(
        self,
        row: Option<RaggedRow<'_>>,
        padding: &PadOptions,
        room: &[usize],
        scratch: &mut Scratch,
        out: &mut Out<'_>,
    ) -> Outcome {
        let (start, mut to) = (out.position(), Layout::row_major(room)?);
        out.repeat(self.fill(0).expect("padding has a fill"), to.len());
        let Some(row) = row.filter(|row| row.len() > 0) else { return Ok(()) };
        let mut from = Layout::row_major(&row.shape()?)?;
        if let Some(axes) = self.column.chunks().row_type().permutation() {
            from = from.permute(axes)?;
        }
        for (axis, &room) in room.iter().enumerate() {
            let (kept, before) = padding.fit(from.shape()[axis], room)?;
            (to, from) =
                (to.slice(axis, before..before + kept.len(), 1)?, from.slice(axis, kept, 1)?);
        }
        let bytes = row.len().saturating_mul(self.size());
        let values = scratch.fill(bytes, |out| self.read_items(&row, 0..row.len(), out))?;
        Ok(strided::copy_between(self.isa, (values, &from), (out.since(start), &to), self.size())?)
    }
}
