//! Reading ranges of a file, whose sizes are checked first.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use crate::error::{Error, Result};

/// With many `splits` there are more lanes than a process may have open files. Past this many, a
/// file is opened for each read.
const MOST_OPEN: usize = 128;
static OPEN: AtomicUsize = AtomicUsize::new(0);

/// A file's length and its last change, which tell whether it is still the same.
pub(super) type Stamp = (u64, Option<SystemTime>);

pub(super) struct Handle {
    path: PathBuf,
    stamp: Stamp,
    kept: Option<Mutex<File>>,
}

impl Handle {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let (file, stamp) = open(path).map_err(|error| Error::External(error.into()))?;
        let count = |open| (open < MOST_OPEN).then_some(open + 1);
        let is_kept = OPEN.fetch_update(Ordering::Relaxed, Ordering::Relaxed, count).is_ok();
        Ok(Self { path: path.to_owned(), stamp, kept: is_kept.then(|| Mutex::new(file)) })
    }

    pub(super) fn stamp(&self) -> Stamp {
        self.stamp
    }

    pub(super) fn len(&self) -> u64 {
        self.stamp.0
    }

    pub(super) fn read(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.append(start, len, &mut bytes).map(|()| bytes)
    }

    pub(super) fn append(&self, start: u64, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let cut_short = || damaged(format!("it ends before the {len} bytes at {start}"));
        if start.checked_add(len as u64).is_none_or(|end| end > self.len()) {
            return Err(cut_short());
        }
        let no_room = |_| Error::OutOfMemory { bytes: len, device: crate::Device::Cpu };
        bytes.try_reserve(len).map_err(no_room)?;
        let mut read = |mut file: &File| {
            file.seek(SeekFrom::Start(start))?;
            file.take(len as u64).read_to_end(bytes)
        };
        let count = match &self.kept {
            Some(file) => read(&file.lock().unwrap_or_else(PoisonError::into_inner)),
            None => open(&self.path).and_then(|(file, stamp)| match stamp == self.stamp {
                true => read(&file),
                false => Err(io::Error::other("it changed while it was read; resume from a state")),
            }),
        };
        let count = count.map_err(|error| Error::External(error.into()))?;
        if count < len { Err(cut_short()) } else { Ok(()) }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        OPEN.fetch_sub(self.kept.is_some().into(), Ordering::Relaxed);
    }
}

fn open(path: &Path) -> io::Result<(File, Stamp)> {
    // Opening a pipe would wait for its writer.
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file; read it as a stream"));
    }
    let file = File::open(path)?;
    let found = file.metadata()?;
    Ok((file, (found.len(), found.modified().ok())))
}

pub(super) fn damaged(reason: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "it is not a whole Parquet or Arrow file ({reason}); write it again, or leave it out"
    ))
}
