//! A padded tensor and its mask as lists again.

use super::ragged::Ragged;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::kernel::Out;
use crate::memory::{Request, scope, vec_with_capacity};
use crate::tensor::{CopyPolicy, Options, Tensor};

impl Ragged {
    /// The reverse of [`Column::pad`](crate::Column::pad) for lists: row `i` has the items
    /// `values[i, j]` for which `mask[i, j]` is true, or 1. Of the options, it uses the allocator and
    /// the stream, and refuses to do without a copy. The values and the offsets are on the device of `values`.
    ///
    /// ```
    /// use arrow_device::{Options, Ragged, Tensor};
    ///
    /// let padded = Tensor::from_vec(vec![1, 0, 2, 3], &[2, 2])?;
    /// let mask = Tensor::from_vec(vec![true, false, true, true], &[2, 2])?;
    /// let lists = Ragged::from_padded(&padded, &mask, &Options::new())?;
    /// assert_eq!((lists.row(0)?.to_vec::<i32>()?, lists.row(1)?.to_vec::<i32>()?), (vec![1], vec![2, 3]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::WrongRank`] or [`Error::WrongShape`] unless the mask has the values' first two
    /// axes, [`Error::Cast`] if it holds more than 0 and 1, and [`Error::CopyRequired`] under
    /// [`CopyPolicy::Never`].
    pub fn from_padded(values: &Tensor, mask: &Tensor, options: &Options) -> Result<Self> {
        options.copy.decide(Some(CopyReason::NotContiguous))?;
        mask.check_rank(2)?;
        if values.shape().get(..2) != Some(mask.shape()) {
            return Err(Error::WrongShape {
                expected: values.shape().iter().take(2).copied().collect(),
                found: mask.shape().to_vec(),
            });
        }
        let (device, step) = (values.device().or_cpu(), options.for_step());
        let flags = mask.contiguous_with(&step.clone().dtype(DType::Bool))?;
        let (values, mask) = (values.contiguous_with(&step)?, flags.to_device_with(device, &step)?);
        if device == Device::Cpu {
            return Self::unpad_on_host(&values, &mask, options);
        }
        if !mask.is_empty()
            && let Some([values, offsets]) = values.unpad_on_gpu(&mask, options)?
        {
            return Ok(Self::of_column(values, offsets, None));
        }
        let fetch = |tensor: &Tensor| tensor.to_device_with(Device::Cpu, &step);
        let (values, offsets, _) =
            Self::unpad_on_host(&fetch(&values)?, &fetch(&mask)?, &step)?.into_parts();
        let upload = Options { allocator: options.allocator.clone(), ..options.for_step() };
        Ok(Self::of_column(
            values.to_device_with(device, &upload)?,
            offsets.to_device_with(device, &upload)?,
            None,
        ))
    }

    fn unpad_on_host(values: &Tensor, mask: &Tensor, options: &Options) -> Result<Self> {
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
        let block = scope::allocate(
            &Request::new(&shape, values.dtype, Device::Cpu)?,
            options.allocator.as_ref(),
            values.buffer.allocator(),
        )?;

        let write = |items: std::ops::Range<usize>, out: &mut Out<'_>| {
            let first = offsets.partition_point(|&offset| offset as usize <= items.start) - 1;
            let (mut skip, mut position) = (items.start - offsets[first] as usize, first * length);
            while out.remaining() > 0 {
                let changed = || Error::invalid("the mask changed while it was read");
                position +=
                    mask[position..].iter().position(|&flag| flag != 0).ok_or_else(changed)?;
                let run = mask[position..]
                    .iter()
                    .take(skip + out.remaining() / item_bytes)
                    .take_while(|&&flag| flag != 0)
                    .count();
                let skipped = skip.min(run);
                let items =
                    &source[(position + skipped) * item_bytes..(position + run) * item_bytes];
                out.push(items);
                (skip, position) = (skip - skipped, position + run);
            }
            Ok(())
        };
        let buffer = block.fill(|out| out.share_rows(shape[0], 1, write))?;
        let dtype = if i32::try_from(shape[0]).is_ok() { DType::I32 } else { DType::I64 };
        let offsets = Tensor::from(offsets)
            .contiguous_with(&options.clone().dtype(dtype).copy(CopyPolicy::Always))?;
        Ok(Self::new(Tensor::row_major(buffer, values.dtype, &shape)?, offsets)?)
    }
}
