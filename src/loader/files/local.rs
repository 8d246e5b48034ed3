//! Local files, each read as it was when it was first opened.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use super::handle::{Ranges, Stamp, io_error};
use crate::error::Result;

/// With many `splits` there are more lanes than a process may have open files.
const MOST_OPEN: usize = 48;

/// The files that one pass has used last, by their numbers. One that is replaced meanwhile reads on.
#[derive(Default)]
pub(super) struct Descriptors(Mutex<VecDeque<(usize, Arc<File>)>>);

impl Descriptors {
    fn get(&self, number: usize, path: &Path) -> io::Result<Arc<File>> {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let file =
            match recent.iter().position(|it| it.0 == number).and_then(|it| recent.remove(it)) {
                Some((_, file)) => file,
                // Opening a pipe would wait for its writer.
                None if !path.metadata()?.is_file() => {
                    return Err(io::Error::other("it is not a regular file; read it as a stream"));
                }
                None => Arc::new(File::open(path)?),
            };
        recent.truncate(MOST_OPEN - 1);
        recent.push_front((number, Arc::clone(&file)));
        Ok(file)
    }

    pub(super) fn stamp(&self, number: usize, path: &Path) -> Result<Stamp> {
        self.get(number, path).and_then(|file| stamp(&file)).map_err(io_error)
    }
}

fn stamp(file: &File) -> io::Result<Stamp> {
    let found = file.metadata()?;
    Ok(Stamp { len: found.len(), modified: found.modified().ok(), version: String::new() })
}

pub(super) struct LocalFile {
    pub(super) descriptors: Arc<Descriptors>,
    pub(super) number: usize,
    pub(super) path: PathBuf,
    pub(super) stamp: Stamp,
}

impl Ranges for LocalFile {
    fn append(&self, start: u64, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let (file, before) =
            (self.descriptors.get(self.number, &self.path).map_err(io_error)?, bytes.len());
        bytes.resize(before + len, 0);
        let outcome = read_exact_at(&file, &mut bytes[before..], start);
        // Checked afterwards, since a write changes the time before it changes the bytes.
        if stamp(&file).map_err(io_error)? != self.stamp {
            return Err(io_error(io::Error::other(
                "it changed while it was read; resume from a state",
            )));
        }
        outcome.map_err(io_error)
    }
}

#[cfg(not(windows))]
fn read_exact_at(file: &File, bytes: &mut [u8], start: u64) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, start)
}

#[cfg(windows)]
fn read_exact_at(file: &File, bytes: &mut [u8], start: u64) -> io::Result<()> {
    let mut done = 0;
    while done < bytes.len() {
        match std::os::windows::fs::FileExt::seek_read(
            file,
            &mut bytes[done..],
            start + done as u64,
        )? {
            0 => return Err(io::ErrorKind::UnexpectedEof.into()),
            count => done += count,
        }
    }
    Ok(())
}
