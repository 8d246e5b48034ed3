//! What the fuzz targets share.

use arbitrary::{Result, Unstructured};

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
