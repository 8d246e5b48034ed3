//! Rows of different sizes, as values plus offsets.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{Array, ArrayRef, StructArray, make_array};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field};

use super::Column;
use super::chunk::{Chunk, Integers, Outcome, Problem, Slots, relocate};
use super::convert::Conversion;
use super::export::{ArrowOptions, ColumnKind};
use super::metadata::{TensorMetadata, VARIABLE_SHAPE_TENSOR, extension_field};
use super::reader::{Reader, advance};
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Rejected, Result, or_reject};
use crate::kernel::{Out, threads};
use crate::layout::{Axes, element_count};
use crate::memory::{DeviceBuffer, vec_with_capacity};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// Lists of different lengths, or tensors of different shapes.
///
/// Row `i` is `values[offsets[i]..offsets[i + 1]]`, reshaped to `shapes[i]` if there are shapes.
///
/// ```
/// use arrow_device::{Column, Options, Ragged, Tensor};
///
/// let lists = Ragged::new(Tensor::from(vec![1_u16, 2, 3]), Tensor::from(vec![0_i32, 1, 3]))?;
/// let (field, array) = lists.into_arrow("tokens")?;
///
/// let lists = Column::new(field, [array]).to_ragged(&Options::new())?;
/// assert_eq!(lists.row(1)?.as_slice::<u16>()?, [2, 3]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Ragged {
    values: Tensor,
    offsets: Tensor,
    shapes: Option<(Tensor, TensorMetadata)>,
    /// Whether the offsets are those of an Arrow array, which Arrow trusted already.
    from_column: bool,
}

impl Ragged {
    /// Lists over the first axis of `values`. `offsets` are `i32` or `i64` on the host, one more
    /// than there are rows, rising and within the values.
    pub fn new(values: Tensor, offsets: Tensor) -> Result<Self, Rejected<(Tensor, Tensor)>> {
        let ragged = Self { values, offsets, shapes: None, from_column: false };
        or_reject!(ragged.check(), (ragged.values, ragged.offsets));
        Ok(ragged)
    }

    /// Makes each row a tensor. `shapes` is `i32` or `i64` with one row for each, whose product is
    /// that row's length. The values need rank 1.
    pub fn with_shapes(self, shapes: Tensor) -> Result<Self, Rejected<(Self, Tensor)>> {
        let shaped =
            Self { shapes: Some((shapes.clone(), TensorMetadata::default())), ..self.clone() };
        or_reject!(shaped.check(), (self, shapes));
        Ok(shaped)
    }

    fn check(&self) -> Result<()> {
        if self.values.rank() == 0 {
            return Err(Error::WrongRank { expected: 1, found: 0 });
        }
        self.offsets.check_rank(1)?;
        self.offset(0)?;
        if let Some((shapes, _)) = &self.shapes {
            self.values.check_rank(1)?;
            let [rows, rank] = shapes.layout.dims()?;
            if rows != self.len() {
                return Err(Error::WrongShape {
                    expected: vec![self.len(), rank],
                    found: shapes.shape().to_vec(),
                });
            }
        }
        // Broadcast rows can be countless, and are all alike.
        let alike = [&self.offsets].into_iter().chain(self.shapes()).all(|it| it.strides()[0] == 0);
        let distinct = if alike { self.len().min(1) } else { self.len() };
        (0..distinct).try_for_each(|row| self.shape(row, self.span(row)?.len()).map(drop))
    }

    /// The number of rows.
    pub fn len(&self) -> usize {
        self.offsets.len() - 1
    }

    /// Whether there are no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The items of all rows.
    pub fn values(&self) -> &Tensor {
        &self.values
    }

    /// Where each row starts, and where the last ends. From a column, the first is 0.
    pub fn offsets(&self) -> &Tensor {
        &self.offsets
    }

    /// The shape of each row as it is stored, if the rows are tensors.
    pub fn shapes(&self) -> Option<&Tensor> {
        self.shapes.as_ref().map(|(shapes, _)| shapes)
    }

    /// The values, offsets and shapes.
    pub fn into_parts(self) -> (Tensor, Tensor, Option<Tensor>) {
        (self.values, self.offsets, self.shapes.map(|(shapes, _)| shapes))
    }

    /// The offsets and shapes stay on the host, where they are read.
    #[cfg(feature = "extension-module")]
    pub(crate) fn with_values_on(self, device: crate::device::Device) -> Result<Self> {
        Ok(Self { values: self.values.to_device(device)?, ..self })
    }

    /// A view of one row, with the column's axis names and permutation.
    pub fn row(&self, row: usize) -> Result<Tensor> {
        if row >= self.len() {
            return Err(Error::out_of_bounds("the row", row, self.len()));
        }
        let span = self.span(row)?;
        let mut tensor = self.values.slice(0, span.clone(), 1)?;
        if let (Some(shape), Some((_, metadata))) = (self.shape(row, span.len())?, &self.shapes) {
            tensor = tensor.reshape(&shape)?;
            if let Some(names) = &metadata.names {
                tensor = tensor.with_dim_names(names)?;
            }
            if let Some(axes) = &metadata.permutation {
                tensor = tensor.permute(axes)?;
            }
        }
        Ok(tensor)
    }

    fn offset(&self, index: usize) -> Result<usize> {
        match integer(&self.offsets, &[index])? {
            offset if offset > self.values.shape()[0] => {
                Err(Error::out_of_bounds("the offset", offset, self.values.shape()[0]))
            }
            offset => Ok(offset),
        }
    }

    fn span(&self, row: usize) -> Result<Range<usize>> {
        match (self.offset(row)?, self.offset(row + 1)?) {
            (start, end) if start <= end => Ok(start..end),
            (start, end) => Err(Error::invalid(format!(
                "row {row} starts at {start} and ends at {end}; offsets have to rise"
            ))),
        }
    }

    fn shape(&self, row: usize, len: usize) -> Result<Option<Axes<usize>>> {
        let Some((shapes, _)) = &self.shapes else {
            return Ok(None);
        };
        crate::layout::check_rank(shapes.shape()[1])?;
        let shape: Axes<usize> = (0..shapes.shape()[1])
            .map(|axis| integer(shapes, &[row, axis]))
            .collect::<Result<_>>()?;
        if element_count(&shape)? != len {
            return Err(Error::invalid(format!(
                "row {row} has {len} values, which its shape {shape:?} has to match"
            )));
        }
        Ok(Some(shape))
    }

    /// The rows as a column called `name`: a list, a large list for `i64` offsets, or an
    /// `arrow.variable_shape_tensor` if there are shapes.
    ///
    /// Contiguous values are not copied, except that `bool` is packed into bits. Offsets that
    /// foreign code could change are, because Arrow trusts them.
    pub fn into_arrow(self, name: &str) -> Result<(Field, ArrayRef), Rejected<Self>> {
        self.into_arrow_with(name, &ArrowOptions::new())
    }

    /// Like [`into_arrow`](Self::into_arrow). The options apply to the values, whose inner axes
    /// become fixed-size lists by default, and the allocator also to copied offsets and shapes.
    pub fn into_arrow_with(
        self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<(Field, ArrayRef), Rejected<Self>> {
        Ok(or_reject!(self.to_arrow(name, options), self))
    }

    fn to_arrow(&self, name: &str, options: &ArrowOptions) -> Result<(Field, ArrayRef)> {
        let nested = ArrowOptions {
            kind: options.kind.or(Some(ColumnKind::FixedSizeList)),
            ..options.clone()
        };
        let (item, values) = self.values.to_arrow(Field::LIST_FIELD_DEFAULT_NAME, &nested)?;
        let (data_type, dtype) = match (self.offsets.dtype, &self.shapes) {
            (DType::I64, None) => (DataType::LargeList(item.into()), DType::I64),
            _ => (DataType::List(item.into()), DType::I32),
        };
        let settled = self.from_column || self.offsets.buffer.is_private();
        let copy = if settled { CopyPolicy::IfNeeded } else { CopyPolicy::Always };
        let integers = |dtype, copy| options.tensor.clone().dtype(dtype).copy(copy);
        let offsets =
            self.offsets.contiguous_with(&integers(dtype, copy))?.into_span().into_arrow()?;
        let lists = ArrayData::builder(data_type.clone()).len(self.len()).add_buffer(offsets);
        let lists = make_array(lists.add_child_data(values.to_data()).build()?);

        let Some((shapes, metadata)) = &self.shapes else {
            return Ok((Field::new(name, data_type, true), lists));
        };
        let shapes = shapes.contiguous_with(&integers(DType::I32, CopyPolicy::IfNeeded))?;
        let (shape_field, shapes) =
            shapes.to_arrow("shape", &ArrowOptions::new().kind(ColumnKind::FixedSizeList))?;
        let tensors = StructArray::try_new(
            vec![Field::new("data", data_type, true), shape_field].into(),
            vec![lists, shapes],
            None,
        )?;
        let field = extension_field(
            name,
            tensors.data_type().clone(),
            VARIABLE_SHAPE_TENSOR,
            &metadata.to_json(false)?,
        );
        Ok((field, Arc::new(tensors)))
    }
}

/// One entry of a tensor of offsets or extents.
fn integer(tensor: &Tensor, index: &[usize]) -> Result<usize> {
    let value = match tensor.dtype {
        DType::I32 => tensor.view::<i32>()?.get(index).map(|&value| value.into()),
        _ => tensor.view::<i64>()?.get(index).copied(),
    };
    let value = value
        .ok_or_else(|| Error::invalid("there are no offsets; give one more than there are rows"))?;
    usize::try_from(value).map_err(|_| {
        Error::invalid(format!("an offset or length is {value}, and cannot be negative"))
    })
}

impl Column {
    /// A column of lists or variable-shape tensors as values plus offsets.
    ///
    /// The options apply to the values, which are a view where the rows are adjacent in one chunk.
    /// The offsets are a view too if they start at 0. With a fill, a null row is empty.
    pub fn to_ragged(&self, options: &Options) -> Result<Ragged> {
        let reader = self.ragged_reader()?;
        let conversion = reader.conversion(options)?;
        let rows = Rows::scan(&reader, conversion.fill().is_some())?;
        let own = reader.plan.levels[0].clone();
        let values = reader.finish(
            rows.values(&reader, &conversion, options)?,
            conversion.dtype(),
            &[rows.items()],
            own.end,
        )?;

        let whole = reader
            .chunks
            .first()
            .filter(|_| reader.chunks.len() == 1)
            .map(|chunk| &chunk.levels[0]);
        let whole =
            whole.filter(|level| level.nulls.is_none() && options.copy != CopyPolicy::Always);
        let large =
            matches!(self.field.data_type(), DataType::LargeList(_) | DataType::LargeListView(_));
        let dtype =
            if large || i32::try_from(rows.items()).is_err() { DType::I64 } else { DType::I32 };
        let offsets = match whole.map(|level| &level.slots) {
            Some(Slots::List(offsets)) if offsets.get(0) == Some(0) => {
                view(offsets, &[reader.rows() + 1])
            }
            _ => copy(&rows.offsets, &[reader.rows() + 1], dtype, options),
        }?;
        if own.len() == 1 && !matches!(self.field.data_type(), DataType::Struct(_)) {
            return Ok(Ragged { values, offsets, shapes: None, from_column: true });
        }

        values.check_rank(1)?;
        let shape = [reader.rows(), own.len()];
        let shapes = match whole.and_then(|level| level.shapes.as_ref()) {
            Some((extents, _)) => view(extents, &shape),
            None => copy(&rows.shapes, &shape, DType::I32, options),
        }?;
        let names = Some(reader.plan.names.clone())
            .filter(|names| names.iter().any(|name| !name.is_empty()));
        let metadata = TensorMetadata {
            shape: Vec::new(),
            names,
            permutation: Some(reader.plan.permutation.to_vec()),
        };
        Ok(Ragged { values, offsets, shapes: Some((shapes, metadata)), from_column: true })
    }
}

fn view(integers: &Integers, shape: &[usize]) -> Result<Tensor> {
    Tensor::row_major(integers.buffer.clone().into(), integers.dtype, shape)
}

fn copy(integers: &[i64], shape: &[usize], dtype: DType, options: &Options) -> Result<Tensor> {
    let options = Options { dtype: Some(dtype), copy: CopyPolicy::Always, ..options.clone() };
    Tensor::from_vec(integers.to_vec(), shape)?.contiguous_with(&options)
}

/// Where a ragged column's rows go when they are laid end to end.
struct Rows {
    offsets: Vec<i64>,
    /// The extents of each row in turn.
    shapes: Vec<i64>,
    /// The items of all rows in the first chunk, or why they are not one run.
    run: Result<Range<usize>, CopyReason>,
}

impl Rows {
    fn scan(reader: &Reader, filled: bool) -> Result<Self> {
        let shapes = vec_with_capacity(reader.rows().saturating_mul(reader.plan.levels[0].len()))?;
        let mut rows =
            Self { offsets: vec_with_capacity(reader.rows() + 1)?, shapes, run: Ok(0..0) };
        rows.offsets.push(0);
        if reader.chunks.len() > 1 {
            rows.run = Err(CopyReason::Chunks);
        }
        for (chunk, start) in reader.chunks.iter().zip(&reader.starts) {
            let outcome = (0..chunk.len)
                .try_for_each(|row| rows.push(reader.row_extent(chunk, row, filled)?));
            reader.explain(relocate(outcome, |row| start + row))?;
        }
        Ok(rows)
    }

    fn push(&mut self, (span, shape): (Range<usize>, Axes<usize>)) -> Outcome {
        let Some(end) =
            self.items().checked_add(span.len()).and_then(|end| i64::try_from(end).ok())
        else {
            return Problem::Malformed("the lists' lengths overflow").at(0);
        };
        self.offsets.push(end);
        self.shapes.extend(shape.iter().map(|&extent| extent as i64));
        match &mut self.run {
            Ok(run) if run.start == run.end => *run = span,
            Ok(run) if run.end == span.start => run.end = span.end,
            Ok(_) if !span.is_empty() => self.run = Err(CopyReason::NotContiguous),
            _ => {}
        }
        Ok(())
    }

    fn items(&self) -> usize {
        self.offsets[self.offsets.len() - 1] as usize
    }

    fn row_of(&self, item: usize) -> usize {
        self.offsets.partition_point(|&offset| offset as usize <= item) - 1
    }

    fn values(
        &self,
        reader: &Reader,
        conversion: &Conversion,
        options: &Options,
    ) -> Result<DeviceBuffer> {
        if self.items() > 0 {
            let view = match self.run.clone() {
                Ok(run) => {
                    let view = reader.view(conversion, &reader.chunks[0], 1, run.clone());
                    reader.explain(relocate(view, |item| self.row_of(item - run.start)))?
                }
                Err(reason) => Err(reason),
            };
            if let (false, Ok(buffer)) = (options.copy.decide(view.as_ref().err().copied())?, view)
            {
                return Ok(buffer);
            }
        }
        let block = reader.allocate(
            conversion.dtype(),
            &[self.items()],
            reader.plan.levels[0].end,
            options,
        )?;
        let item_bytes = reader.widths[1] * conversion.dtype().size();
        let read = |mut items: Range<usize>, mut out: &mut _| {
            let mut row = self.row_of(items.start);
            while !items.is_empty() {
                let (skip, end) = (
                    items.start - self.offsets[row] as usize,
                    items.end.min(self.offsets[row + 1] as usize),
                );
                let part = advance(&mut out, (end - items.start) * item_bytes);
                reader.read_items(conversion, row, skip..skip + (end - items.start), part)?;
                (items.start, row) = (end, row + 1);
            }
            Ok(())
        };
        // SAFETY: the rows cover all items, and `read_items` writes all of each part.
        unsafe {
            block.init(|out| {
                if out.is_empty() {
                    read(0..self.items(), out)
                } else {
                    threads::for_rows(out, self.items(), read)
                }
            })
        }
    }
}

impl Reader {
    /// The items and the shape of one row of a ragged column. A null that is `filled` has none.
    pub(crate) fn row_extent(
        &self,
        chunk: &Chunk,
        row: usize,
        filled: bool,
    ) -> Outcome<(Range<usize>, Axes<usize>)> {
        let (level, own) = (&chunk.levels[0], self.plan.levels[0].clone());
        if level.is_null(row) {
            return if filled {
                Ok((0..0, Axes::from_elem(0, own.len())))
            } else {
                Problem::Null.at(row)
            };
        }
        let span = level.span(row)?;
        if own.len() == 1 && level.shapes.is_none() && self.plan.dims[0].is_none() {
            return Ok((span.clone(), Axes::from_buf_and_len([span.len(), 0, 0, 0], 1)));
        }
        let shape = match self.plan.dims[own].iter().copied().collect::<Option<Axes<_>>>() {
            Some(fixed) if level.shapes.is_none() => {
                if element_count(&fixed).ok() != Some(span.len()) {
                    return Problem::Ragged { expected: fixed.to_vec(), found: vec![span.len()] }
                        .at(row);
                }
                fixed
            }
            _ => level.shape(row, span.len())?,
        };
        Ok((span, shape))
    }

    /// Writes all of `out` with some `items` of one row of a ragged column.
    fn read_items(
        &self,
        conversion: &Conversion,
        row: usize,
        items: Range<usize>,
        out: &mut Out,
    ) -> Result<()> {
        if items.is_empty() {
            assert!(out.is_empty());
            return Ok(());
        }
        let index = self.chunk_of(row);
        let chunk = &self.chunks[index];
        let outcome = chunk.levels[0].span(row - self.starts[index]).and_then(|span| {
            if items.end > span.len() {
                return Problem::Malformed("the offsets changed while they were read").at(0);
            }
            self.read_at(
                conversion,
                chunk,
                1,
                span.start + items.start..span.start + items.end,
                out,
            )
        });
        self.explain(relocate(outcome, |_| row))
    }
}
