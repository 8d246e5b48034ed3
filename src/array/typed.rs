//! Reading one row of an array of any type, with a check of each offset.

use std::ops::Range;

use arrow_schema::{DataType, UnionMode};

use super::DeviceArray;
use super::node::Node;
use super::region::Region;
use super::trim::{outside, within};
use super::types::{
    child_types, fixed_width, native_dtype, offset_type, structure_buffers, view_type,
};
use crate::dtype::DType;
use crate::error::Result;

/// An array that the host can read, with its type.
#[derive(Clone, Copy)]
pub(crate) struct TypedNode<'a> {
    pub(super) node: &'a Node,
    pub(super) data_type: &'a DataType,
}

impl<'a> From<&'a DeviceArray> for TypedNode<'a> {
    fn from(array: &'a DeviceArray) -> Self {
        Self { node: &array.node, data_type: array.field.data_type() }
    }
}

impl<'a> TypedNode<'a> {
    pub(super) fn child(self, index: usize) -> Self {
        let data_type = match self.data_type {
            // A struct may have too many fields to list them for each.
            DataType::Struct(fields) => fields[index].data_type(),
            data_type => child_types(data_type)[index],
        };
        Self { node: &self.node.children[index], data_type }
    }

    /// A struct's field by its name. A map's key and value go by position, whatever they are called.
    pub(super) fn field(self, usual: usize, name: &str) -> Self {
        let DataType::Struct(fields) = self.data_type else { unreachable!("it is a struct") };
        let named = (fields[usual].name() != name).then(|| fields.find(name)).flatten();
        self.child(named.map_or(usual, |(index, _)| index))
    }

    /// The buffer that holds one row of strings or binary values, and the row's bytes there.
    #[inline]
    pub(super) fn bytes(self, row: usize) -> Result<(&'a Region, Range<usize>)> {
        let place = match offset_type(self.data_type) {
            Some(dtype) => Some(1).zip(self.node.integers(0, dtype).between(row)),
            None => self.node.view(row),
        };
        let (buffer, bytes) = place.ok_or_else(outside)?;
        let region = self.node.buffers.get(buffer).ok_or_else(outside)?;
        Ok((region, within(&bytes, region.len())?))
    }

    /// The bytes of a string, a binary value or a number that is not null.
    pub(super) fn value(self, row: usize) -> Option<&'a [u8]> {
        let Self { node, data_type } = self;
        match fixed_width(data_type) {
            _ if node.nulls().is_some_and(|it| it.is_null(row)) || !node.children.is_empty() => {
                None
            }
            Some(width) => Some(&node.buffers[0].bytes()[(node.offset + row) * width..][..width]),
            None if structure_buffers(data_type) == 0 => None,
            None => self.bytes(row).ok().map(|(region, bytes)| &region.bytes()[bytes]),
        }
    }

    /// The key of one row of a dictionary.
    #[inline]
    pub(super) fn key(self, row: usize) -> Result<usize> {
        let DataType::Dictionary(keys, _) = self.data_type else {
            unreachable!("it is a dictionary")
        };
        let key = native_dtype(keys).and_then(|dtype| self.node.integers(0, dtype).get(row));
        key.filter(|&key| key < self.node.children[0].len).ok_or_else(outside)
    }

    /// The items of one row of any kind of list.
    pub(super) fn slots(self, row: usize) -> Result<Range<usize>> {
        let Self { node, data_type } = self;
        let slots = match (data_type, view_type(data_type)) {
            (&DataType::FixedSizeList(_, size), _) => {
                Some((node.offset + row) * size as usize..(node.offset + row + 1) * size as usize)
            }
            (_, Some(dtype)) => {
                let view = node.integers(0, dtype).get(row).zip(node.integers(1, dtype).get(row));
                view.map(|(start, size)| start..start.saturating_add(size))
            }
            _ => offset_type(data_type).and_then(|dtype| node.integers(0, dtype).between(row)),
        };
        within(&slots.ok_or_else(outside)?, node.children[0].len)
    }

    /// The child that one row of a union is in, and its slot there. `None` if there is no such slot.
    pub(super) fn union_slot(self, row: usize) -> Option<(usize, usize)> {
        let DataType::Union(fields, mode) = self.data_type else { return None };
        let id = self.node.integers(0, DType::I8).get(row)?;
        let child = fields.iter().position(|(own, _)| own as usize == id)?;
        let slot = match mode {
            UnionMode::Sparse => self.node.offset + row,
            UnionMode::Dense => self.node.integers(1, DType::I32).get(row)?,
        };
        (slot < self.node.children[child].len).then_some((child, slot))
    }

    /// Whether two arrays have their values in the same memory, and are equal in their other buffers.
    pub(super) fn is_same(self, other: TypedNode<'_>) -> bool {
        let (a, b, count) = (self.node, other.node, structure_buffers(self.data_type));
        let is_same = |(index, (a, b)): (usize, (&Region, &Region))| {
            (a.ptr(), a.len()) == (b.ptr(), b.len()) || (index < count && a.bytes() == b.bytes())
        };
        self.data_type == other.data_type
            && (a.len, a.offset, a.buffers.len()) == (b.len, b.offset, b.buffers.len())
            && a.buffers.iter().zip(&b.buffers).enumerate().rev().all(is_same)
            && a.nulls() == b.nulls()
            && (0..a.children.len()).all(|index| self.child(index).is_same(other.child(index)))
    }

    /// The address of the innermost values, which arrays that [are the same](Self::is_same) share.
    pub(super) fn address(self) -> Option<usize> {
        let innermost =
            std::iter::successors(Some(self.node), |node| node.children.last()).last()?;
        innermost.buffers.last().map(|region| region.ptr().addr() + innermost.offset)
    }
}
