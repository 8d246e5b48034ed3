//! Writing a matrix of any strides from safe code, a band of rows at a time.

use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow_buffer::bit_chunk_iterator::BitChunks;

use super::transpose::Transpose;
use super::{Isa, Out, by_width, fill, strided, threads};
use crate::error::Result;
use crate::layout::Layout;
use crate::ptr::SharedPtr;

/// A cursor over a matrix's rows, which counts them as [`Out`] counts bytes.
///
/// Its elements are writable, distinct, and used by nothing else while it lives.
pub(crate) struct Grid<'a> {
    /// The first element of the first row that is still to be written.
    next: SharedPtr,
    rows: usize,
    width: usize,
    /// The steps between rows and between columns, in elements.
    strides: [isize; 2],
    size: usize,
    /// Invariant, so that a closure cannot swap the grid that it is given for another.
    _borrow: PhantomData<fn(&'a ()) -> &'a ()>,
}

/// Some rows of a [`Grid`], which are written from their first column to their last.
pub(crate) struct Band<'a> {
    grid: Grid<'a>,
    /// The columns before this one are written.
    column: usize,
}

impl Grid<'_> {
    /// # Safety
    /// The `size`-byte elements of `layout` over `base` are writable, distinct, and used by nothing
    /// else while the grid lives.
    pub(crate) unsafe fn from_raw(base: *mut u8, layout: &Layout, size: usize) -> Result<Self> {
        let [rows, width] = layout.dims()?;
        let next = SharedPtr::new(base.wrapping_add(layout.offset() * size));
        let strides = [layout.strides()[0], layout.strides()[1]];
        Ok(Self { next, rows, width, strides, size, _borrow: PhantomData })
    }

    /// Appends a dense matrix to `out`, by rows or by columns. `write` has to write every row.
    pub(crate) fn append_to(
        out: &mut Out<'_>,
        [rows, width]: [usize; 2],
        by_columns: bool,
        size: usize,
        write: impl FnOnce(&mut Grid<'_>) -> Result<()>,
    ) -> Result<()> {
        let len = crate::layout::element_count(&[rows, width, size])?;
        let strides = if by_columns { [1, rows as isize] } else { [width as isize, 1] };
        let write = |base: *mut u8| {
            let next = SharedPtr::new(base);
            let mut grid = Grid { next, rows, width, strides, size, _borrow: PhantomData };
            write(&mut grid)?;
            assert_eq!(grid.rows, 0, "a copy left some of its output unwritten");
            Ok(())
        };
        // SAFETY: the grid's elements are exactly these bytes, and it has counted every row.
        unsafe { out.append(len, write) }
    }

    /// The rows that are still to be written, and the columns.
    pub(crate) fn shape(&self) -> [usize; 2] {
        [self.rows, self.width]
    }

    /// Whether [`Band::push_column`] can serve.
    pub(crate) fn has_adjacent_columns(&self) -> bool {
        self.strides[0] == 1 || self.rows == 1
    }

    /// Whether [`Band::push_lines`] and [`Band::push_rows`] can serve.
    pub(crate) fn has_adjacent_rows(&self) -> bool {
        self.strides[1] == 1 && self.strides[0] >= 0
    }

    fn at(&self, row: usize, column: usize) -> *mut u8 {
        let position = row as isize * self.strides[0] + column as isize * self.strides[1];
        self.next.get().wrapping_offset(position.wrapping_mul(self.size as isize))
    }

    /// Another grid over some of the rows, which only that one may then write.
    fn part(&self, rows: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        let next = SharedPtr::new(self.at(rows.start, 0));
        Self { next, rows: rows.len(), ..*self }
    }

    /// Lets threads `write` ranges of the remaining rows, each of which moves about `row_bytes`.
    pub(crate) fn share_rows(
        &mut self,
        row_bytes: usize,
        write: impl Fn(Range<usize>, &mut Grid<'_>) -> Result<()> + Sync,
    ) -> Result<()> {
        let grain = if self.width * self.size < 4096 { 256 } else { 16 };
        let (mut taken, written, whole) = (0, AtomicUsize::new(0), &*self);
        let mut part = |rows: Range<usize>| {
            taken += rows.len();
            whole.part(taken - rows.len()..taken)
        };
        threads::for_parts(whole.rows, row_bytes, grain, &mut part, &|rows,
                                                                      mut part|
         -> Result<()> {
            let before = part.rows;
            write(rows, &mut part)?;
            written.fetch_add(before - part.rows, Ordering::Relaxed);
            Ok(())
        })?;
        assert_eq!(written.into_inner(), self.rows, "a copy left some of its output unwritten");
        self.rows = 0;
        Ok(())
    }

    /// Lets `write` fill the next `rows`, of which it has to write every column.
    #[inline]
    pub(crate) fn band(
        &mut self,
        rows: usize,
        write: impl FnOnce(&mut Band<'_>) -> Result<()>,
    ) -> Result<()> {
        let mut band = Band { grid: self.part(0..rows), column: 0 };
        write(&mut band)?;
        assert_eq!(band.column, self.width, "a copy left some of its output unwritten");
        if rows < self.rows {
            self.next = SharedPtr::new(self.at(rows, 0));
        }
        self.rows -= rows;
        Ok(())
    }
}

impl Band<'_> {
    /// The first element of the next `count` columns, which have to exist.
    fn room(&self, count: usize) -> *mut u8 {
        assert!(count <= self.grid.width - self.column && count > 0 && self.grid.rows > 0);
        self.grid.at(0, self.column)
    }

    /// Lets `write` fill the `len` adjacent elements at `start`.
    ///
    /// # Safety
    /// They are elements of this band.
    unsafe fn fill(
        &mut self,
        start: *mut u8,
        len: usize,
        write: impl FnOnce(&mut Out<'_>) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller vouches for the range, and the band is borrowed mutably.
        let bytes = unsafe { std::slice::from_raw_parts_mut(start.cast(), len * self.grid.size) };
        Out::fill(bytes, write).map(drop)
    }

    /// Ends a band that has no elements.
    pub(crate) fn push_nothing(&mut self) -> Result<()> {
        assert!(self.grid.rows == 0 || self.grid.width == 0);
        self.column = self.grid.width;
        Ok(())
    }

    /// Appends one column, whose elements have to be adjacent.
    pub(crate) fn push_column(
        &mut self,
        write: impl FnOnce(&mut Out<'_>) -> Result<()>,
    ) -> Result<()> {
        assert!(self.grid.has_adjacent_columns());
        // SAFETY: the column exists, and its elements are adjacent.
        unsafe { self.fill(self.room(1), self.grid.rows, write) }?;
        self.column += 1;
        Ok(())
    }

    /// Appends `count` columns, one row at a time.
    pub(crate) fn push_rows(
        &mut self,
        count: usize,
        mut write: impl FnMut(usize, &mut Out<'_>) -> Result<()>,
    ) -> Result<()> {
        assert!(
            self.grid.has_adjacent_rows() && (1..=self.grid.width - self.column).contains(&count)
        );
        for row in 0..self.grid.rows {
            // SAFETY: there is at least one column, all exist, and they are adjacent within a row.
            unsafe { self.fill(self.grid.at(row, self.column), count, |out| write(row, out)) }?;
        }
        self.column += count;
        Ok(())
    }

    /// Appends a column for each line, by transposing them.
    pub(crate) fn push_lines(&mut self, isa: Isa, lines: &[&[u8]]) {
        let Grid { rows: len, size, strides: [down, _], .. } = self.grid;
        assert!(self.grid.has_adjacent_rows() && lines.iter().all(|line| line.len() == len * size));
        let (count, out_step) = (lines.len(), down.unsigned_abs().wrapping_mul(size));
        // SAFETY: each line has a value for each row, and each row has room for each line. The lines
        // are borrowed, so they are not the band's memory.
        unsafe { Transpose { lines, count, len, out: self.room(count), out_step }.run(isa, size) };
        self.column += count;
    }

    /// Writes `value` wherever `validity` is clear, in the column that lies `back` before the next.
    pub(crate) fn fill_nulls(&mut self, back: usize, validity: &BitChunks<'_>, value: &[u8]) {
        fn fixed<const W: usize>(
            grid: &Grid<'_>,
            column: usize,
            bits: &BitChunks<'_>,
            value: &[u8],
        ) {
            any(grid, column, bits, &bytemuck::pod_read_unaligned::<[u8; W]>(value));
        }
        #[inline(always)]
        fn any(grid: &Grid<'_>, column: usize, validity: &BitChunks<'_>, value: &[u8]) {
            assert!(column < grid.width && value.len() == grid.size);
            let (first, rows) = (grid.at(0, column), grid.rows);
            let step = grid.strides[0].wrapping_mul(grid.size as isize);
            fill::for_each_null(validity, |row| {
                assert!(row < rows);
                // SAFETY: the row and the column exist, and `value` is one element.
                unsafe {
                    let element = first.offset(row as isize * step);
                    element.copy_from_nonoverlapping(value.as_ptr(), value.len());
                }
            });
        }
        let (grid, column) = (&self.grid, self.column - back);
        by_width!(
            value.len(),
            fixed(grid, column, validity, value),
            any(grid, column, validity, value)
        );
    }

    /// Appends the elements of `from` over `source`: the first axis runs along the rows, and the
    /// others become columns in row-major order.
    pub(crate) fn push_strided(&mut self, isa: Isa, source: &[u8], from: &Layout) -> Result<()> {
        let Grid { rows, size, strides, .. } = self.grid;
        let count = from.len() / rows;
        from.check_within(size, source.len())?;
        let to = Layout::from_lowest(&[rows, count], &strides)?.reshape(from.shape())?;
        let lowest = self.room(count).wrapping_sub(to.offset() * size);
        // SAFETY: `to` over `lowest` is the band's next `count` columns, in the shape of `from`. That
        // lies within the source, which is borrowed and so is not the band's memory.
        unsafe { strided::copy(isa, source.as_ptr(), from, lowest, &to, size) };
        self.column += count;
        Ok(())
    }
}
