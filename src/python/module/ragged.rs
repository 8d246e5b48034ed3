//! The Python `Ragged`.

use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::python::indexing::position;
use crate::python::pickle::VERSION;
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

    fn __getitem__(&self, row: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        Ok(self.0.row(position(row, self.0.len())?)?)
    }

    fn __iter__<'py>(slf: &Bound<'py, Self>) -> PyResult<Bound<'py, PyAny>> {
        let rows = pyo3::types::PyRange::new(slf.py(), 0, slf.get().0.len().cast_signed())?;
        slf.py().import("builtins")?.call_method1("map", (slf.getattr("__getitem__")?, rows))
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        const SHOWN: usize = 6;
        let shape = |row| Ok(PyTuple::new(py, self.0.row(row)?.shape())?.to_string());
        let mut shapes = (0..self.0.len().min(SHOWN)).map(shape).collect::<PyResult<Vec<_>>>()?;
        shapes.extend((self.0.len() > SHOWN).then(|| "...".into()));
        let (rows, values) = (self.0.len(), self.0.values());
        Ok(format!(
            "Ragged(rows={rows}, dtype={}, device={}, shapes=[{}])",
            values.dtype(),
            values.device(),
            shapes.join(", ")
        ))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let axes = self.0.shapes.as_ref().map(|(_, it)| (&it.names, &it.permutation));
        let (names, permutation) = axes.unwrap_or((&None, &None));
        let arguments =
            (VERSION, "ragged", self.values(), self.offsets(), self.shapes(), names, permutation);
        (py.import("arrow_device")?.getattr("_unpickle")?, arguments).into_pyobject(py)
    }
}

impl PyRagged {
    /// The reverse of `__reduce__`.
    pub(super) fn unpickle(values: Tensor, details: &Bound<'_, PyTuple>) -> PyResult<Self> {
        let (offsets, shapes, names, permutation): (Tensor, Option<Tensor>, _, _) =
            details.extract()?;
        let mut rows = Ragged::new(values, offsets)?;
        if let Some(shapes) = shapes {
            rows = rows.with_shapes(shapes)?;
        }
        if let Some((_, axes)) = &mut rows.shapes {
            (axes.names, axes.permutation) = (names, permutation);
        }
        Ok(Self(rows))
    }
}
