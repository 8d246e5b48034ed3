//! Taking raw memory over as a [`Block`], and initialising one.

use std::mem::MaybeUninit;

use super::backing::{Backing, Release};
use super::owner::Owner;
use super::{Block, DeviceBuffer, Request, deferred, registry};
use crate::cuda;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::Out;
use crate::ptr::SharedPtr;

impl Block {
    /// Takes over `len` bytes on `device`. `release` is called exactly once, on any thread.
    ///
    /// ```
    /// use arrow_device::{Block, Device};
    ///
    /// let memory = Box::into_raw(Box::new([0_u8; 64])) as usize; // as a C allocator would give it
    /// // SAFETY: the pointer is the box's, and this is called once.
    /// let free = move || drop(unsafe { Box::from_raw(memory as *mut [u8; 64]) });
    /// // SAFETY: nothing else uses the box's bytes, which last until `free` is called.
    /// let block = unsafe { Block::from_raw(memory as *mut u8, 64, Device::Cpu, free) };
    /// assert_eq!(block.into_zeroed()?.as_slice::<u8>()?, [0; 64]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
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
        let (ptr, backing) = (SharedPtr::new(ptr), Backing::Block(Release::new(release)));
        Self { ptr, len, device, zeroed: false, backing, allocator: None }
    }

    /// A block of the CUDA driver's on `device`, through the GPU with this ordinal.
    pub(super) fn from_driver(ordinal: u32, device: Device, request: &Request) -> Result<Self> {
        // The driver aligns to 256 bytes.
        let slack = if request.align() > 256 { request.align() } else { 0 };
        let size =
            request.size().max(1).checked_add(slack).ok_or_else(|| request.out_of_memory())?;
        let allocation =
            Box::new(deferred::with_room(|| cuda::memory::allocate(ordinal, device, size))?);
        let ptr = allocation.ptr().map_addr(|address| address.next_multiple_of(slack.max(1)));
        // SAFETY: the memory is fresh, holds the range, and is freed by the closure.
        let block =
            unsafe { Self::from_raw(ptr, request.size(), device, move || drop(allocation)) };
        Ok(if cuda::can_follow_contexts() { block.deferrable(0, None) } else { block })
    }

    /// Marks the block as zeroed, so that it is not zeroed again.
    ///
    /// # Safety
    /// Every byte is 0.
    #[must_use]
    pub unsafe fn assume_zeroed(self) -> Self {
        Self { zeroed: true, ..self }
    }

    /// The bytes to write to, if the host can reach them.
    ///
    /// ```
    /// use arrow_device::Allocator;
    /// use arrow_device::{DType, Device, Request, VecAllocator};
    ///
    /// let mut block = VecAllocator::new().allocate(&Request::new(&[3], DType::U8, Device::Cpu)?)?;
    /// block.as_uninit_mut()?.iter_mut().for_each(|byte| _ = byte.write(7));
    /// // SAFETY: every byte has been written.
    /// assert_eq!(unsafe { block.assume_init() }.into_vec::<u8>()?, [7; 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotOnHost`] for a GPU's memory.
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
    /// # Errors
    /// [`Error::UnsupportedDevice`] for a device that this crate cannot write, or [`Error::Cuda`].
    /// The block is then freed.
    pub fn into_zeroed(mut self) -> Result<DeviceBuffer> {
        match self.device {
            _ if self.zeroed || self.is_empty() => {}
            Device::Cuda(ordinal) => {
                let stream = cuda::default_stream(ordinal)?;
                // SAFETY: the fence gets the write below, and whatever reads the buffer waits for it.
                let buffer = unsafe { self.assume_init() };
                // SAFETY: the buffer is not freed before the event in its fence, or after a
                // failure before all work in the context.
                let zero = || unsafe { cuda::memory::zero(&stream, buffer.ptr(), buffer.len()) };
                buffer
                    .fence()
                    .and_then(cuda::Fence::earlier_use)
                    .map_or(Ok(()), |it| it.precede(&stream))?;
                let done = cuda::enqueue(&stream, zero).inspect_err(|_| buffer.mark_exported())?;
                buffer.fence().expect("CUDA's memory has a fence").add_write(&done);
                return Ok(buffer);
            }
            device => self
                .as_uninit_mut()
                .map_err(|_| Error::UnsupportedDevice { device })?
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
        if let (Backing::Deferrable(block), Some(fence)) = (&owner.backing, &owner.fence) {
            block.earlier_use.iter().for_each(|event| fence.follow_earlier_use(event));
        }
        DeviceBuffer::whole(owner)
    }

    /// Lets `write` fill a host block, all of which it has to write.
    #[inline]
    pub(crate) fn fill(
        mut self,
        write: impl FnOnce(&mut Out<'_>) -> Result<()>,
    ) -> Result<DeviceBuffer> {
        Out::fill(self.as_uninit_mut()?, write)?;
        // SAFETY: `Out::fill` succeeds only if every byte was written.
        Ok(unsafe { self.assume_init() })
    }
}
