//! Many columns or chunks to tensors, and back.

mod batch;
pub(crate) mod matrix;
pub(crate) mod pad;
mod promote;
mod unpad;

use std::fmt;

use arrow_array::{Array, RecordBatch, StructArray};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Fields};

pub use self::matrix::Order;
pub use self::pad::{PadOptions, Side};
use crate::column::chunk::Chunk;
use crate::column::gather::Selection;
use crate::column::plan::{Plan, unsupported};
use crate::column::reader::{Reader, check_type};
use crate::column::{Column, positions};
use crate::error::{CopyReason, Error, Result};
use crate::tensor::{Options, Tensor};

/// Columns of equal length, in any number of batches. Making one copies no values.
///
/// ```
/// use arrow_device::arrow_array::RecordBatch;
/// use arrow_device::{Options, Order, Table, Tensor};
///
/// let batch = RecordBatch::try_from_iter([
///     ("age", Tensor::from(vec![30_u8, 40]).into_arrow("age")?.1),
///     ("score", Tensor::from(vec![0.5_f32, 0.25]).into_arrow("score")?.1),
/// ])?;
/// let matrix = Table::from(batch).to_matrix(Order::RowMajor, &Options::new())?;
/// assert_eq!(matrix.as_slice::<f32>()?, [30.0, 0.5, 40.0, 0.25]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    /// The chosen columns, and each one's position in a batch.
    fields: Fields,
    positions: Vec<usize>,
    /// Structs whose children carry their offsets. None is empty.
    batches: Vec<ArrayData>,
    rows: usize,
}

impl Table {
    /// The batches one after the other, of which there has to be at least one. Their columns need
    /// the names and types of the first's.
    pub fn from_batches(batches: &[RecordBatch]) -> Result<Self> {
        let first = batches.first().ok_or_else(|| {
            Error::invalid("there are no batches to tell the columns' types; pass an empty one")
        })?;
        Self::from_data(
            first.schema_ref().fields().clone(),
            batches.iter().map(|batch| StructArray::from(batch.clone()).into_data()),
        )
    }

    /// The fields of a column of structs. A null struct is a null in each.
    pub fn from_structs(column: &Column) -> Result<Self> {
        let DataType::Struct(fields) = column.field().data_type() else {
            return Err(unsupported(
                column.field(),
                "only structs have columns; `to_tensor` serves it",
            ));
        };
        Self::from_data(fields.clone(), column.chunks().iter().map(|chunk| chunk.to_data()))
    }

    pub(crate) fn from_data(
        fields: Fields,
        batches: impl IntoIterator<Item = ArrayData>,
    ) -> Result<Self> {
        let mut table =
            Self { positions: (0..fields.len()).collect(), fields, batches: Vec::new(), rows: 0 };
        for batch in batches {
            check_columns(&table.fields, batch.data_type())?;
            table.rows = table.rows.checked_add(batch.len()).ok_or(Error::Overflow)?;
            table.batches.extend(Some(batch).filter(|batch| !batch.is_empty()));
        }
        Ok(table)
    }

    /// Only these columns, in this order.
    pub fn select(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let chosen = positions(&self.fields, names)?;
        Ok(Self {
            fields: chosen.iter().map(|&index| self.fields[index].clone()).collect(),
            positions: chosen.iter().map(|&index| self.positions[index]).collect(),
            ..self.clone()
        })
    }

    /// The columns' names and types.
    pub fn fields(&self) -> &Fields {
        &self.fields
    }

    /// The number of rows.
    pub fn num_rows(&self) -> usize {
        self.rows
    }

    pub(crate) fn batch_lengths(&self) -> impl Iterator<Item = usize> {
        self.batches.iter().map(ArrayData::len)
    }

    /// Every column, for a matrix.
    fn readers(&self) -> Result<Vec<Reader>> {
        let mut readers = Vec::with_capacity(self.fields.len());
        for index in 0..self.fields.len() {
            readers.push(self.reader(index)?.measured()?);
        }
        Ok(readers)
    }

    /// The column at `index`, not yet measured.
    pub(crate) fn reader(&self, index: usize) -> Result<Reader> {
        let plan = Plan::new(&self.fields[index])?;
        let chunk = |batch: &ArrayData| {
            // A record batch lets an array's nested names differ from its schema's.
            let column = &batch.child_data()[self.positions[index]];
            check_type(&self.fields[index], column.data_type())?;
            Ok(Chunk::new(column, plan.levels.len()).under(batch.nulls()))
        };
        let chunks = self.batches.iter().map(chunk).collect::<Result<_>>()?;
        Reader::from_chunks(&self.fields[index], plan, chunks)
    }
}

/// Checks that a batch has the columns of `fields`.
pub(crate) fn check_columns(fields: &Fields, batch: &DataType) -> Result<()> {
    match batch {
        DataType::Struct(found) if std::ptr::eq(&found[..], &fields[..]) => Ok(()),
        DataType::Struct(found)
            if found
                .iter()
                .map(|field| field.name())
                .eq(fields.iter().map(|field| field.name())) =>
        {
            fields
                .iter()
                .zip(found)
                .try_for_each(|(field, found)| check_type(field, found.data_type()))
        }
        _ => Err(Error::invalid(format!(
            "a batch is {batch} where the first is {}; give them one schema",
            DataType::Struct(fields.clone())
        ))),
    }
}

impl From<RecordBatch> for Table {
    fn from(batch: RecordBatch) -> Self {
        StructArray::from(batch).into()
    }
}

/// A null struct is a null in each column.
impl From<StructArray> for Table {
    fn from(array: StructArray) -> Self {
        Self::from_data(array.fields().clone(), [array.into_data()])
            .expect("an array has its own fields")
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.fields.iter().map(|field| field.name()).collect();
        f.debug_struct("Table")
            .field("columns", &names)
            .field("rows", &self.rows)
            .field("batches", &self.batches.len())
            .finish()
    }
}

impl Column {
    /// A new tensor of the rows at `indices`, which may repeat and come in any order. Other rows
    /// are not read, so their nulls do not count.
    pub fn take<I: Copy + TryInto<i128>>(
        &self,
        indices: &[I],
        options: &Options,
    ) -> Result<Tensor> {
        options.copy.decide(Some(CopyReason::NotContiguous))?;
        let reader = self.reader()?;
        reader.copy(
            &reader.conversion(options)?,
            &Selection::Picks(&reader.picks(indices)?),
            options,
        )
    }
}
