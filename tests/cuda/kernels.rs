//! Tensors are copied, cast, packed and unpadded on the GPU, with the host's bits and errors.

use arrow_device::dlpark::ffi::{DLDataType, DLDataTypeCode};
use arrow_device::{
    ArrowOptions, CopyPolicy, DType, Device, DeviceArray, DeviceBuffer, Error, Layout, Options,
    Ragged, Tensor,
};
use fastrand::Rng;

use crate::common::arrays::CArray;
use crate::{GPU, downloads, driver, outcome};

const REALS: [DType; 13] = {
    use DType::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64]
};

/// A flat tensor of these bytes, which start `skip` bytes into their block.
pub(crate) fn flat(bytes: &[u8], skip: usize, dtype: DType, device: Device) -> Tensor {
    let block = Tensor::from([&vec![0; skip], bytes].concat()).to_device(device).unwrap();
    let buffer: DeviceBuffer = block.into_buffer().unwrap().slice(skip..).unwrap();
    Tensor::new(buffer, dtype, Layout::row_major(&[bytes.len() / dtype.size()]).unwrap()).unwrap()
}

/// The call gives the same on both sides, and downloads at most a report and one element.
fn agree(label: &str, call: impl Fn(Device) -> Result<Tensor, Error>) -> bool {
    let ((bytes, found), expected) =
        (downloads(|| call(GPU)), outcome(call(Device::Cpu), Device::Cpu));
    assert!(
        outcome(found, GPU) == expected && bytes <= 32,
        "{label}: {bytes} bytes, {:?}",
        expected.map(|it| it.1)
    );
    expected.is_ok()
}

/// Elements of `dtype` around every power of two, every tie of a narrower float, and at random.
pub(crate) fn hard_values(dtype: DType) -> Vec<Vec<u8>> {
    let (size, rng) = (dtype.size(), &mut Rng::with_seed(1));
    let near = |bits: u64| [bits.wrapping_sub(1), bits, bits.wrapping_add(1)];
    let powers = (0..64).flat_map(|shift| {
        [1_u64, 255, 257, 259, 2049, 2051, 65520, (1 << 24) + 1].map(|it| it << shift)
    });
    let mut all: Vec<u64> = powers.flat_map(near).flat_map(|it| [it, it.wrapping_neg()]).collect();
    let scales =
        [1.0, -1.0, 0.5, 2_f64.powi(-36), 2_f64.powi(-60), 2_f64.powi(-160), 2_f64.powi(68)];
    let floats = all.iter().enumerate().map(|(index, &it)| it as f64 * scales[index % 7]);
    let floats: Vec<f64> =
        floats.chain([f64::NAN, f64::INFINITY, -f64::INFINITY, -0.0, f64::MAX]).collect();
    match dtype {
        DType::F64 => all = floats.iter().flat_map(|it| near(it.to_bits())).collect(),
        DType::F32 => {
            all = floats.iter().flat_map(|&it| near((it as f32).to_bits().into())).collect()
        }
        _ => {}
    }
    all.extend((0..1500).map(|_| rng.u64(..)));
    let mut all: Vec<_> = all.iter().map(|it| it.to_ne_bytes()[..size].to_vec()).collect();
    all.sort_unstable();
    all.dedup();
    all
}

#[test]
fn every_cast_gives_the_hosts_bits_or_its_error() {
    let _driver = driver();
    for from in REALS {
        let values = hard_values(from);
        for to in REALS {
            let (options, label) =
                (Options::new().dtype(to).copy(CopyPolicy::Always), format!("{from} to {to}"));
            let cast =
                |bytes: &[u8], device| flat(bytes, 0, from, device).contiguous_with(&options);
            let (fit, misfit): (Vec<_>, Vec<_>) =
                values.iter().cloned().partition(|it| cast(it, Device::Cpu).is_ok());
            assert!(agree(&label, |device| cast(&fit.concat(), device)));
            // Those beside a value that fits are the likeliest to be let through.
            let is_close = |it: &&Vec<u8>| fit.iter().take(600).any(|fit| fit[1..] == it[1..]);
            let some = misfit
                .iter()
                .filter(is_close)
                .take(12)
                .chain(misfit.iter().step_by(misfit.len() / 12 + 1));
            for value in some {
                assert!(!agree(&label, |device| cast(&[&fit[0][..], value].concat(), device)));
            }
        }
    }
    // The GPU turns 2^64 into the largest `u64`, which rounds back to 2^64.
    assert!(!agree("2^64", |device| flat(&2_f64.powi(64).to_ne_bytes(), 0, DType::F64, device)
        .contiguous_with(&Options::new().dtype(DType::U64))));
    let halves: Vec<u8> = (0..=u16::MAX).flat_map(u16::to_ne_bytes).collect();
    for (from, to) in [
        (DType::F16, DType::BF16),
        (DType::F16, DType::F32),
        (DType::BF16, DType::F64),
        (DType::Complex32, DType::Complex128),
    ] {
        assert!(agree("all halves", |device| flat(&halves, 0, from, device)
            .contiguous_with(&Options::new().dtype(to))));
    }
}

#[test]
fn any_strides_size_and_alignment_are_copied_alike() {
    let _driver = driver();
    let lanes = |bits, lanes| {
        DType::from_dlpack(DLDataType { code: DLDataTypeCode::UINT, bits, lanes }).unwrap()
    };
    let dtypes = [
        DType::U8,
        DType::I16,
        DType::I32,
        DType::I64,
        DType::Complex128,
        lanes(8, 3),
        lanes(32, 3),
        lanes(64, 4),
    ];
    let mut errors = 0;
    for seed in 0..200 {
        let rng = &mut Rng::with_seed(seed);
        let (dtype, skip) = (dtypes[rng.usize(..8)], [0, 0, 0, 1, 4][rng.usize(..5)]);
        let shape = [
            rng.usize(1..4),
            [1, 3, 9, 33, 70][rng.usize(..5)],
            [2, 8, 40, 130, 600][rng.usize(..5)],
        ];
        let mut bytes = vec![0; shape.iter().product::<usize>() * dtype.size()];
        let casts = dtypes[1..4].contains(&dtype) && rng.bool();
        bytes
            .iter_mut()
            .step_by(if casts { dtype.size() } else { 1 })
            .for_each(|it| *it = rng.u8(..));
        let (mut axes, step) = ([0, 1, 2], [1, 1, 1, -1, 2][rng.usize(..5)]);
        rng.shuffle(&mut axes);
        // A few values that are too large, of which the first in the result's order has to be named.
        for value in (0..if casts { 3 * rng.usize(..2) } else { 0 }).map(|it| it as u8 + 1) {
            let element = rng.usize(..bytes.len() / dtype.size());
            bytes[element * dtype.size() + 1] = value;
        }
        let options =
            Options::new().dtype(if casts { DType::U8 } else { dtype }).copy(CopyPolicy::Always);
        let copy = |device| {
            flat(&bytes, skip, dtype, device)
                .reshape(&shape)?
                .slice(1, .., step)?
                .permute(&axes)?
                .contiguous_with(&options)
        };
        errors += usize::from(!agree(&format!("seed {seed}"), copy));
    }
    assert!(errors > 5, "{errors}");
}

#[test]
fn a_matrix_becomes_columns_and_bools_become_bits() {
    let _driver = driver();
    let rng = &mut Rng::with_seed(0);
    for (dtype, [rows, width]) in [
        (DType::I32, [300, 40]),
        (DType::Bool, [2051, 9]),
        (DType::Bool, [3, 1]),
        (DType::U8, [0, 2]),
    ] {
        let bytes: Vec<u8> = (0..rows * width * dtype.size()).map(|_| rng.u8(..2)).collect();
        let matrix = |device| flat(&bytes, 0, dtype, device).reshape(&[rows, width]).unwrap();
        let names: Vec<_> = (0..width).map(|it| format!("c{it}")).collect();
        let (downloaded, batch) =
            downloads(|| matrix(GPU).into_device_batch(&names, &ArrowOptions::new()).unwrap());
        let expected = matrix(Device::Cpu).into_record_batch(&names, &ArrowOptions::new()).unwrap();
        assert_eq!((downloaded, batch.device()), (0, GPU));
        assert_eq!(batch.to_device(Device::Cpu).unwrap().to_record_batch().unwrap(), expected);

        let column = |device| {
            matrix(device)
                .permute(&[1, 0])
                .unwrap()
                .into_device_array("x", &ArrowOptions::new())
                .unwrap()
        };
        let (downloaded, there) = downloads(|| column(GPU));
        let [found, expected] = [there, column(Device::Cpu)]
            .map(|it| it.to_device(Device::Cpu).unwrap().to_arrow().unwrap().to_data());
        assert!(downloaded == 0 && found == expected);
    }
}

#[test]
fn any_mask_is_unpadded_alike() {
    let _driver = driver();
    // The last has more spans than a block has threads.
    for (seed, shape) in
        [[1, 1, 1], [3, 2048, 1], [700, 7, 3], [5, 900, 130], [4, 3, 0], [3, 0, 2], [5300, 101, 1]]
            .into_iter()
            .enumerate()
    {
        let (rng, flags) = (&mut Rng::with_seed(seed as u64), shape[0] * shape[1]);
        let values: Vec<u8> = (0..flags * shape[2]).map(|_| rng.u8(..)).collect();
        let mask: Vec<u8> = (0..flags).map(|_| rng.u8(..3)).collect();
        let unpad = |device| {
            let mask = flat(&mask, 0, DType::Bool, device).reshape(&shape[..2])?;
            Ragged::from_padded(
                &flat(&values, 0, DType::U8, device).reshape(&shape)?,
                &mask,
                &Options::new(),
            )
        };
        let ((bytes, found), expected) =
            (downloads(|| unpad(GPU).unwrap()), unpad(Device::Cpu).unwrap());
        assert!(bytes <= 8 && found.offsets().device() == GPU, "{shape:?}");
        assert_eq!(
            outcome(found.row(shape[0] - 1), GPU),
            outcome(expected.row(shape[0] - 1), Device::Cpu)
        );
        let (bytes, found) =
            downloads(|| found.into_device_array("x", &ArrowOptions::new()).unwrap());
        let found = found.to_device(Device::Cpu).unwrap().to_arrow().unwrap();
        assert!(bytes == 0 && *found == *expected.into_arrow("x").unwrap().1, "{shape:?}");
    }
}

/// cuDF takes an unknown count for 0.
#[test]
fn an_exported_slice_has_its_null_count() {
    use arrow_array::{Array, Int8Array};
    let _driver = driver();
    let rng = &mut Rng::with_seed(0);
    let array =
        std::sync::Arc::new(Int8Array::from_iter((0..300_032).map(|_| rng.bool().then_some(1))));
    let on_host = DeviceArray::from_arrow(
        arrow_schema::Field::new("x", array.data_type().clone(), true),
        array.clone(),
    )
    .unwrap();
    for device in [GPU, Device::CudaPinned] {
        let there = on_host.to_device(device).unwrap();
        for rows in [1..2, 3..7, 5..4099, 8..16, 9..300_032, 0..262_145] {
            let (bytes, (exported, _)) =
                downloads(|| there.slice(rows.clone()).unwrap().into_ffi().unwrap());
            let expected = array.slice(rows.start, rows.len()).null_count();
            assert!(
                bytes <= 16 && CArray::of(&exported).array.null_count() == expected,
                "{rows:?}"
            );
        }
    }
}
