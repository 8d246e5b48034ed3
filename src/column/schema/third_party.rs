//! The tensor types of Ray, Daft and Hugging Face `datasets`, which are read and never written.

use serde_json::Value;

use super::metadata::check_size;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::check_rank;

/// What a third party's tensor type says about its rows.
pub(crate) struct Declared {
    pub(crate) shape: DeclaredShape,
    /// The element type, if it names one that we know.
    pub(crate) dtype: Option<DType>,
}

pub(crate) enum DeclaredShape {
    /// One list that holds a tensor of this shape.
    Flat(Vec<Option<usize>>),
    /// One list for each of these axes.
    Nested(Vec<Option<usize>>),
    /// A struct of `data` and `shape`, with the rank if that is declared.
    Tensors(Option<usize>),
    /// A struct of `data`, `height`, `width` and `channel`, with the channels if those are declared.
    Images(Option<usize>),
}

/// Reads an extension's metadata. `None` for an unknown extension, which is then read as its storage.
pub(crate) fn parse(column: &str, name: &str, json: &str) -> Result<Option<Declared>> {
    let is_array = |name: &str| {
        let rank = name.strip_prefix("datasets.features.features.Array");
        rank.is_some_and(|rest| rest.ends_with("DExtensionType"))
    };
    let parse: fn(&Value) -> Option<Option<Declared>> = match name {
        "ray.data.arrow_tensor" | "ray.data.arrow_tensor_v2" => {
            |value| untyped(DeclaredShape::Flat(fixed(value)?))
        }
        "ray.data.arrow_variable_shaped_tensor" => {
            |value| untyped(DeclaredShape::Tensors(Some(size(value)?)))
        }
        "daft.super_extension" => daft,
        name if is_array(name) => datasets,
        _ => return Ok(None),
    };
    check_size(json)?;
    // Old versions of Ray pickled their metadata, which is never unpickled here.
    let Some(declared) = serde_json::from_str(json).ok().as_ref().and_then(parse) else {
        let reason = format!("it is not the JSON that {name} has, so state the `shape`");
        return Err(Error::Metadata { column: column.into(), reason });
    };
    match declared.as_ref().map(|declared| &declared.shape) {
        Some(DeclaredShape::Flat(shape) | DeclaredShape::Nested(shape)) => check_rank(shape.len())?,
        Some(DeclaredShape::Tensors(Some(rank))) => check_rank(*rank)?,
        _ => {}
    }
    Ok(declared)
}

fn untyped(shape: DeclaredShape) -> Option<Option<Declared>> {
    Some(Some(Declared { shape, dtype: None }))
}

/// `{"datatype": {KIND: ARGUMENTS}}`, where most kinds are not tensors.
fn daft(metadata: &Value) -> Option<Option<Declared>> {
    let datatype = metadata.get("datatype").unwrap_or(metadata);
    let Some((kind, arguments)) = datatype.as_object().and_then(|kinds| kinds.iter().next()) else {
        return Some(None);
    };
    let (shape, element) = match (kind.as_str(), arguments.as_array().map(Vec::as_slice)) {
        ("FixedShapeTensor", Some([element, shape])) => {
            (DeclaredShape::Flat(fixed(shape)?), element)
        }
        ("Embedding", Some([element, length])) => {
            (DeclaredShape::Flat(vec![Some(size(length)?)]), element)
        }
        ("FixedShapeImage", Some([mode, height, width])) => {
            let shape = [size(height)?, size(width)?, channels(mode)?];
            (DeclaredShape::Flat(shape.map(Some).into()), &Value::Null)
        }
        ("Tensor", _) => (DeclaredShape::Tensors(None), arguments),
        ("Image", _) => (DeclaredShape::Images(channels(arguments)), &Value::Null),
        ("FixedShapeTensor" | "Embedding" | "FixedShapeImage", _) => return None,
        _ => return Some(None),
    };
    Some(Some(Declared { shape, dtype: dtype(element) }))
}

/// `[SHAPE, DTYPE]`, in which a length may be `null`.
fn datasets(metadata: &Value) -> Option<Option<Declared>> {
    let [shape, element] = metadata.as_array()?.as_slice() else { return None };
    let length = |value: &Value| if value.is_null() { Some(None) } else { size(value).map(Some) };
    let shape = shape.as_array()?.iter().map(length).collect::<Option<_>>()?;
    Some(Some(Declared { shape: DeclaredShape::Nested(shape), dtype: dtype(element) }))
}

fn size(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok()
}

fn fixed(shape: &Value) -> Option<Vec<Option<usize>>> {
    shape.as_array()?.iter().map(|length| size(length).map(Some)).collect()
}

fn dtype(name: &Value) -> Option<DType> {
    match name.as_str()?.to_lowercase().as_str() {
        "boolean" => Some(DType::Bool),
        name => DType::from_name(name),
    }
}

/// The channels of an image's mode, such as `RGB` or `LA16`.
fn channels(mode: &Value) -> Option<usize> {
    let letters = mode.as_str()?.split(|letter: char| letter.is_ascii_digit()).next()?;
    matches!(letters, "L" | "LA" | "RGB" | "RGBA").then_some(letters.len())
}
