//! Some rows of a table, whose columns are looked at only when they are asked for.

use std::panic::RefUnwindSafe;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, StructArray};
use arrow_buffer::BooleanBuffer;
use arrow_schema::{DataType, Field, FieldRef, Fields};

use crate::array::gather::{Keep, gather};
use crate::array::names::NameIndex;
use crate::array::{DeviceArray, Node, SharedNode};
use crate::device::Device;
use crate::error::{Error, Origin, Result};

/// A record batch or a struct array, on any device. A null struct is a null in each column.
#[derive(Clone)]
pub(crate) struct Batch {
    fields: Fields,
    names: NameIndex,
    device: Device,
    /// The struct's length and nulls.
    rows: Node,
    /// The columns. Those of Arrow's own arrays that are not flat are left empty.
    columns: Arc<[Node]>,
    /// Arrow's own arrays, if the batch came as those. One that is not flat is described when it is
    /// asked for, since that takes longer and can fail.
    arrays: Vec<ArrayRef>,
}

// Arrow's arrays never change, so a panic cannot leave one half changed.
impl RefUnwindSafe for Batch {}

impl Batch {
    /// The columns of `array` under these fields, of which there is one for each.
    pub(super) fn with_fields(array: StructArray, fields: Fields) -> Self {
        let rows = Node::new(array.len(), [], Vec::new()).with_nulls(array.nulls());
        let (_, arrays, _) = array.into_parts();
        let flat = |(field, array): (&FieldRef, &ArrayRef)| {
            let is_flat = field.data_type() == array.data_type()
                && (array.data_type().is_primitive() || array.data_type() == &DataType::Boolean);
            let node = is_flat.then(|| Node::from_array(field.name(), array).ok()).flatten();
            node.unwrap_or_else(|| Node::new(0, [], Vec::new()))
        };
        let columns = fields.iter().zip(&arrays).map(flat).collect();
        Self { fields, names: NameIndex::default(), device: Device::Cpu, rows, columns, arrays }
    }

    pub(crate) fn from_device_array(array: DeviceArray) -> Result<Self> {
        let (field, device, node) = array.into_parts();
        let (fields, names) = (columns(&field)?.clone(), NameIndex::default());
        let (columns, rows) = node.into_inner().into_fields();
        Ok(Self { fields, names, device, rows, columns, arrays: Vec::new() })
    }

    /// A batch of this one column.
    pub(crate) fn of_column(array: DeviceArray) -> Self {
        let (field, device, node) = array.into_parts();
        let (rows, names) = (Node::new(node.len(), [], Vec::new()), NameIndex::default());
        let (fields, columns) = (vec![field].into(), Arc::new([node.into_inner()]));
        Self { fields, names, device, rows, columns, arrays: Vec::new() }
    }

    pub(crate) fn fields(&self) -> &Fields {
        &self.fields
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn device(&self) -> Device {
        self.device
    }

    /// The columns, if they are on the CPU under exactly these `fields`, those at `positions` have been
    /// described, and no row is null as a whole.
    #[inline]
    pub(super) fn plain_columns(&self, fields: &Fields, positions: &[usize]) -> Option<&[Node]> {
        let is_plain = self.device == Device::Cpu
            && !self.rows.may_have_nulls()
            && self.fields == *fields
            && positions.iter().all(|&it| !self.columns[it].buffers().is_empty());
        is_plain.then_some(&self.columns)
    }

    /// The position of the column called `name`, which other batches have at `usual`.
    #[inline]
    pub(crate) fn position(&self, name: &str, usual: usize) -> Result<usize> {
        match self.fields.get(usual) {
            Some(field) if field.name() == name => Ok(usual),
            _ => self.names.position(&self.fields, name)?.ok_or_else(|| Error::UnknownColumn {
                column: name.into(),
                known: self.fields.iter().map(|field| field.name().clone()).collect(),
            }),
        }
    }

    /// The column called `name` of `origin`, which other batches have at `usual`. Beside it is the batch's
    /// own struct, if that may have nulls.
    #[inline]
    pub(crate) fn column(
        &self,
        name: &str,
        usual: usize,
        origin: Origin,
    ) -> Result<(DeviceArray, Vec<Node>)> {
        let index = self.position(name, usual).map_err(|error| {
            Error::invalid(format!("in {origin}, {error}, or give them all one schema"))
        })?;
        let field = &self.fields[index];
        let array = match self.arrays.get(index) {
            Some(array) if self.columns[index].buffers().is_empty() => {
                DeviceArray::from_chunk(field, array)?
            }
            _ => {
                DeviceArray::new(field.clone(), self.device, SharedNode::new(&self.columns, index))
            }
        };
        Ok((array, if self.rows.may_have_nulls() { vec![self.rows.clone()] } else { Vec::new() }))
    }

    /// The bytes that its rows take in those among `columns` that it has.
    pub(crate) fn bytes_of(&self, columns: &[String]) -> Result<usize> {
        let mut bytes = 0;
        for (position, name) in
            columns.iter().filter_map(|name| Some((self.position(name, 0).ok()?, name)))
        {
            let (array, _) = self.column(name, position, Origin::Fragment)?;
            array.to_parts()?.any_buffer(&mut |region| {
                bytes += region.len();
                false
            });
        }
        Ok(bytes)
    }

    /// The `chosen` rows of those among `columns` that it has, on the host.
    pub(crate) fn filtered(self, columns: &[String], chosen: &BooleanBuffer) -> Result<Self> {
        let spans = Vec::from_iter(chosen.set_slices().map(|(start, end)| (0, start..end)));
        if spans == [(0, 0..self.len())] {
            return Ok(self);
        }
        let (mut fields, mut nodes) = (Vec::new(), Vec::new());
        for (usual, name) in columns.iter().enumerate() {
            let Ok(position) = self.position(name, usual) else { continue };
            let (array, _) = self.column(name, position, Origin::Fragment)?;
            fields.push(array.field().clone());
            nodes.push(array.node().clone());
        }
        let field = Field::new_struct("", fields, true).into();
        let whole = DeviceArray::new(field, Device::Cpu, self.rows.with_fields(nodes));
        let rows = gather(whole.field(), &[(&whole).into()], &spans, Keep::Memory)?;
        Ok(rows.as_struct().clone().into())
    }

    /// Checks that `origin` has the columns of `first`, in any order, and no others.
    pub(crate) fn check_names(&self, first: &Fields, origin: Origin) -> Result<()> {
        let has = |(usual, field): (usize, &FieldRef)| self.position(field.name(), usual).is_ok();
        if self.fields.len() == first.len() && first.iter().enumerate().all(has) {
            return Ok(());
        }
        let names = |fields: &Fields| {
            format!("{:?}", fields.iter().map(|field| field.name()).collect::<Vec<_>>())
        };
        Err(Error::invalid(format!(
            "{origin} has the columns {} where the first has {}; give them one schema",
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
pub(crate) fn columns(field: &FieldRef) -> Result<&Fields> {
    match field.data_type() {
        DataType::Struct(fields) if field.extension_type_name().is_none() => Ok(fields),
        _ => Err(Error::unsupported(
            field,
            "a table, record batch or struct is needed here; `to_tensor` serves a single column",
        )),
    }
}
