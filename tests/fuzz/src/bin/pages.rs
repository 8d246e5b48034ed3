//! A Parquet file whose pages have been altered. Where our decoder and the crate's Arrow reader both give rows,
//! those are the same. A panic stops the fuzzer even if it is caught.
#![no_main]

use std::io;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use arrow_device::arrow_array::types::Int32Type;
use arrow_device::arrow_array::{
    Array, ArrayRef, FixedSizeListArray, Int32Array, ListArray, RecordBatch,
};
use arrow_device::loader::{Loader, LoaderOptions, Output};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use parquet::basic::Encoding;
use parquet::file::properties::{EnabledStatistics, WriterProperties, WriterVersion};

const ROWS: usize = 60;

/// Uncompressed files of one column, each with the place of its pages.
static FILES: LazyLock<Vec<(Vec<u8>, Range<usize>)>> = LazyLock::new(|| {
    let rows = || 0..ROWS as i32;
    let list = |row: i32, len: i32| {
        (row % 11 != 7).then(|| (0..len).map(move |it| (it != 2).then_some(row / 9 * it)))
    };
    let columns: [ArrayRef; 3] = [
        Arc::new(Int32Array::from_iter(
            rows().map(|row| (row < 30 || row % 3 > 0).then_some(row * row / 99)),
        )),
        Arc::new(ListArray::from_iter_primitive::<Int32Type, _, _>(
            rows().map(|row| list(row, row % 13)),
        )),
        Arc::new(FixedSizeListArray::from_iter_primitive::<Int32Type, _, _>(
            rows().map(|row| list(row, 2)),
            2,
        )),
    ];
    let write = |column: &ArrayRef, version| {
        let properties = WriterProperties::builder()
            .set_writer_version(version)
            .set_encoding(Encoding::PLAIN)
            .set_statistics_enabled(EnabledStatistics::None)
            .set_dictionary_page_size_limit(40)
            .set_write_batch_size(8)
            .set_data_page_row_count_limit(16);
        let (batch, mut bytes) =
            (RecordBatch::try_from_iter([("x", column.clone())]).unwrap(), Vec::new());
        let mut writer =
            ArrowWriter::try_new(&mut bytes, batch.schema(), Some(properties.build())).unwrap();
        writer.write(&batch).unwrap();
        let (start, len) = writer.close().unwrap().row_group(0).column(0).byte_range();
        (bytes, start as usize..(start + len) as usize)
    };
    let versions = [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0];
    columns.iter().flat_map(|column| versions.map(|version| write(column, version))).collect()
});

libfuzzer_sys::fuzz_target!(|input: (u8, u8, Vec<(u16, u8)>)| {
    let (file, rank, changes) = input;
    let (mut bytes, pages) = FILES[usize::from(file) % FILES.len()].clone();
    changes
        .iter()
        .take(6)
        .for_each(|&(at, byte)| bytes[pages.start + usize::from(at) % pages.len()] = byte);
    let path = std::env::temp_dir().join(format!("pages-{}.parquet", std::process::id()));
    std::fs::write(&path, &bytes).unwrap();
    let rank = usize::from(rank % 3);
    let options = LoaderOptions::new(ROWS).shard(rank, 3).prefetch(0).output(Output::arrow("x"));
    let first = |mut loader: Loader| loader.epoch(0)?.with_arrow().next().unwrap();
    let Ok((_, found)) = Loader::from_files([&path], options).and_then(first) else { return };
    found["x"].to_data().validate_full().unwrap();
    // The crate's reader is only the reference, so its own panics are passed over.
    let hook = std::panic::take_hook();
    std::panic::set_hook(Box::new(|_| {}));
    let expected = std::panic::catch_unwind(|| -> io::Result<RecordBatch> {
        let mut reader =
            ParquetRecordBatchReaderBuilder::try_new(std::fs::File::open(&path)?)?.build()?;
        reader.next().ok_or(io::ErrorKind::UnexpectedEof)?.map_err(io::Error::other)
    });
    std::panic::set_hook(hook);
    // A later rank passes over pages by their headers, which may now say something else than their levels.
    if let (0, Ok(Ok(expected))) = (rank, expected)
        && expected.num_rows() == ROWS
    {
        assert_eq!(found["x"].to_data(), expected["x"].slice(0, ROWS / 3).to_data());
    }
});
