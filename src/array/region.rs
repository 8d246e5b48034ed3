//! One buffer of an array.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use arrow_buffer::Buffer;
use arrow_buffer::alloc::Allocation;

use crate::device::Device;
use crate::error::Result;
use crate::memory::{AnyBackend, Backing, DeviceBuffer};
use crate::ptr::SharedPtr;

/// Bytes on any device, and what keeps them alive.
///
/// Unlike a [`DeviceBuffer`], one on the CPU costs no allocation and no look-up in the registry.
/// Those are paid only by [`to_buffer`](Self::to_buffer).
#[derive(Clone)]
pub(crate) struct Region {
    /// These `len` bytes are initialised, and are among those that the holder keeps alive.
    ptr: SharedPtr,
    len: usize,
    /// Whether the host can read them now, without waiting for a transfer.
    is_readable: bool,
    holder: Holder,
}

#[derive(Clone)]
enum Holder {
    Arrow(Buffer),
    /// An array of the C interface, on the CPU.
    Import(Arc<dyn Allocation>),
    Owner(DeviceBuffer),
}

impl Region {
    /// # Safety
    /// `ptr` points to `len` initialised bytes on the CPU, which live as long as `array`.
    #[inline]
    pub(super) unsafe fn imported(ptr: *const u8, len: usize, array: Arc<dyn Allocation>) -> Self {
        Self { ptr: SharedPtr::new(ptr), len, is_readable: true, holder: Holder::Import(array) }
    }

    /// This region with another length, for an import that learns it only later.
    ///
    /// # Safety
    /// The region was imported. Its address starts `len` initialised bytes that live as long as it
    /// does, and no device is still writing them.
    pub(super) unsafe fn with_len(&self, len: usize) -> Self {
        let Holder::Owner(buffer) = &self.holder else { return Self { len, ..self.clone() } };
        let backing = Backing::Imported(Arc::new(buffer.clone()));
        // SAFETY: passed on from the caller.
        unsafe { DeviceBuffer::from_backing(self.ptr(), len, buffer.device(), backing) }.into()
    }

    #[inline]
    pub(crate) fn ptr(&self) -> *const u8 {
        self.ptr.get()
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub(crate) fn device(&self) -> Device {
        match &self.holder {
            Holder::Owner(buffer) => buffer.device(),
            Holder::Arrow(_) | Holder::Import(_) => Device::Cpu,
        }
    }

    pub(crate) fn backend(&self) -> Option<Arc<AnyBackend>> {
        if let Holder::Owner(buffer) = &self.holder { buffer.backend() } else { None }
    }

    #[inline]
    pub(crate) fn is_readable(&self) -> bool {
        self.is_readable || self.is_empty()
    }

    /// Whether another library can write the bytes. Arrow's own buffers never change.
    pub(crate) fn may_change(&self) -> bool {
        match &self.holder {
            Holder::Arrow(_) => false,
            Holder::Import(_) => true,
            Holder::Owner(buffer) => !buffer.is_private(),
        }
    }

    /// Waits for transfers into pinned or managed memory. Device memory is an error.
    pub(crate) fn make_readable(&mut self) -> Result<()> {
        if let (Holder::Owner(buffer), false) = (&self.holder, self.is_readable()) {
            buffer.check_host()?;
            self.is_readable = true;
        }
        Ok(())
    }

    /// The bytes, which have to be [readable](Self::is_readable).
    ///
    /// Python cannot be kept from writing them, so no check of them may be trusted later. Offsets and
    /// keys are read through `Integers`, and Arrow's kernels get the copies that `gather/` makes.
    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        if self.is_empty() {
            return &[];
        }
        assert!(self.is_readable);
        // SAFETY: they are initialised host memory, and the holder lives as long as `self`. Sharing
        // it rules out writers in Rust, and an importer has vouched for the others.
        unsafe { std::slice::from_raw_parts(self.ptr(), self.len) }
    }

    pub(crate) fn slice(&self, bytes: Range<usize>) -> Self {
        assert!(bytes.start <= bytes.end && bytes.end <= self.len);
        let ptr = SharedPtr::new(self.ptr().wrapping_add(bytes.start));
        Self { ptr, len: bytes.len(), ..self.clone() }
    }

    /// The same memory under its owner, if that is known, and otherwise as borrowed memory.
    pub(crate) fn to_buffer(&self) -> DeviceBuffer {
        let whole = match &self.holder {
            Holder::Arrow(buffer) => buffer.clone().into(),
            Holder::Owner(buffer) => buffer.clone(),
            Holder::Import(array) => {
                return DeviceBuffer::find((), self.ptr(), 0, self.len, Device::Cpu)
                    .unwrap_or_else(|()| {
                        let backing = Backing::Imported(array.clone());
                        // SAFETY: the array keeps these bytes alive.
                        unsafe {
                            DeviceBuffer::from_backing(self.ptr(), self.len, Device::Cpu, backing)
                        }
                    });
            }
        };
        let start = self.ptr().addr() - whole.ptr().addr();
        whole.narrow(start, self.len)
    }

    /// The buffer of [`to_buffer`](Self::to_buffer), which from now on is the region's only hold on the
    /// memory. The caller may ask about its owner, but must not replace it.
    pub(super) fn owner_mut(&mut self) -> &mut DeviceBuffer {
        // An empty range has no owner to find, and may hold an import that holds other buffers.
        let empty = || DeviceBuffer::from_vec(Vec::<u8>::new());
        *self = if self.is_empty() { empty() } else { self.to_buffer() }.into();
        let Holder::Owner(buffer) = &mut self.holder else { unreachable!("it was just set") };
        buffer
    }

    /// The same memory as an Arrow buffer, if the host can read it.
    pub(crate) fn to_arrow(&self) -> Result<Buffer> {
        match &self.holder {
            Holder::Arrow(buffer) => {
                Ok(buffer.slice_with_length(self.ptr().addr() - buffer.as_ptr().addr(), self.len))
            }
            _ => Ok(self.to_buffer().into_arrow()?),
        }
    }
}

impl From<Buffer> for Region {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        let (ptr, len) = (SharedPtr::new(buffer.as_ptr()), buffer.len());
        Self { ptr, len, is_readable: true, holder: Holder::Arrow(buffer) }
    }
}

impl From<DeviceBuffer> for Region {
    fn from(buffer: DeviceBuffer) -> Self {
        let (ptr, len) = (SharedPtr::new(buffer.ptr()), buffer.len());
        let is_readable = buffer.device() == Device::Cpu;
        Self { ptr, len, is_readable, holder: Holder::Owner(buffer) }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes at {:?} on {}", self.len, self.ptr(), self.device())
    }
}
