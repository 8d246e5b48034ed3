//! The twins of the kernels' structs, which the `.cu` files explain. Addresses are those of a device.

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
    Number { kind, size: u32; }
    Cast { from, to: Number; is_pair: u64; }
    Bitmap { address, offset: u64; }
    Axis { extent, stride, result_stride: u64; }
    Strided { report, source, target, count, team_shift, rank: u64; cast: Cast; axes: [Axis; 65]; }
    Bits { report, count: u64; bitmap: Bitmap; }
    Mask {
        report, flags, count, length, sums, spans: u64;
        source, item_bytes, target, kept, offsets, offset_size, shares, team_shift: u64;
    }
    Integers { address: u64; number: Number; }
    Buffer { address, len: u64; }
    Link { kind, size, offset, limit, buffers: u64; starts, sizes: Integers; }
    Extents { integers: Integers; valid: Bitmap; }
    Shape { kind, rank, declared, known: u64; list: Link; extents: [Extents; 3]; }
    Level { valid: Bitmap; nulls, size, cells, child_cells, is_dense, shape: u64; link: Link; }
    Chunk {
        levels, depth, cells, lists, per_item, values, bit, nulls: u64;
        valid: Bitmap;
        cast: Cast;
        fill: [u64; 2];
    }
    Column { chunks, starts, count, width, key: u64; }
    Rows { table, report, first, count, target, pitch, team_shift: u64; indices: Integers; column: Column; }
    Gather { rows: Rows; group, expected, expected_pitch: u64; }
    Line { column, cell, target: u64; }
    Matrix { table, report, first, count, lines, line_count, size, pitch, by_columns: u64; }
    RaggedAxis { room, limit, stride: u64; }
    Ragged { rows: Rows; axes, rank, width, cells, cut, pads_left, marks_items, offsets: u64; }
}

#[derive(Clone, Copy)]
pub(crate) enum Kind {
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
pub(crate) enum LinkKind {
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
pub(crate) enum ShapeKind {
    Length,
    List,
    Fields,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Nulls {
    Faulty,
    Filled,
    Masked,
}

#[derive(Clone, Copy)]
pub(crate) enum Cut {
    None,
    Left,
    Right,
}

impl Number {
    pub(crate) fn new(kind: Kind, size: usize) -> Self {
        Self { kind: kind as u32, size: size as u32 }
    }

    /// `dtype` is a real number that the host converts, or `bool`.
    pub(crate) fn of(dtype: DType) -> Self {
        let kind = match dtype {
            DType::Bool => Kind::Bool,
            DType::U8 | DType::U16 | DType::U32 | DType::U64 => Kind::UInt,
            DType::BF16 => Kind::BFloat,
            _ if dtype.is_integer() => Kind::Int,
            _ => Kind::Float,
        };
        Self::new(kind, dtype.size())
    }
}

impl Cast {
    /// The twin of a cast that the host has. `None` if an element is not one or two numbers.
    pub(crate) fn new(from: DType, to: DType) -> Option<Self> {
        if from == to && to != DType::Bool {
            return Self::raw(to.size());
        }
        let parts = from.complex_part().zip(to.complex_part());
        let (from, to) = parts.unwrap_or((from, to));
        Some(Self { from: Number::of(from), to: Number::of(to), is_pair: parts.is_some().into() })
    }

    /// Moves elements of this size as they are.
    pub(crate) fn raw(size: usize) -> Option<Self> {
        let number = Number::new(Kind::Raw, size.min(8));
        let cast = Self { from: number, to: number, is_pair: (size == 16).into() };
        matches!(size, 1 | 2 | 4 | 8 | 16).then_some(cast)
    }

    /// The elements of which one thread should have a share.
    pub(crate) fn thread_share(&self, is_contiguous: bool) -> usize {
        let is_moved = is_contiguous && self.from.kind == Kind::Raw as u32;
        if is_moved { 64 / ((self.to.size as usize) << self.is_pair) } else { 8 }
    }

    /// Whether some value might not fit.
    pub(crate) fn can_fail(&self) -> bool {
        const KINDS: [Kind; 8] = [
            Kind::Raw,
            Kind::Bit,
            Kind::One,
            Kind::Bool,
            Kind::UInt,
            Kind::Int,
            Kind::Float,
            Kind::BFloat,
        ];
        let (from, to) = (self.from, self.to);
        match (KINDS[from.kind as usize], KINDS[to.kind as usize]) {
            (Kind::Raw | Kind::Bit | Kind::One | Kind::Bool, _) => false,
            (Kind::UInt, Kind::UInt) | (Kind::Int, Kind::Int) => to.size < from.size,
            (Kind::UInt, Kind::Int) => to.size <= from.size,
            (Kind::UInt, Kind::Float) => to.size == 2 && from.size > 1,
            (Kind::Int, Kind::Float) => to.size == 2 && from.size > 2,
            (Kind::UInt | Kind::Int, Kind::BFloat) => false,
            (Kind::Float | Kind::BFloat, Kind::Float) => to.size <= from.size,
            (Kind::Float, Kind::BFloat) => from.size > 2,
            _ => true,
        }
    }
}
