//! An epoch over counted fragments: each window is planned, decoded ahead of its turn, and shuffled.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::Receiver;

use super::counted::Counted;
use super::decode::{Decoded, Decoders, OpenFragment};
use super::fragments::Reader;
use crate::error::{Error, Origin, Result};
use crate::kernel::threads::max_threads;
use crate::loader::assemble::Assembler;
use crate::loader::options::LoaderOptions;
use crate::loader::order::{FragmentRows, Lanes, Shuffle, Steps};
use crate::loader::schedule::{Turns, Window, Windows};
use crate::memory::{Allocator, vec_with_capacity};

/// Fewer rows are not worth opening a fragment a second time.
const FEWEST_ROWS_OF_A_THREAD: usize = 16 << 10;

/// A window whose parts are being decoded, run by run.
struct Ahead {
    number: usize,
    parts: Vec<(FragmentRows, Receiver<Result<Decoded>>)>,
}

pub(in crate::loader) struct FragmentWindows {
    source: Arc<Counted>,
    steps: Steps,
    /// The rank's runs, its number of steps, and the steps in a window.
    runs: Range<usize>,
    end: usize,
    per_window: usize,
    shuffle: Option<Shuffle>,
    stride: usize,
    /// One for each run, planned on the epoch's thread.
    lanes: Vec<Lanes>,
    window_rows: usize,
    /// By run and lane.
    cursors: HashMap<(usize, usize), Option<Receiver<OpenFragment>>>,
    ahead: VecDeque<Ahead>,
    threads: usize,
    decoders: Decoders,
    reader: Arc<dyn Reader>,
    /// The first step of its own whose window the reader has not been told of.
    unannounced: usize,
    assembler: Assembler,
    scratch: Arc<dyn Allocator>,
}

impl FragmentWindows {
    pub(in crate::loader) fn new(
        (source, steps): (Arc<Counted>, Steps),
        options: &LoaderOptions,
        shuffle: Option<Shuffle>,
        turns: Turns,
        scratch: Arc<dyn Allocator>,
        stop: Arc<AtomicBool>,
    ) -> Self {
        let reader = (source.catalog().begin)(options.prefetch > 0);
        let (opened, own, memory) =
            (Arc::clone(&source), Arc::clone(&reader), Arc::clone(&scratch));
        let open = Box::new(move |fragment, rows| opened.open(&*own, fragment, rows, &memory));
        let threads = if options.prefetch == 0 { 0 } else { max_threads() };
        let per_window = options.steps_per_window(options.rows_per_run());
        Self {
            steps,
            runs: steps.runs_of(options.rank),
            end: steps.of_rank(options.rank),
            per_window,
            shuffle,
            stride: turns.stride,
            lanes: Vec::new(),
            window_rows: per_window.saturating_mul(options.rows_per_run()),
            cursors: HashMap::new(),
            ahead: VecDeque::new(),
            threads,
            decoders: Decoders::new(open, threads, stop),
            reader,
            unannounced: turns.first,
            assembler: source.assembler(),
            source,
            scratch,
        }
    }

    fn steps_of(&self, window: usize) -> Range<usize> {
        window * self.per_window..(window + 1).saturating_mul(self.per_window)
    }

    /// The first step that is taken after the window of `step`.
    fn after_window(&self, step: usize) -> usize {
        let left = self.steps_of(step / self.per_window).end - step;
        step.saturating_add(left.div_ceil(self.stride).saturating_mul(self.stride))
    }

    /// Tells the reader of the windows of these `steps`, and of as many later ones as it wants.
    fn announce(&mut self, steps: [usize; 2]) {
        let mut next = self.unannounced;
        let urgent = steps.iter().filter(|&&step| step >= next).count();
        let windows = std::iter::from_fn(|| {
            let steps = (next < self.end).then(|| self.steps_of(next / self.per_window))?;
            next = self.after_window(next);
            let parts =
                |(run, lanes): (_, &Lanes)| lanes.parts(self.steps.rows_of(run, steps.clone()));
            Some(self.runs.clone().zip(&self.lanes).flat_map(parts).collect())
        });
        self.source.expect(&*self.reader, urgent, windows);
        self.unannounced = next;
    }

    /// Has the window's parts decoded.
    fn start(&mut self, number: usize) {
        let (steps, mut parts) = (self.steps_of(number), Vec::new());
        let rows_of = |run| self.steps.rows_of(run, steps.clone());
        let rows: usize = self.runs.clone().map(|run| rows_of(run).len()).sum();
        let of_a_thread = (rows / self.threads.max(1)).max(FEWEST_ROWS_OF_A_THREAD);
        for (run, lanes) in self.runs.clone().zip(&self.lanes) {
            for whole in lanes.parts(rows_of(run)) {
                let cursor = self.cursors.entry((run, whole.lane)).or_default();
                // A part that would keep other threads idle is shared among them.
                let seeks = self.source.catalog().fragments[whole.fragment].seeks;
                let count = if seeks { (whole.rows.len() / of_a_thread).max(1) } else { 1 };
                let len = whole.rows.len().div_ceil(count);
                for start in whole.rows.clone().step_by(len) {
                    cursor.take_if(|_| start != whole.rows.start);
                    let part = FragmentRows {
                        rows: start..whole.rows.end.min(start + len),
                        ..whole.clone()
                    };
                    parts.push((part.clone(), self.decoders.start(part, cursor)));
                }
            }
        }
        self.ahead.push_back(Ahead { number, parts });
    }

    /// Hands the first of the windows ahead to the assembler.
    fn receive(&mut self) -> Result<()> {
        let (source, assembler) = (&self.source, &mut self.assembler);
        for (part, decoded) in self.ahead.pop_front().into_iter().flat_map(|ahead| ahead.parts) {
            let name = &source.catalog().fragments[part.fragment].name;
            let mut source_row = source.start(part.fragment) + part.rows.start;
            for (batch, rows) in self.decoders.wait(&decoded).map_err(|it| it.in_fragment(name))? {
                let (before, len) = (assembler.len(), rows.len());
                assembler.push_batch(&batch, rows, source_row, Origin::Fragment).map_err(
                    |mut it| {
                        let row =
                            it.row_mut().map_or(0, |row| row.saturating_sub(before).min(len - 1));
                        source.locate(it, source_row + row)
                    },
                )?;
                source_row += len;
            }
        }
        Ok(())
    }
}

impl Windows for FragmentWindows {
    fn window(&mut self, step: usize) -> Result<Option<Window>> {
        if step >= self.end {
            return Ok(None);
        }
        if self.lanes.is_empty() {
            let shuffle = self.shuffle.map(|shuffle| (shuffle, self.window_rows));
            self.lanes = Lanes::plan(self.source.counts(), &self.steps, self.runs.clone(), shuffle);
        }
        let (number, start) = (step / self.per_window, self.assembler.len());
        let within = self.steps_of(number);
        self.assembler.drop_before(start);
        let later = self.after_window(step);
        self.announce([step, later]);
        if self.ahead.front().is_none_or(|ahead| ahead.number != number) {
            self.start(number);
        }
        if later < self.end && self.threads > 0 {
            self.start(later / self.per_window);
        }
        self.receive()?;
        if self.assembler.len() - start < self.source.rows() {
            self.assembler.check_shapes()?;
        }
        let scratch = self.shuffle.map(|_| &self.scratch);
        let opened = Arc::new(self.assembler.open(start..self.assembler.len(), scratch)?);

        // Each run, where the window has it, and how many of its rows came before.
        let (steps, mut runs, mut len) = (self.steps, Vec::new(), 0);
        let mut shuffled =
            self.shuffle.map(|_| vec_with_capacity(opened.places().end())).transpose()?;
        for run in self.runs.clone() {
            let rows = steps.rows_of(run, within.clone());
            if let Some((shuffle, picks)) = self.shuffle.zip(shuffled.as_mut()) {
                picks.extend(len..len + rows.len());
                shuffle.of_window(run, number).apply(&mut picks[len..]);
            }
            runs.push((run, len, rows.start));
            len += rows.len();
        }
        let rows_of = Box::new(move |step| {
            let place = |&(run, start, before): &(usize, usize, usize)| {
                let rows = steps.rows_of(run, step..step + 1);
                start + (rows.start - before)..start + (rows.end - before)
            };
            runs.iter().map(place).collect()
        });
        let end = within.end.min(self.end);
        Ok(Some(Window { opened, end, repeatable_end: end, shuffled, rows_of }))
    }

    fn locate(&self, mut error: Error) -> Error {
        match error.row_mut().and_then(|row| self.assembler.places().source_row(*row)) {
            Some(source_row) => self.source.locate(error, source_row),
            None => error,
        }
    }
}
