//! The Python `Ragged`.

use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::{Ragged, Tensor};

/// Rows of different sizes. Row `i` is `values[offsets[i]:offsets[i + 1]]`, reshaped to
/// `shapes[i]` if there are shapes, and `ragged[i]` is a view of it.
#[pyclass(name = "Ragged", module = "arrow_device", frozen)]
pub(super) struct PyRagged(pub(super) Ragged);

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
