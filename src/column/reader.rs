//! Reading rows of a column, across its chunks.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field, FieldRef};

use super::chunk::{Chunk, Fault, Outcome, Problem, Run, Slots, relocate};
use super::convert::Conversion;
use super::gather::Selection;
use super::plan::{Plan, unsupported};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::kernel::{self, Out, fill};
use crate::layout::{Axes, checked_size, element_count};
use crate::memory::{Block, DeviceBuffer, Request, scope};
use crate::tensor::{Options, Tensor};

/// A column whose rows' shape is known. Depth 0 is its rows, and each level adds one.
#[derive(Clone)]
pub(crate) struct Reader {
    pub(crate) field: FieldRef,
    pub(crate) plan: Plan,
    /// None is empty.
    pub(crate) chunks: Vec<Chunk>,
    /// The first row of each chunk, and then the number of rows.
    pub(crate) starts: Axes<usize>,
    /// One row's physical shape.
    pub(crate) dims: Axes<usize>,
    /// The elements in one slot, at each depth.
    pub(crate) widths: Axes<usize>,
    /// Whether any chunk has a null among its innermost values.
    pub(crate) has_null_values: bool,
}

impl Reader {
    /// For rows of one shape. That is taken from the first list at each level, and the others are
    /// checked as they are read.
    pub(crate) fn measured(self) -> Result<Self> {
        let dims = self.plan.dims.clone();
        self.measure(dims, |reader, chunk, dims| reader.discover(chunk, 0, 0..chunk.len, dims))
    }

    /// For rows that are lists or tensors of any size. The first level's axes count as 1.
    pub(crate) fn measured_ragged(self) -> Result<Self> {
        if self.plan.levels.is_empty()
            || matches!(
                self.field.data_type(),
                DataType::Dictionary(..) | DataType::RunEndEncoded(..)
            )
        {
            return Err(unsupported(
                &self.field,
                "its rows are not lists or tensors; `to_tensor` serves it",
            ));
        }
        let mut dims = self.plan.dims.clone();
        dims[self.plan.levels[0].clone()].fill(Some(1));
        self.measure(dims, |reader, chunk, dims| {
            let rows = &chunk.levels[0];
            let mut valid = (0..chunk.len).filter(|&row| !rows.is_null(row));
            valid.try_for_each(|row| {
                relocate(reader.discover(chunk, 1, rows.span(row)?, dims), |_| row)
            })
        })
    }

    /// The result has yet to be measured.
    pub(crate) fn new(field: &FieldRef, arrays: &[ArrayRef]) -> Result<Self> {
        let plan = Plan::new(field)?;
        arrays.iter().try_for_each(|array| check_type(field, array.data_type()))?;
        let chunks =
            arrays.iter().map(|array| Chunk::new(&array.to_data(), plan.levels.len())).collect();
        Self::from_chunks(field, plan, chunks)
    }

    /// The result has yet to be measured.
    pub(crate) fn from_chunks(
        field: &FieldRef,
        plan: Plan,
        mut chunks: Vec<Chunk>,
    ) -> Result<Self> {
        chunks.retain(|chunk| chunk.len > 0);
        let mut starts = Axes::with_capacity(chunks.len() + 1);
        starts.push(0);
        for (index, chunk) in chunks.iter().enumerate() {
            starts.push(checked_size(chunk.len.checked_add(starts[index]))?);
        }
        let has_null_values = chunks.iter().any(|chunk| chunk.leaf.nulls.is_some());
        Ok(Self {
            field: Arc::clone(field),
            has_null_values,
            plan,
            chunks,
            starts,
            dims: Axes::new(),
            widths: Axes::new(),
        })
    }

    fn measure(
        mut self,
        mut dims: Axes<Option<usize>>,
        discover: impl Fn(&Self, &Chunk, &mut [Option<usize>]) -> Outcome,
    ) -> Result<Self> {
        for (chunk, start) in self.chunks.iter().zip(&self.starts) {
            match discover(&self, chunk, &mut dims) {
                Err(fault) if matches!(fault.problem, Problem::Stop) => break,
                outcome => self.explain(relocate(outcome, |row| start + row))?,
            }
        }
        self.dims = dims.iter().map(|extent| extent.unwrap_or(0)).collect();
        element_count(&self.dims)?;
        let starts = self.plan.levels.iter().map(|axes| axes.start).chain([self.dims.len()]);
        self.widths = starts.map(|start| self.dims[start..].iter().product()).collect();
        Ok(self)
    }

    /// Fills in unknown lengths from the first lists that `slots` hold, and stops when all are known.
    fn discover(
        &self,
        chunk: &Chunk,
        depth: usize,
        slots: Range<usize>,
        dims: &mut [Option<usize>],
    ) -> Outcome {
        if !dims.contains(&None) {
            return Problem::Stop.at(0);
        }
        let Some(level) = chunk.levels.get(depth) else {
            return Ok(());
        };
        let Some(first) = slots.clone().find(|&slot| !level.is_null(slot)) else {
            return Ok(());
        };
        let own = &mut dims[self.plan.levels[depth].clone()];
        if own.contains(&None) {
            for (known, found) in own.iter_mut().zip(level.shape(first, level.span(first)?.len())?)
            {
                known.get_or_insert(found);
            }
        }
        let shape: Axes<usize> = own.iter().flatten().copied().collect();
        // Slot by slot, so that the usual column is settled by its first. Slots that store nothing
        // of their own can be countless, and go at once.
        let step = if level.is_implicit() { slots.len() } else { 1 };
        (first..slots.end).step_by(step).try_for_each(|slot| {
            level.runs(slot..slots.end.min(slot + step), &shape, &mut |run| match run {
                Run::Null(_) => Ok(()),
                Run::Child(children) => self.discover(chunk, depth + 1, children, dims),
                Run::Repeat { child, .. } => {
                    self.discover(chunk, depth + 1, child..child + 1, dims)
                }
            })
        })
    }

    /// Checks every list's length now, which otherwise happens as rows are read.
    pub(crate) fn check_lengths(&self) -> Result<()> {
        fn visit(reader: &Reader, chunk: &Chunk, depth: usize, slots: Range<usize>) -> Outcome {
            let Some(level) = chunk.levels.get(depth) else { return Ok(()) };
            level.runs(slots, reader.shape_at(depth), &mut |run| match run {
                Run::Null(_) => Ok(()),
                Run::Child(children) => visit(reader, chunk, depth + 1, children),
                Run::Repeat { child, .. } => visit(reader, chunk, depth + 1, child..child + 1),
            })
        }
        let varying = self
            .chunks
            .iter()
            .zip(&self.starts)
            .filter(|(chunk, _)| chunk.dense_start.is_none() && !self.dims.is_empty());
        { varying }.try_for_each(|(chunk, start)| {
            self.explain(relocate(visit(self, chunk, 0, 0..chunk.len), |row| start + row))
        })
    }

    pub(crate) fn rows(&self) -> usize {
        self.starts[self.chunks.len()]
    }

    pub(crate) fn conversion(&self, options: &Options) -> Result<Conversion> {
        let conversion = Conversion::new(&self.field, self.plan.encoding, options)?;
        // Without rows, no buffer vouches for the size of one.
        let size = conversion.dtype().size().max(self.plan.encoding.dtype().size());
        self.widths.iter().try_for_each(|width| checked_size(width.checked_mul(size)).map(drop))?;
        Ok(conversion)
    }

    /// The index of the chunk that has `row`.
    #[inline]
    pub(crate) fn chunk_of(&self, row: usize) -> usize {
        self.starts.partition_point(|&start| start <= row) - 1
    }

    /// Turns a fault at a row into an error that names the column.
    pub(crate) fn explain<T>(&self, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|fault| {
            let (Fault { slot: row, problem }, column) = (*fault, self.field.name().clone());
            match problem {
                Problem::Null => Error::Null { column, row },
                Problem::Misfit { value, dtype } => {
                    Error::Cast { column: Some(column), row, value, dtype }
                }
                Problem::Ragged { expected, found } => {
                    Error::Ragged { column, row, expected, found }
                }
                Problem::Malformed(reason) => {
                    Error::MalformedColumn { column, reason: format!("in row {row}, {reason}") }
                }
                Problem::Stop => unreachable!("whoever stops a visit also catches that"),
            }
        })
    }

    /// Writes all of `out` with the values of `rows`, in physical order.
    pub(crate) fn read(
        &self,
        conversion: &Conversion,
        mut rows: Range<usize>,
        mut out: &mut Out,
    ) -> Result<()> {
        let row_bytes = self.widths[0] * conversion.dtype().size();
        assert_eq!(out.len(), rows.len() * row_bytes);
        while !rows.is_empty() {
            let index = self.chunk_of(rows.start);
            let (start, end) = (self.starts[index], self.starts[index + 1].min(rows.end));
            let part = advance(&mut out, (end - rows.start) * row_bytes);
            let outcome = self.read_at(
                conversion,
                &self.chunks[index],
                0,
                rows.start - start..end - start,
                part,
            );
            self.explain(relocate(outcome, |row| start + row))?;
            rows.start = end;
        }
        Ok(())
    }

    /// Writes all of `out` with the values under `slots` at `depth`.
    pub(crate) fn read_at(
        &self,
        conversion: &Conversion,
        chunk: &Chunk,
        depth: usize,
        slots: Range<usize>,
        mut out: &mut Out,
    ) -> Outcome {
        let Some(level) = chunk.levels.get(depth) else {
            return conversion.read(&chunk.leaf, slots, out);
        };
        if let Slots::Dictionary(keys) = &level.slots
            && depth + 1 == chunk.levels.len()
            && conversion.decode(chunk, level, keys, slots.clone(), out)
        {
            return Ok(());
        }
        let size = conversion.dtype().size();
        let (slot_bytes, child_bytes) = (self.widths[depth] * size, self.widths[depth + 1] * size);
        level.runs(slots, self.shape_at(depth), &mut |run| match run {
            Run::Null(count) => conversion.nulls(0, advance(&mut out, count * slot_bytes)),
            Run::Child(children) => {
                let out = advance(&mut out, children.len() * child_bytes);
                self.read_at(conversion, chunk, depth + 1, children, out)
            }
            Run::Repeat { child, count } => {
                let (first, rest) = advance(&mut out, count * slot_bytes).split_at_mut(slot_bytes);
                self.read_at(conversion, chunk, depth + 1, child..child + 1, first)?;
                if !rest.is_empty() {
                    // SAFETY: `read_at` wrote all of `first`.
                    fill::repeat(unsafe { kernel::written(first) }, rest);
                }
                Ok(())
            }
        })?;
        assert!(out.is_empty());
        Ok(())
    }

    fn shape_at(&self, depth: usize) -> &[usize] {
        &self.dims[self.plan.levels[depth].clone()]
    }

    /// The innermost slots under `slots` at `depth`, if they are one run without nulls, or else
    /// why not. A null is a fault unless it may be `filled`.
    pub(crate) fn locate(
        &self,
        chunk: &Chunk,
        depth: usize,
        slots: Range<usize>,
        filled: bool,
    ) -> Outcome<Result<Range<usize>, CopyReason>> {
        let mut found = Ok(0..0);
        match self.extend(chunk, depth, slots, &mut found) {
            Err(fault) if matches!(fault.problem, Problem::Stop) => Ok(found),
            Err(fault) if matches!(fault.problem, Problem::Null) && filled => {
                Ok(Err(CopyReason::Nulls))
            }
            outcome => outcome.map(|()| found),
        }
    }

    fn extend(
        &self,
        chunk: &Chunk,
        depth: usize,
        slots: Range<usize>,
        found: &mut Result<Range<usize>, CopyReason>,
    ) -> Outcome {
        if let Some(level) = chunk.levels.get(depth) {
            return level.runs(slots, self.shape_at(depth), &mut |run| match run {
                Run::Null(_) => Problem::Null.at(0),
                Run::Child(children) => self.extend(chunk, depth + 1, children, found),
                Run::Repeat { .. } => {
                    *found = Err(CopyReason::Encoded);
                    Problem::Stop.at(0)
                }
            });
        }
        if let Some(slot) = chunk.leaf.first_null(slots.clone()) {
            return Problem::Null.at(slot);
        }
        match found {
            _ if slots.is_empty() => {}
            Ok(run) if run.start == run.end => *run = slots,
            Ok(run) if run.end == slots.start => run.end = slots.end,
            _ => {
                *found = Err(CopyReason::NotContiguous);
                return Problem::Stop.at(0);
            }
        }
        Ok(())
    }

    /// A view of the values under `slots` at `depth`, or why there can be none.
    pub(crate) fn view(
        &self,
        conversion: &Conversion,
        chunk: &Chunk,
        depth: usize,
        slots: Range<usize>,
    ) -> Outcome<Result<DeviceBuffer, CopyReason>> {
        let dtype = conversion.dtype();
        if let Some(reason) = self.plan.obstacle(dtype) {
            return Ok(Err(reason));
        }
        Ok(self.locate(chunk, depth, slots, conversion.fill().is_some())?.and_then(|slots| {
            let bytes = chunk.leaf.bytes(slots.clone(), dtype.size());
            if !bytes.is_empty() && !bytes.as_ptr().addr().is_multiple_of(dtype.align()) {
                return Err(CopyReason::Misaligned);
            }
            // `arrow.bool8` allows any byte for true, and frameworks compute with the byte.
            if dtype == DType::Bool && bytes.iter().fold(0, |all, byte| all | byte) > 1 {
                return Err(CopyReason::Booleans);
            }
            let offset = (chunk.leaf.offset + slots.start) * dtype.size();
            Ok(DeviceBuffer::from(chunk.leaf.values.clone()).narrow(offset, bytes.len()))
        }))
    }

    /// `rows` as a tensor: a view if possible, else as `options` allow.
    pub(crate) fn to_tensor(
        &self,
        conversion: &Conversion,
        rows: Range<usize>,
        options: &Options,
    ) -> Result<Tensor> {
        if rows.is_empty() || self.widths[0] == 0 {
            return self.copy(conversion, &Selection::Range(rows), options);
        }
        let index = self.chunk_of(rows.start);
        let (start, end) = (self.starts[index], self.starts[index + 1]);
        let view = if rows.end <= end {
            let view =
                self.view(conversion, &self.chunks[index], 0, rows.start - start..rows.end - start);
            self.explain(relocate(view, |row| start + row))?
        } else {
            Err(CopyReason::Chunks)
        };
        match (options.copy.decide(view.as_ref().err().copied())?, view) {
            (false, Ok(buffer)) => self.finish(buffer, conversion.dtype(), &[rows.len()], 0),
            _ => self.copy(conversion, &Selection::Range(rows), options),
        }
    }

    /// Room for `outer` slots that have the row's axes from `axis` on.
    pub(crate) fn allocate(
        &self,
        dtype: DType,
        outer: &[usize],
        axis: usize,
        options: &Options,
    ) -> Result<Block> {
        let request = Request::new(&[outer, &self.dims[axis..]].concat(), dtype, Device::Cpu)?;
        let source = self.chunks.first().map(|chunk| DeviceBuffer::from(chunk.leaf.values.clone()));
        scope::allocate(
            &request,
            options.allocator.as_ref(),
            source.as_ref().and_then(DeviceBuffer::allocator),
        )
    }

    /// The tensor over such slots in physical order, with its axes named and in logical order.
    pub(crate) fn finish(
        &self,
        buffer: DeviceBuffer,
        dtype: DType,
        outer: &[usize],
        axis: usize,
    ) -> Result<Tensor> {
        let shape: Axes<usize> = outer.iter().chain(&self.dims[axis..]).copied().collect();
        let mut tensor = Tensor::row_major(buffer, dtype, &shape)?;
        let names = &self.plan.names[axis..];
        if names.iter().any(|name| !name.is_empty()) {
            tensor = tensor
                .with_dim_names(outer.iter().map(|_| "").chain(names.iter().map(String::as_str)))?;
        }
        if self.plan.is_permuted() {
            let inner =
                self.plan.permutation[axis..].iter().map(|physical| physical - axis + outer.len());
            tensor = tensor.permute(&(0..outer.len()).chain(inner).collect::<Axes<_>>())?;
        }
        Ok(tensor)
    }
}

/// Names and metadata may differ, since the field's are the ones that count.
pub(crate) fn check_type(field: &Field, found: &DataType) -> Result<()> {
    if same_storage(field.data_type(), found) {
        return Ok(());
    }
    let reason = format!("its field says {} and its array is {found}", field.data_type());
    Err(Error::MalformedColumn { column: field.name().clone(), reason })
}

fn same_storage(expected: &DataType, found: &DataType) -> bool {
    use DataType::*;
    let same = |a: &FieldRef, b: &FieldRef| same_storage(a.data_type(), b.data_type());
    match (expected, found) {
        (List(a), List(b))
        | (LargeList(a), LargeList(b))
        | (ListView(a), ListView(b))
        | (LargeListView(a), LargeListView(b)) => same(a, b),
        // Libraries disagree on what a map's key and value are called.
        (Map(a, _), Map(b, _)) => match (a.data_type(), b.data_type()) {
            (Struct(a), Struct(b)) => {
                a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b))
            }
            _ => false,
        },
        (Union(a, a_mode), Union(b, b_mode)) => {
            (a.len(), a_mode) == (b.len(), b_mode)
                && a.iter().zip(b.iter()).all(|(a, b)| a.0 == b.0 && same(a.1, b.1))
        }
        (FixedSizeList(a, a_size), FixedSizeList(b, b_size)) => a_size == b_size && same(a, b),
        (RunEndEncoded(a_ends, a), RunEndEncoded(b_ends, b)) => same(a_ends, b_ends) && same(a, b),
        (Dictionary(a_keys, a), Dictionary(b_keys, b)) => a_keys == b_keys && same_storage(a, b),
        (Struct(a), Struct(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| a.name() == b.name() && same(a, b))
        }
        _ => expected == found,
    }
}

/// Splits the first `len` bytes off `out`.
#[inline]
pub(crate) fn advance<'a>(out: &mut &'a mut Out, len: usize) -> &'a mut Out {
    out.split_off_mut(..len).expect("the output has room for every slot")
}
