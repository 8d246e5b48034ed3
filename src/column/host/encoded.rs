//! Adjacent slots of a dictionary or of runs, a tile at a time.

use std::ops::Range;

use super::rows::Pass;
use super::tile::{SPANS, Tile};
use crate::array::run_of;
use crate::column::job::Content;
use crate::column::schema::Link;
use crate::column::walk::{Place, Slots, Tree};
use crate::kernel::{Out, Scratch, ragged};

impl Pass<'_> {
    /// Appends the values under `slots`, if `place` is a dictionary or runs of single values and nothing is wrong.
    /// Otherwise it appends nothing.
    pub(super) fn decode(
        self,
        place: Place<'_>,
        slots: Range<usize>,
        out: &mut Out<'_>,
    ) -> Option<()> {
        let (link, below) = Tree::One(place).below()?;
        let start = out.position();
        let is_done = match link {
            _ if self.column.width(place.axis()) != 1 || slots.len() < 4 => None,
            Link::Dictionary(_) => self.look_up(place, below.place(), slots, out),
            Link::RunEnd(_) => self.expand(place, below.place(), slots, out),
            _ => None,
        };
        if is_done.is_none() {
            out.rewind(start);
        }
        is_done
    }

    fn look_up(
        self,
        place: Place<'_>,
        values: Place<'_>,
        slots: Range<usize>,
        out: &mut Out<'_>,
    ) -> Option<()> {
        // The values are cast once if each is used about twice. One that fails may be unused.
        let (count, mut scratch) = (values.node().len(), Scratch::default());
        let is_worth_it =
            self.content == Content::Values && values.is_leaf() && count <= slots.len() / 2;
        let convert = |out: &mut Out<'_>| self.read(values, 0..count, out);
        let converted =
            is_worth_it.then(|| scratch.fill(count * self.size(), convert).ok()).flatten();
        Tile::with(|tile| {
            slots.clone().step_by(SPANS).try_for_each(|first| {
                tile.spans.set(first..slots.end.min(first + SPANS));
                tile.read_from(self, Tree::One(place), converted, out)
            })
        })
    }

    fn expand(
        self,
        place: Place<'_>,
        values: Place<'_>,
        slots: Range<usize>,
        out: &mut Out<'_>,
    ) -> Option<()> {
        let Slots::RunEnd { ends, offset } = place.level()?.slots else { return None };
        let (runs, mut slot, end) = (values.node().len(), offset + slots.start, offset + slots.end);
        let mut run = run_of(ends, runs, slot);
        Tile::with(|Tile { integers: counts, stored, .. }| {
            while slot < end {
                counts.clear();
                while slot < end && counts.len() < SPANS {
                    let next = ends.get(run + counts.len()).filter(|&next| next > slot)?.min(end);
                    counts.push(next - std::mem::replace(&mut slot, next));
                }
                let own = Some(run..run + counts.len()).filter(|own| own.end <= runs)?;
                let read = |out: &mut Out<'_>| self.read(values, own, out);
                let values = stored.fill(counts.len() * self.size(), read).ok()?;
                ragged::runs(self.isa, values, self.size(), counts, out);
                run += counts.len();
            }
            Some(())
        })
    }
}
