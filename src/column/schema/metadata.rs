//! The extension types that tensors are stored as, and their JSON.
//!
//! arrow-schema's own codec writes `permutations` and `null`s, which neither the specification nor
//! its own parser allows. We read those too, and write only what the specification says.

use arrow_schema::{DataType, Field};
use serde_json::{Map, Value};

use crate::array::types::extension_field;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{check_rank, is_permutation};

pub(crate) const FIXED_SHAPE_TENSOR: &str = "arrow.fixed_shape_tensor";
pub(crate) const VARIABLE_SHAPE_TENSOR: &str = "arrow.variable_shape_tensor";
pub(crate) const BOOL8: &str = "arrow.bool8";
const BFLOAT16: &str = "lance.bfloat16";
const OWN_PREFIX: &str = "arrow_device.";

const MAX_BYTES: usize = 1 << 20;

/// The element type that an extension name stands for.
pub(crate) fn extension_dtype(name: &str) -> Option<DType> {
    match name {
        BOOL8 => Some(DType::Bool),
        BFLOAT16 => Some(DType::BF16),
        _ => DType::from_name(name.strip_prefix(OWN_PREFIX)?),
    }
}

/// The type whose values are elements of `dtype` byte for byte.
pub(crate) fn element_storage(dtype: DType) -> DataType {
    match dtype {
        DType::I8 | DType::Bool => DataType::Int8,
        DType::I16 => DataType::Int16,
        DType::I32 => DataType::Int32,
        DType::I64 => DataType::Int64,
        DType::U8 => DataType::UInt8,
        DType::U16 => DataType::UInt16,
        DType::U32 => DataType::UInt32,
        DType::U64 => DataType::UInt64,
        DType::F16 => DataType::Float16,
        DType::F32 => DataType::Float32,
        DType::F64 => DataType::Float64,
        _ => DataType::FixedSizeBinary(dtype.size() as i32),
    }
}

/// A field for elements of `dtype`, under an extension name if Arrow has no such numbers itself.
pub(crate) fn element_field(name: &str, dtype: DType) -> Field {
    match (dtype, element_storage(dtype)) {
        (DType::Bool, storage) => extension_field(name, storage, BOOL8, ""),
        (DType::BF16, storage) => extension_field(name, storage, BFLOAT16, ""),
        (_, storage) if storage.is_numeric() => Field::new(name, storage, true),
        (_, storage) => extension_field(name, storage, &format!("{OWN_PREFIX}{dtype}"), ""),
    }
}

/// What both tensor types say about one row, in its physical, row-major order.
#[derive(Clone, Debug, Default)]
pub(crate) struct TensorMetadata {
    /// `None` for an axis that varies from row to row.
    pub(crate) shape: Vec<Option<usize>>,
    pub(crate) names: Option<Vec<String>>,
    /// Logical axis `i` is physical axis `permutation[i]`.
    pub(crate) permutation: Option<Vec<usize>>,
}

impl TensorMetadata {
    /// `rank` is given for the variable-shape type, whose storage tells it.
    pub(crate) fn parse(column: &str, json: &str, rank: Option<usize>) -> Result<Self> {
        check_size(json)?;
        rank.map(check_rank).transpose()?;
        let broken = |reason| Error::Metadata { column: column.into(), reason };
        let object = match json.trim() {
            "" => Map::new(),
            json => serde_json::from_str(json)
                .map_err(|error| broken(format!("it is not a JSON object ({error})")))?,
        };
        let metadata = Self::from_object(&object, rank).map_err(broken)?;
        let rank = rank.unwrap_or(metadata.shape.len());
        check_rank(rank)?;
        metadata.check(rank).map_err(broken)?;
        Ok(metadata)
    }

    fn from_object(object: &Map<String, Value>, rank: Option<usize>) -> Result<Self, String> {
        let size = |value: &Value| usize::try_from(value.as_u64()?).ok();
        let sizes = "integers that are not negative";
        let shape = match rank {
            None => list(object, "shape", sizes, |value| size(value).map(Some))?
                .ok_or("\"shape\" is missing")?,
            Some(rank) => {
                let extent = |value: &Value| {
                    if value.is_null() { Some(None) } else { size(value).map(Some) }
                };
                list(object, "uniform_shape", sizes, extent)?.unwrap_or_else(|| vec![None; rank])
            }
        };
        let permutation = match (
            list(object, "permutation", sizes, size)?,
            list(object, "permutations", sizes, size)?,
        ) {
            (Some(singular), Some(plural)) if singular != plural => {
                return Err("\"permutation\" and \"permutations\" disagree".into());
            }
            (singular, plural) => singular.or(plural),
        };
        let names = list(object, "dim_names", "strings", |value| value.as_str().map(String::from))?;
        Ok(Self { shape, names, permutation })
    }

    fn check(&self, rank: usize) -> Result<(), String> {
        let lengths = [
            ("uniform_shape", Some(self.shape.len())),
            ("dim_names", self.names.as_ref().map(Vec::len)),
            ("permutation", self.permutation.as_ref().map(Vec::len)),
        ];
        for (key, len) in lengths {
            if let Some(len) = len.filter(|&len| len != rank) {
                return Err(format!("{key:?} has {len} entries for {rank} axes"));
            }
        }
        match &self.permutation {
            Some(axes) if !is_permutation(axes, rank) => {
                Err(format!("the permutation {axes:?} does not name each axis once"))
            }
            _ => Ok(()),
        }
    }

    /// The extension's JSON. Only the `fixed`-shape type has its shape there.
    pub(crate) fn to_json(&self, fixed: bool) -> Result<String> {
        let permutation = self.permutation.clone().filter(|axes| !axes.is_sorted());
        let entries = [
            fixed.then(|| ("shape", Value::from(self.shape.clone()))),
            self.names.clone().map(|names| ("dim_names", names.into())),
            permutation.map(|axes| ("permutation", axes.into())),
        ];
        // Joined here because a `Map`'s order depends on serde_json's features.
        let entries: Vec<String> =
            entries.iter().flatten().map(|(key, value)| format!("\"{key}\":{value}")).collect();
        let json = format!("{{{}}}", entries.join(","));
        check_size(&json).map(|()| json)
    }
}

pub(crate) fn check_size(json: &str) -> Result<()> {
    if json.len() > MAX_BYTES {
        return Err(Error::limit("the size of the extension metadata", MAX_BYTES, json.len()));
    }
    Ok(())
}

/// The list under `key`. Absent and `null` are alike.
fn list<T>(
    object: &Map<String, Value>,
    key: &str,
    of: &str,
    entry: impl Fn(&Value) -> Option<T>,
) -> Result<Option<Vec<T>>, String> {
    let Some(value) = object.get(key).filter(|value| !value.is_null()) else {
        return Ok(None);
    };
    let entries = value.as_array().and_then(|entries| entries.iter().map(entry).collect());
    entries.map(Some).ok_or_else(|| format!("{key:?} is not a list of {of}"))
}
