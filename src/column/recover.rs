//! Getting `Vec`s back out of Arrow arrays and record batches.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{
    Array, ArrayRef, ArrowPrimitiveType, PrimitiveArray, RecordBatch, RecordBatchOptions,
    make_array,
};
use arrow_buffer::ScalarBuffer;
use arrow_data::{ArrayData, ArrayDataBuilder};
use arrow_schema::{Field, FieldRef};
use bytemuck::CheckedBitPattern;

use super::metadata::element_field;
use super::plan::tensor_fields;
use super::reader::Reader;
use crate::dtype::{DType, Element, dtype_of};
use crate::error::{CopyReason, Error, Rejected, Result, or_reject};
use crate::memory::DeviceBuffer;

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
        let bytes = or_reject!(locate(&field.into(), &self, dtype_of::<T>()), self);
        let mut column = Detached::new(self, bytes);
        or_reject!(column.check::<T>(), column.restore());
        Ok(column.take())
    }
}

impl<T: Element> IntoVec<Vec<Vec<T>>> for RecordBatch {
    fn into_vec(self) -> Result<Vec<Vec<T>>, Rejected<Self>> {
        let wanted = vec![Wanted::of::<T>(); self.num_columns()];
        Ok(detach(self, &wanted)?.map(Detached::take).collect())
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Element, $($rest: Element),*> IntoVec<(Vec<$first>, $(Vec<$rest>),*)> for RecordBatch {
            fn into_vec(self) -> Result<(Vec<$first>, $(Vec<$rest>),*), Rejected<Self>> {
                let mut columns = detach(self, &[Wanted::of::<$first>(), $(Wanted::of::<$rest>()),*])?;
                let mut next = || columns.next().expect("the columns were counted");
                Ok((next().take::<$first>(), $(next().take::<$rest>()),*))
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L);

#[derive(Clone, Copy)]
struct Wanted {
    dtype: DType,
    check: fn(&mut Detached) -> Result<()>,
}

impl Wanted {
    fn of<T: Element>() -> Self {
        Self { dtype: dtype_of::<T>(), check: Detached::check::<T> }
    }
}

/// Takes a batch apart, if every column can be handed back as what is `wanted` of it.
fn detach(
    batch: RecordBatch,
    wanted: &[Wanted],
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
    let mut columns: Vec<_> =
        arrays.into_iter().zip(located).map(|(array, bytes)| Detached::new(array, bytes)).collect();
    if let Err(error) =
        columns.iter_mut().zip(wanted).try_for_each(|(column, wanted)| (wanted.check)(column))
    {
        let options =
            RecordBatchOptions::new().with_row_count(Some(rows)).with_match_field_names(false);
        let batch = RecordBatch::try_new_with_options(
            schema,
            columns.into_iter().map(Detached::restore).collect(),
            &options,
        );
        return Err(error.reject(batch.expect("these are the batch's own parts")));
    }
    Ok(columns.into_iter())
}

/// The bytes of the innermost buffer that are the column's values in row-major order.
fn locate(field: &FieldRef, array: &ArrayRef, dtype: DType) -> Result<Range<usize>> {
    let reader = Reader::new(field, &[Arc::clone(array)])?.measured()?;
    let found = reader.plan.encoding.dtype();
    if let Some(reason) = reader
        .plan
        .obstacle(found)
        .or(reader.plan.is_permuted().then_some(CopyReason::NotContiguous))
    {
        return Err(reason.into());
    }
    if found != dtype {
        return Err(Error::WrongDType { expected: dtype, found });
    }
    let Some(chunk) = reader.chunks.first() else {
        return Ok(0..0);
    };
    let slots = reader.explain(reader.locate(chunk, 0, 0..chunk.len, false))??;
    Ok((chunk.leaf.offset + slots.start) * dtype.size()
        ..(chunk.leaf.offset + slots.end) * dtype.size())
}

/// An array without its innermost buffer, and that buffer. Whether it has other holders shows only
/// once the array itself has let go.
struct Detached {
    /// Outermost first, each with its other children and the place of the missing one.
    parents: Vec<(ArrayDataBuilder, Vec<ArrayData>, usize)>,
    leaf: ArrayDataBuilder,
    buffer: DeviceBuffer,
    bytes: Range<usize>,
}

impl Detached {
    fn new(array: ArrayRef, bytes: Range<usize>) -> Self {
        let (mut data, mut parents) = (array.to_data(), Vec::new());
        drop(array);
        while !data.child_data().is_empty() {
            let place = match data.data_type() {
                arrow_schema::DataType::Struct(fields) => {
                    tensor_fields(fields).map_or(0, |(place, _)| place)
                }
                _ => 0,
            };
            let mut children = data.child_data().to_vec();
            let parent = std::mem::replace(&mut data, children.remove(place));
            parents.push((parent.into_builder().child_data(Vec::new()), children, place));
        }
        let buffer = data.buffers()[0].clone().into();
        Self { parents, leaf: data.into_builder().buffers(Vec::new()), buffer, bytes }
    }

    fn check<T: Element>(&mut self) -> Result<()> {
        let checked = self.buffer.check_vec::<T>(self.bytes.start, self.bytes.len());
        if self.bytes.is_empty() { Ok(()) } else { checked }
    }

    fn take<T: Element>(self) -> Vec<T> {
        self.buffer
            .narrow(self.bytes.start, self.bytes.len())
            .into_vec()
            .expect("the column was checked")
    }

    fn restore(self) -> ArrayRef {
        // SAFETY: each builder has the parts of the valid array that it was made from again.
        let build = |builder: ArrayDataBuilder| unsafe { builder.build_unchecked() };
        let leaf = build(self.leaf.add_buffer(to_arrow(self.buffer)));
        make_array(self.parents.into_iter().rfold(leaf, |child, (parent, mut children, place)| {
            children.insert(place, child);
            build(parent.child_data(children))
        }))
    }
}

fn to_arrow(buffer: DeviceBuffer) -> arrow_buffer::Buffer {
    buffer.into_arrow().expect("the buffer came from Arrow")
}
