//! Columns side by side as one matrix, in one pass.

use std::ops::Range;

use super::Table;
use super::promote::common_dtype;
use crate::column::convert::Conversion;
use crate::column::gather::Selection;
use crate::column::reader::Reader;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::kernel::transpose::Transpose;
use crate::kernel::{Isa, Out, fill, strided, threads};
use crate::layout::{Axes, Layout, checked_size, overlap};
use crate::memory::{Request, scope};
use crate::ptr::SharedPtr;
use crate::tensor::{Options, Tensor};

/// Which of a matrix's axes has adjacent elements.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Order {
    /// Each row is contiguous, as in C.
    #[default]
    RowMajor,
    /// Each column is contiguous, as in Fortran.
    ColumnMajor,
}

impl Table {
    /// A new matrix with one row for each of the table's, cast and filled in the same pass.
    ///
    /// A column of lists or tensors takes as many places as each has elements. Without
    /// [`Options::dtype`], the type is the narrowest that holds every column's type exactly, so
    /// `i32` beside `f32` gives `f64`, and `i64` beside a float or a `u64` is an error.
    pub fn to_matrix(&self, order: Order, options: &Options) -> Result<Tensor> {
        options.copy.decide(Some(CopyReason::NotContiguous))?;
        Matrix::new(self.readers()?, options)?.to_tensor(
            &Selection::Range(0..self.rows),
            order,
            options,
        )
    }

    /// Like [`to_matrix`](Self::to_matrix), into a tensor of the right shape, in its type and with
    /// its strides. It needs what [`Tensor::view_mut`] needs. After an error that names a row, some
    /// of it has been written.
    pub fn write_matrix(&self, out: &mut Tensor, options: &Options) -> Result<()> {
        out.buffer.check_host()?;
        out.buffer.check_writable()?;
        // SAFETY: nothing else holds the memory, and it is borrowed mutably.
        unsafe { self.write_matrix_unchecked(out, options) }
    }

    /// # Safety
    /// The elements of `out` are writable, and nothing else reads or writes them meanwhile, except
    /// through this table, which is refused.
    pub(crate) unsafe fn write_matrix_unchecked(
        &self,
        out: &Tensor,
        options: &Options,
    ) -> Result<()> {
        out.buffer.check_host()?;
        out.buffer.wait(true)?;
        out.check_dtype(options.dtype.unwrap_or(out.dtype))?;
        let matrix = Matrix::new(self.readers()?, &options.clone().dtype(out.dtype))?;
        if out.shape() != [self.rows, matrix.width] {
            return Err(Error::WrongShape {
                expected: vec![self.rows, matrix.width],
                found: out.shape().to_vec(),
            });
        }
        overlap::check_disjoint(&[(&out.layout, out.dtype.size())], |index| index)?;
        let span = out.clone().into_span();
        let aliased = |column: &&Source| {
            column.reader.chunks.iter().any(|chunk| {
                let values = chunk.leaf.values.as_ptr_range();
                values.start.addr().max(span.ptr().addr())
                    < values.end.addr().min(span.ptr().addr() + span.len())
            })
        };
        if let Some(column) = matrix.columns.iter().find(aliased) {
            return Err(Error::invalid(format!(
                "the output shares memory with column {:?}; give it its own",
                column.reader.field.name()
            )));
        }
        // SAFETY: the caller vouches for the elements, which are distinct and apart from the input.
        unsafe { matrix.write(&Selection::Range(0..self.rows), out.buffer.ptr(), &out.layout) }
    }
}

struct Source {
    reader: Reader,
    conversion: Conversion,
    /// Its first place in a row of the matrix.
    place: usize,
}

/// Columns that are ready to be read into a matrix.
pub(crate) struct Matrix {
    columns: Vec<Source>,
    dtype: DType,
    width: usize,
}

/// Scalar columns are transposed this many bytes of each at a time.
const LINE: usize = 4096;
/// And this many columns at a time, which the hardware's prefetcher can still follow. Long output
/// rows compete for the same cache sets, and do better with half as many.
const GROUP: usize = 16;
/// Any other column passes through about this many bytes of scratch at a time.
const SCRATCH: usize = 32 << 10;

impl Matrix {
    pub(crate) fn new(readers: Vec<Reader>, options: &Options) -> Result<Self> {
        let dtype = options.dtype.map_or_else(|| common_dtype(&readers), Ok)?;
        let (mut columns, mut width) = (Vec::with_capacity(readers.len()), 0_usize);
        let typed = options.clone().dtype(dtype);
        for reader in readers {
            // A decimal is rounded only when that was asked for.
            let is_decimal =
                matches!(reader.plan.encoding, crate::column::plan::Encoding::Decimal { .. });
            let conversion = reader.conversion(if is_decimal { options } else { &typed })?;
            let place = width;
            width = checked_size(width.checked_add(reader.widths[0]))?;
            columns.push(Source { reader, conversion, place });
        }
        Ok(Self { columns, dtype, width })
    }

    pub(crate) fn columns(&self) -> usize {
        self.columns.len()
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.width.saturating_mul(self.dtype.size())
    }

    pub(crate) fn to_tensor(
        &self,
        rows: &Selection<'_>,
        order: Order,
        options: &Options,
    ) -> Result<Tensor> {
        let (shape, axes) = match order {
            Order::RowMajor => ([rows.len(), self.width], [0, 1]),
            Order::ColumnMajor => ([self.width, rows.len()], [1, 0]),
        };
        let layout = Layout::row_major(&shape)?.permute(&axes)?;
        let block = scope::allocate(
            &Request::new(&shape, self.dtype, Device::Cpu)?,
            options.allocator.as_ref(),
            None,
        )?;
        // SAFETY: the layout's elements are exactly the block's bytes, and `write` writes them all.
        let buffer =
            unsafe { block.init(|out| self.write(rows, out.as_mut_ptr().cast(), &layout)) }?;
        Ok(Tensor::new(buffer, self.dtype, layout)?)
    }

    /// Writes every element of `layout` over `base`.
    ///
    /// # Safety
    /// The shape is that of the result. The elements are writable, distinct, and not the input's.
    unsafe fn write(&self, rows: &Selection<'_>, base: *mut u8, layout: &Layout) -> Result<()> {
        if layout.is_empty() {
            // There are no values, but there may be nulls or ragged lists to report.
            return self
                .columns
                .iter()
                .try_for_each(|column| column.reader.read_rows(&column.conversion, rows, &mut []));
        }
        let (base, size) = (SharedPtr::new(base), self.dtype.size());
        let cell_bytes = if matches!(rows, Selection::Picks(_)) { 64 } else { 0 };
        let row_bytes = self
            .columns
            .iter()
            .map(|column| {
                (column.reader.widths[0] * size * column.conversion.weight()).max(cell_bytes)
            })
            .sum();
        let grain = if self.width * size < 4096 { 256 } else { 16 };
        threads::for_ranges(rows.len(), row_bytes, grain, &|part| {
            let layout = layout.slice(0, part.clone(), 1)?;
            let mut writer = Writer {
                base: base.get(),
                layout,
                size,
                rows: rows.part(part),
                scratch: Vec::new(),
                isa: Isa::best(),
            };
            // SAFETY: each task has its own rows of the output.
            unsafe { writer.write(&self.columns) }
        })
    }
}

/// One thread's rows of a matrix.
///
/// Its unsafe methods need the elements of `layout` over `base` to be writable, distinct, and used
/// by nothing else. Each writes all the elements of the rows and columns that it is given.
struct Writer<'a> {
    base: *mut u8,
    layout: Layout,
    size: usize,
    rows: Selection<'a>,
    scratch: Vec<u8>,
    isa: Isa,
}

impl Writer<'_> {
    unsafe fn write(&mut self, columns: &[Source]) -> Result<()> {
        let [down, across] = [0, 1].map(|axis| self.layout.strides()[axis]);
        let is_scalar = |column: &Source| column.reader.widths[0] == 1;
        let all = 0..self.rows.len();
        // SAFETY: passed on from the caller. Each branch has checked the strides that it needs.
        unsafe {
            if down == 1 || (all.len() == 1 && across != 1) {
                return columns.iter().try_for_each(|column| match is_scalar(column) {
                    true => column.reader.read_rows(
                        &column.conversion,
                        &self.rows,
                        self.run(0, column.place, all.len()),
                    ),
                    false => self.any(column, all.clone()),
                });
            }
            if across != 1 || down < 0 {
                return columns.iter().try_for_each(|column| self.any(column, all.clone()));
            }
            let mut start = 0;
            while start < all.end {
                let rows = start..self.block_end(&columns[0].reader, start);
                for alike in columns.chunk_by(|a, b| is_scalar(a) && is_scalar(b)) {
                    match alike {
                        [column] if !is_scalar(column) => self.wide(column, rows.clone())?,
                        _ => self.scalars(alike, rows.clone())?,
                    }
                }
                start = rows.end;
            }
        }
        Ok(())
    }

    /// A block stays inside one chunk, where its columns can be read as they lie.
    fn block_end(&self, reader: &Reader, start: usize) -> usize {
        let end = self.rows.len().min(start + LINE.div_ceil(self.size));
        match &self.rows {
            Selection::Range(rows) => {
                end.min(reader.starts[reader.chunk_of(rows.start + start) + 1] - rows.start)
            }
            Selection::Picks(_) => end,
        }
    }

    fn at(&self, row: usize, place: usize) -> *mut u8 {
        self.base.wrapping_add(
            self.layout.position(&[row, place]).expect("the element is in the matrix") * self.size,
        )
    }

    /// # Safety
    /// These `len` elements are adjacent, and no other slice of them is in use.
    unsafe fn run<'a>(&self, row: usize, place: usize, len: usize) -> &'a mut Out {
        // SAFETY: passed on from the caller.
        unsafe { std::slice::from_raw_parts_mut(self.at(row, place).cast(), len * self.size) }
    }

    /// Adjacent columns of one value each, into rows of adjacent elements.
    unsafe fn scalars(&mut self, mut columns: &[Source], rows: Range<usize>) -> Result<()> {
        let (selection, line_bytes) = (self.rows.part(rows.clone()), rows.len() * self.size);
        let first = columns[0].reader.nth(&selection, 0);
        let long_rows = self.layout.shape()[1] * self.size >= 512;
        let group = if long_rows { GROUP / 2 } else { GROUP }.max(32 / self.size);
        // The gap keeps the lines out of each other's cache sets.
        let pitch = line_bytes + 64;
        let mut lines = smallvec::SmallVec::<[*const u8; 64]>::new();
        while !columns.is_empty() {
            // The last group takes in a remainder that would be too narrow for a tile.
            let (now, later) = columns.split_at(if columns.len() < group + group / 2 {
                columns.len()
            } else {
                group
            });
            lines.clear();
            let (mut scratch, mut with_nulls) = (None, Axes::new());
            for (index, Source { reader, conversion, .. }) in now.iter().enumerate() {
                let as_it_lies = matches!(selection, Selection::Range(_)).then(|| {
                    conversion
                        .borrow(&reader.chunks[first.chunk], first.row..first.row + rows.len())
                });
                lines.push(match as_it_lies.flatten() {
                    Some(line) => {
                        with_nulls.extend(
                            reader.chunks[first.chunk]
                                .leaf
                                .nulls
                                .as_ref()
                                .zip(conversion.fill())
                                .map(|nulls| (index, nulls)),
                        );
                        line.as_ptr()
                    }
                    None => {
                        let scratch = *match &mut scratch {
                            Some(scratch) => scratch,
                            none => none.insert(self.scratch(now.len() * pitch)?.as_mut_ptr()),
                        };
                        // SAFETY: each column has its own part of the scratch.
                        let line = unsafe {
                            std::slice::from_raw_parts_mut(scratch.add(index * pitch), line_bytes)
                        };
                        reader.read_rows(conversion, &selection, line)?;
                        line.as_ptr().cast()
                    }
                });
            }
            let (out, out_step) = (
                self.at(rows.start, now[0].place),
                self.layout.strides()[0].unsigned_abs().wrapping_mul(self.size),
            );
            // SAFETY: each line has a value for each row, and the rows have room for each line.
            unsafe {
                Transpose { lines: &lines[..], count: now.len(), len: rows.len(), out, out_step }
                    .run(self.isa, self.size)
            };
            // Filled while the block is in the cache, which spares these columns the scratch.
            for (index, (nulls, value)) in with_nulls {
                let validity = nulls.buffer().bit_chunks(nulls.offset() + first.row, rows.len());
                // SAFETY: these are the column's places in the rows that were just written.
                unsafe {
                    fill::over_spaced_nulls(&validity, value, out.add(index * self.size), out_step)
                };
            }
            columns = later;
        }
        Ok(())
    }

    /// One column of many values, into rows of adjacent elements.
    unsafe fn wide(&mut self, column: &Source, mut rows: Range<usize>) -> Result<()> {
        let width = column.reader.widths[0];
        // SAFETY: passed on from the caller.
        unsafe {
            if width * self.size < 1024 || column.reader.plan.is_permuted() {
                return self.any(column, rows);
            }
            rows.try_for_each(|row| {
                column.reader.read_rows(
                    &column.conversion,
                    &self.rows.part(row..row + 1),
                    self.run(row, column.place, width),
                )
            })
        }
    }

    /// Any column into any strides, by way of the scratch.
    unsafe fn any(
        &mut self,
        Source { reader, conversion, place }: &Source,
        rows: Range<usize>,
    ) -> Result<()> {
        let row_bytes = reader.widths[0] * self.size;
        let step = (SCRATCH / row_bytes.max(1)).max(1);
        let logical: Axes<usize> =
            [0].into_iter().chain(reader.plan.permutation.iter().map(|axis| axis + 1)).collect();
        for start in rows.clone().step_by(step) {
            let part = start..rows.end.min(start + step);
            let selection = self.rows.part(part.clone());
            let scratch = self.scratch(part.len() * row_bytes)?;
            reader.read_rows(conversion, &selection, scratch)?;
            let scratch = scratch.as_ptr().cast();
            let from = Layout::row_major(&[&[part.len()], &reader.dims[..]].concat())?
                .permute(&logical)?;
            let to = self
                .layout
                .slice(0, part, 1)?
                .slice(1, *place..place + reader.widths[0], 1)?
                .reshape(from.shape())?;
            // SAFETY: the scratch was just written, and `to` is a part of our own elements.
            unsafe { strided::copy(self.isa, scratch, &from, self.base, &to, self.size) };
        }
        Ok(())
    }

    fn scratch(&mut self, len: usize) -> Result<&mut Out> {
        if self.scratch.capacity() < len {
            self.scratch = crate::memory::vec_with_capacity(len)?;
        }
        Ok(&mut self.scratch.spare_capacity_mut()[..len])
    }
}
