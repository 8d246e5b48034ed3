//! A loader's files, and one pass over them, in which none may change.

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::RecordBatch;
use arrow_schema::Fields;

use super::ahead::{ReadAhead, Whereabouts};
use super::fetch::MOST_AHEAD;
use super::footer::{Footer, Kept};
use super::handle::{Handle, Stamp};
use super::ipc::Read;
use super::local::{Descriptors, LocalFile};
use super::partitions::with_constants;
use super::store::{self, MOST_CALLS, Nearby, Object, Store};
use super::tree::name;
use crate::array::DeviceArray;
use crate::error::{Error, Result};
use crate::kernel::threads::max_threads;
use crate::loader::options::LoaderOptions;
use crate::loader::order::FragmentRows;
use crate::loader::parallel;
use crate::loader::source::fragments::{Batches, Reader, Sizes, Wanted};
use crate::memory::fork::Lock;
use crate::table::batch::Batch;
use crate::tensor::Options;
use crate::unwind;

pub(super) struct Files {
    store: Option<Arc<dyn Store>>,
    /// Each with its row of the partitions.
    paths: Vec<(PathBuf, RecordBatch)>,
    /// The outputs' and the filters', unless all are read.
    columns: Option<Vec<String>>,
    summaries: Vec<Summary>,
    /// For each fragment, its file and its number there.
    places: Vec<(usize, usize)>,
    kept: Lock<Kept>,
    /// Whether rows were chosen by their values, so that a file may not be written again.
    is_filtered: bool,
    most_ahead: u64,
    /// A store's files that have failed. A pass asks for their versions, and assumes the others'.
    doubted: Lock<HashSet<usize>>,
}

/// What a file had when the loader was made.
pub(super) struct Summary {
    pub(super) fields: Fields,
    pub(super) row_counts: Vec<usize>,
    pub(super) seeks: bool,
    row_bytes: usize,
    stamp: Stamp,
}

/// One version of a file.
#[derive(Clone)]
enum Version {
    Local(Arc<Descriptors>, Stamp),
    Remote(Arc<Object>),
}

impl Version {
    fn stamp(&self) -> &Stamp {
        match self {
            Self::Local(_, stamp) => stamp,
            Self::Remote(object) => &object.stamp,
        }
    }
}

impl Files {
    /// Reads every footer.
    pub(super) fn open(
        store: Option<Arc<dyn Store>>,
        paths: Vec<(PathBuf, RecordBatch)>,
        columns: Option<Vec<String>>,
        options: &LoaderOptions,
    ) -> Result<Self> {
        let (is_filtered, kept) =
            (!options.filters.is_empty(), Lock::new(Kept::new(options.memory)));
        let most_ahead = options.memory.map_or(MOST_AHEAD, |it| MOST_AHEAD.min(it as u64 / 4));
        let threads = if store.is_some() { MOST_CALLS } else { max_threads().min(paths.len() / 8) };
        let (summaries, places, doubted) = Default::default();
        let files = Self {
            store,
            paths,
            columns,
            summaries,
            places,
            kept,
            is_filtered,
            most_ahead,
            doubted,
        };
        // Files mostly have one schema, which is then kept once.
        let schemas = Mutex::new(HashSet::<Fields>::new());
        let summary = |file| {
            let version = files.version(file, &Arc::default())?;
            let footer = files.footer(file, &version)?;
            let seeks = match (&*footer, &version) {
                (Footer::Parquet(own), Version::Local(..)) => {
                    unwind::catch(|| own.seeks(&files.handle(file, &version))) == Ok(true)
                }
                _ => false,
            };
            let mut schemas = schemas.lock().unwrap_or_else(PoisonError::into_inner);
            let fields = schemas.get(footer.fields()).unwrap_or(footer.fields()).clone();
            schemas.insert(fields.clone());
            let (row_counts, stamp) = (footer.row_counts(), version.stamp().clone());
            Ok::<_, Error>(Summary {
                fields,
                row_counts,
                seeks,
                row_bytes: footer.row_bytes(files.columns.as_deref()),
                stamp,
            })
        };
        let named = |file| summary(file).map_err(|it| it.in_fragment(&name(&files.paths[file].0)));
        let summaries = parallel::each(files.paths.len(), threads, named)?;
        let counts = summaries.iter().map(|it| it.row_counts.len()).enumerate();
        let places =
            counts.flat_map(|(file, count)| (0..count).map(move |it| (file, it))).collect();
        Ok(Self { summaries, places, ..files })
    }

    /// Those of the file with the largest row group. If they have to be `exact`, its first pages are looked at.
    pub(super) fn sizes(&self, is_exact: bool) -> Result<Sizes> {
        let weight = |it: &Summary| {
            it.row_bytes.saturating_mul(it.row_counts.iter().copied().max().unwrap_or(0))
        };
        let file = (0..self.paths.len()).max_by_key(|&it| weight(&self.summaries[it])).unwrap_or(0);
        let named = |error: Error| error.in_fragment(&name(&self.paths[file].0));
        let version = self.version(file, &Arc::default()).map_err(named)?;
        let handle = (is_exact && self.store.is_none()).then(|| self.handle(file, &version));
        let reader = self
            .footer(file, &version)
            .map_err(named)?
            .reader_bytes(handle.as_ref(), self.columns.as_deref());
        // A tiny file has more bytes for each row than the others, and few rows.
        let counts =
            self.summaries.iter().map(|it| (it.row_bytes, it.row_counts.iter().sum::<usize>()));
        let most = counts.clone().map(|(_, rows)| rows).max().unwrap_or(0);
        let row = counts
            .filter(|(_, rows)| *rows >= most / 16)
            .map(|(bytes, _)| bytes)
            .max()
            .unwrap_or(0);
        // A store's reader holds blocks of its own, beside those that are fetched ahead.
        let (ahead, readers) =
            if self.store.is_some() { (self.most_ahead as usize, 2) } else { (0, 1) };
        Ok(Sizes {
            row,
            reader: reader.saturating_mul(readers),
            fixed: self.kept.with(|it| it.bytes) + ahead,
        })
    }

    /// With the files' names.
    pub(super) fn summaries(&self) -> impl Iterator<Item = (String, &Summary)> {
        self.paths.iter().map(|(path, _)| name(path)).zip(&self.summaries)
    }

    fn version(&self, file: usize, descriptors: &Arc<Descriptors>) -> Result<Version> {
        let path = &self.paths[file].0;
        let Some(store) = self.store.clone() else {
            return Ok(Version::Local(Arc::clone(descriptors), descriptors.stamp(file, path)?));
        };
        let known =
            self.summaries.get(file).filter(|_| !self.doubted.with(|it| it.contains(&file)));
        let path = name(path);
        let stamp =
            known.map_or_else(|| store::stamp(&*store, &path), |it| Ok(it.stamp.clone()))?;
        Ok(Version::Remote(Arc::new(Object { store, path, stamp })))
    }

    fn handle(&self, number: usize, version: &Version) -> Arc<Handle> {
        Arc::new(match version.clone() {
            Version::Remote(object) => Handle::new(object.stamp.len, Nearby::new(object)),
            Version::Local(descriptors, stamp) => {
                let path = self.paths[number].0.clone();
                Handle::new(stamp.len, LocalFile { descriptors, number, path, stamp })
            }
        })
    }

    /// A file may have been written again since its summary was taken, as when it is mended.
    fn footer(&self, file: usize, version: &Version) -> Result<Arc<Footer>> {
        let (stamp, summary) = (version.stamp(), self.summaries.get(file));
        if let Some(footer) = self.kept.with(|kept| kept.get(file, stamp)) {
            return Ok(footer);
        }
        if self.is_filtered && summary.is_some_and(|it| it.stamp != *stamp) {
            return Err(Error::invalid(
                "it has changed since the `filter` chose its rows; make the loader again",
            ));
        }
        let (handle, is_remote) = (self.handle(file, version), self.store.is_some());
        let footer = Arc::new(Footer::read(&handle, self.columns.as_deref(), is_remote)?);
        if summary.is_some_and(|it| it.row_counts != footer.row_counts()) {
            return Err(Error::invalid(
                "its row counts have changed since the loader was made; restore it, or make the loader again",
            ));
        }
        self.kept.with(|kept| kept.insert(file, stamp.clone(), &footer));
        Ok(footer)
    }

    fn doubt(&self, file: usize, error: Error) -> Error {
        self.doubted.with(|doubted| doubted.insert(file));
        error
    }
}

pub(super) struct Pass {
    files: Arc<Files>,
    /// Of each file, as it was when the pass first came to it.
    versions: Mutex<HashMap<usize, Version>>,
    descriptors: Arc<Descriptors>,
    ahead: Option<Arc<ReadAhead>>,
}

impl Pass {
    pub(super) fn new(files: &Arc<Files>, has_threads: bool) -> Self {
        let ahead = files.store.as_ref().map(|_| ReadAhead::new(has_threads, files.most_ahead));
        Self {
            files: Arc::clone(files),
            versions: Mutex::default(),
            descriptors: Arc::default(),
            ahead,
        }
    }

    fn open(&self, file: usize) -> Result<(Version, Arc<Footer>)> {
        let versions = || self.versions.lock().unwrap_or_else(PoisonError::into_inner);
        let known = versions().get(&file).cloned();
        let version = known.map_or_else(|| self.files.version(file, &self.descriptors), Ok)?;
        let version = versions().entry(file).or_insert(version).clone();
        let footer = self.files.footer(file, &version).map_err(|it| self.files.doubt(file, it))?;
        Ok((version, footer))
    }

    fn whereabouts(&self, fragment: usize, paths: &[String]) -> Result<Whereabouts> {
        let (file, index) = self.files.places[fragment];
        let (Version::Remote(object), footer) = self.open(file)? else {
            unreachable!("only a store is read ahead")
        };
        Ok((object, self.files.summaries[file].row_counts[index], footer.extents(index, paths)))
    }
}

impl Reader for Pass {
    fn read(&self, wanted: Wanted<'_>) -> Result<Batches> {
        let (files, (file, index)) = (Arc::clone(&self.files), self.files.places[wanted.fragment]);
        let (version, footer) = self.open(file)?;
        let handle = match &self.ahead {
            None => files.handle(file, &version),
            Some(ahead) => {
                let find = |fragment| self.whereabouts(fragment, wanted.paths);
                let ranges = ahead.open(wanted.fragment, wanted.rows.clone(), find)?;
                Arc::new(Handle::new(version.stamp().len, ranges))
            }
        };
        let (row, own) = (&files.paths[file].1, Arc::clone(&handle));
        let is_wanted = |&position: &usize| {
            let name = row.schema_ref().field(position).name();
            wanted.columns.contains(name) && footer.fields().find(name).is_none()
        };
        let constants = row.project(&Vec::from_iter((0..row.num_columns()).filter(is_wanted)))?;
        // Only beside a filter does the footer have other columns than the wanted ones.
        let paths = files.is_filtered.then_some(wanted.paths);
        let explain = move |error| files.doubt(file, own.cause_of(error));

        let (batches, is_whole): (Box<dyn Iterator<Item = _> + Send>, _) = match &*footer {
            Footer::Parquet(own) => {
                let rows = own.row_group(handle, index, wanted.rows.clone(), paths);
                (Box::new(rows.map_err(&explain)?), false)
            }
            Footer::Ipc(own) => match own.record_batch(handle, index, &wanted).map_err(&explain)? {
                Read::Slices(slices) => (slices, false),
                Read::Whole(rows) => (Box::new(rows.map(Ok)), true),
            },
        };
        let scratch =
            wanted.scratch.filter(|_| !is_whole).map(|it| Options::new().allocator(Arc::clone(it)));
        Ok(Box::new(batches.map(move |batch| {
            let batch = with_constants(batch.map_err(&explain)?, &constants)?;
            match &scratch {
                Some(scratch) => repack(batch, scratch),
                None => Ok(batch.into()),
            }
        })))
    }

    fn expect(
        &self,
        paths: &[String],
        urgent: usize,
        windows: &mut dyn Iterator<Item = Vec<FragmentRows>>,
    ) {
        if let Some(ahead) = &self.ahead {
            ahead.expect(urgent, windows, |fragment| self.whereabouts(fragment, paths));
        }
    }
}

/// A decoder's own memory is fresh for as long as a window holds on to it, and fresh pages cost more
/// than a copy. So a batch is moved to the pool while it is in the cache, and the decoder reuses its own.
fn repack(batch: RecordBatch, scratch: &Options) -> Result<Batch> {
    Batch::from_device_array(DeviceArray::from_record_batch(batch)?.repacked(scratch)?)
}
