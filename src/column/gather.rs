//! Reading chosen rows, in any order.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::chunk::{Chunk, Integers, Level, Slots, relocate};
use super::convert::Conversion;
use super::reader::{Reader, advance};
use crate::error::{Error, Result};
use crate::kernel::{self, Out, by_width, fill, threads};
use crate::tensor::{Options, Tensor};

/// A row, by its chunk and its place there. Columns of one table share their chunks' borders, so
/// they can share these.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pick {
    pub(crate) chunk: usize,
    pub(crate) row: usize,
}

/// The rows that make a result.
#[derive(Clone, Debug)]
pub(crate) enum Selection<'a> {
    Range(Range<usize>),
    Picks(&'a [Pick]),
}

impl Selection<'_> {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Range(rows) => rows.len(),
            Self::Picks(picks) => picks.len(),
        }
    }

    pub(crate) fn part(&self, part: Range<usize>) -> Self {
        match self {
            Self::Range(rows) => Self::Range(rows.start + part.start..rows.start + part.end),
            Self::Picks(picks) => Self::Picks(&picks[part]),
        }
    }
}

/// Scattered rows cost about this many times as much as adjacent ones, and at least a cache miss.
pub(crate) const PICK_WEIGHT: usize = 4;

/// Values that need a cast are gathered into this many bytes at a time.
const SCRATCH: usize = 8192;

impl Reader {
    #[inline]
    pub(crate) fn pick(&self, row: usize) -> Pick {
        let chunk = self.chunk_of(row);
        Pick { chunk, row: row - self.starts[chunk] }
    }

    /// The row at `index` of a selection.
    #[inline]
    pub(crate) fn nth(&self, rows: &Selection<'_>, index: usize) -> Pick {
        match rows {
            Selection::Range(rows) => self.pick(rows.start + index),
            Selection::Picks(picks) => picks[index],
        }
    }

    /// Starts fetching for rows that are lists of plain values, when `picks` are the next ones: the
    /// values of one that comes soon, and the offsets of a later one.
    #[inline]
    pub(crate) fn prefetch_lists(&self, conversion: &Conversion, picks: &[Pick]) {
        if let Some(&Pick { chunk, row }) = picks.get(16)
            && let Slots::List(Integers { buffer, dtype }) = &self.chunks[chunk].levels[0].slots
        {
            kernel::gather::prefetch_line(buffer.as_ptr().wrapping_add(row * dtype.size()));
        }
        let Some(&Pick { chunk, row }) = picks.get(6) else { return };
        let chunk = &self.chunks[chunk];
        if let ([level], Some(size)) = (&chunk.levels[..], conversion.stored_size())
            && let Ok(span) = level.span(row)
        {
            kernel::gather::prefetch(chunk.leaf.bytes(span, size));
        }
    }

    /// Finds each row, or names the first index that is not one.
    pub(crate) fn picks<I: Copy + TryInto<i128>>(&self, indices: &[I]) -> Result<Vec<Pick>> {
        let mut picks = crate::memory::vec_with_capacity(indices.len())?;
        for &index in indices {
            let index = index.try_into().unwrap_or(i128::MAX);
            match usize::try_from(index) {
                Ok(row) if row < self.rows() => picks.push(self.pick(row)),
                _ => {
                    return Err(Error::NoSuchRow {
                        column: self.field.name().clone(),
                        index,
                        rows: self.rows(),
                    });
                }
            }
        }
        Ok(picks)
    }

    /// A new tensor of `rows`.
    pub(crate) fn copy(
        &self,
        conversion: &Conversion,
        rows: &Selection<'_>,
        options: &Options,
    ) -> Result<Tensor> {
        let block = self.allocate(conversion.dtype(), &[rows.len()], 0, options)?;
        let weight = match rows {
            Selection::Range(_) => conversion.weight(),
            Selection::Picks(_) => (128 * rows.len() / block.len().max(1)).max(PICK_WEIGHT),
        };
        // SAFETY: `read_rows` writes all of each part.
        let buffer = unsafe {
            block.init(|out| match out {
                // There are no values, but there may be nulls or ragged lists to report.
                [] => self.read_rows(conversion, rows, out),
                _ => threads::for_rows_moving(out, rows.len(), weight, |part, out| {
                    self.read_rows(conversion, &rows.part(part), out)
                }),
            })
        }?;
        self.finish(buffer, conversion.dtype(), &[rows.len()], 0)
    }

    /// Writes all of `out` with the values of `rows`, in physical order.
    pub(crate) fn read_rows(
        &self,
        conversion: &Conversion,
        rows: &Selection<'_>,
        mut out: &mut Out,
    ) -> Result<()> {
        let picks = match rows {
            Selection::Range(rows) => return self.read(conversion, rows.clone(), out),
            Selection::Picks(picks) => *picks,
        };
        let (width, row_bytes) = (self.widths[0], self.widths[0] * conversion.dtype().size());
        assert_eq!(out.len(), picks.len() * row_bytes);
        if self.gather_as_stored(conversion, picks, out) {
            return Ok(());
        }
        let stored = conversion.stored_size().filter(|_| width > 0);
        let row =
            |Pick { chunk, row }, size| self.chunks[chunk].dense_rows(row..row + 1, width, size);
        let mut blocks =
            picks.chunks((SCRATCH / stored.map_or(1, |size| size * width)).max(1)).peekable();
        while let Some(picks) = blocks.next() {
            let out = advance(&mut out, picks.len() * row_bytes);
            // The processor runs ahead by itself over short rows, and not over long ones.
            if let (Some(size), Some(next)) =
                (stored.filter(|size| size * width >= 128), blocks.peek())
            {
                next.iter().filter_map(|&pick| row(pick, size)).for_each(kernel::gather::prefetch);
            }
            let gathered = stored.is_some_and(|size| {
                conversion.gather(picks.len(), size * width, |index| row(picks[index], size), out)
            });
            if gathered && !self.has_null_values {
                continue;
            }
            for (index, &Pick { chunk, row }) in picks.iter().enumerate() {
                let (start, chunk) = (self.starts[chunk], &self.chunks[chunk]);
                let is_clean = |first| {
                    chunk.leaf.first_null(first + row * width..first + (row + 1) * width).is_none()
                };
                if !(gathered && chunk.dense_start.is_some_and(is_clean)) {
                    let outcome = self.read_at(
                        conversion,
                        chunk,
                        0,
                        row..row + 1,
                        &mut out[index * row_bytes..][..row_bytes],
                    );
                    self.explain(relocate(outcome, |row| start + row))?;
                }
            }
        }
        Ok(())
    }

    /// Copies short rows that are the result as they lie. If this returns true, all of `out` is
    /// written. So little is done for each row that many cache misses are in flight at once.
    fn gather_as_stored(&self, conversion: &Conversion, picks: &[Pick], out: &mut Out) -> bool {
        let (width, size) = (self.widths[0], conversion.dtype().size());
        let len = width * size;
        let suits =
            conversion.is_identity() && !self.has_null_values && (1..=16 << 10).contains(&len);
        if !suits || self.chunks.len() > picks.len() {
            return false;
        }
        let chunks = self.chunks.iter().map(|chunk| chunk.dense_rows(0..chunk.len, width, size));
        let Some(chunks) = chunks.collect::<Option<Vec<_>>>() else { return false };
        let row = |index: usize, len: usize| {
            let Pick { chunk, row } = picks[index];
            &chunks[chunk][row * len..][..len]
        };
        kernel::gather::rows(conversion.isa(), row, len, out);
        true
    }
}

impl Conversion {
    /// Looks up a dictionary of plain values without nulls. If this returns true, all of `out` is
    /// written; otherwise the general way has to do it, and finds what is wrong.
    pub(super) fn decode(
        &self,
        chunk: &Chunk,
        level: &Level,
        keys: &Integers,
        slots: Range<usize>,
        out: &mut Out,
    ) -> bool {
        const NOTHING: [u8; 16] = [0; 16];
        let Some(size) =
            self.stored_size().filter(|&size| size <= NOTHING.len() && chunk.leaf.nulls.is_none())
        else {
            return false;
        };
        if level.nulls.is_some() && self.fill().is_none() {
            return false;
        }
        assert_eq!(out.len(), slots.len() * self.dtype().size());
        let (values, block) = (chunk.leaf.bytes(0..level.child_len, size), SCRATCH / size);
        slots.step_by(block).zip(out.chunks_mut(block * self.dtype().size())).all(|(start, out)| {
            let value =
                |index: usize| match keys.get(start + index).filter(|&key| key < level.child_len) {
                    Some(key) => Some(&values[key * size..][..size]),
                    None => level.is_null(start + index).then(|| &NOTHING[..size]),
                };
            let gathered = self.gather(out.len() / self.dtype().size(), size, value, out);
            if let (true, Some(nulls), Some(fill)) = (gathered, &level.nulls, self.fill()) {
                // SAFETY: `gather` wrote all of `out`.
                let out = unsafe { kernel::written_mut(out) };
                fill::over_nulls(self.isa(), nulls.validity(), nulls.offset() + start, fill, out);
            }
            gathered
        })
    }

    /// Converts `count` pieces of `bytes` stored bytes each. If this returns true, all of `out` is
    /// written. It returns false if a piece is missing or a value does not fit.
    #[inline]
    fn gather<'a>(
        &self,
        count: usize,
        bytes: usize,
        piece: impl Fn(usize) -> Option<&'a [u8]>,
        out: &mut Out,
    ) -> bool {
        #[inline(always)]
        fn any<'a>(piece: impl Fn(usize) -> Option<&'a [u8]>, out: &mut Out, bytes: usize) -> bool {
            out.chunks_exact_mut(bytes)
                .enumerate()
                .all(|(index, out)| piece(index).map(|piece| kernel::write(piece, out)).is_some())
        }
        fn fixed<'a, const W: usize>(
            piece: impl Fn(usize) -> Option<&'a [u8]>,
            out: &mut Out,
        ) -> bool {
            any(piece, out, W)
        }
        let collect = |out: &mut Out| {
            assert_eq!(out.len(), count * bytes);
            by_width!(bytes, fixed(&piece, out), any(&piece, out, bytes))
        };
        if self.is_identity() {
            return collect(out);
        }
        if count == 1 {
            return piece(0).is_some_and(|piece| self.convert(piece, out));
        }
        let scratch = &mut [MaybeUninit::uninit(); SCRATCH][..count * bytes];
        // SAFETY: `collect` wrote all of the scratch if it returned true.
        collect(scratch) && self.convert(unsafe { kernel::written(scratch) }, out)
    }
}
