//! The field that stores rows of a type.

use std::sync::Arc;

use arrow_schema::{DataType, Field};

use super::metadata::{FIXED_SHAPE_TENSOR, TensorMetadata, element_field, element_storage};
use crate::array::handover::Handover;
use crate::array::types::extension_field;
use crate::column::row_type::RowType;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::memory::{Allocator, VecPool};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// How the rows of a tensor of rank 2 or more are stored in a column.
///
/// ```
/// use arrow_device::arrow_schema::DataType;
/// use arrow_device::{ArrowOptions, ColumnKind, Tensor};
///
/// let for_spark = ArrowOptions::new().kind(ColumnKind::List);
/// let (field, _) = Tensor::from_vec(vec![0_f32; 8], &[2, 4])?.into_arrow_with("x", &for_spark)?;
/// assert_eq!(field.data_type(), &DataType::new_list(DataType::Float32, true));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ColumnKind {
    /// `arrow.fixed_shape_tensor`, which keeps axis names.
    FixedShapeTensor,
    /// One fixed-size list for each axis after the first.
    FixedSizeList,
    /// One list for each axis after the first, as Spark and DuckDB want. A level with more than
    /// `i32::MAX` items is a large list.
    List,
}

/// Options for [`Tensor::into_arrow_with`], [`vecs::into_batch_with`](crate::vecs::into_batch_with) and
/// [`RowType::to_field`].
///
/// ```
/// use arrow_device::{ArrowOptions, CopyPolicy, Tensor};
///
/// let without_a_copy = ArrowOptions::new().bool8(true).copy(CopyPolicy::Never);
/// let (field, _) = Tensor::from(vec![true, false]).into_arrow_with("flag", &without_a_copy)?;
/// assert_eq!(field.extension_type_name(), Some("arrow.bool8"));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ArrowOptions {
    pub(crate) kind: Option<ColumnKind>,
    pub(crate) permuted: bool,
    pub(crate) bool8: bool,
    pub(crate) tensor: Options,
    pub(crate) handover: Handover,
}

impl ArrowOptions {
    /// What [`Tensor::into_arrow`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Chooses how rows are stored. The default is `FixedShapeTensor`, or `FixedSizeList` for
    /// elements that need an extension name of their own, which pyarrow would drop under that.
    pub fn kind(self, kind: ColumnKind) -> Self {
        Self { kind: Some(kind), ..self }
    }

    /// Lets dense rows with permuted axes stay a view, under a `permutation`. This is off by
    /// default because pyarrow 27 misreads most permutations.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, DType, Device, Tensor};
    ///
    /// let channels_first = Tensor::zeros(&[5, 8, 8, 3], DType::U8, Device::Cpu)?.permute(&[0, 3, 1, 2])?;
    /// let pointer = channels_first.host_ptr();
    /// let (field, array) = channels_first.into_arrow_with("x", &ArrowOptions::new().permuted(true))?;
    /// assert_eq!(Tensor::from_arrow(&field, array)?.host_ptr(), pointer);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn permuted(self, permuted: bool) -> Self {
        Self { permuted, ..self }
    }

    /// Stores `bool` as `arrow.bool8`, which is a view, and not as Arrow's bits.
    pub fn bool8(self, bool8: bool) -> Self {
        Self { bool8, ..self }
    }

    /// Forbids or forces a copy of the values.
    pub fn copy(self, copy: CopyPolicy) -> Self {
        Self { tensor: self.tensor.copy(copy), ..self }
    }

    /// Takes the memory of a copy from this allocator.
    pub fn allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { tensor: self.tensor.allocator(allocator), ..self }
    }

    /// Gives the memory to Arrow as buffers of its own, so that its in-place calls such as `unary_mut` and
    /// `Buffer::into_vec` work. A `Vec` that nothing else holds is moved, and any other memory is copied.
    ///
    /// This replaces [`lend`](Self::lend), and has no effect on a [`DeviceArray`](crate::DeviceArray).
    ///
    /// ```
    /// use arrow_device::arrow_array::{cast::AsArray, types::Int32Type};
    /// use arrow_device::{ArrowOptions, Tensor};
    ///
    /// let (_, array) = Tensor::from(vec![1, 2]).into_arrow_with("x", &ArrowOptions::new().native(true))?;
    /// let numbers = array.as_primitive::<Int32Type>().clone();
    /// drop(array);
    /// assert_eq!(numbers.unary_mut(|x| 2 * x).unwrap().values(), &[2, 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn native(self, native: bool) -> Self {
        match (native, &self.handover) {
            (true, _) => Self { handover: Handover::Native, ..self },
            (false, Handover::Native) => Self { handover: Handover::Tracked, ..self },
            (false, _) => self,
        }
    }

    /// Has each `Vec` that only the result holds return to `pool` when Arrow is done with it.
    ///
    /// This replaces [`native`](Self::native), and has no effect on a [`DeviceArray`](crate::DeviceArray).
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Tensor, VecPool};
    ///
    /// let pool = VecPool::new(1 << 20);
    /// drop(Tensor::from(vec![0_u8; 100]).into_arrow_with("x", &ArrowOptions::new().lend(&pool))?);
    /// assert_eq!(pool.stats().idle_bytes, 100);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn lend(self, pool: &VecPool) -> Self {
        Self { handover: Handover::Lent(pool.clone()), ..self }
    }

    /// Checks that `values` can be handed over as this many arrays, if the options forbid a copy.
    pub(crate) fn check_handover(&self, values: &mut Tensor, arrays: usize) -> Result<()> {
        let (offset, align) =
            (values.layout.offset() * values.dtype.size(), element_alignment(values.dtype));
        let is_asked =
            matches!(self.handover, Handover::Native) && self.tensor.copy == CopyPolicy::Never;
        if is_asked
            && !values.is_empty()
            && (arrays > 1 || !values.buffer.can_be_native(offset, align))
        {
            values.buffer.check_host()?;
            return Err(CopyReason::NotNative.into());
        }
        Ok(())
    }

    /// Whether rows of `dtype` go into a tensor type, which keeps their axes' names and order.
    pub(crate) fn keeps_axes(&self, dtype: DType) -> bool {
        self.kind.map_or(!self.needs_extension(dtype), |kind| kind == ColumnKind::FixedShapeTensor)
    }

    fn needs_extension(&self, dtype: DType) -> bool {
        if dtype == DType::Bool { self.bool8 } else { !element_storage(dtype).is_numeric() }
    }
}

impl RowType {
    /// The field called `name` that [`Tensor::into_arrow_with`]
    /// gives a tensor of such rows. An axis of unknown length becomes a list.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, DType, Device, RowType, Tensor};
    ///
    /// let field = RowType::new(DType::F32, &[384])?.to_field("embedding", &ArrowOptions::new())?;
    /// let result = Tensor::zeros(&[10, 384], DType::F32, Device::Cpu)?.into_array(&field, None)?;
    /// assert_eq!(result.data_type(), field.data_type());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a row has more elements than a fixed-size list holds, or the options choose
    /// [`ColumnKind::FixedShapeTensor`] for rows that it cannot store.
    pub fn to_field(&self, name: &str, options: &ArrowOptions) -> Result<Field> {
        self.field(name, options, 0)
    }

    /// The field for this many rows, which may call for large lists.
    pub(crate) fn field(&self, name: &str, options: &ArrowOptions, rows: usize) -> Result<Field> {
        let (dtype, shape) = (self.dtype(), self.shape());
        let item = if shape.is_empty() { name } else { Field::LIST_FIELD_DEFAULT_NAME };
        let mut field = match dtype {
            DType::Bool if !options.bool8 => Field::new(item, DataType::Boolean, true),
            _ => element_field(item, dtype),
        };
        let is_fixed = !shape.contains(&None);
        if !shape.is_empty() && options.keeps_axes(dtype) && (is_fixed || options.kind.is_some()) {
            return match (is_fixed, options.needs_extension(dtype)) {
                (true, false) => self.tensor_field(name, field, options.permuted),
                (true, true) => Err(Error::invalid(format!(
                    "{dtype} elements would lose their type in a fixed-shape tensor column; choose another `kind`"
                ))),
                (false, _) => Err(Error::invalid(format!(
                    "rows of {self:?} have no fixed shape; choose another `kind`"
                ))),
            };
        }
        for (axis, &length) in shape.iter().enumerate().rev() {
            let items =
                shape[..=axis].iter().flatten().fold(rows, |all, &it| all.saturating_mul(it));
            let list = match length.filter(|_| options.kind != Some(ColumnKind::List)) {
                Some(length) => DataType::FixedSizeList(field.into(), list_size(length)?),
                None if i32::try_from(items).is_ok() => DataType::List(field.into()),
                None => DataType::LargeList(field.into()),
            };
            field = Field::new(if axis == 0 { name } else { item }, list, true);
        }
        Ok(field)
    }

    fn tensor_field(&self, name: &str, element: Field, permuted: bool) -> Result<Field> {
        let permutation = self.permutation().filter(|_| permuted);
        let axis = |axis| if permutation.is_some() { axis } else { self.stored_axis(axis) };
        let (dims, axes) = (self.stored_dims(), (0..self.shape().len()).map(axis));
        let metadata = TensorMetadata {
            shape: axes.clone().map(|axis| dims[axis]).collect(),
            names: self.stored_names().map(|names| axes.map(|axis| names[axis].clone()).collect()),
            permutation: permutation.map(<[_]>::to_vec),
        };
        let size = list_size(dims.iter().flatten().product())?;
        let storage = DataType::FixedSizeList(element.into(), size);
        Ok(extension_field(name, storage, FIXED_SHAPE_TENSOR, &metadata.to_json(true)?))
    }
}

/// The alignment that Arrow asks of the values that store `dtype`.
fn element_alignment(dtype: DType) -> usize {
    element_storage(dtype).primitive_width().unwrap_or(1)
}

pub(crate) fn list_size(found: usize) -> Result<i32> {
    i32::try_from(found)
        .map_err(|_| Error::limit("the size of a fixed-size list", i32::MAX as usize, found))
}
