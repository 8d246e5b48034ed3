//! What the fuzz targets share.

use arbitrary::{Result, Unstructured};
use arrow_device::arrow_array::ArrayRef;
use arrow_device::arrow_schema::Field;
use arrow_device::{Error, Tensor};

/// Results with more elements than this are not listed one by one.
pub const MOST_LISTED: usize = 512;

/// Mostly a small number, and sometimes one near a border where arithmetic overflows.
pub fn number(input: &mut Unstructured<'_>, small: std::ops::RangeInclusive<i64>) -> Result<i64> {
    Ok(match input.arbitrary::<u8>()? {
        0..240 => input.int_in_range(small)?,
        240..252 => {
            let power = 1_i64 << input.int_in_range(0..=63)?;
            let near = power.wrapping_add(input.int_in_range(-2..=2)?);
            if input.arbitrary()? { near.wrapping_neg() } else { near }
        }
        _ => input.arbitrary()?,
    })
}

/// Every index of a shape in row-major order.
pub fn indices(shape: &[usize]) -> Vec<Vec<usize>> {
    if shape.contains(&0) {
        return Vec::new();
    }
    shape.iter().fold(vec![vec![]], |prefixes, &extent| {
        let longer = |prefix: Vec<usize>| (0..extent).map(move |i| [&prefix[..], &[i]].concat());
        prefixes.into_iter().flat_map(longer).collect()
    })
}

/// The position of each element by its definition, in arithmetic that cannot overflow.
pub fn positions(shape: &[usize], strides: &[isize], offset: i128) -> Vec<i128> {
    let position = |index: Vec<usize>| {
        index.iter().zip(strides).map(|(&i, &stride)| i as i128 * stride as i128).sum::<i128>()
    };
    indices(shape).into_iter().map(|index| offset + position(index)).collect()
}

/// The tensor of the column that `written` became. Reading has to be refused exactly where the axes
/// of a row that follow an empty one pass the limit on sizes in bytes.
pub fn read_back(written: &Tensor, field: &Field, array: ArrayRef) -> Option<Tensor> {
    let again = Tensor::from_arrow(field, array);
    let inner = written.shape().iter().skip(1).rev().take_while(|&&extent| extent > 0);
    if inner.product::<usize>() > isize::MAX as usize / written.dtype().size() {
        assert!(matches!(again.unwrap_err().error(), Error::Overflow));
        return None;
    }
    Some(again.unwrap())
}
