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
pub(crate) fn over_nulls(isa: Isa, validity: &[u8], offset: usize, value: &[u8], out: &mut [u8]) {
    fn fixed<const W: usize>(words: impl Iterator<Item = u64>, value: &[u8], out: &mut [u8]) {
        any(words, &value[..W], out);
    }
    #[inline(always)]
    fn any(words: impl Iterator<Item = u64>, value: &[u8], out: &mut [u8]) {
        let width = value.len();
        for (word, out) in words.zip(out.chunks_mut(64 * width)) {
            let mut nulls = !word;
            while nulls != 0 {
                out[nulls.trailing_zeros() as usize * width..][..width].copy_from_slice(value);
                nulls &= nulls - 1;
            }
        }
    }
    let words = BitChunks::new(validity, offset, out.len() / value.len());
    let last = words.remainder_bits() | (u64::MAX << words.remainder_len());
    let (whole, rest) = out.split_at_mut(words.chunk_len() * 64 * value.len());
    any([last].into_iter(), value, rest);
    #[cfg(target_arch = "x86_64")]
    if isa.has_avx2() && matches!(value.len(), 4 | 8) {
        // SAFETY: the CPU has AVX2.
        return unsafe {
            if value.len() == 4 {
                x86::blend::<4>(words.iter(), value, whole)
            } else {
                x86::blend::<8>(words.iter(), value, whole)
            }
        };
    }
    let _ = isa;
    by_width!(value.len(), fixed(words.iter(), value, whole), any(words.iter(), value, whole));
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    /// Costs the same however many nulls there are, where a loop over them mispredicts.
    #[target_feature(enable = "avx2")]
    pub(super) fn blend<const W: usize>(
        words: impl Iterator<Item = u64>,
        value: &[u8],
        out: &mut [u8],
    ) {
        let fill: __m256i =
            bytemuck::cast(std::array::from_fn::<u8, 32, _>(|byte| value[byte % W]));
        let bit: __m256i =
            bytemuck::cast(std::array::from_fn::<i32, 8, _>(|lane| 1 << (lane * 4 / W)));
        for (word, out) in
            words.zip(out.chunks_exact_mut(64 * W)).filter(|&(word, _)| word != u64::MAX)
        {
            for (index, out) in out.chunks_exact_mut(32).enumerate() {
                let bits = _mm256_set1_epi32((word >> (index * 32 / W)) as i32);
                let is_null =
                    _mm256_cmpeq_epi32(_mm256_and_si256(bits, bit), _mm256_setzero_si256());
                let blended = _mm256_blendv_epi8(bytemuck::pod_read_unaligned(out), fill, is_null);
                out.copy_from_slice(bytemuck::bytes_of(&blended));
            }
        }
    }
}
