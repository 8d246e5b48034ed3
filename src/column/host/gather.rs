//! Reading chosen rows, in any order.

use super::rows::Pass;
use super::tile::{SPANS, Spans, Tile, VALUES};
use crate::column::input::{Chunk, Selection};
use crate::column::job::Content;
use crate::column::walk::Tree;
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
            Selection::Picks(picks) if self.stack_decoded(picks, out).is_some() => return Ok(()),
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
        let (Selection::Picks(picks), Content::Values, width) =
            (rows, self.content, self.column.width(0))
        else {
            return self.read_each(rows, out);
        };
        // Very long rows are read where they lie.
        let Some(tree) =
            self.column.tree().filter(|it| width <= VALUES / 4 && !it.place().has_runs())
        else {
            return self.read_each(rows, out);
        };
        let is_ready = self.column.is_stored_as_read() && !self.column.has_null_values();
        if let ([only], true) = (self.column.input().chunks(), is_ready)
            && let Some(all) = stored(only, 0..only.len(), width)
        {
            gather::take(self.isa, all, picks, width * self.size(), width * self.size(), out);
            return Ok(());
        }
        // Values that need no scratch need not fit it.
        let step = if is_ready && tree.place().has_fixed_sizes() {
            SPANS
        } else {
            SPANS.min(VALUES / width)
        };
        Tile::with(|tile| {
            picks.chunks(step).try_for_each(|picks| {
                self.choose(tree, picks, &mut tile.spans);
                tile.read(self, tree, out)
                    .map_or_else(|| self.read_each(&Selection::Picks(picks), out), Ok)
            })
        })
    }

    /// Makes a span of each of these rows of the column, whose `tree` this is.
    pub(super) fn choose(self, tree: Tree<'_>, rows: &[usize], spans: &mut Spans) {
        spans.set(0..1);
        spans.starts.clear();
        spans.starts.extend_from_slice(rows);
        if let Tree::Many(..) = tree {
            let place_of = self.column.places();
            spans.chunks.resize(rows.len(), 0);
            let places = spans.starts.iter_mut().zip(&mut spans.chunks);
            places.for_each(|(row, chunk)| (*chunk, *row) = place_of(*row));
        }
    }

    /// Finding a run takes as long as decoding dozens of values. So for many short rows, all are decoded first.
    fn stack_decoded(self, picks: &[usize], out: &mut Out<'_>) -> Option<()> {
        let (input, len) = (self.column.input(), self.column.width(0) * self.size());
        let has_runs = input.chunks().first()?.rows().has_runs();
        let bytes =
            input.len().checked_mul(len).filter(|&all| has_runs && all / 512 <= picks.len())?;
        let mut scratch = Scratch::default();
        // A fault may lie in a row that is not chosen.
        let all = scratch.fill(bytes, |out| self.stack(&self.column.all(), out)).ok()?;
        out.share_rows(picks.len(), PICK_WEIGHT, |part, out| {
            gather::take(self.isa, all, &picks[part], len, len, out);
            Ok::<_, ()>(())
        })
        .ok()
    }

    fn read_each(self, rows: &Selection<'_>, out: &mut Out<'_>) -> Result<()> {
        self.column.for_each_part(rows, |chunk, rows| self.read(chunk.rows(), rows, out))
    }
}

/// The stored bytes of `rows` of `width` values each, if no list has to be read to find them.
#[inline]
pub(super) fn stored(chunk: &Chunk, rows: std::ops::Range<usize>, width: usize) -> Option<&[u8]> {
    chunk.dense_slots(rows, width).map(|slots| chunk.rows().leaf().bytes(slots))
}
