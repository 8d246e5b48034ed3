//! A file's pages for the decoder, which would allocate whatever size a header declares.

use std::io::{self, BufRead, Read};
use std::sync::Arc;

use bytes::Bytes;
use parquet::errors::ParquetError;
use parquet::file::metadata::ColumnChunkMetaData;
use parquet::file::page_index::offset_index::PageLocation;
use parquet::file::reader::{ChunkReader, Length};

use crate::error::{Error, Result};
use crate::loader::files::handle::Handle;

pub(super) struct Pages {
    file: Arc<Handle>,
    /// The rising starts of the pages that the decoder reads together with their headers.
    indexed: Vec<u64>,
    /// No page is larger than its column.
    largest: i64,
    /// Of the column, past which a store must not be read.
    end: u64,
}

impl Pages {
    /// For reading a footer.
    pub(super) fn new(file: &Arc<Handle>) -> Self {
        Self { file: Arc::clone(file), indexed: Vec::new(), largest: i64::MAX, end: file.len() }
    }

    /// For decoding a column, whose pages an index may have `located`.
    pub(super) fn of(
        file: &Arc<Handle>,
        column: &ColumnChunkMetaData,
        located: Option<&[PageLocation]>,
    ) -> Self {
        let starts = |pages: &[PageLocation]| {
            pages.iter().map(|page| page.offset as u64).chain([column.byte_range().0]).collect()
        };
        let mut indexed: Vec<u64> = located.map(starts).unwrap_or_default();
        indexed.sort_unstable();
        let (start, len) = column.byte_range();
        Self {
            file: Arc::clone(file),
            indexed,
            largest: column.uncompressed_size(),
            end: start + len,
        }
    }
}

/// An encrypted header starts with its length.
fn check_header(file: &Handle, header: &[u8], largest: i64) -> Result<()> {
    let length = header.first_chunk().map_or(0, |&it| u32::from_le_bytes(it));
    if largest < i64::MAX && (28..1 << 16).contains(&length) {
        return Err(file.fail(encrypted("a column of it")));
    }
    match declared_size(header).filter(|&size| size > largest) {
        Some(size) => {
            Err(Error::invalid(format!("a page declares {size} bytes, more than its column")))
        }
        None if largest == i64::MAX
            || header.is_empty()
            || has_its_details(header) == Some(true) =>
        {
            Ok(())
        }
        None => Err(Error::invalid("a page's header is malformed")),
    }
}

/// After its kind, its sizes and perhaps a checksum, a header has the struct for that kind, which the decoder relies on.
fn has_its_details(header: &[u8]) -> Option<bool> {
    let ([0x15, kind, ..], mut rest, mut field) = (header, header, 0) else { return None };
    while let [0x15, value @ ..] = rest
        && field < 4
    {
        (rest, field) = (&value[value.iter().position(|byte| byte & 0x80 == 0)? + 1..], field + 1);
    }
    let next = rest.first()?;
    Some(field >= 3 && next & 0xf == 0xc && field + (next >> 4) == 5 + kind / 2)
}

/// A header starts with its kind and then its decompressed size, each the byte 0x15 and a zigzag varint.
pub(super) fn declared_size(header: &[u8]) -> Option<i64> {
    let [0x15, ..0x80, 0x15, size @ ..] = header else { return None };
    let len = size.iter().take(9).position(|byte| byte & 0x80 == 0).map_or(0, |last| last + 1);
    Some(size[..len].iter().rfold(0, |size, byte| size << 7 | i64::from(byte & 0x7f)) >> 1)
}

pub(super) fn encrypted(what: &str) -> Error {
    Error::invalid(format!(
        "{what} is encrypted; in Python, give a `pyarrow.dataset` whose format has a `decryption_config`"
    ))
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
        Ok(Header { file, next: start, end: self.end, buffer, largest: Some(self.largest) })
    }

    fn get_bytes(&self, start: u64, len: usize) -> Result<Bytes, ParquetError> {
        let read = self.file.read(start, len).and_then(|bytes| {
            let has_header = self.indexed.binary_search(&start).is_ok();
            check_header(&self.file, if has_header { &bytes } else { &[] }, self.largest)
                .map(|()| bytes)
        });
        read.map(Bytes::from).map_err(|error| ParquetError::External(error.into()))
    }
}

/// Reads a page's header, a little at a time since its length is unknown.
pub(super) struct Header {
    file: Arc<Handle>,
    next: u64,
    end: u64,
    buffer: io::Cursor<Vec<u8>>,
    /// Until the start has been checked.
    largest: Option<i64>,
}

impl Read for Header {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        if self.buffer.fill_buf()?.is_empty() {
            let len = self.end.saturating_sub(self.next).min(1024);
            let bytes = self.file.read(self.next, len as usize).map_err(io::Error::other)?;
            check_header(&self.file, &bytes, self.largest.take().unwrap_or(i64::MAX))
                .map_err(io::Error::other)?;
            (self.next, self.buffer) = (self.next + len, io::Cursor::new(bytes));
        }
        self.buffer.read(out)
    }
}
