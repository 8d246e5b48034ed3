//! Arrow columns beside the tensors, and batches that can be written.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow_array::cast::AsArray;
use arrow_array::types::{Int8Type, Int32Type};
use arrow_array::*;
use arrow_buffer::OffsetBuffer;
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{Allocator, Block, DType, Error, Request, Table, Tensor, VecAllocator};
use arrow_schema::{Field, Schema};

use crate::common::arrays::{every_type, gold_batches};
use crate::{assert_error, numbers};

fn stream(batches: Vec<RecordBatch>, options: LoaderOptions) -> Loader {
    let schema = batches[0].schema();
    Loader::from_reader(RecordBatchIterator::new(batches.into_iter().map(Ok), schema), options)
        .unwrap()
}

/// Every row of every column comes out as it went in, from chunks and in any order.
fn check_carried(whole: &RecordBatch) {
    let (schema, rows) = (whole.schema(), whole.num_rows());
    let names: Vec<_> = (0..whole.num_columns()).map(|index| index.to_string()).collect();
    let renamed =
        schema.fields().iter().zip(&names).map(|(it, name)| it.as_ref().clone().with_name(name));
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    let schema = Arc::new(Schema::new(renamed.collect::<Vec<_>>()));
    let whole =
        RecordBatch::try_new_with_options(schema, whole.columns().to_vec(), &options).unwrap();
    for (shuffle, writable) in [(false, false), (false, true), (true, false)] {
        let chunks = [0..rows / 3, rows / 3..rows].map(|it| whole.slice(it.start, it.len()));
        let options = LoaderOptions::new(4)
            .shuffle(shuffle)
            .writable(writable)
            .output(Output::row_index("row"));
        let options = names.iter().map(Output::arrow).fold(options, LoaderOptions::output);
        let mut seen = 0;
        for batch in stream(chunks.to_vec(), options).epoch(0).unwrap().with_arrow() {
            let (tensors, columns) = batch.unwrap();
            for (place, &row) in tensors["row"].as_slice::<i64>().unwrap().iter().enumerate() {
                for (found, expected) in columns.columns().iter().zip(whole.columns()) {
                    assert_eq!(&found.slice(place, 1), &expected.slice(row as usize, 1));
                }
                seen += 1;
            }
        }
        assert_eq!(seen, rows);
    }
}

#[test]
fn a_column_of_any_type_is_carried() {
    check_carried(&every_type());
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn arrows_own_integration_files_are_carried() {
    gold_batches().iter().for_each(check_carried);
}

/// The chunks as one batch.
fn joined(chunks: impl IntoIterator<Item = ArrayRef>) -> Result<ArrayRef, Error> {
    let batches = chunks.into_iter().map(|it| RecordBatch::try_from_iter([("x", it)]).unwrap());
    let options = LoaderOptions::new(1000).output(Output::arrow("x"));
    let batches: Vec<_> =
        stream(batches.collect(), options).epoch(0)?.with_arrow().collect::<Result<_, _>>()?;
    Ok(batches[0].1["x"].clone())
}

#[test]
fn kinds_of_string_binary_and_list_become_the_first_ones() {
    let texts = vec![Some("a text of more than twelve bytes"), None, Some("")];
    let blobs: Vec<_> = texts.iter().map(|text| text.map(str::as_bytes)).collect();
    let rows = || [Some(vec![Some(1), None]), None, Some(vec![Some(3), Some(4)])];
    let families: [Vec<ArrayRef>; 3] = [
        vec![
            Arc::new(StringArray::from(texts.clone())),
            Arc::new(LargeStringArray::from(texts.clone())),
            Arc::new(StringViewArray::from(texts)),
        ],
        vec![
            Arc::new(BinaryArray::from(blobs.clone())),
            Arc::new(LargeBinaryArray::from(blobs.clone())),
            Arc::new(BinaryViewArray::from(blobs)),
        ],
        vec![
            Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(rows())),
            Arc::new(LargeListArray::from_iter_primitive::<Int32Type, _, _>(rows())),
            Arc::new(ListViewArray::from_iter_primitive::<Int32Type, _, _>(rows())),
            Arc::new(LargeListViewArray::from_iter_primitive::<Int32Type, _, _>(rows())),
            Arc::new(FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(rows(), 2)),
        ],
    ];
    let nulls: ArrayRef = Arc::new(NullArray::new(2));
    for family in &families {
        for first in family {
            let all =
                joined([nulls.clone(), first.clone()].into_iter().chain(family.clone())).unwrap();
            assert_eq!(&all.slice(0, 2), &new_null_array(first.data_type(), 2));
            (0..=family.len()).for_each(|chunk| assert_eq!(&all.slice(2 + 3 * chunk, 3), first));
        }
    }
    let [text, blob, lists] = families.map(|family| family[family.len() - 1].clone());
    assert_error!(joined([text, blob]), Error::MalformedColumn { reason, .. } if reason.contains("batch 1"));
    let short = ListArray::from_iter_primitive::<Int32Type, _, _>([Some([Some(1)])]);
    assert_error!(joined([lists, Arc::new(short)]), Error::MalformedColumn { reason, .. } if reason.contains("1 items"));
}

#[test]
fn dictionaries_are_kept_if_they_are_alike_and_else_merged() {
    let chunk = |values: Vec<String>| -> ArrayRef {
        let keys = Int8Array::from_iter((0..values.len() as i8).rev().map(Some).chain([None]));
        Arc::new(DictionaryArray::new(keys, Arc::new(StringArray::from(values))))
    };
    let words = |range: std::ops::Range<usize>| range.map(|it| it.to_string()).collect::<Vec<_>>();
    let alike = joined([chunk(words(0..100)), chunk(words(0..100))]).unwrap();
    assert_eq!(
        alike.as_dictionary::<Int8Type>().values().as_string::<i32>(),
        &StringArray::from(words(0..100))
    );

    let chunks = [chunk(words(0..100)), chunk(words(20..120))];
    let merged = joined(chunks.clone()).unwrap();
    assert_eq!([merged.slice(0, 101), merged.slice(101, 101)], chunks);
    let too_many = joined([chunk(words(0..100)), chunk(words(100..200))]);
    assert_error!(too_many, Error::MalformedColumn { reason, .. } if reason.contains("wider keys"));
}

#[test]
fn an_ordered_dictionary_keeps_its_order() {
    let chunk = |values: &[&str]| -> ArrayRef {
        let keys = Int32Array::from_iter_values((0..values.len() as i32).rev());
        Arc::new(DictionaryArray::new(keys, Arc::new(StringArray::from(values.to_vec()))))
    };
    let field = Field::new("x", chunk(&[]).data_type().clone(), true).with_dict_is_ordered(true);
    let read = |chunks: &[ArrayRef], in_lists: bool| {
        let batches = chunks.iter().map(|chunk| {
            let offsets = OffsetBuffer::from_lengths([chunk.len()]);
            let lists = ListArray::new(field.clone().into(), offsets, chunk.clone(), None);
            let (field, array) = match in_lists {
                true => (Field::new_list("x", field.clone(), true), Arc::new(lists) as _),
                false => (field.clone(), chunk.clone()),
            };
            RecordBatch::try_new(Schema::new(vec![field]).into(), vec![array]).unwrap()
        });
        let options = LoaderOptions::new(9999).writable(true).output(Output::arrow("x"));
        let (_, columns) =
            stream(batches.collect(), options).epoch(0)?.with_arrow().next().unwrap()?;
        let all = &columns["x"];
        Ok::<_, Error>(all.as_list_opt::<i32>().map_or(all, |lists| lists.values()).clone())
    };
    let many: Vec<_> = (0..5000).map(|it| it.to_string()).collect();
    let many = chunk(&many.iter().map(String::as_str).collect::<Vec<_>>());
    let (all, some) = (chunk(&["low", "mid", "high"]), chunk(&["low", "high"]));
    for in_lists in [false, true] {
        for chunks in [vec![all.clone()], vec![some.clone(), all.clone()], vec![many.clone()]] {
            let (found, last) = (read(&chunks, in_lists).unwrap(), chunks.last().unwrap());
            assert_eq!(found.as_any_dictionary().values(), last.as_any_dictionary().values());
            assert_eq!(&found.slice(0, chunks[0].len()), &chunks[0]);
        }
        let clash = read(&[all.clone(), chunk(&["high", "low"])], in_lists);
        assert_error!(clash, Error::MalformedColumn { reason, .. } if reason.contains("ordered"));
    }
}

#[test]
fn fields_of_one_name_are_matched_only_by_their_places() {
    let chunk = |names: [&str; 2]| -> ArrayRef {
        let fields = [0, 1].map(|it| (names[it], Arc::new(Int8Array::from(vec![it as i8])) as _));
        Arc::new(StructArray::try_from(fields.to_vec()).unwrap())
    };
    let twice = chunk(["a", "a"]);
    assert_eq!(&joined([twice.clone(), twice.clone()]).unwrap().slice(1, 1), &twice);
    assert_error!(joined([twice, chunk(["a", "b"])]), Error::MalformedColumn { .. });
}

#[test]
fn an_allocators_panic_ends_the_epoch_in_its_place() {
    #[derive(Debug)]
    struct Panics(AtomicUsize);
    impl Allocator for Panics {
        fn allocate(&self, request: &Request) -> Result<Block, Error> {
            assert_ne!(self.0.fetch_sub(1, Ordering::Relaxed), 0, "expected by this test");
            VecAllocator::new().allocate(request)
        }
    }
    for (prefetch, served) in [0, 2].into_iter().flat_map(|it| (0..8).map(move |n| (it, n))) {
        let options = LoaderOptions::new(1).writable(true).prefetch(prefetch);
        let options =
            options.output(Output::column("id")).allocator(Arc::new(Panics(served.into())));
        let mut loader = Loader::from_table(numbers(0..20).into(), options).unwrap();
        let mut batches: Vec<_> = loader.epoch(0).unwrap().collect();
        assert_error!(batches.pop().unwrap(), Error::External(_));
        loader.load_state(&loader.state()).unwrap();
        batches.extend(loader.epoch(0).unwrap());
        let id = |batch: Result<HashMap<String, Tensor>, Error>| {
            batch.unwrap()["id"].to_vec::<i64>().unwrap()
        };
        assert!(batches.into_iter().flat_map(id).eq(0..20));
    }
}

#[test]
fn a_field_of_a_null_struct_is_null() {
    let ids = numbers(0..3);
    let outer = StructArray::new(
        ids.schema().fields().clone(),
        ids.columns().to_vec(),
        Some(vec![true, false, true].into()),
    );
    let batch = RecordBatch::try_from_iter([("a", Arc::new(outer) as _)]).unwrap();
    let options = LoaderOptions::new(3).output(Output::arrow("a.id").named("id"));
    let (_, columns) =
        stream(vec![batch], options).epoch(0).unwrap().with_arrow().next().unwrap().unwrap();
    assert_eq!(columns["id"].as_primitive(), &Int64Array::from(vec![Some(0), None, Some(2)]));
}

#[test]
fn writable_batches_share_nothing_with_the_source() {
    let source = numbers(0..4);
    let start = source["id"].to_data().buffers()[0].as_ptr();
    for writable in [false, true] {
        let options = LoaderOptions::new(2).writable(writable).output(Output::column("id"));
        let options = options
            .output(Output::arrow("id").named("kept"))
            .output(Output::row_index("row").dtype(DType::U8));
        let mut loader = Loader::from_table(Table::from(source.clone()), options).unwrap();
        let (mut tensors, columns) = loader.epoch(0).unwrap().with_arrow().next().unwrap().unwrap();
        assert_eq!(tensors["row"].as_slice::<u8>().unwrap(), [0, 1]);
        assert_eq!(tensors["id"].host_ptr() == Some(start), !writable);
        assert_eq!(columns["kept"].to_data().buffers()[0].as_ptr() == start, !writable);
        assert_eq!(tensors.get_mut("id").unwrap().as_mut_slice::<i64>().is_ok(), writable);
        assert_eq!(loader.epoch(0).unwrap().next().unwrap().unwrap().len(), 2);
    }
    let cast = LoaderOptions::new(2).output(Output::arrow("id").dtype(DType::F32));
    assert_error!(Loader::from_table(source.into(), cast), Error::InvalidArgument { .. });
}
