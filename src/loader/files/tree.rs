//! Looking around in folders, on this machine or in a store.

use std::collections::HashMap;
use std::io::Read;
use std::path::{Path, PathBuf};

use super::handle::io_error;
use super::store::{self, MOST_CALLS, Store};
use crate::error::Result;

/// What errors and a store call a file.
pub(super) fn name(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

/// Joins with a `/` on every system, as a store needs.
pub(super) fn child(folder: &Path, name: &str) -> PathBuf {
    let mut path = folder.as_os_str().to_owned();
    path.push(if path.is_empty() { name.into() } else { format!("/{name}") });
    path.into()
}

pub(super) struct Tree<'a> {
    pub(super) store: Option<&'a dyn Store>,
    /// The folder that was named, or in which a glob's wildcards start.
    pub(super) root: PathBuf,
    /// A store's files below the root, by their folders.
    listed: HashMap<PathBuf, Vec<PathBuf>>,
}

impl<'a> Tree<'a> {
    pub(super) fn new(store: Option<&'a dyn Store>, root: PathBuf, files: &[PathBuf]) -> Self {
        let mut listed = HashMap::<_, Vec<_>>::new();
        for file in files {
            listed.entry(file.parent().unwrap_or(file).to_owned()).or_default().push(file.clone());
        }
        Self { store, root, listed }
    }

    /// How many files to read at once.
    pub(super) fn threads(&self) -> usize {
        if self.store.is_some() { MOST_CALLS } else { 1 }
    }

    /// What is directly in `folder`, by name. Nothing if there is no such folder.
    pub(super) fn entries(&self, folder: &Path) -> Vec<PathBuf> {
        let mut entries: Vec<PathBuf> = match self.store {
            None => folder.read_dir().into_iter().flatten().flatten().map(|it| it.path()).collect(),
            Some(_) if folder.starts_with(&self.root) => {
                self.listed.get(folder).cloned().unwrap_or_default()
            }
            // The caller may have no right to look above the root.
            Some(store) => {
                store.list(&name(folder)).into_iter().flatten().map(PathBuf::from).collect()
            }
        };
        entries.retain(|it| it.parent() == Some(folder));
        entries.sort_unstable();
        entries
    }

    /// At most the first `len` bytes of a file.
    pub(super) fn read(&self, file: &Path, len: u64) -> Result<Vec<u8>> {
        let (path, mut bytes) = (name(file), Vec::new());
        let read = match self.store {
            Some(store) => store::stamp(store, &path)
                .and_then(|stamp| store::read(store, &path, &stamp, 0..len.min(stamp.len)))
                .map(Vec::from),
            None => std::fs::File::open(file)
                .and_then(|file| file.take(len).read_to_end(&mut bytes))
                .map(|_| bytes)
                .map_err(io_error),
        };
        read.map_err(|error| error.in_fragment(&path))
    }
}
