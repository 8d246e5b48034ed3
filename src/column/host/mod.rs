//! The executor for data that the host can read.

pub(super) mod flat;
mod gather;
pub(super) mod matrix;
mod ragged;
mod rows;
mod values;

use std::ops::Range;

pub(super) use self::ragged::longest;
use self::rows::Pass;
use super::job::{Form, Job};
use super::reader::{Reader, Selection};
use crate::error::Result;
use crate::kernel::{Grid, Out, Scratch};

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

/// The job's first error in some `rows` of one column, if it has any there.
pub(super) fn check_rows(job: &Job<'_>, column: &Reader, rows: Range<usize>) -> Result<()> {
    let (pass, mut scratch) = (Pass::new(column, job.content), Scratch::default());
    let (count, rows) = (rows.len(), Selection::Range(rows));
    match job.form {
        Form::Stacked | Form::Matrix { .. } => pass.check_stacked(&rows, &mut scratch),
        Form::Joined(_) => pass.check_joined(&rows, &mut scratch),
        Form::Padded(padding, room) => {
            let bytes = count * job.shape[1..].iter().product::<usize>() * job.dtype.size();
            scratch.fill(bytes, |out| pass.pad(&rows, padding, room, out)).map(drop)
        }
    }
}
