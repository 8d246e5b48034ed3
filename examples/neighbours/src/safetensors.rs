//! The tensors of a memory-mapped safetensors file, as the columns of a record batch.

use arrow_device::arrow_array::RecordBatch;
use arrow_device::arrow_schema::Schema;
use arrow_device::{DType, DeviceBuffer, Layout, Tensor};
use memmap2::Mmap;
use safetensors::{Dtype, SafeTensors};

use crate::Result;

pub fn to_columns(map: Mmap) -> Result<RecordBatch> {
    let (header_len, index) = SafeTensors::read_metadata(&map)?;
    let data = DeviceBuffer::from_owner(map).slice(8 + header_len..)?;
    let (mut fields, mut columns) = (Vec::new(), Vec::new());
    for name in index.offset_keys() {
        let info = index.info(&name).ok_or("the index lacks its own key")?;
        let bytes = data.slice(info.data_offsets.0..info.data_offsets.1)?;
        let tensor = Tensor::new(bytes, dtype(info.dtype)?, Layout::row_major(&info.shape)?)?;
        let (field, column) = tensor.into_arrow(&name)?;
        fields.push(field);
        columns.push(column);
    }
    Ok(RecordBatch::try_new(Schema::new(fields).into(), columns)?)
}

fn dtype(stored: Dtype) -> Result<DType> {
    Ok(match stored {
        Dtype::U8 => DType::U8,
        Dtype::I32 => DType::I32,
        Dtype::I64 => DType::I64,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::BF16,
        Dtype::F32 => DType::F32,
        other => return Err(format!("add {other:?} to this list").into()),
    })
}
