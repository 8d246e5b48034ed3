//! The record batches of an Arrow IPC file or stream, which `arrow-ipc` decodes and validates.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use arrow_array::{ArrayRef, RecordBatch};
use arrow_buffer::Buffer;
use arrow_ipc::reader::{read_dictionary, read_footer_length, read_record_batch};
use arrow_ipc::{MessageHeader, root_as_footer, root_as_message};
use arrow_schema::{DataType, Field, Fields, SchemaRef};

use super::handle::{Extent, Handle, damaged};
use super::ipc_body::{Message, has_slices, to_size};
use crate::array::names::NameIndex;
use crate::array::types::child_fields;
use crate::error::Result;
use crate::loader::source::fragments::Wanted;
use crate::memory::fork::Lock;

/// A record batch that is not compressed is read about this many bytes at a time.
const SLICE_BYTES: usize = 512 << 10;

type Dictionaries = Arc<HashMap<i64, ArrayRef>>;

pub(super) struct IpcFile {
    schema: SchemaRef,
    batches: Vec<BatchBlock>,
    /// Of about its longest batch: the rows, whether it is compressed, and the decoded bytes of each column.
    longest: (usize, bool, Vec<usize>),
    dictionaries: Vec<DictionaryBlock>,
    /// A count of `dictionaries` from the first on, and their decoded values.
    decoded: Lock<Option<(usize, Dictionaries)>>,
}

struct BatchBlock {
    rows: usize,
    /// How many of the file's dictionaries apply.
    dictionaries: usize,
    header: Range<u64>,
    /// In a store, where each column's lie.
    buffers: Vec<Vec<Range<u64>>>,
    /// A batch that has to be decoded whole is shared by the lanes that read it. The process id tells a
    /// forked child not to use the mutex, which one of the parent's threads may have held.
    decoded: Lock<Weak<(u32, Mutex<Option<RecordBatch>>)>>,
}

/// Some rows of a record batch.
pub(super) enum Read {
    Slices(Box<dyn Iterator<Item = Result<RecordBatch>> + Send>),
    /// They hold on to all of it.
    Whole(Box<dyn Iterator<Item = RecordBatch> + Send>),
}

struct DictionaryBlock {
    start: u64,
    len: usize,
    id: i64,
    is_delta: bool,
}

impl IpcFile {
    fn new(schema: Option<arrow_ipc::Schema<'_>>) -> Result<Self> {
        let schema = schema.ok_or_else(|| damaged("it has no schema"))?;
        if !schema.endianness().equals_to_target_endianness() {
            return Err(damaged("it has another machine's byte order"));
        }
        #[allow(
            deprecated,
            reason = "Arrow 58 and 59 have no other, and the caller catches its panic"
        )]
        let schema = Arc::new(arrow_ipc::convert::fb_to_schema(schema));
        Ok(Self {
            schema,
            batches: Vec::new(),
            longest: Default::default(),
            dictionaries: Vec::new(),
            decoded: Lock::default(),
        })
    }

    pub(super) fn read_file(file: &Handle, is_remote: bool) -> Result<Self> {
        let end = file.len().saturating_sub(10);
        let tail = file.read(end, 10)?.try_into().expect("it has ten bytes");
        let len = read_footer_length(tail).map_err(damaged)?;
        let footer = file.read(end.wrapping_sub(len as u64), len)?;
        let footer = root_as_footer(&footer).map_err(damaged)?;
        let mut index = Self::new(footer.schema())?;
        for block in [footer.dictionaries(), footer.recordBatches()].into_iter().flatten().flatten()
        {
            let message = Message::read(file, block.offset() as u64)?;
            index.add(file, &message.ok_or_else(|| damaged("a block is empty"))?, is_remote)?;
        }
        Ok(index)
    }

    pub(super) fn read_stream(file: &Handle, is_remote: bool) -> Result<Self> {
        let first = Message::read(file, 0).map_err(|_| damaged("it starts like neither"))?;
        let first = first.ok_or_else(|| damaged("it has no schema"))?;
        let (mut index, mut next) = (Self::new(first.header().header_as_schema())?, first.body.end);
        // The format lets a stream end without its marker.
        while next < file.len()
            && let Some(message) = Message::read(file, next)?
        {
            index.add(file, &message, is_remote)?;
            next = message.body.end;
        }
        Ok(index)
    }

    fn add(&mut self, file: &Handle, message: &Message, is_remote: bool) -> Result<()> {
        let (header, start) = (message.header(), message.start);
        if let Some(batch) = header.header_as_record_batch() {
            let (rows, dictionaries) = (to_size(batch.length())?, self.dictionaries.len());
            let buffers =
                if is_remote { message.buffers(file, self.fields())? } else { Vec::new() };
            if rows > self.longest.0.saturating_mul(2) {
                self.longest =
                    (rows, message.is_compressed(), message.decoded_sizes(file, self.fields())?);
            }
            let (header, decoded) = (start..message.body.start, Lock::default());
            self.batches.push(BatchBlock { rows, dictionaries, header, buffers, decoded });
        } else if let Some(values) = header.header_as_dictionary_batch() {
            let (len, id, is_delta) =
                (to_size(header.bodyLength())?, values.id(), values.isDelta());
            self.dictionaries.push(DictionaryBlock { start, len, id, is_delta });
        } else if header.header_type() != MessageHeader::NONE {
            return Err(damaged(format!("it has a {:?} among its batches", header.header_type())));
        }
        Ok(())
    }

    pub(super) fn fields(&self) -> &Fields {
        self.schema.fields()
    }

    pub(super) fn row_counts(&self) -> Vec<usize> {
        self.batches.iter().map(|batch| batch.rows).collect()
    }

    pub(super) fn memory_size(&self) -> usize {
        let dictionaries = self.dictionaries.iter().map(|block| block.len);
        let buffers = self.batches.iter().flat_map(|it| &it.buffers).map(|it| size_of_val(&it[..]));
        dictionaries.chain(buffers).fold(size_of_val(&self.batches[..]), usize::saturating_add)
    }

    /// The rising positions of the columns of `paths`. One that is missing is reported by whatever wants it.
    fn columns(&self, paths: &[String]) -> Vec<usize> {
        let index = NameIndex::default();
        let found = paths.iter().flat_map(|path| index.path(self.fields(), path));
        BTreeSet::from_iter(found.map(|positions| positions[0])).into_iter().collect()
    }

    /// About the bytes of a row of these columns, and those that a reader holds.
    pub(super) fn sizes(&self, paths: Option<&[String]>) -> (usize, usize) {
        let (rows, is_compressed, sizes) = &self.longest;
        let columns = paths.map_or_else(|| Vec::from_iter(0..sizes.len()), |it| self.columns(it));
        let bytes = columns
            .iter()
            .filter_map(|&it| sizes.get(it))
            .fold(0, |all, &it| it.saturating_add(all));
        let is_whole =
            *is_compressed || columns.iter().any(|&it| !has_slices(self.fields()[it].data_type()));
        (
            bytes.div_ceil(*rows.max(&1)),
            if is_whole { bytes } else { bytes.min(SLICE_BYTES) }.saturating_mul(2),
        )
    }

    pub(super) fn extents(&self, index: usize, paths: &[String]) -> Vec<Extent> {
        let BatchBlock { header, buffers, .. } = &self.batches[index];
        let ranges = self.columns(paths).into_iter().flat_map(|it| &buffers[it]).chain([header]);
        ranges.map(|bytes| Extent { bytes: bytes.clone(), pages: Vec::new() }).collect()
    }

    /// The values of the `columns`' dictionaries after the file's first `count` blocks of them.
    fn dictionaries(&self, file: &Handle, count: usize, columns: &[usize]) -> Result<Dictionaries> {
        /// Also tells whether one dictionary lies inside another.
        fn list_ids(field: &Field, ids: &mut HashSet<i64>, is_inside: bool) -> bool {
            #[allow(deprecated, reason = "arrow-ipc finds a dictionary by it")]
            ids.extend(field.dict_id());
            let (data_type, is_one) = match field.data_type() {
                DataType::Dictionary(_, values) => (&**values, true),
                other => (other, false),
            };
            let children = child_fields(data_type).into_iter();
            children
                .fold(is_one && is_inside, |any, it| list_ids(it, ids, is_one || is_inside) | any)
        }
        if let Some((_, known)) = self.decoded.with(|it| it.clone()).filter(|it| it.0 == count) {
            return Ok(known);
        }
        let (mut ids, mut blocks, mut values) = (HashSet::new(), Vec::new(), HashMap::new());
        let is_nested = columns
            .iter()
            .fold(false, |any, &it| list_ids(&self.fields()[it], &mut ids, false) | any);
        // What a later block replaces is not read, unless an outer dictionary may refer to it.
        for block in self.dictionaries[..count].iter().rev() {
            blocks.extend(ids.contains(&block.id).then_some(block));
            if !block.is_delta && !is_nested {
                ids.remove(&block.id);
            }
        }
        for block in blocks.into_iter().rev() {
            let message = Message::read_again(file, block.start)?;
            let (header, body) = (message.header(), file.read(message.body.start, block.len)?);
            let batch =
                header.header_as_dictionary_batch().ok_or_else(|| damaged("it has changed"))?;
            let body = Buffer::from_vec(body);
            read_dictionary(&body, batch, &self.schema, &mut values, &header.version())
                .map_err(damaged)?;
        }
        let values = Arc::new(values);
        self.decoded.with(|decoded| decoded.replace((count, Arc::clone(&values))));
        Ok(values)
    }

    pub(super) fn record_batch(
        &self,
        file: Arc<Handle>,
        index: usize,
        Wanted { rows, paths, .. }: &Wanted<'_>,
    ) -> Result<Read> {
        let (block, schema) = (&self.batches[index], Arc::clone(&self.schema));
        let columns = self.columns(paths);
        let dictionaries = self.dictionaries(&file, block.dictionaries, &columns)?;
        let message = Message::read_again(&file, block.header.start)?;
        let is_sliced = !message.is_compressed()
            && columns.iter().all(|&column| has_slices(self.fields()[column].data_type()));
        let bytes = message.size_of(&file, self.fields(), &columns)?;
        let decode = move |rows: Option<Range<usize>>| {
            let (header, body) = message.select(&file, schema.fields(), &columns, rows)?;
            let header = root_as_message(&header).map_err(damaged)?;
            let batch = header.header_as_record_batch().ok_or_else(|| damaged("it has changed"))?;
            let (schema, version) = (Arc::clone(&schema), header.version());
            read_record_batch(&body, batch, schema, &dictionaries, Some(&columns), &version)
                .map_err(damaged)
        };
        if is_sliced {
            let (step, end) = (block.rows.div_ceil(bytes.div_ceil(SLICE_BYTES).max(1)), rows.end);
            let slices =
                rows.clone().step_by(step).map(move |it| decode(Some(it..end.min(it + step))));
            return Ok(Read::Slices(Box::new(slices)));
        }
        let shared = block.decoded.with(|known| {
            // In a forked child, it may be locked by a thread that the child lacks.
            let own = known.upgrade().filter(|shared| shared.0 == std::process::id());
            let shared = own.unwrap_or_else(|| Arc::new((std::process::id(), Mutex::new(None))));
            *known = Arc::downgrade(&shared);
            shared
        });
        let own = match &mut *shared.1.lock().unwrap_or_else(PoisonError::into_inner) {
            Some(whole) => whole.slice(rows.start, rows.len()),
            slot => slot.insert(decode(None)?).slice(rows.start, rows.len()),
        };
        // The iterator keeps the batch findable for as long as its lane reads it.
        Ok(Read::Whole(Box::new(
            [own].into_iter().inspect(move |_| _ = Arc::strong_count(&shared)),
        )))
    }
}
