//! Running a copy job for the device where its data is.

use super::host;
use super::job::{Content, Form, Job};
use super::reader::Reader;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::Grid;
use crate::memory::{Request, scope};
use crate::tensor::{Options, Tensor};

pub(super) fn execute(job: &Job<'_>, options: &Options) -> Result<Tensor> {
    match job.device() {
        Device::Cpu => on_host(job, options),
        device => {
            let result = by_way_of_host(job, options, |job| on_host(job, &options.for_step()))?;
            let upload = Options { allocator: options.allocator.clone(), ..options.for_step() };
            result.to_device_with(device, &upload)
        }
    }
}

impl Job<'_> {
    /// Runs a matrix job into host memory that the caller has.
    pub(crate) fn run_into(&self, grid: &mut Grid<'_>, options: &Options) -> Result<()> {
        by_way_of_host(self, options, |job| host::matrix::write(job, grid))
    }
}

fn on_host(job: &Job<'_>, options: &Options) -> Result<Tensor> {
    // A copy of one column's values comes from the allocator that made those.
    let inherited = || {
        let is_copy = job.content == Content::Values && !matches!(job.form, Form::Matrix { .. });
        let chunk = job.columns.first().filter(|_| is_copy)?.chunks().list().first()?;
        chunk.rows().leaf().buffers().last()?.to_buffer().allocator().cloned()
    };
    let request = Request::new(&job.shape, job.dtype, Device::Cpu)?;
    let block = scope::allocate_with(&request, options.allocator.as_ref(), inherited)?;
    Tensor::row_major(block.fill(|out| host::run(job, out))?, job.dtype, &job.shape)
}

/// There are no kernels for a GPU, so its values are downloaded for the host's.
fn by_way_of_host<T>(
    job: &Job<'_>,
    options: &Options,
    run: impl FnOnce(&Job<'_>) -> Result<T>,
) -> Result<T> {
    if job.device() == Device::Cpu || job.content == Content::Validity {
        return run(job);
    }
    let columns = job.columns.iter().map(|column| column.fetched(options));
    run(&Job { columns: &columns.collect::<Result<Vec<Reader>>>()?, ..job.clone() })
}
