//! Chosen rows of a column, in any order.

use crate::column::input::{ColumnBuilder, ResolvedColumn, Selection};
use crate::column::job::{Arrangement, Job};
use crate::error::{Error, Result};
use crate::tensor::{Options, Tensor};

impl ColumnBuilder {
    /// The rows at a tensor of indices, which stays on its GPU if the column is there too.
    pub(crate) fn take_at(self, indices: &Tensor, options: &Options) -> Result<Tensor> {
        if !indices.dtype().is_integer() {
            let reason = format!("indices have to be integers, not {}", indices.dtype());
            return Err(Error::invalid(reason));
        }
        let column = ResolvedColumn::new(self, options)?;
        #[cfg(feature = "cuda")]
        if indices.device() == column.input().device()
            && !indices.is_empty()
            && indices.buffer.suits_kernels()
            && options.copy != crate::CopyPolicy::Never
            && let Some(rows) = crate::column::cuda::take(&column, indices, options)?
        {
            return column.input().row_type().arrange(rows, indices.rank(), 0);
        }
        column.take(&column.picks_at(indices)?, indices.shape(), options)
    }
}

impl ResolvedColumn {
    /// The `picks` as a tensor whose first axes have the `shape` of their indices.
    pub(crate) fn take(
        &self,
        picks: &[usize],
        shape: &[usize],
        options: &Options,
    ) -> Result<Tensor> {
        let job = Job::new(self, Selection::Picks(picks), Arrangement::Stacked, shape, 0);
        self.input().row_type().arrange(job.run(options)?, shape.len(), 0)
    }
}
