//! Python's arguments as our options.

use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyString, PyType};

use crate::python::{copy_policy, type_name};
use crate::{ColumnKind, DType, Device, Options, Order, PadOptions, Scalar, Side};

pub(super) type Argument<'py> = Option<Bound<'py, PyAny>>;

pub(super) fn options(
    dtype: Argument<'_>,
    fill: Argument<'_>,
    shape: Argument<'_>,
    stored: Argument<'_>,
    copy: Option<bool>,
) -> PyResult<Options> {
    let (fill, fill_is_rounded) = fill.as_ref().map(scalar).transpose()?.unzip();
    Ok(Options {
        dtype: dtype.as_ref().map(self::dtype).transpose()?,
        stored: stored.as_ref().map(self::dtype).transpose()?,
        fill,
        fill_is_rounded: fill_is_rounded.unwrap_or(false),
        row_shape: shape.map(|shape| lengths("shape", &shape)).transpose()?.map(Into::into),
        ..Options::new().copy(copy_policy(copy))
    })
}

/// One length, or a sequence of them in which `None` leaves an axis free.
fn lengths(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<Vec<Option<usize>>> {
    let Ok(items) = value.try_iter() else { return Ok(vec![Some(count(argument, value)?)]) };
    let length =
        |item: Bound<'_, PyAny>| (!item.is_none()).then(|| count(argument, &item)).transpose();
    // One more than any shape has, so that an endless iterator meets the limit on the rank.
    items.take(crate::layout::MAX_RANK + 1).map(|item| length(item?)).collect()
}

/// A name, or a type of Python, NumPy, PyTorch, JAX, pyarrow or Polars, which print as names.
pub(super) fn dtype(value: &Bound<'_, PyAny>) -> PyResult<DType> {
    let name = match value.cast::<PyType>() {
        Ok(class) if class.is(value.py().get_type::<PyFloat>()) => "float64".into(),
        Ok(class) if class.is(value.py().get_type::<PyInt>()) => "int64".into(),
        Ok(class) => class.name()?.to_string(),
        Err(_) => value.to_string(),
    };
    let lower = name.to_lowercase();
    DType::from_name(match lower.strip_prefix("torch.").unwrap_or(&lower) {
        // As a string, "float" would be NumPy's 64 bits.
        "float" if !value.is_instance_of::<PyString>() => "float32",
        "halffloat" => "float16",
        "double" => "float64",
        "boolean" => "bool",
        name => name,
    })
        .ok_or_else(|| PyTypeError::new_err(format!("{name:?} is not a `dtype`; give a name such as \"float32\", or a NumPy or PyTorch dtype in native byte order")))
}

/// A fill, and whether it is only the nearest float to the caller's number.
fn scalar(value: &Bound<'_, PyAny>) -> PyResult<(Scalar, bool)> {
    let integer = |value: &Bound<'_, PyAny>| {
        value.extract().map(Scalar::Int).or_else(|_| value.extract().map(Scalar::UInt)).ok()
    };
    if value.is_exact_instance_of::<PyFloat>() {
        return Ok((Scalar::Float(value.extract()?), false));
    }
    if let Some(integer) = integer(value) {
        return Ok((integer, false));
    }
    let too_large = || "`fill` is too large for any `dtype`; choose a smaller one";
    let float: f64 = value.extract().map_err(|error: PyErr| {
        match error.is_instance_of::<PyOverflowError>(value.py()) {
            true => PyValueError::new_err(too_large()),
            false => PyTypeError::new_err(format!(
                "`fill` has to be a real number, not {}",
                type_name(value)
            )),
        }
    })?;
    // Python compares a `Decimal`, a `Fraction` or a large integer with a float exactly.
    let is_exact = |number: &Bound<'_, PyAny>| value.eq(number).unwrap_or(false);
    if float.is_nan()
        || !value.hasattr("as_integer_ratio")?
        || is_exact(&PyFloat::new(value.py(), float))
    {
        return Ok((Scalar::Float(float), false));
    }
    if float.is_infinite() {
        return Err(PyValueError::new_err(too_large()));
    }
    let whole = value.py().get_type::<PyInt>().call1((value,))?;
    Ok(integer(&whole)
        .filter(|_| is_exact(&whole))
        .map_or((Scalar::Float(float), true), |whole| (whole, false)))
}

/// A name, or a device of PyTorch, which prints as one. As there, "cuda" is the thread's current device.
pub(super) fn device(value: &Bound<'_, PyAny>) -> PyResult<Device> {
    Ok(match value.to_string().as_str() {
        "cuda" => Device::Cuda(crate::cuda::current_ordinal().unwrap_or(0)),
        name => name.parse()?,
    })
}

fn choose<T: Copy>(argument: &str, value: &str, choices: &[(&str, T)]) -> PyResult<T> {
    choices.iter().find(|(name, _)| *name == value).map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|(name, _)| name).collect();
        PyValueError::new_err(format!("`{argument}` is {value:?}; choose among {names:?}"))
    })
}

pub(super) fn kind(value: &str) -> PyResult<ColumnKind> {
    use ColumnKind::*;
    let tensor = ("fixed_shape_tensor", FixedShapeTensor);
    choose("kind", value, &[tensor, ("fixed_size_list", FixedSizeList), ("list", List)])
}

pub(super) fn order(value: &str) -> PyResult<Order> {
    choose("order", value, &[("C", Order::RowMajor), ("F", Order::ColumnMajor)])
}

pub(super) fn padding(
    [length, max_length, multiple_of]: [Argument<'_>; 3],
    side: &str,
    truncate: Argument<'_>,
) -> PyResult<PadOptions> {
    let sides = [("left", Side::Left), ("right", Side::Right)];
    let mut padding = PadOptions::new().side(choose("side", side, &sides)?);
    if let Some(length) = length {
        padding = match length.try_iter() {
            Ok(_) => padding.lengths(&lengths("length", &length)?),
            Err(_) => padding.length(count("length", &length)?),
        };
    }
    if let Some(length) = max_length {
        padding = padding.max_length(count("max_length", &length)?);
    }
    if let Some(multiple) = multiple_of {
        padding = padding.multiple_of(count("multiple_of", &multiple)?);
    }
    Ok(match truncate {
        Some(side) if !side.is_instance_of::<PyBool>() => {
            padding.truncate(choose("truncate", side.extract()?, &sides)?)
        }
        Some(flag) if flag.is_truthy()? => padding.truncate(Side::Right),
        _ => padding,
    })
}

pub(super) fn count(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<usize> {
    match value.extract::<isize>().map(usize::try_from) {
        Ok(Ok(count)) => Ok(count),
        Ok(Err(_)) => {
            Err(PyValueError::new_err(format!("`{argument}` is {value}, and cannot be negative")))
        }
        Err(error) if error.is_instance_of::<PyOverflowError>(value.py()) => {
            Err(PyValueError::new_err(format!(
                "`{argument}` is {value}; choose a number from 0 to {}",
                isize::MAX
            )))
        }
        Err(_) => {
            Err(PyTypeError::new_err(format!("`{argument}` has to be an integer, not {value:?}")))
        }
    }
}

/// Any iterable of names but a string, whose letters would be taken for them.
pub(super) fn names(argument: &str, value: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    if value.is_instance_of::<PyString>() {
        return Err(PyTypeError::new_err(format!(
            "`{argument}` has to be a list of names, not one string"
        )));
    }
    let text = |name: Bound<'_, PyAny>| {
        let wrong =
            |_| PyTypeError::new_err(format!("`{argument}` has to hold strings, not {name:?}"));
        name.extract().map_err(wrong)
    };
    value.try_iter()?.map(|name| text(name?)).collect()
}
