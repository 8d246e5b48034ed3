//! An epoch over counted fragments: each window is planned, decoded ahead of its turn, and shuffled.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::mpsc::Receiver;
use std::sync::{Arc, Mutex, OnceLock};

use super::budget::{Budget, Choice};
use super::counted::Counted;
use super::decode::{Decoded, Decoders, OpenFragment, Sink};
use super::fragments::{Reader, Sizes};
use crate::error::{Error, Origin, Result};
use crate::kernel::threads::{max_threads, thread_limit};
use crate::loader::options::LoaderOptions;
use crate::loader::order::{FragmentRows, Lanes, Shuffle, Steps, bucket};
use crate::loader::window::assemble::Assembler;
use crate::loader::window::place::Placer;
use crate::loader::window::{Contents, Ranges, Turns, Window, Windows};
use crate::memory::{Allocator, vec_with_capacity};
use crate::tensor::scatter::Scatter;

/// Fewer rows than this, in fewer bytes than that, are not worth opening a fragment a second time.
const FEWEST_ROWS_OF_A_THREAD: usize = 16 << 10;
const FEWEST_BYTES_OF_A_THREAD: usize = 8 << 20;
const MOST_IN_FLIGHT: usize = 16;

/// A window whose parts are being decoded, run by run.
struct Ahead {
    number: usize,
    parts: Vec<(FragmentRows, Receiver<Result<Decoded>>)>,
    /// Its batches, if its rows go straight there.
    placed: Option<Arc<Scatter>>,
}

/// What an epoch may hold, and where its memory comes from.
pub(in crate::loader) struct Resources {
    pub(in crate::loader) budget: Option<Budget>,
    pub(in crate::loader) choice: Option<Choice>,
    /// Set to the bytes that are held, once that is more than `memory`.
    pub(in crate::loader) excess: Arc<OnceLock<usize>>,
    pub(in crate::loader) scratch: Arc<dyn Allocator>,
    /// For a whole window's batches at once, if that is allowed.
    pub(in crate::loader) results: Option<Arc<dyn Allocator>>,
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
    places: Option<usize>,
    /// How many fragments may be open at once. With more lanes, each part opens its own.
    readers: usize,
    /// The option, and where to note an excess.
    memory: Option<(usize, Arc<OnceLock<usize>>)>,
    /// The output whose lengths sort the rows.
    buckets: Option<usize>,
    placer: Option<Arc<Placer>>,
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
        Resources { budget, choice, excess, scratch, results }: Resources,
        stop: Arc<AtomicBool>,
    ) -> Self {
        let reader = (source.catalog().begin)(options.prefetch > 0);
        let (opened, own, memory) =
            (Arc::clone(&source), Arc::clone(&reader), Arc::clone(&scratch));
        let open = Box::new(move |fragment, rows, is_kept: bool| {
            opened.open(&*own, fragment, rows, is_kept.then_some(&memory))
        });
        let is_ordered_by_windows = options.shuffle || options.bucket_by.is_some();
        let window = match (choice, budget) {
            (Some(choice), _) if is_ordered_by_windows => choice.window,
            (Some(choice), _) => choice.window.min(options.window_rows()),
            (None, Some(budget)) if !is_ordered_by_windows => budget.unshuffled_window(options),
            (None, _) => options.window_rows(),
        };
        let (per_window, own_rows) =
            (window.max(1).div_ceil(steps.each()), source.rows().div_ceil(options.world_size));
        let held_rows = window.saturating_mul(2 * options.own_runs()).min(own_rows);
        let readers = budget.map_or(usize::MAX, |it| it.readers(held_rows, options));
        let threads = if options.prefetch == 0 { 0 } else { max_threads().min(readers) };
        // Another library's reads may only wait, as for a network.
        let waits = threads > 0 && source.catalog().sizes.is_none();
        let in_flight = if waits {
            threads.max(MOST_IN_FLIGHT.min(thread_limit()).min(readers))
        } else {
            threads
        };
        let suits = |sizes: Sizes| {
            held_rows < 1 << 30
                && options.bucket_by.is_none()
                && Placer::suits(&source.assembler(), sizes.row)
        };
        let results = results.filter(|_| source.catalog().sizes.is_some_and(suits));
        let placer =
            results.and_then(|it| Placer::new(source.assembler(), Arc::clone(&scratch), it));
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
            decoders: Decoders::new(open, in_flight, stop),
            reader,
            unannounced: turns.first,
            places: choice.map(|it| it.places),
            readers,
            memory: options.memory.map(|it| (it, excess)),
            buckets: options.bucket_output(),
            placer: placer.map(Arc::new),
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

    /// The order of a window's rows if they are shuffled or bucketed, and each step's places in that. Runs lie one after the other.
    fn order(
        &self,
        number: usize,
        lengths: Option<Vec<usize>>,
    ) -> Result<(Option<Vec<usize>>, impl Fn(usize) -> Ranges + use<>)> {
        // Each run, where the window has it, and how many of its rows came before.
        let (steps, within, mut runs, mut len) = (self.steps, self.steps_of(number), Vec::new(), 0);
        let rows = self.runs.clone().map(|run| steps.rows_of(run, within.clone()).len()).sum();
        let mut picks = (self.shuffle.is_some() || lengths.is_some())
            .then(|| vec_with_capacity(rows))
            .transpose()?;
        for run in self.runs.clone() {
            let rows = steps.rows_of(run, within.clone());
            if let Some(picks) = &mut picks {
                picks.extend(len..len + rows.len());
                self.shuffle.inspect(|it| it.of_window(run, number).apply(&mut picks[len..]));
                if let Some(lengths) = &lengths {
                    let full = &mut picks[len..][..steps.full(within.clone()).len() * steps.each()];
                    bucket(full, steps.each(), lengths, self.shuffle.map(|it| it.of_steps(number)));
                }
            }
            runs.push((run, len, rows.start));
            len += rows.len();
        }
        let rows_of = move |step| {
            let place = |&(run, start, before): &(usize, usize, usize)| {
                let rows = steps.rows_of(run, step..step + 1);
                start + (rows.start - before)..start + (rows.end - before)
            };
            runs.iter().map(place).collect()
        };
        Ok((picks, rows_of))
    }

    /// The batches of the window's steps that are taken from `step` on. Without the memory for them, its rows are kept.
    fn batches(&self, step: usize, rows: usize) -> Option<Scatter> {
        let (placer, number) = (self.placer.as_ref()?, step / self.per_window);
        let (picks, rows_of) = self.order(number, None).ok()?;
        let pick = |place: usize| picks.as_ref().map_or(place, |picks| picks[place]);
        let steps = (step..self.steps_of(number).end.min(self.end)).step_by(self.stride);
        placer.window(rows, steps.map(|step| rows_of(step).into_iter().flatten().map(pick))).ok()
    }

    /// Has the parts of the window decoded that is entered at `step`.
    fn start(&mut self, step: usize) {
        let number = step / self.per_window;
        let (steps, mut parts, mut first) = (self.steps_of(number), Vec::new(), 0);
        let rows_of = |run| self.steps.rows_of(run, steps.clone());
        let rows: usize = self.runs.clone().map(|run| rows_of(run).len()).sum();
        let row_bytes = self.source.catalog().sizes.map_or(1, |it| it.row.max(1));
        let fewest = FEWEST_ROWS_OF_A_THREAD.min(FEWEST_BYTES_OF_A_THREAD.div_ceil(row_bytes));
        let of_a_thread = (rows / self.threads.max(1)).max(fewest);
        let placed = self.batches(step, rows).map(Arc::new);
        for (run, lanes) in self.runs.clone().zip(&self.lanes) {
            for whole in lanes.parts(rows_of(run)) {
                // Lanes past the budget keep no fragment open between windows.
                let (key, mut passing) = ((run, whole.lane), None);
                let stays_open = self.cursors.len()
                    < self.readers.saturating_sub(self.threads.max(1))
                    || self.cursors.contains_key(&key);
                let cursor =
                    if stays_open { self.cursors.entry(key).or_default() } else { &mut passing };
                // A part that would keep other threads idle is shared among them.
                let seeks = self.source.catalog().fragments[whole.fragment].seeks;
                let count = if seeks { (whole.rows.len() / of_a_thread).max(1) } else { 1 };
                let len = whole.rows.len().div_ceil(count);
                for start in whole.rows.clone().step_by(len) {
                    let is_last = start + len >= whole.rows.end;
                    let part = FragmentRows {
                        rows: start..whole.rows.end.min(start + len),
                        ..whole.clone()
                    };
                    let source_row = self.source.start(part.fragment);
                    let sink =
                        self.placer.clone().zip(placed.clone()).map(|(placer, window)| -> Sink {
                            // The window counts its rows, so it notices those that could not be placed.
                            Box::new(move |batch, rows, row| {
                                _ = placer.place(
                                    &window,
                                    batch,
                                    rows,
                                    [first + row - start, source_row + row],
                                )
                            })
                        });
                    first += part.rows.len();
                    parts.push((part.clone(), self.decoders.start(part, sink, cursor)));
                    cursor.take_if(|_| !stays_open || !is_last);
                }
            }
        }
        self.ahead.push_back(Ahead { number, parts, placed });
    }

    /// Hands the first of the windows ahead to the assembler.
    fn receive(&mut self) -> Result<()> {
        let (source, assembler, mut bytes) = (&self.source, &mut self.assembler, 0);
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
                if self.memory.is_some() {
                    bytes += (source.bytes_of(&batch)? / batch.len()).saturating_mul(len);
                }
            }
        }
        let held = bytes.saturating_mul(1 + self.ahead.len());
        self.memory.iter().filter(|it| held > it.0).for_each(|it| _ = it.1.set(held));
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
            self.lanes = Lanes::plan(
                self.source.counts(),
                &self.steps,
                self.runs.clone(),
                shuffle,
                self.places,
            );
        }
        let (number, start) = (step / self.per_window, self.assembler.len());
        let within = self.steps_of(number);
        self.assembler.drop_before(start);
        let later = self.after_window(step);
        self.announce([step, later]);
        if self.ahead.front().is_none_or(|ahead| ahead.number != number) {
            self.start(step);
        }
        if later < self.end && self.threads > 0 {
            self.start(later);
        }
        let (placed, end) = (self.ahead[0].placed.take(), within.end.min(self.end));
        self.receive()?;
        if let Some(placed) = placed {
            let Some(batches) =
                self.placer.as_ref().and_then(|it| it.finish(&placed, self.threads))
            else {
                self.placer = None;
                self.ahead.clear();
                self.cursors.clear();
                return self.window(step);
            };
            let contents = Contents::Placed(Mutex::new(batches?.into_iter()));
            return Ok(Some(Window { end, repeatable_end: end, contents }));
        }
        if self.assembler.len() - start < self.source.rows() {
            self.assembler.check_shapes()?;
        }
        let scratch = self.shuffle.map(|_| &self.scratch);
        let opened = Arc::new(self.assembler.open(start..self.assembler.len(), scratch)?);
        let (picks, rows_of) =
            self.order(number, self.buckets.map(|it| opened.lengths(it)).transpose()?)?;
        let contents = Contents::Rows { opened, picks, rows_of: Box::new(rows_of) };
        Ok(Some(Window { end, repeatable_end: end, contents }))
    }

    fn threads(&self) -> usize {
        self.threads
    }

    fn locate(&self, mut error: Error) -> Error {
        match error.row_mut().and_then(|row| self.assembler.places().source_row(*row)) {
            Some(source_row) => self.source.locate(error, source_row),
            None => error,
        }
    }
}
