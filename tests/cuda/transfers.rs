//! Tensors of every layout, to, from and between devices.

use arrow_device::{CopyPolicy, CopyReason, DType, Device, Error, Options, Tensor, cuda};
use proptest::prelude::*;

use crate::common::{self, ROOM, arange, positions};
use crate::{GPU, assert_error, download, driver};

#[test]
fn any_layout_arrives_on_any_device() {
    let _driver = driver();
    let sources = [Device::Cpu, Device::CudaPinned, GPU]
        .map(|device| arange(&[ROOM]).to_device(device).unwrap().into_buffer().unwrap());
    proptest!(common::config(150), |(layout in common::any_layout())| {
        let expected: Vec<i32> = positions(&layout).into_iter().map(|position| position as i32).collect();
        for source in &sources {
            let tensor = Tensor::new(source.clone(), DType::I32, layout.clone()).unwrap();
            for device in [Device::Cpu, Device::CudaPinned, GPU] {
                let copy = tensor.to_device_with(device, &Options::new().copy(CopyPolicy::Always)).unwrap();
                prop_assert!(copy.is_contiguous());
                prop_assert_eq!((copy.device(), copy.shape(), &download(&copy)), (device, layout.shape(), &expected));
            }
            prop_assert_eq!(&download(&tensor.contiguous().unwrap()), &expected);
        }
    });
}

#[test]
fn large_data_crosses_the_borders_of_staging() {
    let _driver = driver();
    let tensor = arange(&[9001, 2003]);
    let expected = tensor.as_slice::<i32>().unwrap();
    let back = tensor.to_device(GPU).unwrap().to_device(Device::Cpu).unwrap();
    assert!(back.into_vec::<i32>().unwrap() == expected);

    let reversed =
        tensor.slice(0, .., -1).unwrap().to_device(GPU).unwrap().to_device(Device::Cpu).unwrap();
    assert!(reversed.as_slice::<i32>().unwrap().chunks(2003).eq(expected.chunks(2003).rev()));
}

#[test]
fn a_transfer_can_cast_and_can_be_forbidden() {
    let _driver = driver();
    let floats = arange(&[2, 2]).to_device_with(GPU, &Options::new().dtype(DType::F64)).unwrap();
    let ints = floats
        .slice(1, 1.., 1)
        .unwrap()
        .contiguous_with(&Options::new().dtype(DType::I32))
        .unwrap();
    assert_eq!((floats.dtype(), ints.device(), download(&ints)), (DType::F64, GPU, vec![1, 3]));

    let never = Options::new().copy(CopyPolicy::Never);
    assert_eq!(ints.to_device_with(GPU, &never).unwrap().device_ptr(), ints.device_ptr());
    assert_error!(
        ints.to_device_with(Device::Cpu, &never),
        Error::CopyRequired { reason: CopyReason::Device, .. }
    );
}

#[test]
fn two_devices_exchange_on_a_stream_of_either() {
    let driver = driver();
    let other = cuda::context(1).unwrap().new_stream().unwrap();
    for stream in [None, Some(driver.busy_stream()), Some(other.clone())] {
        let options = stream.into_iter().fold(Options::new(), Options::stream);
        let source = driver.queued_upload(&arange(&[3, 3]));
        for (part, expected) in [
            (source.clone(), (0..9).collect()),
            (source.select(1, 1).unwrap(), vec![1, 4, 7]),
            (source.select(0, 0).unwrap().slice(0, .., -1).unwrap(), vec![2, 1, 0]),
        ] {
            let moved = part.to_device_with(Device::Cuda(1), &options).unwrap();
            assert_eq!((moved.device(), download(&moved)), (Device::Cuda(1), expected));
        }
    }
    assert_error!(
        arange(&[1]).to_device_with(GPU, &Options::new().stream(other)),
        Error::InvalidArgument { .. }
    );
}
