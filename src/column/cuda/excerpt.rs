//! Fetching only the offsets, keys and values that a few rows of a column on a GPU use.
//!
//! A kernel reports only which row is faulty or has a new length. The host's own code then reads that row,
//! so both give the same shapes and the same errors.

use std::ops::Range;

use crate::array::Node;
use crate::column::input::{Chunk, ResolvedColumn};
use crate::column::schema::{Binary, ColumnLayout, Encoding, Extents, LevelType, Link};
use crate::column::walk::{Bytes, Slots};
use crate::error::Result;
use crate::tensor::Options;

/// Past this many parts of a buffer, the rest are fetched as one, with the gaps between them.
const MOST_PARTS: usize = 64;

type SlotRanges = Vec<Range<usize>>;

impl Chunk {
    /// A chunk of which the host can read `rows` alone, and their values only with `values`.
    pub(crate) fn excerpt(
        &self,
        rows: Range<usize>,
        values: bool,
        options: &Options,
    ) -> Result<Self> {
        Ok(self.with_excerpt(mirror_rows(self.node(), self.layout(), rows, values, options)?))
    }
}

impl ResolvedColumn {
    /// A column of which the host can read this row alone.
    pub(crate) fn excerpt(&self, row: usize, values: bool, options: &Options) -> Result<Self> {
        let (chunk, row) = self.place_of(row);
        self.with_chunks(|chunks| {
            chunks[chunk].excerpt(row..row + 1, values, options).map(|it| chunks[chunk] = it)
        })
    }
}

/// The array with [mirrors](Node::mirror_buffer) of the offsets, keys and bitmaps of `rows`.
fn mirror_rows(
    node: &Node,
    layout: &ColumnLayout,
    rows: Range<usize>,
    values: bool,
    options: &Options,
) -> Result<Node> {
    let (mut root, mut slots) = (node.clone(), Vec::from([rows]));
    let mut node = &mut root;
    for level in &layout.levels {
        slots = parts_beside(options, node, level, slots)?;
        if let Some(tensors) = &level.tensors {
            node = node.child_mut(tensors.values);
        }
        if let Link::Bytes(binary, size) = level.link {
            bytes(options, node, binary, size, &slots, values)?;
            return Ok(root);
        }
        slots = lists(options, node, level.link, &slots)?;
        node = node.child_mut(0);
    }
    node.mirror_validity(&slots, options)?;
    match layout.encoding {
        Encoding::Plain(dtype) if values => entries(options, node, 0, 8 * dtype.size(), &slots)?,
        Encoding::Bits if values => entries(options, node, 0, 1, &slots)?,
        _ => {}
    }
    Ok(root)
}

/// Mirrors the entries that `slots` have in one buffer, each of this many `bits`.
fn entries(
    options: &Options,
    node: &mut Node,
    buffer: usize,
    bits: usize,
    slots: &[Range<usize>],
) -> Result<()> {
    let offset = node.offset();
    let bytes =
        |it: &Range<usize>| (offset + it.start) * bits / 8..((offset + it.end) * bits).div_ceil(8);
    node.mirror_buffer(buffer, slots.iter().map(bytes), options)
}

/// Mirrors the bitmaps and shapes of a struct of tensors. Returns the slots of its lists of values.
fn parts_beside(
    options: &Options,
    node: &mut Node,
    level: &LevelType,
    slots: SlotRanges,
) -> Result<SlotRanges> {
    let Some(tensors) = &level.tensors else { return Ok(slots) };
    node.mirror_validity(&slots, options)?;
    let slots: SlotRanges =
        slots.iter().map(|it| node.offset() + it.start..node.offset() + it.end).collect();
    let integers = |node: &mut Node, size: usize, slots: &SlotRanges| {
        node.mirror_validity(slots, options)?;
        entries(options, node, 0, 8 * size, slots)
    };
    match tensors.extents {
        Extents::List(field, link, dtype) => {
            let extents = lists(options, node.child_mut(field), link, &slots)?;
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

/// Mirrors the validity and the offsets or keys of `slots`. Returns their child slots.
fn lists(options: &Options, node: &mut Node, link: Link, slots: &SlotRanges) -> Result<SlotRanges> {
    node.mirror_validity(slots, options)?;
    match link {
        Link::Fixed(size) => {
            let child = |slot| (node.offset() + slot) * size;
            return Ok(slots.iter().map(|it| child(it.start)..child(it.end)).collect());
        }
        Link::List(dtype) => entries(options, node, 0, 8 * dtype.size(), &with_end(slots))?,
        Link::Dictionary(dtype) => entries(options, node, 0, 8 * dtype.size(), slots)?,
        Link::ListView(dtype) => {
            (0..2).try_for_each(|it| entries(options, node, it, 8 * dtype.size(), slots))?
        }
        Link::RunEnd(_) | Link::Bytes(..) => unreachable!("these have no lists for a kernel"),
    }
    let (lists, len) = (Slots::new(link, node, 0), node.children()[0].len());
    Ok(merge(slots.iter().cloned().flatten().filter_map(|slot| lists.span(slot, len).ok())))
}

fn bytes(
    options: &Options,
    node: &mut Node,
    binary: Binary,
    size: u32,
    slots: &SlotRanges,
    values: bool,
) -> Result<()> {
    node.mirror_validity(slots, options)?;
    match binary {
        Binary::Fixed(_) => {}
        Binary::Offsets(dtype) => entries(options, node, 0, 8 * dtype.size(), &with_end(slots))?,
        Binary::Views => entries(options, node, 0, 128, slots)?,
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
        node.mirror_buffer(parts[0].0, bytes.into_iter(), options)
    })
}

/// The positions of the offsets of `slots`, which include one after each range's end.
fn with_end(slots: &SlotRanges) -> SlotRanges {
    slots.iter().map(|it| it.start..it.end + 1).collect()
}

/// At most [`MOST_PARTS`] ranges that cover these.
fn merge(ranges: impl Iterator<Item = Range<usize>>) -> SlotRanges {
    let mut parts = SlotRanges::new();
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
