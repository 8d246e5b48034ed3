//! One field of the structs in a column of lists, as lists of that field.

use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, Field};

use super::DeviceArray;
use super::node::Node;
use super::types::{check_depth, child_fields, item, with_item};
use crate::error::{Error, Result};

/// What [`DeviceArray::inner`] gives for `field`, under the name of its outermost level.
pub(crate) fn inner_field(field: &Field, position: usize) -> Field {
    let Some(item) = item(field.data_type()) else {
        let own = child_fields(field.data_type())[position].as_ref().clone();
        return own.with_name(field.name()).with_nullable(true);
    };
    let lists = with_item(field.data_type(), inner_field(item, position).into());
    Field::new(field.name(), lists, field.is_nullable())
}

impl DeviceArray {
    /// The field at `position` of the array's [structs](super::types::struct_fields), in the lists around
    /// them. It is null wherever its struct is.
    pub(crate) fn inner(&self, position: usize) -> Result<Self> {
        check_depth(self.field.data_type())?;
        let field = inner_field(&self.field, position);
        Ok(Self::new(field.into(), self.device, inner_node(&self.node, &self.field, position)?))
    }
}

fn inner_node(node: &Node, field: &Field, position: usize) -> Result<Node> {
    if let Some(item) = item(field.data_type()) {
        let children = vec![inner_node(&node.children[0], item, position)?];
        return Ok(Node { children, ..node.clone() });
    }
    let (own, values) = (child_fields(field.data_type())[position], node.field(position));
    let nulls = if own.data_type().is_null() { None } else { node.to_nulls()? };
    match own.data_type() {
        _ if nulls.as_ref().is_none_or(|it| it.null_count() == 0) => Ok(values),
        DataType::RunEndEncoded(..) | DataType::Union(..) => {
            Err(Error::unsupported(own, "it cannot take its struct's nulls; decode it first"))
        }
        _ => {
            let nulls = NullBuffer::union(nulls.as_ref(), values.to_nulls()?.as_ref());
            Ok(values.with_nulls(nulls.as_ref()))
        }
    }
}
