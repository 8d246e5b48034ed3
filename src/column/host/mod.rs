//! The executor for data that the host can read.

mod gather;
pub(super) mod matrix;
mod ragged;
mod rows;
mod values;

use self::rows::Pass;
use super::job::{Form, Job};
use crate::error::Result;
use crate::kernel::{Grid, Out};

/// Fills `out` with the job's tensor.
pub(super) fn run(job: &Job<'_>, out: &mut Out<'_>) -> Result<()> {
    let pass = || Pass::new(&job.columns[0], job.content);
    match job.form {
        Form::Stacked => pass().stack(&job.rows, out),
        Form::Joined(items) => pass().join(items, out),
        Form::Padded(padding, room) => pass().pad(&job.rows, padding, room, out),
        Form::Matrix { by_columns } => {
            let shape = [job.rows.len(), job.shape[usize::from(!by_columns)]];
            Grid::append_to(out, shape, by_columns, job.dtype.size(), |grid| {
                matrix::write(job, grid)
            })
        }
    }
}
