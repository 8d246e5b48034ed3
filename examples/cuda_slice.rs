//! A library's `CudaSlice` becomes an Arrow column, visits two consumers, and comes back as itself.
//!
//! `cargo run --features cuda --example cuda_slice`

use arrow_device::cudarc::driver::{CudaSlice, DevicePtr};
use arrow_device::{ArrowOptions, DeviceArray, Options, Tensor, cuda};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let stream = cuda::context(0)?.default_stream();
    let values: Vec<f32> = (0..12).map(|value| value as f32).collect();
    let slice: CudaSlice<f32> = stream.clone_htod(&values)?;
    let address = slice.device_ptr(&stream).0;

    // Three embeddings of four numbers, as a column on the GPU.
    let tensor = Tensor::try_from(slice)?.reshape(&[3, 4])?;
    let column = tensor.into_device_array("embedding", &ArrowOptions::new())?;
    println!("{column:?}");

    // Out through the C Device Data Interface, as to cuDF, and back.
    let (array, schema) = column.into_ffi()?;
    // SAFETY: both structures are our own export.
    let column = unsafe { DeviceArray::from_ffi(array, &schema) }?;

    // Out through DLPack, as to PyTorch, and back.
    let dlpack = column.to_tensor(&Options::new())?.into_dlpack_on(Some(&stream))?;
    drop(column);
    // SAFETY: it is our own export, and any work on it is on this stream.
    let tensor = unsafe { Tensor::from_dlpack_on(dlpack, &stream) }?;

    let slice: CudaSlice<f32> = tensor.into_owner()?;
    let downloaded = stream.clone_dtoh(&slice)?;
    // cudarc only queues the download.
    stream.synchronize()?;
    assert_eq!((slice.device_ptr(&stream).0, downloaded), (address, values));
    println!("the same CudaSlice came back, at {address:#x}");
    Ok(())
}
