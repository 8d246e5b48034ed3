//! How a field stores its rows: a chain of levels that ends in values.
//!
//! This is the one place that reads a column's Arrow type. To serve a new type, make it yield levels
//! here.

use std::ops::Range;

use arrow_schema::{DataType, Field};
use smallvec::SmallVec;

use super::metadata::{self, FIXED_SHAPE_TENSOR, TensorMetadata, VARIABLE_SHAPE_TENSOR};
use super::row_type::{RowType, Values, describe_shape};
use crate::array::types::{check_nesting, native_dtype};
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Label, Result};
use crate::layout::{Axes, check_rank, element_count};
use crate::tensor::Options;

/// How the innermost values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    /// As a tensor's elements. For `bool`, that is `arrow.bool8`.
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
    pub(super) fn dtype(self) -> DType {
        match self {
            Self::Plain(dtype) => dtype,
            Self::Bits => DType::Bool,
            Self::Decimal { .. } | Self::Null => DType::F64,
        }
    }
}

/// How the slots of an array find their children. Each `DType` is that of its integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Link {
    /// A fixed-size list of this size. A struct of one field is that with a size of 1.
    Fixed(usize),
    List(DType),
    ListView(DType),
    Dictionary(DType),
    RunEnd(DType),
}

/// One step from a row towards its values.
#[derive(Clone, Debug)]
pub(super) struct LevelType {
    pub(super) link: Link,
    /// The stored axes that it adds. A dictionary, a run or a struct adds none.
    pub(super) axes: Range<usize>,
    /// For a struct that holds the list beside its shape.
    pub(super) tensors: Option<Box<Tensors>>,
}

/// The fields of a struct that is one tensor.
#[derive(Clone, Debug)]
pub(super) struct Tensors {
    /// The position of the list of values.
    pub(super) values: usize,
    pub(super) extents: Extents,
}

/// Where each tensor's shape is kept.
#[derive(Clone, Debug)]
pub(super) enum Extents {
    /// In the field at this position, a list of integers.
    List(usize, Link, DType),
}

/// What a field says about its column.
#[derive(Clone, Debug)]
pub(super) struct Storage {
    pub(super) levels: SmallVec<[LevelType; 2]>,
    pub(super) encoding: Encoding,
    /// A row's stored axes, with the lengths that the field declares or the caller states.
    pub(super) dims: Axes<Option<usize>>,
    /// How many of those may differ from row to row when the column is padded or read as ragged: one
    /// for a list, and all of a tensor's. The others belong to each item. `None` if a row is neither.
    pub(super) ragged_axes: Option<usize>,
    pub(super) row: RowType,
}

impl RowType {
    /// The type of a field's rows.
    ///
    /// # Errors
    /// If its values cannot be a tensor's, as strings cannot, or its extension metadata is invalid.
    pub fn of(field: &Field) -> Result<Self> {
        Ok(Storage::new(field, &Options::new())?.row)
    }
}

impl Storage {
    /// Uses what the options state about a row.
    pub(super) fn new(column: &Field, options: &Options) -> Result<Self> {
        let mut chain = Chain::default();
        let (mut field, mut data_type) = (column, column.data_type());
        let (encoding, values) = loop {
            let integers = |data_type| native_dtype(data_type).filter(|dtype| dtype.is_integer());
            let invalid = || Error::unsupported(column, "its keys or run ends are not integers");
            // A dictionary's values have no field of their own, so the extension is theirs.
            if let DataType::Dictionary(keys, values) = data_type {
                chain.push(Link::Dictionary(integers(keys).ok_or_else(invalid)?), None, None)?;
                data_type = values;
                continue;
            }
            field = match (chain.push_extension(column, field, data_type)?, data_type) {
                (Some(child), _) => child,
                (None, DataType::RunEndEncoded(ends, values)) => {
                    let ends = integers(ends.data_type()).ok_or_else(invalid)?;
                    chain.push(Link::RunEnd(ends), None, None)?;
                    values
                }
                (None, _) => match list_parts(data_type) {
                    Some((child, link)) => chain.push_list(link).map(|()| child)?,
                    None => break encoding(column, data_type, field.extension_type_name())?,
                },
            };
            data_type = field.data_type();
        };
        let mut is_open = encoding == Encoding::Null;
        if let Some(stated) = &options.row_shape {
            chain.state(stated, std::mem::take(&mut is_open)).ok_or_else(|| {
                Error::invalid(format!(
                    "{} has rows of the shape {}, which cannot be read as {}; state a `shape` that agrees, with at most one free axis for a flat list",
                    Label(column.name()),
                    describe_shape(chain.row(values, false).shape()),
                    describe_shape(stated),
                ))
            })?;
            check_rank(1 + chain.dims.len())?;
        }
        let row = chain.row(values, is_open);
        let Chain { levels, dims, ragged_axes, .. } = chain;
        Ok(Self { levels, encoding, dims, ragged_axes, row })
    }

    /// The same column as the one field of `count` nested structs, whose nulls then are its own.
    pub(super) fn under_structs(&self, count: usize) -> Self {
        let parent = LevelType { link: Link::Fixed(1), axes: 0..0, tensors: None };
        let levels =
            std::iter::repeat_n(parent, count).chain(self.levels.iter().cloned()).collect();
        Self { levels, ..self.clone() }
    }

    /// Whether a ragged row has a shape of its own, and not only a length.
    pub(super) fn has_shapes(&self) -> bool {
        let outermost = self.levels.iter().find(|level| !level.is_transparent());
        self.ragged_axes != Some(1) || outermost.is_some_and(|level| level.tensors.is_some())
    }

    /// What in the type stands in the way of a view as `dtype`.
    pub(super) fn obstacle(&self, dtype: DType) -> Option<CopyReason> {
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
    /// Whether each slot stands for one slot of the level below.
    #[inline]
    pub(super) fn is_transparent(&self) -> bool {
        self.axes.is_empty()
            && self.tensors.is_none()
            && matches!(self.link, Link::Fixed(1) | Link::Dictionary(_) | Link::RunEnd(_))
    }

    /// The positions of the children that lead to the level below.
    #[inline]
    pub(super) fn path(&self) -> impl Iterator<Item = usize> {
        let last = usize::from(matches!(self.link, Link::RunEnd(_)));
        self.tensors.as_ref().map(|tensors| tensors.values).into_iter().chain([last])
    }
}

/// The levels that have been read so far.
#[derive(Default)]
struct Chain {
    levels: SmallVec<[LevelType; 2]>,
    dims: Axes<Option<usize>>,
    /// Both stay empty until a level has them.
    names: Vec<String>,
    permutation: Axes<usize>,
    ragged_axes: Option<usize>,
    /// Whether a tensor type has declared some of the axes.
    is_declared: bool,
}

impl Chain {
    fn push_list(&mut self, link: Link) -> Result<()> {
        self.push_axes(link, &[if let Link::Fixed(size) = link { Some(size) } else { None }], None)
    }

    fn push(
        &mut self,
        link: Link,
        axes: Option<TensorMetadata>,
        tensors: Option<Tensors>,
    ) -> Result<()> {
        let Some(TensorMetadata { shape, names, permutation }) = axes else {
            check_nesting(self.levels.len() + 1)?;
            self.levels.push(LevelType {
                link,
                axes: self.dims.len()..self.dims.len(),
                tensors: None,
            });
            return Ok(());
        };
        let start = self.dims.len();
        if let Some(names) = names {
            self.names.resize(start, String::new());
            self.names.extend(names);
        }
        if let Some(axes) = permutation {
            self.permutation.extend(self.permutation.len()..start);
            self.permutation.extend(axes.iter().map(|axis| start + axis));
        }
        self.is_declared = true;
        self.push_axes(link, &shape, tensors)
    }

    fn push_axes(
        &mut self,
        link: Link,
        dims: &[Option<usize>],
        tensors: Option<Tensors>,
    ) -> Result<()> {
        let axes = self.dims.len()..self.dims.len() + dims.len();
        check_nesting(self.levels.len() + 1)?;
        check_rank(1 + axes.end)?;
        self.ragged_axes.get_or_insert(dims.len());
        self.dims.extend_from_slice(dims);
        self.levels.push(LevelType { link, axes, tensors: tensors.map(Box::new) });
        Ok(())
    }

    /// Adds the level of a tensor type, and returns the field of its values. `None` for any other type.
    fn push_extension<'a>(
        &mut self,
        column: &Field,
        field: &Field,
        storage: &'a DataType,
    ) -> Result<Option<&'a Field>> {
        let Some(name) = field.extension_type_name() else { return Ok(None) };
        let (column, json) = (column.name(), field.extension_type_metadata().unwrap_or_default());
        let stored_as = |expected: &str| {
            broken(column, format!("{name} is stored as {expected}, not as {storage}"))
        };
        let (child, link, axes, tensors) = match name {
            FIXED_SHAPE_TENSOR => {
                let axes = TensorMetadata::parse(column, json, None)?;
                let (child, link) = list_parts(storage).ok_or_else(|| stored_as("a list"))?;
                check_size(column, &axes.shape, link)?;
                (child, link, axes, None)
            }
            VARIABLE_SHAPE_TENSOR => match tensor_parts(storage) {
                Some((
                    child,
                    link,
                    tensors @ Tensors {
                        extents: Extents::List(_, Link::Fixed(rank), DType::I32),
                        ..
                    },
                )) => {
                    (child, link, TensorMetadata::parse(column, json, Some(rank))?, Some(tensors))
                }
                _ => {
                    return Err(stored_as(
                        "a struct of a \"data\" list and a fixed-size \"shape\" of int32",
                    ));
                }
            },
            _ => return Ok(None),
        };
        self.push(link, Some(axes), tensors).map(|()| Some(child))
    }

    fn row(&self, values: Values, is_open: bool) -> RowType {
        let (mut names, mut permutation) = (self.names.clone(), self.permutation.clone());
        if !names.is_empty() {
            names.resize(self.dims.len(), String::new());
        }
        if !permutation.is_empty() {
            permutation.extend(permutation.len()..self.dims.len());
        }
        RowType::from_stored(values, &self.dims, is_open, names, permutation)
    }

    /// Applies the shape that the caller states. `None` if it contradicts the field's.
    fn state(&mut self, stated: &[Option<usize>], is_open: bool) -> Option<()> {
        let mut dims = self.dims.clone();
        if is_open && dims.len() < stated.len() {
            dims.resize(stated.len(), None);
        }
        if dims.len() != stated.len() {
            return self.reshape(stated);
        }
        for (axis, &stated) in stated.iter().enumerate() {
            let dim = &mut dims[self.permutation.get(axis).copied().unwrap_or(axis)];
            *dim = dim.or(stated);
            if stated.is_some_and(|stated| *dim != Some(stated)) {
                return None;
            }
        }
        self.dims = dims;
        Some(())
    }

    /// Reads a flat list in another shape, of which its length can tell one axis.
    fn reshape(&mut self, stated: &[Option<usize>]) -> Option<()> {
        let (&[length], false) = (&self.dims[..], self.is_declared) else { return None };
        let mut dims = Axes::from_slice(stated);
        let known = element_count(&stated.iter().flatten().copied().collect::<Axes<_>>()).ok()?;
        let mut free = dims.iter_mut().filter(|dim| dim.is_none());
        match (free.next(), free.next(), length) {
            (None, _, length) if length.is_none_or(|length| length == known) => {}
            (Some(free), None, length)
                if known > 0 && length.unwrap_or(0).is_multiple_of(known) =>
            {
                *free = length.map(|length| length / known);
            }
            _ => return None,
        }
        for LevelType { axes, .. } in &mut self.levels {
            *axes = axes.start * dims.len()..axes.end * dims.len();
        }
        // With only its first axis free, the list is one of items that have the other axes.
        let has_items = dims.len() > 1 && !dims[1..].contains(&None) && known > 0;
        self.ragged_axes = Some(if has_items { 1 } else { dims.len() });
        self.dims = dims;
        Some(())
    }
}

/// The child of any kind of list, and how it is found.
fn list_parts(data_type: &DataType) -> Option<(&Field, Link)> {
    Some(match data_type {
        DataType::FixedSizeList(child, size) => (child, Link::Fixed(usize::try_from(*size).ok()?)),
        DataType::List(child) => (child, Link::List(DType::I32)),
        DataType::LargeList(child) => (child, Link::List(DType::I64)),
        DataType::ListView(child) => (child, Link::ListView(DType::I32)),
        DataType::LargeListView(child) => (child, Link::ListView(DType::I64)),
        _ => return None,
    })
}

/// The values of a struct of a `data` list and a `shape` list, and where both are.
fn tensor_parts(storage: &DataType) -> Option<(&Field, Link, Tensors)> {
    let DataType::Struct(fields) = storage else { return None };
    let ((values, data), (place, shape)) = (fields.find("data")?, fields.find("shape")?);
    let ((child, link), (extent, extents)) =
        (list_parts(data.data_type())?, list_parts(shape.data_type())?);
    let dtype = native_dtype(extent.data_type()).filter(|_| extent.data_type().is_integer())?;
    let extents = Extents::List(place, extents, dtype);
    (fields.len() == 2).then_some((child, link, Tensors { values, extents }))
}

/// Checks a declared shape against the list that stores it.
fn check_size(column: &str, shape: &[Option<usize>], link: Link) -> Result<()> {
    let shape: Axes<usize> = shape.iter().flatten().copied().collect();
    match (element_count(&shape), link) {
        (Err(_), _) => Err(broken(column, format!("the product of the shape {shape:?} overflows"))),
        (Ok(count), Link::Fixed(size)) if count != size => Err(broken(
            column,
            format!("the shape {shape:?} has {count} elements and each list has {size}"),
        )),
        _ => Ok(()),
    }
}

fn broken(column: &str, reason: String) -> Error {
    Error::Metadata { column: column.into(), reason }
}

fn encoding(
    column: &Field,
    data_type: &DataType,
    extension: Option<&str>,
) -> Result<(Encoding, Values)> {
    if let Some((name, dtype)) =
        extension.and_then(|name| Some((name, metadata::extension_dtype(name)?)))
    {
        let storage = metadata::element_storage(dtype);
        if &storage != data_type {
            let reason = format!("{name} is stored as {storage}, not as {data_type}");
            return Err(broken(column.name(), reason));
        }
        return Ok((Encoding::Plain(dtype), Values::Numbers(dtype)));
    }
    if let Some(dtype) = native_dtype(data_type) {
        return Ok((Encoding::Plain(dtype), Values::of(dtype, data_type)));
    }
    let decimal = |width, scale| Ok((Encoding::Decimal { width, scale }, Values::Decimals));
    let hint = match *data_type {
        DataType::Boolean => return Ok((Encoding::Bits, Values::Numbers(DType::Bool))),
        DataType::Null => return Ok((Encoding::Null, Values::Unknown)),
        DataType::Decimal32(_, scale) => return decimal(4, scale),
        DataType::Decimal64(_, scale) => return decimal(8, scale),
        DataType::Decimal128(_, scale) => return decimal(16, scale),
        DataType::Decimal256(_, scale) => return decimal(32, scale),
        DataType::Struct(_) if std::ptr::eq(data_type, column.data_type()) => {
            "a struct is several columns; give it to `to_matrix` as a table of its own, which puts them side by side"
        }
        DataType::Struct(_) => {
            "its lists hold structs; make a list of each field, with `ListArray.from_arrays` in pyarrow or `ListArray::new` in Rust"
        }
        DataType::Map(..) => {
            "a map is a ragged list of pairs; make a list of its keys or values, with `ListArray.from_arrays` in pyarrow or `ListArray::new` in Rust, which `pad` serves"
        }
        DataType::Union(..) => "a union has no one element type; convert its children one by one",
        DataType::Interval(_) => {
            "an interval has no one unit; compute a duration or a number from its months, days and time first"
        }
        DataType::FixedSizeBinary(_) => {
            "bytes are numbers only under an extension name, such as lance.bfloat16; pass the field that carries it"
        }
        _ if matches!(column.data_type(), DataType::Dictionary(..)) => {
            "its values are not numbers; for the categories' codes, pass its `indices` (`keys` in Rust), or leave it out of the `columns`"
        }
        _ => {
            "strings and bytes are not numbers; leave them out of the `columns`, or encode them as lists of integers, which `pad` serves"
        }
    };
    Err(Error::unsupported(column, hint))
}
