//! Tensors from Rust's own containers, and those containers back.

use std::any::Any;
use std::sync::Arc;

use bytemuck::Pod;

use super::{CopyPolicy, Options, Tensor};
use crate::dtype::{Element, dtype_of};
use crate::error::{Error, Rejected, Result, or_reject};
use crate::layout::Layout;
use crate::memory::{DeviceBuffer, VecAllocator};

impl Tensor {
    /// Takes over a `Vec` that holds the elements of `shape` in row-major order.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let matrix = Tensor::from_vec(vec![1, 2, 3, 4, 5, 6], &[2, 3])?;
    /// assert_eq!(matrix.view::<i32>()?[[1, 0]], 4);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `shape` has another number of elements, or more than 64 axes.
    pub fn from_vec<T: Element>(values: Vec<T>, shape: &[usize]) -> Result<Self, Rejected<Vec<T>>> {
        let layout = or_reject!(layout_of(shape, values.len()), values);
        Ok(Self::typed::<T>(DeviceBuffer::from_vec(values), layout))
    }

    /// Takes over a `Vec` of arrays, such as pixels, that holds exactly those of `shape`. The tensor has
    /// one more axis, and [`into_vec_of_arrays`](Self::into_vec_of_arrays) hands the `Vec` back.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let image = Tensor::from_vec_of_arrays(vec![[255_u8, 0, 0]; 6], &[2, 3])?;
    /// assert_eq!(image.shape(), [2, 3, 3]);
    /// assert_eq!(image.into_vec_of_arrays::<u8, 3>()?[5], [255, 0, 0]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `shape` needs another number of arrays.
    pub fn from_vec_of_arrays<T: Element, const N: usize>(
        values: Vec<[T; N]>,
        shape: &[usize],
    ) -> Result<Self, Rejected<Vec<[T; N]>>> {
        let layout =
            layout_of(shape, values.len()).and_then(|_| Layout::row_major(&[shape, &[N]].concat()));
        let layout = or_reject!(layout, values);
        Ok(Self::typed::<T>(DeviceBuffer::from_vec(values.into_flattened()), layout))
    }

    /// Takes over a `Vec` of plain structs, as a matrix with one row of `T`s for each.
    /// [`into_vec_of_structs`](Self::into_vec_of_structs) hands the `Vec` back from any view.
    ///
    /// ```
    /// use arrow_device::Tensor;
    /// use arrow_device::bytemuck::{Pod, Zeroable};
    ///
    /// #[derive(Clone, Copy, Pod, Zeroable)]
    /// #[repr(C)]
    /// struct Point { x: f32, y: f32 }
    ///
    /// let points = vec![Point { x: 1.0, y: 2.0 }, Point { x: 3.0, y: 4.0 }];
    /// let ys = Tensor::from_vec_of_structs::<f32, _>(points).select(1, 1)?;
    /// assert_eq!(ys.to_vec::<f32>()?, [2.0, 4.0]);
    /// assert_eq!(ys.into_vec_of_structs::<Point>()?[1].x, 3.0);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// It does not compile unless a struct's size is that of one or more `T`s.
    pub fn from_vec_of_structs<T: Element, S: Pod + Send + Sync>(values: Vec<S>) -> Self {
        const {
            let is_whole = size_of::<S>() > 0 && size_of::<S>().is_multiple_of(size_of::<T>());
            assert!(is_whole, "the struct is not a whole number of elements");
        }
        let layout = Layout::row_major(&[values.len(), size_of::<S>() / size_of::<T>()]);
        Self::typed::<T>(DeviceBuffer::from_vec(values), layout.expect("it is the Vec's size"))
    }

    /// Borrows the elements of `shape` from any value, such as an `Arc<[T]>` or a memory map, for reading.
    /// [`into_owner`](Self::into_owner) hands the value back from any view.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::Tensor;
    ///
    /// let weights: Arc<[f32]> = Arc::from([0.5; 6]);
    /// let row = Tensor::from_owner(weights.clone(), &[2, 3])?.select(0, 1)?;
    /// assert!(Arc::ptr_eq(&row.into_owner::<Arc<[f32]>>()?, &weights));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `shape` has another number of elements, or more than 64 axes.
    pub fn from_owner<O, T>(owner: O, shape: &[usize]) -> Result<Self, Rejected<O>>
    where
        O: AsRef<[T]> + Send + Sync + 'static,
        T: Element,
    {
        Self::over_owner::<O, T>(DeviceBuffer::from_owner(owner), shape)
    }

    /// Like [`from_owner`](Self::from_owner), for a value that lends its memory for writing, such as a
    /// `Box<[T]>`. [`into_owner`](Self::into_owner) has an example.
    ///
    /// # Errors
    /// Those of `from_owner`.
    pub fn from_owner_mut<O, T>(owner: O, shape: &[usize]) -> Result<Self, Rejected<O>>
    where
        O: AsMut<[T]> + Send + Sync + 'static,
        T: Element + Pod,
    {
        Self::over_owner::<O, T>(DeviceBuffer::from_owner_mut(owner), shape)
    }

    fn over_owner<O: Any + Send + Sync, T: Element>(
        buffer: DeviceBuffer,
        shape: &[usize],
    ) -> Result<Self, Rejected<O>> {
        let layout = layout_of(shape, buffer.len() / size_of::<T>());
        let layout = or_reject!(layout, buffer.into_owner().expect("nothing else holds it yet"));
        Ok(Self::typed::<T>(buffer, layout))
    }

    /// The buffer holds every element of `layout`.
    #[inline]
    fn typed<T: Element>(buffer: DeviceBuffer, layout: Layout) -> Self {
        Self { buffer, dtype: dtype_of::<T>(), layout, names: None }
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

    /// The whole `Vec` of structs under this tensor, which may be any view of it, such as one field.
    /// [`from_vec_of_structs`](Self::from_vec_of_structs) has an example. This never copies.
    ///
    /// # Errors
    /// [`Error::Shared`] if another view holds the memory, and [`Error::WrongOwner`],
    /// [`Error::AllocationLayout`] or [`Error::ElementSize`] if that is no `Vec<S>`.
    pub fn into_vec_of_structs<S: Pod>(self) -> Result<Vec<S>, Rejected<Self>> {
        let Self { buffer, dtype, layout, names } = self;
        let values = buffer.into_whole_vec();
        values.map_err(|rejected| rejected.map(|buffer| Self { buffer, dtype, layout, names }))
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
    /// use arrow_device::Tensor;
    ///
    /// let matrix = Tensor::from_owner_mut(Box::<[u8]>::from([1, 2, 3, 4]), &[2, 2])?;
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

impl<T: Element> From<Vec<T>> for Tensor {
    /// A tensor of rank 1.
    fn from(values: Vec<T>) -> Self {
        let len = values.len();
        Self::from_vec(values, &[len]).expect("a Vec's length is a valid shape")
    }
}

/// The row-major layout of `shape`, if that has `count` values.
#[inline]
fn layout_of(shape: &[usize], count: usize) -> Result<Layout> {
    let layout = Layout::row_major(shape)?;
    if layout.len() != count {
        let needed = layout.len();
        return Err(Error::invalid(format!(
            "the shape {shape:?} needs {needed} values, and {count} were given"
        )));
    }
    Ok(layout)
}
