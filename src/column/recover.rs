//! Getting `Vec`s back out of Arrow arrays and record batches.

use std::iter::zip;
use std::ops::Range;

use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, PrimitiveArray, RecordBatch, RecordBatchOptions,
    make_array,
};
use arrow_buffer::{Buffer, ScalarBuffer};
use arrow_schema::{DataType, Field, FieldRef};
use bytemuck::CheckedBitPattern;

use super::input::{Chunk, ColumnBuilder, ResolvedColumn, RowShapes};
use super::schema::LevelType;
use super::schema::metadata::element_field;
use crate::array::{DeviceArray, Node};
use crate::dtype::{DType, Element, dtype_of};
use crate::error::{CopyReason, Error, Rejected, Result, or_reject};
use crate::memory::DeviceBuffer;
use crate::tensor::Options;

/// Hands back the `Vec`s under an Arrow array or record batch, with their pointers and capacities.
///
/// It never copies, and needs what [`DeviceBuffer::into_vec`] needs of each column. Lists and
/// tensors of one shape give their values in row-major order. Nulls are refused, since a `Vec`
/// cannot show them. If any column is refused, the whole input comes back.
///
/// | From | To |
/// |---|---|
/// | `PrimitiveArray<T>` | `Vec<T::Native>` |
/// | `ArrayRef` | `Vec<T>` |
/// | `RecordBatch` | a tuple with one `Vec` for each of up to 12 columns, or `Vec<Vec<T>>` |
///
/// ```
/// use arrow_device::arrow_array::RecordBatch;
/// use arrow_device::arrow_schema::Schema;
/// use arrow_device::{IntoVec, Tensor};
///
/// let (id, ids) = Tensor::from(vec![7_i64, 8]).into_arrow("id")?;
/// let (point, points) = Tensor::from_vec(vec![0.5_f32; 6], &[2, 3])?.into_arrow("point")?;
/// let batch = RecordBatch::try_new(Schema::new(vec![id, point]).into(), vec![ids, points])?;
///
/// let (ids, points): (Vec<i64>, Vec<f32>) = batch.into_vec()?;
/// assert_eq!((ids.len(), points.len()), (2, 6));
/// # Ok::<(), arrow_device::Error>(())
/// ```
///
/// Only this crate implements it.
pub trait IntoVec<V>: Sealed {
    /// The `Vec`s, or the input and the reason.
    ///
    /// # Errors
    /// [`Error::WrongDType`], [`Error::Null`], [`Error::CopyRequired`] for values that are not one
    /// plain run, another number of columns, and those of [`DeviceBuffer::into_vec`].
    fn into_vec(self) -> Result<V, Rejected<Self>>;
}

#[expect(unnameable_types)]
pub trait Sealed: Sized {}
impl<P: ArrowPrimitiveType> Sealed for PrimitiveArray<P> {}
impl Sealed for ArrayRef {}
impl Sealed for RecordBatch {}

impl<P: ArrowPrimitiveType<Native: CheckedBitPattern>> IntoVec<Vec<P::Native>>
    for PrimitiveArray<P>
{
    fn into_vec(self) -> Result<Vec<P::Native>, Rejected<Self>> {
        if let Some(row) = self.nulls().and_then(|nulls| nulls.iter().position(|valid| !valid)) {
            return Err(Error::Null { column: String::new(), row }.reject(self));
        }
        let (data_type, values, nulls) = self.into_parts();
        DeviceBuffer::from(values).into_vec().map_err(|rejected| {
            rejected.map(|buffer| {
                Self::new(ScalarBuffer::from(to_arrow(buffer)), nulls).with_data_type(data_type)
            })
        })
    }
}

impl<T: Element> IntoVec<Vec<T>> for ArrayRef {
    fn into_vec(self) -> Result<Vec<T>, Rejected<Self>> {
        // An array has no field to carry an extension name, so `T` says which is meant.
        let field =
            Some(element_field("", T::DTYPE)).filter(|field| field.data_type() == self.data_type());
        let field = field.unwrap_or_else(|| Field::new("", self.data_type().clone(), true));
        let located = or_reject!(locate(&field.into(), &self, dtype_of::<T>()), self);
        let mut column = Detached::new(self, located);
        or_reject!(column.check::<T>(), column.restore());
        Ok(column.take())
    }
}

impl<T: Element> IntoVec<Vec<Vec<T>>> for RecordBatch {
    fn into_vec(self) -> Result<Vec<Vec<T>>, Rejected<Self>> {
        let wanted = vec![WantedVec::of::<T>(); self.num_columns()];
        Ok(detach(self, &wanted)?.map(Detached::take).collect())
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Element, $($rest: Element),*> IntoVec<(Vec<$first>, $(Vec<$rest>),*)> for RecordBatch {
            fn into_vec(self) -> Result<(Vec<$first>, $(Vec<$rest>),*), Rejected<Self>> {
                let mut columns = detach(self, &[WantedVec::of::<$first>(), $(WantedVec::of::<$rest>()),*])?;
                let mut next = || columns.next().expect("the columns were counted");
                Ok((next().take::<$first>(), $(next().take::<$rest>()),*))
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L);

#[derive(Clone, Copy)]
struct WantedVec {
    dtype: DType,
    check: fn(&mut Detached) -> Result<()>,
}

impl WantedVec {
    fn of<T: Element>() -> Self {
        Self { dtype: dtype_of::<T>(), check: Detached::check::<T> }
    }
}

/// Takes a batch apart, if every column can be handed back as what is `wanted` of it.
fn detach(
    batch: RecordBatch,
    wanted: &[WantedVec],
) -> Result<std::vec::IntoIter<Detached>, Rejected<RecordBatch>> {
    if wanted.len() != batch.num_columns() {
        let reason = format!(
            "{} Vecs were asked of {} columns; ask for one of each",
            wanted.len(),
            batch.num_columns()
        );
        return Err(Error::invalid(reason).reject(batch));
    }
    let columns = batch.schema_ref().fields().iter().zip(batch.columns()).zip(wanted);
    let located: Result<Vec<_>> =
        columns.map(|((field, array), wanted)| locate(field, array, wanted.dtype)).collect();
    let located = or_reject!(located, batch);

    let (schema, arrays, rows) = batch.into_parts();
    let mut columns = Vec::from_iter(zip(arrays, located).map(|it| Detached::new(it.0, it.1)));
    if let Err(error) =
        columns.iter_mut().zip(wanted).try_for_each(|(column, wanted)| (wanted.check)(column))
    {
        let options =
            RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
        let arrays = columns.into_iter().map(Detached::restore).collect();
        let batch = RecordBatch::try_new_with_options(schema, arrays, &options);
        return Err(error.reject(batch.expect("these are the batch's own parts")));
    }
    Ok(columns.into_iter())
}

/// A column's values, where they lie in row-major order in its innermost buffer.
struct Located {
    node: Node,
    data_type: DataType,
    /// The positions of the children that lead to that buffer.
    path: Vec<usize>,
    bytes: Range<usize>,
}

fn locate(field: &FieldRef, array: &ArrayRef, dtype: DType) -> Result<Located> {
    let (options, arrays) = (Options::new(), [DeviceArray::from_chunk(field, array)]);
    let input = ColumnBuilder::collect(field, arrays.into_iter(), RowShapes::Uniform, &options)?;
    let (row, layout) =
        (input.row_type(), input.chunks().first().map_or(input.model(), Chunk::layout));
    let permuted = row.permutation().map(|_| CopyReason::NotContiguous);
    layout.obstacle(row.dtype()).or(permuted).map_or(Ok(()), Err)?;
    if row.dtype() != dtype {
        return Err(Error::WrongDType { expected: dtype, found: row.dtype() });
    }
    let column = ResolvedColumn::new(input, &options)?;
    let (path, bytes) = match column.input().chunks().first() {
        Some(chunk) => {
            let slots = column.locate(chunk, chunk.rows(), 0..chunk.len());
            let path = chunk.layout().levels.iter().flat_map(LevelType::path).collect();
            (path, chunk.rows().leaf().locate(column.input().explain(0, slots)??).1)
        }
        None => (Vec::new(), 0..0),
    };
    let node = Node::from_array(field.name(), array)?;
    Ok(Located { node, data_type: array.data_type().clone(), path, bytes })
}

/// An array taken apart into its values' buffer and the rest. Whether that buffer has other holders
/// can be told only after the array has dropped its own reference.
struct Detached {
    rest: Located,
    /// `None` if there are no values.
    buffer: Option<DeviceBuffer>,
}

impl Detached {
    fn new(array: ArrayRef, mut rest: Located) -> Self {
        drop(array);
        let buffer = (!rest.bytes.is_empty()).then(|| {
            let values = rest.node.buffer_mut(rest.path.iter().copied());
            std::mem::replace(values, Buffer::default().into()).to_buffer()
        });
        Self { rest, buffer }
    }

    fn check<T: Element>(&mut self) -> Result<()> {
        let bytes = &self.rest.bytes;
        self.buffer
            .as_mut()
            .map_or(Ok(()), |buffer| buffer.check_vec::<T>(bytes.start, bytes.len()))
    }

    fn take<T: Element>(self) -> Vec<T> {
        let bytes = self.rest.bytes;
        let values = self.buffer.map(|buffer| buffer.narrow(bytes.start, bytes.len()).into_vec());
        values.unwrap_or(Ok(Vec::new())).expect("the column was checked")
    }

    fn restore(self) -> ArrayRef {
        let Located { mut node, data_type, path, .. } = self.rest;
        if let Some(buffer) = self.buffer {
            *node.buffer_mut(path.into_iter()) = to_arrow(buffer).into();
        }
        make_array(node.to_data(&data_type).expect("these are the array's own parts"))
    }
}

fn to_arrow(buffer: DeviceBuffer) -> Buffer {
    buffer.into_arrow().expect("the buffer came from Arrow")
}
