//! Rows of different sizes, as values plus offsets.

use std::ops::Range;

use arrow_array::{ArrayRef, make_array};
use arrow_schema::{DataType, Field};

use super::input::ResolvedColumn;
use super::ops;
use super::schema::metadata::{TensorMetadata, VARIABLE_SHAPE_TENSOR};
use super::schema::{ArrowOptions, ColumnKind};
use crate::array::types::extension_field;
use crate::array::{DeviceArray, Node};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::layout::{Axes, element_count};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// Lists of different lengths, or tensors of different shapes.
///
/// Row `i` is `values[offsets[i]..offsets[i + 1]]`, reshaped to `shapes[i]` if there are shapes.
///
/// ```
/// use arrow_device::{Column, Options, Ragged, Tensor};
///
/// let lists = Ragged::new(Tensor::from(vec![1_u16, 2, 3]), Tensor::from(vec![0_i32, 1, 3]))?;
/// let (field, array) = lists.into_arrow("tokens")?;
///
/// let lists = Column::new(field, [array]).to_ragged(&Options::new())?;
/// assert_eq!(lists.row(1)?.as_slice::<u16>()?, [2, 3]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ragged {
    values: Tensor,
    offsets: Tensor,
    /// Each row's shape, and the names and permutation of its axes. `row` checks those against the shape.
    pub(crate) shapes: Option<(Tensor, TensorMetadata)>,
    /// Whether the offsets come from a column or from our own kernel, so that an export may share them.
    from_column: bool,
}

impl Ragged {
    /// Lists over the first axis of `values`.
    ///
    /// ```
    /// use arrow_device::{Ragged, Tensor};
    ///
    /// let lists = Ragged::new(Tensor::from(vec![1, 2, 3]), Tensor::from(vec![0, 0, 3]))?;
    /// assert_eq!((lists.len(), lists.row(0)?.len()), (2, 0));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless `offsets` are `i32` or `i64`, one more than there are rows, never falling, and within
    /// the values.
    pub fn new(values: Tensor, offsets: Tensor) -> Result<Self, Rejected<(Tensor, Tensor)>> {
        let ragged = Self { values, offsets, shapes: None, from_column: false };
        or_reject!(ragged.check(), (ragged.values, ragged.offsets));
        Ok(ragged)
    }

    /// Makes each row a tensor.
    ///
    /// ```
    /// use arrow_device::{Ragged, Tensor};
    ///
    /// let images = Ragged::new(Tensor::from(vec![9_u8; 8]), Tensor::from(vec![0, 2, 8]))?;
    /// let images = images.with_shapes(Tensor::from_vec(vec![1, 2, 2, 3], &[2, 2])?)?;
    /// assert_eq!(images.row(1)?.shape(), [2, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless the values have rank 1, and `shapes` is `i32` or `i64` with one row for each list,
    /// whose product is that list's length.
    pub fn with_shapes(self, shapes: Tensor) -> Result<Self, Rejected<(Self, Tensor)>> {
        let shaped =
            Self { shapes: Some((shapes.clone(), TensorMetadata::default())), ..self.clone() };
        or_reject!(shaped.check(), (self, shapes));
        Ok(shaped)
    }

    /// The reverse of [`Column::pad`](crate::Column::pad) for lists: row `i` has the items
    /// `values[i, j]` for which `mask[i, j]` is true, or 1. Of the options, it uses the allocator and
    /// the stream, and refuses to do without a copy. The values and the offsets are on the device of `values`.
    ///
    /// ```
    /// use arrow_device::{Options, Ragged, Tensor};
    ///
    /// let padded = Tensor::from_vec(vec![1, 0, 2, 3], &[2, 2])?;
    /// let mask = Tensor::from_vec(vec![true, false, true, true], &[2, 2])?;
    /// let lists = Ragged::from_padded(&padded, &mask, &Options::new())?;
    /// assert_eq!((lists.row(0)?.to_vec::<i32>()?, lists.row(1)?.to_vec::<i32>()?), (vec![1], vec![2, 3]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongRank`] or [`Error::WrongShape`] unless the mask has the values' first two
    /// axes, [`Error::Cast`] if it holds more than 0 and 1, and [`Error::CopyRequired`] under
    /// [`CopyPolicy::Never`].
    pub fn from_padded(values: &Tensor, mask: &Tensor, options: &Options) -> Result<Self> {
        let [values, offsets] = ops::unpad(values, mask, options)?;
        let from_column = !values.device().is_host_accessible();
        Ok(Self { values, offsets, shapes: None, from_column })
    }

    /// All rows of a ragged column, which are checked as they are read.
    pub(super) fn of_column(column: &ResolvedColumn, options: &Options) -> Result<Self> {
        let ((values, offsets, shapes), row) =
            (column.to_ragged_parts(options)?, column.input().row_type());
        let (names, permutation) =
            (row.stored_names().map(<[_]>::to_vec), row.permutation().map(<[_]>::to_vec));
        let shapes =
            shapes.map(|it| (it, TensorMetadata { shape: Vec::new(), names, permutation }));
        Ok(Self { values, offsets, shapes, from_column: true })
    }

    fn check(&self) -> Result<()> {
        let integers = || [&self.offsets].into_iter().chain(self.shapes());
        if integers().any(|it| !it.device().is_host_accessible()) {
            let mut on_host =
                Self { offsets: self.offsets.to_device(Device::Cpu)?, ..self.clone() };
            if let Some((shapes, _)) = &mut on_host.shapes {
                *shapes = shapes.to_device(Device::Cpu)?;
            }
            return on_host.check();
        }
        if self.values.rank() == 0 {
            return Err(Error::WrongRank { expected: 1, found: 0 });
        }
        self.offsets.check_rank(1)?;
        self.offset(0)?;
        if let Some((shapes, _)) = &self.shapes {
            self.values.check_rank(1)?;
            let [rows, rank] = shapes.layout.dims()?;
            if rows != self.len() {
                return Err(Error::WrongShape {
                    expected: vec![self.len(), rank],
                    found: shapes.shape().to_vec(),
                });
            }
        }
        // With a stride of 0 there may be billions of identical rows, so check only the first.
        let alike = integers().all(|it| it.strides()[0] == 0);
        let distinct = if alike { self.len().min(1) } else { self.len() };
        (0..distinct).try_for_each(|row| self.shape(row, self.span(row)?.len()).map(drop))
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The items of all rows.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Where each row starts, and where the last ends. From a column, the first is 0.
    pub fn offsets(&self) -> &Tensor {
        &self.offsets
    }

    /// The shape of each row as it is stored, if the rows are tensors.
    pub fn shapes(&self) -> Option<&Tensor> {
        self.shapes.as_ref().map(|(shapes, _)| shapes)
    }

    /// The values, offsets and shapes.
    pub fn into_parts(self) -> (Tensor, Tensor, Option<Tensor>) {
        (self.values, self.offsets, self.shapes.map(|(shapes, _)| shapes))
    }

    /// A view of one row, with the column's axis names and permutation.
    ///
    /// ```
    /// use arrow_device::{Ragged, Tensor};
    ///
    /// let points = Tensor::from_vec(vec![0_f32; 15], &[5, 3])?;
    /// let clouds = Ragged::new(points, Tensor::from(vec![0, 1, 5]))?;
    /// assert_eq!(clouds.row(1)?.shape(), [4, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] if there is no such row.
    pub fn row(&self, row: usize) -> Result<Tensor> {
        if row >= self.len() {
            return Err(Error::out_of_bounds("the row", row, self.len()));
        }
        let span = self.span(row)?;
        let mut tensor = self.values.slice(0, span.clone(), 1)?;
        if let (Some(shape), Some((_, metadata))) = (self.shape(row, span.len())?, &self.shapes) {
            tensor = tensor.reshape(&shape)?;
            if let Some(names) = &metadata.names {
                tensor = tensor.with_dim_names(names)?;
            }
            if let Some(axes) = &metadata.permutation {
                tensor = tensor.permute(axes)?;
            }
        }
        Ok(tensor)
    }

    fn offset(&self, index: usize) -> Result<usize> {
        match integer(&self.offsets, &[index])? {
            offset if offset > self.values.shape()[0] => {
                Err(Error::out_of_bounds("the offset", offset, self.values.shape()[0]))
            }
            offset => Ok(offset),
        }
    }

    fn span(&self, row: usize) -> Result<Range<usize>> {
        match (self.offset(row)?, self.offset(row + 1)?) {
            (start, end) if start <= end => Ok(start..end),
            (start, end) => Err(Error::invalid(format!(
                "row {row} starts at {start} and ends at {end}; offsets have to rise"
            ))),
        }
    }

    fn shape(&self, row: usize, len: usize) -> Result<Option<Axes<usize>>> {
        let Some((shapes, _)) = &self.shapes else {
            return Ok(None);
        };
        crate::layout::check_rank(shapes.shape()[1])?;
        let shape: Axes<usize> = (0..shapes.shape()[1])
            .map(|axis| integer(shapes, &[row, axis]))
            .collect::<Result<_>>()?;
        if element_count(&shape)? != len {
            return Err(Error::invalid(format!(
                "row {row} has {len} values, which its shape {shape:?} has to match"
            )));
        }
        Ok(Some(shape))
    }

    /// The rows as a column called `name`: a list, a large list for `i64` offsets, or an
    /// `arrow.variable_shape_tensor` if there are shapes.
    ///
    /// Contiguous values are not copied, except that `bool` is packed into bits. Offsets that
    /// foreign code could change are, because Arrow trusts them.
    ///
    /// ```
    /// use arrow_device::arrow_schema::DataType;
    /// use arrow_device::{Ragged, Tensor};
    ///
    /// let lists = Ragged::new(Tensor::from(vec![1, 2, 3]), Tensor::from(vec![0, 1, 3]))?;
    /// let (field, array) = lists.into_arrow("tokens")?;
    /// assert_eq!((field.data_type(), array.len()), (&DataType::new_list(DataType::Int32, true), 2));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotOnHost`] for values on a GPU, [`Error::Cast`] if the offsets or shapes of
    /// tensors do not fit `i32`, or offsets that foreign code has broken since they were checked.
    pub fn into_arrow(self, name: &str) -> Result<(Field, ArrayRef), Rejected<Self>> {
        self.into_arrow_with(name, &ArrowOptions::new())
    }

    /// Like [`into_arrow`](Self::into_arrow). The options apply to the values, whose inner axes
    /// become fixed-size lists by default, and the allocator also to copied offsets and shapes.
    ///
    /// # Errors
    /// Those of `into_arrow` and [`Tensor::into_arrow_with`].
    pub fn into_arrow_with(
        mut self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<(Field, ArrayRef), Rejected<Self>> {
        or_reject!(options.check_handover(&mut self.values, 1), self);
        let (field, array) = or_reject!(self.to_arrow(name, options), self);
        drop(self);
        Ok((field, options.handover.apply(array)))
    }

    /// Like [`into_arrow_with`](Self::into_arrow_with), on the device of the values.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Device, Options, Ragged, Tensor};
    ///
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// let padded = Tensor::from_vec(vec![1, 0, 2, 3], &[2, 2])?.to_device(device)?;
    /// let mask = Tensor::from_vec(vec![true, false, true, true], &[2, 2])?;
    /// let lists = Ragged::from_padded(&padded, &mask, &Options::new())?;
    /// let column = lists.into_device_array("tokens", &ArrowOptions::new())?;
    /// assert_eq!((column.len(), column.device()), (2, device));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `into_arrow_with`, and of a transfer.
    pub fn into_device_array(
        self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<DeviceArray, Rejected<Self>> {
        Ok(or_reject!(self.to_device_array(name, options), self))
    }

    fn to_arrow(&self, name: &str, options: &ArrowOptions) -> Result<(Field, ArrayRef)> {
        self.values.buffer.check_host()?;
        let (field, _, node) = self.to_device_array(name, options)?.into_parts();
        Ok((Field::clone(&field), make_array(node.to_data(field.data_type())?)))
    }

    fn to_device_array(&self, name: &str, options: &ArrowOptions) -> Result<DeviceArray> {
        let nested = ArrowOptions {
            kind: options.kind.or(Some(ColumnKind::FixedSizeList)),
            ..options.clone()
        };
        let values = self.values.to_device_array(Field::LIST_FIELD_DEFAULT_NAME, &nested)?;
        let (item, device, values) = values.into_parts();
        let (data_type, dtype) = match (self.offsets.dtype, &self.shapes) {
            (DType::I64, None) => (DataType::LargeList(item), DType::I64),
            _ => (DataType::List(item), DType::I32),
        };
        let device = device.or_cpu();
        let moving = options.tensor.inheriting(values.backend(), device).copy(CopyPolicy::IfNeeded);
        let is_frozen = self.from_column || self.offsets.buffer.is_private();
        let copy = if is_frozen { CopyPolicy::IfNeeded } else { CopyPolicy::Always };
        let integers = |dtype, copy| options.tensor.clone().dtype(dtype).copy(copy);
        let mut offsets = self.offsets.contiguous_with(&integers(dtype, copy))?;
        if offsets.device().is_opaque() && offsets.device() != device {
            // A backend may give other bytes each time, so those that are checked are kept.
            offsets = offsets.to_device(Device::Cpu)?;
        }
        // Another holder may have written the offsets since `check` ran, and Arrow will trust them.
        if !is_frozen || offsets.device().is_host_accessible() {
            check_offsets(&offsets.to_device(Device::Cpu)?, values.len())?;
        }
        let offsets = offsets.to_device_with(device, &moving)?.into_span();
        let lists = Node::new(self.len(), [offsets.into()], vec![values.into_inner()]);

        let Some((shapes, metadata)) = &self.shapes else {
            return Ok(DeviceArray::new(Field::new(name, data_type, true).into(), device, lists));
        };
        let shapes = shapes.contiguous_with(&integers(DType::I32, CopyPolicy::IfNeeded))?;
        let fixed = ArrowOptions::new().kind(ColumnKind::FixedSizeList);
        let (shape, _, shapes) =
            shapes.to_device_with(device, &moving)?.to_device_array("shape", &fixed)?.into_parts();
        let storage =
            DataType::Struct(vec![Field::new("data", data_type, true).into(), shape].into());
        let field =
            extension_field(name, storage, VARIABLE_SHAPE_TENSOR, &metadata.to_json(false)?);
        let node = Node::new(self.len(), [], vec![lists, shapes.into_inner()]);
        Ok(DeviceArray::new(field.into(), device, node))
    }
}

/// Checks contiguous offsets on the host, which Arrow will trust.
fn check_offsets(offsets: &Tensor, values: usize) -> Result<()> {
    fn are_right<T: Ord + Copy + TryInto<usize>>(offsets: &[T], values: usize) -> bool {
        let is_inside = |offset: &T| (*offset).try_into().is_ok_and(|offset| offset <= values);
        offsets.is_sorted()
            && offsets.first().is_some_and(is_inside)
            && offsets.last().is_some_and(is_inside)
    }
    let are_right = match offsets.dtype {
        DType::I32 => are_right(offsets.as_slice::<i32>()?, values),
        _ => are_right(offsets.as_slice::<i64>()?, values),
    };
    are_right.then_some(()).ok_or_else(|| Error::invalid("the offsets have changed since they were checked, and no longer rise within the values"))
}

/// One entry of a tensor of offsets or extents.
fn integer(tensor: &Tensor, index: &[usize]) -> Result<usize> {
    if !tensor.device().is_host_accessible() {
        let entry =
            index.iter().try_fold(tensor.clone(), |entry, &index| entry.select(0, index))?;
        return integer(&entry.to_device(Device::Cpu)?, &[]);
    }
    let value = match tensor.dtype {
        DType::I32 => tensor.view::<i32>()?.get(index).map(|&value| value.into()),
        _ => tensor.view::<i64>()?.get(index).copied(),
    };
    let value = value
        .ok_or_else(|| Error::invalid("there are no offsets; give one more than there are rows"))?;
    usize::try_from(value).map_err(|_| {
        Error::invalid(format!("an offset or length is {value}, and cannot be negative"))
    })
}
