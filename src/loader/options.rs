//! How a loader orders its rows, and where its batches go.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use arrow_array::{BooleanArray, RecordBatch};
use arrow_schema::ArrowError;

use super::output::Output;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::{Allocator, AnyBackend, Backend};

const MOST_PREFETCHED: usize = 1024;
const MOST_RUNS_OF_A_RANK: usize = 1 << 16;

/// Options for a [`Loader`](super::Loader).
///
/// ```
/// use arrow_device::loader::{Loader, LoaderOptions};
///
/// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
/// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
/// // The column `x` of `batch` holds 0 to 4.
/// let options = LoaderOptions::new(2).shuffle(true).seed(7).drop_last(true);
/// assert_eq!(Loader::from_table(batch.into(), options)?.num_batches(), Some(2));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    pub(super) batch_size: usize,
    pub(super) outputs: Vec<Output>,
    pub(super) drop_last: bool,
    pub(super) shuffle: bool,
    pub(super) seed: Option<u64>,
    pub(super) window: Option<usize>,
    pub(super) memory: Option<usize>,
    pub(super) bucket_by: Option<String>,
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) splits: Option<usize>,
    pub(super) even: bool,
    pub(super) writable: bool,
    pub(super) prefetch: usize,
    pub(super) rows: Option<usize>,
    pub(super) device: Device,
    pub(super) allocator: Option<Arc<dyn Allocator>>,
    pub(super) backend: Option<Arc<AnyBackend>>,
    pub(super) missing_as_null: bool,
    pub(crate) filters: Vec<Filter>,
    /// By a file's name, its only fragments that the filters can pass, where Python has found that out.
    pub(crate) candidates: HashMap<String, Vec<usize>>,
}

type Predicate = dyn Fn(&RecordBatch) -> Result<BooleanArray> + Send + Sync;

/// A test of each row, from these columns.
#[derive(Clone)]
pub(crate) struct Filter {
    pub(crate) columns: Vec<String>,
    pub(crate) predicate: Arc<Predicate>,
}

impl fmt::Debug for Filter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Filter").field(&self.columns).finish()
    }
}

impl LoaderOptions {
    /// Batches of `batch_size` rows in the source's order, with a tensor for each column.
    pub fn new(batch_size: usize) -> Self {
        Self {
            batch_size,
            outputs: Vec::new(),
            drop_last: false,
            shuffle: false,
            seed: None,
            window: None,
            memory: None,
            bucket_by: None,
            rank: 0,
            world_size: 1,
            splits: None,
            even: false,
            writable: false,
            prefetch: 2,
            rows: None,
            device: Device::Cpu,
            allocator: None,
            backend: None,
            missing_as_null: false,
            filters: Vec::new(),
            candidates: HashMap::new(),
        }
    }

    /// Adds an output. Once there is one, only those that were added are yielded.
    pub fn output(mut self, output: Output) -> Self {
        self.outputs.push(output);
        self
    }

    /// Keeps only the rows of files or fragments for which `predicate` is true, and not false or null. It is given
    /// batches of just these `columns`, from several threads. A row has to pass every filter that is added.
    ///
    /// The rows are found once, when the loader is made. All else is as if the source had no others: the length,
    /// the shuffle, the ranks and [`Output::row_index`]. A filter on partition columns alone opens no file that it excludes.
    ///
    /// ```
    /// use arrow_device::arrow_array::cast::AsArray;
    /// use arrow_device::arrow_array::{BooleanArray, types::Int32Type};
    /// use arrow_device::loader::LoaderOptions;
    ///
    /// // For folders such as `clicks/year=2026/`.
    /// let options = LoaderOptions::new(256).filter(["year"], |batch| {
    ///     Ok(BooleanArray::from_unary(batch["year"].as_primitive::<Int32Type>(), |year| year >= 2026))
    /// });
    /// ```
    pub fn filter(
        mut self,
        columns: impl IntoIterator<Item = impl Into<String>>,
        predicate: impl Fn(&RecordBatch) -> Result<BooleanArray, ArrowError> + Send + Sync + 'static,
    ) -> Self {
        let columns = columns.into_iter().map(Into::into).collect();
        self.filters.push(Filter { columns, predicate: Arc::new(move |it| Ok(predicate(it)?)) });
        self
    }

    /// Gives nulls for a column or a struct's field that some files or batches lack, where that is an error by default.
    /// A stream's first batch has to have them all.
    ///
    /// ```
    /// use arrow_device::loader::{LoaderOptions, Output};
    ///
    /// let options = LoaderOptions::new(256).missing_as_null(true).output(Output::column("added").fill(0));
    /// ```
    pub fn missing_as_null(self, missing_as_null: bool) -> Self {
        Self { missing_as_null, ..self }
    }

    /// Drops the last batch if it is short.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Shuffles the rows, differently in each epoch: all of a table's, and those of files or a stream
    /// within each [`window`](Self::window). Files' row groups are shuffled first.
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Makes the shuffle repeatable. Without one it is random, or 0 if there are several ranks,
    /// which have to agree, and a loaded state brings its own.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// How many rows are held and shuffled together: 65,536 by default, and rounded up to whole steps.
    /// A stream has one window for all ranks, and files have one for each of their
    /// [`splits`](Self::splits).
    pub fn window(self, rows: usize) -> Self {
        Self { window: Some(rows), ..self }
    }

    /// Bounds all that a rank holds of files or fragments, and shuffles as well as that allows. The window and the number of
    /// places that are read at once follow from it, and a [`window`](Self::window) is then a cap. A source that fits is
    /// shuffled whole. For strings and ragged lists it is an estimate. A table has no use for it, and a stream refuses it.
    ///
    /// ```
    /// use arrow_device::loader::LoaderOptions;
    ///
    /// let options = LoaderOptions::new(256).shuffle(true).memory(1 << 30);
    /// ```
    pub fn memory(self, bytes: usize) -> Self {
        Self { memory: Some(bytes), ..self }
    }

    /// Puts rows of like length in a batch, so that it needs little padding. `name` is a padded or ragged output, or its column.
    /// Each [`window`](Self::window) is sorted and cut into steps, which are shuffled alike on every rank.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    /// use arrow_device::PadOptions;
    ///
    /// # let tokens = arrow_device::Ragged::new(vec![0; 8].into(), vec![0, 3, 4, 7, 8].into())?.into_arrow("tokens")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("tokens", tokens)])?;
    /// // The column `tokens` of `batch` has lists of 3, 1, 3 and 1 items.
    /// let options = LoaderOptions::new(2).output(Output::padded("tokens", PadOptions::new())).bucket_by("tokens");
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["tokens"].shape(), [2, 1]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn bucket_by(self, name: impl Into<String>) -> Self {
        Self { bucket_by: Some(name.into()), ..self }
    }

    /// Yields only this rank's share, so that each row goes to exactly one of `world_size`.
    ///
    /// A table or files are cut into runs that differ by at most one row, and a rank reads only its
    /// own. A stream's batches go to the ranks in turn. Without [`even`](Self::even), ranks may differ by
    /// one batch.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions};
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// // The column `x` of `batch` holds 0 to 4.
    /// let options = LoaderOptions::new(5).shard(1, 2);
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["x"].as_slice::<i64>()?.last(), Some(&4));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn shard(self, rank: usize, world_size: usize) -> Self {
        Self { rank, world_size, ..self }
    }

    /// Gives every rank the same number of batches, as collective operations need.
    ///
    /// No batch is empty and no row is repeated: the last two steps share out the remainder, or
    /// [`drop_last`](Self::drop_last) drops the incomplete step. A stream needs its
    /// [`rows`](Self::rows).
    ///
    /// ```
    /// use arrow_device::arrow_array::RecordBatch;
    /// use arrow_device::loader::{Loader, LoaderOptions};
    /// use arrow_device::Tensor;
    ///
    /// let batch = RecordBatch::try_from_iter([("x", Tensor::from(vec![0_u8; 9]).into_arrow("x")?.1)])?;
    /// for rank in 0..2 {
    ///     let options = LoaderOptions::new(4).shard(rank, 2).even(true);
    ///     assert_eq!(Loader::from_table(batch.clone().into(), options)?.num_batches(), Some(2));
    /// }
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn even(self, even: bool) -> Self {
        Self { even, ..self }
    }

    /// Cuts a table or files into this many runs, and not into one for each rank.
    ///
    /// Each step takes equally many rows from every run. So with the same `splits` and the same
    /// `batch_size * world_size`, a step holds the same rows at any world size, and a state resumes on
    /// more or fewer machines. It has to be a multiple of `world_size`, and to divide that product.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions};
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// // The column `x` of `batch` holds 0 to 4.
    /// let first_step = |rank, world_size| {
    ///     let options = LoaderOptions::new(2 / world_size).shard(rank, world_size).splits(2);
    ///     Loader::from_table(batch.clone().into(), options)?.epoch(0)?.next().unwrap()?["x"].to_vec::<i64>()
    /// };
    /// assert_eq!(first_step(0, 1)?, [first_step(0, 2)?, first_step(1, 2)?].concat());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn splits(self, splits: usize) -> Self {
        Self { splits: Some(splits), ..self }
    }

    /// Never shares memory with the source, so that every tensor can be changed in place. Batches
    /// from files and fragments are always so.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions};
    ///
    /// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
    /// // The column `x` of `batch` holds 0 to 4.
    /// let options = LoaderOptions::new(2).writable(true);
    /// let mut first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert!(first.get_mut("x").unwrap().as_mut_slice::<i64>().is_ok());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn writable(self, writable: bool) -> Self {
        Self { writable, ..self }
    }

    /// How many finished batches may wait, 2 by default. With 0 there is no background thread.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: batches, ..self }
    }

    /// Says how many rows a stream has, so that the loader knows its length. Only
    /// [`even`](Self::even) holds the stream to it.
    pub fn rows(self, rows: usize) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// Yields tensors on this device. For a CUDA device, batches are assembled in pinned memory and
    /// uploaded on the epoch's own stream.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Yields tensors on `backend`'s device. They are assembled on the host, and uploaded by the thread that
    /// prefetches.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::loader::{Loader, LoaderOptions};
    /// use arrow_device::{Backend, Error, Table};
    ///
    /// fn feed(table: Table, gpu: Arc<impl Backend>) -> Result<Loader, Error> {
    ///     Loader::from_table(table, LoaderOptions::new(256).backend(gpu))
    /// }
    /// ```
    pub fn backend<B: Backend>(self, backend: Arc<B>) -> Self {
        let backend = AnyBackend::new(backend);
        Self { device: backend.device(), backend: Some(backend), ..self }
    }

    /// The device of the loader's own pool. A backend keeps its memory itself.
    pub(super) fn pool_device(&self) -> Device {
        let has_backend = self.backend.as_ref().is_some_and(|it| it.device() == self.device);
        if has_backend { Device::Cpu } else { self.device }
    }

    /// Takes the yielded tensors' memory from this allocator, and not from the loader's own pool.
    pub fn allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator: Some(allocator), ..self }
    }

    /// Whether no batch is a view of the source.
    #[cfg(feature = "extension-module")]
    pub(crate) fn copies_all(&self) -> bool {
        self.shuffle || self.writable || self.bucket_by.is_some()
    }

    pub(super) fn runs(&self) -> usize {
        self.splits.unwrap_or(self.world_size)
    }

    /// The rows that a full step takes from each run.
    pub(super) fn rows_per_run(&self) -> usize {
        self.batch_size / (self.runs() / self.world_size)
    }

    /// The steps in a window, if each takes this many of its rows.
    pub(super) fn steps_per_window(&self, rows_per_step: usize) -> usize {
        self.window_rows().max(1).div_ceil(rows_per_step)
    }

    pub(super) fn window_rows(&self) -> usize {
        self.window.unwrap_or(1 << 16)
    }

    pub(super) fn own_runs(&self) -> usize {
        self.runs() / self.world_size
    }

    /// The position of the output that `bucket_by` names.
    pub(super) fn bucket_output(&self) -> Option<usize> {
        let name = self.bucket_by.as_ref()?;
        let find = |is_it: &dyn Fn(&Output) -> bool| {
            self.outputs.iter().position(|it| it.is_ragged() && is_it(it))
        };
        find(&|it| it.name == *name).or_else(|| find(&|it| it.columns().contains(name)))
    }

    /// The names of the columns that the outputs read, unless that is all of them.
    pub(crate) fn columns(&self) -> Option<Vec<String>> {
        let all = self.outputs.iter().flat_map(Output::columns).cloned();
        (!self.outputs.is_empty()).then(|| all.collect())
    }

    /// For a source that has no fragments.
    pub(super) fn check_unfiltered(&self) -> Result<()> {
        let refusal = "a `filter` serves files, datasets and fragments; filter a table or a stream before you give it";
        if self.filters.is_empty() { self.check() } else { Err(Error::invalid(refusal)) }
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { batch_size, rank, world_size, prefetch, .. } = *self;
        self.backend.as_deref().map_or(Ok(()), AnyBackend::check)?;
        if let (Some(name), None) = (&self.bucket_by, self.bucket_output()) {
            return Err(Error::invalid(format!(
                "`bucket_by` is {name:?}; name a padded or ragged output, or its column"
            )));
        }
        if batch_size == 0 {
            return Err(Error::invalid("the `batch_size` has to be at least 1"));
        }
        if rank >= world_size {
            let reason = format!("the `rank` {rank} has to be below the `world_size` {world_size}");
            return Err(Error::invalid(reason));
        }
        let (runs, own) = (self.runs(), self.runs() / world_size);
        if runs == 0 || !runs.is_multiple_of(world_size) {
            return Err(Error::invalid(format!(
                "`splits` is {runs}, and has to be a multiple of the `world_size` {world_size}"
            )));
        }
        if !batch_size.is_multiple_of(own) {
            return Err(Error::invalid(format!(
                "`splits` is {runs}, and has to divide `batch_size * world_size`, which is {}",
                batch_size as u128 * world_size as u128,
            )));
        }
        let limits = [
            ("`prefetch`", MOST_PREFETCHED, prefetch),
            ("`splits` for each rank", MOST_RUNS_OF_A_RANK, own),
        ];
        let passed = limits.into_iter().find(|&(_, limit, found)| found > limit);
        passed.map_or(Ok(()), |(what, limit, found)| Err(Error::Limit { what, limit, found }))
    }
}
