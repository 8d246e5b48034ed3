//! Filling a new buffer by copies to, from and between CUDA devices.

use std::collections::VecDeque;
use std::sync::Arc;

use super::queue::{Uses, queue};
use super::staging::{self, CHUNK};
use crate::cuda::{self, Stream, memory};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::Out;
use crate::memory::{Block, DeviceBuffer};

/// A buffer that is being written from its start to its end, on one stream.
pub(crate) struct Transfer {
    stream: Arc<Stream>,
    /// Initialised, once the stream has run, up to `filled`.
    target: DeviceBuffer,
    filled: usize,
}

impl Transfer {
    /// The stream for a copy between two devices, one of which is a CUDA device: the caller's
    /// choice, this thread's, or else our own.
    pub(crate) fn stream(
        from: Device,
        to: Device,
        chosen: Option<&Arc<Stream>>,
    ) -> Result<Arc<Stream>> {
        let ordinal = match (from, to) {
            (device, _) | (_, device) if device.is_opaque() => {
                return Err(Error::UnsupportedDevice { device });
            }
            (_, Device::Cuda(ordinal)) | (Device::Cuda(ordinal), _) => ordinal,
            (_, device) => return Err(Error::UnsupportedDevice { device }),
        };
        let scoped = cuda::scoped_stream()
            .filter(|it| [from, to].contains(&Device::Cuda(cuda::ordinal(it))));
        let Some(stream) = chosen.or(scoped.as_ref()) else {
            return if from.is_host_accessible() {
                cuda::upload_stream(ordinal)
            } else {
                cuda::default_stream(ordinal)
            };
        };
        match Device::Cuda(cuda::ordinal(stream)) {
            device if device == from || device == to => Ok(Arc::clone(stream)),
            device => Err(Error::invalid(format!(
                "a stream of {device} cannot copy from {from} to {to}; use one of either device"
            ))),
        }
    }

    pub(crate) fn new(target: Block, stream: Arc<Stream>) -> Self {
        // SAFETY: `finish` hands the buffer out only when writes to all of it are in its fence.
        Self { stream, target: unsafe { target.assume_init() }, filled: 0 }
    }

    /// The buffer, which may still be being written. Its fence knows.
    pub(crate) fn finish(self) -> DeviceBuffer {
        assert_eq!(self.filled, self.target.len());
        self.target
    }

    fn ordinal(&self) -> u32 {
        cuda::ordinal(&self.stream)
    }

    fn take(&mut self, len: usize) -> DeviceBuffer {
        let part = self.target.clone().narrow(self.filled, len);
        self.filled += len;
        part
    }

    /// Appends `source`. Pageable memory on either side is finished with when this returns.
    pub(crate) fn push(&mut self, source: &DeviceBuffer) -> Result<()> {
        match (source.device(), self.target.device()) {
            _ if source.is_empty() => Ok(()),
            (Device::Cpu | Device::Other(_), _) => source
                .as_slice::<u8>()?
                .chunks(CHUNK)
                .try_for_each(|chunk| self.push_with(chunk.len(), |out| out.push_large(chunk))),
            (_, Device::Cpu | Device::Other(_)) => self.download(source),
            _ => {
                let target = self.take(source.len());
                copy(&self.stream, source, &target)
            }
        }
    }

    /// Appends `len` bytes that `write` makes on the host, to a target on a device.
    pub(crate) fn push_with(
        &mut self,
        len: usize,
        write: impl FnOnce(&mut Out<'_>) -> Result<()>,
    ) -> Result<()> {
        let piece = staging::pinned(self.ordinal(), len)?.fill(write)?;
        self.push(&piece)
    }

    /// Appends the `rows` runs of `width` bytes that start `pitch` apart in `source`, which is on
    /// the target's device.
    pub(crate) fn push_rows(
        &mut self,
        source: &DeviceBuffer,
        rows: usize,
        width: usize,
        pitch: usize,
    ) -> Result<()> {
        assert!(
            source.device() == self.target.device() && (rows - 1) * pitch + width <= source.len()
        );
        let target = self.take(rows * width);
        // SAFETY: the runs lie in `source`, and `queue` keeps both buffers and holds writers off.
        queue(&self.stream, Uses::copy(source, &target), || unsafe {
            memory::copy_rows(&self.stream, source.ptr(), target.ptr(), [rows, width, pitch])
        })
    }

    /// Appends zeros.
    pub(crate) fn push_zeros(&mut self, len: usize) -> Result<()> {
        let target = self.take(len);
        if len == 0 {
            Ok(())
        } else if target.device().is_host_accessible() {
            // SAFETY: the range is host memory of the target that nothing else is writing.
            unsafe { target.ptr().write_bytes(0, len) };
            Ok(())
        } else {
            // SAFETY: `queue` keeps the target until the stream has written it.
            queue(
                &self.stream,
                Uses { fills: std::slice::from_ref(&target), ..Uses::default() },
                || unsafe { memory::zero(&self.stream, target.ptr(), len) },
            )
        }
    }

    /// Appends bytes that are said to be on the source's device, and may be on the host instead.
    /// The target is pinned.
    pub(crate) fn push_from_anywhere(&mut self, source: &DeviceBuffer) -> Result<()> {
        let target = self.take(source.len());
        // SAFETY: `queue` keeps both buffers and holds writers off.
        queue(&self.stream, Uses::copy(source, &target), || unsafe {
            memory::copy_from_anywhere(&self.stream, source.ptr(), target.ptr(), source.len())
        })
    }

    /// While one piece is copied out of staging, the next is on its way in.
    fn download(&mut self, source: &DeviceBuffer) -> Result<()> {
        let mut arriving = VecDeque::new();
        for start in (0..source.len()).step_by(CHUNK) {
            let part = source.clone().narrow(start, CHUNK.min(source.len() - start));
            let mut piece =
                Self::new(staging::pinned(self.ordinal(), part.len())?, Arc::clone(&self.stream));
            piece.push(&part)?;
            arriving.push_back(piece.finish());
            if arriving.len() > 1 {
                arriving.pop_front().map_or(Ok(()), |piece| self.land(&piece))?;
            }
        }
        arriving.iter().try_for_each(|piece| self.land(piece))
    }

    fn land(&mut self, piece: &DeviceBuffer) -> Result<()> {
        let (bytes, target) = (piece.as_slice::<u8>()?, self.take(piece.len()));
        // SAFETY: the range is host memory of the target, which nothing else can reach yet.
        let target = unsafe { std::slice::from_raw_parts_mut(target.ptr().cast(), target.len()) };
        Out::fill(target, |out| out.push_large(bytes)).map(drop)
    }
}

fn copy(stream: &Stream, source: &DeviceBuffer, target: &DeviceBuffer) -> Result<()> {
    let (from, to) =
        ((source.device(), source.ptr().cast_const()), (target.device(), target.ptr()));
    // SAFETY: the buffers are equally long, and `queue` keeps both and holds writers off.
    queue(stream, Uses::copy(source, target), || unsafe {
        memory::copy(stream, from, to, source.len())
    })
}
