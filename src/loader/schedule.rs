//! One epoch's batches, step by step and window by window.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use smallvec::SmallVec;

use super::destination::Destination;
use super::opened::{BatchValue, Opened};
use crate::column::Selection;
use crate::error::{Error, Result};
use crate::unwind;

/// The rows of one batch: a range from each of the rank's runs.
pub(super) type Ranges = SmallVec<[Range<usize>; 1]>;

/// Rows that are in memory, and the batches that can be made of them.
pub(super) struct Window {
    pub(super) opened: Arc<Opened>,
    /// The step after its last.
    pub(super) end: usize,
    /// The steps before this are as they would be had the source not failed.
    pub(super) repeatable_end: usize,
    pub(super) shuffled: Option<Vec<usize>>,
    /// A step's places among `shuffled` if there is that, or else among the opened rows.
    pub(super) rows_of: Box<dyn Fn(usize) -> Ranges + Send + Sync>,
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
pub(super) type Made = (Vec<BatchValue>, Option<usize>);

/// The window that is being read, and the next step that nobody has taken on.
struct Cursor {
    window: Option<Arc<Window>>,
    turns: Turns,
    /// The step whose batch the helper is making or holds.
    helped: Option<usize>,
}

impl Cursor {
    /// Takes the next step on, if the window has it.
    fn claim(&mut self) -> Option<(Arc<Window>, Turns)> {
        let (turn, window) =
            (self.turns, self.window.clone().filter(|it| self.turns.first < it.end)?);
        self.turns.first = turn.next_step();
        Some((window, turn))
    }
}

fn lock(cursor: &Mutex<Cursor>) -> MutexGuard<'_, Cursor> {
    cursor.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Turns {
    fn next_step(self) -> usize {
        self.first.saturating_add(self.stride)
    }
}

/// Makes the batch of a step.
struct BatchMaker {
    destination: Destination,
    picks: Vec<usize>,
}

impl BatchMaker {
    fn make(&mut self, window: &Window, turn: Turns) -> Result<Made> {
        let rows = match (&(window.rows_of)(turn.first)[..], &window.shuffled) {
            ([rows], None) => Selection::Range(rows.clone()),
            ([rows], Some(picks)) => Selection::Picks(&picks[rows.clone()]),
            (ranges, shuffled) => {
                self.picks.clear();
                for rows in ranges.iter().cloned() {
                    match shuffled {
                        Some(picks) => self.picks.extend_from_slice(&picks[rows]),
                        None => self.picks.extend(rows),
                    }
                }
                Selection::Picks(&self.picks)
            }
        };
        // The step has been claimed, so a caller who survived an allocator's panic would miss its rows.
        let values = unwind::catch(|| self.destination.make(&window.opened, &rows))
            .map_err(|text| Error::External(format!("making a batch panicked: {text}").into()))??;
        Ok((values, (turn.first < window.repeatable_end).then(|| turn.next_step())))
    }
}

/// Makes batches as they are asked for, and ends after an error.
pub(super) struct Schedule {
    /// `None` once it has ended.
    source: Option<Box<dyn Windows>>,
    cursor: Arc<Mutex<Cursor>>,
    maker: BatchMaker,
    /// The step of its latest batch.
    step: usize,
}

impl Schedule {
    pub(super) fn new(
        source: Option<Box<dyn Windows>>,
        turns: Turns,
        destination: Destination,
    ) -> Self {
        let cursor = Arc::new(Mutex::new(Cursor { window: None, turns, helped: None }));
        Self {
            source,
            cursor,
            maker: BatchMaker { destination, picks: Vec::new() },
            step: turns.first,
        }
    }

    /// Lets another thread take some steps off this schedule, which then leaves them out. The source has
    /// to be one whose errors need no locating.
    pub(super) fn helper(&self) -> Helper {
        let maker = BatchMaker { destination: self.maker.destination.clone(), picks: Vec::new() };
        Helper {
            cursor: Arc::downgrade(&self.cursor),
            wanted: lock(&self.cursor).turns,
            maker,
            made: None,
        }
    }

    /// Makes every batch on this thread, which does nothing else, until `send` refuses one.
    ///
    /// `None` takes the place in the queue of an earlier batch that the helper still holds, so that no
    /// more batches wait than without one.
    pub(super) fn run(mut self, mut send: impl FnMut(Option<Result<Made>>) -> bool) {
        self.maker.destination.adopt_thread();
        while let Some(batch) = self.next() {
            let is_held = lock(&self.cursor).helped.is_some_and(|helped| helped < self.step);
            if (is_held && !send(None)) || !send(Some(batch)) {
                return;
            }
        }
    }

    fn next_batch(&mut self) -> Result<Option<Made>> {
        let Some(source) = &mut self.source else { return Ok(None) };
        loop {
            let mut cursor = lock(&self.cursor);
            if let Some((window, turn)) = cursor.claim() {
                drop(cursor);
                self.step = turn.first;
                return self.maker.make(&window, turn).map(Some).map_err(|it| source.locate(it));
            }
            let (used, step) = (cursor.window.take(), cursor.turns.first);
            // A used window is freed before the next is read.
            drop((cursor, used));
            let Some(window) = source.window(step)? else { return Ok(None) };
            lock(&self.cursor).window = Some(Arc::new(window));
        }
    }
}

/// The consumer of a schedule that runs on another thread. Instead of waiting for a batch, it makes a later
/// one, so two cores work and neither has to be woken.
pub(super) struct Helper {
    cursor: Weak<Mutex<Cursor>>,
    /// The step that the consumer takes next.
    wanted: Turns,
    maker: BatchMaker,
    /// A batch that it has made, after its step.
    made: Option<(usize, Result<Made>)>,
}

impl Helper {
    /// The next batch, if that is one that it has made.
    pub(super) fn take_own(&mut self) -> Option<Result<Made>> {
        let (_, batch) = self.made.take_if(|made| made.0 == self.wanted.first)?;
        self.cursor.upgrade().inspect(|cursor| lock(cursor).helped = None);
        Some(batch)
    }

    /// Notes that the consumer has taken a batch, whoever made it.
    pub(super) fn advance(&mut self) {
        self.wanted.first = self.wanted.next_step();
    }

    /// Makes a batch, unless it holds one or there is none to make.
    pub(super) fn help(&mut self) -> bool {
        let cursor = self.cursor.upgrade().filter(|_| self.made.is_none());
        let claim = |cursor: Arc<Mutex<Cursor>>| {
            let mut cursor = lock(&cursor);
            cursor.claim().inspect(|(_, turn)| cursor.helped = Some(turn.first))
        };
        let Some((window, turn)) = cursor.and_then(claim) else { return false };
        self.made = Some((turn.first, self.maker.make(&window, turn)));
        true
    }
}

impl Iterator for Schedule {
    type Item = Result<Made>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_batch().transpose();
        if !matches!(next, Some(Ok(_))) {
            let window = lock(&self.cursor).window.take();
            drop((self.source.take(), window));
        }
        next
    }
}
