//! The jobs that typed kernels do: numbers stacked or side by side, chosen rows, and padded lists.
//!
//! A function returns `None` for any other job, and after a fault, which the general kernels then find.

use std::ops::Range;

use super::setup::reading;
use crate::column::input::{ResolvedColumn, Selection};
use crate::column::job::{Arrangement, Content, Job};
use crate::column::padding::Side;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::cuda::Family;
use crate::kernel::cuda::arguments::{
    GpuCast, GpuChunk, GpuKind, GpuLevel, GpuLinkKind, GpuNulls, GpuNumber, GpuPadJob, GpuSource,
    GpuTakeJob,
};
use crate::kernel::cuda::typed::{self, Call, GpuType, small};
use crate::memory::cuda::Launch;
use crate::tensor::{CopyPolicy, Options, Tensor};

/// Each chunk takes a launch, which costs about as much as copying this many elements.
const FEWEST_OF_A_LAUNCH: usize = 1 << 18;

/// A launch, if the job is for values that all lie on its device, and has some.
fn launch(family: Family, job: &Job<'_>, options: &Options) -> Result<Option<Launch>> {
    let device = job.device();
    let suits = |it: &ResolvedColumn| {
        it.suits_kernels() && it.input().chunks().iter().all(|it| it.device() == device)
    };
    if job.content != Content::Values || job.shape.contains(&0) || !job.columns.iter().all(suits) {
        return Ok(None);
    }
    Launch::new(family, device, options.stream.as_ref())
}

/// Rows of adjacent numbers, of which only single ones can be null.
struct Numbers {
    /// Its values and bitmaps start at the first of these rows.
    chunk: GpuChunk,
    can_fail: bool,
}

impl Numbers {
    fn of(
        launch: &mut Launch,
        column: &ResolvedColumn,
        chunk: usize,
        first: usize,
    ) -> Option<Self> {
        let (chunk, levels, can_fail) = reading(column, Content::Values)
            .describe_alone(launch, &column.input().chunks()[chunk]);
        Self::under(chunk, &levels, first).map(|chunk| Self { chunk, can_fail })
    }

    /// The `chunk` from this slot of the first of `levels`, unless one of those has anything to check.
    fn under(mut chunk: GpuChunk, levels: &[GpuLevel], slot: usize) -> Option<GpuChunk> {
        let child =
            |slot, it: &GpuLevel| (it.is_dense != 0).then(|| (it.link.offset + slot) * it.size);
        let first = levels.iter().try_fold(slot as u64, child)?;
        match chunk.cast.from.kind == GpuKind::Bit as u32 {
            true => chunk.bit += first,
            false => {
                chunk.values += first * (u64::from(chunk.cast.from.size) << chunk.cast.is_pair)
            }
        }
        chunk.valid.offset += first;
        Some(chunk)
    }

    /// As a column of a matrix of `to`.
    fn source(&self, to: GpuType) -> Option<GpuSource> {
        let GpuChunk { cast, values, bit, valid, fill, nulls, .. } = self.chunk;
        let source = match cast.from.kind {
            _ if cast.is_pair != 0 => return None,
            kind if kind == GpuKind::Bit as u32 => {
                GpuSource { value_bit: (bit % 8) as u16, ..GpuType::BIT.source(values + bit / 8)? }
            }
            kind if kind == GpuKind::Raw as u32 => to.source(values)?,
            _ => GpuType::of_cast(&cast)?[0].source(values)?,
        };
        Some(GpuSource {
            valid: if valid.address == 0 { 0 } else { valid.address + valid.offset / 8 },
            valid_bit: (valid.offset % 8) as u16,
            fill: fill[0],
            fills_nulls: (nulls == GpuNulls::Filled as u64).into(),
            ..source
        })
    }
}

/// A column's rows one after the other, or a row-major matrix of columns of single numbers.
pub(super) fn run(job: &Job<'_>, options: &Options) -> Result<Option<Tensor>> {
    let (Selection::Range(rows), Some(first)) = (&job.rows, job.columns.first()) else {
        return Ok(None);
    };
    let each = match job.arrangement {
        Arrangement::Stacked => first.width(0),
        Arrangement::Matrix { by_columns: false }
            if job.columns.iter().all(|it| it.width(0) == 1) =>
        {
            1
        }
        _ => return Ok(None),
    };
    let Some(parts) = parts(job, rows) else { return Ok(None) };
    // Another type has the kernels of its size, which serve as long as nothing is cast to it.
    let is_usual = matches!(
        job.dtype,
        DType::U8 | DType::I32 | DType::I64 | DType::F16 | DType::BF16 | DType::F32 | DType::F64
    );
    let exact = GpuType::of(GpuNumber::of(job.dtype)).filter(|_| is_usual);
    let Some(to) =
        exact.or_else(|| GpuType::of_cast(&GpuCast::raw(job.dtype.size())?).map(|it| it[1]))
    else {
        return Ok(None);
    };
    let families = if job.columns.len() == 1 {
        &[Family::Casts, Family::Matrices][..]
    } else {
        &[Family::Matrices]
    };
    for &family in families {
        let Some(mut launch) = launch(family, job, options)? else { return Ok(None) };
        let mut read = |rows: &Range<usize>| -> Option<Vec<_>> {
            let column = |column: &ResolvedColumn| {
                let (chunk, own) = column.input().parts(rows.clone()).next()?;
                let numbers = Numbers::of(&mut launch, column, chunk, own.start)?;
                let is_cast = numbers.chunk.cast.from.kind != GpuKind::Raw as u32;
                (exact.is_some() || !is_cast).then_some(numbers)
            };
            job.columns.iter().map(column).collect()
        };
        let Some(columns) = parts.iter().map(&mut read).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let plan = |target: u64| -> Option<Vec<Call>> {
            let (mut calls, width) = (Vec::new(), job.columns.len());
            for (part, columns) in parts.iter().zip(&columns) {
                let (count, before) = (part.len() * each, (part.start - rows.start) * each * width);
                let place = |element: usize| target + ((before + element) * to.size()) as u64;
                let sources = columns.iter().map(|it| it.source(to)).collect::<Option<Vec<_>>>()?;
                if family == Family::Casts {
                    let GpuChunk { cast, values, valid, .. } = columns[0].chunk;
                    calls.push(typed::cast(
                        GpuType::of_cast(&cast).filter(|_| valid.address == 0)?,
                        values,
                        place(0),
                        count,
                    )?);
                    continue;
                }
                let band = typed::tile_segments(to.size());
                for (index, sources) in sources.chunks(band).enumerate() {
                    calls.push(typed::join(sources, count, to, place(index * band), width)?);
                }
            }
            Some(calls)
        };
        if plan(0).is_some() {
            assert_eq!(rows.len() * each * job.columns.len(), job.shape.iter().product::<usize>());
            let can_fail = columns.iter().flatten().any(|it| it.can_fail);
            // SAFETY: each part lies in one chunk of each column, which has been described to this launch. The parts'
            // places make up the job's tensor.
            return unsafe { finish(launch, job, can_fail, plan, options) };
        }
    }
    Ok(None)
}

/// The `rows` cut wherever a chunk ends, unless that takes too many launches.
fn parts(job: &Job<'_>, rows: &Range<usize>) -> Option<Vec<Range<usize>>> {
    let mut borders = vec![rows.start, rows.end];
    borders.extend(
        job.columns.iter().flat_map(|it| it.input().starts()).filter(|it| rows.contains(it)),
    );
    borders.sort_unstable();
    borders.dedup();
    let most = 2 + job.shape.iter().product::<usize>() / FEWEST_OF_A_LAUNCH;
    (borders.len() - 1 <= most).then(|| borders.windows(2).map(|it| it[0]..it[1]).collect())
}

/// Allocates the job's tensor, and runs the calls that `plan` gives for its address.
///
/// # Safety
/// Those read only what the launch has been told of, and write only that tensor. They report only if they `can_fail`.
unsafe fn finish(
    mut launch: Launch,
    job: &Job<'_>,
    can_fail: bool,
    plan: impl FnOnce(u64) -> Option<Vec<Call>>,
    options: &Options,
) -> Result<Option<Tensor>> {
    let (buffer, target) = launch.fill(job.allocate(job.device(), options)?);
    let Some(calls) = plan(target) else { return Ok(None) };
    let launch = if can_fail { launch.with_report() } else { launch };
    // SAFETY: passed on from the caller.
    let is_done = unsafe { launch.run_typed(&calls, can_fail) }?;
    is_done.then(|| Tensor::row_major(buffer, job.dtype, &job.shape)).transpose()
}

/// Rows of one chunk as they are stored: those at `indices` on its device, or else the job's picks.
pub(super) fn take(
    job: &Job<'_>,
    indices: Option<&Tensor>,
    options: &Options,
) -> Result<Option<Tensor>> {
    let (column, can_fail) = (&job.columns[0], indices.is_some());
    let has_indices =
        indices.is_none_or(|it| matches!(it.dtype, DType::I32 | DType::I64 | DType::U64));
    let ([chunk], true) = (column.input().chunks(), has_indices) else { return Ok(None) };
    let Some(mut launch) = launch(Family::Rows, job, options)? else { return Ok(None) };
    let is_plain = |it: &Numbers| {
        it.chunk.valid.address == 0 && it.chunk.cast.from.kind == GpuKind::Raw as u32
    };
    let Some(numbers) = Numbers::of(&mut launch, column, 0, 0).filter(is_plain) else {
        return Ok(None);
    };
    let indices = match (indices, &job.rows) {
        (Some(indices), _) => indices.contiguous_with(&options.for_step())?,
        (None, Selection::Picks(picks)) => {
            assert!(picks.iter().all(|&row| row < chunk.len()));
            let picks = Tensor::from(Vec::from_iter(picks.iter().map(|&row| row as u64)));
            picks.to_device_with(job.device(), &options.for_step())?
        }
        (None, Selection::Range(_)) => return Ok(None),
    };
    let (count, size, row_bytes) =
        (indices.len(), indices.dtype.size(), column.width(0) * job.dtype.size());
    assert_eq!(count * column.width(0), job.shape.iter().product::<usize>());
    let (source, indices) = (numbers.chunk.values, launch.read(&indices.into_span()));
    let call = |target| GpuTakeJob {
        source,
        target,
        indices,
        rows: chunk.len() as u64,
        ..Default::default()
    };
    let plan = |target| Some(vec![typed::take(call(target), count, size, row_bytes)?]);
    // SAFETY: the chunk has been described to this launch, and the kernel reads only its rows. The tensor has a row for
    // each index, and picks have been checked.
    unsafe { finish(launch, job, can_fail, plan, options) }
}

/// The values and the mask of a padding job, for one chunk of lists of single numbers that are not null.
pub(crate) fn pad(
    job: &Job<'_>,
    mask: &Job<'_>,
    options: &Options,
) -> Result<Option<(Tensor, Tensor)>> {
    let (column, is_allowed) = (&job.columns[0], options.copy != CopyPolicy::Never);
    let (Arrangement::Padded(padding, &[room]), Selection::Range(rows), [chunk], true) =
        (job.arrangement, &job.rows, column.input().chunks(), is_allowed)
    else {
        return Ok(None);
    };
    let Some(mut launch) = launch(Family::Rows, job, options)? else { return Ok(None) };
    let reading = reading(column, Content::Values);
    let (own, levels, _) = reading.describe_alone(&mut launch, chunk);
    let ([lists], 1) = (&levels[..], reading.width()) else { return Ok(None) };
    let is_plain = lists.link.kind == GpuLinkKind::List as u64
        && lists.shape == 0
        && own.per_item == 1
        && own.valid.address == 0;
    let kept = padding.limit(0).unwrap_or(room).min(room);
    let (Some(items), Some(count), true) =
        (small(lists.link.limit as usize), small(rows.len().saturating_mul(room)), is_plain)
    else {
        return Ok(None);
    };
    assert!(
        rows.end <= chunk.len()
            && [job, mask].iter().all(|it| it.shape.iter().product::<usize>() == count as usize)
    );
    let (offset_size, bit) =
        (lists.link.starts.number.size as usize, lists.valid.offset + rows.start as u64);
    let call = GpuPadJob {
        values: own.values,
        offsets: lists.link.starts.address + (rows.start * offset_size) as u64,
        valid: if lists.valid.address == 0 { 0 } else { lists.valid.address + bit / 8 },
        valid_bit: (bit % 8) as u32,
        fill: own.fill[0],
        items,
        count,
        room: room as u32,
        kept: kept as u32,
        longest: if padding.truncate.is_some() { u32::MAX } else { kept as u32 },
        cut_side: (padding.truncate == Some(Side::Left)).into(),
        pad_side: (padding.side == Side::Left).into(),
        ..Default::default()
    };
    if typed::pad(call, &own.cast, offset_size).is_none() {
        return Ok(None);
    }
    let (bools, address) = launch.fill(mask.allocate(job.device(), options)?);
    let plan = |target| {
        Some(vec![typed::pad(GpuPadJob { target, mask: address, ..call }, &own.cast, offset_size)?])
    };
    // SAFETY: the chunk has been described to this launch and has these rows. The kernel checks each offset against the
    // items, and writes `count` elements of both tensors.
    let Some(values) = unsafe { finish(launch, job, true, plan, options) }? else {
        return Ok(None);
    };
    Ok(Some((values, Tensor::row_major(bools, DType::Bool, &mask.shape)?)))
}
