//! Preparing a data frame for its export.

use std::collections::HashSet;

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyRange, PySlice};

use crate::error::Error;

/// A pandas or Polars frame with only the `wanted` columns, or any other object as it is.
///
/// Both libraries convert every column that they export, which can fail for one that nobody asked
/// for. pandas also exports any index but a range as one more column, so it gets a plain one.
pub(super) fn prepare<'py>(
    object: &Bound<'py, PyAny>,
    wanted: Option<&[String]>,
) -> PyResult<Bound<'py, PyAny>> {
    let (py, class) = (object.py(), object.get_type());
    let is_pandas = class.hasattr(intern!(py, "iloc"))?;
    let is_polars = wanted.is_some() && class.hasattr(intern!(py, "height"))?;
    if !((is_pandas || is_polars) && class.hasattr(intern!(py, "columns"))?) {
        return Ok(object.clone());
    }
    let mut frame = object.clone();
    // Without any column, a frame would forget how many rows it has.
    if let Some(wanted) = wanted.filter(|wanted| !wanted.is_empty()) {
        let key = (PySlice::full(py), positions(object, wanted)?);
        frame =
            if is_pandas { object.getattr(intern!(py, "iloc"))? } else { frame }.get_item(key)?;
    }
    if is_pandas {
        frame = frame.call_method1(intern!(py, "copy"), (false,))?;
        frame.setattr(intern!(py, "index"), PyRange::new(py, 0, object.len()?.cast_signed())?)?;
    }
    Ok(frame)
}

fn positions(frame: &Bound<'_, PyAny>, wanted: &[String]) -> PyResult<Vec<usize>> {
    let labels = frame.getattr(intern!(frame.py(), "columns"))?.try_iter()?;
    let known: Vec<String> = labels.map(|label| Ok(label?.to_string())).collect::<PyResult<_>>()?;
    match outermost(&known, wanted) {
        (positions, None) => Ok(positions),
        (_, Some(name)) => Err(Error::UnknownColumn { column: name.clone(), known }.into()),
    }
}

/// The positions of the `known` columns that have one of the `wanted` names or may hold it as `a.b`, and
/// the first name that has no such column.
pub(super) fn outermost<'a>(
    known: &[String],
    wanted: &'a [String],
) -> (Vec<usize>, Option<&'a String>) {
    let (all, mut kept, mut unknown) =
        (HashSet::<&str>::from_iter(known.iter().map(|it| &**it)), HashSet::new(), None);
    for name in wanted {
        let outer =
            name.match_indices('.').map(|(end, _)| &name[..end]).filter(|it| all.contains(it));
        let found: Vec<&str> = if all.contains(&**name) { vec![name] } else { outer.collect() };
        unknown = unknown.or(found.is_empty().then_some(name));
        kept.extend(found);
    }
    ((0..known.len()).filter(|&index| kept.contains(&*known[index])).collect(), unknown)
}
