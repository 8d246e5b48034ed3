//! Indices, offsets and shapes from any Python object.

use pyo3::exceptions::{PyMemoryError, PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyInt, PyString};

use crate::layout::check_rank;
use crate::python::source::ArrowData;
use crate::python::{dlpack, run, tensor, type_name};
use crate::{Options, Tensor};

/// Integers from a tensor, an Arrow array or a nested sequence.
pub(super) fn integers(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let tensor = match ArrowData::find(value)? {
        Some(source) => run(value.py(), || source.read_column()?.to_tensor(&Options::new()))?,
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

/// An integer, or sequences of them that are equally long at each depth.
fn nested_integers(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let mut nested = Nested { argument, values: Vec::new(), shape: Vec::new(), rank: None };
    nested.push(value, 0)?;
    Ok(Tensor::from_vec(nested.values, &nested.shape.into_iter().flatten().collect::<Vec<_>>())?)
}

struct Nested<'a> {
    argument: &'a str,
    values: Vec<i64>,
    /// The length at each depth, once a sequence there has ended.
    shape: Vec<Option<usize>>,
    /// The depth of the integers, once there has been one.
    rank: Option<usize>,
}

impl Nested<'_> {
    fn push(&mut self, value: &Bound<'_, PyAny>, depth: usize) -> PyResult<()> {
        let argument = self.argument;
        let uneven = || {
            PyValueError::new_err(format!(
                "`{argument}` has rows of different lengths; give integers, or equally long rows"
            ))
        };
        // Asking an integer for an iterator would raise and drop an exception for each.
        let is_single = value.is_exact_instance_of::<PyInt>() || value.is_instance_of::<PyString>();
        let Some(items) = (!is_single).then(|| value.try_iter().ok()).flatten() else {
            self.values.push(integer(argument, value)?);
            return if *self.rank.get_or_insert(depth) == depth && self.shape.len() == depth {
                Ok(())
            } else {
                Err(uneven())
            };
        };
        check_rank(depth + 1)?;
        if self.rank.is_some_and(|rank| rank <= depth) {
            return Err(uneven());
        }
        self.shape.resize(self.shape.len().max(depth + 1), None);
        let lack =
            |error: std::collections::TryReserveError| PyMemoryError::new_err(error.to_string());
        self.values.try_reserve(value.len().unwrap_or(0)).map_err(lack)?;
        let mut len = 0;
        for item in items {
            self.push(&item?, depth + 1)?;
            len += 1;
        }
        if *self.shape[depth].get_or_insert(len) == len { Ok(()) } else { Err(uneven()) }
    }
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
