//! Taking the memory out of Arrow's arrays: all the `Vec`s that are asked for, or none.

use std::ops::Range;

use arrow_array::{Array, ArrayRef, RecordBatch, make_array};
use arrow_schema::{DataType, FieldRef, SchemaRef};

use super::node::Node;
use super::region::Region;
use super::types::check_depth;
use crate::error::{Error, Label, Rejected, Result, or_reject};
use crate::memory::DeviceBuffer;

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
pub(super) fn rebuild(schema: SchemaRef, arrays: Vec<ArrayRef>, rows: usize) -> RecordBatch {
    // SAFETY: the columns have the types and lengths that the batch's own had. Arrow's checks would refuse
    // some batches that it makes itself, such as one from `with_schema`.
    unsafe { RecordBatch::new_unchecked(schema, arrays, rows) }
}

pub(super) fn restore(node: &Node, data_type: &DataType) -> ArrayRef {
    make_array(node.to_unchecked_data(data_type).expect("the buffers came from Arrow"))
}
