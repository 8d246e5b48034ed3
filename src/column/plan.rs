//! What a column's type says about its tensor, before any data is seen.

use std::ops::Range;

use arrow_schema::{DataType, Field, Fields};

use super::metadata::{self, FIXED_SHAPE_TENSOR, TensorMetadata, VARIABLE_SHAPE_TENSOR};
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Result};
use crate::layout::{Axes, check_rank};

pub(crate) const MAX_NESTING: usize = 64;

/// How the innermost values are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    /// As a tensor's elements. For `bool`, that is `arrow.bool8`.
    Plain(DType),
    Bits,
    Decimal {
        width: usize,
        scale: i8,
    },
    /// Arrow's null type, which stores nothing.
    Null,
}

impl Encoding {
    /// The element type that the values are read as, before any cast.
    pub(crate) fn dtype(self) -> DType {
        match self {
            Self::Plain(dtype) => dtype,
            Self::Bits => DType::Bool,
            Self::Decimal { .. } | Self::Null => DType::F64,
        }
    }
}

/// A column's type is a chain of levels (lists, tensors, dictionaries, runs) that ends in values.
#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// For each level, the axes that it adds. A dictionary or run adds none.
    pub(crate) levels: Vec<Range<usize>>,
    /// One row's axes in physical order; `None` where only the data can tell the length.
    pub(crate) dims: Axes<Option<usize>>,
    /// In physical order, `""` where there is none.
    pub(crate) names: Vec<String>,
    /// Logical axis `i` of a row is its physical axis `permutation[i]`.
    pub(crate) permutation: Axes<usize>,
    pub(crate) encoding: Encoding,
    /// Whether any level is a dictionary or a run.
    indirect: bool,
}

impl Plan {
    pub(crate) fn new(column: &Field) -> Result<Self> {
        let mut plan = Self {
            levels: Vec::new(),
            dims: Axes::new(),
            names: Vec::new(),
            permutation: Axes::new(),
            encoding: Encoding::Null,
            indirect: false,
        };
        let name = column.name();
        let (mut field, mut data_type) = (column, column.data_type());
        loop {
            let extension = field.extension_type_name();
            let json = field.extension_type_metadata().unwrap_or_default();
            let (child, axes) = match (data_type, extension) {
                // The values have no field of their own, so the extension is theirs.
                (DataType::Dictionary(_, values), _) => {
                    plan.indirect = true;
                    plan.push(TensorMetadata::default())?;
                    data_type = values;
                    continue;
                }
                (_, Some(FIXED_SHAPE_TENSOR)) => fixed_shape(name, data_type, json)?,
                (_, Some(VARIABLE_SHAPE_TENSOR)) => variable_shape(name, data_type, json)?,
                (DataType::RunEndEncoded(_, values), _) => {
                    plan.indirect = true;
                    (&**values, TensorMetadata::default())
                }
                _ => match list_parts(data_type) {
                    Some((child, size)) => {
                        (child, TensorMetadata { shape: vec![size], ..Default::default() })
                    }
                    None => {
                        plan.encoding = encoding(column, data_type, extension)?;
                        return Ok(plan);
                    }
                },
            };
            plan.push(axes)?;
            (field, data_type) = (child, child.data_type());
        }
    }

    fn push(&mut self, axes: TensorMetadata) -> Result<()> {
        let (start, rank) = (self.dims.len(), axes.shape.len());
        check_nesting(self.levels.len() + 1)?;
        check_rank(1 + start + rank)?;
        self.levels.push(start..start + rank);
        self.dims.extend(axes.shape);
        self.names.extend(axes.names.unwrap_or_else(|| vec![String::new(); rank]));
        self.permutation.extend(
            (0..rank).map(|axis| start + axes.permutation.as_ref().map_or(axis, |axes| axes[axis])),
        );
        Ok(())
    }

    pub(crate) fn is_permuted(&self) -> bool {
        !self.permutation.is_sorted()
    }

    /// What in the type stands in the way of a view as `dtype`.
    pub(crate) fn obstacle(&self, dtype: DType) -> Option<CopyReason> {
        match self.encoding {
            _ if self.indirect => Some(CopyReason::Encoded),
            Encoding::Plain(own) => (own != dtype).then_some(CopyReason::Cast),
            Encoding::Bits => Some(CopyReason::Booleans),
            Encoding::Decimal { .. } => Some(CopyReason::Encoded),
            Encoding::Null => Some(CopyReason::Nulls),
        }
    }
}

pub(crate) fn check_nesting(found: usize) -> Result<()> {
    if found > MAX_NESTING {
        return Err(Error::Limit { what: "the nesting of the type", limit: MAX_NESTING, found });
    }
    Ok(())
}

/// The child of any kind of list, and its length if that is fixed.
fn list_parts(data_type: &DataType) -> Option<(&Field, Option<usize>)> {
    match data_type {
        DataType::FixedSizeList(child, size) => Some((child, Some(usize::try_from(*size).ok()?))),
        DataType::List(child)
        | DataType::LargeList(child)
        | DataType::ListView(child)
        | DataType::LargeListView(child) => Some((child, None)),
        _ => None,
    }
}

fn broken(column: &str, reason: String) -> Error {
    Error::Metadata { column: column.into(), reason }
}

fn fixed_shape<'a>(
    column: &str,
    storage: &'a DataType,
    json: &str,
) -> Result<(&'a Field, TensorMetadata)> {
    let axes = TensorMetadata::parse(column, json, None)?;
    let (child, size) = list_parts(storage).ok_or_else(|| {
        broken(column, format!("{FIXED_SHAPE_TENSOR} is stored as a list, not as {storage}"))
    })?;
    let shape: Vec<usize> = axes.shape.iter().flatten().copied().collect();
    match (crate::layout::element_count(&shape), size) {
        (Err(_), _) => Err(broken(column, format!("the product of the shape {shape:?} overflows"))),
        (Ok(count), Some(size)) if count != size => Err(broken(
            column,
            format!("the shape {shape:?} has {count} elements and each list has {size}"),
        )),
        _ => Ok((child, axes)),
    }
}

fn variable_shape<'a>(
    column: &str,
    storage: &'a DataType,
    json: &str,
) -> Result<(&'a Field, TensorMetadata)> {
    let parts = || {
        let DataType::Struct(fields) = storage else {
            return None;
        };
        let (data, shape) = tensor_fields(fields)?;
        let (extent, rank) = list_parts(fields[shape].data_type())?;
        (extent.data_type() == &DataType::Int32)
            .then_some((list_parts(fields[data].data_type())?.0, rank?))
    };
    let (child, rank) = parts().ok_or_else(|| {
        broken(column, format!("{VARIABLE_SHAPE_TENSOR} is stored as a struct of a \"data\" list and a fixed-size \"shape\" of int32"))
    })?;
    Ok((child, TensorMetadata::parse(column, json, Some(rank))?))
}

/// The positions of a variable-shape tensor's `data` and `shape`.
pub(crate) fn tensor_fields(fields: &Fields) -> Option<(usize, usize)> {
    (fields.len() == 2).then_some((fields.find("data")?.0, fields.find("shape")?.0))
}

fn encoding(column: &Field, data_type: &DataType, extension: Option<&str>) -> Result<Encoding> {
    if let Some((name, dtype)) =
        extension.and_then(|name| Some((name, metadata::extension_dtype(name)?)))
    {
        let storage = metadata::element_field("", dtype).data_type().clone();
        if &storage != data_type {
            return Err(broken(
                column.name(),
                format!("{name} is stored as {storage}, not as {data_type}"),
            ));
        }
        return Ok(Encoding::Plain(dtype));
    }
    if let Some(dtype) = metadata::native_dtype(data_type) {
        return Ok(Encoding::Plain(dtype));
    }
    let hint = match *data_type {
        DataType::Boolean => return Ok(Encoding::Bits),
        DataType::Null => return Ok(Encoding::Null),
        DataType::Decimal32(_, scale) => return Ok(Encoding::Decimal { width: 4, scale }),
        DataType::Decimal64(_, scale) => return Ok(Encoding::Decimal { width: 8, scale }),
        DataType::Decimal128(_, scale) => return Ok(Encoding::Decimal { width: 16, scale }),
        DataType::Decimal256(_, scale) => return Ok(Encoding::Decimal { width: 32, scale }),
        DataType::Struct(_) => {
            "a struct is several columns; choose one by name, or let `to_matrix` put them side by side"
        }
        DataType::Map(..) => {
            "a map is a ragged list of pairs; take its keys or values as lists, which `pad` serves"
        }
        DataType::Union(..) => "a union has no one element type; convert its children one by one",
        DataType::Interval(_) => "an interval has no one unit; cast it to a duration first",
        DataType::FixedSizeBinary(_) => {
            "bytes are numbers only under an extension name, such as lance.bfloat16; pass the field that carries it"
        }
        _ => {
            "strings and bytes are not numbers; leave them out of the `columns`, or encode them as lists of integers, which `pad` serves"
        }
    };
    Err(unsupported(column, hint))
}

pub(crate) fn unsupported(column: &Field, hint: &'static str) -> Error {
    Error::UnsupportedType {
        column: column.name().clone(),
        data_type: column.data_type().clone(),
        hint,
    }
}
