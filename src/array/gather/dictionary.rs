//! Dictionaries: keeping one that serves all rows, or merging several.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use arrow_array::{ArrayRef, make_array};
use arrow_schema::{DataType, Field};

use super::{Gather, Keep, count_of, gather};
use crate::array::typed::TypedNode;
use crate::array::types::{child_types, native_dtype};
use crate::array::{Node, Region};
use crate::error::{Error, Result};
use crate::memory::vec_with_capacity;

/// Unordered dictionaries of up to this many values are compared and copied, to keep one that serves all.
const MOST_COMPARED: usize = 4096;

impl Node {
    /// Gives each dictionary offsets of its own, so that batches can share it without a check of its size.
    /// A dictionary that the `earlier` chunk of the same type has too, or a small one that is equal, stays one array.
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
                let known = |node: &Self| {
                    let own = TypedNode { node, data_type: child_type };
                    earlier.filter(|node| TypedNode { node, ..own }.is_same(own)).cloned()
                };
                if let Some(known) = known(child) {
                    *child = known;
                    continue;
                }
                let own = Self::from_array(
                    "",
                    &rows_of(TypedNode { node: child, data_type: child_type }, 0..child.len)?,
                )?;
                *child = known(&own).unwrap_or(own);
            }
            // Compared once here, and not again for each batch.
            if let (DataType::Dictionary(..), Some(earlier)) = (data_type, earlier)
                && child.len == earlier.len
                && child.len <= MOST_COMPARED
                && child.to_data(child_type)? == earlier.to_data(child_type)?
            {
                *child = earlier.clone();
            }
        }
        Ok(())
    }
}

/// Some rows of one array, in its own type.
fn rows_of(array: TypedNode<'_>, rows: Range<usize>) -> Result<ArrayRef> {
    gather(&Field::new("", array.data_type.clone(), true), &[array], &[(0, rows)], Keep::All)
}

impl<'a> Gather<'a> {
    /// Keeps the longest dictionary if it has the values of the others in their order, and otherwise
    /// makes one of their values.
    pub(super) fn dictionary(
        &self,
        key_type: &DataType,
        value_type: &DataType,
    ) -> Result<ArrayRef> {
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
        let has_own_keys = |it: &TypedNode<'_>| matches!(it.data_type, DataType::Dictionary(own, _) if **own == *key_type);
        let keeps_keys = values.len() == 1 && self.arrays.iter().all(has_own_keys);
        let may_keep = (self.keep != Keep::Nothing || may_compare)
            && (keeps_keys || len as u128 <= count_of(dtype));
        let mut new_keys: Option<Vec<_>> =
            may_keep.then(|| (0..values.len()).map(in_longest).collect()).flatten();
        let is_kept = new_keys.is_some();
        if is_ordered && !is_kept && self.keep != Keep::All {
            return Err(Error::invalid(
                "its dictionaries are ordered, and none has all their values in one order; give every chunk the same dictionary, or make it unordered",
            ));
        }

        let (mut used, mut known) = (Vec::new(), HashMap::new());
        // Nested values have no bytes to compare, and are told apart by their place.
        let mut merge = |it: usize, key: usize| {
            let is_null = values[it].node.nulls().is_some_and(|nulls| nulls.is_null(key));
            *known
                .entry(values[it].value(key).ok_or((!is_null).then_some((it, key))))
                .or_insert_with(|| {
                    used.push((it, key..key + 1));
                    used.len() - 1
                })
        };
        let old_keys = || {
            let key = |array: usize, row| Ok((positions[array], self.arrays[array].key(row)?));
            self.rows()
                .map(move |(array, row, is_valid)| is_valid.then(|| key(array, row)).transpose())
        };
        if !is_kept && self.keep == Keep::All {
            // The values stay in their order. Unused ones are left out if the keys might not count them.
            let fits = values.iter().map(|it| it.node.len as u128).sum::<u128>() <= count_of(dtype);
            let needed: Result<HashSet<_>> =
                old_keys().take(if fits { 0 } else { self.len }).collect();
            let is_needed = needed.map(|needed| move |it| fits || needed.contains(&Some(it)))?;
            let mut new_key = |it, key| if is_needed((it, key)) { merge(it, key) } else { 0 };
            let all = |it: usize| (0..values[it].node.len).map(|key| new_key(it, key)).collect();
            new_keys = Some((0..values.len()).map(all).collect());
        }
        let keys = if is_kept && keeps_keys && self.keep != Keep::Nothing {
            // `build` checks the copy.
            self.entries(dtype.size(), Keep::Nothing)?
        } else {
            let mut keys = vec_with_capacity(self.len)?;
            for key in old_keys() {
                keys.push(key?.map_or(0, |(own, key)| match &new_keys {
                    Some(new_keys) => new_keys[own].get(key).copied().unwrap_or(key),
                    None => merge(own, key),
                }));
            }
            self.integers(&keys, dtype)?
        };
        let is_shared = is_kept && self.keep == Keep::Memory && whole.data_type == value_type;
        let values = if is_shared && !whole.node.any_buffer(&mut Region::may_change) {
            make_array(whole.node.to_data(value_type)?)
        } else {
            let spans = if is_kept { vec![(longest, 0..len)] } else { used };
            gather(&Field::new("", value_type.clone(), true), &values, &spans, self.keep)?
        };
        self.build(vec![keys], vec![values])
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
