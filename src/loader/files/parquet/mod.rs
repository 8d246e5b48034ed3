//! Row groups, which the `parquet` crate decodes.

mod lists;
mod pages;

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_schema::{DataType, Fields, Schema};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder, RowSelectionPolicy, RowSelector,
};
use parquet::basic::Type;
use parquet::column::page::PageReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, PageIndexPolicy, ParquetStatisticsPolicy};
use parquet::file::serialized_reader::SerializedPageReader;

use self::lists::Lists;
use self::pages::Pages;
use super::handle::{Handle, damaged};
use crate::array::names::NameIndex;
use crate::array::types::child_types;
use crate::error::Result;
use crate::loader::source::fragments::Wanted;

/// The decoder is fastest while a batch and its levels fit the cache, and each column has some rows.
const BATCH_BYTES: usize = 512 << 10;
const COLUMN_BYTES: usize = 32 << 10;

pub(super) struct ParquetFile(ArrowReaderMetadata);

impl ParquetFile {
    pub(super) fn read(file: &Arc<Handle>) -> Result<Self> {
        let options = ArrowReaderOptions::new()
            .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_size_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_offset_index_policy(PageIndexPolicy::Optional);
        let metadata = ArrowReaderMetadata::load(&Pages::new(file), options).map_err(damaged)?;
        let (groups, mut rows) = (metadata.metadata().row_groups(), Some(0_i64));
        for group in groups {
            rows = rows
                .filter(|_| group.num_rows() >= 0)
                .and_then(|it| it.checked_add(group.num_rows()));
            let lies_outside = |column: &ColumnChunkMetaData| {
                let start = column.dictionary_page_offset().unwrap_or(column.data_page_offset());
                let (start, len) = (u64::try_from(start), u64::try_from(column.compressed_size()));
                start.and_then(|start| Ok(start + len? > file.len())).unwrap_or(true)
            };
            if group.num_rows() > 0 && group.columns().iter().any(lies_outside) {
                return Err(damaged("a column lies outside it"));
            }
        }
        if rows != Some(metadata.metadata().file_metadata().num_rows()) {
            return Err(damaged("its row groups do not add up to its number of rows"));
        }
        Ok(Self(metadata))
    }

    pub(super) fn fields(&self) -> &Fields {
        self.0.schema().fields()
    }

    pub(super) fn row_counts(&self) -> Vec<usize> {
        self.0.metadata().row_groups().iter().map(|group| group.num_rows() as usize).collect()
    }

    pub(super) fn memory_size(&self) -> usize {
        self.0.metadata().memory_size()
    }

    /// The leaves under the outputs' `paths`, in rising order.
    fn leaves(&self, paths: &[String]) -> Result<Vec<Leaf>> {
        fn count(data_type: &DataType) -> usize {
            match data_type {
                DataType::Dictionary(..) | DataType::RunEndEncoded(..) => 1,
                _ if data_type.is_nested() => child_types(data_type).into_iter().map(count).sum(),
                _ => 1,
            }
        }
        let (fields, index, mut starts) = (self.fields(), NameIndex::default(), vec![0]);
        fields.iter().for_each(|it| starts.push(starts[starts.len() - 1] + count(it.data_type())));
        let mut leaves = Vec::new();
        for path in paths {
            let positions = index.path(fields, path)?;
            let (mut start, mut data_type) =
                (starts[positions[0]], fields[positions[0]].data_type());
            for &position in &positions[1..] {
                let children = child_types(data_type);
                start += children[..position].iter().copied().map(count).sum::<usize>();
                data_type = children[position];
            }
            leaves.extend(
                (start..start + count(data_type)).map(|index| Leaf { index, column: positions[0] }),
            );
        }
        leaves.sort_unstable();
        leaves.dedup();
        Ok(leaves)
    }

    /// Whether the pages of the `columns` can be passed over without being decoded. Those of lists can
    /// only if an index or their own headers count their rows.
    pub(super) fn seeks(&self, file: &Arc<Handle>, columns: Option<&[String]>) -> bool {
        let Some(group) = self.0.metadata().row_groups().first() else { return false };
        let leaves: Vec<usize> = match columns {
            Some(columns) => self.leaves(columns).iter().flatten().map(|it| it.index).collect(),
            None => (0..group.num_columns()).collect(),
        };
        let counts_rows = |column: &ColumnChunkMetaData| {
            let mut pages = SerializedPageReader::new(Arc::new(Pages::new(file)), column, 0, None)?;
            if pages.peek_next_page()?.is_some_and(|page| page.is_dict) {
                pages.skip_next_page()?;
            }
            Ok::<_, ParquetError>(pages.peek_next_page()?.is_some_and(|it| it.num_rows.is_some()))
        };
        // One writer treats all lists alike.
        let mut columns = leaves.into_iter().map(|leaf| group.column(leaf));
        columns.find(|column| column.column_descr().max_rep_level() > 0).is_none_or(|lists| {
            lists.offset_index_offset().is_some() || counts_rows(lists).unwrap_or(false)
        })
    }

    pub(super) fn row_group(
        &self,
        file: Arc<Handle>,
        index: usize,
        Wanted { rows, paths, .. }: &Wanted<'_>,
    ) -> Result<Box<dyn Iterator<Item = Result<RecordBatch>> + Send>> {
        let (metadata, leaves) = (self.0.metadata(), self.leaves(paths)?);
        let (group, all) = (metadata.row_group(index), leaves.iter().map(|leaf| leaf.index));
        let bytes =
            all.clone().map(|leaf| decoded_size(group.column(leaf))).fold(0, usize::saturating_add);
        let row_bytes = bytes.div_ceil(group.num_rows() as usize).max(8);
        let pages = Pages::of(file, metadata, index, &all.collect::<Vec<_>>());
        let mut lists = Vec::new();
        for leaf in &leaves {
            let field = &self.fields()[leaf.column];
            lists.extend(
                Lists::open(field, &pages, metadata, [index, leaf.index], rows.start)?
                    .map(|it| (*leaf, it)),
            );
        }
        let batch_rows = (BATCH_BYTES.max(COLUMN_BYTES * leaves.len()) / row_bytes).max(1);
        let (metadata, rows) = (self.0.clone(), rows.clone());
        let mut reader =
            RowGroup { metadata, pages, index, leaves, batch_rows, rows, lists, others: None };
        Ok(Box::new(std::iter::from_fn(move || reader.next().transpose())))
    }
}

/// One of Parquet's own columns, which are the leaves of the types.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Leaf {
    index: usize,
    /// The Arrow column that it lies in.
    column: usize,
}

/// Some rows of a row group, a batch at a time.
struct RowGroup {
    metadata: ArrowReaderMetadata,
    pages: Pages,
    index: usize,
    leaves: Vec<Leaf>,
    batch_rows: usize,
    /// Those that are still to come.
    rows: Range<usize>,
    lists: Vec<(Leaf, Lists)>,
    /// The reader of all leaves that are not among `lists`, once it is open.
    others: Option<ParquetRecordBatchReader>,
}

impl RowGroup {
    fn next(&mut self) -> Result<Option<RecordBatch>> {
        let len @ 1.. = self.batch_rows.min(self.rows.len()) else { return Ok(None) };
        let mut lists = Vec::with_capacity(self.lists.len());
        for (_, reader) in &mut self.lists {
            lists.push(reader.read(len).map_err(damaged)?);
        }
        // A column that has met a null or an empty list goes to the Arrow reader from here on.
        if lists.contains(&None) {
            let mut arrays = lists.iter();
            self.lists.retain(|_| arrays.next().is_some_and(Option::is_some));
            self.others = None;
        }
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        if self.lists.len() < self.leaves.len() {
            let others = match self.others.take() {
                Some(others) => others,
                None => self.open_others()?,
            };
            let batch =
                self.others.insert(others).next().ok_or_else(|| damaged("it ends early"))?;
            let (schema, columns, _) = batch.map_err(damaged)?.into_parts();
            (fields, arrays) = (schema.fields().to_vec(), columns);
        }
        for ((leaf, _), array) in self.lists.iter().zip(lists.into_iter().flatten()) {
            let earlier = self.leaves.chunk_by(|a, b| a.column == b.column);
            let position = earlier.take_while(|it| it[0].column < leaf.column).count();
            fields.insert(position, self.metadata.schema().fields()[leaf.column].clone());
            arrays.insert(position, array);
        }
        self.rows.start += len;
        let options = RecordBatchOptions::new().with_row_count(Some(len));
        let batch = RecordBatch::try_new_with_options(Schema::new(fields).into(), arrays, &options);
        batch.map(Some).map_err(damaged)
    }

    fn open_others(&self) -> Result<ParquetRecordBatchReader> {
        let is_other = |leaf: &&Leaf| self.lists.binary_search_by_key(*leaf, |it| it.0).is_err();
        let leaves = self.leaves.iter().filter(is_other).map(|leaf| leaf.index);
        let selectors =
            vec![RowSelector::skip(self.rows.start), RowSelector::select(self.rows.len())];
        ParquetRecordBatchReaderBuilder::new_with_metadata(
            self.pages.clone(),
            self.metadata.clone(),
        )
        .with_row_groups(vec![self.index])
        .with_batch_size(self.batch_rows)
        .with_projection(ProjectionMask::leaves(self.metadata.parquet_schema(), leaves))
        .with_row_selection(selectors.into())
        .with_row_selection_policy(RowSelectionPolicy::Selectors)
        .build()
        .map_err(damaged)
    }
}

/// About how many bytes a column takes in Arrow. A dictionary makes it smaller in the file.
fn decoded_size(column: &ColumnChunkMetaData) -> usize {
    let width = match column.column_type() {
        Type::BOOLEAN => 1,
        Type::INT32 | Type::FLOAT | Type::BYTE_ARRAY => 4,
        Type::FIXED_LEN_BYTE_ARRAY => column.column_descr().type_length().into(),
        _ => 8,
    };
    let size = column.num_values().saturating_mul(width).max(column.uncompressed_size());
    usize::try_from(size).unwrap_or(usize::MAX)
}
