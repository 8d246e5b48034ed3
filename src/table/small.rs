//! A small matrix of plain numbers, for which preparing each column would cost more than the copy.

use super::batch::Batch;
use super::matrix::Order;
use super::promote::common_dtype;
use crate::column::Flat;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::Grid;
use crate::memory::{Request, scope};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// From this size on, the general way shares the copy among threads.
const MOST_BYTES: usize = 2 << 20;

/// The columns at `positions` of the batches, which have `rows` in all. `None` leaves the work to the
/// general way, and so does whatever is wrong, since that knows what to say.
pub(super) fn to_matrix(
    (batches, rows): (&[Batch], usize),
    (fields, positions): (&arrow_schema::Fields, &[usize]),
    order: Order,
    options: &Options,
) -> Option<Result<Tensor>> {
    let mut columns = Vec::with_capacity(positions.len());
    for &position in positions {
        columns.push(Flat::of(&fields[position])?);
    }
    let dtype =
        options.dtype.or_else(|| common_dtype(columns.iter().map(|it| ("", it.dtype()))).ok())?;
    let (shape, by_columns) = ([rows, columns.len()], order == Order::ColumnMajor);
    let stored = if by_columns { [shape[1], rows] } else { shape };
    let request = Request::new(&stored, dtype, Device::Cpu).ok()?;
    let is_described = |batch: &Batch| {
        batch
            .plain_columns(fields)
            .is_some_and(|nodes| positions.iter().all(|&it| !nodes[it].buffers().is_empty()))
    };
    let is_number = dtype.is_integer() || dtype.is_float() || dtype == DType::Bool;
    let is_small = (1..MOST_BYTES).contains(&request.size()) && is_number;
    if !is_small || options.copy == CopyPolicy::Never || !batches.iter().all(is_described) {
        return None;
    }
    let fill = options.encoded_fill("", dtype).ok()?;
    let write = |grid: &mut Grid<'_>| {
        batches.iter().filter(|batch| batch.len() > 0).try_for_each(|batch| {
            let nodes = batch.plain_columns(fields).ok_or(Error::Overflow)?;
            Flat::write(
                (&columns, |index| &nodes[positions[index]]),
                batch.len(),
                (dtype, fill.as_deref()),
                grid,
            )
        })
    };
    let block = match scope::allocate(&request, options.allocator.as_ref(), None) {
        Ok(block) => block,
        Err(error) => return Some(Err(error)),
    };
    let buffer =
        block.fill(|out| Grid::append_to(out, shape, by_columns, dtype.size(), write)).ok()?;
    let tensor = Tensor::row_major(buffer, dtype, &stored).ok()?;
    Some(if by_columns { tensor.permute(&[1, 0]) } else { Ok(tensor) })
}
