//! One of Parquet's own columns in one row group.

use std::sync::Arc;

use parquet::basic::Type;
use parquet::column::page::PageReader;
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::page_index::offset_index::{OffsetIndexMetaData, PageLocation};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::pages::Pages;
use crate::error::Result;
use crate::loader::files::handle::{Extent, Handle, damaged};

/// What a string is taken to have if a dictionary hides its length.
const GUESSED_STRING_BYTES: i64 = 1024;

/// Parquet's own columns are the leaves of the types.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LeafId {
    pub(super) index: usize,
    /// The Arrow column that it lies in.
    pub(super) column: usize,
}

#[derive(Clone)]
pub(super) struct ColumnPages {
    pub(super) leaf: LeafId,
    rows: usize,
    chunk: ColumnChunkMetaData,
    locations: Option<Vec<PageLocation>>,
}

impl ColumnPages {
    pub(super) fn new(
        file: &Handle,
        metadata: &ParquetMetaData,
        group: usize,
        leaf: LeafId,
    ) -> Result<Self> {
        let (rows, chunk) =
            (metadata.row_group(group).num_rows(), metadata.row_group(group).column(leaf.index));
        // Some writers give 0 for a dictionary that is not there, or that is the first of the data pages.
        let is_before_data = |&start: &i64| 0 < start && start < chunk.data_page_offset();
        let dictionary = chunk.dictionary_page_offset().filter(is_before_data);
        let chunk = chunk
            .clone()
            .into_builder()
            .set_dictionary_page_offset(dictionary)
            .build()
            .map_err(damaged)?;
        let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset());
        match (u64::try_from(start), u64::try_from(chunk.compressed_size())) {
            (Ok(start), Ok(len)) if start + len <= file.len() => {}
            _ => return Err(damaged("a column lies outside it")),
        }
        let locations = locations(metadata, group, leaf.index).cloned();
        Ok(Self { leaf, rows: rows as usize, chunk, locations })
    }

    pub(super) fn descriptor(&self) -> ColumnDescPtr {
        self.chunk.column_descr_ptr()
    }

    pub(super) fn pages(&self, file: &Arc<Handle>) -> Result<Box<dyn PageReader>, ParquetError> {
        let pages = Arc::new(Pages::of(file, &self.chunk, self.locations.as_deref()));
        let locations = self.locations.clone();
        Ok(Box::new(SerializedPageReader::new(pages, &self.chunk, self.rows, locations)?))
    }

    pub(super) fn extent(&self) -> Extent {
        let ((start, len), pages) = (self.chunk.byte_range(), self.locations.iter().flatten());
        let pages = pages.map(|it| (it.first_row_index as usize, it.offset as u64)).collect();
        Extent { bytes: start..start + len, pages }
    }

    pub(super) fn is_list(&self) -> bool {
        self.chunk.column_descr().max_rep_level() > 0
    }

    /// Whether an index or the pages' own headers tell how many rows each has.
    pub(super) fn counts_rows(&self, file: &Arc<Handle>) -> bool {
        let first_page = |mut pages: Box<dyn PageReader>| {
            if pages.peek_next_page()?.is_some_and(|page| page.is_dict) {
                pages.skip_next_page()?;
            }
            pages.peek_next_page()
        };
        matches!(self.pages(file).and_then(first_page), Ok(Some(page)) if page.num_rows.is_some())
    }

    /// About how many bytes it takes in Arrow. A dictionary makes it smaller in the file.
    pub(super) fn decoded_size(&self) -> usize {
        let (chunk, stored) = (&self.chunk, self.chunk.uncompressed_size());
        let (width, known) = match (chunk.column_type(), chunk.unencoded_byte_array_data_bytes()) {
            (Type::BOOLEAN, _) => (1, 0),
            (Type::INT32 | Type::FLOAT, _) => (4, 0),
            (Type::FIXED_LEN_BYTE_ARRAY, _) => (chunk.column_descr().type_length().into(), 0),
            (Type::BYTE_ARRAY, Some(bytes)) => (4, bytes),
            (Type::BYTE_ARRAY, None) => (stored.min(GUESSED_STRING_BYTES), 0),
            _ => (8, 0),
        };
        let size = chunk.num_values().saturating_mul(width).saturating_add(known).max(stored);
        usize::try_from(size).unwrap_or(usize::MAX)
    }

    pub(super) fn memory_size(&self) -> usize {
        size_of::<Self>() + size_of_val(self.locations.as_deref().unwrap_or_default())
    }
}

/// Where a column's pages start, if its file has an index of them.
fn locations(metadata: &ParquetMetaData, group: usize, leaf: usize) -> Option<&Vec<PageLocation>> {
    // Arrow 60 has `page_index` where 58 and 59 have `offset_index`. A type's own method comes before a
    // trait's, so this stands in for whichever is missing.
    #[allow(dead_code)]
    trait Missing {
        fn page_index(&self) -> Option<&Self> {
            None
        }
        fn page_locations(&self, _: usize, _: usize) -> Option<&Vec<PageLocation>> {
            None
        }
        fn offset_index(&self) -> Option<&Vec<Vec<OffsetIndexMetaData>>> {
            None
        }
    }
    impl Missing for ParquetMetaData {}
    let older = || Some(metadata.offset_index()?.get(group)?.get(leaf)?.page_locations());
    metadata.page_index().and_then(|index| index.page_locations(group, leaf)).or_else(older)
}
