//! A padded tensor and its mask as lists again.

use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::kernel::Out;
use crate::memory::{Request, vec_with_capacity};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// The items `values[i, j]` for which `mask[i, j]` is true, and their offsets, on the device of `values`.
pub(crate) fn unpad(values: &Tensor, mask: &Tensor, options: &Options) -> Result<[Tensor; 2]> {
    options.copy.decide(Some(CopyReason::NotContiguous))?;
    mask.check_rank(2)?;
    if values.shape().get(..2) != Some(mask.shape()) {
        return Err(Error::WrongShape {
            expected: values.shape().iter().take(2).copied().collect(),
            found: mask.shape().to_vec(),
        });
    }
    let device = values.device().or_cpu();
    let options = &options.inheriting(values.buffer.backend(), device);
    let step = options.for_step();
    let flags = mask.contiguous_with(&step.clone().dtype(DType::Bool))?;
    let (values, mask) = (values.contiguous_with(&step)?, flags.to_device_with(device, &step)?);
    if device == Device::Cpu {
        return on_host(&values, &mask, options);
    }
    #[cfg(feature = "cuda")]
    if !mask.is_empty()
        && let Some(lists) = values.unpad_on_gpu(&mask, options)?
    {
        return Ok(lists);
    }
    let fetch = |tensor: &Tensor| tensor.to_device_with(Device::Cpu, &step);
    let [values, offsets] = on_host(&fetch(&values)?, &fetch(&mask)?, &step)?;
    let upload = options.for_upload();
    Ok([values.to_device_with(device, &upload)?, offsets.to_device_with(device, &upload)?])
}

fn on_host(values: &Tensor, mask: &Tensor, options: &Options) -> Result<[Tensor; 2]> {
    let [rows, length] = mask.layout.dims()?;
    let (source, mask) = (values.bytes()?, mask.bytes()?);
    let kept = |row: usize| &mask[row * length..][..length];

    let mut offsets: Vec<i64> = vec_with_capacity(rows + 1)?;
    offsets.push(0);
    for row in 0..rows {
        // Counted in bytes, which vectorises widely.
        let count = kept(row)
            .chunks(128)
            .map(|flags| i64::from(flags.iter().map(|&flag| u8::from(flag != 0)).sum::<u8>()));
        offsets.push(offsets[row] + count.sum::<i64>());
    }
    let shape = [&[offsets[rows] as usize], &values.shape()[2..]].concat();
    let item_bytes = source.len().checked_div(mask.len()).unwrap_or(0);
    let request = Request::new(&shape, values.dtype, Device::Cpu)?;
    let block = values.allocate_result(&request, options)?;

    let write = |items: std::ops::Range<usize>, out: &mut Out<'_>| {
        let first = offsets.partition_point(|&offset| offset as usize <= items.start) - 1;
        let (mut skip, mut position) = (items.start - offsets[first] as usize, first * length);
        while out.remaining() > 0 {
            let changed = || Error::invalid("the mask changed while it was read");
            position += mask[position..].iter().position(|&flag| flag != 0).ok_or_else(changed)?;
            let run = mask[position..]
                .iter()
                .take(skip + out.remaining() / item_bytes)
                .take_while(|&&flag| flag != 0)
                .count();
            let skipped = skip.min(run);
            let items = &source[(position + skipped) * item_bytes..(position + run) * item_bytes];
            out.push(items);
            (skip, position) = (skip - skipped, position + run);
        }
        Ok(())
    };
    let buffer = block.fill(|out| out.share_rows(shape[0], 1, write))?;
    let dtype = if i32::try_from(shape[0]).is_ok() { DType::I32 } else { DType::I64 };
    let offsets = Tensor::from(offsets)
        .contiguous_with(&options.clone().dtype(dtype).copy(CopyPolicy::Always))?;
    Ok([Tensor::row_major(buffer, values.dtype, &shape)?, offsets])
}
