//! Building the lists around a tensor's values.

use arrow_schema::{DataType, FieldRef};

use crate::array::types::{child_fields, native_dtype};
use crate::array::{Node, Region};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::memory::{DeviceBuffer, Request, scope};
use crate::tensor::{Options, Tensor};

/// An array of `data_type` with this many `rows`, over `values`. `levels` has the shape that each of
/// its lists holds, from the outermost.
pub(crate) fn nest(
    data_type: &DataType,
    rows: usize,
    levels: &[&[usize]],
    values: DeviceBuffer,
    options: &Options,
) -> Result<Node> {
    let Some((shape, inner)) = levels.split_first() else {
        return Ok(Node::new(rows, [values.into()], Vec::new()));
    };
    let (size, device): (usize, _) = (shape.iter().product(), values.device());
    let options = &options.inheriting(values.backend(), device);
    let integers = |dtype, count, first, step| -> Result<Region> {
        Ok(sequence(dtype, count, first, step)?.to_device_with(device, options)?.into_span().into())
    };
    let (child, buffers) = match data_type {
        DataType::FixedSizeList(child, _) => (child, Vec::new()),
        DataType::List(child) => (child, vec![integers(DType::I32, rows + 1, 0, size)?]),
        DataType::LargeList(child) => (child, vec![integers(DType::I64, rows + 1, 0, size)?]),
        DataType::ListView(child) | DataType::LargeListView(child) => {
            let dtype =
                if matches!(data_type, DataType::ListView(_)) { DType::I32 } else { DType::I64 };
            check_fits(dtype, rows * size)?;
            (child, vec![integers(dtype, rows, 0, size)?, integers(dtype, rows, size, 0)?])
        }
        // A variable-shape tensor: its `data`, and its `shape`.
        DataType::Struct(fields) => {
            let part = |field: &FieldRef| {
                let lists = field.data_type();
                if field.name() == "data" {
                    return nest(lists, rows, levels, values.clone(), options);
                }
                let extents = Tensor::from(Vec::from_iter(shape.iter().map(|&it| it as u64)));
                let cast = options.clone().dtype(item_dtype(lists)?);
                let extents = extents.broadcast(&[rows, shape.len()])?.contiguous_with(&cast)?;
                let extents = extents.to_device_with(device, options)?.into_span();
                nest(lists, rows, &[&[shape.len()]], extents, options)
            };
            return Ok(Node::new(rows, [], fields.iter().map(part).collect::<Result<_>>()?));
        }
        _ => unreachable!("there is a list for each level"),
    };
    // Arrow trusts these sizes.
    if let DataType::FixedSizeList(_, own) = data_type
        && *own as usize != size
    {
        return Err(Error::invalid(format!(
            "the field has lists of {own} where the tensor needs {size}; reshape it, or give another field"
        )));
    }
    let child = nest(child.data_type(), rows * size, inner, values, options)?;
    Ok(Node::new(rows, buffers, vec![child]))
}

/// The type of a list's integers.
fn item_dtype(lists: &DataType) -> Result<DType> {
    let item = child_fields(lists).first().and_then(|item| native_dtype(item.data_type()));
    item.ok_or_else(|| Error::invalid("a tensor's shape has to be a list of integers"))
}

fn check_fits(dtype: DType, found: usize) -> Result<()> {
    if dtype == DType::I32 && i32::try_from(found).is_err() {
        let what = "the number of items under 32-bit offsets, which a large list does not have,";
        return Err(Error::Limit { what, limit: i32::MAX as usize, found });
    }
    Ok(())
}

/// `count` integers of 32 or 64 bits that start at `first` and lie `step` apart.
fn sequence(dtype: DType, count: usize, first: usize, step: usize) -> Result<Tensor> {
    check_fits(dtype, first + count.saturating_sub(1) * step)?;
    let values = (0..count).map(|index| first + index * step);
    let block = scope::allocate(&Request::new(&[count], dtype, Device::Cpu)?, None, None)?;
    let buffer = block.fill(|out| {
        match dtype {
            DType::I32 => out.extend(values.map(|value| (value as i32).to_ne_bytes())),
            _ => out.extend(values.map(|value| (value as i64).to_ne_bytes())),
        }
        Ok(())
    });
    Tensor::row_major(buffer?, dtype, &[count])
}
