//! A tensor as an Arrow column.

use std::convert::Infallible;
use std::sync::Arc;

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::Buffer;
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};

use super::metadata::{FIXED_SHAPE_TENSOR, TensorMetadata, element_field, extension_field};
use crate::device::Device;
use crate::dtype::{DType, Element};
use crate::error::{CopyReason, Error, Rejected, Result, or_reject};
use crate::kernel::{self, Isa, Out, bits, threads};
use crate::layout::{Axes, inverse};
use crate::memory::{Allocator, DeviceBuffer, Request, scope};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// How the rows of a tensor of rank 2 or more are stored in a column.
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

/// Options for [`Tensor::into_arrow_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ArrowOptions {
    pub(crate) kind: Option<ColumnKind>,
    pub(crate) permuted: bool,
    pub(crate) bool8: bool,
    pub(crate) tensor: Options,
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
}

impl Tensor {
    /// The tensor as a column called `name`, with one row for each index of the first axis.
    ///
    /// Rank 1 gives a primitive array, and higher ranks an `arrow.fixed_shape_tensor`. A contiguous
    /// tensor is not copied, except that `bool` is packed into bits.
    ///
    /// The field carries the shape of a row, so put it in the batch's schema.
    /// `RecordBatch::try_from_iter` makes fields of its own, under which the rows are flat.
    pub fn into_arrow(self, name: &str) -> Result<(Field, ArrayRef), Rejected<Self>> {
        self.into_arrow_with(name, &ArrowOptions::new())
    }

    /// Like [`into_arrow`](Self::into_arrow), with options.
    pub fn into_arrow_with(
        self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<(Field, ArrayRef), Rejected<Self>> {
        Ok(or_reject!(self.to_arrow(name, options), self))
    }

    pub(crate) fn to_arrow(&self, name: &str, options: &ArrowOptions) -> Result<(Field, ArrayRef)> {
        self.buffer.check_host()?;
        let (field, physical) = self.column_field(name, options)?;
        let data = nest(
            field.data_type(),
            physical.shape(),
            physical.stored_values(options)?.into_arrow()?,
        )?;
        Ok((field, make_array(data)))
    }

    /// The innermost buffer of this tensor's column.
    pub(crate) fn stored_values(&self, options: &ArrowOptions) -> Result<DeviceBuffer> {
        if self.dtype == DType::Bool && !options.bool8 {
            options.tensor.copy.decide((!self.is_empty()).then_some(CopyReason::Booleans))?;
            return self.pack_bits(&options.tensor);
        }
        Ok(self.contiguous_with(&options.tensor)?.into_span())
    }

    /// The column's field, and this tensor with its axes in the order in which they are stored.
    pub(crate) fn column_field(&self, name: &str, options: &ArrowOptions) -> Result<(Field, Self)> {
        if self.rank() == 0 {
            return Err(Error::WrongRank { expected: 1, found: 0 });
        }
        let element = match self.dtype {
            DType::Bool if !options.bool8 => Field::new_list_field(DataType::Boolean, true),
            dtype => element_field(Field::LIST_FIELD_DEFAULT_NAME, dtype),
        };
        let kind = match (options.kind, element.extension_type_name()) {
            (Some(ColumnKind::FixedShapeTensor), Some(_)) if self.rank() > 1 => {
                let reason = format!(
                    "{} elements would lose their type in a fixed-shape tensor column; choose another `kind`",
                    self.dtype
                );
                return Err(Error::invalid(reason));
            }
            (Some(kind), _) => kind,
            (None, None) if self.rank() > 1 => ColumnKind::FixedShapeTensor,
            (None, _) => ColumnKind::FixedSizeList,
        };
        if kind == ColumnKind::FixedShapeTensor && self.rank() > 1 {
            return self.tensor_field(name, element, options.permuted);
        }
        let mut field = element;
        for axis in (1..self.rank()).rev() {
            let items: usize = self.shape()[..=axis].iter().product();
            let list = match kind {
                ColumnKind::List if i32::try_from(items).is_ok() => DataType::List(field.into()),
                ColumnKind::List => DataType::LargeList(field.into()),
                _ => DataType::FixedSizeList(field.into(), list_size(self.shape()[axis])?),
            };
            field = Field::new_list_field(list, true);
        }
        Ok((field.with_name(name), self.clone()))
    }

    fn tensor_field(&self, name: &str, element: Field, permuted: bool) -> Result<(Field, Self)> {
        let order =
            permuted.then(|| self.layout.dense_order()).flatten().filter(|order| order[0] == 0);
        let order: Axes<usize> = order.unwrap_or_else(|| (0..self.rank()).collect());
        let physical = self.permute(&order)?;
        let row = &physical.shape()[1..];
        let metadata = TensorMetadata {
            shape: row.iter().copied().map(Some).collect(),
            names: physical
                .dim_names()
                .map(|names| names[1..].to_vec())
                .filter(|names| names.iter().any(|name| !name.is_empty())),
            permutation: Some(inverse(&order)[1..].iter().map(|axis| axis - 1).collect()),
        };
        let storage = DataType::FixedSizeList(element.into(), list_size(row.iter().product())?);
        Ok((extension_field(name, storage, FIXED_SHAPE_TENSOR, &metadata.to_json(true)?), physical))
    }

    /// One bit for each element of a `bool` tensor, in row-major order.
    fn pack_bits(&self, options: &Options) -> Result<DeviceBuffer> {
        let (isa, len) = (Isa::best(), self.len());
        let request = Request::bytes(len.div_ceil(8), Device::Cpu)?;
        let block = scope::allocate(&request, options.allocator.as_ref(), self.buffer.allocator())?;
        let pack_all = |bytes: &[u8], out: &mut Out| {
            let Ok(()) = threads::for_rows_moving::<Infallible>(out, out.len(), 8, |range, out| {
                bits::pack(isa, &bytes[range.start * 8..bytes.len().min(range.end * 8)], out);
                Ok(())
            });
        };
        // SAFETY: every eight elements, and the last few, are packed into their byte.
        unsafe {
            block.init(|mut out| {
                if let Ok(bytes) = self.bytes() {
                    pack_all(bytes, out);
                    return Ok(());
                }
                let mut pending = Vec::new();
                self.for_each_piece(&mut |_, piece| {
                    pending.extend_from_slice(piece);
                    let whole = pending.len() / 8;
                    pack_all(&pending[..whole * 8], super::reader::advance(&mut out, whole));
                    pending.drain(..whole * 8);
                    Ok(())
                })?;
                bits::pack(isa, &pending, out);
                Ok(())
            })
        }
    }
}

fn list_size(found: usize) -> Result<i32> {
    i32::try_from(found).map_err(|_| Error::Limit {
        what: "the size of a fixed-size list",
        limit: i32::MAX as usize,
        found,
    })
}

/// The array of `data_type`, which [`Tensor::column_field`] made for `shape`, over `values`.
fn nest(data_type: &DataType, shape: &[usize], values: Buffer) -> Result<ArrayData> {
    let builder = ArrayData::builder(data_type.clone()).len(shape[0]);
    let Some((child, child_shape, offsets)) = list_level(data_type, shape)? else {
        return Ok(builder.add_buffer(values).build()?);
    };
    let offsets = offsets.map(|offsets| offsets.into_span().into_arrow()).transpose()?;
    Ok(builder
        .add_buffers(offsets)
        .add_child_data(nest(child.data_type(), &child_shape, values)?)
        .build()?)
}

/// A list's child, the shape that is left for that, and the list's offsets if it has them.
pub(crate) type ListLevel<'a> = (&'a Field, Vec<usize>, Option<Tensor>);

/// The outermost level of `data_type` over `shape`, unless that is the values themselves.
pub(crate) fn list_level<'a>(
    data_type: &'a DataType,
    shape: &[usize],
) -> Result<Option<ListLevel<'a>>> {
    fn even<T: Element>(rows: usize, offset: impl Fn(usize) -> T) -> Result<Option<Tensor>> {
        let block =
            scope::allocate(&Request::new(&[rows + 1], T::DTYPE, Device::Cpu)?, None, None)?;
        let write = |out: &mut Out| {
            let slots = out.chunks_exact_mut(size_of::<T>()).enumerate();
            slots.for_each(|(row, out)| kernel::write(bytemuck::bytes_of(&offset(row)), out));
            Ok(())
        };
        // SAFETY: every element is written.
        Tensor::row_major(unsafe { block.init(write) }?, T::DTYPE, &[rows + 1]).map(Some)
    }
    let (child, size, offsets) = match data_type {
        DataType::FixedSizeList(child, size) => (child, *size as usize, None),
        DataType::List(child) => (child, shape[1], even(shape[0], |row| (row * shape[1]) as i32)?),
        DataType::LargeList(child) => {
            (child, shape[1], even(shape[0], |row| (row * shape[1]) as i64)?)
        }
        _ => return Ok(None),
    };
    Ok(Some((child, [&[shape[0] * size], &shape[2..]].concat(), offsets)))
}
