//! Fields to and from C's `ArrowSchema`.

use std::cell::RefCell;
use std::ffi::{CStr, c_char};

use arrow_array::ffi::FFI_ArrowSchema;
use arrow_schema::{DataType, Field, FieldRef};

use super::node::{check_depth, child_types};
use crate::column::plan::check_nesting;
use crate::error::{Error, Result};

pub(crate) fn export_field(field: &Field) -> Result<FFI_ArrowSchema> {
    check_depth(field.data_type())?;
    Ok(FFI_ArrowSchema::try_from(field)?)
}

/// The start of C's `ArrowSchema`. `FFI_ArrowSchema` has the same layout, and shows its text only
/// by checking or copying it.
#[repr(C)]
struct RawSchema {
    format: *const c_char,
    name: *const c_char,
    metadata: *const c_char,
    flags: i64,
    n_children: i64,
    children: *const *const RawSchema,
    dictionary: *const RawSchema,
}

/// A schema whose bytes are more than this is not remembered.
const MOST_REMEMBERED: usize = 1 << 16;

/// A loop imports one schema again and again, and making its fields costs more than a small batch's
/// values do. So each thread remembers its last.
pub(crate) fn import_field(schema: &FFI_ArrowSchema) -> Result<FieldRef> {
    thread_local! {
        static LAST: RefCell<Option<(Vec<u8>, FieldRef)>> = const { RefCell::new(None) };
    }
    if schema.release().is_none() {
        return Err(Error::descriptor("the schema has been released"));
    }
    let mut bytes = Vec::with_capacity(1000);
    // SAFETY: a live `FFI_ArrowSchema` follows the specification, and starts with a `RawSchema`.
    unsafe { flatten(std::ptr::from_ref(schema).cast(), 0, &mut bytes) }?;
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

/// Appends everything that a schema says, such that different schemas give different bytes.
///
/// # Safety
/// Every pointer in the tree is null or as the specification has it.
unsafe fn flatten(schema: *const RawSchema, depth: usize, bytes: &mut Vec<u8>) -> Result<()> {
    check_nesting(depth)?;
    let malformed = || Error::descriptor("the schema has a null pointer or a negative count");
    // SAFETY: passed on from the caller. The metadata is a count, and then that many keys and
    // values, each after its length.
    unsafe {
        let schema =
            schema.as_ref().filter(|schema| !schema.format.is_null()).ok_or_else(malformed)?;
        for text in [schema.format, schema.name] {
            bytes.extend_from_slice(
                if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_bytes_with_nul(),
            );
        }
        let mut end = 0;
        if !schema.metadata.is_null() {
            let count = |at: usize| {
                usize::try_from(schema.metadata.add(at).cast::<i32>().read_unaligned())
                    .map_err(|_| malformed())
            };
            end = (0..2 * count(0)?).try_fold(4, |end, _| Ok::<_, Error>(end + 4 + count(end)?))?;
        }
        let counts =
            [end as i64, schema.flags, schema.n_children, i64::from(schema.dictionary.is_null())];
        bytes.extend_from_slice(bytemuck::bytes_of(&counts));
        if end > 0 {
            bytes.extend_from_slice(std::slice::from_raw_parts(schema.metadata.cast(), end));
        }
        let children = usize::try_from(schema.n_children)
            .ok()
            .filter(|&count| count == 0 || !schema.children.is_null());
        for index in 0..children.ok_or_else(malformed)? {
            flatten(schema.children.add(index).read_unaligned(), depth + 1, bytes)?;
        }
        if schema.dictionary.is_null() {
            Ok(())
        } else {
            flatten(schema.dictionary, depth + 1, bytes)
        }
    }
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
