//! Reading offsets, keys and run ends, which another library may be writing.

use std::ops::Range;

use bytemuck::Pod;

use super::region::Region;
use crate::dtype::DType;

/// A buffer of any integer type that the host can read.
#[derive(Clone, Copy)]
pub(crate) struct Integers<'a> {
    bytes: &'a [u8],
    dtype: DType,
}

impl<'a> Integers<'a> {
    /// The region has to be readable.
    #[inline]
    pub(super) fn new(region: &'a Region, dtype: DType) -> Self {
        Self { bytes: region.bytes(), dtype }
    }

    /// `None` if there is no such entry, or it is negative.
    ///
    /// The read is volatile, or the compiler could load the entry once for the caller's bounds check and
    /// again for its use. So an address is only ever computed from what this returns.
    #[inline(always)]
    pub(crate) fn get(self, index: usize) -> Option<usize> {
        #[inline(always)]
        fn get<const N: usize, T: Pod + TryInto<usize>>(
            bytes: &[u8],
            index: usize,
        ) -> Option<usize> {
            #[repr(C, packed)]
            struct Unaligned<T>(T);
            const { assert!(size_of::<T>() == N) };
            let entry = bytes.as_chunks::<N>().0.get(index)?.as_ptr().cast::<Unaligned<T>>();
            // SAFETY: the entry has the size of a `T`, any bytes are one, and it needs no alignment.
            unsafe { entry.read_volatile() }.0.try_into().ok()
        }
        match self.dtype {
            DType::I32 => get::<4, i32>(self.bytes, index),
            DType::I64 => get::<8, i64>(self.bytes, index),
            DType::I8 => get::<1, i8>(self.bytes, index),
            DType::I16 => get::<2, i16>(self.bytes, index),
            DType::U8 => get::<1, u8>(self.bytes, index),
            DType::U16 => get::<2, u16>(self.bytes, index),
            DType::U32 => get::<4, u32>(self.bytes, index),
            _ => get::<8, u64>(self.bytes, index),
        }
    }

    /// The range from one offset to the next, which may be reversed.
    #[inline(always)]
    pub(crate) fn between(self, index: usize) -> Option<Range<usize>> {
        Some(self.get(index)?..self.get(index + 1)?)
    }

    /// The entries after the first `count`.
    #[inline(always)]
    pub(crate) fn skip(self, count: usize) -> Self {
        match count {
            0 => self,
            _ => Self {
                bytes: self.bytes.get(count * self.dtype.size()..).unwrap_or_default(),
                ..self
            },
        }
    }

    /// Whether each of these entries is `step` less than the one after it. They may change afterwards, so
    /// a caller still checks those that it uses.
    #[inline]
    pub(crate) fn rise_evenly(self, entries: Range<usize>, step: usize) -> bool {
        // No branch, so that it vectorises.
        fn rise<const N: usize>(
            bytes: &[u8],
            entries: Range<usize>,
            is_step: impl Fn([u8; N], [u8; N]) -> bool,
        ) -> bool {
            let Some(all) = bytes.as_chunks::<N>().0.get(entries.start..=entries.end) else {
                return false;
            };
            all.iter().zip(&all[1..]).fold(true, |is_even, (&a, &b)| is_even & is_step(a, b))
        }
        match (self.dtype, i32::try_from(step)) {
            (DType::I32, Ok(step)) => rise(self.bytes, entries, |a, b| {
                i32::from_ne_bytes(b).wrapping_sub(i32::from_ne_bytes(a)) == step
            }),
            (DType::I64, _) => rise(self.bytes, entries, |a, b| {
                u64::from_ne_bytes(b).wrapping_sub(u64::from_ne_bytes(a)) == step as u64
            }),
            _ => false,
        }
    }
}

/// The index of the run that has `row`, among `runs` with these ends.
pub(crate) fn run_of(ends: Integers<'_>, runs: usize, row: usize) -> usize {
    let (mut run, mut past) = (0, runs);
    while run < past {
        let middle = run.midpoint(past);
        match ends.get(middle) {
            Some(end) if end <= row => run = middle + 1,
            _ => past = middle,
        }
    }
    run
}
