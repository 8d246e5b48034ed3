//! Ragged rows, laid end to end or padded.

use std::ops::Range;

use super::gather::PICK_WEIGHT;
use super::rows::Pass;
use crate::column::fault::{Outcome, malformed, relocate};
use crate::column::input::{Chunk, ResolvedColumn, Selection};
use crate::column::job::{Content, Items};
use crate::column::padding::PadOptions;
use crate::column::walk::RaggedRow;
use crate::error::Result;
use crate::kernel::{Out, Scratch, strided};
use crate::layout::{Axes, Layout};

impl Pass<'_> {
    /// Fills `out` with the items of `rows`.
    pub(super) fn join(self, rows: &Selection<'_>, items: &Items, out: &mut Out<'_>) -> Result<()> {
        if out.remaining() == 0 {
            return self.check_items(rows, |len| Ok(0..len));
        }
        out.share_rows(items.len(), 1, |wanted, out| {
            let part = items.row_of(wanted.start)..items.row_of(wanted.end - 1) + 1;
            let mut borders = items.offsets[part.start..].windows(2);
            self.for_each_row(&rows.part(part), |chunk, row| {
                let Some(&[start, end]) = borders.next() else {
                    unreachable!("each row has offsets")
                };
                let (start, end) = (start as usize, end as usize);
                match RaggedRow::find(chunk.rows(), row)? {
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

    /// Reads the items of `rows` only for their first error.
    #[cfg(feature = "cuda")]
    pub(super) fn check_joined(self, rows: &Selection<'_>, scratch: &mut Scratch) -> Result<()> {
        let item_bytes = self.column.width(self.column.input().ragged_axes()) * self.size();
        if item_bytes == 0 {
            return self.check_items(rows, |len| Ok(0..len));
        }
        self.for_each_row(rows, |chunk, row| {
            let Some(row) = RaggedRow::find(chunk.rows(), row)?.filter(|row| row.len() > 0) else {
                return Ok(());
            };
            let bytes = row.len().saturating_mul(item_bytes);
            scratch.fill(bytes, |out| self.read_items(&row, 0..row.len(), out)).map(drop)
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
            // With a length of 0, `longest` has checked that each row is empty or may be truncated.
            let kept = |len| Ok(padding.fit(0, len, room)?.0);
            return if room == 0 { Ok(()) } else { self.check_items(rows, kept) };
        }
        let weight = if matches!(rows, Selection::Picks(_)) { PICK_WEIGHT } else { 1 };
        out.share_rows(rows.len(), weight, |part, out| {
            let mut scratch = Scratch::default();
            let mut walk = |rows: &Selection<'_>, out: &mut Out<'_>| {
                self.for_each_row(rows, |chunk, row| {
                    match (RaggedRow::find(chunk.rows(), row)?, room) {
                        (row, &[room]) => self.pad_list(row, padding, room, &mut scratch, out),
                        (row, _) => self.pad_tensor(row, padding, room, &mut scratch, out),
                    }
                })
            };
            match *room {
                [room] => self.pad_lists(&rows.part(part), (padding, room), out, walk),
                _ => walk(&rows.part(part), out),
            }
        })
    }

    /// Calls `visit` for each row, and attributes any fault to that row.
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

    /// Checks items that have no values to copy, but may still have nulls or ragged lists to report.
    /// `kept` maps a row's length to the items that are checked.
    fn check_items(
        self,
        rows: &Selection<'_>,
        kept: impl Fn(usize) -> Outcome<Range<usize>>,
    ) -> Result<()> {
        let mut survey = self.column.survey(false);
        self.for_each_row(rows, |chunk, row| match RaggedRow::find(chunk.rows(), row)? {
            Some(RaggedRow { sparse: Some(sparse), .. }) => sparse.for_each(|_, _| Ok(())),
            Some(row) => survey.visit_new(row.place(), row.slots(kept(row.len())?)),
            None => Ok(()),
        })
    }

    #[inline]
    fn read_items(self, row: &RaggedRow<'_>, items: Range<usize>, out: &mut Out<'_>) -> Outcome {
        match row.sparse {
            Some(sparse) => self.read_sparse(row.place(), sparse, row.slots(items), out),
            None => self.read(row.place(), row.slots(items), out),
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
        let (kept, before) = padding.fit(0, row.len(), room)?;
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
        if let Some(axes) = self.column.input().row_type().permutation() {
            from = from.permute(axes)?;
        }
        for (axis, &room) in room.iter().enumerate() {
            let (kept, before) = padding.fit(axis, from.shape()[axis], room)?;
            (to, from) =
                (to.slice(axis, before..before + kept.len(), 1)?, from.slice(axis, kept, 1)?);
        }
        let bytes = row.len().saturating_mul(self.size());
        let values = scratch.fill(bytes, |out| self.read_items(&row, 0..row.len(), out))?;
        Ok(strided::copy_between(self.isa, (values, &from), (out.since(start), &to), self.size())?)
    }
}

/// The greatest length that each ragged axis has in `rows`.
pub(crate) fn longest(
    column: &ResolvedColumn,
    rows: &Selection<'_>,
    padding: &PadOptions,
) -> Result<Axes<usize>> {
    let row = column.input().row_type();
    let mut longest = Axes::from_elem(0, column.input().ragged_axes());
    let walk = |rows: &Selection<'_>| {
        column.for_each_part(rows, |chunk, rows| {
            chunk.rows().for_each_list(rows, &mut |level, slots| {
                // There may be billions of rows of a fixed size, so look only at the first.
                let count = if level.is_implicit() { 1 } else { slots.len() };
                for slot in slots.take(count).filter(|&slot| !level.is_null(slot)) {
                    let shape = RaggedRow::new(level, slot)?.shape()?;
                    for (axis, longest) in longest.iter_mut().enumerate() {
                        let len = shape[row.stored_axis(axis)];
                        *longest = len.max(*longest);
                        relocate(padding.fit(axis, len, usize::MAX), |_| slot)?;
                    }
                }
                Ok(())
            })
        })
    };
    let of_lists = Pass::new(column, Content::Validity).longest_list(rows, padding, walk)?;
    longest.iter_mut().take(1).for_each(|longest| *longest = of_lists.max(*longest));
    Ok(longest)
}
