//! Columns side by side, in one pass.

use std::ops::Range;

use arrow_buffer::bit_chunk_iterator::BitChunks;
use arrow_schema::FieldRef;
use smallvec::SmallVec;

use super::gather::stored;
use super::rows::Pass;
use super::values::Converter;
use crate::column::input::{ResolvedColumn, Selection};
use crate::column::job::{Content, Job};
use crate::column::schema::Encoding;
use crate::column::walk::Leaf;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::cast::Cast;
use crate::kernel::{Band, Grid, Isa, Out, Scratch};
use crate::layout::{Axes, Layout};

/// Scalar columns are transposed this many bytes of each at a time.
const LINE: usize = 4096;
/// This many columns are transposed together, which the hardware's prefetcher can still follow. Long output
/// rows compete for the same cache sets, and do better with half as many.
const GROUP: usize = 16;
/// This many columns are transposed together if their lines are so short that all stay in the cache.
const MOST_LINES: usize = 64;
/// A column of lists passes through about this many bytes of scratch at a time.
const SCRATCH: usize = 128 << 10;

/// Writes all of `grid`, which has the shape of the job's matrix. An error is the first of the leftmost
/// column that has one, whichever the threads happened to meet first.
pub(crate) fn write(job: &Job<'_>, grid: &mut Grid<'_>) -> Result<()> {
    write_bands(job, grid).or_else(|error| {
        let mut scratch = Scratch::default();
        let check =
            |column| Pass::new(column, Content::Values).check_stacked(&job.rows, &mut scratch);
        job.columns.iter().try_for_each(check).and(Err(error))
    })
}

fn write_bands(job: &Job<'_>, grid: &mut Grid<'_>) -> Result<()> {
    let (size, [rows, width]) = (job.dtype.size(), grid.shape());
    let cell_bytes = if matches!(job.rows, Selection::Picks(_)) { 64 } else { 0 };
    let mut row_bytes = 0_usize;
    for column in job.columns {
        match column.width(0) {
            0 => Pass::new(column, Content::Values).check(&job.rows)?,
            width => {
                row_bytes =
                    row_bytes.saturating_add((width * size * column.weight()).max(cell_bytes));
            }
        }
    }
    if rows == 0 || width == 0 {
        return grid.band(rows, |band| band.push_nothing());
    }
    let group = if width * size >= 512 { GROUP / 2 } else { GROUP }.max(32 / size);
    grid.share_rows(row_bytes, |part, grid| {
        let (rows, scratch, isa) = (job.rows.part(part), Scratch::default(), Isa::best());
        Writer { columns: job.columns, size, group, isa, scratch }.write(&rows, grid)
    })
}

/// One thread's part of the work.
struct Writer<'a> {
    columns: &'a [ResolvedColumn],
    size: usize,
    /// How many scalar columns are transposed together.
    group: usize,
    isa: Isa,
    scratch: Scratch,
}

impl<'a> Writer<'a> {
    fn pass(&self, column: &'a ResolvedColumn) -> Pass<'a> {
        Pass { column, content: Content::Values, isa: self.isa }
    }

    fn write(&mut self, rows: &Selection<'_>, grid: &mut Grid<'_>) -> Result<()> {
        let is_scalar = |column: &ResolvedColumn| column.width(0) == 1;
        let by_columns =
            grid.has_adjacent_columns() && (rows.len() > 1 || !grid.has_adjacent_rows());
        let by_rows = !by_columns && grid.has_adjacent_rows();
        let needs_scratch = |column: &&ResolvedColumn| match column.width(0) {
            1 => !by_rows && !by_columns,
            _ => !by_rows || is_staged(column, self.size),
        };
        let widest = self.columns.iter().filter(needs_scratch).map(|column| column.width(0)).max();
        let height =
            widest.map_or(usize::MAX, |width| (SCRATCH / (width * self.size).max(1)).max(1));
        let height = if by_rows { height.min(LINE.div_ceil(self.size)) } else { height };
        let (mut start, columns) = (0, self.columns);
        while start < rows.len() {
            let band = self.band_at(rows, start, height, by_rows);
            let rows = rows.part(band.clone());
            grid.band(band.len(), |band| {
                columns.chunk_by(|a, b| by_rows && is_scalar(a) && is_scalar(b)).try_for_each(
                    |alike| {
                        let pass = self.pass(&alike[0]);
                        match alike[0].width(0) {
                            0 => Ok(()),
                            1 if by_rows => self.transpose(alike, &rows, band),
                            1 if by_columns => band.push_column(|out| pass.read_rows(&rows, out)),
                            width if by_rows && !is_staged(pass.column, self.size) => band
                                .push_rows(width, |row, out| {
                                    pass.read_rows(&rows.part(row..row + 1), out)
                                }),
                            _ => self.stage(pass, &rows, band),
                        }
                    },
                )
            })?;
            start = band.end;
        }
        Ok(())
    }

    /// The next band of rows. One that is transposed ends with its chunk, so that it can be read in place.
    fn band_at(
        &self,
        rows: &Selection<'_>,
        start: usize,
        height: usize,
        by_rows: bool,
    ) -> Range<usize> {
        let end = rows.len().min(start.saturating_add(height));
        let (Selection::Range(rows), true) = (rows, by_rows) else { return start..end };
        let (chunk, _) = self.columns[0].place_of(rows.start + start);
        start..end.min(self.columns[0].input().starts()[chunk + 1] - rows.start)
    }

    /// Transposes adjacent columns of one value each into a row-major band.
    fn transpose(
        &mut self,
        columns: &'a [ResolvedColumn],
        rows: &Selection<'_>,
        band: &mut Band<'_>,
    ) -> Result<()> {
        let first = match rows {
            Selection::Range(rows) => Some(columns[0].place_of(rows.start)),
            Selection::Picks(_) => None,
        };
        let (len, isa) = (rows.len(), self.isa);
        for columns in groups(columns.len(), self.group).map(|group| &columns[group]) {
            let stored = |index: usize| as_stored(&columns[index], first?, len);
            let read = |index: usize, out: &mut Out<'_>| {
                Pass { column: &columns[index], content: Content::Values, isa }.read_rows(rows, out)
            };
            push_lines(band, 0..columns.len(), len * self.size, &mut self.scratch, stored, read)?;
            // Filled while the band is in the cache, which spares these columns the scratch.
            for (index, column) in columns.iter().enumerate().filter(|(_, it)| it.has_null_values())
            {
                if let Some(((chunk, row), _)) = first.zip(stored(index))
                    && let Some(nulls) = column.input().chunks()[chunk].rows().leaf().nulls()
                    && let Some(fill) = column.fill(0)
                {
                    let bits = BitChunks::new(nulls.bits, nulls.offset + row, len);
                    band.fill_nulls(columns.len() - index, &bits, fill);
                }
            }
        }
        Ok(())
    }

    /// Copies any column into the scratch, and from there into a band with any strides.
    fn stage(&mut self, pass: Pass<'_>, rows: &Selection<'_>, band: &mut Band<'_>) -> Result<()> {
        let mut from = Layout::row_major(&[&[rows.len()], pass.column.dims()].concat())?;
        if let Some(axes) = pass.column.input().row_type().permutation() {
            from = from.permute(
                &[0].into_iter().chain(axes.iter().map(|axis| axis + 1)).collect::<Axes<_>>(),
            )?;
        }
        let values = self.scratch.fill(from.len() * self.size, |out| pass.read_rows(rows, out))?;
        band.push_strided(self.isa, values, &from)
    }
}

/// Writes the next `rows` of a grid, from columns of one number each that have not been resolved. For each
/// index up to the grid's width, `column` gives the field and the values.
pub(crate) fn write_plain<'a>(
    column: impl Fn(usize) -> (&'a FieldRef, Leaf<'a>),
    rows: usize,
    (dtype, fill): (DType, Option<&[u8]>),
    grid: &mut Grid<'_>,
) -> Result<()> {
    let (isa, size, width, mut scratch) =
        (Isa::best(), dtype.size(), grid.shape()[1], Scratch::default());
    let read = |index: usize, rows, out: &mut Out<'_>| {
        let (field, leaf) = column(index);
        let (name, from) = (field.name(), leaf.encoding.dtype());
        let unsupported = || Error::UnsupportedCast { column: Some(name.clone()), from, to: dtype };
        let cast = Cast::new(isa, from, dtype).ok_or_else(unsupported)?;
        Converter { cast, fill, isa }.read(leaf, rows, out).map_err(|it| it.into_error(name, 0))
    };
    if !grid.has_adjacent_rows() {
        return grid.band(rows, |band| {
            (0..width).try_for_each(|index| band.push_column(|out| read(index, 0..rows, out)))
        });
    }
    (0..rows).step_by(LINE / size).try_for_each(|start| {
        let rows = start..rows.min(start + LINE / size);
        let line_bytes = rows.len() * size;
        let stored = |index: usize| {
            let leaf = column(index).1;
            let is_ready = leaf.encoding == Encoding::Plain(dtype) && !leaf.may_have_nulls();
            is_ready.then(|| leaf.bytes(rows.clone()))
        };
        let group = if line_bytes <= 512 { MOST_LINES } else { GROUP.max(32 / size) };
        grid.band(rows.len(), |band| {
            groups(width, group).try_for_each(|columns| {
                let read = |index, out: &mut Out<'_>| read(index, rows.clone(), out);
                push_lines(band, columns, line_bytes, &mut scratch, stored, read)
            })
        })
    })
}

/// Cuts `columns` into groups of `size`. The last takes in a remainder that would be too narrow for a tile.
fn groups(columns: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    let count = (columns / size + usize::from(columns % size >= size.min(GROUP) / 2)).max(1);
    (0..count).map(move |it| it * size..if it + 1 == count { columns } else { (it + 1) * size })
}

/// Transposes a group of `columns` into the band. A column's line of `line_bytes` is used where it is
/// `stored`, or else is `read` into the scratch.
#[inline]
fn push_lines<'a>(
    band: &mut Band<'_>,
    columns: Range<usize>,
    line_bytes: usize,
    scratch: &mut Scratch,
    stored: impl Fn(usize) -> Option<&'a [u8]>,
    read: impl Fn(usize, &mut Out<'_>) -> Result<()>,
) -> Result<()> {
    let mut lines = SmallVec::<[&[u8]; 2 * MOST_LINES]>::new();
    columns.clone().for_each(|index| lines.push(stored(index).unwrap_or_default()));
    let staged = lines.iter().filter(|line| line.is_empty()).count();
    // The gap keeps the lines out of each other's cache sets.
    let scratch = scratch.fill(staged * (line_bytes + 64), |out| {
        let mut missing = columns.zip(&lines).filter(|(_, line)| line.is_empty());
        missing.try_for_each(|(index, _)| read(index, out).map(|()| out.push(&[0; 64])))
    })?;
    let missing = lines.iter_mut().filter(|line| line.is_empty());
    missing
        .zip(scratch.chunks(line_bytes + 64))
        .for_each(|(line, staged)| *line = &staged[..line_bytes]);
    band.push_lines(Isa::best(), &lines);
    Ok(())
}

/// Whether a column of lists goes through the scratch, though rows could be written one by one.
fn is_staged(column: &ResolvedColumn, size: usize) -> bool {
    let is_short = (2..1024_usize.div_ceil(size)).contains(&column.width(0));
    is_short || column.input().row_type().permutation().is_some()
}

/// The stored bytes of `len` rows of one value each, if they need no cast. They may have nulls that
/// the caller fills afterwards.
#[inline]
fn as_stored(column: &ResolvedColumn, (chunk, row): (usize, usize), len: usize) -> Option<&[u8]> {
    let chunk = &column.input().chunks()[chunk];
    let can_fill = !column.has_null_values()
        || chunk.rows().leaf().nulls().is_none()
        || (column.fill(0).is_some() && chunk.rows().is_leaf());
    (column.is_stored_as_read() && can_fill).then(|| stored(chunk, row..row + len, 1))?
}
