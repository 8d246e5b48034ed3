//! Matching the Rust type of some `Vec`s with an Arrow type, one level at a time.

use arrow_schema::{DataType, Field, Fields, IntervalUnit, TimeUnit};

use crate::array::detach::Prepare;
use crate::array::types::{native_dtype, offset_type};
use crate::column::{element_storage, extension_dtype};
use crate::dtype::DType;
use crate::error::{Error, Label, Result, brief};

/// A Rust type that implements `Vecs`, as a value.
pub(super) enum Kind {
    Values(&'static ValueType),
    /// A `String`, which is a column only inside a list.
    Text,
    Bits,
    Nullable(&'static Self),
    /// With the type of the offsets.
    List(&'static ValueType, &'static Self),
    /// With the type of the keys.
    Dictionary(&'static ValueType, &'static Self),
    Fields(&'static [&'static Self]),
}

/// A Rust type that implements `Value`, as a value.
pub(super) struct ValueType {
    pub(super) size: usize,
    /// `None` if no tensor has such elements. Then `is_stored_in` tells the Arrow type.
    pub(super) dtype: Option<DType>,
    pub(super) is_stored_in: fn(&DataType) -> bool,
    pub(super) prepare: Prepare,
}

impl Kind {
    /// The number of parts, among which an absent bitmap counts.
    pub(super) fn parts(&self) -> usize {
        match self {
            Self::Values(_) | Self::Text | Self::Bits => 1,
            Self::Nullable(inner) | Self::List(_, inner) | Self::Dictionary(_, inner) => {
                1 + inner.parts()
            }
            Self::Fields(kinds) => kinds.iter().map(|kind| kind.parts()).sum(),
        }
    }
}

/// One array of a column's tree, as its field describes it.
#[derive(Clone, Copy)]
pub(super) struct TypeLevel<'a> {
    parent: Option<&'a TypeLevel<'a>>,
    /// Empty for a list's items and a dictionary's values, which go by their parent's name.
    name: &'a str,
    pub(super) data_type: &'a DataType,
    extension: Option<&'a str>,
    pub(super) is_nullable: bool,
}

/// What one array of the tree consists of, besides its validity bitmap.
pub(super) enum Contents<'a> {
    /// This many values for each row.
    Values(&'static ValueType, usize),
    Bits,
    /// Offsets and bytes, which are text or else binary.
    Bytes {
        offsets: &'static ValueType,
        is_text: bool,
    },
    List(&'static ValueType, &'static Kind, TypeLevel<'a>),
    FixedList(usize, &'static Kind, TypeLevel<'a>),
    Dictionary(&'static ValueType, &'static Kind, TypeLevel<'a>),
    Struct(&'static [&'static Kind], &'a Fields),
}

impl<'a> TypeLevel<'a> {
    /// A column, or with a `parent` a struct's field.
    pub(super) fn new(field: &'a Field, parent: Option<&'a Self>) -> Self {
        let (name, data_type, is_nullable) = (field.name(), field.data_type(), field.is_nullable());
        Self { parent, name, data_type, extension: field.extension_type_name(), is_nullable }
    }

    /// The column's name, as `a.b` for a struct's field.
    pub(super) fn column(&self) -> String {
        let names = std::iter::successors(Some(self), |it| it.parent).map(|it| it.name);
        let names: Vec<_> = names.filter(|name| !name.is_empty()).collect();
        names.into_iter().rev().collect::<Vec<_>>().join(".")
    }

    /// Whether `kind` has a validity bitmap for this array, and what else the array consists of.
    pub(super) fn contents(&'a self, kind: &'static Kind) -> Result<(bool, Contents<'a>)> {
        use DataType::*;
        let (is_nullable, kind) =
            if let Kind::Nullable(inner) = kind { (true, *inner) } else { (false, kind) };
        let item = |field| Self { name: "", ..Self::new(field, Some(self)) };
        let has_offsets = |it: &ValueType| it.dtype == offset_type(self.data_type);
        let contents = match (self.data_type, kind) {
            (FixedSizeList(field, size @ 0..), _) => {
                Contents::FixedList(*size as usize, kind, item(field))
            }
            (Boolean, Kind::Bits) => Contents::Bits,
            (Utf8 | LargeUtf8, Kind::List(offsets, Kind::Text)) if has_offsets(offsets) => {
                Contents::Bytes { offsets, is_text: true }
            }
            (Binary | LargeBinary, Kind::List(offsets, Kind::Values(bytes)))
                if has_offsets(offsets) && bytes.dtype == Some(DType::U8) =>
            {
                Contents::Bytes { offsets, is_text: false }
            }
            (List(field) | LargeList(field), Kind::List(offsets, inner))
                if has_offsets(offsets) =>
            {
                Contents::List(offsets, inner, item(field))
            }
            (Map(entries, _), Kind::List(offsets, pair @ Kind::Fields([_, _])))
                if has_offsets(offsets) && matches!(entries.data_type(), Struct(_)) =>
            {
                Contents::List(offsets, pair, item(entries))
            }
            (Dictionary(key_type, data_type), Kind::Dictionary(keys, inner))
                if key_type.is_integer() && keys.dtype == native_dtype(key_type) =>
            {
                let values =
                    Self { parent: Some(self), name: "", data_type, is_nullable: true, ..*self };
                Contents::Dictionary(keys, inner, values)
            }
            (Struct(fields), Kind::Fields(kinds)) if kinds.len() == fields.len() => {
                Contents::Struct(kinds, fields)
            }
            (FixedSizeBinary(width @ 0..), Kind::Values(bytes))
                if bytes.dtype == Some(DType::U8) =>
            {
                Contents::Values(bytes, *width as usize)
            }
            (_, Kind::Values(values)) if self.stores(values) => Contents::Values(values, 1),
            _ => return Err(self.mismatch()),
        };
        Ok((is_nullable, contents))
    }

    fn stores(&self, values: &ValueType) -> bool {
        let Some(dtype) = values.dtype else { return (values.is_stored_in)(self.data_type) };
        // Without an extension name, as from an array alone, the caller's type says what the bytes are.
        let is_named = self.extension.and_then(extension_dtype).is_none_or(|named| named == dtype);
        number_type(self.data_type) == Some(dtype)
            || (is_named && element_storage(dtype) == *self.data_type)
    }

    #[cold]
    fn mismatch(&self) -> Error {
        let (column, data_type) = (self.column(), self.data_type.clone());
        let Some(rust) = rust_type(self.data_type) else {
            let hint = "views, runs, unions and nulls without a type are not plain Vecs; cast it to a type that is";
            return Error::UnsupportedType { column, data_type, hint };
        };
        Error::invalid(format!(
            "{} has type {}, whose Vecs are `{rust}`, with a `Nullable` around any level that has nulls; use that type",
            Label(&column),
            brief(&data_type),
        ))
    }
}

/// The element type of numbers, and of the times and decimals that are stored as one integer.
fn number_type(data_type: &DataType) -> Option<DType> {
    use DataType::*;
    match data_type {
        Time32(TimeUnit::Microsecond | TimeUnit::Nanosecond)
        | Time64(TimeUnit::Second | TimeUnit::Millisecond) => None,
        Decimal32(..) | Interval(IntervalUnit::YearMonth) => Some(DType::I32),
        Decimal64(..) => Some(DType::I64),
        _ => native_dtype(data_type),
    }
}

/// The Rust type to ask for, for a message. `None` if there is none.
fn rust_type(data_type: &DataType) -> Option<String> {
    use DataType::*;
    let large = if offset_type(data_type) == Some(DType::I64) { ", i64" } else { "" };
    let number = |data_type| {
        let name = number_type(data_type)?.to_string();
        Some(format!("{}{}", &name[..1], name.trim_start_matches(char::is_alphabetic)))
    };
    Some(match data_type {
        Boolean => "Bits".into(),
        Utf8 | LargeUtf8 => format!("List<String{large}>"),
        Binary | LargeBinary => format!("List<Vec<u8>{large}>"),
        FixedSizeBinary(0..) => "Vec<u8>".into(),
        FixedSizeList(item, 0..) => rust_type(item.data_type())?,
        List(item) | LargeList(item) | Map(item, _) => {
            format!("List<{}{large}>", rust_type(item.data_type())?)
        }
        Dictionary(keys, values) => {
            format!("Dictionary<{}, {}>", number(keys)?, rust_type(values)?)
        }
        Struct(fields) => {
            let types: Option<Vec<_>> = fields.iter().map(|it| rust_type(it.data_type())).collect();
            format!("({}{})", types?.join(", "), if fields.len() == 1 { "," } else { "" })
        }
        Decimal128(..) => "Vec<i128>".into(),
        Decimal256(..) => "Vec<i256>".into(),
        Interval(unit @ (IntervalUnit::DayTime | IntervalUnit::MonthDayNano)) => {
            format!("Vec<Interval{unit:?}>")
        }
        _ => format!("Vec<{}>", number(data_type)?),
    })
}

/// The kinds of a batch's columns, which are those of a tuple.
pub(super) fn columns(kind: &Kind, fields: &Fields) -> Result<&'static [&'static Kind]> {
    match kind {
        Kind::Fields(kinds) if kinds.len() == fields.len() => Ok(kinds),
        _ => Err(Error::invalid(format!(
            "the batch has {} columns; use a tuple with one entry for each, and for more than 16 go column by column",
            fields.len()
        ))),
    }
}
