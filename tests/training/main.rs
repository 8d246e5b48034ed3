//! The loader's order: every row once, equal steps, and resuming on any number of ranks.

#[path = "../common/mod.rs"]
mod common;
mod outputs;
mod states;

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use arrow_array::{Int64Array, RecordBatch, RecordBatchIterator, RecordBatchReader};
use arrow_device::loader::{Fragments, Loader, LoaderOptions, Output};
use arrow_device::{Error, Table};
use arrow_schema::{ArrowError, SchemaRef};
use proptest::prelude::*;

fn numbers(rows: Range<usize>) -> RecordBatch {
    let ids = Int64Array::from_iter_values(rows.map(|row| row as i64));
    RecordBatch::try_from_iter([("id", Arc::new(ids) as _)]).unwrap()
}

/// Fragments whose rows count up, which remember the rows that were read.
#[derive(Clone, Default)]
struct Numbers {
    counts: Vec<usize>,
    names: Vec<String>,
    read: Arc<Mutex<Vec<usize>>>,
    /// What a fragment does instead of giving its rows.
    faults: Arc<Mutex<Option<(usize, Fault)>>>,
}

#[derive(Clone, Copy, Debug)]
enum Fault {
    Fails,
    Panics,
    Shrinks,
    Grows,
}

impl Numbers {
    fn new(counts: &[usize]) -> Self {
        let names = (0..counts.len()).map(|index| format!("data/part-{index}")).collect();
        Self { counts: counts.to_vec(), names, ..Self::default() }
    }

    fn batches(&self) -> Vec<RecordBatch> {
        let next = |start: &mut usize, &count: &usize| {
            *start += count;
            Some(numbers(*start - count..*start))
        };
        [numbers(0..0)].into_iter().chain(self.counts.iter().scan(0, next)).collect()
    }
}

impl Fragments for Numbers {
    fn schema(&self) -> SchemaRef {
        numbers(0..0).schema()
    }

    fn row_counts(&self) -> Vec<usize> {
        self.counts.clone()
    }

    fn read(
        &self,
        fragment: usize,
        rows: Range<usize>,
        columns: &[String],
    ) -> Result<Box<dyn RecordBatchReader + Send>, ArrowError> {
        assert_eq!(columns, ["id"]);
        let (first, read) = (self.counts[..fragment].iter().sum::<usize>(), Arc::clone(&self.read));
        let fault = self.faults.lock().unwrap().filter(|it| it.0 == fragment).map(|it| it.1);
        let end = match fault {
            Some(Fault::Fails) => return Err(ArrowError::ParseError("torn page".into())),
            Some(Fault::Panics) => panic!("expected by this test"),
            Some(Fault::Shrinks) => first + rows.end - 1,
            Some(Fault::Grows) => first + rows.end + 1,
            None => first + rows.end,
        };
        let batches = (first + rows.start..end).step_by(7).map(move |start| {
            read.lock().unwrap().extend(start..end.min(start + 7));
            Ok(numbers(start..end.min(start + 7)))
        });
        Ok(Box::new(RecordBatchIterator::new(batches, self.schema())))
    }

    fn name(&self, fragment: usize) -> String {
        self.names[fragment].clone()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Table,
    Fragments,
    Stream,
}

const KINDS: [Kind; 3] = [Kind::Table, Kind::Fragments, Kind::Stream];

fn loader(kind: Kind, source: &Numbers, options: LoaderOptions) -> Result<Loader, Error> {
    let options = options.output(Output::column("id")).output(Output::row_index("row"));
    let (batches, schema) = (source.batches(), source.schema());
    match kind {
        Kind::Table => Loader::from_table(Table::from_batches(&batches)?, options),
        Kind::Fragments => Loader::from_fragments(source.clone(), options),
        Kind::Stream => {
            let open = move || {
                RecordBatchIterator::new(batches.clone().into_iter().map(Ok), schema.clone())
            };
            Loader::from_fn(move || Ok::<_, Error>(open()), options)
        }
    }
}

/// The ids of an epoch's first batches, up to an error.
fn take(loader: &mut Loader, epoch: u64, count: usize) -> (Vec<Vec<i64>>, Option<Error>) {
    let mut batches = Vec::new();
    for batch in loader.epoch(epoch).unwrap().take(count) {
        let Ok(batch) = batch else { return (batches, batch.err()) };
        let [ids, rows] = ["id", "row"].map(|name| batch[name].to_vec::<i64>().unwrap());
        assert_eq!(ids, rows);
        batches.push(ids);
    }
    (batches, None)
}

fn ids(loader: &mut Loader, epoch: u64) -> Vec<Vec<i64>> {
    let (batches, error) = take(loader, epoch, usize::MAX);
    assert!(error.is_none(), "{error:?}");
    batches
}

/// Each step's rows over all ranks.
fn steps(ranks: &[Vec<Vec<i64>>]) -> Vec<Vec<i64>> {
    let step = |step| ranks.iter().filter_map(|it| it.get(step)).flatten().copied().collect();
    (0..ranks.iter().map(Vec::len).max().unwrap()).map(step).collect()
}

fn counts() -> impl Strategy<Value = Vec<usize>> {
    prop::collection::vec(prop_oneof![0..4_usize, 0..40_usize], 0..14)
}

proptest! {
    #![proptest_config(common::config(700))]

    #[test]
    fn each_row_comes_once_and_a_state_resumes_into_the_rest(
        (kind, counts) in (prop::sample::select(&KINDS[..]), counts()),
        (world, runs, each, window, prefetch) in (1..5_usize, 0..4_usize, 1..5_usize, 0..40_usize, 0..3_usize),
        (shuffle, even, drop_last, stop) in (any::<bool>(), any::<bool>(), any::<bool>(), any::<prop::sample::Index>()),
    ) {
        let (source, rows) = (Numbers::new(&counts), counts.iter().sum::<usize>());
        let runs = if kind == Kind::Stream { 0 } else { runs };
        let size = each * runs.max(1);
        let open = |rank| {
            let options = LoaderOptions::new(size).shard(rank, world).rows(rows).window(window);
            let options = options.shuffle(shuffle).seed(5).even(even).drop_last(drop_last).prefetch(prefetch);
            loader(kind, &source, if runs > 0 { options.splits(runs * world) } else { options })
        };
        if even && !drop_last && rows % world != 0 && (rows < world || size == 1) {
            assert_error!(open(0), Error::InvalidArgument { reason, .. } if reason.contains("`even`"));
            return Ok(());
        }
        let ranks: Vec<_> = (0..world).map(|rank| ids(&mut open(rank).unwrap(), 3)).collect();
        let all = steps(&ranks).concat();
        let distinct: BTreeSet<_> = all.iter().copied().collect();
        prop_assert!(distinct.len() == all.len() && distinct.iter().all(|&id| id < rows as i64));
        let most_dropped = if drop_last { size * world - 1 } else { 0 };
        prop_assert!(rows - all.len() <= most_dropped);
        prop_assert!(shuffle || runs > 0 || ranks.iter().all(|it| it.concat().is_sorted()));

        let (fewest, mut states) = (ranks.iter().map(Vec::len).min().unwrap(), BTreeSet::new());
        let stop = stop.index(fewest + 1);
        for (rank, batches) in ranks.iter().enumerate() {
            let mut first = open(rank).unwrap();
            prop_assert_eq!(first.num_batches(), Some(batches.len()));
            prop_assert!(!even || batches.len() == fewest);
            let short = if drop_last { 0 } else { 1 + usize::from(even) };
            prop_assert!(batches.iter().rev().skip(short).all(|it| it.len() == size));
            prop_assert!(batches.iter().all(|it| (1..=size).contains(&it.len())));

            prop_assert_eq!(&take(&mut first, 3, stop).0, &batches[..stop]);
            states.insert(first.state());
            let mut resumed = open(rank).unwrap();
            let is_finished = stop > 0 && ranks.iter().all(|it| it.len() == stop);
            prop_assert_eq!(resumed.load_state(&first.state()).unwrap(), 3 + u64::from(is_finished));
            prop_assert_eq!(&ids(&mut resumed, 3), &batches[stop..]);
            prop_assert_eq!(first.load_state(&resumed.state()).unwrap(), 4);
        }
        prop_assert_eq!(states.len(), 1);
    }
}

proptest! {
    #![proptest_config(common::config(200))]

    #[test]
    fn a_step_holds_the_same_rows_at_any_world_size(
        (is_table, counts, each, window) in (any::<bool>(), counts(), 1..4_usize, 0..30_usize),
        (shuffle, even, drop_last, stop) in (any::<bool>(), any::<bool>(), any::<bool>(), any::<prop::sample::Index>()),
    ) {
        let (kind, source) = (if is_table { Kind::Table } else { Kind::Fragments }, Numbers::new(&counts));
        let open = |rank, world| {
            let options = LoaderOptions::new(6 * each / world).shard(rank, world).splits(6).window(window);
            loader(kind, &source, options.shuffle(shuffle).seed(9).even(even).drop_last(drop_last))
        };
        let mut alone = open(0, 1).unwrap();
        let expected = ids(&mut alone, 0);
        let stop = stop.index(expected.len() + 1);
        take(&mut alone, 0, stop);
        for world in [2, 3, 6].into_iter().filter(|&world| open(0, world).is_ok()) {
            let resume = |rank| {
                let mut own = open(rank, world).unwrap();
                own.load_state(&alone.state()).unwrap();
                ids(&mut own, 0)
            };
            prop_assert_eq!(&steps(&(0..world).map(resume).collect::<Vec<_>>()), &expected[stop..]);
        }
    }
}

#[test]
fn a_rank_reads_only_its_own_rows_and_a_resumed_one_only_from_its_window() {
    let options = LoaderOptions::new(10).shuffle(true).window(100).shard(2, 8).seed(1);
    let source = Numbers::new(&[250; 32]);
    let mut own = loader(Kind::Fragments, &source, options).unwrap();
    let read = || source.read.lock().unwrap().drain(..).collect::<BTreeSet<_>>();
    let rows = |batches: &[Vec<i64>]| batches.concat().iter().map(|&id| id as usize).collect();
    let all = ids(&mut own, 0);
    assert_eq!(source.read.lock().unwrap().len(), 1000);
    assert_eq!(read(), rows(&all));

    let mut state: serde_json::Value = serde_json::from_str(&own.state()).unwrap();
    (state["epoch"], state["step"]) = (0.into(), 73.into());
    own.load_state(&state.to_string()).unwrap();
    assert_eq!(ids(&mut own, 0), all[73..]);
    assert_eq!(read(), rows(&all[70..]));
}

#[test]
fn fragments_that_are_sorted_by_label_give_mixed_batches() {
    // Fragments that are smaller than a window, larger than one, and all of the data.
    for (count, fewest) in [(200, 8.0), (20, 5.0), (1, 3.9)] {
        let source = Numbers::new(&vec![20_000 / count; count]);
        let options =
            LoaderOptions::new(100).shuffle(true).window(if count == 200 { 2000 } else { 500 });
        let mut loader = loader(Kind::Fragments, &source, options.seed(2)).unwrap();
        let batches = ids(&mut loader, 0);
        let labels =
            |batch: &Vec<i64>| batch.iter().map(|id| id / 2000).collect::<BTreeSet<_>>().len();
        let mean = batches.iter().map(labels).sum::<usize>() as f64 / batches.len() as f64;
        assert!(mean >= fewest, "{count} fragments: {mean} of 10 labels in a batch");
        assert_ne!(ids(&mut loader, 1), batches);
    }
}

#[test]
fn the_order_of_a_billion_rows_needs_only_their_counts() {
    let source = Numbers::new(&[100_000; 10_000]);
    let options = LoaderOptions::new(32).shuffle(true).shard(1000, 1024).even(true);
    let mut loader =
        Loader::from_fragments(source.clone(), options.output(Output::row_index("row"))).unwrap();
    assert_eq!(loader.num_batches(), Some(30_518));
    assert_eq!(loader.epoch(0).unwrap().next().unwrap().unwrap()["row"].shape(), [32]);
    assert!(source.read.lock().unwrap().is_empty());
}

#[test]
fn a_failing_fragment_is_named_and_the_last_state_resumes_once_it_is_mended() {
    for fault in [Fault::Fails, Fault::Panics, Fault::Shrinks, Fault::Grows] {
        for (shuffle, prefetch) in [(false, 0), (false, 2), (true, 0), (true, 2)] {
            let source = Numbers::new(&[20; 30]);
            let options =
                LoaderOptions::new(8).window(32).shuffle(shuffle).seed(4).prefetch(prefetch);
            let mut loader = loader(Kind::Fragments, &source, options).unwrap();
            let expected = ids(&mut loader, 0);
            let broken = expected[60][0] as usize / 20;
            *source.faults.lock().unwrap() = Some((broken, fault));
            let (before, error) = take(&mut loader, 0, usize::MAX);
            assert!(!before.is_empty());
            assert_error!(error.map_or(Ok(()), Err), Error::Fragment { name, .. } if *name == source.names[broken]);

            *source.faults.lock().unwrap() = None;
            assert_eq!(loader.load_state(&loader.state()).unwrap(), 0);
            assert_eq!([before, ids(&mut loader, 0)].concat(), expected, "{fault:?}");
        }
    }
}

#[test]
fn a_stream_that_failed_resumes_without_losing_a_row() {
    for (shuffle, repeated) in [(false, 1), (true, 9)] {
        let options = LoaderOptions::new(4).window(16).shuffle(shuffle).seed(1);
        let options = options.output(Output::column("id")).output(Output::row_index("row"));
        let torn = [Ok(numbers(0..25)), Err(ArrowError::ParseError("torn page".into()))];
        let mut first = Loader::from_reader(
            RecordBatchIterator::new(torn, numbers(0..0).schema()),
            options.clone(),
        )
        .unwrap();
        let (before, error) = take(&mut first, 0, usize::MAX);
        assert_eq!((before.concat().len(), error.is_some()), (25, true));

        let whole = RecordBatchIterator::new([Ok(numbers(0..40))], numbers(0..0).schema());
        let mut second = Loader::from_reader(whole, options).unwrap();
        second.load_state(&first.state()).unwrap();
        let all = [before, ids(&mut second, 0)].concat().concat();
        assert_eq!((all.len(), BTreeSet::from_iter(all).len()), (40 + repeated, 40));
    }
}

#[test]
fn even_holds_a_stream_to_its_rows() {
    for (shuffle, stated) in [(false, 19), (false, 21), (true, 12), (true, 40)] {
        let ranks = [0, 1].map(|rank| {
            let options =
                LoaderOptions::new(3).shard(rank, 2).even(true).rows(stated).shuffle(shuffle);
            take(
                &mut loader(Kind::Stream, &Numbers::new(&[10, 10]), options).unwrap(),
                0,
                usize::MAX,
            )
        });
        assert_eq!(ranks[0].0.len(), ranks[1].0.len());
        assert!(ranks.iter().all(|it| it.1.as_ref().unwrap().to_string().contains("`rows` says")));
    }
}

#[test]
fn options_that_cannot_be_met_are_refused_when_the_loader_is_made() {
    let refusal =
        |kind, options| loader(kind, &Numbers::new(&[9]), options).unwrap_err().to_string();
    let options = LoaderOptions::new(4).shard(0, 2);
    for (splits, rule) in [(0, "multiple"), (3, "multiple"), (6, "divide"), (16, "divide")] {
        assert!(refusal(Kind::Table, options.clone().splits(splits)).contains(rule));
    }
    assert!(refusal(Kind::Stream, options.clone().splits(2)).contains("a stream cannot"));
    assert!(refusal(Kind::Stream, options.even(true)).contains("`rows`"));
    assert!(
        refusal(Kind::Fragments, LoaderOptions::new(1 << 40).splits(1 << 40)).contains("limit")
    );
}

#[test]
fn sixteen_fragments_are_read_at_once() {
    /// Each read waits until sixteen have begun.
    #[derive(Default)]
    struct Slow(Mutex<usize>, std::sync::Condvar);

    impl Fragments for Slow {
        fn schema(&self) -> SchemaRef {
            numbers(0..0).schema()
        }

        fn row_counts(&self) -> Vec<usize> {
            vec![10; 32]
        }

        fn read(
            &self,
            _: usize,
            rows: Range<usize>,
            _: &[String],
        ) -> Result<Box<dyn RecordBatchReader + Send>, ArrowError> {
            let mut begun = self.0.lock().unwrap();
            *begun += 1;
            self.1.notify_all();
            let waited =
                self.1.wait_timeout_while(begun, std::time::Duration::from_secs(60), |it| *it < 16);
            assert!(!waited.unwrap().1.timed_out());
            Ok(Box::new(RecordBatchIterator::new([Ok(numbers(rows))], self.schema())))
        }
    }

    for shuffle in [false, true] {
        let mut loader =
            Loader::from_fragments(Slow::default(), LoaderOptions::new(32).shuffle(shuffle))
                .unwrap();
        assert_eq!(loader.epoch(0).unwrap().map(Result::unwrap).count(), 10);
    }
}
