//! Any DLPack descriptor. What is accepted has to address the described bytes, and accepted or
//! not, the deleter runs once.
#![no_main]

use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use arbitrary::{Result, Unstructured};
use arrow_device::dlpark::ffi::*;
use arrow_device::dlpark::{DlpackFlags, Managed, ManagedTensorBase};
use arrow_device::{ArrowOptions, CopyPolicy, DType, Device, Options, Tensor};
use fuzz::{MOST_LISTED, number, positions, read_back};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // An error means only that the input ran out.
    _ = run(&mut Unstructured::new(bytes));
});

static DELETED: AtomicUsize = AtomicUsize::new(0);

extern "C" fn count<M>(_: *mut M) {
    DELETED.fetch_add(1, Relaxed);
}

fn run(input: &mut Unstructured<'_>) -> Result<()> {
    let memory: Vec<u8> = (0..2048_u32).map(|byte| (byte * 7 + byte / 256) as u8).collect();
    let ndim =
        if input.ratio(1, 16)? { number(input, -1..=66)? } else { input.int_in_range(0..=5)? };
    let axes = 0..(ndim as i32).clamp(0, 70);
    let mut shape = axes.clone().map(|_| number(input, 0..=6)).collect::<Result<Vec<_>>>()?;
    let mut strides = axes.map(|_| number(input, -20..=20)).collect::<Result<Vec<_>>>()?;
    let start = input.int_in_range(0..=1024)?;
    let tensor = DLTensor {
        data: if input.ratio(1, 32)? {
            null_mut()
        } else {
            memory[..].as_ptr().wrapping_add(start) as _
        },
        device: DLDevice {
            device_type: DLDeviceType(if input.ratio(1, 4)? {
                number(input, 0..=22)? as _
            } else {
                1
            }),
            device_id: number(input, 0..=1)? as i32,
        },
        ndim: ndim as i32,
        dtype: DLDataType {
            code: DLDataTypeCode(number(input, 0..=18)? as u8),
            bits: if input.ratio(1, 8)? {
                input.arbitrary()?
            } else {
                8 << input.int_in_range(0..=4)?
            },
            lanes: if input.ratio(1, 8)? { number(input, 0..=4)? as u16 } else { 1 },
        },
        shape: if input.ratio(1, 32)? { null_mut() } else { shape.as_mut_ptr() },
        strides: if input.ratio(1, 8)? { null_mut() } else { strides.as_mut_ptr() },
        byte_offset: number(input, 0..=16)? as u64,
    };
    let described = Described {
        first: start as i128 + i128::from(tensor.byte_offset),
        strides: (!tensor.strides.is_null()).then_some(&strides),
        shape: &shape,
        dtype: tensor.dtype,
        memory: &memory,
    };
    DELETED.store(0, Relaxed);
    if input.arbitrary()? {
        let deleter = Some(count::<DLManagedTensor> as _);
        import(DLManagedTensor { dl_tensor: tensor, manager_ctx: null_mut(), deleter }, described);
    } else {
        let managed = DLManagedTensorVersioned {
            version: DLPackVersion { major: number(input, 1..=1)? as _, minor: input.arbitrary()? },
            manager_ctx: null_mut(),
            deleter: Some(count),
            flags: DlpackFlags::from_bits_retain(number(input, 0..=7)? as u64),
            dl_tensor: tensor,
        };
        import(managed, described);
    }
    assert_eq!(DELETED.load(Relaxed), 1);
    Ok(())
}

struct Described<'a> {
    memory: &'a [u8],
    /// The byte at which the element whose indices are all 0 starts.
    first: i128,
    shape: &'a [i64],
    strides: Option<&'a [i64]>,
    dtype: DLDataType,
}

fn import<M: ManagedTensorBase + 'static>(mut managed: M, described: Described<'_>) {
    // SAFETY: the structure and its arrays outlive the import, and the elements are read only once
    // they are known to lie in the memory.
    let imported = unsafe { Managed::from_raw(&raw mut managed).map(|it| Tensor::from_dlpack(it)) };
    let Ok(Ok(tensor)) = imported else { return };
    assert_eq!(DELETED.load(Relaxed), 0);
    assert!(tensor.shape().iter().map(|&extent| extent as i64).eq(described.shape.to_vec()));
    assert_eq!(tensor.dtype().to_dlpack(), described.dtype);

    // SAFETY: our own export, of which nothing is read.
    let again = unsafe { Tensor::from_dlpack(tensor.to_dlpack().unwrap()) }.unwrap();
    assert_eq!((again.layout(), again.device()), (tensor.layout(), tensor.device()));
    assert_eq!((again.host_ptr(), again.device_ptr()), (tensor.host_ptr(), tensor.device_ptr()));
    if !tensor.device().is_host_accessible() {
        assert!(tensor.to_device(Device::Cpu).is_err() || tensor.is_empty());
        _ = (format!("{tensor:?}"), tensor.into_device_array("x", &ArrowOptions::new()));
    } else if let Some(expected) = described.bytes(&tensor) {
        read(tensor, &expected);
    }
}

impl Described<'_> {
    /// The elements' bytes, if they are few and all in the memory.
    fn bytes(&self, tensor: &Tensor) -> Option<Vec<u8>> {
        let (shape, size) = (tensor.shape(), tensor.dtype().size());
        let stride = |axis: usize| match self.strides {
            Some(strides) => strides[axis] as isize,
            None => shape[axis + 1..].iter().product::<usize>() as isize,
        };
        let strides: Vec<isize> = (0..shape.len()).map(stride).collect();
        let listed = (tensor.len() <= MOST_LISTED).then(|| positions(shape, &strides, 0))?;
        let element = |position: i128| {
            let start = usize::try_from(self.first + position * size as i128).ok()?;
            self.memory.get(start..start.checked_add(size)?)
        };
        Some(listed.into_iter().map(element).collect::<Option<Vec<_>>>()?.concat())
    }
}

fn read(tensor: Tensor, expected: &[u8]) {
    let bytes = |tensor: &Tensor| {
        let copy = tensor.contiguous_with(&Options::new().copy(CopyPolicy::Always)).unwrap();
        copy.into_buffer().unwrap().to_vec::<u8>().unwrap()
    };
    assert_eq!(bytes(&tensor), expected);
    _ = (format!("{tensor:?}"), tensor.contiguous_with(&Options::new().dtype(DType::F32)));
    if let Ok((field, array)) = tensor.clone().into_arrow("x") {
        array.to_data().validate_full().unwrap();
        if let Some(again) = read_back(&tensor, &field, array) {
            assert_eq!((again.shape(), again.dtype()), (tensor.shape(), tensor.dtype()));
            let is_bool = tensor.dtype() == DType::Bool;
            let stored = expected.iter().map(|&byte| if is_bool { byte.min(1) } else { byte });
            assert!(stored.eq(bytes(&again)));
        }
    }
    let legacy = tensor.into_legacy_dlpack(CopyPolicy::IfNeeded).unwrap();
    // SAFETY: our own export.
    assert_eq!(bytes(&unsafe { Tensor::from_dlpack(legacy) }.unwrap()), expected);
}
