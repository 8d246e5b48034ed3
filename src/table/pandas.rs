//! The index that pandas stores among a table's columns.

use std::collections::HashMap;

use serde_json::Value;
use serde_json::value::RawValue;

/// The names that a schema's `pandas` metadata lists as the index. Metadata that is not pandas' own
/// lists none.
pub(super) fn index_columns(json: &str) -> Vec<String> {
    // The other entries describe every column, and are only skipped.
    let entries: HashMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
    let listed =
        entries.get("index_columns").and_then(|list| serde_json::from_str(list.get()).ok());
    // A range is described by an object, and has no column.
    let name = |entry: Value| entry.as_str().map(String::from);
    Vec::into_iter(listed.unwrap_or_default()).filter_map(name).collect()
}
