//! [`DeviceBuffer`]: slicing one, and reading and writing its bytes.

use std::any::type_name;
use std::ffi::c_void;
use std::fmt;
use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::{CheckedBitPattern, NoUninit};

use super::backing::{Backing, Import, OwnerKind};
use super::owner::{Lease, Owner};
use super::{Allocator, validate};
use crate::cuda::{Fence, Stream};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::layout::checked_range;

/// Bytes on any device that remember their owner. Cloning and slicing share them.
///
/// What went in comes back out, with the same pointer and capacity, also after a trip through
/// other libraries:
///
/// ```
/// use arrow_device::DeviceBuffer;
///
/// let values = vec![1_i32, 2, 3];
/// let pointer = values.as_ptr();
///
/// let arrow = DeviceBuffer::from_vec(values).into_arrow()?;
/// let values: Vec<i32> = DeviceBuffer::from(arrow).into_vec()?;
/// assert_eq!(values.as_ptr(), pointer);
/// # Ok::<(), arrow_device::Error>(())
/// ```
///
/// A buffer has no element type. Each typed method checks size, alignment and, for types such as
/// `bool`, the values. Lengths and ranges count bytes unless the method has a type.
#[derive(Clone)]
pub struct DeviceBuffer {
    pub(super) owner: Arc<Owner>,
    /// `offset + len` is at most the owner's length.
    pub(super) offset: usize,
    pub(super) len: usize,
}

impl DeviceBuffer {
    /// Says where copies of this memory come from, for every holder of it. A `Vec`'s buffer keeps that
    /// on a trip through Arrow, and still gives the same `Vec` back. If the memory is shared, the allocator
    /// that this replaces lives as long as the memory does.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::{DeviceBuffer, Pool};
    ///
    /// let pool = Arc::new(Pool::new(1 << 20));
    /// let buffer = DeviceBuffer::from_vec(vec![1_u8, 2]).with_allocator(pool.clone());
    /// buffer.clone().make_mut::<u8>()?.fill(0);
    /// assert_eq!((pool.stats().misses, buffer.into_vec::<u8>()?), (1, vec![1, 2]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    #[must_use]
    pub fn with_allocator(mut self, allocator: Arc<dyn Allocator>) -> Self {
        self.owner.set_allocator(allocator);
        self
    }

    #[inline]
    pub(super) fn whole(owner: Owner) -> Self {
        Self { offset: 0, len: owner.len, owner: Arc::new(owner) }
    }

    /// The number of bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the memory lives.
    #[inline]
    pub fn device(&self) -> Device {
        self.owner.device
    }

    /// What the memory belongs to.
    pub fn owner_kind(&self) -> OwnerKind {
        self.owner.kind()
    }

    /// The allocator that makes the memory's copies, if one was chosen: the one that made it, or that
    /// [`with_allocator`](Self::with_allocator) gave.
    pub fn allocator(&self) -> Option<&Arc<dyn Allocator>> {
        self.owner.allocator()
    }

    /// Whether no clone, slice, Arrow buffer, `Bytes` or export shares the owner. Borrowed memory
    /// can be unique and still have holders elsewhere.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let buffer = DeviceBuffer::from_vec(vec![1_u8, 2]);
    /// let bytes = buffer.clone().into_bytes()?;
    /// assert!(!buffer.is_unique());
    /// drop(bytes);
    /// assert!(buffer.is_unique());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn is_unique(&self) -> bool {
        self.owner.is_unique()
            && match &self.owner.backing {
                Backing::Arrow(buffer) => buffer.strong_count() == 1,
                _ => true,
            }
    }

    /// The address of the first byte, if the host can read it. Pending transfers are waited for.
    pub fn host_ptr(&self) -> Option<*const u8> {
        self.check_host().ok().map(|()| self.ptr().cast_const())
    }

    /// The address of the first byte, if it lies on a device or in managed memory. For a backend's
    /// memory, it is the [handle](crate::Backend::handle) plus the offset.
    ///
    /// Transfers into it may be pending: see [`synchronize`](Self::synchronize) and `order_before`.
    /// The device is waited for once before the memory is next freed, recovered or borrowed
    /// mutably, so take the address again after such a borrow.
    pub fn device_ptr(&self) -> Option<*const c_void> {
        let on_device = !matches!(self.device(), Device::Cpu | Device::CudaPinned);
        on_device.then(|| {
            self.mark_exported();
            self.exported_ptr().cast()
        })
    }

    /// Blocks until transfers into this memory have ended. Reading it on the host does that too.
    ///
    /// # Errors
    /// [`Error::Cuda`] if the driver reports a failure.
    #[inline]
    pub fn synchronize(&self) -> Result<()> {
        self.wait(false)
    }

    /// Blocks until our own device work allows reading the memory, or also writing it.
    #[inline]
    pub(crate) fn wait(&self, writing: bool) -> Result<()> {
        self.fence().map_or(Ok(()), |fence| fence.wait(writing))
    }

    /// Whether [`wait`](Self::wait) might block.
    #[cfg(feature = "python")]
    #[inline]
    pub(crate) fn has_pending_work(&self) -> bool {
        self.fence().is_some_and(|fence| fence.has_events())
    }

    /// Notes that streams which we cannot see may use the memory.
    #[inline]
    pub(crate) fn mark_exported(&self) {
        if let Some(fence) = self.fence().filter(|_| !self.is_empty()) {
            fence.mark_exported();
        }
    }

    #[inline]
    pub(crate) fn fence(&self) -> Option<&Fence> {
        self.owner.fence.as_ref()
    }

    /// Makes later work on `stream` wait for ours, and notes that `stream` may use the memory.
    #[allow(dead_code, reason = "for features `cuda` and `python`")]
    pub(crate) fn lend_to(&self, stream: &Stream) -> Result<()> {
        let lend = |fence: &Fence| fence.order_before(stream, true).map(|()| fence.mark_exported());
        self.fence().map_or(Ok(()), lend)
    }

    /// The `len` bytes from this buffer's start, if its owner has them and they have no gaps.
    pub(crate) fn widened(&self, len: usize) -> Option<Self> {
        (self.owner.is_exclusive() && len <= self.owner.len - self.offset)
            .then(|| Self { len, ..self.clone() })
    }

    /// False on another kind of GPU, and for a slice of a CUDA context in which our kernels do not run.
    pub(crate) fn suits_kernels(&self) -> bool {
        !self.device().is_opaque() && self.fence().is_none_or(Fence::suits_kernels)
    }

    pub(crate) fn shares_owner(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.owner, &other.owner)
    }

    /// Whether another library holds the memory, and may use it on streams that we cannot see.
    pub(super) fn is_foreign(&self) -> bool {
        matches!(self.owner.backing, Backing::Dlpack(_) | Backing::Imported(_))
            || self.fence().is_some_and(|fence| fence.is_exported())
    }

    /// A range of the bytes, sharing their owner.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let packet = DeviceBuffer::from_vec(b"HEADbody".to_vec());
    /// assert_eq!(packet.slice(4..)?.as_slice::<u8>()?, b"body");
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the range is reversed, or ends past the buffer.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = checked_range(range, self.len)?;
        Ok(self.clone().narrow(range.start, range.len()))
    }

    /// A range of elements, once size and alignment allow the bytes to be seen as `T`s. It reads
    /// nothing, so it serves every device.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let buffer = DeviceBuffer::from_vec(vec![10_i64, 20, 30]);
    /// assert_eq!(buffer.slice_elements::<i64>(1..)?.as_slice::<i64>()?, [20, 30]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Misaligned`] or [`Error::ElementSize`] if the bytes are not `T`s, and those of
    /// [`slice`](Self::slice).
    pub fn slice_elements<T>(&self, range: impl RangeBounds<usize>) -> Result<Self> {
        let range = checked_range(range, self.count::<T>()?)?;
        self.slice(range.start * size_of::<T>()..range.end * size_of::<T>())
    }

    /// The bytes as `T`s.
    ///
    /// A type with invalid bit patterns, such as `bool`, is refused for memory that foreign code
    /// might write, which is all but a `Vec`, an allocator block or a writable owner with no live DLPack or
    /// C export. Use [`to_vec`](Self::to_vec) there.
    ///
    /// ```
    /// use arrow_device::{DeviceBuffer, Error};
    ///
    /// let buffer = DeviceBuffer::from_vec(vec![1.0_f32]);
    /// assert_eq!(buffer.as_slice::<u32>()?, [0x3f80_0000]);
    /// assert!(matches!(buffer.slice(..3)?.as_slice::<u32>(), Err(Error::ElementSize { .. })));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::NotOnHost`] for a GPU's memory.
    /// - [`Error::Misaligned`], [`Error::ElementSize`] or [`Error::InvalidValue`] if the bytes are
    ///   not `T`s.
    /// - [`Error::ForeignWritable`] for a type such as `bool`, as above.
    pub fn as_slice<T: CheckedBitPattern + 'static>(&self) -> Result<&[T]> {
        self.check_readable::<T>()?;
        // SAFETY: `typed` checked the pointer, count and values, and the bytes cannot change
        // while a shared reference to one of their handles exists.
        Ok(unsafe { self.typed()?.as_ref() })
    }

    /// The bytes as mutable `T`s, for the unique owner of memory that nothing else can hold: a
    /// `Vec`, an allocator block, a [writable owner](Self::from_owner_mut), a CUDA slice, or a buffer that
    /// Arrow allocated.
    ///
    /// ```
    /// use arrow_device::{DeviceBuffer, Error};
    ///
    /// let mut buffer = DeviceBuffer::from_vec(vec![1_i32, 2]);
    /// buffer.as_mut_slice::<i32>()?.reverse();
    /// let other = buffer.clone();
    /// assert!(matches!(buffer.as_mut_slice::<i32>(), Err(Error::Shared)));
    /// assert_eq!(other.as_slice::<i32>()?, [2, 1]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::Shared`] if something else holds the memory, or [`Error::NotExclusive`] if it is
    ///   borrowed. [`make_mut`](Self::make_mut) copies in both cases.
    /// - [`Error::NotOnHost`] for a GPU's memory.
    /// - [`Error::Misaligned`], [`Error::ElementSize`] or [`Error::InvalidValue`] if the bytes are
    ///   not `T`s.
    pub fn as_mut_slice<T: NoUninit + CheckedBitPattern>(&mut self) -> Result<&mut [T]> {
        self.check_host()?;
        self.check_writable()?;
        // SAFETY: `typed` checked the pointer, count and values. This is the only handle to the
        // memory and it is borrowed mutably; any `T` written leaves initialised bytes.
        Ok(unsafe { self.typed()?.as_mut() })
    }

    /// Counts the whole allocation in `pool` until it is freed or handed back, in place of any
    /// earlier claim. Clones and slices share the claim.
    ///
    /// Needs feature `pool`.
    ///
    /// ```
    /// use arrow_device::arrow_buffer::{MemoryPool, TrackingMemoryPool};
    /// use arrow_device::DeviceBuffer;
    ///
    /// let (pool, buffer) = (TrackingMemoryPool::default(), DeviceBuffer::from_vec(vec![0_u8; 100]));
    /// buffer.claim(&pool);
    /// assert_eq!(pool.used(), 100);
    /// drop(buffer);
    /// assert_eq!(pool.used(), 0);
    /// ```
    #[cfg(feature = "pool")]
    pub fn claim(&self, pool: &dyn arrow_buffer::MemoryPool) {
        let size = match &self.owner.backing {
            Backing::Arrow(buffer) => return buffer.claim(pool),
            backing => backing.heap().map_or(self.owner.len, |heap| heap.layout.size()),
        };
        let replace = |new| {
            let slot = self.owner.reservation.lock();
            std::mem::replace(&mut *slot.unwrap_or_else(std::sync::PoisonError::into_inner), new)
        };
        drop(replace(None));
        drop(replace(Some(pool.reserve(size))));
    }

    /// The address of the first byte, on whichever device.
    #[inline]
    pub(crate) fn ptr(&self) -> *mut u8 {
        self.owner.base.get().wrapping_add(self.offset)
    }

    /// [`ptr`](Self::ptr) as other libraries are told it.
    #[inline]
    pub(crate) fn exported_ptr(&self) -> *const u8 {
        self.owner.handle().wrapping_add(self.offset)
    }

    #[inline]
    pub(crate) fn narrow(self, offset: usize, len: usize) -> Self {
        assert!(offset <= self.len && len <= self.len - offset);
        Self { offset: self.offset + offset, len, ..self }
    }

    /// Checks that the host can read the memory, and waits until it may.
    #[inline]
    pub(crate) fn check_host(&self) -> Result<()> {
        match self.device() {
            device if device.is_host_accessible() => self.synchronize(),
            device => Err(Error::NotOnHost { device }),
        }
    }

    /// Checks that the host may borrow the memory as `T`s, but for alignment and values.
    pub(crate) fn check_readable<T: CheckedBitPattern + 'static>(&self) -> Result<()> {
        self.check_host()?;
        if validate::has_invalid_patterns::<T>() && !self.is_empty() && !self.is_private() {
            return Err(Error::ForeignWritable { element: type_name::<T>() });
        }
        Ok(())
    }

    /// Whether nothing outside Rust's borrowing rules can change the bytes.
    pub(crate) fn is_private(&self) -> bool {
        self.owner.is_private()
    }

    /// Checks that this handle alone can reach the memory, for as long as it is not shared again.
    pub(crate) fn check_writable(&mut self) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        self.owner.get_mut()?.check_exclusive()
    }

    /// Checks that a kernel may write the memory. It does not wait, since the kernel's stream will.
    pub(crate) fn check_writable_on_gpu(&mut self) -> Result<()> {
        if !self.is_foreign() && self.can_give_away() { Ok(()) } else { self.check_writable() }
    }

    /// Whether whoever takes over this handle may write the memory.
    #[inline]
    pub(crate) fn can_give_away(&mut self) -> bool {
        self.owner.is_unique() && (self.owner.is_exclusive() || self.check_writable().is_ok())
    }

    pub(super) fn count<T>(&self) -> Result<usize> {
        if !self.is_empty() {
            validate::alignment(self.ptr(), align_of::<T>())?;
        }
        validate::count::<T>(self.len)
    }

    /// Checks that `len` of a host buffer's bytes from `offset` are whole, valid `T`s.
    #[inline]
    pub(super) fn check_values<T: CheckedBitPattern + 'static>(
        &self,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        assert!(offset <= self.len && len <= self.len - offset);
        let (first, size) = (self.ptr().wrapping_add(offset), size_of::<T>());
        // SAFETY: these are the buffer's own bytes, and callers have checked the device.
        let element = |index| unsafe { std::slice::from_raw_parts(first.add(index * size), size) };
        validate::values::<T>((0..validate::count::<T>(len)?).map(element))
    }

    /// The bytes of a host buffer as valid, aligned `T`s.
    pub(super) fn typed<T: CheckedBitPattern + 'static>(&self) -> Result<NonNull<[T]>> {
        let count = self.count::<T>()?;
        self.check_values::<T>(0, self.len)?;
        let ptr = NonNull::new(self.ptr().cast()).filter(|_| count != 0);
        Ok(NonNull::slice_from_raw_parts(ptr.unwrap_or(NonNull::dangling()), count))
    }

    /// The hold for an export, or for anything else that lets foreign code write.
    #[inline]
    pub(crate) fn lease(&self) -> Lease {
        Lease::new(Arc::clone(&self.owner))
    }

    /// The DLPack tensor that the memory came from, or else the allocation's handle or start.
    pub(crate) fn origin(&self) -> Result<&Import, *mut u8> {
        match &self.owner.backing {
            Backing::Dlpack(import) => Ok(import),
            _ => Err(self.owner.handle()),
        }
    }
}

impl fmt::Debug for DeviceBuffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuffer")
            .field("ptr", &self.ptr())
            .field("len", &self.len)
            .field("device", &format_args!("{}", self.device()))
            .field("owner", &self.owner_kind())
            .finish()
    }
}
