//! Columns side by side, in one pass.

use std::ops::Range;

use arrow_buffer::bit_chunk_iterator::BitChunks;
use smallvec::SmallVec;

use super::gather::stored;
use super::rows::Pass;
use crate::column::job::{Content, Job};
use crate::column::reader::{Pick, Reader, Selection};
use crate::error::{Error, Result};
use crate::kernel::{Band, Grid, Isa, Scratch};
use crate::layout::{Axes, Layout};

/// Scalar columns are transposed this many bytes of each at a time.
const LINE: usize = 4096;
/// And this many columns at a time, which the hardware's prefetcher can still follow. Long output
/// rows compete for the same cache sets, and do better with half as many.
const GROUP: usize = 16;
/// Any other column passes through about this many bytes of scratch at a time.
const SCRATCH: usize = 128 << 10;

/// Writes all of `grid`, which has the shape of the job's matrix. An error is the first of the leftmost
/// column that has one, whichever the threads happened to meet first.
pub(in crate::column) fn write(job: &Job<'_>, grid: &mut Grid<'_>) -> Result<()> {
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
    columns: &'a [Reader],
    size: usize,
    /// How many scalar columns are transposed together.
    group: usize,
    isa: Isa,
    scratch: Scratch,
}

impl<'a> Writer<'a> {
    fn pass(&self, column: &'a Reader) -> Pass<'a> {
        Pass { column, content: Content::Values, isa: self.isa }
    }

    fn write(&mut self, rows: &Selection<'_>, grid: &mut Grid<'_>) -> Result<()> {
        let is_scalar = |column: &Reader| column.width(0) == 1;
        let by_columns =
            grid.has_adjacent_columns() && (rows.len() > 1 || !grid.has_adjacent_rows());
        let by_rows = !by_columns && grid.has_adjacent_rows();
        let needs_scratch = |column: &&Reader| match column.width(0) {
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

    /// A band that is transposed stays inside one chunk, where its columns can be read as they lie.
    fn band_at(
        &self,
        rows: &Selection<'_>,
        start: usize,
        height: usize,
        by_rows: bool,
    ) -> Range<usize> {
        let end = rows.len().min(start.saturating_add(height));
        let (Selection::Range(rows), true) = (rows, by_rows) else { return start..end };
        let chunks = self.columns[0].chunks();
        start..end.min(chunks.starts()[chunks.chunk_of(rows.start + start) + 1] - rows.start)
    }

    /// Adjacent columns of one value each, into rows of adjacent elements.
    fn transpose(
        &mut self,
        mut columns: &'a [Reader],
        rows: &Selection<'_>,
        band: &mut Band<'_>,
    ) -> Result<()> {
        let first = if let Selection::Range(rows) = rows {
            Some(columns[0].pick(rows.start))
        } else {
            None
        };
        let (len, line_bytes, isa) = (rows.len(), rows.len() * self.size, self.isa);
        while !columns.is_empty() {
            // The last group takes in a remainder that would be too narrow for a tile.
            let count = if columns.len() < self.group + self.group / 2 {
                columns.len()
            } else {
                self.group
            };
            let (now, later) = columns.split_at(count);
            let mut lines: SmallVec<[&[u8]; 64]> = SmallVec::new();
            lines.extend(
                now.iter()
                    .map(|column| as_stored(column, first?, len))
                    .map(Option::unwrap_or_default),
            );
            let staged = lines.iter().filter(|line| line.is_empty()).count();
            let mut with_nulls = Axes::new();
            if let Some(Pick { chunk, row }) = first {
                let borrowed = now.iter().enumerate().filter(|&(index, column)| {
                    column.has_null_values() && !lines[index].is_empty()
                });
                with_nulls.extend(borrowed.filter_map(|(index, column)| {
                    let nulls = column.chunks().list()[chunk].rows().leaf().nulls()?;
                    Some((count - index, nulls.bits, nulls.offset + row, column.fill(0)?))
                }));
            }
            // The gap keeps the lines out of each other's cache sets.
            let scratch = self.scratch.fill(staged * (line_bytes + 64), |out| {
                for (column, _) in now.iter().zip(&lines).filter(|(_, line)| line.is_empty()) {
                    Pass { column, content: Content::Values, isa }.read_rows(rows, out)?;
                    out.push(&[0; 64]);
                }
                Ok::<_, Error>(())
            })?;
            let missing = lines.iter_mut().filter(|line| line.is_empty());
            missing
                .zip(scratch.chunks(line_bytes + 64))
                .for_each(|(line, staged)| *line = &staged[..line_bytes]);
            band.push_lines(isa, &lines);
            // Filled while the band is in the cache, which spares these columns the scratch.
            for (back, bits, offset, fill) in with_nulls {
                band.fill_nulls(back, &BitChunks::new(bits, offset, len), fill);
            }
            columns = later;
        }
        Ok(())
    }

    /// Any column into any strides, by way of the scratch.
    fn stage(&mut self, pass: Pass<'_>, rows: &Selection<'_>, band: &mut Band<'_>) -> Result<()> {
        let mut from = Layout::row_major(&[&[rows.len()], pass.column.dims()].concat())?;
        if let Some(axes) = pass.column.chunks().row_type().permutation() {
            from = from.permute(
                &[0].into_iter().chain(axes.iter().map(|axis| axis + 1)).collect::<Axes<_>>(),
            )?;
        }
        let values = self.scratch.fill(from.len() * self.size, |out| pass.read_rows(rows, out))?;
        band.push_strided(self.isa, values, &from)
    }
}

/// Whether a column of lists goes through the scratch, though rows could be written one by one.
fn is_staged(column: &Reader, size: usize) -> bool {
    let is_short = (2..1024_usize.div_ceil(size)).contains(&column.width(0));
    is_short || column.chunks().row_type().permutation().is_some()
}

/// The bytes of `len` rows of one value each, if they are the result as they lie, but for nulls that
/// the caller can fill.
#[inline]
fn as_stored(column: &Reader, Pick { chunk, row }: Pick, len: usize) -> Option<&[u8]> {
    let chunk = &column.chunks().list()[chunk];
    let can_fill = !column.has_null_values()
        || chunk.rows().leaf().nulls().is_none()
        || (column.fill(0).is_some() && chunk.rows().is_leaf());
    (column.is_stored_as_read() && can_fill).then(|| stored(chunk, row..row + len, 1))?
}
