//! A small matrix of plain numbers, for which resolving each column would cost more than the copy.

use arrow_schema::Fields;

use crate::array::Node;
use crate::column::host;
use crate::column::schema::flat_encoding;
use crate::column::walk::Leaf;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::Grid;
use crate::memory::{Request, scope};
use crate::tensor::{CopyPolicy, Options, Tensor};

/// From this size on, the general route shares the copy among threads.
const MOST_BYTES: usize = 2 << 20;

/// The columns at `positions` of some batches as a matrix of `dtype`, or with `by_columns` as its
/// transpose. Each batch is one array on the CPU for each of the `fields`.
///
/// `None` leaves the work to the general route. So does any fault, since that route finds the first.
pub(crate) fn small_matrix(
    batches: &[&[Node]],
    (fields, positions): (&Fields, &[usize]),
    dtype: impl FnOnce(&mut dyn Iterator<Item = DType>) -> Option<DType>,
    by_columns: bool,
    options: &Options,
) -> Option<Result<Tensor>> {
    let mut encodings = Vec::with_capacity(positions.len());
    for &position in positions {
        encodings.push(flat_encoding(&fields[position])?);
    }
    let dtype = options.dtype.or_else(|| dtype(&mut encodings.iter().map(|it| it.dtype())))?;
    let first = *positions.first()?;
    let shape = [batches.iter().map(|nodes| nodes[first].len()).sum(), positions.len()];
    let stored = if by_columns { [shape[1], shape[0]] } else { shape };
    let request = Request::new(&stored, dtype, Device::Cpu).ok()?;
    let is_number = dtype.is_integer() || dtype.is_float() || dtype == DType::Bool;
    if !(1..MOST_BYTES).contains(&request.size()) || !is_number || options.copy == CopyPolicy::Never
    {
        return None;
    }
    let fill = options.encoded_fill("", dtype).ok()?;
    let write = |grid: &mut Grid<'_>| {
        batches.iter().filter(|nodes| nodes[first].len() > 0).try_for_each(|nodes| {
            let column = |index: usize| {
                let (position, encoding) = (positions[index], encodings[index]);
                (&fields[position], Leaf { node: &nodes[position], encoding, bytes: None })
            };
            host::write_plain(column, nodes[first].len(), (dtype, fill.as_deref()), grid)
        })
    };
    let block = match scope::allocate(&request, options.allocator.as_ref(), None) {
        Ok(block) => block,
        Err(error) => return Some(Err(error)),
    };
    let buffer = block.fill(|out| Grid::append_to(out, shape, by_columns, dtype.size(), write));
    Some(Tensor::row_major(buffer.ok()?, dtype, &stored))
}
