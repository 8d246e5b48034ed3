//! Reading ranges of one version of a file, whose sizes are checked first.

use std::ops::Range;
use std::sync::{Mutex, PoisonError};
use std::time::SystemTime;

use crate::error::{Error, Result};

/// What tells whether a file is still the same.
#[derive(Clone, PartialEq)]
pub(super) struct Stamp {
    pub(super) len: u64,
    /// Of a local file.
    pub(super) modified: Option<SystemTime>,
    /// Of a store's.
    pub(super) version: String,
}

/// Bytes that are read from front to back as a fragment's rows go by, such as a column's.
pub(super) struct Extent {
    pub(super) bytes: Range<u64>,
    /// The first row and the first byte of each page, if the file has an index of them.
    pub(super) pages: Vec<(usize, u64)>,
}

/// Where a handle's bytes come from.
pub(super) trait Ranges: Send + Sync {
    /// The range lies in the file and is not empty, and `bytes` has room for it.
    fn append(&self, start: u64, len: usize, bytes: &mut Vec<u8>) -> Result<()>;
}

pub(super) struct Handle {
    len: u64,
    ranges: Box<dyn Ranges>,
    /// The first failure to read, which a decoder would turn into text of its own.
    failure: Mutex<Option<Error>>,
}

impl Handle {
    pub(super) fn new(len: u64, ranges: impl Ranges + 'static) -> Self {
        Self { len, ranges: Box::new(ranges), failure: Mutex::new(None) }
    }

    pub(super) fn len(&self) -> u64 {
        self.len
    }

    pub(super) fn read(&self, start: u64, len: usize) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.append(start, len, &mut bytes).map(|()| bytes)
    }

    pub(super) fn append(&self, start: u64, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
        if start.checked_add(len as u64).is_none_or(|end| end > self.len) {
            return Err(damaged(format!("it ends before the {len} bytes at {start}")));
        }
        let no_room = |_| Error::OutOfMemory { bytes: len, device: crate::Device::Cpu };
        bytes.try_reserve(len).map_err(no_room)?;
        if len == 0 {
            return Ok(());
        }
        self.ranges.append(start, len, bytes).map_err(|failure| self.fail(failure))
    }

    /// Keeps `failure` for [`cause_of`](Self::cause_of), and returns an error that stands for it.
    pub(super) fn fail(&self, failure: Error) -> Error {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(failure);
        Error::invalid("it could not be read")
    }

    /// The failure to read that caused `error`, or else that.
    pub(super) fn cause_of(&self, error: Error) -> Error {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take().unwrap_or(error)
    }
}

pub(super) fn damaged(reason: impl std::fmt::Display) -> Error {
    Error::invalid(format!(
        "it is not a whole Parquet or Arrow file ({reason}); write it again, or leave it out"
    ))
}

pub(super) fn io_error(error: std::io::Error) -> Error {
    Error::External(error.into())
}
