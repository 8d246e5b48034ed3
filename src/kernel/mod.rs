//! The loops that copy, convert and rearrange values.

pub(crate) mod bits;
pub(crate) mod cast;
pub(crate) mod fill;
pub(crate) mod gather;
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

#[cfg(test)]
mod tests;
