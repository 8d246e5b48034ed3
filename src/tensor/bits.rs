//! Packing a `bool` tensor into Arrow's bits.

use super::{Options, Tensor, move_bytes};
use crate::device::Device;
use crate::error::Result;
use crate::kernel::{Isa, bits};
use crate::memory::{DeviceBuffer, Request};

impl Tensor {
    /// One bit for each element of a `bool` tensor, in row-major order and on its own device.
    pub(crate) fn pack_bits(&self, options: &Options) -> Result<DeviceBuffer> {
        if !self.device().is_host_accessible() {
            #[cfg(feature = "cuda")]
            if !self.is_empty()
                && let Some(bits) = self.pack_on_gpu(options)?
            {
                return Ok(bits);
            }
            let bits =
                self.to_device_with(Device::Cpu, &options.for_step())?.pack_bits(&Options::new())?;
            return move_bytes(
                bits,
                self.device(),
                &options.inheriting(self.buffer.backend(), self.device()),
            );
        }
        let (isa, request) = (Isa::best(), Request::bytes(self.len().div_ceil(8), Device::Cpu)?);
        let block = self.allocate_result(&request, options)?;
        block.fill(|out| {
            if let Ok(bytes) = self.bytes() {
                return out.share_rows(out.remaining(), 8, |range, out| {
                    bits::pack(isa, &bytes[range.start * 8..bytes.len().min(range.end * 8)], out);
                    Ok(())
                });
            }
            let mut pending = Vec::new();
            self.for_each_piece(&mut |_, piece| {
                pending.extend_from_slice(piece);
                bits::pack(isa, pending.drain(..pending.len() / 8 * 8).as_slice(), out);
                Ok(())
            })?;
            bits::pack(isa, &pending, out);
            Ok(())
        })
    }
}
