//! Typed, borrowed access to strided elements.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Index, IndexMut};
use std::ptr::NonNull;

use crate::dtype::Element;
use crate::error::{CopyReason, Result};
use crate::layout::Layout;
use crate::memory::validate;

/// Valid, aligned `T`s at the layout's positions from `base`. The bytes between them may be
/// someone else's, so no reference spans a gap.
#[derive(Clone)]
struct Elements<T> {
    base: NonNull<T>,
    layout: Layout,
}

impl<T: Element> Elements<T> {
    /// # Safety
    /// The bytes of the layout's elements from `base` are initialised and readable. If elements
    /// repeat and `T` has invalid values, so are the bytes between them.
    unsafe fn new(base: *const u8, layout: Layout) -> Result<Self> {
        let Some(typed) = NonNull::new(base.cast_mut().cast()).filter(|_| !layout.is_empty())
        else {
            return Ok(Self { base: NonNull::dangling(), layout });
        };
        validate::alignment(base, align_of::<T>())?;
        if validate::has_invalid_patterns::<T>() {
            let (distinct, span) = (layout.without_repeats(), layout.span());
            let size = size_of::<T>();
            // SAFETY: the caller vouches for the elements, and for their span if they repeat.
            let bytes =
                |position| unsafe { std::slice::from_raw_parts(base.add(position * size), size) };
            // Overlapping axes can address a few bytes billions of times, so check each byte once.
            if distinct.len() > span.len() {
                validate::values::<T>(span.map(bytes))?;
            } else {
                validate::values::<T>(distinct.offsets().map(bytes))?;
            }
        }
        Ok(Self { base: typed, layout })
    }

    #[inline]
    fn get(&self, index: &[usize]) -> Option<NonNull<T>> {
        // SAFETY: an element's position is inside the allocation.
        self.layout.position(index).map(|position| unsafe { self.base.add(position) })
    }

    fn each(&self) -> impl ExactSizeIterator<Item = NonNull<T>> + use<T> {
        let base = self.base;
        // SAFETY: an element's position is inside the allocation.
        self.layout.offsets().map(move |position| unsafe { base.add(position) })
    }

    fn whole(&self) -> Result<NonNull<[T]>> {
        if !self.layout.is_contiguous() {
            return Err(CopyReason::NotContiguous.into());
        }
        // SAFETY: the offset is the first element's position, or 0 if there is none.
        Ok(NonNull::slice_from_raw_parts(
            unsafe { self.base.add(self.layout.offset()) },
            self.layout.len(),
        ))
    }

    fn rows(&self) -> Result<impl ExactSizeIterator<Item = NonNull<[T]>> + use<T>> {
        let (len, stride) = self.layout.axes().next_back().unwrap_or((1, 1));
        if len > 1 && stride != 1 {
            return Err(CopyReason::NotContiguous.into());
        }
        let (base, starts) =
            (self.base, self.layout.outer_offsets(self.layout.rank().saturating_sub(1)));
        // SAFETY: a row starts at an element's position, which is inside the allocation.
        Ok(starts.map(move |start| NonNull::slice_from_raw_parts(unsafe { base.add(start) }, len)))
    }
}

/// Shared access to a tensor's elements, from [`Tensor::view`](crate::Tensor::view).
///
/// Indexing with `view[[i, j]]` panics out of bounds, as a slice does; [`get`](Self::get) does not.
///
/// ```
/// use arrow_device::Tensor;
///
/// let matrix = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
/// let view = matrix.view::<i32>()?;
/// assert_eq!((view[[1, 0]], view.get(&[2, 0]), view.iter().sum::<i32>()), (3, None, 10));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone)]
pub struct View<'a, T> {
    elements: Elements<T>,
    borrow: PhantomData<&'a T>,
}

// SAFETY: a view is a set of `&T`.
unsafe impl<T: Sync> Send for View<'_, T> {}
// SAFETY: a view is a set of `&T`.
unsafe impl<T: Sync> Sync for View<'_, T> {}

impl<'a, T: Element> View<'a, T> {
    /// Checks the alignment and the values.
    ///
    /// # Safety
    /// For `'a`, the layout's elements from `base` are initialised, readable and not written. If
    /// `T` has invalid values, the bytes between them are initialised and readable too.
    pub(super) unsafe fn new(base: *const u8, layout: Layout) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let elements = unsafe { Elements::new(base, layout) }?;
        Ok(Self { elements, borrow: PhantomData })
    }

    /// The shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.elements.layout
    }

    /// The element at `index`, or `None` if the rank is wrong or it is out of bounds.
    #[inline]
    pub fn get(&self, index: &[usize]) -> Option<&'a T> {
        // SAFETY: the view borrows each element for `'a`.
        self.elements.get(index).map(|element| unsafe { element.as_ref() })
    }

    /// The elements in row-major order.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &'a T> + use<'a, T> {
        // SAFETY: the view borrows each element for `'a`.
        self.elements.each().map(|element| unsafe { element.as_ref() })
    }

    /// The runs along the last axis. An empty view has none.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let cropped = Tensor::from_vec(vec![1, 2, 3, 4, 5, 6], &[2, 3])?.slice(1, ..2, 1)?;
    /// assert_eq!(cropped.view::<i32>()?.rows()?.collect::<Vec<_>>(), [[1, 2], [4, 5]]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::CopyRequired`](crate::Error::CopyRequired) unless the elements of a run are
    /// adjacent.
    pub fn rows(&self) -> Result<impl ExactSizeIterator<Item = &'a [T]> + use<'a, T>> {
        // SAFETY: a row consists of elements, which the view borrows for `'a`.
        Ok(self.elements.rows()?.map(|row| unsafe { row.as_ref() }))
    }

    /// All elements.
    ///
    /// # Errors
    /// [`Error::CopyRequired`](crate::Error::CopyRequired) unless they are contiguous.
    pub fn as_slice(&self) -> Result<&'a [T]> {
        // SAFETY: the slice consists of elements, which the view borrows for `'a`.
        Ok(unsafe { self.elements.whole()?.as_ref() })
    }

    #[cfg(feature = "ndarray")]
    pub(super) fn lowest(&self) -> *mut T {
        self.elements.base.as_ptr().wrapping_add(self.layout().span().start)
    }
}

/// Sole access to a tensor's elements, from [`Tensor::view_mut`](crate::Tensor::view_mut) or
/// [`Tensor::split_mut`](crate::Tensor::split_mut).
///
/// ```
/// use arrow_device::Tensor;
///
/// let mut tensor = Tensor::from(vec![1, 2, 3]);
/// tensor.view_mut::<i32>()?.iter_mut().for_each(|value| *value *= 2);
/// assert_eq!(tensor.as_slice::<i32>()?, [2, 4, 6]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct ViewMut<'a, T> {
    elements: Elements<T>,
    borrow: PhantomData<&'a mut T>,
}

// SAFETY: a mutable view is a set of `&mut T`.
unsafe impl<T: Send> Send for ViewMut<'_, T> {}
// SAFETY: through a shared reference it is a set of `&T`.
unsafe impl<T: Sync> Sync for ViewMut<'_, T> {}

impl<'a, T: Element> ViewMut<'a, T> {
    /// Checks the alignment and the values.
    ///
    /// # Safety
    /// For `'a`, the layout's elements from `base` are initialised, writable, distinct, and
    /// accessed through this view alone.
    pub(super) unsafe fn new(base: *mut u8, layout: Layout) -> Result<Self> {
        // SAFETY: passed on from the caller.
        let elements = unsafe { Elements::new(base, layout) }?;
        Ok(Self { elements, borrow: PhantomData })
    }

    /// The shape and strides.
    pub fn layout(&self) -> &Layout {
        &self.elements.layout
    }

    /// The same elements for reading.
    pub fn as_view(&self) -> View<'_, T> {
        View { elements: self.elements.clone(), borrow: PhantomData }
    }

    pub(super) fn reborrow(&mut self) -> ViewMut<'_, T> {
        ViewMut { elements: self.elements.clone(), borrow: PhantomData }
    }

    /// The element at `index`, or `None` if the rank is wrong or it is out of bounds.
    #[inline]
    pub fn get_mut(&mut self, index: &[usize]) -> Option<&mut T> {
        // SAFETY: the view alone reaches the element, and is borrowed mutably.
        self.elements.get(index).map(|mut element| unsafe { element.as_mut() })
    }

    /// The elements in row-major order.
    pub fn iter_mut(&mut self) -> impl ExactSizeIterator<Item = &mut T> {
        // SAFETY: the view is borrowed mutably, and no element comes twice.
        self.elements.each().map(|mut element| unsafe { element.as_mut() })
    }

    /// The runs along the last axis. An empty view has none.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let mut matrix = Tensor::from_vec(vec![2, 1, 4, 3], &[2, 2])?;
    /// matrix.view_mut::<i32>()?.rows_mut()?.for_each(|row| row.sort());
    /// assert_eq!(matrix.as_slice::<i32>()?, [1, 2, 3, 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::CopyRequired`](crate::Error::CopyRequired) unless the elements of a run are
    /// adjacent.
    pub fn rows_mut(&mut self) -> Result<impl ExactSizeIterator<Item = &mut [T]>> {
        // SAFETY: the view is borrowed mutably, and rows consist of distinct elements.
        Ok(self.elements.rows()?.map(|mut row| unsafe { row.as_mut() }))
    }

    /// All elements.
    ///
    /// # Errors
    /// [`Error::CopyRequired`](crate::Error::CopyRequired) unless they are contiguous.
    pub fn as_mut_slice(&mut self) -> Result<&mut [T]> {
        // SAFETY: the slice consists of the view's elements, and the view is borrowed mutably.
        Ok(unsafe { self.elements.whole()?.as_mut() })
    }

    pub(super) fn into_slice(self) -> Result<&'a mut [T]> {
        // SAFETY: the slice consists of the view's elements, and takes over its borrow.
        Ok(unsafe { self.elements.whole()?.as_mut() })
    }

    /// Sets every element.
    pub fn fill(&mut self, value: T) {
        if let Ok(rows) = self.rows_mut() {
            return rows.for_each(|row| row.fill(value));
        }
        self.iter_mut().for_each(|element| *element = value);
    }
}

#[cold]
#[track_caller]
fn out_of_bounds(index: &[usize], layout: &Layout) -> ! {
    panic!("the index {index:?} is out of bounds for the shape {:?}", layout.shape())
}

impl<T: Element, const N: usize> Index<[usize; N]> for View<'_, T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, index: [usize; N]) -> &T {
        let Some(element) = self.get(&index) else { out_of_bounds(&index, self.layout()) };
        element
    }
}

impl<T: Element, const N: usize> Index<[usize; N]> for ViewMut<'_, T> {
    type Output = T;

    #[inline]
    #[track_caller]
    fn index(&self, index: [usize; N]) -> &T {
        let Some(element) = self.elements.get(&index) else { out_of_bounds(&index, self.layout()) };
        // SAFETY: the view alone reaches the element, and is borrowed.
        unsafe { element.as_ref() }
    }
}

impl<T: Element, const N: usize> IndexMut<[usize; N]> for ViewMut<'_, T> {
    #[inline]
    #[track_caller]
    fn index_mut(&mut self, index: [usize; N]) -> &mut T {
        let Some(mut element) = self.elements.get(&index) else {
            out_of_bounds(&index, self.layout())
        };
        // SAFETY: the view alone reaches the element, and is borrowed mutably.
        unsafe { element.as_mut() }
    }
}

impl<T> fmt::Debug for View<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("View").field("layout", &self.elements.layout).finish_non_exhaustive()
    }
}

impl<T> fmt::Debug for ViewMut<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ViewMut").field("layout", &self.elements.layout).finish_non_exhaustive()
    }
}
