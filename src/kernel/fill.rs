//! Writing one value over nulls.

use arrow_buffer::bit_chunk_iterator::BitChunks;

use super::{Isa, by_width};

/// Writes `value` over element `i` of `out` wherever bit `offset + i` of `validity` is clear.
pub(crate) fn over_nulls(isa: Isa, validity: &[u8], offset: usize, value: &[u8], out: &mut [u8]) {
    fn fixed<const W: usize>(validity: &BitChunks<'_>, value: &[u8], out: &mut [u8]) {
        let (value, out) = (bytemuck::pod_read_unaligned(value), out.as_chunks_mut::<W>().0);
        for_each_null(validity, |index| out[index] = value);
    }
    let (width, mut done) = (value.len(), 0);
    let len = out.len() / width;
    #[cfg(target_arch = "x86_64")]
    if let (Some(avx2), 4 | 8) = (isa.avx2, width) {
        let words = BitChunks::new(validity, offset, len);
        match width {
            4 => avx2.blend::<4>(words.iter(), value, out),
            _ => avx2.blend::<8>(words.iter(), value, out),
        }
        done = words.chunk_len() * 64;
    }
    let _ = (isa, &mut done);
    let (rest, out) =
        (&BitChunks::new(validity, offset + done, len - done), &mut out[done * width..]);
    by_width!(
        width,
        fixed(rest, value, out),
        for_each_null(rest, |index| out[index * width..][..width].copy_from_slice(value))
    );
}

/// Calls `visit` with the index of each clear bit.
#[inline(always)]
pub(super) fn for_each_null(validity: &BitChunks<'_>, mut visit: impl FnMut(usize)) {
    let last = validity.remainder_bits() | (u64::MAX << validity.remainder_len());
    validity.iter().chain([last]).enumerate().for_each(|(index, word)| {
        let mut nulls = !word;
        while nulls != 0 {
            visit(index * 64 + nulls.trailing_zeros() as usize);
            nulls &= nulls - 1;
        }
    });
}
