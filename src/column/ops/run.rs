//! Running a job: as a view if there is one, else as a copy on the device where its data is.

#[cfg(feature = "cuda")]
use crate::column::cuda;
use crate::column::host;
use crate::column::job::Job;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::Grid;
use crate::tensor::{Options, Tensor};

impl Job<'_> {
    /// The job's tensor, on the device where its data is.
    pub(crate) fn run(&self, options: &Options) -> Result<Tensor> {
        if let Some(view) = self.view(options)? {
            return Tensor::row_major(view, self.dtype, &self.shape);
        }
        let device = self.device();
        if device == Device::Cpu {
            return host::to_tensor(self, options);
        }
        if matches!(device, Device::Cuda(_)) && self.rows.len() == 0 {
            let empty = self.allocate(device, options)?.into_zeroed()?;
            return Tensor::row_major(empty, self.dtype, &self.shape);
        }
        #[cfg(feature = "cuda")]
        if let Device::Cuda(_) = device
            && let Some(result) = cuda::run(self, options)?
        {
            return Ok(result);
        }
        // No kernel serves, so the values are downloaded and the result is uploaded.
        let backend = self.columns.iter().find_map(|column| column.input().backend());
        let upload = options.for_upload().inheriting(backend, device);
        host::to_tensor(self, &options.for_step())?.to_device_with(device, &upload)
    }

    /// Runs a matrix job into host memory that the caller has.
    pub(crate) fn run_into(&self, grid: &mut Grid<'_>, options: &Options) -> Result<()> {
        host::write_matrix(self, grid, options)
    }

    /// Runs a matrix job into a tensor on a GPU, which the caller may write.
    pub(crate) fn run_into_gpu(&self, out: &Tensor, options: &Options) -> Result<()> {
        if self.rows.len() == 0 {
            return Ok(());
        }
        #[cfg(feature = "cuda")]
        if cuda::write_matrix(self, out, options)? {
            return Ok(());
        }
        // A missing driver or a fault in the data is a better reason than the one below.
        crate::cuda::stream_for(out.device())?;
        host::to_tensor(self, &options.for_step())?;
        Err(Error::NotOnHost { device: out.device() })
    }
}
