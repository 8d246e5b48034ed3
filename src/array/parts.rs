//! An array from the numbers and buffers that another process has sent.

use arrow_data::{BufferSpec, layout};
use arrow_schema::DataType;

use super::node::Node;
use super::region::Region;
use super::types::{child_types, offset_type, slots_per_row};
use crate::error::{Error, Result};

impl Node {
    /// A node whose sizes are checked against its type, for children that have their own types. What its
    /// buffers hold is not checked, so it has to go through `DeviceArray::join`.
    pub(crate) fn from_parts(
        data_type: &DataType,
        len: usize,
        offset: usize,
        validity: Option<(Region, usize)>,
        buffers: Vec<Region>,
        children: Vec<Self>,
    ) -> Result<Self> {
        let check = |holds: bool, otherwise: &str| match holds {
            true => Ok(()),
            false => Err(Error::descriptor(format!("an array of {data_type} has {otherwise}"))),
        };
        let fits = |needed: Option<usize>, room| len == 0 || needed.is_some_and(|it| it <= room);
        let (spec, offset) = (layout(data_type), if len == 0 { 0 } else { offset });
        let end = len.checked_add(offset).filter(|&end| isize::try_from(end).is_ok());
        check(end.is_some(), "too many rows")?;

        let has_all = match spec.variadic {
            true => buffers.len() >= spec.buffers.len(),
            false => buffers.len() == spec.buffers.len(),
        };
        check(has_all && (spec.can_contain_null_mask || validity.is_none()), "other buffers")?;
        let extra = usize::from(offset_type(data_type).is_some());
        for (kind, buffer) in spec.buffers.iter().zip(&buffers) {
            let needed = end.and_then(|end| match kind {
                BufferSpec::FixedWidth { byte_width, .. } => (end + extra).checked_mul(*byte_width),
                BufferSpec::BitMap => Some(end.div_ceil(8)),
                BufferSpec::VariableWidth | BufferSpec::AlwaysNull => Some(0),
            });
            check(fits(needed, buffer.len()), "a buffer that is too short")?;
        }
        let validity = validity.filter(|_| len > 0);
        if let Some((bits, first)) = &validity {
            let needed = first.checked_add(len).map(|end| end.div_ceil(8));
            check(fits(needed, bits.len()), "a bitmap that is too short")?;
        }

        check(children.len() == child_types(data_type).len(), "other children")?;
        if let Some(slots) = slots_per_row(data_type) {
            let needed = end.and_then(|end| end.checked_mul(slots));
            check(children.iter().all(|it| fits(needed, it.len)), "a child that is too short")?;
        }
        let null_count = validity.is_none().then_some(0);
        let mut node = Self { offset, null_count, validity, ..Self::new(len, buffers, children) };
        if let Some(offsets) = offset_type(data_type).filter(|_| len == 0) {
            node.buffers[0] = super::zero_offset(offsets.size()).into();
        }
        Ok(node)
    }
}
