//! The executor for the host: it copies a job's rows with the loops in `kernel/`.

mod encoded;
mod gather;
mod lists;
mod matrix;
mod ragged;
mod rows;
mod tile;
mod values;

pub(super) use self::matrix::write_plain;
pub(super) use self::ragged::longest;
use self::rows::Pass;
use super::job::{Arrangement, Content, Job};
use crate::device::Device;
use crate::error::Result;
use crate::kernel::{Grid, Out};
use crate::tensor::{Options, Tensor};

/// The job's tensor, on the host.
pub(super) fn to_tensor(job: &Job<'_>, options: &Options) -> Result<Tensor> {
    with_fetched(job, options, |job| {
        let block = job.allocate(Device::Cpu, options)?;
        Tensor::row_major(block.fill(|out| write(job, out))?, job.dtype, &job.shape)
    })
}

/// Runs a matrix job into memory that the caller has.
pub(super) fn write_matrix(job: &Job<'_>, grid: &mut Grid<'_>, options: &Options) -> Result<()> {
    with_fetched(job, options, |job| matrix::write(job, grid))
}

/// Calls `run` once the host can read the job's columns, which takes a download if they are on a device.
fn with_fetched<T>(
    job: &Job<'_>,
    options: &Options,
    run: impl FnOnce(&Job<'_>) -> Result<T>,
) -> Result<T> {
    if job.device() == Device::Cpu {
        return run(job);
    }
    let columns = job.columns.iter().map(|it| it.fetched(job.content == Content::Values, options));
    run(&Job { columns: &columns.collect::<Result<Vec<_>>>()?, ..job.clone() })
}

/// Fills `out` with the job's tensor.
fn write(job: &Job<'_>, out: &mut Out<'_>) -> Result<()> {
    let pass = || Pass::new(&job.columns[0], job.content);
    match job.arrangement {
        Arrangement::Stacked => pass().stack(&job.rows, out),
        Arrangement::Joined(items) => pass().join(&job.rows, items, out),
        Arrangement::Padded(padding, room) => pass().pad(&job.rows, padding, room, out),
        Arrangement::Matrix { by_columns } => {
            let shape = [job.rows.len(), job.shape[usize::from(!by_columns)]];
            Grid::append_to(out, shape, by_columns, job.dtype.size(), |grid| {
                matrix::write(job, grid)
            })
        }
    }
}

/// The job's error in one row of a column, for a kernel that has found that row faulty.
#[cfg(feature = "cuda")]
pub(super) fn check_row(
    job: &Job<'_>,
    column: &super::input::ResolvedColumn,
    row: usize,
) -> Result<()> {
    let (pass, mut scratch) = (Pass::new(column, job.content), crate::kernel::Scratch::default());
    let rows = super::input::Selection::Range(row..row + 1);
    match job.arrangement {
        Arrangement::Stacked | Arrangement::Matrix { .. } => {
            pass.check_stacked(&rows, &mut scratch)
        }
        Arrangement::Joined(_) => pass.check_joined(&rows, &mut scratch),
        Arrangement::Padded(padding, room) => {
            let bytes = job.shape[1..].iter().product::<usize>() * job.dtype.size();
            scratch.fill(bytes, |out| pass.pad(&rows, padding, room, out)).map(drop)
        }
    }
}
