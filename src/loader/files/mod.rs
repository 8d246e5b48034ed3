//! Parquet and Arrow IPC files as counted fragments: row groups and record batches.

mod ahead;
mod fetch;
mod find;
mod footer;
mod formats;
mod handle;
mod ipc;
mod ipc_body;
mod local;
mod parquet;
mod partitions;
mod pass;
mod store;
mod tree;

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_buffer::BooleanBuffer;
use arrow_schema::{DataType, Field, Fields};

pub(crate) use self::find::find;
pub(crate) use self::partitions::partitions;
use self::pass::{Files, Pass};
pub use self::store::Store;
use self::tree::name;
use super::options::{Filter, LoaderOptions};
use super::source::filter;
use super::source::fragments::{Catalog, Fragment};
use crate::error::Result;
use crate::unwind;

/// The rows that pass the options' filters, of the files at `paths`, of which there is at least one.
pub(crate) fn catalog(
    store: Option<Arc<dyn Store>>,
    paths: Vec<PathBuf>,
    options: &LoaderOptions,
) -> Result<Catalog> {
    let partitions = partitions(&paths)?;
    let open = |kept: &BooleanBuffer| {
        let files = kept.set_indices().map(|file| (paths[file].clone(), partitions.slice(file, 1)));
        open(store.clone(), files.collect(), options)
    };
    let is_candidate = |path| options.candidates.get(&name(path)).is_none_or(|it| !it.is_empty());
    let candidates = BooleanBuffer::from_iter(paths.iter().map(PathBuf::as_path).map(is_candidate));

    // A filter that fails on the folders' values may be meant for the files' own columns of those names.
    let (mut kept, mut by_folders, mut by_rows) = (candidates.clone(), Vec::new(), Vec::new());
    for filter in &options.filters {
        match unwind::catch(|| filter.passes(&partitions)) {
            Ok(Ok(passing)) => (kept, ()) = (&kept & &passing, by_folders.push(filter)),
            _ => by_rows.push(filter.clone()),
        }
    }
    let mut catalog = open(&kept)?;
    let is_own = |name: &String| catalog.variants.iter().any(|(_, own)| own.find(name).is_some());
    if by_folders.iter().any(|Filter { columns, .. }| columns.iter().any(is_own)) {
        (catalog, by_rows) = (open(&candidates)?, options.filters.clone());
    }
    if !catalog.fragments.is_empty() {
        filter::apply(&mut catalog, &by_rows, options)?;
    }
    Ok(catalog)
}

/// Reads the footer of each file, which comes with its row of the partitions.
fn open(
    store: Option<Arc<dyn Store>>,
    files: Vec<(PathBuf, RecordBatch)>,
    options: &LoaderOptions,
) -> Result<Catalog> {
    let Some(partitions) = files.first().map(|(_, row)| row.schema_ref().fields().clone()) else {
        let mut names = options.columns().unwrap_or_default();
        names.sort_unstable();
        names.dedup();
        let untyped = names.iter().map(|name| Field::new(name, DataType::Null, true)).collect();
        return Ok(Catalog::new(untyped, Vec::new(), |_| unreachable!("it has no fragments")));
    };
    let tested = options.filters.iter().flat_map(|it| it.columns.iter().cloned());
    let columns = options.columns().map(|own| own.into_iter().chain(tested).collect());
    let files = Arc::new(Files::open(store, files, columns, options)?);

    let (mut fragments, mut variants, mut seen) = (Vec::new(), Vec::new(), HashSet::new());
    for (name, summary) in files.summaries() {
        let name: Arc<str> = name.into();
        let fragment = |&rows| Fragment::new(name.clone(), rows, summary.seeks);
        fragments.extend(summary.row_counts.iter().map(fragment));
        // Writers make up the types of a file without rows.
        if summary.row_counts.iter().any(|&rows| rows > 0) && seen.insert(summary.fields.as_ptr()) {
            variants.push((name, summary.fields.clone()));
        }
    }
    let first = files.summaries().map(|(_, it)| &it.fields);
    let fields: Fields =
        variants.iter().map(|it| &it.1).chain(first).next().expect("there is a file").clone();
    let sizes = Some(files.sizes(options.memory.is_some())?);
    let begin = Arc::new(move |has_threads| Arc::new(Pass::new(&files, has_threads)) as _);
    Ok(Catalog { fields, variants, partitions, fragments, sizes, begin })
}
