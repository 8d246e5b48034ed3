//! Polars has an Arrow of its own, whose buffers can hold ours and be held by ours.

use arrow_device::arrow_buffer::ScalarBuffer;
use arrow_device::{DType, DeviceBuffer, Layout, Options, Tensor};
use polars_arrow::array::PrimitiveArray;
use polars_arrow::datatypes::ArrowDataType::Float32;
use polars_core::prelude::Series;

use crate::Result;

pub fn to_series(name: &str, tensor: &Tensor) -> Result<Series> {
    let floats = tensor.contiguous_with(&Options::new().dtype(DType::F32))?.into_buffer()?;
    let values = polars_buffer::Buffer::from_owner(ScalarBuffer::<f32>::from(floats.into_arrow()?));
    Ok(Series::from_arrow(name.into(), PrimitiveArray::new(Float32, values, None).boxed())?)
}

pub fn from_series(series: &Series) -> Result<Tensor> {
    if series.has_nulls() {
        return Err("a tensor has no nulls; fill or drop them".into());
    }
    let values = series.f32()?.rechunk().downcast_as_array().values().clone();
    let layout = Layout::row_major(&[values.len()])?;
    Ok(Tensor::new(DeviceBuffer::from_owner(values), DType::F32, layout)?)
}
