//! Tensors to and from Arrow columns.
//!
//! A module imports only from those before it:
//!
//! ```text
//! schema/   a field becomes a `ColumnLayout`
//! walk/     follows an array's offsets and keys, as the layout directs
//! input/    arrays ──► `ColumnBuilder` ──► `ResolvedColumn`
//! job.rs    describes a result
//! host/     copies on the host, and `cuda/` on a GPU
//! ops/      one file for each operation: makes a `Job`, and serves it with a view or a copy
//! export/   the reverse: a tensor as a column
//! ```
#![deny(unsafe_code)]

#[cfg(feature = "cuda")]
#[allow(unsafe_code, reason = "it launches kernels")]
mod cuda;
mod export;
mod fault;
mod host;
mod input;
mod job;
pub(crate) mod ops;
mod padding;
mod ragged;
mod recover;
mod row_type;
mod schema;
mod walk;

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_buffer::NullBuffer;
use arrow_schema::{Field, FieldRef};

pub(crate) use self::input::{ColumnBuilder, ResolvedColumn, RowShapes, Selection, check_fields};
pub(crate) use self::job::Job;
pub use self::padding::{PadOptions, Side};
pub use self::ragged::Ragged;
pub use self::recover::IntoVec;
pub use self::row_type::RowType;
pub(crate) use self::schema::metadata::{element_storage, extension_dtype};
pub use self::schema::{ArrowOptions, ColumnKind};
pub(crate) use self::schema::{is_bare_tensor, record_fields};
use crate::array::DeviceArray;
use crate::error::{Error, Origin, Rejected, Result, or_reject};
use crate::tensor::{Options, Tensor};

/// A field and its values, in any number of chunks.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::arrow_array::{ArrayRef, Int32Array};
/// use arrow_device::arrow_schema::{DataType, Field};
/// use arrow_device::{Column, DType, Options};
///
/// let chunks: [ArrayRef; 2] = [
///     Arc::new(Int32Array::from(vec![Some(1), None])),
///     Arc::new(Int32Array::from(vec![3])),
/// ];
/// let column = Column::new(Field::new("count", DataType::Int32, true), chunks);
/// let tensor = column.to_tensor(&Options::new().dtype(DType::F32).fill(-1))?;
/// assert_eq!(tensor.as_slice::<f32>()?, [1.0, -1.0, 3.0]);
/// assert_eq!(column.validity(&Options::new())?.as_slice::<bool>()?, [true, false, true]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Column {
    field: FieldRef,
    chunks: Vec<ArrayRef>,
    /// Each chunk's own field, if they came with one.
    fields: Vec<FieldRef>,
    /// Used in place of `chunks` and `fields` if the host cannot read the arrays.
    pub(crate) device_arrays: Vec<DeviceArray>,
}

impl Column {
    /// Pairs a field with its chunks. When the column is read, each has to agree with the field's
    /// [`RowType`].
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{ArrayRef, Int32Array};
    /// use arrow_device::arrow_schema::{DataType, Field};
    /// use arrow_device::{Column, Options};
    ///
    /// let chunks = [vec![1, 2], vec![3]].map(|ids| Arc::new(Int32Array::from(ids)) as ArrayRef);
    /// let column = Column::new(Field::new("id", DataType::Int32, false), chunks);
    /// assert_eq!(column.to_tensor(&Options::new())?.as_slice::<i32>()?, [1, 2, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn new(field: impl Into<FieldRef>, chunks: impl IntoIterator<Item = ArrayRef>) -> Self {
        Self { chunks: chunks.into_iter().collect(), ..Self::of_arrays(field.into(), Vec::new()) }
    }

    /// The column called `name` of each batch. Unless a column is really called so, `"a.b"` names a
    /// field of a struct, which is null where the struct is.
    ///
    /// The batches may store it differently, as long as its [`RowType`] agrees. Different element
    /// types are read only under a stated [`Options::dtype`].
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{Int32Array, RecordBatch};
    /// use arrow_device::{Column, Options};
    ///
    /// let batch = |ids| RecordBatch::try_from_iter([("id", Arc::new(Int32Array::from(ids)) as _)]);
    /// let column = Column::from_batches(&[batch(vec![1, 2])?, batch(vec![3])?], "id")?;
    /// assert_eq!(column.to_tensor(&Options::new())?.as_slice::<i32>()?, [1, 2, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no batch, one lacks the column or has several of that name, or their row types
    /// disagree.
    pub fn from_batches(batches: &[RecordBatch], name: &str) -> Result<Self> {
        let (mut fields, mut chunks) = (Vec::<FieldRef>::new(), Vec::new());
        for (number, batch) in batches.iter().enumerate() {
            let (field, chunk) = input::find(batch, name)?;
            fields.push(field);
            chunks.push(chunk);
            check_fields(&fields[0], &fields[number], Origin::Batch(number))?;
        }
        let field = fields.first().cloned().ok_or_else(|| {
            Error::invalid("there are no batches to tell the column's type; pass an empty one")
        })?;
        Ok(Self { field, chunks, fields, device_arrays: Vec::new() })
    }

    /// Arrays on any device as the chunks of one column, of which there has to be at least one. Each
    /// operation then runs on their device, and its result is there too.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Column, Device, Options, Tensor};
    ///
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// let table = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?.to_device(device)?;
    /// let column = Column::from_device_arrays(&[table.into_device_array("x", &ArrowOptions::new())?])?;
    /// let rows = column.take(&[1], &Options::new())?;
    /// assert_eq!((rows.device(), rows.to_device(Device::Cpu)?.to_vec::<i32>()?), (device, vec![3, 4]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no array. Their row types are compared when the column is read.
    pub fn from_device_arrays(arrays: &[DeviceArray]) -> Result<Self> {
        let first = arrays.first().ok_or_else(|| {
            Error::invalid("there are no arrays to tell the column's type; pass an empty one")
        })?;
        let column = Self::of_arrays(Arc::clone(first.field()), arrays.to_vec());
        let is_on_host = arrays.iter().all(|array| array.device().is_host_accessible());
        if is_on_host { column.with_arrow_chunks() } else { Ok(column) }
    }

    /// A column that is ready for every operation, but has no [`chunks`](Self::chunks) yet.
    pub(crate) fn of_arrays(field: FieldRef, device_arrays: Vec<DeviceArray>) -> Self {
        Self { field, chunks: Vec::new(), fields: Vec::new(), device_arrays }
    }

    /// Turns the device arrays, which the host has to be able to read, into Arrow's own arrays.
    pub(crate) fn with_arrow_chunks(self) -> Result<Self> {
        let chunks = self.device_arrays.iter().map(DeviceArray::to_arrow).collect::<Result<_>>()?;
        let fields = self.device_arrays.iter().map(|array| Arc::clone(array.field())).collect();
        Ok(Self { field: self.field, chunks, fields, device_arrays: Vec::new() })
    }

    /// The name, type and metadata.
    pub fn field(&self) -> &FieldRef {
        &self.field
    }

    /// The values, or none if they are [on a GPU](Self::from_device_arrays), where Arrow's own arrays
    /// cannot be.
    pub fn chunks(&self) -> &[ArrayRef] {
        &self.chunks
    }

    /// The column as a tensor whose first axis is its rows: a view where the layout allows one,
    /// else one copy. Lists of equal length and tensor types add axes.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{Array, ListArray, types::Int32Type};
    /// use arrow_device::arrow_schema::Field;
    /// use arrow_device::{Column, Options};
    ///
    /// let rows = [[1, 2], [3, 4], [5, 6]].map(|row| Some(row.map(Some)));
    /// let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(rows);
    /// let field = Field::new("point", lists.data_type().clone(), true);
    /// let points = Column::new(field, [Arc::new(lists) as _]).to_tensor(&Options::new())?;
    /// assert_eq!(points.shape(), [3, 2]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::Null`] for a null at any depth, unless [`Options::fill`] is set, and
    ///   [`Error::Fill`] if that does not fit. [`to_masked`](Self::to_masked) keeps null rows aside.
    /// - [`Error::Ragged`] if the rows differ in shape. [`pad`](Self::pad) and
    ///   [`to_ragged`](Self::to_ragged) serve those.
    /// - [`Error::Cast`] for a value that does not fit [`Options::dtype`], or
    ///   [`Error::UnsupportedCast`].
    /// - [`Error::UnsupportedType`] for a column that does not hold numbers.
    /// - [`Error::Metadata`] or [`Error::MalformedColumn`] if the column contradicts itself.
    /// - [`Error::CopyRequired`] if the options forbid a copy that is needed, or
    ///   [`Error::OutOfMemory`].
    pub fn to_tensor(&self, options: &Options) -> Result<Tensor> {
        ops::to_tensor(&self.field, self.arrays(), options)
    }

    /// Like [`to_tensor`](Self::to_tensor), with the null rows kept aside. `None` means that there are
    /// none.
    ///
    /// Rows of a fixed size stay a view, whatever lies under the nulls. In a copy, a null row holds
    /// the fill, or else zeros. [`Tensor::into_array`] attaches the nulls again.
    ///
    /// ```
    /// use arrow_device::arrow_array::{Array, FixedSizeListArray, types::Float32Type};
    /// use arrow_device::arrow_schema::Field;
    /// use arrow_device::{Column, CopyPolicy, Options};
    ///
    /// let rows = [Some([Some(1.0), Some(2.0)]), None];
    /// let points = FixedSizeListArray::from_iter_primitive::<Float32Type, _, _>(rows, 2);
    /// let field = Field::new("point", points.data_type().clone(), true);
    /// let column = Column::new(field.clone(), [points.slice(0, 2)].map(|it| std::sync::Arc::new(it) as _));
    ///
    /// let (tensor, nulls) = column.to_masked(&Options::new().copy(CopyPolicy::Never))?;
    /// assert_eq!((tensor.shape(), nulls.as_ref()), (&[2, 2][..], points.nulls()));
    /// assert_eq!(tensor.into_array(&field, nulls)?.to_data(), points.to_data());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `to_tensor`. A null inside a valid row still needs [`Options::fill`].
    pub fn to_masked(&self, options: &Options) -> Result<(Tensor, Option<NullBuffer>)> {
        let column = self.resolve(RowShapes::Uniform, options)?.masked();
        Ok((column.to_tensor(column.all(), options)?, column.row_nulls(options)?))
    }

    /// A `bool` tensor of the shape that [`to_tensor`](Self::to_tensor) gives, false wherever that
    /// needs a fill.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{ArrayRef, Int32Array};
    /// use arrow_device::arrow_schema::{DataType, Field};
    /// use arrow_device::{Column, Options};
    ///
    /// let ages: ArrayRef = Arc::new(Int32Array::from(vec![Some(30), None]));
    /// let column = Column::new(Field::new("age", DataType::Int32, true), [ages]);
    /// assert_eq!(column.validity(&Options::new())?.as_slice::<bool>()?, [true, false]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `to_tensor` that concern the column's type and shape.
    pub fn validity(&self, options: &Options) -> Result<Tensor> {
        self.collect(RowShapes::Uniform, &options.for_validity())?.validity(options)
    }

    /// A new tensor of the rows at `indices`, which may repeat and come in any order. Other rows
    /// are not read, so their nulls do not count.
    ///
    /// ```
    /// use arrow_device::{Column, Options, Tensor};
    ///
    /// let (field, table) = Tensor::from_vec(vec![0, 1, 10, 11, 20, 21], &[3, 2])?.into_arrow("x")?;
    /// let rows = Column::new(field, [table]).take(&[2, 0], &Options::new())?;
    /// assert_eq!(rows.as_slice::<i32>()?, [20, 21, 0, 1]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NoSuchRow`] for an index that is negative or too large, and those of
    /// [`to_tensor`](Self::to_tensor).
    pub fn take<I: Copy + TryInto<i128>>(
        &self,
        indices: &[I],
        options: &Options,
    ) -> Result<Tensor> {
        let column = self.resolve(RowShapes::Uniform, options)?;
        column.take(&column.picks(indices)?, &[indices.len()], options)
    }

    /// Like [`take`](Self::take), for a tensor of indices of any rank, whose axes come before a row's.
    ///
    /// ```
    /// use arrow_device::{Column, Options, Tensor};
    ///
    /// let (field, table) = Tensor::from_vec(vec![0.5_f32; 40], &[10, 4])?.into_arrow("embedding")?;
    /// let tokens = Tensor::from_vec(vec![3_u16, 1, 4, 1, 5, 9], &[2, 3])?;
    /// assert_eq!(Column::new(field, [table]).take_at(&tokens, &Options::new())?.shape(), [2, 3, 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `take`, and indices that are not integers.
    pub fn take_at(&self, indices: &Tensor, options: &Options) -> Result<Tensor> {
        self.collect(RowShapes::Uniform, options)?.take_at(indices, options)
    }

    /// A column of lists or variable-shape tensors as padded values and a `bool` mask.
    ///
    /// [`Options::fill`], or else 0, stands for both padding and nulls, and the mask is false at
    /// both. The mask has the values' axes but for those inside a list's items, and an item that
    /// holds a null counts as null.
    ///
    /// ```
    /// use arrow_device::{Column, Options, PadOptions, Ragged, Tensor};
    ///
    /// let lists = Ragged::new(Tensor::from(vec![1, 2, 3]), Tensor::from(vec![0, 1, 3]))?;
    /// let (field, array) = lists.into_arrow("tokens")?;
    /// let (values, mask) = Column::new(field, [array]).pad(&PadOptions::new(), &Options::new())?;
    /// assert_eq!(values.as_slice::<i32>()?, [1, 0, 2, 3]);
    /// assert_eq!(mask.as_slice::<bool>()?, [true, false, true, true]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::TooLong`] for a row past the length unless it may be truncated, padding options
    /// that contradict each other, and those of [`to_tensor`](Self::to_tensor).
    pub fn pad(&self, padding: &PadOptions, options: &Options) -> Result<(Tensor, Tensor)> {
        let input = self.collect(RowShapes::Ragged, options)?;
        let column = ResolvedColumn::for_padding(input, padding, options)?;
        let (values, mask) = column.pad(column.all(), padding, true, options)?;
        Ok((values, mask.expect("it was asked for")))
    }

    /// A column of lists or variable-shape tensors as values plus offsets.
    ///
    /// The options apply to the values, which are a view where the rows are adjacent in one chunk.
    /// The offsets are a view too if they start at 0. With a fill, a null row is empty.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{Array, ListArray, types::Int32Type};
    /// use arrow_device::arrow_schema::Field;
    /// use arrow_device::{Column, Options};
    ///
    /// let rows = [Some(vec![Some(1)]), Some(vec![Some(2), Some(3)])];
    /// let lists = ListArray::from_iter_primitive::<Int32Type, _, _>(rows);
    /// let field = Field::new("tokens", lists.data_type().clone(), true);
    /// let tokens = Column::new(field, [Arc::new(lists) as _]).to_ragged(&Options::new())?;
    /// assert_eq!(tokens.offsets().as_slice::<i32>()?, [0, 1, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`to_tensor`](Self::to_tensor). Only the outermost lists may differ in length.
    pub fn to_ragged(&self, options: &Options) -> Result<Ragged> {
        Ragged::of_column(&self.resolve(RowShapes::Ragged, options)?, options)
    }

    pub(crate) fn arrays(&self) -> impl Iterator<Item = Result<DeviceArray>> {
        let fields = self.fields.iter().chain(std::iter::repeat(&self.field));
        let on_host = fields.zip(&self.chunks).map(|it| DeviceArray::from_chunk(it.0, it.1));
        on_host.chain(self.device_arrays.iter().cloned().map(Ok))
    }

    pub(crate) fn resolve(&self, shapes: RowShapes, options: &Options) -> Result<ResolvedColumn> {
        ResolvedColumn::new(self.collect(shapes, options)?, options)
    }

    fn collect(&self, shapes: RowShapes, options: &Options) -> Result<ColumnBuilder> {
        ColumnBuilder::collect(&self.field, self.arrays(), shapes, options)
    }
}

impl DeviceArray {
    /// The column as a tensor on its device, by the rules of [`Column::to_tensor`].
    ///
    /// On a GPU, numbers, fixed-size lists and fixed-shape tensors without nulls are a view and call
    /// no driver. A kernel checks other lists' offsets, any validity and `arrow.bool8`, and the values are
    /// still a view. [`Column::from_device_arrays`] has the other operations.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, DType, Device, Options, Tensor};
    ///
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// let images = Tensor::zeros(&[10, 8, 8], DType::U8, device)?;
    /// let tensor = images.into_device_array("image", &ArrowOptions::new())?.to_tensor(&Options::new())?;
    /// assert_eq!((tensor.shape(), tensor.device()), (&[10, 8, 8][..], device));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Column::to_tensor`].
    pub fn to_tensor(&self, options: &Options) -> Result<Tensor> {
        ops::to_tensor(self.field(), [Ok(self.clone())].into_iter(), options)
    }
}

impl Tensor {
    /// A column as a tensor, as [`Column::to_tensor`] makes it with the default options.
    ///
    /// The array is taken by value so that, if it was its memory's only holder, the tensor is.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{ArrayRef, Int32Array};
    /// use arrow_device::arrow_schema::{DataType, Field};
    /// use arrow_device::Tensor;
    ///
    /// let ids: ArrayRef = Arc::new(Int32Array::from(vec![7, 8]));
    /// let mut tensor = Tensor::from_arrow(&Field::new("id", DataType::Int32, false), ids)?;
    /// tensor.as_mut_slice::<i32>()?.reverse(); // in Arrow's own memory
    /// assert_eq!(tensor.into_vec::<i32>()?, [8, 7]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`Column::to_tensor`].
    pub fn from_arrow(field: &Field, array: ArrayRef) -> Result<Self, Rejected<ArrayRef>> {
        let column = Column::new(field.clone(), [Arc::clone(&array)]);
        Ok(or_reject!(column.to_tensor(&Options::new()), array))
    }
}
