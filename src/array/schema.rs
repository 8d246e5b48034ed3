//! Fields to and from C's `ArrowSchema`.

use std::cell::RefCell;

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_schema::{DataType, Field, FieldRef};

use super::ffi::fingerprint;
use super::types::{check_depth, child_types};
use crate::error::{Error, Result};

pub(crate) fn export_field(field: &Field) -> Result<FFI_ArrowSchema> {
    check_depth(field.data_type())?;
    Ok(FFI_ArrowSchema::try_from(field)?)
}

/// A schema whose bytes are more than this is not remembered.
const MOST_REMEMBERED: usize = 1 << 16;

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
    let field = crate::unwind::catch(|| Field::try_from(schema));
    let field = FieldRef::from(field.map_err(|_| Error::descriptor("the schema is malformed"))??);
    check_type(field.data_type())?;
    if bytes.len() <= MOST_REMEMBERED {
        let _ = LAST.try_with(|last| last.replace(Some((bytes, field.clone()))));
    }
    Ok(field)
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
