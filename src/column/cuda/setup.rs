//! What all jobs on a GPU share: starting a launch, and its outcome.

use super::describe::{Reading, Yield};
use crate::column::input::{Chunk, ResolvedColumn};
use crate::column::job::Content;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::cuda::Family;
use crate::kernel::cuda::arguments::GpuNulls;
use crate::memory::cuda::Launch;
use crate::tensor::Options;

pub(super) enum Verdict {
    /// The kernels have been queued, and if they could fail, have ended.
    Done,
    /// A kernel found a fault in this column, in the row at this position among the job's rows.
    Fault {
        column: usize,
        position: usize,
    },
    NoKernels,
}

impl ResolvedColumn {
    /// Whether the CUDA kernels can read every chunk, and write the result's elements.
    pub(super) fn suits_kernels(&self) -> bool {
        matches!(self.dtype().size(), 1 | 2 | 4 | 8 | 16)
            && self.input().model().suits_kernels()
            && self.input().chunks().iter().all(Chunk::suits_kernels)
    }
}

/// `None` unless the kernels can read all these columns on `device`.
pub(super) fn launch(
    columns: &[ResolvedColumn],
    device: Device,
    options: &Options,
) -> Result<Option<Launch>> {
    let suits = device != Device::Cpu && columns.iter().all(ResolvedColumn::suits_kernels);
    if suits { launch_on(device, options) } else { Ok(None) }
}

/// A launch that can report a fault.
pub(super) fn launch_on(device: Device, options: &Options) -> Result<Option<Launch>> {
    Ok(Launch::new(Family::General, device, options.stream.as_ref())?.map(Launch::with_report))
}

pub(super) fn reading(column: &ResolvedColumn, content: Content) -> Reading {
    let (dims, ragged_axes) =
        (column.dims().iter().copied().map(Some).collect(), column.input().ragged_axes());
    if content == Content::Validity {
        let nulls = [GpuNulls::Filled; 2];
        return Reading { dims, ragged_axes, nulls, yields: Yield::Validity };
    }
    let nulls = [0, 1]
        .map(|axis| if column.fill(axis).is_some() { GpuNulls::Filled } else { GpuNulls::Faulty });
    let yields = Yield::Values(column.dtype(), column.fill(0).unwrap_or_default().into());
    Reading { dims, ragged_axes, nulls, yields }
}
