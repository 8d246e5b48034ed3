//! Finding columns by name.

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use arrow_schema::Fields;
use hashbrown::HashTable;
use once_cell::race::OnceBox;

use super::types::{check_nesting, struct_fields};
use crate::error::{Error, Result};
use crate::layout::Axes;

/// Up to this many names are compared one by one.
const FEW: usize = 16;

/// Finds columns among one list of fields, which its holder passes to every call. The first call
/// indexes the names, so that asking for each of many columns takes linear time.
#[derive(Clone, Default)]
pub(crate) struct NameIndex(OnceBox<Arc<Index>>);

struct Index {
    hasher: RandomState,
    /// The first position of each name, and whether there is another.
    positions: HashTable<(usize, bool)>,
}

impl NameIndex {
    /// The position of the one column called `name`.
    pub(crate) fn position(&self, fields: &Fields, name: &str) -> Result<Option<usize>> {
        if fields.len() <= FEW {
            return position(fields, name);
        }
        let Index { hasher, positions } =
            &**self.0.get_or_init(|| Arc::new(Index::new(fields)).into());
        let found =
            positions.find(hasher.hash_one(name), |&(index, _)| fields[index].name() == name);
        only(name, found.copied())
    }

    /// The positions that lead to the column called `name`, or else to the field that it names as `a.b`. Lists
    /// around a struct are passed through, and have no position.
    pub(crate) fn path(&self, fields: &Fields, name: &str) -> Result<Axes<usize>> {
        path(fields, name, &|name| self.position(fields, name), 0)
    }
}

/// Like [`NameIndex::path`], for a single search that needs no index.
pub(crate) fn single_path(fields: &Fields, name: &str) -> Result<Axes<usize>> {
    path(fields, name, &|name| position(fields, name), 0)
}

fn path(
    fields: &Fields,
    name: &str,
    find: &dyn Fn(&str) -> Result<Option<usize>>,
    depth: usize,
) -> Result<Axes<usize>> {
    if let Some(index) = find(name)? {
        return Ok(Axes::from_slice(&[index]));
    }
    check_nesting(depth)?;
    let mut searched = (0, fields);
    // A struct's own name may have dots too, and the longest that fits wins.
    for (end, _) in name.rmatch_indices('.') {
        let Some(index) = find(&name[..end])? else { continue };
        let Some(inner) = struct_fields(fields[index].data_type()) else { continue };
        match path(inner, &name[end + 1..], &|name| position(inner, name), depth + 1) {
            Err(Error::UnknownColumn { .. }) => searched = (end + 1, inner),
            found => return found.map(|rest| [index].into_iter().chain(rest).collect()),
        }
    }
    let known = searched.1.iter().map(|field| format!("{}{}", &name[..searched.0], field.name()));
    Err(Error::UnknownColumn { column: name.into(), known: known.collect() })
}

impl Index {
    fn new(fields: &Fields) -> Self {
        let (hasher, mut positions) = (RandomState::new(), HashTable::with_capacity(fields.len()));
        let name = |index: usize| fields[index].name().as_str();
        for index in 0..fields.len() {
            let is_it = |&(other, _): &(usize, bool)| name(other) == name(index);
            let hash = |&(other, _): &(usize, bool)| hasher.hash_one(name(other));
            let entry = positions.entry(hash(&(index, false)), is_it, hash);
            entry.and_modify(|(_, is_repeated)| *is_repeated = true).or_insert((index, false));
        }
        Self { hasher, positions }
    }
}

/// The position of the one column called `name`, for a single search.
fn position(fields: &Fields, name: &str) -> Result<Option<usize>> {
    let mut found = (0..fields.len()).filter(|&index| fields[index].name() == name);
    only(name, found.next().map(|index| (index, found.next().is_some())))
}

fn only(name: &str, found: Option<(usize, bool)>) -> Result<Option<usize>> {
    match found {
        Some((_, true)) => {
            Err(Error::invalid(format!("several columns are called {name:?}; rename them")))
        }
        _ => Ok(found.map(|(index, _)| index)),
    }
}
