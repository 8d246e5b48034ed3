//! Which rows of which fragments each window of a run holds.
//!
//! A fragment is cheapest to read from front to back, and is often sorted. So a shuffled run is cut
//! into a few lanes, each of which is read in order, and every window takes some rows from each.

use std::ops::Range;

use super::{Shuffle, Steps, share};
use crate::layout::overlaps;

/// More lanes would mix better, but each holds a decoder's pages.
const MOST_LANES: usize = 8;
/// A run draws on at least this many places, even in one fragment, if each has a window's rows.
const FEWEST_PLACES: usize = 4;

/// Adjacent rows of one fragment.
#[derive(Clone, Debug)]
pub(crate) struct FragmentRows {
    pub(crate) fragment: usize,
    pub(crate) rows: Range<usize>,
    /// Its lane, and the row up to which that goes on reading this fragment.
    pub(crate) lane: usize,
    pub(crate) end: usize,
}

/// The fragments of one run.
pub(in crate::loader) struct Lanes {
    /// Each is a fragment and some of its rows.
    pieces: Vec<(usize, Range<usize>)>,
    /// Where each piece starts in the run, and then the run's length.
    starts: Vec<usize>,
    lanes: usize,
}

impl Lanes {
    /// Plans each of `runs`. With a shuffle comes the number of rows in a window. Without a number of `places`
    /// it is the order of a state of format 1.
    pub(in crate::loader) fn plan(
        counts: &[usize],
        steps: &Steps,
        runs: Range<usize>,
        shuffle: Option<(Shuffle, usize)>,
        places: Option<usize>,
    ) -> Vec<Self> {
        let mut order: Vec<usize> = (0..counts.len()).filter(|&it| counts[it] > 0).collect();
        shuffle.inspect(|(shuffle, _)| shuffle.apply(&mut order));
        let starts = running_sums(order.iter().map(|&fragment| counts[fragment]));
        let plan = |run: Range<usize>| {
            let longest = shuffle.map_or(usize::MAX, |(_, window)| match places {
                Some(places) => run.len().div_ceil(places).max(1),
                None => window.max(run.len().div_ceil(FEWEST_PLACES)),
            });
            let mut pieces = Vec::new();
            for (index, rows) in overlaps(&starts, run) {
                let count = rows.len().div_ceil(longest);
                let border = |piece| rows.start + share(rows.len(), piece, count);
                pieces.extend((0..count).map(|it| (order[index], border(it)..border(it + 1))));
            }
            Self {
                starts: running_sums(pieces.iter().map(|(_, rows)| rows.len())),
                lanes: pieces.len().min(if shuffle.is_some() {
                    places.unwrap_or(MOST_LANES)
                } else {
                    1
                }),
                pieces,
            }
        };
        runs.map(|run| plan(steps.run(run))).collect()
    }

    /// The parts of the window that follows the run's first `window.start` rows.
    pub(in crate::loader) fn parts(&self, mut window: Range<usize>) -> Vec<FragmentRows> {
        let (mut parts, len) = (Vec::new(), self.starts[self.pieces.len()]);
        let border = |lane| self.starts[share(self.pieces.len(), lane, self.lanes)];
        for lane in 0..self.lanes {
            // A lane gives its share of what it and the later ones have, so all end together.
            let (start, end) = (border(lane), border(lane + 1));
            let [from, to] =
                [window.start, window.end].map(|rows| share(rows, end - start, len - start));
            window = window.start - from..window.end - to;
            parts.extend(overlaps(&self.starts, start + from..start + to).map(|(index, rows)| {
                let (fragment, Range { start, end }) = self.pieces[index].clone();
                FragmentRows { fragment, rows: start + rows.start..start + rows.end, lane, end }
            }));
        }
        parts
    }
}

/// 0, and then the sum after each length.
fn running_sums(lengths: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut sums = vec![0];
    lengths.for_each(|len| sums.push(sums[sums.len() - 1] + len));
    sums
}
