//! A small matrix from columns of plain numbers, with nothing to set up for each column.

use smallvec::SmallVec;

use super::values::Converter;
use crate::array::Node;
use crate::column::leaf::Leaf;
use crate::column::storage::{Encoding, flat_encoding};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::cast::Cast;
use crate::kernel::{Grid, Isa, Out, Scratch};

/// Columns are transposed this many bytes of each at a time, and at least this many of them.
const LINE: usize = 4096;
const GROUP: usize = 16;
const MOST_LINES: usize = 64;

/// A column of integers, floats or bools, without an extension type.
#[derive(Clone, Copy)]
pub(crate) struct Flat(Encoding);

impl Flat {
    #[inline]
    pub(crate) fn of(field: &arrow_schema::Field) -> Option<Self> {
        flat_encoding(field).map(Self)
    }

    #[inline]
    pub(crate) fn dtype(self) -> DType {
        self.0.dtype()
    }

    /// Writes the next `rows` of a grid of `dtype`, from the array on the host that `node` gives for each
    /// of the `columns`. An error does not say what is wrong, which the general way then finds out.
    pub(crate) fn write<'a>(
        (columns, node): (&[Self], impl Fn(usize) -> &'a Node),
        rows: usize,
        (dtype, fill): (DType, Option<&[u8]>),
        grid: &mut Grid<'_>,
    ) -> Result<()> {
        let (isa, size, mut scratch) = (Isa::best(), dtype.size(), Scratch::default());
        let leaf =
            |index: usize| Leaf { node: node(index), encoding: columns[index].0, bytes: None };
        let read = |index: usize, rows, out: &mut Out<'_>| {
            let cast = Cast::new(isa, columns[index].dtype(), dtype);
            let is_read = cast.is_some_and(|cast| {
                Converter { cast, fill, isa }.read(leaf(index), rows, out).is_ok()
            });
            is_read.then_some(()).ok_or(Error::Overflow)
        };
        if !grid.has_adjacent_rows() {
            return grid.band(rows, |band| {
                (0..columns.len())
                    .try_for_each(|index| band.push_column(|out| read(index, 0..rows, out)))
            });
        }
        for start in (0..rows).step_by(LINE / size) {
            let rows = start..rows.min(start + LINE / size);
            let (line_bytes, mut first) = (rows.len() * size, 0);
            let group = if line_bytes <= 512 { MOST_LINES } else { GROUP.max(32 / size) };
            let stored = |index: usize| {
                let is_ready =
                    columns[index].0 == Encoding::Plain(dtype) && !node(index).may_have_nulls();
                if is_ready { leaf(index).bytes(rows.clone()) } else { &[] }
            };
            grid.band(rows.len(), |band| {
                while first < columns.len() {
                    // The last group takes in a remainder that would be too narrow for a tile.
                    let end = if columns.len() - first < group + GROUP / 2 {
                        columns.len()
                    } else {
                        first + group
                    };
                    let mut lines: SmallVec<[&[u8]; 2 * MOST_LINES]> = SmallVec::new();
                    (first..end).for_each(|index| lines.push(stored(index)));
                    let staged = lines.iter().filter(|line| line.is_empty()).count();
                    // The gap keeps the lines out of each other's cache sets.
                    let scratch = scratch.fill(staged * (line_bytes + 64), |out| {
                        let mut missing =
                            (first..end).zip(&lines).filter(|(_, line)| line.is_empty());
                        missing.try_for_each(|(index, _)| {
                            read(index, rows.clone(), out).map(|()| out.push(&[0; 64]))
                        })
                    })?;
                    let missing = lines.iter_mut().filter(|line| line.is_empty());
                    missing
                        .zip(scratch.chunks(line_bytes + 64))
                        .for_each(|(line, staged)| *line = &staged[..line_bytes]);
                    band.push_lines(isa, &lines);
                    first = end;
                }
                Ok(())
            })?;
        }
        Ok(())
    }
}
