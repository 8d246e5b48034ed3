//! An array's buffers and children, wherever they live, and the way to and from `ArrayData`.

use std::ops::Range;

use arrow_buffer::{ArrowNativeType, Buffer};
use arrow_data::{ArrayData, BufferSpec, layout};
use arrow_schema::{DataType, Field, UnionMode};

use crate::column::plan::check_nesting;
use crate::column::reader::check_type;
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;

/// Arrow's `ArrayData` without the type, and with buffers that need not be readable.
#[derive(Clone, Debug)]
pub(super) struct Node {
    pub(super) len: usize,
    /// Applies to every buffer, the validity too.
    pub(super) offset: usize,
    /// `Some(0)` if there is no validity bitmap.
    pub(super) null_count: Option<usize>,
    pub(super) validity: Option<DeviceBuffer>,
    pub(super) buffers: Vec<DeviceBuffer>,
    /// A dictionary's values count as its child.
    pub(super) children: Vec<Node>,
    /// The C interface does not say how long string data is. If that cannot be read, the data
    /// buffers have the right address and a length of 0, and this holds what tells their lengths:
    /// the last offset, or a view type's list of them.
    pub(super) lengths: Option<DeviceBuffer>,
}

/// The types of a node's children.
pub(super) fn child_types(data_type: &DataType) -> Vec<&DataType> {
    use DataType::*;
    match data_type {
        List(child)
        | LargeList(child)
        | ListView(child)
        | LargeListView(child)
        | FixedSizeList(child, _)
        | Map(child, _) => vec![child.data_type()],
        Struct(fields) => fields.iter().map(|field| field.data_type()).collect(),
        Union(fields, _) => fields.iter().map(|(_, field)| field.data_type()).collect(),
        RunEndEncoded(ends, values) => vec![ends.data_type(), values.data_type()],
        Dictionary(_, values) => vec![values],
        _ => Vec::new(),
    }
}

/// Bounds the recursion of everything else here.
pub(super) fn check_depth(data_type: &DataType) -> Result<()> {
    fn visit(data_type: &DataType, depth: usize) -> Result<()> {
        check_nesting(depth)?;
        child_types(data_type).into_iter().try_for_each(|child| visit(child, depth + 1))
    }
    visit(data_type, 0)
}

/// The width of the offsets, for a type that has one more of them than rows.
pub(super) fn offset_width(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::Utf8 | DataType::Binary | DataType::List(_) | DataType::Map(..) => Some(4),
        DataType::LargeUtf8 | DataType::LargeBinary | DataType::LargeList(_) => Some(8),
        _ => None,
    }
}

/// How many child slots each row takes, for a type whose offset applies to its children.
pub(super) fn slots_per_row(data_type: &DataType) -> Option<usize> {
    match data_type {
        DataType::Struct(_) | DataType::Union(_, UnionMode::Sparse) => Some(1),
        DataType::FixedSizeList(_, size) => Some(*size as usize),
        _ => None,
    }
}

impl Node {
    pub(super) fn new(len: usize, buffers: Vec<DeviceBuffer>, children: Vec<Self>) -> Self {
        Self {
            len,
            offset: 0,
            null_count: Some(0),
            validity: None,
            buffers,
            children,
            lengths: None,
        }
    }

    pub(super) fn slice(&self, offset: usize, len: usize) -> Self {
        let null_count = match self.null_count {
            _ if len == 0 => Some(0),
            count if len == self.len => count,
            count => count.filter(|&count| count == 0),
        };
        Self { len, offset: self.offset + offset, null_count, ..self.clone() }
    }

    /// Visits the buffers of the whole tree, always in the same order.
    pub(super) fn for_each_buffer(&mut self, visit: &mut dyn FnMut(&mut DeviceBuffer)) {
        self.validity.iter_mut().chain(&mut self.buffers).for_each(&mut *visit);
        self.children.iter_mut().for_each(|child| child.for_each_buffer(visit));
    }

    /// `data` comes from `Array::to_data`, so only bits and runs have an offset. With `trim`, what
    /// no row refers to is left out, which rewrites offsets that do not start at 0.
    pub(super) fn from_data(data: &ArrayData, trim: bool) -> Result<Self> {
        // A node takes its type from its parent, and Arrow lets a child contradict that: a union's
        // children are not checked, and `RecordBatch::with_schema` may relist a union's fields.
        for (expected, child) in child_types(data.data_type()).into_iter().zip(data.child_data()) {
            check_type(&Field::new("", expected.clone(), true), child.data_type())?;
        }
        let (len, mut offset) = (data.len(), data.offset());
        let mut buffers = data.buffers().to_vec();
        let mut children = data.child_data().to_vec();
        let mut keep = |rows: Range<usize>| {
            children.iter_mut().for_each(|child| *child = slice(child, rows.clone()))
        };
        match (data.data_type(), offset_width(data.data_type())) {
            (DataType::Boolean, _) => {
                buffers[0] = buffers[0].bit_slice(std::mem::take(&mut offset), len)
            }
            (_, Some(width)) if buffers[0].is_empty() => {
                buffers[0] = Buffer::from(&[0; 8][..width])
            }
            _ if !trim => {}
            (_, Some(width)) => {
                let used = if width == 4 {
                    rebase::<i32>(&mut buffers[0], len)
                } else {
                    rebase::<i64>(&mut buffers[0], len)
                };
                buffers
                    .iter_mut()
                    .skip(1)
                    .for_each(|bytes| *bytes = bytes.slice_with_length(used.start, used.len()));
                keep(used);
            }
            (DataType::ListView(_), _) => keep(rebase_views::<i32>(&mut buffers, len)),
            (DataType::LargeListView(_), _) => keep(rebase_views::<i64>(&mut buffers, len)),
            (DataType::RunEndEncoded(ends, _), _) => {
                let runs = match ends.data_type() {
                    DataType::Int16 => runs_in::<i16>,
                    DataType::Int32 => runs_in::<i32>,
                    _ => runs_in::<i64>,
                };
                keep(runs(&data.child_data()[0], offset..offset + len));
                // No run is left to reach the offset.
                offset = if len == 0 { 0 } else { offset };
            }
            _ => {}
        }
        let nulls = data.nulls().filter(|nulls| nulls.null_count() > 0);
        Ok(Self {
            offset,
            null_count: Some(nulls.map_or(0, |nulls| nulls.null_count())),
            validity: nulls.map(|nulls| nulls.inner().sliced().into()),
            ..Self::new(
                len,
                buffers.into_iter().map(DeviceBuffer::from).collect(),
                children.iter().map(|child| Self::from_data(child, trim)).collect::<Result<_>>()?,
            )
        })
    }

    /// Checks what can be checked without reading every value, and aligns buffers that need it.
    pub(super) fn to_data(&self, data_type: &DataType) -> Result<ArrayData> {
        let data = self.to_unchecked_data(data_type)?;
        if !has_only_fixed_sizes(data_type) {
            data.validate()?;
        }
        Ok(data)
    }

    pub(super) fn to_unchecked_data(&self, data_type: &DataType) -> Result<ArrayData> {
        let arrow = |buffer: &DeviceBuffer| buffer.clone().into_arrow().map_err(Error::from);
        let mut buffers: Vec<Buffer> = self.buffers.iter().map(arrow).collect::<Result<_>>()?;
        let validity =
            self.validity.as_ref().filter(|_| self.null_count != Some(0)).map(arrow).transpose()?;
        let nulls = validity.map(|bits| {
            arrow_buffer::NullBuffer::new(arrow_buffer::BooleanBuffer::new(
                bits,
                self.offset,
                self.len,
            ))
        });
        // No type asks for more than 16, and Arrow's own check allocates.
        let misaligned = buffers.iter().any(|buffer| !buffer.as_ptr().addr().is_multiple_of(16));
        let mut offset = self.offset;
        let mut children = std::borrow::Cow::Borrowed(&self.children[..]);
        if let Some(slots) = slots_per_row(data_type) {
            // Arrow's typed arrays expect the children to carry this offset.
            let start = std::mem::take(&mut offset);
            if self.children.iter().any(|child| child.len != self.len * slots) {
                children = self
                    .children
                    .iter()
                    .map(|child| child.slice(start * slots, self.len * slots))
                    .collect();
            }
            buffers.iter_mut().for_each(|type_ids| *type_ids = type_ids.slice(start));
        } else if self.len == 0 && offset_width(data_type).is_some() {
            // Producers leave anything in the one offset of an empty array.
            (offset, buffers[0]) = (
                0,
                Buffer::from_vec(vec![0_i64])
                    .slice_with_length(0, offset_width(data_type).unwrap_or(0)),
            );
        }
        let children = children
            .iter()
            .zip(child_types(data_type))
            .map(|(child, data_type)| child.to_unchecked_data(data_type));
        let builder = ArrayData::builder(data_type.clone())
            .len(self.len)
            .offset(offset)
            .nulls(nulls)
            .buffers(buffers);
        // SAFETY: a node comes from a valid array of this type, whose children's types `from_data`
        // has checked, or from an import whose caller vouched for it.
        Ok(unsafe {
            builder
                .child_data(children.collect::<Result<_>>()?)
                .align_buffers(misaligned)
                .skip_validation(true)
        }
        .build()?)
    }

    /// Whether [`to_data`](Self::to_data) can do without a copy.
    pub(super) fn is_aligned(&self, data_type: &DataType) -> bool {
        let aligned = |(buffer, spec): (&DeviceBuffer, BufferSpec)| match spec {
            BufferSpec::FixedWidth { alignment, .. } => {
                buffer.is_empty() || buffer.ptr().addr().is_multiple_of(alignment)
            }
            _ => true,
        };
        self.buffers.iter().zip(layout(data_type).buffers).all(aligned)
            && self
                .children
                .iter()
                .zip(child_types(data_type))
                .all(|(child, data_type)| child.is_aligned(data_type))
    }
}

/// Whether every buffer's size follows from the lengths, so that an import has checked it all.
fn has_only_fixed_sizes(data_type: &DataType) -> bool {
    match data_type {
        DataType::Struct(fields) => {
            fields.iter().all(|field| has_only_fixed_sizes(field.data_type()))
        }
        DataType::FixedSizeList(child, _) => has_only_fixed_sizes(child.data_type()),
        _ => data_type.is_primitive(),
    }
}

/// By way of the typed array, which passes the range on to buffers and children.
fn slice(data: &ArrayData, rows: Range<usize>) -> ArrayData {
    arrow_array::make_array(data.clone()).slice(rows.start, rows.len()).to_data()
}

fn shifted<T: ArrowNativeType>(offsets: &[T], by: usize) -> Buffer {
    offsets.iter().map(|offset| T::usize_as(offset.as_usize().saturating_sub(by))).collect()
}

/// Makes the offsets start at 0, and returns the range that they covered.
fn rebase<T: ArrowNativeType>(buffer: &mut Buffer, len: usize) -> Range<usize> {
    let offsets = &buffer.typed_data::<T>()[..=len];
    let used = offsets[0].as_usize()..offsets[len].as_usize();
    if used.start != 0 {
        *buffer = shifted(offsets, used.start);
    }
    used
}

/// The same for list views, whose rows may lie in any order.
fn rebase_views<T: ArrowNativeType>(buffers: &mut [Buffer], len: usize) -> Range<usize> {
    let (starts, sizes) = (&buffers[0].typed_data::<T>()[..len], buffers[1].typed_data::<T>());
    let spans = starts
        .iter()
        .zip(sizes)
        .map(|(start, size)| start.as_usize()..start.as_usize() + size.as_usize());
    let used =
        spans.reduce(|all, span| all.start.min(span.start)..all.end.max(span.end)).unwrap_or(0..0);
    if used.start != 0 {
        buffers[0] = shifted(starts, used.start);
    }
    used
}

/// The runs that cover `rows`. Their ends stay as they are, so the array keeps its offset.
fn runs_in<T: ArrowNativeType>(ends: &ArrayData, rows: Range<usize>) -> Range<usize> {
    let run_of =
        |row: usize| ends.buffer::<T>(0)[..ends.len()].partition_point(|end| end.as_usize() <= row);
    if rows.is_empty() { 0..0 } else { run_of(rows.start)..run_of(rows.end - 1) + 1 }
}
