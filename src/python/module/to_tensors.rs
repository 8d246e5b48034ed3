//! The functions that make tensors.

use arrow_schema::Field;
use pyo3::prelude::*;

use super::arguments::{self, Argument};
use super::integers::integers;
use super::ragged::PyRagged;
use crate::array::DeviceArray;
use crate::array::Holding;
use crate::array::inner::inner_field;
use crate::array::names::single_path;
use crate::array::types::struct_fields;
use crate::column::{Column, RowShapes};
use crate::error::Result;
use crate::python::source::ArrowData;
use crate::python::tensor::{self, PyTensor};
use crate::python::{copy_policy, run};
use crate::{CopyPolicy, CopyReason, Error, Options, Tensor};

/// Reads a column and runs `work` on it, both without the GIL.
fn with_column<T: Send>(
    column: &Bound<'_, PyAny>,
    work: impl FnOnce(Column) -> Result<T> + Send,
) -> PyResult<T> {
    let source = ArrowData::with_columns(column, None, Holding::Whole)?;
    run(column.py(), || work(source.read_column()?))
}

/// Like `with_column`, for one `field` of a table or of a column's lists of structs, if that is named.
fn with_field<T: Send>(
    column: &Bound<'_, PyAny>,
    field: Option<&str>,
    work: impl FnOnce(Column) -> Result<T> + Send,
) -> PyResult<T> {
    let Some(name) = field else { return with_column(column, work) };
    let source = ArrowData::with_columns(column, None, Holding::Whole)?;
    run(column.py(), || {
        let (outer, chunks) = source.read()?;
        let fields = struct_fields(outer.data_type());
        let fields = fields
            .ok_or_else(|| Error::unsupported(&outer, "it has no fields; leave `field` out"))?;
        let path = single_path(fields, name)?;
        let inner = |chunk: DeviceArray| {
            chunk.check_field(&outer)?;
            path.iter().try_fold(chunk, |it, &position| it.inner(position))
        };
        let own =
            path.iter().fold(Field::clone(&outer), |it, &position| inner_field(&it, position));
        let chunks = chunks.into_iter().map(inner).collect::<Result<_>>()?;
        work(Column::of_arrays(own.with_name(name).into(), chunks))
    })
}

/// An Arrow column as a tensor: a view where the layout allows one, else one copy.
///
/// `dtype` casts, and refuses to change an integer's value. A null is an error unless `fill` is
/// given. `copy=False` forbids a copy and `copy=True` forces one. A view is read-only, so
/// `writable=True` copies unless the call made a copy anyway.
///
/// `shape` states a row's shape, with None for a free axis. A flat list is read in that shape.
/// `stored` states what a binary column's bytes are, such as "float32".
#[pyfunction(signature = (column, *, dtype=None, fill=None, shape=None, stored=None, copy=None, writable=false))]
pub(super) fn to_tensor(
    column: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    shape: Argument<'_>,
    stored: Argument<'_>,
    copy: Option<bool>,
    writable: bool,
) -> PyResult<Tensor> {
    let options = for_writing(arguments::options(dtype, fill, shape, stored, copy)?, writable)?;
    let source = ArrowData::with_columns(column, None, Holding::Whole)?;
    if let ArrowData::Array(array) = &source
        && let Some(view) = array.dense_view(&options)
    {
        return Ok(view);
    }
    run(column.py(), || source.read_column()?.to_tensor(&options))
}

/// A view is read-only, so a result that has to be `writable` is a copy.
fn for_writing(options: Options, writable: bool) -> Result<Options> {
    let copies = options.copy.decide(writable.then_some(CopyReason::ReadOnly))?;
    Ok(if copies { options.copy(CopyPolicy::Always) } else { options })
}

/// Like `to_tensor`, with the null rows kept aside: `(values, valid)`, with one bool for each row.
///
/// Rows of a fixed size stay a view, whatever lies under the nulls. In a copy, a null row holds `fill`,
/// or else zeros. A null inside a valid row still needs `fill`. `to_arrow(valid=)` is the reverse.
#[pyfunction(signature = (column, *, dtype=None, fill=None, shape=None, stored=None, copy=None, writable=false))]
pub(super) fn to_masked(
    column: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    shape: Argument<'_>,
    stored: Argument<'_>,
    copy: Option<bool>,
    writable: bool,
) -> PyResult<(Tensor, Tensor)> {
    let options = for_writing(arguments::options(dtype, fill, shape, stored, copy)?, writable)?;
    with_column(column, |column| {
        let column = column.resolve(RowShapes::Uniform, &options)?.masked();
        let values = column.to_tensor(column.all(), &options)?;
        Ok((values, column.valid_rows(&options)?.to_device(column.input().device())?))
    })
}

/// A bool tensor of the shape that `to_tensor` gives, false wherever that needs a `fill`.
#[pyfunction(signature = (column, *, shape=None, stored=None))]
pub(super) fn validity(
    column: &Bound<'_, PyAny>,
    shape: Argument<'_>,
    stored: Argument<'_>,
) -> PyResult<Tensor> {
    let options = arguments::options(None, None, shape, stored, None)?;
    with_column(column, |column| column.validity(&options))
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
/// A column of lists or tensors takes as many places as each has elements, and a struct those of its
/// fields, which `columns` can name as "a.b". A stored pandas index is left out unless it is named.
///
/// Without a `dtype`, the narrowest type that holds every column's exactly is chosen. `order` is "C" or
/// "F". With `out`, any writable DLPack object of the right shape, that is written in its own type and
/// order.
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
        (table.py(), arguments::options(dtype, fill, None, None, None)?, arguments::order(order)?);
    let columns = columns.map(|columns| arguments::names("columns", &columns)).transpose()?;
    let source = ArrowData::with_columns(table, columns.as_deref(), Holding::Whole)?;
    let read = || {
        let table = source.read_table()?;
        if let Some(columns) = columns { table.select(columns) } else { Ok(table) }
    };
    match out {
        Some(out) => tensor::write_matrix(&out, read, &options),
        None => run(py, || read()?.to_matrix(order, &options))?.into_pyobject(py),
    }
}

/// Ragged lists or variable-shape tensors as padded `(values, mask)`.
///
/// Rows are padded on `side` to `length`, or else to the longest but at most `max_length`. For tensors,
/// `length` may have an entry for each axis. `multiple_of` rounds the length up, never past
/// `max_length`. A longer row is an error unless `truncate` is "left" or "right" (or True).
///
/// `fill` stands for padding and for nulls, and the mask is false at both. `field` names a field of a
/// list of structs, such as "box", or of a table, such as "objects.box".
#[pyfunction(signature = (column, *, length=None, max_length=None, multiple_of=None, fill=None, dtype=None, shape=None, stored=None, side="right", truncate=None, field=None))]
#[pyo3(
    text_signature = "(column, *, length=None, max_length=None, multiple_of=None, fill=0, dtype=None, shape=None, stored=None, side='right', truncate=None, field=None)"
)]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub(super) fn pad(
    column: &Bound<'_, PyAny>,
    length: Argument<'_>,
    max_length: Argument<'_>,
    multiple_of: Argument<'_>,
    fill: Argument<'_>,
    dtype: Argument<'_>,
    shape: Argument<'_>,
    stored: Argument<'_>,
    side: &str,
    truncate: Argument<'_>,
    field: Option<&str>,
) -> PyResult<(Tensor, Tensor)> {
    let options = arguments::options(dtype, fill, shape, stored, None)?;
    let padding = arguments::padding([length, max_length, multiple_of], side, truncate)?;
    with_field(column, field, |column| column.pad(&padding, &options))
}

/// A new tensor of a column's rows at `indices`: a tensor, an Arrow array or a sequence of integers.
///
/// The indices may have any rank, and their axes come first. An index below 0 or past the end is an error.
#[pyfunction(signature = (column, indices, *, dtype=None, fill=None, shape=None, stored=None))]
pub(super) fn take(
    column: &Bound<'_, PyAny>,
    indices: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    shape: Argument<'_>,
    stored: Argument<'_>,
) -> PyResult<Tensor> {
    let (options, indices) =
        (arguments::options(dtype, fill, shape, stored, None)?, integers("indices", indices)?);
    with_column(column, |column| column.take_at(&indices, &options))
}

/// Ragged lists or variable-shape tensors as read-only values plus offsets.
///
/// The values are a view where the rows are adjacent in one chunk. With a `fill`, a null row is empty.
/// `field` is as for `pad`.
#[pyfunction(signature = (column, *, dtype=None, fill=None, shape=None, stored=None, copy=None, field=None))]
pub(super) fn to_ragged(
    column: &Bound<'_, PyAny>,
    dtype: Argument<'_>,
    fill: Argument<'_>,
    shape: Argument<'_>,
    stored: Argument<'_>,
    copy: Option<bool>,
    field: Option<&str>,
) -> PyResult<PyRagged> {
    let options = arguments::options(dtype, fill, shape, stored, copy)?;
    with_field(column, field, |column| column.to_ragged(&options).map(PyRagged))
}
