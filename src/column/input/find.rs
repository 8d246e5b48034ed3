//! A record batch's column by name, at any depth of structs.

use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, DictionaryArray, RecordBatch, UInt64Array, make_array};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, FieldRef};

use crate::array::DeviceArray;
use crate::array::names::single_path;
use crate::array::types::item;
use crate::error::{Error, Result};

/// The column that `name` names, with the nulls of the structs around it.
pub(crate) fn find(batch: &RecordBatch, name: &str) -> Result<(FieldRef, ArrayRef)> {
    let fields = batch.schema_ref().fields();
    let path = single_path(fields, name)?;
    let (mut field, mut array) = (fields[path[0]].clone(), batch.column(path[0]).clone());
    for &index in &path[1..] {
        if item(field.data_type()).is_some() {
            let lists = DeviceArray::from_chunk(&field, &array)?.inner(index)?;
            (field, array) =
                (lists.field().as_ref().clone().with_name(name).into(), lists.to_arrow()?);
            continue;
        }
        let (DataType::Struct(fields), Some(parent)) = (field.data_type(), array.as_struct_opt())
        else {
            return Err(Error::unsupported(&field, "only a struct has fields"));
        };
        let child = with_nulls(parent.column(index), parent.nulls())?;
        let is_nullable = field.is_nullable() || fields[index].is_nullable();
        let own = fields[index].as_ref().clone().with_name(name).with_nullable(is_nullable);
        (field, array) = (own.with_data_type(child.data_type().clone()).into(), child);
    }
    Ok((field, array))
}

/// The array, null also wherever `nulls` is.
fn with_nulls(array: &ArrayRef, nulls: Option<&NullBuffer>) -> Result<ArrayRef> {
    Ok(match (array.data_type(), nulls) {
        (DataType::Null, _) | (_, None) => Arc::clone(array),
        // These have no bitmap of their own, and a dictionary's keys do.
        (DataType::RunEndEncoded(..) | DataType::Union(..), _) => {
            let keys = UInt64Array::new((0..array.len() as u64).collect(), nulls.cloned());
            Arc::new(DictionaryArray::try_new(keys, Arc::clone(array))?)
        }
        _ => {
            let nulls = NullBuffer::union(nulls, array.nulls());
            make_array(array.to_data().into_builder().nulls(nulls).build()?)
        }
    })
}
