//! What an Arrow type says about its buffers and children.

use arrow_schema::extension::{EXTENSION_TYPE_METADATA_KEY, EXTENSION_TYPE_NAME_KEY};
use arrow_schema::{ArrowError, DataType, Field, FieldRef, Fields, UnionMode};
use smallvec::SmallVec;

use crate::dtype::DType;
use crate::error::{Error, Label, Result};

const MAX_NESTING: usize = 64;

pub(crate) fn check_nesting(found: usize) -> Result<()> {
    if found > MAX_NESTING {
        return Err(Error::limit("the nesting of the type", MAX_NESTING, found));
    }
    Ok(())
}

/// Bounds the recursion of everything that follows a type.
pub(crate) fn check_depth(data_type: &DataType) -> Result<()> {
    fn visit(data_type: &DataType, depth: usize) -> Result<()> {
        check_nesting(depth)?;
        child_types(data_type).into_iter().try_for_each(|child| visit(child, depth + 1))
    }
    visit(data_type, 0)
}

/// The fields of a type's children. A dictionary's values have none.
pub(crate) fn child_fields(data_type: &DataType) -> SmallVec<[&FieldRef; 2]> {
    use DataType::*;
    match data_type {
        List(child)
        | LargeList(child)
        | ListView(child)
        | LargeListView(child)
        | FixedSizeList(child, _)
        | Map(child, _) => [child].into_iter().collect(),
        Struct(fields) => fields.iter().collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field).collect(),
        RunEndEncoded(ends, values) => [ends, values].into(),
        _ => SmallVec::new(),
    }
}

/// The field of a list's items, for any kind of list.
pub(crate) fn item(data_type: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => Some(item),
        FixedSizeList(item, _) => Some(item),
        _ => None,
    }
}

/// The same kind of list as `lists`, of other items.
pub(crate) fn with_item(lists: &DataType, item: FieldRef) -> DataType {
    use DataType::*;
    match *lists {
        LargeList(_) => LargeList(item),
        ListView(_) => ListView(item),
        LargeListView(_) => LargeListView(item),
        FixedSizeList(_, size) => FixedSizeList(item, size),
        _ => List(item),
    }
}

/// The fields of a struct, or of the structs in lists of any depth.
pub(crate) fn struct_fields(mut data_type: &DataType) -> Option<&Fields> {
    while let Some(item) = item(data_type) {
        data_type = item.data_type();
    }
    if let DataType::Struct(fields) = data_type { Some(fields) } else { None }
}

/// The types of a node's children, among which a dictionary's values count.
pub(crate) fn child_types(data_type: &DataType) -> SmallVec<[&DataType; 2]> {
    match data_type {
        DataType::Dictionary(_, values) => [&**values].into_iter().collect(),
        _ => child_fields(data_type).into_iter().map(|field| field.data_type()).collect(),
    }
}

/// The type of the offsets, for a type that has one more of them than rows.
pub(crate) fn offset_type(data_type: &DataType) -> Option<DType> {
    match data_type {
        DataType::Utf8 | DataType::Binary | DataType::List(_) | DataType::Map(..) => {
            Some(DType::I32)
        }
        DataType::LargeUtf8 | DataType::LargeBinary | DataType::LargeList(_) => Some(DType::I64),
        _ => None,
    }
}

/// The type of the offsets and sizes, for a list view.
pub(super) fn view_type(data_type: &DataType) -> Option<DType> {
    match data_type {
        DataType::ListView(_) => Some(DType::I32),
        DataType::LargeListView(_) => Some(DType::I64),
        _ => None,
    }
}

/// How many of an array's first buffers say where its values are.
pub(super) fn structure_buffers(data_type: &DataType) -> usize {
    use DataType::*;
    match data_type {
        ListView(_) | LargeListView(_) | Union(_, UnionMode::Dense) => 2,
        Utf8View | BinaryView | Dictionary(..) | Union(..) => 1,
        _ => offset_type(data_type).is_some().into(),
    }
}

/// The bytes of each value, for numbers and fixed-size binary values.
pub(super) fn fixed_width(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::FixedSizeBinary(width) => Some(*width as usize),
        _ => data_type.primitive_width(),
    }
}

/// How many child slots each row takes, for a type whose offset applies to its children.
pub(crate) fn slots_per_row(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::Struct(_) | DataType::Union(_, UnionMode::Sparse) => Some(1),
        DataType::FixedSizeList(_, size) => Some(*size as usize),
        _ => None,
    }
}

/// The element type of an integer, float or temporal column.
#[inline]
pub(crate) fn native_dtype(data_type: &DataType) -> Option<DType> {
    use DataType::*;
    Some(match data_type {
        Int8 => DType::I8,
        Int16 => DType::I16,
        Int32 | Date32 | Time32(_) => DType::I32,
        Int64 | Date64 | Time64(_) | Timestamp(..) | Duration(_) => DType::I64,
        UInt8 => DType::U8,
        UInt16 => DType::U16,
        UInt32 => DType::U32,
        UInt64 => DType::U64,
        Float16 => DType::F16,
        Float32 => DType::F32,
        Float64 => DType::F64,
        _ => return None,
    })
}

const UNREADABLE: &str = "arrow_device.unreadable";

/// Stands in for a column of a C schema that Arrow cannot read, so that the others can still be used.
/// `format` is its type in the C interface.
pub(super) fn unreadable_field(name: &str, format: &str) -> Field {
    extension_field(name, DataType::Struct(Fields::empty()), UNREADABLE, format)
}

/// A nullable field of an extension type.
pub(crate) fn extension_field(
    name: &str,
    storage: DataType,
    extension: &str,
    metadata: &str,
) -> Field {
    let mut field = Field::new(name, storage, true);
    for (key, value) in
        [(EXTENSION_TYPE_NAME_KEY, extension), (EXTENSION_TYPE_METADATA_KEY, metadata)]
    {
        field.metadata_mut().insert(key.to_owned(), value.to_owned());
    }
    field
}

#[inline]
pub(crate) fn is_unreadable(field: &Field) -> bool {
    matches!(field.data_type(), DataType::Struct(fields) if fields.is_empty())
        && field.extension_type_name() == Some(UNREADABLE)
}

/// Refuses a type that has such a column, for a call that would pass it on.
pub(crate) fn check_readable(field: &Field) -> Result<()> {
    match field.data_type() {
        _ if is_unreadable(field) => Err(Error::Arrow(ArrowError::CDataInterface(format!(
            "{} has the format {:?} or metadata that Arrow's Rust crates do not read; cast it, pass its values without their field, or leave it out of the `columns`",
            Label(field.name()),
            field.extension_type_metadata().unwrap_or_default(),
        )))),
        DataType::Struct(fields) => fields.iter().try_for_each(|field| check_readable(field)),
        _ => Ok(()),
    }
}

/// Checks that an array of the type `found` can be read under `field`.
pub(super) fn check_type(field: &Field, found: &DataType) -> Result<()> {
    if stands_for(field.data_type(), found) {
        return Ok(());
    }
    let reason = format!("its field says {} and its array is {found}", field.data_type());
    Err(Error::MalformedColumn { column: field.name().clone(), reason })
}

/// Whether buffers of the type `found` mean the same under the type `expected`. The names of lists'
/// items may differ, and so may metadata that only one of the two has.
pub(crate) fn stands_for(expected: &DataType, found: &DataType) -> bool {
    use DataType::*;
    let same = |a: &FieldRef, b: &FieldRef| {
        std::ptr::eq(&**a, &**b) || (!contradict(a, b) && stands_for(a.data_type(), b.data_type()))
    };
    match (expected, found) {
        (List(a), List(b))
        | (LargeList(a), LargeList(b))
        | (ListView(a), ListView(b))
        | (LargeListView(a), LargeListView(b)) => same(a, b),
        // Libraries disagree on what a map's key and value are called.
        (Map(a, _), Map(b, _)) => match (a.data_type(), b.data_type()) {
            (Struct(a), Struct(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
            }
            _ => false,
        },
        // Arrow calls unions equal in any order of their fields, but their children go by position.
        (Union(a, a_mode), Union(b, b_mode)) => {
            (a.len(), a_mode) == (b.len(), b_mode)
                && a.iter().zip(b.iter()).all(|(a, b)| a.0 == b.0 && same(a.1, b.1))
        }
        (FixedSizeList(a, a_size), FixedSizeList(b, b_size)) => a_size == b_size && same(a, b),
        (RunEndEncoded(a_ends, a), RunEndEncoded(b_ends, b)) => same(a_ends, b_ends) && same(a, b),
        (Dictionary(a_keys, a), Dictionary(b_keys, b)) => a_keys == b_keys && stands_for(a, b),
        (Struct(a), Struct(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.name() == b.name() && same(a, b))
        }
        _ => expected == found,
    }
}

/// Whether both fields name an extension type, and not the same one with the same metadata.
pub(crate) fn contradict(a: &Field, b: &Field) -> bool {
    let Some(names) = a.extension_type_name().zip(b.extension_type_name()) else { return false };
    let [a, b] = [a, b].map(|field| field.extension_type_metadata().unwrap_or_default());
    // Writers differ in spacing, in the order of keys, and in whether they write an absent one.
    let entries = |json: &str| {
        let json = if json.trim().is_empty() { "{}" } else { json };
        let mut value: serde_json::Value = serde_json::from_str(json).ok()?;
        if let Some(object) = value.as_object_mut() {
            object.retain(|_, value| !value.is_null());
        }
        Some(value)
    };
    names.0 != names.1 || (a != b && entries(a).is_none_or(|a| Some(a) != entries(b)))
}
