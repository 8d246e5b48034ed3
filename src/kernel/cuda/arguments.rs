//! The kernels' structs in Rust. `GpuLevel` is `Level` in the `.cu` files, which explain each field.
//! Addresses are those of a device.

use bytemuck::{Pod, Zeroable};

use crate::dtype::DType;

macro_rules! twins {
    ($($name:ident { $($($field:ident),+: $type:ty;)* })*) => {$(
        #[derive(Clone, Copy, Pod, Zeroable)]
        #[repr(C)]
        pub(crate) struct $name {
            $($(pub(crate) $field: $type,)+)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self::zeroed()
            }
        }
    )*};
}

twins! {
    GpuNumber { kind, size: u32; }
    GpuCast { from, to: GpuNumber; is_pair: u64; }
    GpuBitmap { address, offset: u64; }
    GpuAxis { extent, stride, result_stride: u64; }
    GpuStrided { report, source, target, count, team_shift, rank: u64; cast: GpuCast; axes: [GpuAxis; 65]; }
    GpuBits { report, count: u64; bitmap: GpuBitmap; }
    GpuMask {
        report, flags, count, length, sums, spans: u64;
        source, item_bytes, target, kept, offsets, offset_size, shares, team_shift: u64;
    }
    GpuIntegers { address: u64; number: GpuNumber; }
    GpuBuffer { address, len: u64; }
    GpuLink { kind, size, offset, limit, buffers: u64; starts, sizes: GpuIntegers; }
    GpuExtents { integers: GpuIntegers; valid: GpuBitmap; }
    GpuShape { kind, rank, declared, known: u64; list: GpuLink; extents: [GpuExtents; 3]; }
    GpuLevel { valid: GpuBitmap; nulls, size, cells, child_cells, is_dense, shape: u64; link: GpuLink; }
    GpuChunk {
        levels, depth, cells, lists, per_item, values, bit, nulls: u64;
        valid: GpuBitmap;
        cast: GpuCast;
        fill: [u64; 2];
    }
    GpuColumn { chunks, starts, count, width, key: u64; }
    GpuRows { table, report, first, count, target, pitch, team_shift: u64; indices: GpuIntegers; column: GpuColumn; }
    GpuGather { rows: GpuRows; group, expected, expected_pitch: u64; }
    GpuLine { column, cell, target: u64; }
    GpuMatrix { table, report, first, count, lines, line_count, size, pitch, by_columns: u64; }
    GpuRaggedAxis { room, limit, stride: u64; }
    GpuRagged { rows: GpuRows; axes, rank, width, cells, cut, pads_left, marks_items, offsets: u64; }

    GpuDivisor { factor, shift: u32; }
    GpuCastJob { source, target, fault: u64; vectors, rest: u32; }
    GpuSource { values, valid, fill: u64; element, fills_nulls, value_bit, valid_bit: u16; }
    GpuJoinJob { target, pitch, fault: u64; rows, width, segments, unused: u32; columns: [GpuSource; 64]; }
    GpuSplitJob { source, target, source_pitch, target_pitch: u64; rows, width, band, bands, segments, unused: u32; }
    GpuTakeJob { source, target, indices, rows, fault: u64; count, words: u32; by_words: GpuDivisor; }
    GpuPadJob {
        values, offsets, valid, target, mask, fill, fault: u64;
        items, valid_bit, count, room, kept, longest, cut_side, pad_side: u32;
        by_room: GpuDivisor;
    }
}

#[derive(Clone, Copy)]
pub(crate) enum GpuKind {
    Raw,
    Bit,
    One,
    Bool,
    UInt,
    Int,
    Float,
    BFloat,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GpuLinkKind {
    Fixed,
    List,
    ListView,
    Dictionary,
    Binary,
    BinaryView,
    Nothing,
    Refused,
}

#[derive(Clone, Copy)]
pub(crate) enum GpuShapeKind {
    Length,
    List,
    Fields,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GpuNulls {
    Faulty,
    Filled,
    Masked,
}

#[derive(Clone, Copy)]
pub(crate) enum GpuCut {
    None,
    Left,
    Right,
}

impl GpuNumber {
    pub(crate) fn new(kind: GpuKind, size: usize) -> Self {
        Self { kind: kind as u32, size: size as u32 }
    }

    /// `dtype` is a real number that the host converts, or `bool`.
    pub(crate) fn of(dtype: DType) -> Self {
        let kind = match dtype {
            DType::Bool => GpuKind::Bool,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => GpuKind::UInt,
            DType::BF16 => GpuKind::BFloat,
            _ if dtype.is_integer() => GpuKind::Int,
            _ => GpuKind::Float,
        };
        Self::new(kind, dtype.size())
    }
}

impl GpuCast {
    /// The kernels' form of a cast that the host has. `None` if an element is not one or two numbers.
    pub(crate) fn new(from: DType, to: DType) -> Option<Self> {
        if from == to && to != DType::Bool {
            return Self::raw(to.size());
        }
        let parts = from.complex_part().zip(to.complex_part());
        let (from, to) = parts.unwrap_or((from, to));
        Some(Self {
            from: GpuNumber::of(from),
            to: GpuNumber::of(to),
            is_pair: parts.is_some().into(),
        })
    }

    /// Moves elements of this size as they are.
    pub(crate) fn raw(size: usize) -> Option<Self> {
        let number = GpuNumber::new(GpuKind::Raw, size.min(8));
        let cast = Self { from: number, to: number, is_pair: (size == 16).into() };
        matches!(size, 1 | 2 | 4 | 8 | 16).then_some(cast)
    }

    /// How many elements one thread should handle.
    pub(crate) fn thread_share(&self, is_contiguous: bool) -> usize {
        let is_moved = is_contiguous && self.from.kind == GpuKind::Raw as u32;
        if is_moved { 64 / ((self.to.size as usize) << self.is_pair) } else { 8 }
    }

    /// Whether some value might not fit.
    pub(crate) fn can_fail(&self) -> bool {
        use GpuKind::*;
        const KINDS: [GpuKind; 8] = [Raw, Bit, One, Bool, UInt, Int, Float, BFloat];
        let (from, to) = (self.from, self.to);
        match (KINDS[from.kind as usize], KINDS[to.kind as usize]) {
            (Raw | Bit | One | Bool, _) => false,
            (UInt, UInt) | (Int, Int) => to.size < from.size,
            (UInt, Int) => to.size <= from.size,
            (UInt, Float) => to.size == 2 && from.size > 1,
            (Int, Float) => to.size == 2 && from.size > 2,
            (UInt | Int, BFloat) => false,
            (Float | BFloat, Float) => to.size <= from.size,
            (Float, BFloat) => from.size > 2,
            _ => true,
        }
    }
}
