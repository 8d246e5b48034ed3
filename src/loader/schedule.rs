//! Which rows make each batch of an epoch.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_data::ArrayData;
use arrow_schema::Fields;
use fastrand::Rng;

use super::assemble::{Destination, Maker, Recipe};
use super::options::LoaderOptions;
use crate::column::gather::{Pick, Selection};
use crate::error::{Error, Result};
use crate::layout::checked_size;
use crate::memory::vec_with_capacity;
use crate::table::{Table, check_columns};
use crate::tensor::Tensor;

/// The fields of some record batches, and the batches as struct arrays.
pub(crate) struct Chunks {
    pub(crate) fields: Fields,
    pub(crate) batches: Box<dyn Iterator<Item = Result<ArrayData>> + Send>,
}

/// What one epoch reads.
pub(super) enum Rows {
    /// With its outputs, which are opened once for all epochs.
    Table(Table, Arc<[Maker]>),
    Stream(Chunks),
}

impl Rows {
    pub(super) fn fields(&self) -> &Fields {
        match self {
            Self::Table(table, _) => table.fields(),
            Self::Stream(chunks) => &chunks.fields,
        }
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
    fn dealt(&self, rows: Range<usize>) -> Batches {
        let first = rows.start.saturating_add(self.batch_size.saturating_mul(self.rank));
        Batches { rows: first..rows.end, size: self.batch_size, step: self.round() }
    }

    /// How many rows those are, among this many.
    fn dealt_rows(&self, rows: usize) -> usize {
        let last_round = self.dealt(0..rows % self.round()).map(|batch| batch.len()).sum::<usize>();
        rows / self.round() * self.batch_size + last_round
    }

    /// The number of this worker's batches from a table or a stream of `rows`.
    pub(super) fn batches(&self, rows: usize, is_table: bool) -> usize {
        let own = if is_table { self.share(rows).len() } else { self.dealt_rows(rows) };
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
    makers: Arc<[Maker]>,
    /// The source's row at which the window's table starts.
    base: usize,
    /// Each is rows of the table, or of `shuffled` if there is that.
    batches: Batches,
    shuffled: Option<Vec<Pick>>,
}

/// One epoch's batches, made as they are asked for.
pub(super) struct Schedule {
    options: LoaderOptions,
    recipe: Recipe,
    destination: Destination,
    rng: Rng,
    stop: Arc<AtomicBool>,
    /// `None` once it has ended.
    source: Option<Rows>,
    fields: Fields,
    window: Option<Window>,
    /// A stream's chunks that have rows left, and the source's row at which the first starts.
    held: VecDeque<ArrayData>,
    base: usize,
    /// The source's rows that are in `held` and in no window yet.
    pending: Range<usize>,
    /// The source's, kept until the rows before it have been yielded.
    error: Option<Error>,
}

impl Schedule {
    pub(super) fn new(
        source: Rows,
        options: LoaderOptions,
        recipe: Recipe,
        destination: Destination,
        epoch: u64,
        stop: Arc<AtomicBool>,
    ) -> Self {
        // Hashed apart, or nearby seeds and epochs would share their sequences.
        let hash = |value: u64| Rng::with_seed(value).u64(..);
        let rng = Rng::with_seed(hash(options.seed.unwrap_or(0)) ^ hash(hash(epoch)));
        let fields = source.fields().clone();
        Self {
            options,
            recipe,
            destination,
            rng,
            stop,
            source: Some(source),
            fields,
            window: None,
            held: VecDeque::new(),
            base: 0,
            pending: 0..0,
            error: None,
        }
    }

    fn next_batch(&mut self) -> Result<Option<Vec<Tensor>>> {
        loop {
            if let Some(Window { makers, base, batches, shuffled }) = &mut self.window {
                if let Some(rows) = batches
                    .find(|rows| rows.len() == self.options.batch_size || !self.options.drop_last)
                {
                    let rows = shuffled.as_ref().map_or(Selection::Range(rows.clone()), |picks| {
                        Selection::Picks(&picks[rows])
                    });
                    return self
                        .destination
                        .make(makers, &rows)
                        .map(Some)
                        .map_err(|error| error.shift_row(*base));
                }
                // Freed before the next is read.
                self.window = None;
            }
            self.window = Some(match self.source.take() {
                Some(Rows::Table(table, makers)) => self.whole(&table, makers)?,
                Some(Rows::Stream(chunks)) => self.read(chunks)?,
                None => return self.error.take().map_or(Ok(None), Err),
            });
        }
    }

    fn whole(&mut self, table: &Table, makers: Arc<[Maker]>) -> Result<Window> {
        let shuffled = self
            .options
            .shuffle
            .then(|| self.shuffle(table, std::iter::once(0..table.num_rows()), table.num_rows()))
            .transpose()?;
        let batches = self.cut(self.options.share(table.num_rows()));
        Ok(Window { makers, base: 0, batches, shuffled })
    }

    /// A window ends with a round, so only an epoch's last batch can be short, and the source's
    /// chunking has no effect on the result.
    fn read(&mut self, mut chunks: Chunks) -> Result<Window> {
        let round = self.options.round();
        let wanted = if self.options.shuffle {
            self.options.window.max(1).div_ceil(round).saturating_mul(round)
        } else {
            round
        };
        while let Some(first) = self
            .held
            .front()
            .map(ArrayData::len)
            .filter(|first| self.base + first <= self.pending.start)
        {
            self.base += first;
            self.held.pop_front();
        }
        let mut ended = false;
        while self.pending.len() < wanted && !ended {
            let next = if self.stop.load(Ordering::Relaxed) { None } else { chunks.batches.next() };
            match next.map(|batch| {
                batch.and_then(|batch| {
                    check_columns(&self.fields, batch.data_type()).map(|()| batch)
                })
            }) {
                Some(Ok(batch)) => {
                    self.pending.end = checked_size(self.pending.end.checked_add(batch.len()))?;
                    self.held.extend(Some(batch).filter(|batch| !batch.is_empty()));
                }
                end => (ended, self.error) = (true, end.and_then(Result::err)),
            }
        }
        let len = match self.pending.len() {
            len if ended => len,
            _ if self.options.shuffle => wanted,
            len => len / round * round,
        };
        let rows = self.pending.start - self.base..self.pending.start - self.base + len;
        self.pending.start += len;
        self.source = (!ended).then_some(Rows::Stream(chunks));

        let table = Table::from_data(self.fields.clone(), self.held.iter().cloned())?;
        let makers = self
            .recipe
            .open(&table, self.options.shuffle && table.num_rows() <= wanted.saturating_mul(4));
        let makers: Arc<[Maker]> = makers.map_err(|error| error.shift_row(self.base))?.into();
        let own = self.options.dealt(rows);
        if !self.options.shuffle {
            return Ok(Window { makers, base: self.base, batches: own, shuffled: None });
        }
        let count = self.options.dealt_rows(len);
        Ok(Window {
            makers,
            base: self.base,
            batches: self.cut(0..count),
            shuffled: Some(self.shuffle(&table, own, count)?),
        })
    }

    fn cut(&self, rows: Range<usize>) -> Batches {
        Batches { rows, size: self.options.batch_size, step: self.options.batch_size }
    }

    /// The `count` rows of `ranges`, which rise, in a random order.
    fn shuffle(
        &mut self,
        table: &Table,
        ranges: impl Iterator<Item = Range<usize>>,
        count: usize,
    ) -> Result<Vec<Pick>> {
        let (mut picks, lengths) =
            (vec_with_capacity(count)?, table.batch_lengths().collect::<Vec<_>>());
        let (mut chunk, mut start) = (0, 0);
        for row in ranges.flatten() {
            while row >= start + lengths[chunk] {
                (chunk, start) = (chunk + 1, start + lengths[chunk]);
            }
            picks.push(Pick { chunk, row: row - start });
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
            (self.source, self.window, self.error, self.held) = (None, None, None, VecDeque::new());
        }
        next
    }
}
