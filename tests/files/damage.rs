//! Files that are missing, cut short or altered.

use std::fs;
use std::path::Path;

use arrow_device::Error;
use arrow_device::loader::{Loader, LoaderOptions, Output};
use parquet::basic::Compression;
use parquet::file::properties::WriterVersion;

use crate::{Format, PARQUET, assert_error, formats, ids, numbers, varied, write};

#[test]
fn a_file_that_is_cut_short_is_named_when_the_loader_is_made() {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path().join("a.parquet"), PARQUET, &[numbers(0..5)]);
    for format in [PARQUET, Format::File(None), Format::Stream(None)] {
        let path = write(folder.path().join("b.arrow"), format, &[numbers(0..500)]);
        let bytes = fs::read(&path).unwrap();
        for len in [0, 3, 20, bytes.len() / 2, bytes.len() - 9, bytes.len() - 1] {
            fs::write(&path, &bytes[..len]).unwrap();
            let made = Loader::from_files([&folder], LoaderOptions::new(1));
            assert_error!(made, Error::Fragment { name, .. } if name.ends_with("b.arrow"));
        }
    }
}

#[test]
fn a_file_that_changes_under_a_loader_is_named_and_resumes_once_it_is_mended() {
    let folder = tempfile::tempdir().unwrap();
    let file = |index: i32, format, rows| {
        write(
            folder.path().join(format!("{index}.parquet")),
            format,
            &[numbers(50 * index..50 * index + rows)],
        )
    };
    let [.., last] = [0, 1, 2, 3].map(|index| file(index, PARQUET, 50));
    let harms: [&dyn Fn(); 3] = [
        &|| fs::remove_file(&last).unwrap(),
        &|| fs::write(&last, &fs::read(&last).unwrap()[..100]).unwrap(),
        &|| drop(file(3, PARQUET, 49)),
    ];
    for harm in harms {
        let mut loader = Loader::from_files([&folder], LoaderOptions::new(10).window(20)).unwrap();
        harm();
        let mut found = Vec::new();
        let mut read = |loader: &mut Loader| {
            loader
                .epoch(0)?
                .try_for_each(|batch| batch?["id"].to_vec::<i32>().map(|ids| found.extend(ids)))
        };
        assert_error!(read(&mut loader), Error::Fragment { name, .. } if name.ends_with("3.parquet"));
        file(3, Format::File(None), 50);
        loader.load_state(&loader.state()).unwrap();
        read(&mut loader).unwrap();
        assert!(found.into_iter().eq(0..200));
    }
}

#[test]
fn columns_that_are_not_chosen_are_not_read() {
    let folder = tempfile::tempdir().unwrap();
    for format in [
        Format::Parquet(Compression::UNCOMPRESSED, WriterVersion::PARQUET_1_0, false),
        Format::File(None),
    ] {
        let path = write(folder.path().join("data"), format, &[varied(50)]);
        let mut bytes = fs::read(&path).unwrap();
        let text = bytes.windows(4).position(|it| it == "é12".as_bytes()).unwrap();
        bytes[text] = 0xff;
        fs::write(&path, bytes).unwrap();
        let read = |name: &str| {
            let options = LoaderOptions::new(50).output(Output::arrow(name));
            Loader::from_files([&path], options)?.epoch(0)?.next().unwrap()
        };
        assert_error!(read("inner.text"), Error::Fragment { .. });
        assert_eq!(ids([&path]).unwrap().len(), 50);
        assert_eq!(read("inner.flag").is_ok(), matches!(format, Format::Parquet(..)));
    }
}

#[test]
fn a_page_cannot_declare_more_than_its_column() {
    let folder = tempfile::tempdir().unwrap();
    for is_indexed in [false, true] {
        let format = Format::Parquet(Compression::SNAPPY, WriterVersion::PARQUET_1_0, is_indexed);
        let path = write(folder.path().join("data"), format, &[numbers(0..100)]);
        let mut bytes = fs::read(&path).unwrap();
        bytes[7..12].copy_from_slice(&[0xfe, 0xff, 0xff, 0xff, 0x0f]);
        fs::write(&path, bytes).unwrap();
        assert!(ids([&path]).unwrap_err().to_string().contains("declares 2147483647 bytes"));
    }
}

/// The number of rows, each of which has to be well-formed.
fn read_all(path: &Path, names: &[&str]) -> Result<usize, Error> {
    let options = LoaderOptions::new(16).window(16).shuffle(true).seed(0).prefetch(0);
    let options = names.iter().map(|&it| Output::arrow(it)).fold(options, LoaderOptions::output);
    let mut rows = 0;
    for batch in Loader::from_files([path], options)?.epoch(0)?.with_arrow() {
        let (_, columns) = batch?;
        columns.columns().iter().for_each(|it| it.to_data().validate_full().unwrap());
        rows += columns.num_rows();
    }
    Ok(rows)
}

/// `ARROW_DEVICE_STEPS` sets how many times each format is altered.
#[test]
fn an_altered_file_gives_an_error_or_well_formed_values() {
    let steps = std::env::var("ARROW_DEVICE_STEPS").map_or(40, |it| it.parse().unwrap());
    let (folder, whole, mut rng) =
        (tempfile::tempdir().unwrap(), varied(40), fastrand::Rng::with_seed(1));
    let schema = whole.schema();
    let names: Vec<_> = schema.fields().iter().map(|field| field.name().as_str()).collect();
    let mut outcomes = [0; 2];
    for format in formats() {
        let path =
            write(folder.path().join("data"), format, &[whole.slice(0, 30), whole.slice(30, 10)]);
        let whole = fs::read(&path).unwrap();
        for _ in 0..steps {
            let (mut bytes, start) = (whole.clone(), rng.usize(..whole.len()));
            let value = [rng.u8(..), 0, 0x7f, 0xff][rng.usize(..4)];
            bytes[start..].iter_mut().take(1 << rng.usize(..4)).for_each(|byte| *byte = value);
            fs::write(&path, bytes).unwrap();
            outcomes[usize::from(read_all(&path, &names).is_ok())] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > steps), "{outcomes:?}");
}
