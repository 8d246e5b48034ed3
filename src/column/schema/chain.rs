//! Reading a field, level by level, with what its metadata declares and what the caller states.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;

use arrow_schema::{DataType, Field, FieldRef, Fields};
use smallvec::SmallVec;

use super::metadata::{FIXED_SHAPE_TENSOR, TensorMetadata, VARIABLE_SHAPE_TENSOR};
use super::third_party::{self, Declared, DeclaredShape};
use super::types::{broken, encoding, image_parts, list_parts, tensor_parts, vector_parts};
use super::{Binary, ColumnLayout, Encoding, Extents, LevelType, Link, Tensors};
use crate::array::types::{check_nesting, is_unreadable, native_dtype};
use crate::column::row_type::{RowType, Values, describe_shape};
use crate::dtype::DType;
use crate::error::{Error, Label, Result, brief};
use crate::layout::{Axes, check_rank, element_count};
use crate::tensor::Options;

impl RowType {
    /// The type of a field's rows.
    ///
    /// ```
    /// use arrow_device::arrow_schema::{DataType, Field};
    /// use arrow_device::{DType, RowType};
    ///
    /// let tokens = Field::new("tokens", DataType::new_large_list(DataType::Int32, true), true);
    /// let row = RowType::of(&tokens)?;
    /// assert_eq!((row.dtype(), row.shape()), (DType::I32, &[None][..]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If its values cannot be a tensor's, as strings cannot, or its extension metadata is invalid.
    pub fn of(field: &Field) -> Result<Self> {
        Ok(ColumnLayout::new(field, &Options::new())?.row)
    }
}

impl ColumnLayout {
    /// The layout of a field, with the `row_shape` and `stored` type that the options state.
    pub(crate) fn new(column: &Field, options: &Options) -> Result<Self> {
        Self::with_rank(column, options, options.row_shape.as_ref().map(|shape| shape.len()))
    }

    /// Like [`new`](Self::new), from a cache of the last few on this thread. Reading a type costs more than
    /// the rest of making a view, and a loop passes the same few fields again and again.
    #[inline]
    pub(crate) fn shared(column: &FieldRef, options: &Options) -> Result<Arc<Self>> {
        const REMEMBERED: usize = 16;
        thread_local! {
            static LAST: RefCell<VecDeque<(FieldRef, Arc<ColumnLayout>)>> = const { RefCell::new(VecDeque::new()) };
        }
        if options.row_shape.is_some() || options.stored.is_some() {
            return Self::new(column, options).map(Arc::new);
        }
        // A name shows only in errors, which are not remembered.
        let is_alike = |other: &FieldRef| {
            Arc::ptr_eq(other, column)
                || (other.data_type() == column.data_type()
                    && other.metadata() == column.metadata())
        };
        let known = LAST.try_with(|last| {
            last.borrow().iter().find(|it| is_alike(&it.0)).map(|it| Arc::clone(&it.1))
        });
        if let Ok(Some(layout)) = known {
            return Ok(layout);
        }
        let layout = Arc::new(Self::new(column, options)?);
        _ = LAST.try_with(|last| {
            let mut last = last.borrow_mut();
            last.truncate(REMEMBERED - 1);
            last.push_front((Arc::clone(column), Arc::clone(&layout)));
        });
        Ok(layout)
    }

    /// `rank` is for tensors whose type does not declare one.
    pub(crate) fn with_rank(
        column: &Field,
        options: &Options,
        rank: Option<usize>,
    ) -> Result<Self> {
        let mut chain = Chain { rank, is_stated: options.row_shape.is_some(), ..Chain::default() };
        let (mut field, mut data_type) = (column, column.data_type());
        let (encoding, values) = loop {
            let integers = |data_type| native_dtype(data_type).filter(|dtype| dtype.is_integer());
            let invalid = || Error::unsupported(column, "its keys or run ends are not integers");
            // A dictionary's values have no field of their own, so the extension is theirs.
            if let DataType::Dictionary(keys, values) = data_type {
                chain.push_transparent(Link::Dictionary(integers(keys).ok_or_else(invalid)?))?;
                data_type = values;
                continue;
            }
            field = match (chain.push_extension(column, field, data_type)?, data_type) {
                (Some(child), _) => child,
                (None, DataType::RunEndEncoded(ends, values)) => {
                    let ends = integers(ends.data_type()).ok_or_else(invalid)?;
                    chain.push_transparent(Link::RunEnd(ends))?;
                    values
                }
                (None, _) => match list_parts(data_type) {
                    Some((child, link)) => chain.push_list(link).map(|()| child)?,
                    None => break chain.push_values(column, field, data_type, options.stored)?,
                },
            };
            data_type = field.data_type();
        };
        chain.check_declared(column, encoding)?;
        let mut is_open = encoding == Encoding::Null || chain.lacks_rank;
        if let Some(stated) = &options.row_shape {
            chain.state(stated, std::mem::take(&mut is_open)).ok_or_else(|| {
                Error::invalid(format!(
                    "{} has rows of the shape {}, which cannot be read as {}; give a column of that shape, or state another `shape` (in Rust, `row_shape`), with at most one free axis for a flat list",
                    Label(column.name()),
                    describe_shape(chain.row(values, false).shape()),
                    describe_shape(stated),
                ))
            })?;
            check_rank(1 + chain.dims.len())?;
        }
        let row = chain.row(values, is_open);
        let Chain { levels, dims, ragged_axes, lacks_rank, .. } = chain;
        Ok(Self { levels, encoding, dims, ragged_axes, row, lacks_rank })
    }
}

/// The fields of a struct that is several columns, and not one tensor.
#[inline]
pub(crate) fn record_fields(field: &Field) -> Option<&Fields> {
    let DataType::Struct(fields) = field.data_type() else { return None };
    let is_tensor =
        !matches!(Chain::default().push_extension(field, field, field.data_type()), Ok(None));
    (!is_tensor && !is_unreadable(field)).then_some(fields)
}

/// The levels that have been read so far.
#[derive(Default)]
struct Chain {
    levels: SmallVec<[LevelType; 2]>,
    dims: Axes<Option<usize>>,
    /// `names` and `permutation` stay empty until a level declares them.
    names: Vec<String>,
    permutation: Axes<usize>,
    ragged_axes: Option<usize>,
    /// Whether a tensor type has declared some of the axes.
    is_declared: bool,
    /// What another writer's type declares: the first axis and lengths of nested lists, and the `dtype`.
    nested: Option<(usize, Vec<Option<usize>>)>,
    dtype: Option<DType>,
    /// Whether the caller states a shape, and the rank that the caller or the data tells.
    is_stated: bool,
    rank: Option<usize>,
    lacks_rank: bool,
}

impl Chain {
    fn push_list(&mut self, link: Link) -> Result<()> {
        self.push_axes(link, &[if let Link::Fixed(size) = link { Some(size) } else { None }], None)
    }

    /// Adds the level of a dictionary or of runs, which has no axes.
    fn push_transparent(&mut self, link: Link) -> Result<()> {
        check_nesting(self.levels.len() + 1)?;
        let axes = self.dims.len()..self.dims.len();
        self.levels.push(LevelType { link, axes, is_transparent: true, tensors: None });
        Ok(())
    }

    /// Takes over the names and the order that a tensor type gives to the next axes.
    fn declare(&mut self, names: Option<Vec<String>>, permutation: Option<Vec<usize>>) {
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
        let tensors = tensors.map(Box::new);
        self.levels.push(LevelType { link, axes, is_transparent: false, tensors });
        Ok(())
    }

    /// Adds the level of a tensor type, and returns the field of its values. `None` for any other type.
    fn push_extension<'a>(
        &mut self,
        column: &Field,
        field: &Field,
        storage: &'a DataType,
    ) -> Result<Option<&'a Field>> {
        let Some(name) = field.extension_type_name() else { return self.push_unnamed(storage) };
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
            VARIABLE_SHAPE_TENSOR => {
                let expected = "a struct of a \"data\" list and a fixed-size \"shape\" of int32";
                let (child, link, tensors) =
                    tensor_parts(storage).ok_or_else(|| stored_as(expected))?;
                let Extents::List(_, Link::Fixed(rank), DType::I32) = tensors.extents else {
                    return Err(stored_as(expected));
                };
                (child, link, TensorMetadata::parse(column, json, Some(rank))?, Some(tensors))
            }
            _ => {
                let declared = match third_party::parse(column, name, json) {
                    Err(Error::Metadata { .. }) if self.is_stated => None,
                    declared => declared?,
                };
                let Some(Declared { shape, dtype }) = declared else {
                    return self.push_unnamed(storage);
                };
                self.dtype = dtype;
                let (child, link, shape, tensors) = match shape {
                    DeclaredShape::Nested(shape) => {
                        (self.nested, self.is_declared) = (Some((self.dims.len(), shape)), true);
                        return Ok(None);
                    }
                    DeclaredShape::Flat(shape) => {
                        let (child, link) =
                            list_parts(storage).ok_or_else(|| stored_as("a list"))?;
                        check_size(column, &shape, link)?;
                        (child, link, shape, None)
                    }
                    DeclaredShape::Tensors(rank) => {
                        let parts = tensor_parts(storage)
                            .filter(|_| rank.is_some() || self.dims.is_empty());
                        let (child, link, tensors) = parts.ok_or_else(|| {
                            stored_as("a struct of a \"data\" and a \"shape\" list")
                        })?;
                        self.lacks_rank = rank.or(self.rank).is_none();
                        (child, link, vec![None; rank.or(self.rank).unwrap_or(1)], Some(tensors))
                    }
                    DeclaredShape::Images(channels) => {
                        let (child, link, tensors) = image_parts(storage).ok_or_else(|| {
                            stored_as("a struct of \"data\", \"height\", \"width\" and \"channel\"")
                        })?;
                        (child, link, vec![None, None, channels], Some(tensors))
                    }
                };
                (child, link, TensorMetadata { shape, ..TensorMetadata::default() }, tensors)
            }
        };
        self.declare(axes.names, axes.permutation);
        self.push_axes(link, &axes.shape, tensors).map(|()| Some(child))
    }

    /// Adds the level of a struct that no metadata names: Spark's vector, or a tensor whose shape the
    /// caller states.
    fn push_unnamed<'a>(&mut self, storage: &'a DataType) -> Result<Option<&'a Field>> {
        let rank = self.rank.filter(|_| self.is_stated && self.dims.is_empty());
        let stated = || match rank? {
            3 => tensor_parts(storage).or_else(|| image_parts(storage)).zip(rank),
            _ => tensor_parts(storage).zip(rank),
        };
        let Some(((child, link, tensors), rank)) =
            vector_parts(storage).zip(Some(1)).or_else(stated)
        else {
            return Ok(None);
        };
        self.push_axes(link, &vec![None; rank], Some(tensors)).map(|()| Some(child))
    }

    /// Ends the chain. Bytes that are stated to be `stored` numbers add a level of their own.
    fn push_values(
        &mut self,
        column: &Field,
        field: &Field,
        data_type: &DataType,
        stored: Option<DType>,
    ) -> Result<(Encoding, Values)> {
        let own = encoding(column, field, data_type);
        let Some(dtype) = stored else { return own };
        let binary = match (data_type, own) {
            (_, Ok((Encoding::Null, _))) => return Ok((Encoding::Null, Values::Numbers(dtype))),
            (_, Ok(own)) if own.0 == Encoding::Plain(dtype) => return Ok(own),
            (DataType::FixedSizeBinary(width @ 0..), Err(_)) => {
                Binary::Fixed(width.cast_unsigned())
            }
            (DataType::Binary, _) => Binary::Offsets(DType::I32),
            (DataType::LargeBinary, _) => Binary::Offsets(DType::I64),
            (DataType::BinaryView, _) => Binary::Views,
            _ => {
                let hint = "only plain bytes can be `stored` numbers; leave that out, and cast with `dtype`";
                return Err(Error::unsupported(column, hint));
            }
        };
        let size = dtype.size() as u32;
        let length = match binary {
            Binary::Fixed(width) if width.is_multiple_of(size) => Some((width / size) as usize),
            _ => None,
        };
        self.push_axes(Link::Bytes(binary, size), &[length], None)?;
        Ok((Encoding::Plain(dtype), Values::Numbers(dtype)))
    }

    /// Checks the shape and `dtype` that another writer's type declares, and adopts the declared lengths.
    fn check_declared(&mut self, column: &Field, encoding: Encoding) -> Result<()> {
        let contradicts = |what: String| {
            broken(
                column.name(),
                format!("it declares {what}, and the data is {}", brief(column.data_type())),
            )
        };
        if let Some(dtype) =
            self.dtype.filter(|&dtype| encoding != Encoding::Null && dtype != encoding.dtype())
        {
            return Err(contradicts(dtype.to_string()));
        }
        let Some((first, declared)) = self.nested.take() else { return Ok(()) };
        let dims = &mut self.dims[first..];
        let agree = |(own, declared): (&mut Option<usize>, &Option<usize>)| {
            *own = own.or(*declared);
            declared.is_none() || own == declared
        };
        if dims.len() == declared.len() && dims.iter_mut().zip(&declared).all(agree) {
            return Ok(());
        }
        Err(contradicts(format!("the shape {}", describe_shape(&declared))))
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

    /// Reads a flat list in the `stated` shape. One free axis is worked out from the list's length.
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
