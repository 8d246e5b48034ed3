//! Finding the first row of a chunk that tells a length, without fetching the rows before it.

use super::describe::{Reading, Yield};
use super::ragged;
use super::rows::{Chosen, Gathering, Target, Workload};
use super::setup::launch_on;
use crate::column::input::{Chunk, Learn};
use crate::error::Result;
use crate::kernel::cuda::arguments::{GpuNulls, GpuRagged};
use crate::kernel::cuda::{JOIN_ROWS, team_shift};
use crate::layout::Axes;
use crate::tensor::Options;

/// Fetches only the rows from which `learn` gets a new length. Mostly that is the first row alone.
pub(crate) fn scan(chunk: &mut Chunk, options: &Options, learn: &mut Learn<'_>) -> Result<()> {
    let mut row = 0;
    while chunk.is_away() {
        let excerpt = chunk.excerpt(row..row + 1, false, options)?;
        let Some((dims, ragged_axes)) = learn(&excerpt, row..row + 1)? else { return Ok(()) };
        match first_telling_row(chunk, dims, ragged_axes, options)? {
            Some(Some(next)) if next > row => row = next,
            Some(None) => return Ok(()),
            _ => chunk.fetch(false, options)?,
        }
    }
    learn(chunk, 0..chunk.len()).map(drop)
}

/// The first row that is faulty or has a list whose length is not known yet, if there is one. The outer
/// `None` means that the kernels cannot tell. `dims` are a row's stored axes, and the ragged ones count as 1.
fn first_telling_row(
    chunk: &Chunk,
    dims: Axes<Option<usize>>,
    ragged_axes: usize,
    options: &Options,
) -> Result<Option<Option<usize>>> {
    let Some(mut launch) = launch_on(chunk.device(), options)? else { return Ok(None) };
    let reading =
        Reading { dims, ragged_axes, nulls: [GpuNulls::Filled; 2], yields: Yield::Validity };
    let (chunks, all) = (std::slice::from_ref(chunk), 0..chunk.len());
    if ragged_axes == 0 {
        let work = (Chosen::Range(all), Target::Check);
        let gathering = Gathering::new(&mut launch, (chunks, &reading), work, 0, options)?;
        // SAFETY: it was made for this launch, and has no target.
        return gathering.map(|it| unsafe { it.run(launch) }).transpose();
    }
    let described = reading.describe(&mut launch, chunks, options)?;
    let (workload, mut job) = (Workload::new(chunks, described.cells), GpuRagged::default());
    if workload.is_too_long {
        return Ok(None);
    }
    (job.rows.team_shift, job.rows.column) = (team_shift(workload.per_row, 64), described.column);
    // SAFETY: the column was described to this launch, and without offsets the kernel only reports.
    Ok(Some(unsafe { ragged::run(launch, JOIN_ROWS, job, chunk.len(), &all) }?.read()?.0))
}
