//! Parquet's runs of repeated or bit-packed integers, in which it stores levels and a dictionary's keys.

use bytes::Bytes;

use crate::error::Result;
use crate::loader::files::handle::damaged;

#[derive(Default)]
pub(super) struct Hybrid {
    bytes: Bytes,
    pub(super) width: usize,
    /// Where the next run's header starts.
    next: usize,
    /// The present run: its value or else where its bits start, and how many of its integers are used and left.
    value: Option<u32>,
    start: usize,
    used: usize,
    left: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Run<'a> {
    Repeated(u32),
    /// The bytes, and the number of the first integer in them.
    Packed(&'a [u8], usize),
}

impl Hybrid {
    /// `width` is at most 32.
    pub(super) fn new(bytes: Bytes, width: usize) -> Self {
        Self { bytes, width, ..Self::default() }
    }

    /// The next integers, and their number, which is from 1 to `most`. They stay until they are [used](Self::advance).
    #[inline]
    pub(super) fn peek(&mut self, most: usize) -> Result<(Run<'_>, usize)> {
        while self.left == 0 {
            self.start_run().ok_or_else(|| damaged("a page's levels or keys end early"))?;
        }
        let run = self
            .value
            .map_or_else(|| Run::Packed(&self.bytes[self.start..], self.used), Run::Repeated);
        Ok((run, self.left.min(most)))
    }

    #[inline]
    pub(super) fn advance(&mut self, count: usize) {
        (self.used, self.left) = (self.used + count, self.left - count);
    }

    fn start_run(&mut self) -> Option<()> {
        let rest = self.bytes.get(self.next..)?;
        let len = rest.iter().take(5).position(|byte| byte & 0x80 == 0)? + 1;
        let header = rest[..len].iter().rfold(0_u64, |all, byte| all << 7 | u64::from(byte & 0x7f));
        let (count, rest) = (usize::try_from(header >> 1).ok()?, &rest[len..]);
        (self.start, self.used) = (self.next + len, 0);
        if header & 1 == 0 {
            let value = rest.get(..self.width.div_ceil(8))?;
            self.value = Some(value.iter().rfold(0, |all, &byte| all << 8 | u32::from(byte)));
            (self.left, self.next) = (count, self.start + value.len());
        } else {
            // Some writers leave out the padding of the last eight.
            let size = count.checked_mul(self.width)?.min(rest.len());
            self.left = (size * 8).checked_div(self.width).unwrap_or(count.checked_mul(8)?);
            (self.value, self.next) = (None, self.start + size);
        }
        Some(())
    }
}
