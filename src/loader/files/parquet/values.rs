//! A column's pages, split into their levels and their values of a fixed width.

use std::sync::Arc;

use bytemuck::Pod;
use bytes::Bytes;
use parquet::basic::Encoding;
use parquet::column::page::{Page, PageReader};

use super::hybrid::{Hybrid, Run};
use crate::error::{Error, Result};
use crate::kernel::{Isa, packed};
use crate::loader::files::handle::damaged;

pub(super) fn reserve<T>(values: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = more.saturating_mul(size_of::<T>());
    values.try_reserve(more).map_err(|_| Error::OutOfMemory { bytes, device: crate::Device::Cpu })
}

/// Whether pages with this encoding are decoded here.
pub(super) fn serves(encoding: Encoding) -> bool {
    use Encoding::*;
    matches!(encoding, PLAIN | PLAIN_DICTIONARY | RLE_DICTIONARY | RLE)
}

enum Values {
    Plain(Bytes),
    Keys(Hybrid),
}

/// The page of a column that is being read.
pub(super) struct OpenPage {
    pages: Box<dyn PageReader>,
    /// The dictionary is only read once a page needs it.
    find_dictionary: Box<dyn Fn() -> Result<Arc<Bytes>> + Send>,
    /// The bits of a repetition level, and of a definition level.
    widths: [usize; 2],
    dictionary: Option<Arc<Bytes>>,
    pub(super) repetitions: Hybrid,
    pub(super) definitions: Hybrid,
    values: Values,
    /// The levels that it still has.
    pub(super) left: usize,
    /// Set at a page whose encoding is another one.
    pub(super) is_foreign: bool,
}

impl OpenPage {
    /// Before the first page.
    pub(super) fn new(
        mut pages: Box<dyn PageReader>,
        find_dictionary: impl Fn() -> Result<Arc<Bytes>> + Send + 'static,
        widths: [usize; 2],
    ) -> Result<Self> {
        if pages.peek_next_page().map_err(damaged)?.is_some_and(|it| it.is_dict) {
            pages.skip_next_page().map_err(damaged)?;
        }
        let (values, (repetitions, definitions)) =
            (Values::Plain(Bytes::new()), Default::default());
        Ok(Self {
            pages,
            find_dictionary: Box::new(find_dictionary),
            widths,
            dictionary: None,
            repetitions,
            definitions,
            values,
            left: 0,
            is_foreign: false,
        })
    }

    /// Passes over the first pages that are known to lie within `rows`, and returns the rows that they had.
    pub(super) fn skip_pages(&mut self, rows: usize) -> Result<usize> {
        let mut skipped = 0;
        while skipped < rows
            && let Some(next) = self.pages.peek_next_page().map_err(damaged)?
        {
            let own = next.num_rows.or(next.num_levels.filter(|_| self.widths[0] == 0));
            let Some(own) = own.filter(|&own| own <= rows - skipped) else { break };
            self.pages.skip_next_page().map_err(damaged)?;
            skipped += own;
        }
        Ok(skipped)
    }

    /// Goes on to a page that has levels, unless this one still does. It tells whether there is one.
    pub(super) fn fill(&mut self) -> Result<bool> {
        while self.left == 0 {
            (self.values, (self.repetitions, self.definitions)) =
                (Values::Plain(Bytes::new()), Default::default());
            let Some(page) = self.pages.get_next_page().map_err(damaged)? else { return Ok(false) };
            self.open(page).ok_or_else(|| damaged("a page is too short for its levels"))?;
            if self.is_foreign {
                return Err(damaged("a page has an encoding that its column does not list"));
            }
        }
        Ok(true)
    }

    fn open(&mut self, page: Page) -> Option<()> {
        let (encoding, count, mut rest) =
            (page.encoding(), page.num_values(), page.buffer().clone());
        let mut take = |len: Option<u32>| {
            let len = match len {
                Some(len) => len,
                None => u32::from_le_bytes(*rest.first_chunk()?).checked_add(4)?,
            };
            (len as usize <= rest.len()).then(|| rest.split_to(len as usize))
        };
        let levels = match page {
            Page::DictionaryPage { .. } => return None,
            Page::DataPageV2 { rep_levels_byte_len, def_levels_byte_len, .. } => {
                [take(Some(rep_levels_byte_len))?, take(Some(def_levels_byte_len))?]
            }
            Page::DataPage { rep_level_encoding, def_level_encoding, .. } => {
                let mut levels = [Bytes::new(), Bytes::new()];
                for (index, encoding) in
                    [rep_level_encoding, def_level_encoding].into_iter().enumerate()
                {
                    self.is_foreign |= self.widths[index] > 0 && encoding != Encoding::RLE;
                    if self.widths[index] > 0 && !self.is_foreign {
                        levels[index] = take(None)?.slice(4..);
                    }
                }
                levels
            }
        };
        let [repetitions, definitions] = levels;
        self.repetitions = Hybrid::new(repetitions, self.widths[0]);
        (self.definitions, self.left) = (Hybrid::new(definitions, self.widths[1]), count as usize);
        match (encoding, rest.first()) {
            (Encoding::PLAIN, _) => {
                // A writer that has given up on the dictionary does not come back to it.
                (self.values, self.dictionary) = (Values::Plain(rest), None);
            }
            (Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY, Some(&width @ ..=32)) => {
                self.values = Values::Keys(Hybrid::new(rest.slice(1..), width.into()));
            }
            // A page of nulls may have no keys at all, and any other fails when they are read.
            (Encoding::PLAIN_DICTIONARY | Encoding::RLE_DICTIONARY, _) => {}
            _ => self.is_foreign = true,
        }
        Some(())
    }

    /// The page's next `count` values where they are, if they are plain and aligned to their `size`.
    pub(super) fn borrow(&mut self, count: usize, size: usize) -> Option<Bytes> {
        let Values::Plain(bytes) = &mut self.values else { return None };
        let len = count
            .checked_mul(size)
            .filter(|&len| len <= bytes.len() && bytes.as_ptr().addr() % size == 0)?;
        Some(bytes.split_to(len))
    }

    /// Appends the page's next `count` values to `out`, or without that passes over them.
    pub(super) fn values<T: Pod>(
        &mut self,
        mut count: usize,
        mut out: Option<&mut Vec<T>>,
    ) -> Result<()> {
        let size = size_of::<T>();
        let keys = match &mut self.values {
            Values::Plain(bytes) => {
                let len = count.checked_mul(size).filter(|&len| len <= bytes.len());
                let own = bytes.split_to(len.ok_or_else(|| damaged("a page has too few values"))?);
                let Some(out) = out else { return Ok(()) };
                reserve(out, count)?;
                match bytemuck::try_cast_slice(&own) {
                    Ok(aligned) => out.extend_from_slice(aligned),
                    Err(_) => {
                        out.extend(own.chunks_exact(size).map(bytemuck::pod_read_unaligned::<T>))
                    }
                }
                return Ok(());
            }
            Values::Keys(keys) => keys,
        };
        if self.dictionary.is_none() && out.is_some() && count > 0 {
            self.dictionary = Some((self.find_dictionary)()?);
        }
        let bytes = self.dictionary.as_deref().map_or(&[][..], |it| &it[..it.len() / size * size]);
        let dictionary: &[T] = bytemuck::try_cast_slice(bytes).unwrap_or_default();
        let (width, mut unpacked) = (keys.width, [0; 512]);
        let outside = || damaged("a key lies outside its dictionary");
        while count > 0 {
            let (run, own) =
                keys.peek(if out.is_some() { count.min(unpacked.len()) } else { count })?;
            if let Some(out) = &mut out {
                reserve(out, own)?;
                match run {
                    Run::Repeated(key) => out.resize(
                        out.len() + own,
                        *dictionary.get(key as usize).ok_or_else(outside)?,
                    ),
                    Run::Packed(bytes, first) => {
                        let unpacked = &mut unpacked[..own];
                        packed::unpack(Isa::best(), bytes, width, first, unpacked);
                        packed::look_up(Isa::best(), dictionary, unpacked, out)
                            .ok_or_else(outside)?;
                    }
                }
            }
            keys.advance(own);
            count -= own;
        }
        Ok(())
    }
}
