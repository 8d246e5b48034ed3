//! Fetching what a few rows of a column on a GPU consist of, and nothing else.
//!
//! The kernels tell only which row is faulty, or tells a shape. The host's own code then reads that row,
//! so both give the same shapes and the same errors.

use std::ops::Range;

use super::bytes::{Binary, Bytes};
use super::level::Slots;
use super::storage::{Encoding, Extents, LevelType, Link, Storage};
use crate::array::Node;
use crate::error::Result;
use crate::tensor::Options;

/// Past this many parts of a buffer, the rest are fetched as one, with the gaps between them.
const MOST_PARTS: usize = 64;

type Parts = Vec<Range<usize>>;

/// The array with [mirrors](Node::mirror_buffer) of what `rows` need, and with `values` of those too.
pub(super) fn of_rows(
    node: &Node,
    storage: &Storage,
    rows: Range<usize>,
    values: bool,
    options: &Options,
) -> Result<Node> {
    let (mut root, mut slots) = (node.clone(), Vec::from([rows]));
    let (mut node, excerpt) = (&mut root, Excerpt { options });
    for level in &storage.levels {
        slots = excerpt.parts_beside(node, level, slots)?;
        if let Some(tensors) = &level.tensors {
            node = node.child_mut(tensors.values);
        }
        if let Link::Bytes(binary, size) = level.link {
            excerpt.bytes(node, binary, size, &slots, values)?;
            return Ok(root);
        }
        slots = excerpt.lists(node, level.link, &slots)?;
        node = node.child_mut(0);
    }
    node.mirror_validity(&slots, options)?;
    match storage.encoding {
        Encoding::Plain(dtype) if values => excerpt.entries(node, 0, 8 * dtype.size(), &slots)?,
        Encoding::Bits if values => excerpt.entries(node, 0, 1, &slots)?,
        _ => {}
    }
    Ok(root)
}

struct Excerpt<'a> {
    options: &'a Options,
}

impl Excerpt<'_> {
    /// The entries of this many bits that `slots` have in one buffer.
    fn entries(
        &self,
        node: &mut Node,
        buffer: usize,
        bits: usize,
        slots: &[Range<usize>],
    ) -> Result<()> {
        let offset = node.offset();
        let bytes = |it: &Range<usize>| {
            (offset + it.start) * bits / 8..((offset + it.end) * bits).div_ceil(8)
        };
        node.mirror_buffer(buffer, slots.iter().map(bytes), self.options)
    }

    /// What a struct of tensors has beside its lists. Returns the slots of those lists.
    fn parts_beside(&self, node: &mut Node, level: &LevelType, slots: Parts) -> Result<Parts> {
        let Some(tensors) = &level.tensors else { return Ok(slots) };
        node.mirror_validity(&slots, self.options)?;
        let slots: Parts =
            slots.iter().map(|it| node.offset() + it.start..node.offset() + it.end).collect();
        let integers = |node: &mut Node, size: usize, slots: &Parts| {
            node.mirror_validity(slots, self.options)?;
            self.entries(node, 0, 8 * size, slots)
        };
        match tensors.extents {
            Extents::List(field, link, dtype) => {
                let extents = self.lists(node.child_mut(field), link, &slots)?;
                integers(node.child_mut(field).child_mut(0), dtype.size(), &extents)?;
            }
            Extents::Fields(fields) => {
                fields.iter().try_for_each(|&(field, dtype)| {
                    integers(node.child_mut(field), dtype.size(), &slots)
                })?;
            }
            Extents::Vector { .. } => unreachable!("no kernel reads sparse vectors"),
        }
        Ok(slots)
    }

    /// The validity and the offsets or keys of `slots`. Returns their children.
    fn lists(&self, node: &mut Node, link: Link, slots: &Parts) -> Result<Parts> {
        node.mirror_validity(slots, self.options)?;
        match link {
            Link::Fixed(size) => {
                let offset = node.offset();
                return Ok(slots
                    .iter()
                    .map(|it| (offset + it.start) * size..(offset + it.end) * size)
                    .collect());
            }
            Link::List(dtype) => self.entries(node, 0, 8 * dtype.size(), &with_end(slots))?,
            Link::Dictionary(dtype) => self.entries(node, 0, 8 * dtype.size(), slots)?,
            Link::ListView(dtype) => {
                (0..2).try_for_each(|it| self.entries(node, it, 8 * dtype.size(), slots))?
            }
            Link::RunEnd(_) | Link::Bytes(..) => unreachable!("these have no lists for a kernel"),
        }
        let (lists, len) = (Slots::new(link, node, 0), node.children()[0].len());
        Ok(merge(slots.iter().cloned().flatten().filter_map(|slot| lists.span(slot, len).ok())))
    }

    fn bytes(
        &self,
        node: &mut Node,
        binary: Binary,
        size: u32,
        slots: &Parts,
        values: bool,
    ) -> Result<()> {
        node.mirror_validity(slots, self.options)?;
        match binary {
            Binary::Fixed(_) => {}
            Binary::Offsets(dtype) => self.entries(node, 0, 8 * dtype.size(), &with_end(slots))?,
            Binary::Views => self.entries(node, 0, 128, slots)?,
        }
        if !values {
            return Ok(());
        }
        let rows = Bytes { node, binary, size };
        let mut found: Vec<_> =
            slots.iter().cloned().flatten().filter_map(|row| rows.find(row)).collect();
        found.retain(|(buffer, _)| *buffer < node.buffers().len());
        found.sort_unstable_by_key(|(buffer, _)| *buffer);
        found.chunk_by(|a, b| a.0 == b.0).try_for_each(|parts| {
            let bytes = merge(parts.iter().map(|(_, bytes)| bytes.clone()));
            node.mirror_buffer(parts[0].0, bytes.into_iter(), self.options)
        })
    }
}

/// The offsets of `slots`, of which there is one more.
fn with_end(slots: &Parts) -> Parts {
    slots.iter().map(|it| it.start..it.end + 1).collect()
}

/// At most [`MOST_PARTS`] ranges that cover these.
fn merge(ranges: impl Iterator<Item = Range<usize>>) -> Parts {
    let mut parts = Parts::new();
    for range in ranges.filter(|range| !range.is_empty()) {
        let is_full = parts.len() == MOST_PARTS;
        match parts.last_mut() {
            Some(last) if is_full || (last.start <= range.end && range.start <= last.end) => {
                *last = last.start.min(range.start)..last.end.max(range.end);
            }
            _ => parts.push(range),
        }
    }
    parts
}
