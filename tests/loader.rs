//! The loader: every row once, in repeatable batches, from any chunking.

mod common;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc;
use std::time::Duration;

use arrow_array::types::Int32Type;
use arrow_array::{
    ArrayRef, Int32Array, ListArray, RecordBatch, RecordBatchIterator, RecordBatchReader,
    StringArray,
};
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{DType, Error, PadOptions, Pool, Table, Tensor};
use arrow_schema::ArrowError;
use common::{Counter, arange, batch, floats};
use proptest::prelude::*;

/// Row `i` has the id `i` and the point `[2i, 2i + 1]`.
fn points(rows: usize, chunk: usize) -> Vec<RecordBatch> {
    let whole = batch([
        arange(&[rows]).into_arrow("id").unwrap(),
        arange(&[rows, 2]).into_arrow("point").unwrap(),
    ]);
    (0..rows.max(1))
        .step_by(chunk)
        .flat_map(|start| [whole.slice(start, chunk.min(rows - start)), whole.slice(0, 0)])
        .collect()
}

fn reader(batches: Vec<RecordBatch>) -> impl RecordBatchReader + Send {
    let schema = batches[0].schema();
    RecordBatchIterator::new(batches.into_iter().map(Ok), schema)
}

fn loader(
    batches: Vec<RecordBatch>,
    stream: bool,
    options: LoaderOptions,
) -> Result<Loader, Error> {
    match stream {
        true => Loader::from_fn(move || Ok::<_, Error>(reader(batches.clone())), options),
        false => Loader::from_table(Table::from_batches(&batches)?, options),
    }
}

/// Each batch's ids, once its points have been checked against them.
fn ids(loader: &mut Loader, epoch: u64) -> Vec<Vec<i32>> {
    let batches: Vec<_> = loader.epoch(epoch).unwrap().map(Result::unwrap).collect();
    let check = |batch: &HashMap<String, Tensor>| {
        let ids = batch["id"].to_vec::<i32>().unwrap();
        assert_eq!(
            batch["point"].to_vec::<i32>().unwrap(),
            ids.iter().flat_map(|id| [2 * id, 2 * id + 1]).collect::<Vec<_>>()
        );
        ids
    };
    batches.iter().map(check).collect()
}

proptest! {
    #![proptest_config(common::config(300))]

    #[test]
    fn each_row_goes_to_exactly_one_worker_whatever_the_chunks(
        (rows, chunk, batch_size, world, window, prefetch) in (0..120_usize, 1..50_usize, 1..20_usize, 1..4_usize, 0..60_usize, 0..3_usize),
        (stream, shuffle) in any::<(bool, bool)>(),
    ) {
        let mut all = Vec::new();
        for rank in 0..world {
            let options = LoaderOptions::new(batch_size).shuffle(shuffle).seed(3).window(window).shard(rank, world).prefetch(prefetch).rows(rows);
            let mut own = loader(points(rows, chunk), stream, options.clone()).unwrap();
            let batches = ids(&mut own, 0);
            prop_assert_eq!(own.num_batches(), Some(batches.len()));
            prop_assert!(batches.iter().rev().skip(1).all(|batch| batch.len() == batch_size) && batches.iter().all(|batch| !batch.is_empty()));
            prop_assert!(shuffle || batches.concat().is_sorted());
            prop_assert_eq!(&ids(&mut loader(points(rows, 1000), stream, options.clone()).unwrap(), 0), &batches);

            let mut full_only = loader(points(rows, chunk), stream, options.drop_last(true)).unwrap();
            let full: Vec<_> = batches.iter().filter(|batch| batch.len() == batch_size).cloned().collect();
            prop_assert_eq!((full_only.num_batches(), ids(&mut full_only, 0)), (Some(full.len()), full));
            all.extend(batches.concat());
        }
        all.sort_unstable();
        prop_assert!(all.into_iter().eq(0..rows as i32));
    }
}

#[test]
fn shuffles_repeat_by_seed_differ_by_epoch_and_keep_to_their_window() {
    for stream in [false, true] {
        let seeded = |seed| {
            loader(
                points(1000, 70),
                stream,
                LoaderOptions::new(10).shuffle(true).seed(seed).window(100),
            )
            .unwrap()
        };
        let first = ids(&mut seeded(1), 0);
        assert_eq!(ids(&mut seeded(1), 0), first);
        assert!(
            [(1, 1), (2, 0), (0, 1)]
                .iter()
                .all(|&(seed, epoch)| ids(&mut seeded(seed), epoch) != first)
        );
        let stays_near =
            first.concat().iter().enumerate().all(|(place, &id)| place / 100 == id as usize / 100);
        assert_eq!(stays_near, stream);
    }
}

#[test]
fn batches_are_views_inside_a_chunk_and_pooled_across_one() {
    for stream in [false, true] {
        let (chunks, pool) = (points(12, 6), Arc::new(Pool::new(1 << 20)));
        let base = chunks[0].column(0).to_data().buffers()[0].as_ptr();
        let options = LoaderOptions::new(4).output(Output::column("id")).allocator(pool.clone());
        let batches: Vec<_> = loader(chunks, stream, options)
            .unwrap()
            .epoch(0)
            .unwrap()
            .map(Result::unwrap)
            .collect();
        let is_view =
            |index: usize| batches[index]["id"].host_ptr() == Some(base.wrapping_add(index * 16));
        assert_eq!(([0, 1, 2].map(is_view), pool.stats().misses), ([true, false, true], 1));
    }
    let pool = Arc::new(Pool::new(1 << 20));
    let options =
        LoaderOptions::new(10).shuffle(true).output(Output::column("id")).allocator(pool.clone());
    let mut epoch = loader(points(1000, 1000), false, options).unwrap().epoch(0).unwrap();
    let kept = epoch.next().unwrap().unwrap();
    let before = floats(&kept["id"]);
    assert_eq!((epoch.count(), floats(&kept["id"])), (99, before));
    assert!(pool.stats().misses <= 5);
}

fn lists(rows: impl IntoIterator<Item = usize>) -> ArrayRef {
    Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
        rows.into_iter().map(|len| Some(vec![Some(len as i32); len])),
    ))
}

#[test]
fn outputs_are_cast_filled_padded_and_joined() {
    let maybe: ArrayRef = Arc::new(Int32Array::from_iter((0..6).map(|id| (id != 4).then_some(id))));
    let columns =
        [("id", arange(&[6]).into_arrow("").unwrap().1), ("maybe", maybe), ("tokens", lists(0..6))];
    let options = LoaderOptions::new(4)
        .shuffle(true)
        .output(Output::column("id").named("y").dtype(DType::I64))
        .output(Output::matrix("x", ["maybe", "id"]).dtype(DType::F32).fill(-1))
        .output(Output::matrix("wide", ["id", "id", "maybe", "id"]).fill(4))
        .output(Output::padded("tokens", PadOptions::new().length(5)).fill(9));
    let whole = RecordBatch::try_from_iter(columns).unwrap();
    for batch in loader(vec![whole.slice(0, 1), whole.slice(1, 5)], true, options)
        .unwrap()
        .epoch(0)
        .unwrap()
        .map(Result::unwrap)
    {
        assert_eq!((batch.len(), batch["x"].dtype()), (5, DType::F32));
        for (row, &id) in batch["y"].as_slice::<i64>().unwrap().iter().enumerate() {
            let (id, of) = (id as f64, |name: &str| floats(&batch[name].select(0, row).unwrap()));
            assert_eq!(of("x"), [if id == 4.0 { -1.0 } else { id }, id]);
            assert_eq!(of("wide"), [id; 4]);
            assert_eq!(
                of("tokens"),
                (0..5)
                    .map(|place| if f64::from(place) < id { id } else { 9.0 })
                    .collect::<Vec<_>>()
            );
            assert_eq!(of("tokens_mask").iter().sum::<f64>(), id);
        }
    }
}

#[test]
fn unsuitable_columns_and_options_are_reported_before_the_first_batch() {
    let names: ArrayRef = Arc::new(StringArray::from(vec!["a"; 3]));
    let table =
        vec![RecordBatch::try_from_iter([("name", names), ("tokens", lists([1, 1, 2]))]).unwrap()];
    let start = |stream, options| loader(table.clone(), stream, options)?.epoch(0);
    let only = |output| LoaderOptions::new(1).output(output);
    for stream in [false, true] {
        assert_error!(start(stream, LoaderOptions::new(1)), Error::UnsupportedType { column, .. } if column == "name");
        assert_error!(start(stream, only(Output::column("label"))), Error::UnknownColumn { .. });
        assert_error!(start(stream, only(Output::column("tokens").fill(0.5))), Error::Fill { .. });
        let padded = only(Output::padded("tokens", PadOptions::new()));
        assert_error!(
            start(stream, padded.clone().output(Output::column("tokens").named("tokens_mask"))),
            Error::InvalidArgument { .. }
        );
        assert_error!(start(stream, padded.shard(2, 2)), Error::InvalidArgument { .. });
        let first = start(stream, only(Output::column("tokens")))
            .and_then(|mut epoch| epoch.next().unwrap());
        assert_error!(first, Error::Ragged { row: 2, .. });
    }
    assert_error!(
        loader(points(1, 1), false, LoaderOptions::new(0)),
        Error::InvalidArgument { .. }
    );
    let returned =
        Loader::from_reader(reader(table), LoaderOptions::new(1)).unwrap_err().into_inner();
    assert_eq!(returned.count(), 1);
}

#[test]
fn a_later_chunk_cannot_change_the_shape_and_errors_name_the_sources_row() {
    let chunks = [2, 2, 3].map(|len| RecordBatch::try_from_iter([("x", lists([len; 2]))]).unwrap());
    let mut epoch = loader(chunks.to_vec(), true, LoaderOptions::new(2)).unwrap().epoch(0).unwrap();
    assert_eq!(epoch.by_ref().take(2).filter(Result::is_ok).count(), 2);
    assert_error!(epoch.next().unwrap(), Error::Ragged { row: 4, .. });
    assert!(epoch.next().is_none());
}

#[test]
fn a_sources_error_or_panic_comes_after_its_good_rows() {
    for (shuffle, prefetch) in [(false, 0), (false, 2), (true, 2)] {
        let good = points(10, 4);
        let (schema, failure) = (good[0].schema(), Err(ArrowError::ParseError("torn page".into())));
        let source = RecordBatchIterator::new(
            good.clone().into_iter().map(Ok).chain([failure]).chain(good.into_iter().map(Ok)),
            schema,
        );
        let mut loader =
            Loader::from_reader(source, LoaderOptions::new(3).shuffle(shuffle).prefetch(prefetch))
                .unwrap();
        let outcomes: Vec<_> = loader
            .epoch(0)
            .unwrap()
            .map(|batch| batch.map(|batch| batch["id"].len()).map_err(|error| error.to_string()))
            .collect();
        assert_eq!(outcomes, [Ok(3), Ok(3), Ok(3), Ok(1), Err("Parser error: torn page".into())]);
        assert_error!(loader.epoch(1), Error::InvalidArgument { .. });
    }
    let good = points(2, 2).remove(0);
    let source = RecordBatchIterator::new(
        [Ok(good.clone())]
            .into_iter()
            .chain(std::iter::from_fn(|| panic!("expected by this test"))),
        good.schema(),
    );
    let outcomes: Vec<_> = Loader::from_reader(source, LoaderOptions::new(2))
        .unwrap()
        .epoch(0)
        .unwrap()
        .map(|batch| batch.is_ok())
        .collect();
    assert_eq!(outcomes, [true, false]);
}

#[test]
fn prefetching_is_bounded_and_an_early_drop_stops_the_thread() {
    // A window that never fills checks that the thread also stops between reads.
    for endless in [false, true] {
        let options = LoaderOptions::new(5).shuffle(endless).window(usize::MAX);
        let (chunk, reads, (alive, ended)) =
            (points(5, 5).remove(0), Counter::default(), mpsc::channel::<()>());
        let (schema, counter) = (chunk.schema(), reads.clone());
        let source = std::iter::repeat_with(move || {
            let _dropped_with_the_source = &alive;
            counter.bump();
            Ok(chunk.clone())
        });
        let mut epoch = Loader::from_reader(RecordBatchIterator::new(source, schema), options)
            .unwrap()
            .epoch(0)
            .unwrap();
        if !endless {
            epoch.next().unwrap().unwrap();
        }
        while reads.get() < 3 {
            std::thread::yield_now();
        }
        drop(epoch);
        assert_eq!(
            ended.recv_timeout(Duration::from_secs(60)),
            Err(mpsc::RecvTimeoutError::Disconnected)
        );
        assert!(endless || reads.get() == 3);
    }
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn an_epoch_over_the_digits_has_each_row_once_with_its_label() {
    common::check_digits_epochs(arrow_device::Device::Cpu);
}
