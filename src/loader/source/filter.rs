//! Finding the rows of each fragment that pass a loader's filters.

use arrow_array::{Array, RecordBatch, RecordBatchOptions};
use arrow_buffer::{BooleanBuffer, BooleanBufferBuilder};
use arrow_schema::Schema;

use super::counted::Counted;
use super::decode::miscounted;
use super::fragments::{Catalog, Reader};
use crate::column::Selection;
use crate::error::{Error, Origin, Result};
use crate::kernel::threads::max_threads;
use crate::loader::options::{Filter, LoaderOptions};
use crate::loader::order::FragmentRows;
use crate::loader::output::Output;
use crate::loader::parallel;
use crate::loader::window::opened::BatchValue;
use crate::table::batch::Batch;
use crate::tensor::Options;

impl Filter {
    /// Which rows pass, of a batch that has the filter's columns.
    pub(in crate::loader) fn passes(&self, batch: &RecordBatch) -> Result<BooleanBuffer> {
        let positions = self.columns.iter().map(|name| batch.schema_ref().index_of(name));
        let answer = (self.predicate)(&batch.project(&positions.collect::<Result<Vec<_>, _>>()?)?)?;
        if answer.len() != batch.num_rows() {
            let (found, rows) = (answer.len(), batch.num_rows());
            let reason =
                format!("the `filter` gave {found} answers for {rows} rows; give one for each");
            return Err(Error::invalid(reason));
        }
        Ok(answer
            .nulls()
            .map_or_else(|| answer.values().clone(), |it| answer.values() & it.inner()))
    }
}

/// Has `catalog` count only the rows that pass `filters`.
pub(in crate::loader) fn apply(
    catalog: &mut Catalog,
    filters: &[Filter],
    options: &LoaderOptions,
) -> Result<()> {
    if filters.is_empty() {
        return Ok(());
    }
    for file in catalog.fragments.chunk_by_mut(|a, b| a.name == b.name) {
        let Some(candidates) = options.candidates.get(&*file[0].name) else { continue };
        let others =
            file.iter_mut().enumerate().filter(|it| candidates.binary_search(&it.0).is_err());
        others.for_each(|(_, fragment)| fragment.rows = 0);
    }
    // The filters' columns are read as a loader's own would be, so they have one type in every file.
    let mut columns = Vec::from_iter(filters.iter().flat_map(|it| &it.columns));
    columns.sort_unstable();
    columns.dedup();
    let mut own = LoaderOptions::new(1).missing_as_null(options.missing_as_null);
    own.outputs = columns.into_iter().map(Output::arrow).collect();
    own.outputs.extend(own.outputs.is_empty().then(|| Output::row_index("")));
    let (source, reader) = (Counted::new(catalog.clone(), &own)?, (catalog.begin)(true));

    let whole =
        |(fragment, &end): (usize, &usize)| FragmentRows { fragment, rows: 0..end, lane: 0, end };
    let parts = source.counts().iter().enumerate().filter(|it| *it.1 > 0).map(whole);
    let parts = Vec::from_iter(parts);
    source.expect(&*reader, 1, [parts.clone()].into_iter());
    let chosen = parallel::each(parts.len(), max_threads(), |index| {
        let name = &source.catalog().fragments[parts[index].fragment].name;
        choose(&source, &*reader, &parts[index], filters).map_err(|it| it.in_fragment(name))
    })?;
    for (part, (rows, chosen)) in parts.iter().zip(chosen) {
        let fragment = &mut catalog.fragments[part.fragment];
        (fragment.rows, fragment.chosen) = (rows, chosen);
    }
    Ok(())
}

/// How many of a fragment's rows pass, and which, unless that is all or none.
fn choose(
    source: &Counted,
    reader: &dyn Reader,
    part: &FragmentRows,
    filters: &[Filter],
) -> Result<(usize, Option<BooleanBuffer>)> {
    let mut chosen = BooleanBufferBuilder::new(0);
    for batch in source.open(reader, part.fragment, part.rows.clone(), None)? {
        let batch = to_record_batch(source, &batch?)?;
        let all = BooleanBuffer::new_set(batch.num_rows());
        let narrow = |all, filter: &Filter| filter.passes(&batch).map(|own| &all & &own);
        chosen.append_buffer(&filters.iter().try_fold(all, narrow)?);
    }
    if chosen.len() != part.end {
        return Err(miscounted(if chosen.len() < part.end { "fewer" } else { "more" }));
    }
    let chosen = chosen.finish();
    let rows = chosen.count_set_bits();
    Ok((rows, (0 < rows && rows < part.end).then_some(chosen)))
}

fn to_record_batch(source: &Counted, batch: &Batch) -> Result<RecordBatch> {
    let (mut assembler, rows) = (source.assembler(), 0..batch.len());
    assembler.push_batch(batch, rows.clone(), 0, Origin::Fragment)?;
    let values =
        assembler.open(rows.clone(), None)?.make(&Selection::Range(rows), &Options::new())?;
    let column =
        |value| if let BatchValue::Arrow(field, it) = value { Some((field, it)) } else { None };
    let (fields, arrays): (Vec<_>, _) = values.into_iter().filter_map(column).unzip();
    let options = RecordBatchOptions::new().with_row_count(Some(batch.len()));
    Ok(RecordBatch::try_new_with_options(Schema::new(fields).into(), arrays, &options)?)
}
