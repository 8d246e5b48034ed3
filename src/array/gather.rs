//! Rows of several arrays as one array, whose type may be another kind of string, binary or list.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{
    Array, ArrayRef, BinaryArray, BinaryViewArray, LargeBinaryArray, LargeStringArray, NullArray,
    StringArray, StringViewArray, downcast_dictionary_array, make_array, new_empty_array,
    new_null_array,
};
use arrow_buffer::{ArrowNativeType, Buffer, NullBuffer};
use arrow_data::ArrayData;
use arrow_data::transform::MutableArrayData;
use arrow_schema::{DataType, Field, FieldRef};

use super::types::{contradict, stands_for};
use crate::error::{Error, Result, brief};
use crate::unwind;

/// Adjacent rows of the array with this index.
pub(crate) type Span = (usize, Range<usize>);

/// Unordered dictionaries of up to this many values are compared and copied, to keep one that serves all.
const MOST_COMPARED: usize = 4096;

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

/// The `spans` of valid `arrays`, each of which [`converts`] to `wanted`. Everything is copied but a
/// dictionary that they all have, if that may be `shared`.
pub(crate) fn gather(
    wanted: &Field,
    arrays: &[ArrayRef],
    spans: &[Span],
    shared: bool,
) -> Result<ArrayRef> {
    let (wanted, is_ordered) = (wanted.data_type(), wanted.dict_is_ordered() == Some(true));
    let len = spans.iter().map(|(_, rows)| rows.len()).sum();
    if len == 0 {
        return Ok(new_empty_array(wanted));
    }
    // Arrow's null type has no buffers to read, so nulls of the wanted type stand in for it.
    let (mut arrays, mut spans) = (arrays.to_vec(), spans.to_vec());
    let mut longest = 0;
    for (_, rows) in spans.iter_mut().filter(|(array, _)| arrays[*array].data_type().is_null()) {
        (longest, *rows) = (longest.max(rows.len()), 0..rows.len());
    }
    for array in arrays.iter_mut().filter(|array| array.data_type().is_null()) {
        *array = new_null_array(wanted, longest);
    }
    Gather { wanted, is_ordered, arrays, spans, len, shared }.run()
}

struct Gather<'a> {
    wanted: &'a DataType,
    /// Whether it is a dictionary whose order has a meaning.
    is_ordered: bool,
    arrays: Vec<ArrayRef>,
    spans: Vec<Span>,
    len: usize,
    shared: bool,
}

impl Gather<'_> {
    fn run(&self) -> Result<ArrayRef> {
        use DataType::*;
        let texts = || self.rows().map(|(array, row)| text(&self.arrays[array], row));
        let blobs = || self.rows().map(|(array, row)| bytes(&self.arrays[array], row));
        if matches!(self.wanted, Utf8 | Binary) {
            self.offset::<i32>(blobs().flatten().map(<[u8]>::len).sum())?;
        }
        Ok(match self.wanted {
            Utf8 => Arc::new(StringArray::from_iter(texts())),
            LargeUtf8 => Arc::new(LargeStringArray::from_iter(texts())),
            Utf8View => Arc::new(StringViewArray::from_iter(texts())),
            Binary => Arc::new(BinaryArray::from_iter(blobs())),
            LargeBinary => Arc::new(LargeBinaryArray::from_iter(blobs())),
            BinaryView => Arc::new(BinaryViewArray::from_iter(blobs())),
            List(item) | ListView(item) | FixedSizeList(item, _) | Map(item, _) => {
                self.lists::<i32>(item)?
            }
            LargeList(item) | LargeListView(item) => self.lists::<i64>(item)?,
            Struct(fields) => {
                let child = |(index, field): (usize, &FieldRef)| {
                    let children: Vec<_> =
                        self.arrays.iter().map(|it| field_of(it, index, field.name())).collect();
                    gather(field, &children, &self.spans, self.shared)
                };
                self.build(
                    Vec::new(),
                    fields.iter().enumerate().map(child).collect::<Result<_>>()?,
                )?
            }
            Dictionary(keys, values) => self.dictionary(keys, values)?,
            _ => unwind::catch(|| self.alike()).map_err(Error::invalid)?,
        })
    }

    /// For arrays that all have the wanted type. It panics if run ends or keys inside them overflow.
    #[allow(deprecated, reason = "Arrow 58 has no `try_extend`")]
    fn alike(&self) -> ArrayRef {
        let data: Vec<_> = self.arrays.iter().map(Array::to_data).collect();
        let mut all = MutableArrayData::new(data.iter().collect(), false, self.len);
        self.spans.iter().for_each(|(array, rows)| all.extend(*array, rows.start, rows.end));
        make_array(all.freeze())
    }

    fn rows(&self) -> impl Iterator<Item = (usize, usize)> {
        self.spans.iter().flat_map(|(array, rows)| rows.clone().map(|row| (*array, row)))
    }

    fn build(&self, buffers: Vec<Buffer>, children: Vec<ArrayRef>) -> Result<ArrayRef> {
        let nulls: NullBuffer =
            self.rows().map(|(array, row)| self.arrays[array].is_valid(row)).collect();
        let data = ArrayData::builder(self.wanted.clone())
            .len(self.len)
            .nulls(Some(nulls))
            .buffers(buffers)
            .child_data(children.iter().map(Array::to_data).collect());
        Ok(make_array(data.build()?))
    }

    fn offset<O: ArrowNativeType>(&self, value: usize) -> Result<O> {
        O::from_usize(value).ok_or_else(|| {
            Error::invalid(format!(
                "one batch has more values than {} can count; use a smaller `batch_size`, or a wider type",
                brief(self.wanted)
            ))
        })
    }

    fn lists<O: ArrowNativeType>(&self, item: &Field) -> Result<ArrayRef> {
        let size = match self.wanted {
            DataType::FixedSizeList(_, size) => Some(*size as usize),
            _ => None,
        };
        let mut children: Vec<_> = self.arrays.iter().map(items).collect();
        children.push(Arc::new(NullArray::new(size.unwrap_or(0))));
        let (mut spans, mut ends) = (Vec::with_capacity(self.len), vec![0]);
        for (array, row) in self.rows() {
            let span = match self.arrays[array].is_valid(row) {
                true => (array, slots(&self.arrays[array], row)),
                false => (self.arrays.len(), 0..size.unwrap_or(0)),
            };
            if let Some(size) = size.filter(|&size| size != span.1.len()) {
                return Err(Error::invalid(format!(
                    "a list of {} items cannot join lists of the fixed size {size}; convert them to one type first",
                    span.1.len()
                )));
            }
            ends.push(ends[spans.len()] + span.1.len());
            spans.push(span);
        }
        let buffer = |values: &mut dyn Iterator<Item = usize>| {
            values.map(|it| self.offset::<O>(it)).collect::<Result<Vec<O>>>().map(Buffer::from_vec)
        };
        let buffers = match self.wanted {
            DataType::FixedSizeList(..) => Vec::new(),
            DataType::ListView(_) | DataType::LargeListView(_) => vec![
                buffer(&mut ends[..self.len].iter().copied())?,
                buffer(&mut spans.iter().map(|(_, slots)| slots.len()))?,
            ],
            _ => vec![buffer(&mut ends.into_iter())?],
        };
        self.build(buffers, vec![gather(item, &children, &spans, self.shared)?])
    }

    /// Keeps the longest dictionary if it has the values of the others in their order, and otherwise
    /// makes one of the values that are used.
    fn dictionary(&self, key_type: &DataType, value_type: &DataType) -> Result<ArrayRef> {
        let values: Vec<ArrayRef> =
            self.arrays.iter().map(|array| array.as_any_dictionary().values().clone()).collect();
        let data: Vec<_> = values.iter().map(Array::to_data).collect();
        let width = key_type.primitive_width().expect("keys are integers");
        let most = 1_u128 << (8 * width - usize::from(key_type.is_signed_integer()));

        let longest = (0..data.len()).rev().max_by_key(|&it| data[it].len()).unwrap_or(0);
        let len = data[longest].len();
        let may_compare = self.is_ordered || len <= MOST_COMPARED;
        // Each value's key in the longest dictionary, or no keys if they stay as they are.
        let new_keys = |array: usize| match data[array].ptr_eq(&data[longest]) {
            false if may_compare || data[array].is_empty() => {
                find_in_order((&values[array], &data[array]), (&values[longest], &data[longest]))
            }
            is_same => is_same.then(Vec::new),
        };
        let may_keep = (self.shared || may_compare) && len as u128 <= most;
        let kept: Option<Vec<_>> =
            may_keep.then(|| (0..data.len()).map(new_keys).collect()).flatten();
        if self.is_ordered && kept.is_none() {
            return Err(Error::invalid(
                "its dictionaries are ordered, and none has all their values in one order; give every chunk the same dictionary, or make it unordered",
            ));
        }

        let (mut keys, mut used) = (Vec::with_capacity(self.len * width), Vec::new());
        let mut known = HashMap::new();
        for (array, row) in self.rows() {
            let key = key(&self.arrays[array], row).map_or(0, |key| match &kept {
                Some(new_keys) => new_keys[array].get(key).copied().unwrap_or(key),
                // Values that have no bytes to compare are told apart by their place.
                None => *known
                    .entry(value_bytes(&values[array], &data[array], key).ok_or((array, key)))
                    .or_insert_with(|| {
                        used.push((array, key..key + 1));
                        used.len() - 1
                    }),
            });
            keys.extend_from_slice(&(key as u64).to_le_bytes()[..width]);
        }
        if used.len() as u128 > most {
            return Err(Error::invalid(format!(
                "one batch has {} values of a dictionary whose keys are {key_type}; give it wider keys",
                used.len()
            )));
        }
        let field = Field::new("", value_type.clone(), true);
        let values = match kept {
            Some(_) if self.shared && data[longest].data_type() == value_type => {
                values[longest].clone()
            }
            Some(_) => gather(&field, &values, &[(longest, 0..len)], self.shared)?,
            None => gather(&field, &values, &used, self.shared)?,
        };
        self.build(vec![Buffer::from_slice_ref(keys)], vec![values])
    }
}

/// Where each value of `part` is in `whole`, if that has them all in the same order.
fn find_in_order(
    part: (&ArrayRef, &ArrayData),
    whole: (&ArrayRef, &ArrayData),
) -> Option<Vec<usize>> {
    let mut places = 0..whole.0.len();
    let find = |row| {
        places.find(|&place| match value_bytes(part.0, part.1, row) {
            None => *part.0.slice(row, 1) == *whole.0.slice(place, 1),
            bytes => bytes == value_bytes(whole.0, whole.1, place),
        })
    };
    (0..part.0.len()).map(find).collect()
}

fn text(array: &ArrayRef, row: usize) -> Option<&str> {
    array.is_valid(row).then(|| match array.data_type() {
        DataType::Utf8 => Some(array.as_string::<i32>().value(row)),
        DataType::LargeUtf8 => Some(array.as_string::<i64>().value(row)),
        _ => Some(array.as_string_view_opt()?.value(row)),
    })?
}

fn bytes(array: &ArrayRef, row: usize) -> Option<&[u8]> {
    array.is_valid(row).then(|| match array.data_type() {
        DataType::Binary => Some(array.as_binary::<i32>().value(row)),
        DataType::LargeBinary => Some(array.as_binary::<i64>().value(row)),
        DataType::BinaryView => Some(array.as_binary_view().value(row)),
        _ => text(array, row).map(str::as_bytes),
    })?
}

/// The bytes of a string, a blob or a number that is not null.
fn value_bytes<'a>(array: &'a ArrayRef, data: &'a ArrayData, row: usize) -> Option<&'a [u8]> {
    match array.data_type().primitive_width().filter(|_| array.is_valid(row)) {
        Some(width) => Some(&data.buffers()[0][(data.offset() + row) * width..][..width]),
        None => bytes(array, row),
    }
}

fn key(array: &ArrayRef, row: usize) -> Option<usize> {
    downcast_dictionary_array!(array => array.key(row), _ => unreachable!("it is a dictionary"))
}

/// A struct's field by its name. A map's key and value go by position, whatever they are called.
fn field_of(array: &ArrayRef, usual: usize, name: &str) -> ArrayRef {
    let array = array.as_struct();
    let named = (array.fields()[usual].name() != name).then(|| array.column_by_name(name));
    named.flatten().unwrap_or(array.column(usual)).clone()
}

/// The items of all lists.
fn items(array: &ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::List(_) => array.as_list::<i32>().values().clone(),
        DataType::LargeList(_) => array.as_list::<i64>().values().clone(),
        DataType::ListView(_) => array.as_list_view::<i32>().values().clone(),
        DataType::LargeListView(_) => array.as_list_view::<i64>().values().clone(),
        DataType::Map(..) => Arc::new(array.as_map().entries().clone()),
        _ => array.as_fixed_size_list().values().clone(),
    }
}

/// Where one list lies among the [`items`].
fn slots(array: &ArrayRef, row: usize) -> Range<usize> {
    fn between<O: ArrowNativeType>(offsets: &[O], row: usize) -> Range<usize> {
        offsets[row].as_usize()..offsets[row + 1].as_usize()
    }
    fn sized<O: ArrowNativeType>(offsets: &[O], sizes: &[O], row: usize) -> Range<usize> {
        offsets[row].as_usize()..offsets[row].as_usize() + sizes[row].as_usize()
    }
    match array.data_type() {
        DataType::List(_) => between(array.as_list::<i32>().offsets(), row),
        DataType::LargeList(_) => between(array.as_list::<i64>().offsets(), row),
        DataType::ListView(_) => {
            let lists = array.as_list_view::<i32>();
            sized(lists.offsets(), lists.sizes(), row)
        }
        DataType::LargeListView(_) => {
            let lists = array.as_list_view::<i64>();
            sized(lists.offsets(), lists.sizes(), row)
        }
        DataType::Map(..) => between(array.as_map().offsets(), row),
        _ => {
            let size = array.as_fixed_size_list().value_length() as usize;
            row * size..(row + 1) * size
        }
    }
}
