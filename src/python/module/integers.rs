//! Indices, offsets and shapes from any Python object.

use pyo3::exceptions::{PyMemoryError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt};

use crate::column::Rows;
use crate::memory::vec_with_capacity;
use crate::python::source::Source;
use crate::python::{dlpack, run, tensor, type_name};
use crate::{Options, Tensor};

/// Integers from a tensor, an Arrow array or a nested sequence.
pub(super) fn integers(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let tensor = match Source::find(value)? {
        Some(source) => run(value.py(), || {
            let options = Options::new();
            source.read()?.collect(Rows::Uniform, &options)?.into_tensor(&options)
        })?,
        None if dlpack::is_tensor(value)? => tensor::import(value, true)?.0,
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
            None => values.push(integer(argument, &item)?),
            Some(len) => {
                values
                    .try_reserve(len)
                    .map_err(|error| PyMemoryError::new_err(error.to_string()))?;
                item.try_iter()?
                    .try_for_each(|item| integer(argument, &item?).map(|it| values.push(it)))?;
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

/// Python lets a bool stand for 0 or 1, but a list of them is meant as a mask.
fn integer(argument: &str, item: &Bound<'_, PyAny>) -> PyResult<i64> {
    if !item.is_exact_instance_of::<PyInt>() {
        let kind = item.getattr_opt("dtype")?.or(item.getattr_opt("type")?);
        if item.is_instance_of::<PyBool>()
            || kind.is_some_and(|kind| kind.to_string().ends_with("bool"))
        {
            return Err(PyTypeError::new_err(format!(
                "`{argument}` has to hold integers, not bool; `numpy.flatnonzero` turns a mask into indices"
            )));
        }
    }
    item.extract().map_err(|error: PyErr| {
        match error.is_instance_of::<PyOverflowError>(item.py()) {
            true => PyValueError::new_err(format!(
                "`{argument}` holds {item}, which does not fit 64 bits"
            )),
            false => PyTypeError::new_err(format!(
                "`{argument}` has to hold integers, not {}",
                type_name(item)
            )),
        }
    })
}
