//! Describing a column to the kernels, in the structs of `levels.cu`.
//!
//! A kernel checks each offset and key that it reads, and trusts the sizes that follow from an array's
//! length. So each of those is asserted here, and a kernel that reads a described column's own rows
//! stays inside its buffers.

use std::ops::Range;

use crate::array::{Node, Region};
use crate::column::input::Chunk;
use crate::column::schema::{Binary, ColumnLayout, Encoding, Extents, LevelType, Link};
use crate::column::walk::Place;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::cast::ElementBytes;
use crate::kernel::cuda::NONE;
use crate::kernel::cuda::arguments::{
    GpuBitmap, GpuBuffer, GpuCast, GpuChunk, GpuColumn, GpuExtents, GpuIntegers, GpuKind, GpuLevel,
    GpuLink, GpuLinkKind, GpuNulls, GpuNumber, GpuShape, GpuShapeKind,
};
use crate::layout::Axes;
use crate::memory::cuda::Launch;
use crate::tensor::Options;

/// How a column is read.
#[derive(Clone)]
pub(super) struct Reading {
    /// A row's stored axes, of which the ragged ones count as 1. A list whose length is unknown is a
    /// fault, so that a kernel finds the first.
    pub(super) dims: Axes<Option<usize>>,
    pub(super) ragged_axes: usize,
    /// What becomes of a null row, and of a null inside one.
    pub(super) nulls: [GpuNulls; 2],
    pub(super) yields: Yield,
}

#[derive(Clone, PartialEq)]
pub(super) enum Yield {
    /// The values, cast to this type, with these bytes in place of a null.
    Values(DType, ElementBytes),
    /// A byte of 1 for each value, and of 0 for each null.
    Validity,
    /// A byte of 1 for each valid row, and of 0 for each null row.
    RowValidity,
}

/// A column in a launch's table.
pub(super) struct Described {
    pub(super) column: GpuColumn,
    pub(super) can_fail: bool,
    /// Whether every level of every chunk has nothing to check.
    pub(super) is_dense: bool,
    /// Whether a row has anything to check below its outermost list.
    pub(super) is_deep: bool,
    /// The most cells that a row, or else an item of a ragged one, has.
    pub(super) cells: usize,
    /// How many elements one thread should handle.
    pub(super) share: usize,
}

impl Reading {
    /// The bytes of one element of the result.
    pub(super) fn size(&self) -> usize {
        if let Yield::Values(dtype, _) = self.yields { dtype.size() } else { 1 }
    }

    /// The elements of a row, or of an item of a ragged one.
    pub(super) fn width(&self) -> usize {
        if self.yields == Yield::RowValidity { 1 } else { product(&self.dims) }
    }

    pub(super) fn describe(
        &self,
        launch: &mut Launch,
        chunks: &[Chunk],
        options: &Options,
    ) -> Result<Described> {
        let mut all = self.without_chunks();
        all.column.count = chunks.len() as u64;
        let (mut twins, mut starts) = (Vec::with_capacity(chunks.len()), vec![0]);
        for chunk in chunks {
            let node = chunk.node_on(launch.device(), options)?;
            let (own, levels) = self.chunk(launch, &node, chunk.layout(), &mut all);
            twins.push(GpuChunk { levels: launch.push(&levels), ..own });
            starts.push(starts[starts.len() - 1] + chunk.len() as u64);
        }
        (all.column.chunks, all.column.starts) = (launch.push(&twins), launch.push(&starts));
        Ok(all)
    }

    fn without_chunks(&self) -> Described {
        let column = GpuColumn { width: self.width() as u64, ..Default::default() };
        Described { column, can_fail: false, is_dense: true, is_deep: false, cells: 1, share: 64 }
    }

    /// A chunk on the launch's device with its levels, which stay out of the table, and whether reading it can fail.
    pub(super) fn describe_alone(
        &self,
        launch: &mut Launch,
        chunk: &Chunk,
    ) -> (GpuChunk, Vec<GpuLevel>, bool) {
        let mut all = self.without_chunks();
        let (own, levels) = self.chunk(launch, chunk.original(), chunk.layout(), &mut all);
        (own, levels, all.can_fail)
    }

    fn chunk(
        &self,
        launch: &mut Launch,
        root: &Node,
        layout: &ColumnLayout,
        all: &mut Described,
    ) -> (GpuChunk, Vec<GpuLevel>) {
        let (mut chunk, mut levels) = (GpuChunk::default(), Vec::new());
        let (mut node, mut axis, mut reaches_values) = (root, 0, true);
        for kind in &layout.levels {
            let (nulls, dims) =
                (self.nulls_at(axis), self.dims.get(kind.axes.clone()).unwrap_or_default());
            // Each bitmap of a tensor's parts is a level of its own.
            let mut bitmaps = part_bitmaps(launch, node, kind);
            let valid = bitmaps.pop().unwrap_or_default();
            levels
                .extend(bitmaps.into_iter().map(|valid| passage(valid, nulls, GpuLinkKind::Fixed)));
            let is_row_end = self.yields == Yield::RowValidity && !kind.axes.is_empty();
            if is_row_end || dims.contains(&None) {
                let link = if is_row_end { GpuLinkKind::Fixed } else { GpuLinkKind::Refused };
                levels.push(passage(valid, nulls, link));
                (reaches_values, all.is_deep) = (false, all.is_deep || axis > 0);
                break;
            }
            let lists = kind.tensors.as_ref().map_or(node, |it| &node.children()[it.values]);
            let skip = if kind.tensors.is_some() { node.offset() } else { 0 };
            let link = link(launch, lists, kind.link, skip..skip + node.len());
            let mut level = GpuLevel {
                link,
                size: product(dims) as u64,
                ..passage(valid, nulls, GpuLinkKind::Fixed)
            };
            if axis < self.ragged_axes && !kind.axes.is_empty() {
                let declared = &layout.dims[kind.axes.clone()];
                (chunk.lists, chunk.per_item, level.size) = (levels.len() as u64, level.size, NONE);
                if kind.tensors.is_some() || declared != [None] {
                    level.shape = shape(launch, node, kind, declared);
                }
            } else if kind.tensors.is_some() {
                level.shape = shape(launch, node, kind, dims);
            }
            all.is_deep |= axis > 0 && !is_dense(&level);
            levels.push(level);
            (node, axis) = (lists.children().last().unwrap_or(lists), kind.axes.end);
        }

        // A mask reads no value, but the check of a view needs a stored value's size to find its address.
        let one = GpuNumber::new(GpuKind::One, layout.encoding.dtype().size());
        chunk.cast = GpuCast { from: one, to: GpuNumber::of(DType::Bool), is_pair: 0 };
        let mut cells = 1;
        if reaches_values && layout.encoding == Encoding::Null {
            if axis < self.ragged_axes {
                (chunk.lists, chunk.per_item) = (levels.len() as u64, 1);
            }
            levels.push(passage(GpuBitmap::default(), self.nulls_at(axis), GpuLinkKind::Nothing));
            all.is_deep |= axis > 0;
        } else if reaches_values {
            values(launch, Place::new(root, layout), &mut chunk);
            chunk.nulls = self.nulls_at(axis) as u64;
        }
        // A chunk that holds only nulls may lack some of the column's axes.
        if reaches_values && self.yields != Yield::RowValidity {
            cells = product(self.dims.get(axis..).unwrap_or_default()).max(1) as u64;
        }
        if let Yield::Values(dtype, ref fill) = self.yields {
            let from =
                if layout.encoding == Encoding::Null { dtype } else { layout.encoding.dtype() };
            chunk.cast = GpuCast::new(from, dtype).expect("the size suits the kernels");
            for (word, number) in
                chunk.fill.iter_mut().zip(fill.chunks(chunk.cast.to.size as usize))
            {
                bytemuck::bytes_of_mut(word)[..number.len()].copy_from_slice(number);
            }
            if layout.encoding == Encoding::Bits {
                chunk.cast.from.kind = GpuKind::Bit as u32;
            }
        }
        for level in levels.iter_mut().rev() {
            let size = if level.size == NONE { chunk.per_item } else { level.size };
            (level.child_cells, level.is_dense) = (cells, is_dense(level).into());
            cells = cells.saturating_mul(size).max(1);
            level.cells = cells;
            all.is_dense &= is_dense(level);
            all.can_fail |= can_fail(level);
        }
        let checks_values = chunk.cast.can_fail()
            || (chunk.valid.address != 0 && chunk.nulls == GpuNulls::Faulty as u64);
        (all.can_fail, all.is_deep) = (all.can_fail || checks_values, all.is_deep || checks_values);
        all.share = all.share.min(chunk.cast.thread_share(chunk.valid.address == 0));
        all.cells = all.cells.max(usize::try_from(cells).unwrap_or(usize::MAX));
        (GpuChunk { depth: levels.len() as u64, cells, ..chunk }, levels)
    }

    fn nulls_at(&self, axis: usize) -> GpuNulls {
        self.nulls[axis.min(1)]
    }
}

/// Says where a chunk's values and their validity are.
fn values(launch: &mut Launch, rows: Place<'_>, chunk: &mut GpuChunk) {
    let (leaf, size) = (rows.leaf(), rows.leaf().encoding.dtype().size());
    let (node, end) = (leaf.node, leaf.node.offset() + leaf.node.len());
    match (leaf.bytes, leaf.encoding) {
        (Some((Binary::Fixed(width), _)), _) => {
            chunk.values = read(launch, &node.buffers()[0], end * width as usize)
        }
        // The level of a binary type finds each row's address itself.
        (Some(_), _) => {}
        (None, Encoding::Bits) => {
            (chunk.values, chunk.bit) =
                (read(launch, &node.buffers()[0], end.div_ceil(8)), node.offset() as u64);
        }
        (None, _) => {
            chunk.values =
                read(launch, &node.buffers()[0], end * size) + (node.offset() * size) as u64
        }
    }
    if !leaf.is_bytes() {
        chunk.valid = bitmap(launch, node, 0);
    }
}

/// The number of elements, where unknown lengths count as 1.
fn product(dims: &[Option<usize>]) -> usize {
    dims.iter().flatten().fold(1, |product, &dim| dim.saturating_mul(product))
}

/// A level that only applies a bitmap: slot `i` leads to child `i`, unless `kind` has no children.
fn passage(valid: GpuBitmap, nulls: GpuNulls, kind: GpuLinkKind) -> GpuLevel {
    let link = GpuLink { kind: kind as u64, size: 1, ..Default::default() };
    GpuLevel { valid, nulls: nulls as u64, size: 1, link, ..Default::default() }
}

fn has_fixed_size(level: &GpuLevel) -> bool {
    level.link.kind == GpuLinkKind::Fixed as u64
        && level.link.size == level.size
        && level.shape == 0
}

fn is_dense(level: &GpuLevel) -> bool {
    has_fixed_size(level) && level.valid.address == 0
}

fn can_fail(level: &GpuLevel) -> bool {
    let is_nothing = level.link.kind == GpuLinkKind::Nothing as u64;
    let has_nulls = is_nothing || level.valid.address != 0;
    (has_nulls && level.nulls == GpuNulls::Faulty as u64) || !(is_nothing || has_fixed_size(level))
}

/// The address of a buffer that has to have this many bytes.
fn read(launch: &mut Launch, region: &Region, bytes: usize) -> u64 {
    assert!(region.len() >= bytes);
    if region.is_empty() { 0 } else { launch.read(&region.to_buffer()) }
}

/// The validity of the slots after the first `skip`.
fn bitmap(launch: &mut Launch, node: &Node, skip: usize) -> GpuBitmap {
    node.validity().map_or_else(GpuBitmap::default, |(bits, offset)| GpuBitmap {
        address: read(launch, bits, (offset + node.len()).div_ceil(8)),
        offset: (offset + skip) as u64,
    })
}

/// Every bitmap that can make a slot null.
fn part_bitmaps(launch: &mut Launch, node: &Node, kind: &LevelType) -> Vec<GpuBitmap> {
    let mut bitmaps = vec![bitmap(launch, node, 0)];
    if let Some(tensors) = &kind.tensors {
        let extents = match tensors.extents {
            Extents::List(field, ..) => vec![field],
            Extents::Fields(fields) => fields.map(|(field, _)| field).to_vec(),
            Extents::Vector { .. } => unreachable!("no kernel reads sparse vectors"),
        };
        for part in extents.into_iter().chain([tensors.values]).map(|field| &node.children()[field])
        {
            assert!(node.len() == 0 || part.len() >= node.offset() + node.len());
            bitmaps.push(bitmap(launch, part, node.offset()));
        }
    }
    bitmaps.retain(|bitmap| bitmap.address != 0);
    bitmaps
}

/// A buffer's integers for `slots`, and `extra` more after them, as offsets have.
fn integers(
    launch: &mut Launch,
    node: &Node,
    buffer: usize,
    dtype: DType,
    slots: &Range<usize>,
    extra: usize,
) -> GpuIntegers {
    let end = if slots.is_empty() { 0 } else { node.offset() + slots.end + extra };
    let address = read(launch, &node.buffers()[buffer], end * dtype.size());
    GpuIntegers {
        address: address + ((node.offset() + slots.start) * dtype.size()) as u64,
        number: GpuNumber::of(dtype),
    }
}

/// How `slots` of an array find their children, where the first of them counts as slot 0.
fn link(launch: &mut Launch, node: &Node, link: Link, slots: Range<usize>) -> GpuLink {
    let (first, limit) = (node.offset() + slots.start, node.children().last().map_or(0, Node::len));
    let mut twin = GpuLink { offset: first as u64, limit: limit as u64, ..Default::default() };
    let mut integers = |buffer, dtype, extra| integers(launch, node, buffer, dtype, &slots, extra);
    let kind;
    (kind, twin.starts, twin.size) = match link {
        Link::Fixed(size) => {
            assert!(slots.is_empty() || (first + slots.len()) * size <= limit);
            (GpuLinkKind::Fixed, twin.starts, size as u64)
        }
        Link::List(dtype) => (GpuLinkKind::List, integers(0, dtype, 1), 0),
        Link::ListView(dtype) => {
            twin.sizes = integers(1, dtype, 0);
            (GpuLinkKind::ListView, integers(0, dtype, 0), 0)
        }
        Link::Dictionary(dtype) => (GpuLinkKind::Dictionary, integers(0, dtype, 0), 0),
        Link::Bytes(Binary::Fixed(width), size) if width.is_multiple_of(size) => {
            (GpuLinkKind::Fixed, twin.starts, (width / size).into())
        }
        Link::Bytes(Binary::Fixed(_), _) => (GpuLinkKind::Refused, twin.starts, 0),
        Link::Bytes(Binary::Offsets(dtype), size) => {
            (GpuLinkKind::Binary, integers(0, dtype, 1), size.into())
        }
        // A view has as many bytes as the largest element, and is read as four integers.
        Link::Bytes(Binary::Views, size) => {
            let views = GpuIntegers {
                number: GpuNumber::of(DType::U32),
                ..integers(0, DType::Complex128, 0)
            };
            (GpuLinkKind::BinaryView, views, size.into())
        }
        Link::RunEnd(_) => unreachable!("no kernel reads runs"),
    };
    if matches!(kind, GpuLinkKind::Binary | GpuLinkKind::BinaryView) {
        let buffer = |region: &Region| GpuBuffer {
            address: read(launch, region, 0),
            len: region.len() as u64,
        };
        let buffers: Vec<_> = node.buffers().iter().map(buffer).collect();
        (twin.buffers, twin.limit) = (launch.push(&buffers), buffers.len() as u64);
    }
    GpuLink { kind: kind as u64, ..twin }
}

/// Describes where a level keeps its shapes, which have to agree with `declared`. Returns the table offset.
fn shape(launch: &mut Launch, node: &Node, kind: &LevelType, declared: &[Option<usize>]) -> u64 {
    let lengths: Axes<u64> = declared.iter().map(|dim| dim.map_or(NONE, |it| it as u64)).collect();
    let (rank, known) = (declared.len() as u64, product(declared) as u64);
    let slots = node.offset()..node.offset() + node.len();
    let mut shape = GpuShape { rank, known, declared: launch.push(&lengths), ..Default::default() };
    let extents = |launch: &mut Launch, node: &Node, dtype, slots: Range<usize>| GpuExtents {
        integers: integers(launch, node, 0, dtype, &slots, 0),
        valid: bitmap(launch, node, slots.start),
    };
    shape.kind = match kind.tensors.as_ref().map(|tensors| &tensors.extents) {
        None => GpuShapeKind::Length,
        Some(&Extents::List(field, lists, dtype)) => {
            let (field, numbers) = (&node.children()[field], &node.children()[field].children()[0]);
            shape.list = link(launch, field, lists, slots);
            shape.extents[0] = extents(launch, numbers, dtype, 0..numbers.len());
            GpuShapeKind::List
        }
        Some(Extents::Fields(fields)) => {
            assert_eq!(rank, 3);
            shape.extents = fields.map(|(field, dtype)| {
                extents(launch, &node.children()[field], dtype, slots.clone())
            });
            GpuShapeKind::Fields
        }
        Some(Extents::Vector { .. }) => unreachable!("no kernel reads sparse vectors"),
    } as u64;
    launch.push(&[shape])
}
