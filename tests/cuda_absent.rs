//! What happens without a driver or a GPU. One test, because the driver loads once per process.
#![cfg(all(feature = "cuda", target_os = "linux"))]

mod common;
mod stand_in;

use arrow_device::{DType, Device, DeviceArray, Error, Options, Tensor, cuda};
use common::arange;

fn use_the_host() {
    let (field, array) = arange(&[2, 3]).permute(&[1, 0]).unwrap().into_arrow("x").unwrap();
    let (array, schema) = DeviceArray::from_arrow(field, array)
        .unwrap()
        .to_device(Device::Cpu)
        .unwrap()
        .into_ffi()
        .unwrap();
    // SAFETY: our own export.
    let tensor = unsafe { DeviceArray::from_ffi(array, &schema) }
        .unwrap()
        .to_tensor(&Options::new())
        .unwrap();
    assert_eq!(tensor.into_dlpack().unwrap().validate().unwrap().shape(), [3, 2]);
}

#[test]
fn the_host_needs_no_driver_and_a_missing_one_is_an_error() {
    use_the_host();
    assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libcuda"));

    // SAFETY: this only looks for the library.
    if unsafe { cudarc::driver::sys::is_culib_present() } {
        eprintln!("this machine has a driver, so the rest of this test does not apply");
        return;
    }
    assert_error!(arange(&[1]).to_device(Device::Cuda(0)), Error::CudaUnavailable { reason, .. } if reason.contains("libcuda"));
    assert_error!(
        Tensor::zeros(&[1], DType::U8, Device::CudaPinned),
        Error::CudaUnavailable { .. }
    );

    stand_in::set(c"devices", 0);
    assert_eq!(stand_in::during(c"cu", use_the_host).0, 0);
    assert_error!(cuda::device_count(), Error::CudaUnavailable { reason, .. } if reason.contains("no GPU"));
    stand_in::set(c"devices", -1);
    assert_error!(cuda::device_count(), Error::CudaUnavailable { reason, .. } if reason.contains("stub"));

    // No refusal is remembered, so the same process goes on once it finds a driver and a GPU.
    stand_in::set(c"devices", 1);
    assert_eq!(arange(&[2]).to_device(Device::Cuda(0)).unwrap().device(), Device::Cuda(0));
}
