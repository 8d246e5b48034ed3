//! A plain stream, which can only be read from its start.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use arrow_array::RecordBatchReader;
use arrow_schema::Fields;
use smallvec::smallvec;

use crate::error::{Error, Origin, Result};
use crate::loader::options::LoaderOptions;
use crate::loader::order::{Deal, Shuffle, bucket};
use crate::loader::window::assemble::Assembler;
use crate::loader::window::{Contents, Window, Windows};
use crate::memory::{Allocator, vec_with_capacity};
use crate::table::batch::Batch;

/// Record batches as they come, and the fields that they are said to have.
pub(crate) struct BatchStream {
    pub(crate) fields: Fields,
    pub(crate) batches: Box<dyn Iterator<Item = Result<Batch>> + Send>,
}

impl BatchStream {
    pub(in crate::loader) fn new(reader: impl RecordBatchReader + Send + 'static) -> Self {
        let fields = reader.schema().fields().clone();
        Self { fields, batches: Box::new(reader.map(|batch| Ok(batch?.into()))) }
    }
}

pub(in crate::loader) struct StreamWindows {
    /// `None` once it has ended.
    stream: Option<BatchStream>,
    /// How many batches have arrived.
    batches: usize,
    /// What ended it, kept until the rows before that have been yielded.
    error: Option<Error>,
    assembler: Assembler,
    options: LoaderOptions,
    deal: Deal,
    shuffle: Option<Shuffle>,
    scratch: Arc<dyn Allocator>,
    stop: Arc<AtomicBool>,
}

impl StreamWindows {
    pub(in crate::loader) fn new(
        (stream, assembler): (BatchStream, Assembler),
        options: LoaderOptions,
        shuffle: Option<Shuffle>,
        scratch: Arc<dyn Allocator>,
        stop: Arc<AtomicBool>,
    ) -> Result<Self> {
        let (stream, deal) = (Some(stream), Deal::new(&options)?);
        Ok(Self {
            stream,
            batches: 0,
            error: None,
            assembler,
            options,
            deal,
            shuffle,
            scratch,
            stop,
        })
    }

    /// The number of rows that the stream is held to.
    fn promised(&self) -> Option<usize> {
        self.options.rows.filter(|_| self.options.even)
    }

    /// Reads on while `wants_more`, and keeps the rows from `start` on.
    fn read(&mut self, start: usize, wants_more: impl Fn(&Assembler) -> bool) {
        self.assembler.drop_before(start);
        while self.stream.is_some() && wants_more(&self.assembler) {
            match self.advance() {
                Ok(true) => self.assembler.drop_before(start),
                ended => (self.stream, self.error) = (None, ended.err()),
            }
        }
    }

    /// Takes in the next batch, and tells whether there was one.
    fn advance(&mut self) -> Result<bool> {
        let stream = self.stream.as_mut().filter(|_| !self.stop.load(Ordering::Relaxed));
        let batch = stream.and_then(|stream| stream.batches.next()).transpose()?;
        if let Some(batch) = &batch {
            let (row, origin) = (self.assembler.len(), Origin::Batch(self.batches));
            self.assembler.push_batch(batch, 0..batch.len(), row, origin)?;
            self.batches += 1;
        }
        let read = self.assembler.len();
        match self.promised() {
            Some(rows) if read > rows || (read < rows && batch.is_none()) => {
                Err(Error::invalid(format!(
                    "the stream has {}{read} rows where `rows` says {rows}; `even` needs the exact number",
                    if read > rows { "at least " } else { "" },
                )))
            }
            _ => Ok(batch.is_some()),
        }
    }

    /// The end of the epoch, which is the time for the stream's error.
    fn finish(&mut self, step: usize) -> Result<Option<Window>> {
        if self.promised().is_some() {
            self.read(usize::MAX, |_| true);
        }
        let read = self.assembler.len();
        match self.error.take() {
            Some(error) => Err(error),
            None if step > 0 && self.deal.start(step - 1) >= read => Err(Error::invalid(format!(
                "the stream ended after {read} rows, and the state is {step} steps into it; resume on the data that it was taken from"
            ))),
            None => Ok(None),
        }
    }
}

impl Windows for StreamWindows {
    /// A window ends with a round, so the source's chunking has no effect on the result.
    fn window(&mut self, step: usize) -> Result<Option<Window>> {
        let (deal, rank) = (self.deal, self.options.rank);
        let per_window = self.options.steps_per_window(deal.round());
        let (buckets, is_windowed) = (
            self.options.bucket_output(),
            self.options.shuffle || self.options.bucket_by.is_some(),
        );
        let count = if is_windowed { per_window } else { 1 };
        let first = step / count * count;
        let (start, wanted) = (deal.start(first), deal.start(first.saturating_add(count)));
        // Null rows do not tell their shape, so it reads on, for one window, until some row does.
        let furthest = start.saturating_add(per_window.saturating_mul(deal.round()));
        self.read(start, |it| it.len() < wanted || (it.len() <= furthest && !it.knows_row_types()));

        let read = self.assembler.len().min(self.promised().unwrap_or(usize::MAX));
        // With `even`, ranks have to agree on their steps even if the stream fails.
        let takes_short_round = self.stream.is_none() && !self.options.even;
        let whole_rounds = deal.whole_rounds(read);
        let last = whole_rounds.saturating_add(takes_short_round.into());
        let last = if is_windowed { last.min(first.saturating_add(count)) } else { last };
        let end = last.min(deal.of_rank(rank, read));
        if step >= end {
            return self.finish(step);
        }
        if self.stream.is_some() || self.error.is_some() {
            self.assembler
                .check_shapes()
                .map_err(|unknown| self.error.take().unwrap_or(unknown))?;
        }
        let repeatable_end = match (&self.error, is_windowed) {
            (Some(_), true) if read < wanted => first,
            (Some(_), false) => whole_rounds,
            _ => end,
        };

        let rows = start..deal.start(last).min(read);
        let opened = Arc::new(self.assembler.open(rows, self.shuffle.map(|_| &self.scratch))?);
        let batch = move |step| {
            let rows = deal.batch(rank, step, read);
            rows.start - start..rows.end - start
        };
        if !is_windowed {
            let rows_of = Box::new(move |step| smallvec![batch(step)]);
            return Ok(Some(Window {
                end,
                repeatable_end,
                contents: Contents::Rows { opened, picks: None, rows_of },
            }));
        }
        let mut borders = vec_with_capacity(last - first + 1)?;
        let mut picks = vec_with_capacity((first..last).map(|step| batch(step).len()).sum())?;
        borders.push(0);
        for step in first..last {
            picks.extend(batch(step));
            borders.push(picks.len());
        }
        self.shuffle.inspect(|it| it.of_window(rank, first / count).apply(&mut picks));
        if let Some(output) = buckets {
            let full = borders[deal.full_rounds(read).clamp(first, last) - first];
            let (lengths, shuffle) =
                (opened.lengths(output)?, self.shuffle.map(|it| it.of_steps(first / count)));
            bucket(&mut picks[..full], self.options.batch_size, &lengths, shuffle);
        }
        let rows_of =
            Box::new(move |step| smallvec![borders[step - first]..borders[step - first + 1]]);
        Ok(Some(Window {
            end,
            repeatable_end,
            contents: Contents::Rows { opened, picks: Some(picks), rows_of },
        }))
    }
}
