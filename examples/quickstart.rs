//! Parquet to DLPack and back, without a copy.
//!
//! `cargo run --example quickstart [FILE.parquet]`

use std::error::Error;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arrow_device::arrow_array::{ArrayRef, RecordBatch, RecordBatchReader, StringArray};
use arrow_device::arrow_schema::{DataType, Field, Schema};
use arrow_device::dlpark::versioned::Dlpack;
use arrow_device::dlpark::{DlpackElement, TryFromDlpack};
use arrow_device::{Column, DType, IntoVec, Options, Tensor};
use ndarray::ArrayViewD;
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

fn main() {
    if let Err(error) = run() {
        eprintln!("quickstart: {error}");
        std::process::exit(1);
    }
}

fn run() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let input = match std::env::args_os().nth(1) {
        Some(path) => PathBuf::from(path),
        None => write_sample(folder.path())?,
    };
    let file =
        File::open(&input).map_err(|error| format!("cannot open {}: {error}", input.display()))?;
    let mut reader = ParquetRecordBatchReader::try_new(file, usize::MAX)?;
    let batch =
        reader.next().transpose()?.unwrap_or_else(|| RecordBatch::new_empty(reader.schema()));

    // Each column goes through DLPack to a consumer that knows nothing of Arrow.
    let mut row_sums = Vec::new();
    for (field, array) in batch.schema().fields().iter().zip(batch.columns()) {
        let tensor = match Column::new(field.clone(), [array.clone()]).to_tensor(&Options::new()) {
            Ok(tensor) => tensor,
            Err(error) => {
                println!("skipped: {error}");
                continue;
            }
        };
        // This consumer has no booleans, so it gets their bytes.
        let tensor =
            if tensor.dtype() == DType::Bool { tensor.reinterpret(DType::U8)? } else { tensor };
        let (shape, dtype, address) = (tensor.shape().to_vec(), tensor.dtype(), tensor.host_ptr());
        let Some((seen_at, sums)) = consume(dtype, &tensor.into_dlpack()?) else {
            println!("skipped: the consumer cannot read {:?}, of type {dtype}", field.name());
            continue;
        };
        println!("{:?}: {dtype} {shape:?}, sum {}", field.name(), sums.iter().sum::<f64>());
        println!(
            "  column to tensor: {}",
            verdict(address.is_some_and(|address| holds(array, address)))
        );
        println!("  tensor to DLPack consumer: {}", verdict(Some(seen_at) == address));
        row_sums.push(sums);
    }

    // A result in a plain Vec becomes a tensor column, is written, and comes back.
    let (rows, width) = (batch.num_rows(), row_sums.len());
    let result: Vec<f64> =
        (0..rows).flat_map(|row| row_sums.iter().map(move |sums| sums[row])).collect();
    let (address, capacity) = (result.as_ptr(), result.capacity());
    let (field, array) = Tensor::from_vec(result, &[rows, width])?.into_arrow("row_sums")?;
    println!("{:?}: float64 {:?}", field.name(), [rows, width]);
    println!("  Vec to column: {}", verdict(holds(&array, address.cast())));

    let output = RecordBatch::try_new(Arc::new(Schema::new(vec![field])), vec![array])?;
    let written = write(&folder.path().join("row_sums.parquet"), &output)?;
    println!("  wrote {written} bytes of Parquet");
    let (result,): (Vec<f64>,) = output.into_vec()?;
    println!(
        "  column to Vec: {}",
        verdict((result.as_ptr(), result.capacity()) == (address, capacity))
    );
    Ok(())
}

/// The address at which dlpark's ndarray adapter sees the tensor, and the sum of each row.
fn consume(dtype: DType, dlpack: &Dlpack) -> Option<(*const u8, Vec<f64>)> {
    fn sums<T: DlpackElement + Copy>(
        dlpack: &Dlpack,
        widen: fn(T) -> f64,
    ) -> Option<(*const u8, Vec<f64>)> {
        // SAFETY: the export is host memory that nothing writes.
        let view = unsafe { ArrayViewD::<T>::try_from_dlpack(dlpack, ()) }.ok()?;
        Some((
            view.as_ptr().cast(),
            view.outer_iter().map(|row| row.iter().map(|&value| widen(value)).sum()).collect(),
        ))
    }
    match dtype {
        DType::I8 => sums::<i8>(dlpack, f64::from),
        DType::I16 => sums::<i16>(dlpack, f64::from),
        DType::I32 => sums::<i32>(dlpack, f64::from),
        DType::I64 => sums::<i64>(dlpack, |value| value as f64),
        DType::U8 => sums::<u8>(dlpack, f64::from),
        DType::U16 => sums::<u16>(dlpack, f64::from),
        DType::U32 => sums::<u32>(dlpack, f64::from),
        DType::U64 => sums::<u64>(dlpack, |value| value as f64),
        DType::F16 => sums::<arrow_device::half::f16>(dlpack, f64::from),
        DType::BF16 => sums::<arrow_device::half::bf16>(dlpack, f64::from),
        DType::F32 => sums::<f32>(dlpack, f64::from),
        DType::F64 => sums::<f64>(dlpack, f64::from),
        _ => None,
    }
}

/// Whether `address` lies in one of the array's buffers.
fn holds(array: &ArrayRef, address: *const u8) -> bool {
    let data = array.to_data();
    data.buffers().iter().any(|buffer| buffer.as_ptr_range().contains(&address))
        || data
            .child_data()
            .iter()
            .any(|child| holds(&arrow_device::arrow_array::make_array(child.clone()), address))
}

fn verdict(same_memory: bool) -> &'static str {
    if same_memory { "no copy" } else { "copied" }
}

fn write_sample(folder: &Path) -> Result<PathBuf> {
    let (fields, arrays): (Vec<_>, Vec<_>) = [
        Tensor::from_vec((0..48).collect::<Vec<u8>>(), &[3, 4, 4])?.into_arrow("image")?,
        Tensor::from(vec![0.5_f32, 1.5, 2.5]).into_arrow("weight")?,
        Tensor::from(vec![true, false, true]).into_arrow("kept")?,
        (
            Field::new("name", DataType::Utf8, false),
            Arc::new(StringArray::from(vec!["a", "b", "c"])),
        ),
    ]
    .into_iter()
    .unzip();
    let path = folder.join("sample.parquet");
    write(&path, &RecordBatch::try_new(Arc::new(Schema::new(fields)), arrays)?)?;
    Ok(path)
}

fn write(path: &Path, batch: &RecordBatch) -> Result<u64> {
    let mut writer = ArrowWriter::try_new(File::create(path)?, batch.schema(), None)?;
    writer.write(batch)?;
    writer.close()?;
    Ok(path.metadata()?.len())
}
