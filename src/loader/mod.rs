//! From record batches to a training loop.
//!
//! ```
//! use arrow_device::arrow_array::RecordBatch;
//! use arrow_device::loader::{Loader, LoaderOptions};
//! use arrow_device::Tensor;
//!
//! let (_, labels) = Tensor::from((0..10_i64).collect::<Vec<_>>()).into_arrow("label")?;
//! let batch = RecordBatch::try_from_iter([("label", labels)])?;
//!
//! let mut loader = Loader::from_table(batch.into(), LoaderOptions::new(4).shuffle(true))?;
//! for batch in loader.epoch(0)? {
//!     assert!(batch?["label"].shape()[0] <= 4);
//! }
//! # Ok::<(), arrow_device::Error>(())
//! ```
#![forbid(unsafe_code)]

mod assemble;
mod destination;
mod epoch;
mod options;
pub(crate) mod schedule;

use std::fmt;
use std::sync::Arc;

use arrow_array::RecordBatchReader;

use self::assemble::{Assembler, Opened};
use self::destination::Destination;
pub use self::epoch::Epoch;
pub use self::options::{LoaderOptions, Output};
use self::schedule::{Reading, Rows, Schedule, Stream};
use crate::error::{Error, Rejected, Result, or_reject};
use crate::memory::{Allocator, scope};
use crate::table::Table;

/// Yields batches of named tensors with a fixed number of rows, whatever the source's chunks.
///
/// A batch that lies in one chunk is a view, unless something asks for a copy. Other batches come
/// from a pool, and memory returns to that only when its tensor is dropped.
pub struct Loader {
    source: Source,
    options: LoaderOptions,
    pool: Arc<dyn Allocator>,
}

enum Source {
    Table(Arc<Opened>, Vec<String>),
    Stream(Box<dyn FnMut() -> Result<Stream> + Send>),
}

impl Loader {
    /// Over rows in memory, for any number of epochs.
    pub fn from_table(table: Table, options: LoaderOptions) -> Result<Self> {
        table.check_host()?;
        let mut assembler = Assembler::new(table.fields(), &options)?;
        (0..table.num_batches())
            .try_for_each(|batch| assembler.push(batch, |index| table.piece(batch, index)))?;
        let opened = assembler.open(0..table.num_rows(), options.shuffle)?;
        Self::new(Source::Table(opened.into(), assembler.names().to_vec()), options)
    }

    /// Over a stream, for one epoch.
    pub fn from_reader<R: RecordBatchReader + Send + 'static>(
        reader: R,
        options: LoaderOptions,
    ) -> Result<Self, Rejected<R>> {
        or_reject!(Assembler::new(reader.schema().fields(), &options), reader);
        let spent = || {
            Err(Error::invalid(
                "the stream has been read; give a function that opens one for each epoch",
            ))
        };
        let loader = or_reject!(Self::from_streams(spent, options), reader);
        let mut reader = Some(reader);
        Ok(Self {
            source: Source::Stream(Box::new(move || {
                reader.take().map(stream).map_or_else(spent, Ok)
            })),
            ..loader
        })
    }

    /// Over the stream that `open` gives at the start of each epoch.
    pub fn from_fn<R, E>(
        mut open: impl FnMut() -> Result<R, E> + Send + 'static,
        options: LoaderOptions,
    ) -> Result<Self>
    where
        R: RecordBatchReader + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        Self::from_streams(
            move || open().map(stream).map_err(|error| Error::External(error.into())),
            options,
        )
    }

    pub(crate) fn from_streams(
        open: impl FnMut() -> Result<Stream> + Send + 'static,
        options: LoaderOptions,
    ) -> Result<Self> {
        Self::new(Source::Stream(Box::new(open)), options)
    }

    fn new(source: Source, mut options: LoaderOptions) -> Result<Self> {
        check(&options)?;
        options
            .seed
            .get_or_insert_with(|| if options.world_size > 1 { 0 } else { fastrand::u64(..) });
        Ok(Self { pool: Arc::new(scope::result_pool(options.device)?), source, options })
    }

    /// The number of batches in this worker's epoch, for a table or a stream whose
    /// [`rows`](LoaderOptions::rows) were given.
    pub fn num_batches(&self) -> Option<usize> {
        match &self.source {
            Source::Table(opened, _) => Some(self.options.batches(opened.len(), true)),
            Source::Stream(_) => self.options.rows.map(|rows| self.options.batches(rows, false)),
        }
    }

    /// Starts the epoch with this number, which chooses its shuffle. A column whose type does not
    /// suit its output is reported here at the latest.
    pub fn epoch(&mut self, number: u64) -> Result<Epoch> {
        let (stream, known) = match &mut self.source {
            Source::Table(..) => (None, self.num_batches()),
            Source::Stream(open) => (Some(open()?), None),
        };
        self.start(stream, number, self.options.clone(), known)
    }

    /// Takes batches from this pool, and not from one of the loader's own.
    #[cfg(feature = "extension-module")]
    pub(crate) fn with_pool(
        self,
        pool: impl FnOnce(crate::Device) -> Result<Arc<dyn Allocator>>,
    ) -> Result<Self> {
        Ok(Self { pool: pool(self.options.device)?, ..self })
    }

    /// For a caller that opens the source itself, and may be one of `workers` that share the shard.
    #[cfg(feature = "extension-module")]
    pub(crate) fn epoch_of(
        &self,
        stream: Option<Stream>,
        number: u64,
        (worker, workers): (usize, usize),
    ) -> Result<Epoch> {
        let LoaderOptions { rank, world_size, .. } = self.options;
        let options = self.options.clone().shard(
            rank.saturating_mul(workers).saturating_add(worker),
            world_size.saturating_mul(workers),
        );
        check(&options)?;
        self.start(stream, number, options, None)
    }

    fn start(
        &self,
        stream: Option<Stream>,
        number: u64,
        options: LoaderOptions,
        batches: Option<usize>,
    ) -> Result<Epoch> {
        let (names, rows) = match (stream, &self.source) {
            (Some(stream), _) => {
                let assembler = Assembler::new(&stream.fields, &options)?;
                (assembler.names().to_vec(), Rows::Stream(Reading::new(stream, assembler).into()))
            }
            (None, Source::Table(opened, names)) => {
                (names.clone(), Rows::Table(Arc::clone(opened)))
            }
            (None, Source::Stream(_)) => return Err(Error::invalid("there is no stream to read")),
        };
        // The scope is the caller's thread's, so it is looked up here.
        let allocator = options
            .allocator
            .clone()
            .or_else(|| scope::allocator().filter(|_| options.device.is_host_accessible()));
        let destination =
            Destination::new(options.device, allocator.unwrap_or_else(|| self.pool.clone()))?;
        let (prefetch, stop) = (options.prefetch, Arc::default());
        Epoch::start(
            Schedule::new(rows, options, destination, number, Arc::clone(&stop)),
            names,
            prefetch,
            batches,
            stop,
        )
    }
}

fn check(options: &LoaderOptions) -> Result<()> {
    const MOST_PREFETCHED: usize = 1024;
    match *options {
        LoaderOptions { batch_size: 0, .. } => {
            Err(Error::invalid("the `batch_size` has to be at least 1"))
        }
        LoaderOptions { rank, world_size, .. } if rank >= world_size => Err(Error::invalid(
            format!("the `rank` {rank} has to be below the `world_size` {world_size}"),
        )),
        LoaderOptions { prefetch, .. } if prefetch > MOST_PREFETCHED => {
            Err(Error::Limit { what: "`prefetch`", limit: MOST_PREFETCHED, found: prefetch })
        }
        _ => Ok(()),
    }
}

fn stream(reader: impl RecordBatchReader + Send + 'static) -> Stream {
    Stream {
        fields: reader.schema().fields().clone(),
        batches: Box::new(reader.map(|batch| Ok(batch?.into()))),
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}
