//! The functions that make Arrow data, and the one that moves either kind.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;

use super::arguments::{self, Argument};
use super::integers::integers;
use crate::array::types::check_readable;
use crate::error::{Error, Result};
use crate::python::array::{PyArray, PyBatch};
use crate::python::capsules::find_field;
use crate::python::dlpack::is_tensor;
use crate::python::source::ArrowData;
use crate::python::tensor::{PyTensor, import};
use crate::python::{copy_policy, run};
use crate::table::batch::columns;
use crate::{ArrowOptions, CopyPolicy, DType, Device, DeviceArray, Options, Ragged, Tensor};

/// Any DLPack object as an Arrow array with one row for each index of its first axis.
///
/// A contiguous tensor is not copied, so later writes to it show in the array. From rank 2 the rows
/// are `kind`: "fixed_shape_tensor" by default, "fixed_size_list" or "list". `permuted=True` keeps
/// permuted rows a view, which pyarrow 27 misreads. `bool8=True` keeps bools a view.
///
/// `valid` has one bool for each row, and false makes it null. With `field`, such as one of a pyarrow
/// schema, the array has exactly that name and type, in place of the other options but `copy`.
#[pyfunction(signature = (tensor, *, valid=None, field=None, kind=None, permuted=false, copy=None, bool8=false, dim_names=None, name=""))]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub(super) fn to_arrow(
    tensor: &Bound<'_, PyAny>,
    valid: Argument<'_>,
    field: Argument<'_>,
    kind: Option<&str>,
    permuted: bool,
    copy: Option<bool>,
    bool8: bool,
    dim_names: Argument<'_>,
    name: &str,
) -> PyResult<PyArray> {
    let options = ArrowOptions {
        kind: kind.map(arguments::kind).transpose()?,
        ..ArrowOptions::new().permuted(permuted).bool8(bool8).copy(copy_policy(copy))
    };
    let not_a_field = || {
        PyTypeError::new_err(
            "`field` has to be an Arrow field or type, such as `schema.field(name)`",
        )
    };
    let field = field.map(|field| find_field(&field)?.ok_or_else(not_a_field)).transpose()?;
    if field.is_some()
        && (kind.is_some() || permuted || bool8 || dim_names.is_some() || !name.is_empty())
    {
        return Err(PyValueError::new_err(
            "a `field` says how the rows are stored and named; leave the other options out",
        ));
    }
    let valid = valid.map(|valid| flags(&valid)).transpose()?;
    let (py, (mut tensor, _)) = (tensor.py(), import(tensor, copy != Some(false))?);
    if let Some(names) = dim_names {
        tensor = tensor.with_dim_names(arguments::names("dim_names", &names)?)?;
    }
    let array = || match field {
        Some(field) => tensor.to_field(field, &options.tensor),
        None => tensor.to_device_array(name, &options),
    };
    run(py, || array().and_then(|array| valid.iter().try_fold(array, DeviceArray::with_valid_rows)))
        .map(PyArray)
}

/// Bools from a tensor, an Arrow array or a sequence.
fn flags(valid: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let (py, options) = (valid.py(), Options::new());
    let flags = match ArrowData::find(valid)? {
        Some(source) => run(py, || match source.read_column()?.to_tensor(&options) {
            Err(Error::Null { row, .. }) => Err(Error::invalid(format!(
                "`valid` is null at row {row}; make that false, as `fill_null(False)` does in pyarrow"
            ))),
            flags => flags,
        })?,
        None if is_tensor(valid)? => import(valid, true)?.0,
        None => {
            valid.try_iter()?.map(|flag| flag?.extract()).collect::<PyResult<Vec<bool>>>()?.into()
        }
    };
    if flags.dtype() != DType::Bool {
        return Err(PyTypeError::new_err(format!(
            "`valid` has to hold bools, not {}; compare it with 0",
            flags.dtype()
        )));
    }
    Ok(flags)
}

/// A matrix's columns as a record batch, one for each name.
///
/// They are views of a column-major matrix. Otherwise all are copied into one allocation.
#[pyfunction(signature = (matrix, names, *, copy=None))]
pub(super) fn from_matrix(
    matrix: &Bound<'_, PyAny>,
    names: &Bound<'_, PyAny>,
    copy: Option<bool>,
) -> PyResult<PyBatch> {
    let (py, (matrix, _), names) =
        (matrix.py(), import(matrix, copy != Some(false))?, arguments::names("names", names)?);
    let options = ArrowOptions::new().copy(copy_policy(copy));
    run(py, || Ok(matrix.into_device_batch(names, &options)?)).map(PyBatch)
}

fn lists(ragged: Ragged) -> Result<PyArray> {
    Ok(PyArray(ragged.into_device_array("", &ArrowOptions::new())?))
}

/// The reverse of `pad`: an array of lists with the items `values[i, j]` where `mask[i, j]` is set.
#[pyfunction]
pub(super) fn unpad(py: Python<'_>, values: Tensor, mask: Tensor) -> PyResult<PyArray> {
    run(py, || lists(Ragged::from_padded(&values, &mask, &Options::new())?))
}

/// The reverse of `to_ragged`: an array of lists, or with `shapes` of variable-shape tensors.
///
/// Contiguous values are not copied. int64 offsets give a large list.
#[pyfunction(signature = (values, offsets, shapes=None))]
pub(super) fn from_ragged(
    values: Tensor,
    offsets: &Bound<'_, PyAny>,
    shapes: Argument<'_>,
) -> PyResult<PyArray> {
    let (py, offsets) = (offsets.py(), integers("offsets", offsets)?);
    let shapes = shapes.map(|shapes| integers("shapes", &shapes)).transpose()?;
    run(py, || {
        // Copied once, so that what is checked is what Arrow gets.
        let own = |integers: Tensor| {
            let dtype = if integers.dtype() == DType::I32 { DType::I32 } else { DType::I64 };
            integers
                .to_device_with(Device::Cpu, &Options::new().dtype(dtype).copy(CopyPolicy::Always))
        };
        let mut ragged = Ragged::new(values, own(offsets)?)?;
        if let Some(shapes) = shapes {
            ragged = ragged.with_shapes(own(shapes)?)?;
        }
        lists(ragged)
    })
}

/// A tensor, an Arrow array or a table on `device`: "cpu", "cuda:N", "cuda_pinned" or "cuda_managed".
/// A bare "cuda" is the thread's current GPU, or else the first.
///
/// Data that is there already is not copied, except that chunks are joined. An upload may still be
/// running when this returns; whatever reads the result waits for it.
#[pyfunction]
pub(super) fn to_device<'py>(
    data: &Bound<'py, PyAny>,
    device: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, device) = (data.py(), arguments::device(device)?);
    if let Some(source) = ArrowData::find(data)? {
        return move_arrow(data, source, |array| array.to_device(device));
    }
    let (tensor, _) = import(data, true)?;
    if data.is_instance_of::<PyTensor>() && tensor.device().serves(device) {
        return Ok(data.clone());
    }
    run(py, || tensor.to_device(device))?.into_pyobject(py)
}

/// What `carry` makes of the joined chunks of `source`, as a `Batch` if `data` is a table.
pub(super) fn move_arrow<'py>(
    data: &Bound<'py, PyAny>,
    source: ArrowData,
    carry: impl FnOnce(DeviceArray) -> Result<DeviceArray> + Send,
) -> PyResult<Bound<'py, PyAny>> {
    let array = run(data.py(), || {
        let (field, chunks) = source.read()?;
        check_readable(&field)?;
        carry(match &chunks[..] {
            [only] => only.check_field(&field).map(|()| only.clone())?,
            _ => DeviceArray::from_arrow(field.clone(), DeviceArray::join(&field, &chunks)?)?,
        })
    })?;
    // Some libraries call their tables nullable.
    let is_table = columns(array.field()).is_ok()
        && array.null_count() == Some(0)
        && (data.hasattr("columns")? || data.hasattr("schema")?);
    (if is_table { array.into_batch() } else { array }).into_pyobject(data.py())
}
