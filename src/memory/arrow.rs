//! [`DeviceBuffer`] to and from Arrow's buffers and `Bytes`.

use std::ptr::NonNull;

use arrow_buffer::{ArrowNativeType, Buffer, ScalarBuffer};
use bytes::Bytes;

use super::DeviceBuffer;
use super::owner::{Backing, Owner};
use crate::device::Device;
use crate::error::{Rejected, or_reject};

impl DeviceBuffer {
    /// An ordinary Arrow buffer over the same memory. Memory that the host cannot read is refused.
    ///
    /// `DeviceBuffer::from` finds the owner again, from the buffer or any slice of it.
    #[inline]
    pub fn into_arrow(self) -> Result<Buffer, Rejected<Self>> {
        or_reject!(self.check_host(), self);
        let Self { owner, offset, len } = self;
        if let Backing::Arrow(buffer) = &owner.backing {
            return Ok(buffer.slice_with_length(offset, len));
        }
        // The registry is asked for the buffer's base, so it has to be the owner's. An import is
        // not in the registry, and may have gaps outside this range that must stay unseen.
        let skip = if owner.is_recoverable() { offset } else { 0 };
        let base = NonNull::new(owner.base.get().wrapping_add(offset - skip));
        let Some(base) = base.filter(|_| len != 0) else {
            return Ok(Buffer::default());
        };
        owner.publish();
        // SAFETY: the range is initialised host memory of the owner, which the buffer keeps alive.
        // Nothing writes it meanwhile, because the owner is not unique.
        let mut buffer = unsafe { Buffer::from_custom_allocation(base, skip + len, owner) };
        buffer.advance(skip);
        Ok(buffer)
    }

    /// A `Bytes` over the same memory: the original, if the buffer was made from one.
    pub fn into_bytes(self) -> Result<Bytes, Rejected<Self>> {
        match &self.owner.backing {
            Backing::Bytes(bytes) => Ok(bytes.slice(self.offset..self.offset + self.len)),
            _ => self.into_arrow().map(Bytes::from),
        }
    }
}

/// Finds the owner of memory that came from a `DeviceBuffer`, and wraps any other.
impl From<Buffer> for DeviceBuffer {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        let (base, offset, len) = (buffer.data_ptr().as_ptr(), buffer.ptr_offset(), buffer.len());
        Self::find(buffer, base, offset, len, Device::Cpu).unwrap_or_else(|buffer| {
            Self::whole(Owner::new(
                base.wrapping_add(offset),
                len,
                Device::Cpu,
                Backing::Arrow(buffer),
            ))
        })
    }
}

impl<T: ArrowNativeType> From<ScalarBuffer<T>> for DeviceBuffer {
    fn from(buffer: ScalarBuffer<T>) -> Self {
        buffer.into_inner().into()
    }
}

/// Finds the owner of memory that came from the start of a `DeviceBuffer`, and wraps any other.
impl From<Bytes> for DeviceBuffer {
    fn from(bytes: Bytes) -> Self {
        let (base, len) = (bytes.as_ptr(), bytes.len());
        Self::find(bytes, base, 0, len, Device::Cpu).unwrap_or_else(|bytes| {
            Self::whole(Owner::new(base, len, Device::Cpu, Backing::Bytes(bytes)))
        })
    }
}
