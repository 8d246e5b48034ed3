//! Ragged rows as one padded tensor and a mask.

use std::ops::Range;

use crate::column::Column;
use crate::column::chunk::relocate;
use crate::column::convert::Conversion;
use crate::column::gather::{PICK_WEIGHT, Pick, Selection};
use crate::column::reader::Reader;
use crate::device::Device;
use crate::dtype::{DType, Scalar};
use crate::error::{CopyReason, Error, Result};
use crate::kernel::{self, Isa, Out, fill, strided, threads};
use crate::layout::{Axes, Layout};
use crate::memory::{Block, Request, scope, vec_with_capacity};
use crate::tensor::{Options, Tensor};

/// An end of a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Side {
    /// Before the first item.
    Left,
    /// After the last item.
    #[default]
    Right,
}

/// How [`Column::pad`] evens out rows.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct PadOptions {
    length: Option<usize>,
    side: Side,
    truncate: Option<Side>,
}

impl PadOptions {
    /// Pads on the right to the longest row.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pads to this length. A longer row is an error unless [`truncate`](Self::truncate) is set.
    /// For tensors it is the length of their first axis.
    pub fn length(self, length: usize) -> Self {
        Self { length: Some(length), ..self }
    }

    /// Puts the padding on this side, of every axis.
    pub fn side(self, side: Side) -> Self {
        Self { side, ..self }
    }

    /// Cuts a longer row's excess from this side.
    pub fn truncate(self, side: Side) -> Self {
        Self { truncate: Some(side), ..self }
    }

    /// The part of a row of `len` that is kept in `room`, and where it goes.
    fn fit(&self, len: usize, room: usize) -> Option<(Range<usize>, usize)> {
        let kept = match self.truncate {
            _ if len <= room => 0..len,
            Some(Side::Right) => 0..room,
            Some(Side::Left) => len - room..len,
            None => return None,
        };
        let start = if self.side == Side::Left { room - kept.len() } else { 0 };
        Some((kept, start))
    }
}

impl Column {
    /// A column of lists or variable-shape tensors as padded values and a `bool` mask.
    ///
    /// [`Options::fill`], or else 0, stands for both padding and nulls, and the mask is false at
    /// both. The mask has the values' axes but for those inside a list's items, and an item that
    /// holds a null counts as null.
    ///
    /// ```
    /// use arrow_device::{Column, Options, PadOptions, Ragged, Tensor};
    ///
    /// let lists = Ragged::new(Tensor::from(vec![1, 2, 3]), Tensor::from(vec![0, 1, 3]))?;
    /// let (field, array) = lists.into_arrow("tokens")?;
    /// let (values, mask) = Column::new(field, [array]).pad(&PadOptions::new(), &Options::new())?;
    /// assert_eq!(values.as_slice::<i32>()?, [1, 0, 2, 3]);
    /// assert_eq!(mask.as_slice::<bool>()?, [true, false, true, true]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn pad(&self, padding: &PadOptions, options: &Options) -> Result<(Tensor, Tensor)> {
        options.copy.decide(Some(CopyReason::NotContiguous))?;
        let padder = Padder::new(self.ragged_reader()?, *padding, options)?;
        padder.pad(&Selection::Range(0..padder.reader.rows()), options)
    }
}

/// A ragged column that is ready to be padded.
pub(crate) struct Padder {
    reader: Reader,
    values: Conversion,
    validity: Conversion,
    padding: PadOptions,
}

impl Padder {
    pub(crate) fn new(reader: Reader, padding: PadOptions, options: &Options) -> Result<Self> {
        let values = reader.conversion(&Options {
            fill: options.fill.or(Some(Scalar::Int(0))),
            ..options.clone()
        })?;
        if reader.plan.levels[0].len() != 1 && reader.plan.dims.len() != reader.plan.levels[0].len()
        {
            return Err(crate::column::plan::unsupported(
                &reader.field,
                "its tensors hold lists; take it as ragged values and offsets",
            ));
        }
        Ok(Self { validity: Conversion::validity(reader.plan.encoding), reader, values, padding })
    }

    pub(crate) fn pad(&self, rows: &Selection<'_>, options: &Options) -> Result<(Tensor, Tensor)> {
        let room = self.room(rows)?;
        let outer = [&[rows.len()], &room[..]].concat();
        let (dtype, inner) = (self.values.dtype(), self.reader.plan.levels[0].end);
        let weight = if matches!(rows, Selection::Picks(_)) { PICK_WEIGHT } else { 1 };
        let write = |mask: bool, block: Block| {
            let part = |part, out: &mut Out| self.write(&rows.part(part), &room, mask, out);
            // SAFETY: `Self::write` writes all of its part.
            unsafe { block.init(|out| threads::for_rows_moving(out, rows.len(), weight, part)) }
        };
        let values = write(false, self.reader.allocate(dtype, &outer, inner, options)?)?;
        let mut values = self.reader.finish(values, dtype, &outer, inner)?;
        let mask = write(
            true,
            scope::allocate(
                &Request::new(&outer, DType::Bool, Device::Cpu)?,
                options.allocator.as_ref(),
                None,
            )?,
        )?;
        let mut mask = Tensor::row_major(mask, DType::Bool, &outer)?;
        if room.len() > 1 {
            let names = || {
                [""].into_iter().chain(
                    self.reader.plan.permutation.iter().map(|&axis| &*self.reader.plan.names[axis]),
                )
            };
            (values, mask) = (values.with_dim_names(names())?, mask.with_dim_names(names())?);
        }
        Ok((values, mask))
    }

    /// Writes all of `out` with the values of `rows`, or their mask.
    fn write(&self, rows: &Selection<'_>, room: &[usize], mask: bool, out: &mut Out) -> Result<()> {
        let mut scratch = Vec::new();
        for (index, out) in out.chunks_exact_mut(out.len() / rows.len()).enumerate() {
            if let (Selection::Picks(picks), false) = (rows, mask) {
                self.reader.prefetch_lists(&self.values, &picks[index..]);
            }
            match (self.reader.nth(rows, index), room) {
                (pick, &[room]) => self.list(pick, room, mask, out, &mut scratch),
                (pick, _) => self.tensor(pick, room, mask, out, &mut scratch),
            }?;
        }
        Ok(())
    }

    /// A row's items, and its physical shape.
    fn extent(&self, pick: Pick) -> Result<(Range<usize>, Axes<usize>)> {
        let extent = self.reader.row_extent(&self.reader.chunks[pick.chunk], pick.row, true);
        self.reader.explain(relocate(extent, |row| self.reader.starts[pick.chunk] + row))
    }

    fn fit(&self, pick: Pick, len: usize, room: usize) -> Result<(Range<usize>, usize)> {
        let too_long = || Error::TooLong {
            column: self.reader.field.name().clone(),
            row: self.reader.starts[pick.chunk] + pick.row,
            len,
            length: room,
        };
        self.padding.fit(len, room).ok_or_else(too_long)
    }

    /// The logical shape that every row is padded to.
    fn room(&self, rows: &Selection<'_>) -> Result<Axes<usize>> {
        let axes = &self.reader.plan.permutation[self.reader.plan.levels[0].clone()];
        if let (Some(length @ 1..), [_]) = (self.padding.length, axes) {
            return Ok(Axes::from_slice(&[length]));
        }
        let mut room: Axes<usize> =
            axes.iter().map(|&axis| self.reader.plan.dims[axis].unwrap_or(0)).collect();
        let mut index = 0;
        while index < rows.len() {
            let pick = self.reader.nth(rows, index);
            // Rows of a fixed size can be countless, and one stands for the rest of its chunk.
            let chunk = &self.reader.chunks[pick.chunk];
            let alike = matches!(rows, Selection::Range(_)) && chunk.levels[0].is_implicit();
            index += if alike { chunk.len - pick.row } else { 1 };
            let shape = self.extent(pick)?.1;
            room.iter_mut().zip(axes).for_each(|(room, &axis)| *room = shape[axis].max(*room));
            if let Some((length, &axis)) = self.padding.length.zip(axes.first()) {
                self.fit(pick, shape[axis], length)?;
            }
        }
        if let Some((length, first)) = self.padding.length.zip(room.first_mut()) {
            *first = length;
        }
        Ok(room)
    }

    fn read(
        &self,
        conversion: &Conversion,
        pick: Pick,
        items: Range<usize>,
        out: &mut Out,
    ) -> Result<()> {
        let outcome =
            self.reader.read_at(conversion, &self.reader.chunks[pick.chunk], 1, items, out);
        self.reader.explain(relocate(outcome, |_| self.reader.starts[pick.chunk] + pick.row))
    }

    fn conversion(&self, mask: bool) -> (&Conversion, &[u8]) {
        let conversion = if mask { &self.validity } else { &self.values };
        (conversion, conversion.fill().expect("both have a fill"))
    }

    /// Writes all of `out` with one list's values, or its mask.
    fn list(
        &self,
        pick: Pick,
        room: usize,
        mask: bool,
        out: &mut Out,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let (conversion, fill) = self.conversion(mask);
        let lists = &self.reader.chunks[pick.chunk].levels[0];
        let span = if lists.is_null(pick.row) { Ok(0..0) } else { lists.span(pick.row) };
        let span =
            self.reader.explain(relocate(span, |row| self.reader.starts[pick.chunk] + row))?;
        let (kept, start) = self.fit(pick, span.len(), room)?;
        let (items, item_bytes) =
            (span.start + kept.start..span.start + kept.end, out.len() / room);
        let (before, out) = out.split_at_mut(start * item_bytes);
        let (out, after) = out.split_at_mut(items.len() * item_bytes);
        fill::repeat(fill, before);
        match self.reader.widths[1] {
            width if !mask || width == 1 => self.read(conversion, pick, items, out)?,
            0 => {
                // There are no values to write, so this is where longer inner lists are noticed.
                self.read(conversion, pick, items, &mut [])?;
                fill::repeat(&[1], out)
            }
            width => {
                let cells = self.read_into(conversion, pick, items, width, scratch)?;
                out.iter_mut()
                    .zip(cells.chunks_exact(width))
                    .for_each(|(out, item)| _ = out.write(u8::from(!item.contains(&0))));
            }
        }
        fill::repeat(fill, after);
        Ok(())
    }

    /// Writes all of `out` with one tensor's values, or its mask.
    fn tensor(
        &self,
        pick: Pick,
        room: &[usize],
        mask: bool,
        out: &mut Out,
        scratch: &mut Vec<u8>,
    ) -> Result<()> {
        let ((conversion, fill), (items, shape)) = (self.conversion(mask), self.extent(pick)?);
        fill::repeat(fill, out);
        if items.is_empty() {
            return Ok(());
        }
        let (mut from, mut to) = (
            Layout::row_major(&shape)?.permute(&self.reader.plan.permutation)?,
            Layout::row_major(room)?,
        );
        for (axis, &room) in room.iter().enumerate() {
            let (kept, start) = self.fit(pick, from.shape()[axis], room)?;
            (to, from) =
                (to.slice(axis, start..start + kept.len(), 1)?, from.slice(axis, kept, 1)?);
        }
        let values = self.read_into(conversion, pick, items, fill.len(), scratch)?;
        from.check_within(fill.len(), values.len())
            .and_then(|()| to.check_within(fill.len(), out.len()))?;
        // SAFETY: the layouts have one shape, and lie in two separate slices. `to` is a part of a
        // row-major layout, so its elements are distinct.
        unsafe {
            strided::copy(
                Isa::best(),
                values.as_ptr(),
                &from,
                out.as_mut_ptr().cast(),
                &to,
                fill.len(),
            )
        };
        Ok(())
    }

    fn read_into<'a>(
        &self,
        conversion: &Conversion,
        pick: Pick,
        items: Range<usize>,
        item_bytes: usize,
        scratch: &'a mut Vec<u8>,
    ) -> Result<&'a [u8]> {
        let len = items.len().saturating_mul(item_bytes);
        if scratch.capacity() < len {
            *scratch = vec_with_capacity(len)?;
        }
        let out = &mut scratch.spare_capacity_mut()[..len];
        self.read(conversion, pick, items, out)?;
        // SAFETY: `read` wrote all of `out`.
        Ok(unsafe { kernel::written(out) })
    }
}
