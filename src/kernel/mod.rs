//! The loops that copy, convert and rearrange values.
//!
//! Each writes through an [`Out`] or a [`Grid`], so its callers need no `unsafe`.

pub(crate) mod bits;
pub(crate) mod cast;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
pub(crate) mod decimal;
pub(crate) mod fill;
pub(crate) mod gather;
mod grid;
mod isa;
mod out;
#[cfg(feature = "files")]
pub(crate) mod packed;
pub(crate) mod ragged;
pub(crate) mod strided;
pub(crate) mod threads;
mod transpose;
mod vector;
#[cfg(target_arch = "x86_64")]
mod x86;

pub(crate) use self::grid::{Band, Grid};
pub(crate) use self::isa::Isa;
pub(crate) use self::out::{Out, Scratch};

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
use by_width;

#[cfg(test)]
mod tests;
