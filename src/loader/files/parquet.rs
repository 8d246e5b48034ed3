//! Row groups, through the `parquet` crate's Arrow reader.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::{DataType, Fields};
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReaderBuilder, RowSelectionPolicy,
    RowSelector,
};
use parquet::basic::Type;
use parquet::column::page::PageReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, PageIndexPolicy, ParquetStatisticsPolicy};
use parquet::file::reader::{ChunkReader, Length};
use parquet::file::serialized_reader::SerializedPageReader;

use super::handle::{Handle, damaged};
use crate::array::names::NameIndex;
use crate::array::types::child_types;
use crate::error::{Error, Result};
use crate::loader::source::fragments::Wanted;

/// The decoder is fastest while a batch and its levels fit the cache, and each column has some rows.
const BATCH_BYTES: usize = 256 << 10;
const COLUMN_BYTES: usize = 16 << 10;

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
            rows = rows.filter(|_| group.num_rows() >= 0).and_then(|it| it.checked_add(group.num_rows()));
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

    /// Parquet's own columns, which are the leaves of the types, for the outputs' `paths`.
    fn leaves(&self, paths: &[String]) -> Result<Vec<usize>> {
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
            let (mut start, mut data_type) = (starts[positions[0]], fields[positions[0]].data_type());
            for &position in &positions[1..] {
                let children = child_types(data_type);
                start += children[..position].iter().copied().map(count).sum::<usize>();
                data_type = children[position];
            }
            leaves.extend(start..start + count(data_type));
        }
        leaves.sort_unstable();
        leaves.dedup();
        Ok(leaves)
    }

    /// Whether the pages of the `columns` can be passed over without being decoded. Those of lists can
    /// only if an index or their own headers count their rows.
    pub(super) fn seeks(&self, file: &Arc<Handle>, columns: Option<&[String]>) -> bool {
        let all = || Ok((0..self.0.parquet_schema().num_columns()).collect());
        let (Ok(leaves), Some(group)) =
            (columns.map_or_else(all, |it| self.leaves(it)), self.0.metadata().row_groups().first())
        else {
            return false;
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
        let group = metadata.row_group(index);
        let (columns, count) = (|| leaves.iter().map(|&it| group.column(it)), group.num_rows() as usize);
        let row_bytes = columns().map(decoded_size).fold(0, usize::saturating_add).div_ceil(count);
        let batch_rows = BATCH_BYTES.max(COLUMN_BYTES * leaves.len()) / row_bytes.max(8);

        let indexed = |&leaf: &usize| {
            let pages = metadata.page_index()?.page_locations(index, leaf)?;
            Some(pages.iter().map(|page| page.offset as u64).chain([group.column(leaf).byte_range().0]))
        };
        let mut indexed: Vec<u64> = leaves.iter().filter_map(indexed).flatten().collect();
        indexed.sort_unstable();
        let largest = columns().map(ColumnChunkMetaData::uncompressed_size).max();
        let pages = Pages { file, indexed, largest: largest.unwrap_or(0) };

        let mut builder = ParquetRecordBatchReaderBuilder::new_with_metadata(pages, self.0.clone())
            .with_row_groups(vec![index])
            .with_batch_size(batch_rows.max(1))
            .with_projection(ProjectionMask::leaves(self.0.parquet_schema(), leaves));
        if rows.len() < count {
            let selectors = vec![RowSelector::skip(rows.start), RowSelector::select(rows.len())];
            builder = builder
                .with_row_selection(selectors.into())
                .with_row_selection_policy(RowSelectionPolicy::Selectors);
        }
        Ok(Box::new(builder.build().map_err(damaged)?.map(|batch| batch.map_err(damaged))))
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

/// A file for the decoder, which would allocate whatever size a page's header declares.
struct Pages {
    file: Arc<Handle>,
    /// The rising starts of the pages that the decoder reads together with their headers.
    indexed: Vec<u64>,
    /// No page is larger than its column.
    largest: i64,
}

impl Pages {
    fn new(file: &Arc<Handle>) -> Self {
        Self { file: Arc::clone(file), indexed: Vec::new(), largest: i64::MAX }
    }
}

/// A header starts with its kind and then its decompressed size, each the byte 0x15 and a zigzag varint.
fn check_header(header: &[u8], largest: i64) -> Result<()> {
    let [0x15, ..0x80, 0x15, size @ ..] = header else { return Ok(()) };
    let len = size.iter().take(9).position(|byte| byte & 0x80 == 0).map_or(0, |last| last + 1);
    let size = size[..len].iter().rfold(0, |size, byte| size << 7 | i64::from(byte & 0x7f)) >> 1;
    match size > largest {
        true => Err(Error::invalid(format!("a page declares {size} bytes, more than its column"))),
        false => Ok(()),
    }
}

impl Length for Pages {
    fn len(&self) -> u64 {
        self.file.len()
    }
}

impl ChunkReader for Pages {
    type T = Header;

    fn get_read(&self, start: u64) -> Result<Header, ParquetError> {
        let (file, buffer) = (Arc::clone(&self.file), io::Cursor::default());
        Ok(Header { file, next: start, buffer, largest: Some(self.largest) })
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        let read = self.file.read(start, len).and_then(|bytes| {
            let has_header = self.indexed.binary_search(&start).is_ok();
            check_header(if has_header { &bytes } else { &[] }, self.largest).map(|()| bytes)
        });
        read.map(Bytes::from).map_err(|error| ParquetError::External(error.into()))
    }
}

/// Reads a page's header, a little at a time since its length is unknown.
struct Header {
    file: Arc<Handle>,
    next: u64,
    buffer: io::Cursor<Vec<u8>>,
    /// Until the start has been checked.
    largest: Option<i64>,
}

impl Read for Header {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.buffer.fill_buf()?.is_empty() {
            let len = self.file.len().saturating_sub(self.next).min(1024);
            let bytes = self.file.read(self.next, len as usize).map_err(io::Error::other)?;
            check_header(&bytes, self.largest.take().unwrap_or(i64::MAX)).map_err(io::Error::other)?;
            (self.next, self.buffer) = (self.next + len, io::Cursor::new(bytes));
        }
        self.buffer.read(out)
    }
}
