//! Between Arrow's bits and a tensor's bytes.

use arrow_buffer::bit_chunk_iterator::BitChunks;

use super::{Isa, Out};

const LOW_BITS: u64 = 0x0101_0101_0101_0101;

/// Appends `len` bits of `bits` from `offset`, each as a byte of 0 or 1.
pub(crate) fn unpack(isa: Isa, bits: &[u8], offset: usize, len: usize, out: &mut Out<'_>) {
    let words = BitChunks::new(bits, offset, len);
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa { avx2: Some(avx2) } => avx2.unpack(words.iter(), out),
        _ => out.extend(words.iter().map(spread)),
    }
    out.push(&spread(words.remainder_bits())[..words.remainder_len()]);
}

/// Appends a bit for each of `bytes`, set where that is not 0. Spare bits are cleared.
pub(crate) fn pack(isa: Isa, bytes: &[u8], out: &mut Out<'_>) {
    let (whole, rest) = bytes.as_chunks::<64>();
    match isa {
        #[cfg(target_arch = "x86_64")]
        Isa { avx2: Some(avx2) } => avx2.pack(whole, out),
        _ => out.extend(whole.iter().map(squeeze)),
    }
    let mut padded = [0; 64];
    padded[..rest.len()].copy_from_slice(rest);
    out.push(&squeeze(&padded)[..rest.len().div_ceil(8)]);
}

/// 1 in each byte of `word` that is not 0.
#[inline(always)]
fn nonzero_bytes(word: u64) -> u64 {
    let low_seven = LOW_BITS * 0x7f;
    ((((word & low_seven) + low_seven) | word) >> 7) & LOW_BITS
}

#[inline(always)]
pub(super) fn spread_byte(bits: u8) -> [u8; 8] {
    // Byte k of the product is a copy of the eight bits, of which the mask keeps bit k.
    nonzero_bytes((u64::from(bits) * LOW_BITS) & 0x8040_2010_0804_0201).to_le_bytes()
}

#[inline(always)]
fn spread(word: u64) -> [u8; 64] {
    bytemuck::cast(word.to_le_bytes().map(spread_byte))
}

#[inline(always)]
fn squeeze(bytes: &[u8; 64]) -> [u8; 8] {
    // The product moves the low bit of byte k to bit 56 + k.
    let eight =
        |bytes| nonzero_bytes(u64::from_le_bytes(bytes)).wrapping_mul(0x0102_0408_1020_4080);
    bytemuck::cast::<_, [[u8; 8]; 8]>(*bytes).map(|bytes| (eight(bytes) >> 56) as u8)
}
