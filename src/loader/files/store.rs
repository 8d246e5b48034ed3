//! [`Store`], and one version of a file in one.

use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError};

use bytes::Bytes;

use super::handle::{Ranges, Stamp};
use crate::error::{Error, Result};
use crate::unwind;

/// How many calls a store gets at once, from threads that only wait.
pub(super) const MOST_CALLS: usize = 16;

/// Files that are read by ranges, such as a bucket's objects. Needs feature `files`.
///
/// Paths have `/` between their parts. Calls come from several threads, and may block. Retries and
/// credentials are the store's own. `examples/neighbours` implements it for the `object_store` crate.
///
/// ```
/// use std::collections::BTreeMap;
/// use std::ops::Range;
/// use arrow_device::loader::{Loader, LoaderOptions, Store};
/// use arrow_device::{Error, bytes::Bytes};
///
/// struct InMemory(BTreeMap<String, Bytes>);
///
/// impl Store for InMemory {
///     fn list(&self, path: &str) -> Result<Vec<String>, Error> {
///         Ok(self.0.keys().filter(|file| std::path::Path::new(file).starts_with(path)).cloned().collect())
///     }
///     fn head(&self, file: &str) -> Result<(u64, String), Error> {
///         Ok((self.0[file].len() as u64, String::new())) // they never change
///     }
///     fn read(&self, file: &str, _: &str, bytes: Range<u64>) -> Result<Bytes, Error> {
///         Ok(self.0[file].slice(bytes.start as usize..bytes.end as usize))
///     }
/// }
///
/// # let (_, labels) = arrow_device::Tensor::from(vec![0_i64; 100]).into_arrow("label")?;
/// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("label", labels)])?;
/// # let mut writer = parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None)?;
/// # writer.write(&batch)?;
/// # let hundred_rows = writer.into_inner()?.into();
/// let store = InMemory([("train/0.parquet".into(), hundred_rows)].into());
/// assert_eq!(Loader::from_store(store, ["train"], LoaderOptions::new(25))?.epoch(0)?.count(), 4);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub trait Store: Send + Sync + 'static {
    /// The whole paths of all files at any depth below `path`, or `path` itself if that is a file. None if
    /// there is no such thing.
    ///
    /// # Errors
    /// Return the store's failure as [`Error::External`].
    fn list(&self, path: &str) -> Result<Vec<String>>;

    /// A file's size, and any text that changes when the file does, such as its ETag.
    ///
    /// # Errors
    /// Return the store's failure as [`Error::External`].
    fn head(&self, file: &str) -> Result<(u64, String)>;

    /// Exactly these `bytes` of the `version` that [`head`](Self::head) gave. The range is not empty.
    ///
    /// # Errors
    /// Fail if the file has another version now, or its new bytes would be taken for the old one's.
    fn read(&self, file: &str, version: &str, bytes: Range<u64>) -> Result<Bytes>;
}

/// One version of a store's file.
pub(super) struct Object {
    pub(super) store: Arc<dyn Store>,
    pub(super) path: String,
    pub(super) stamp: Stamp,
}

pub(super) fn stamp(store: &dyn Store, path: &str) -> Result<Stamp> {
    store.head(path).map(|(len, version)| Stamp { len, modified: None, version })
}

/// [`Store::read`], held to its length.
pub(super) fn read(
    store: &dyn Store,
    path: &str,
    stamp: &Stamp,
    bytes: Range<u64>,
) -> Result<Bytes> {
    let panicked = |text| Err(Error::External(format!("the store panicked: {text}").into()));
    let read = || {
        if bytes.is_empty() {
            Ok(Bytes::new())
        } else {
            store.read(path, &stamp.version, bytes.clone())
        }
    };
    match unwind::catch(read).unwrap_or_else(panicked)? {
        found if found.len() as u64 == bytes.end - bytes.start => Ok(found),
        found => Err(Error::invalid(format!(
            "the store gave {} bytes for the range {bytes:?}; resume from a state",
            found.len()
        ))),
    }
}

impl Object {
    pub(super) fn read(&self, bytes: Range<u64>) -> Result<Bytes> {
        read(&*self.store, &self.path, &self.stamp, bytes)
    }
}

/// For footers and headers, whose small reads lie close together.
pub(super) struct Nearby {
    object: Arc<Object>,
    /// The file's end, and the last read elsewhere, each with its start.
    held: Mutex<[(u64, Bytes); 2]>,
}

impl Nearby {
    pub(super) fn new(object: Arc<Object>) -> Self {
        Self { object, held: Mutex::default() }
    }
}

impl Ranges for Nearby {
    fn append(&self, start: u64, len: usize, bytes: &mut Vec<u8>) -> Result<()> {
        let (end, size) = (start + len as u64, self.object.stamp.len);
        let mut held = self.held.lock().unwrap_or_else(PoisonError::into_inner);
        let known = held.iter().position(|(at, own)| *at <= start && end <= at + own.len() as u64);
        // Every rank reads every footer, so only a little of a small file is fetched for that.
        let least = (size / if size - end <= 8 { 64 } else { 1024 }).clamp(4 << 10, 64 << 10);
        let range = start.min(size.saturating_sub(least))..end.max(start + least).min(size);
        let slot = known.unwrap_or(usize::from(range.end < size));
        if known.is_none() {
            held[slot] = (range.start, self.object.read(range)?);
        }
        bytes.extend_from_slice(&held[slot].1[(start - held[slot].0) as usize..][..len]);
        Ok(())
    }
}
