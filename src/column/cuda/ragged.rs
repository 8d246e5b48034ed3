//! Ragged rows on a GPU: measuring them, laying them end to end, and padding them.

use std::ops::Range;

use super::describe::{Reading, Yield};
use super::rows::Workload;
use super::setup::{self, Verdict, reading};
use crate::column::host;
use crate::column::input::{ResolvedColumn, Selection};
use crate::column::job::{Arrangement, Content, Job};
use crate::column::padding::{PadOptions, Side};
use crate::error::Result;
use crate::kernel::cuda::arguments::{GpuCut, GpuNulls, GpuRagged, GpuRaggedAxis, GpuRows};
use crate::kernel::cuda::{JOIN_ROWS, Kernel, MEASURE_ROWS, PAD_LISTS, PAD_TENSORS, team_shift};
use crate::layout::{Axes, Layout};
use crate::memory::cuda::{Launch, Report};
use crate::tensor::Options;

/// The greatest length that each ragged axis has in `rows`. `None` if the kernels cannot tell.
pub(crate) fn longest(
    column: &ResolvedColumn,
    rows: Range<usize>,
    padding: &PadOptions,
    options: &Options,
) -> Result<Option<Axes<usize>>> {
    let (input, rank) = (column.input(), column.input().ragged_axes());
    let Some(launch) = setup::launch(std::slice::from_ref(column), input.device(), options)? else {
        return Ok(None);
    };
    let mut launch = launch.with_counts(rank);
    let described =
        reading(column, Content::Validity).describe(&mut launch, input.chunks(), options)?;
    let mut job = with_axes(&mut launch, column, padding, &vec![usize::MAX; rank], &vec![0; rank]);
    job.rows.column = described.column;
    // SAFETY: the column was described to this launch, whose report has a count for each axis.
    let (fault, stored) = unsafe { run(launch, MEASURE_ROWS, job, input.len(), &rows) }?.read()?;
    if let Some(row) = fault.map(|position| rows.start + position) {
        let (column, rows) = (column.excerpt(row, false, options)?, Selection::Range(row..row + 1));
        return host::longest(&column, &rows, padding).map(|_| None);
    }
    Ok(Some((0..rank).map(|axis| stored[input.row_type().stored_axis(axis)]).collect()))
}

/// # Safety
/// The launch has a report, and fills the job's tensor at `target`.
pub(super) unsafe fn write(
    mut launch: Launch,
    job: &Job<'_>,
    rows: Range<usize>,
    target: u64,
    options: &Options,
) -> Result<Verdict> {
    let (column, chunks) = (&job.columns[0], job.columns[0].input().chunks());
    let mut reading: Reading = reading(column, job.content);
    let marks_items = reading.yields == Yield::Validity && reading.width() != 1;
    if marks_items && reading.width() > 0 {
        reading.nulls[1] = GpuNulls::Faulty;
    }
    let described = reading.describe(&mut launch, chunks, options)?;
    let workload = Workload::new(chunks, described.cells);
    // These kernels also visit cells that they do not write, and cells without bytes can be any number.
    let cuts_tensors = matches!(job.arrangement, Arrangement::Padded(_, room) if room.len() > 1);
    if (reading.width() == 0 || cuts_tensors) && workload.is_too_long {
        return Ok(Verdict::NoKernels);
    }
    let (elements, width) =
        (job.shape.iter().product::<usize>(), if marks_items { 1 } else { reading.width() });
    let (kernel, mut ragged) = match job.arrangement {
        Arrangement::Padded(padding, room) => {
            let strides = Layout::row_major(room)?;
            let ragged = with_axes(&mut launch, column, padding, room, strides.strides());
            (
                if room.len() == 1 { PAD_LISTS } else { PAD_TENSORS },
                GpuRagged { cells: strides.len() as u64, ..ragged },
            )
        }
        Arrangement::Joined(items) => {
            assert!(
                items.offsets.is_sorted()
                    && items.offsets[0] == 0
                    && items.offsets.len() == rows.len() + 1
            );
            (JOIN_ROWS, GpuRagged { offsets: launch.push(&items.offsets), ..Default::default() })
        }
        _ => unreachable!("its rows are not ragged"),
    };
    let outer = if let Arrangement::Joined(items) = job.arrangement {
        items.len()
    } else {
        rows.len() * ragged.cells as usize
    };
    assert_eq!(outer * width, elements);
    let per_row = elements.div_ceil(rows.len());
    let work = match job.arrangement {
        // Enough threads for the longest row, unless the many short ones would leave too many idle.
        Arrangement::Joined(items) if width > 0 => {
            let longest =
                items.offsets.windows(2).map(|it| it[1] - it[0]).max().unwrap_or(0) as usize;
            (longest * width).min(per_row.max((1 << 30) / rows.len()))
        }
        Arrangement::Padded(_, [_]) if width > 0 => per_row,
        // These read more than they write.
        _ => per_row.max(workload.per_row),
    };
    (ragged.width, ragged.marks_items) = (width as u64, marks_items.into());
    ragged.rows = GpuRows {
        target,
        pitch: (per_row * reading.size()) as u64,
        team_shift: team_shift(work, described.share.min(8)),
        column: described.column,
        ..Default::default()
    };
    // SAFETY: the column was described to this launch. The kernels write a row only in its room, or among
    // its items, and those make up the job's tensor.
    let report = unsafe { run(launch, kernel, ragged, column.input().len(), &rows) }?;
    // The values come first, and have shown any fault that their mask could.
    let fault = if job.content == Content::Values { report.read()?.0 } else { None };
    Ok(fault.map_or(Verdict::Done, |position| Verdict::Fault { column: 0, position }))
}

/// `room` and `strides` are in the order of the result's axes.
fn with_axes(
    launch: &mut Launch,
    column: &ResolvedColumn,
    padding: &PadOptions,
    room: &[usize],
    strides: &[isize],
) -> GpuRagged {
    let mut axes = vec![GpuRaggedAxis::default(); room.len()];
    for (axis, (&room, &stride)) in room.iter().zip(strides).enumerate() {
        let (room, limit) = (room as u64, padding.limit(axis).unwrap_or(room).min(room) as u64);
        axes[column.input().row_type().stored_axis(axis)] =
            GpuRaggedAxis { room, limit, stride: stride as u64 };
    }
    let cut = match padding.truncate {
        None => GpuCut::None,
        Some(Side::Left) => GpuCut::Left,
        Some(Side::Right) => GpuCut::Right,
    };
    let pads_left = (padding.side == Side::Left).into();
    GpuRagged {
        axes: launch.push(&axes),
        rank: axes.len() as u64,
        cut: cut as u64,
        pads_left,
        ..Default::default()
    }
}

/// # Safety
/// The job has a column of `len` rows that was described to the launch, and what the kernel writes is in the
/// launch's report or in a buffer that it fills.
pub(super) unsafe fn run(
    launch: Launch,
    kernel: Kernel<GpuRagged>,
    job: GpuRagged,
    len: usize,
    rows: &Range<usize>,
) -> Result<Report> {
    assert!(rows.end <= len);
    launch.run(|queue| {
        let (first, count) = (rows.start as u64, rows.len() as u64);
        let rows = GpuRows { table: queue.table, report: queue.table, first, count, ..job.rows };
        // SAFETY: the column has these rows, and the caller vouches for the rest.
        unsafe {
            queue.push(kernel, u128::from(count) << rows.team_shift, &GpuRagged { rows, ..job })
        }
    })
}
