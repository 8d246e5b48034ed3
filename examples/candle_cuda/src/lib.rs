//! candle's CUDA storage is a `CudaSlice`, so it moves to and from a tensor without a copy.

use arrow_device::Tensor;
use candle_core::cuda_backend::CudaStorageSlice;
use candle_core::{CudaDevice, CudaStorage};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

pub fn from_candle(storage: CudaStorage, shape: &[usize]) -> Result<Tensor> {
    let CudaStorageSlice::F32(slice) = storage.slice else { return Err("it is not f32".into()) };
    Ok(Tensor::try_from(slice)?.reshape(shape)?)
}

pub fn to_candle(tensor: Tensor, device: CudaDevice) -> Result<CudaStorage> {
    Ok(CudaStorage { slice: CudaStorageSlice::F32(tensor.into_owner()?), device })
}
