//! A loader's errors as exceptions.

use std::io;

use pyo3::exceptions::{PyException, PyValueError};
use pyo3::prelude::*;

use crate::Error;

/// The crate's advice is for its functions, and a loader's options go by other names.
pub(super) fn explain(py: Python<'_>, error: Error) -> PyErr {
    let advice = match error {
        Error::Null { .. } | Error::Fill { .. } => {
            "`fill` is an option of its Output, as in columns={name: Output.column(fill=...)}"
        }
        Error::Cast { .. } => {
            "that is an option of its Output, as in columns={name: Output.column(dtype=...)}"
        }
        Error::Ragged { hint, .. } if hint.contains("`pad`") => {
            "that is columns={name: Output.padded()}, or Output.ragged()"
        }
        Error::UnsupportedType { hint, .. } if hint.starts_with("strings") => {
            "columns={name: Output.arrow()} keeps it as it is"
        }
        Error::Fragment { name, error } => return in_fragment(py, &name, *error),
        _ => return error.into(),
    };
    let error = PyErr::from(error);
    let message = format!("{}. In a Loader, {advice}", error.value(py));
    PyErr::from_type(error.get_type(py), message)
}

/// The exception that `error` alone would be, under its fragment's name. A failure to read is a
/// `ValueError` that the original caused, as for any source.
fn in_fragment(py: Python<'_>, name: &str, error: Error) -> PyErr {
    let (class, text, cause) = match error {
        Error::External(error) if error.is::<io::Error>() => {
            let error = *error.downcast::<io::Error>().expect("it is one");
            let class = match error.kind() {
                io::ErrorKind::NotFound => missing_file_class(py).ok(),
                _ => None,
            };
            (class.unwrap_or(py.get_type::<PyValueError>()), error.to_string(), Some(error.into()))
        }
        error @ Error::UnknownColumn { .. } => {
            let text = format!("{error}. If other files have it, `missing=\"null\"` gives nulls");
            (PyErr::from(error).get_type(py), text, None)
        }
        error => match explain(py, error) {
            interrupt if !interrupt.is_instance_of::<PyException>(py) => return interrupt,
            error => (error.get_type(py), error.value(py).to_string(), error.cause(py)),
        },
    };
    let named = PyErr::from_type(class, Error::invalid(text).in_fragment(name).to_string());
    named.set_cause(py, cause);
    named
}

fn missing_file_class(py: Python<'_>) -> PyResult<Bound<'_, pyo3::types::PyType>> {
    Ok(py.import("arrow_device._sources")?.getattr("MissingFileError")?.cast_into()?)
}
