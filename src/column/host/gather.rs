//! Reading chosen rows, in any order.

use super::rows::Pass;
use super::values::SCRATCH;
use crate::column::input::{Chunk, Pick, Selection};
use crate::column::job::Content;
use crate::column::schema::Encoding;
use crate::error::Result;
use crate::kernel::{Out, Scratch, gather};

/// Scattered rows cost about this many times as much as adjacent ones, which decides how many threads copy.
pub(super) const PICK_WEIGHT: usize = 4;

impl Pass<'_> {
    /// Fills `out` with `rows`, on as many threads as that is worth.
    pub(super) fn stack(self, rows: &Selection<'_>, out: &mut Out<'_>) -> Result<()> {
        let weight = match rows {
            _ if out.remaining() == 0 => return self.check(rows),
            Selection::Range(_) => self.column.weight(),
            Selection::Picks(_) => (128 * rows.len() / out.remaining()).max(PICK_WEIGHT),
        };
        out.share_rows(rows.len(), weight, |part, out| self.read_rows(&rows.part(part), out))
    }

    /// Reads `rows` only for their first error, a few at a time.
    pub(super) fn check_stacked(self, rows: &Selection<'_>, scratch: &mut Scratch) -> Result<()> {
        let row_bytes = self.column.width(0) * self.size();
        let Some(step) = (128_usize << 10).checked_div(row_bytes).map(|step| step.max(1)) else {
            return self.check(rows);
        };
        (0..rows.len()).step_by(step).try_for_each(|start| {
            let part = rows.part(start..rows.len().min(start + step));
            scratch.fill(part.len() * row_bytes, |out| self.read_each(&part, out)).map(drop)
        })
    }

    /// Appends `rows`, which have values, each in its stored order.
    #[inline]
    pub(super) fn read_rows(self, rows: &Selection<'_>, out: &mut Out<'_>) -> Result<()> {
        match (rows, self.column.plain_dtype()) {
            (Selection::Picks(picks), Some(dtype)) if self.content == Content::Values => {
                self.gather(picks, Encoding::Plain(dtype), out)
            }
            _ => self.read_each(rows, out),
        }
    }

    fn read_each(self, rows: &Selection<'_>, out: &mut Out<'_>) -> Result<()> {
        self.column.for_each_part(rows, |chunk, rows| self.read(chunk.rows(), rows, out))
    }

    /// Copies scattered rows of a fixed size a block at a time. Other rows go through `read_each`.
    fn gather(self, picks: &[Pick], encoding: Encoding, out: &mut Out<'_>) -> Result<()> {
        let (chunks, width) = (self.column.input().chunks(), self.column.width(0));
        let (converter, len) = (self.converter(encoding, 0), width * encoding.dtype().size());
        let has_nulls = self.column.has_null_values();
        // This loop does so little for each row that many cache misses are in flight at once.
        if let Some(chunks) = self.column.dense().filter(|_| len <= 16 << 10) {
            let row = |index: usize, len: usize| {
                let Pick { chunk, row } = picks[index];
                &chunks[chunk].bytes()[row * len..][..len]
            };
            gather::rows(self.isa, row, picks.len(), len, out);
            return Ok(());
        }
        let row = |&Pick { chunk, row }: &Pick| stored(&chunks[chunk], row..row + 1, width);
        let has_null = |&Pick { chunk, row }: &Pick| {
            let slots = chunks[chunk].dense_slots(row..row + 1, width);
            slots.is_none_or(|slots| chunks[chunk].rows().leaf().first_null(slots).is_some())
        };
        let mut blocks = picks.chunks((SCRATCH / len).max(1)).peekable();
        while let Some(picks) = blocks.next() {
            // The processor overlaps the loads of short rows by itself. Long ones need a prefetch.
            if let Some(next) = blocks.peek().filter(|_| len >= 128) {
                next.iter().filter_map(row).for_each(gather::prefetch);
            }
            let (start, row_bytes) = (out.position(), width * self.size());
            if !converter.gather(picks.len(), len, |index| row(&picks[index]), out) {
                self.read_each(&Selection::Picks(picks), out)?;
                continue;
            }
            for (index, pick) in
                picks.iter().enumerate().filter(|(_, pick)| has_nulls && has_null(pick))
            {
                let written = &mut out.since(start)[index * row_bytes..][..row_bytes];
                let pick = Selection::Picks(std::slice::from_ref(pick));
                Out::try_overwrite(written, |out| self.read_each(&pick, out))?;
            }
        }
        Ok(())
    }
}

/// The stored bytes of `rows` of `width` values each, if no list has to be read to find them.
#[inline]
pub(super) fn stored(chunk: &Chunk, rows: std::ops::Range<usize>, width: usize) -> Option<&[u8]> {
    chunk.dense_slots(rows, width).map(|slots| chunk.rows().leaf().bytes(slots))
}
