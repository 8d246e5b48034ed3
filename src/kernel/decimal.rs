//! Decimals as the nearest floats.
//!
//! The top 64 bits of a value times those of a power of ten decide nearly every case. Where the product is
//! too close to the middle of two floats to tell, the standard library's parser does.

use std::cmp::Ordering;

use arrow_buffer::i256;
use bytemuck::pod_read_unaligned as read;

use super::cast::{encode, small_to_float};
use super::{Isa, Out};
use crate::dtype::{DType, Scalar};

/// Appends an `f64` for each decimal of `width` bytes. Cast to the float type `to`, it is the nearest one
/// of that type.
pub(crate) fn to_floats(
    isa: Isa,
    source: &[u8],
    width: usize,
    scale: i8,
    to: DType,
    out: &mut Out<'_>,
) {
    for source in source.chunks(256 * width) {
        let start = out.position();
        let is_done = isa.run(
            #[inline(always)]
            || match width {
                4 => divide(source, scale, to, out, |bytes| (i32::from_ne_bytes(*bytes).into(), 0)),
                8 => divide(source, scale, to, out, |bytes| (i64::from_ne_bytes(*bytes), 0)),
                16 => divide(source, scale, to, out, |bytes: &[u8; 16]| {
                    let [low, high]: [i64; 2] = read(bytes);
                    (low, high ^ (low >> 63))
                }),
                _ => false,
            },
        );
        if !is_done {
            out.rewind(start);
            round_each(source, width, scale, to, out);
        }
    }
}

/// Most decimals and their powers of ten are exact floats, whose quotient is the nearest one. This loop
/// vectorises, and tells whether that held for all. `parts` gives a value's low bits, and 0 if it has no others.
#[inline(always)]
fn divide<const W: usize>(
    source: &[u8],
    scale: i8,
    to: DType,
    out: &mut Out<'_>,
    parts: impl Fn(&[u8; W]) -> (i64, i64),
) -> bool {
    let Some(power) =
        u32::try_from(scale).ok().filter(|&it| it <= 22).map(|it| 10_u128.pow(it) as f64)
    else {
        return false;
    };
    // The low bits of a float that may be the middle of two narrower ones.
    let (mask, tie) = match to {
        DType::F64 => (0, 1),
        DType::F32 => ((1 << 29) - 1, 1 << 28),
        _ => ((1 << 28) - 1, 0),
    };
    let mut doubts = 0;
    out.extend(source.as_chunks().0.iter().map(|bytes| {
        let (low, high) = parts(bytes);
        let (value, excess) = small_to_float(low);
        let bits = (value / power).to_bits();
        doubts |= high.cast_unsigned() | excess | u64::from(bits & mask == tie);
        bits.to_ne_bytes()
    }));
    doubts == 0
}

fn round_each(source: &[u8], width: usize, scale: i8, to: DType, out: &mut Out<'_>) {
    #[inline(always)]
    fn each<const W: usize>(
        source: &[u8],
        scale: i8,
        to: DType,
        out: &mut Out<'_>,
        value: impl Fn(&[u8; W]) -> i256,
    ) {
        let power = POWERS[usize::from(scale.cast_unsigned())];
        out.extend(source.as_chunks().0.iter().map(|bytes| {
            let nearest =
                estimate(value(bytes), power).unwrap_or_else(|| parse(value(bytes), scale));
            let may_be_tie = match to {
                DType::F64 => false,
                DType::F32 if nearest.abs() >= f32::MIN_POSITIVE.into() => {
                    nearest.to_bits() << 35 == 1 << 63
                }
                _ => nearest.to_bits() << 36 == 0,
            };
            if may_be_tie { break_tie(nearest, value(bytes), scale, to) } else { nearest }
                .to_ne_bytes()
        }));
    }
    match width {
        4 => each(source, scale, to, out, |bytes| i32::from_ne_bytes(*bytes).into()),
        8 => each(source, scale, to, out, |bytes| i64::from_ne_bytes(*bytes).into()),
        16 => each(source, scale, to, out, |bytes| i256::from_i128(i128::from_ne_bytes(*bytes))),
        _ => each::<32>(source, scale, to, out, |bytes| {
            i256::from_parts(read(&bytes[..16]), read(&bytes[16..]))
        }),
    }
}

/// A number as its top 64 bits, rounded down, and the power of two that they are multiplied by.
type Approximation = (u64, i32);

/// 10 to the power of minus each scale, at the position of that scale's byte.
static POWERS: [Approximation; 256] = {
    const fn normal(bits: u128, exponent: i32) -> (u128, i32) {
        (bits << bits.leading_zeros(), exponent - bits.leading_zeros() as i32)
    }
    let mut powers = [(1 << 63, -63); 256];
    // Each step loses less than 2^-123 of the value, and always downwards.
    let (mut small, mut large, mut step) = (normal(1, 0), normal(1, 0), 1);
    while step <= 128 {
        (small, large) = (normal(small.0 / 10, small.1), normal((large.0 >> 4) * 10, large.1 + 4));
        powers[step] = ((small.0 >> 64) as u64, small.1 + 64);
        powers[256 - step] = ((large.0 >> 64) as u64, large.1 + 64);
        step += 1;
    }
    powers
};

/// The nearest `f64` to `value` times `power`, unless 64 bits cannot tell. No decimal is too large or too
/// small for a normal one.
#[inline(always)]
fn estimate(value: i256, power: Approximation) -> Option<f64> {
    let (size, exponent) = match value.to_i128() {
        Some(0) => return Some(0.0),
        Some(value) => (value.unsigned_abs(), 0),
        None => {
            let (low, high) = value.wrapping_abs().to_parts();
            let shift = high.cast_unsigned().leading_zeros();
            let top = high.cast_unsigned().unbounded_shl(shift) | low.unbounded_shr(128 - shift);
            (top, 128 - shift.cast_signed())
        }
    };
    let shift = size.leading_zeros();
    let product = ((size << shift) >> 64) * u128::from(power.0);
    let extra = u32::from(product >> 127 == 0);
    // Three truncations leave this short by less than 3, or by 6 where it is doubled.
    let top = ((product >> 64) as u64) << extra;
    if (0x400 - 7..=0x400).contains(&(top & 0x7ff)) {
        return None;
    }
    let exponent = exponent + power.1 + 128 + 63 - (shift + extra).cast_signed();
    // The mantissa's leading bit, and any carry out of it, add to the exponent.
    let bits = (u64::from((exponent + 1022).cast_unsigned()) << 52) + (top >> 11) + (top >> 10 & 1);
    Some(f64::from_bits(bits | u64::from(value.is_negative()) << 63))
}

#[cold]
fn parse(value: i256, scale: i8) -> f64 {
    match value.to_i128() {
        // Large integers are often exactly in the middle.
        Some(whole) if scale == 0 => whole as f64,
        _ => format!("{value}e{}", -i32::from(scale))
            .parse()
            .expect("digits and an exponent are a float"),
    }
}

/// `nearest` may lie exactly between two floats of the narrower type, where the decimal itself does not. It
/// then moves one step towards the decimal, so that the second rounding goes the right way.
#[inline(never)]
fn break_tie(nearest: f64, value: i256, scale: i8, to: DType) -> f64 {
    let (size, narrow) = (nearest.abs(), |it| encode(Scalar::Float(it), to));
    let is_exact = scale == 0 && size < (1_u64 << 53) as f64;
    if size == 0.0 || is_exact || narrow(size.next_down()) == narrow(size.next_up()) {
        return nearest;
    }
    // No double in the range of decimals has as many digits, so this text is exact.
    let (float, decimal) = (format!("{size:.400e}"), value.to_string().replace('-', ""));
    let (digits, exponent) = float.split_once('e').expect("it has an exponent");
    let own = (decimal.len() as i32 - 1 - i32::from(scale), decimal.trim_end_matches('0'));
    match own.cmp(&(
        exponent.parse().expect("it is a number"),
        digits.replace('.', "").trim_end_matches('0'),
    )) {
        Ordering::Less => size.next_down(),
        Ordering::Equal => size,
        Ordering::Greater => size.next_up(),
    }
    .copysign(nearest)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn convert(value: i256, width: usize, scale: i8, to: DType) -> f64 {
        let mut bytes = [0; 8];
        Out::overwrite(&mut bytes, |out| {
            to_floats(Isa::best(), &value.to_le_bytes()[..width], width, scale, to, out)
        });
        f64::from_ne_bytes(bytes)
    }

    #[test]
    fn every_width_and_scale_rounds_as_the_parser_does() {
        let rng = &mut fastrand::Rng::with_seed(0);
        for case in 0..200_000 {
            let (width, mut scale) =
                ([4, 8, 16, 32][case % 4], if case % 3 == 0 { rng.i8(..) } else { rng.i8(-2..20) });
            let mut value = i256::from_parts(rng.u128(..), rng.i128(..))
                >> rng.u8(((32 - width) * 8) as u8..=255);
            if width > 8 && case % 5 == 0 {
                // The middle of two floats of either width, and its neighbours.
                let (bits, power) = ([24, 53][rng.usize(..2)], rng.u32(..20));
                let middle = i128::from(rng.u64(1 << bits..2 << bits) | 1)
                    * 5_i128.pow(power)
                    * 10_i128.pow(8);
                (value, scale) = (i256::from_i128(middle + rng.i128(-1..=1)), power as i8 + 8);
            }
            let text = format!("{value}e{}", -i32::from(scale));
            assert_eq!(Ok(convert(value, width, scale, DType::F64)), text.parse(), "{text}");
            assert_eq!(Ok(convert(value, width, scale, DType::F32) as f32), text.parse(), "{text}");
        }
        assert_eq!(convert(i256::MIN, 32, 0, DType::F64), -(2_f64.powi(255)));
        // 2049 is the middle of two halves, and this is just above it.
        let above = i256::from_i128(2049 * 10_i128.pow(20) + 1);
        assert_eq!(convert(above, 16, 20, DType::F16), 2049_f64.next_up());
    }
}
