//! The functions that make tensors.

use pyo3::exceptions::{PyBufferError, PyIndexError, PyMemoryError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyInt;

use super::arguments::{self, Argument};
use crate::error::Result;
use crate::memory::vec_with_capacity;
use crate::python::source::{Chunked, Source};
use crate::python::tensor::PyTensor;
use crate::python::{copy_policy, dlpack, run};
use crate::{CopyPolicy, CopyReason, DType, Device, DeviceArray, Options, Ragged, Tensor};

impl Chunked {
    /// The data on the host, and the device that results go back to.
    fn on_host(self, options: &Options) -> Result<(Self, Device)> {
        self.chunks.iter().try_for_each(|chunk| chunk.check_alignment(options.copy))?;
        let Some(device) =
            self.chunks.iter().map(DeviceArray::device).find(|device| !device.is_host_accessible())
        else {
            return Ok((self, Device::Cpu));
        };
        options.copy.decide(Some(CopyReason::Device))?;
        let chunks =
            self.chunks.iter().map(|chunk| chunk.to_device(Device::Cpu)).collect::<Result<_>>()?;
        Ok((Self { chunks, ..self }, device))
    }

    fn into_tensor(self, options: &Options) -> Result<Tensor> {
        if let [only] = &self.chunks[..] {
            return only.to_tensor(options);
        }
        let (column, device) = self.on_host(options)?;
        column.to_column()?.to_tensor(options)?.to_device(device)
    }
}

/// Runs `work` on a column, on the host, with the device that it came from.
fn with_column<T: Send>(
    column: &Bound<'_, PyAny>,
    options: &Options,
    work: impl FnOnce(crate::Column, Device) -> Result<T> + Send,
) -> PyResult<T> {
    let source = Source::new(column)?;
    run(column.py(), || {
        let (column, device) = source.read()?.into_single_column()?.on_host(options)?;
        work(column.to_column()?, device)
    })
}

/// An Arrow column as a tensor: a view where the layout allows one, else one copy.
///
/// `dtype` casts, and refuses to change an integer's value. A null is an error unless `fill` is
/// given. `copy=False` forbids a copy and `copy=True` forces one. A view is read-only, so
/// `writable=True` copies unless the call made a copy anyway.
#[pyfunction(signature = (column, *, dtype=None, fill=None, copy=None, writable=false))]
pub(super) fn to_tensor(
    column: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    copy: Option<bool>,
    writable: bool,
) -> PyResult<Tensor> {
    let (options, source) = (arguments::options(dtype, fill, copy)?, Source::new(column)?);
    run(column.py(), || {
        let copies = options.copy.decide(writable.then_some(CopyReason::ReadOnly))?;
        source.read()?.into_single_column()?.into_tensor(&if copies {
            options.copy(CopyPolicy::Always)
        } else {
            options
        })
    })
}

/// A bool tensor of the shape that `to_tensor` gives, false wherever that needs a `fill`.
#[pyfunction]
pub(super) fn validity(column: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let options = Options::new();
    with_column(column, &options, |column, device| column.validity(&options)?.to_device(device))
}

/// Any DLPack object as a read-only tensor over the same memory, or with `copy=True` a writable copy.
#[pyfunction(signature = (x, *, copy=None))]
pub(super) fn from_dlpack<'py>(
    x: &Bound<'py, PyAny>,
    copy: Option<bool>,
) -> PyResult<Bound<'py, PyAny>> {
    if x.is_instance_of::<PyTensor>() && copy != Some(true) {
        return Ok(x.clone());
    }
    let (tensor, _) = dlpack::import(x, copy != Some(false))?;
    if copy == Some(true) {
        return run(x.py(), || tensor.contiguous_with(&Options::new().copy(copy_policy(copy))))?
            .into_pyobject(x.py());
    }
    tensor.into_pyobject(x.py())
}

/// A table's columns side by side as a new matrix, cast and filled in one pass.
///
/// A column of lists or tensors takes as many places as each has elements. Without a `dtype`, the
/// narrowest type that holds every column's exactly is chosen. `order` is "C" or "F". With `out`,
/// any writable DLPack object of the right shape, that is written in its own type and order.
#[pyfunction(signature = (table, *, columns=None, dtype=None, fill=None, order="C", out=None))]
pub(super) fn to_matrix<'py>(
    table: &Bound<'py, PyAny>,
    columns: Argument<'_>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    order: &str,
    out: Argument<'_>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options, order) =
        (table.py(), arguments::options(dtype, fill, None)?, arguments::order(order)?);
    let columns = columns.map(|columns| arguments::names("columns", &columns)).transpose()?;
    let out = out.map(|out| dlpack::import(&out, false)).transpose()?;
    if let Some((_, false)) = out {
        return Err(PyBufferError::new_err(
            "`out` is read-only, or its library does not say that it is writable; give a writable array",
        ));
    }
    let source = Source::new(table)?;
    let read = || {
        let (data, device) = source.read()?.on_host(&options)?;
        let table = data.to_table()?;
        Ok::<_, crate::Error>((
            if let Some(columns) = columns { table.select(columns)? } else { table },
            device,
        ))
    };
    let Some((out, _)) = out else {
        let matrix = run(py, || {
            let (table, device) = read()?;
            let axes = if order == crate::Order::RowMajor { [0, 1] } else { [1, 0] };
            table.to_matrix(order, &options)?.permute(&axes)?.to_device(device)?.permute(&axes)
        })?;
        return matrix.into_pyobject(py);
    };
    // SAFETY: its producer lets us write it, and `out=` is the caller's word that nothing else does.
    run(py, || unsafe { read()?.0.write_matrix_unchecked(&out, &options) })?;
    PyTensor::create(py, out, true)
}

/// Ragged lists or variable-shape tensors as padded `(values, mask)`.
///
/// Rows are padded on `side` to `length`, or else to the longest. A longer row is an error unless
/// `truncate` is "left" or "right" (or True). `fill` stands for padding and for nulls, and the mask
/// is false at both.
#[pyfunction(signature = (column, *, length=None, fill=None, dtype=None, side="right", truncate=None))]
#[pyo3(
    text_signature = "(column, *, length=None, fill=0, dtype=None, side='right', truncate=None)"
)]
pub(super) fn pad(
    column: &Bound<'_, PyAny>,
    length: Option<isize>,
    fill: Argument<'_>,
    dtype: Argument<'_>,
    side: &str,
    truncate: Argument<'_>,
) -> PyResult<(Tensor, Tensor)> {
    let (options, padding) =
        (arguments::options(dtype, fill, None)?, arguments::padding(length, side, truncate)?);
    with_column(column, &options, |column, device| {
        let (values, mask) = column.pad(&padding, &options)?;
        Ok((values.to_device(device)?, mask.to_device(device)?))
    })
}

/// A new tensor of a column's rows at `indices`: a tensor, an Arrow array or a sequence of integers.
///
/// An index below 0 or past the end is an error.
#[pyfunction(signature = (column, indices, *, dtype=None, fill=None))]
pub(super) fn take(
    column: &Bound<'_, PyAny>,
    indices: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
) -> PyResult<Tensor> {
    let (options, indices) =
        (arguments::options(dtype, fill, None)?, integers("indices", indices)?);
    with_column(column, &options, |column, device| {
        indices.check_rank(1)?;
        let indices =
            indices.to_device(Device::Cpu)?.contiguous_with(&Options::new().dtype(DType::I64))?;
        column.take(indices.as_slice::<i64>()?, &options)?.to_device(device)
    })
}

/// Integers from a tensor, an Arrow array or a nested sequence.
pub(super) fn integers(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let tensor = match Source::find(value)? {
        Some(source) => run(value.py(), || source.read()?.into_tensor(&Options::new()))?,
        None if dlpack::is_tensor(value)? => dlpack::import(value, true)?.0,
        None => nested_integers(argument, value)?,
    };
    if !tensor.dtype().is_integer() {
        return Err(PyTypeError::new_err(format!(
            "`{argument}` has to hold integers, not {}",
            tensor.dtype()
        )));
    }
    Ok(tensor)
}

/// An iterable of integers, or of equally long ones.
fn nested_integers(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let (mut values, mut width, mut rows) = (vec_with_capacity(value.len().unwrap_or(0))?, None, 0);
    for item in value.try_iter()? {
        let (item, start) = (item?, values.len());
        // Asking an integer for its length would raise and drop an exception for each.
        let len = if item.is_exact_instance_of::<PyInt>() { None } else { item.len().ok() };
        match len {
            None => values.push(item.extract::<i64>()?),
            Some(len) => {
                values
                    .try_reserve(len)
                    .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
                item.try_iter()?.try_for_each(|item| item?.extract().map(|it| values.push(it)))?;
            }
        }
        let found = len.map(|_| values.len() - start);
        if *width.get_or_insert(found) != found {
            return Err(PyValueError::new_err(format!(
                "`{argument}` has rows of different lengths; give integers, or equally long rows"
            )));
        }
        rows += 1;
    }
    Ok(Tensor::from_vec(values, &Vec::from_iter([rows].into_iter().chain(width.flatten())))?)
}

/// Rows of different sizes. Row `i` is `values[offsets[i]:offsets[i + 1]]`, reshaped to
/// `shapes[i]` if there are shapes, and `ragged[i]` is a view of it.
#[pyclass(name = "Ragged", module = "arrow_device", frozen)]
pub(super) struct PyRagged(Ragged);

#[pymethods]
impl PyRagged {
    /// The items of all rows.
    #[getter]
    fn values(&self) -> Tensor {
        self.0.values().clone()
    }

    /// Where each row starts, from 0, and where the last ends.
    #[getter]
    fn offsets(&self) -> Tensor {
        self.0.offsets().clone()
    }

    /// The stored shape of each row, if the rows are tensors.
    #[getter]
    fn shapes(&self) -> Option<Tensor> {
        self.0.shapes().cloned()
    }

    fn __len__(&self) -> usize {
        self.0.len()
    }

    fn __getitem__(&self, row: isize) -> PyResult<Tensor> {
        match if row < 0 { self.0.len().checked_add_signed(row) } else { Some(row.cast_unsigned()) }
        {
            Some(row) if row < self.0.len() => Ok(self.0.row(row)?),
            _ => {
                Err(PyIndexError::new_err(format!("there is no row {row} among {}", self.0.len())))
            }
        }
    }

    fn __repr__(&self) -> String {
        format!(
            "Ragged(rows={}, values={:?}, dtype={})",
            self.0.len(),
            self.0.values().shape(),
            self.0.values().dtype()
        )
    }
}

/// Ragged lists or variable-shape tensors as read-only values plus offsets.
///
/// The values are a view where the rows are adjacent in one chunk. With a `fill`, a null row is empty.
#[pyfunction(signature = (column, *, dtype=None, fill=None, copy=None))]
pub(super) fn to_ragged(
    column: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    copy: Option<bool>,
) -> PyResult<PyRagged> {
    let options = arguments::options(dtype, fill, copy)?;
    with_column(column, &options, |column, device| {
        column.to_ragged(&options)?.with_values_on(device).map(PyRagged)
    })
}
