//! The loops that copy, convert and rearrange values.

pub(crate) mod bits;
pub(crate) mod cast;
pub(crate) mod fill;
mod isa;
pub(crate) mod strided;
pub(crate) mod threads;
pub(crate) mod transpose;
mod vector;

use std::mem::MaybeUninit;

pub(crate) use self::isa::Isa;

/// Bytes that are about to be overwritten.
pub(crate) type Out = [MaybeUninit<u8>];

/// Calls `$function::<N>(..)` for an element width that has code of its own, else `$other`.
macro_rules! by_width {
    ($width:expr, $function:ident($($argument:expr),*), $other:expr) => {
        match $width {
            1 => $function::<1>($($argument),*),
            2 => $function::<2>($($argument),*),
            4 => $function::<4>($($argument),*),
            8 => $function::<8>($($argument),*),
            16 => $function::<16>($($argument),*),
            _ => $other,
        }
    };
}
pub(crate) use by_width;

/// Initialised bytes, seen as bytes that need not be.
#[inline]
pub(crate) fn as_uninit(bytes: &[u8]) -> &Out {
    // SAFETY: `MaybeUninit<u8>` has the layout of `u8`, and nothing is written through a `&`.
    unsafe { &*(std::ptr::from_ref(bytes) as *const Out) }
}

/// Copies `source` into `out`, which is as long.
#[inline]
pub(crate) fn write(source: &[u8], out: &mut Out) {
    out.copy_from_slice(as_uninit(source));
}

/// Lets a kernel overwrite initialised bytes.
///
/// # Safety
/// Only initialised bytes may be written through the result.
#[inline]
pub(crate) unsafe fn as_out(bytes: &mut [u8]) -> &mut Out {
    // SAFETY: the layouts are equal, and the caller keeps the bytes initialised.
    unsafe { &mut *(std::ptr::from_mut(bytes) as *mut Out) }
}

/// Bytes that a kernel has written.
///
/// # Safety
/// Every byte of `out` is initialised.
#[inline]
pub(crate) unsafe fn written(out: &Out) -> &[u8] {
    // SAFETY: the layouts are equal, and the caller vouches for the contents.
    unsafe { &*(std::ptr::from_ref(out) as *const [u8]) }
}

/// [`written`], for a kernel that changes some of them.
///
/// # Safety
/// Every byte of `out` is initialised.
#[inline]
pub(crate) unsafe fn written_mut(out: &mut Out) -> &mut [u8] {
    // SAFETY: the layouts are equal, and the caller vouches for the contents.
    unsafe { &mut *(std::ptr::from_mut(out) as *mut [u8]) }
}

/// Asks for the line at `address` to be brought into the cache. Any address will do.
#[inline(always)]
fn prefetch_line(address: *const u8) {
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

/// Writes all of `out` with scattered rows of `len` bytes, or returns false at one that is missing.
///
/// Each line that is copied asks for one of a later row, which keeps more misses in flight than
/// asking for whole rows does. Rows further ahead are only touched, to have their pages looked up.
pub(crate) fn gather_rows<'a>(
    isa: Isa,
    row: impl Fn(usize) -> Option<&'a [u8]>,
    len: usize,
    out: &mut Out,
) -> bool {
    const AHEAD: usize = 16;
    let count = out.len() / len;
    assert_eq!(count * len, out.len());
    let soon = (4096 / len).clamp(2, AHEAD - 1);
    let mut rows = [None; AHEAD];
    isa.run(
        #[inline(always)]
        || {
            for index in 0..count + AHEAD {
                let far = (index < count).then(|| row(index)).flatten();
                if let Some(far) = far {
                    prefetch_line(far.as_ptr());
                    prefetch_line(far.as_ptr().wrapping_add(len - 1));
                }
                let now = std::mem::replace(&mut rows[index % AHEAD], far);
                let Some(written) = index.checked_sub(AHEAD) else { continue };
                let Some(now) = now else { return false };
                let next = rows[(index + soon) % AHEAD].unwrap_or(now).as_ptr();
                let (lines, rest) = now.as_chunks::<64>();
                let (out_lines, out_rest) = out[written * len..][..len].as_chunks_mut::<64>();
                assert_eq!(lines.len(), out_lines.len());
                for (line, (from, to)) in lines.iter().zip(out_lines).enumerate() {
                    prefetch_line(next.wrapping_add(line * 64));
                    write(from, to);
                }
                if !out_rest.is_empty() {
                    write(rest, out_rest);
                }
            }
            true
        },
    )
}

#[cfg(test)]
mod tests;
