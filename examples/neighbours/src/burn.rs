//! burn's `TensorData`, which every one of its back ends takes and gives.

use arrow_device::{DType, Options, Tensor};
use burn_std::{AllocationProperty, Bytes, TensorData};

use crate::Result;

pub fn to_burn(tensor: Tensor) -> Result<TensorData> {
    let shape = tensor.shape().to_vec();
    Ok(TensorData::new(tensor.into_vec_or_copy::<f32>()?, shape))
}

pub fn lend_to_burn(tensor: &Tensor) -> Result<TensorData> {
    let floats = tensor.contiguous_with(&Options::new().dtype(DType::F32))?.into_buffer()?;
    let bytes = Bytes::from_shared(floats.into_bytes()?, AllocationProperty::Other);
    Ok(TensorData::from_bytes(bytes, tensor.shape(), burn_std::DType::F32))
}

pub fn from_burn(data: TensorData) -> Result<Tensor> {
    let shape = data.shape().to_vec();
    Ok(Tensor::from_vec(data.try_into_vec::<f32>()?, &shape)?)
}
