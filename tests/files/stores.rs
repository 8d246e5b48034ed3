//! A store that counts what it is asked for, and fails on request.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use arrow_array::{ArrayRef, FixedSizeBinaryArray, RecordBatch};
use arrow_device::bytes::Bytes;
use arrow_device::loader::{Loader, LoaderOptions, Output, Store};
use arrow_device::{DType, Error};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};

use super::common::says;
use super::filters::keeping;
use super::{Format, batch, formats, numbers, write};

#[derive(Clone, Copy, Debug)]
enum Fault {
    Fails,
    Short,
    Panics,
}

#[derive(Default)]
struct State {
    /// Each with its version.
    files: BTreeMap<String, (Bytes, usize)>,
    reads: Vec<(String, Range<u64>)>,
    /// The number of the read that goes wrong, from 1.
    fault: Option<(usize, Fault)>,
    /// Reads wait until this many are under way.
    gate: usize,
    waiting: usize,
    most_waiting: usize,
}

#[derive(Clone, Default)]
struct Memory(Arc<(Mutex<State>, Condvar)>);

impl Memory {
    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.0.0.lock().unwrap()
    }

    fn put(&self, path: &str, bytes: impl Into<Bytes>) {
        static VERSION: AtomicUsize = AtomicUsize::new(0);
        self.state().files.insert(path.into(), (bytes.into(), VERSION.fetch_add(1, SeqCst)));
    }

    /// The bytes that were read since the last call.
    fn take_bytes(&self) -> usize {
        self.state().reads.drain(..).map(|(_, it)| (it.end - it.start) as usize).sum()
    }

    fn size(&self) -> usize {
        self.state().files.values().map(|it| it.0.len()).sum()
    }

    fn loader(&self, options: LoaderOptions) -> Result<Loader, Error> {
        Loader::from_store(self.clone(), ["data"], options.output(Output::column("id")))
    }
}

impl Store for Memory {
    fn list(&self, path: &str) -> Result<Vec<String>, Error> {
        Ok(self
            .state()
            .files
            .keys()
            .filter(|it| Path::new(it).starts_with(path))
            .cloned()
            .collect())
    }

    fn head(&self, file: &str) -> Result<(u64, String), Error> {
        let (bytes, version) = self.state().files[file].clone();
        Ok((bytes.len() as u64, version.to_string()))
    }

    fn read(&self, file: &str, version: &str, bytes: Range<u64>) -> Result<Bytes, Error> {
        let mut state = self.state();
        state.reads.push((file.into(), bytes.clone()));
        let fault = state.fault.filter(|it| it.0 == state.reads.len()).map(|it| it.1);
        state.waiting += 1;
        state.most_waiting = state.most_waiting.max(state.waiting);
        self.0.1.notify_all();
        let is_shut = |state: &mut State| state.most_waiting < state.gate;
        state = self.0.1.wait_timeout_while(state, Duration::from_secs(60), is_shut).unwrap().0;
        state.waiting -= 1;
        let (all, own) = state.files[file].clone();
        drop(state);
        match fault {
            _ if own.to_string() != version => Err(Error::External("it was replaced".into())),
            Some(Fault::Fails) => Err(Error::External("the network is down".into())),
            Some(Fault::Short) => Ok(all.slice(bytes.start as usize..bytes.end as usize - 1)),
            Some(Fault::Panics) => panic!("the network is on fire"),
            None => Ok(all.slice(bytes.start as usize..bytes.end as usize)),
        }
    }
}

/// Counted rows, with `width` random bytes in each of the columns `x` and `unread`.
fn rows(ids: Range<i32>, width: usize) -> RecordBatch {
    let mut rng = fastrand::Rng::with_seed(ids.start as u64);
    let mut noise = || -> ArrayRef {
        let mut bytes = vec![0; ids.len() * width];
        rng.fill(&mut bytes);
        Arc::new(FixedSizeBinaryArray::new(width as i32, bytes.into(), None))
    };
    batch([("id", numbers(ids.clone()).column(0).clone()), ("x", noise()), ("unread", noise())])
}

fn encode(format: Format, groups: &[RecordBatch]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    std::fs::read(write(folder.path().join("file"), format, groups)).unwrap()
}

/// Files of `groups` row groups each, in the folders `part=0` and `part=1` in turn.
fn store(format: Format, [files, groups, len]: [i32; 3], width: usize) -> Memory {
    let store = Memory::default();
    for file in 0..files {
        let group = |it: i32| rows(it * len..(it + 1) * len, width);
        let groups = Vec::from_iter((file * groups..(file + 1) * groups).map(group));
        store.put(&format!("data/part={}/{file:03}.parquet", file % 2), encode(format, &groups));
    }
    store
}

fn ids(loader: &mut Loader) -> Vec<i32> {
    loader.epoch(0).unwrap().flat_map(|batch| batch.unwrap()["id"].to_vec().unwrap()).collect()
}

const PLAIN: Format = Format::Parquet(Compression::UNCOMPRESSED, WriterVersion::PARQUET_1_0, false);

#[test]
fn every_format_gives_what_its_local_file_does() {
    for (format, prefetch) in formats().into_iter().zip([0, 2].into_iter().cycle()) {
        let (store, folder) = (store(format, [3, 2, 150], 8), tempfile::tempdir().unwrap());
        for (number, (bytes, _)) in store.state().files.values().enumerate() {
            std::fs::write(folder.path().join(number.to_string()), bytes).unwrap();
        }
        for (shuffle, rank) in [(false, 1), (true, 0), (true, 2)] {
            let options = LoaderOptions::new(16)
                .window(40)
                .shuffle(shuffle)
                .shard(rank, 3)
                .prefetch(prefetch);
            let options = options.output(Output::column("x").stored(DType::U8));
            let all = |mut loader: Loader| -> Vec<Vec<u8>> {
                loader.epoch(0).unwrap().map(|it| it.unwrap()["x"].to_vec().unwrap()).collect()
            };
            let local = all(Loader::from_files([folder.path()], options.clone()).unwrap());
            assert_eq!(
                (local.len(), all(store.loader(options).unwrap())),
                (19, local),
                "{format:?}"
            );
        }
    }
}

#[test]
fn a_url_is_read_from_a_store() {
    let (url, store) = ("memory://data/0.parquet", Memory::default());
    store.put(url, encode(PLAIN, &[numbers(0..2)]));
    says(Loader::from_files([url], LoaderOptions::new(2)), "read it with `Loader::from_store`");
    assert_eq!(ids(&mut Loader::from_store(store, [url], LoaderOptions::new(2)).unwrap()), [0, 1]);
}

#[test]
fn a_rank_fetches_only_its_own_rows_of_the_chosen_columns() {
    for (format, shape) in
        [(PLAIN, [16, 8, 64]), (PLAIN, [128, 1, 64]), (Format::File(None), [16, 8, 64])]
    {
        let store = store(format, shape, 2000);
        for (shuffle, rank) in [(false, 3), (true, 5)] {
            let options = LoaderOptions::new(32)
                .shuffle(shuffle)
                .shard(rank, 8)
                .output(Output::column("x").stored(DType::U8));
            assert_eq!(ids(&mut store.loader(options.clone()).unwrap()).len(), 1024);
            assert!(store.take_bytes() < store.size() / 2 / 5, "{format:?}");
            assert_eq!(
                ids(&mut store.loader(keeping(options, "part", |it| it == 1)).unwrap()).len(),
                512
            );
            assert!(store.state().reads.iter().all(|(file, _)| file.contains("part=1")));
            assert!(store.take_bytes() < store.size() / 4 / 5, "{format:?}");
        }
    }
}

#[test]
fn sixteen_reads_are_under_way_at_once() {
    let store = store(PLAIN, [32, 1, 10], 8);
    for shuffle in [false, true] {
        let mut loader = store.loader(LoaderOptions::new(10).window(10).shuffle(shuffle)).unwrap();
        let mut state = store.state();
        (state.gate, state.most_waiting) = (16, 0);
        drop(state);
        assert_eq!(ids(&mut loader).len(), 320);
        assert_eq!(store.state().most_waiting, 16);
    }
}

#[test]
fn reading_ahead_is_bounded_and_fetches_nothing_twice() {
    for is_indexed in [false, true] {
        // One row group of 40 MiB in pages of 100 KiB, under eight names.
        let properties = WriterProperties::builder()
            .set_dictionary_enabled(false)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_offset_index_disabled(!is_indexed)
            .set_write_batch_size(25)
            .set_data_page_row_count_limit(25);
        let rows = rows(0..10_000, 4096).project(&[0, 1]).unwrap();
        let mut writer =
            ArrowWriter::try_new(Vec::new(), rows.schema(), Some(properties.build())).unwrap();
        writer.write(&rows).unwrap();
        let (store, file) = (Memory::default(), Bytes::from(writer.into_inner().unwrap()));
        (0..8).for_each(|it| store.put(&format!("data/{it}.parquet"), file.clone()));

        let options =
            LoaderOptions::new(500).window(500).output(Output::column("x").stored(DType::U8));
        let mut loader = store.loader(options.clone()).unwrap();
        assert!(store.state().reads.iter().all(|(_, it)| it.end - it.start <= 64 << 10));
        let mut fetched = 0;
        store.take_bytes();
        for (step, batch) in loader.epoch(0).unwrap().enumerate() {
            fetched += store.take_bytes();
            // Five windows may be on their way to this thread, and a block of each column is open.
            assert!(batch.is_ok() && fetched <= (step + 6) * 500 * 4100 + (130 << 20), "{step}");
        }
        assert!(fetched + store.take_bytes() <= store.size());

        // An index lets a rank start in the middle of a column.
        assert_eq!(ids(&mut store.loader(options.shard(7, 64)).unwrap()).len(), 1250);
        assert_eq!(store.take_bytes() < file.len() / 4, is_indexed);
    }
}

/// The ids of a shuffled epoch that `spoil` makes fail once, and that error's text.
fn resumed(store: &Memory, spoil: impl FnOnce()) -> (Vec<i32>, String) {
    let mut loader = store.loader(LoaderOptions::new(10).window(10).shuffle(true).seed(1)).unwrap();
    store.take_bytes();
    spoil();
    let (mut found, mut message) = (Vec::new(), String::new());
    for batch in loader.epoch(0).unwrap() {
        match batch {
            Ok(batch) => found.extend(batch["id"].to_vec::<i32>().unwrap()),
            Err(error) => message = error.to_string(),
        }
    }
    store.state().fault = None;
    loader.load_state(&loader.state()).unwrap();
    found.extend(ids(&mut loader));
    (found, message)
}

#[test]
fn a_failure_names_its_file_and_loses_no_row() {
    let store = store(PLAIN, [20, 1, 25], 8);
    let expected =
        ids(&mut store.loader(LoaderOptions::new(10).window(10).shuffle(true).seed(1)).unwrap());
    let faults =
        [(Fault::Fails, "is down"), (Fault::Short, "the store gave"), (Fault::Panics, "on fire")];
    for (read, (fault, text)) in (1..=20).zip(faults.into_iter().cycle()) {
        let (found, message) = resumed(&store, || store.state().fault = Some((read, fault)));
        assert_eq!(found, expected);
        assert!(
            message.contains(".parquet")
                && message.contains(text)
                && !message.contains("not a whole"),
            "{message}"
        );
    }
    let name = "data/part=1/007.parquet";
    let same = store.state().files[name].0.clone();
    let (found, message) = resumed(&store, || store.put(name, same));
    assert!(
        found == expected && message.contains(name) && message.contains("replaced"),
        "{message}"
    );
}
