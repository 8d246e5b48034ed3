//! Shape and stride arithmetic.
#![forbid(unsafe_code)]

mod offsets;
pub(crate) mod overlap;
mod transform;

use std::ops::{Bound, Range, RangeBounds};

use smallvec::{SmallVec, smallvec};

use crate::error::{Error, Result};

pub(crate) const MAX_RANK: usize = 64;

/// One value per axis, without a heap allocation at everyday ranks.
pub(crate) type Axes<T> = SmallVec<[T; 4]>;

/// Where a tensor's elements lie in a buffer: a shape, signed strides and an offset, all counted
/// in elements.
///
/// The element at `index` lies at `offset + Σ index[i] * strides[i]`. A layout is checked when it
/// is made: its rank is at most 64, no element lies before the buffer, and nothing overflows.
///
/// ```
/// use arrow_device::Layout;
///
/// let reversed_columns = Layout::row_major(&[3, 4])?.slice(1, .., -1)?;
/// assert_eq!(reversed_columns, Layout::strided(&[3, 4], &[4, -1], 3)?);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Layout {
    shape: Axes<usize>,
    strides: Axes<isize>,
    /// 0 when there are no elements, so that an empty layout fits every buffer.
    offset: usize,
}

impl Clone for Layout {
    #[inline]
    fn clone(&self) -> Self {
        Self {
            shape: Axes::from_slice(&self.shape),
            strides: Axes::from_slice(&self.strides),
            offset: self.offset,
        }
    }
}

impl Layout {
    /// Adjacent elements from offset 0, the last axis varying fastest.
    ///
    /// ```
    /// use arrow_device::Layout;
    ///
    /// assert_eq!(Layout::row_major(&[2, 3, 4])?.strides(), [12, 4, 1]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Limit`] for more than 64 axes, and [`Error::Overflow`] for too many elements.
    pub fn row_major(shape: &[usize]) -> Result<Self> {
        element_count(shape)?;
        let mut strides: Axes<isize> = smallvec![1; shape.len()];
        for axis in (1..shape.len()).rev() {
            strides[axis - 1] = strides[axis] * shape[axis].max(1) as isize;
        }
        Ok(Self { shape: Axes::from_slice(shape), strides, offset: 0 })
    }

    /// Any strides. `offset` is the position of the element whose indices are all 0.
    ///
    /// ```
    /// use arrow_device::{DType, DeviceBuffer, Layout, Tensor};
    ///
    /// // Rows of three pixels, each padded to four bytes.
    /// let bytes = DeviceBuffer::from_vec(vec![1_u8, 2, 3, 0, 4, 5, 6, 0]);
    /// let image = Tensor::new(bytes, DType::U8, Layout::strided(&[2, 3], &[4, 1], 0)?)?;
    /// assert_eq!(image.to_vec::<u8>()?, [1, 2, 3, 4, 5, 6]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is not one stride for each axis, or an element would lie before position 0. Also
    /// those of [`row_major`](Self::row_major).
    pub fn strided(shape: &[usize], strides: &[isize], offset: usize) -> Result<Self> {
        let lowest = Self::from_lowest(shape, strides)?;
        if lowest.is_empty() {
            return Ok(lowest);
        }
        let len = lowest.span().end;
        let Some(start) = offset.checked_sub(lowest.offset) else {
            let index = offset as i128 - lowest.offset as i128;
            return Err(Error::OutOfBounds { what: "the layout's element", index, len });
        };
        checked_size(start.checked_add(len))?;
        Ok(Self { offset, ..lowest })
    }

    /// Any strides, placed so that the lowest element lies at position 0.
    pub(crate) fn from_lowest(shape: &[usize], strides: &[isize]) -> Result<Self> {
        if shape.len() != strides.len() {
            return Err(Error::invalid(format!(
                "{} strides were given for {} axes; give one for each",
                strides.len(),
                shape.len()
            )));
        }
        if element_count(shape)? == 0 {
            // Nothing is addressed, so the given strides mean nothing and may be wild.
            return Self::row_major(shape);
        }
        let (mut offset, mut len) = (0, 1_usize);
        for (&extent, &stride) in shape.iter().zip(strides) {
            let reach = checked_size((extent - 1).checked_mul(stride.unsigned_abs()))?;
            len = checked_size(len.checked_add(reach))?;
            if stride < 0 {
                offset += reach;
            }
        }
        Ok(Self { shape: Axes::from_slice(shape), strides: Axes::from_slice(strides), offset })
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The shape as an array.
    ///
    /// ```
    /// use arrow_device::Layout;
    ///
    /// let [rows, columns] = Layout::row_major(&[2, 3])?.dims()?;
    /// assert_eq!((rows, columns), (2, 3));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongRank`] unless there are `N` axes.
    pub fn dims<const N: usize>(&self) -> Result<[usize; N]> {
        self.shape().try_into().map_err(|_| Error::WrongRank { expected: N, found: self.rank() })
    }

    /// The step along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        &self.strides
    }

    /// The position of the element whose indices are all 0.
    #[inline]
    pub fn offset(&self) -> usize {
        self.offset
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        // `contains` is tuned for long slices, and costs more here.
        !self.shape.iter().all(|&extent| extent > 0)
    }

    /// Whether the elements are adjacent in row-major order. The stride of an axis of length 1
    /// does not matter, and an empty layout is contiguous.
    pub fn is_contiguous(&self) -> bool {
        let mut expected = 1;
        self.is_empty()
            || self.axes().rev().filter(|&(extent, _)| extent > 1).all(|(extent, stride)| {
                let adjacent = stride == expected;
                expected *= extent as isize;
                adjacent
            })
    }

    /// The length and stride of each axis.
    #[inline]
    pub(crate) fn axes(&self) -> impl DoubleEndedIterator<Item = (usize, isize)> + '_ {
        self.shape.iter().copied().zip(self.strides.iter().copied())
    }

    /// The positions from the lowest element to just past the highest.
    pub(crate) fn span(&self) -> Range<usize> {
        if self.is_empty() {
            return 0..0;
        }
        let mut span = self.offset..self.offset + 1;
        for (extent, stride) in self.axes() {
            let reach = (extent - 1) * stride.unsigned_abs();
            if stride < 0 {
                span.start -= reach;
            } else {
                span.end += reach;
            }
        }
        span
    }

    /// The span in bytes, for elements of `size` bytes.
    pub(crate) fn byte_span(&self, size: usize) -> Result<Range<usize>> {
        let span = self.span();
        let end = checked_size(span.end.checked_mul(size))?;
        Ok(span.start * size..end)
    }

    /// Checks that all elements of `size` bytes lie within `len` bytes.
    pub(crate) fn check_within(&self, size: usize, len: usize) -> Result<()> {
        match self.byte_span(size)?.end {
            end if end > len => Err(Error::out_of_bounds("the layout's byte", end - 1, len)),
            _ => Ok(()),
        }
    }

    /// The position of the element at `index`, if that is a valid index.
    #[inline]
    pub(crate) fn position(&self, index: &[usize]) -> Option<usize> {
        if index.len() != self.rank() {
            return None;
        }
        self.axes().zip(index).try_fold(self.offset, |position, ((extent, stride), &i)| {
            (i < extent).then(|| position.wrapping_add_signed(i as isize * stride))
        })
    }
}

/// The number of elements in `shape`. As in NumPy, a zero does not excuse the other axes from
/// fitting, so any partial product of a checked shape fits too.
pub(crate) fn element_count(shape: &[usize]) -> Result<usize> {
    check_rank(shape.len())?;
    let nonzero = shape.iter().try_fold(1_usize, |count, &extent| count.checked_mul(extent.max(1)));
    checked_size(nonzero)?;
    Ok(shape.iter().product())
}

pub(crate) fn check_rank(found: usize) -> Result<()> {
    if found > MAX_RANK {
        return Err(Error::limit("the rank", MAX_RANK, found));
    }
    Ok(())
}

/// The result of checked arithmetic, if an allocation could be that large.
#[inline]
pub(crate) fn checked_size(size: Option<usize>) -> Result<usize> {
    match size {
        Some(size) if size <= isize::MAX as usize => Ok(size),
        _ => Err(Error::Overflow),
    }
}

/// The index of each span between `starts` that has some of `rows`, and those counted from its
/// start. No span is empty.
#[inline]
pub(crate) fn overlaps(
    starts: &[usize],
    rows: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>)> {
    let first = starts.partition_point(|&start| start <= rows.start).saturating_sub(1);
    (first..).zip(starts[first..].windows(2)).map_while(move |(index, span)| {
        let (start, end) = (rows.start.max(span[0]), rows.end.min(span[1]));
        (start < end).then(|| (index, start - span[0]..end - span[0]))
    })
}

/// Resolves `range` against a length.
pub(crate) fn checked_range(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&start) => checked_size(start.checked_add(1))?,
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&end) => checked_size(end.checked_add(1))?,
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if end > len {
        return Err(Error::out_of_bounds("the range's end", end, len));
    }
    if start > end {
        return Err(Error::out_of_bounds("the range's start", start, end));
    }
    Ok(start..end)
}

/// Whether `axes` names each of `0..rank` once.
pub(crate) fn is_permutation(axes: &[usize], rank: usize) -> bool {
    axes.len() == rank && (0..rank).all(|axis| axes.contains(&axis))
}

/// The permutation that undoes `axes`.
pub(crate) fn inverse(axes: &[usize]) -> Axes<usize> {
    let mut inverse: Axes<usize> = smallvec![0; axes.len()];
    for (position, &axis) in axes.iter().enumerate() {
        inverse[axis] = position;
    }
    inverse
}
