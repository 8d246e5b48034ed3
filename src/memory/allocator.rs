//! The allocator trait, and the blocks that it gives.

use std::alloc::Layout;
use std::fmt;
use std::sync::Arc;

use super::backing::{Backing, Deferrable, Hooked, PoolId, Release};
use super::heap::Heap;
use super::request::Request;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ptr::SharedPtr;

/// A source of memory, on the host or a device.
///
/// The trait is safe to implement, because every block is checked against its request. New memory
/// enters through [`Block::from_raw`]; an allocator that only counts, limits or caches can wrap
/// another's blocks with [`Block::on_release`].
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{Allocator, Block, DType, Device, Error, Request, Tensor, VecAllocator};
///
/// #[derive(Debug)]
/// struct AtMost(usize);
///
/// impl Allocator for AtMost {
///     fn allocate(&self, request: &Request) -> Result<Block, Error> {
///         if request.size() > self.0 {
///             return Err(Error::OutOfMemory { bytes: request.size(), device: request.device() });
///         }
///         VecAllocator::new().allocate(request)
///     }
/// }
///
/// let zeros = |len| Tensor::zeros_in(&[len], DType::U8, Device::Cpu, Arc::new(AtMost(100)));
/// assert!(zeros(100).is_ok() && zeros(101).is_err());
/// ```
pub trait Allocator: fmt::Debug + Send + Sync + 'static {
    /// A block of at least `request.size()` bytes, which this crate never makes 0, with the
    /// request's alignment and device. Any memory that the host can read serves for `Device::Cpu`.
    ///
    /// Zeroing is optional: a block that is not marked as zeroed is zeroed for you when that is
    /// needed.
    ///
    /// # Errors
    /// Return [`Error::UnsupportedDevice`] for a device that you do not serve, and
    /// [`Error::OutOfMemory`] if there is no room.
    fn allocate(&self, request: &Request) -> Result<Block>;
}

/// Memory that nothing else holds, which safe code cannot read. Dropping it frees it.
///
/// It becomes a [`DeviceBuffer`](super::DeviceBuffer) through [`into_zeroed`](Self::into_zeroed) or
/// [`assume_init`](Self::assume_init).
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{Block, DType, Device, Pool, Request};
///
/// let request = Request::new(&[2, 3], DType::F32, Device::Cpu)?;
/// let block = Block::allocate(&request, Arc::new(Pool::new(1 << 20)))?;
/// assert_eq!(block.into_zeroed()?.as_slice::<f32>()?, [0.0; 6]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct Block {
    /// The block alone can reach `len` bytes here, until `backing` is dropped.
    pub(super) ptr: SharedPtr,
    pub(super) len: usize,
    pub(super) device: Device,
    pub(super) zeroed: bool,
    pub(super) backing: Backing,
    pub(super) allocator: Option<Arc<dyn Allocator>>,
}

impl Block {
    /// Asks `allocator`, and checks its answer. The block has exactly the requested size.
    ///
    /// # Errors
    /// The allocator's own, or [`Error::Allocator`] if its block is too small, misaligned or on
    /// another device.
    pub fn allocate(request: &Request, allocator: Arc<dyn Allocator>) -> Result<Self> {
        let block = Self::checked(request, &*allocator)?;
        Ok(Self { allocator: Some(allocator), ..block })
    }

    pub(super) fn checked(request: &Request, allocator: &dyn Allocator) -> Result<Self> {
        if request.size() == 0 {
            let (ptr, device) = (SharedPtr::new(std::ptr::null()), request.device());
            let backing = Backing::None;
            return Ok(Self { ptr, len: 0, device, zeroed: false, backing, allocator: None });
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

    /// A block of the global allocator, or `None` if that has no room.
    pub(super) fn on_heap(request: &Request) -> Option<Self> {
        let layout = Layout::from_size_align(request.size(), request.align()).ok()?;
        let (zeroed, device) = (request.is_zeroed(), Device::Cpu);
        let heap = Heap::allocate(layout, zeroed)?;
        let (ptr, backing) = (heap.ptr, Backing::Vec(heap));
        Some(Self { ptr, len: layout.size(), device, zeroed, backing, allocator: None })
    }

    /// The same memory, as a block that hands this one to `release` instead of freeing it.
    ///
    /// If this block could become a `Vec`, as [`VecAllocator`](super::VecAllocator)'s can, so can the
    /// result, through `into_vec`. The `Vec` then keeps the memory, and `release` is called at that moment
    /// with a zeroed block at another address. That has the same size, or none if there is no memory for it.
    ///
    /// ```
    /// use std::sync::mpsc::channel;
    /// use arrow_device::{Allocator, DType, Device, Request, VecAllocator};
    ///
    /// let (released, sizes) = channel();
    /// let block = VecAllocator::new().allocate(&Request::new(&[4], DType::F32, Device::Cpu)?)?;
    /// let buffer = block.on_release(move |block| _ = released.send(block.len())).into_zeroed()?;
    /// let values: Vec<f32> = buffer.into_vec()?;
    /// assert_eq!((values.len(), sizes.try_recv()), (4, Ok(16)));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    #[must_use]
    pub fn on_release(mut self, release: impl FnOnce(Self) + Send + 'static) -> Self {
        if self.backing.heap_mut().is_none() {
            return self.always_released_to(release);
        }
        let Self { ptr, len, device, zeroed, backing, allocator } = self;
        let hook = move |mut backing: Backing| {
            let heap = backing.heap_mut().expect("a heap is only ever replaced by another");
            let (ptr, len) = (heap.ptr, len.min(heap.layout.size()));
            release(Self { ptr, len, device, zeroed: false, backing, allocator })
        };
        let backing = Backing::Hooked(Hooked::new(backing, hook));
        Self { ptr, len, device, zeroed, backing, allocator: None }
    }

    /// [`on_release`](Self::on_release), for memory that must never become a `Vec`.
    pub(super) fn always_released_to(
        mut self,
        release: impl FnOnce(Self) + Send + 'static,
    ) -> Self {
        let (ptr, len, device) = (self.ptr, self.len, self.device);
        let zeroed = std::mem::take(&mut self.zeroed);
        let backing = Backing::Block(Release::new(move || release(self)));
        // The closure owns this block, and nothing can reach it there until it runs.
        Self { ptr, len, device, zeroed, backing, allocator: None }
    }

    /// Lets a drop put the block's release off until the devices are done with it.
    /// The crate's own first write follows `earlier_use`, and nobody else's would.
    pub(crate) fn deferrable(
        self,
        group: PoolId,
        earlier_use: Option<Arc<crate::cuda::Event>>,
    ) -> Self {
        Self {
            backing: Backing::Deferrable(Box::new(Deferrable {
                _inner: self.backing,
                group,
                earlier_use,
            })),
            ..self
        }
    }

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
