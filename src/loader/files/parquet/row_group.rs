//! Some rows of a row group, a batch at a time.

use std::iter::Once;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_schema::{DataType, FieldRef, Fields, Schema};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, RowGroups, RowSelector};
use parquet::arrow::{ProjectionMask, parquet_to_arrow_field_levels};
use parquet::column::page::{PageIterator, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ParquetMetaData, RowGroupMetaData};

use super::column::{ColumnPages, LeafId};
use super::int96::Int96Check;
use super::numbers::Numbers;
use super::repetitions::CheckedRepetitions;
use crate::array::DeviceArray;
use crate::array::gather::{Keep, converts, gather};
use crate::array::types::{item, with_item};
use crate::error::{Error, Result};
use crate::loader::files::handle::{Handle, damaged};

/// The decoder is fastest while a batch and its levels fit the cache, and each column has some rows.
const BATCH_BYTES: usize = 512 << 10;
const COLUMN_BYTES: usize = 32 << 10;

#[derive(Clone)]
pub(super) struct RowGroup {
    /// The file's footer without its row groups, and its columns in Arrow.
    pub(super) schema: Arc<ParquetMetaData>,
    pub(super) fields: Fields,
    /// The number of its first row in the file.
    pub(super) first_row: usize,
    pub(super) rows: usize,
    /// The chosen ones, by rising leaves.
    pub(super) columns: Vec<ColumnPages>,
}

impl RowGroup {
    pub(super) fn row_bytes(&self) -> usize {
        self.columns
            .iter()
            .map(ColumnPages::decoded_size)
            .fold(0, usize::saturating_add)
            .div_ceil(self.rows.max(1))
    }

    pub(super) fn batch_rows(&self) -> usize {
        let bytes = (COLUMN_BYTES * self.columns.len()).clamp(BATCH_BYTES, 8 * BATCH_BYTES);
        (bytes / self.row_bytes().max(8)).clamp(1, self.rows.max(1))
    }
}

pub(super) struct RowGroupReader {
    group: OpenRowGroup,
    batch_rows: usize,
    /// The rows that have not been read yet.
    rows: Range<usize>,
    numbers: Vec<(LeafId, Numbers)>,
    timestamps: Vec<Int96Check>,
    /// The reader of all columns that are not among `numbers`, once it is open.
    others: Option<ParquetRecordBatchReader>,
    /// Whether that gives dictionaries wider keys than the file states.
    has_wide_keys: bool,
}

impl RowGroupReader {
    pub(super) fn new(file: Arc<Handle>, group: Arc<RowGroup>, rows: Range<usize>) -> Result<Self> {
        let batch_rows = group.batch_rows();
        let (mut numbers, mut timestamps) = (Vec::new(), Vec::new());
        for column in &group.columns {
            let field = &group.fields[column.leaf.column];
            timestamps.extend(Int96Check::open(field, column, &file, rows.start)?);
            let own = Numbers::open(field, column, &file, rows.start);
            numbers.extend(own?.map(|own| (column.leaf, own)));
        }
        Ok(Self {
            group: OpenRowGroup(file, group),
            batch_rows,
            rows,
            numbers,
            timestamps,
            others: None,
            has_wide_keys: false,
        })
    }

    pub(super) fn next(&mut self) -> Result<Option<RecordBatch>> {
        let len @ 1.. = self.batch_rows.min(self.rows.len()) else { return Ok(None) };
        let (group, mut numbers) =
            (Arc::clone(&self.group.1), Vec::with_capacity(self.numbers.len()));
        let first = group.first_row + self.rows.start;
        self.timestamps.iter_mut().try_for_each(|column| column.check(len, first))?;
        for (_, reader) in &mut self.numbers {
            numbers.push(reader.read(len)?);
        }
        // A column that has met another encoding goes to the Arrow reader from here on.
        if numbers.contains(&None) {
            let mut arrays = numbers.iter();
            self.numbers.retain(|_| arrays.next().is_some_and(Option::is_some));
            self.others = None;
        }
        let (mut fields, mut arrays) = (Vec::new(), Vec::new());
        if self.numbers.len() < group.columns.len() {
            // The decoder counts a dictionary's values in its keys' type, so it refuses one that uses every key.
            let batch = self.read_others().or_else(|error| match self.has_wide_keys {
                true => Err(error),
                false => {
                    (self.has_wide_keys, self.others) = (true, None);
                    self.read_others().map_err(|_| error)
                }
            });
            let (schema, columns, _) = batch?.into_parts();
            (fields, arrays) = (schema.fields().to_vec(), columns);
            for (field, array) in fields.iter_mut().zip(&mut arrays).filter(|_| self.has_wide_keys)
            {
                let stated = self.group.1.fields.find(field.name()).map(|(_, it)| it);
                if let Some(stated) = stated.filter(|it| *it != field && converts(it, field)) {
                    let wide = DeviceArray::from_chunk(field, array)?;
                    *array = gather(stated, &[(&wide).into()], &[(0, 0..len)], Keep::All)?;
                    *field = Arc::clone(stated);
                }
            }
        }
        let mut columns = group.columns.chunk_by(|a, b| a.leaf.column == b.leaf.column).enumerate();
        for ((leaf, _), array) in self.numbers.iter().zip(numbers.into_iter().flatten()) {
            let (position, _) =
                columns.find(|(_, it)| it[0].leaf == *leaf).expect("it is among them");
            fields.insert(position, group.fields[leaf.column].clone());
            arrays.insert(position, array);
        }
        self.rows.start += len;
        let options = RecordBatchOptions::new().with_row_count(Some(len));
        let batch = RecordBatch::try_new_with_options(Schema::new(fields).into(), arrays, &options);
        batch.map(Some).map_err(damaged)
    }

    fn read_others(&mut self) -> Result<RecordBatch> {
        let others = self.others.take().map_or_else(|| self.open_others(), Ok).map_err(damaged)?;
        let batch = self.others.insert(others).next().ok_or_else(|| damaged("it ends early"))?;
        batch.map_err(|error| match error.to_string().contains("cannot skip miniblock") {
            true => Error::invalid(
                "before Arrow 60, the `parquet` crate cannot start inside a page of DuckDB's deltas; \
                 use Arrow 60, or write the file with `PARQUET_VERSION V1`",
            ),
            false => damaged(error),
        })
    }

    fn open_others(&self) -> Result<ParquetRecordBatchReader, ParquetError> {
        let (group, Range { start, end }) = (&self.group.1, self.rows.clone());
        let is_other = |leaf: &LeafId| self.numbers.binary_search_by_key(leaf, |it| it.0).is_err();
        let leaves = group.columns.iter().map(|it| it.leaf).filter(is_other).map(|it| it.index);
        let schema = group.schema.file_metadata().schema_descr();
        let mask = ProjectionMask::leaves(schema, leaves);
        let wide = self.has_wide_keys.then(|| group.fields.iter().map(with_wide_keys).collect());
        let levels =
            parquet_to_arrow_field_levels(schema, mask, wide.as_ref().or(Some(&group.fields)))?;
        let rows = vec![RowSelector::skip(start), RowSelector::select(end - start)];
        let rows = (end - start < group.rows).then(|| rows.into());
        ParquetRecordBatchReader::try_new_with_row_groups(
            &levels,
            &self.group,
            self.batch_rows,
            rows,
        )
    }
}

fn with_wide_keys(field: &FieldRef) -> FieldRef {
    let data_type = match (field.data_type(), item(field.data_type())) {
        (DataType::Dictionary(_, values), _) => {
            DataType::Dictionary(DataType::Int64.into(), values.clone())
        }
        (DataType::Struct(fields), _) => {
            DataType::Struct(fields.iter().map(with_wide_keys).collect())
        }
        (lists, Some(item)) => with_item(lists, with_wide_keys(item)),
        _ => return Arc::clone(field),
    };
    field.as_ref().clone().with_data_type(data_type).into()
}

/// A row group as the Arrow reader asks for it.
struct OpenRowGroup(Arc<Handle>, Arc<RowGroup>);

impl RowGroups for OpenRowGroup {
    fn num_rows(&self) -> usize {
        self.1.rows
    }

    fn column_chunks(&self, leaf: usize) -> Result<Box<dyn PageIterator>, ParquetError> {
        let columns = &self.1.columns;
        let column = &columns[columns.partition_point(|column| column.leaf.index < leaf)];
        let highest = column.descriptor().max_rep_level();
        let pages =
            column.pages(&self.0).map(|pages| Box::new(CheckedRepetitions { pages, highest }) as _);
        Ok(Box::new(OneColumn(std::iter::once(pages))))
    }

    /// Only the reader's virtual columns use these, and none is asked for.
    fn row_groups(&self) -> Box<dyn Iterator<Item = &RowGroupMetaData> + '_> {
        Box::new(std::iter::empty())
    }

    fn metadata(&self) -> &ParquetMetaData {
        &self.1.schema
    }
}

struct OneColumn(Once<Result<Box<dyn PageReader>, ParquetError>>);

impl Iterator for OneColumn {
    type Item = Result<Box<dyn PageReader>, ParquetError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.next()
    }
}

impl PageIterator for OneColumn {}
