//! Parquet and Arrow IPC files as counted fragments: row groups and record batches.

mod find;
mod handle;
mod ipc;
mod ipc_body;
mod parquet;

use std::collections::{HashMap, HashSet, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use arrow_array::RecordBatch;
use arrow_schema::Fields;

pub(crate) use self::find::find;
use self::handle::{Handle, Stamp, damaged};
use self::ipc::{IpcFile, Read};
use self::parquet::ParquetFile;
use super::source::decoder_panic;
use super::source::fragments::{Batches, Catalog, Fragment, Wanted};
use crate::array::DeviceArray;
use crate::error::{Error, Result};
use crate::kernel::threads::max_threads;
use crate::memory::fork::Lock;
use crate::table::batch::Batch;
use crate::tensor::Options;
use crate::unwind;

/// Files' footers are kept up to this many bytes. Others are read again when they are needed.
const MOST_KEPT_BYTES: usize = 128 << 20;

/// What a file says of itself.
enum Footer {
    Parquet(ParquetFile),
    Ipc(IpcFile),
}

impl Footer {
    fn read(file: &Arc<Handle>, columns: Option<&[String]>) -> Result<Self> {
        let read = || match &file.read(0, file.len().min(6) as usize)?[..] {
            [] => Err(damaged("it has no bytes")),
            [b'P', b'A', b'R', ..] => ParquetFile::read(file, columns).map(Self::Parquet),
            b"ARROW1" => IpcFile::read_file(file).map(Self::Ipc),
            _ => IpcFile::read_stream(file).map(Self::Ipc),
        };
        unwind::catch(read).unwrap_or_else(|text| Err(decoder_panic(&text)))
    }

    fn fields(&self) -> &Fields {
        match self {
            Self::Parquet(file) => file.fields(),
            Self::Ipc(file) => file.fields(),
        }
    }

    fn row_counts(&self) -> Vec<usize> {
        match self {
            Self::Parquet(file) => file.row_counts(),
            Self::Ipc(file) => file.row_counts(),
        }
    }

    fn memory_size(&self) -> usize {
        let own = match self {
            Self::Parquet(file) => file.memory_size(),
            Self::Ipc(file) => file.memory_size(),
        };
        own.saturating_add(self.fields().size())
    }
}

/// The footers that were read last, by the number of their file.
#[derive(Default)]
struct Kept {
    footers: HashMap<usize, (Stamp, Arc<Footer>)>,
    /// Oldest first, with their sizes.
    order: VecDeque<(usize, usize)>,
    bytes: usize,
}

impl Kept {
    fn insert(&mut self, file: usize, stamp: Stamp, footer: &Arc<Footer>, size: usize) {
        while self.bytes.saturating_add(size) > MOST_KEPT_BYTES
            && let Some((oldest, size)) = self.order.pop_front()
        {
            self.footers.remove(&oldest);
            self.bytes -= size;
        }
        self.footers.insert(file, (stamp, Arc::clone(footer)));
        self.order.push_back((file, size));
        self.bytes += size;
    }
}

struct Files {
    paths: Vec<PathBuf>,
    /// The outputs', unless all are read.
    columns: Option<Vec<String>>,
    kept: Lock<Kept>,
}

/// What a file had when the loader was made.
struct Summary {
    fields: Fields,
    row_counts: Vec<usize>,
    seeks: bool,
}

/// Reads the footer of each of `paths`, of which there is at least one. `columns` are the outputs'.
pub(crate) fn catalog(paths: Vec<PathBuf>, columns: Option<Vec<String>>) -> Result<Catalog> {
    let files = Files { paths, columns, kept: Lock::default() };
    let summaries = files.summarize()?;
    let (mut fragments, mut places, mut variants) = (Vec::new(), Vec::new(), Vec::new());
    let mut seen = HashSet::new();
    for (file, Summary { fields, row_counts, seeks }) in summaries.iter().enumerate() {
        let name: Arc<str> = name(&files.paths[file]).into();
        let fragment = |&rows| Fragment { name: name.clone(), rows, seeks: *seeks };
        fragments.extend(row_counts.iter().map(fragment));
        places.extend((0..row_counts.len()).map(|index| (file, index)));
        // Writers make up the types of a file without rows.
        if row_counts.iter().any(|&rows| rows > 0) && seen.insert(fields.as_ptr()) {
            variants.push((name, fields.clone()));
        }
    }
    let fields = variants.first().map_or(&summaries[0].fields, |(_, fields)| fields).clone();
    let read = Box::new(move |wanted: Wanted<'_>| {
        let (file, index) = places[wanted.fragment];
        files.read(file, &summaries[file].row_counts, index, &wanted)
    });
    Ok(Catalog { fields, variants, fragments, read })
}

fn name(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

impl Files {
    fn summarize(&self) -> Result<Vec<Summary>> {
        // Files mostly have one schema, which is then kept once.
        let (next, schemas) = (AtomicUsize::new(0), Mutex::new(HashSet::<Fields>::new()));
        let summary = |file: usize| {
            let (handle, footer) = self.open(file, None)?;
            let seeks = match &*footer {
                Footer::Parquet(file) => unwind::catch(|| file.seeks(&handle)) == Ok(true),
                Footer::Ipc(_) => false,
            };
            let mut schemas = schemas.lock().unwrap_or_else(PoisonError::into_inner);
            let fields = schemas.get(footer.fields()).unwrap_or(footer.fields()).clone();
            schemas.insert(fields.clone());
            Ok(Summary { fields, row_counts: footer.row_counts(), seeks })
        };
        let work = || {
            let files = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let files = files.take_while(|&file| file < self.paths.len());
            files.map(|file| (file, summary(file))).collect::<Vec<(_, Result<_>)>>()
        };
        let mut all = std::thread::scope(|scope| {
            let helpers = (1..max_threads().min(self.paths.len() / 8))
                .filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, work).ok());
            let (helpers, mut all) = (helpers.collect::<Vec<_>>(), work());
            all.extend(helpers.into_iter().flat_map(|it| it.join().expect("panics are caught")));
            all
        });
        all.sort_unstable_by_key(|(file, _)| *file);
        let named = |file: usize, error: Error| error.in_fragment(&name(&self.paths[file]));
        all.into_iter().map(|(file, summary)| summary.map_err(|it| named(file, it))).collect()
    }

    /// A file may have been written again since its `row_counts` were taken, as when it is mended.
    fn open(
        &self,
        file: usize,
        row_counts: Option<&[usize]>,
    ) -> Result<(Arc<Handle>, Arc<Footer>)> {
        let handle = Arc::new(Handle::open(&self.paths[file])?);
        let kept = self.kept.with(|kept| kept.footers.get(&file).cloned());
        if let Some((_, footer)) = kept.filter(|(stamp, _)| *stamp == handle.stamp()) {
            return Ok((handle, footer));
        }
        let footer = Arc::new(Footer::read(&handle, self.columns.as_deref())?);
        if row_counts.is_some_and(|counts| counts != footer.row_counts()) {
            return Err(Error::invalid(
                "its row counts have changed since the loader was made; restore it, or make the loader again",
            ));
        }
        let size = footer.memory_size();
        self.kept.with(|kept| kept.insert(file, handle.stamp(), &footer, size));
        Ok((handle, footer))
    }

    fn read(
        &self,
        file: usize,
        counts: &[usize],
        index: usize,
        wanted: &Wanted<'_>,
    ) -> Result<Batches> {
        let (handle, footer) = self.open(file, Some(counts))?;
        let scratch = Options::new().allocator(Arc::clone(wanted.scratch));
        let repack = move |batch: Result<RecordBatch>| repack(batch?, &scratch);
        Ok(match &*footer {
            Footer::Parquet(file) => {
                Box::new(file.row_group(handle, index, wanted.rows.clone())?.map(repack))
            }
            Footer::Ipc(file) => match file.record_batch(handle, index, wanted)? {
                Read::Slices(slices) => Box::new(slices.map(repack)),
                Read::Whole(rows) => Box::new(rows.map(|batch| Ok(batch.into()))),
            },
        })
    }
}

/// A decoder's own memory is fresh for as long as a window holds on to it, and fresh pages cost more
/// than a copy. So a batch is moved to the pool while it is in the cache, and the decoder reuses its own.
fn repack(batch: RecordBatch, scratch: &Options) -> Result<Batch> {
    Batch::from_device_array(DeviceArray::from_record_batch(batch)?.repacked(scratch)?)
}
