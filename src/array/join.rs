//! Joining chunks into one array on the host.
//!
//! Arrow does the copying. It would validate and count a shared dictionary once for each chunk, so
//! such a dictionary is set aside and only its keys are joined.

use std::collections::HashMap;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, make_array, new_empty_array};
use arrow_buffer::Buffer;
use arrow_schema::{DataType, FieldRef};
use arrow_select::take::{TakeOptions, take};

use super::DeviceArray;
use super::node::Node;
use super::types::{child_types, native_dtype};
use crate::device::Device;
use crate::error::Result;
use crate::memory::vec_with_capacity;

impl DeviceArray {
    /// The chunks one after the other. A single one stays as it is.
    pub(crate) fn join(field: FieldRef, mut chunks: Vec<Self>) -> Result<Self> {
        super::types::check_readable(&field)?;
        chunks.iter().try_for_each(|chunk| chunk.check_field(&field))?;
        if chunks.len() == 1 {
            return Ok(chunks.remove(0));
        }
        let on_host = |chunk: Self| {
            let mut node = chunk.to_device(Device::Cpu)?.node;
            node.make_readable().map(|()| node)
        };
        let mut nodes = chunks.into_iter().map(on_host).collect::<Result<Vec<_>>>()?;
        let mut aside = Vec::new();
        let rest = set_aside(field.data_type(), nodes.iter_mut().collect(), &mut aside)?;
        let mut node = Node::from_array(field.name(), &concat(&rest, &nodes)?)?;
        put_back(field.data_type(), &mut node, &mut aside.into_iter());
        Ok(Self::new(field, Device::Cpu, node))
    }
}

fn concat(data_type: &DataType, nodes: &[Node]) -> Result<ArrayRef> {
    /// What a copy takes. A view type's data is shared and not copied.
    fn size(node: &Node, data_type: &DataType) -> usize {
        let copied = arrow_data::layout(data_type).buffers.len();
        let own = node.buffers.iter().take(copied).map(|buffer| buffer.len());
        let children = node.children.iter().zip(child_types(data_type));
        own.chain(children.map(|(child, data_type)| size(child, data_type))).sum()
    }
    let nodes = nodes.iter().map(|node| node.trimmed(data_type)).collect::<Result<Vec<_>>>()?;
    // Arrow aborts where it cannot allocate, so the room is tried first.
    let bytes = nodes.iter().map(|node| size(node, data_type)).fold(0, usize::saturating_add);
    std::hint::black_box(vec_with_capacity::<u8>(bytes)?);
    let arrays = nodes.iter().map(|node| node.validated(data_type).map(make_array));
    let arrays = arrays.collect::<Result<Vec<_>>>()?;
    match &arrays.iter().map(AsRef::as_ref).collect::<Vec<&dyn Array>>()[..] {
        [] => Ok(new_empty_array(data_type)),
        arrays => Ok(arrow_select::concat::concat(arrays)?),
    }
}

/// Turns each dictionary that several `nodes` share into its keys, and returns the type that is left.
/// `aside` gets an entry for each dictionary in the type: its values, if they were taken out.
fn set_aside(
    data_type: &DataType,
    mut nodes: Vec<&mut Node>,
    aside: &mut Vec<Option<Node>>,
) -> Result<DataType> {
    use DataType::*;
    if let Dictionary(keys, _) = data_type {
        let values = share_values(data_type, keys, &mut nodes)?;
        let rest = if values.is_some() { keys } else { data_type };
        aside.push(values);
        return Ok(rest.clone());
    }
    let mut child = |index: usize, field: &FieldRef| -> Result<FieldRef> {
        let children = nodes.iter_mut().map(|node| &mut node.children[index]).collect();
        let rest = set_aside(field.data_type(), children, aside)?;
        Ok(field.as_ref().clone().with_data_type(rest).into())
    };
    Ok(match data_type {
        List(item) => List(child(0, item)?),
        LargeList(item) => LargeList(child(0, item)?),
        ListView(item) => ListView(child(0, item)?),
        LargeListView(item) => LargeListView(child(0, item)?),
        FixedSizeList(item, size) => FixedSizeList(child(0, item)?, *size),
        Map(entries, sorted) => Map(child(0, entries)?, *sorted),
        RunEndEncoded(ends, values) => RunEndEncoded(ends.clone(), child(1, values)?),
        Struct(fields) => Struct(
            fields
                .iter()
                .enumerate()
                .map(|(index, field)| child(index, field))
                .collect::<Result<_>>()?,
        ),
        Union(fields, mode) => {
            let fields = fields.iter().enumerate();
            let fields = fields.map(|(index, (id, field))| Ok((id, child(index, field)?)));
            Union(fields.collect::<Result<_>>()?, *mode)
        }
        other => other.clone(),
    })
}

fn put_back(data_type: &DataType, node: &mut Node, aside: &mut impl Iterator<Item = Option<Node>>) {
    if matches!(data_type, DataType::Dictionary(..)) {
        return node.children.extend(aside.next().flatten());
    }
    let children = node.children.iter_mut().zip(child_types(data_type));
    children.for_each(|(child, data_type)| put_back(data_type, child, aside));
}

/// If some of the dictionaries share their values, makes all of them keys into the values returned.
fn share_values(
    dictionary: &DataType,
    key_type: &DataType,
    nodes: &mut [&mut Node],
) -> Result<Option<Node>> {
    fn identity(node: &Node, words: &mut Vec<usize>) {
        words.extend([node.len, node.offset]);
        words.extend(node.validity.iter().flat_map(|(bits, offset)| [bits.ptr().addr(), *offset]));
        words.extend(node.buffers.iter().map(|buffer| buffer.ptr().addr()));
        node.children.iter().for_each(|child| identity(child, words));
    }
    let (mut known, mut distinct, mut which) = (HashMap::new(), Vec::new(), Vec::new());
    for node in &*nodes {
        let mut words = Vec::new();
        identity(&node.children[0], &mut words);
        which.push(*known.entry(words).or_insert_with(|| {
            distinct.push(node.children[0].clone());
            distinct.len() - 1
        }));
    }
    if distinct.len() == nodes.len() {
        return Ok(None);
    }
    if distinct.len() == 1 {
        nodes.iter_mut().for_each(|node| node.children.clear());
        return Ok(distinct.pop());
    }
    // Arrow merges dictionaries that each have every key once, which tells what the keys become.
    let width = native_dtype(key_type).expect("keys are integers").size();
    let most =
        1 << (8 * width - usize::from(key_type.is_signed_integer())).min(usize::BITS as usize - 1);
    if distinct.iter().map(|values| values.len).sum::<usize>() > most {
        return Ok(None);
    }
    let (mut starts, mut every_key) = (vec![0], Vec::new());
    for values in distinct {
        let mut keys = vec_with_capacity(values.len.saturating_mul(width))?;
        keys.extend(
            (0..values.len as u64).flat_map(|key| key.to_le_bytes().into_iter().take(width)),
        );
        starts.push(starts[every_key.len()] + values.len);
        every_key.push(Node::new(values.len, [Buffer::from_vec::<u8>(keys).into()], vec![values]));
    }
    let merged = concat(dictionary, &every_key)?;
    let merged = merged.as_any_dictionary();
    for (node, which) in nodes.iter_mut().zip(which) {
        node.children.clear();
        let new_keys = merged.keys().slice(starts[which], starts[which + 1] - starts[which]);
        let old_keys = make_array(node.validated(key_type)?);
        let keys = take(&new_keys, &old_keys, Some(TakeOptions { check_bounds: true }))?;
        **node = Node::from_array("", &keys)?;
    }
    Node::from_array("", merged.values()).map(Some)
}
