//! Pages of lists for the crate's reader, which never ends passing over rows in one that has too few levels.

use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{Page, PageMetadata, PageReader};
use parquet::errors::{ParquetError, Result};

use super::hybrid::Hybrid;

pub(super) struct CheckedRepetitions {
    pub(super) pages: Box<dyn PageReader>,
    /// The column's highest repetition level.
    pub(super) highest: i16,
}

impl CheckedRepetitions {
    fn check(&self, page: &Page) -> Option<()> {
        let part = |buf: &Bytes, start: usize, len: u32| {
            Some(buf.slice_ref(buf.get(start..)?.get(..len as usize)?))
        };
        let levels = match page {
            _ if self.highest == 0 => return Some(()),
            Page::DataPageV2 { buf, rep_levels_byte_len, .. } => {
                part(buf, 0, *rep_levels_byte_len)?
            }
            Page::DataPage { buf, rep_level_encoding: Encoding::RLE, .. } => {
                part(buf, 4, u32::from_le_bytes(*buf.first_chunk()?))?
            }
            _ => return Some(()),
        };
        let (mut levels, mut left) =
            (Hybrid::new(levels, self.highest.ilog2() as usize + 1), page.num_values() as usize);
        while left > 0 {
            let (_, len) = levels.peek(left).ok()?;
            levels.advance(len);
            left -= len;
        }
        Some(())
    }
}

impl PageReader for CheckedRepetitions {
    fn get_next_page(&mut self) -> Result<Option<Page>> {
        match self.pages.get_next_page()? {
            Some(page) if self.check(&page).is_none() => {
                Err(ParquetError::General("a page's levels end early".into()))
            }
            page => Ok(page),
        }
    }

    fn peek_next_page(&mut self) -> Result<Option<PageMetadata>> {
        self.pages.peek_next_page()
    }

    fn skip_next_page(&mut self) -> Result<()> {
        self.pages.skip_next_page()
    }

    fn at_record_boundary(&mut self) -> Result<bool> {
        self.pages.at_record_boundary()
    }
}

impl Iterator for CheckedRepetitions {
    type Item = Result<Page>;

    fn next(&mut self) -> Option<Self::Item> {
        self.get_next_page().transpose()
    }
}
