//! Some rows of a table, whose columns are looked at only when they are asked for.

use arrow_array::{Array, RecordBatch, StructArray};
use arrow_schema::{FieldRef, Fields};

use crate::array::names::NameIndex;
use crate::array::{DeviceArray, Node};
use crate::column::Piece;
use crate::device::Device;
use crate::error::{Error, Result};

/// A record batch or a struct array, on any device. A null struct is a null in each column.
#[derive(Clone)]
pub(crate) struct Batch {
    fields: Fields,
    names: NameIndex,
    data: Data,
}

#[derive(Clone)]
enum Data {
    Arrow(StructArray),
    #[allow(dead_code, reason = "only feature `python` makes one")]
    Tree(Box<DeviceArray>),
}

impl Batch {
    /// The columns of `array` under these fields, of which there is one for each.
    pub(super) fn with_fields(array: StructArray, fields: Fields) -> Self {
        Self { fields, names: NameIndex::default(), data: Data::Arrow(array) }
    }

    #[cfg(feature = "python")]
    pub(crate) fn from_device_array(array: DeviceArray) -> Result<Self> {
        let fields = columns(array.field())?.clone();
        Ok(Self { fields, names: NameIndex::default(), data: Data::Tree(Box::new(array)) })
    }

    pub(crate) fn fields(&self) -> &Fields {
        &self.fields
    }

    pub(crate) fn len(&self) -> usize {
        match &self.data {
            Data::Arrow(array) => array.len(),
            Data::Tree(array) => array.len(),
        }
    }

    pub(super) fn device(&self) -> Device {
        if let Data::Tree(array) = &self.data { array.device() } else { Device::Cpu }
    }

    /// The position of the column called `name`, which other batches have at `usual`.
    #[inline]
    pub(super) fn position(&self, name: &str, usual: usize) -> Result<usize> {
        match self.fields.get(usual) {
            Some(field) if field.name() == name => Ok(usual),
            _ => self.names.position(&self.fields, name),
        }
    }

    /// The column called `name` of batch `number`, which other batches have at `usual`.
    #[inline]
    pub(crate) fn column(&self, name: &str, usual: usize, number: usize) -> Result<Piece> {
        let index = self.position(name, usual).map_err(|error| {
            Error::invalid(format!("in batch {number}, {error}, or give the batches one schema"))
        })?;
        let field = &self.fields[index];
        Ok(match &self.data {
            Data::Arrow(array) => {
                match (Piece::from_array(field, array.column(index))?, array.nulls()) {
                    (piece, Some(nulls)) if nulls.null_count() > 0 => {
                        piece.under(&Node::new(array.len(), [], Vec::new()).with_nulls(Some(nulls)))
                    }
                    (piece, _) => piece,
                }
            }
            Data::Tree(array) => {
                let piece = Piece::new(array.node().field(index), field.clone(), array.device());
                if array.node().may_have_nulls() { piece.under(array.node()) } else { piece }
            }
        })
    }

    /// Checks that batch `number` has the columns of `first`, in any order, and no others.
    pub(crate) fn check_names(&self, first: &Fields, number: usize) -> Result<()> {
        let has = |(usual, field): (usize, &FieldRef)| self.position(field.name(), usual).is_ok();
        if self.fields.len() == first.len() && first.iter().enumerate().all(has) {
            return Ok(());
        }
        let names = |fields: &Fields| {
            format!("{:?}", fields.iter().map(|field| field.name()).collect::<Vec<_>>())
        };
        Err(Error::invalid(format!(
            "batch {number} has the columns {} where the first has {}; give them one schema",
            names(&self.fields),
            names(first),
        )))
    }
}

impl From<StructArray> for Batch {
    fn from(array: StructArray) -> Self {
        let fields = array.fields().clone();
        Self::with_fields(array, fields)
    }
}

impl From<RecordBatch> for Batch {
    fn from(batch: RecordBatch) -> Self {
        StructArray::from(batch).into()
    }
}

/// The columns of a record batch or a plain struct.
#[cfg(feature = "python")]
pub(crate) fn columns(field: &FieldRef) -> Result<&Fields> {
    match field.data_type() {
        arrow_schema::DataType::Struct(fields) if field.extension_type_name().is_none() => {
            Ok(fields)
        }
        _ => Err(Error::unsupported(
            field,
            "a table, record batch or struct is needed here; `to_tensor` serves a single column",
        )),
    }
}
