//! What each batch holds.

use crate::column::PadOptions;
use crate::dtype::{DType, Scalar};
use crate::error::{Error, Result};
use crate::tensor::Options;

/// One named tensor or Arrow array of each batch.
///
/// ```
/// use arrow_device::loader::{Loader, LoaderOptions, Output};
/// use arrow_device::DType;
///
/// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
/// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
/// // The column `x` of `batch` holds 0 to 4.
/// let options = LoaderOptions::new(2).output(Output::column("x").dtype(DType::F32).named("target"));
/// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
/// assert_eq!(first["target"].as_slice::<f32>()?, [0.0, 1.0]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Output {
    pub(super) name: String,
    pub(super) kind: OutputKind,
    pub(crate) options: Options,
    /// A padded output's mask: its own name, or none at all. By default it follows the output's.
    mask: Option<Option<String>>,
}

#[derive(Clone, Debug)]
pub(super) enum OutputKind {
    Column(String),
    Padded(String, PadOptions),
    Ragged(String),
    Matrix(Vec<String>),
    Arrow(String),
    RowIndex,
}

impl Output {
    fn new(name: String, kind: OutputKind) -> Self {
        Self { name, kind, options: Options::new(), mask: None }
    }

    /// A column under its own name, as [`Column::to_tensor`](crate::Column::to_tensor) gives it.
    pub fn column(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::new(name.clone(), OutputKind::Column(name))
    }

    /// A ragged column, as [`Column::pad`](crate::Column::pad) gives it. The mask comes under the
    /// output's name followed by `_mask`. Without a length, each batch has its longest row's.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    /// use arrow_device::PadOptions;
    ///
    /// # let tokens = arrow_device::Ragged::new(vec![7, 8, 9].into(), vec![0, 1, 3].into())?.into_arrow("tokens")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("tokens", tokens)])?;
    /// // The column `tokens` of `batch` holds [7] and [8, 9].
    /// let options = LoaderOptions::new(2).output(Output::padded("tokens", PadOptions::new()));
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["tokens"].as_slice::<i32>()?, [7, 0, 8, 9]);
    /// assert_eq!(first["tokens_mask"].as_slice::<bool>()?, [true, false, true, true]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn padded(name: impl Into<String>, padding: PadOptions) -> Self {
        let name = name.into();
        Self::new(name.clone(), OutputKind::Padded(name, padding))
    }

    /// A ragged column's values end to end, as [`Column::to_ragged`](crate::Column::to_ragged) gives them. Under
    /// the output's name followed by `_offsets` come `i64` offsets, one more than there are rows. Variable-shape
    /// tensors also yield `_shapes`.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    ///
    /// # let tokens = arrow_device::Ragged::new(vec![7, 8, 9].into(), vec![0, 1, 3].into())?.into_arrow("tokens")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("tokens", tokens)])?;
    /// // The column `tokens` of `batch` holds [7] and [8, 9].
    /// let options = LoaderOptions::new(2).output(Output::ragged("tokens"));
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["tokens"].as_slice::<i32>()?, [7, 8, 9]);
    /// assert_eq!(first["tokens_offsets"].as_slice::<i64>()?, [0, 1, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn ragged(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::new(name.clone(), OutputKind::Ragged(name))
    }

    /// Several columns as one row-major matrix, as [`Table::to_matrix`](crate::Table::to_matrix)
    /// gives it. To shuffle four or more columns quickly, the loader keeps a copy of the table's or
    /// window's whole matrix, if that is at most 1 GiB.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    /// use arrow_device::{ArrowOptions, Tensor};
    ///
    /// let batch = Tensor::from_vec(vec![1, 2, 3], &[1, 3])?.into_record_batch(["a", "b", "c"], &ArrowOptions::new())?;
    /// let options = LoaderOptions::new(1).output(Output::matrix("features", ["c", "a"]));
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["features"].as_slice::<i32>()?, [3, 1]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn matrix(
        name: impl Into<String>,
        columns: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        Self::new(name.into(), OutputKind::Matrix(columns.into_iter().map(Into::into).collect()))
    }

    /// A column of any type as an Arrow array on the host, for
    /// [`Epoch::with_arrow`](super::Epoch::with_arrow). It has the first batch's or file's type, to
    /// which other kinds of string, binary and list are converted. It takes no `dtype`, `fill` or shape.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{RecordBatch, StringArray};
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    ///
    /// let batch = RecordBatch::try_from_iter([("url", Arc::new(StringArray::from(vec!["a", "b"])) as _)])?;
    /// let mut loader = Loader::from_table(batch.into(), LoaderOptions::new(1).output(Output::arrow("url")))?;
    /// let (_, columns) = loader.epoch(0)?.with_arrow().next().unwrap()?;
    /// assert_eq!(*columns["url"], StringArray::from(vec!["a"]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn arrow(name: impl Into<String>) -> Self {
        let name = name.into();
        Self::new(name.clone(), OutputKind::Arrow(name))
    }

    /// Each row's place in the source as an `i64`, counted through all its files or batches.
    ///
    /// ```
    /// use arrow_device::arrow_array::RecordBatch;
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    /// use arrow_device::Tensor;
    ///
    /// let batch = RecordBatch::try_from_iter([("x", Tensor::from(vec![0_u8; 4]).into_arrow("x")?.1)])?;
    /// let options = LoaderOptions::new(2).shard(1, 2).output(Output::row_index("row"));
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["row"].as_slice::<i64>()?, [2, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn row_index(name: impl Into<String>) -> Self {
        Self::new(name.into(), OutputKind::RowIndex)
    }

    /// Yields it under another name.
    pub fn named(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// Yields a padded output's mask under this name, or with `None` leaves it out.
    ///
    /// ```
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    /// use arrow_device::PadOptions;
    ///
    /// # let tokens = arrow_device::Ragged::new(vec![7, 8, 9].into(), vec![0, 1, 3].into())?.into_arrow("tokens")?.1;
    /// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("tokens", tokens)])?;
    /// // The column `tokens` of `batch` holds [7] and [8, 9].
    /// let tokens = Output::padded("tokens", PadOptions::new()).mask(Some("attention_mask"));
    /// let options = LoaderOptions::new(2).output(tokens);
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["attention_mask"].shape(), [2, 2]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn mask(self, name: Option<&str>) -> Self {
        Self { mask: Some(name.map(String::from)), ..self }
    }

    pub(super) fn is_ragged(&self) -> bool {
        matches!(self.kind, OutputKind::Padded(..) | OutputKind::Ragged(_))
    }

    pub(super) fn mask_name(&self) -> Option<String> {
        let name = self.mask.clone().unwrap_or_else(|| Some(format!("{}_mask", self.name)));
        name.filter(|_| matches!(self.kind, OutputKind::Padded(..)))
    }

    /// Refuses the options that its kind has no use for.
    pub(super) fn check(&self) -> Result<()> {
        let Options { dtype, fill, row_shape, stored, .. } = &self.options;
        let reads_values = fill.is_some() || row_shape.is_some() || stored.is_some();
        let refused = match self.kind {
            OutputKind::Matrix(_) => return self.options.check_for_matrix(),
            OutputKind::Arrow(_) if reads_values || dtype.is_some() => "stays as it is stored",
            OutputKind::RowIndex if reads_values => "reads no column",
            _ => return Ok(()),
        };
        Err(Error::invalid(format!(
            "the output {:?} {refused}; leave out its options for a column's values",
            self.name
        )))
    }

    /// The names of the columns that it reads.
    pub(crate) fn columns(&self) -> &[String] {
        match &self.kind {
            OutputKind::Column(column)
            | OutputKind::Padded(column, _)
            | OutputKind::Ragged(column)
            | OutputKind::Arrow(column) => std::slice::from_ref(column),
            OutputKind::Matrix(columns) => columns,
            OutputKind::RowIndex => &[],
        }
    }

    /// See [`Options::stored`].
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::BinaryArray;
    /// use arrow_device::arrow_array::RecordBatch;
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    /// use arrow_device::DType;
    ///
    /// let batch = RecordBatch::try_from_iter([("raw", Arc::new(BinaryArray::from_vec(vec![&[0; 12]])) as _)])?;
    /// let options = LoaderOptions::new(1).output(Output::column("raw").stored(DType::F32));
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["raw"].as_slice::<f32>()?, [0.0; 3]);
    /// # Ok::<(), arrow_device::Error>(())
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
    /// use arrow_device::arrow_array::RecordBatch;
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    /// use arrow_device::Tensor;
    ///
    /// let (_, flat) = Tensor::from_vec(vec![0_u8; 128], &[2, 64])?.into_arrow("pixels")?;
    /// let batch = RecordBatch::try_from_iter([("pixels", flat)])?;
    /// let options = LoaderOptions::new(2).output(Output::column("pixels").row_shape(&[8, 8]));
    /// let first = Loader::from_table(batch.into(), options)?.epoch(0)?.next().unwrap()?;
    /// assert_eq!(first["pixels"].shape(), [2, 8, 8]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn row_shape<L: Copy + Into<Option<usize>>>(self, shape: &[L]) -> Self {
        Self { options: self.options.row_shape(shape), ..self }
    }
}
