//! The checks that let bytes be seen as a type.

use std::any::{TypeId, type_name};

use bytemuck::CheckedBitPattern;

use crate::error::{Error, Result};

/// Whether some bytes are not a valid `T`. A type that is its own `Bits` is `AnyBitPattern`.
#[inline]
pub(crate) fn has_invalid_patterns<T: CheckedBitPattern + 'static>() -> bool {
    TypeId::of::<T>() != TypeId::of::<T::Bits>()
}

/// The number of `T`s in `bytes` bytes.
#[inline]
pub(crate) fn count<T>(bytes: usize) -> Result<usize> {
    const { assert!(size_of::<T>() != 0, "elements cannot be zero-sized") };
    if !bytes.is_multiple_of(size_of::<T>()) {
        return Err(Error::ElementSize { bytes, element_size: size_of::<T>() });
    }
    Ok(bytes / size_of::<T>())
}

#[inline]
pub(crate) fn alignment(ptr: *const u8, align: usize) -> Result<()> {
    if !ptr.addr().is_multiple_of(align) {
        return Err(Error::Misaligned { align });
    }
    Ok(())
}

/// Checks that each of `elements` is the bytes of a valid `T`. They need no alignment.
#[inline]
pub(crate) fn values<'a, T: CheckedBitPattern + 'static>(
    mut elements: impl Iterator<Item = &'a [u8]>,
) -> Result<()> {
    if !has_invalid_patterns::<T>() {
        return Ok(());
    }
    let invalid =
        elements.position(|bytes| !T::is_valid_bit_pattern(&bytemuck::pod_read_unaligned(bytes)));
    invalid.map_or(Ok(()), |index| Err(Error::InvalidValue { element: type_name::<T>(), index }))
}
