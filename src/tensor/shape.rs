//! Other arrangements of a tensor's elements. None of these copies.

use std::ops::RangeBounds;
use std::sync::Arc;

use super::Tensor;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::layout::{Axes, Layout, checked_size};
use crate::memory::validate;

impl Tensor {
    /// The same elements under another shape, without axis names.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let images = Tensor::from_vec(vec![0_u8; 128], &[2, 8, 8])?;
    /// let flat = images.reshape(&[2, 64])?;
    /// assert_eq!((flat.shape(), flat.host_ptr()), (&[2, 64][..], images.host_ptr()));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the shape has another number of elements, and [`Error::CopyRequired`] where strides
    /// cannot express it. Call [`contiguous`](Self::contiguous) first then.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        Ok(self.rearranged(self.layout.reshape(shape)?, None))
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this tensor.
    ///
    /// ```
    /// use arrow_device::{DType, Device, Tensor};
    ///
    /// let channels_last = Tensor::zeros(&[480, 640, 3], DType::U8, Device::Cpu)?;
    /// assert_eq!(channels_last.permute(&[2, 0, 1])?.shape(), [3, 480, 640]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless `axes` names each axis once.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        Ok(self.rearranged(self.layout.permute(axes)?, self.names_of(axes.iter().copied())))
    }

    /// Every `step`th index of `range` along `axis`. A negative step starts from the range's end.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let numbers = Tensor::from(vec![0, 1, 2, 3, 4]);
    /// assert_eq!(numbers.slice(0, 1.., 2)?.to_vec::<i32>()?, [1, 3]);
    /// assert_eq!(numbers.slice(0, ..3, -1)?.to_vec::<i32>()?, [2, 1, 0]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the axis or the range is out of bounds, or `step` is 0.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        Ok(self.rearranged(self.layout.slice(axis, range, step)?, self.names.clone()))
    }

    /// Fixes `axis` at `index` and removes it.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let points = Tensor::from_vec(vec![1, 2, 3, 4, 5, 6], &[3, 2])?;
    /// assert_eq!(points.select(1, 0)?.to_vec::<i32>()?, [1, 3, 5]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] for the axis or the index.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        let layout = self.layout.select(axis, index)?;
        Ok(self.rearranged(layout, self.names_of((0..self.rank()).filter(|&other| other != axis))))
    }

    /// The same elements with an axis of length 1 before `axis`.
    #[cfg(feature = "python")]
    pub(crate) fn with_new_axis(&self, axis: usize) -> Result<Self> {
        let (before, after) = self.shape().split_at(axis);
        let names = self
            .names
            .as_ref()
            .map(|names| [&names[..axis], &[String::new()], &names[axis..]].concat());
        Ok(self.rearranged(
            self.layout.reshape(&[before, &[1], after].concat())?,
            names.map(Into::into),
        ))
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules, without axis names.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let bias = Tensor::from(vec![1, 2]).broadcast(&[2, 2])?;
    /// assert_eq!((bias.strides(), bias.to_vec::<i32>()?), (&[0, 1][..], vec![1, 2, 1, 2]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If `shape` has fewer axes, or changes one whose length is not 1.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        Ok(self.rearranged(self.layout.broadcast(shape)?, None))
    }

    /// The same bytes as another element type. If the sizes differ, the last axis changes its
    /// length.
    ///
    /// ```
    /// use arrow_device::{DType, Tensor};
    ///
    /// let pairs = Tensor::from_vec(vec![0_f32; 8], &[2, 4])?;
    /// assert_eq!(pairs.reinterpret(DType::Complex64)?.shape(), [2, 2]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Misaligned`] if the address does not suit `dtype`. If the sizes differ, also
    /// [`Error::CopyRequired`] unless the last axis has adjacent elements, [`Error::ElementSize`]
    /// unless each row is a whole number of the new ones, and [`Error::WrongRank`] without an axis.
    pub fn reinterpret(&self, dtype: DType) -> Result<Self> {
        let (old, new) = (self.dtype.size(), dtype.size());
        if !self.is_empty() {
            validate::alignment(self.ptr(), dtype.align())?;
        }
        if old == new {
            return Ok(Self { dtype, ..self.clone() });
        }
        let rescale = |count: usize| match checked_size(count.checked_mul(old))? {
            bytes if bytes.is_multiple_of(new) => Ok(bytes / new),
            bytes => Err(Error::ElementSize { bytes, element_size: new }),
        };
        let mut axes = self.layout.axes();
        let (len, stride) = axes.next_back().ok_or(Error::WrongRank { expected: 1, found: 0 })?;
        if len > 1 && stride != 1 {
            return Err(CopyReason::NotContiguous.into());
        }
        let (mut shape, mut strides) = (Axes::new(), Axes::new());
        for (extent, stride) in axes {
            let step =
                if extent > 1 && !self.is_empty() { rescale(stride.unsigned_abs())? } else { 0 };
            shape.push(extent);
            strides.push(step as isize * stride.signum());
        }
        shape.push(rescale(len)?);
        strides.push(1);
        let tensor =
            Self::new(self.clone().into_span(), dtype, Layout::from_lowest(&shape, &strides)?)?;
        Ok(Self { names: self.names.clone(), ..tensor })
    }

    /// `layout` addresses only elements of this tensor.
    fn rearranged(&self, layout: Layout, names: Option<Arc<[String]>>) -> Self {
        Self { buffer: self.buffer.clone(), dtype: self.dtype, layout, names }
    }

    fn names_of(&self, axes: impl Iterator<Item = usize>) -> Option<Arc<[String]>> {
        let names = self.names.as_ref()?;
        let kept: Arc<[String]> = axes.map(|axis| names[axis].clone()).collect();
        kept.iter().any(|name| !name.is_empty()).then_some(kept)
    }
}
