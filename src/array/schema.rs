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

/// Each thread remembers this many schemas, of at most this many bytes.
const REMEMBERED: (usize, usize) = (4, 1 << 20);

#[derive(Default)]
struct RecentFields {
    /// The fingerprint that is being looked for, kept for its room.
    bytes: Vec<u8>,
    /// The latest comes first.
    fields: Vec<(Box<[u8]>, FieldRef)>,
}

/// A field of a struct that Arrow cannot read becomes a stand-in: see `types::check_readable`.
///
/// A loop imports the same schemas again and again, and making their fields costs more than a small
/// batch's values do. So they are remembered by all their bytes, which a changed one cannot share.
pub(crate) fn import_field(schema: &FFI_ArrowSchema) -> Result<FieldRef> {
    thread_local! {
        static MEMORY: RefCell<RecentFields> = RefCell::default();
    }
    MEMORY
        .try_with(|memory| memory.borrow_mut().import(schema))
        .unwrap_or_else(|_| RecentFields::default().import(schema))
}

impl RecentFields {
    #[inline]
    fn import(&mut self, schema: &FFI_ArrowSchema) -> Result<FieldRef> {
        self.bytes.clear();
        fingerprint(schema, &mut self.bytes)?;
        if let Some((_, field)) = self.fields.iter().find(|known| *known.0 == *self.bytes) {
            return Ok(field.clone());
        }
        let bytes = std::mem::take(&mut self.bytes);
        // Arrow panics at text that is not UTF-8, and at missing children.
        let field = crate::unwind::catch(|| {
            Field::try_from(schema).or_else(|error| readable_part(schema).ok_or(error))
        });
        let field =
            FieldRef::from(field.map_err(|_| Error::descriptor("the schema is malformed"))??);
        check_type(field.data_type())?;
        if bytes.len() <= REMEMBERED.1 {
            self.fields.truncate(REMEMBERED.0 - 1);
            self.fields.insert(0, (bytes.into(), field.clone()));
        }
        Ok(field)
    }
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
