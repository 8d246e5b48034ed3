//! One array of a column, as the levels that lead from its rows to its values.
//!
//! Offsets, keys and run ends may lie in memory that foreign code can change, so each is checked
//! when it is read.

use std::ops::Range;

use arrow_buffer::bit_iterator::BitSliceIterator;
use arrow_buffer::{Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_schema::DataType;
use bytemuck::pod_read_unaligned as read;

use super::metadata::native_dtype;
use super::plan::tensor_fields;
use crate::dtype::DType;
use crate::layout::Axes;

/// Something wrong at one slot of a level. Each level above turns that into a slot of its own,
/// until it is a row.
#[derive(Debug)]
pub(crate) struct Fault {
    pub(crate) slot: usize,
    pub(crate) problem: Problem,
}

#[derive(Debug)]
pub(crate) enum Problem {
    Null,
    Misfit {
        value: String,
        dtype: DType,
    },
    Ragged {
        expected: Vec<usize>,
        found: Vec<usize>,
    },
    Malformed(&'static str),
    /// Nothing is wrong, and the visitor has seen enough.
    Stop,
}

pub(crate) type Outcome<T = ()> = Result<T, Box<Fault>>;

impl Problem {
    #[cold]
    pub(crate) fn at<T>(self, slot: usize) -> Outcome<T> {
        Err(Box::new(Fault { slot, problem: self }))
    }
}

/// Changes the slot that a failure names.
#[inline]
pub(crate) fn relocate<T>(outcome: Outcome<T>, slot: impl FnOnce(usize) -> usize) -> Outcome<T> {
    outcome.map_err(|mut fault| {
        fault.slot = slot(fault.slot);
        fault
    })
}

#[derive(Clone)]
pub(crate) struct Chunk {
    pub(crate) len: usize,
    pub(crate) levels: Vec<Level>,
    pub(crate) leaf: Leaf,
    /// The first row's innermost slot, if every level is a fixed-size list without nulls.
    pub(crate) dense_start: Option<usize>,
}

/// The innermost values.
#[derive(Clone)]
pub(crate) struct Leaf {
    pub(crate) values: Buffer,
    /// In elements, or bits.
    pub(crate) offset: usize,
    pub(crate) nulls: Option<NullBuffer>,
}

#[derive(Clone)]
pub(crate) struct Level {
    pub(crate) nulls: Option<NullBuffer>,
    pub(crate) slots: Slots,
    /// A variable-shape tensor's shapes, and their rank.
    pub(crate) shapes: Option<(Integers, usize)>,
    pub(crate) child_len: usize,
}

/// How a level's slots find their children.
#[derive(Clone)]
pub(crate) enum Slots {
    Fixed { size: usize, offset: usize },
    List(Integers),
    ListView { starts: Integers, sizes: Integers },
    Dictionary(Integers),
    RunEnd { ends: Integers, offset: usize },
}

/// What some consecutive slots of a level hold.
pub(crate) enum Run {
    /// This many null slots.
    Null(usize),
    /// These slots of the level below.
    Child(Range<usize>),
    /// One slot of the level below, `count` times.
    Repeat { child: usize, count: usize },
}

impl Chunk {
    /// `data` has a type whose plan has `depth` levels.
    pub(crate) fn new(mut data: &ArrayData, depth: usize) -> Self {
        let len = data.len();
        let mut levels = Vec::with_capacity(depth);
        for _ in 0..depth {
            let (level, child) = Level::new(data);
            levels.push(level);
            data = child;
        }
        let values = data.buffers().first().cloned().unwrap_or_default();
        let dense_start = levels.iter().try_fold(0, |slot, level| match level.slots {
            Slots::Fixed { size, offset } if level.nulls.is_none() && level.shapes.is_none() => {
                Some((offset + slot) * size)
            }
            _ => None,
        });
        Self {
            len,
            levels,
            leaf: Leaf { values, offset: data.offset(), nulls: real_nulls(data) },
            dense_start,
        }
    }

    /// The same rows as a field of structs that have these nulls.
    pub(crate) fn under(mut self, parent: Option<&NullBuffer>) -> Self {
        if let Some(parent) = parent.filter(|nulls| nulls.null_count() > 0) {
            let nulls =
                self.levels.first_mut().map_or(&mut self.leaf.nulls, |level| &mut level.nulls);
            *nulls = NullBuffer::union(nulls.as_ref(), Some(parent));
            self.dense_start.take_if(|_| !self.levels.is_empty());
        }
        self
    }

    /// The stored bytes of a dense chunk's `rows`, each of `width` elements of `size` bytes.
    #[inline]
    pub(crate) fn dense_rows(
        &self,
        rows: Range<usize>,
        width: usize,
        size: usize,
    ) -> Option<&[u8]> {
        let start = self.dense_start?;
        Some(self.leaf.bytes(start + rows.start * width..start + rows.end * width, size))
    }
}

fn real_nulls(data: &ArrayData) -> Option<NullBuffer> {
    data.nulls().filter(|nulls| nulls.null_count() > 0).cloned()
}

impl Level {
    fn new(data: &ArrayData) -> (Self, &ArrayData) {
        let integers =
            |index: usize, dtype| Integers::new(&data.buffers()[index], data.offset(), dtype);
        let views =
            |dtype| Slots::ListView { starts: integers(0, dtype), sizes: integers(1, dtype) };
        let slots = match data.data_type() {
            DataType::FixedSizeList(_, size) => {
                Slots::Fixed { size: *size as usize, offset: data.offset() }
            }
            DataType::List(_) => Slots::List(integers(0, DType::I32)),
            DataType::LargeList(_) => Slots::List(integers(0, DType::I64)),
            DataType::ListView(_) => views(DType::I32),
            DataType::LargeListView(_) => views(DType::I64),
            DataType::Dictionary(keys, _) => Slots::Dictionary(Integers::of(data, keys)),
            DataType::RunEndEncoded(ends, _) => Slots::RunEnd {
                ends: Integers::of(&data.child_data()[0], ends.data_type()),
                offset: data.offset(),
            },
            DataType::Struct(fields) => {
                let (values, shapes) = tensor_fields(fields).expect("the plan found both fields");
                return Self::tensors(data, &data.child_data()[values], &data.child_data()[shapes]);
            }
            other => unreachable!("the plan has no level for {other}"),
        };
        let child = data.child_data().last().expect("a nested array has a child");
        (Self { nulls: real_nulls(data), slots, shapes: None, child_len: child.len() }, child)
    }

    fn tensors<'a>(
        tensors: &ArrayData,
        values: &'a ArrayData,
        shapes: &ArrayData,
    ) -> (Self, &'a ArrayData) {
        let ((mut level, child), (shapes, extents)) = (Self::new(values), Self::new(shapes));
        let Slots::Fixed { size: rank, offset } = shapes.slots else {
            unreachable!("the plan checked the type")
        };
        level.shapes = Some((
            Integers::new(&extents.buffers()[0], extents.offset() + offset * rank, DType::I32),
            rank,
        ));
        for nulls in [real_nulls(tensors), shapes.nulls] {
            level.nulls = NullBuffer::union(level.nulls.as_ref(), nulls.as_ref());
        }
        (level, child)
    }

    /// Whether the level stores nothing for each slot, not even a bit.
    pub(crate) fn is_implicit(&self) -> bool {
        matches!(self.slots, Slots::Fixed { .. } | Slots::RunEnd { .. })
            && self.shapes.is_none()
            && self.nulls.is_none()
    }

    #[inline]
    pub(crate) fn is_null(&self, slot: usize) -> bool {
        self.nulls.as_ref().is_some_and(|nulls| nulls.is_null(slot))
    }

    /// The children of one slot of a list or a dictionary.
    #[inline]
    pub(crate) fn span(&self, slot: usize) -> Outcome<Range<usize>> {
        let span = || match &self.slots {
            Slots::Fixed { size, offset } => {
                Some((offset + slot) * size..(offset + slot + 1) * size)
            }
            Slots::List(offsets) => Some(offsets.get(slot)?..offsets.get(slot + 1)?),
            Slots::ListView { starts, sizes } => {
                let start = starts.get(slot)?;
                Some(start..start.checked_add(sizes.get(slot)?)?)
            }
            Slots::Dictionary(keys) => {
                keys.get(slot).and_then(|key| Some(key..key.checked_add(1)?))
            }
            Slots::RunEnd { .. } => None,
        };
        match span() {
            Some(span) if span.start <= span.end && span.end <= self.child_len => Ok(span),
            _ => Problem::Malformed("an offset or key points outside its values").at(slot),
        }
    }

    /// The shape of a list's slot that has `len` children.
    pub(crate) fn shape(&self, slot: usize, len: usize) -> Outcome<Axes<usize>> {
        let Some((extents, rank)) = &self.shapes else {
            return Ok(Axes::from_slice(&[len]));
        };
        match (0..*rank).map(|axis| extents.get(slot * rank + axis)).collect::<Option<Axes<_>>>() {
            Some(shape) if product(&shape) == len => Ok(shape),
            _ => {
                Problem::Malformed("a tensor's shape does not match its number of values").at(slot)
            }
        }
    }

    /// Visits what `slots` hold, in order and each slot once, checking that lists have `shape`.
    pub(crate) fn runs(
        &self,
        slots: Range<usize>,
        shape: &[usize],
        visit: &mut dyn FnMut(Run) -> Outcome,
    ) -> Outcome {
        let Some(nulls) = &self.nulls else {
            return self.valid_runs(slots, shape, visit);
        };
        let valid =
            BitSliceIterator::new(nulls.validity(), nulls.offset() + slots.start, slots.len());
        let mut next = slots.start;
        for (start, end) in valid.chain([(slots.len(), slots.len())]) {
            let (start, end) = (slots.start + start, slots.start + end);
            if next < start {
                relocate(visit(Run::Null(start - next)), |_| next)?;
            }
            self.valid_runs(start..end, shape, visit)?;
            next = end;
        }
        Ok(())
    }

    fn valid_runs(
        &self,
        slots: Range<usize>,
        shape: &[usize],
        visit: &mut dyn FnMut(Run) -> Outcome,
    ) -> Outcome {
        if slots.is_empty() {
            return Ok(());
        }
        let size = product(shape);
        let mut children = |first: usize, span: Range<usize>| {
            relocate(visit(Run::Child(span.clone())), |child| {
                first + child.saturating_sub(span.start) / size.max(1)
            })
        };
        match &self.slots {
            Slots::RunEnd { ends, offset } => self.repeats(ends, *offset, slots, visit),
            Slots::Fixed { .. } if self.shapes.is_none() => {
                children(slots.start, self.span(slots.start)?.start..self.span(slots.end - 1)?.end)
            }
            _ => {
                let (mut first, mut run) =
                    (slots.start, self.span_of_shape(slots.start, shape, size)?);
                for slot in slots.start + 1..slots.end {
                    let span = self.span_of_shape(slot, shape, size)?;
                    if span.start == run.end {
                        run.end = span.end;
                    } else {
                        children(first, std::mem::replace(&mut run, span))?;
                        first = slot;
                    }
                }
                children(first, run)
            }
        }
    }

    #[inline]
    fn span_of_shape(&self, slot: usize, shape: &[usize], size: usize) -> Outcome<Range<usize>> {
        let span = self.span(slot)?;
        if span.len() != size || self.shapes.is_some() {
            let found = self.shape(slot, span.len())?;
            if span.len() != size || found[..] != *shape {
                return Problem::Ragged { expected: shape.to_vec(), found: found.to_vec() }
                    .at(slot);
            }
        }
        Ok(span)
    }

    fn repeats(
        &self,
        ends: &Integers,
        offset: usize,
        slots: Range<usize>,
        visit: &mut dyn FnMut(Run) -> Outcome,
    ) -> Outcome {
        let (mut child, mut past) = (0, self.child_len);
        while child < past {
            let middle = child.midpoint(past);
            match ends.get(middle) {
                Some(end) if end <= offset + slots.start => child = middle + 1,
                _ => past = middle,
            }
        }
        let mut slot = slots.start;
        while slot < slots.end {
            let Some(end) =
                ends.get(child).filter(|&end| end > offset + slot && child < self.child_len)
            else {
                return Problem::Malformed("the run ends do not cover the rows in rising order")
                    .at(slot);
            };
            let count = (end - offset).min(slots.end) - slot;
            relocate(visit(Run::Repeat { child, count }), |_| slot)?;
            (slot, child) = (slot + count, child + 1);
        }
        Ok(())
    }
}

/// Saturates, since a shape that comes from data may be anything.
fn product(shape: &[usize]) -> usize {
    shape.iter().fold(1, |product, &extent| extent.saturating_mul(product))
}

/// A buffer of any integer type.
#[derive(Clone)]
pub(crate) struct Integers {
    pub(crate) buffer: Buffer,
    pub(crate) dtype: DType,
}

impl Integers {
    fn new(buffer: &Buffer, offset: usize, dtype: DType) -> Self {
        Self { buffer: buffer.slice((offset * dtype.size()).min(buffer.len())), dtype }
    }

    fn of(data: &ArrayData, data_type: &DataType) -> Self {
        Self::new(
            &data.buffers()[0],
            data.offset(),
            native_dtype(data_type).expect("Arrow allows only integers here"),
        )
    }

    /// `None` if there is no such entry, or it is negative.
    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<usize> {
        #[inline(always)]
        fn get<T: bytemuck::Pod + TryInto<usize>>(bytes: &[u8], index: usize) -> Option<usize> {
            read::<T>(bytes.get(index * size_of::<T>()..(index + 1) * size_of::<T>())?)
                .try_into()
                .ok()
        }
        match self.dtype {
            DType::I32 => get::<i32>(&self.buffer, index),
            DType::I64 => get::<i64>(&self.buffer, index),
            DType::I8 => get::<i8>(&self.buffer, index),
            DType::I16 => get::<i16>(&self.buffer, index),
            DType::U8 => get::<u8>(&self.buffer, index),
            DType::U16 => get::<u16>(&self.buffer, index),
            DType::U32 => get::<u32>(&self.buffer, index),
            _ => get::<u64>(&self.buffer, index),
        }
    }
}
