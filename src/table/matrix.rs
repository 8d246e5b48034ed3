//! Columns side by side as one matrix.

use super::promote::common_dtype;
use crate::array::Region;
use crate::column::{Chunks, Job, Reader, Selection};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::Grid;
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
    columns: Vec<Reader>,
    dtype: DType,
    width: usize,
}

impl Matrix {
    pub(crate) fn new(chunks: Vec<Chunks>, options: &Options) -> Result<Self> {
        let typed = chunks.iter().filter(|it| it.row_type().has_dtype());
        let typed = typed.map(|it| (it.field().name().as_str(), it.row_type().dtype()));
        let dtype = options.dtype.map_or_else(|| common_dtype(typed), Ok)?;
        let (mut columns, mut width) = (Vec::with_capacity(chunks.len()), 0_usize);
        for chunks in chunks {
            let column = Reader::with_dtype(chunks, dtype, options)?;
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
            region.ptr().addr().max(start) < (region.ptr().addr() + region.len()).min(end)
        };
        match self
            .columns
            .iter()
            .map(Reader::chunks)
            .find(|chunks| chunks.any_buffer(&mut overlaps))
        {
            Some(chunks) => Err(Error::invalid(format!(
                "the output shares memory with column {:?}; give it its own",
                chunks.field().name()
            ))),
            None => Ok(()),
        }
    }

    /// Like [`write`](Self::write), to a tensor on a GPU that the caller may write.
    pub(crate) fn write_to_gpu(&self, rows: usize, out: &Tensor, options: &Options) -> Result<()> {
        let rows = Selection::Range(0..rows);
        Job::matrix(&self.columns, rows, self.width, self.dtype, false).run_into_gpu(out, options)
    }

    /// Writes the first `rows` to a grid that has passed [`check_output`](Self::check_output).
    pub(crate) fn write(&self, rows: usize, grid: &mut Grid<'_>, options: &Options) -> Result<()> {
        let rows = Selection::Range(0..rows);
        Job::matrix(&self.columns, rows, self.width, self.dtype, false).run_into(grid, options)
    }
}
