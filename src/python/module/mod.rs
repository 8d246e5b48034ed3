//! `arrow_device._native`, the module in the wheel.

mod arguments;
mod integers;
mod loader;
mod ragged;
mod share;
mod to_arrow;
mod to_tensors;
mod unpickle;

use std::sync::Arc;

use pyo3::prelude::*;

use super::pools;
use crate::memory::{Allocator, Block, Request, scope};
use crate::{Device, Error, cuda};

/// An allocator, or the lack of one, for `use_allocator` to set and restore.
#[pyclass(name = "Allocator", module = "arrow_device._native", frozen)]
struct PyAllocator(Option<Arc<dyn Allocator>>);

#[pymethods]
impl PyAllocator {
    /// `framework` is a tensor, its class, or the module that has that class as `Tensor`, or "shared".
    #[new]
    fn new(framework: &Bound<'_, PyAny>) -> PyResult<Self> {
        if framework.is_none() {
            return Ok(Self(None));
        }
        if framework.extract::<&str>().is_ok_and(|name| name == "shared") {
            return Ok(Self(Some(share::allocator()?)));
        }
        Ok(Self(Some(Arc::new(Framework(super::dlpack::allocator_of(framework)?)))))
    }

    /// Makes this the thread's allocator, and returns the previous one.
    fn install(&self) -> Self {
        Self(scope::replace(self.0.clone()))
    }
}

/// A framework's allocator, which is passed over for the memory that it refuses to know.
#[derive(Debug)]
struct Framework(Arc<dyn Allocator>);

impl Allocator for Framework {
    fn allocate(&self, request: &Request) -> Result<Block, Error> {
        self.0.allocate(request).map_err(|error| match request.device() {
            // PyTorch has no name for these.
            device @ (Device::CudaPinned | Device::CudaManaged) => {
                Error::UnsupportedDevice { device }
            }
            _ => error,
        })
    }
}

/// A stream, or the lack of one, for `use_stream` to set and restore.
#[pyclass(name = "Stream", module = "arrow_device._native", frozen)]
struct PyStream(Option<Arc<cuda::Stream>>);

#[pymethods]
impl PyStream {
    #[new]
    fn new(handle: Option<usize>, device: &Bound<'_, PyAny>) -> PyResult<Self> {
        let Some(handle) = handle else { return Ok(Self(None)) };
        // SAFETY: as with `__dlpack__`, that it is a live stream of this device is the caller's part.
        Ok(Self(Some(unsafe { cuda::foreign_stream(gpu(device)?, handle) }?)))
    }

    /// Makes this the thread's stream, and returns the previous one.
    fn install(&self) -> Self {
        Self(cuda::replace_scoped_stream(self.0.clone()))
    }
}

fn gpu(device: &Bound<'_, PyAny>) -> PyResult<u32> {
    match arguments::device(device)? {
        Device::Cuda(ordinal) => Ok(ordinal),
        other => {
            Err(Error::invalid(format!("`device` is {other}; give a GPU, such as \"cuda:0\""))
                .into())
        }
    }
}

/// Has the driver compile all our kernels for a GPU now. If it refuses them, copies still work but go by way of the
/// host, and only this call says so: it raises `RuntimeError` with the driver's log.
///
/// ```text
/// >>> import arrow_device as ad, torch
/// >>> if torch.cuda.is_available():
/// ...     ad.load_cuda_kernels("cuda:0")
///
/// ```
#[pyfunction(signature = (device=None), text_signature = "(device='cuda')")]
fn load_cuda_kernels(py: Python<'_>, device: arguments::Argument<'_>) -> PyResult<()> {
    let ordinal = device.map_or_else(|| Ok(cuda::current_ordinal().unwrap_or(0)), |it| gpu(&it))?;
    super::run(py, || crate::load_cuda_kernels(ordinal))
}

/// Limits how many threads work on one copy, the caller's included. 0 restores one for each core.
#[pyfunction]
fn set_max_threads(threads: &Bound<'_, PyAny>) -> PyResult<()> {
    arguments::count("threads", threads).map(crate::set_max_threads)
}

/// Frees the memory that is kept for CUDA transfers, and for later results and batches: at most
/// 512 MiB on each device, or two of the largest results, or what a live loader has in flight. It waits for dropped tensors that a GPU
/// still uses.
#[pyfunction]
fn release_memory(py: Python<'_>) {
    py.detach(|| {
        crate::release_cuda_staging();
        pools::trim();
        crate::memory::trim_heap();
    });
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        PyAllocator, PyStream, load_cuda_kernels,
        loader::{
            PyEpoch, PyLoader, PyProgress, file_columns, find_files, outermost, partitions,
            read_settings, resumed, wait_for_loaders,
        },
        ragged::PyRagged,
        release_memory, set_max_threads,
        share::{describe_shared, map_file, map_shared, share},
        to_arrow::{from_matrix, from_ragged, to_arrow, to_device, unpad},
        to_tensors::{
            from_dlpack, pad, take, to_masked, to_matrix, to_ragged, to_tensor, validity,
        },
        unpickle::unpickle,
    };
    #[pymodule_export]
    use crate::python::{
        array::{PyArray, PyBatch},
        tensor::PyTensor,
        versions::check_version,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // Made now, because a fork while another thread makes it would leave it locked.
        super::pools::results();
        crate::memory::install_fork_handlers();
        PyTensor::install(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
