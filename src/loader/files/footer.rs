//! What a file says of itself, in either format, and the footers that are kept.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use arrow_schema::Fields;

use super::handle::{Extent, Handle, Stamp, damaged};
use super::ipc::IpcFile;
use super::parquet::ParquetFile;
use crate::error::Result;
use crate::loader::source::decoder_panic;
use crate::unwind;

/// Files' footers are kept up to this many bytes. Others are read again when they are needed.
const MOST_KEPT_BYTES: usize = 128 << 20;

pub(super) enum Footer {
    Parquet(ParquetFile),
    Ipc(IpcFile),
}

impl Footer {
    /// With `is_remote`, it spares reads, and notes where the columns lie.
    pub(super) fn read(
        file: &Arc<Handle>,
        columns: Option<&[String]>,
        is_remote: bool,
    ) -> Result<Self> {
        let start =
            || match is_remote && file.len() >= 4 && file.read(file.len() - 4, 4)? == b"PAR1" {
                true => Ok(b"PAR1".to_vec()),
                false => file.read(0, file.len().min(6) as usize),
            };
        let read = || match &start()?[..] {
            [] => Err(damaged("it has no bytes")),
            [b'P', b'A', b'R', ..] => ParquetFile::read(file, columns).map(Self::Parquet),
            b"ARROW1" => IpcFile::read_file(file, is_remote).map(Self::Ipc),
            _ => IpcFile::read_stream(file, is_remote).map(Self::Ipc),
        };
        unwind::catch(read)
            .unwrap_or_else(|text| Err(decoder_panic(&text)))
            .map_err(|it| file.cause_of(it))
    }

    pub(super) fn fields(&self) -> &Fields {
        match self {
            Self::Parquet(file) => file.fields(),
            Self::Ipc(file) => file.fields(),
        }
    }

    pub(super) fn row_counts(&self) -> Vec<usize> {
        match self {
            Self::Parquet(file) => file.row_counts(),
            Self::Ipc(file) => file.row_counts(),
        }
    }

    pub(super) fn row_bytes(&self, paths: Option<&[String]>) -> usize {
        match self {
            Self::Parquet(file) => file.row_bytes(),
            Self::Ipc(file) => file.sizes(paths).0,
        }
    }

    /// About what an open fragment holds. With the `file`, that is more exact.
    pub(super) fn reader_bytes(
        &self,
        file: Option<&Arc<Handle>>,
        paths: Option<&[String]>,
    ) -> usize {
        match self {
            Self::Parquet(own) => own.reader_bytes(file),
            Self::Ipc(own) => own.sizes(paths).1,
        }
    }

    /// Where a fragment has the columns of `paths`, in rising order.
    pub(super) fn extents(&self, index: usize, paths: &[String]) -> Vec<Extent> {
        let mut extents = match self {
            Self::Parquet(file) => file.extents(index, paths),
            Self::Ipc(file) => file.extents(index, paths),
        };
        extents.retain(|it| !it.bytes.is_empty());
        extents.sort_by_key(|it| it.bytes.start);
        extents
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
pub(super) struct Kept {
    most_bytes: usize,
    footers: HashMap<usize, (Stamp, Arc<Footer>)>,
    /// Oldest first, with their sizes.
    order: VecDeque<(usize, usize)>,
    pub(super) bytes: usize,
}

impl Kept {
    /// It takes at most an eighth of the loader's `memory`.
    pub(super) fn new(memory: Option<usize>) -> Self {
        Self {
            most_bytes: MOST_KEPT_BYTES.min(memory.unwrap_or(usize::MAX) / 8),
            ..Self::default()
        }
    }

    pub(super) fn get(&self, file: usize, stamp: &Stamp) -> Option<Arc<Footer>> {
        self.footers.get(&file).filter(|it| it.0 == *stamp).map(|it| Arc::clone(&it.1))
    }

    pub(super) fn insert(&mut self, file: usize, stamp: Stamp, footer: &Arc<Footer>) {
        let size = footer.memory_size();
        while self.bytes.saturating_add(size) > self.most_bytes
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
