//! New layouts over the same elements, or some of them.

use std::cmp::Reverse;
use std::ops::RangeBounds;

use super::{Axes, Layout, checked_range, element_count, is_permutation};
use crate::error::{CopyReason, Error, Result};

impl Layout {
    /// The same elements in the same order under another shape.
    ///
    /// # Errors
    /// If the shape has another number of elements, and [`Error::CopyRequired`] where strides
    /// cannot express it.
    pub fn reshape(&self, shape: &[usize]) -> Result<Self> {
        if element_count(shape)? != self.len() {
            return Err(Error::invalid(format!(
                "the shape {:?} cannot become {shape:?}; give one of {} elements",
                self.shape(),
                self.len()
            )));
        }
        let mut layout = Self { offset: self.offset, ..Self::row_major(shape)? };
        if self.is_contiguous() {
            return Ok(layout);
        }
        // Each run of evenly spaced elements has to be cut into whole new axes.
        let mut runs = self.merged();
        let (mut left, mut stride) = (1, 1_isize);
        for (axis, &extent) in shape.iter().enumerate().rev() {
            if left == 1 && extent > 1 {
                (left, stride) = runs.pop().unwrap_or((1, 1));
            }
            if left % extent != 0 {
                return Err(CopyReason::NotContiguous.into());
            }
            layout.strides[axis] = stride;
            left /= extent;
            stride = stride.saturating_mul(extent as isize);
        }
        Ok(layout)
    }

    /// Reorders the axes: axis `i` of the result is axis `axes[i]` of this layout.
    ///
    /// # Errors
    /// Unless `axes` names each axis once.
    pub fn permute(&self, axes: &[usize]) -> Result<Self> {
        if !is_permutation(axes, self.rank()) {
            return Err(Error::invalid(format!(
                "{axes:?} is not a permutation; name each of the {} axes once",
                self.rank()
            )));
        }
        Ok(Self {
            shape: axes.iter().map(|&axis| self.shape[axis]).collect(),
            strides: axes.iter().map(|&axis| self.strides[axis]).collect(),
            offset: self.offset,
        })
    }

    /// Every `step`th index of `range` along `axis`. A negative step starts from the range's end.
    ///
    /// # Errors
    /// If the axis or the range is out of bounds, or `step` is 0.
    pub fn slice(&self, axis: usize, range: impl RangeBounds<usize>, step: isize) -> Result<Self> {
        let range = checked_range(range, self.extent(axis)?)?;
        if step == 0 {
            return Err(Error::invalid("a slice's step cannot be 0; use 1 to take every index"));
        }
        let mut layout = self.clone();
        layout.shape[axis] = range.len().div_ceil(step.unsigned_abs());
        if layout.is_empty() {
            return Self::row_major(&layout.shape);
        }
        let first = if step > 0 { range.start } else { range.end - 1 };
        layout.offset = self.offset.wrapping_add_signed(first as isize * self.strides[axis]);
        if layout.shape[axis] > 1 {
            layout.strides[axis] *= step;
        }
        Ok(layout)
    }

    /// Fixes `axis` at `index` and removes it.
    ///
    /// # Errors
    /// [`Error::OutOfBounds`] for the axis or the index.
    pub fn select(&self, axis: usize, index: usize) -> Result<Self> {
        let extent = self.extent(axis)?;
        if index >= extent {
            return Err(Error::out_of_bounds("the index", index, extent));
        }
        let mut layout = self.slice(axis, index..=index, 1)?;
        layout.shape.remove(axis);
        layout.strides.remove(axis);
        Ok(layout)
    }

    /// Repeats the elements to fill `shape`, by NumPy's rules.
    ///
    /// # Errors
    /// If `shape` has fewer axes, or changes one whose length is not 1.
    pub fn broadcast(&self, shape: &[usize]) -> Result<Self> {
        let refusal = || {
            Error::invalid(format!(
                "the shape {:?} does not broadcast to {shape:?}; only new axes and those of length 1 can grow",
                self.shape()
            ))
        };
        let added = shape.len().checked_sub(self.rank()).ok_or_else(refusal)?;
        let mut strides = Axes::from_elem(0, added);
        for ((extent, stride), &wanted) in self.axes().zip(&shape[added..]) {
            strides.push(match extent {
                _ if extent == wanted => stride,
                1 => 0,
                _ => return Err(refusal()),
            });
        }
        Self::strided(shape, &strides, self.offset)
    }

    fn extent(&self, axis: usize) -> Result<usize> {
        self.shape
            .get(axis)
            .copied()
            .ok_or_else(|| Error::out_of_bounds("the axis", axis, self.rank()))
    }

    /// The fewest axes, as length and stride, that reach the same positions in the same order.
    pub(crate) fn merged(&self) -> Axes<(usize, isize)> {
        let mut runs = Axes::<(usize, isize)>::new();
        for (extent, stride) in self.axes().filter(|&(extent, _)| extent != 1) {
            match runs.last_mut() {
                Some(run) if stride.checked_mul(extent as isize) == Some(run.1) => {
                    *run = (run.0 * extent, stride)
                }
                _ => runs.push((extent, stride)),
            }
        }
        runs
    }

    /// The order of the axes that makes this layout contiguous, if there is one. Axes of length 1
    /// keep their places.
    pub(crate) fn dense_order(&self) -> Option<Axes<usize>> {
        let mut order: Axes<usize> = (0..self.rank()).collect();
        let places: Axes<usize> = (0..self.rank()).filter(|&axis| self.shape[axis] > 1).collect();
        let mut sorted = places.clone();
        sorted.sort_by_key(|&axis| Reverse(self.strides[axis]));
        for (place, axis) in places.into_iter().zip(sorted) {
            order[place] = axis;
        }
        self.permute(&order).ok()?.is_contiguous().then_some(order)
    }

    /// The same positions without the repetition that broadcasting adds.
    pub(crate) fn without_repeats(&self) -> Self {
        let shape =
            self.axes().map(|(extent, stride)| if stride == 0 { extent.min(1) } else { extent });
        Self { shape: shape.collect(), ..self.clone() }
    }

    /// The same layout with its lowest element at position 0.
    pub(crate) fn rebased(&self) -> Self {
        Self { offset: self.offset - self.span().start, ..self.clone() }
    }
}
