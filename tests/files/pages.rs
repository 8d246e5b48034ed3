//! Our decoder of numbers and lists, beside the `parquet` crate's Arrow reader.

use std::fs::{self, File};
use std::path::Path;

use arrow_array::{Array, ArrayRef};
use arrow_device::Error;
use arrow_device::loader::{Loader, LoaderOptions, Output};
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;

use crate::{Format, formats, varied, write};

fn open(path: &Path) -> ParquetRecordBatchReaderBuilder<File> {
    ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap()
}

fn by_the_crate(path: &Path, column: usize) -> Option<ArrayRef> {
    let mask = ProjectionMask::roots(open(path).parquet_schema(), [column]);
    let mut reader = open(path).with_projection(mask).build().unwrap();
    Some(reader.next()?.ok()?.column(0).clone())
}

/// Each row of a column with its number, as one of seven ranks reads it. Most of those start inside a page.
fn rows(path: &Path, name: &str, rank: usize) -> Result<Vec<(usize, ArrayRef)>, Error> {
    let options = LoaderOptions::new(9).window(18).shuffle(true).shard(rank, 7).prefetch(rank % 2);
    let options = options.output(Output::arrow(name)).output(Output::row_index("row"));
    let mut rows = Vec::new();
    for batch in Loader::from_files([path], options)?.epoch(0)?.with_arrow() {
        let (tensors, columns) = batch?;
        columns[name].to_data().validate_full().unwrap();
        let numbers = tensors["row"].to_vec::<i64>()?.into_iter().enumerate();
        rows.extend(numbers.map(|(at, row)| (row as usize, columns[name].slice(at, 1))));
    }
    Ok(rows)
}

fn written() -> Vec<std::path::PathBuf> {
    let folder = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/files/written")).unwrap();
    let mut paths = Vec::from_iter(folder.map(|it| it.unwrap().path()));
    paths.retain(|path| path.extension().is_some_and(|it| it == "parquet"));
    paths.sort();
    assert_eq!(paths.len(), 6);
    paths
}

#[test]
fn every_writers_pages_give_what_the_arrow_reader_gives() {
    let folder = tempfile::tempdir().unwrap();
    let own = formats().into_iter().filter(|it| matches!(it, Format::Parquet(..))).enumerate();
    let own =
        own.map(|(index, it)| write(folder.path().join(index.to_string()), it, &[varied(99)]));
    for path in written().into_iter().chain(own) {
        for (index, field) in open(&path).schema().fields().iter().enumerate() {
            let Some(column) = by_the_crate(&path, index) else {
                // DuckDB's deltas of unsigned integers have more bits than the crate accepts.
                assert!(
                    path.ends_with("duckdb-V2.parquet") && field.name() == "uint32",
                    "{path:?} {field}"
                );
                assert!(rows(&path, field.name(), 0).is_err());
                continue;
            };
            let found: Result<Vec<_>, _> = (0..7).map(|it| rows(&path, field.name(), it)).collect();
            // The advice is followed by this test on Arrow 60, and by its turn with DuckDB's other file.
            if env!("CARGO_PKG_NAME") != "arrow-device"
                && path.ends_with("duckdb-V2.parquet")
                && let Err(error) = &found
            {
                assert!(error.to_string().contains("use Arrow 60, or write the file"), "{error}");
                continue;
            }
            let found = found.unwrap().concat();
            assert_eq!(found.len(), column.len());
            for (row, value) in found {
                assert_eq!(&value, &column.slice(row, 1), "{path:?} {} {row}", field.name());
            }
        }
    }
}

#[test]
fn a_damaged_page_is_an_error_and_no_panic() {
    let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(0));
    let steps = std::env::var("ARROW_DEVICE_STEPS").map_or(150, |it| it.parse().unwrap());
    let mut errors = 0;
    for path in written().iter().filter(|it| it.to_string_lossy().contains("pyarrow")) {
        let footer = open(path);
        let (columns, altered) =
            (footer.metadata().row_group(0).columns(), folder.path().join("a"));
        for _ in 0..steps {
            let (mut bytes, column) =
                (fs::read(path).unwrap(), &columns[rng.usize(..columns.len())]);
            let (start, len) = column.byte_range();
            (0..3).for_each(|_| bytes[(start + rng.u64(..len)) as usize] = rng.u8(..));
            fs::write(&altered, bytes).unwrap();
            if let Err(error) = rows(&altered, &column.column_path().parts()[0], rng.usize(..7)) {
                assert!(!error.to_string().contains("panicked"), "{error}");
                errors += 1;
            }
        }
    }
    assert!(errors > steps / 2, "{errors}");
}
