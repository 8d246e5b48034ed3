//! [`DeviceBuffer`] to and from Arrow's buffers and `Bytes`.

use arrow_buffer::{ArrowNativeType, Buffer, ScalarBuffer};
use bytemuck::Pod;
use bytes::Bytes;

use super::DeviceBuffer;
use super::backing::Backing;
use super::owner::Owner;
use crate::device::Device;
use crate::error::{Rejected, or_reject};

impl DeviceBuffer {
    /// An ordinary Arrow buffer over the same memory.
    ///
    /// `DeviceBuffer::from` finds the owner again, from the buffer or any slice of it.
    ///
    /// ```
    /// use arrow_device::arrow_array::Int32Array;
    /// use arrow_device::DeviceBuffer;
    ///
    /// let ids = Int32Array::new(DeviceBuffer::from_vec(vec![7, 8]).into_arrow()?.into(), None);
    /// let (_, values, _) = ids.into_parts();
    /// assert_eq!(DeviceBuffer::from(values).into_vec::<i32>()?, [7, 8]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotOnHost`](crate::Error::NotOnHost) for a GPU's memory.
    #[inline]
    pub fn into_arrow(self) -> Result<Buffer, Rejected<Self>> {
        or_reject!(self.check_host(), self);
        Ok(self.owner.into_arrow(self.offset, self.len))
    }

    /// A `Bytes` over the same memory: the original, if the buffer was made from one.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let body = DeviceBuffer::from_vec(vec![0.5_f32; 4]).into_bytes()?;
    /// assert_eq!(body.len(), 16);
    /// assert_eq!(DeviceBuffer::from(body).into_vec::<f32>()?, [0.5; 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotOnHost`](crate::Error::NotOnHost) for a GPU's memory.
    pub fn into_bytes(self) -> Result<Bytes, Rejected<Self>> {
        match &self.owner.backing {
            Backing::Bytes(bytes) => Ok(bytes.slice(self.offset..self.offset + self.len)),
            _ => {
                self.into_arrow().map(|buffer| Bytes::from_owner(ScalarBuffer::<u8>::from(buffer)))
            }
        }
    }
}

/// Calls a generic function with an integer type that has this alignment.
macro_rules! by_alignment {
    ($align:expr, $function:ident($($argument:expr),*)) => {
        match $align {
            1 => $function::<u8>($($argument),*),
            2 => $function::<u16>($($argument),*),
            4 => $function::<u32>($($argument),*),
            8 => $function::<u64>($($argument),*),
            _ => $function::<i128>($($argument),*),
        }
    };
}
pub(super) use by_alignment;

impl DeviceBuffer {
    /// A buffer that Arrow owns, as if made from a `Vec` of values with this alignment. The memory is
    /// moved if this is the only holder of such a `Vec`, and otherwise copied.
    pub(crate) fn into_native(self, align: usize) -> Result<Buffer, Rejected<Self>> {
        fn with<U: ArrowNativeType + Pod>(
            buffer: DeviceBuffer,
        ) -> Result<Buffer, Rejected<DeviceBuffer>> {
            buffer.into_vec_or_copy::<U>().map(Buffer::from_vec)
        }
        by_alignment!(self.native_alignment(align), with(self))
    }

    /// Whether [`into_native`](Self::into_native) would leave the bytes from `offset` on where they are.
    pub(crate) fn can_be_native(&mut self, offset: usize, align: usize) -> bool {
        fn with<U>(buffer: &mut DeviceBuffer) -> bool {
            buffer.can_move::<U>()
        }
        self.offset + offset == 0 && by_alignment!(self.native_alignment(align), with(self))
    }

    /// Arrow asks for no alignment of fixed-size binary values, whose `Vec` may have any.
    fn native_alignment(&self, align: usize) -> usize {
        let own = self.owner.backing.heap().map(|heap| heap.layout.align());
        own.filter(|&own| align == 1 && self.len.is_multiple_of(own)).unwrap_or(align)
    }
}

/// Finds the owner of memory that came from a `DeviceBuffer`, and wraps any other.
impl From<Buffer> for DeviceBuffer {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        let (base, offset, len) = (buffer.data_ptr().as_ptr(), buffer.ptr_offset(), buffer.len());
        Self::find(buffer, base, offset, len, Device::Cpu).unwrap_or_else(|buffer| {
            let start = base.wrapping_add(offset);
            Self::whole(Owner::new(start, len, Device::Cpu, Backing::Arrow(buffer)))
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
