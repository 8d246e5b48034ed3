//! Helpers that several test files share.
#![allow(dead_code, unreachable_pub, reason = "each test file uses a few of them")]

pub mod arrays;
pub mod options;
pub mod random;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow_device::arrow_array::{ArrayRef, FixedSizeListArray, RecordBatch};
use arrow_device::arrow_schema::{Field, Schema};
use arrow_device::{Column, DType, Layout, Options, Tensor};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Asserts that a result is an error, plain or with its input, that matches a pattern.
#[macro_export]
macro_rules! assert_error {
    ($result:expr, $pattern:pat $(if $guard:expr)?) => {{
        let error = arrow_device::Error::from($result.map(drop).expect_err("the call should fail"));
        assert!(matches!(&error, $pattern $(if $guard)?), "unexpected error: {error:?}");
    }};
}

/// Asserts that a result is an error whose message has these words.
#[track_caller]
pub fn says<T>(result: Result<T, impl std::fmt::Display>, words: &str) {
    let Err(error) = result else { panic!("the call should fail with {words:?}") };
    assert!(error.to_string().contains(words), "{error}");
}

/// Seeded, so that a failure repeats.
pub fn config(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Counts drops, or calls.
#[derive(Clone, Debug, Default)]
pub struct Counter(Arc<AtomicUsize>);

impl Counter {
    pub fn get(&self) -> usize {
        self.0.load(Ordering::SeqCst)
    }

    pub fn bump(&self) {
        self.0.fetch_add(1, Ordering::SeqCst);
    }

    pub fn callback(&self) -> impl FnOnce() + Send + use<> {
        let counter = self.clone();
        move || counter.bump()
    }
}

/// 0, 1, 2, ... in this shape.
pub fn arange(shape: &[usize]) -> Tensor {
    Tensor::from_vec((0..shape.iter().product::<usize>() as i32).collect(), shape).unwrap()
}

/// The values of any real tensor, for comparing.
pub fn floats(tensor: &Tensor) -> Vec<f64> {
    tensor.contiguous_with(&Options::new().dtype(DType::F64)).unwrap().to_vec().unwrap()
}

/// Every index of a shape in row-major order.
pub fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    shape.iter().fold(vec![vec![]], |prefixes, &extent| {
        prefixes
            .iter()
            .flat_map(|prefix| (0..extent).map(move |i| [&prefix[..], &[i]].concat()))
            .collect()
    })
}

/// A layout's positions, by its definition.
pub fn positions(layout: &Layout) -> Vec<usize> {
    let step = |index: Vec<usize>| {
        index.iter().zip(layout.strides()).map(|(&i, stride)| i as isize * stride).sum::<isize>()
    };
    indices(layout.shape())
        .into_iter()
        .map(|index| (layout.offset() as isize + step(index)) as usize)
        .collect()
}

/// No position of [`any_layout`] reaches this.
pub const ROOM: usize = 400;

/// Small layouts of every kind: gapped, reversed, broadcast, overlapping and empty.
pub fn any_layout() -> impl Strategy<Value = Layout> {
    let extent = prop_oneof![1 => Just(0_usize), 15 => 1..5_usize];
    (prop::collection::vec((extent, -13..14_isize), 0..5), 0..20_usize).prop_map(|(axes, start)| {
        let back: isize = axes
            .iter()
            .map(|&(extent, stride)| extent.saturating_sub(1) as isize * (-stride).max(0))
            .sum();
        let (shape, strides): (Vec<_>, Vec<_>) = axes.into_iter().unzip();
        Layout::strided(&shape, &strides, start + back as usize).unwrap()
    })
}

pub fn column(array: ArrayRef) -> Column {
    Column::new(Field::new("x", array.data_type().clone(), true), [array])
}

pub fn fixed_list(values: ArrayRef, size: i32) -> ArrayRef {
    let item = Field::new_list_field(values.data_type().clone(), true);
    Arc::new(FixedSizeListArray::new(item.into(), size, values, None))
}

pub fn extension(array: &ArrayRef, name: &str, metadata: &str) -> Field {
    let entries = [("ARROW:extension:name", name), ("ARROW:extension:metadata", metadata)];
    let entries = HashMap::from(entries.map(|(key, value)| (key.to_owned(), value.to_owned())));
    Field::new("x", array.data_type().clone(), true).with_metadata(entries)
}

pub fn batch(columns: impl IntoIterator<Item = (Field, ArrayRef)>) -> RecordBatch {
    let (fields, arrays): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays).unwrap()
}

/// A file among the public test data. Tests that need it are ignored by default.
pub fn test_data(name: &str) -> PathBuf {
    PathBuf::from(std::env::var_os("ARROW_DEVICE_TEST_DATA").expect("set ARROW_DEVICE_TEST_DATA"))
        .join(name)
}

/// The record batches of a Parquet file, in batches of `rows`.
pub fn read_parquet(
    file: impl parquet::file::reader::ChunkReader + 'static,
    rows: usize,
) -> Vec<RecordBatch> {
    let reader =
        parquet::arrow::arrow_reader::ParquetRecordBatchReader::try_new(file, rows).unwrap();
    reader.collect::<Result<_, _>>().unwrap()
}

pub fn through_parquet(batch: &RecordBatch) -> RecordBatch {
    let mut writer =
        parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    writer.write(batch).unwrap();
    read_parquet(bytes::Bytes::from(writer.into_inner().unwrap()), 1 << 20).remove(0)
}

pub fn through_ipc(batch: &RecordBatch) -> RecordBatch {
    let mut writer =
        arrow_ipc::writer::StreamWriter::try_new(Vec::new(), batch.schema_ref()).unwrap();
    writer.write(batch).unwrap();
    let bytes = writer.into_inner().unwrap();
    arrow_ipc::reader::StreamReader::try_new(&bytes[..], None).unwrap().next().unwrap().unwrap()
}

/// Checks that every kind of epoch over the digits yields each image once, with its own label.
pub fn check_digits_epochs(device: arrow_device::Device) {
    use arrow_device::loader::{Loader, LoaderOptions};
    let open = || {
        parquet::arrow::arrow_reader::ParquetRecordBatchReader::try_new(
            std::fs::File::open(test_data("digits.parquet")).unwrap(),
            450,
        )
    };
    let batches: Vec<_> = open().unwrap().map(Result::unwrap).collect();
    let rows = |images: &Tensor, labels: &Tensor| {
        let [images, labels] =
            [images, labels].map(|tensor| tensor.to_device(arrow_device::Device::Cpu).unwrap());
        let images = images.to_vec::<u8>().unwrap();
        images
            .chunks(64)
            .map(<[u8]>::to_vec)
            .zip(labels.to_vec::<i64>().unwrap())
            .collect::<Vec<_>>()
    };
    let [images, labels] = ["image", "label"].map(|name| {
        Column::from_batches(&batches, name).unwrap().to_tensor(&Options::new()).unwrap()
    });
    let mut expected = rows(&images, &labels);
    expected.sort();
    for case in 0..8 {
        let (stream, shuffle, world) =
            (case & 1 != 0, case & 2 != 0, if case & 4 != 0 { 3 } else { 1 });
        let mut found = Vec::new();
        for rank in 0..world {
            let options = LoaderOptions::new(64)
                .shuffle(shuffle)
                .window(500)
                .shard(rank, world)
                .device(device);
            let loader = if stream {
                Loader::from_fn(open, options)
            } else {
                Loader::from_table(arrow_device::Table::from_batches(&batches).unwrap(), options)
            };
            for batch in loader.unwrap().epoch(0).unwrap().map(Result::unwrap) {
                assert_eq!(batch["pixels"].device(), device);
                found.extend(rows(&batch["image"], &batch["label"]));
            }
        }
        found.sort();
        assert!(found == expected && found.len() == 1797, "case {case}");
    }
}
