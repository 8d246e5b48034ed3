//! Rows of several arrays as one valid array, whose type may be another kind of string, binary or list.
//!
//! Another library may be writing the arrays, and Arrow's kernels trust offsets and keys. So they are given
//! only what comes from here: each offset and key is read once and checked, and the result has its own.

use std::collections::HashMap;
use std::ops::Range;

use arrow_array::{Array, ArrayRef, BinaryViewArray, make_array, new_empty_array, new_null_array};
use arrow_buffer::{BooleanBuffer, Buffer, NullBuffer, bit_mask, bit_util};
use arrow_data::ArrayData;
use arrow_schema::{DataType, Field, FieldRef, UnionMode};

use super::integers::run_of;
use super::node::Node;
use super::region::Region;
use super::trim::outside;
use super::typed::TypedNode;
use super::types::{
    child_fields, child_types, contradict, fixed_width, native_dtype, offset_type, slots_per_row,
    stands_for, view_type,
};
use crate::dtype::DType;
use crate::error::{Error, Result, brief};
use crate::memory::vec_with_capacity;

/// Adjacent rows or bytes of a source, which by default is the index of an array.
pub(crate) type Span<S = usize> = (S, Range<usize>);

/// Unordered dictionaries of up to this many values are compared and copied, to keep one that serves all.
const MOST_COMPARED: usize = 4096;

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

fn item(data_type: &DataType) -> Option<&FieldRef> {
    use DataType::*;
    match data_type {
        List(item) | LargeList(item) | ListView(item) | LargeListView(item) => Some(item),
        FixedSizeList(item, _) => Some(item),
        _ => None,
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

impl Node {
    /// Gives each dictionary offsets of its own, so that batches can share it without a check of its size.
    /// A dictionary that the `earlier` chunk of the same type has too stays one array.
    pub(crate) fn own_dictionaries(
        &mut self,
        data_type: &DataType,
        earlier: Option<&Self>,
    ) -> Result<()> {
        for (index, child_type) in child_types(data_type).into_iter().enumerate() {
            let (child, earlier) =
                (&mut self.children[index], earlier.map(|it| &it.children[index]));
            if !matches!(data_type, DataType::Dictionary(..)) {
                child.own_dictionaries(child_type, earlier)?;
            } else if child.any_buffer(&mut Region::may_change) {
                let typed = |node| TypedNode { node, data_type: child_type };
                let own = Self::from_array("", &rows_of(typed(child), 0..child.len)?)?;
                *child =
                    earlier.filter(|it| typed(it).is_same(typed(&own))).unwrap_or(&own).clone();
            }
        }
        Ok(())
    }
}

/// Some rows of one array, in its own type.
fn rows_of(array: TypedNode<'_>, rows: Range<usize>) -> Result<ArrayRef> {
    gather(&Field::new("", array.data_type.clone(), true), &[array], &[(0, rows)], Keep::All)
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
                let parts = self.spans.iter().map(|span| self.stored(span, width));
                let parts =
                    parts.map(|(array, bytes)| (&self.arrays[array].node.buffers[0], bytes));
                self.build(vec![self.join(&parts.collect::<Vec<_>>())?], Vec::new())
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

    /// These bytes of buffers, end to end.
    fn join(&self, parts: &[Span<&Region>]) -> Result<Buffer> {
        if let ([(region, bytes)], true) = (parts, self.keep != Keep::Nothing) {
            return region.slice(bytes.clone()).to_arrow();
        }
        let mut all =
            vec_with_capacity(parts.iter().map(|it| it.1.len()).fold(0, usize::saturating_add))?;
        parts
            .iter()
            .for_each(|(region, bytes)| all.extend_from_slice(&region.bytes()[bytes.clone()]));
        Ok(Buffer::from_vec::<u8>(all))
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
        // Leaving out what lies under a null would make a gap, and so a copy.
        let keeps_nulls = self.keep != Keep::Nothing
            && matches!(self.spans, [(array, _)] if self.arrays[*array].data_type == self.wanted.data_type())
            && offset_type(self.wanted.data_type()).is_some();
        self.rows().try_for_each(|(array, row, is_valid)| {
            let (source, range) = find(array, row, is_valid || keeps_nulls)?;
            end = end.saturating_add(range.len());
            ends.push(end);
            match parts.last_mut() {
                _ if range.is_empty() => {}
                Some(last) if is_same(last.0, source) && last.1.end == range.start => {
                    last.1.end = range.end
                }
                _ => parts.push((source, range)),
            }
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
            let (ends, parts) = self.lay_out(|a, b| std::ptr::eq(a, b), find)?;
            return self.build(vec![self.integers(&ends, dtype)?, self.join(&parts)?], Vec::new());
        }
        // Whole arrays and their slices keep their data, and a batch of scattered rows gets its own.
        if let ([span], true) = (self.spans, self.keep != Keep::Nothing)
            && let TypedNode { node, data_type } = self.arrays[span.0]
            && data_type == self.wanted.data_type()
        {
            let views = Buffer::from_slice_ref(&node.buffers[0].bytes()[self.stored(span, 16).1]);
            let buffers =
                [Ok(views)].into_iter().chain(node.buffers[1..].iter().map(Region::to_arrow));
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
        let (ends, spans) = self.lay_out(|a, b| a == b, |array, row, is_valid| {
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
            buffers = vec![self.integers(&ends[..self.len], dtype)?, self.integers(&sizes, dtype)?];
        }
        self.build(buffers, vec![self.child(0, &spans)?])
    }

    fn union(&self, ids: &[usize], mode: UnionMode) -> Result<ArrayRef> {
        let (mut chosen, mut offsets, mut spans) =
            (Vec::new(), Vec::new(), vec![Vec::new(); ids.len()]);
        for (array, row, _) in self.rows() {
            let (child, slot) = self.arrays[array].union_slot(row).ok_or_else(outside)?;
            chosen.push(ids[child]);
            offsets.push(spans[child].len());
            let holders = if mode == UnionMode::Dense { child..child + 1 } else { 0..ids.len() };
            spans[holders].iter_mut().for_each(|spans| spans.push((array, slot..slot + 1)));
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

    /// Keeps the longest dictionary if it has the values of the others in their order, and otherwise
    /// makes one of their values.
    fn dictionary(&self, key_type: &DataType, value_type: &DataType) -> Result<ArrayRef> {
        // The distinct dictionaries, and for each array the position of its own.
        let (mut values, mut by_address) = (Vec::<TypedNode<'_>>::new(), HashMap::new());
        let position = |own: TypedNode<'a>| {
            let known = by_address.entry(own.address()).or_insert(values.len());
            if values.get(*known).is_none_or(|it| !it.is_same(own)) {
                *known = values.len();
                values.push(own);
            }
            *known
        };
        let positions: Vec<_> =
            self.arrays.iter().map(|array| array.child(0)).map(position).collect();
        let longest = (0..values.len()).rev().max_by_key(|&it| values[it].node.len).unwrap_or(0);
        let (whole, dtype) = (values[longest], native_dtype(key_type).expect("keys are integers"));
        let (is_ordered, len) = (self.wanted.dict_is_ordered() == Some(true), whole.node.len);
        let may_compare = is_ordered || len <= MOST_COMPARED;
        // For each dictionary, the new key of each value, or no keys if they stay as they are.
        let in_longest = |it: usize| match it == longest {
            false if may_compare || values[it].node.len == 0 => places_in(values[it], whole),
            is_longest => is_longest.then(Vec::new),
        };
        let may_keep =
            (self.keep != Keep::Nothing || may_compare) && len as u128 <= count_of(dtype);
        let mut new_keys: Option<Vec<_>> =
            may_keep.then(|| (0..values.len()).map(in_longest).collect()).flatten();
        let is_kept = new_keys.is_some();
        if is_ordered && !is_kept && self.keep != Keep::All {
            return Err(Error::invalid(
                "its dictionaries are ordered, and none has all their values in one order; give every chunk the same dictionary, or make it unordered",
            ));
        }

        let (mut used, mut known) = (Vec::new(), HashMap::new());
        // Values that have no bytes to compare are told apart by their place.
        let mut merge = |it: usize, key: usize| {
            *known.entry(values[it].value(key).ok_or((it, key))).or_insert_with(|| {
                used.push((it, key..key + 1));
                used.len() - 1
            })
        };
        let total: u128 = values.iter().map(|it| it.node.len as u128).sum();
        if !is_kept && self.keep == Keep::All && total <= count_of(dtype) {
            let all = |it: usize| (0..values[it].node.len).map(|key| merge(it, key)).collect();
            new_keys = Some((0..values.len()).map(all).collect());
        }
        let mut keys = vec_with_capacity(self.len)?;
        for (array, row, is_valid) in self.rows() {
            let own = positions[array];
            keys.push(
                match (is_valid.then(|| self.arrays[array].key(row)).transpose()?, &new_keys) {
                    (None, _) => 0,
                    (Some(key), Some(new_keys)) => new_keys[own].get(key).copied().unwrap_or(key),
                    (Some(key), None) => merge(own, key),
                },
            );
        }
        let is_shared = is_kept && self.keep == Keep::Memory && whole.data_type == value_type;
        let values = if is_shared && !whole.node.any_buffer(&mut Region::may_change) {
            make_array(whole.node.to_data(value_type)?)
        } else {
            let spans = if is_kept { vec![(longest, 0..len)] } else { used };
            gather(&Field::new("", value_type.clone(), true), &values, &spans, self.keep)?
        };
        self.build(vec![self.integers(&keys, dtype)?], vec![values])
    }
}

/// Where each value of `part` is in `whole`, if that has them all in the same order.
fn places_in(part: TypedNode<'_>, whole: TypedNode<'_>) -> Option<Vec<usize>> {
    let (mut places, one) = (0..whole.node.len, |array, row| rows_of(array, row..row + 1).ok());
    let find = |row| match part.value(row) {
        None => {
            one(part, row).and_then(|own| places.find(|&it| one(whole, it).as_ref() == Some(&own)))
        }
        bytes => places.find(|&place| bytes == whole.value(place)),
    };
    (0..part.node.len).map(find).collect()
}

/// How many values from 0 on an integer type has.
fn count_of(dtype: DType) -> u128 {
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    1 << (8 * dtype.size() - usize::from(is_signed))
}
