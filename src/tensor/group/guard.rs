//! Opening a group's tensors, which maps them if their memory needs that.

use std::any::Any;
use std::fmt;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use crate::dtype::{DType, Element, dtype_of};
use crate::error::{Error, Result};
use crate::layout::Layout;
use crate::memory::DeviceBuffer;
use crate::tensor::{View, ViewMut};

/// Memory of your own that the host reaches only while a range of it is mapped.
///
/// A group asks for the bytes from a tensor's lowest element to its highest, never for an empty
/// range, and drops the mapping with its guard. While no guard is leaked, it never asks for a range
/// that overlaps one that is being written. Anyone can call these methods, though, so unsafe code
/// in them cannot rely on that. A mapping of the wrong length or alignment is an error.
///
/// ```
/// use std::ops::{Deref, DerefMut, Range};
/// use arrow_device::group::{Group, MappedMemory};
/// use arrow_device::{DType, Error, Layout};
///
/// struct Rom(Vec<u8>);
///
/// impl MappedMemory for Rom {
///     fn size(&self) -> usize {
///         self.0.len()
///     }
///
///     fn map(&self, bytes: Range<usize>) -> Result<Box<dyn Deref<Target = [u8]> + '_>, Error> {
///         Ok(Box::new(&self.0[bytes]))
///     }
///
///     fn map_mut(&self, _: Range<usize>) -> Result<Box<dyn DerefMut<Target = [u8]> + '_>, Error> {
///         Err(Error::External("it is read-only".into()))
///     }
/// }
///
/// let mut group = Group::new();
/// let rom = group.insert_mapped(Rom(vec![1, 2, 3]));
/// let tail = group.describe(rom, DType::U8, Layout::strided(&[2], &[1], 1)?)?;
/// assert_eq!(group.read::<u8>(tail)?.view().as_slice()?, [2, 3]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub trait MappedMemory: Any + Send + Sync {
    /// The size in bytes.
    fn size(&self) -> usize;

    /// Maps `bytes` for reading.
    ///
    /// # Errors
    /// Any of your own, as [`Error::External`].
    fn map(&self, bytes: Range<usize>) -> Result<Box<dyn Deref<Target = [u8]> + '_>>;

    /// Maps `bytes` for reading and writing. Several threads may map disjoint ranges at once.
    ///
    /// # Errors
    /// Any of your own, as [`Error::External`].
    fn map_mut(&self, bytes: Range<usize>) -> Result<Box<dyn DerefMut<Target = [u8]> + '_>>;
}

/// A mapping, kept by a raw pointer because moving a `Box` would invalidate borrows from it.
struct Mapping<'a>(NonNull<dyn Deref<Target = [u8]> + 'a>);

impl Drop for Mapping<'_> {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `Box::leak`, and the view into it ends with the guard.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

pub(super) enum GroupMemory {
    Buffer(DeviceBuffer),
    Mapped(Box<dyn MappedMemory>),
}

#[derive(Clone, Copy)]
pub(super) struct GroupTensor<'a> {
    pub(super) dtype: DType,
    pub(super) layout: &'a Layout,
    pub(super) memory: &'a GroupMemory,
}

impl<'a> GroupTensor<'a> {
    /// The base address, the layout from there, and the mapping that has to outlive their use.
    fn open<T: Element>(self, mutable: bool) -> Result<(*mut u8, Layout, Option<Mapping<'a>>)> {
        let Self { dtype, layout, .. } = self;
        if dtype != dtype_of::<T>() {
            return Err(Error::WrongDType { expected: T::DTYPE, found: dtype });
        }
        let memory = match self.memory {
            GroupMemory::Buffer(buffer) => return Ok((buffer.ptr(), layout.clone(), None)),
            GroupMemory::Mapped(_) if layout.is_empty() => {
                return Ok((std::ptr::null_mut(), layout.clone(), None));
            }
            GroupMemory::Mapped(memory) => memory,
        };
        let span = layout.byte_span(dtype.size())?;
        let (mapping, bytes) = if mutable {
            let mut raw = NonNull::from(Box::leak(memory.map_mut(span.clone())?));
            // SAFETY: the value is live, and is not touched again until the mapping drops it.
            (Mapping(raw), NonNull::from(&mut **unsafe { raw.as_mut() }))
        } else {
            let raw = NonNull::from(Box::leak(memory.map(span.clone())?));
            // SAFETY: as above.
            (Mapping(raw), NonNull::from(&**unsafe { raw.as_ref() }))
        };
        if bytes.len() != span.len() {
            return Err(Error::invalid(format!(
                "the memory mapped {} bytes when asked for {span:?}",
                bytes.len()
            )));
        }
        Ok((bytes.as_ptr().cast(), layout.rebased(), Some(mapping)))
    }

    /// # Safety
    /// If the memory is a buffer, `check_readable::<T>` has passed, and it is not written for `'a`.
    pub(super) unsafe fn read<T: Element>(self) -> Result<ReadGuard<'a, T>> {
        let (base, layout, _mapping) = self.open::<T>(false)?;
        // SAFETY: the caller vouches for a buffer. A mapping lent these bytes, and the guard never
        // lets the view outlive it.
        Ok(ReadGuard { view: unsafe { View::new(base, layout) }?, _mapping })
    }
}

/// The sole right to write one tensor of a group, from [`Group::split_mut`](super::Group::split_mut).
/// It can be sent to another thread.
///
/// ```
/// use arrow_device::group::Group;
/// use arrow_device::{DType, DeviceBuffer, Layout};
///
/// let mut group = Group::new();
/// let memory = group.insert(DeviceBuffer::from_vec(vec![0_u8; 4]));
/// let mut half = |start| group.describe(memory, DType::U8, Layout::strided(&[2], &[1], start)?);
/// let halves = [half(0)?, half(2)?];
/// let parts = group.split_mut(&halves)?;
/// std::thread::scope(|scope| {
///     for (mut part, value) in parts.into_iter().zip([1, 2]) {
///         scope.spawn(move || part.write::<u8>().unwrap().view_mut().fill(value));
///     }
/// });
/// assert_eq!(group.read::<u8>(halves[1])?.view().as_slice()?, [2, 2]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct Part<'a>(GroupTensor<'a>);

impl<'a> Part<'a> {
    /// # Safety
    /// If the memory is a buffer, then for `'a` the elements are distinct, writable on the host,
    /// and accessed through this part alone.
    pub(super) unsafe fn new(place: GroupTensor<'a>) -> Self {
        Self(place)
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.0.dtype
    }

    /// The layout in its allocation.
    pub fn layout(&self) -> &Layout {
        self.0.layout
    }

    /// Opens the tensor for writing.
    ///
    /// # Errors
    /// [`Error::WrongDType`] if the elements are not `T`s, [`Error::InvalidValue`], or a mapping's
    /// error.
    pub fn write<T: Element>(&mut self) -> Result<WriteGuard<'_, T>> {
        Part(self.0).into_guard()
    }

    pub(super) fn into_guard<T: Element>(self) -> Result<WriteGuard<'a, T>> {
        let (base, layout, _mapping) = self.0.open::<T>(true)?;
        // SAFETY: `new`'s caller vouched for a buffer. A mapping lent these bytes mutably, the
        // split found the elements distinct, and the guard never lets the view outlive it.
        Ok(WriteGuard { view: unsafe { ViewMut::new(base, layout) }?, _mapping })
    }
}

/// A tensor of a group that is open for reading.
///
/// ```
/// use arrow_device::{DType, Layout};
///
/// # let mut group = arrow_device::group::Group::new();
/// # let memory = group.insert(arrow_device::DeviceBuffer::from_vec(vec![1_u8, 2]));
/// let tensor = group.describe(memory, DType::U8, Layout::row_major(&[2])?)?;
/// let guard = group.read::<u8>(tensor)?;
/// assert_eq!(guard.view().as_slice()?, [1, 2]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct ReadGuard<'a, T> {
    view: View<'a, T>,
    _mapping: Option<Mapping<'a>>,
}

impl<T: Element> ReadGuard<'_, T> {
    /// The elements.
    pub fn view(&self) -> View<'_, T> {
        self.view.clone()
    }
}

/// A tensor of a group that is open for writing.
///
/// ```
/// use arrow_device::{DType, Layout};
///
/// # let mut group = arrow_device::group::Group::new();
/// # let memory = group.insert(arrow_device::DeviceBuffer::from_vec(vec![1_u8, 2]));
/// let tensor = group.describe(memory, DType::U8, Layout::row_major(&[2])?)?;
/// let mut guard = group.write::<u8>(tensor)?;
/// guard.view_mut().fill(7);
/// assert_eq!(guard.view_mut().as_mut_slice()?, [7, 7]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct WriteGuard<'a, T> {
    view: ViewMut<'a, T>,
    _mapping: Option<Mapping<'a>>,
}

impl<T: Element> WriteGuard<'_, T> {
    /// The elements.
    pub fn view_mut(&mut self) -> ViewMut<'_, T> {
        self.view.reborrow()
    }
}

impl fmt::Debug for Part<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Part").field("dtype", &self.dtype()).field("layout", self.layout()).finish()
    }
}

impl<T> fmt::Debug for ReadGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ReadGuard").field(&self.view).finish()
    }
}

impl<T> fmt::Debug for WriteGuard<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WriteGuard").field(&self.view).finish()
    }
}
