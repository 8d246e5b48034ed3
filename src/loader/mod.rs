//! From files and record batches to a training loop.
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

#[cfg(feature = "files")]
pub(crate) mod files;
pub(crate) mod options;
mod order;
mod output;
mod parallel;
pub(crate) mod run;
pub(crate) mod source;
pub(crate) mod state;
pub(crate) mod window;

use std::fmt;
use std::sync::{Arc, OnceLock};

use arrow_array::RecordBatchReader;

#[cfg(feature = "files")]
pub use self::files::Store;
pub use self::options::LoaderOptions;
use self::order::{Deal, Steps};
pub use self::output::Output;
use self::run::destination::{Destination, Pools};
pub use self::run::epoch::Epoch;
use self::run::epoch::Progress;
use self::run::prepared::Prepared;
use self::source::budget::{self, Budget};
use self::source::fragments::Catalog;
pub use self::source::fragments::Fragments;
use self::source::{BatchStream, Counted, Resources, Source};
use self::state::{Identity, Position, default_seed};
use self::window::assemble::Assembler;
use crate::device::Device;
use crate::error::{Error, Origin, Rejected, Result, or_reject};
use crate::memory::{Allocator, VecAllocator, scope};
use crate::table::Table;

/// Yields batches of named tensors with a fixed number of rows, whatever the source's chunks.
///
/// A batch that lies in one chunk of a table or a stream is a view, unless something asks for a copy.
/// Other batches come from a pool, and memory returns to that only when its tensor is dropped.
///
/// ```
/// use arrow_device::loader::{Loader, LoaderOptions, Output};
/// use arrow_device::{ArrowOptions, DType, Tensor};
///
/// let matrix = Tensor::from_vec(vec![0_i32; 30], &[10, 3])?;
/// let batch = matrix.into_record_batch(["a", "b", "label"], &ArrowOptions::new())?;
/// let features = Output::matrix("x", ["a", "b"]).dtype(DType::F32);
/// let options = LoaderOptions::new(5).shuffle(true).output(features).output(Output::column("label"));
/// let mut loader = Loader::from_table(batch.into(), options)?;
/// for epoch in 0..3 {
///     for batch in loader.epoch(epoch)? {
///         assert_eq!(batch?["x"].shape(), [5, 2]);
///     }
/// }
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct Loader {
    source: Source,
    /// Opens the stream of each epoch, if the source is one.
    open: Option<Box<dyn FnMut() -> Result<BatchStream> + Send>>,
    options: LoaderOptions,
    identity: Identity,
    /// For batches, and for windows on the host.
    pools: Arc<Pools>,
    scratch: Arc<dyn Allocator>,
    /// Of the latest epoch, or of the state that has been loaded since.
    progress: Arc<Progress>,
    warnings: Vec<String>,
    budget: Option<Budget>,
    excess: Arc<OnceLock<usize>>,
}

impl Loader {
    /// Over rows in memory, for any number of epochs.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions};
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// // The column `x` of `batch` holds 0 to 4.
    /// assert_eq!(Loader::from_table(batch.into(), LoaderOptions::new(2))?.num_batches(), Some(3));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the options contradict each other, an output's column is missing or does not suit it, or
    /// the table is on a GPU.
    pub fn from_table(table: Table, options: LoaderOptions) -> Result<Self> {
        options.check_unfiltered().and_then(|()| table.check_host())?;
        let mut assembler = Assembler::new(table.fields(), &options)?;
        for (batch, len) in table.batch_lengths().enumerate() {
            let column = |index| table.column(batch, index);
            assembler.push(len, assembler.len(), Origin::Batch(batch), column)?;
        }
        Self::from_assembled(assembler, options)
    }

    /// Over all of a stream as a table, whose other columns need not agree.
    #[cfg(feature = "extension-module")]
    pub(crate) fn from_collected(stream: BatchStream, options: LoaderOptions) -> Result<Self> {
        options.check_unfiltered()?;
        let batches = stream.batches.collect::<Result<Vec<_>>>()?;
        let later = batches.iter().filter(|_| options.missing_as_null);
        let fields =
            later.fold(stream.fields, |all, it| source::fragments::merged(&all, it.fields()));
        let mut assembler = Assembler::new(&fields, &options)?;
        for (number, batch) in batches.iter().enumerate() {
            assembler.push_batch(batch, 0..batch.len(), assembler.len(), Origin::Batch(number))?;
        }
        Self::from_assembled(assembler, options)
    }

    fn from_assembled(mut assembler: Assembler, options: LoaderOptions) -> Result<Self> {
        let (rows, heap) = (assembler.len(), Arc::new(VecAllocator) as Arc<dyn Allocator>);
        let opened = assembler.open(0..rows, options.shuffle.then_some(&heap))?;
        let (names, steps) = (assembler.names().to_vec(), Steps::new(rows, &options)?);
        Self::new(Source::Table(opened.into(), names, steps), options)
    }

    /// Over Parquet and Arrow IPC files, for any number of epochs. Only the outputs' columns are
    /// read. Needs feature `files`.
    ///
    /// Each path is a file, a folder or a glob. A folder is searched in depth for its data files,
    /// in the order of their names, passing over those that start with `_` or `.`. A folder called
    /// `name=value` gives its files a column, for the outputs and filters that name it. Look at the
    /// loader's [`warnings`](Self::warnings) too.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions};
    /// # use arrow_device::arrow_array::RecordBatch;
    /// # let folder = tempfile::tempdir()?;
    /// # let (_, labels) = arrow_device::Tensor::from(vec![0_i64; 100]).into_arrow("label")?;
    /// # let batch = RecordBatch::try_from_iter([("label", labels)])?;
    /// # let file = std::fs::File::create(folder.path().join("part-0.parquet"))?;
    /// # let mut writer = parquet::arrow::ArrowWriter::try_new(file, batch.schema(), None)?;
    /// # writer.write(&batch).and_then(|()| writer.close())?;
    ///
    /// let mut loader = Loader::from_files([&folder], LoaderOptions::new(25).shuffle(true))?;
    /// for batch in loader.epoch(0)? {
    ///     assert_eq!(batch?["label"].shape(), [25]);
    /// }
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Fragment`] names a path that has no data files, or a file that cannot be read or
    /// whose columns disagree with the first one's, or the folder of a Delta, Iceberg or Hudi table whose
    /// files hold other rows than the table. Also those of [`from_table`](Self::from_table).
    #[cfg(feature = "files")]
    pub fn from_files(
        paths: impl IntoIterator<Item = impl AsRef<std::path::Path>>,
        options: LoaderOptions,
    ) -> Result<Self> {
        let (paths, warnings) = files::find(None, paths)?;
        Ok(Self::from_found(None, paths, options)?.warning_of(warnings))
    }

    /// Like [`from_files`](Self::from_files), over files in a [`Store`]. A rank fetches only its own rows of
    /// the chosen columns, in up to 16 reads at once and at most 128 MiB ahead. That trait has an example.
    ///
    /// # Errors
    /// Those of `from_files`, with the store's own inside [`Error::Fragment`].
    #[cfg(feature = "files")]
    pub fn from_store(
        store: impl Store,
        paths: impl IntoIterator<Item = impl AsRef<str>>,
        options: LoaderOptions,
    ) -> Result<Self> {
        let paths = paths.into_iter().map(|path| path.as_ref().to_owned());
        let (paths, warnings) = files::find(Some(&store), paths)?;
        Ok(Self::from_found(Some(Arc::new(store)), paths, options)?.warning_of(warnings))
    }

    #[cfg(feature = "files")]
    fn warning_of(self, found: Vec<String>) -> Self {
        Self { warnings: [found, self.warnings].concat(), ..self }
    }

    #[cfg(feature = "files")]
    pub(crate) fn from_found(
        store: Option<Arc<dyn Store>>,
        paths: Vec<std::path::PathBuf>,
        options: LoaderOptions,
    ) -> Result<Self> {
        options.check()?;
        Self::from_filtered(files::catalog(store, paths, &options)?, options)
    }

    /// Over your own [`Fragments`], for any number of epochs. That trait has an example.
    ///
    /// # Errors
    /// If the options contradict each other, or an output's column is missing or does not suit it.
    pub fn from_fragments(
        source: impl Fragments + 'static,
        options: LoaderOptions,
    ) -> Result<Self> {
        Self::from_catalog(Catalog::of(source), options)
    }

    pub(crate) fn from_catalog(mut catalog: Catalog, options: LoaderOptions) -> Result<Self> {
        options.check()?;
        source::filter::apply(&mut catalog, &options.filters, &options)?;
        Self::from_filtered(catalog, options)
    }

    fn from_filtered(catalog: Catalog, options: LoaderOptions) -> Result<Self> {
        let counted = Counted::new(catalog, &options)?;
        let steps = Steps::new(counted.rows(), &options)?;
        let (budget, rows) = (Budget::new(&counted, &options)?, counted.rows());
        let choice = budget
            .zip(options.memory)
            .map(|(it, memory)| it.choose(memory, rows, &options))
            .transpose()?;
        let warnings =
            Vec::from_iter(budget.and_then(|it| it.excess(rows, &options)).map(budget::warning));
        let mut loader =
            Self::new(Source::Fragments(counted.into(), steps), options.writable(true))?;
        loader.identity.choice = choice.or(loader.identity.choice);
        Ok(Self { budget, warnings, ..loader })
    }

    /// Over a stream, for one epoch.
    ///
    /// ```
    /// use arrow_device::arrow_array::RecordBatchIterator;
    /// use arrow_device::loader::{Loader, LoaderOptions};
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// // The column `x` of `batch` holds 0 to 4.
    /// let reader = RecordBatchIterator::new([Ok(batch.clone()), Ok(batch.clone())], batch.schema());
    /// let mut loader = Loader::from_reader(reader, LoaderOptions::new(4))?;
    /// assert_eq!(loader.epoch(0)?.count(), 3);
    /// assert!(loader.epoch(1).is_err());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the options contradict each other or do not suit a stream, or an output's column is
    /// missing or does not suit it.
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
        let (loader, mut reader) = (or_reject!(Self::from_streams(options), reader), Some(reader));
        let open = move || reader.take().map(BatchStream::new).map_or_else(spent, Ok);
        Ok(Self { open: Some(Box::new(open)), ..loader })
    }

    /// Over the stream that `open` gives at the start of each epoch.
    ///
    /// ```
    /// use arrow_device::arrow_array::RecordBatchIterator;
    /// use arrow_device::loader::{Loader, LoaderOptions};
    /// use arrow_device::Error;
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// // The column `x` of `batch` holds 0 to 4.
    /// let open = move || Ok::<_, Error>(RecordBatchIterator::new([Ok(batch.clone())], batch.schema()));
    /// let mut loader = Loader::from_fn(open, LoaderOptions::new(4))?;
    /// assert_eq!((loader.epoch(0)?.count(), loader.epoch(1)?.count()), (2, 2));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the options contradict each other or do not suit a stream.
    pub fn from_fn<R, E>(
        mut open: impl FnMut() -> Result<R, E> + Send + 'static,
        options: LoaderOptions,
    ) -> Result<Self>
    where
        R: RecordBatchReader + Send + 'static,
        E: Into<Box<dyn std::error::Error + Send + Sync>>,
    {
        let open =
            move || open().map(BatchStream::new).map_err(|error| Error::External(error.into()));
        Ok(Self { open: Some(Box::new(open)), ..Self::from_streams(options)? })
    }

    /// Over the stream that each epoch is [prepared](Self::prepare) with.
    pub(crate) fn from_streams(options: LoaderOptions) -> Result<Self> {
        options.check_unfiltered()?;
        Self::new(Source::Stream(Deal::new(&options)?), options)
    }

    fn new(source: Source, options: LoaderOptions) -> Result<Self> {
        let seed = options.seed.unwrap_or_else(|| default_seed(&options, fastrand::u64(..)));
        let start = Position { seed, ..Position::default() };
        Ok(Self {
            identity: Identity::new(&source, &options),
            pools: Pools::new(Arc::new(scope::result_pool(options.pool_device())?), options.device),
            scratch: Arc::new(scope::result_pool(Device::Cpu)?),
            progress: Progress::new(start),
            open: None,
            warnings: Vec::new(),
            budget: None,
            excess: Arc::default(),
            source,
            options,
        })
    }

    /// The number of batches in this rank's whole epoch. A stream has one only if its
    /// [`rows`](LoaderOptions::rows) were given.
    pub fn num_batches(&self) -> Option<usize> {
        let LoaderOptions { rank, rows, .. } = self.options;
        match &self.source {
            Source::Table(.., steps) | Source::Fragments(_, steps) => Some(steps.of_rank(rank)),
            Source::Stream(deal) => rows.map(|rows| deal.of_rank(rank, rows)),
        }
    }

    /// What may not be as you mean, such as several splits in a folder, or a shuffle that holds gigabytes.
    /// An epoch adds one if its rows take more than `memory`.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions};
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// let loader = Loader::from_table(batch.into(), LoaderOptions::new(2))?;
    /// loader.warnings().iter().for_each(|warning| eprintln!("{warning}"));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn warnings(&self) -> Vec<String> {
        self.warnings
            .iter()
            .cloned()
            .chain(self.excess.get().copied().map(budget::overrun))
            .collect()
    }

    /// The fewest and the most batches that any rank has.
    pub(crate) fn extremes(&self) -> Option<[usize; 2]> {
        match &self.source {
            Source::Table(.., steps) | Source::Fragments(_, steps) => Some(steps.extremes()),
            Source::Stream(deal) => self.options.rows.map(|rows| deal.extremes(rows)),
        }
    }

    /// Starts the epoch with this number, which chooses its shuffle. If a
    /// [loaded](Self::load_state) state is in that epoch, it goes on from there.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions};
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// // The column `x` of `batch` holds 0 to 4.
    /// let mut loader = Loader::from_table(batch.into(), LoaderOptions::new(5).shuffle(true))?;
    /// let mut order = |epoch| loader.epoch(epoch)?.next().unwrap()?["x"].to_vec::<i64>();
    /// assert_eq!(order(3)?, order(3)?);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a stream cannot be opened or has been read, or a column's type does not suit its output.
    pub fn epoch(&mut self, number: u64) -> Result<Epoch> {
        let stream = self.open.as_mut().map(|open| open()).transpose()?;
        let afresh = Position { step: 0, ..self.progress.position() };
        let start = self.progress.unused_start().unwrap_or(afresh).resumed(false, Some(number));
        let epoch = self.prepare(stream)?.start(start, 1)?;
        self.progress = Arc::clone(&epoch.progress);
        Ok(epoch)
    }

    /// JSON that tells how many batches have been taken from the latest epoch, for a checkpoint. It is
    /// the same on ranks that have taken the same steps, and opens in every later release.
    ///
    /// ```
    /// use arrow_device::arrow_array::RecordBatch;
    /// use arrow_device::loader::{Loader, LoaderOptions};
    /// use arrow_device::Tensor;
    ///
    /// let batch = RecordBatch::try_from_iter([("x", Tensor::from(vec![0_u8; 10]).into_arrow("x")?.1)])?;
    /// let open = || Loader::from_table(batch.clone().into(), LoaderOptions::new(2).shuffle(true));
    /// let mut loader = open()?;
    /// assert_eq!(loader.epoch(7)?.take(3).count(), 3);
    /// let state = loader.state();
    ///
    /// let mut resumed = open()?;
    /// let epoch = resumed.load_state(&state)?;
    /// assert_eq!((epoch, resumed.epoch(epoch)?.count()), (7, 2));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn state(&self) -> String {
        self.write_state(self.progress.position())
    }

    /// Takes up a [`state`](Self::state), and returns the number to pass to [`epoch`](Self::epoch): the
    /// state's own, or the next if that has no steps left. Without a seed, the loader adopts the state's.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions};
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// // The column `x` of `batch` holds 0 to 4.
    /// let open = |size| Loader::from_table(batch.clone().into(), LoaderOptions::new(size));
    /// let mut loader = open(2)?;
    /// assert_eq!(loader.epoch(0)?.count(), 3);
    /// assert_eq!(open(2)?.load_state(&loader.state())?, 1);
    /// assert!(open(4)?.load_state(&loader.state()).is_err());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the state was taken from other data, or under options that order the rows differently.
    /// The loader is then unchanged.
    pub fn load_state(&mut self, state: &str) -> Result<u64> {
        let (position, is_finished) = self.read_state(state)?;
        self.progress = Progress::new(position);
        Ok(position.resumed(is_finished, None).epoch)
    }

    pub(crate) fn write_state(&self, position: Position) -> String {
        self.identity.write(position)
    }

    /// A state's position, and whether no rank has a step left in its epoch. The loader adopts what its `memory` chose.
    pub(crate) fn read_state(&mut self, state: &str) -> Result<(Position, bool)> {
        let position =
            self.identity.read(state, self.options.seed.filter(|_| self.options.shuffle))?;
        Ok((position, self.extremes().is_some_and(|[_, most]| position.step >= most.max(1))))
    }

    /// Takes memory from these pools, and not from the loader's own.
    #[cfg(feature = "extension-module")]
    pub(crate) fn with_pools(
        self,
        pool: impl Fn(Device) -> Result<Arc<crate::Pool>>,
    ) -> Result<Self> {
        let pools = Pools::new(pool(self.options.pool_device())?, self.options.device);
        Ok(Self { pools, scratch: pool(Device::Cpu)?, ..self })
    }

    /// An epoch whose start is still open. A stream's loader has no rows without a `stream`.
    pub(crate) fn prepare(&self, stream: Option<BatchStream>) -> Result<Prepared> {
        let options = self.options.clone();
        let assembler = stream.as_ref().map(|stream| Assembler::new(&stream.fields, &options));
        let stream = stream.zip(assembler.transpose()?);
        // The scope is the caller's thread's, so it is looked up here.
        let allocator = options
            .allocator
            .clone()
            .or_else(|| scope::allocator().filter(|_| options.device.is_host_accessible()));
        let destination = Destination::new(&options, allocator, Arc::clone(&self.pools))?;
        if let (Some(budget), Source::Fragments(source, _)) = (self.budget, &self.source) {
            budget.excess(source.rows(), &options).map_or(Ok(()), budget::check_room)?;
        }
        let (scratch, results) = (self.scratch.clone(), destination.own_pool());
        Ok(Prepared {
            source: self.source.clone(),
            stream,
            options,
            destination,
            resources: Resources {
                budget: self.budget,
                choice: self.identity.choice,
                excess: Arc::clone(&self.excess),
                scratch,
                results,
            },
        })
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("options", &self.options).finish_non_exhaustive()
    }
}
