//! The Python `Array` and `Batch`.

use std::ffi::CStr;

use arrow_array::ffi::FFI_ArrowArray;
use arrow_schema::{DataType, Field};
use pyo3::exceptions::{PyAttributeError, PyNotImplementedError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyCapsule, PyDict, PyIterator, PyTuple};

use super::{capsules, copy_policy, cuda_array, drop_detached, run};
use crate::array::DeviceArray;
use crate::array::schema::export_field;
use crate::device::Device;
use crate::error::Error;
use crate::table::batch::columns;
use crate::tensor::{CopyPolicy, Options};

/// An Arrow array with its field, on any device. `pyarrow.array` takes it without a copy.
#[pyclass(name = "Array", module = "arrow_device", frozen, weakref)]
pub(super) struct PyArray(pub(super) DeviceArray);

/// An Arrow record batch on any device. `pyarrow.record_batch` takes it without a copy.
#[pyclass(name = "Batch", module = "arrow_device", frozen, weakref)]
pub(super) struct PyBatch(pub(super) DeviceArray);

/// A struct that cannot be null is a record batch, as in Arrow's C interface.
impl<'py> IntoPyObject<'py> for DeviceArray {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        if columns(self.field()).is_ok() && !self.field().is_nullable() {
            Ok(Bound::new(py, PyBatch(self))?.into_any())
        } else {
            Ok(Bound::new(py, PyArray(self))?.into_any())
        }
    }
}

type Capsule<'py> = Bound<'py, PyCapsule>;

/// Dropping the value releases it, unless a consumer has moved it out.
fn capsule<'py>(
    py: Python<'py>,
    value: impl Send + 'static,
    name: &'static CStr,
) -> PyResult<Capsule<'py>> {
    PyCapsule::new_with_value(py, value, name)
}

fn check_keywords(keywords: Option<&Bound<'_, PyDict>>) -> PyResult<()> {
    match keywords.into_iter().flatten().find(|(_, value)| !value.is_none()) {
        Some((name, _)) => {
            Err(PyNotImplementedError::new_err(format!("the keyword {name} is not supported")))
        }
        None => Ok(()),
    }
}

/// A field's type, with its extension and a tensor's shape.
fn describe(field: &Field) -> String {
    match (field.extension_type_name(), crate::RowType::of(field)) {
        (None, _) => field.data_type().to_string(),
        (Some(name), Ok(row)) => format!("{name}<{row:?}>"),
        (Some(name), Err(_)) => format!("{name}<{}>", field.data_type()),
    }
}

/// The protocol lets a producer pass over a requested schema, which the consumer then casts to. One with
/// other columns asks for other data.
fn check_request(array: &DeviceArray, requested: Option<Bound<'_, PyAny>>) -> PyResult<()> {
    let Some(requested) = requested.and_then(|it| capsules::read_field(&it).ok()) else {
        return Ok(());
    };
    let count = |field: &Field| {
        if let DataType::Struct(fields) = field.data_type() { Some(fields.len()) } else { None }
    };
    match (count(array.field()), count(&requested)) {
        (Some(own), Some(wanted)) if own != wanted => Err(PyValueError::new_err(format!(
            "the data has {own} fields, and the requested schema has {wanted}; take it as it is, and then select"
        ))),
        _ => Ok(()),
    }
}

macro_rules! arrow_methods {
    ($class:ident { $($own:tt)* }) => {
        impl Drop for $class {
            fn drop(&mut self) {
                if self.0.device() != Device::Cpu {
                    drop_detached(self.0.take_memory());
                }
            }
        }

        #[pymethods]
        impl $class {
            $($own)*

            /// Where the buffers live, such as "cpu" or "cuda:0".
            #[getter]
            fn device(&self) -> String {
                self.0.device().to_string()
            }

            fn __len__(&self) -> usize {
                self.0.len()
            }

            fn __arrow_c_schema__<'py>(&self, py: Python<'py>) -> PyResult<Capsule<'py>> {
                capsule(py, export_field(self.0.field())?, c"arrow_schema")
            }

            #[pyo3(signature = (requested_schema=None))]
            fn __arrow_c_array__<'py>(&self, py: Python<'py>, requested_schema: Option<Bound<'py, PyAny>>) -> PyResult<(Capsule<'py>, Capsule<'py>)> {
                check_request(&self.0, requested_schema)?;
                self.0.check_host()?;
                let array = run(py, || self.0.export(Device::Cpu))?.into_plain();
                Ok((self.__arrow_c_schema__(py)?, capsule(py, array, c"arrow_array")?))
            }

            #[pyo3(signature = (requested_schema=None, **kwargs))]
            fn __arrow_c_device_array__<'py>(&self, py: Python<'py>, requested_schema: Option<Bound<'py, PyAny>>, kwargs: Option<&Bound<'py, PyDict>>) -> PyResult<(Capsule<'py>, Capsule<'py>)> {
                check_request(&self.0, requested_schema)?;
                check_keywords(kwargs)?;
                let array = run(py, || self.0.export(self.0.label()))?;
                Ok((self.__arrow_c_schema__(py)?, capsule(py, array, c"arrow_device_array")?))
            }

            #[pyo3(signature = (requested_schema=None))]
            fn __arrow_c_stream__<'py>(&self, py: Python<'py>, requested_schema: Option<Bound<'py, PyAny>>) -> PyResult<Capsule<'py>> {
                check_request(&self.0, requested_schema)?;
                self.0.check_host()?;
                capsule(py, self.0.clone().into_stream().export::<(), FFI_ArrowArray>(()), c"arrow_array_stream")
            }

            #[pyo3(signature = (requested_schema=None, **kwargs))]
            fn __arrow_c_device_stream__<'py>(&self, py: Python<'py>, requested_schema: Option<Bound<'py, PyAny>>, kwargs: Option<&Bound<'py, PyDict>>) -> PyResult<Capsule<'py>> {
                check_request(&self.0, requested_schema)?;
                check_keywords(kwargs)?;
                capsule(py, self.0.clone().into_stream().into_ffi(), c"arrow_device_array_stream")
            }

            fn __reduce_ex__<'py>(&self, py: Python<'py>, protocol: u8) -> PyResult<Bound<'py, PyTuple>> {
                super::pickle::reduce_array(py, &self.0, protocol)
            }
        }
    };
}

arrow_methods!(PyArray {
    /// The field's name.
    #[getter]
    fn name(&self) -> &str {
        self.0.field().name()
    }

    /// The Arrow type, as text.
    #[getter(r#type)]
    fn arrow_type(&self) -> String {
        describe(self.0.field())
    }

    /// What `to_tensor` gives, as a NumPy array.
    #[pyo3(signature = (dtype=None, copy=None))]
    fn __array__<'py>(&self, py: Python<'py>, dtype: Option<Bound<'py, PyAny>>, copy: Option<bool>) -> PyResult<Bound<'py, PyAny>> {
        let options = Options::new().copy(copy_policy(copy.filter(|copy| !copy)));
        run(py, || self.0.to_tensor(&options))?.into_pyobject(py)?.call_method1("__array__", (dtype, copy))
    }

    /// For Numba, cuDF and XGBoost. Only an array of numbers on a GPU, of which `to_tensor` gives a view, has it.
    #[getter]
    fn __cuda_array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let lacking = |reason| PyAttributeError::new_err(format!("this array has no `__cuda_array_interface__`: {reason}"));
        let has_numbers = crate::RowType::of(self.0.field()).is_ok_and(|row| row.has_plain_numbers());
        if !has_numbers || !matches!(self.0.device(), Device::Cuda(_)) {
            return Err(lacking("it is not numbers on a GPU".into()));
        }
        let view = run(py, || Ok(self.0.to_tensor(&Options::new().copy(CopyPolicy::Never))))?;
        // PyTorch refuses what is marked read-only.
        cuda_array::describe(py, &view.map_err(|error| lacking(error.to_string()))?, true)
    }

    /// NumPy's rows. Without this, pandas would take an array for one value.
    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        if crate::RowType::of(self.0.field()).is_err() {
            return Err(pyo3::exceptions::PyTypeError::new_err(format!(
                "only an Array of numbers can be iterated, and this one holds {}; use `pyarrow.array(it).to_pylist()`",
                crate::error::brief(self.0.field().data_type()),
            )));
        }
        self.__array__(py, None, None)?.try_iter()
    }

    fn __repr__(&self) -> String {
        let name = Some(self.name()).filter(|name| !name.is_empty()).map_or(String::new(), |name| format!("name={name:?}, "));
        format!("Array({name}type={}, length={}, device={})", describe(self.0.field()), self.0.len(), self.0.device())
    }
});

arrow_methods!(PyBatch {
    /// The columns' names.
    #[getter]
    fn column_names(&self) -> PyResult<Vec<&String>> {
        Ok(columns(self.0.field())?.iter().map(|field| field.name()).collect())
    }

    /// The columns' Arrow types, as text.
    #[getter]
    fn column_types(&self) -> PyResult<Vec<String>> {
        Ok(columns(self.0.field())?.iter().map(|field| describe(field)).collect())
    }

    /// Whether `batch[name]` names a column.
    fn __contains__(&self, name: &Bound<'_, PyAny>) -> bool {
        name.extract().is_ok_and(|name| !matches!(self.0.column(name), Err(Error::UnknownColumn { .. })))
    }

    /// The columns' names, as a dict gives its keys.
    fn __iter__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyIterator>> {
        self.column_names()?.into_pyobject(py)?.try_iter()
    }

    /// The column of this name, on the same device.
    fn __getitem__(&self, name: &str) -> PyResult<PyArray> {
        self.0.column(name).map(PyArray).map_err(|error| match error {
            Error::UnknownColumn { .. } => pyo3::exceptions::PyKeyError::new_err(error.to_string()),
            error => error.into(),
        })
    }

    fn __repr__(&self) -> PyResult<String> {
        const SHOWN: usize = 20;
        let fields = columns(self.0.field())?;
        let mut shown: Vec<_> = fields.iter().take(SHOWN).map(|field| format!("{:?}: {}", field.name(), describe(field))).collect();
        shown.extend((fields.len() > SHOWN).then(|| format!("... {} more", fields.len() - SHOWN)));
        Ok(format!("Batch(columns={{{}}}, length={}, device={})", shown.join(", "), self.0.len(), self.0.device()))
    }
});
