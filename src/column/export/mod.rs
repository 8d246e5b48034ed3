//! A tensor as an Arrow column, which is the reverse of the operations.

mod nest;

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::NullBuffer;
use arrow_schema::{Field, FieldRef};

use self::nest::nest;
use crate::array::{DeviceArray, Node};
use crate::column::row_type::{RowType, Values};
use crate::column::schema::metadata::FIXED_SHAPE_TENSOR;
use crate::column::schema::{ArrowOptions, ColumnLayout, Encoding, Extents, Link};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Label, Rejected, Result, or_reject};
use crate::layout::{Axes, inverse};
use crate::memory::DeviceBuffer;
use crate::tensor::{Options, Tensor, move_bytes};

impl Tensor {
    /// The tensor as a column called `name`, with one row for each index of the first axis.
    ///
    /// Rank 1 gives a primitive array, and higher ranks an `arrow.fixed_shape_tensor`. A contiguous
    /// tensor is not copied, except that `bool` is packed into bits.
    ///
    /// The field carries the shape of a row, so put it in the batch's schema.
    /// `RecordBatch::try_from_iter` makes fields of its own, under which the rows are flat.
    ///
    /// ```
    /// use arrow_device::arrow_array::RecordBatch;
    /// use arrow_device::arrow_schema::Schema;
    /// use arrow_device::{Column, Options, Tensor};
    ///
    /// let (field, images) = Tensor::from_vec(vec![0_u8; 640], &[10, 8, 8])?.into_arrow("image")?;
    /// let batch = RecordBatch::try_new(Schema::new(vec![field]).into(), vec![images])?;
    /// let images = Column::from_batches(&[batch], "image")?.to_tensor(&Options::new())?;
    /// assert_eq!(images.shape(), [10, 8, 8]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::WrongRank`] for a tensor without axes.
    /// - [`Error::NotOnHost`] for a GPU's memory, which
    ///   [`into_device_array`](Self::into_device_array) takes.
    /// - [`Error::Limit`] if a row has 2³¹ elements or more.
    pub fn into_arrow(self, name: &str) -> Result<(Field, ArrayRef), Rejected<Self>> {
        self.into_arrow_with(name, &ArrowOptions::new())
    }

    /// Like [`into_arrow`](Self::into_arrow), with options.
    ///
    /// ```
    /// use arrow_device::arrow_schema::DataType;
    /// use arrow_device::{ArrowOptions, ColumnKind, Tensor};
    ///
    /// let embeddings = Tensor::from_vec(vec![0_f32; 8], &[2, 4])?;
    /// let for_polars = ArrowOptions::new().kind(ColumnKind::FixedSizeList);
    /// let (field, _) = embeddings.into_arrow_with("embedding", &for_polars)?;
    /// assert!(matches!(field.data_type(), DataType::FixedSizeList(_, 4)));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `into_arrow`, [`Error::CopyRequired`] if the options forbid a copy that is needed,
    /// and a `kind` that cannot store the elements.
    pub fn into_arrow_with(
        mut self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<(Field, ArrayRef), Rejected<Self>> {
        or_reject!(options.check_handover(&mut self, 1), self);
        let (field, array) = or_reject!(self.to_arrow(name, options), self);
        drop(self);
        Ok((field, options.handover.apply(array)))
    }

    /// The tensor as a column on its own device, by the rules of
    /// [`into_arrow_with`](Self::into_arrow_with).
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Device, Tensor};
    ///
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// let scores = Tensor::from(vec![0.5_f32, 0.25]).to_device(device)?;
    /// let column = scores.into_device_array("score", &ArrowOptions::new())?;
    /// assert_eq!((column.len(), column.device()), (2, device));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `into_arrow_with`, but that any device serves.
    pub fn into_device_array(
        self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<DeviceArray, Rejected<Self>> {
        Ok(or_reject!(self.to_device_array(name, options), self))
    }

    /// The tensor as an array of exactly the `field`'s type, with one row for each index of the first
    /// axis, and with `nulls` as the rows' validity.
    ///
    /// This is the reverse of [`Column::to_masked`](crate::Column::to_masked), and the way to fit a
    /// schema that is given: the names of lists' items, a timestamp's unit and a tensor type's
    /// permutation are the field's. Values that lie in the field's order are not copied, except that
    /// `bool` is packed into bits.
    ///
    /// ```
    /// use arrow_device::arrow_buffer::NullBuffer;
    /// use arrow_device::arrow_schema::{DataType, Field};
    /// use arrow_device::Tensor;
    ///
    /// let field = Field::new_fixed_size_list("y", Field::new("element", DataType::Float32, false), 2, true);
    /// let nulls = NullBuffer::from(vec![true, false, true]);
    /// let array = Tensor::from_vec(vec![0.5_f32; 6], &[3, 2])?.into_array(&field, Some(nulls))?;
    /// assert_eq!((array.data_type(), array.null_count()), (field.data_type(), 1));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::WrongDType`] if the elements are not the field's. Cast them with
    ///   [`contiguous_with`](Self::contiguous_with).
    /// - If the rows' shape is not the field's, `nulls` has another length, or the field forbids them.
    /// - [`Error::UnsupportedType`] for a dictionary, a run, a decimal or another writer's struct.
    pub fn into_array(
        self,
        field: &Field,
        nulls: Option<NullBuffer>,
    ) -> Result<ArrayRef, Rejected<Self>> {
        let array = self.buffer.check_host().and_then(|()| {
            let array = self.to_field(field.clone().into(), &Options::new())?;
            array.with_row_nulls(nulls)?.to_arrow()
        });
        Ok(or_reject!(array, self))
    }

    /// The tensor as a column of exactly this field, on its own device.
    pub(crate) fn to_field(&self, field: FieldRef, options: &Options) -> Result<DeviceArray> {
        let (&rows, shape) =
            self.shape().split_first().ok_or(Error::WrongRank { expected: 1, found: 0 })?;
        let hint = "a tensor becomes only numbers, lists and tensors of them; give such a field, and cast the array";
        let layout = match ColumnLayout::with_rank(&field, &Options::new(), Some(shape.len())) {
            Err(Error::UnsupportedType { .. }) => return Err(Error::unsupported(&field, hint)),
            layout => layout?,
        };
        let is_written = layout.levels.iter().all(|level| {
            matches!(level.link, Link::Fixed(_) | Link::List(_) | Link::ListView(_))
                && level.tensors.iter().all(|it| matches!(it.extents, Extents::List(..)))
        });
        if !is_written || !matches!(layout.encoding, Encoding::Plain(_) | Encoding::Bits) {
            return Err(Error::unsupported(&field, hint));
        }
        self.check_dtype(layout.row.dtype())?;
        let agree =
            |(&found, declared): (&usize, &Option<usize>)| declared.is_none_or(|it| it == found);
        if shape.len() != layout.dims.len() || !shape.iter().zip(layout.row.shape()).all(agree) {
            return Err(Error::invalid(format!(
                "{} has rows of {:?}, and the tensor's have the shape {shape:?}; reshape it, or give another field",
                Label(field.name()),
                layout.row,
            )));
        }
        let order = layout.row.permutation().map_or_else(|| (0..shape.len()).collect(), inverse);
        let stored = self.permute(
            &[0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect::<Axes<_>>(),
        )?;
        let levels: Axes<&[usize]> =
            layout.levels.iter().map(|level| &stored.shape()[1..][level.axes.clone()]).collect();
        let values = stored.stored_values(layout.encoding == Encoding::Bits, options)?;
        let device = values.device();
        let node = nest(field.data_type(), rows, &levels, values, &options.for_step())?;
        Ok(DeviceArray::new(field, device, node))
    }

    pub(crate) fn to_arrow(&self, name: &str, options: &ArrowOptions) -> Result<(Field, ArrayRef)> {
        self.buffer.check_host()?;
        let (field, _, node) = self.to_column(name, options)?;
        let array = make_array(node.to_data(field.data_type())?);
        Ok((field, array))
    }

    pub(crate) fn to_device_array(
        &self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<DeviceArray> {
        let (field, device, node) = self.to_column(name, options)?;
        Ok(DeviceArray::new(field.into(), device, node))
    }

    fn to_column(&self, name: &str, options: &ArrowOptions) -> Result<(Field, Device, Node)> {
        let rows = *self.shape().first().ok_or(Error::WrongRank { expected: 1, found: 0 })?;
        let dense = options.permuted.then(|| self.layout.dense_order()).flatten();
        let order = dense.filter(|order| order[0] == 0 && options.keeps_axes(self.dtype));
        let stored = order.as_ref().map(|order| self.permute(order)).transpose()?;
        let stored = stored.as_ref().unwrap_or(self);
        let row = RowType::from_stored(
            Values::Numbers(self.dtype),
            &stored.shape()[1..].iter().copied().map(Some).collect::<Axes<_>>(),
            false,
            stored.dim_names().map_or(Vec::new(), |names| names[1..].to_vec()),
            order.map_or(Axes::new(), |order| {
                inverse(&order)[1..].iter().map(|axis| axis - 1).collect()
            }),
        );
        let field = row.field(name, options, rows)?;
        let values = stored.stored_values(!options.bool8, &options.tensor)?;
        let dims = &stored.shape()[1..];
        let levels: Axes<&[usize]> = match field.extension_type_name() {
            Some(FIXED_SHAPE_TENSOR) => Axes::from_slice(&[dims]),
            _ => dims.chunks(1).collect(),
        };
        let device = values.device();
        let node = nest(field.data_type(), rows, &levels, values, &options.tensor.for_step())?;
        Ok((field, device, node))
    }

    /// The innermost buffer of this tensor's column. With `packs`, `bool` becomes bits.
    fn stored_values(&self, packs: bool, options: &Options) -> Result<DeviceBuffer> {
        if self.dtype != DType::Bool || !packs {
            return Ok(self.contiguous_with(options)?.into_span());
        }
        options.copy.decide((!self.is_empty()).then_some(CopyReason::Booleans))?;
        self.pack_bits(options)
    }
}

impl DeviceArray {
    /// Makes the rows null for which `flags` is false, in a column that was made from a tensor. The flags
    /// stay on their GPU if the column is there too.
    #[cfg(feature = "extension-module")]
    pub(crate) fn with_valid_rows(self, flags: &Tensor) -> Result<Self> {
        flags.check_rank(1)?;
        let is_beside =
            flags.device() == self.device() && flags.len() == self.len() && !self.is_empty();
        if is_beside && self.field().is_nullable() && !self.device().is_host_accessible() {
            let bits = flags.pack_bits(&Options::new())?;
            let (field, device, node) = self.into_parts();
            let node = node.into_inner().with_validity(bits.into(), None);
            return Ok(Self::new(field, device, node));
        }
        let bits = flags.to_device(Device::Cpu)?.pack_bits(&Options::new())?.into_arrow()?;
        self.with_row_nulls(Some(arrow_buffer::BooleanBuffer::new(bits, 0, flags.len()).into()))
    }

    /// Attaches `nulls` to a column that was made from a tensor.
    pub(crate) fn with_row_nulls(self, nulls: Option<NullBuffer>) -> Result<Self> {
        let Some(nulls) = nulls else { return Ok(self) };
        let (field, device, node) = self.into_parts();
        let node = node.into_inner();
        if nulls.len() != node.len() {
            return Err(Error::invalid(format!(
                "{} has {} rows, and its validity has {}; give one value for each row",
                Label(field.name()),
                node.len(),
                nulls.len(),
            )));
        }
        if !field.is_nullable()
            && let Some(row) = nulls.iter().position(|is_valid| !is_valid)
        {
            return Err(Error::invalid(format!(
                "{} is not nullable, and row {row} is null; make its field nullable",
                Label(field.name()),
            )));
        }
        let node = match device {
            Device::Cpu => node.with_nulls(Some(&nulls)),
            _ if nulls.null_count() == 0 => node,
            _ => {
                let bits = DeviceBuffer::from(nulls.inner().sliced());
                let options = Options::new().inheriting(node.backend(), device);
                let bits = move_bytes(bits.narrow(0, nulls.len().div_ceil(8)), device, &options)?;
                node.with_validity(bits.into(), Some(nulls.null_count()))
            }
        };
        Ok(Self::new(field, device, node))
    }
}
