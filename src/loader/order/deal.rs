//! Dealing a stream's rows to ranks as they come.

use std::ops::Range;

use super::Steps;
use crate::error::{Error, Result};
use crate::loader::options::LoaderOptions;

/// Each step is a round of adjacent rows, in which one rank after the other gets a batch.
#[derive(Clone, Copy, Debug)]
pub(in crate::loader) struct Deal {
    batch_size: usize,
    ranks: usize,
    drop_last: bool,
    /// With `even`, the batches are as long as a table's would be.
    even: Option<Steps>,
}

impl Deal {
    pub(in crate::loader) fn new(options: &LoaderOptions) -> Result<Self> {
        if options.splits.is_some() {
            return Err(Error::invalid(
                "`splits` needs a source that can start at any row, and a stream cannot; give files or a table, or leave `splits` out",
            ));
        }
        if options.memory.is_some() {
            return Err(Error::invalid(
                "`memory` needs sizes that a stream does not tell; give files, or a `window` of rows",
            ));
        }
        let uncounted = || {
            Error::invalid(
                "`even` needs to know a stream's length; state its `rows`, or give files",
            )
        };
        let even = options.even.then(|| Steps::new(options.rows.ok_or_else(uncounted)?, options));
        let LoaderOptions { batch_size, world_size: ranks, drop_last, .. } = *options;
        Ok(Self { batch_size, ranks, drop_last, even: even.transpose()? })
    }

    /// The rows in a full round.
    pub(in crate::loader) fn round(&self) -> usize {
        self.batch_size.saturating_mul(self.ranks)
    }

    /// The first row of a step's round.
    pub(in crate::loader) fn start(&self, step: usize) -> usize {
        match self.ending(step) {
            Some(steps) => (0..self.ranks).map(|rank| steps.taken_before(rank, step)).sum(),
            None => step.saturating_mul(self.round()),
        }
    }

    /// A rank's batch in `step`, of a stream that has been read up to the row `end`.
    pub(in crate::loader) fn batch(&self, rank: usize, step: usize, end: usize) -> Range<usize> {
        let (before, len) = match self.ending(step) {
            Some(steps) => {
                let len = |rank| steps.rows_of(rank, step..step + 1).len();
                ((0..rank).map(len).sum(), len(rank))
            }
            None => (rank.saturating_mul(self.batch_size), self.batch_size),
        };
        let start = self.start(step).saturating_add(before);
        start.min(end)..start.saturating_add(len).min(end)
    }

    /// The number of rounds that lie wholly in the first `rows`.
    pub(in crate::loader) fn whole_rounds(&self, rows: usize) -> usize {
        let Some(count) = self.even.map(|steps| steps.undropped()) else {
            return rows / self.round();
        };
        let shorter =
            (rows / self.round() + 1..=count).take_while(|&step| self.start(step) <= rows);
        rows / self.round() + shorter.count()
    }

    /// The number of rounds in the first `rows` in which every rank has a full batch.
    pub(in crate::loader) fn full_rounds(&self, rows: usize) -> usize {
        self.even.map_or(rows / self.round(), |steps| steps.full(0..rows / self.round()).end)
    }

    /// The `even` steps, if `step` is one of the last two or later.
    fn ending(&self, step: usize) -> Option<Steps> {
        self.even.filter(|steps| step >= steps.undropped().saturating_sub(2))
    }

    /// The number of a rank's batches in a stream of `rows`.
    pub(in crate::loader) fn of_rank(&self, rank: usize, rows: usize) -> usize {
        if let Some(steps) = self.even {
            return steps.of_rank(rank);
        }
        let rounds = rows / self.round();
        let last = self.batch(rank, rounds, rows).len();
        rounds + usize::from(last >= if self.drop_last { self.batch_size } else { 1 })
    }

    /// The fewest and the most batches that any rank has.
    pub(in crate::loader) fn extremes(&self, rows: usize) -> [usize; 2] {
        [self.ranks - 1, 0].map(|rank| self.of_rank(rank, rows))
    }
}
