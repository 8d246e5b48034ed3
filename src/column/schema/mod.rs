//! Reading and writing fields: how a column stores its rows, as a chain of levels that ends in values.
//!
//! Nothing here reads a buffer, and nothing above this folder matches on a column's Arrow type to read
//! it. To serve a new type, make `chain.rs` yield levels for it.

mod chain;
mod field;
pub(super) mod metadata;
mod third_party;
mod types;

use std::ops::Range;

use smallvec::SmallVec;

pub(crate) use self::chain::record_fields;
pub(super) use self::field::list_size;
pub use self::field::{ArrowOptions, ColumnKind};
pub(crate) use self::types::{flat_encoding, is_bare_tensor};
use crate::column::row_type::RowType;
use crate::dtype::DType;
use crate::error::CopyReason;
use crate::layout::Axes;

/// How the innermost values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// Byte for byte as a tensor's elements. For `bool`, that is `arrow.bool8`.
    Plain(DType),
    Bits,
    Decimal {
        width: u8,
        scale: i8,
    },
    /// Arrow's null type, which stores nothing.
    Null,
}

impl Encoding {
    /// The element type that the values are read as, before any cast.
    #[inline]
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Plain(dtype) => dtype,
            Self::Bits => DType::Bool,
            Self::Decimal { .. } | Self::Null => DType::F64,
        }
    }
}

/// How the slots of an array find their children. Each `DType` is that of its integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Link {
    /// A fixed-size list of this size. A struct of one field is that with a size of 1.
    Fixed(usize),
    List(DType),
    ListView(DType),
    Dictionary(DType),
    RunEnd(DType),
    /// A binary type, whose bytes are numbers of this size.
    Bytes(Binary, u32),
}

/// How a binary type finds each row's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Binary {
    Fixed(u32),
    /// By offsets of this type.
    Offsets(DType),
    Views,
}

/// One step from a row towards its values.
#[derive(Clone, Debug)]
pub(crate) struct LevelType {
    pub(crate) link: Link,
    /// The stored axes that it adds. A dictionary, a run or a struct adds none.
    pub(crate) axes: Range<usize>,
    /// True for a dictionary, a run or a parent struct. False for a tensor of rank 0, though it has no axes.
    pub(crate) is_transparent: bool,
    /// Set if the level is a struct that holds a list of values beside a shape.
    pub(crate) tensors: Option<Box<Tensors>>,
}

/// The fields of a struct that is one tensor.
#[derive(Clone, Debug)]
pub(crate) struct Tensors {
    /// The position of the list of values.
    pub(crate) values: usize,
    pub(crate) extents: Extents,
}

/// Where each tensor's shape is kept.
#[derive(Clone, Debug)]
pub(crate) enum Extents {
    /// As a list of integers, in the struct's field at this position.
    List(usize, Link, DType),
    /// In the fields at these positions: an image's height, width and channels.
    Fields([(usize, DType); 3]),
    /// Spark's vector, whose `values` are either all of it or those at its `indices` among `size`.
    Vector { kind: usize, size: usize, indices: (usize, Link) },
}

/// How a column stores its rows, as far as its field tells.
#[derive(Clone, Debug)]
pub(crate) struct ColumnLayout {
    pub(crate) levels: SmallVec<[LevelType; 2]>,
    pub(crate) encoding: Encoding,
    /// A row's stored axes, with the lengths that the field declares or the caller states.
    pub(crate) dims: Axes<Option<usize>>,
    /// How many `dims` may differ from row to row when the column is padded or read as ragged: one
    /// for a list, and all of a tensor's. The others belong to each item. `None` if a row is neither.
    pub(crate) ragged_axes: Option<usize>,
    pub(crate) row: RowType,
    /// Whether only the data can tell how many axes a row has. Until it does, there is one.
    pub(crate) lacks_rank: bool,
}

impl ColumnLayout {
    /// This column's layout inside `count` nested structs, so that a null struct makes a null row.
    pub(crate) fn under_structs(&self, count: usize) -> Self {
        let parent =
            LevelType { link: Link::Fixed(1), axes: 0..0, is_transparent: true, tensors: None };
        let levels =
            std::iter::repeat_n(parent, count).chain(self.levels.iter().cloned()).collect();
        Self { levels, ..self.clone() }
    }

    /// Whether a ragged row has a shape of its own, and not only a length.
    pub(crate) fn has_shapes(&self) -> bool {
        let outermost = self.levels.iter().find(|level| !level.is_transparent);
        self.ragged_axes != Some(1)
            || outermost
                .and_then(|level| level.tensors.as_ref())
                .is_some_and(|tensors| !matches!(tensors.extents, Extents::Vector { .. }))
    }

    /// Whether the CUDA kernels can read this layout. They lack decimals, runs and sparse vectors, and also
    /// tensors without axes and elements of an odd size.
    pub(crate) fn suits_kernels(&self) -> bool {
        let suits = |level: &LevelType| {
            let extents = level.tensors.as_ref().map(|tensors| &tensors.extents);
            !matches!(level.link, Link::RunEnd(_))
                && !matches!(extents, Some(Extents::Vector { .. }))
        };
        self.levels.iter().all(suits)
            && self.ragged_axes != Some(0)
            && !matches!(self.encoding, Encoding::Decimal { .. })
            && matches!(self.encoding.dtype().size(), 1 | 2 | 4 | 8 | 16)
    }

    /// Why values of this type can never be a view as `dtype`, if so.
    pub(crate) fn obstacle(&self, dtype: DType) -> Option<CopyReason> {
        let is_indirect =
            |level: &LevelType| matches!(level.link, Link::Dictionary(_) | Link::RunEnd(_));
        match self.encoding {
            _ if self.levels.iter().any(is_indirect) => Some(CopyReason::Encoded),
            Encoding::Plain(own) => (own != dtype).then_some(CopyReason::Cast),
            Encoding::Bits => Some(CopyReason::Booleans),
            Encoding::Decimal { .. } => Some(CopyReason::Encoded),
            Encoding::Null => Some(CopyReason::Nulls),
        }
    }
}

impl LevelType {
    /// The positions of the children that lead to the level below.
    #[inline]
    pub(crate) fn path(&self) -> impl Iterator<Item = usize> {
        let last = match self.link {
            Link::RunEnd(_) => Some(1),
            Link::Bytes(..) => None,
            _ => Some(0),
        };
        self.tensors.as_ref().map(|tensors| tensors.values).into_iter().chain(last)
    }
}
