//! Which rows make each batch of an epoch.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_schema::Fields;
use fastrand::Rng;

use super::assemble::{Assembler, Opened};
use super::destination::Destination;
use super::options::LoaderOptions;
use crate::column::{Pick, Selection};
use crate::error::{Error, Result};
use crate::layout::checked_size;
use crate::memory::vec_with_capacity;
use crate::table::batch::Batch;
use crate::tensor::Tensor;

/// Record batches as they come, and the fields that they are said to have.
pub(crate) struct Stream {
    pub(crate) fields: Fields,
    pub(crate) batches: Box<dyn Iterator<Item = Result<Batch>> + Send>,
}

/// What one epoch reads.
pub(super) enum Rows {
    /// It is opened once for all epochs.
    Table(Arc<Opened>),
    Stream(Box<Reading>),
}

/// A stream, and its rows that have arrived.
pub(super) struct Reading {
    stream: Stream,
    assembler: Assembler,
    /// How many batches have arrived.
    batches: usize,
    /// The assembler's rows that are in no window yet.
    pending: Range<usize>,
}

impl Reading {
    pub(super) fn new(stream: Stream, assembler: Assembler) -> Self {
        Self { stream, assembler, batches: 0, pending: 0..0 }
    }

    /// Takes in the next batch, and tells whether there was one. With `all_columns`, each column is
    /// an output, so the batch may have no others.
    fn advance(&mut self, all_columns: bool) -> Result<bool> {
        let Some(batch) = self.stream.batches.next().transpose()? else { return Ok(false) };
        let (fields, number) = (&self.stream.fields, self.batches);
        if all_columns {
            batch.check_names(fields, number)?;
        }
        self.assembler
            .push(number, |position| batch.column(fields[position].name(), position, number))?;
        self.pending.end = checked_size(self.pending.end.checked_add(batch.len()))?;
        self.batches += 1;
        Ok(true)
    }
}

impl LoaderOptions {
    /// This worker's part of a table of `rows`.
    fn share(&self, rows: usize) -> Range<usize> {
        let border = |rank: usize| (rows as u128 * rank as u128 / self.world_size as u128) as usize;
        border(self.rank)..border(self.rank + 1)
    }

    /// The rows of a stream in which each worker gets one batch.
    fn round(&self) -> usize {
        self.batch_size.saturating_mul(self.world_size)
    }

    /// This worker's batches among a stream's `rows`, which start with a round.
    fn batches_of_rank(&self, rows: Range<usize>) -> Batches {
        let first = rows.start.saturating_add(self.batch_size.saturating_mul(self.rank));
        Batches { rows: first..rows.end, size: self.batch_size, step: self.round() }
    }

    /// How many rows those are, among this many.
    fn rows_of_rank(&self, rows: usize) -> usize {
        let last_round =
            self.batches_of_rank(0..rows % self.round()).map(|batch| batch.len()).sum::<usize>();
        rows / self.round() * self.batch_size + last_round
    }

    /// The number of this worker's batches from a table or a stream of `rows`.
    pub(super) fn batches(&self, rows: usize, is_table: bool) -> usize {
        let own = if is_table { self.share(rows).len() } else { self.rows_of_rank(rows) };
        if self.drop_last { own / self.batch_size } else { own.div_ceil(self.batch_size) }
    }
}

/// Ranges of `size` rows that start `step` apart.
struct Batches {
    rows: Range<usize>,
    size: usize,
    step: usize,
}

impl Iterator for Batches {
    type Item = Range<usize>;

    fn next(&mut self) -> Option<Self::Item> {
        let Range { start, end } = self.rows;
        self.rows.start = start.saturating_add(self.step);
        (start < end).then(|| start..end.min(start.saturating_add(self.size)))
    }
}

/// Rows that are in memory, and the batches that are still to be made of them.
struct Window {
    opened: Arc<Opened>,
    /// Each is some of the opened rows, or of `shuffled` if there is that.
    batches: Batches,
    shuffled: Option<Vec<Pick>>,
}

/// One epoch's batches, made as they are asked for.
pub(super) struct Schedule {
    options: LoaderOptions,
    destination: Destination,
    rng: Rng,
    stop: Arc<AtomicBool>,
    /// `None` once it has ended.
    source: Option<Rows>,
    window: Option<Window>,
    /// The source's, kept until the rows before it have been yielded.
    error: Option<Error>,
}

impl Schedule {
    pub(super) fn new(
        source: Rows,
        options: LoaderOptions,
        destination: Destination,
        epoch: u64,
        stop: Arc<AtomicBool>,
    ) -> Self {
        // Hashed apart, or nearby seeds and epochs would share their sequences.
        let hash = |value: u64| Rng::with_seed(value).u64(..);
        let rng = Rng::with_seed(hash(options.seed.unwrap_or(0)) ^ hash(hash(epoch)));
        Self { options, destination, rng, stop, source: Some(source), window: None, error: None }
    }

    fn next_batch(&mut self) -> Result<Option<Vec<Tensor>>> {
        loop {
            if let Some(Window { opened, batches, shuffled }) = &mut self.window {
                if let Some(rows) = batches
                    .find(|rows| rows.len() == self.options.batch_size || !self.options.drop_last)
                {
                    let rows = shuffled.as_ref().map_or(Selection::Range(rows.clone()), |picks| {
                        Selection::Picks(&picks[rows])
                    });
                    return self.destination.make(opened, &rows).map(Some);
                }
                // Freed before the next is read.
                self.window = None;
            }
            self.window = match self.source.take() {
                Some(Rows::Table(opened)) => Some(self.whole(opened)?),
                Some(Rows::Stream(reading)) => self.read(reading)?,
                None => return self.error.take().map_or(Ok(None), Err),
            };
        }
    }

    fn whole(&mut self, opened: Arc<Opened>) -> Result<Window> {
        let rows = opened.len();
        let shuffled =
            self.options.shuffle.then(|| self.shuffle(&opened, std::iter::once(0..rows), rows));
        Ok(Window {
            shuffled: shuffled.transpose()?,
            batches: self.cut(self.options.share(rows)),
            opened,
        })
    }

    /// A window ends with a round, so only an epoch's last batch can be short, and the source's
    /// chunking has no effect on the result.
    fn read(&mut self, mut reading: Box<Reading>) -> Result<Option<Window>> {
        let round = self.options.round();
        let window = self.options.window.max(1).div_ceil(round).saturating_mul(round);
        let wanted = if self.options.shuffle { window } else { round };
        let dropped = reading.assembler.drop_before(reading.pending.start);
        reading.pending = reading.pending.start - dropped..reading.pending.end - dropped;
        let mut ended = false;
        // Null rows do not tell their shape, so it reads on, for one window, until some row does.
        while !ended
            && (reading.pending.len() < wanted
                || (reading.pending.len() <= window && !reading.assembler.knows_row_types()))
        {
            let stopped = self.stop.load(Ordering::Relaxed);
            match if stopped { Ok(false) } else { reading.advance(self.options.outputs.is_empty()) }
            {
                Ok(more) => ended = !more,
                Err(error) => (ended, self.error) = (true, Some(error)),
            }
        }
        if !ended || self.error.is_some() {
            reading
                .assembler
                .check_shapes()
                .map_err(|unknown| self.error.take().unwrap_or(unknown))?;
        }
        let len = match reading.pending.len() {
            0 => return Ok(None),
            len if self.options.shuffle => len.min(wanted),
            len if ended => len,
            len => len / round * round,
        };
        let start = reading.pending.start;
        reading.pending.start += len;
        let opened = Arc::new(reading.assembler.open(start..start + len, self.options.shuffle)?);
        if ended {
            reading.stream.batches = Box::new(self.error.take().map(Err).into_iter());
        }
        self.source = Some(Rows::Stream(reading));

        let own = self.options.batches_of_rank(0..len);
        if !self.options.shuffle {
            return Ok(Some(Window { opened, batches: own, shuffled: None }));
        }
        let count = self.options.rows_of_rank(len);
        let shuffled = Some(self.shuffle(&opened, own, count)?);
        Ok(Some(Window { opened, batches: self.cut(0..count), shuffled }))
    }

    fn cut(&self, rows: Range<usize>) -> Batches {
        Batches { rows, size: self.options.batch_size, step: self.options.batch_size }
    }

    /// The `count` rows of `ranges`, which rise, in a random order.
    fn shuffle(
        &mut self,
        opened: &Opened,
        ranges: impl Iterator<Item = Range<usize>>,
        count: usize,
    ) -> Result<Vec<Pick>> {
        let (mut picks, starts, mut chunk) = (vec_with_capacity(count)?, opened.starts(), 0);
        for row in ranges.flatten() {
            while row >= starts[chunk + 1] {
                chunk += 1;
            }
            picks.push(Pick { chunk, row: row - starts[chunk] });
        }
        self.rng.shuffle(&mut picks);
        Ok(picks)
    }
}

/// It ends after an error.
impl Iterator for Schedule {
    type Item = Result<Vec<Tensor>>;

    fn next(&mut self) -> Option<Self::Item> {
        let next = self.next_batch().transpose();
        if !matches!(next, Some(Ok(_))) {
            (self.source, self.window, self.error) = (None, None, None);
        }
        next
    }
}
