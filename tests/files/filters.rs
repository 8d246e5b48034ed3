//! Partitions, filters and missing columns. The Python tests compare them with pyarrow's.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int32Type;
use arrow_array::{BooleanArray, Int32Array, StringArray};
use arrow_device::Error;
use arrow_device::loader::{Loader, LoaderOptions, Output};

use super::common::says;
use super::{PARQUET, batch, formats, numbers, write};

pub(super) fn keeping(
    options: LoaderOptions,
    name: &'static str,
    test: fn(i32) -> bool,
) -> LoaderOptions {
    options.filter([name], move |batch| {
        assert_eq!(batch.num_columns(), 1);
        Ok(BooleanArray::from_unary(batch[name].as_primitive::<Int32Type>(), test))
    })
}

fn read(folder: &Path, name: &str, options: LoaderOptions) -> Result<Vec<i32>, Error> {
    let mut loader = Loader::from_files([folder], options.output(Output::column(name).fill(-1)))?;
    let batches = loader.epoch(0)?.map(|batch| batch?[name].to_vec());
    Ok(batches.collect::<Result<Vec<_>, _>>()?.concat())
}

#[test]
fn filters_on_rows_and_on_folders_add_up() {
    for format in formats() {
        let folder = tempfile::tempdir().unwrap();
        for year in 0..3 {
            let groups =
                [numbers(100 * year..100 * year + 70), numbers(100 * year + 70..100 * year + 100)];
            write(folder.path().join(format!("year={year}/0")), format, &groups);
        }
        fs::write(folder.path().join("year=0/damaged.parquet"), "not opened").unwrap();
        let options = keeping(LoaderOptions::new(8).window(20), "year", |year| year > 0);
        let options = keeping(options, "id", |id| id % 7 == 0 || id > 270);
        let expected = Vec::from_iter((100..300).filter(|id| id % 7 == 0 || *id > 270));
        let years = Vec::from_iter(expected.iter().map(|id| id / 100));
        assert_eq!(read(folder.path(), "year", options.clone()).unwrap(), years);

        let rank =
            |rank| read(folder.path(), "id", options.clone().shuffle(true).shard(rank, 3)).unwrap();
        let mut found = [0, 1, 2].map(rank).concat();
        found.sort_unstable();
        assert_eq!(found, expected, "{format:?}");
        assert_eq!(read(folder.path(), "id", keeping(options, "year", |_| false)).unwrap(), [0; 0]);
    }
}

#[test]
fn a_files_own_column_comes_before_its_folders() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path().join("id=1/0"), PARQUET, &[numbers(0..4)]);
    write(folder.path().join("id=9/0"), PARQUET, &[numbers(0..2)]);
    let options = keeping(LoaderOptions::new(8), "id", |id| id == 1);
    assert_eq!(read(folder.path(), "id", options).unwrap(), [1, 1]);
}

#[test]
fn a_column_that_a_file_lacks_is_null_on_request() {
    let folder = tempfile::tempdir().unwrap();
    let later = batch([
        ("id", numbers(2..3).column(0).clone()),
        ("x", Arc::new(Int32Array::from(vec![7]))),
    ]);
    write(folder.path().join("0"), PARQUET, &[numbers(0..2)]);
    write(folder.path().join("1"), PARQUET, &[later]);
    assert!(read(folder.path(), "x", LoaderOptions::new(8)).is_err());
    let options = LoaderOptions::new(8).missing_as_null(true);
    assert_eq!(read(folder.path(), "x", options.clone()).unwrap(), [-1, -1, 7]);
    assert_eq!(read(folder.path(), "id", keeping(options, "x", |_| true)).unwrap(), [2]);
}

#[test]
fn a_filter_that_misbehaves_is_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let words = batch([
        ("id", numbers(0..2).column(0).clone()),
        ("word", Arc::new(StringArray::from(vec!["a"; 2]))),
    ]);
    write(folder.path().join("0"), PARQUET, std::slice::from_ref(&words));
    let message = |options| read(folder.path(), "id", options).unwrap_err().to_string();
    let short = LoaderOptions::new(8).filter(["id"], |_| Ok(vec![true].into()));
    assert!(message(short.clone()).contains("1 answers for 2 rows; give one for each"));
    assert!(message(keeping(LoaderOptions::new(8), "word", |_| true)).contains("panicked"));
    assert!(message(keeping(LoaderOptions::new(8), "absent", |_| true)).contains("absent"));
    says(Loader::from_table(words.into(), short), "filter a table or a stream before you give it");
    let whole = keeping(LoaderOptions::new(8), "id", |id| id == 1);
    assert_eq!(read(folder.path(), "id", whole).unwrap(), [1]);
}

#[test]
fn several_splits_give_a_warning() {
    let folder = tempfile::tempdir().unwrap();
    let files = ["train", "test"]
        .map(|it| write(folder.path().join(it).join("0"), PARQUET, &[numbers(0..1)]));
    let loader = Loader::from_files([folder.path()], LoaderOptions::new(1)).unwrap();
    assert!(matches!(&loader.warnings()[..], [only] if only.contains(r#"["test", "train"]"#)));
    assert!(Loader::from_files(files, LoaderOptions::new(1)).unwrap().warnings().is_empty());
}
