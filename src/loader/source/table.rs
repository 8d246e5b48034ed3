//! A table, all of which is one window.

use std::sync::Arc;

use crate::error::Result;
use crate::loader::order::{Shuffle, Steps, bucket};
use crate::loader::window::opened::Opened;
use crate::loader::window::{Contents, Window, Windows};
use crate::memory::vec_with_capacity;

pub(in crate::loader) struct TableWindows {
    pub(in crate::loader) opened: Arc<Opened>,
    pub(in crate::loader) steps: Steps,
    pub(in crate::loader) rank: usize,
    pub(in crate::loader) shuffle: Option<Shuffle>,
    /// The output whose lengths sort the rows, and the steps that are sorted together.
    pub(in crate::loader) buckets: Option<(usize, usize)>,
}

impl Windows for TableWindows {
    fn window(&mut self, step: usize) -> Result<Option<Window>> {
        let (Self { steps, rank, .. }, places) = (&*self, self.opened.places());
        let (steps, runs, end) = (*steps, steps.runs_of(*rank), steps.of_rank(*rank));
        if step >= end {
            return Ok(None);
        }
        let mut picks = None;
        if self.shuffle.is_some() || self.buckets.is_some() {
            let picks = picks.insert(vec_with_capacity(places.end())?);
            picks.extend(0..places.end());
            self.shuffle.inspect(|shuffle| shuffle.apply(picks));
        }
        if let Some(((output, per_window), picks)) = self.buckets.zip(picks.as_mut()) {
            let (lengths, full) =
                (self.opened.lengths(output)?, steps.full(0..usize::MAX).len() * steps.each());
            for run in runs.clone() {
                let windows = picks[steps.run(run)][..full]
                    .chunks_mut(per_window.saturating_mul(steps.each()));
                for (number, picks) in windows.enumerate() {
                    bucket(
                        picks,
                        steps.each(),
                        &lengths,
                        self.shuffle.map(|it| it.of_steps(number)),
                    );
                }
            }
        }
        let rows_of = Box::new(move |step| {
            let rows = |run| (steps.run(run).start, steps.rows_of(run, step..step + 1));
            runs.clone().map(rows).map(|(start, it)| start + it.start..start + it.end).collect()
        });
        let opened = Arc::clone(&self.opened);
        Ok(Some(Window {
            end,
            repeatable_end: end,
            contents: Contents::Rows { opened, picks, rows_of },
        }))
    }
}
