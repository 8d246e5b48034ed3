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
/// can be a constant. It gives the row's bytes and any that follow them.
pub(crate) fn rows<'a>(
    isa: Isa,
    row: impl Fn(usize, usize) -> &'a [u8],
    count: usize,
    len: usize,
    out: &mut Out<'_>,
) {
    /// Finding a row takes too long for the processor to run ahead, so many are found and asked for first.
    fn short<'a, const W: usize>(
        row: impl Fn(usize, usize) -> &'a [u8],
        count: usize,
        out: &mut Out<'_>,
    ) {
        let mut found = [&[0; W]; 128];
        for start in (0..count).step_by(found.len()) {
            let found = &mut found[..(count - start).min(128)];
            for (index, found) in (start..).zip(&mut *found) {
                *found = row(index, W).first_chunk().expect("a row has its bytes");
                prefetch_line(found.as_ptr());
            }
            out.extend(found.iter().map(|&&row| row));
        }
    }
    /// Some rows ahead, since these fill the processor's queue before it reaches many of them.
    #[inline(always)]
    fn middling<'a, const W: usize>(
        row: impl Fn(usize, usize) -> &'a [u8],
        count: usize,
        len: usize,
        out: &mut Out<'_>,
    ) {
        for index in 0..count {
            let later = row((index + 16).min(count - 1), len).as_ptr();
            prefetch_line(later);
            prefetch_line(later.wrapping_add(len - 1));
            out.push_first::<W>(row(index, len), len);
        }
    }
    by_width!(
        len,
        short(row, count, out),
        isa.run(
            #[inline(always)]
            || match len {
                ..=32 => middling::<32>(row, count, len, out),
                33..=64 => middling::<64>(row, count, len, out),
                _ => long(row, count, len, out),
            }
        )
    )
}

/// Like [`rows`], for rows of one buffer that start at these multiples of `step` bytes.
pub(crate) fn take(
    isa: Isa,
    source: &[u8],
    starts: &[usize],
    step: usize,
    len: usize,
    out: &mut Out<'_>,
) {
    /// With one comparison for each row, more of them are in flight.
    fn short<const W: usize>(source: &[u8], starts: &[usize], step: usize, out: &mut Out<'_>) {
        let last = source.len().checked_sub(W).expect("the source holds a row");
        let row = move |start: usize| {
            let at = start.wrapping_mul(step);
            assert!(at <= last);
            // SAFETY: the source has `W` bytes from there, which need no alignment.
            unsafe { source.as_ptr().add(at).cast::<[u8; W]>().read() }
        };
        // A source that the cache does not hold is asked for some rows ahead.
        let later = starts.get(AHEAD..).filter(|_| source.len() > 1 << 20).unwrap_or_default();
        out.extend(starts.iter().zip(later).map(move |(&start, &later)| {
            prefetch_line(source.as_ptr().wrapping_add(later.wrapping_mul(step)));
            row(start)
        }));
        let (fours, rest) = starts[later.len()..].as_chunks::<4>();
        fours.iter().for_each(|four| out.push(four.map(row).as_flattened()));
        out.extend(rest.iter().map(|&start| row(start)));
    }
    const AHEAD: usize = 32;
    match len {
        _ if starts.is_empty() => {}
        32 => short::<32>(source, starts, step, out),
        _ => by_width!(
            len,
            short(source, starts, step, out),
            rows(isa, |index, _| &source[starts[index] * step..], starts.len(), len, out)
        ),
    }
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

/// Appends `count` rows of `len` bits, each bit as a byte of 0 or 1. `row` gives a bitmap, and the row's first
/// bit there. An empty bitmap has every bit set.
pub(crate) fn bits<'a>(
    isa: Isa,
    row: impl Fn(usize) -> (&'a [u8], usize),
    count: usize,
    len: usize,
    out: &mut Out<'_>,
) {
    if len == 1 {
        let bit =
            |(bits, at): (&[u8], usize)| bits.get(at / 8).map_or(1, |byte| (byte >> (at % 8)) & 1);
        return out.extend((0..count).map(|index| [bit(row(index))]));
    }
    for (bitmap, first) in (0..count).map(row) {
        match bitmap.get(first / 8..).and_then(<[u8]>::first_chunk) {
            _ if bitmap.is_empty() => out.push_byte(1, len),
            Some(&pair) if len <= 8 => {
                let byte = (u16::from_le_bytes(pair) >> (first % 8)) as u8;
                out.push_first::<8>(&super::bits::spread_byte(byte), len);
            }
            _ => super::bits::unpack(isa, bitmap, first, len, out),
        }
    }
}

/// Whether every index is below `len`.
pub(crate) fn are_below(isa: Isa, indices: &[usize], len: usize) -> bool {
    // Without a branch or an unsigned comparison, this vectorises.
    let (last, is_small) = (len.wrapping_sub(1), len <= isize::MAX as usize);
    let signs = isa.run(
        #[inline(always)]
        || indices.iter().fold(0, |signs, &index| signs | index | last.wrapping_sub(index)),
    );
    is_small && signs.cast_signed() >= 0
}
