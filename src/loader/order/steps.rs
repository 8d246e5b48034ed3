//! Counted rows as runs, and the rows that each step takes from each run.

use std::ops::Range;

use super::share;
use crate::error::{Error, Result};
use crate::loader::options::LoaderOptions;

/// An epoch's rows, cut into runs that differ by at most one row. Each rank owns adjacent runs.
#[derive(Clone, Copy, Debug)]
pub(in crate::loader) struct Steps {
    rows: usize,
    runs: usize,
    ranks: usize,
    batch_size: usize,
    drop_last: bool,
    /// Whether all ranks drop a step that is incomplete for any of them.
    drops_together: bool,
    /// Whether the last two steps halve what is left, since only some runs have a row for the last.
    halves_the_end: bool,
}

impl Steps {
    /// The options have passed their own check.
    pub(in crate::loader) fn new(rows: usize, options: &LoaderOptions) -> Result<Self> {
        let LoaderOptions { batch_size, world_size: ranks, drop_last, even, .. } = *options;
        let (runs, keeps_all) = (options.runs(), even && !drop_last);
        if keeps_all && !rows.is_multiple_of(ranks) && (rows < ranks || batch_size == 1) {
            return Err(Error::invalid(format!(
                "`even` cannot give {ranks} ranks the same number of steps from {rows} rows in batches of {batch_size}; set `drop_last`, or use {}",
                if rows < ranks { "fewer ranks" } else { "a `batch_size` of at least 2" },
            )));
        }
        let shortest = rows / runs;
        Ok(Self {
            rows,
            runs,
            ranks,
            batch_size,
            drop_last,
            drops_together: drop_last && (even || options.splits.is_some()),
            halves_the_end: keeps_all
                && !rows.is_multiple_of(runs)
                && shortest > 0
                && shortest.is_multiple_of(options.rows_per_run()),
        })
    }

    /// The number of this rank's batches.
    pub(in crate::loader) fn of_rank(&self, rank: usize) -> usize {
        self.of_rows(share(self.rows, rank + 1, self.ranks) - share(self.rows, rank, self.ranks))
    }

    /// The fewest and the most batches that any rank has.
    pub(in crate::loader) fn extremes(&self) -> [usize; 2] {
        [self.rows / self.ranks, self.rows.div_ceil(self.ranks)].map(|rows| self.of_rows(rows))
    }

    fn of_rows(&self, rows: usize) -> usize {
        match self {
            Self { drops_together: true, .. } => self.rows / self.ranks / self.batch_size,
            Self { drop_last: true, .. } => rows / self.batch_size,
            Self { halves_the_end: true, .. } => self.undropped(),
            _ => rows.div_ceil(self.batch_size),
        }
    }

    /// The number of steps that have any row.
    pub(super) fn undropped(&self) -> usize {
        self.rows.div_ceil(self.ranks).div_ceil(self.batch_size)
    }

    /// The rows that a full step takes from each run.
    pub(in crate::loader) fn each(&self) -> usize {
        self.batch_size / (self.runs / self.ranks)
    }

    /// Those among `steps` that are full in every run. The rest are not bucketed, or `drop_last` would drop the longest rows.
    pub(in crate::loader) fn full(&self, steps: Range<usize>) -> Range<usize> {
        let end = self.rows / self.runs / self.each() - usize::from(self.halves_the_end);
        steps.start.min(end)..steps.end.min(end)
    }

    pub(in crate::loader) fn runs_of(&self, rank: usize) -> Range<usize> {
        let count = self.runs / self.ranks;
        rank * count..(rank + 1) * count
    }

    /// A run's places among all rows.
    pub(in crate::loader) fn run(&self, run: usize) -> Range<usize> {
        share(self.rows, run, self.runs)..share(self.rows, run + 1, self.runs)
    }

    /// The rows that `steps` take from `run`, counted from its start.
    pub(in crate::loader) fn rows_of(&self, run: usize, steps: Range<usize>) -> Range<usize> {
        self.taken_before(run, steps.start)..self.taken_before(run, steps.end)
    }

    pub(super) fn taken_before(&self, run: usize, step: usize) -> usize {
        let (len, each) = (self.run(run).len(), self.each());
        if !self.halves_the_end || step != self.undropped() - 1 {
            return step.saturating_mul(each).min(len);
        }
        let before = (step - 1) * each;
        match len - before {
            // A rank then has several runs, which take turns so that neither of its batches is empty.
            1 => before + run % 2,
            left => before + left.div_ceil(2),
        }
    }
}
