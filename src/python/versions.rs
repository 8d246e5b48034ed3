//! Telling that another library is too old, once one of its objects has been refused.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;

/// The first version in which all of a library's tables and queries give Arrow data as we ask for it.
const OLDEST: [(&str, &[u32]); 4] =
    [("pyarrow", &[16]), ("polars", &[1, 34]), ("duckdb", &[1, 3]), ("pandas", &[2, 2])];

/// Raises `TypeError` if the object's library is older than that.
#[pyfunction]
pub(super) fn check_version(object: &Bound<'_, PyAny>) -> PyResult<()> {
    let found = || {
        let module = object.get_type().module().ok()?.to_string();
        let (library, oldest) =
            OLDEST.into_iter().find(|it| module.split('.').next() == Some(it.0))?;
        let version = object.py().import(library).ok()?.getattr("__version__").ok()?.to_string();
        let numbers = Vec::from_iter(version.split('.').map_while(|it| it.parse::<u32>().ok()));
        let needed = Vec::from_iter(oldest.iter().map(u32::to_string)).join(".");
        (numbers[..] < *oldest).then(|| {
            format!("{library} {version} is too old for this; install {library} {needed} or later")
        })
    };
    found().map_or(Ok(()), |text| Err(PyTypeError::new_err(text)))
}

/// Adds that advice to an error of the library's own. DuckDB 1.2, for one, fails to export a query a second time.
pub(super) fn note_version(object: &Bound<'_, PyAny>, error: &PyErr) {
    if let Err(too_old) = check_version(object) {
        let py = object.py();
        _ = error.value(py).call_method1("add_note", (too_old.value(py).to_string(),));
    }
}
