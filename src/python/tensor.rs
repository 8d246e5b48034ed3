//! The Python `Tensor`.

use std::ffi::c_void;

use dlpark::DlpackFlags;
use dlpark::ffi::{DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLTensor};
use dlpark::python::{DlpackExchangeProducer, install_exchange_api};
use dlpark::versioned::Dlpack;
use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict, PyIterator, PyTuple};

use super::dlpack::{import_after, import_foreign, parse_device};
use super::{buffer, copy_policy, cuda_array, drop_detached, indexing, pools, run};
use crate::cuda;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Result};
use crate::memory::{Lease, deferred, scope};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// A strided array of one element type, on any device.
///
/// Hand it to a framework with `from_dlpack`, or to NumPy with `numpy()`. Neither copies, and nor does
/// indexing it with integers, slices, `...` and None.
#[pyclass(name = "Tensor", module = "arrow_device", frozen, weakref, mapping)]
pub(super) struct PyTensor {
    pub(super) tensor: Tensor,
    /// Fixed when the tensor is made, for every export.
    pub(super) writable: bool,
    /// Python can start writing at any time, also while Rust code has a clone.
    lease: Option<Lease>,
}

impl Drop for PyTensor {
    fn drop(&mut self) {
        if self.tensor.device() != Device::Cpu {
            let tensor = std::mem::replace(&mut self.tensor, Vec::<u8>::new().into());
            drop_detached((tensor, self.lease.take()));
        }
    }
}

/// It is writable if it is the only holder of its memory, as a fresh result is.
impl<'py> IntoPyObject<'py> for Tensor {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(mut self, py: Python<'py>) -> PyResult<Self::Output> {
        let writable = self.can_give_away();
        PyTensor::create(py, self, writable)
    }
}

impl PyTensor {
    fn number<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if self.tensor.shape().is_empty() {
            return self.tolist(py);
        }
        Err(PyTypeError::new_err("only a tensor of rank 0 is a number; index it, or use `tolist`"))
    }

    pub(super) fn create(
        py: Python<'_>,
        tensor: Tensor,
        writable: bool,
    ) -> PyResult<Bound<'_, PyAny>> {
        Self::install(py)?;
        Ok(Bound::new(py, Self { lease: Some(tensor.buffer.lease()), tensor, writable })?
            .into_any())
    }

    pub(super) fn install(py: Python<'_>) -> PyResult<()> {
        static INSTALLED: PyOnceLock<()> = PyOnceLock::new();
        let install = || {
            _ = deferred::AROUND_WAIT.set(|wait| _ = Python::try_attach(|py| py.detach(wait)));
            install_exchange_api::<Self>(py)
        };
        INSTALLED.get_or_try_init(py, install).copied()
    }

    /// PyTorch and pyarrow refuse pinned memory under its own name.
    fn label(&self) -> Device {
        match self.tensor.device() {
            Device::CudaPinned => Device::Cpu,
            device => device,
        }
    }

    fn flags(&self) -> DlpackFlags {
        if self.writable { DlpackFlags::empty() } else { DlpackFlags::READ_ONLY }
    }
}

impl<'py> FromPyObject<'_, 'py> for Tensor {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        Ok(import(&object, true)?.0)
    }
}

/// Any object's tensor, and whether its producer says that writing it changes the object.
pub(super) fn import(object: &Bound<'_, PyAny>, may_copy: bool) -> PyResult<(Tensor, bool)> {
    match object.cast::<PyTensor>() {
        Ok(own) => Ok((own.get().tensor.clone(), own.get().writable)),
        Err(_) => import_foreign(object, may_copy),
    }
}

/// Writes a table's matrix into `out`, any writable DLPack object, and returns that as a tensor.
#[cfg(feature = "extension-module")]
pub(super) fn write_matrix<'py>(
    out: &Bound<'py, PyAny>,
    table: impl FnOnce() -> Result<crate::Table> + Send,
    options: &Options,
) -> PyResult<Bound<'py, PyAny>> {
    // Before 2.1, NumPy's DLPack does not say that an array is writable, and its buffer does.
    let (tensor, writable) = import(out, false)?;
    let is_same = |it: &(Tensor, bool)| {
        it.1 && it.0.ptr() == tensor.ptr() && it.0.strides() == tensor.strides()
    };
    if !writable && !buffer::import(out).ok().flatten().is_some_and(|it| is_same(&it)) {
        return Err(pyo3::exceptions::PyBufferError::new_err(
            "`out` is read-only, or its library does not say that it is writable; give a writable array",
        ));
    }
    run(out.py(), || {
        let is_on_gpu = matches!(tensor.device(), Device::Cuda(_));
        if !is_on_gpu {
            tensor.buffer.check_host()?;
        }
        let table = table()?;
        let matrix = table.matrix_for(&tensor, options)?;
        if is_on_gpu {
            // The caller goes on with `out`, on streams that we cannot see.
            return matrix
                .job(table.num_rows())
                .run_into_gpu(&tensor, options)
                .and_then(|()| tensor.synchronize());
        }
        // SAFETY: its producer lets us write it, `out=` is the caller's word that nothing else uses
        // it, and `matrix_for` found that the table does not.
        matrix.job(table.num_rows()).run_into(&mut unsafe { tensor.grid_unchecked() }?, options)
    })?;
    PyTensor::create(out.py(), tensor, true)
}

/// The stream that a consumer passed to `__dlpack__`.
fn consumers_stream(ordinal: u32, handle: isize) -> Result<std::sync::Arc<cuda::Stream>> {
    // SAFETY: the protocol has the consumer pass a live stream of this device.
    unsafe { cuda::foreign_stream(ordinal, handle.cast_unsigned()) }
}

/// Makes the consumer's stream, or else the host, wait for our work on `tensor`.
fn order(py: Python<'_>, tensor: &Tensor, device: Device, stream: Option<isize>) -> PyResult<()> {
    match (device, stream) {
        _ if !tensor.buffer.has_pending_work() => Ok(()),
        (Device::Cuda(_), Some(-1)) => Ok(()),
        (Device::Cuda(ordinal), stream) => {
            Ok(tensor.buffer.lend_to(&*consumers_stream(ordinal, stream.unwrap_or(1))?)?)
        }
        _ => run(py, || tensor.buffer.wait(true)),
    }
}

#[pymethods]
impl PyTensor {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.shape())
    }

    /// The step along each axis, in elements.
    #[getter]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.tensor.strides())
    }

    /// The number of axes.
    #[getter]
    fn ndim(&self) -> usize {
        self.tensor.rank()
    }

    /// The element type's name, such as "float32".
    #[getter]
    fn dtype(&self) -> String {
        self.tensor.dtype().to_string()
    }

    /// Where the memory lives, such as "cpu" or "cuda:0".
    #[getter]
    fn device(&self) -> String {
        self.tensor.device().to_string()
    }

    /// The name of each axis, if any has one.
    #[getter]
    fn dim_names<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyTuple>>> {
        self.tensor.dim_names().map(|names| PyTuple::new(py, names)).transpose()
    }

    /// Whether consumers may write. PyTorch writes regardless, into whatever this is a view of.
    #[getter]
    fn writable(&self) -> bool {
        self.writable
    }

    /// The address of the first element, on whichever device.
    fn data_ptr(&self) -> usize {
        self.tensor.device_ptr().map_or_else(
            || self.tensor.host_ptr().map_or(0, <*const u8>::addr),
            <*const c_void>::addr,
        )
    }

    /// This tensor if its elements are adjacent in row-major order, else such a copy.
    fn contiguous<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let tensor = &slf.get().tensor;
        match tensor.obstacle() {
            None => Ok(slf.clone().into_any()),
            Some(_) => run(slf.py(), || tensor.contiguous())?.into_pyobject(slf.py()),
        }
    }

    /// The bytes that the elements take.
    #[getter]
    fn nbytes(&self) -> u128 {
        self.tensor.len() as u128 * self.tensor.dtype().size() as u128
    }

    /// The tensor as a NumPy array over the same memory.
    fn numpy<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        Self::__array__(slf, None, None)
    }

    /// The values as nested lists of Python's numbers, from any device.
    fn tolist<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        if let Some(list) = indexing::to_list(py, &self.tensor)? {
            return Ok(list);
        }
        let on_host = run(py, || self.tensor.to_device(Device::Cpu))?.into_pyobject(py)?;
        on_host.call_method0("numpy")?.call_method0("tolist")
    }

    fn __getitem__<'py>(&self, key: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        Self::create(key.py(), indexing::view(&self.tensor, key)?, self.writable)
    }

    fn __len__(&self) -> PyResult<usize> {
        self.tensor
            .shape()
            .first()
            .copied()
            .ok_or_else(|| PyTypeError::new_err("a tensor of rank 0 has no length"))
    }

    // An element that indexing gives has rank 0, and behaves as its number.
    fn __int__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        py.get_type::<pyo3::types::PyInt>().call1((self.number(py)?,))
    }

    fn __float__(&self, py: Python<'_>) -> PyResult<f64> {
        self.number(py)?.extract()
    }

    fn __bool__(&self, py: Python<'_>) -> PyResult<bool> {
        self.tensor.shape().first().map_or_else(|| self.number(py)?.is_truthy(), |&len| Ok(len > 0))
    }

    fn __eq__<'py>(&self, other: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyAny>> {
        let py = other.py();
        match self.tensor.shape() {
            [] => self.number(py)?.rich_compare(other, pyo3::basic::CompareOp::Eq),
            _ => Ok(py.NotImplemented().into_bound(py)),
        }
    }

    fn __hash__(slf: &Bound<'_, Self>) -> usize {
        slf.as_ptr().addr() >> 4
    }

    /// NumPy's rows. Without this, pandas would take a tensor for one value.
    fn __iter__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyIterator>> {
        Self::__array__(slf, None, None)?.try_iter()
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        let values = run(py, || Ok(self.tensor.preview()))?
            .map_or_else(String::new, |values| format!(", values={values}"));
        let access = if self.writable { "" } else { ", read-only" };
        Ok(format!(
            "Tensor(shape={}, dtype={}, device={}{access}{values})",
            self.shape(py)?,
            self.dtype(),
            self.device()
        ))
    }

    /// For Numba, cuDF and XGBoost. Only a tensor on a GPU has it.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        cuda_array::describe(py, &self.tensor, self.writable)
    }

    fn __dlpack_device__(&self) -> (u32, i32) {
        DLDevice::from(self.label()).into()
    }

    /// Exports the tensor as the array API standard describes.
    ///
    /// A consumer that knows only legacy capsules, which have no read-only flag, gets a copy of a
    /// read-only tensor.
    #[pyo3(signature = (*, stream=None, max_version=None, dl_device=None, copy=None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let own = match (self.label(), stream) {
            // PyTorch refuses managed memory under its own name, and like NumPy gives no stream for it.
            (Device::CudaManaged, None) => Device::Cpu,
            (label, _) => label,
        };
        let device = dl_device.map_or(Ok(own), |device| parse_device(&device))?;
        match (device, stream) {
            (Device::Cuda(_), Some(..=-2 | 0)) => {
                return Err(PyValueError::new_err(
                    "a CUDA stream is its handle, or 1 for the default one, 2 for the thread's, or -1 for none",
                ));
            }
            (Device::Cpu, Some(_)) if self.tensor.device() == device => {
                return Err(PyValueError::new_err("the CPU has no streams; pass stream=None"));
            }
            _ => {}
        }
        let legacy = max_version.is_none_or(|(major, _)| major == 0);
        let obstacle = if self.tensor.device().serves(device) {
            (legacy && !self.writable && !self.tensor.passes_as_legacy())
                .then_some(CopyReason::ReadOnly)
        } else {
            Some(CopyReason::Device)
        };
        let copied;
        let (tensor, flags) = if copy_policy(copy).decide(obstacle)? {
            copied = copy_for(py, &self.tensor, device, stream)?;
            (&copied, DlpackFlags::IS_COPIED)
        } else {
            (&self.tensor, self.flags())
        };
        order(py, tensor, device, stream)?;
        if legacy {
            tensor.export::<DLManagedTensor>(device, flags).into_pyobject(py)
        } else {
            tensor.export::<DLManagedTensorVersioned>(device, flags).into_pyobject(py)
        }
    }

    /// The tensor as a NumPy array, without a copy. bfloat16 and the 8-bit floats need `ml_dtypes`.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(
        slf: &Bound<'py, Self>,
        dtype: Option<Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let (py, Self { tensor, writable, .. }) = (slf.py(), slf.get());
        if !tensor.device().is_host_accessible() {
            return Err(PyTypeError::new_err(format!(
                "NumPy cannot read memory on {}; use to_device(tensor, \"cpu\") first",
                tensor.device()
            )));
        }
        let (numpy, name) = (py.import("numpy")?, tensor.dtype().to_string());
        let mut array = if name == "bfloat16" || name.starts_with("float8") {
            let lacking = |_| {
                PyTypeError::new_err(format!(
                    "NumPy has {name} only with the ml_dtypes package; install it, or give another `dtype` to the call that makes the tensor"
                ))
            };
            let dtype = py
                .import("ml_dtypes")
                .and_then(|module| module.getattr(&*name))
                .map_err(lacking)?;
            let bits = tensor.reinterpret(if tensor.dtype().size() == 1 {
                DType::U8
            } else {
                DType::U16
            })?;
            Self::create(py, bits, *writable)?
                .call_method0("numpy")?
                .call_method1("view", (dtype,))?
        } else {
            order(py, tensor, Device::Cpu, None)?;
            tensor.buffer.mark_exported();
            buffer::to_numpy(slf, tensor, *writable)?
                .map_or_else(|| numpy.call_method1("from_dlpack", (slf,)), Ok)?
        };
        if dtype.is_some() && copy.is_none() {
            array = numpy.call_method1("asarray", (array, dtype))?;
        } else if dtype.is_some() || copy == Some(true) {
            array = numpy.call_method(
                "array",
                (array, dtype),
                Some(&[("copy", copy)].into_py_dict(py)?),
            )?;
        }
        Ok(array)
    }

    /// For `jax.numpy.asarray`, which would otherwise take `dtype` for one of NumPy's.
    fn __jax_array__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let jax = slf.py().import("jax.numpy")?;
        if slf.get().tensor.device().is_host_accessible() {
            return jax.call_method1("asarray", (Self::__array__(slf, None, None)?,));
        }
        jax.call_method1("from_dlpack", (Self::contiguous(slf)?,))
    }

    fn __reduce_ex__<'py>(&self, py: Python<'py>, protocol: u8) -> PyResult<Bound<'py, PyTuple>> {
        super::pickle::reduce_tensor(py, &self.tensor, self.writable, protocol)
    }
}

/// A copy for a consumer on `device`, made on its stream if it named one.
fn copy_for(
    py: Python<'_>,
    tensor: &Tensor,
    device: Device,
    stream: Option<isize>,
) -> PyResult<Tensor> {
    let mut options = Options::new().copy(CopyPolicy::Always);
    if let (Device::Cuda(ordinal), Some(handle @ 1..)) = (device, stream) {
        options.stream = cuda::IS_BUILT.then(|| consumers_stream(ordinal, handle)).transpose()?;
    }
    let copy = run(py, || Ok(tensor.to_device_with(device, &options)))?;
    copy.map_err(|error| match error {
        crate::Error::CudaUnavailable { .. } | crate::Error::NoSuchDevice { .. } => {
            pyo3::exceptions::PyBufferError::new_err(error.to_string())
        }
        error => error.into(),
    })
}

// SAFETY: exports are valid DLPack tensors, and the stream that `current_work_stream` names waits
// for our work on them.
unsafe impl DlpackExchangeProducer for PyTensor {
    fn managed_tensor_no_sync(&self, py: Python<'_>) -> PyResult<Dlpack> {
        order(py, &self.tensor, self.label(), None)?;
        Ok(self.tensor.export(self.label(), self.flags()))
    }

    /// The default stream.
    fn current_work_stream(_: Python<'_>, _: DLDevice) -> PyResult<*mut c_void> {
        Ok(std::ptr::null_mut())
    }

    fn allocate(prototype: &DLTensor) -> Result<Dlpack, String> {
        let allocate = |request: &_| {
            scope::with_allocator(Some(pools::results()), || scope::allocate(request, None, None))
        };
        // SAFETY: the exchange API's caller passes a valid prototype.
        unsafe { crate::env::allocate_like(prototype, allocate) }.map_err(|error| error.to_string())
    }

    fn from_managed_tensor_no_sync(py: Python<'_>, managed: Dlpack) -> PyResult<Py<Self>> {
        Ok(import_after(managed, None)?.into_pyobject(py)?.cast_into()?.unbind())
    }
}
