//! Ragged rows as one padded tensor and a mask.

use crate::column::host;
use crate::column::input::{ColumnBuilder, ResolvedColumn, Selection};
use crate::column::job::{Arrangement, Job};
use crate::column::padding::PadOptions;
use crate::dtype::Scalar;
use crate::error::{Error, Result};
use crate::layout::Axes;
use crate::tensor::{Options, Tensor};

impl ResolvedColumn {
    /// Resolves a ragged column with 0 as its default fill, and checks `padding` against its axes.
    pub(crate) fn for_padding(
        input: ColumnBuilder,
        padding: &PadOptions,
        options: &Options,
    ) -> Result<Self> {
        let filled = Options { fill: options.fill.or(Some(Scalar::Int(0))), ..options.clone() };
        let column = Self::new(input, &filled)?;
        let axes = column.input().ragged_axes();
        if axes != 1 && axes != column.dims().len() {
            let hint = "its tensors hold lists; make a column of tensors that hold numbers";
            return Err(Error::unsupported(column.input().field(), hint));
        }
        padding.check(column.input().field().name(), axes)?;
        Ok(column)
    }

    /// The values, and with `masked` their mask. The column was made [for this padding](Self::for_padding).
    pub(crate) fn pad(
        &self,
        rows: Selection<'_>,
        padding: &PadOptions,
        masked: bool,
        options: &Options,
    ) -> Result<(Tensor, Option<Tensor>)> {
        let (row, room) = (self.input().row_type(), self.room(&rows, padding, options)?);
        let (arrangement, outer) =
            (Arrangement::Padded(padding, &room), [&[rows.len()], &room[..]].concat());
        let values = Job::new(self, rows.clone(), arrangement, &outer, room.len());
        let mask = Job::new(self, rows, arrangement, &outer, self.dims().len()).validity();
        #[cfg(feature = "cuda")]
        if masked
            && self.is_away()
            && let Some((values, mask)) = crate::column::cuda::pad(&values, &mask, options)?
        {
            return Ok((row.arrange(values, 2, 1)?, Some(mask)));
        }
        let (values, mask) = (values.run(options)?, masked.then(|| mask.run(options)).transpose()?);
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
    fn room(
        &self,
        rows: &Selection<'_>,
        padding: &PadOptions,
        options: &Options,
    ) -> Result<Axes<usize>> {
        let input = self.input();
        if let (Some(length @ 1..), 1) = (padding.stated_length(0), input.ragged_axes()) {
            return Ok(Axes::from_slice(&[padding.room(0, length)?]));
        }
        let lengths =
            self.longest(rows, padding, options)?.into_iter().zip(input.row_type().shape());
        let room = |(axis, (longest, declared)): (usize, (usize, &Option<usize>))| {
            padding.room(axis, longest.max(declared.unwrap_or(0)))
        };
        lengths.enumerate().map(room).collect()
    }

    fn longest(
        &self,
        rows: &Selection<'_>,
        padding: &PadOptions,
        options: &Options,
    ) -> Result<Axes<usize>> {
        if !self.is_away() {
            return host::longest(self, rows, padding);
        }
        #[cfg(feature = "cuda")]
        if let Selection::Range(rows) = rows
            && let Some(longest) =
                crate::column::cuda::longest(self, rows.clone(), padding, options)?
        {
            return Ok(longest);
        }
        host::longest(&self.fetched(false, options)?, rows, padding)
    }
}
