//! The levels whose slots are structs: a list of values, and beside it a shape or sparse indices.

use super::{Level, Slots};
use crate::array::Node;
use crate::column::fault::{Outcome, malformed};
use crate::column::schema::Extents;
use crate::dtype::DType;
use crate::layout::{Axes, check_rank};

/// A vector of `len` numbers that are zero but for a few.
#[derive(Clone, Copy)]
pub(crate) struct Sparse<'a> {
    pub(crate) len: usize,
    /// The indices' array, and the first of them there.
    indices: (&'a Node, usize),
    /// The first value's slot on the level below, and the number of values.
    values: (usize, usize),
}

impl Sparse<'_> {
    /// Visits each index, once it has been checked, with its value's slot.
    pub(crate) fn for_each(self, mut visit: impl FnMut(usize, usize) -> Outcome) -> Outcome {
        let ((node, first), (slot, count), mut least) = (self.indices, self.values, 0);
        let (indices, nulls) = (node.integers(0, DType::I32), node.nulls());
        (0..count).try_for_each(|entry| {
            let index = indices.get(first + entry).filter(|_| nulls.is_none_or(|it| !it.is_null(first + entry)));
            let Some(index) = index.filter(|index| (least..self.len).contains(index)) else {
                return malformed(format!("a sparse vector's indices have to rise from 0 and stay below its size of {}", self.len), 0);
            };
            least = index + 1;
            visit(index, slot + entry)
        })
    }
}

impl<'a> Level<'a> {
    /// A tensor without its values or its shape counts as null.
    pub(crate) fn lacks_a_part(&self, slot: usize) -> bool {
        let Some(tensors) = &self.kind.tensors else { return false };
        let is_null = |field: usize| {
            let nulls = self.node.children()[field].nulls();
            nulls.is_some_and(|nulls| nulls.is_null(self.node.offset() + slot))
        };
        is_null(tensors.values)
            || match tensors.extents {
                Extents::List(field, ..) => is_null(field),
                Extents::Fields(fields) => fields.iter().any(|&(field, _)| is_null(field)),
                Extents::Vector { kind, .. } => is_null(kind),
            }
    }

    /// The integer that one of a struct's fields has for a slot, unless it is null or negative.
    fn integer(&self, field: usize, dtype: DType, slot: usize) -> Option<usize> {
        let (node, slot) = (&self.node.children()[field], self.node.offset() + slot);
        node.integers(0, dtype)
            .get(slot)
            .filter(|_| node.nulls().is_none_or(|nulls| !nulls.is_null(slot)))
    }

    /// A slot of Spark's vectors, if it is sparse.
    #[inline]
    pub(crate) fn sparse(&self, slot: usize) -> Outcome<Option<Sparse<'a>>> {
        let Some(&Extents::Vector { kind, size, indices: (field, link) }) =
            self.kind.tensors.as_ref().map(|it| &it.extents)
        else {
            return Ok(None);
        };
        let (values, lists) = (self.span(slot)?, &self.node.children()[field]);
        let len = match (self.integer(kind, DType::I8, slot), self.integer(size, DType::I32, slot))
        {
            (Some(1), size) if size.is_none_or(|size| size == values.len()) => return Ok(None),
            (Some(0), Some(len)) => len,
            _ => {
                return malformed(
                    "a vector has to be of type 1 with all its values, or of type 0 with a size",
                    slot,
                );
            }
        };
        let (node, skip) = (&lists.children()[0], self.node.offset());
        let is_null = lists.nulls().is_some_and(|nulls| nulls.is_null(skip + slot));
        let indices =
            if is_null { 0..0 } else { Slots::new(link, lists, skip).span(slot, node.len())? };
        let (count, found) = (values.len(), indices.len());
        if found != count {
            return malformed(
                format!("a sparse vector has {found} indices for {count} values"),
                slot,
            );
        }
        Ok(Some(Sparse { len, indices: (node, indices.start), values: (values.start, count) }))
    }

    /// The shape that the data gives a slot, if the type stores one.
    pub(crate) fn stored_shape(&self, slot: usize) -> Outcome<Option<Axes<usize>>> {
        let Some(tensors) = &self.kind.tensors else { return Ok(None) };
        let (fields, skip) = (self.node.children(), self.node.offset());
        let shape: Option<Axes<usize>> = match tensors.extents {
            Extents::Vector { .. } => return Ok(None),
            Extents::Fields(fields) => {
                fields.iter().map(|&(field, dtype)| self.integer(field, dtype, slot)).collect()
            }
            Extents::List(field, link, dtype) => {
                let extents = &fields[field].children()[0];
                let span = Slots::new(link, &fields[field], skip).span(slot, extents.len())?;
                check_rank(span.len())?;
                let is_null = |index| extents.nulls().is_some_and(|nulls| nulls.is_null(index));
                span.map(|index| extents.integers(0, dtype).get(index).filter(|_| !is_null(index)))
                    .collect()
            }
        };
        let Some(shape) = shape else {
            return malformed("a tensor's shape has a null or negative length", slot);
        };
        Ok(Some(shape))
    }
}
