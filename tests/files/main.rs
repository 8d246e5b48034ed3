//! The loader over Parquet and Arrow IPC files.
#![cfg(feature = "files")]

#[path = "../common/mod.rs"]
mod common;
mod damage;
mod filters;
mod pages;
mod stores;

use std::fs::{self, File};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_array::types::{Int8Type, Int32Type, UInt8Type};
use arrow_array::*;
use arrow_device::loader::{Loader, LoaderOptions, Output};
use arrow_device::{DType, Error};
use arrow_ipc::CompressionType;
use arrow_ipc::writer::{DictionaryHandling, FileWriter, IpcWriteOptions, StreamWriter};
use parquet::arrow::ArrowWriter;
use parquet::basic::Compression;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};

#[derive(Clone, Copy, Debug)]
enum Format {
    /// And whether it has an index of its pages.
    Parquet(Compression, WriterVersion, bool),
    File(Option<CompressionType>),
    Stream(Option<CompressionType>),
}

const PARQUET: Format = Format::Parquet(Compression::SNAPPY, WriterVersion::PARQUET_1_0, true);

fn formats() -> Vec<Format> {
    use {Compression::*, WriterVersion::*};
    vec![
        PARQUET,
        Format::Parquet(UNCOMPRESSED, PARQUET_1_0, false),
        Format::Parquet(ZSTD(Default::default()), PARQUET_2_0, false),
        Format::Parquet(GZIP(Default::default()), PARQUET_2_0, true),
        Format::Parquet(BROTLI(Default::default()), PARQUET_1_0, true),
        Format::Parquet(LZ4_RAW, PARQUET_1_0, true),
        Format::File(None),
        Format::File(Some(CompressionType::LZ4_FRAME)),
        Format::Stream(None),
        Format::Stream(Some(CompressionType::ZSTD)),
    ]
}

/// Each batch becomes a row group or a record batch.
fn write(path: impl AsRef<Path>, format: Format, batches: &[RecordBatch]) -> PathBuf {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    let (file, schema) = (File::create(&path).unwrap(), batches[0].schema());
    let ipc = |codec| IpcWriteOptions::default().try_with_compression(codec).unwrap();
    match format {
        Format::Parquet(codec, version, is_indexed) => {
            let properties = WriterProperties::builder()
                .set_compression(codec)
                .set_writer_version(version)
                .set_statistics_enabled(EnabledStatistics::Chunk)
                .set_offset_index_disabled(!is_indexed)
                .set_write_batch_size(16)
                .set_data_page_row_count_limit(16);
            let mut writer = ArrowWriter::try_new(file, schema, Some(properties.build())).unwrap();
            batches.iter().for_each(|it| writer.write(it).and_then(|()| writer.flush()).unwrap());
            writer.close().unwrap();
        }
        Format::File(codec) => {
            let mut writer = FileWriter::try_new_with_options(file, &schema, ipc(codec)).unwrap();
            batches.iter().for_each(|batch| writer.write(batch).unwrap());
            writer.finish().unwrap();
        }
        Format::Stream(codec) => {
            let options = ipc(codec).with_dictionary_handling(DictionaryHandling::Delta);
            let mut writer = StreamWriter::try_new_with_options(file, &schema, options).unwrap();
            batches.iter().for_each(|batch| writer.write(batch).unwrap());
            writer.finish().unwrap();
        }
    }
    path.as_ref().to_owned()
}

fn batch(columns: impl IntoIterator<Item = (&'static str, ArrayRef)>) -> RecordBatch {
    RecordBatch::try_from_iter_with_nullable(columns.into_iter().map(|(name, it)| (name, it, true)))
        .unwrap()
}

fn numbers(rows: Range<i32>) -> RecordBatch {
    batch([("id", Arc::new(Int32Array::from_iter_values(rows)) as _)])
}

/// Lists that are regular, and lists that meet a null or an empty one only late.
fn varied(rows: i32) -> RecordBatch {
    let ids = || 0..rows;
    let list = |id: i32, len: i32| (0..len).map(move |it| Some(id + it));
    let bytes = |id| Some(list(id, 3).map(|it| it.map(|it| (it * 7) as u8)));
    let inner = batch([
        (
            "flag",
            Arc::new(BooleanArray::from_iter(ids().map(|id| (id % 7 > 0).then_some(id % 3 == 0))))
                as _,
        ),
        (
            "text",
            Arc::new(StringArray::from_iter(ids().map(|id| (id % 5 > 0).then(|| format!("é{id}")))))
                as _,
        ),
    ]);
    let (fields, columns) = (inner.schema().fields().clone(), inner.columns().to_vec());
    batch([
        (
            "bytes",
            Arc::new(FixedSizeListArray::from_iter_primitive::<UInt8Type, _, _>(
                ids().map(bytes),
                3,
            )) as _,
        ),
        ("id", Arc::new(Int32Array::from_iter_values(ids())) as _),
        (
            "tokens",
            Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
                ids().map(|id| Some(list(id, 1 + id % 40))),
            )) as _,
        ),
        (
            "empty",
            Arc::new(LargeListArray::from_iter_primitive::<Int32Type, _, _>(
                ids().map(|id| Some(list(id, (id % 97).abs_diff(90) as i32))),
            )) as _,
        ),
        (
            "inner",
            Arc::new(StructArray::new(fields, columns, Some(ids().map(|id| id % 11 > 0).collect())))
                as _,
        ),
        (
            "null",
            Arc::new(FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(
                ids().map(|id| (id % 100 != 77).then(|| list(id, 2))),
                2,
            )) as _,
        ),
        (
            "hole",
            Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
                ids().map(|id| Some([(id != 150).then_some(id)])),
            )) as _,
        ),
        (
            "word",
            Arc::new(DictionaryArray::<Int8Type>::from_iter(
                ids().map(|id| ["a", "b", "c"][id as usize % 3]),
            )) as _,
        ),
    ])
}

/// The `names` of every row come out as `whole` has them, over three ranks.
fn check_rows(path: &Path, whole: &RecordBatch, names: &[&str], window: usize) {
    let mut seen = Vec::new();
    for rank in 0..3 {
        let options = LoaderOptions::new(9)
            .shuffle(true)
            .window(window)
            .shard(rank, 3)
            .output(Output::row_index("#"));
        let options =
            names.iter().map(|&it| Output::arrow(it)).fold(options, LoaderOptions::output);
        for batch in Loader::from_files([path], options).unwrap().epoch(0).unwrap().with_arrow() {
            let (tensors, columns) = batch.unwrap();
            for (place, &row) in tensors["#"].as_slice::<i64>().unwrap().iter().enumerate() {
                for &name in names {
                    assert_eq!(
                        &columns[name].slice(place, 1),
                        &whole[name].slice(row as usize, 1),
                        "{name} in {path:?}"
                    );
                }
                seen.push(row as usize);
            }
        }
    }
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..whole.num_rows()));
}

#[test]
fn every_format_and_codec_gives_the_rows_that_were_written() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), varied(400));
    let schema = whole.schema();
    let names: Vec<_> = schema.fields().iter().map(|field| field.name().as_str()).collect();
    for format in formats() {
        let groups = [0..3, 3..3, 3..330, 330..400].map(|it| whole.slice(it.start, it.len()));
        let path = write(folder.path().join(format!("{format:?}")), format, &groups);
        check_rows(&path, &whole, &names, 20);
        check_rows(&path, &whole, &["word", "bytes"], 1000);
    }
}

#[test]
fn a_list_column_changes_readers_in_the_middle_of_a_row_group() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), varied(9000));
    let rows = (0..9000).map(|id| (id != 2900).then(|| (0..64).map(move |it| Some(id + it))));
    let late: ArrayRef =
        Arc::new(FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(rows, 64));
    let whole =
        batch([("id", whole["id"].clone()), ("late", late), ("tokens", whole["tokens"].clone())]);
    for format in [PARQUET, Format::File(None)] {
        let path = write(folder.path().join("data"), format, std::slice::from_ref(&whole));
        check_rows(&path, &whole, &["id", "late", "tokens"], 9000);
    }
}

#[test]
fn each_type_of_an_ipc_file_is_read_alone_past_the_others() {
    let (folder, whole) = (tempfile::tempdir().unwrap(), common::arrays::every_type());
    for format in [Format::File(None), Format::Stream(Some(CompressionType::LZ4_FRAME))] {
        let path = write(folder.path().join("data"), format, std::slice::from_ref(&whole));
        whole
            .schema()
            .fields()
            .iter()
            .for_each(|field| check_rows(&path, &whole, &[field.name()], 1));
    }
}

#[test]
#[ignore = "needs ARROW_DEVICE_TEST_DATA"]
fn arrows_own_integration_files_are_read() {
    let mut columns = 0;
    for entry in fs::read_dir(common::test_data("arrow-gold")).unwrap() {
        let path = entry.unwrap().path();
        let Ok(reader) = arrow_ipc::reader::FileReader::try_new(File::open(&path).unwrap(), None)
        else {
            continue;
        };
        let (schema, batches) = (reader.schema(), reader.map(Result::unwrap).collect::<Vec<_>>());
        let names = || schema.fields().iter().map(|field| field.name());
        for name in names().filter(|name| names().filter(|other| other == name).count() == 1) {
            let options = LoaderOptions::new(1).window(3).output(Output::arrow(name));
            let found =
                Loader::from_files([&path], options).unwrap().epoch(0).unwrap().with_arrow();
            let expected =
                batches.iter().flat_map(|it| (0..it.num_rows()).map(|row| it[name].slice(row, 1)));
            assert!(found.map(|it| it.unwrap().1[name].clone()).eq(expected), "{name} in {path:?}");
            columns += 1;
        }
    }
    assert!(columns > 100);
}

#[test]
fn a_streams_dictionary_may_grow_or_be_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let words = [&["a", "b"][..], &["a", "b", "c"], &["z"], &["z", "a"]];
    let column = |words: &[&str]| {
        batch([(
            "word",
            Arc::new(DictionaryArray::<Int8Type>::from_iter(words.iter().copied())) as _,
        )])
    };
    let path = write(folder.path().join("data"), Format::Stream(None), &words.map(column));
    check_rows(&path, &column(&words.concat()), &["word"], 1);
}

fn ids(paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Result<Vec<i32>, Error> {
    let options = LoaderOptions::new(7).output(Output::column("id").dtype(DType::I32));
    let batches = Loader::from_files(paths, options)?.epoch(0)?.map(|it| it?["id"].to_vec::<i32>());
    Ok(batches.collect::<Result<Vec<_>, _>>()?.concat())
}

#[test]
fn folders_globs_and_lists_give_their_files_in_order() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    let names = [
        "a[1].parquet",
        "b/000000_0",
        "b/c/d.arrow",
        "b/e.parquet",
        "_temporary/f.parquet",
        "b/.g.parquet",
    ];
    for (id, (name, format)) in
        (0..).zip(names.iter().zip([PARQUET, PARQUET, Format::Stream(None)].iter().cycle()))
    {
        write(at(name), *format, &[numbers(id..id + 1)]);
    }
    write(at("a1.parquet"), PARQUET, &[batch([("other", Arc::new(NullArray::new(0)) as _)])]);
    fs::write(at("README.md"), "text").and_then(|()| fs::write(at("_SUCCESS"), "")).unwrap();
    for (paths, expected) in [
        (&[""][..], &[0, 1, 2, 3][..]),
        (&["*"], &[0, 1, 2, 3]),
        (&["**/*"], &[0, 1, 2, 3]),
        (&["**/*.parquet"], &[0, 3]),
        (&["a[1].parquet"], &[0]),
        (&["_temporary"], &[4]),
        (&["_t*/*"], &[4]),
        (&["b/e.parquet", "b/c", "b/.g.parquet"], &[3, 2, 5]),
    ] {
        assert_eq!(ids(paths.iter().map(|it| at(it))).unwrap(), expected, "{paths:?}");
    }
    fs::create_dir(at("nothing")).unwrap();
    for path in ["nothing", "*.csv", "missing.parquet", "README.md"] {
        assert_error!(ids([at(path)]), Error::Fragment { name, .. } if name.ends_with(path));
    }
    assert_error!(ids([""; 0]), Error::InvalidArgument { .. });
    let mut empty =
        Loader::from_files([write(at("empty"), PARQUET, &[numbers(0..0)])], LoaderOptions::new(1))
            .unwrap();
    assert_eq!((empty.num_batches(), empty.epoch(0).unwrap().count()), (Some(0), 0));
}

#[test]
fn files_may_differ_as_row_types_allow_and_are_checked_before_the_first_batch() {
    let folder = tempfile::tempdir().unwrap();
    let pairs = || [Some([Some(1), Some(2)])];
    let list: ArrayRef = Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(pairs()));
    let large: ArrayRef = Arc::new(LargeListArray::from_iter_primitive::<Int32Type, _, _>(pairs()));
    let (int, long) =
        (numbers(7..8)["id"].clone(), Arc::new(Int64Array::from(vec![8])) as ArrayRef);
    let file = |name: &str, batch| write(folder.path().join(name), PARQUET, &[batch]);
    let first = file("first", batch([("id", int.clone()), ("x", list.clone())]));
    let turned = file("turned", batch([("x", large), ("id", int.clone())]));
    let mut loader = Loader::from_files([&first, &turned], LoaderOptions::new(2)).unwrap();
    let mut both = loader.epoch(0).unwrap().next().unwrap().unwrap();
    assert_eq!(both["id"].to_vec::<i32>().unwrap(), [7, 7]);
    assert_eq!(both.get_mut("x").unwrap().as_mut_slice::<i32>().unwrap(), [1, 2, 1, 2]);

    let (wider, lacking) = (
        file("wider", batch([("id", long), ("x", list.clone())])),
        file("lacking", batch([("x", list)])),
    );
    assert_eq!(ids([&first, &wider]).unwrap(), [7, 8]);
    let only_id = LoaderOptions::new(2).output(Output::column("id"));
    for (paths, odd, options) in [
        ([&first, &wider], "wider", &only_id),
        ([&first, &lacking], "lacking", &only_id),
        ([&lacking, &first], "lacking", &only_id),
        ([&lacking, &first], "first", &LoaderOptions::new(2)),
    ] {
        assert_error!(Loader::from_files(paths, options.clone()), Error::Fragment { name, .. } if name.ends_with(odd));
    }
}

#[test]
fn a_bad_value_is_reported_by_its_file_and_its_row_there() {
    let folder = tempfile::tempdir().unwrap();
    let whole = varied(100);
    write(folder.path().join("a.parquet"), PARQUET, &[whole.slice(0, 50)]);
    write(folder.path().join("b.parquet"), PARQUET, &[whole.slice(50, 10), whole.slice(60, 40)]);
    for shuffle in [false, true] {
        let options =
            LoaderOptions::new(8).shuffle(shuffle).window(16).output(Output::column("null"));
        let error =
            Loader::from_files([&folder], options).unwrap().epoch(0).unwrap().find_map(Result::err);
        assert_error!(error.map_or(Ok(()), Err), Error::Fragment { name, error, .. }
            if name.ends_with("b.parquet") && matches!(**error, Error::Null { row: 27, .. }));
    }
}

#[test]
fn more_lanes_than_open_files_are_served() {
    let folder = tempfile::tempdir().unwrap();
    let groups: Vec<_> = (0..400).map(|group| numbers(group * 40..group * 40 + 40)).collect();
    let path = write(folder.path().join("data"), PARQUET, &groups);
    let options = LoaderOptions::new(500).splits(50).shuffle(true).window(40);
    let batches = Loader::from_files([path], options).unwrap().epoch(0).unwrap();
    let mut ids: Vec<i32> =
        batches.flat_map(|it| it.unwrap()["id"].to_vec::<i32>().unwrap()).collect();
    ids.sort_unstable();
    assert!(ids.into_iter().eq(0..16_000));
}
