//! Ragged rows as one padded tensor and a mask.

use super::chunks::Chunks;
use super::fault::relocate;
use super::job::{Form, Job};
use super::padding::PadOptions;
use super::ragged_row::RaggedRow;
use super::reader::{Reader, Selection};
use crate::dtype::Scalar;
use crate::error::{Error, Result};
use crate::layout::Axes;
use crate::tensor::{Options, Tensor};

/// A ragged column that is ready to be padded.
pub(crate) struct Padder {
    column: Reader,
    padding: PadOptions,
}

impl Padder {
    pub(crate) fn new(chunks: Chunks, padding: PadOptions, options: &Options) -> Result<Self> {
        let filled = Options { fill: options.fill.or(Some(Scalar::Int(0))), ..options.clone() };
        let column = Reader::new(chunks, &filled)?;
        let axes = column.chunks().ragged_axes();
        if axes != 1 && axes != column.dims().len() {
            let hint = "its tensors hold lists; make a column of tensors that hold numbers";
            return Err(Error::unsupported(column.chunks().field(), hint));
        }
        padding.check(column.chunks().field().name(), axes)?;
        Ok(Self { column, padding })
    }

    /// The values, and the mask if that is `masked`.
    pub(crate) fn pad(
        &self,
        rows: Selection<'_>,
        masked: bool,
        options: &Options,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (column, row) = (&self.column, self.column.chunks().row_type());
        let room = self.room(&rows)?;
        let (form, outer) =
            (Form::Padded(&self.padding, &room), [&[rows.len()], &room[..]].concat());
        let values = Job::new(column, rows.clone(), form, &outer, room.len()).run(options)?;
        let mask = Job::new(column, rows, form, &outer, column.dims().len()).validity();
        let mask = masked.then(|| mask.run(options)).transpose()?;
        match (row.stored_names(), &room[..]) {
            (_, [_]) => Ok((row.arrange(values, 2, 1)?, mask)),
            (None, _) => Ok((values, mask)),
            // Tensors are padded with their axes in order already.
            (Some(names), _) => {
                let inner = || (0..room.len()).map(|axis| &*names[row.stored_axis(axis)]);
                let named = |tensor: Tensor| tensor.with_dim_names([""].into_iter().chain(inner()));
                Ok((named(values)?, mask.map(named).transpose()?))
            }
        }
    }

    /// The shape that the ragged axes of every row are padded to.
    fn room(&self, rows: &Selection<'_>) -> Result<Axes<usize>> {
        let (chunks, padding) = (self.column.chunks(), &self.padding);
        if let (Some(length @ 1..), 1) = (padding.stated_length(0), chunks.ragged_axes()) {
            return Ok(Axes::from_slice(&[padding.room(0, length)?]));
        }
        let row = chunks.row_type();
        let mut room: Axes<usize> =
            row.shape()[..chunks.ragged_axes()].iter().map(|dim| dim.unwrap_or(0)).collect();
        self.column.for_each_part(rows, |chunk, rows| {
            chunk.rows().for_each_list(rows, &mut |level, slots| {
                // There may be billions of rows of a fixed size, so look only at the first.
                let count = if level.is_implicit() { 1 } else { slots.len() };
                for slot in slots.take(count).filter(|&slot| !level.is_null(slot)) {
                    let shape = RaggedRow::new(chunk, level, slot)?.shape()?;
                    for (axis, room) in room.iter_mut().enumerate() {
                        let len = shape[row.stored_axis(axis)];
                        *room = len.max(*room);
                        relocate(padding.fit(axis, len, usize::MAX), |_| slot)?;
                    }
                }
                Ok(())
            })
        })?;
        let lengths = room.iter().enumerate();
        lengths.map(|(axis, &longest)| padding.room(axis, longest)).collect()
    }
}
