//! The columns that `name=value` folders give their files.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{Array, ArrayRef, Int32Array, RecordBatch, RecordBatchOptions, StringArray};
use arrow_schema::{Field, Schema};
use percent_encoding::percent_decode_str;

use crate::error::Result;

const NULL: &str = "__HIVE_DEFAULT_PARTITION__";

/// One row for each file. As in pyarrow, a column is `int32` if all its values are, and otherwise text.
pub(crate) fn partitions(paths: &[PathBuf]) -> Result<RecordBatch> {
    let (mut names, mut values) = (Vec::new(), HashMap::new());
    let decode = |text| percent_decode_str(text).decode_utf8_lossy();
    for (file, path) in paths.iter().enumerate() {
        let folders = path.parent().into_iter().flatten();
        for (name, value) in folders.filter_map(|it| it.to_str()?.split_once('=')) {
            let column = values.entry(decode(name)).or_insert_with_key(|name| {
                names.push(name.clone());
                vec![None; paths.len()]
            });
            column[file] = Some(decode(value)).filter(|it| it != NULL);
        }
    }
    let column = |name| -> ArrayRef {
        let texts: &Vec<_> = &values[name];
        let numbers =
            texts.iter().map(|it| it.as_deref().map_or(Some(None), |it| number(it).map(Some)));
        match numbers.collect::<Option<Int32Array>>() {
            Some(numbers) => Arc::new(numbers),
            None => Arc::new(texts.iter().map(Option::as_deref).collect::<StringArray>()),
        }
    };
    let columns = Vec::from_iter(names.iter().map(column));
    let fields = names
        .iter()
        .zip(&columns)
        .map(|(name, it)| Field::new(&**name, it.data_type().clone(), true));
    let (schema, options) = (Schema::new(Vec::from_iter(fields)), RecordBatchOptions::new());
    Ok(RecordBatch::try_new_with_options(
        schema.into(),
        columns,
        &options.with_row_count(Some(paths.len())),
    )?)
}

/// As Arrow C++ reads one.
fn number(text: &str) -> Option<i32> {
    match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
        _ if text.contains('+') => None,
        Some(digits) => {
            u32::from_str_radix(digits, 16).ok().filter(|_| digits.len() <= 8).map(u32::cast_signed)
        }
        None => text.parse().ok(),
    }
}

/// `batch` with the columns of `constants`, which has one row.
pub(super) fn with_constants(batch: RecordBatch, constants: &RecordBatch) -> Result<RecordBatch> {
    if constants.num_columns() == 0 {
        return Ok(batch);
    }
    let (schema, mut columns, len) = batch.into_parts();
    columns.extend(constants.columns().iter().map(|one| -> ArrayRef {
        match one.as_primitive_opt::<Int32Type>() {
            _ if one.is_null(0) => arrow_array::new_null_array(one.data_type(), len),
            Some(number) => Arc::new(Int32Array::from_value(number.value(0), len)),
            None => Arc::new(StringArray::new_repeated(one.as_string::<i32>().value(0), len)),
        }
    }));
    let fields = schema.fields().iter().chain(constants.schema_ref().fields()).cloned();
    Ok(RecordBatch::try_new(Schema::new(Vec::from_iter(fields)).into(), columns)?)
}
