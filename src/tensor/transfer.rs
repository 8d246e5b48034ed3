//! Moving a tensor to another device.

use super::copy::pieces;
use super::{CopyPolicy, Options, Tensor};
use crate::cuda;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::memory::cuda::{CHUNK, Transfer};
use crate::memory::{DeviceBuffer, Request};

impl Tensor {
    /// This tensor if its memory serves `device` already, else a row-major copy there.
    ///
    /// Pinned and managed memory serve `Device::Cpu`. A copy to a CUDA device or to pinned memory
    /// may still be running when this returns, and whatever reads the result waits for it.
    ///
    /// ```
    /// use arrow_device::{Device, Tensor};
    ///
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// let there = Tensor::from(vec![1, 2]).to_device(device)?;
    /// assert_eq!((there.device(), there.to_device(Device::Cpu)?.to_vec::<i32>()?), (device, vec![1, 2]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::CudaUnavailable`], [`Error::NoSuchDevice`] or [`Error::UnsupportedDevice`] if
    /// either device cannot be used, [`Error::OutOfMemory`], or [`Error::Cuda`].
    pub fn to_device(&self, device: Device) -> Result<Self> {
        self.to_device_with(device, &Options::new())
    }

    /// Like [`to_device`](Self::to_device), and can also cast, force or forbid the copy, and choose
    /// its allocator, stream and [backend](Options::backend).
    ///
    /// ```
    /// use arrow_device::{DType, Device, Options, Tensor};
    ///
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// let there = Tensor::from(vec![0.5_f64]).to_device_with(device, &Options::new().dtype(DType::F16))?;
    /// assert_eq!((there.device(), there.dtype()), (device, DType::F16));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Those of [`to_device`](Self::to_device) and [`contiguous_with`](Self::contiguous_with), and
    /// a stream of neither device.
    pub fn to_device_with(&self, device: Device, options: &Options) -> Result<Self> {
        options.check_backend()?;
        let obstacle = match options.dtype {
            _ if !self.device().serves(device) => Some(CopyReason::Device),
            Some(dtype) if dtype != self.dtype => Some(CopyReason::Cast),
            _ => None,
        };
        if options.copy.decide(obstacle)? {
            self.copy_to(device, options)
        } else {
            Ok(self.clone())
        }
    }

    /// Blocks until transfers into this tensor have ended. Reading it on the host does that too.
    ///
    /// # Errors
    /// [`Error::Cuda`] if the driver reports a failure.
    pub fn synchronize(&self) -> Result<()> {
        self.buffer.synchronize()
    }

    /// A row-major copy on `device`.
    pub(super) fn copy_to(&self, device: Device, options: &Options) -> Result<Self> {
        let source = self.buffer.backend();
        let is_on_backend = source.is_some();
        let options = &options.inheriting(source, device).copy(CopyPolicy::Always);
        let dtype = options.dtype.unwrap_or(self.dtype);
        let buffer = if is_on_backend || options.backend_for(device).is_some() {
            self.copy_through_backend(device, dtype, options)?
        } else if self.is_empty() {
            self.cast_to(dtype)?;
            self.allocate(device, dtype, options)?.into_zeroed()?
        } else if self.device().is_host_accessible() && device.is_host_accessible() {
            self.copy_on_host(device, dtype, options)?
        } else {
            self.transfer(device, options)?
        };
        Ok(Self { names: self.names.clone(), ..Self::row_major(buffer, dtype, self.shape())? })
    }

    /// The row-major bytes on `device`, where this tensor's device or that one has a backend.
    fn copy_through_backend(
        &self,
        device: Device,
        dtype: DType,
        options: &Options,
    ) -> Result<DeviceBuffer> {
        let (span, target) = (self.clone().into_span(), options.backend_for(device));
        let is_on_backend = span.backend().is_some();
        if is_on_backend && self.is_contiguous() && dtype == self.dtype {
            if let Some(target) = target {
                return target.receive(&span);
            } else if device.is_host_accessible() {
                return span.download(
                    &Request::new(self.shape(), dtype, device)?,
                    options.allocator.as_ref(),
                );
            }
        }
        let on_host = if is_on_backend {
            let request = Request::new(&[span.len() / self.dtype.size()], self.dtype, Device::Cpu)?;
            Self::new(span.download(&request, None)?, self.dtype, self.layout.rebased())?
        } else {
            self.to_device_with(Device::Cpu, &options.for_step())?
        };
        match target {
            Some(target) => {
                target.receive(&on_host.contiguous_with(&Options::new().dtype(dtype))?.into_span())
            }
            None => Ok(on_host.copy_to(device, options)?.buffer),
        }
    }

    /// The row-major bytes on `device`, for a tensor with elements that the host cannot just copy.
    fn transfer(&self, device: Device, options: &Options) -> Result<DeviceBuffer> {
        let stream = Transfer::stream(self.device(), device, options.stream.as_ref())?;
        let start = || {
            Ok::<_, Error>(Transfer::new(
                self.allocate(device, self.dtype, options)?,
                stream.clone(),
            ))
        };
        let step = options.for_step();
        let casts = options.dtype.is_some_and(|dtype| dtype != self.dtype);
        let size = self.dtype.size();

        if self.is_contiguous() && !casts {
            let mut transfer = start()?;
            transfer.push(&self.clone().into_span())?;
            return Ok(transfer.finish());
        }
        if self.device().is_host_accessible() {
            if casts {
                return self
                    .copy_to(Device::Cpu, &Options { dtype: options.dtype, ..step })?
                    .transfer(device, options);
            }
            let mut transfer = start()?;
            pieces(&self.layout, (CHUNK / size).max(1), &mut |part| {
                transfer.push_with(part.len() * size, |out| self.gather(part, out))
            })?;
            return Ok(transfer.finish());
        }
        // The elements are put in order where they are, and only then travel.
        let here =
            options.stream.clone().filter(|it| Device::Cuda(cuda::ordinal(it)) == self.device());
        let is_last = device == self.device();
        let first =
            Options { stream: here.clone(), ..if is_last { options.clone() } else { step } };
        let dtype = options.dtype.unwrap_or(self.dtype);
        #[cfg(feature = "cuda")]
        let ordered = self.copy_on_gpu(dtype, &first)?;
        #[cfg(not(feature = "cuda"))]
        let ordered = None;
        let ordered =
            if ordered.is_none() && !casts { self.copy_pitched(&first)? } else { ordered };
        match ordered {
            Some(ordered) if is_last => return Ok(ordered),
            Some(ordered) => {
                let mut transfer = Transfer::new(self.allocate(device, dtype, options)?, stream);
                return transfer.push(&ordered).map(|()| transfer.finish());
            }
            None => {}
        }
        // Without our kernels it goes by way of the host, with whatever lies between the elements.
        let span = self.clone().into_span();
        let step = Options { stream: here, ..Options::new() };
        let bytes = Self::row_major(span.clone(), self.dtype, &[span.len() / size])?
            .transfer(Device::Cpu, &step)?;
        let on_host = Self::new(bytes, self.dtype, self.layout.rebased())?;
        let stream =
            options.stream.clone().filter(|stream| Device::Cuda(cuda::ordinal(stream)) == device);
        let allocator = options
            .allocator
            .clone()
            .or_else(|| self.buffer.allocator().filter(|_| device == self.device()).cloned());
        Ok(on_host.copy_to(device, &Options { stream, allocator, ..options.clone() })?.buffer)
    }

    /// The row-major bytes on the same GPU, if the driver can gather them in one copy.
    fn copy_pitched(&self, options: &Options) -> Result<Option<DeviceBuffer>> {
        let Some([rows, width, pitch]) = self.pitched_rows() else { return Ok(None) };
        let stream = Transfer::stream(self.device(), self.device(), options.stream.as_ref())?;
        let mut transfer =
            Transfer::new(self.allocate(self.device(), self.dtype, options)?, stream);
        match transfer.push_rows(&self.clone().into_span(), rows, width, pitch) {
            Err(error) if cuda::memory::is_refused_pitch(&error) => Ok(None),
            outcome => outcome.map(|()| Some(transfer.finish())),
        }
    }

    /// The number, width and pitch in bytes of evenly spaced runs with gaps.
    fn pitched_rows(&self) -> Option<[usize; 3]> {
        let (rows, pitch, width) = match self.layout.merged()[..] {
            [(rows, pitch)] => (rows, pitch, 1),
            [(rows, pitch), (width, 1)] => (rows, pitch, width),
            _ => return None,
        };
        let (pitch, width) =
            (usize::try_from(pitch).ok()? * self.dtype.size(), width * self.dtype.size());
        (width < pitch && i32::try_from(pitch).is_ok()).then_some([rows, width, pitch])
    }
}

/// A buffer's bytes on `device`, which takes a copy unless they are there.
pub(crate) fn move_bytes(
    bytes: DeviceBuffer,
    device: Device,
    options: &Options,
) -> Result<DeviceBuffer> {
    let (len, options) = (bytes.len(), options.clone().copy(CopyPolicy::IfNeeded));
    let bytes = Tensor::row_major(bytes, DType::U8, &[len])?;
    Ok(bytes.to_device_with(device, &Options { dtype: None, ..options })?.into_span())
}
