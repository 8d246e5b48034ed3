//! What a loader yields, and how.

use std::sync::Arc;

use crate::column::PadOptions;
use crate::device::Device;
use crate::dtype::{DType, Scalar};
use crate::memory::Allocator;
use crate::tensor::Options;

/// One named tensor of each batch.
#[derive(Clone, Debug)]
#[must_use]
pub struct Output {
    pub(super) name: String,
    pub(super) form: Form,
    pub(crate) options: Options,
    /// A padded output's mask: its own name, or none at all. By default it follows the output's.
    mask: Option<Option<String>>,
}

#[derive(Clone, Debug)]
pub(super) enum Form {
    Column(String),
    Padded(String, PadOptions),
    Matrix(Vec<String>),
}

impl Output {
    /// A column under its own name, as [`Column::to_tensor`](crate::Column::to_tensor) gives it.
    pub fn column(name: impl Into<String>) -> Self {
        let name = name.into();
        Self { form: Form::Column(name.clone()), name, options: Options::new(), mask: None }
    }

    /// A ragged column, as [`Column::pad`](crate::Column::pad) gives it. The mask comes under the
    /// output's name followed by `_mask`. Without a length, each batch has its longest row's.
    pub fn padded(name: impl Into<String>, padding: PadOptions) -> Self {
        let name = name.into();
        Self {
            form: Form::Padded(name.clone(), padding),
            name,
            options: Options::new(),
            mask: None,
        }
    }

    /// Several columns as one row-major matrix, as [`Table::to_matrix`](crate::Table::to_matrix)
    /// gives it. To shuffle four or more columns quickly, the loader keeps a copy of the table's or
    /// window's whole matrix, if that is at most 1 GiB.
    pub fn matrix(
        name: impl Into<String>,
        columns: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self {
            name: name.into(),
            form: Form::Matrix(columns.into_iter().map(Into::into).collect()),
            options: Options::new(),
            mask: None,
        }
    }

    /// Yields it under another name.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Yields a padded output's mask under this name, or with `None` leaves it out.
    ///
    /// ```
    /// use arrow_device::PadOptions;
    /// use arrow_device::loader::Output;
    ///
    /// let tokens = Output::padded("input_ids", PadOptions::new()).mask(Some("attention_mask"));
    /// let labels = Output::padded("labels", PadOptions::new()).fill(-100).mask(None);
    /// ```
    pub fn mask(self, name: Option<&str>) -> Self {
        Self { mask: Some(name.map(String::from)), ..self }
    }

    pub(super) fn mask_name(&self) -> Option<String> {
        self.mask.clone().unwrap_or_else(|| Some(format!("{}_mask", self.name)))
    }

    /// The names of the columns that it reads.
    #[cfg(feature = "extension-module")]
    pub(crate) fn columns(&self) -> &[String] {
        match &self.form {
            Form::Column(column) | Form::Padded(column, _) => std::slice::from_ref(column),
            Form::Matrix(columns) => columns,
        }
    }

    /// See [`Options::stored`].
    ///
    /// ```
    /// use arrow_device::DType;
    /// use arrow_device::loader::Output;
    ///
    /// let pixels = Output::column("bytes").stored(DType::U8).row_shape(&[32, 32, 3]);
    /// ```
    pub fn stored(self, dtype: DType) -> Self {
        Self { options: self.options.stored(dtype), ..self }
    }

    /// See [`Options::dtype`].
    pub fn dtype(self, dtype: DType) -> Self {
        Self { options: self.options.dtype(dtype), ..self }
    }

    /// See [`Options::fill`].
    pub fn fill(self, fill: impl Into<Scalar>) -> Self {
        Self { options: self.options.fill(fill), ..self }
    }

    /// See [`Options::row_shape`]. A stream needs it if a whole window of rows does not tell it.
    ///
    /// ```
    /// use arrow_device::loader::Output;
    ///
    /// let embedding = Output::column("embedding").row_shape(&[384]).fill(0);
    /// ```
    pub fn row_shape<L: Copy + Into<Option<usize>>>(self, shape: &[L]) -> Self {
        Self { options: self.options.row_shape(shape), ..self }
    }
}

/// Options for a [`Loader`](super::Loader).
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderOptions {
    pub(super) batch_size: usize,
    pub(super) outputs: Vec<Output>,
    pub(super) drop_last: bool,
    pub(super) shuffle: bool,
    pub(super) seed: Option<u64>,
    pub(super) window: usize,
    pub(super) rank: usize,
    pub(super) world_size: usize,
    pub(super) prefetch: usize,
    pub(super) rows: Option<usize>,
    pub(super) device: Device,
    pub(super) allocator: Option<Arc<dyn Allocator>>,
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
            window: 1 << 16,
            rank: 0,
            world_size: 1,
            prefetch: 2,
            rows: None,
            device: Device::Cpu,
            allocator: None,
        }
    }

    /// Adds an output. Once there is one, only those that were added are yielded.
    pub fn output(mut self, output: Output) -> Self {
        self.outputs.push(output);
        self
    }

    /// Drops the last batch if it is short.
    pub fn drop_last(self, drop_last: bool) -> Self {
        Self { drop_last, ..self }
    }

    /// Shuffles the rows, differently in each epoch: all of a table's, and a stream's within each
    /// [`window`](Self::window).
    pub fn shuffle(self, shuffle: bool) -> Self {
        Self { shuffle, ..self }
    }

    /// Makes the shuffle repeatable. Without one it is random, or 0 if there are several workers,
    /// who have to agree.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// How many of a stream's rows are held and shuffled together: 65,536 by default, and rounded
    /// up to whole batches for every worker.
    pub fn window(self, rows: usize) -> Self {
        Self { window: rows, ..self }
    }

    /// Yields only this worker's share, so that each row goes to exactly one of `world_size`.
    ///
    /// A table is cut into parts that differ by at most one row, after any shuffle. A stream is
    /// dealt out a batch at a time, before it. Either way, workers may differ by one batch.
    pub fn shard(self, rank: usize, world_size: usize) -> Self {
        Self { rank, world_size, ..self }
    }

    /// How many finished batches may wait, 2 by default. With 0 there is no background thread.
    pub fn prefetch(self, batches: usize) -> Self {
        Self { prefetch: batches, ..self }
    }

    /// Says how many rows a stream has, so that the loader knows its length. Nothing else uses it.
    pub fn rows(self, rows: usize) -> Self {
        Self { rows: Some(rows), ..self }
    }

    /// Yields tensors on this device. For a CUDA device, batches are assembled in pinned memory and
    /// uploaded on the epoch's own stream.
    pub fn device(self, device: Device) -> Self {
        Self { device, ..self }
    }

    /// Takes the yielded tensors' memory from this allocator, and not from the loader's own pool.
    pub fn allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator: Some(allocator), ..self }
    }
}
