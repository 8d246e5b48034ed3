//! Finding out whether a job's values lie in memory as its result has them, so that it can be a view.

use std::ops::Range;

#[cfg(feature = "cuda")]
use crate::column::cuda;
use crate::column::fault::{Outcome, Problem, allow_stop, relocate};
use crate::column::input::{Chunk, ResolvedColumn, Selection};
use crate::column::job::{Arrangement, Content, Job};
use crate::column::walk::{Place, Run};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Result};
use crate::memory::DeviceBuffer;
use crate::tensor::{Options, Tensor};

/// A view's bytes or its slots, or why there can be no view.
type Viewed<T> = Result<T, CopyReason>;

impl Job<'_> {
    /// The result's bytes, or `None` if they are to be copied. The answer is the same on every device.
    pub(super) fn view(&self, options: &Options) -> Result<Option<DeviceBuffer>> {
        let is_empty = self.shape.contains(&0);
        let view = match (self.arrangement, &self.rows, self.columns) {
            _ if self.content == Content::Validity => return Ok(None),
            // A result without elements takes no memory, so no policy forbids it.
            (Arrangement::Stacked, Selection::Range(_), _) | (Arrangement::Joined(_), ..)
                if is_empty =>
            {
                return Ok(None);
            }
            (Arrangement::Stacked, Selection::Range(rows), [column]) => {
                let (input, mut parts) = (column.input(), column.input().parts(rows.clone()));
                match (parts.next(), parts.next()) {
                    (Some((index, rows)), None) => {
                        let chunk = &input.chunks()[index];
                        let start = input.starts()[index];
                        let slots = match chunk.is_away() {
                            #[cfg(feature = "cuda")]
                            true => column.locate_on_gpu(chunk, start, rows, options)?,
                            _ => input.explain(start, column.locate_rows(chunk, rows))?,
                        };
                        bytes_of(chunk, slots, self.device(), options)?
                    }
                    _ => Err(CopyReason::Chunks),
                }
            }
            (Arrangement::Joined(items), Selection::Range(rows), [column]) => match &items.run {
                Ok((index, run)) => {
                    let (chunk, per_item) =
                        (&column.input().chunks()[*index], run.len() / items.len());
                    let slots = column.locate(chunk, chunk.rows().items(), run.clone());
                    let slots = relocate(slots, |slot| items.row_of((slot - run.start) / per_item));
                    let slots = column.input().explain(rows.start, slots)?;
                    bytes_of(chunk, slots, self.device(), options)?
                }
                Err(reason) => Err(*reason),
            },
            _ => Err(CopyReason::NotContiguous),
        };
        let copies = options.copy.decide(view.as_ref().err().copied())?;
        Ok(view.ok().filter(|_| !copies))
    }
}

impl ResolvedColumn {
    /// [`locate`](Self::locate) for whole rows, which mostly have one size and no nulls.
    fn locate_rows(&self, chunk: &Chunk, rows: Range<usize>) -> Outcome<Viewed<Range<usize>>> {
        let is_plain = !self.has_null_values() && chunk.layout().obstacle(self.dtype()).is_none();
        match chunk.dense_slots(rows.clone(), self.width(0)).filter(|_| is_plain) {
            Some(values) => Ok(Ok(values)),
            None => self.locate(chunk, chunk.rows(), rows),
        }
    }

    /// [`locate`](Self::locate) for a chunk that starts at row `start`, and whose lists only a kernel can read.
    #[cfg(feature = "cuda")]
    fn locate_on_gpu(
        &self,
        chunk: &Chunk,
        start: usize,
        rows: Range<usize>,
        options: &Options,
    ) -> Result<Viewed<Range<usize>>> {
        if let Some(reason) = chunk.layout().obstacle(self.dtype()) {
            return Ok(Err(reason));
        }
        // The copy finds any fault by itself, so only a caller who forbids it needs the true reason.
        let has_nulls =
            rows.len() == chunk.len() && chunk.node().has_counted_nulls() && !self.masks(0);
        let is_asked = options.copy == crate::CopyPolicy::Never;
        if options.copy == crate::CopyPolicy::Always || (has_nulls && !is_asked) {
            return Ok(Err(CopyReason::Nulls));
        }
        let on_host = |chunk: &Chunk, rows| {
            self.input().explain(start, self.locate(chunk, chunk.rows(), rows))
        };
        let excerpt =
            |rows: Range<usize>| on_host(&chunk.excerpt(rows.clone(), false, options)?, rows);
        let first = || Ok(excerpt(rows.start..rows.start + 1)?.ok());
        match cuda::locate_rows(self, chunk, rows.clone(), first, options)? {
            Some(Ok(slots)) => return Ok(Ok(slots)),
            Some(Err(_)) if !is_asked => return Ok(Err(CopyReason::NotContiguous)),
            Some(Err(row)) => {
                if let Err(reason) = excerpt(rows.start.max(row.saturating_sub(1))..row + 1)? {
                    return Ok(Err(reason));
                }
            }
            None => {}
        }
        let mut chunk = chunk.clone();
        chunk.fetch(false, options)?;
        on_host(&chunk, rows)
    }

    /// The value slots under `slots` of `place`, if they are one run that needs no cast or fill. A null that
    /// cannot be filled is a fault.
    pub(crate) fn locate(
        &self,
        chunk: &Chunk,
        place: Place<'_>,
        slots: Range<usize>,
    ) -> Outcome<Viewed<Range<usize>>> {
        if let Some(reason) = chunk.layout().obstacle(self.dtype()) {
            return Ok(Err(reason));
        }
        let mut found = Ok(0..0);
        allow_stop(self.extend(place, slots, &mut found)).map(|()| found)
    }

    /// Extends the run that was `found` by the values under `slots`, and stops if they do not continue it.
    fn extend(
        &self,
        place: Place<'_>,
        slots: Range<usize>,
        found: &mut Viewed<Range<usize>>,
    ) -> Outcome {
        let stop = |found: &mut Viewed<_>, reason| {
            *found = Err(reason);
            Problem::Stop.at(slots.start)
        };
        let null = |found: &mut _, slot| match self.fill(place.axis()) {
            Some(_) => stop(found, CopyReason::Nulls),
            None => Problem::Null.at(slot),
        };
        let add = |found: &mut Viewed<Range<usize>>, values: Range<usize>| {
            match found {
                _ if values.is_empty() => {}
                Ok(run) if run.start == run.end => *run = values,
                Ok(run) if run.end == values.start => run.end = values.end,
                _ => return stop(found, CopyReason::NotContiguous),
            }
            Ok(())
        };
        let masks = self.masks(place.axis());
        let Some(level) = place.level() else {
            return match place.leaf().first_null(slots.clone()).filter(|_| !masks) {
                Some(slot) => null(found, slot),
                None => add(found, slots.clone()),
            };
        };
        level.runs(slots.clone(), &self.dims()[level.axes()], &mut |run| match run {
            Run::Null(rows) if masks => {
                let step = if place.has_fixed_sizes() { rows.len() } else { 1 };
                rows.step_by(step).try_for_each(|row| {
                    match place.slots_under_nulls(row..row + step, self.width(0)) {
                        Some(values) => add(found, values),
                        None => null(found, 0),
                    }
                })
            }
            Run::Null(_) => null(found, 0),
            Run::Child(children) => self.extend(level.child, children, found),
            Run::Repeat { .. } | Run::Sparse(_) => stop(found, CopyReason::Encoded),
        })
    }
}

/// The bytes of a chunk's innermost `slots` under their owner, if a tensor can be laid over them.
fn bytes_of(
    chunk: &Chunk,
    slots: Viewed<Range<usize>>,
    device: Device,
    options: &Options,
) -> Result<Viewed<DeviceBuffer>> {
    let Ok(slots) = slots else { return Ok(Err(slots.unwrap_err())) };
    let leaf = chunk.rows().leaf();
    let (dtype, (region, bytes)) = (leaf.encoding.dtype(), leaf.locate(slots));
    if !(region.ptr().addr() + bytes.start).is_multiple_of(dtype.align()) {
        return Ok(Err(CopyReason::Misaligned));
    }
    // A view type keeps short rows among its views, which have been fetched from a GPU.
    if region.device().or_cpu() != device {
        return Ok(Err(CopyReason::NotContiguous));
    }
    let buffer = region.to_buffer().narrow(bytes.start, bytes.len());
    let is_checked = dtype == DType::Bool && (!device.is_opaque() || buffer.backend().is_some());
    if is_checked && !is_boolean(&buffer, options)? {
        return Ok(Err(CopyReason::Booleans));
    }
    Ok(Ok(buffer))
}

/// Whether every byte is 0 or 1. `arrow.bool8` allows any byte for true, and frameworks compute with the byte.
fn is_boolean(bytes: &DeviceBuffer, options: &Options) -> Result<bool> {
    let bytes = Tensor::row_major(bytes.clone(), DType::U8, &[bytes.len()])?;
    #[cfg(feature = "cuda")]
    if let Some(is_boolean) = bytes.is_boolean_on_gpu(options)? {
        return Ok(is_boolean);
    }
    let bytes = bytes.to_device_with(Device::Cpu, &options.for_step())?;
    Ok(bytes.bytes()?.iter().fold(0, |all, byte| all | byte) <= 1)
}
