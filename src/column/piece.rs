//! One array of a column, as it arrives.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, make_array};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, FieldRef, Fields};

use crate::array::types::{check_depth, stands_for};
use crate::array::{DeviceArray, Node, SharedNode};
use crate::device::Device;
use crate::error::{Error, Origin, Result, brief};

/// One array of a column, with its own field.
pub(crate) struct Piece {
    pub(super) field: FieldRef,
    pub(super) device: Device,
    pub(super) node: SharedNode,
    /// How many structs of one field the node has around the array, for their nulls.
    pub(super) parents: usize,
}

impl Piece {
    /// An array under `field`, or under its own type if that is stored differently.
    #[inline]
    pub(crate) fn from_array(field: &FieldRef, array: &dyn Array) -> Result<Self> {
        check_depth(array.data_type())?;
        let field = match stands_for(field.data_type(), array.data_type()) {
            true => Arc::clone(field),
            false => field.as_ref().clone().with_data_type(array.data_type().clone()).into(),
        };
        Ok(Self::new(Node::from_array(field.name(), array)?.into(), field, Device::Cpu))
    }

    /// `node` has the field's type.
    #[inline]
    pub(crate) fn new(node: SharedNode, field: FieldRef, device: Device) -> Self {
        Self { field, device, node, parents: 0 }
    }

    /// The field of a struct in `origin` that other batches have at `position` of `fields`. With
    /// `has_no_others`, it may not have more fields than those.
    pub(crate) fn into_field(
        self,
        fields: &Fields,
        position: usize,
        has_no_others: bool,
        origin: Origin,
    ) -> Result<Self> {
        /// Keeps the structs that have nulls.
        fn pick(node: &Node, parents: usize, index: usize) -> Node {
            match parents {
                0 if !node.may_have_nulls() => node.field(index),
                0 => node.with_fields(vec![node.field(index)]),
                _ => node.with_fields(vec![pick(&node.field(0), parents - 1, index)]),
            }
        }
        let name = fields[position].name();
        let found = match self.field.data_type() {
            DataType::Null => return Ok(self),
            DataType::Struct(own) if !has_no_others || own.len() == fields.len() => {
                let usual = own.get(position).filter(|field| field.name() == name);
                usual.map(|field| (position, field)).or_else(|| own.find(name))
            }
            _ => None,
        };
        let (index, field) = found.ok_or_else(|| Error::MalformedColumn {
            column: self.field.name().clone(),
            reason: format!(
                "{origin} has it as {}, where it has been {}; convert them to one type first",
                brief(self.field.data_type()),
                brief(&DataType::Struct(fields.clone())),
            ),
        })?;
        let inner = (0..self.parents).fold(&*self.node, |node, _| &node.children()[0]);
        let is_nullable = inner.may_have_nulls();
        let (node, parents) =
            (pick(&self.node, self.parents, index), self.parents + usize::from(is_nullable));
        Ok(Self { field: Arc::clone(field), device: self.device, node: node.into(), parents })
    }

    /// Some of the rows.
    pub(crate) fn slice(self, rows: Range<usize>) -> Self {
        if rows == (0..self.node.len()) {
            return self;
        }
        Self { node: self.node.slice(rows).into(), ..self }
    }

    pub(crate) fn field(&self) -> &FieldRef {
        &self.field
    }

    /// The rows as a validated array of Arrow's own, which is null wherever a struct around it is.
    pub(crate) fn to_arrow(&self) -> Result<ArrayRef> {
        let (mut node, mut nulls) = (Node::clone(&self.node), None);
        node.make_readable()?;
        for _ in 0..self.parents {
            nulls = NullBuffer::union(nulls.as_ref(), node.to_nulls()?.as_ref());
            node = node.field(0);
        }
        let data = node.validated(self.field.data_type())?;
        if nulls.is_none() || data.data_type().is_null() {
            return Ok(make_array(data));
        }
        let nulls = NullBuffer::union(nulls.as_ref(), data.nulls());
        Ok(make_array(data.into_builder().nulls(nulls).build()?))
    }

    /// The same rows, without a hold on the other columns of their batch.
    pub(crate) fn detached(mut self) -> Self {
        self.node.make_mut();
        self
    }

    /// The same rows as a field of `parent`, where a null struct makes its fields null.
    pub(crate) fn under(self, parent: &Node) -> Self {
        Self {
            node: parent.with_fields(vec![Node::clone(&self.node)]).into(),
            parents: self.parents + 1,
            ..self
        }
    }
}

impl From<DeviceArray> for Piece {
    #[inline]
    fn from(array: DeviceArray) -> Self {
        let (field, device, node) = array.into_parts();
        Self::new(node.into(), field, device)
    }
}
