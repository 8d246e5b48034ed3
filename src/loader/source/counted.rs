//! Counted fragments whose types have been checked, for any number of epochs.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{RecordBatch, StructArray};
use arrow_schema::{Fields, Schema};

use super::decode::{decoder_panic, miscounted};
use super::fragments::{Batches, Catalog, Reader, Sizes, Wanted, merged, outermost};
use crate::error::{Error, Origin, Result};
use crate::layout::checked_size;
use crate::loader::options::LoaderOptions;
use crate::loader::order::FragmentRows;
use crate::loader::window::assemble::Assembler;
use crate::memory::Allocator;
use crate::table::batch::Batch;
use crate::unwind;

pub(in crate::loader) struct Counted {
    catalog: Catalog,
    counts: Vec<usize>,
    /// The first row of each fragment, and then the number of rows.
    starts: Vec<usize>,
    /// It has seen every known schema, and holds no rows.
    assembler: Assembler,
    /// See [`Wanted`].
    columns: Vec<String>,
    paths: Vec<String>,
}

impl Counted {
    pub(in crate::loader) fn new(catalog: Catalog, options: &LoaderOptions) -> Result<Self> {
        let counts: Vec<usize> = catalog.fragments.iter().map(|fragment| fragment.rows).collect();
        let mut starts = vec![0_usize];
        for (index, &count) in counts.iter().enumerate() {
            starts.push(checked_size(starts[index].checked_add(count))?);
        }
        let with_partitions = |own: &Fields| -> Fields {
            let named = catalog.partitions.iter().filter(|_| !options.outputs.is_empty());
            own.iter().chain(named.filter(|it| own.find(it.name()).is_none())).cloned().collect()
        };
        let later = catalog.variants.iter().filter(|_| options.missing_as_null);
        let fields =
            &with_partitions(&later.fold(catalog.fields.clone(), |all, it| merged(&all, &it.1)));
        // Where files differ, the first may be the odd one.
        let mut assembler =
            Assembler::new(fields, options).map_err(|error| match &catalog.variants[..] {
                [(first, _), _, ..] => error.in_fragment(first),
                _ => error,
            })?;
        let paths = options.columns();
        let paths = paths.unwrap_or_else(|| fields.iter().map(|it| it.name().clone()).collect());
        let columns: Vec<String> =
            outermost(fields, &paths)?.into_iter().map(|it| fields[it].name().clone()).collect();
        for (name, fields) in &catalog.variants {
            let checked = unwind::catch(|| {
                let no_rows = RecordBatch::new_empty(Schema::new(with_partitions(fields)).into());
                assembler.push_batch(&no_rows.into(), 0..0, 0, Origin::Fragment)
            });
            let checked = checked.unwrap_or_else(|text| Err(decoder_panic(&text)));
            checked.map_err(|error| error.in_fragment(name))?;
        }
        let mut counted = Self { catalog, counts, starts, assembler, columns, paths };
        // What keeps these rows from being read is reported by the window that needs them.
        if !counted.assembler.knows_row_types()
            && let Ok(Ok(Some(learned))) = unwind::catch(|| counted.learn(options.window_rows()))
        {
            counted.assembler = learned;
        }
        Ok(counted)
    }

    /// The assembler once the source's first rows have told what its fields do not, so that every rank and
    /// every resumed run has the same row types. `None` if about `most_rows` do not tell.
    fn learn(&self, most_rows: usize) -> Result<Option<Assembler>> {
        let mut assembler = self.assembler.clone();
        let reader = (self.catalog.begin)(true);
        for (fragment, &rows) in self.counts.iter().enumerate().filter(|&(_, &rows)| rows > 0) {
            for batch in self.open(&*reader, fragment, 0..rows, None)? {
                let batch = batch?;
                assembler.push_batch(&batch, 0..batch.len(), 0, Origin::Fragment)?;
                assembler.drop_before(assembler.len());
                if assembler.knows_row_types() || assembler.len() > most_rows {
                    return Ok(assembler.knows_row_types().then_some(assembler));
                }
            }
        }
        Ok(None)
    }

    /// What the catalog knows, or else what a first batch shows. Such a source may hold a whole fragment.
    pub(in crate::loader) fn sizes(&self) -> Result<Sizes> {
        let first = self.counts.iter().position(|&rows| rows > 0);
        let (None, Some(first)) = (self.catalog.sizes, first) else {
            return Ok(self.catalog.sizes.unwrap_or_default());
        };
        let batch = self
            .open(&*(self.catalog.begin)(true), first, 0..self.counts[first], None)
            .and_then(|mut it| it.next().transpose());
        let batch = batch.map_err(|it| it.in_fragment(&self.catalog.fragments[first].name))?;
        let row = batch
            .map_or(Ok(0), |it| self.bytes_of(&it).map(|bytes| bytes.div_ceil(it.len().max(1))))?;
        Ok(Sizes {
            row,
            reader: row.saturating_mul(self.counts.iter().copied().max().unwrap_or(0)),
            fixed: 0,
        })
    }

    pub(super) fn bytes_of(&self, batch: &Batch) -> Result<usize> {
        batch.bytes_of(&self.columns)
    }

    pub(in crate::loader) fn rows(&self) -> usize {
        self.starts[self.counts.len()]
    }

    pub(in crate::loader) fn catalog(&self) -> &Catalog {
        &self.catalog
    }

    pub(super) fn counts(&self) -> &[usize] {
        &self.counts
    }

    /// A fragment's first row in the source.
    pub(super) fn start(&self, fragment: usize) -> usize {
        self.starts[fragment]
    }

    pub(in crate::loader) fn assembler(&self) -> Assembler {
        self.assembler.clone()
    }

    pub(in crate::loader) fn names(&self) -> &[String] {
        self.assembler.names()
    }

    pub(super) fn open(
        &self,
        reader: &dyn Reader,
        fragment: usize,
        rows: Range<usize>,
        scratch: Option<&Arc<dyn Allocator>>,
    ) -> Result<Batches> {
        if self.columns.is_empty() {
            let no_columns = Batch::from(StructArray::new_empty_fields(rows.len(), None));
            return Ok(Box::new([Ok(no_columns)].into_iter()));
        }
        let (columns, paths) = (&self.columns[..], &self.paths[..]);
        let rows = self.catalog.fragments[fragment].stored(rows);
        let chosen = self.catalog.fragments[fragment].chosen.as_ref();
        let chosen = chosen.map(|bits| bits.slice(rows.start, rows.len()));
        let batches = reader.read(Wanted { fragment, rows, columns, paths, scratch })?;
        let (Some(mut chosen), columns) = (chosen, self.columns.clone()) else {
            return Ok(batches);
        };
        Ok(Box::new(batches.map(move |batch| {
            let batch = batch?;
            let rest = chosen.len().checked_sub(batch.len()).ok_or_else(|| miscounted("more"))?;
            let own = chosen.slice(0, batch.len());
            chosen = chosen.slice(batch.len(), rest);
            batch.filtered(&columns, &own)
        })))
    }

    /// See [`Reader::expect`]. These rows are the counted ones.
    pub(super) fn expect(
        &self,
        reader: &dyn Reader,
        urgent: usize,
        windows: impl Iterator<Item = Vec<FragmentRows>>,
    ) {
        let stored = |part: FragmentRows| {
            let fragment = &self.catalog.fragments[part.fragment];
            let (rows, end) = (fragment.stored(part.rows), fragment.stored_row(part.end - 1) + 1);
            FragmentRows { rows, end, ..part }
        };
        if !self.columns.is_empty() {
            reader.expect(
                &self.paths,
                urgent,
                &mut windows.map(|it| it.into_iter().map(stored).collect()),
            );
        }
    }

    /// Names the fragment that has `source_row`, and counts the error's row from the start of its file.
    pub(super) fn locate(&self, mut error: Error, source_row: usize) -> Error {
        let fragments = &self.catalog.fragments;
        let index = self.starts.partition_point(|&start| start <= source_row) - 1;
        let name = &fragments[index].name;
        let before = fragments[..index].iter().rev().take_while(|other| other.name == *name);
        if let Some(row) = error.row_mut() {
            let own = fragments[index].stored_row(source_row - self.starts[index]);
            *row = before.map(|other| other.stored_rows).sum::<usize>() + own;
        }
        error.in_fragment(name)
    }
}
