//! NumPy's basic indexing, and a tensor's values as Python lists.

use num_complex::Complex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyIndexError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyComplex, PyEllipsis, PyList, PySlice, PyTuple};

use super::{run, type_name};
use crate::memory::vec_with_capacity;
use crate::{DType, Device, Element, Options, Tensor};

/// The view that integers, slices, `None` and one `...` choose.
pub(super) fn view(tensor: &Tensor, key: &Bound<'_, PyAny>) -> PyResult<Tensor> {
    let keys: Vec<_> =
        key.cast::<PyTuple>().map_or_else(|_| vec![key.clone()], |keys| keys.iter().collect());
    let ellipses = keys.iter().filter(|key| key.is_instance_of::<PyEllipsis>()).count();
    let used = keys.iter().filter(|key| !key.is_none()).count() - ellipses;
    if ellipses > 1 || used > tensor.rank() {
        return Err(PyIndexError::new_err(format!(
            "a tensor of {} axes takes that many indices at most, and one `...`",
            tensor.rank()
        )));
    }
    let (skipped, mut tensor, mut axis) = (tensor.rank() - used, tensor.clone(), 0);
    for key in keys {
        if key.is_none() {
            tensor = tensor.with_new_axis(axis)?;
        } else if key.is_instance_of::<PyEllipsis>() {
            axis += skipped;
            continue;
        } else if let Ok(slice) = key.cast::<PySlice>() {
            let chosen = slice.indices(tensor.shape()[axis].cast_signed())?;
            let last =
                chosen.start + chosen.slicelength.saturating_sub(1).cast_signed() * chosen.step;
            let range =
                chosen.start.min(last).cast_unsigned()..=chosen.start.max(last).cast_unsigned();
            tensor = match chosen.slicelength {
                0 => tensor.slice(axis, 0..0, 1)?,
                1 => tensor.slice(axis, range, 1)?,
                _ => tensor.slice(axis, range, chosen.step)?,
            };
        } else {
            tensor = tensor.select(axis, position(&key, tensor.shape()[axis])?)?;
            continue;
        }
        axis += 1;
    }
    Ok(tensor)
}

/// An index among `len`, which counts from the end if it is negative.
pub(super) fn position(key: &Bound<'_, PyAny>, len: usize) -> PyResult<usize> {
    let is_mask = key.is_instance_of::<PyBool>()
        || key.getattr_opt("dtype")?.is_some_and(|dtype| dtype.to_string().ends_with("bool"));
    let is_one = key.len().is_err() && key.hasattr("__index__")?;
    if is_mask || !is_one {
        return Err(PyTypeError::new_err(format!(
            "an index has to be an integer or a slice, not {}; for any other, index its `numpy()`",
            type_name(key)
        )));
    }
    let position = key.extract::<isize>().ok().and_then(|index| match index {
        ..0 => len.checked_add_signed(index),
        _ => Some(index.cast_unsigned()).filter(|&index| index < len),
    });
    position.ok_or_else(|| PyIndexError::new_err(format!("there is no index {key} among {len}")))
}

/// Nested lists of Python's numbers, from any device. `None` for a type that is only moved.
pub(super) fn to_list<'py>(
    py: Python<'py>,
    tensor: &Tensor,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    fn convert<'py, T: Element>(
        py: Python<'py>,
        tensor: &Tensor,
        number: impl Fn(T) -> PyResult<Bound<'py, PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let widen = Options::new().dtype(T::DTYPE);
        let values =
            run(py, || tensor.to_device(Device::Cpu)?.contiguous_with(&widen)?.to_vec::<T>())?;
        nest(py, tensor.shape(), &mut values.into_iter().map(number))
    }
    Ok(Some(match tensor.dtype() {
        DType::Bool => {
            let bytes = tensor.reinterpret(DType::U8)?;
            convert(py, &bytes, |byte: u8| (byte != 0).into_bound_py_any(py))
        }
        DType::U64 => convert(py, tensor, |number: u64| number.into_bound_py_any(py)),
        dtype if dtype.is_integer() => {
            convert(py, tensor, |number: i64| number.into_bound_py_any(py))
        }
        dtype if dtype.is_float() => {
            convert(py, tensor, |number: f64| number.into_bound_py_any(py))
        }
        dtype if dtype.complex_part().is_some() => convert(py, tensor, |it: Complex<f64>| {
            Ok(PyComplex::from_doubles(py, it.re, it.im).into_any())
        }),
        _ => return Ok(None),
    }?))
}

fn nest<'py>(
    py: Python<'py>,
    shape: &[usize],
    numbers: &mut dyn Iterator<Item = PyResult<Bound<'py, PyAny>>>,
) -> PyResult<Bound<'py, PyAny>> {
    let Some((&len, inner)) = shape.split_first() else {
        return numbers.next().expect("there is a number for each index");
    };
    let mut items = vec_with_capacity(len)?;
    for _ in 0..len {
        items.push(nest(py, inner, numbers)?);
    }
    Ok(PyList::new(py, items)?.into_any())
}
