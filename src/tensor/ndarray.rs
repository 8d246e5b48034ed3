//! Tensors to and from `ndarray`, without a copy.

use std::cmp::Reverse;

use ndarray::{
    Array, ArrayD, ArrayViewD, ArrayViewMutD, Axis, Dimension, IxDyn, ShapeBuilder, Slice,
    StrideShape,
};

use super::{Tensor, View, ViewMut};
use crate::dtype::{Element, dtype_of};
use crate::error::{CopyReason, Error, Rejected, Result, or_reject};
use crate::layout::{Layout, check_rank};
use crate::memory::DeviceBuffer;

impl Tensor {
    /// Takes over an owned array, with whatever strides it has. Needs feature `ndarray`.
    ///
    /// ```
    /// use arrow_device::ndarray::array;
    /// use arrow_device::Tensor;
    ///
    /// let (_, column) = Tensor::from_ndarray(array![[1, 2], [3, 4], [5, 6]])?.into_arrow("point")?;
    /// assert_eq!(column.len(), 3);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Limit`] for more than 64 axes.
    pub fn from_ndarray<T: Element, D: Dimension>(
        array: Array<T, D>,
    ) -> Result<Self, Rejected<Array<T, D>>> {
        or_reject!(check_rank(array.ndim()), array);
        let (shape, strides) = (array.shape().to_vec(), array.strides().to_vec());
        let (values, offset) = array.into_raw_vec_and_offset();
        let layout = Layout::strided(&shape, &strides, offset.unwrap_or(0));
        let tensor = layout.and_then(|layout| {
            Ok(Self::new(DeviceBuffer::from_vec(values), dtype_of::<T>(), layout)?)
        });
        Ok(tensor.expect("an array's elements lie in its Vec"))
    }

    /// An owned array over the `Vec` that owns the memory, with the same strides. Needs feature
    /// `ndarray`.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let matrix = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?.into_ndarray::<i32>()?;
    /// assert_eq!(matrix[[1, 0]], 3);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongDType`], those of [`DeviceBuffer::into_vec`], and [`Error::CopyRequired`] for
    /// a layout that an owned array cannot have: a broadcast one, or axes that interleave.
    pub fn into_ndarray<T: Element>(mut self) -> Result<ArrayD<T>, Rejected<Self>> {
        or_reject!(self.check_dtype(dtype_of::<T>()), self);
        if self.is_empty() {
            return Ok(
                ArrayD::from_shape_vec(self.shape(), Vec::new()).expect("the shape is empty")
            );
        }
        let Some(whole) = grown_to_start(&self.layout) else {
            return Err(Error::from(CopyReason::NotContiguous).reject(self));
        };
        let len = self.layout.span().end * size_of::<T>();
        or_reject!(self.buffer.check_vec::<T>(0, len), self);
        // SAFETY: just checked.
        let values = unsafe { self.buffer.take_vec(len) };

        let array =
            ArrayD::from_shape_vec(forward(&whole), values).expect("the layout is nested and fits");
        let mut array = array.index_axis_move(Axis(0), whole.shape()[0] - 1);
        array.slice_each_axis_inplace(|axis| {
            Slice::from(axis.len - self.layout.shape()[axis.axis.index()]..)
        });
        array.slice_each_axis_inplace(|axis| direction(&self.layout, axis.axis));
        Ok(array)
    }
}

/// An owned array has to be made with its lowest element at the start of its `Vec`, and can be
/// sliced afterwards. So each axis grows backwards as far as it can, and a new first axis covers
/// what is left.
fn grown_to_start(layout: &Layout) -> Option<Layout> {
    let mut skipped = layout.span().start;
    let mut shape = layout.shape().to_vec();
    let mut axes: Vec<usize> = (0..layout.rank()).filter(|&axis| shape[axis] > 1).collect();
    axes.sort_by_key(|&axis| Reverse(layout.strides()[axis].unsigned_abs()));
    for axis in axes {
        let step = layout.strides()[axis].unsigned_abs();
        shape[axis] += skipped.checked_div(step)?;
        skipped %= step;
    }
    shape.insert(0, if skipped == 0 { 1 } else { 2 });
    let strides = [&[skipped as isize], layout.strides()].concat();
    Layout::from_lowest(&shape, &strides).ok().filter(Layout::is_nested)
}

/// `ndarray` is given the layout from its lowest element, and reverses axes afterwards.
fn forward(layout: &Layout) -> StrideShape<IxDyn> {
    let step = |(extent, stride): (usize, isize)| {
        if extent > 1 && !layout.is_empty() { stride.unsigned_abs() } else { 0 }
    };
    IxDyn(layout.shape()).strides(IxDyn(&layout.axes().map(step).collect::<Vec<_>>()))
}

fn direction(layout: &Layout, axis: Axis) -> Slice {
    Slice::new(0, None, if layout.strides()[axis.index()] < 0 { -1 } else { 1 })
}

impl<'a, T: Element> From<View<'a, T>> for ArrayViewD<'a, T> {
    fn from(view: View<'a, T>) -> Self {
        // SAFETY: the array has exactly the view's elements, which that borrows for `'a`.
        let mut array = unsafe { Self::from_shape_ptr(forward(view.layout()), view.lowest()) };
        array.slice_each_axis_inplace(|axis| direction(view.layout(), axis.axis));
        array
    }
}

/// Refuses axes that interleave, which `ndarray` cannot tell from overlapping ones.
impl<'a, T: Element> TryFrom<ViewMut<'a, T>> for ArrayViewMutD<'a, T> {
    type Error = Rejected<ViewMut<'a, T>>;

    fn try_from(view: ViewMut<'a, T>) -> Result<Self, Self::Error> {
        let layout = view.layout();
        if layout.is_empty() {
            return Ok(Self::from_shape(layout.shape(), &mut []).expect("the shape is empty"));
        }
        if !layout.is_nested() {
            return Err(Error::from(CopyReason::NotContiguous).reject(view));
        }
        // SAFETY: the array has exactly the view's distinct elements, and takes over its borrow.
        let mut array = unsafe { Self::from_shape_ptr(forward(layout), view.as_view().lowest()) };
        array.slice_each_axis_inplace(|axis| direction(layout, axis.axis));
        Ok(array)
    }
}
