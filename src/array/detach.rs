//! Taking the memory out of Arrow's arrays: as `Vec`s for the caller, for Arrow itself, or for a pool.

use std::ops::Range;

use arrow_array::{Array, ArrayRef, RecordBatch, make_array};
use arrow_buffer::Buffer;
use arrow_data::{BufferSpec, layout};
use arrow_schema::{DataType, FieldRef, SchemaRef};

use super::node::Node;
use super::region::Region;
use super::types::{check_depth, child_types};
use crate::error::{Error, Label, Rejected, Result, or_reject};
use crate::memory::{DeviceBuffer, VecPool};

/// [`DeviceBuffer::prepare_vec`] for one type.
pub(crate) type Prepare = fn(&mut DeviceBuffer, Range<usize>, bool) -> Result<DeviceBuffer>;

/// Some bytes of one buffer, which are to become a `Vec`.
pub(crate) struct Claim {
    /// Which buffer is meant. It is only compared.
    pub(crate) region: *const Region,
    pub(crate) bytes: Range<usize>,
    pub(crate) prepare: Prepare,
    pub(crate) may_copy: bool,
    /// For a message: the column, and what the buffer holds.
    pub(crate) column: String,
    pub(crate) role: &'static str,
}

/// Ends the arrays, and gives a [prepared](DeviceBuffer::into_prepared_vec) buffer for each claim that
/// `plan` makes, or else the arrays again. Claims come in the order of [`Node::try_for_each_buffer`].
fn detach(
    fields: &[FieldRef],
    arrays: Vec<ArrayRef>,
    plan: impl FnOnce(&[ArrayRef], &[Node]) -> Result<Vec<Claim>>,
) -> Result<Vec<DeviceBuffer>, Rejected<Vec<ArrayRef>>> {
    let describe = |(index, array): (usize, &ArrayRef)| {
        check_depth(array.data_type())?;
        Node::from_array(fields.get(index).map_or("", |field| field.name()), array)
    };
    let nodes: Result<Vec<_>> = arrays.iter().enumerate().map(describe).collect();
    let mut nodes = or_reject!(nodes, arrays);
    let claims = or_reject!(plan(&arrays, &nodes), arrays);
    let types: Vec<_> = arrays.into_iter().map(|array| array.data_type().clone()).collect();
    let mut for_each_buffer = |visit: &mut dyn FnMut(&mut Region) -> Result<()>| {
        nodes.iter_mut().try_for_each(|node| node.try_for_each_buffer(visit))
    };
    // An array of the C interface holds all its buffers, so each finds its owner before any is counted.
    _ = for_each_buffer(&mut |region| Ok(_ = region.owner_mut()));
    let mut buffers = Vec::with_capacity(claims.len());
    let outcome = for_each_buffer(&mut |region| {
        if let Some(claim) = claims.get(buffers.len()).filter(|it| std::ptr::eq(it.region, region))
        {
            buffers.push((claim.prepare)(region.owner_mut(), claim.bytes.clone(), claim.may_copy)?);
        }
        Ok(())
    });
    let Err(error) = outcome else { return Ok(buffers) };
    let Claim { column, role, may_copy, .. } = &claims[buffers.len()];
    let advice = if *may_copy || matches!(error, Error::InvalidValue { .. }) {
        ""
    } else {
        ", which `vecs::from_batch_or_copy` and `from_array_or_copy` would copy"
    };
    let arrays = nodes.iter().zip(&types).map(|(node, data_type)| restore(node, data_type));
    Err(error
        .reject(arrays.collect())
        .within(format!("{} cannot give back its {role}{advice}", Label(column))))
}

/// [`detach`] for one array.
pub(crate) fn detach_array(
    array: ArrayRef,
    plan: impl FnOnce(&ArrayRef, &Node) -> Result<Vec<Claim>>,
) -> Result<Vec<DeviceBuffer>, Rejected<ArrayRef>> {
    let buffers = detach(&[], vec![array], |arrays, nodes| plan(&arrays[0], &nodes[0]));
    buffers.map_err(|rejected| rejected.map(|mut arrays| arrays.remove(0)))
}

/// [`detach`] for the columns of a batch.
pub(crate) fn detach_batch(
    batch: RecordBatch,
    plan: impl FnOnce(&[ArrayRef], &[Node]) -> Result<Vec<Claim>>,
) -> Result<Vec<DeviceBuffer>, Rejected<RecordBatch>> {
    let (schema, arrays, rows) = batch.into_parts();
    detach(schema.fields(), arrays, plan)
        .map_err(|rejected| rejected.map(|arrays| rebuild(schema, arrays, rows)))
}

/// A batch again, with each column replaced by an equal one.
fn rebuild(schema: SchemaRef, arrays: Vec<ArrayRef>, rows: usize) -> RecordBatch {
    // SAFETY: the columns have the types and lengths that the batch's own had. Arrow's checks would refuse
    // some batches that it makes itself, such as one from `with_schema`.
    unsafe { RecordBatch::new_unchecked(schema, arrays, rows) }
}

fn restore(node: &Node, data_type: &DataType) -> ArrayRef {
    make_array(node.to_unchecked_data(data_type).expect("the buffers came from Arrow"))
}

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
