//! One tree of Arrow buffers on any device, its transfers, and the C interfaces.

mod arrow;
mod backend;
pub(crate) mod detach;
mod export;
pub mod ffi;
pub(crate) mod gather;
pub(crate) mod handover;
mod import;
pub(crate) mod inner;
mod integers;
mod join;
mod merge;
#[cfg(feature = "cuda")]
mod mirror;
pub(crate) mod names;
mod node;
#[cfg(feature = "extension-module")]
mod parts;
mod region;
pub(crate) mod schema;
pub(crate) mod stream;
mod transfer;
mod trim;
mod typed;
pub(crate) mod types;

use std::fmt;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, StructArray, make_array};
use arrow_schema::{DataType, Field, FieldRef, Fields, Schema};

pub(crate) use self::arrow::zero_offset;
pub(crate) use self::import::Holding;
pub(crate) use self::integers::{Integers, run_of};
use self::names::NameIndex;
pub(crate) use self::node::{Node, Nulls, SharedNode};
pub(crate) use self::region::Region;
pub use self::stream::DeviceStream;
use self::types::{check_depth, check_type, contradict, stands_for};
use crate::device::Device;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::layout::checked_range;

/// An Arrow array of any type, with its field, on any device. Cloning shares the memory.
///
/// A record batch is a struct array whose field carries the schema's metadata, as in Arrow's C
/// interfaces.
///
/// ```
/// use arrow_device::arrow_array::RecordBatch;
/// use arrow_device::{Device, DeviceArray, Options, Tensor};
///
/// let (_, ids) = Tensor::from(vec![7_i64, 8]).into_arrow("id")?;
/// let batch = RecordBatch::try_from_iter([("id", ids)])?;
///
/// let device = Device::Cpu; // or Device::Cuda(0)
/// let there = DeviceArray::from_record_batch(batch.clone())?.to_device(device)?;
/// assert_eq!(there.column("id")?.to_tensor(&Options::new())?.device(), device);
/// assert_eq!(there.to_device(Device::Cpu)?.to_record_batch()?, batch);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone)]
pub struct DeviceArray {
    field: FieldRef,
    device: Device,
    node: SharedNode,
    names: NameIndex,
}

impl DeviceArray {
    /// `node` has the field's type, and its buffers serve `device`.
    #[inline]
    pub(crate) fn new(field: FieldRef, device: Device, node: impl Into<SharedNode>) -> Self {
        Self { field, device, node: node.into(), names: NameIndex::default() }
    }

    /// A column of Arrow's null type.
    pub(crate) fn nulls(name: &str, len: usize) -> Self {
        let field = Field::new(name, DataType::Null, true);
        Self::new(field.into(), Device::Cpu, Node::new(len, [], Vec::new()))
    }

    /// A record batch of `rows`, whose columns are on `device`.
    pub(crate) fn batch(columns: Vec<Self>, rows: usize, device: Device) -> Self {
        let (fields, nodes): (Vec<_>, _) =
            columns.into_iter().map(|it| (it.field, it.node.into_inner())).unzip();
        Self::new(Field::new_struct("", fields, false).into(), device, Node::new(rows, [], nodes))
    }

    #[inline]
    pub(crate) fn node(&self) -> &Node {
        &self.node
    }

    #[inline]
    pub(crate) fn into_parts(self) -> (FieldRef, Device, SharedNode) {
        (self.field, self.device, self.node)
    }

    /// This array without a hold on the other columns of its batch.
    pub(crate) fn detached(mut self) -> Self {
        self.node.make_mut();
        self
    }

    /// A chunk of the column `field`. It keeps its own type if that is stored differently.
    #[inline]
    pub(crate) fn from_chunk(field: &FieldRef, array: &dyn Array) -> Result<Self> {
        check_depth(array.data_type())?;
        let field = match stands_for(field.data_type(), array.data_type()) {
            true => Arc::clone(field),
            false => field.as_ref().clone().with_data_type(array.data_type().clone()).into(),
        };
        let node = Node::from_array(field.name(), array)?;
        Ok(Self::new(field, Device::Cpu, node))
    }

    /// Checks that the array means the same under another field.
    pub(crate) fn check_field(&self, field: &Field) -> Result<()> {
        if std::ptr::eq(field, &*self.field) {
            return Ok(());
        }
        check_type(field, self.field.data_type())?;
        if contradict(field, &self.field) {
            let reason = "its arrays differ in their extension type or its metadata; convert them to one type";
            return Err(Error::MalformedColumn {
                column: field.name().clone(),
                reason: reason.into(),
            });
        }
        Ok(())
    }

    /// An ordinary array, on `Device::Cpu`. Nothing is copied.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{ArrayRef, StringArray};
    /// use arrow_device::arrow_schema::{DataType, Field};
    /// use arrow_device::DeviceArray;
    ///
    /// let names: ArrayRef = Arc::new(StringArray::from(vec![Some("a"), None]));
    /// let array = DeviceArray::from_arrow(Field::new("name", DataType::Utf8, true), names)?;
    /// assert_eq!((array.len(), array.null_count()), (2, Some(1)));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the array is not of the field's type, or that is nested more than 64 deep.
    pub fn from_arrow(
        field: impl Into<FieldRef>,
        array: ArrayRef,
    ) -> Result<Self, Rejected<ArrayRef>> {
        let field = field.into();
        let node = check_depth(field.data_type())
            .and_then(|()| check_type(&field, array.data_type()))
            .and_then(|()| Node::from_array(field.name(), &array));
        Ok(Self::new(field, Device::Cpu, or_reject!(node, array)))
    }

    /// A record batch, as [`from_arrow`](Self::from_arrow) takes an array.
    ///
    /// # Errors
    /// [`Error::Limit`] for a type that is nested more than 64 deep.
    pub fn from_record_batch(batch: RecordBatch) -> Result<Self, Rejected<RecordBatch>> {
        let array = Self::from_arrow(
            batch_field(batch.schema_ref()),
            Arc::new(StructArray::from(batch.clone())),
        );
        array.map_err(|rejected| rejected.map(|_| batch))
    }

    /// The name, type and metadata.
    pub fn field(&self) -> &FieldRef {
        &self.field
    }

    /// Where the buffers live.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.node.len
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.node.len == 0
    }

    /// The number of nulls in the array's own validity bitmap, where that is known without reading it.
    pub fn null_count(&self) -> Option<usize> {
        self.node.null_count
    }

    /// A range of the rows, sharing the memory.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Options, Tensor};
    ///
    /// let ids = Tensor::from(vec![7, 8, 9]).into_device_array("id", &ArrowOptions::new())?;
    /// assert_eq!(ids.slice(1..)?.to_tensor(&Options::new())?.as_slice::<i32>()?, [8, 9]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the range is reversed, or ends past the last row.
    pub fn slice(&self, rows: impl std::ops::RangeBounds<usize>) -> Result<Self> {
        let rows = checked_range(rows, self.len())?;
        Ok(Self { node: self.node.slice(rows).into(), ..self.clone() })
    }

    /// The column called `name` of a record batch, or of a struct array without nulls of its own.
    /// Unless a column is really called so, `"a.b"` names a field of such a struct, or of a list of structs.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Options, Tensor};
    ///
    /// let matrix = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// let batch = matrix.into_device_batch(["x", "y"], &ArrowOptions::new())?;
    /// assert_eq!(batch.column("y")?.to_tensor(&Options::new())?.as_slice::<i32>()?, [2, 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnknownColumn`], a name that several columns have, or [`Error::UnsupportedType`]
    /// for another kind of array.
    pub fn column(&self, name: &str) -> Result<Self> {
        let child = |parent: &Self, index: usize| {
            let field = Arc::clone(&parent.columns()?[index]);
            Ok::<_, Error>(Self::new(field, self.device, parent.node.field(index)))
        };
        let path = self.names.path(self.columns()?, name)?;
        path[1..].iter().try_fold(child(self, path[0])?, |parent, &index| {
            match parent.field.data_type() {
                DataType::Struct(_) => child(&parent, index),
                _ => parent.inner(index).map(|lists| lists.named(name)),
            }
        })
    }

    fn named(self, name: &str) -> Self {
        Self { field: self.field.as_ref().clone().with_name(name).into(), ..self }
    }

    fn columns(&self) -> Result<&Fields> {
        let unsupported = |hint| Err(Error::unsupported(&self.field, hint));
        match self.field.data_type() {
            DataType::Struct(fields) if self.node.null_count == Some(0) => Ok(fields),
            DataType::Struct(_) => unsupported(
                "it may have null rows, which its columns would not show; use it as one array, or name its fields among a table's `columns`",
            ),
            _ => unsupported("only a struct or a record batch has columns"),
        }
    }

    /// An ordinary array over memory that the host can read. Only misaligned buffers are copied.
    ///
    /// ```
    /// use arrow_device::arrow_array::Int32Array;
    /// use arrow_device::{ArrowOptions, Device, Tensor};
    ///
    /// let ids = Tensor::from(vec![7, 8]).into_device_array("id", &ArrowOptions::new())?;
    /// assert_eq!(*ids.to_device(Device::Cpu)?.to_arrow()?, Int32Array::from(vec![7, 8]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotOnHost`] for a GPU's memory.
    pub fn to_arrow(&self) -> Result<ArrayRef> {
        self.check_host()?;
        self.node.to_data(self.field.data_type()).map(make_array)
    }

    /// Gives up the buffers, for an array that is about to be dropped.
    #[cfg(feature = "python")]
    pub(crate) fn take_memory(&mut self) -> impl Send + use<> {
        std::mem::replace(&mut self.node, Node::new(0, [], Vec::new()).into())
    }

    /// The same struct array under the field of a record batch.
    #[cfg(feature = "extension-module")]
    pub(crate) fn into_batch(self) -> Self {
        Self { field: self.field.as_ref().clone().with_nullable(false).into(), ..self }
    }

    pub(crate) fn check_host(&self) -> Result<()> {
        if !self.device.is_host_accessible() {
            return Err(Error::NotOnHost { device: self.device });
        }
        Ok(())
    }

    /// A struct array without nulls of its own as a record batch. See [`to_arrow`](Self::to_arrow).
    ///
    /// # Errors
    /// [`Error::UnsupportedType`] unless it is a struct, [`Error::Null`] for a null row, and
    /// [`Error::NotOnHost`] for a GPU's memory.
    pub fn to_record_batch(&self) -> Result<RecordBatch> {
        let array = self.to_arrow()?;
        let Some(array) = array.as_struct_opt() else {
            return Err(Error::unsupported(&self.field, "only a struct is a record batch"));
        };
        if let Some(row) = array.nulls().and_then(|nulls| nulls.iter().position(|valid| !valid)) {
            let hint = "a record batch has no null rows, so use `to_arrow`, or drop such rows";
            return Err(Error::Null { column: self.field.name().clone(), row, hint });
        }
        let schema =
            Schema::new_with_metadata(array.fields().clone(), self.field.metadata().clone());
        let options = RecordBatchOptions::new().with_row_count(Some(array.len()));
        Ok(RecordBatch::try_new_with_options(Arc::new(schema), array.columns().to_vec(), &options)?)
    }
}

/// The field that stands for a schema.
fn batch_field(schema: &Schema) -> Field {
    Field::new_struct("", schema.fields().clone(), false).with_metadata(schema.metadata().clone())
}

impl fmt::Debug for DeviceArray {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceArray")
            .field("name", self.field.name())
            .field("data_type", &format_args!("{}", self.field.data_type()))
            .field("len", &self.len())
            .field("device", &format_args!("{}", self.device))
            .finish()
    }
}
