//! Tensors to and from Arrow columns.

pub(crate) mod chunk;
pub(crate) mod convert;
pub(crate) mod export;
pub(crate) mod gather;
pub(crate) mod metadata;
pub(crate) mod plan;
mod ragged;
pub(crate) mod reader;
mod recover;

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch};
use arrow_schema::{Field, FieldRef, Fields};

use self::convert::Conversion;
pub use self::export::{ArrowOptions, ColumnKind};
use self::gather::Selection;
pub use self::ragged::Ragged;
use self::reader::Reader;
pub use self::recover::IntoVec;
use crate::error::{Error, Rejected, Result, or_reject};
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
}

impl Column {
    /// Pairs a field with its chunks. Their types are compared when the column is read.
    pub fn new(field: impl Into<FieldRef>, chunks: impl IntoIterator<Item = ArrayRef>) -> Self {
        Self { field: field.into(), chunks: chunks.into_iter().collect() }
    }

    /// The column called `name` of each batch, of which there has to be at least one.
    pub fn from_batches(batches: &[RecordBatch], name: &str) -> Result<Self> {
        let first = batches.first().ok_or_else(|| {
            Error::invalid("there are no batches to tell the column's type; pass an empty one")
        })?;
        let field = &first.schema_ref().fields()[position(first.schema_ref().fields(), name)?];
        let chunks = batches.iter().map(|batch| {
            Ok(Arc::clone(batch.column(position(batch.schema_ref().fields(), name)?)))
        });
        Ok(Self { field: Arc::clone(field), chunks: chunks.collect::<Result<_>>()? })
    }

    /// The name, type and metadata.
    pub fn field(&self) -> &FieldRef {
        &self.field
    }

    /// The values.
    pub fn chunks(&self) -> &[ArrayRef] {
        &self.chunks
    }

    /// The column as a tensor whose first axis is its rows: a view where the layout allows one,
    /// else one copy.
    ///
    /// Lists of equal length and tensor types add axes. A null at any depth is an error unless
    /// [`Options::fill`] is set.
    pub fn to_tensor(&self, options: &Options) -> Result<Tensor> {
        let reader = self.reader()?;
        reader.to_tensor(&reader.conversion(options)?, 0..reader.rows(), options)
    }

    /// A `bool` tensor of the shape that [`to_tensor`](Self::to_tensor) gives, false wherever that
    /// needs a fill. Only the options' allocator is used.
    pub fn validity(&self, options: &Options) -> Result<Tensor> {
        let reader = self.reader()?;
        reader.copy(
            &Conversion::validity(reader.plan.encoding),
            &Selection::Range(0..reader.rows()),
            options,
        )
    }

    pub(crate) fn reader(&self) -> Result<Reader> {
        Reader::new(&self.field, &self.chunks)?.measured()
    }

    pub(crate) fn ragged_reader(&self) -> Result<Reader> {
        Reader::new(&self.field, &self.chunks)?.measured_ragged()
    }
}

/// The index of the one column called `name`.
pub(crate) fn position(fields: &Fields, name: &str) -> Result<usize> {
    Ok(positions(fields, [name])?[0])
}

pub(crate) fn positions(
    fields: &Fields,
    names: impl IntoIterator<Item = impl AsRef<str>>,
) -> Result<Vec<usize>> {
    // `None` for a name that several columns have.
    let mut known = HashMap::with_capacity(fields.len());
    for (index, field) in fields.iter().enumerate() {
        known.entry(field.name().as_str()).and_modify(|only| *only = None).or_insert(Some(index));
    }
    let find = |name: &str| match known.get(name) {
        Some(&Some(index)) => Ok(index),
        Some(None) => {
            Err(Error::invalid(format!("several columns are called {name:?}; rename them")))
        }
        None => Err(Error::UnknownColumn {
            column: name.into(),
            known: fields.iter().map(|field| field.name().clone()).collect(),
        }),
    };
    names.into_iter().map(|name| find(name.as_ref())).collect()
}

impl Tensor {
    /// A column as a tensor, as [`Column::to_tensor`] makes it with the default options.
    ///
    /// The array is taken by value so that, if it was its memory's only holder, the tensor is.
    pub fn from_arrow(field: &Field, array: ArrayRef) -> Result<Self, Rejected<ArrayRef>> {
        let column = Column::new(field.clone(), [Arc::clone(&array)]);
        Ok(or_reject!(column.to_tensor(&Options::new()), array))
    }
}
