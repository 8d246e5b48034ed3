//! A tensor's elements as Rust values.

use std::convert::identity;

use super::{CopyPolicy, Options, Tensor, View, ViewMut};
use crate::dtype::{Element, dtype_of};
use crate::error::Result;
use crate::kernel::{Grid, Out, strided};
use crate::layout::{Layout, overlap};
#[cfg(doc)]
use crate::{DeviceBuffer, Error};

impl Tensor {
    /// The elements, in any layout.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let transposed = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?.permute(&[1, 0])?;
    /// assert_eq!(transposed.view::<i32>()?[[0, 1]], 3);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::WrongDType`] if the elements are not `T`s.
    /// - [`Error::NotOnHost`] for a GPU's memory.
    /// - [`Error::Misaligned`], [`Error::InvalidValue`] or [`Error::ForeignWritable`], as for
    ///   [`DeviceBuffer::as_slice`].
    pub fn view<T: Element>(&self) -> Result<View<'_, T>> {
        self.check_dtype(dtype_of::<T>())?;
        self.buffer.check_readable::<T>()?;
        // SAFETY: the elements are initialised host memory. They are not written while the tensor
        // is borrowed, and for a type with invalid values `check_readable` found the memory to be
        // our own, which has no gaps and no foreign writers.
        unsafe { View::new(self.buffer.ptr(), self.layout.clone()) }
    }

    /// The elements of a contiguous tensor.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let matrix = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(matrix.select(0, 1)?.as_slice::<i32>()?, [3, 4]);
    /// assert!(matrix.select(1, 1)?.as_slice::<i32>().is_err());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::CopyRequired`] if the tensor is not contiguous, and those of [`view`](Self::view).
    pub fn as_slice<T: Element>(&self) -> Result<&[T]> {
        self.view()?.as_slice()
    }

    /// The elements for writing, in any layout.
    ///
    /// ```
    /// use arrow_device::{DType, Device, Tensor};
    ///
    /// let mut matrix = Tensor::zeros(&[2, 2], DType::I32, Device::Cpu)?;
    /// matrix.view_mut::<i32>()?[[1, 0]] = 7;
    /// assert_eq!(matrix.as_slice::<i32>()?, [0, 0, 7, 0]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::WrongDType`] if the elements are not `T`s.
    /// - [`Error::Overlap`] if the layout addresses an element twice, as a broadcast one does.
    /// - Those of [`DeviceBuffer::as_mut_slice`], such as [`Error::Shared`].
    pub fn view_mut<T: Element>(&mut self) -> Result<ViewMut<'_, T>> {
        self.check_mutable::<T>()?;
        overlap::check_disjoint(&[(&self.layout, size_of::<T>())], identity)?;
        // SAFETY: this is the only handle to the memory, it is borrowed mutably, and the elements
        // are initialised, on the host and distinct.
        unsafe { ViewMut::new(self.buffer.ptr(), self.layout.clone()) }
    }

    /// The elements of a contiguous tensor for writing.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let mut scores = Tensor::from(vec![3, 1, 2]);
    /// scores.as_mut_slice::<i32>()?.sort();
    /// assert_eq!(scores.into_vec::<i32>()?, [1, 2, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::CopyRequired`] if the tensor is not contiguous, and those of
    /// [`view_mut`](Self::view_mut).
    pub fn as_mut_slice<T: Element>(&mut self) -> Result<&mut [T]> {
        self.view_mut()?.into_slice()
    }

    /// Like [`view_mut`](Self::view_mut), but where that would be refused, the tensor is first
    /// replaced by a contiguous copy.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let original = Tensor::from(vec![1, 2]);
    /// let mut changed = original.clone();
    /// changed.make_mut::<i32>()?.fill(0);
    /// assert_eq!((original.to_vec::<i32>()?, changed.to_vec::<i32>()?), (vec![1, 2], vec![0, 0]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongDType`], [`Error::NotOnHost`], [`Error::InvalidValue`], or the allocator's.
    /// The tensor is then unchanged.
    pub fn make_mut<T: Element>(&mut self) -> Result<ViewMut<'_, T>> {
        self.check_dtype(dtype_of::<T>())?;
        self.buffer.check_host()?;
        if self.view_mut::<T>().is_err() {
            let mut copy = self.contiguous_with(&Options::new().copy(CopyPolicy::Always))?;
            copy.view_mut::<T>()?;
            *self = copy;
        }
        self.view_mut()
    }

    /// Several mutable views at once, which can be sent to threads. Derive the layouts from
    /// [`layout`](Self::layout).
    ///
    /// No element may be addressed twice. Interleaved parts are accepted, such as even and odd
    /// elements or the channels of an image.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let mut tensor = Tensor::from(vec![0_u8; 5]);
    /// let parts = [tensor.layout().slice(0, 0.., 2)?, tensor.layout().slice(0, 1.., 2)?];
    /// std::thread::scope(|scope| {
    ///     for (mut part, value) in tensor.split_mut::<u8>(&parts)?.into_iter().zip([1, 2]) {
    ///         scope.spawn(move || part.fill(value));
    ///     }
    ///     Ok::<(), arrow_device::Error>(())
    /// })?;
    /// assert_eq!(tensor.as_slice::<u8>()?, [1, 2, 1, 2, 1]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Overlap`] or [`Error::OverlapUnknown`] for the parts, a part outside the memory,
    /// and those of [`view_mut`](Self::view_mut).
    pub fn split_mut<T: Element>(&mut self, parts: &[Layout]) -> Result<Vec<ViewMut<'_, T>>> {
        self.check_mutable::<T>()?;
        let size = size_of::<T>();
        parts.iter().try_for_each(|part| part.check_within(size, self.buffer.len()))?;
        overlap::check_disjoint(
            &parts.iter().map(|part| (part, size)).collect::<Vec<_>>(),
            identity,
        )?;
        // SAFETY: as in `view_mut`. Writable memory has no gaps, so all of the buffer is
        // initialised and ours; the parts lie inside it and are disjoint.
        parts.iter().map(|part| unsafe { ViewMut::new(self.buffer.ptr(), part.clone()) }).collect()
    }

    /// Appends the elements of `part`, which is made from this tensor's layout, in row-major order.
    pub(super) fn gather(&self, part: &Layout, out: &mut Out<'_>) -> Result<()> {
        self.buffer.check_host()?;
        part.check_within(self.dtype.size(), self.buffer.len())?;
        // SAFETY: the tensor's elements are initialised host memory, and `out` is borrowed mutably,
        // so it is none of that.
        unsafe { strided::gather(self.buffer.ptr(), part, self.dtype.size(), out) }
    }

    /// The bytes of a contiguous host tensor.
    pub(crate) fn bytes(&self) -> Result<&[u8]> {
        self.buffer.check_host()?;
        self.check_contiguous()?;
        if self.is_empty() {
            return Ok(&[]);
        }
        // SAFETY: every byte of the range belongs to an element, and those are initialised host
        // memory that does not change while the tensor is borrowed.
        Ok(unsafe { std::slice::from_raw_parts(self.ptr(), self.len() * self.dtype.size()) })
    }

    /// The bytes of each element of a host tensor, in row-major order.
    pub(super) fn elements(&self) -> Result<impl Iterator<Item = &[u8]>> {
        self.buffer.check_host()?;
        let size = self.dtype.size();
        // SAFETY: these are the bytes of one element, which is initialised host memory.
        Ok(self.layout.offsets().map(move |position| unsafe {
            std::slice::from_raw_parts(self.buffer.ptr().add(position * size), size)
        }))
    }

    /// A matrix's elements for writing. It needs what [`view_mut`](Self::view_mut) needs.
    pub(crate) fn grid_mut(&mut self) -> Result<Grid<'_>> {
        self.buffer.check_host()?;
        self.buffer.check_writable()?;
        // SAFETY: nothing else holds the memory, and it is borrowed mutably.
        unsafe { self.grid_unchecked() }
    }

    /// # Safety
    /// The elements are writable, and nothing else reads or writes them while the grid lives.
    pub(crate) unsafe fn grid_unchecked(&self) -> Result<Grid<'_>> {
        self.buffer.check_host()?;
        self.buffer.wait(true)?;
        overlap::check_disjoint(&[(&self.layout, self.dtype.size())], identity)?;
        // SAFETY: the elements are distinct host memory, and the caller vouches for the rest.
        unsafe { Grid::from_raw(self.buffer.ptr(), &self.layout, self.dtype.size()) }
    }

    fn check_mutable<T: Element>(&mut self) -> Result<()> {
        self.check_dtype(dtype_of::<T>())?;
        self.buffer.check_host()?;
        self.buffer.check_writable()
    }
}
