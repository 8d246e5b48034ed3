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
    if value.iter().all(|&byte| byte == value[0]) {
        return out.fill(std::mem::MaybeUninit::new(value[0]));
    }
    by_width!(value.len(), fixed(value, out), any(value, out));
}

/// Writes `value` over element `i` of `out` wherever bit `offset + i` of `validity` is clear.
pub(crate) fn over_nulls(isa: Isa, validity: &[u8], offset: usize, value: &[u8], out: &mut [u8]) {
    let (width, mut done) = (value.len(), 0);
    let len = out.len() / width;
    #[cfg(target_arch = "x86_64")]
    if isa.has_avx2() && matches!(width, 4 | 8) {
        let words = BitChunks::new(validity, offset, len);
        // SAFETY: the CPU has AVX2.
        unsafe {
            if width == 4 {
                x86::blend::<4>(words.iter(), value, out)
            } else {
                x86::blend::<8>(words.iter(), value, out)
            }
        };
        done = words.chunk_len() * 64;
    }
    let _ = (isa, &mut done);
    // SAFETY: the rest of `out` has an element for each of these bits.
    unsafe {
        over_spaced_nulls(
            &BitChunks::new(validity, offset + done, len - done),
            value,
            out[done * width..].as_mut_ptr(),
            width,
        )
    };
}

/// Writes `value` at `out + i * step` wherever bit `i` of `validity` is clear.
///
/// # Safety
/// There is room for `value` at that address for every bit.
pub(crate) unsafe fn over_spaced_nulls(
    validity: &BitChunks<'_>,
    value: &[u8],
    out: *mut u8,
    step: usize,
) {
    unsafe fn fixed<const W: usize>(
        validity: &BitChunks<'_>,
        value: &[u8],
        out: *mut u8,
        step: usize,
    ) {
        // SAFETY: passed on from the caller.
        unsafe { any(validity, &bytemuck::pod_read_unaligned::<[u8; W]>(value), out, step) }
    }
    #[inline(always)]
    unsafe fn any(validity: &BitChunks<'_>, value: &[u8], out: *mut u8, step: usize) {
        let last = validity.remainder_bits() | (u64::MAX << validity.remainder_len());
        validity.iter().chain([last]).enumerate().for_each(|(index, word)| {
            let mut nulls = !word;
            while nulls != 0 {
                let slot = index * 64 + nulls.trailing_zeros() as usize;
                // SAFETY: `slot` is one of the bits, for which the caller vouches.
                unsafe {
                    out.add(slot * step).copy_from_nonoverlapping(value.as_ptr(), value.len())
                };
                nulls &= nulls - 1;
            }
        });
    }
    // SAFETY: passed on from the caller.
    unsafe {
        by_width!(value.len(), fixed(validity, value, out, step), any(validity, value, out, step))
    }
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
