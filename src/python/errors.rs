//! Errors as Python's ordinary exceptions.

use pyo3::exceptions::{PyBufferError, PyMemoryError, PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;

use crate::error::{Error, Rejected};

impl From<Error> for PyErr {
    fn from(error: Error) -> Self {
        let message = error.to_string();
        match error {
            Error::CopyRequired { reason, .. } => PyBufferError::new_err(format!(
                "a copy is needed because {reason}; pass copy=None to allow it"
            )),
            Error::Shared
            | Error::NotExclusive
            | Error::NotOnHost { .. }
            | Error::Misaligned { .. }
            | Error::Descriptor { .. }
            | Error::UnsupportedDevice { .. } => PyBufferError::new_err(message),
            Error::UnsupportedType { .. }
            | Error::UnsupportedCast { .. }
            | Error::WrongDType { .. }
            | Error::NoCommonDType { .. } => PyTypeError::new_err(message),
            Error::OutOfMemory { .. } => PyMemoryError::new_err(message),
            Error::Allocator { kind, .. } if kind == "MemoryError" => {
                PyMemoryError::new_err(message)
            }
            Error::External(error) => error
                .downcast::<Self>()
                .map_or_else(|_| PyRuntimeError::new_err(message), |error| *error),
            Error::Allocator { .. }
            | Error::NoAllocator
            | Error::CudaUnavailable { .. }
            | Error::KernelsRefused { .. }
            | Error::Cuda { .. } => PyRuntimeError::new_err(message),
            _ => PyValueError::new_err(message),
        }
    }
}

impl<T> From<Rejected<T>> for PyErr {
    fn from(rejected: Rejected<T>) -> Self {
        Error::from(rejected).into()
    }
}
