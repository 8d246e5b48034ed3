//! Copying scattered rows, where the time goes to waiting for memory.

use super::{Isa, Out, by_width, write};

/// Asks for the line at `address` to be brought into the cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: every x86-64 has the instruction, and it accesses nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) };
    }
    let _ = address;
}

/// Asks for the start of `bytes` to be brought into the cache. The hardware takes over from there.
#[inline]
pub(crate) fn prefetch(bytes: &[u8]) {
    bytes.chunks(64).take(32).for_each(|line| prefetch_line(line.as_ptr()));
}

/// Writes all of `out` with rows of `len` bytes. `row` is given an index, and that length again so
/// that it can be a constant.
pub(crate) fn rows<'a>(
    isa: Isa,
    row: impl Fn(usize, usize) -> &'a [u8],
    len: usize,
    out: &mut Out,
) {
    /// The processor runs far enough ahead by itself.
    fn short<'a, const W: usize>(row: impl Fn(usize, usize) -> &'a [u8], out: &mut Out) {
        out.chunks_exact_mut(W).enumerate().for_each(|(index, out)| write(row(index, W), out));
    }
    assert!(out.len().is_multiple_of(len));
    by_width!(
        len,
        short(row, out),
        isa.run(
            #[inline(always)]
            || long(row, len, out)
        )
    )
}

/// Each line that is copied asks for one of a later row, which keeps more misses in flight than
/// asking for whole rows does. Rows further ahead are only touched, to have their pages looked up.
#[inline(always)]
fn long<'a>(row: impl Fn(usize, usize) -> &'a [u8], len: usize, out: &mut Out) {
    const FAR: usize = 24;
    let (soon, last) = ((4096 / len).clamp(2, FAR), (out.len() / len).saturating_sub(1));
    let start = |index: usize| row(index.min(last), len).as_ptr();
    for (index, out) in out.chunks_exact_mut(len).enumerate() {
        let (far, next) = (start(index + FAR), start(index + soon));
        prefetch_line(far);
        prefetch_line(far.wrapping_add(len - 1));
        let (lines, rest) = row(index, len)[..len].as_chunks::<64>();
        let (out_lines, out_rest) = out.as_chunks_mut::<64>();
        for (line, (from, to)) in lines.iter().zip(out_lines).enumerate() {
            prefetch_line(next.wrapping_add(line * 64));
            write(from, to);
        }
        if !rest.is_empty() {
            write(rest, out_rest);
        }
    }
}
