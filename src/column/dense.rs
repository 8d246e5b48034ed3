//! The view of one array that has no nulls, which a small call cannot afford to plan.

use super::level::Place;
use super::storage::{Encoding, Storage};
use crate::array::DeviceArray;
use crate::device::Device;
use crate::dtype::DType;
use crate::layout::{Axes, element_count};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// Checking the offsets of more lists takes long enough that Python should let other threads run.
const MOST_LISTS: usize = 4096;

impl DeviceArray {
    /// What `to_tensor` gives for numbers or equally long lists of them on the CPU, if that is a view and no
    /// bitmap has to be read. It neither waits nor copies. `None` leaves all else to the plan.
    #[inline]
    pub(crate) fn dense_view(&self, options: &Options) -> Option<Tensor> {
        if options.copy == CopyPolicy::Always
            || options.fill.is_some()
            || self.device() != Device::Cpu
        {
            return None;
        }
        let storage = Storage::shared(self.field(), options).ok()?;
        let Encoding::Plain(dtype) = storage.encoding else { return None };
        if dtype == DType::Bool || options.dtype.is_some_and(|it| it != dtype) {
            return None;
        }
        let (mut place, mut slots) = (Place::new(self.node(), &storage), 0..self.len());
        let mut shape = Axes::new();
        shape.push(self.len());
        while let Some(level) = place.level() {
            if slots.is_empty()
                || place.node().may_have_nulls()
                || (slots.len() > MOST_LISTS && !level.is_implicit())
            {
                return None;
            }
            let first = shape.len();
            match storage.dims[level.axes()] {
                [None] => shape.push(level.span(slots.start).ok()?.len()),
                ref dims => dims.iter().try_for_each(|&dim| dim.map(|dim| shape.push(dim)))?,
            }
            let size = element_count(&shape[first..]).ok()?;
            (slots, place) = (level.even_span(slots, size)?, level.child);
        }
        if slots.is_empty() || place.leaf().may_have_nulls() {
            return None;
        }
        let (region, bytes) = place.leaf().locate(slots);
        let tensor =
            Tensor::row_major(region.to_buffer().narrow(bytes.start, bytes.len()), dtype, &shape)
                .ok()?;
        storage.row.arrange(Some(tensor).filter(Tensor::is_aligned)?, 1, 0).ok()
    }
}
