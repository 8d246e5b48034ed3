//! Writing one value many times.

use arrow_buffer::bit_chunk_iterator::BitChunks;

use super::{Isa, Out, by_width, write};

/// Fills `out` with copies of `value`.
#[inline]
pub(crate) fn repeat(value: &[u8], out: &mut Out) {
    #[inline]
    fn fixed<const W: usize>(value: &[u8], out: &mut Out) {
        any(&value[..W], out);
    }
    #[inline(always)]
    fn any(value: &[u8], out: &mut Out) {
        out.chunks_exact_mut(value.len()).for_each(|slot| write(value, slot));
    }
    assert!(out.len().is_multiple_of(value.len()));
    by_width!(value.len(), fixed(value, out), any(value, out));
}

/// Writes `value` over element `i` of `out` wherever bit `offset + i` of `validity` is clear.
pub(crate) fn over_nulls(isa: Isa, validity: &[u8], offset: usize, value: &[u8], out: &mut Out) {
    fn fixed<const W: usize>(
        isa: Isa,
        validity: &[u8],
        offset: usize,
        value: &[u8],
        out: &mut Out,
    ) {
        isa.run(
            #[inline(always)]
            || any(validity, offset, &value[..W], out),
        );
    }
    #[inline(always)]
    fn any(validity: &[u8], offset: usize, value: &[u8], out: &mut Out) {
        let width = value.len();
        let words = BitChunks::new(validity, offset, out.len() / width);
        let last = words.remainder_bits() | (u64::MAX << words.remainder_len());
        for (word, out) in words.iter().chain([last]).zip(out.chunks_mut(64 * width)) {
            let mut nulls = !word;
            while nulls != 0 {
                write(value, &mut out[nulls.trailing_zeros() as usize * width..][..width]);
                nulls &= nulls - 1;
            }
        }
    }
    by_width!(
        value.len(),
        fixed(isa, validity, offset, value, out),
        any(validity, offset, value, out)
    );
}
