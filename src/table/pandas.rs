//! The index that pandas stores among a table's columns.

use std::cell::Cell;
use std::collections::HashMap;
use std::sync::Arc;

use serde_json::Value;
use serde_json::value::RawValue;

/// The names that a schema's `pandas` metadata lists as the index. Metadata that is not pandas' own
/// lists none. It describes every column, so each thread remembers the last that it has read.
pub(super) fn index_columns(json: &str) -> Arc<[String]> {
    thread_local! {
        static LAST: Cell<Option<(String, Arc<[String]>)>> = const { Cell::new(None) };
    }
    let known = LAST.try_with(Cell::take).ok().flatten().filter(|last| last.0 == json);
    let (json, names) = known.unwrap_or_else(|| (json.into(), parse(json).into()));
    _ = LAST.try_with(|last| last.set(Some((json, Arc::clone(&names)))));
    names
}

fn parse(json: &str) -> Vec<String> {
    // The other entries describe every column, and are only skipped.
    let entries: HashMap<String, &RawValue> = serde_json::from_str(json).unwrap_or_default();
    let listed =
        entries.get("index_columns").and_then(|list| serde_json::from_str(list.get()).ok());
    // A range is described by an object, and has no column.
    let name = |entry: Value| entry.as_str().map(String::from);
    Vec::into_iter(listed.unwrap_or_default()).filter_map(name).collect()
}
