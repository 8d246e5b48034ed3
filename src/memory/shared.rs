//! Memory that other processes can map: its allocator, and a buffer's way there.

use std::io;
#[cfg(unix)]
use std::os::fd::OwnedFd;

use super::backing::Backing;
use super::mapping::Mapping;
use super::{Allocator, Block, Request};
#[cfg(unix)]
use super::{DeviceBuffer, owner::Owner};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ptr::SharedPtr;

/// No system has smaller pages, and a mapping starts on one.
const PAGE: usize = 4096;

/// Host memory that other processes can map, on Unix.
///
/// A buffer of it gives a descriptor with `DeviceBuffer::shared_descriptor`, and the process that gets that
/// calls `DeviceBuffer::map_shared`. The memory has no name, so it ends with its last holder, however that
/// dies. Each block keeps one descriptor open. A [`Pool`](super::Pool) never reuses one, since another
/// process may still read it.
///
/// ```
/// # #[cfg(all(unix, not(miri)))] {
/// use std::sync::Arc;
/// use arrow_device::{CopyPolicy, Options, OwnerKind, SharedAllocator, Tensor};
///
/// // SAFETY: nothing writes the memory once it is filled.
/// let shared = Arc::new(unsafe { SharedAllocator::new() }?);
/// let options = Options::new().allocator(shared).copy(CopyPolicy::Always);
/// let tensor = Tensor::from(vec![1_f32, 2.0]).contiguous_with(&options)?;
/// assert_eq!(tensor.owner_kind(), OwnerKind::SharedMemory);
/// # }
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct SharedAllocator;

impl SharedAllocator {
    /// The allocator.
    ///
    /// # Safety
    /// While bytes of a block are read or written, nothing else writes them: no other process, mapping or descriptor.
    /// Nothing shrinks a block, which Linux refuses. A forked child counts: it has its parent's blocks themselves, and no copies.
    ///
    /// # Errors
    /// On a system that is not Unix.
    pub unsafe fn new() -> Result<Self> {
        let refusal = "shared memory needs Unix; on this system, send the values themselves, as Arrow IPC or a pickle";
        if cfg!(unix) { Ok(Self) } else { Err(Error::External(refusal.into())) }
    }
}

impl Allocator for SharedAllocator {
    fn allocate(&self, request: &Request) -> Result<Block> {
        let (len, device) = (request.size(), request.device());
        if device != Device::Cpu {
            return Err(Error::UnsupportedDevice { device });
        }
        let slack = if request.align() > PAGE { request.align() } else { 0 };
        let size = len.max(1).checked_add(slack).ok_or_else(|| request.out_of_memory())?;
        // A file can have any size, and the process is killed when its pages run out. The heap refuses
        // a size that the machine cannot hold, and this does not touch the memory.
        drop(std::hint::black_box(super::vec_with_capacity::<u8>(size)?));
        let mapping = Mapping::create(size).map_err(|error| match error.kind() {
            io::ErrorKind::OutOfMemory => request.out_of_memory(),
            _ => refused("make", &error),
        })?;
        let ptr = mapping.ptr().map_addr(|address| address.next_multiple_of(request.align()));
        let (ptr, backing) = (SharedPtr::new(ptr), Backing::Shared(mapping));
        Ok(Block { ptr, len, device, zeroed: true, backing, allocator: None })
    }
}

fn refused(action: &str, error: &io::Error) -> Error {
    Error::External(
        format!("cannot {action} shared memory: {error}. Each block of it keeps a descriptor open, so hold fewer at once, or raise `ulimit -n`")
            .into(),
    )
}

#[cfg(unix)]
impl DeviceBuffer {
    /// A new descriptor of the shared memory that holds the bytes, and the offset of the first one in it.
    /// Pass both, and the length, to [`map_shared`](Self::map_shared) in another process.
    ///
    /// The descriptor reaches the whole allocation. From here on the memory counts as borrowed, so
    /// [`as_mut_slice`](Self::as_mut_slice) refuses it, unless [`Block::on_release`] has wrapped its block.
    ///
    /// ```
    /// # #[cfg(not(miri))] {
    /// use std::sync::Arc;
    /// use arrow_device::{DType, Device, DeviceBuffer, SharedAllocator, Tensor};
    ///
    /// // SAFETY: nothing writes the memory once it is passed on.
    /// let shared = Arc::new(unsafe { SharedAllocator::new() }?);
    /// let mut buffer = Tensor::zeros_in(&[4], DType::U8, Device::Cpu, shared)?.into_buffer()?;
    /// buffer.as_mut_slice::<u8>()?.copy_from_slice(b"data");
    ///
    /// let (descriptor, offset) = buffer.slice(1..)?.shared_descriptor()?;
    /// // SAFETY: as above.
    /// let mapped = unsafe { DeviceBuffer::map_shared(descriptor, offset, 3) }?;
    /// assert_eq!(mapped.as_slice::<u8>()?, b"ata");
    /// # }
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the buffer is empty or not in a [`SharedAllocator`]'s memory, or no descriptor is left.
    pub fn shared_descriptor(&self) -> Result<(OwnedFd, usize)> {
        let found = Mapping::find(self.ptr(), self.len).filter(|_| self.device() == Device::Cpu);
        let (mapping, offset) = found.ok_or_else(|| {
            Error::invalid(match self.len {
                0 => "an empty buffer has no memory to share; send its length alone",
                _ => "the buffer is not in shared memory; copy it there, with a `SharedAllocator` and `CopyPolicy::Always` in the options",
            })
        })?;
        let file = mapping.lend().try_clone().map_err(|error| refused("pass on", &error))?;
        Ok((file.into(), offset))
    }

    /// Maps `len` bytes from `offset` of another process's shared memory, which
    /// [`shared_descriptor`](Self::shared_descriptor) shows. They stay valid if that process ends.
    ///
    /// # Safety
    /// Nothing writes the bytes while this buffer reads them, and nothing shrinks the memory, which Linux refuses.
    ///
    /// # Errors
    /// If the descriptor is too short for the range, or cannot be mapped for reading and writing. On Linux,
    /// also if it is not sealed against shrinking.
    pub unsafe fn map_shared(descriptor: OwnedFd, offset: usize, len: usize) -> Result<Self> {
        let end = crate::layout::checked_size(offset.checked_add(len))?;
        let mapping = Mapping::open(descriptor.into(), end).map_err(|error| {
            Error::descriptor(format!(
                "{error}; pass the descriptor, offset and length of one buffer of a `SharedAllocator`"
            ))
        })?;
        let ptr = mapping.ptr().wrapping_add(offset);
        Ok(Self::whole(Owner::new(ptr, len, Device::Cpu, Backing::Shared(mapping))))
    }
}
