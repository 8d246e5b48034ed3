//! ONNX Runtime borrows its inputs, and its outputs can own a tensor.

use arrow_device::{DType, DeviceBuffer, Layout, Tensor};
use ort::value::TensorRef;

use crate::Result;

pub fn to_ort(tensor: &Tensor) -> Result<TensorRef<'_, f32>> {
    Ok(TensorRef::from_array_view((tensor.shape(), tensor.as_slice::<f32>()?))?)
}

pub struct Output(pub ort::value::Tensor<f32>);

impl AsRef<[f32]> for Output {
    fn as_ref(&self) -> &[f32] {
        self.0.extract_tensor().1
    }
}

pub fn from_ort(output: ort::value::Tensor<f32>) -> Result<Tensor> {
    let shape: Vec<usize> = output.shape().iter().map(|&len| len as usize).collect();
    let buffer = DeviceBuffer::from_owner(Output(output));
    Ok(Tensor::new(buffer, DType::F32, Layout::row_major(&shape)?)?)
}
