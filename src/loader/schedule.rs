//! One epoch's batches, step by step and window by window.

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use super::destination::Destination;
use super::opened::{Opened, Value};
use crate::column::{Pick, Selection};
use crate::error::{Error, Result};

/// The rows of one batch: a range from each of the rank's runs.
pub(super) type Ranges = SmallVec<[Range<usize>; 1]>;

/// Rows that are in memory, and the batches that can be made of them.
pub(super) struct Window {
    pub(super) opened: Arc<Opened>,
    /// The step after its last.
    pub(super) end: usize,
    /// The steps before this are as they would be had the source not failed.
    pub(super) repeatable_end: usize,
    pub(super) shuffled: Option<Vec<Pick>>,
    /// A step's places among `shuffled` if there is that, or else among the opened rows.
    pub(super) rows_of: Box<dyn Fn(usize) -> Ranges + Send>,
}

/// One epoch of a source.
pub(super) trait Windows: Send {
    /// The window that has `step`, which is past the last window. `None` ends the epoch.
    fn window(&mut self, step: usize) -> Result<Option<Window>>;

    /// Says where in the source an error from the last window lies.
    fn locate(&self, error: Error) -> Error {
        error
    }
}

/// The steps that one reader of an epoch takes: `first`, and every `stride`th after it.
#[derive(Clone, Copy)]
pub(super) struct Turns {
    pub(super) first: usize,
    pub(super) stride: usize,
}

/// A batch, and the step to resume at once it has been taken, if that is a later one.
pub(super) type Made = (Vec<Value>, Option<usize>);

/// Makes batches as they are asked for, and ends after an error.
pub(super) struct Schedule {
    /// `None` once it has ended.
    source: Option<Box<dyn Windows>>,
    window: Option<Window>,
    turns: Turns,
    destination: Destination,
    picks: Vec<Pick>,
}

impl Schedule {
    pub(super) fn new(
        source: Option<Box<dyn Windows>>,
        turns: Turns,
        destination: Destination,
    ) -> Self {
        Self { source, window: None, turns, destination, picks: Vec::new() }
    }

    /// Makes every batch on this thread, which does nothing else, until `send` refuses one.
    pub(super) fn run(mut self, mut send: impl FnMut(Result<Made>) -> bool) {
        self.destination.adopt_thread();
        self.all(&mut send);
    }

    fn next_batch(&mut self) -> Result<Option<Made>> {
        let (Some(source), step) = (&mut self.source, self.turns.first) else { return Ok(None) };
        // A used window is freed before the next is read.
        self.window.take_if(|window| step >= window.end);
        if self.window.is_none() {
            self.window = source.window(step)?;
        }
        let Some(window) = &self.window else { return Ok(None) };
        let rows = match (&(window.rows_of)(step)[..], &window.shuffled) {
            ([rows], None) => Selection::Range(rows.clone()),
            ([rows], Some(picks)) => Selection::Picks(&picks[rows.clone()]),
            (ranges, shuffled) => {
                self.picks.clear();
                for rows in ranges.iter().cloned() {
                    match shuffled {
                        Some(picks) => self.picks.extend_from_slice(&picks[rows]),
                        None => window.opened.places().pick(rows, &mut self.picks),
                    }
                }
                Selection::Picks(&self.picks)
            }
        };
        let values =
            self.destination.make(&window.opened, &rows).map_err(|it| source.locate(it))?;
        self.turns.first = step.saturating_add(self.turns.stride);
        Ok(Some((values, (step < window.repeatable_end).then_some(self.turns.first))))
    }
}

impl Iterator for Schedule {
    type Item = Result<Made>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_batch().transpose();
        if !matches!(next, Some(Ok(_))) {
            (self.source, self.window) = (None, None);
        }
        next
    }
}
