//! A copy, described without saying which device makes it.

use std::ops::Range;

use super::input::{ResolvedColumn, Selection};
use super::padding::PadOptions;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Result};
use crate::layout::Axes;
use crate::memory::{Block, Request, scope};
use crate::tensor::Options;

/// A row-major tensor to be made from some rows of columns.
#[derive(Clone)]
pub(crate) struct Job<'a> {
    /// The input columns: several for a matrix, else one.
    pub(crate) columns: &'a [ResolvedColumn],
    pub(crate) rows: Selection<'a>,
    pub(crate) arrangement: Arrangement<'a>,
    pub(crate) content: Content,
    pub(crate) shape: Axes<usize>,
    pub(crate) dtype: DType,
}

/// How the rows are arranged.
#[derive(Clone, Copy)]
pub(crate) enum Arrangement<'a> {
    /// The rows one after the other, each with its axes in the stored order.
    Stacked,
    /// The items of ragged rows, end to end.
    Joined(&'a Items),
    /// Ragged rows, each padded to this shape.
    Padded(&'a PadOptions, &'a [usize]),
    /// The columns side by side. With `by_columns`, the job's tensor is that matrix transposed.
    Matrix { by_columns: bool },
}

/// What each element of the result says.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Content {
    Values,
    /// True for a value, and false for a null or for padding.
    Validity,
}

/// Where ragged rows go when they are laid end to end.
pub(crate) struct Items {
    /// The first item of each row, and then the number of items.
    pub(crate) offsets: Vec<i64>,
    /// The chunk that has all items and their slots under its lists, or why they are not one run.
    pub(crate) run: Result<(usize, Range<usize>), CopyReason>,
}

impl Items {
    pub(crate) fn len(&self) -> usize {
        self.offsets[self.offsets.len() - 1] as usize
    }

    pub(crate) fn row_of(&self, item: usize) -> usize {
        self.offsets.partition_point(|&offset| offset as usize <= item) - 1
    }
}

impl<'a> Job<'a> {
    /// A job whose tensor has the `outer` axes, and then the column's stored ones from `first` on.
    pub(crate) fn new(
        column: &'a ResolvedColumn,
        rows: Selection<'a>,
        arrangement: Arrangement<'a>,
        outer: &[usize],
        first: usize,
    ) -> Self {
        let mut shape = Axes::from_slice(outer);
        shape.extend_from_slice(&column.dims()[first..]);
        let (columns, dtype) = (std::slice::from_ref(column), column.dtype());
        Self { columns, rows, arrangement, content: Content::Values, shape, dtype }
    }

    /// Columns of `dtype` side by side, which makes `width` elements in each row.
    pub(crate) fn matrix(
        columns: &'a [ResolvedColumn],
        rows: Selection<'a>,
        width: usize,
        dtype: DType,
        by_columns: bool,
    ) -> Self {
        let shape = if by_columns { [width, rows.len()] } else { [rows.len(), width] };
        let (arrangement, shape) = (Arrangement::Matrix { by_columns }, Axes::from_slice(&shape));
        Self { columns, rows, arrangement, content: Content::Values, shape, dtype }
    }

    /// The job that makes a `bool` mask of this job's shape, true where the input has a value.
    pub(crate) fn validity(self) -> Self {
        Self { content: Content::Validity, dtype: DType::Bool, ..self }
    }

    /// Memory for the job's tensor. A copy of one column's values inherits that column's allocator.
    pub(crate) fn allocate(&self, device: Device, options: &Options) -> Result<Block> {
        let inherited = || {
            let is_copy = self.content == Content::Values
                && !matches!(self.arrangement, Arrangement::Matrix { .. });
            let chunk = self.columns.first().filter(|_| is_copy)?.input().chunks().first()?;
            chunk.rows().leaf().buffers().last()?.to_buffer().allocator().cloned()
        };
        let request = Request::new(&self.shape, self.dtype, device)?;
        scope::allocate_with(&request, options.allocator.as_ref(), inherited)
    }

    /// Where the data is, and so where the result belongs.
    pub(crate) fn device(&self) -> Device {
        let mut devices = self.columns.iter().map(|column| column.input().device());
        devices.find(|&device| device != Device::Cpu).unwrap_or_default()
    }
}
