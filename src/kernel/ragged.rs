//! Writing short runs and rows, whose lengths a branch would mispredict.

use super::{Isa, Out, by_width};

/// Rows of up to this many bytes are copied whole, whatever their lengths.
pub(crate) const SHORT: usize = 128;

/// Appends each of `values`, of `size` bytes, as often as `counts` says.
pub(crate) fn runs(isa: Isa, values: &[u8], size: usize, counts: &[usize], out: &mut Out<'_>) {
    #[inline(always)]
    fn fixed<const W: usize>(values: &[u8], counts: &[usize], out: &mut Out<'_>) {
        for (value, &count) in values.as_chunks::<W>().0.iter().zip(counts) {
            match count * W {
                len @ ..=SHORT => {
                    let mut copies = [0; SHORT];
                    copies.as_chunks_mut().0.fill(*value);
                    out.push_first::<SHORT>(&copies, len)
                }
                _ => out.repeat(value, count),
            }
        }
    }
    isa.run(
        #[inline(always)]
        || by_width!(size, fixed(values, counts, out), unreachable!("no element has {size} bytes")),
    )
}

/// Appends rows of `room` bytes, at most [`SHORT`]. Each has some bytes from the start of a slice, and
/// copies of `fill` after them, or else before them.
pub(crate) fn pad<'a>(
    isa: Isa,
    rows: impl Iterator<Item = (&'a [u8], usize)>,
    room: usize,
    (fill, is_before): (&[u8], bool),
    out: &mut Out<'_>,
) {
    #[inline(always)]
    fn fixed<'a, const N: usize>(
        rows: impl Iterator<Item = (&'a [u8], usize)>,
        room: usize,
        (fill, is_before): (&[u8; SHORT], bool),
        out: &mut Out<'_>,
    ) {
        for (values, len) in rows {
            if is_before {
                out.push_first::<N>(fill, room - len);
            }
            out.push_first::<N>(values, len);
            if !is_before {
                out.push_first::<N>(fill, room - len);
            }
        }
    }
    let mut fills = [0; SHORT];
    Out::overwrite(&mut fills, |out| out.repeat(fill, SHORT / fill.len()));
    isa.run(
        #[inline(always)]
        || match room {
            ..=32 => fixed::<32>(rows, room, (&fills, is_before), out),
            _ => fixed::<SHORT>(rows, room, (&fills, is_before), out),
        },
    )
}
