//! From paths, folders and globs to files.

use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use walkdir::WalkDir;

use super::formats::Glance;
use super::handle::io_error;
use super::store::{MOST_CALLS, Store};
use super::tree::{Tree, name};
use crate::error::{Error, Result};
use crate::loader::parallel;

/// A file with one of these is data, so that a damaged one is reported and not passed over.
const EXTENSIONS: [&str; 7] = ["parquet", "parq", "pq", "arrow", "arrows", "feather", "ipc"];
/// The ends of the names of backups, and of Hadoop's unfinished copies.
const LEFTOVERS: [&str; 3] = [".bak", "~", "._COPYING_"];
const WILDCARDS: [char; 3] = ['*', '?', '['];

/// The whole paths of the data files, of which there is at least one: in the order of `paths`, and
/// for each of those by name. Beside them are warnings for the user.
pub(crate) fn find(
    store: Option<&dyn Store>,
    paths: impl IntoIterator<Item = impl AsRef<Path>>,
) -> Result<(Vec<PathBuf>, Vec<String>)> {
    let paths = Vec::from_iter(paths.into_iter().map(|path| path.as_ref().to_owned()));
    if paths.is_empty() {
        return Err(Error::invalid("the list of files is empty; give at least one"));
    }
    let found =
        parallel::each(paths.len(), if store.is_some() { MOST_CALLS } else { 1 }, |index| {
            expand(store, &paths[index]).map_err(|error| error.in_fragment(&name(&paths[index])))
        })?;
    let (files, warnings): (Vec<_>, Vec<_>) = found.into_iter().unzip();
    let mut warnings = warnings.concat();
    warnings.dedup();
    Ok((files.concat(), warnings))
}

/// What a path turns out to be.
enum Named<'a> {
    File(PathBuf),
    /// With the files in it, among which the hidden ones are not.
    Folder(Tree<'a>, Vec<PathBuf>),
    Glob(Tree<'a>, Vec<PathBuf>),
}

fn expand(store: Option<&dyn Store>, path: &Path) -> Result<(Vec<PathBuf>, Vec<String>)> {
    let (tree, mut files, is_glob) =
        match store.map_or_else(|| look_here(path), |it| look_in(it, path))? {
            Named::File(file) => return Ok((vec![file], Vec::new())),
            Named::Folder(tree, files) => (tree, files, false),
            Named::Glob(tree, files) => (tree, files, true),
        };
    let ends =
        |path: &Path, end: &str| path.as_os_str().as_encoded_bytes().ends_with(end.as_bytes());
    files.retain(|file| {
        LEFTOVERS.iter().all(|end| !ends(file, end) || (is_glob && ends(path, end)))
    });
    files.sort_unstable_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    // A glob may match a folder and what is in it.
    files.dedup();
    let mut flags =
        parallel::each(files.len(), tree.threads(), |it| is_data(&tree, &files[it]))?.into_iter();
    files.retain(|_| flags.next() == Some(true));
    let (files, warnings) = Glance::run(&tree, files, is_glob)?;
    if files.is_empty() {
        return Err(missing(
            "there are no Parquet or Arrow files here; names that start with `_` or `.` are passed over",
        ));
    }
    Ok((files, warnings))
}

fn missing(reason: &str) -> Error {
    io_error(io::Error::new(io::ErrorKind::NotFound, reason))
}

fn look_here(path: &Path) -> Result<Named<'static>> {
    let (mut files, text) = (Vec::new(), path.to_str().unwrap_or_default());
    let absolute = |path: &Path| std::path::absolute(Path::new(".").join(path)).map_err(io_error);
    match path.metadata() {
        Ok(found) if found.is_dir() => {
            search(&absolute(path)?, &mut files)?;
            Ok(Named::Folder(Tree::new(None, absolute(path)?, &[]), files))
        }
        Ok(_) => absolute(path).map(Named::File),
        Err(_) if text.contains("://") => {
            Err(missing("a URL is no local path; read it with `Loader::from_store`"))
        }
        Err(_) if text.contains(WILDCARDS) => {
            for found in
                glob::glob(&pattern(text)).map_err(|error| Error::invalid(error.to_string()))?
            {
                let found = found.map_err(|error| io_error(error.into()))?;
                if is_visible(&found, path) {
                    search(&absolute(&found)?, &mut files)?;
                }
            }
            Ok(Named::Glob(Tree::new(None, absolute(before_wildcards(path))?, &[]), files))
        }
        Err(error) => Err(io_error(error)),
    }
}

fn look_in<'a>(store: &'a dyn Store, path: &Path) -> Result<Named<'a>> {
    let list = |root: &Path| -> Result<(Tree<'a>, Vec<PathBuf>)> {
        let files = Vec::from_iter(store.list(&name(root))?.into_iter().map(PathBuf::from));
        Ok((Tree::new(Some(store), root.to_owned(), &files), files))
    };
    let is_below = |file: &Path, root: &Path| {
        file.strip_prefix(root).is_ok_and(|it| !it.iter().any(is_hidden))
    };
    let text = name(path);
    let path = Path::new(text.strip_suffix('/').unwrap_or(&text));
    let (tree, mut files) = list(path)?;
    if files == [path] {
        return Ok(Named::File(files.remove(0)));
    }
    if !files.is_empty() || !text.contains(WILDCARDS) {
        files.retain(|file| is_below(file, path));
        return Ok(Named::Folder(tree, files));
    }
    let glob =
        Pattern::new(&pattern(&name(path))).map_err(|error| Error::invalid(error.to_string()))?;
    let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let (tree, mut files) = list(before_wildcards(path))?;
    let is_match = |it: &&Path| glob.matches_path_with(it, options) && is_visible(it, path);
    files.retain(|file| file.ancestors().filter(is_match).any(|it| is_below(file, it)));
    Ok(Named::Glob(tree, files))
}

/// To the `glob` crate, a last `**` means only folders.
fn pattern(glob: &str) -> String {
    if glob.ends_with("**") { format!("{glob}/*") } else { glob.into() }
}

fn before_wildcards(glob: &Path) -> &Path {
    glob.ancestors().find(|it| !name(it).contains(WILDCARDS)).unwrap_or(Path::new(""))
}

fn is_hidden(name: &OsStr) -> bool {
    matches!(name.as_encoded_bytes(), [b'_' | b'.', ..]) && name != "." && name != ".."
}

/// Whether `glob` asks for each hidden name in `found`, and does not just match it by a leading wildcard.
fn is_visible(found: &Path, glob: &Path) -> bool {
    let patterns =
        || glob.iter().filter(|it| is_hidden(it)).filter_map(|it| Pattern::new(it.to_str()?).ok());
    found
        .iter()
        .filter(|it| is_hidden(it))
        .all(|name| patterns().any(|it| it.matches_path(name.as_ref())))
}

/// Adds the files at or below `root`.
fn search(root: &Path, files: &mut Vec<PathBuf>) -> Result<()> {
    let entries = WalkDir::new(root).follow_links(true).into_iter();
    let is_passed_over = |path: &Path| path != root && path.file_name().is_some_and(is_hidden);
    for entry in entries.filter_entry(|entry| !is_passed_over(entry.path())) {
        let entry = match entry {
            // Such as an editor's lock, which is a link to nowhere.
            Err(error) if error.path().is_some_and(is_passed_over) => continue,
            entry => entry.map_err(|error| io_error(error.into()))?,
        };
        files.extend(entry.file_type().is_file().then(|| entry.into_path()));
    }
    Ok(())
}

/// Some writers give their files no extension, so others are told by their first bytes.
fn is_data(tree: &Tree<'_>, path: &Path) -> Result<bool> {
    let has = |known: &[&str]| {
        path.extension().is_some_and(|own| known.iter().any(|it| own.eq_ignore_ascii_case(it)))
    };
    // A table's metadata has many of these, and each look into a store takes its time.
    if has(&EXTENSIONS) || (tree.store.is_some() && has(&["json", "avro", "crc"])) {
        return Ok(has(&EXTENSIONS));
    }
    let start = tree.read(path, 6)?;
    Ok([&b"PAR1"[..], b"PARE", b"ARROW1", &[0xff; 4]].iter().any(|magic| start.starts_with(magic)))
}
