//! A tree of buffers to and from Arrow's own arrays.

use arrow_array::cast::AsArray;
use arrow_array::{Array, downcast_primitive_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;

use super::node::Node;
use super::region::Region;
use super::types::{child_types, offset_type, slots_per_row, stands_for};
use crate::error::{Error, Result};

impl Node {
    /// Describes an array of the column called `name`, without a copy. The nesting of its type has
    /// been checked.
    #[inline]
    pub(crate) fn from_array(name: &str, array: &dyn Array) -> Result<Self> {
        // `to_data` allocates for every level, which the usual columns are spared.
        let node = downcast_primitive_array!(
            array => Self::new(array.len(), [array.values().inner().clone().into()], Vec::new()),
            DataType::Boolean => {
                let bits = array.as_boolean().values();
                Self { offset: bits.offset(), ..Self::new(bits.len(), [bits.inner().clone().into()], Vec::new()) }
            }
            DataType::FixedSizeList(item, _) => {
                let values = array.as_fixed_size_list().values();
                check_child(name, item.data_type(), values.data_type())?;
                Self::new(array.len(), [], vec![Self::from_array(name, values)?])
            }
            _ => return Self::from_data(name, &array.to_data()),
        );
        Ok(node.with_nulls(array.nulls()))
    }

    /// `data` comes from `Array::to_data`, so only bits and runs have an offset.
    fn from_data(name: &str, data: &ArrayData) -> Result<Self> {
        let children = child_types(data.data_type()).into_iter().zip(data.child_data());
        let children = children.map(|(expected, child)| {
            check_child(name, expected, child.data_type())?;
            Self::from_data(name, child)
        });
        let buffers = data.buffers().iter().cloned().map(Region::from);
        let mut node = Self::new(data.len(), buffers, children.collect::<Result<_>>()?);
        node.offset = data.offset();
        if let Some(offsets) = offset_type(data.data_type()).filter(|_| node.buffers[0].is_empty())
        {
            node.buffers[0] = zero_offset(offsets.size()).into();
        }
        Ok(node.with_nulls(data.nulls()))
    }

    /// This node with a bitmap for each of its slots.
    #[inline]
    pub(crate) fn with_nulls(mut self, nulls: Option<&NullBuffer>) -> Self {
        if let Some(nulls) = nulls.filter(|nulls| nulls.null_count() > 0) {
            assert_eq!(nulls.len(), self.len);
            self.null_count = Some(nulls.null_count());
            self.validity = Some((nulls.buffer().clone().into(), nulls.offset()));
        }
        self
    }

    /// The bitmap as Arrow's, if the host can read it.
    pub(crate) fn to_nulls(&self) -> Result<Option<NullBuffer>> {
        let Some((bits, offset)) = self.validity.as_ref().filter(|_| self.may_have_nulls()) else {
            return Ok(None);
        };
        Ok(Some(NullBuffer::new(BooleanBuffer::new(bits.to_arrow()?, *offset, self.len))))
    }

    /// Checks what can be checked without reading every value, and aligns buffers that need it.
    /// `data_type` is the type that the node was made under.
    pub(crate) fn to_data(&self, data_type: &DataType) -> Result<ArrayData> {
        let data = self.to_unchecked_data(data_type)?;
        if !has_only_fixed_sizes(data_type) {
            data.validate()?;
        }
        Ok(data)
    }

    pub(super) fn to_unchecked_data(&self, data_type: &DataType) -> Result<ArrayData> {
        let mut buffers = self.buffers.iter().map(Region::to_arrow).collect::<Result<Vec<_>>>()?;
        // No type asks for more than 16, and Arrow's own check allocates.
        let misaligned = buffers.iter().any(|buffer| !buffer.as_ptr().addr().is_multiple_of(16));
        let mut offset = self.offset;
        let mut children = std::borrow::Cow::Borrowed(&self.children[..]);
        if let Some(slots) = slots_per_row(data_type) {
            // Arrow's typed arrays expect the children to carry this offset.
            let start = std::mem::take(&mut offset);
            if self.children.iter().any(|child| child.len != self.len * slots) {
                let used = start * slots..(start + self.len) * slots;
                children = self.children.iter().map(|child| child.slice(used.clone())).collect();
            }
            buffers.iter_mut().for_each(|type_ids| *type_ids = type_ids.slice(start));
        } else if let Some(offsets) = offset_type(data_type).filter(|_| self.len == 0) {
            // Producers leave anything in the one offset of an empty array.
            let zero = zero_offset(offsets.size());
            if self.buffers[0].may_change() || offset != 0 || buffers[0] != zero {
                (offset, buffers[0]) = (0, zero);
            }
        }
        let children = children.iter().zip(child_types(data_type));
        let children = children.map(|(child, data_type)| child.to_unchecked_data(data_type));
        let builder = ArrayData::builder(data_type.clone())
            .len(self.len)
            .offset(offset)
            .nulls(self.to_nulls()?)
            .buffers(buffers)
            .child_data(children.collect::<Result<_>>()?)
            .align_buffers(misaligned);
        // SAFETY: a node has one of four origins: a valid array of this type, each of whose children
        // `check_child` has compared with the type that it gets here; a tensor whose column was built
        // for this type; `Vec`s that `vecs` has validated for it; or an import whose caller vouched for its
        // data and that nothing writes it.
        // Slicing, trimming and moving keep what each offset and key refers to.
        Ok(unsafe { builder.skip_validation(true) }.build()?)
    }
}

/// A node takes its type from its parent, and Arrow lets a child contradict that: it does not check
/// a union's children, and `RecordBatch::with_schema` may relist a union's fields.
fn check_child(column: &str, expected: &DataType, found: &DataType) -> Result<()> {
    if stands_for(expected, found) {
        return Ok(());
    }
    let reason = format!(
        "its type says that a child is {expected}, and that child is {found}; give the field its array's own type"
    );
    Err(Error::MalformedColumn { column: column.into(), reason })
}

/// The offsets of an empty array.
pub(crate) fn zero_offset(width: usize) -> Buffer {
    Buffer::from_vec(vec![0_i64]).slice_with_length(0, width)
}

/// Whether every buffer's size follows from the lengths, so that an import has checked it all.
fn has_only_fixed_sizes(data_type: &DataType) -> bool {
    match data_type {
        DataType::Struct(fields) => {
            fields.iter().all(|field| has_only_fixed_sizes(field.data_type()))
        }
        DataType::FixedSizeList(child, _) => has_only_fixed_sizes(child.data_type()),
        _ => data_type.is_primitive(),
    }
}
