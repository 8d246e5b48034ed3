//! Running a copy job on the device where its data is.

use std::borrow::Cow;

use super::chunks::{Chunks, Rows};
use super::field::{ArrowOptions, ColumnKind};
use super::job::{Content, Form, Job};
use super::reader::Reader;
use super::{device, host};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::Grid;
use crate::tensor::{Options, Tensor};

pub(super) fn execute(job: &Job<'_>, options: &Options) -> Result<Tensor> {
    let device = job.device();
    if device == Device::Cpu {
        return on_host(job, options);
    }
    if job.rows.len() == 0 {
        return Tensor::row_major(
            job.allocate(device, options)?.into_zeroed()?,
            job.dtype,
            &job.shape,
        );
    }
    let columns = for_kernels(job, device, options);
    if let Some(result) = device::run(&Job { columns: &columns, ..job.clone() }, options)? {
        return Ok(result);
    }
    let upload = Options { allocator: options.allocator.clone(), ..options.for_step() };
    by_way_of_host(job, options, |job| on_host(job, &options.for_step()))?
        .to_device_with(device, &upload)
}

impl Job<'_> {
    /// Runs a matrix job into host memory that the caller has.
    pub(crate) fn run_into(&self, grid: &mut Grid<'_>, options: &Options) -> Result<()> {
        by_way_of_host(self, options, |job| host::matrix::write(job, grid))
    }

    /// Runs a matrix job into a tensor on a GPU, which the caller may write.
    pub(crate) fn run_into_gpu(&self, out: &Tensor, options: &Options) -> Result<()> {
        let columns = for_kernels(self, out.device(), options);
        if self.rows.len() == 0
            || (out.buffer.suits_kernels()
                && device::write_matrix(&Job { columns: &columns, ..self.clone() }, out, options)?)
        {
            return Ok(());
        }
        by_way_of_host(self, options, |job| on_host(job, &options.for_step()))?;
        Err(Error::NotOnHost { device: out.device() })
    }
}

fn on_host(job: &Job<'_>, options: &Options) -> Result<Tensor> {
    let block = job.allocate(Device::Cpu, options)?;
    Tensor::row_major(block.fill(|out| host::run(job, out))?, job.dtype, &job.shape)
}

/// For what the kernels cannot read, or a driver that refuses them.
fn by_way_of_host<T>(
    job: &Job<'_>,
    options: &Options,
    run: impl FnOnce(&Job<'_>) -> Result<T>,
) -> Result<T> {
    if job.device() == Device::Cpu {
        return run(job);
    }
    let columns =
        job.columns.iter().map(|column| column.fetched(job.content == Content::Values, options));
    run(&Job { columns: &columns.collect::<Result<Vec<Reader>>>()?, ..job.clone() })
}

/// A matrix's columns, of which the host has converted those that the kernels cannot read. If that
/// fails they stay as they are, so that the host reports the matrix's first error.
fn for_kernels<'a>(job: &Job<'a>, device: Device, options: &Options) -> Cow<'a, [Reader]> {
    if !matches!(job.form, Form::Matrix { .. }) || job.columns.iter().all(Reader::suits_kernels) {
        return job.columns.into();
    }
    let step = options.for_step();
    let convert = |column: &Reader| {
        if column.suits_kernels() {
            return Ok(column.clone());
        }
        let rows = column.chunks().len();
        let job = Job::new(column, column.all(), Form::Stacked, &[rows], 0);
        let values = by_way_of_host(&job, options, |job| on_host(job, &step))?;
        let values =
            column.chunks().row_type().arrange(values, 1, 0)?.to_device_with(device, &step)?;
        let lists = ArrowOptions::new().kind(ColumnKind::FixedSizeList).bool8(true);
        let array = values.reshape(&[rows, column.width(0)])?.to_device_array("", &lists)?;
        Reader::new(
            Chunks::collect(&array.field().clone(), [Ok(array.into())], Rows::Uniform, &step)?,
            &step,
        )
    };
    job.columns
        .iter()
        .map(convert)
        .collect::<Result<Vec<_>>>()
        .map_or(job.columns.into(), Cow::Owned)
}
