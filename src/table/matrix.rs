//! Columns side by side as one matrix.

use super::promote::common_dtype;
use crate::array::Region;
use crate::column::{ColumnBuilder, Job, ResolvedColumn, Selection};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::checked_size;
use crate::tensor::{Options, Tensor};

/// Which of a matrix's axes has adjacent elements.
///
/// ```
/// use arrow_device::{ArrowOptions, Options, Order, Table, Tensor};
///
/// let batch = Tensor::from_vec(vec![0_f32; 6], &[3, 2])?.into_record_batch(["a", "b"], &ArrowOptions::new())?;
/// let for_lapack = Table::from(batch).to_matrix(Order::ColumnMajor, &Options::new())?;
/// assert_eq!((for_lapack.shape(), for_lapack.strides()), (&[3, 2][..], &[1, 3][..]));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// Each row is contiguous, as in C.
    #[default]
    RowMajor,
    /// Each column is contiguous, as in Fortran.
    ColumnMajor,
}

/// Columns that are ready to be read into a matrix.
pub(crate) struct Matrix {
    columns: Vec<ResolvedColumn>,
    dtype: DType,
    width: usize,
}

impl Matrix {
    pub(crate) fn new(inputs: Vec<ColumnBuilder>, options: &Options) -> Result<Self> {
        let typed = inputs.iter().filter(|it| it.row_type().has_dtype());
        let typed = typed.map(|it| (it.field().name().as_str(), it.row_type().dtype()));
        let dtype = options.dtype.map_or_else(|| common_dtype(typed), Ok)?;
        let (mut columns, mut width) = (Vec::with_capacity(inputs.len()), 0_usize);
        for input in inputs {
            let column = ResolvedColumn::with_dtype(input, dtype, options)?;
            width = checked_size(width.checked_add(column.width(0)))?;
            columns.push(column);
        }
        Ok(Self { columns, dtype, width })
    }

    pub(crate) fn num_columns(&self) -> usize {
        self.columns.len()
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.width.saturating_mul(self.dtype.size())
    }

    pub(crate) fn to_tensor(
        &self,
        rows: Selection<'_>,
        order: Order,
        options: &Options,
    ) -> Result<Tensor> {
        let by_columns = order == Order::ColumnMajor;
        let tensor =
            Job::matrix(&self.columns, rows, self.width, self.dtype, by_columns).run(options)?;
        if by_columns { tensor.permute(&[1, 0]) } else { Ok(tensor) }
    }

    /// Checks that `out` has the shape of this many rows, and that writing it changes no buffer that
    /// is read: no values, offsets, keys or bitmap.
    pub(super) fn check_output(&self, rows: usize, out: &Tensor) -> Result<()> {
        if out.shape() != [rows, self.width] {
            return Err(Error::WrongShape {
                expected: vec![rows, self.width],
                found: out.shape().to_vec(),
            });
        }
        let span = out.clone().into_span();
        let (start, end) = (span.ptr().addr(), span.ptr().addr() + span.len());
        let mut overlaps = |region: &Region| {
            !region.device().is_opaque()
                && region.ptr().addr().max(start) < (region.ptr().addr() + region.len()).min(end)
        };
        let mut inputs = self.columns.iter().map(ResolvedColumn::input);
        match inputs.find(|input| input.any_buffer(&mut overlaps)) {
            Some(input) => Err(Error::invalid(format!(
                "the output shares memory with column {:?}; give it its own",
                input.field().name()
            ))),
            None => Ok(()),
        }
    }

    /// The job that writes the first `rows` to an output that has passed [`check_output`](Self::check_output).
    pub(crate) fn job(&self, rows: usize) -> Job<'_> {
        Job::matrix(&self.columns, Selection::Range(0..rows), self.width, self.dtype, false)
    }
}
