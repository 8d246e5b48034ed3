//! One of Parquet's own columns in one row group.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use arrow_buffer::{Buffer, ScalarBuffer};
use bytes::Bytes;
use parquet::basic::{Compression, Encoding, Type};
use parquet::column::page::{Page, PageReader};
use parquet::errors::ParquetError;
use parquet::file::metadata::{ColumnChunkMetaData, ParquetMetaData};
use parquet::file::page_index::offset_index::{OffsetIndexMetaData, PageLocation};
use parquet::file::serialized_reader::SerializedPageReader;
use parquet::schema::types::ColumnDescPtr;

use super::pages::{Pages, declared_size};
use crate::error::Result;
use crate::loader::files::handle::{Extent, Handle, damaged};

/// What a string is taken to have if a dictionary hides its length.
const GUESSED_STRING_BYTES: i64 = 1024;

/// Where writers end a page by default.
const PAGE_ROWS: usize = 20_000;
const PAGE_BYTES: usize = 1 << 20;

/// Parquet's own columns are the leaves of the types.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct LeafId {
    pub(super) index: usize,
    /// The Arrow column that it lies in.
    pub(super) column: usize,
}

/// The little of a footer that reading takes, since a wide file has thousands of these.
#[derive(Clone)]
pub(super) struct ColumnPages {
    pub(super) leaf: LeafId,
    rows: usize,
    descriptor: ColumnDescPtr,
    codec: Compression,
    bytes: Range<u64>,
    uncompressed: i64,
    decoded: usize,
    /// Whether its footer lists only encodings that `Numbers` decodes.
    pub(super) has_usual_encodings: bool,
    locations: Option<Arc<Vec<PageLocation>>>,
    /// Readers at several places share it, for as long as one needs it.
    dictionary: Arc<Mutex<Weak<Bytes>>>,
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
        let start = chunk
            .dictionary_page_offset()
            .filter(is_before_data)
            .unwrap_or(chunk.data_page_offset());
        let bytes = match (u64::try_from(start), u64::try_from(chunk.compressed_size())) {
            (Ok(start), Ok(len)) if start + len <= file.len() => start..start + len,
            _ => return Err(damaged("a column lies outside it")),
        };
        #[allow(deprecated, reason = "old writers list it for levels that a column does not have")]
        let is_usual =
            |encoding| encoding == Encoding::BIT_PACKED || super::values::serves(encoding);
        Ok(Self {
            leaf,
            rows: rows as usize,
            descriptor: chunk.column_descr_ptr(),
            codec: chunk.compression(),
            bytes,
            uncompressed: chunk.uncompressed_size(),
            decoded: decoded_size(chunk),
            has_usual_encodings: chunk.encodings().all(is_usual),
            locations: locations(metadata, group, leaf.index).cloned().map(Arc::new),
            dictionary: Arc::default(),
        })
    }

    pub(super) fn descriptor(&self) -> ColumnDescPtr {
        Arc::clone(&self.descriptor)
    }

    pub(super) fn pages(&self, file: &Arc<Handle>) -> Result<Box<dyn PageReader>, ParquetError> {
        let chunk = ColumnChunkMetaData::builder(self.descriptor())
            .set_compression(self.codec)
            .set_data_page_offset(self.bytes.start as i64)
            .set_total_compressed_size((self.bytes.end - self.bytes.start) as i64)
            .set_total_uncompressed_size(self.uncompressed)
            .build()?;
        let locations = self.locations.as_deref().cloned();
        let pages = Arc::new(Pages::of(file, &chunk, locations.as_deref()));
        Ok(Box::new(SerializedPageReader::new(pages, &chunk, self.rows, locations)?))
    }

    /// Its dictionary's bytes, aligned for any number.
    pub(super) fn dictionary(&self, file: &Arc<Handle>) -> Result<Arc<Bytes>> {
        let mut shared = self.dictionary.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(dictionary) = shared.upgrade() {
            return Ok(dictionary);
        }
        let first =
            self.pages(file).and_then(|mut pages| pages.get_next_page()).map_err(damaged)?;
        let Some(Page::DictionaryPage { buf, .. }) = first else {
            return Err(damaged("a dictionary is missing"));
        };
        let is_aligned = buf.as_ptr().cast::<u64>().is_aligned();
        let dictionary = Arc::new(if is_aligned {
            buf
        } else {
            Bytes::from_owner(ScalarBuffer::<u8>::from(Buffer::from_slice_ref(&buf)))
        });
        *shared = Arc::downgrade(&dictionary);
        Ok(dictionary)
    }

    pub(super) fn extent(&self) -> Extent {
        let pages = self.locations.iter().flat_map(|all| all.iter());
        let pages = pages.map(|it| (it.first_row_index as usize, it.offset as u64)).collect();
        Extent { bytes: self.bytes.clone(), pages }
    }

    pub(super) fn is_list(&self) -> bool {
        self.descriptor.max_rep_level() > 0
    }

    /// About what its reader holds: a dictionary, and a page before and after it is decompressed. Writers end either
    /// at 1 MiB, but look at its size only now and then. So with the `file`, the first headers are read.
    pub(super) fn open_bytes(&self, file: Option<&Arc<Handle>>) -> usize {
        let all = usize::try_from(self.uncompressed).unwrap_or(0);
        let usual = (self.decoded / self.rows.div_ceil(PAGE_ROWS).max(1)).min(PAGE_BYTES);
        let first = file.and_then(|file| {
            let header = file
                .read(self.bytes.start, 16.min(self.bytes.end - self.bytes.start) as usize)
                .ok()?;
            usize::try_from(declared_size(&header)?).ok()
        });
        let page = usual.max(first.filter(|&it| it > 2 * PAGE_BYTES).unwrap_or(0));
        (first.unwrap_or(PAGE_BYTES).min(PAGE_BYTES) + 2 * page).min(all.saturating_mul(2))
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

    pub(super) fn decoded_size(&self) -> usize {
        self.decoded
    }

    pub(super) fn memory_size(&self) -> usize {
        size_of::<Self>() + self.locations.as_ref().map_or(0, |all| size_of_val(&all[..]))
    }
}

/// About how many bytes a column takes in Arrow. A dictionary makes it smaller in the file.
fn decoded_size(chunk: &ColumnChunkMetaData) -> usize {
    let stored = chunk.uncompressed_size();
    let (width, known) = match (chunk.column_type(), chunk.unencoded_byte_array_data_bytes()) {
        (Type::BOOLEAN, _) => (1, 0),
        (Type::INT32 | Type::FLOAT, _) => (4, 0),
        (Type::FIXED_LEN_BYTE_ARRAY, _) => (chunk.column_descr().type_length().into(), 0),
        (Type::BYTE_ARRAY, Some(bytes)) => (4, bytes),
        (Type::BYTE_ARRAY, None) => (stored.min(GUESSED_STRING_BYTES), 0),
        _ => (8, 0),
    };
    let least = if chunk.column_type() == Type::BYTE_ARRAY { stored } else { 0 };
    let size = chunk.num_values().saturating_mul(width).saturating_add(known).max(least);
    usize::try_from(size).unwrap_or(usize::MAX)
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
