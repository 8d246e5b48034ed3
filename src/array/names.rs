//! Finding columns by name.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, OnceLock};

use arrow_schema::Fields;
use hashbrown::HashTable;

use crate::error::{Error, Result};

/// Up to this many names are compared one by one.
const FEW: usize = 16;

/// Finds columns among one list of fields, which its holder passes to every call. The first call
/// indexes the names, so that asking for each of many columns takes linear time.
#[derive(Clone, Default)]
pub(crate) struct NameIndex(OnceLock<Arc<Index>>);

struct Index {
    hasher: RandomState,
    /// The first position of each name, and whether there is another.
    positions: HashTable<(usize, bool)>,
}

impl NameIndex {
    /// The position of the one column called `name`.
    pub(crate) fn position(&self, fields: &Fields, name: &str) -> Result<usize> {
        if fields.len() <= FEW {
            return position(fields, name);
        }
        let Index { hasher, positions } = &**self.0.get_or_init(|| Arc::new(Index::new(fields)));
        let found =
            positions.find(hasher.hash_one(name), |&(index, _)| fields[index].name() == name);
        only(fields, name, found.copied())
    }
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
pub(crate) fn position(fields: &Fields, name: &str) -> Result<usize> {
    let mut found = (0..fields.len()).filter(|&index| fields[index].name() == name);
    only(fields, name, found.next().map(|index| (index, found.next().is_some())))
}

fn only(fields: &Fields, name: &str, found: Option<(usize, bool)>) -> Result<usize> {
    match found {
        Some((index, false)) => Ok(index),
        Some(_) => Err(Error::invalid(format!("several columns are called {name:?}; rename them"))),
        None => Err(Error::UnknownColumn {
            column: name.into(),
            known: fields.iter().map(|field| field.name().clone()).collect(),
        }),
    }
}
