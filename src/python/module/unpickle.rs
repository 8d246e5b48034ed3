//! Reading the pickles that `python::pickle` describes.

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyTuple};

use super::ragged::PyRagged;
use crate::python::pickle::{VERSION, borrow_bytes};
use crate::python::run;
use crate::python::tensor::PyTensor;
use crate::{CopyPolicy, DType, DeviceArray, Error, Options, Tensor};

/// Rebuilds what was pickled, without a copy where the buffer allows that.
#[pyfunction(signature = (version, kind, data, *details))]
pub(super) fn unpickle<'py>(
    version: u32,
    kind: &str,
    data: &Bound<'py, PyAny>,
    details: &Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let py = data.py();
    if version != VERSION || !matches!(kind, "tensor" | "arrow" | "ragged") {
        return Err(PyValueError::new_err(format!(
            "this pickle holds a {kind:?} of format {version}; upgrade arrow_device to read it"
        )));
    }
    if kind == "ragged" {
        return Ok(Bound::new(py, PyRagged::unpickle(data.extract()?, details)?)?.into_any());
    }
    let (buffer, can_write) = borrow_bytes(data)?;

    if kind == "arrow" {
        // Arrow trusts offsets once it has checked them, so they must not be able to change. A
        // read-only view does not promise that: `pickle` puts one around any out-of-band buffer.
        let is_frozen = data.is_exact_instance_of::<PyBytes>();
        let array = run(py, || {
            let buffer = if is_frozen { buffer } else { buffer.copy(64, None)? };
            let batch =
                arrow_ipc::reader::StreamDecoder::new().decode(&mut buffer.into_arrow()?)?;
            let batch = batch
                .filter(|batch| batch.num_columns() == 1)
                .ok_or_else(|| Error::invalid("the pickle holds no array"))?;
            Ok(DeviceArray::from_arrow(
                batch.schema_ref().fields()[0].clone(),
                batch.column(0).clone(),
            )?)
        })?;
        return array.into_pyobject(py);
    }
    let (dtype, shape, names, writable): (String, Vec<usize>, Option<Vec<String>>, bool) =
        details.extract()?;
    let dtype = DType::from_name(&dtype)
        .ok_or_else(|| PyValueError::new_err(format!("the pickle's dtype {dtype:?} is unknown")))?;
    let mut tensor = Tensor::row_major(buffer, dtype, &shape)?;
    if let Some(names) = names {
        tensor = tensor.with_dim_names(names)?;
    }
    let copy = if writable && !can_write { CopyPolicy::Always } else { CopyPolicy::IfNeeded };
    PyTensor::create(py, run(py, || tensor.contiguous_with(&Options::new().copy(copy)))?, writable)
}
