//! Validating `Vec`s against a field, and laying an array's tree over them.

use arrow_schema::DataType;
use bytemuck::Pod;

use super::kind::{Contents, Kind, TypeLevel, ValueType};
use super::parts::VecPart;
use crate::array::types::child_fields;
use crate::array::{Node, Nulls, Region};
use crate::dtype::DType;
use crate::error::{Error, Result};

/// The parts of one `Kind`.
type PartList<'a> = &'a [Option<VecPart>];

/// Each of a tuple's kinds, with its parts.
pub(super) fn fields<'a>(
    kinds: &'static [&'static Kind],
    mut parts: PartList<'a>,
) -> impl Iterator<Item = (&'static Kind, PartList<'a>)> {
    kinds
        .iter()
        .map(move |&kind| (kind, parts.split_off(..kind.parts()).expect("each Vec has a part")))
}

fn first(parts: PartList<'_>) -> &VecPart {
    parts[0].as_ref().expect("only a bitmap can be absent")
}

/// The number of rows, as the first `Vec` that can tell has it. Lists of the fixed size 0 cannot.
pub(super) fn count(
    at: &TypeLevel<'_>,
    kind: &'static Kind,
    parts: PartList<'_>,
) -> Result<Option<usize>> {
    let (is_nullable, contents) = at.contents(kind)?;
    let (valid, parts) = parts.split_at(is_nullable.into());
    let rows = match contents {
        Contents::Values(_, per_row) => first(parts).len.checked_div(per_row),
        Contents::Bits | Contents::Dictionary(..) => Some(first(parts).len),
        Contents::Bytes { .. } | Contents::List(..) => Some(first(parts).len.saturating_sub(1)),
        Contents::FixedList(size, kind, item) => {
            count(&item, kind, parts)?.and_then(|it| it.checked_div(size))
        }
        Contents::Struct(kinds, own) => {
            let rows =
                |(field, (kind, parts))| count(&TypeLevel::new(field, Some(at)), kind, parts);
            own.iter()
                .map(AsRef::as_ref)
                .zip(fields(kinds, parts))
                .map(rows)
                .find_map(Result::transpose)
                .transpose()?
        }
    };
    Ok(rows.or(valid.iter().flatten().next().map(|bits| bits.len)))
}

/// The array of `rows` rows, which is valid by Arrow's rules. `hidden` tells whether a row lies in a null
/// struct or fixed-size list, where Arrow allows a null whatever the field says.
pub(super) fn build(
    at: &TypeLevel<'_>,
    kind: &'static Kind,
    parts: PartList<'_>,
    rows: usize,
    hidden: &dyn Fn(usize) -> bool,
) -> Result<Node> {
    let (is_nullable, contents) = at.contents(kind)?;
    let (valid, parts) = parts.split_at(is_nullable.into());
    let check = Check { at, rows };
    let mut own = Node::new(rows, [], Vec::new());
    if let [Some(valid)] = valid {
        own = own.with_validity(check.bits(valid, "validity bits")?, None);
        own.count_nulls();
    }
    let nulls = own.nulls();
    if let Some(nulls) = nulls.filter(|_| !at.is_nullable) {
        check.no_nulls(nulls.nulls(0..rows), hidden)?;
    }
    let is_null = |row| nulls.is_some_and(|nulls| nulls.is_null(row));
    let (part, rest) = (|| first(parts), || &parts[1..]);
    let region = |part: &VecPart| Region::from(part.buffer.clone());
    let (buffers, children) = match contents {
        Contents::Values(_, per_row) => {
            check.len("values", part().len, rows.checked_mul(per_row))?;
            ([Some(region(part())), None], Vec::new())
        }
        Contents::Bits => ([Some(check.bits(part(), "bits")?), None], Vec::new()),
        Contents::Bytes { offsets, is_text } => {
            let bytes = first(rest());
            let text = is_text.then(|| bytes.buffer.as_slice()).transpose()?;
            let (offsets, _) = check.offsets(part(), offsets, Some(bytes.len), text)?;
            ([Some(offsets), Some(region(bytes))], Vec::new())
        }
        Contents::List(offsets, kind, item) => {
            if let DataType::Map(entries, _) = at.data_type
                && (entries.is_nullable() || child_fields(entries.data_type())[0].is_nullable())
            {
                return Err(check
                    .fails("a map's entries and keys cannot be nullable; mend its field".into()));
            }
            let items = count(&item, kind, rest())?;
            let (offsets, items) = check.offsets(part(), offsets, items, None)?;
            ([Some(offsets), None], vec![build(&item, kind, rest(), items, &|_| false)?])
        }
        Contents::FixedList(size, kind, item) => {
            let items = crate::layout::checked_size(rows.checked_mul(size))?;
            ([None, None], vec![build(&item, kind, parts, items, &|slot| is_null(slot / size))?])
        }
        Contents::Dictionary(keys, kind, values) => {
            let len = count(&values, kind, rest())?.unwrap_or(0);
            check.keys(part(), keys, len, nulls)?;
            let values = build(&values, kind, rest(), len, &|_| false)?;
            // A row is null too if its value is.
            let indices = Node::new(rows, [region(part())], Vec::new());
            if let (Some(nulls), Some(dtype), false) = (values.nulls(), keys.dtype, at.is_nullable)
            {
                let is_null_value =
                    |row| indices.integers(0, dtype).get(row).is_some_and(|key| nulls.is_null(key));
                check.no_nulls(
                    (0..rows).filter(|&row| !is_null(row) && is_null_value(row)),
                    hidden,
                )?;
            }
            ([Some(region(part())), None], vec![values])
        }
        Contents::Struct(kinds, own) => {
            let child = |(field, (kind, parts))| {
                build(&TypeLevel::new(field, Some(at)), kind, parts, rows, &is_null)
            };
            (
                [None, None],
                own.iter()
                    .map(AsRef::as_ref)
                    .zip(fields(kinds, parts))
                    .map(child)
                    .collect::<Result<_>>()?,
            )
        }
    };
    Ok(own.with_contents(buffers.into_iter().flatten(), children))
}

/// The checks of one array, which is to have `rows` rows.
struct Check<'a> {
    at: &'a TypeLevel<'a>,
    rows: usize,
}

impl Check<'_> {
    #[cold]
    fn fails(&self, reason: String) -> Error {
        Error::MalformedColumn { column: self.at.column(), reason }
    }

    /// For a field that is not nullable, given its null rows.
    fn no_nulls(
        &self,
        mut rows: impl Iterator<Item = usize>,
        hidden: &dyn Fn(usize) -> bool,
    ) -> Result<()> {
        let fails = |row| {
            self.fails(format!(
                "row {row} is null, and its field is not nullable; make the field nullable"
            ))
        };
        rows.find(|&row| !hidden(row)).map_or(Ok(()), |row| Err(fails(row)))
    }

    fn len(&self, what: &str, found: usize, needed: Option<usize>) -> Result<()> {
        match needed.ok_or(Error::Overflow)? {
            needed if needed == found => Ok(()),
            needed => Err(self.fails(format!(
                "it has {found} {what} where {needed} are needed; give every Vec the same whole number of rows"
            ))),
        }
    }

    fn bits(&self, bits: &VecPart, what: &str) -> Result<Region> {
        let (bytes, len) = (bits.buffer.len(), bits.len);
        if bytes < len.div_ceil(8) {
            return Err(
                self.fails(format!("its {len} {what} do not fit their {bytes} bytes; add bytes"))
            );
        }
        self.len(what, len, Some(self.rows)).map(|()| bits.buffer.clone().into())
    }

    /// Checks offsets into this many `items`, if that is known, and returns them and the number of items.
    fn offsets(
        &self,
        offsets: &VecPart,
        of: &ValueType,
        items: Option<usize>,
        text: Option<&[u8]>,
    ) -> Result<(Region, usize)> {
        if (offsets.len, self.rows) == (0, 0) {
            return Ok((crate::array::zero_offset(of.size).into(), items.unwrap_or(0)));
        }
        self.len("offsets", offsets.len, self.rows.checked_add(1))?;
        let last = match of.size {
            4 => self.typed_offsets(offsets.buffer.as_slice::<i32>()?, items, text),
            _ => self.typed_offsets(offsets.buffer.as_slice::<i64>()?, items, text),
        }?;
        Ok((offsets.buffer.clone().into(), items.unwrap_or(last)))
    }

    /// Returns the last offset.
    fn typed_offsets<O: Copy + Ord + Into<i64>>(
        &self,
        offsets: &[O],
        items: Option<usize>,
        text: Option<&[u8]>,
    ) -> Result<usize> {
        let (get, items) =
            (|index: usize| offsets[index].into(), items.unwrap_or(isize::MAX as usize));
        let is_inside = |index| usize::try_from(get(index)).is_ok_and(|offset| offset <= items);
        if !(offsets.is_sorted() && is_inside(0) && is_inside(self.rows)) {
            let is_wrong =
                |&index: &usize| !is_inside(index) || get(index) < get(index.saturating_sub(1));
            let index = (0..=self.rows).find(is_wrong).unwrap_or(0);
            return Err(self.fails(format!(
                "offset {index} is {}; offsets have to rise from 0 or more to at most the {items} values",
                get(index)
            )));
        }
        // The text is a `String`'s, so only where it is cut can make a row invalid.
        let continues = |text: &[u8], &offset: &O| {
            text.get(offset.into() as usize).is_some_and(|&it| (it as i8) < -0x40)
        };
        if let Some(index) = text.and_then(|text| offsets.iter().position(|it| continues(text, it)))
        {
            let reason = format!(
                "offset {index} lies inside a character; count offsets in bytes, as `len` does"
            );
            return Err(self.fails(reason));
        }
        Ok(get(self.rows) as usize)
    }

    fn keys(
        &self,
        keys: &VecPart,
        of: &ValueType,
        values: usize,
        nulls: Option<Nulls<'_>>,
    ) -> Result<()> {
        fn first_outside<K: Pod + Into<i128>>(
            keys: &VecPart,
            values: usize,
            nulls: Option<Nulls<'_>>,
        ) -> Result<Option<usize>> {
            let is_outside = |&key: &K| !(0..values as i128).contains(&key.into());
            let mut outside =
                keys.buffer.as_slice()?.iter().enumerate().filter(|(_, key)| is_outside(key));
            Ok(outside
                .find(|(row, _)| nulls.is_none_or(|nulls| !nulls.is_null(*row)))
                .map(|it| it.0))
        }
        self.len("keys", keys.len, Some(self.rows))?;
        let find = match of.dtype {
            Some(DType::I8) => first_outside::<i8>,
            Some(DType::I16) => first_outside::<i16>,
            Some(DType::I32) => first_outside::<i32>,
            Some(DType::I64) => first_outside::<i64>,
            Some(DType::U8) => first_outside::<u8>,
            Some(DType::U16) => first_outside::<u16>,
            Some(DType::U32) => first_outside::<u32>,
            _ => first_outside::<u64>,
        };
        find(keys, values, nulls)?.map_or(Ok(()), |row| {
            Err(self.fails(format!(
                "the key of row {row} is none of its {values} values; mend it, or make the row null"
            )))
        })
    }
}
