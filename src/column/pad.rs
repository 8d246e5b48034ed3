//! Ragged rows as one padded tensor and a mask.

use super::chunks::Chunks;
use super::job::{Form, Job};
use super::padding::PadOptions;
use super::reader::{Reader, Selection};
use super::{device, host};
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
        let room = self.room(&rows, options)?;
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
    fn room(&self, rows: &Selection<'_>, options: &Options) -> Result<Axes<usize>> {
        let (chunks, padding) = (self.column.chunks(), &self.padding);
        if let (Some(length @ 1..), 1) = (padding.stated_length(0), chunks.ragged_axes()) {
            return Ok(Axes::from_slice(&[padding.room(0, length)?]));
        }
        let lengths = self.longest(rows, options)?.into_iter().zip(chunks.row_type().shape());
        let room = |(axis, (longest, declared)): (usize, (usize, &Option<usize>))| {
            padding.room(axis, longest.max(declared.unwrap_or(0)))
        };
        lengths.enumerate().map(room).collect()
    }

    fn longest(&self, rows: &Selection<'_>, options: &Options) -> Result<Axes<usize>> {
        let (column, padding) = (&self.column, &self.padding);
        if !column.is_away() {
            return host::longest(column, rows, padding);
        }
        if let Selection::Range(rows) = rows {
            match device::longest(column, rows.clone(), padding, options)? {
                Some(Ok(longest)) => return Ok(longest),
                Some(Err(row)) => {
                    host::longest(
                        &column.excerpt(row, false, options)?,
                        &Selection::Range(row..row + 1),
                        padding,
                    )?;
                }
                None => {}
            }
        }
        host::longest(&column.fetched(false, options)?, rows, padding)
    }
}
