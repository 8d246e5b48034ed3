//! Finding the bytes of an array's tree that each `Vec` is to have.

use std::ops::Range;

use super::kind::{Contents, Kind, TypeLevel, ValueType};
use super::parts::{VecPart, prepare_text};
use crate::array::detach::{Claim, Prepare};
use crate::array::{Node, Region, run_of};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;

/// The column's row that a slot lies in, or `None` if a null at an outer level hides the slot.
type RowOf<'a> = &'a dyn Fn(usize) -> Option<usize>;

/// The claims on some arrays so far.
pub(super) struct Claims {
    may_copy: bool,
    claims: Vec<Claim>,
    /// For each part, its `len` and `shift`, or `None` if it is an absent bitmap and so has no claim.
    parts: Vec<Option<(usize, usize)>>,
}

impl Claims {
    pub(super) fn new(may_copy: bool) -> Self {
        Self { may_copy, claims: Vec::new(), parts: Vec::new() }
    }

    pub(super) fn take(&mut self) -> Vec<Claim> {
        std::mem::take(&mut self.claims)
    }

    /// The parts, given a buffer for each claim.
    pub(super) fn into_parts(
        self,
        buffers: Vec<DeviceBuffer>,
    ) -> impl Iterator<Item = Option<VecPart>> {
        let mut buffers = buffers.into_iter();
        let part = move |(len, shift)| Some(VecPart { buffer: buffers.next()?, len, shift });
        self.parts.into_iter().scan(part, |part, it| Some(it.and_then(part)))
    }

    /// Adds the claims on these `slots` of an array.
    pub(super) fn add(
        &mut self,
        at: &TypeLevel<'_>,
        kind: &'static Kind,
        node: &Node,
        slots: Range<usize>,
        row_of: RowOf<'_>,
    ) -> Result<()> {
        let ((is_nullable, contents), nulls) = (at.contents(kind)?, node.nulls());
        let mut own_nulls = nulls.into_iter().flat_map(|nulls| nulls.nulls(slots.clone()));
        match node.validity() {
            Some((bits, first)) if is_nullable && own_nulls.next().is_some() => {
                self.bits(at, "validity bits", bits, first + slots.start, slots.len());
            }
            _ if is_nullable => self.parts.push(None),
            _ => {
                if let Some(row) = own_nulls.find_map(row_of) {
                    let hint = "ask for a `Nullable` around the Vecs of the level that is null";
                    return Err(Error::Null { column: at.column(), row, hint });
                }
            }
        }
        let row_of = |slot| nulls.is_none_or(|nulls| !nulls.is_null(slot)).then(|| row_of(slot))?;
        let offset = node.offset();
        let stored = |width: usize| (offset + slots.start) * width..(offset + slots.end) * width;
        match contents {
            Contents::Values(of, per_row) => {
                self.push(at, "values", &node.buffers()[0], stored(per_row * of.size), of.prepare);
            }
            Contents::Bits => {
                self.bits(at, "bits", &node.buffers()[0], offset + slots.start, slots.len())
            }
            Contents::Bytes { offsets, is_text } => {
                let bytes = self.offsets(at, offsets, node, slots, node.buffers()[1].len())?;
                let (role, prepare): (_, Prepare) = if is_text {
                    ("text", prepare_text)
                } else {
                    ("bytes", DeviceBuffer::prepare_vec::<u8>)
                };
                self.push(at, role, &node.buffers()[1], bytes, prepare);
            }
            Contents::List(offsets, kind, item) => {
                let child = &node.children()[0];
                let items = self.offsets(at, offsets, node, slots.clone(), child.len())?;
                let ends = node.integers(0, offsets.dtype.unwrap_or(DType::I32)).skip(slots.start);
                // The first offset above an item is its list's end. An item before all lists is hidden.
                let list_of = |item| {
                    run_of(ends, slots.len() + 1, item)
                        .checked_sub(1)
                        .filter(|&it| it < slots.len())
                };
                self.add(&item, kind, child, items, &|item| row_of(slots.start + list_of(item)?))?;
            }
            Contents::FixedList(size, kind, item) => {
                self.add(&item, kind, &node.children()[0], stored(size), &|item| {
                    row_of(item / size - offset)
                })?;
            }
            Contents::Dictionary(keys, kind, values) => {
                self.push(at, "keys", &node.buffers()[0], stored(keys.size), keys.prepare);
                let (child, keys) =
                    (&node.children()[0], node.integers(0, keys.dtype.unwrap_or(DType::I32)));
                // A null value counts even if no row has it, since it comes back with the others.
                let user = |value| {
                    slots.clone().filter(|&it| keys.get(it) == Some(value)).find_map(row_of)
                };
                self.add(&values, kind, child, 0..child.len(), &|value| {
                    Some(user(value).unwrap_or(0))
                })?;
            }
            Contents::Struct(kinds, fields) => {
                for ((field, kind), child) in fields.iter().zip(kinds).zip(node.children()) {
                    let at = TypeLevel::new(field, Some(at));
                    self.add(&at, kind, child, stored(1), &|slot| row_of(slot - offset))?;
                }
            }
        }
        Ok(())
    }

    fn push(
        &mut self,
        at: &TypeLevel<'_>,
        role: &'static str,
        region: &Region,
        bytes: Range<usize>,
        prepare: Prepare,
    ) {
        let (column, may_copy) = (at.column(), self.may_copy);
        self.claims.push(Claim { region, bytes, prepare, may_copy, column, role });
        self.parts.push(Some((0, 0)));
    }

    fn bits(
        &mut self,
        at: &TypeLevel<'_>,
        role: &'static str,
        region: &Region,
        first: usize,
        len: usize,
    ) {
        let bytes = if len == 0 { 0..0 } else { first / 8..(first + len).div_ceil(8) };
        self.push(at, role, region, bytes, DeviceBuffer::prepare_vec::<u8>);
        self.parts.last_mut().into_iter().for_each(|part| *part = Some((len, first % 8)));
    }

    /// Claims the offsets of `slots`, and returns which of the `len` items come back with them.
    fn offsets(
        &mut self,
        at: &TypeLevel<'_>,
        of: &ValueType,
        node: &Node,
        slots: Range<usize>,
        len: usize,
    ) -> Result<Range<usize>> {
        let offsets = node.integers(0, of.dtype.unwrap_or(DType::I32));
        let ends = offsets.get(slots.start).zip(offsets.get(slots.end));
        let Some((first, last)) =
            ends.filter(|&(first, last)| first <= last && (last <= len || first == last))
        else {
            let reason =
                "its offsets point outside its values; validate it where it is made".into();
            return Err(Error::MalformedColumn { column: at.column(), reason });
        };
        let start = node.offset() + slots.start;
        self.push(
            at,
            "offsets",
            &node.buffers()[0],
            start * of.size..(start + slots.len() + 1) * of.size,
            of.prepare,
        );
        // Without a copy, the values before the first offset stay, since they start the allocation. The one
        // offset of an array without rows is rarely a Vec of its own, and is not worth a refusal.
        if !(self.may_copy || slots.is_empty() || last > len) {
            return Ok(0..last);
        }
        self.claims.last_mut().into_iter().for_each(|claim| claim.may_copy = true);
        self.parts.last_mut().into_iter().for_each(|part| *part = Some((0, first)));
        Ok(if first == last { 0..0 } else { first..last })
    }
}
