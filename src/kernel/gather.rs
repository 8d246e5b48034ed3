//! Copying scattered rows, where the time goes to waiting for memory.

use super::{Isa, Out, by_width};

/// Asks for the line at `address` to be brought into the cache. Any address will do.
#[inline(always)]
pub(crate) fn prefetch_line(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    super::x86::prefetch(address);
    let _ = address;
}

/// Asks for the start of `bytes` to be brought into the cache. The hardware takes over from there.
#[inline]
pub(crate) fn prefetch(bytes: &[u8]) {
    bytes.chunks(64).take(32).for_each(|line| prefetch_line(line.as_ptr()));
}

/// Appends `count` rows of `len` bytes. `row` is given an index, and that length again so that it
/// can be a constant.
pub(crate) fn rows<'a>(
    isa: Isa,
    row: impl Fn(usize, usize) -> &'a [u8],
    count: usize,
    len: usize,
    out: &mut Out<'_>,
) {
    /// The processor runs far enough ahead by itself.
    fn short<'a, const W: usize>(
        row: impl Fn(usize, usize) -> &'a [u8],
        count: usize,
        out: &mut Out<'_>,
    ) {
        out.extend::<W>((0..count).map(|index| bytemuck::pod_read_unaligned(row(index, W))));
    }
    by_width!(
        len,
        short(row, count, out),
        isa.run(
            #[inline(always)]
            || long(row, count, len, out)
        )
    )
}

/// Each line that is copied asks for one of a later row, which keeps more misses in flight than
/// asking for whole rows does. Rows further ahead are only touched, to have their pages looked up.
#[inline(always)]
fn long<'a>(row: impl Fn(usize, usize) -> &'a [u8], count: usize, len: usize, out: &mut Out<'_>) {
    const FAR: usize = 24;
    let soon = (4096 / len).clamp(2, FAR);
    let start = |index: usize| row(index.min(count - 1), len).as_ptr();
    for index in 0..count {
        let (far, next) = (start(index + FAR), start(index + soon));
        prefetch_line(far);
        prefetch_line(far.wrapping_add(len - 1));
        let (lines, rest) = row(index, len)[..len].as_chunks::<64>();
        out.extend(lines.iter().enumerate().map(|(line, bytes)| {
            prefetch_line(next.wrapping_add(line * 64));
            *bytes
        }));
        if !rest.is_empty() {
            prefetch_line(next.wrapping_add(len - rest.len()));
            out.push(rest);
        }
    }
}

/// Appends up to `count` pieces of `len` bytes. It stops at one that is missing, and tells whether
/// none was.
#[inline]
pub(crate) fn pieces<'a>(
    piece: impl Fn(usize) -> Option<&'a [u8]>,
    count: usize,
    len: usize,
    out: &mut Out<'_>,
) -> bool {
    fn fixed<'a, const W: usize>(pieces: impl Iterator<Item = &'a [u8]>, out: &mut Out<'_>) {
        out.extend::<W>(pieces.map(bytemuck::pod_read_unaligned));
    }
    let (start, pieces) = (out.position(), (0..count).map_while(piece));
    by_width!(len, fixed(pieces, out), pieces.for_each(|piece| out.push(piece)));
    out.position() - start == count * len
}
