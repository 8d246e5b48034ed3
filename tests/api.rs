//! Traits of the public types that programs can come to rely on without naming them.

mod common;

use arrow_device::*;

#[test]
fn what_crosses_threads_does_so_under_every_feature() {
    fn shared<T: Send + Sync + std::fmt::Debug>() {}
    fn sent<T: Send + std::fmt::Debug>() {}
    fn unwinds<T: std::panic::UnwindSafe + std::panic::RefUnwindSafe + Unpin>() {}
    fn error<T: std::error::Error + Send + Sync + 'static>() {}
    shared::<(DeviceBuffer, Tensor, Layout, Column, Ragged, Table, DeviceArray)>();
    shared::<(Options, ArrowOptions, PadOptions, loader::LoaderOptions, loader::Output)>();
    shared::<(Block, Request, Pool, group::Group, group::Part, View<u8>, ViewMut<u8>)>();
    shared::<(ffi::ArrowDeviceArray, ffi::ArrowDeviceArrayStream)>();
    unwinds::<(DeviceBuffer, Tensor, Layout, Table, DeviceArray)>();
    sent::<(DeviceStream, loader::Loader, loader::Epoch)>();
    error::<Error>();
    error::<Rejected<Tensor>>();
    error::<Rejected<dlpark::versioned::Dlpack>>();
}

#[test]
fn names_parse_as_they_print() {
    for device in [Device::Cpu, Device::Cuda(3), Device::CudaPinned, Device::CudaManaged] {
        assert_eq!(device.to_string().parse::<Device>().unwrap(), device);
    }
    assert_eq!("cpu:0".parse::<Device>().unwrap(), Device::Cpu);
    assert_eq!("cuda".parse::<Device>().unwrap(), Device::Cuda(0));
    assert_eq!("bfloat16".parse::<DType>().unwrap(), DType::BF16);
    for name in ["", "gpu", "cuda:-1", "f32", "dlpack_0_4x1"] {
        assert_error!(name.parse::<Device>(), Error::InvalidArgument { .. });
        assert_error!(name.parse::<DType>(), Error::InvalidArgument { .. });
    }
}
