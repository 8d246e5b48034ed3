//! Each operation that a GPU runs, from its job to its result or its error.

use std::ops::Range;

use super::describe::{Reading, Yield};
use super::rows::{Chosen, Gathering, Goal};
use super::setup::{Verdict, launch, reading};
use super::{matrix, ragged};
use crate::column::chunk::Chunk;
use crate::column::host;
use crate::column::job::{Content, Form, Job};
use crate::column::reader::{Reader, Selection};
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::cuda::arguments::{Integers, Nulls, Number};
use crate::layout::overlap;
use crate::memory::cuda::Launch;
use crate::memory::{Request, scope};
use crate::tensor::{Options, Tensor};

/// The job's tensor. It has rows.
pub(in crate::column) fn run(job: &Job<'_>, options: &Options) -> Result<Option<Tensor>> {
    let Some(launch) = launch(job.columns, job.device(), options)? else { return Ok(None) };
    let mut launch = launch.with_report(0);
    let (buffer, target) = launch.fill(job.allocate(job.device(), options)?);
    let (size, count) = (job.dtype.size(), job.rows.len());
    let verdict = match (job.form, &job.rows) {
        (Form::Stacked, rows) => {
            let (column, chunks) = (&job.columns[0], job.columns[0].chunks());
            let chosen = match rows {
                Selection::Range(rows) => Chosen::Range(rows.clone()),
                Selection::Picks(picks) => Chosen::Listed(
                    picks.iter().map(|it| (chunks.starts()[it.chunk] + it.row) as u64).collect(),
                ),
            };
            // SAFETY: the launch fills this buffer.
            unsafe {
                stack(
                    launch,
                    column,
                    &reading(column, job.content),
                    chosen,
                    (target, buffer.len()),
                    options,
                )
            }?
        }
        (Form::Matrix { by_columns }, Selection::Range(rows)) => {
            let width: usize = job.columns.iter().map(|column| column.width(0)).sum();
            assert!(
                count * width * size == buffer.len()
                    && job.columns.iter().all(|it| it.dtype() == job.dtype)
            );
            let strides = if by_columns { [size, count * size] } else { [width * size, size] };
            // SAFETY: the launch fills this buffer, which has all elements at these strides.
            unsafe {
                matrix::write(
                    launch,
                    job.columns,
                    rows.clone(),
                    (target, strides.map(usize::cast_signed)),
                    options,
                )
            }?
        }
        (_, Selection::Range(rows)) => {
            // SAFETY: the launch fills this buffer, which is the job's tensor.
            unsafe { ragged::write(launch, job, rows.clone(), target, options) }?
        }
        (_, Selection::Picks(_)) => Verdict::NoKernels,
    };
    is_done(verdict, job, options)?
        .then(|| Tensor::row_major(buffer, job.dtype, &job.shape))
        .transpose()
}

/// Runs a matrix job into `out`, which the caller may write, and tells whether that was possible.
pub(in crate::column) fn write_matrix(
    job: &Job<'_>,
    out: &Tensor,
    options: &Options,
) -> Result<bool> {
    let (Some(launch), Selection::Range(rows)) =
        (launch(job.columns, out.device(), options)?, &job.rows)
    else {
        return Ok(false);
    };
    let (mut launch, size) = (launch.with_report(0), out.dtype.size());
    overlap::check_disjoint(&[(&out.layout, size)], std::convert::identity)?;
    let width: usize = job.columns.iter().map(|column| column.width(0)).sum();
    assert!(
        out.shape() == [rows.len(), width] && job.columns.iter().all(|it| it.dtype() == out.dtype)
    );
    let target = launch.overwrite(&out.buffer) + (out.layout.offset() * size) as u64;
    // An axis of length 1 may have any stride.
    let strides = [0, 1].map(|axis| {
        if out.shape()[axis] > 1 { out.strides()[axis] * size as isize } else { size as isize }
    });
    // SAFETY: the launch overwrites this tensor, which has the matrix's shape and type.
    let verdict =
        unsafe { matrix::write(launch, job.columns, rows.clone(), (target, strides), options) }?;
    is_done(verdict, job, options)
}

/// The rows at `indices`, which are integers on the column's device. There is at least one.
pub(in crate::column) fn take(
    column: &Reader,
    indices: &Tensor,
    options: &Options,
) -> Result<Option<Tensor>> {
    let Some(launch) = launch(std::slice::from_ref(column), indices.device(), options)? else {
        return Ok(None);
    };
    let (mut launch, indices) =
        (launch.with_report(0), indices.contiguous_with(&options.for_step())?);
    let job = Job::new(column, Selection::Range(0..0), Form::Stacked, indices.shape(), 0);
    let (buffer, target) = launch.fill(job.allocate(indices.device(), options)?);
    let integers = Integers {
        address: launch.read(&indices.clone().into_span()),
        number: Number::of(indices.dtype),
    };
    let (chosen, reading) =
        (Chosen::Indices(integers, indices.len()), reading(column, Content::Values));
    // SAFETY: the launch fills this buffer, and reads this many indices.
    match unsafe { stack(launch, column, &reading, chosen, (target, buffer.len()), options) }? {
        Verdict::Done => Tensor::row_major(buffer, job.dtype, &job.shape).map(Some),
        Verdict::NoKernels => Ok(None),
        Verdict::Fault { position, .. } => {
            let picks = column.picks_at(&indices.fetch_element(position, options)?)?;
            let job = Job { rows: Selection::Picks(&picks), ..job };
            is_done(Verdict::Fault { column: 0, position: 0 }, &job, options).map(|_| None)
        }
    }
}

/// One bool for each row, which is false for a null. The column has rows.
pub(in crate::column) fn row_validity(
    column: &Reader,
    options: &Options,
) -> Result<Option<Tensor>> {
    let (device, rows) = (column.chunks().device(), column.chunks().len());
    let Some(launch) = launch(std::slice::from_ref(column), device, options)? else {
        return Ok(None);
    };
    let mut launch = launch.with_report(0);
    let (buffer, target) =
        launch.fill(scope::allocate(&Request::new(&[rows], DType::Bool, device)?, None, None)?);
    let reading = Reading { yields: Yield::RowValidity, ..reading(column, Content::Validity) };
    // SAFETY: the launch fills this buffer.
    match unsafe {
        stack(launch, column, &reading, Chosen::Range(0..rows), (target, rows), options)
    }? {
        Verdict::Done => Tensor::row_major(buffer, DType::Bool, &[rows]).map(Some),
        _ => Ok(None),
    }
}

/// The first of some `rows` that has a fault or a null, or whose values do not follow the row before's.
/// `Ok` has the innermost slots of all rows, if there is none. `None` if the kernels cannot tell.
///
/// `first` finds the slots of the first row on the host, unless that is such a row.
pub(in crate::column) fn locate_rows(
    column: &Reader,
    chunk: &Chunk,
    rows: Range<usize>,
    first: impl FnOnce() -> Result<Option<Range<usize>>>,
    options: &Options,
) -> Result<Option<Result<Range<usize>, usize>>> {
    let Some(launch) = Launch::new(chunk.device(), options.stream.as_ref())? else {
        return Ok(None);
    };
    let (mut launch, width, leaf) = (launch.with_report(0), column.width(0), chunk.rows().leaf());
    let nulls = [if column.masks(0) { Nulls::Masked } else { Nulls::Faulty }, Nulls::Faulty];
    let (reading, chunks) =
        (Reading { nulls, ..reading(column, Content::Validity) }, std::slice::from_ref(chunk));
    let work = (Chosen::Range(rows.clone()), Goal::Check);
    let mut gathering = Gathering::new(&mut launch, (chunks, &reading), work, 0, options)?;
    if !gathering.can_fail {
        // Every level has a fixed size, so nothing is read.
        return Ok(chunk.rows().slots_under_nulls(rows, width).map(Ok));
    }
    let Some(first) = first()? else { return Ok(Some(Err(rows.start))) };
    let (region, bytes) = leaf.locate(first.clone());
    gathering.expect_values((region.ptr().addr() + bytes.start) as u64, bytes.len());
    if gathering.is_too_long {
        return Ok(None);
    }
    // SAFETY: it was made for this launch, and has neither a target nor indices.
    Ok(Some(match unsafe { gathering.run(launch) }? {
        Some(position) => Err(rows.start + position),
        // Rows in different buffers may happen to be adjacent.
        None if (region.len() - bytes.start) / bytes.len() < rows.len() => return Ok(None),
        None => Ok(first.start..first.start + rows.len() * width),
    }))
}

/// # Safety
/// The launch has a report, and fills the `len` bytes at `target`. Any indices lie in a buffer that it reads.
unsafe fn stack(
    mut launch: Launch,
    column: &Reader,
    reading: &Reading,
    chosen: Chosen,
    (target, len): (u64, usize),
    options: &Options,
) -> Result<Verdict> {
    let (count, pitch) = (chosen.len(), reading.width() * reading.size());
    assert_eq!(count * pitch, len);
    let work = (chosen, Goal::Copy(target, pitch.cast_signed()));
    // An index that is no row comes before any other fault, as on the host.
    let gathering =
        Gathering::new(&mut launch, (column.chunks().list(), reading), work, count, options)?;
    if gathering.is_too_long {
        return Ok(Verdict::NoKernels);
    }
    // SAFETY: it was made for this launch, and the target has room for each row.
    let fault = unsafe { gathering.run(launch) }?;
    Ok(fault.map_or(Verdict::Done, |key| Verdict::Fault { column: 0, position: key % count }))
}

/// Turns a fault into the host's error for that row.
fn is_done(verdict: Verdict, job: &Job<'_>, options: &Options) -> Result<bool> {
    let Verdict::Fault { column, position } = verdict else {
        return Ok(matches!(verdict, Verdict::Done));
    };
    let column = &job.columns[column];
    let row = match &job.rows {
        Selection::Range(rows) => rows.start + position,
        Selection::Picks(picks) => {
            column.chunks().starts()[picks[position].chunk] + picks[position].row
        }
    };
    host::check_rows(job, &column.excerpt(row, true, options)?, row..row + 1).map(|()| false)
}
