//! What every job on a GPU starts and ends with.

use super::describe::{Reading, Yield};
use crate::column::job::Content;
use crate::column::reader::Reader;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::cuda::arguments::Nulls;
use crate::memory::cuda::Launch;
use crate::tensor::Options;

pub(super) enum Verdict {
    /// The kernels have been queued, and if they could fail, have ended.
    Done,
    /// In the row that has this position among the job's.
    Fault {
        column: usize,
        position: usize,
    },
    NoKernels,
}

/// `None` unless the kernels can read all these columns on `device`.
pub(super) fn launch(
    columns: &[Reader],
    device: Device,
    options: &Options,
) -> Result<Option<Launch>> {
    if device != Device::Cpu && columns.iter().all(Reader::suits_kernels) {
        Launch::new(device, options.stream.as_ref())
    } else {
        Ok(None)
    }
}

pub(super) fn reading(column: &Reader, content: Content) -> Reading {
    let (dims, ragged_axes) =
        (column.dims().iter().copied().map(Some).collect(), column.chunks().ragged_axes());
    if content == Content::Validity {
        return Reading { dims, ragged_axes, nulls: [Nulls::Filled; 2], yields: Yield::Validity };
    }
    let nulls =
        [0, 1].map(|axis| if column.fill(axis).is_some() { Nulls::Filled } else { Nulls::Faulty });
    Reading {
        dims,
        ragged_axes,
        nulls,
        yields: Yield::Values(column.dtype(), column.fill(0).unwrap_or_default().into()),
    }
}
