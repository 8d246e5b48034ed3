//! Making one batch from rows that are in memory.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::FieldRef;

use super::carry::Carried;
use crate::array::gather::Span;
use crate::column::{ColumnBuilder, PadOptions, ResolvedColumn, Selection};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::overlaps;
use crate::loader::output::{Output, OutputKind};
use crate::memory::{Allocator, Request, scope};
use crate::table::Order;
use crate::table::matrix::Matrix;
use crate::tensor::{CopyPolicy, Options, Tensor};

/// One entry of a batch.
pub(crate) enum BatchValue {
    Tensor(Tensor),
    Arrow(FieldRef, ArrayRef),
}

impl BatchValue {
    pub(in crate::loader) fn bytes(&self) -> usize {
        match self {
            Self::Tensor(tensor) => {
                tensor.shape().iter().product::<usize>() * tensor.dtype().size()
            }
            Self::Arrow(_, array) => array.get_buffer_memory_size(),
        }
    }
}

/// Where some chunks lie. None is empty.
#[derive(Clone)]
pub(in crate::loader) struct Places {
    /// The first row of each chunk, and then the end of the last.
    starts: Vec<usize>,
    /// The first row of each chunk in the source.
    source_rows: Vec<usize>,
}

impl Default for Places {
    fn default() -> Self {
        Self { starts: vec![0], source_rows: Vec::new() }
    }
}

impl Places {
    pub(in crate::loader) fn start(&self) -> usize {
        self.starts[0]
    }

    pub(in crate::loader) fn end(&self) -> usize {
        self.starts[self.source_rows.len()]
    }

    /// Adds a chunk that goes up to `end`, unless it is empty.
    pub(in crate::loader) fn push(&mut self, end: usize, source_row: usize) {
        if end > self.end() {
            self.starts.push(end);
            self.source_rows.push(source_row);
        }
    }

    /// Forgets the chunks that end by `row`, and returns their number.
    pub(in crate::loader) fn drop_before(&mut self, row: usize) -> usize {
        let count = self.starts[1..].partition_point(|&end| end <= row);
        self.starts.drain(..count);
        self.source_rows.drain(..count);
        count
    }

    pub(in crate::loader) fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = Span> {
        overlaps(&self.starts, rows)
    }

    /// The `parts` alone, counted from 0.
    pub(in crate::loader) fn select(&self, parts: &[Span]) -> Self {
        let mut places = Self::default();
        for (chunk, rows) in parts {
            places.push(places.end() + rows.len(), self.source_rows[*chunk] + rows.start);
        }
        places
    }

    /// Where the source has `row`, if it is among these.
    pub(in crate::loader) fn source_row(&self, row: usize) -> Option<usize> {
        let (chunk, rows) = self.parts(row..row + 1).next().filter(|_| row >= self.start())?;
        Some(self.source_rows[chunk] + rows.start)
    }
}

/// Some rows, from which batches can be made.
pub(in crate::loader) struct Opened {
    builders: Vec<OutputBuilder>,
    places: Places,
}

impl Opened {
    /// With `scratch`, the rows are prepared to be read in a random order.
    pub(in crate::loader) fn new(
        mut builders: Vec<OutputBuilder>,
        places: Places,
        scratch: Option<&Arc<dyn Allocator>>,
    ) -> Self {
        if let Some(scratch) = scratch {
            builders.iter_mut().for_each(|builder| builder.join_columns(places.end(), scratch));
        }
        Self { builders, places }
    }

    pub(in crate::loader) fn places(&self) -> &Places {
        &self.places
    }

    /// The length of each row of the output at this position, which is ragged.
    pub(in crate::loader) fn lengths(&self, output: usize) -> Result<Vec<usize>> {
        let (OutputBuilder::Padded(column, ..) | OutputBuilder::Ragged(column)) =
            &self.builders[output]
        else {
            unreachable!("the options have been checked")
        };
        column.lengths()
    }

    /// One value for each of the assembler's names.
    pub(in crate::loader) fn make(
        &self,
        rows: &Selection<'_>,
        options: &Options,
    ) -> Result<Vec<BatchValue>> {
        let mut values = Vec::with_capacity(self.builders.len());
        for builder in &self.builders {
            match builder {
                OutputBuilder::Column(column) => {
                    values.push(BatchValue::Tensor(column.to_tensor(rows.clone(), options)?))
                }
                OutputBuilder::Padded(column, padding, masked) => {
                    let (padded, mask) = column.pad(rows.clone(), padding, *masked, options)?;
                    values.extend([padded].into_iter().chain(mask).map(BatchValue::Tensor));
                }
                OutputBuilder::Ragged(column) => {
                    let (items, offsets, shapes) = column.take_ragged(rows.clone(), options)?;
                    values
                        .extend([items, offsets].into_iter().chain(shapes).map(BatchValue::Tensor));
                }
                OutputBuilder::Matrix(matrix) => {
                    let matrix = matrix.to_tensor(rows.clone(), Order::RowMajor, options)?;
                    values.push(BatchValue::Tensor(matrix))
                }
                OutputBuilder::Arrow(carried) => {
                    let shared = options.copy != CopyPolicy::Always;
                    let (field, array) = carried.take(&self.spans(rows), shared)?;
                    values.push(BatchValue::Arrow(field, array))
                }
                OutputBuilder::RowIndex(dtype) => {
                    values.push(BatchValue::Tensor(self.source_rows(rows, *dtype, options)?))
                }
            }
        }
        Ok(values)
    }

    fn spans(&self, rows: &Selection<'_>) -> Vec<Span> {
        match rows {
            Selection::Range(rows) => self.places.parts(rows.clone()).collect(),
            Selection::Picks(picks) => {
                picks.iter().flat_map(|&row| self.places.parts(row..row + 1).next()).collect()
            }
        }
    }

    fn source_rows(&self, rows: &Selection<'_>, dtype: DType, options: &Options) -> Result<Tensor> {
        let (shape, firsts) = ([rows.len()], &self.places.source_rows);
        let request = Request::new(&shape, DType::I64, Device::Cpu)?;
        let indices = scope::allocate(&request, options.allocator.as_ref(), None)?.fill(|out| {
            for (chunk, rows) in self.spans(rows) {
                out.extend(rows.map(|row| ((firsts[chunk] + row) as i64).to_ne_bytes()));
            }
            Ok::<_, Error>(())
        })?;
        let cast = options.clone().dtype(dtype).copy(CopyPolicy::IfNeeded);
        Tensor::row_major(indices, DType::I64, &shape)?.contiguous_with(&cast)
    }
}

/// One output, ready to be read.
pub(in crate::loader) enum OutputBuilder {
    Column(Box<ResolvedColumn>),
    /// The flag says whether the batch has its mask too.
    Padded(Box<ResolvedColumn>, Box<PadOptions>, bool),
    Ragged(Box<ResolvedColumn>),
    Matrix(Matrix),
    Arrow(Carried),
    RowIndex(DType),
}

/// The largest matrix that is made whole to be shuffled.
const MOST_JOINED: usize = 1 << 30;

impl OutputBuilder {
    /// For an output that is a tensor.
    pub(in crate::loader) fn new(output: &Output, mut columns: Vec<ColumnBuilder>) -> Result<Self> {
        let options = &output.options;
        Ok(match output.kind {
            OutputKind::Padded(_, padding) => Self::Padded(
                ResolvedColumn::for_padding(columns.remove(0), &padding, options)?.into(),
                padding.into(),
                output.mask_name().is_some(),
            ),
            OutputKind::Ragged(_) => {
                Self::Ragged(ResolvedColumn::new(columns.remove(0), options)?.into())
            }
            OutputKind::Matrix(_) => Self::Matrix(Matrix::new(columns, options)?),
            OutputKind::RowIndex => Self::RowIndex(options.dtype.unwrap_or(DType::I64)),
            _ => Self::Column(ResolvedColumn::new(columns.remove(0), options)?.into()),
        })
    }

    /// A scattered row of many columns costs a cache miss for each. Making the whole matrix first
    /// is many times cheaper, where there is room. If that fails, the batches report why in turn.
    fn join_columns(&mut self, rows: usize, scratch: &Arc<dyn Allocator>) {
        let Self::Matrix(matrix) = &*self else { return };
        if matrix.num_columns() < 4 || matrix.row_bytes().saturating_mul(rows) > MOST_JOINED {
            return;
        }
        let join = || {
            let options = &Options::new().allocator(Arc::clone(scratch));
            let whole = matrix.to_tensor(Selection::Range(0..rows), Order::RowMajor, options)?;
            ResolvedColumn::of_matrix(&whole, options)
        };
        if let Ok(column) = scope::with_allocator(None, join) {
            *self = Self::Column(column.into());
        }
    }
}
