//! The one route from columns to a tensor: a view where the layout allows one, else a copy job.

use std::ops::Range;

use super::chunks::Chunk;
use super::execute::execute;
use super::fault::{Outcome, Problem, relocate};
use super::job::{Content, Form, Job};
use super::level::{Place, Run};
use super::reader::{Reader, Selection};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Result};
use crate::memory::DeviceBuffer;
use crate::tensor::{Options, Tensor};

/// A view's bytes or its slots, or why there can be no view.
type Viewed<T> = Result<T, CopyReason>;

enum Plan {
    View(DeviceBuffer),
    Copy,
}

impl Job<'_> {
    /// The job's tensor, on the device where its data is.
    pub(crate) fn run(&self, options: &Options) -> Result<Tensor> {
        match self.plan(options)? {
            Plan::View(buffer) => Tensor::row_major(buffer, self.dtype, &self.shape),
            Plan::Copy => execute(self, options),
        }
    }

    /// It reads offsets and bitmaps, which are on the host, so every device gets the same plan.
    fn plan(&self, options: &Options) -> Result<Plan> {
        let is_empty = self.shape.contains(&0);
        let view = match (self.form, &self.rows, self.columns) {
            _ if self.content == Content::Validity => return Ok(Plan::Copy),
            // A result without elements takes no memory, so no policy forbids it.
            (Form::Stacked, Selection::Range(_), _) | (Form::Joined(_), ..) if is_empty => {
                return Ok(Plan::Copy);
            }
            (Form::Stacked, Selection::Range(rows), [column]) => {
                let (chunks, mut parts) = (column.chunks(), column.chunks().parts(rows.clone()));
                match (parts.next(), parts.next()) {
                    (Some((index, rows)), None) => {
                        let chunk = &chunks.list()[index];
                        let slots = column.locate_rows(chunk, rows);
                        view(
                            chunk,
                            chunks.explain(chunks.starts()[index], slots)?,
                            self.device(),
                            options,
                        )?
                    }
                    _ => Err(CopyReason::Chunks),
                }
            }
            (Form::Joined(items), _, [column]) => match (&items.run, column.chunks().list()) {
                (Ok(run), [chunk, ..]) => {
                    let slots = column.locate(chunk, chunk.rows().items(), run.clone());
                    let per_item = run.len() / items.len();
                    let slots = relocate(slots, |slot| items.row_of((slot - run.start) / per_item));
                    view(chunk, column.chunks().explain(0, slots)?, self.device(), options)?
                }
                (run, _) => Err(run.clone().err().unwrap_or(CopyReason::Chunks)),
            },
            _ => Err(CopyReason::NotContiguous),
        };
        Ok(match (options.copy.decide(view.as_ref().err().copied())?, view) {
            (false, Ok(buffer)) => Plan::View(buffer),
            _ => Plan::Copy,
        })
    }
}

impl Reader {
    /// [`locate`](Self::locate) for whole rows, which mostly have one size and no nulls.
    fn locate_rows(&self, chunk: &Chunk, rows: Range<usize>) -> Outcome<Viewed<Range<usize>>> {
        let is_plain = !self.has_null_values() && chunk.storage().obstacle(self.dtype()).is_none();
        match chunk.dense_slots(rows.clone(), self.width(0)).filter(|_| is_plain) {
            Some(values) => Ok(Ok(values)),
            None => self.locate(chunk, chunk.rows(), rows),
        }
    }

    /// The innermost slots under `slots` of `place`, if they are the result as they lie. A null that
    /// cannot be filled is a fault.
    pub(super) fn locate(
        &self,
        chunk: &Chunk,
        place: Place<'_>,
        slots: Range<usize>,
    ) -> Outcome<Viewed<Range<usize>>> {
        if let Some(reason) = chunk.storage().obstacle(self.dtype()) {
            return Ok(Err(reason));
        }
        let mut found = Ok(0..0);
        super::fault::allow_stop(self.extend(place, slots, &mut found)).map(|()| found)
    }

    /// Adds the values under `slots` to those `found`, and stops once they are not one run.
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
            Run::Null(rows) => {
                match masks.then(|| place.slots_under_nulls(rows, self.width(0))).flatten() {
                    Some(values) => add(found, values),
                    None => null(found, 0),
                }
            }
            Run::Child(children) => self.extend(level.child, children, found),
            Run::Repeat { .. } | Run::Sparse(_) => stop(found, CopyReason::Encoded),
        })
    }
}

/// The bytes of a chunk's innermost `slots` under their owner, if a tensor can be laid over them.
fn view(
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
    // `arrow.bool8` allows any byte for true, and frameworks compute with the byte.
    if dtype == DType::Bool && !matches!(buffer.device(), Device::Other(_)) {
        let flags = Tensor::row_major(buffer.clone(), DType::U8, &[bytes.len()])?;
        let flags = flags.to_device_with(Device::Cpu, &options.for_step())?;
        if flags.bytes()?.iter().fold(0, |all, byte| all | byte) > 1 {
            return Ok(Err(CopyReason::Booleans));
        }
    }
    Ok(Ok(buffer))
}
