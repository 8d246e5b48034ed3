//! Fields to and from C's `ArrowSchema`.

use std::cell::RefCell;

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_schema::{DataType, Field, FieldRef};

use super::ffi::fingerprint;
use super::types::{check_depth, child_types, unreadable_field};
use crate::error::{Error, Result};

pub(crate) fn export_field(field: &Field) -> Result<FFI_ArrowSchema> {
    check_depth(field.data_type())?;
    Ok(FFI_ArrowSchema::try_from(field)?)
}

/// A schema whose bytes are more than this is not remembered.
const MOST_REMEMBERED: usize = 1 << 16;

/// A field of a struct that Arrow cannot read becomes a stand-in: see `types::check_readable`.
///
/// A loop imports one schema again and again, and making its fields costs more than a small batch's
/// values do. So each thread remembers its last.
pub(crate) fn import_field(schema: &FFI_ArrowSchema) -> Result<FieldRef> {
    thread_local! {
        static LAST: RefCell<Option<(Vec<u8>, FieldRef)>> = const { RefCell::new(None) };
    }
    let bytes = fingerprint(schema)?;
    let remembered = LAST.try_with(|last| {
        last.borrow().as_ref().filter(|last| last.0 == bytes).map(|last| last.1.clone())
    });
    if let Ok(Some(field)) = remembered {
        return Ok(field);
    }
    // Arrow panics at text that is not UTF-8, and at missing children.
    let field = crate::unwind::catch(|| {
        Field::try_from(schema).or_else(|error| readable_part(schema).ok_or(error))
    });
    let field = FieldRef::from(field.map_err(|_| Error::descriptor("the schema is malformed"))??);
    check_type(field.data_type())?;
    if bytes.len() <= MOST_REMEMBERED {
        let _ = LAST.try_with(|last| last.replace(Some((bytes, field.clone()))));
    }
    Ok(field)
}

/// A struct with a stand-in for each field that Arrow cannot read, such as Polars' 128-bit integers.
fn readable_part(schema: &FFI_ArrowSchema) -> Option<Field> {
    if schema.format() != "+s" || schema.dictionary().is_some() {
        return None;
    }
    let name = |schema: &FFI_ArrowSchema| schema.name().unwrap_or_default().to_owned();
    let field = |child| {
        let own = Field::try_from(child).ok().or_else(|| readable_part(child));
        own.unwrap_or_else(|| unreadable_field(&name(child), child.format()))
    };
    let fields: Vec<Field> = schema.children().map(field).collect();
    Some(
        Field::new_struct(name(schema), fields, schema.nullable())
            .with_metadata(schema.metadata().ok()?),
    )
}

/// What Arrow's own import lets through, and its arrays then panic at.
fn check_type(data_type: &DataType) -> Result<()> {
    let valid = match data_type {
        DataType::FixedSizeBinary(size) | DataType::FixedSizeList(_, size) => *size >= 0,
        DataType::Dictionary(keys, _) => keys.is_dictionary_key_type(),
        DataType::RunEndEncoded(ends, _) => ends.data_type().is_run_ends_type(),
        DataType::Map(entries, _) => {
            matches!(entries.data_type(), DataType::Struct(fields) if fields.len() == 2)
        }
        _ => true,
    };
    if !valid {
        return Err(Error::descriptor(format!("{data_type} is not a valid type")));
    }
    child_types(data_type).into_iter().try_for_each(check_type)
}
