//! A column's rows as one tensor, and where that has values.

use arrow_schema::FieldRef;

use crate::array::DeviceArray;
use crate::column::input::{ColumnBuilder, ResolvedColumn, RowShapes, Selection};
use crate::column::job::{Arrangement, Job};
use crate::column::schema::{ColumnLayout, Encoding};
use crate::column::walk::Place;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Axes, element_count};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// Checking the offsets of more lists takes long enough that Python should let other threads run.
const MOST_LISTS: usize = 4096;

/// All rows of a column's arrays.
pub(crate) fn to_tensor(
    field: &FieldRef,
    arrays: impl Iterator<Item = Result<DeviceArray>>,
    options: &Options,
) -> Result<Tensor> {
    let mut arrays = arrays.peekable();
    if arrays.size_hint().1 == Some(1)
        && let Some(Ok(only)) = arrays.peek()
        && only.field() == field
        && let Some(view) = only.dense_view(options)
    {
        return Ok(view);
    }
    let input = ColumnBuilder::collect(field, arrays, RowShapes::Uniform, options)?;
    let column = ResolvedColumn::new(input, options)?;
    column.to_tensor(column.all(), options)
}

impl ResolvedColumn {
    /// Some rows: a view if possible, else as `options` allow.
    pub(crate) fn to_tensor(&self, rows: Selection<'_>, options: &Options) -> Result<Tensor> {
        let outer = [rows.len()];
        let job = Job::new(self, rows, Arrangement::Stacked, &outer, 0);
        self.input().row_type().arrange(job.run(options)?, 1, 0)
    }
}

impl ColumnBuilder {
    /// False wherever the tensor of all rows needs a fill.
    pub(crate) fn validity(self, options: &Options) -> Result<Tensor> {
        let column = ResolvedColumn::for_validity(self)?;
        let job = Job::new(&column, column.all(), Arrangement::Stacked, &[column.input().len()], 0);
        column.input().row_type().arrange(job.validity().run(options)?, 1, 0)
    }
}

impl DeviceArray {
    /// The view of numbers, or equally long lists of them, that are on the CPU and have no nulls. This is
    /// the commonest call, and resolving the column would cost several times as much as the view.
    ///
    /// It neither waits nor copies. `None` leaves all else to the general route.
    #[inline]
    pub(crate) fn dense_view(&self, options: &Options) -> Option<Tensor> {
        if options.copy == CopyPolicy::Always || self.device() != Device::Cpu {
            return None;
        }
        let layout = ColumnLayout::shared(self.field(), options).ok()?;
        let Encoding::Plain(dtype) = layout.encoding else { return None };
        if dtype == DType::Bool || options.dtype.is_some_and(|it| it != dtype) {
            return None;
        }
        options.encoded_fill("", dtype).ok()?;
        let (mut place, mut slots) = (Place::new(self.node(), &layout), 0..self.len());
        let mut shape = Axes::new();
        shape.push(self.len());
        while let Some(level) = place.level() {
            if slots.is_empty()
                || place.node().may_have_nulls()
                || (slots.len() > MOST_LISTS && !level.is_implicit())
            {
                return None;
            }
            let first = shape.len();
            match layout.dims[level.axes()] {
                [None] => shape.push(level.span(slots.start).ok()?.len()),
                ref dims => dims.iter().try_for_each(|&dim| dim.map(|dim| shape.push(dim)))?,
            }
            let size = element_count(&shape[first..]).ok()?;
            (slots, place) = (level.even_span(slots, size)?, level.child);
        }
        if slots.is_empty() || place.leaf().may_have_nulls() {
            return None;
        }
        let (region, bytes) = place.leaf().locate(slots);
        let tensor =
            Tensor::row_major(region.to_buffer().narrow(bytes.start, bytes.len()), dtype, &shape)
                .ok()?;
        layout.row.arrange(Some(tensor).filter(Tensor::is_aligned)?, 1, 0).ok()
    }
}
