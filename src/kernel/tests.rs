//! Every kernel, on every instruction set that this CPU has, against a naive loop.

use std::mem::MaybeUninit;

use half::{bf16, f16};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::cast::Cast;
use super::{Grid, Isa, Out, bits, decimal, fill, gather, ragged, strided, threads};
use crate::dtype::DType;
use crate::layout::Layout;

const UNTOUCHED: u8 = 0xA5;

/// What `kernel` writes to `len` bytes that start `skew` past an aligned address, and end with
/// their allocation, where a sanitizer watches.
fn output(len: usize, skew: usize, kernel: impl FnOnce(&mut Out<'_>)) -> Vec<u8> {
    let mut bytes = vec![UNTOUCHED; skew + len];
    Out::overwrite(&mut bytes[skew..], kernel);
    assert!(bytes[..skew].iter().all(|&byte| byte == UNTOUCHED));
    bytes.split_off(skew)
}

fn noise(len: usize, seed: u64) -> Vec<u8> {
    (0..len as u64)
        .map(|index| ((index ^ seed).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 47) as u8)
        .collect()
}

fn bit(bytes: &[u8], index: usize) -> bool {
    bytes[index / 8] >> (index % 8) & 1 == 1
}

fn check_strided(from: &Layout, to: &Layout, width: usize, skew: usize) {
    let source = noise(skew + from.span().end * width, 1);
    let mut expected = vec![UNTOUCHED; to.span().end * width];
    for (from, to) in from.offsets().zip(to.offsets()) {
        expected[to * width..][..width].copy_from_slice(&source[skew + from * width..][..width]);
    }
    for isa in Isa::all() {
        let found = output(expected.len(), skew, |out| {
            out.push_byte(UNTOUCHED, expected.len());
            strided::copy_between(isa, (&source[skew..], from), (out.since(0), to), width).unwrap();
        });
        assert!(found == expected, "{isa:?}, width {width}, {from:?} to {to:?}");
    }
}

const REAL: [DType; 13] = {
    use DType::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Exact {
    Int(i128),
    Float(f64),
}

fn decode(dtype: DType, bytes: &[u8]) -> Exact {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        DType::Bool => Exact::Int((bytes[0] != 0).into()),
        DType::F16 => Exact::Float(read::<f16>(bytes).into()),
        DType::BF16 => Exact::Float(read::<bf16>(bytes).into()),
        DType::F32 => Exact::Float(read::<f32>(bytes).into()),
        DType::F64 => Exact::Float(read(bytes)),
        _ => Exact::Int(dtype.format(bytes).parse().unwrap()),
    }
}

/// The value that a cast has to give, or `None` if it has to refuse.
fn reference(value: Exact, to: DType) -> Option<Exact> {
    let (digits, least_exponent, largest) = match to {
        DType::F16 => (11, -24, f16::MAX.into()),
        DType::BF16 => (8, -133, bf16::MAX.into()),
        DType::F32 => (24, -149, f32::MAX.into()),
        DType::F64 => (53, -1074, f64::MAX),
        _ => {
            let whole = match value {
                Exact::Int(whole) => whole,
                Exact::Float(float) => (float.fract() == 0.0).then_some(float as i128)?,
            };
            let bits = if to == DType::Bool { 1 } else { to.size() * 8 };
            let least = if to.to_string().starts_with("int") { -(1 << (bits - 1)) } else { 0 };
            return (least..least + (1 << bits)).contains(&whole).then_some(Exact::Int(whole));
        }
    };
    let rounded = match value {
        Exact::Float(float) if !float.is_finite() || float == 0.0 || to == DType::F64 => {
            return Some(value);
        }
        Exact::Float(float) => {
            let unit = 2_f64.powi(
                (((float.to_bits() >> 52) & 0x7ff) as i32 - 1022 - digits).max(least_exponent),
            );
            (float / unit).round_ties_even() * unit
        }
        Exact::Int(whole) => {
            let unit = 1 << (128 - whole.abs().leading_zeros() as i32 - digits).max(0);
            let (down, rest) = (whole.div_euclid(unit), whole.rem_euclid(unit));
            ((down + i128::from(2 * rest > unit || (2 * rest == unit && down % 2 != 0))) * unit)
                as f64
        }
    };
    (rounded.abs() <= largest).then_some(Exact::Float(rounded))
}

/// Values of `dtype` from `seed`: any bits, small whole numbers, and those near a power of two.
fn values(dtype: DType, len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = noise(len * dtype.size(), seed);
    for (value, draw) in bytes.chunks_mut(dtype.size()).zip(noise(len, !seed)) {
        let number = match seed % 3 {
            0 => continue,
            1 => i64::from(draw % 2),
            _ => (1_i64 << (draw % 64))
                .wrapping_add(i64::from(draw / 64) - 2)
                .wrapping_mul(if value[0] < 128 { 1 } else { -1 }),
        };
        value.copy_from_slice(
            &super::cast::encode(number.into(), dtype).unwrap_or_else(|| value[..].into()),
        );
    }
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn bits_unpack_and_pack(len in 0..400_usize, offset in 0..70_usize, skew in 0..9_usize, seed: u64) {
        let bitmap = noise((offset + len).div_ceil(8), seed);
        let expected: Vec<u8> = (0..len).map(|index| bit(&bitmap, offset + index).into()).collect();
        let truths: Vec<u8> = expected.iter().zip(noise(len, !seed)).map(|(flag, byte)| flag * byte.max(1)).collect();
        for isa in Isa::all() {
            prop_assert_eq!(&output(len, skew, |out| bits::unpack(isa, &bitmap, offset, len, out)), &expected);
            let packed = output(len.div_ceil(8), skew, |out| bits::pack(isa, &truths, out));
            prop_assert!((0..packed.len() * 8).all(|index| bit(&packed, index) == (expected.get(index) == Some(&1))));
        }
    }

    #[test]
    fn fills_write_exactly_the_nulls(len in 0..300_usize, offset in 0..70_usize, width in prop::sample::select(&[1_usize, 2, 3, 4, 8, 16][..]), skew in 0..9_usize, seed: u64) {
        let (validity, value) = (noise((offset + len).div_ceil(8), seed), noise(width, !seed));
        let expected: Vec<u8> = (0..len).flat_map(|index| if bit(&validity, offset + index) { vec![UNTOUCHED; width] } else { value.clone() }).collect();
        for isa in Isa::all() {
            let fill_nulls = |out: &mut Out<'_>| {
                out.push_byte(UNTOUCHED, len * width);
                fill::over_nulls(isa, &validity, offset, &value, out.since(0));
            };
            prop_assert_eq!(&output(len * width, skew, fill_nulls), &expected);
        }
        prop_assert_eq!(output(len * width, skew, |out| out.repeat(&value, len)), value.repeat(len));
    }

    #[test]
    fn transposes_of_any_size(
        (rows, columns) in (prop_oneof![1..6_usize, 1..80_usize], prop_oneof![1..6_usize, 1..80_usize]),
        (source_gap, out_gap) in (prop_oneof![Just(0_usize), 0..3_usize], prop_oneof![Just(0_usize), 0..3_usize]),
        width in prop::sample::select(&[1_usize, 2, 3, 4, 8, 16][..]),
        skew in 0..9_usize,
    ) {
        let from = Layout::strided(&[rows, columns], &[1, (rows + source_gap) as isize], 0).unwrap();
        check_strided(&from, &Layout::strided(&[rows, columns], &[(columns + out_gap) as isize, 1], 0).unwrap(), width, skew);
    }

    #[test]
    fn any_strides_to_any_order(
        axes in prop::collection::vec((1..7_usize, -20..21_isize, prop::sample::select(&[1_isize, 1, 1, 2, -1][..])), 0..5),
        order in Just(vec![0_usize, 1, 2, 3]).prop_shuffle(),
        width in 1..10_usize,
        skew in 0..9_usize,
    ) {
        let shape: Vec<usize> = axes.iter().map(|axis| axis.0).collect();
        let from = Layout::from_lowest(&shape, &axes.iter().map(|axis| axis.1).collect::<Vec<_>>()).unwrap();
        let (mut strides, mut reach) = (vec![0; shape.len()], 1);
        for axis in order.into_iter().filter(|&axis| axis < shape.len()) {
            strides[axis] = reach * axes[axis].2;
            reach = strides[axis].abs() * shape[axis] as isize;
        }
        check_strided(&from, &Layout::from_lowest(&shape, &strides).unwrap(), width, skew);
    }
}

#[test]
fn large_transposes_cross_blocks_and_threads() {
    for (shape, width) in [
        ([1031, 1100], 4),
        ([1024, 1024], 8),
        ([3, 900_001], 1),
        ([300_007, 3], 4),
        ([17, 70_001], 4),
        ([2051, 1500], 2),
    ] {
        let from = Layout::row_major(&[shape[1], shape[0]]).unwrap().permute(&[1, 0]).unwrap();
        for skew in [0, 1] {
            check_strided(&from, &Layout::row_major(&shape).unwrap(), width, skew);
        }
    }
}

#[test]
fn every_cast_agrees_with_exact_arithmetic() {
    for (from, to, seed) in REAL.into_iter().flat_map(|from| {
        REAL.into_iter().flat_map(move |to| (0..6).map(move |seed| (from, to, seed)))
    }) {
        let (len, skew) = ([67, 301][seed as usize / 3], seed as usize);
        let source = [vec![0; skew], values(from, len, seed)].concat();
        let source = &source[skew..];
        let expected: Vec<_> =
            source.chunks(from.size()).map(|value| reference(decode(from, value), to)).collect();
        for isa in Isa::all() {
            let (cast, mut all_fit) = (Cast::new(isa, from, to).unwrap(), false);
            let found = output(len * to.size(), skew, |out| all_fit = cast.run(source, out));
            assert_eq!(all_fit, !expected.contains(&None), "{from} to {to}");
            for (index, (found, expected)) in found.chunks(to.size()).zip(&expected).enumerate() {
                let fits = cast.first_misfit(source, |only| only == index).is_none();
                let found = fits.then(|| decode(to, found));
                // As text, so that NaN equals NaN and 0 does not equal -0.
                assert_eq!(
                    format!("{found:?}"),
                    format!("{expected:?}"),
                    "{from} to {to} of {}",
                    from.format(&source[index * from.size()..][..from.size()])
                );
            }
        }
    }
}

#[test]
fn threads_cover_every_row_once_and_report_the_earliest_error() {
    let rows = 700_001;
    let found = output(rows * 8, 0, |out| {
        let number = |rows: std::ops::Range<usize>, out: &mut Out<'_>| {
            out.extend(rows.map(|row| (row as u64).to_ne_bytes()));
            Ok::<(), ()>(())
        };
        out.share_rows(rows, 1, number).unwrap();
    });
    assert!(found.chunks(8).map(bytemuck::pod_read_unaligned::<u64>).eq(0..rows as u64));

    let mut out = vec![MaybeUninit::uninit(); rows * 8];
    let first_bad = |mut rows: std::ops::Range<usize>, out: &mut Out<'_>| {
        out.push_byte(0, rows.len() * 8);
        rows.find(|row| *row >= 300_000).map_or(Ok(()), Err)
    };
    assert_eq!(Out::fill(&mut out, |out| out.share_rows(rows, 1, first_bad)), Err(300_000));
}

#[test]
fn a_rayon_thread_does_its_own_work() {
    let pool = rayon_core::ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let whole = |rows| if rows == (0..1 << 24) { Ok(()) } else { Err(rows) };
    assert_eq!(pool.install(|| threads::for_ranges(1 << 24, 8, 1, &whole)), Ok(()));
}

#[test]
fn gathered_rows_are_the_chosen_ones() {
    for (len, count) in (1..200).chain([4096, 5000]).zip([0, 1, 23, 50].into_iter().cycle()) {
        let source = noise(7 * len, 3);
        let row = |index: usize, len: usize| &source[index * index % 7 * len..][..len];
        for (isa, count) in Isa::all().into_iter().flat_map(|isa| [(isa, count), (isa, 30)]) {
            let expected: Vec<u8> = (0..count).flat_map(|index| row(index, len)).copied().collect();
            let found = output(count * len, len % 5, |out| gather::rows(isa, row, count, len, out));
            assert!(found == expected, "{isa:?}, {count} rows of {len}");
        }
    }
}

#[test]
fn a_forgotten_byte_row_or_column_never_passes() {
    let matrix = |out: &mut Out<'_>, rows: usize, columns: usize| {
        let lines = vec![&[7_u8; 2][..rows]; columns];
        Grid::append_to(out, [2, 2], false, 1, |grid| {
            grid.band(rows, |band| {
                band.push_lines(Isa::best(), &lines);
                Ok(())
            })
        })
        .unwrap();
    };
    let passes =
        |write: &dyn Fn(&mut Out<'_>)| crate::unwind::catch(|| output(4, 0, write)).is_ok();
    assert!(passes(&|out| out.push(&[1; 4])) && passes(&|out| matrix(out, 2, 2)));
    assert!(!passes(&|out| out.push(&[1; 3])) && !passes(&|out| out.push(&[1; 5])));
    assert!(!passes(&|out| out.share_rows::<()>(2, 1, |_, _| Ok(())).unwrap()));
    assert!(
        [(1, 2), (2, 1), (2, 3)]
            .iter()
            .all(|&(rows, columns)| !passes(&|out| matrix(out, rows, columns)))
    );
}

#[test]
fn taken_rows_are_the_chosen_ones() {
    let (rng, large) = (&mut fastrand::Rng::with_seed(0), noise(2 << 20, 1));
    for len in (1..70).chain([128, 200]) {
        for (size, count) in [(300, 0), (300, 3), (300, 131), (large.len(), 31), (large.len(), 300)]
        {
            let (source, step) = (&large[large.len() - size..], [1, len][rng.usize(..2)]);
            let last = (size - len) / step;
            let starts = Vec::from_iter(
                (0..count).map(|it| if it == 1 { last } else { rng.usize(..=last) }),
            );
            let expected =
                Vec::from_iter(starts.iter().flat_map(|it| &source[it * step..][..len]).copied());
            for isa in Isa::all() {
                let row = |index: usize, _| &source[starts[index] * step..];
                assert_eq!(
                    output(count * len, len % 5, |out| gather::rows(isa, row, count, len, out)),
                    expected
                );
                assert_eq!(
                    output(count * len, len % 5, |out| gather::take(
                        isa, source, &starts, step, len, out
                    )),
                    expected
                );
            }
        }
    }
}

#[test]
fn a_row_past_the_source_is_never_read() {
    for (start, step) in [(3, 4), (9, 1), (usize::MAX, 4)] {
        let take =
            || output(4, 0, |out| gather::take(Isa::best(), &[0; 12], &[start], step, 4, out));
        assert!(std::panic::catch_unwind(take).is_err());
    }
}

#[test]
fn gathered_bits_are_the_chosen_ones() {
    let (rng, bitmap) = (&mut fastrand::Rng::with_seed(0), noise(25, 2));
    for (len, isa) in (1..140).flat_map(|len| Isa::all().into_iter().map(move |isa| (len, isa))) {
        let starts = Vec::from_iter((0..20).map(|_| rng.usize(..=200 - len)).chain([200 - len]));
        let row = |index: usize| (if index == 7 { &[][..] } else { &bitmap }, starts[index]);
        let bits = (0..starts.len()).flat_map(|index| (0..len).map(move |it| (index, it)));
        let expected = Vec::from_iter(
            bits.map(|(index, it)| u8::from(index == 7 || bit(&bitmap, starts[index] + it))),
        );
        assert_eq!(
            output(expected.len(), 3, |out| gather::bits(isa, row, starts.len(), len, out)),
            expected
        );
    }
}

#[test]
fn one_index_out_of_bounds_is_noticed_anywhere() {
    for (isa, count) in Isa::all().into_iter().flat_map(|isa| (1..40).map(move |it| (isa, it))) {
        let mut indices = Vec::from_iter(0..count);
        assert!(gather::are_below(isa, &indices, count) && !gather::are_below(isa, &indices, 0));
        for (place, wrong) in
            (0..count).zip([count, usize::MAX, 1 << (usize::BITS - 1)].into_iter().cycle())
        {
            indices[place] = wrong;
            assert!(!gather::are_below(isa, &indices, count));
            indices[place] = place;
        }
    }
}

#[test]
fn runs_and_short_rows_of_any_length() {
    let (rng, values) = (&mut fastrand::Rng::with_seed(0), noise(1000, 3));
    for case in 0..600 {
        let (size, isa) = (1 << (case % 5), Isa::all()[case % Isa::all().len()]);
        let counts =
            Vec::from_iter((0..rng.usize(..30)).map(|_| rng.usize(..[3, 20, 200][case % 3])));
        let runs = values.chunks(size).zip(&counts).flat_map(|(value, &count)| value.repeat(count));
        let expected = Vec::from_iter(runs);
        assert_eq!(
            output(expected.len(), case % 7, |out| ragged::runs(isa, &values, size, &counts, out)),
            expected
        );

        let (room, fill, is_before) =
            (rng.usize(1..=ragged::SHORT / size), &values[..size], rng.bool());
        let lens = counts.iter().map(|count| count % (room + 1) * size);
        let rows = Vec::from_iter(lens.map(|len| (&values[rng.usize(800..=1000 - len)..], len)));
        let expected = Vec::from_iter(rows.iter().flat_map(|&(values, len)| {
            let (own, fills) = (&values[..len], &fill.repeat(room - len / size)[..]);
            if is_before { [fills, own] } else { [own, fills] }.concat()
        }));
        let pad = |out: &mut Out<'_>| {
            ragged::pad(isa, rows.iter().copied(), room * size, (fill, is_before), out)
        };
        assert_eq!(output(expected.len(), case % 7, pad), expected);
    }
}

#[test]
fn long_integers_and_decimals_round_alike_whether_small_or_not() {
    let rng = &mut fastrand::Rng::with_seed(0);
    let edges = [(1 << 51) - 1, 1 << 51, -(1 << 51), -(1 << 51) - 1, (1 << 24) + 1, i64::MIN, 0];
    for (case, isa) in (0..28).flat_map(|case| Isa::all().into_iter().map(move |isa| (case, isa))) {
        let mut values =
            Vec::from_iter((0..rng.usize(1..3000)).map(|_| rng.i64(..) >> rng.u32(13..64)));
        let place = rng.usize(..values.len());
        values[place] = edges[case % 7];
        let (source, len) = (bytemuck::cast_slice(&values), values.len());
        let cast = |to: DType| {
            output(len * to.size(), 1, |out| {
                assert!(Cast::new(isa, DType::I64, to).unwrap().run(source, out))
            })
        };
        assert_eq!(
            cast(DType::F32),
            Vec::from_iter(values.iter().flat_map(|&it| (it as f32).to_ne_bytes()))
        );
        assert_eq!(
            cast(DType::F64),
            Vec::from_iter(values.iter().flat_map(|&it| (it as f64).to_ne_bytes()))
        );

        let wide = Vec::from_iter(values.iter().flat_map(|&it| i128::from(it).to_ne_bytes()));
        for (source, width) in [(source, 8), (&wide[..], 16)] {
            let floats = |to| {
                output(len * 8, 1, |out| {
                    decimal::to_floats(isa, source, width, case as i8, to, out)
                })
            };
            let (doubles, singles) = (floats(DType::F64), floats(DType::F32));
            for (index, value) in values.iter().enumerate() {
                let (text, at) = (format!("{value}e-{case}"), |all: &[u8]| {
                    f64::from_ne_bytes(all.as_chunks().0[index])
                });
                assert_eq!(
                    (Ok(at(&doubles)), Ok(at(&singles) as f32)),
                    (text.parse(), text.parse()),
                    "{text}"
                );
            }
        }
    }
}

#[test]
#[cfg(feature = "files")]
fn packed_integers_of_every_width() {
    let rng = &mut fastrand::Rng::with_seed(0);
    for (width, _) in (0..=32).flat_map(|width| (0..20).map(move |it| (width, it))) {
        let (first, len) = (rng.usize(..20), rng.usize(..200));
        let bytes = noise(((first + len) * width).div_ceil(8) + rng.usize(..2) * 40, width as u64);
        let integer = |index| {
            (0..width).map(|it| u32::from(bit(&bytes, index * width + it)) << it).sum::<u32>()
        };
        for isa in Isa::all() {
            let mut found = vec![7; len];
            super::packed::unpack(isa, &bytes, width, first, &mut found);
            assert_eq!(found, Vec::from_iter((first..first + len).map(integer)), "{width}");
        }
    }
}
