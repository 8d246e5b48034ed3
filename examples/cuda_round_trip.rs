//! A record batch goes to a GPU, a column leaves through DLPack, and the batch comes back.
//!
//! `cargo run --features cuda --example cuda_round_trip`

use std::process::ExitCode;
use std::sync::Arc;

use arrow_device::arrow_array::{RecordBatch, StringArray};
use arrow_device::arrow_schema::{DataType, Field, Schema};
use arrow_device::{Device, DeviceArray, Error, Options, Tensor, cuda};

fn round_trip() -> Result<bool, Error> {
    println!("{} CUDA device(s)", cuda::device_count()?);
    let (field, embeddings) =
        Tensor::from_vec((0..12).map(|i| i as f32).collect(), &[3, 4])?.into_arrow("embedding")?;
    let schema = Schema::new(vec![Field::new("name", DataType::Utf8, true), field]);
    let batch = RecordBatch::try_new(
        Arc::new(schema),
        vec![Arc::new(StringArray::from(vec![Some("a"), None, Some("c")])), embeddings],
    )?;

    let on_gpu = DeviceArray::from_record_batch(batch.clone())?.to_device(Device::Cuda(0))?;
    let tensor = on_gpu.column("embedding")?.to_tensor(&Options::new())?;
    println!("{tensor:?}");

    // A consumer's stream is made to wait for the upload, and this thread is not.
    let stream = cuda::context(0)?.default_stream();
    let dlpack = tensor.into_dlpack_on(Some(&stream))?;
    println!("exported through DLPack, flags {:?}", dlpack.flags());

    Ok(on_gpu.to_device(Device::Cpu)?.to_record_batch()? == batch)
}

fn main() -> ExitCode {
    match round_trip() {
        Ok(true) => {
            println!("the batch came back equal");
            return ExitCode::SUCCESS;
        }
        Ok(false) => eprintln!("the batch came back changed"),
        Err(error) => eprintln!("{error}"),
    }
    ExitCode::FAILURE
}
