//! Getting `Vec`s back out of Arrow arrays and record batches.

use arrow_array::{Array, ArrayRef, ArrowPrimitiveType, PrimitiveArray, RecordBatch};
use arrow_buffer::ScalarBuffer;
use arrow_schema::{Field, FieldRef};
use bytemuck::CheckedBitPattern;

use super::input::{Chunk, ColumnBuilder, ResolvedColumn, RowShapes};
use super::schema::metadata::element_field;
use super::walk::Place;
use crate::array::detach::{Claim, Prepare, detach_array, detach_batch};
use crate::array::{DeviceArray, Node};
use crate::dtype::{DType, Element, dtype_of};
use crate::error::{CopyReason, Error, Label, Rejected, Result};
use crate::memory::DeviceBuffer;
use crate::tensor::Options;

/// What serves a column that is not one run of numbers without nulls.
const USE_VECS: &str =
    "`vecs::from_batch` and `vecs::from_array` take nulls, text, bits, ragged lists and more";

/// Hands back the `Vec`s under an Arrow array or record batch, with their pointers and capacities.
///
/// It never copies, and needs what [`DeviceBuffer::into_vec`] needs of each column. Lists and
/// tensors of one shape give their values in row-major order. Nulls are refused, since a `Vec`
/// cannot show them. If any column is refused, the whole input comes back. [`vecs`](crate::vecs) serves
/// nulls and all other kinds of column.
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
            return Err(Error::Null { column: String::new(), row, hint: USE_VECS }.reject(self));
        }
        let (data_type, values, nulls) = self.into_parts();
        DeviceBuffer::from(values).into_vec().map_err(|rejected| {
            rejected.map(|buffer| {
                let values = buffer.into_arrow().expect("the buffer came from Arrow");
                Self::new(ScalarBuffer::from(values), nulls).with_data_type(data_type)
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
        let claim = |array: &_, node: &_| {
            Ok(vec![WantedVec::of::<T>().claim(&field.into(), array, node)?])
        };
        Ok(detach_array(self, claim)?.remove(0).into_prepared_vec())
    }
}

impl<T: Element> IntoVec<Vec<Vec<T>>> for RecordBatch {
    fn into_vec(self) -> Result<Vec<Vec<T>>, Rejected<Self>> {
        let wanted = vec![WantedVec::of::<T>(); self.num_columns()];
        Ok(detach_columns(self, &wanted)?.map(DeviceBuffer::into_prepared_vec).collect())
    }
}

macro_rules! tuples {
    () => {};
    ($first:ident $($rest:ident)*) => {
        impl<$first: Element, $($rest: Element),*> IntoVec<(Vec<$first>, $(Vec<$rest>),*)> for RecordBatch {
            fn into_vec(self) -> Result<(Vec<$first>, $(Vec<$rest>),*), Rejected<Self>> {
                let mut columns = detach_columns(self, &[WantedVec::of::<$first>(), $(WantedVec::of::<$rest>()),*])?;
                let mut next = || columns.next().expect("the columns were counted");
                Ok((next().into_prepared_vec::<$first>(), $(next().into_prepared_vec::<$rest>()),*))
            }
        }
        tuples!($($rest)*);
    };
}
tuples!(A B C D E F G H I J K L);

/// Takes a batch apart, if every column can be handed back as what is `wanted` of it.
fn detach_columns(
    batch: RecordBatch,
    wanted: &[WantedVec],
) -> Result<std::vec::IntoIter<DeviceBuffer>, Rejected<RecordBatch>> {
    let (schema, asked, found) = (batch.schema(), wanted.len(), batch.num_columns());
    if asked != found {
        let reason = format!("{asked} Vecs were asked of {found} columns; ask for one of each");
        return Err(Error::invalid(reason).reject(batch));
    }
    let mut unnamed = None;
    let buffers = detach_batch(batch, |arrays, nodes| {
        let claim = |(index, field): (usize, &FieldRef)| {
            wanted[index].claim(field, &arrays[index], &nodes[index]).inspect_err(|error| {
                // These two errors have no column of their own.
                let has_no_name =
                    matches!(error, Error::CopyRequired { .. } | Error::WrongDType { .. });
                unnamed = has_no_name.then(|| Label(field.name()).to_string());
            })
        };
        schema.fields().iter().enumerate().map(claim).collect()
    });
    Ok(buffers.map_err(|it| unnamed.into_iter().fold(it, Rejected::within))?.into_iter())
}

#[derive(Clone, Copy)]
struct WantedVec {
    dtype: DType,
    prepare: Prepare,
}

impl WantedVec {
    fn of<T: Element>() -> Self {
        Self { dtype: dtype_of::<T>(), prepare: DeviceBuffer::prepare_vec::<T> }
    }

    /// The claim on a column's values, in its `node`. An error's advice is for a call without options.
    fn claim(self, field: &FieldRef, array: &ArrayRef, node: &Node) -> Result<Claim> {
        self.locate(field, array, node).map_err(|mut error| {
            if let Error::Null { hint, .. }
            | Error::Ragged { hint, .. }
            | Error::CopyRequired { hint, .. }
            | Error::UnsupportedType { hint, .. } = &mut error
            {
                *hint = USE_VECS;
            }
            error
        })
    }

    /// Finds the values, which have to lie in row-major order in the innermost buffer.
    fn locate(self, field: &FieldRef, array: &ArrayRef, node: &Node) -> Result<Claim> {
        let (options, arrays) = (Options::new(), [DeviceArray::from_chunk(field, array)]);
        let input =
            ColumnBuilder::collect(field, arrays.into_iter(), RowShapes::Uniform, &options)?;
        let (row, layout) =
            (input.row_type(), input.chunks().first().map_or(input.model(), Chunk::layout));
        let permuted = row.permutation().map(|_| CopyReason::NotContiguous);
        layout.obstacle(row.dtype()).or(permuted).map_or(Ok(()), Err)?;
        if row.dtype() != self.dtype {
            return Err(Error::WrongDType { expected: self.dtype, found: row.dtype() });
        }
        let region = std::ptr::from_ref(&Place::new(node, layout).leaf().buffers()[0]);
        let (column, mut bytes) = (ResolvedColumn::new(input, &options)?, 0..0);
        if let Some(chunk) = column.input().chunks().first() {
            let slots = column.locate(chunk, chunk.rows(), 0..chunk.len());
            bytes = chunk.rows().leaf().locate(column.input().explain(0, slots)??).1;
        }
        let column = field.name().clone();
        Ok(Claim { region, bytes, prepare: self.prepare, may_copy: false, column, role: "values" })
    }
}
