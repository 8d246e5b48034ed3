//! The Arrow types that store a level or the values.

use arrow_schema::{DataType, Field};

use super::{Encoding, Extents, Link, Tensors, metadata};
use crate::array::types::{check_readable, is_unreadable, native_dtype};
use crate::column::row_type::Values;
use crate::dtype::DType;
use crate::error::{Error, Result};

/// The child of any kind of list, and how it is found.
pub(crate) fn list_parts(data_type: &DataType) -> Option<(&Field, Link)> {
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
pub(crate) fn tensor_parts(storage: &DataType) -> Option<(&Field, Link, Tensors)> {
    let DataType::Struct(fields) = storage else { return None };
    let ((values, data), (place, shape)) = (fields.find("data")?, fields.find("shape")?);
    let ((child, link), (extent, extents)) =
        (list_parts(data.data_type())?, list_parts(shape.data_type())?);
    let dtype = native_dtype(extent.data_type()).filter(|_| extent.data_type().is_integer())?;
    let extents = Extents::List(place, extents, dtype);
    (fields.len() == 2).then_some((child, link, Tensors { values, extents }))
}

/// The values of Daft's struct for an image, and where its other parts are.
pub(crate) fn image_parts(storage: &DataType) -> Option<(&Field, Link, Tensors)> {
    let DataType::Struct(fields) = storage else { return None };
    let (values, data) = fields.find("data")?;
    let (child, link) = list_parts(data.data_type())?;
    let integers = |name| {
        let (place, field) =
            fields.find(name).filter(|(_, field)| field.data_type().is_integer())?;
        Some((place, native_dtype(field.data_type())?))
    };
    let extents = Extents::Fields([integers("height")?, integers("width")?, integers("channel")?]);
    Some((child, link, Tensors { values, extents }))
}

/// Whether a struct has the fields of a variable-shape tensor or an image.
pub(crate) fn is_bare_tensor(storage: &DataType) -> bool {
    tensor_parts(storage).or_else(|| image_parts(storage)).is_some()
}

/// The values of Spark's struct for a vector, and where its other parts are.
pub(crate) fn vector_parts(storage: &DataType) -> Option<(&Field, Link, Tensors)> {
    let DataType::Struct(fields) = storage else { return None };
    let fields = Some(fields).filter(|fields| fields.len() == 4)?;
    let find = |name| fields.find(name).map(|(place, field)| (place, field.data_type()));
    let ((kind, DataType::Int8), (size, DataType::Int32)) = (find("type")?, find("size")?) else {
        return None;
    };
    let ((place, indices), (values, data)) = (find("indices")?, find("values")?);
    let ((index, indices), (child, link)) = (list_parts(indices)?, list_parts(data)?);
    let extents = Extents::Vector { kind, size, indices: (place, indices) };
    let is_vector = index.data_type() == &DataType::Int32 && child.data_type().is_floating();
    is_vector.then_some((child, link, Tensors { values, extents }))
}

pub(crate) fn broken(column: &str, reason: String) -> Error {
    Error::Metadata { column: column.into(), reason }
}

pub(crate) fn encoding(
    column: &Field,
    field: &Field,
    data_type: &DataType,
) -> Result<(Encoding, Values)> {
    let extension = field.extension_type_name();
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
    if is_unreadable(field) {
        check_readable(field)?;
    }
    let decimal = |width, scale| Ok((Encoding::Decimal { width, scale }, Values::Decimals));
    let hint = match *data_type {
        DataType::Boolean => return Ok((Encoding::Bits, Values::Numbers(DType::Bool))),
        DataType::Null => return Ok((Encoding::Null, Values::Unknown)),
        DataType::Decimal32(_, scale) => return decimal(4, scale),
        DataType::Decimal64(_, scale) => return decimal(8, scale),
        DataType::Decimal128(_, scale) => return decimal(16, scale),
        DataType::Decimal256(_, scale) => return decimal(32, scale),
        DataType::Struct(_) if is_bare_tensor(data_type) => {
            "it looks like a tensor whose type was dropped; pass the field that carries that (`table.select([name])` in pyarrow), or state its `shape` to `to_tensor`, with `None` for free axes"
        }
        DataType::Struct(_) if std::ptr::eq(data_type, column.data_type()) => {
            "a struct is several columns; name one as \"a.b\", or let `to_matrix` (in a loader, a matrix output) put them side by side"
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
        DataType::FixedSizeBinary(_)
        | DataType::Binary
        | DataType::LargeBinary
        | DataType::BinaryView => {
            "bytes are never guessed at; state what they are with `stored` in `to_tensor`, pass the field that carries their extension name, or leave them out of the `columns`"
        }
        _ if matches!(column.data_type(), DataType::Dictionary(..)) => {
            "its values are not numbers; for codes that are the same in every file, pass `pyarrow.compute.index_in` of it and a fixed list of the categories, or leave it out of the `columns`"
        }
        _ => {
            "strings are not numbers; leave them out of the `columns`, or encode them as lists of integers, which `pad` serves"
        }
    };
    Err(Error::unsupported(column, hint))
}

/// How a column of integers, floats, times or bools without an extension type stores them.
#[inline]
pub(crate) fn flat_encoding(field: &Field) -> Option<Encoding> {
    match field.data_type() {
        _ if !field.metadata().is_empty() && field.extension_type_name().is_some() => None,
        DataType::Boolean => Some(Encoding::Bits),
        data_type => native_dtype(data_type).map(Encoding::Plain),
    }
}
