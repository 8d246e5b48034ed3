//! Handing a [`DeviceBuffer`]'s owner back.

use std::alloc::Layout;
use std::any::{Any, type_name};
use std::mem::{replace, take};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use arrow_buffer::{ArrowNativeType, Buffer};
use bytemuck::{CheckedBitPattern, Pod};

use super::arrow::by_alignment;
use super::backing::{Backing, OwnerKind};
use super::heap::Heap;
use super::owner::Owner;
use super::{Allocator, Block, DeviceBuffer, VecAllocator, validate};
use crate::error::{Error, Rejected, Result, or_reject};

impl DeviceBuffer {
    /// The `Vec` that owns the memory, with its pointer and capacity. This never copies.
    ///
    /// `T` may differ from the type that went in, if the allocation has `T`'s alignment and a whole
    /// number of them. An empty buffer always succeeds. The callback of
    /// [`from_vec_with`](Self::from_vec_with) is dropped without a call.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let mut values = Vec::with_capacity(100);
    /// values.extend([1_i32, 2]);
    /// let arrow = DeviceBuffer::from_vec(values).into_arrow()?;
    /// let values: Vec<i32> = DeviceBuffer::from(arrow).into_vec()?;
    /// assert_eq!((values.len(), values.capacity()), (2, 100));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::WrongOwner`] unless the memory is that of a `Vec`, of a [`VecAllocator`]'s block,
    ///   or of an Arrow buffer that was made from a `Vec`.
    /// - [`Error::Shared`] if something else holds it.
    /// - [`Error::PartOfAllocation`] if the buffer does not start where the allocation does.
    /// - [`Error::AllocationLayout`], [`Error::ElementSize`] or [`Error::InvalidValue`] if it does
    ///   not hold `T`s.
    /// - [`Error::NotOnHost`] for a GPU's memory.
    #[inline]
    pub fn into_vec<T: CheckedBitPattern + 'static>(mut self) -> Result<Vec<T>, Rejected<Self>> {
        let len = self.len;
        match self.check_vec::<T>(0, len) {
            // SAFETY: just checked.
            Ok(()) => Ok(unsafe { self.take_vec(len) }),
            Err(_) if self.is_empty() => Ok(Vec::new()),
            Err(error) => Err(error.reject(self)),
        }
    }

    /// The values as a `Vec`, by the cheapest way: [`into_vec`](Self::into_vec), else moving the
    /// sole owner's slice to the start of its allocation, else a copy. A block with a [release
    /// hook](Block::on_release) is always copied.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let buffer = DeviceBuffer::from_vec(vec![1_u8, 2, 3]);
    /// let tail = buffer.slice(1..)?; // `into_vec` would refuse it
    /// assert_eq!(tail.into_vec_or_copy::<u8>()?, [2, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`to_vec`](Self::to_vec).
    pub fn into_vec_or_copy<T: CheckedBitPattern + 'static>(
        mut self,
    ) -> Result<Vec<T>, Rejected<Self>> {
        if !self.can_move::<T>() {
            return Ok(or_reject!(self.to_vec(), self));
        }
        let len = self.len;
        or_reject!(self.check_values::<T>(0, len), self);
        if self.offset != 0 {
            // SAFETY: this is the only handle to the allocation, which holds both ranges.
            unsafe { self.owner.base.get().copy_from(self.ptr(), len) };
        }
        // SAFETY: the allocation and the values were checked, and the values now start it.
        Ok(unsafe { self.take_vec(len) })
    }

    /// A copy of the values.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let bytes = DeviceBuffer::from_vec(vec![0_u8, 1, 1]);
    /// assert_eq!(bytes.slice(1..)?.to_vec::<u16>()?, [0x0101]); // at any alignment
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NotOnHost`], [`Error::OutOfMemory`], or [`Error::ElementSize`] or
    /// [`Error::InvalidValue`] if the bytes are not whole, valid `T`s.
    pub fn to_vec<T: CheckedBitPattern + 'static>(&self) -> Result<Vec<T>> {
        let allocator: Arc<dyn Allocator> = Arc::new(VecAllocator::new());
        validate::count::<T>(self.len)?;
        // The copy is validated and not the original, which foreign code might change.
        Ok(self.copy(align_of::<T>(), Some(&allocator))?.into_vec()?)
    }

    /// The value given to [`from_owner`](Self::from_owner) or [`from_owner_mut`](Self::from_owner_mut), or
    /// the CUDA slice or backend's buffer that holds the memory, whole even if the buffer is a part of it.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let arrow = DeviceBuffer::from_owner::<_, u8>(String::from("text")).into_arrow()?;
    /// assert_eq!(DeviceBuffer::from(arrow).into_owner::<String>()?, "text");
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongOwner`] if the owner is not an `O`, and [`Error::Shared`] if something else
    /// holds it.
    pub fn into_owner<O: Any + Send + Sync>(mut self) -> Result<O, Rejected<Self>> {
        fn unwrap<V: Any + Send + Sync>(value: Option<Arc<dyn Any + Send + Sync>>) -> V {
            let value = value.and_then(|value| value.downcast().ok()).and_then(Arc::into_inner);
            value.expect("the type was checked, and the Arc has no other holder")
        }
        let is_it = match &self.owner.backing {
            Backing::ExternalMut(value) => value.is::<Mutex<O>>(),
            backing => backing.value().is_some_and(|value| value.is::<O>()),
        };
        if !is_it {
            return Err(self.wrong_owner(type_name::<O>()).reject(self));
        }
        Ok(match take(&mut or_reject!(self.owner.get_mut(), self).backing) {
            Backing::ExternalMut(value) => {
                unwrap::<Mutex<O>>(Some(value)).into_inner().unwrap_or_else(PoisonError::into_inner)
            }
            backing => {
                let value = backing.value().cloned();
                drop(backing);
                unwrap(value)
            }
        })
    }

    /// The allocator's block that owns the memory, whole even if the buffer is a part of it. Its bytes
    /// stay as they are, and it is released when it is dropped. A `Vec`'s memory becomes a block too.
    /// The block holds its allocator, so an allocator that kept it would never be dropped.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::{Block, DType, Device, DeviceBuffer, Pool, Request};
    ///
    /// let request = Request::new(&[100], DType::F32, Device::Cpu)?;
    /// let mut block = Block::allocate(&request, Arc::new(Pool::new(1 << 20)))?;
    /// let pointer = block.as_mut_ptr();
    /// let arrow = block.into_zeroed()?.into_arrow()?;
    /// assert_eq!(DeviceBuffer::from(arrow).into_block()?.as_mut_ptr(), pointer);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the memory is shared, or has another kind of owner.
    pub fn into_block(mut self) -> Result<Block, Rejected<Self>> {
        if !matches!(self.owner_kind(), OwnerKind::Allocator | OwnerKind::Vec) {
            return Err(self.wrong_owner(OwnerKind::Allocator.describe()).reject(self));
        }
        let owner = or_reject!(self.owner.get_mut(), self);
        // No other handle exists and no device is at work, so the block alone reaches the memory.
        // A block can be left uninitialised, so a callback that expects the `Vec`'s values must not get it.
        let backing =
            owner.backing.take_heap().map_or_else(|| take(&mut owner.backing), Backing::Vec);
        let allocator = owner.allocator().cloned();
        Ok(Block {
            ptr: owner.base,
            len: owner.len,
            device: owner.device,
            zeroed: false,
            backing,
            allocator,
        })
    }

    fn wrong_owner(&self, expected: &'static str) -> Error {
        Error::WrongOwner { expected, found: self.owner_kind().describe() }
    }

    /// Checks that `len` of the buffer's bytes from `offset` can become a `Vec<T>` where they lie.
    #[inline]
    pub(crate) fn check_vec<T: CheckedBitPattern + 'static>(
        &mut self,
        offset: usize,
        len: usize,
    ) -> Result<()> {
        self.check_allocation::<T>()?;
        match self.offset + offset {
            0 => self.check_values::<T>(offset, len),
            offset => Err(Error::PartOfAllocation { offset }),
        }
    }

    /// # Safety
    /// `check_allocation::<T>` has passed, the buffer has not been shared since, and the allocation
    /// starts with `len` bytes of valid `T`s. [`check_vec`](Self::check_vec) checks both. Afterwards
    /// the buffer has no memory, and is only dropped.
    #[inline]
    pub(crate) unsafe fn take_vec<T>(&mut self, len: usize) -> Vec<T> {
        // SAFETY: `check_allocation` had sole access, and no handle has been made since.
        let owner = unsafe { self.owner.assume_sole() };
        // Any hooks run when the owner is dropped, which is after the `Vec` has been made.
        let heap = owner.backing.take_heap().or_else(|| owner.backing.heap_mut().map(exchange));
        let heap = heap.or_else(|| owner.take_from_arrow(align_of::<T>()));
        // SAFETY: the caller has checked the layout and the values.
        unsafe { heap.expect("the backing was checked").into_vec(len / size_of::<T>()) }
    }

    /// The whole `Vec` that owns the memory, whichever part of it the buffer is.
    pub(crate) fn into_whole_vec<T: Pod>(mut self) -> Result<Vec<T>, Rejected<Self>> {
        let len = self.owner.len;
        match self.check_allocation::<T>().and_then(|()| validate::count::<T>(len)) {
            // SAFETY: the allocation was checked. Such an owner's bytes start it and are all initialised.
            Ok(_) => Ok(unsafe { self.take_vec(len) }),
            Err(_) if len == 0 => Ok(Vec::new()),
            Err(error) => Err(error.reject(self)),
        }
    }

    /// The memory, if nothing else holds it and some `Vec` could. A block with a release hook is not taken.
    pub(super) fn into_heap(mut self) -> Option<Heap> {
        let owner = self.owner.get_mut().ok()?;
        let heap = owner.backing.take_heap().or_else(|| {
            owner.check_exclusive().ok()?;
            [1, 2, 4, 8, 16].into_iter().find_map(|align| owner.take_from_arrow(align))
        });
        heap.filter(|heap| heap.layout.align() <= align_of::<u128>())
    }

    /// Whether any part of the buffer can become a `Vec<T>` within its own allocation.
    pub(super) fn can_move<T>(&mut self) -> bool {
        // A release hook may rely on getting its own block, so only `into_vec` takes that from it.
        !matches!(self.owner.backing, Backing::Hooked(_)) && self.check_allocation::<T>().is_ok()
    }

    /// The first half of taking several `Vec`s at once, which can fail and changes nothing: these `bytes`
    /// as a buffer for [`into_prepared_vec`](Self::into_prepared_vec). It is a copy only if `may_copy`.
    pub(crate) fn prepare_vec<T: CheckedBitPattern + 'static>(
        &mut self,
        bytes: Range<usize>,
        may_copy: bool,
    ) -> Result<Self> {
        let (start, len) = (bytes.start, bytes.len());
        match may_copy {
            _ if len == 0 => return Ok(Self::from_vec(Vec::<u8>::new())),
            false => self.check_vec::<T>(start, len)?,
            true if self.can_move::<T>() => self.check_values::<T>(start, len)?,
            true => {
                let heap: Arc<dyn Allocator> = Arc::new(VecAllocator);
                let copy = self.slice(bytes)?.copy(align_of::<T>(), Some(&heap))?;
                return copy.check_values::<T>(0, len).map(|()| copy);
            }
        }
        Ok(self.clone().narrow(start, len))
    }

    /// The second half, once the buffer that this one was prepared from has been dropped.
    pub(crate) fn into_prepared_vec<T: CheckedBitPattern + 'static>(self) -> Vec<T> {
        let values = if self.offset == 0 { self.into_vec() } else { self.into_vec_or_copy() };
        values.expect("the buffer was checked")
    }

    /// Checks that this is the only handle to an allocation that a `Vec<T>` could free.
    #[inline]
    pub(crate) fn check_allocation<T>(&mut self) -> Result<()> {
        self.check_host()?;
        use Backing::{Arrow, Hooked, Lent, Vec};
        if !matches!(self.owner.backing, Vec(_) | Lent(_) | Hooked(_) | Arrow(_)) {
            return Err(self.wrong_owner(OwnerKind::Vec.describe()));
        }
        let owner = self.owner.get_mut()?;
        let layout = match owner.backing.heap_mut() {
            Some(heap) => Some(heap.layout),
            None => arrow_layout(owner, align_of::<T>())?,
        };
        match layout {
            Some(layout)
                if layout.align() == align_of::<T>()
                    && validate::count::<T>(layout.size()).is_ok() =>
            {
                Ok(())
            }
            _ => Err(Error::AllocationLayout { element: type_name::<T>() }),
        }
    }
}

/// Takes a heap block. A zeroed one takes its place, since a release hook may count or reuse what it is given.
fn exchange(heap: &mut Heap) -> Heap {
    let fresh =
        Heap::allocate(heap.layout, true).or_else(|| Heap::allocate(Layout::new::<()>(), false));
    replace(heap, fresh.expect("an empty block needs no memory"))
}

impl Owner {
    /// The allocation of an untracked Arrow buffer, if Arrow releases it with `align`. The owner then has no memory.
    fn take_from_arrow(&mut self, align: usize) -> Option<Heap> {
        let layout = self.ask_arrow(|buffer| release(buffer, align, true))?;
        Some(Heap { ptr: self.base, layout })
    }
}

/// The layout of an untracked Arrow buffer's allocation, if Arrow would release it with `align`.
fn arrow_layout(owner: &mut Owner, align: usize) -> Result<Option<Layout>> {
    if let Backing::Arrow(buffer) = &owner.backing
        && buffer.strong_count() == 1
        && let offset @ 1.. = buffer.ptr_offset()
    {
        return Err(Error::PartOfAllocation { offset });
    }
    owner.check_exclusive().map_err(|error| match error {
        Error::NotExclusive => {
            Error::WrongOwner { expected: OwnerKind::Vec.describe(), found: "another library" }
        }
        error => error,
    })?;
    Ok(owner.ask_arrow(|buffer| release(buffer, align, false)))
}

/// Takes the allocation from Arrow's own `into_vec`, and returns a buffer of it and its layout. With
/// `keep`, the allocation is the caller's and the buffer is empty.
fn release(buffer: Buffer, align: usize, keep: bool) -> Result<(Buffer, Layout), Buffer> {
    fn with<U: ArrowNativeType>(buffer: Buffer, keep: bool) -> Result<(Buffer, Layout), Buffer> {
        // Arrow would drop the odd bytes.
        if validate::count::<U>(buffer.len()).is_err() {
            return Err(buffer);
        }
        let mut values = buffer.into_vec::<U>()?;
        let layout = Layout::array::<U>(values.capacity()).expect("a Vec's layout is valid");
        if keep {
            std::mem::forget(take(&mut values));
        }
        Ok((Buffer::from_vec(values), layout))
    }
    by_alignment!(align, with(buffer, keep))
}
