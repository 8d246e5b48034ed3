//! One epoch's batches, step by step and window by window.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::destination::Destination;
use crate::column::Selection;
use crate::error::{Error, Result};
use crate::loader::parallel;
use crate::loader::window::opened::BatchValue;
use crate::loader::window::{Contents, Turns, Window, Windows};
use crate::unwind;

/// Several threads gather about this much at a time. A larger batch is shared among them by itself.
const BYTES_MADE_TOGETHER: usize = 4 << 20;

/// A batch, and the step to resume at once it has been taken, if that is a later one.
pub(in crate::loader) type Made = (Vec<BatchValue>, Option<usize>);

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

/// Makes the batch of a step.
struct BatchMaker {
    destination: Destination,
    picks: Vec<usize>,
}

impl BatchMaker {
    fn make(&mut self, window: &Window, turn: Turns) -> Result<Made> {
        let resumes_at = (turn.first < window.repeatable_end).then(|| turn.next_step());
        let (opened, picks, rows_of) = match &window.contents {
            Contents::Rows { opened, picks, rows_of } => (opened, picks, rows_of),
            Contents::Placed(batches) => {
                let next = batches.lock().unwrap_or_else(PoisonError::into_inner).next();
                return Ok((
                    next.expect("each step has one").into_iter().map(BatchValue::Tensor).collect(),
                    resumes_at,
                ));
            }
        };
        let rows = match (&rows_of(turn.first)[..], picks) {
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
        let values = unwind::catch(|| self.destination.make(opened, &rows))
            .map_err(|text| Error::External(format!("making a batch panicked: {text}").into()))??;
        Ok((values, resumes_at))
    }
}

/// Makes batches as they are asked for, and ends after an error.
pub(in crate::loader) struct Schedule {
    /// `None` once it has ended.
    source: Option<Box<dyn Windows>>,
    cursor: Arc<Mutex<Cursor>>,
    maker: BatchMaker,
    /// The step of its latest batch.
    step: usize,
    /// Later batches of the window that were made together with it.
    ready: std::vec::IntoIter<Result<Made>>,
    /// The size of the latest batch.
    bytes: usize,
}

impl Schedule {
    pub(in crate::loader) fn new(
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
            ready: Default::default(),
            bytes: usize::MAX,
        }
    }

    /// Lets another thread take some steps off this schedule, which then leaves them out. The source has
    /// to be one whose errors need no locating.
    pub(in crate::loader) fn helper(&self) -> Helper {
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
    pub(in crate::loader) fn run(mut self, mut send: impl FnMut(Option<Result<Made>>) -> bool) {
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
            if let Some(batch) = self.ready.next() {
                return batch.map(Some).map_err(|it| source.locate(it));
            }
            let mut cursor = lock(&self.cursor);
            if let Some((window, turn)) = cursor.claim() {
                let (threads, destination) = (source.threads(), &self.maker.destination);
                let is_shared = threads > 1
                    && matches!(window.contents, Contents::Rows { .. })
                    && destination.own_pool().is_some();
                let more = if is_shared { (BYTES_MADE_TOGETHER / self.bytes).min(256) } else { 0 };
                let later = Vec::from_iter((0..more).map_while(|_| Some(cursor.claim()?.1)));
                drop(cursor);
                self.step = turn.first;
                let make = |index| {
                    Ok(BatchMaker { destination: destination.clone(), picks: Vec::new() }
                        .make(&window, later[index]))
                };
                self.ready = parallel::each(later.len(), threads, make)?.into_iter();
                let batch = self.maker.make(&window, turn).map_err(|it| source.locate(it))?;
                self.bytes = batch.0.iter().map(BatchValue::bytes).sum::<usize>().max(1);
                return Ok(Some(batch));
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
pub(in crate::loader) struct Helper {
    cursor: Weak<Mutex<Cursor>>,
    /// The step that the consumer takes next.
    wanted: Turns,
    maker: BatchMaker,
    /// A batch that it has made, after its step.
    made: Option<(usize, Result<Made>)>,
}

impl Helper {
    /// The next batch, if that is one that it has made.
    pub(in crate::loader) fn take_own(&mut self) -> Option<Result<Made>> {
        let (_, batch) = self.made.take_if(|made| made.0 == self.wanted.first)?;
        self.cursor.upgrade().inspect(|cursor| lock(cursor).helped = None);
        Some(batch)
    }

    /// Notes that the consumer has taken a batch, whoever made it.
    pub(in crate::loader) fn advance(&mut self) {
        self.wanted.first = self.wanted.next_step();
    }

    /// Makes a batch, unless it holds one or there is none to make.
    pub(in crate::loader) fn help(&mut self) -> bool {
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
            drop((self.source.take(), window, std::mem::take(&mut self.ready)));
        }
        next
    }
}
