//! From paths, folders and globs to files.

use std::io::{self, Read};
use std::path::{Component, Path, PathBuf};

use walkdir::WalkDir;

use crate::error::{Error, Result};

/// A file with one of these is data, so that a damaged one is reported and not passed over.
const EXTENSIONS: [&str; 7] = ["parquet", "parq", "pq", "arrow", "arrows", "feather", "ipc"];

/// The absolute paths of the data files, of which there is at least one: in the order of `paths`, and
/// for each of those by name.
pub(crate) fn find(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Vec<PathBuf>> {
    let mut all = Vec::new();
    for path in paths {
        let path = path.as_ref();
        let mut files = expand(path).map_err(|error| error.in_fragment(&super::name(path)))?;
        files.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
        // A glob may match a folder and what is in it.
        files.dedup();
        all.append(&mut files);
    }
    if all.is_empty() {
        return Err(Error::invalid("the list of files is empty; give at least one"));
    }
    Ok(all)
}

fn expand(path: &Path) -> Result<Vec<PathBuf>> {
    let (mut files, text) = (Vec::new(), path.to_str().unwrap_or_default());
    let missing = |reason: &str| io_error(io::Error::new(io::ErrorKind::NotFound, reason));
    match path.metadata() {
        Ok(found) if found.is_dir() => search(path, &mut files)?,
        Ok(_) => files.push(path.to_owned()),
        Err(_) if text.contains("://") => {
            return Err(missing(
                "only local files are read by name; give a `pyarrow.dataset`, or in Rust your own `Fragments`",
            ));
        }
        Err(_) if text.contains(['*', '?', '[']) => {
            let matches = glob::glob(text).map_err(|error| Error::invalid(error.to_string()))?;
            for found in matches {
                let found = found.map_err(|error| io_error(error.into()))?;
                if !found.components().any(|name| is_hidden(name) && !spells_out(path, name)) {
                    search(&found, &mut files)?;
                }
            }
        }
        Err(error) => return Err(io_error(error)),
    }
    if files.is_empty() {
        return Err(missing(
            "there are no Parquet or Arrow files here; names that start with `_` or `.` are passed over",
        ));
    }
    files.iter().map(|file| std::path::absolute(file).map_err(io_error)).collect()
}

fn is_hidden(name: Component<'_>) -> bool {
    matches!(name, Component::Normal(name) if matches!(name.as_encoded_bytes(), [b'_' | b'.', ..]))
}

/// Whether a glob asks for this hidden name, and does not just match it by a leading wildcard.
fn spells_out(glob: &Path, name: Component<'_>) -> bool {
    let pattern = |part: Component<'_>| glob::Pattern::new(part.as_os_str().to_str()?).ok();
    let mut patterns = glob.components().filter(|&part| is_hidden(part)).filter_map(pattern);
    patterns.any(|pattern| pattern.matches_path(name.as_ref()))
}

/// Adds the data files at or below `root`.
fn search(root: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = WalkDir::new(root).follow_links(true).into_iter();
    let is_passed_over =
        |path: &Path| path != root && path.components().next_back().is_some_and(is_hidden);
    for entry in entries.filter_entry(|entry| !is_passed_over(entry.path())) {
        let entry = match entry {
            // Such as an editor's lock, which is a link to nowhere.
            Err(error) if error.path().is_some_and(is_passed_over) => continue,
            entry => entry.map_err(|error| io_error(error.into()))?,
        };
        let named = |error| io_error(error).in_fragment(&super::name(entry.path()));
        if entry.file_type().is_file() && is_data(entry.path()).map_err(named)? {
            files.push(entry.into_path());
        }
    }
    Ok(())
}

/// Some writers give their files no extension, so others are told by their first bytes.
fn is_data(path: &Path) -> io::Result<bool> {
    // Hugging Face's `datasets` keeps what it derives from a saved dataset in the same folder.
    let is_cache = path.file_name().is_some_and(|it| it.as_encoded_bytes().starts_with(b"cache-"));
    if is_cache && path.with_file_name("dataset_info.json").exists() {
        return Ok(false);
    }
    if path.extension().is_some_and(|own| EXTENSIONS.iter().any(|it| own.eq_ignore_ascii_case(it)))
    {
        return Ok(true);
    }
    let mut start = Vec::new();
    std::fs::File::open(path)?.take(6).read_to_end(&mut start)?;
    Ok([&b"PAR1"[..], b"ARROW1", &[0xff; 4]].iter().any(|magic| start.starts_with(magic)))
}

fn io_error(error: io::Error) -> Error {
    Error::External(error.into())
}
