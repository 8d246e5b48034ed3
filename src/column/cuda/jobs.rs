//! Each operation that a GPU runs, from its job to its result or its error.

use std::ops::Range;

use super::describe::{Reading, Yield};
use super::rows::{Chosen, Gathering, Target};
use super::setup::{Verdict, launch, launch_on, reading};
use super::{matrix, ragged, typed};
use crate::column::host;
use crate::column::input::{Chunk, ResolvedColumn, Selection};
use crate::column::job::{Arrangement, Content, Job};
use crate::error::Result;
use crate::kernel::cuda::arguments::GpuNulls;
use crate::layout::overlap;
use crate::tensor::{Options, Tensor};

/// The tensor of a job that has at least one row.
pub(crate) fn run(job: &Job<'_>, options: &Options) -> Result<Option<Tensor>> {
    let typed = match (job.arrangement, &job.rows) {
        (Arrangement::Stacked, Selection::Picks(_)) => typed::take(job, None, options)?,
        _ => typed::run(job, options)?,
    };
    if typed.is_some() {
        return Ok(typed);
    }
    if let (Arrangement::Stacked, [column]) = (job.arrangement, job.columns) {
        let chosen = match &job.rows {
            Selection::Range(rows) => Chosen::Range(rows.clone()),
            Selection::Picks(picks) => Chosen::Listed(picks.iter().map(|&it| it as u64).collect()),
        };
        let (verdict, tensor) = stack(job, &reading(column, job.content), chosen, options)?;
        return Ok(if is_done(verdict, job, options)? { tensor } else { None });
    }
    let job = &Job { columns: &matrix::for_kernels(job, job.device(), options), ..job.clone() };
    let Some(mut launch) = launch(job.columns, job.device(), options)? else { return Ok(None) };
    let (buffer, target) = launch.fill(job.allocate(job.device(), options)?);
    let (size, count) = (job.dtype.size(), job.rows.len());
    let verdict = match (job.arrangement, &job.rows) {
        (Arrangement::Matrix { by_columns }, Selection::Range(rows)) => {
            let width: usize = job.columns.iter().map(|column| column.width(0)).sum();
            assert!(
                count * width * size == buffer.len()
                    && job.columns.iter().all(|it| it.dtype() == job.dtype)
            );
            let strides = if by_columns { [size, count * size] } else { [width * size, size] };
            let target = (target, strides.map(usize::cast_signed));
            // SAFETY: the launch fills this buffer, which has all elements at these strides.
            unsafe { matrix::write(launch, job.columns, rows.clone(), target, options) }?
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
pub(crate) fn write_matrix(job: &Job<'_>, out: &Tensor, options: &Options) -> Result<bool> {
    let job = &Job { columns: &matrix::for_kernels(job, out.device(), options), ..job.clone() };
    let (Some(mut launch), Selection::Range(rows), true) =
        (launch(job.columns, out.device(), options)?, &job.rows, out.buffer.suits_kernels())
    else {
        return Ok(false);
    };
    let size = out.dtype.size();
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
pub(crate) fn take(
    column: &ResolvedColumn,
    indices: &Tensor,
    options: &Options,
) -> Result<Option<Tensor>> {
    let job = Job::new(column, Selection::Range(0..0), Arrangement::Stacked, indices.shape(), 0);
    if let Some(rows) = typed::take(&job, Some(indices), options)? {
        return Ok(Some(rows));
    }
    let (verdict, tensor) =
        stack(&job, &reading(column, Content::Values), Chosen::Indices(indices), options)?;
    let Verdict::Fault { position, .. } = verdict else { return Ok(tensor) };
    let picks = column.picks_at(&indices.fetch_element(position, options)?)?;
    let job = Job { rows: Selection::Picks(&picks), ..job };
    is_done(Verdict::Fault { column: 0, position: 0 }, &job, options).map(|_| None)
}

/// One bool for each row, which is false for a null. The column has rows.
pub(crate) fn row_validity(column: &ResolvedColumn, options: &Options) -> Result<Option<Tensor>> {
    let (rows, axes) = (column.input().len(), column.dims().len());
    let job = Job::new(column, column.all(), Arrangement::Stacked, &[rows], axes).validity();
    let reading = Reading { yields: Yield::RowValidity, ..reading(column, Content::Validity) };
    Ok(stack(&job, &reading, Chosen::Range(0..rows), &options.for_step())?.1)
}

/// Checks whether `rows` can be a view. `Ok` has their value slots, and `Err` the first row that has a
/// fault or a null, or whose values do not follow the row before's. `None` if the kernels cannot tell.
///
/// `first` finds the first row's value slots on the host, or `None` if that row cannot be a view.
pub(crate) fn locate_rows(
    column: &ResolvedColumn,
    chunk: &Chunk,
    rows: Range<usize>,
    first: impl FnOnce() -> Result<Option<Range<usize>>>,
    options: &Options,
) -> Result<Option<Result<Range<usize>, usize>>> {
    let Some(mut launch) = launch_on(chunk.device(), options)? else { return Ok(None) };
    let (width, leaf) = (column.width(0), chunk.rows().leaf());
    let nulls =
        [if column.masks(0) { GpuNulls::Masked } else { GpuNulls::Faulty }, GpuNulls::Faulty];
    let (reading, chunks) =
        (Reading { nulls, ..reading(column, Content::Validity) }, std::slice::from_ref(chunk));
    let work = (Chosen::Range(rows.clone()), Target::Check);
    let Some(mut gathering) = Gathering::new(&mut launch, (chunks, &reading), work, 0, options)?
    else {
        return Ok(None);
    };
    if !gathering.can_fail {
        // Every level has a fixed size, so nothing is read.
        return Ok(chunk.rows().slots_under_nulls(rows, width).map(Ok));
    }
    let Some(first) = first()? else { return Ok(Some(Err(rows.start))) };
    let (region, bytes) = leaf.locate(first.clone());
    gathering.expect_values((region.ptr().addr() + bytes.start) as u64, bytes.len());
    // SAFETY: it was made for this launch, and has neither a target nor indices.
    Ok(Some(match unsafe { gathering.run(launch) }? {
        Some(position) => Err(rows.start + position),
        // Rows in different buffers may happen to be adjacent.
        None if (region.len() - bytes.start) / bytes.len() < rows.len() => return Ok(None),
        None => Ok(first.start..first.start + rows.len() * width),
    }))
}

/// Copies the `chosen` rows of the job's one column. There is a tensor only with [`Verdict::Done`].
fn stack(
    job: &Job<'_>,
    reading: &Reading,
    chosen: Chosen<'_>,
    options: &Options,
) -> Result<(Verdict, Option<Tensor>)> {
    let Some(mut launch) = launch(job.columns, job.device(), options)? else {
        return Ok((Verdict::NoKernels, None));
    };
    let (buffer, target) = launch.fill(job.allocate(job.device(), options)?);
    let (count, pitch) = (chosen.len(), reading.width() * reading.size());
    assert_eq!(count * pitch, buffer.len());
    let (chunks, work) =
        (job.columns[0].input().chunks(), (chosen, Target::Copy(target, pitch.cast_signed())));
    // An index that is no row comes before any other fault, as on the host.
    let Some(gathering) = Gathering::new(&mut launch, (chunks, reading), work, count, options)?
    else {
        return Ok((Verdict::NoKernels, None));
    };
    // SAFETY: it was made for this launch, which fills the target, and that has room for each row.
    Ok(match unsafe { gathering.run(launch) }? {
        Some(key) => (Verdict::Fault { column: 0, position: key % count }, None),
        None => (Verdict::Done, Some(Tensor::row_major(buffer, job.dtype, &job.shape)?)),
    })
}

/// Whether the kernels made the result. A fault becomes the error that the host gives for that row.
fn is_done(verdict: Verdict, job: &Job<'_>, options: &Options) -> Result<bool> {
    let Verdict::Fault { column, position } = verdict else {
        return Ok(matches!(verdict, Verdict::Done));
    };
    let column = &job.columns[column];
    let row = match &job.rows {
        Selection::Range(rows) => rows.start + position,
        Selection::Picks(picks) => picks[position],
    };
    host::check_row(job, &column.excerpt(row, true, options)?, row).map(|()| false)
}
