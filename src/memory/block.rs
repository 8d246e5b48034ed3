//! Memory that is allocated and not yet initialised.

use std::fmt;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::owner::{Backing, Owner, Release};
use super::{Allocator, DeviceBuffer, Request, registry};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::Out;
use crate::ptr::SharedPtr;

/// Freshly allocated memory, which safe code cannot read. Dropping it frees it.
///
/// It becomes a [`DeviceBuffer`] through [`into_zeroed`](Self::into_zeroed) or
/// [`assume_init`](Self::assume_init).
pub struct Block {
    ptr: SharedPtr,
    len: usize,
    device: Device,
    zeroed: bool,
    backing: Backing,
    allocator: Option<Arc<dyn Allocator>>,
}

impl Block {
    /// Asks `allocator`, and checks its answer. The block has exactly the requested size.
    pub fn allocate(request: &Request, allocator: Arc<dyn Allocator>) -> Result<Self> {
        let block = Self::checked(request, &*allocator)?;
        Ok(Self { allocator: Some(allocator), ..block })
    }

    pub(super) fn checked(request: &Request, allocator: &dyn Allocator) -> Result<Self> {
        if request.size() == 0 {
            // SAFETY: there are no bytes.
            return Ok(unsafe {
                Self::from_backing(std::ptr::null_mut(), 0, request.device(), Backing::None)
            });
        }
        let block = allocator.allocate(request)?;
        if block.len < request.size() || !block.suits(request) {
            let (size, align, device) = (request.size(), request.align(), request.device());
            let message =
                format!("it returned {block:?} for {size} bytes on {device}, aligned to {align}");
            return Err(Error::Allocator { kind: "RuntimeError".into(), message });
        }
        Ok(Self { len: request.size(), ..block })
    }

    /// Whether the device and the alignment are right for `request`.
    pub(super) fn suits(&self, request: &Request) -> bool {
        self.device.serves(request.device())
            && self.ptr.get().addr().is_multiple_of(request.align())
    }

    /// Takes over `len` bytes on `device`. `release` is called exactly once, on any thread.
    ///
    /// # Safety
    /// Until `release` is called, `ptr` is valid for reads and writes of `len` bytes of one
    /// allocation on `device`, and nothing else accesses them.
    pub unsafe fn from_raw(
        ptr: *mut u8,
        len: usize,
        device: Device,
        release: impl FnOnce() + Send + 'static,
    ) -> Self {
        // The memory may be an export of ours. If its first owner could still be found, a holder
        // of that one would not count against the uniqueness of this one.
        registry::forget(ptr.addr());
        // SAFETY: passed on from the caller.
        unsafe { Self::from_backing(ptr, len, device, Backing::Block(Release::new(release))) }
    }

    /// # Safety
    /// As for [`from_raw`](Self::from_raw), until `backing` is dropped.
    pub(super) unsafe fn from_backing(
        ptr: *mut u8,
        len: usize,
        device: Device,
        backing: Backing,
    ) -> Self {
        Self { ptr: SharedPtr::new(ptr), len, device, zeroed: false, backing, allocator: None }
    }

    /// Marks the block as zeroed, so that it is not zeroed again.
    ///
    /// # Safety
    /// Every byte is 0.
    #[must_use]
    pub unsafe fn assume_zeroed(self) -> Self {
        Self { zeroed: true, ..self }
    }

    /// The same memory, as a block that hands this one to `release` instead of freeing it.
    #[must_use]
    pub fn on_release(mut self, release: impl FnOnce(Self) + Send + 'static) -> Self {
        let (ptr, len, device) = (self.ptr.get(), self.len, self.device);
        let zeroed = std::mem::take(&mut self.zeroed);
        let backing = Backing::Block(Release::new(move || release(self)));
        // SAFETY: the closure owns this block, and nothing can reach it there until it runs.
        Self { zeroed, ..unsafe { Self::from_backing(ptr, len, device, backing) } }
    }

    #[cfg(feature = "cuda")]
    pub(super) fn truncate(self, len: usize) -> Self {
        Self { len: self.len.min(len), ..self }
    }

    /// The number of bytes.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the memory lives.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The address to write to, on whichever device.
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.zeroed = false;
        self.ptr.get()
    }

    /// The bytes to write to, if the host can reach them.
    pub fn as_uninit_mut(&mut self) -> Result<&mut [MaybeUninit<u8>]> {
        if !self.device.is_host_accessible() {
            return Err(Error::NotOnHost { device: self.device });
        }
        if self.is_empty() {
            return Ok(&mut []);
        }
        // SAFETY: the block alone can reach these host bytes, and it is borrowed mutably.
        Ok(unsafe { std::slice::from_raw_parts_mut(self.as_mut_ptr().cast(), self.len) })
    }

    /// Zeroes the block, unless its allocator has.
    ///
    /// Memory on a device that this crate cannot write is refused, and freed.
    pub fn into_zeroed(mut self) -> Result<DeviceBuffer> {
        match self.device {
            _ if self.zeroed || self.is_empty() => {}
            #[cfg(feature = "cuda")]
            Device::Cuda(ordinal) => {
                let len = self.len;
                let mut transfer =
                    super::cuda::Transfer::new(self, crate::cuda::default_stream(ordinal)?);
                return transfer.push_zeros(len).map(|()| transfer.finish());
            }
            device => self
                .as_uninit_mut()
                .map_err(|_| Error::unreachable_device(device))?
                .fill(MaybeUninit::new(0)),
        }
        // SAFETY: every byte is 0.
        Ok(unsafe { self.assume_init() })
    }

    /// The block as a buffer.
    ///
    /// # Safety
    /// Every byte is written before the buffer, or any slice of it, is read or handed to Arrow,
    /// whose slices can see their whole allocation.
    pub unsafe fn assume_init(self) -> DeviceBuffer {
        let mut owner = Owner::new(self.ptr.get(), self.len, self.device, self.backing);
        owner.allocator = self.allocator;
        DeviceBuffer::whole(owner)
    }

    /// Lets `write` fill a host block.
    ///
    /// # Safety
    /// When `write` succeeds, it has written every byte.
    pub(crate) unsafe fn init(
        mut self,
        write: impl FnOnce(&mut Out) -> Result<()>,
    ) -> Result<DeviceBuffer> {
        write(self.as_uninit_mut()?)?;
        // SAFETY: passed on from the caller.
        Ok(unsafe { self.assume_init() })
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("ptr", &self.ptr.get())
            .field("len", &self.len)
            .field("device", &format_args!("{}", self.device))
            .finish()
    }
}
