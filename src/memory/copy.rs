//! Copying a [`DeviceBuffer`] on the host.

use std::sync::Arc;

use bytemuck::{CheckedBitPattern, NoUninit};

use super::{Allocator, DeviceBuffer, Request, scope, validate};
use crate::device::Device;
use crate::error::Result;

impl DeviceBuffer {
    /// Like [`as_mut_slice`](Self::as_mut_slice), but shared, borrowed or misaligned memory is
    /// first replaced by a copy.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let original = DeviceBuffer::from_vec(vec![1_u8, 2]);
    /// let mut changed = original.clone();
    /// changed.make_mut::<u8>()?[0] = 9;
    /// assert_eq!((original.as_slice::<u8>()?, changed.as_slice::<u8>()?), (&[1, 2][..], &[9, 2][..]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotOnHost`](crate::Error::NotOnHost),
    /// [`Error::ElementSize`](crate::Error::ElementSize),
    /// [`Error::InvalidValue`](crate::Error::InvalidValue), or the allocator's. The buffer is then
    /// unchanged.
    pub fn make_mut<T: NoUninit + CheckedBitPattern>(&mut self) -> Result<&mut [T]> {
        self.check_host()?;
        validate::count::<T>(self.len)?;
        if self.check_writable().is_err() || self.count::<T>().is_err() {
            let copy = self.copy(align_of::<T>(), None)?;
            copy.typed::<T>()?;
            *self = copy;
        }
        self.as_mut_slice()
    }

    /// A copy of host memory, from `allocator` or else the usual one.
    pub(crate) fn copy(
        &self,
        align: usize,
        allocator: Option<&Arc<dyn Allocator>>,
    ) -> Result<Self> {
        let source = self.as_slice::<u8>()?;
        let request = Request::bytes(self.len, Device::Cpu)?.aligned(align)?;
        scope::allocate(&request, allocator, self.allocator())?.fill(|out| out.push_large(source))
    }
}
