//! The functions that make tensors.

use pyo3::prelude::*;

use super::arguments::{self, Argument};
use super::integers::integers;
use super::ragged::PyRagged;
use crate::column::{Chunks, Reader, Rows};
use crate::error::Result;
use crate::python::source::Source;
use crate::python::tensor::{self, PyTensor};
use crate::python::{copy_policy, run};
use crate::{CopyPolicy, CopyReason, DType, Device, Options, Tensor};

/// Runs `work` on the chunks of a column.
fn with_column<T: Send>(
    column: &Bound<'_, PyAny>,
    rows: Rows,
    options: &Options,
    work: impl FnOnce(Chunks) -> Result<T> + Send,
) -> PyResult<T> {
    let source = Source::new(column)?;
    run(column.py(), || work(source.read()?.collect(rows, options)?))
}

/// An Arrow column as a tensor: a view where the layout allows one, else one copy.
///
/// `dtype` casts, and refuses to change an integer's value. A null is an error unless `fill` is
/// given. `copy=False` forbids a copy and `copy=True` forces one. A view is read-only, so
/// `writable=True` copies unless the call made a copy anyway.
///
/// `shape` states a row's shape, with None for a free axis. A flat list is read in that shape.
#[pyfunction(signature = (column, *, dtype=None, fill=None, shape=None, copy=None, writable=false))]
pub(super) fn to_tensor(
    column: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    shape: Argument<'_>,
    copy: Option<bool>,
    writable: bool,
) -> PyResult<Tensor> {
    let mut options = arguments::options(dtype, fill, shape, copy)?;
    if options.copy.decide(writable.then_some(CopyReason::ReadOnly))? {
        options = options.copy(CopyPolicy::Always);
    }
    with_column(column, Rows::Uniform, &options, |chunks| chunks.into_tensor(&options))
}

/// A bool tensor of the shape that `to_tensor` gives, false wherever that needs a `fill`.
#[pyfunction(signature = (column, *, shape=None))]
pub(super) fn validity(column: &Bound<'_, PyAny>, shape: Argument<'_>) -> PyResult<Tensor> {
    let options = arguments::options(None, None, shape, None)?;
    with_column(column, Rows::Uniform, &options.for_validity(), |chunks| {
        chunks.into_validity(&options)
    })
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
    let (tensor, _) = tensor::import(x, copy != Some(false))?;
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
    out: Argument<'py>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, options, order) =
        (table.py(), arguments::options(dtype, fill, None, None)?, arguments::order(order)?);
    let columns = columns.map(|columns| arguments::names("columns", &columns)).transpose()?;
    let source = Source::new(table)?;
    let read = || {
        let table = source.read()?.into_table()?;
        if let Some(columns) = columns { table.select(columns) } else { Ok(table) }
    };
    match out {
        Some(out) => tensor::write_matrix(&out, read, &options),
        None => run(py, || read()?.to_matrix(order, &options))?.into_pyobject(py),
    }
}

/// Ragged lists or variable-shape tensors as padded `(values, mask)`.
///
/// Rows are padded on `side` to `length`, or else to the longest. A longer row is an error unless
/// `truncate` is "left" or "right" (or True). `fill` stands for padding and for nulls, and the mask
/// is false at both.
#[pyfunction(signature = (column, *, length=None, fill=None, dtype=None, shape=None, side="right", truncate=None))]
#[pyo3(
    text_signature = "(column, *, length=None, fill=0, dtype=None, shape=None, side='right', truncate=None)"
)]
pub(super) fn pad(
    column: &Bound<'_, PyAny>,
    length: Argument<'_>,
    fill: Argument<'_>,
    dtype: Argument<'_>,
    shape: Argument<'_>,
    side: &str,
    truncate: Argument<'_>,
) -> PyResult<(Tensor, Tensor)> {
    let (options, padding) = (
        arguments::options(dtype, fill, shape, None)?,
        arguments::padding(length, side, truncate)?,
    );
    with_column(column, Rows::Ragged, &options, |chunks| chunks.pad(&padding, &options))
}

/// A new tensor of a column's rows at `indices`: a tensor, an Arrow array or a sequence of integers.
///
/// An index below 0 or past the end is an error.
#[pyfunction(signature = (column, indices, *, dtype=None, fill=None, shape=None))]
pub(super) fn take(
    column: &Bound<'_, PyAny>,
    indices: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    shape: Argument<'_>,
) -> PyResult<Tensor> {
    let (options, indices) =
        (arguments::options(dtype, fill, shape, None)?, integers("indices", indices)?);
    with_column(column, Rows::Uniform, &options, |chunks| {
        indices.check_rank(1)?;
        let indices =
            indices.to_device(Device::Cpu)?.contiguous_with(&Options::new().dtype(DType::I64))?;
        chunks.take(indices.as_slice::<i64>()?, &options)
    })
}

/// Ragged lists or variable-shape tensors as read-only values plus offsets.
///
/// The values are a view where the rows are adjacent in one chunk. With a `fill`, a null row is empty.
#[pyfunction(signature = (column, *, dtype=None, fill=None, shape=None, copy=None))]
pub(super) fn to_ragged(
    column: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    shape: Argument<'_>,
    copy: Option<bool>,
) -> PyResult<PyRagged> {
    let options = arguments::options(dtype, fill, shape, copy)?;
    with_column(column, Rows::Ragged, &options, |chunks| {
        Reader::new(chunks, &options)?.to_ragged(&options).map(PyRagged)
    })
}
