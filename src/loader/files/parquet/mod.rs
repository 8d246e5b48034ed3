//! What a Parquet file says of the chosen columns. The `parquet` crate decodes all but numbers and lists of them.

mod column;
mod hybrid;
mod int96;
mod numbers;
mod pages;
mod repetitions;
mod row_group;
mod values;

use std::ops::Range;
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, FieldRef, Fields};
use parquet::arrow::ARROW_SCHEMA_META_KEY;
use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::basic::ConvertedType;
use parquet::errors::ParquetError;
use parquet::file::metadata::{PageIndexPolicy, ParquetMetaData, ParquetStatisticsPolicy};

use self::column::{ColumnPages, LeafId};
use self::pages::{Pages, encrypted};
use self::row_group::{RowGroup, RowGroupReader};
use super::handle::{Extent, Handle, damaged};
use crate::array::names::NameIndex;
use crate::array::types::{child_types, struct_fields};
use crate::error::{Error, Result};

/// A wide file's footer is large, so only the chosen columns' part is kept.
pub(super) struct ParquetFile {
    fields: Fields,
    groups: Vec<Arc<RowGroup>>,
    memory_size: usize,
}

impl ParquetFile {
    /// Without `paths`, every column is chosen.
    pub(super) fn read(file: &Arc<Handle>, paths: Option<&[String]>) -> Result<Self> {
        let options = ArrowReaderOptions::new()
            .with_column_stats_policy(ParquetStatisticsPolicy::SkipAll)
            .with_offset_index_policy(PageIndexPolicy::Optional);
        let load = |options| ArrowReaderMetadata::load(&Pages::new(file), options);
        // A tool that changes the columns may keep the old Arrow schema, which pyarrow passes over too.
        let footer = load(options.clone()).or_else(|error| match error {
            ParquetError::ArrowError(_) => load(options.with_skip_arrow_metadata(true)),
            error => Err(error),
        });
        let footer = footer.map_err(|error| unreadable(file, error))?;
        let metadata = footer.metadata();
        let fields: Fields = footer.schema().fields().iter().map(decodable).collect();
        let leaves = leaves(&fields, paths);
        leaves
            .iter()
            .try_for_each(|leaf| check_interval(metadata, &fields[leaf.column], leaf.index))?;

        let schema = Arc::new(ParquetMetaData::new(metadata.file_metadata().clone(), Vec::new()));
        let (mut groups, mut total, mut memory_size) = (Vec::new(), 0, schema.memory_size());
        for (index, group) in metadata.row_groups().iter().enumerate() {
            let rows = usize::try_from(group.num_rows()).map_err(damaged)?;
            let chosen = leaves.iter().filter(|_| rows > 0);
            let columns = chosen.map(|&leaf| ColumnPages::new(file, metadata, index, leaf));
            let columns = columns.collect::<Result<Vec<_>>>()?;
            let first_row = total as usize;
            total += rows as i128;
            memory_size += columns.iter().map(ColumnPages::memory_size).sum::<usize>();
            let (schema, fields) = (schema.clone(), fields.clone());
            groups.push(Arc::new(RowGroup { schema, fields, first_row, rows, columns }));
        }
        // Some writers leave the total at 0.
        if ![0, total].contains(&metadata.file_metadata().num_rows().into()) {
            return Err(damaged("its row groups do not add up to its number of rows"));
        }
        Ok(Self { fields, groups, memory_size })
    }

    pub(super) fn fields(&self) -> &Fields {
        &self.fields
    }

    pub(super) fn row_counts(&self) -> Vec<usize> {
        self.groups.iter().map(|group| group.rows).collect()
    }

    pub(super) fn memory_size(&self) -> usize {
        self.memory_size
    }

    /// The most bytes that a row of the chosen columns takes in any row group, on average.
    pub(super) fn row_bytes(&self) -> usize {
        self.groups.iter().map(|group| group.row_bytes()).max().unwrap_or(0)
    }

    /// About what a reader of the largest row group holds. With the `file`, its first pages are looked at.
    pub(super) fn reader_bytes(&self, file: Option<&Arc<Handle>>) -> usize {
        let Some(group) = self.groups.iter().max_by_key(|group| group.rows) else { return 0 };
        let pages = group.columns.iter().map(|column| column.open_bytes(file));
        pages.fold(group.batch_rows().saturating_mul(group.row_bytes()), usize::saturating_add)
    }

    /// Whether pages can be passed over without being decoded. A file's writer starts the pages of all list
    /// columns in the same way, so only the first such column is looked at.
    pub(super) fn seeks(&self, file: &Arc<Handle>) -> bool {
        let mut columns = self.groups.iter().take(1).flat_map(|group| &group.columns);
        columns.find(|column| column.is_list()).is_none_or(|lists| lists.counts_rows(file))
    }

    pub(super) fn row_group(
        &self,
        file: Arc<Handle>,
        index: usize,
        rows: Range<usize>,
        paths: Option<&[String]>,
    ) -> Result<impl Iterator<Item = Result<RecordBatch>> + Send + use<>> {
        let group = paths
            .map_or_else(|| Arc::clone(&self.groups[index]), |it| self.select(index, it).into());
        let mut reader = RowGroupReader::new(file, group, rows)?;
        Ok(std::iter::from_fn(move || reader.next().transpose()))
    }

    /// A row group with only the columns of `paths`.
    fn select(&self, index: usize, paths: &[String]) -> RowGroup {
        let (mut group, wanted) =
            (RowGroup::clone(&self.groups[index]), leaves(&self.fields, Some(paths)));
        group.columns.retain(|column| wanted.binary_search(&column.leaf).is_ok());
        group
    }

    pub(super) fn extents(&self, index: usize, paths: &[String]) -> Vec<Extent> {
        self.select(index, paths).columns.iter().map(ColumnPages::extent).collect()
    }
}

fn unreadable(file: &Handle, error: ParquetError) -> Error {
    match file.read(file.len().saturating_sub(4), 4) {
        Ok(end) if end == b"PARE" => encrypted("it"),
        _ => damaged(error),
    }
}

/// The decoder has no dictionaries of booleans, which pandas writes for a categorical.
fn decodable(field: &FieldRef) -> FieldRef {
    match field.data_type() {
        DataType::Dictionary(_, values) if **values == DataType::Boolean => {
            field.as_ref().clone().with_data_type(DataType::Boolean).into()
        }
        _ => Arc::clone(field),
    }
}

/// The decoder would drop an interval's months, unless Arrow's own schema says which parts it has.
fn check_interval(metadata: &ParquetMetaData, field: &FieldRef, leaf: usize) -> Result<()> {
    let file = metadata.file_metadata();
    let mut keys = file.key_value_metadata().into_iter().flatten().map(|entry| &entry.key);
    match file.schema_descr().column(leaf).converted_type() {
        ConvertedType::INTERVAL if !keys.any(|key| key == ARROW_SCHEMA_META_KEY) => {
            Err(Error::unsupported(field, "its months would be lost; write it as numbers or text"))
        }
        _ => Ok(()),
    }
}

/// The leaves under `paths`, in rising order. A path that is missing is reported by whatever wants it.
fn leaves(fields: &Fields, paths: Option<&[String]>) -> Vec<LeafId> {
    fn count(data_type: &DataType) -> usize {
        match data_type {
            DataType::Dictionary(..) | DataType::RunEndEncoded(..) => 1,
            _ if data_type.is_nested() => child_types(data_type).into_iter().map(count).sum(),
            _ => 1,
        }
    }
    let (index, mut starts, mut leaves) = (NameIndex::default(), vec![0], Vec::new());
    fields.iter().for_each(|it| starts.push(starts[starts.len() - 1] + count(it.data_type())));
    let mut add = |positions: &[usize]| {
        let column = positions[0];
        let (mut start, mut data_type) = (starts[column], fields[column].data_type());
        for &position in &positions[1..] {
            let children = struct_fields(data_type).expect("a path leads through structs");
            start += children[..position].iter().map(|it| count(it.data_type())).sum::<usize>();
            data_type = children[position].data_type();
        }
        leaves.extend((start..start + count(data_type)).map(|index| LeafId { index, column }));
    };
    match paths {
        Some(paths) => paths.iter().flat_map(|it| index.path(fields, it)).for_each(|it| add(&it)),
        None => (0..fields.len()).for_each(|column| add(&[column])),
    }
    leaves.sort_unstable();
    leaves.dedup();
    leaves
}
