//! Between Arrow's bits and a tensor's bytes.

use arrow_buffer::bit_chunk_iterator::BitChunks;

use super::{Isa, Out, write};

const LOW_BITS: u64 = 0x0101_0101_0101_0101;

/// Writes bit `offset + i` of `bits` to byte `i` of `out`, as 0 or 1.
pub(crate) fn unpack(isa: Isa, bits: &[u8], offset: usize, out: &mut Out) {
    let words = BitChunks::new(bits, offset, out.len());
    let (whole, rest) = out.as_chunks_mut::<64>();
    write(&spread(words.remainder_bits())[..rest.len()], rest);
    #[cfg(target_arch = "x86_64")]
    if isa.has_avx2() {
        // SAFETY: the CPU has AVX2.
        return unsafe { x86::unpack(words.iter(), whole) };
    }
    let _ = isa;
    for (word, out) in words.iter().zip(whole) {
        write(&spread(word), out);
    }
}

/// Sets bit `i` of `out` where byte `i` of `bytes` is not 0. Spare bits are cleared.
pub(crate) fn pack(isa: Isa, bytes: &[u8], out: &mut Out) {
    assert_eq!(out.len(), bytes.len().div_ceil(8));
    let (whole, rest) = bytes.as_chunks::<64>();
    let (out, out_rest) = out.split_at_mut(whole.len() * 8);
    let mut padded = [0; 64];
    padded[..rest.len()].copy_from_slice(rest);
    write(&squeeze(&padded)[..out_rest.len()], out_rest);
    let out = out.as_chunks_mut::<8>().0;
    #[cfg(target_arch = "x86_64")]
    if isa.has_avx2() {
        // SAFETY: the CPU has AVX2.
        return unsafe { x86::pack(whole, out) };
    }
    let _ = isa;
    for (bytes, out) in whole.iter().zip(out) {
        write(&squeeze(bytes), out);
    }
}

/// 1 in each byte of `word` that is not 0.
#[inline(always)]
fn nonzero_bytes(word: u64) -> u64 {
    let low_seven = LOW_BITS * 0x7f;
    ((((word & low_seven) + low_seven) | word) >> 7) & LOW_BITS
}

#[inline(always)]
fn spread(word: u64) -> [u8; 64] {
    // Byte k of the product is a copy of the eight bits, of which the mask keeps bit k.
    let eight = |bits: u8| nonzero_bytes((u64::from(bits) * LOW_BITS) & 0x8040_2010_0804_0201);
    bytemuck::cast(word.to_le_bytes().map(|bits| eight(bits).to_le_bytes()))
}

#[inline(always)]
fn squeeze(bytes: &[u8; 64]) -> [u8; 8] {
    // The product moves the low bit of byte k to bit 56 + k.
    let eight =
        |bytes| nonzero_bytes(u64::from_le_bytes(bytes)).wrapping_mul(0x0102_0408_1020_4080);
    bytemuck::cast::<_, [[u8; 8]; 8]>(*bytes).map(|bytes| (eight(bytes) >> 56) as u8)
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;
    use std::mem::MaybeUninit;

    use super::{LOW_BITS, write};

    #[target_feature(enable = "avx2")]
    pub(super) fn unpack(words: impl Iterator<Item = u64>, out: &mut [[MaybeUninit<u8>; 64]]) {
        let low = LOW_BITS as i64;
        let source_byte = _mm256_setr_epi64x(0, low, 2 * low, 3 * low);
        let bit = _mm256_set1_epi64x(0x8040_2010_0804_0201_u64 as i64);
        for (word, out) in words.zip(out) {
            let halves = [word as i32, (word >> 32) as i32].map(|half| {
                let copies = _mm256_shuffle_epi8(_mm256_set1_epi32(half), source_byte);
                _mm256_min_epu8(_mm256_and_si256(copies, bit), _mm256_set1_epi8(1))
            });
            write(bytemuck::bytes_of(&halves), out);
        }
    }

    #[target_feature(enable = "avx2")]
    pub(super) fn pack(bytes: &[[u8; 64]], out: &mut [[MaybeUninit<u8>; 8]]) {
        for (bytes, out) in bytes.iter().zip(out) {
            let halves = bytemuck::cast::<_, [__m256i; 2]>(*bytes)
                .map(|half| !_mm256_movemask_epi8(_mm256_cmpeq_epi8(half, _mm256_setzero_si256())));
            write(bytemuck::bytes_of(&halves), out);
        }
    }
}
