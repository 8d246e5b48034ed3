//! A table, all of which is one window.

use std::sync::Arc;

use crate::error::Result;
use crate::loader::opened::Opened;
use crate::loader::order::{Shuffle, Steps};
use crate::loader::schedule::{Window, Windows};
use crate::memory::vec_with_capacity;

pub(in crate::loader) struct TableWindows {
    pub(in crate::loader) opened: Arc<Opened>,
    pub(in crate::loader) steps: Steps,
    pub(in crate::loader) rank: usize,
    pub(in crate::loader) shuffle: Option<Shuffle>,
}

impl Windows for TableWindows {
    fn window(&mut self, step: usize) -> Result<Option<Window>> {
        let (Self { steps, rank, .. }, places) = (&*self, self.opened.places());
        let (steps, runs, end) = (*steps, steps.runs_of(*rank), steps.of_rank(*rank));
        if step >= end {
            return Ok(None);
        }
        let mut shuffled = None;
        if let Some(shuffle) = self.shuffle {
            let picks = shuffled.insert(vec_with_capacity(places.end())?);
            picks.extend(0..places.end());
            shuffle.apply(picks);
        }
        let rows_of = Box::new(move |step| {
            let rows = |run| (steps.run(run).start, steps.rows_of(run, step..step + 1));
            runs.clone().map(rows).map(|(start, it)| start + it.start..start + it.end).collect()
        });
        let opened = Arc::clone(&self.opened);
        Ok(Some(Window { opened, end, repeatable_end: end, shuffled, rows_of }))
    }
}
