//! `arrow_device._native`, the module in the wheel.

mod arguments;
mod loader;
mod to_arrow;
mod to_tensors;

use std::sync::Arc;

use dlpark::ffi::{DLPACK_MAJOR_VERSION, DLPackExchangeAPI};
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyCapsule;

use super::{POOL, type_name};
use crate::memory::{Allocator, scope};

/// An allocator, or the lack of one, for `use_allocator` to set and restore.
#[pyclass(name = "Allocator", module = "arrow_device._native", frozen)]
struct PyAllocator(Option<Arc<dyn Allocator>>);

#[pymethods]
impl PyAllocator {
    /// `framework` is a tensor, its class, or the module that has that class as `Tensor`.
    #[new]
    fn new(framework: &Bound<'_, PyAny>) -> PyResult<Self> {
        if framework.is_none() {
            return Ok(Self(None));
        }
        let class = framework.getattr_opt("Tensor")?.unwrap_or_else(|| framework.clone());
        let refusal = || {
            PyTypeError::new_err(format!(
                "{} offers no allocator through DLPack's C exchange API; PyTorch 2.10 and later does",
                type_name(framework)
            ))
        };
        let capsule = class.getattr_opt("__dlpack_c_exchange_api__")?.ok_or_else(refusal)?;
        let mut api = capsule
            .cast::<PyCapsule>()?
            .pointer_checked(Some(c"dlpack_exchange_api"))?
            .cast::<DLPackExchangeAPI>()
            .as_ptr();
        // SAFETY: by its name the capsule holds a chain of tables that live as long as the process,
        // each starting with its header. The allocator of a known version keeps DLPack's contract
        // and gives new memory. Device work that a framework may have left on it is waited for.
        unsafe {
            while !api.is_null() && (*api).header.version.major != DLPACK_MAJOR_VERSION {
                api = (*api).header.prev_api.cast();
            }
            api.as_ref()
                .and_then(|api| crate::env::from_dlpack_allocator(api.managed_tensor_allocator))
                .map(Some)
                .map(Self)
                .ok_or_else(refusal)
        }
    }

    /// Makes this the thread's allocator, and returns the previous one.
    fn install(&self) -> Self {
        Self(scope::replace(self.0.clone()))
    }
}

/// Limits how many threads work on one copy, the caller's included. 0 restores one for each core.
#[pyfunction]
fn set_max_threads(threads: isize) -> PyResult<()> {
    arguments::count("threads", threads).map(crate::set_max_threads)
}

/// Frees the memory that is kept for later results (at most 512 MiB) and CUDA transfers.
#[pyfunction]
fn release_memory(py: Python<'_>) {
    py.detach(|| {
        POOL.trim(0);
        crate::release_cuda_staging();
    });
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        PyAllocator,
        loader::{PyEpoch, PyLoader, wait_for_loaders},
        release_memory, set_max_threads,
        to_arrow::{from_matrix, from_ragged, to_arrow, to_device, unpad},
        to_tensors::{PyRagged, from_dlpack, pad, take, to_matrix, to_ragged, to_tensor, validity},
    };
    #[pymodule_export]
    use crate::python::{
        array::{PyArray, PyBatch},
        pickle::unpickle,
        tensor::PyTensor,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        // Made now, because a fork while another thread makes it would leave it locked.
        std::sync::LazyLock::force(&super::POOL);
        PyTensor::install(module.py())?;
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
