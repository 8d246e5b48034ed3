//! Columns side by side on a GPU.

use std::borrow::Cow;
use std::ops::Range;

use super::rows::{Chosen, Gathering, Target};
use super::setup::{Verdict, reading};
use crate::column::host;
use crate::column::input::ResolvedColumn;
use crate::column::job::{Arrangement, Content, Job};
use crate::device::Device;
use crate::error::Result;
use crate::kernel::cuda::arguments::{GpuLine, GpuMatrix};
use crate::kernel::cuda::{JOIN_COLUMNS, LINE_BYTES, LINES, THREADS};
use crate::layout::Layout;
use crate::memory::cuda::Launch;
use crate::tensor::Options;

/// A column of this many elements in a row is read row by row. Narrower ones go through tiles.
const WIDE: usize = 32;

/// Each line takes 24 bytes of the table, so the host makes a matrix that would need more.
const MOST_LINES: usize = 1 << 22;

/// A job's columns, ready for the kernels. The host converts those of a matrix that the kernels cannot
/// read. If that fails they stay as they are, so that the host reports the matrix's first error.
pub(super) fn for_kernels<'a>(
    job: &Job<'a>,
    device: Device,
    options: &Options,
) -> Cow<'a, [ResolvedColumn]> {
    let is_matrix = matches!(job.arrangement, Arrangement::Matrix { .. });
    if !is_matrix || job.columns.iter().all(ResolvedColumn::suits_kernels) {
        return job.columns.into();
    }
    let step = options.for_step();
    let convert = |column: &ResolvedColumn| {
        if column.suits_kernels() {
            return Ok(column.clone());
        }
        let rows = column.input().len();
        let alone = Job::new(column, column.all(), Arrangement::Stacked, &[rows], 0);
        let values = host::to_tensor(&alone, &step)?;
        let values =
            column.input().row_type().arrange(values, 1, 0)?.to_device_with(device, &step)?;
        ResolvedColumn::of_matrix(&values.reshape(&[rows, column.width(0)])?, &step)
    };
    let converted: Result<Vec<_>> = job.columns.iter().map(convert).collect();
    converted.map_or(job.columns.into(), Cow::Owned)
}

/// # Safety
/// The launch has a report, and writes a matrix of these `rows` and of all columns' elements, which are
/// all of one type. Its first element is at `target`, and its strides are `pitch` and `step` bytes.
pub(super) unsafe fn write(
    mut launch: Launch,
    columns: &[ResolvedColumn],
    rows: Range<usize>,
    (target, [pitch, step]): (u64, [isize; 2]),
    options: &Options,
) -> Result<Verdict> {
    let size = columns.first().map_or(1, |column| column.dtype().size());
    let (mut wide, mut lines, mut can_fail, mut left) = (Vec::new(), Vec::new(), false, 0);
    for (index, column) in columns.iter().enumerate() {
        assert!(rows.end <= column.input().len() && column.dtype().size() == size);
        let (width, key, chunks) = (column.width(0), index * rows.len(), column.input().chunks());
        let place =
            |element: usize| target.wrapping_add_signed(((left + element) as isize * step) as i64);
        let (reading, permutation) =
            (reading(column, Content::Values), column.input().row_type().permutation());
        if width == 0 || (width >= WIDE && step == size as isize && permutation.is_none()) {
            let to = if width == 0 { Target::Check } else { Target::Copy(place(0), pitch) };
            let work = (Chosen::Range(rows.clone()), to);
            let Some(gathering) =
                Gathering::new(&mut launch, (chunks, &reading), work, key, options)?
            else {
                return Ok(Verdict::NoKernels);
            };
            can_fail |= gathering.can_fail;
            wide.push(gathering);
        } else if lines.len() + width > MOST_LINES {
            return Ok(Verdict::NoKernels);
        } else {
            let mut described = reading.describe(&mut launch, chunks, options)?;
            (described.column.key, can_fail) = (key as u64, can_fail || described.can_fail);
            let (offset, stored) =
                (launch.push(&[described.column]), Layout::row_major(column.dims())?);
            let cells = permutation.map_or(Ok(stored.clone()), |axes| stored.permute(axes))?;
            lines.extend((0..width).map(|it| GpuLine {
                column: offset,
                cell: cell(&cells, it),
                target: place(it),
            }));
        }
        left += width;
    }
    let job = GpuMatrix {
        first: rows.start as u64,
        count: rows.len() as u64,
        lines: launch.push(&lines),
        line_count: lines.len() as u64,
        size: size as u64,
        pitch: pitch as u64,
        by_columns: (pitch.unsigned_abs() < step.unsigned_abs()).into(),
        ..Default::default()
    };
    let tiles =
        rows.len().div_ceil(LINE_BYTES / size) as u128 * lines.len().div_ceil(LINES) as u128;
    // SAFETY: each column was described to this launch, and has these rows and each line's cell. Each wide
    // column and each line has places of its own in the matrix.
    let report = launch.run(|queue| unsafe {
        wide.iter().try_for_each(|gathering| gathering.push(queue))?;
        queue.push(
            JOIN_COLUMNS,
            tiles * THREADS as u128,
            &GpuMatrix { table: queue.table, report: queue.table, ..job },
        )
    })?;
    let fault = if can_fail { report.read()?.0 } else { None };
    Ok(fault.map_or(Verdict::Done, |key| Verdict::Fault {
        column: key / rows.len(),
        position: key % rows.len(),
    }))
}

/// Where a row stores the element that has this position in the result.
fn cell(row: &Layout, position: usize) -> u64 {
    let add = |(rest, cell), (extent, stride): (usize, isize)| {
        (rest / extent, cell + rest % extent * stride as usize)
    };
    row.axes().rev().fold((position, 0), add).1 as u64
}
