//! Giving a finished array's memory to Arrow itself, or lending it from a pool.

use arrow_array::{Array, ArrayRef, RecordBatch};
use arrow_buffer::Buffer;
use arrow_data::{BufferSpec, layout};
use arrow_schema::DataType;

use super::detach::{rebuild, restore};
use super::node::Node;
use super::region::Region;
use super::types::child_types;
use crate::memory::VecPool;

/// Who owns the memory of an array that this crate has made.
#[derive(Clone, Debug, Default)]
pub(crate) enum Handover {
    /// Its first owner, who can be found again.
    #[default]
    Tracked,
    Native,
    Lent(VecPool),
}

impl Handover {
    /// The array with its buffers handed over. Whatever it was made from has to be dropped first.
    #[inline]
    pub(crate) fn apply(&self, array: ArrayRef) -> ArrayRef {
        if let Self::Tracked = self {
            return array;
        }
        let Ok(mut node) = Node::from_array("", &array) else { return array };
        let data_type = array.data_type().clone();
        drop(array);
        self.visit(&mut node, &data_type);
        restore(&node, &data_type)
    }

    pub(crate) fn apply_to_batch(&self, batch: RecordBatch) -> RecordBatch {
        if let Self::Tracked = self {
            return batch;
        }
        let (schema, arrays, rows) = batch.into_parts();
        rebuild(schema, arrays.into_iter().map(|array| self.apply(array)).collect(), rows)
    }

    fn visit(&self, node: &mut Node, data_type: &DataType) {
        node.validity.iter_mut().for_each(|(bits, _)| self.hand_over(bits, 1));
        for (region, spec) in node.buffers.iter_mut().zip(layout(data_type).buffers) {
            let align =
                if let BufferSpec::FixedWidth { alignment, .. } = spec { alignment } else { 1 };
            self.hand_over(region, align);
        }
        let children = node.children.iter_mut().zip(child_types(data_type));
        children.for_each(|(child, data_type)| self.visit(child, data_type));
    }

    fn hand_over(&self, region: &mut Region, align: usize) {
        match self {
            Self::Tracked => {}
            Self::Lent(pool) => pool.adopt(region.owner_mut()),
            Self::Native => {
                let buffer = std::mem::replace(region, Buffer::default().into()).to_buffer();
                // Without memory for a copy, the buffer stays as it is, and so does the caller's data.
                *region = buffer
                    .into_native(align)
                    .map_or_else(|it| it.into_inner().into(), Region::from);
            }
        }
    }
}
