//! Rows of several arrays as one valid array, whose type may be another kind of string, binary or list.
//!
//! Another library may be writing the arrays, and Arrow's kernels trust offsets and keys. So they are given
//! only what comes from here: each offset and key is read once and checked, and the result has its own.

mod dictionary;

use std::ops::Range;

use arrow_array::{Array, ArrayRef, BinaryViewArray, make_array, new_empty_array, new_null_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer, bit_mask, bit_util};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, FieldRef, UnionMode};

use super::integers::run_of;
use super::node::Node;
use super::region::Region;
use super::trim::{outside, within};
use super::typed::TypedNode;
use super::types::{
    child_fields, contradict, fixed_width, item, native_dtype, offset_type, slots_per_row,
    stands_for, view_type,
};
use crate::dtype::DType;
use crate::error::{Error, Result, brief};
use crate::memory::vec_with_capacity;

/// Adjacent rows or bytes of a source, which by default is the index of an array.
pub(crate) type Span<S = usize> = (S, Range<usize>);

/// What the result has in common with the arrays.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Keep {
    Nothing,
    /// The memory of values that are adjacent in one array, and a dictionary that serves all rows.
    Memory,
    /// What `Memory` keeps, and also dictionary values that no row uses, if the keys can count them.
    All,
}

/// Whether [`gather`] can give arrays of the field `found` the type of `wanted`.
pub(crate) fn converts(wanted: &Field, found: &Field) -> bool {
    !contradict(wanted, found) && converts_type(wanted.data_type(), found.data_type())
}

fn converts_type(wanted: &DataType, found: &DataType) -> bool {
    use DataType::*;
    match (wanted, found) {
        (_, Null)
        | (Utf8 | LargeUtf8 | Utf8View, Utf8 | LargeUtf8 | Utf8View)
        | (Binary | LargeBinary | BinaryView, Binary | LargeBinary | BinaryView) => true,
        (FixedSizeList(_, wanted), FixedSizeList(_, found)) if wanted != found => false,
        (Dictionary(_, wanted), Dictionary(_, found)) => converts_type(wanted, found),
        (Struct(wanted), Struct(found)) if wanted.len() == found.len() => {
            let other = |index: usize| {
                let usual = (found[index].name() == wanted[index].name()).then_some(&found[index]);
                let name = wanted[index].name();
                let is_alone = || wanted.iter().filter(|it| it.name() == name).count() == 1;
                usual.or_else(|| Some(found.find(name).filter(|_| is_alone())?.1))
            };
            (0..wanted.len()).all(|it| other(it).is_some_and(|found| converts(&wanted[it], found)))
        }
        _ => match item(wanted).zip(item(found)) {
            Some((wanted, found)) => converts(wanted, found),
            None => stands_for(wanted, found),
        },
    }
}

/// The `spans` of `arrays`, each of which [`converts`] to `wanted`.
pub(crate) fn gather(
    wanted: &Field,
    arrays: &[TypedNode<'_>],
    spans: &[Span],
    keep: Keep,
) -> Result<ArrayRef> {
    let len = spans.iter().try_fold(0_usize, |len, (_, rows)| len.checked_add(rows.len()));
    let (data_type, len) = (wanted.data_type(), crate::layout::checked_size(len)?);
    if arrays.is_empty() || (len == 0 && keep != Keep::All) {
        return Ok(new_empty_array(data_type));
    }
    let (mut arrays, mut spans, mut longest) = (arrays.to_vec(), spans.to_vec(), 0);
    spans.retain(|(_, rows)| !rows.is_empty());
    // Arrow's null type has no buffers to read, so nulls of the wanted type stand in for it.
    for (_, rows) in spans.iter_mut().filter(|(array, _)| arrays[*array].data_type.is_null()) {
        (longest, *rows) = (longest.max(rows.len()), 0..rows.len());
    }
    let node;
    if arrays.iter().any(|array| array.data_type.is_null()) {
        node = Node::from_array("", &new_null_array(data_type, longest))?;
        let untyped = arrays.iter_mut().filter(|array| array.data_type.is_null());
        untyped.for_each(|array| *array = TypedNode { node: &node, data_type });
    }
    let mut gather = Gather { wanted, arrays: &arrays, spans: &spans, len, nulls: None, keep };
    if arrays.iter().any(|array| array.node.may_have_nulls()) {
        gather.nulls =
            Some(gather.bits(|node| node.nulls().map(|it| (it.bits, it.offset)))?.into());
    }
    gather.run()
}

struct Gather<'a> {
    wanted: &'a Field,
    arrays: &'a [TypedNode<'a>],
    /// None is empty.
    spans: &'a [Span],
    len: usize,
    /// The result's nulls, which stay what they are if an array's bitmap changes.
    nulls: Option<NullBuffer>,
    keep: Keep,
}

impl<'a> Gather<'a> {
    fn run(&self) -> Result<ArrayRef> {
        use DataType::*;
        match self.wanted.data_type() {
            Null => self.build(Vec::new(), Vec::new()),
            Boolean => {
                let bits = self.bits(|node| Some((node.buffers[0].bytes(), node.offset)))?;
                self.build(vec![bits.into_inner()], Vec::new())
            }
            Utf8 | LargeUtf8 | Utf8View | Binary | LargeBinary | BinaryView => self.bytes(),
            Struct(fields) => {
                let spans: Vec<_> = self.spans.iter().map(|span| self.stored(span, 1)).collect();
                let child = |(index, field): (usize, &FieldRef)| {
                    let children: Vec<_> =
                        self.arrays.iter().map(|it| it.field(index, field.name())).collect();
                    gather(field, &children, &spans, self.keep)
                };
                self.build(Vec::new(), fields.iter().enumerate().map(child).collect::<Result<_>>()?)
            }
            Dictionary(keys, values) => self.dictionary(keys, values),
            Union(fields, mode) => {
                self.union(&Vec::from_iter(fields.iter().map(|it| it.0 as usize)), *mode)
            }
            RunEndEncoded(ends, _) => self.runs(ends.data_type()),
            other => {
                let Some(width) = fixed_width(other) else { return self.lists() };
                self.build(vec![self.entries(width, self.keep)?], Vec::new())
            }
        }
    }

    /// Where a span lies in its array's buffer or child, if each row takes `width` there.
    fn stored(&self, (array, rows): &Span, width: usize) -> Span {
        let offset = self.arrays[*array].node.offset;
        (*array, (offset + rows.start) * width..(offset + rows.end) * width)
    }

    /// Each row's array, its place there, and whether it is valid.
    fn rows(&self) -> impl Iterator<Item = (usize, usize, bool)> {
        let rows =
            self.spans.iter().flat_map(|(array, rows)| rows.clone().map(|row| (*array, row)));
        let is_valid = |place| self.nulls.as_ref().is_none_or(|nulls| nulls.is_valid(place));
        rows.enumerate().map(move |(place, (array, row))| (array, row, is_valid(place)))
    }

    /// The rows' bits. `bitmap` gives an array's, with the bit of its first row, or `None` if all are set.
    fn bits(
        &self,
        bitmap: impl Fn(&'a Node) -> Option<(&'a [u8], usize)>,
    ) -> Result<BooleanBuffer> {
        let (mut all, mut len) = (vec_with_capacity(self.len.div_ceil(8))?, 0);
        all.resize(self.len.div_ceil(8), 0_u8);
        for (array, rows) in self.spans {
            match bitmap(self.arrays[*array].node) {
                Some((bits, first)) => {
                    _ = bit_mask::set_bits(&mut all, bits, len, first + rows.start, rows.len())
                }
                None => (len..len + rows.len()).for_each(|bit| bit_util::set_bit(&mut all, bit)),
            }
            len += rows.len();
        }
        Ok(BooleanBuffer::new(Buffer::from_vec(all), 0, len))
    }

    /// The rows' entries of `width` bytes in each array's first buffer.
    fn entries(&self, width: usize, keep: Keep) -> Result<Buffer> {
        let parts = self.spans.iter().map(|span| self.stored(span, width));
        let parts = parts.map(|(array, bytes)| (&self.arrays[array].node.buffers[0], bytes));
        join(&parts.collect::<Vec<_>>(), keep)
    }

    /// Whether the rows may keep their structure, and so be taken a span at a time and not one by one.
    fn keeps_structure(&self) -> bool {
        let kind = std::mem::discriminant::<DataType>;
        self.keep != Keep::Nothing
            && self.arrays.iter().all(|it| kind(it.data_type) == kind(self.wanted.data_type()))
    }

    /// New offsets for arrays that have offsets of `dtype` too, and each span's contents, which `find`
    /// checks. The offsets inside a span are checked by [`build`](Self::build), once they are ours.
    fn shift_offsets<S>(
        &self,
        dtype: DType,
        find: impl Fn(usize, usize) -> Result<Span<S>>,
    ) -> Result<(Buffer, Vec<Span<S>>)> {
        let (size, mut parts, mut end) = (dtype.size(), Vec::new(), 0_usize);
        let mut all = vec_with_capacity::<u8>((self.len + 1).saturating_mul(size))?;
        all.resize(size, 0);
        for (array, rows) in self.spans {
            let (first, (source, last)) =
                (find(*array, rows.start)?.1, find(*array, rows.end - 1)?);
            let (contents, start) = (within(&(first.start..last.end), last.end)?, all.len());
            let bytes = self.stored(&(*array, rows.start + 1..rows.end), size).1;
            all.extend_from_slice(&self.arrays[*array].node.buffers[0].bytes()[bytes]);
            add_to_each(&mut all[start..], size, end.wrapping_sub(contents.start));
            end = end.saturating_add(contents.len());
            all.extend_from_slice(&self.integers(&[end], dtype)?);
            parts.push((source, contents));
        }
        Ok((Buffer::from_vec(all), parts))
    }

    /// These `spans` of each array's child at `index`.
    fn child(&self, index: usize, spans: &[Span]) -> Result<ArrayRef> {
        let mut children: Vec<_> = self.arrays.iter().map(|array| array.child(index)).collect();
        // A span past the arrays stands for nulls.
        let (node, data_type) = (&Node::new(0, [], Vec::new()), &DataType::Null);
        let has_nulls = spans.iter().any(|it| it.0 == self.arrays.len());
        children.extend(has_nulls.then_some(TypedNode { node, data_type }));
        gather(child_fields(self.wanted.data_type())[index], &children, spans, self.keep)
    }

    fn build(&self, buffers: Vec<Buffer>, children: Vec<ArrayRef>) -> Result<ArrayRef> {
        let data = ArrayData::builder(self.wanted.data_type().clone())
            .len(self.len)
            .nulls(self.nulls.clone());
        let data = data.buffers(buffers).child_data(children.iter().map(Array::to_data).collect());
        Ok(make_array(data.align_buffers(true).build()?))
    }

    /// Offsets, keys or run ends as integers of `dtype`.
    fn integers(&self, values: &[usize], dtype: DType) -> Result<Buffer> {
        if values.iter().fold(0, |all, value| all | value) as u128 >= count_of(dtype) {
            return Err(Error::invalid(format!(
                "the rows have more values than {} can count; use a smaller `batch_size`, a wider type, or wider keys",
                brief(self.wanted.data_type())
            )));
        }
        Ok(match dtype.size() {
            1 => Buffer::from_vec(values.iter().map(|&it| it as u8).collect()),
            2 => Buffer::from_vec(values.iter().map(|&it| it as u16).collect()),
            4 => Buffer::from_vec(values.iter().map(|&it| it as u32).collect()),
            _ => Buffer::from_vec(values.iter().map(|&it| it as u64).collect()),
        })
    }

    /// Lays the rows' contents end to end. Returns 0 and the end of each row, and the contents, in which
    /// adjacent ones are one. `find` gives a row's contents as a source and a range in it.
    fn lay_out<S: Copy>(
        &self,
        is_same: impl Fn(S, S) -> bool,
        find: impl Fn(usize, usize, bool) -> Result<Span<S>>,
    ) -> Result<(Vec<usize>, Vec<Span<S>>)> {
        let (mut ends, mut parts, mut end) =
            (vec_with_capacity(self.len + 1)?, Vec::<Span<S>>::new(), 0_usize);
        ends.push(0);
        self.rows().try_for_each(|(array, row, is_valid)| {
            let (source, range) = find(array, row, is_valid)?;
            end = end.saturating_add(range.len());
            ends.push(end);
            append(&mut parts, (source, range), &is_same);
            Ok::<_, Error>(())
        })?;
        Ok((ends, parts))
    }

    fn bytes(&self) -> Result<ArrayRef> {
        let find = |array: usize, row, is_valid| match is_valid {
            true => self.arrays[array].bytes(row),
            false => Ok((&self.arrays[array].node.buffers[0], 0..0)),
        };
        if let Some(dtype) = offset_type(self.wanted.data_type()) {
            let (offsets, parts) = if self.keeps_structure() {
                self.shift_offsets(dtype, |array, row| find(array, row, true))?
            } else {
                let (ends, parts) = self.lay_out(|a, b| std::ptr::eq(a, b), find)?;
                (self.integers(&ends, dtype)?, parts)
            };
            return self.build(vec![offsets, join(&parts, self.keep)?], Vec::new());
        }
        // Whole arrays and their slices keep their data, and a batch of scattered rows gets its own.
        if self.keeps_structure() && (self.keep == Keep::All || self.spans.len() == 1) {
            let (mut views, mut data) = (vec_with_capacity::<u128>(self.len)?, Vec::new());
            for (array, bytes) in self.spans.iter().map(|span| self.stored(span, 16)) {
                let (own, earlier) = (&self.arrays[array].node.buffers, data.len() as u128);
                // A view of more than 12 bytes has its buffer's index in its third word.
                let renumber = |view: u128| {
                    view.wrapping_add(if view as u32 > 12 { earlier << 64 } else { 0 })
                };
                let own_views = own[0].bytes()[bytes].as_chunks().0;
                views.extend(own_views.iter().map(|&it| renumber(u128::from_ne_bytes(it))));
                data.extend(own[1..].iter().map(Region::to_arrow));
            }
            let buffers = [Ok(Buffer::from_vec(views))].into_iter().chain(data);
            return self.build(buffers.collect::<Result<_>>()?, Vec::new());
        }
        let rows = self.rows().map(|(array, row, is_valid)| find(array, row, is_valid));
        let rows = rows
            .map(|row| row.map(|(region, bytes)| &region.bytes()[bytes]))
            .collect::<Result<Vec<_>>>()?;
        // Arrow aborts where it cannot allocate, so the room is tried first.
        std::hint::black_box(vec_with_capacity::<u8>(rows.iter().map(|row| row.len()).sum())?);
        let views = BinaryViewArray::from_iter_values(rows).into_data();
        self.build(views.buffers().to_vec(), Vec::new())
    }

    fn lists(&self) -> Result<ArrayRef> {
        let wanted = self.wanted.data_type();
        let size = slots_per_row(wanted);
        if let Some(size) =
            size.filter(|_| self.arrays.iter().all(|it| slots_per_row(it.data_type) == size))
        {
            let spans: Vec<_> = self.spans.iter().map(|span| self.stored(span, size)).collect();
            return self.build(Vec::new(), vec![self.child(0, &spans)?]);
        }
        if let Some(dtype) = offset_type(wanted).filter(|_| self.keeps_structure()) {
            let find = |array: usize, row| Ok((array, self.arrays[array].slots(row)?));
            let (offsets, spans) = self.shift_offsets(dtype, find)?;
            return self.build(vec![offsets], vec![self.child(0, &spans)?]);
        }
        let (mut ends, mut spans) = self.lay_out(|a, b| a == b, |array, row, is_valid| {
            if !is_valid {
                return Ok((self.arrays.len(), 0..size.unwrap_or(0)));
            }
            match (self.arrays[array].slots(row)?, size) {
                (slots, Some(size)) if slots.len() != size => Err(Error::invalid(format!(
                    "a list of {} items cannot join lists of the fixed size {size}; convert them to one type first",
                    slots.len()
                ))),
                (slots, _) => Ok((array, slots)),
            }
        })?;
        let mut buffers =
            Vec::from_iter(offset_type(wanted).map(|it| self.integers(&ends, it)).transpose()?);
        if let Some(dtype) = view_type(wanted) {
            let sizes: Vec<_> = ends.windows(2).map(|it| it[1] - it[0]).collect();
            if self.keeps_structure() {
                share_items(&mut ends[..self.len], &mut spans);
            }
            buffers = vec![self.integers(&ends[..self.len], dtype)?, self.integers(&sizes, dtype)?];
        }
        self.build(buffers, vec![self.child(0, &spans)?])
    }

    fn union(&self, ids: &[usize], mode: UnionMode) -> Result<ArrayRef> {
        let (mut chosen, mut offsets, mut spans) =
            (Vec::new(), Vec::new(), vec![Vec::new(); ids.len()]);
        let mut counts = vec![0; ids.len()];
        for (array, row, _) in self.rows() {
            let (child, slot) = self.arrays[array].union_slot(row).ok_or_else(outside)?;
            chosen.push(ids[child]);
            offsets.push(counts[child]);
            counts[child] += 1;
            let holders = if mode == UnionMode::Dense { child..child + 1 } else { 0..ids.len() };
            spans[holders]
                .iter_mut()
                .for_each(|spans| append(spans, (array, slot..slot + 1), |a, b| a == b));
        }
        let mut buffers = vec![self.integers(&chosen, DType::I8)?];
        buffers.extend(
            (mode == UnionMode::Dense).then(|| self.integers(&offsets, DType::I32)).transpose()?,
        );
        let children = spans.iter().enumerate().map(|(index, spans)| self.child(index, spans));
        self.build(buffers, children.collect::<Result<_>>()?)
    }

    fn runs(&self, end_type: &DataType) -> Result<ArrayRef> {
        let dtype = native_dtype(end_type).expect("run ends are integers");
        let (mut new_ends, mut spans, mut len) = (Vec::new(), Vec::new(), 0);
        for (array, rows) in self.spans.iter().map(|span| self.stored(span, 1)) {
            let node = self.arrays[array].node;
            let (ends, runs) = (node.children[0].integers(0, dtype), node.children[1].len);
            let (first, mut row) = (run_of(ends, runs, rows.start), rows.start);
            let mut run = first;
            while row < rows.end {
                let end =
                    ends.get(run).filter(|&end| end > row && run < runs).ok_or_else(outside)?;
                len += end.min(rows.end) - row;
                new_ends.push(len);
                (row, run) = (end, run + 1);
            }
            spans.push((array, first..run));
        }
        let ends = ArrayData::builder(end_type.clone()).len(new_ends.len());
        let ends = make_array(ends.add_buffer(self.integers(&new_ends, dtype)?).build()?);
        self.build(Vec::new(), vec![ends, self.child(1, &spans)?])
    }
}

/// These bytes of buffers, end to end.
fn join(parts: &[Span<&Region>], keep: Keep) -> Result<Buffer> {
    if let ([(region, bytes)], true) = (parts, keep != Keep::Nothing) {
        return region.slice(bytes.clone()).to_arrow();
    }
    let len = parts.iter().map(|it| it.1.len()).fold(0, usize::saturating_add);
    let mut all = vec_with_capacity::<u8>(len)?;
    parts.iter().for_each(|(region, bytes)| all.extend(&region.bytes()[bytes.clone()]));
    Ok(Buffer::from_vec(all))
}

/// Adds a span to a list, as a part of the last one if it follows that directly.
fn append<S: Copy>(spans: &mut Vec<Span<S>>, new: Span<S>, is_same: impl Fn(S, S) -> bool) {
    match spans.last_mut() {
        _ if new.1.is_empty() => {}
        Some(last) if is_same(last.0, new.0) && last.1.end == new.1.start => last.1.end = new.1.end,
        _ => spans.push(new),
    }
}

/// Adds `amount` to integers of 4 or 8 bytes, wrapping around.
fn add_to_each(integers: &mut [u8], size: usize, amount: usize) {
    let narrow =
        |it: &mut [u8; 4]| *it = u32::from_ne_bytes(*it).wrapping_add(amount as u32).to_ne_bytes();
    let wide = |it: &mut [u8; 8]| {
        *it = i64::from_ne_bytes(*it).wrapping_add(amount as isize as i64).to_ne_bytes()
    };
    match size {
        4 => integers.as_chunks_mut().0.iter_mut().for_each(narrow),
        _ => integers.as_chunks_mut().0.iter_mut().for_each(wide),
    }
}

/// List views may overlap, as sliding windows do. Given where rows start when their `spans` lie end to end,
/// this takes each array's items once instead, if those are fewer.
fn share_items(starts: &mut [usize], spans: &mut Vec<Span>) {
    let (mut shared, mut places, mut taken) = (Vec::new(), Vec::new(), 0);
    for alike in spans.chunk_by(|a, b| a.0 == b.0) {
        let all = alike
            .iter()
            .fold(alike[0].1.clone(), |all, (_, it)| all.start.min(it.start)..all.end.max(it.end));
        places.extend(alike.iter().map(|(_, it)| (it.len(), taken + it.start - all.start)));
        taken += all.len();
        shared.push((alike[0].0, all));
    }
    if taken <= places.iter().map(|it| it.0).fold(0, usize::saturating_add) {
        let (mut span, mut before) = (0, 0);
        for start in starts.iter_mut().filter(|_| !places.is_empty()) {
            while span + 1 < places.len() && *start >= before + places[span].0 {
                (before, span) = (before + places[span].0, span + 1);
            }
            *start = *start - before + places[span].1;
        }
        *spans = shared;
    }
}

/// How many values from 0 on an integer type has.
fn count_of(dtype: DType) -> u128 {
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    1 << (8 * dtype.size() - usize::from(is_signed))
}
