//! candle owns a `Vec`, and shares it behind a lock, so it can only be copied out.

use arrow_device::Tensor;

use crate::Result;

pub fn to_candle(tensor: Tensor) -> Result<candle_core::Tensor> {
    let shape = tensor.shape().to_vec();
    let values: Vec<f32> = tensor.into_vec_or_copy()?;
    Ok(candle_core::Tensor::from_vec(values, shape, &candle_core::Device::Cpu)?)
}

pub fn from_candle(tensor: &candle_core::Tensor) -> Result<Tensor> {
    Ok(Tensor::from_vec(tensor.flatten_all()?.to_vec1::<f32>()?, tensor.dims())?)
}
