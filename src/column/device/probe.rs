//! Finding the first row of a chunk that tells a length, without fetching the rows before it.

use super::describe::{Reading, Yield};
use super::rows::{Chosen, Gathering, Goal, Workload};
use crate::column::chunk::Chunk;
use crate::error::Result;
use crate::kernel::cuda::arguments::{Nulls, Ragged, Rows};
use crate::kernel::cuda::{JOIN_ROWS, team_shift};
use crate::memory::cuda::Launch;
use crate::tensor::Options;

pub(in crate::column) enum Probed {
    /// It has a list whose length is not known yet, or is faulty.
    Row(usize),
    NoRow,
    NoKernels,
}

/// `dims` are a row's stored axes, of which the first `ragged_axes` count as 1.
pub(in crate::column) fn first_telling_row(
    chunk: &Chunk,
    dims: &[Option<usize>],
    ragged_axes: usize,
    options: &Options,
) -> Result<Probed> {
    let Some(launch) = Launch::new(chunk.device(), options.stream.as_ref())? else {
        return Ok(Probed::NoKernels);
    };
    let (mut launch, chunks) = (launch.with_report(0), std::slice::from_ref(chunk));
    let reading = Reading {
        dims: dims.into(),
        ragged_axes,
        nulls: [Nulls::Filled; 2],
        yields: Yield::Validity,
    };
    let fault = if ragged_axes == 0 {
        let work = (Chosen::Range(0..chunk.len()), Goal::Check);
        let gathering = Gathering::new(&mut launch, (chunks, &reading), work, 0, options)?;
        if gathering.is_too_long {
            return Ok(Probed::NoKernels);
        }
        // SAFETY: it was made for this launch, and has neither a target nor indices.
        unsafe { gathering.run(launch) }?
    } else {
        let described = reading.describe(&mut launch, chunks, options)?;
        let workload = Workload::new(chunks, described.cells);
        if workload.is_too_long {
            return Ok(Probed::NoKernels);
        }
        let rows = Rows {
            team_shift: team_shift(workload.per_row, 64),
            count: chunk.len() as u64,
            column: described.column,
            ..Default::default()
        };
        // SAFETY: these are the described column's own rows, and without offsets the kernel only reports.
        let report = launch.run(|queue| unsafe {
            let rows = Rows { table: queue.table, report: queue.table, ..rows };
            queue.push(
                JOIN_ROWS,
                u128::from(rows.count) << rows.team_shift,
                &Ragged { rows, ..Default::default() },
            )
        })?;
        report.read()?.0
    };
    Ok(fault.map_or(Probed::NoRow, Probed::Row))
}
