//! A tensor's elements as Rust values.

use std::any::Any;
use std::convert::identity;
use std::sync::Arc;

use super::{CopyPolicy, Options, Tensor, View, ViewMut};
use crate::dtype::{Element, dtype_of};
use crate::error::{Error, Rejected, Result, or_reject};
use crate::kernel::{Grid, Out, strided};
use crate::layout::{Layout, overlap};
use crate::memory::{DeviceBuffer, VecAllocator};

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

    /// The `Vec` that owns a contiguous tensor's memory. This never copies.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let values = vec![0.5_f32; 6];
    /// let pointer = values.as_ptr();
    /// let (field, array) = Tensor::from_vec(values, &[2, 3])?.into_arrow("point")?;
    /// let values: Vec<f32> = Tensor::from_arrow(&field, array)?.into_vec()?;
    /// assert_eq!(values.as_ptr(), pointer);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongDType`], [`Error::CopyRequired`] if the tensor is not contiguous, and those of
    /// [`DeviceBuffer::into_vec`].
    pub fn into_vec<T: Element>(mut self) -> Result<Vec<T>, Rejected<Self>> {
        or_reject!(self.check_dtype(dtype_of::<T>()).and_then(|()| self.check_contiguous()), self);
        let (offset, len) = (self.layout.offset() * size_of::<T>(), self.len() * size_of::<T>());
        match self.buffer.check_vec::<T>(offset, len) {
            // SAFETY: just checked.
            Ok(()) => Ok(unsafe { self.buffer.take_vec(len) }),
            Err(_) if len == 0 => Ok(Vec::new()),
            Err(error) => Err(error.reject(self)),
        }
    }

    /// Like [`into_vec`](Self::into_vec), with the last axis as arrays of `N` elements, such as pixels.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let points = Tensor::from_vec(vec![0.0_f32, 1.0, 2.0, 3.0], &[2, 2])?;
    /// assert_eq!(points.into_vec_of_arrays::<f32, 2>()?, [[0.0, 1.0], [2.0, 3.0]]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of `into_vec`, a last axis that is not `N` long, or a capacity that is no multiple of `N`.
    pub fn into_vec_of_arrays<T: Element, const N: usize>(
        mut self,
    ) -> Result<Vec<[T; N]>, Rejected<Self>> {
        const { assert!(N > 0, "arrays without elements have no memory to hand back") };
        or_reject!(self.check_dtype(dtype_of::<T>()).and_then(|()| self.check_contiguous()), self);
        if self.shape().last() != Some(&N) {
            let (found, outer) =
                (self.shape().to_vec(), &self.shape()[..self.rank().saturating_sub(1)]);
            return Err(Error::WrongShape { expected: [outer, &[N]].concat(), found }.reject(self));
        }
        let (offset, len) = (self.layout.offset() * size_of::<T>(), self.len() * size_of::<T>());
        let checked = self.buffer.check_vec::<T>(offset, len);
        match checked.and_then(|()| self.buffer.check_allocation::<[T; N]>()) {
            // SAFETY: the allocation was checked for the arrays. It starts with `len` bytes of valid
            // elements, which by the shape are a whole number of arrays.
            Ok(()) => Ok(unsafe { self.buffer.take_vec(len) }),
            Err(_) if len == 0 => Ok(Vec::new()),
            Err(error) => Err(error.reject(self)),
        }
    }

    /// The elements in row-major order, by the cheapest way. See
    /// [`DeviceBuffer::into_vec_or_copy`].
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let matrix = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?;
    /// assert_eq!(matrix.permute(&[1, 0])?.into_vec_or_copy::<i32>()?, [1, 3, 2, 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`to_vec`](Self::to_vec).
    pub fn into_vec_or_copy<T: Element>(self) -> Result<Vec<T>, Rejected<Self>> {
        or_reject!(self.check_dtype(dtype_of::<T>()), self);
        if !self.is_contiguous() {
            return Ok(or_reject!(self.to_vec(), self));
        }
        let (dtype, layout, names) = (self.dtype, self.layout.rebased(), self.names.clone());
        let values = self.into_span().into_vec_or_copy();
        values.map_err(|rejected| rejected.map(|buffer| Self { buffer, dtype, layout, names }))
    }

    /// A copy of the elements in row-major order.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// assert_eq!(Tensor::from(vec![1, 2, 3]).slice(0, .., -1)?.to_vec::<i32>()?, [3, 2, 1]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongDType`], [`Error::NotOnHost`], [`Error::InvalidValue`] or
    /// [`Error::OutOfMemory`].
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.check_dtype(dtype_of::<T>())?;
        self.buffer.check_host()?;
        let options =
            Options::new().copy(CopyPolicy::Always).allocator(Arc::new(VecAllocator::new()));
        Ok(self.contiguous_with(&options)?.into_span().into_vec_or_copy()?)
    }

    /// The value that owns the memory. See [`DeviceBuffer::into_owner`].
    ///
    /// ```
    /// use arrow_device::{DType, DeviceBuffer, Layout, Tensor};
    ///
    /// let buffer = DeviceBuffer::from_owner_mut(Box::<[u8]>::from([1, 2, 3, 4]));
    /// let matrix = Tensor::new(buffer, DType::U8, Layout::row_major(&[2, 2])?)?;
    /// assert_eq!(*matrix.into_owner::<Box<[u8]>>()?, [1, 2, 3, 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongOwner`] if the owner is not an `O`, and [`Error::Shared`] if something else
    /// holds it.
    pub fn into_owner<O: Any + Send + Sync>(self) -> Result<O, Rejected<Self>> {
        let Self { buffer, dtype, layout, names } = self;
        DeviceBuffer::into_owner(buffer)
            .map_err(|rejected| rejected.map(|buffer| Self { buffer, dtype, layout, names }))
    }
}
