//! Devices and element types from the names that they print as.

use std::str::FromStr;

use dlpark::ffi::{DLDevice, DLDeviceType};

use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};

/// Reads what a device prints as: `cpu`, `cuda:N`, `cuda_pinned`, `cuda_managed` or `dlpack_T:N`. It also
/// reads `rocm:N`, `rocm_pinned`, `metal:N`, `vulkan:N`, `webgpu:N`, `opencl:N`, `oneapi:N`, and PyTorch's
/// `cpu:0`. A name without a number means device 0.
impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let device = match name {
            "cpu" | "cpu:0" => Some(Self::Cpu),
            "cuda_pinned" => Some(Self::CudaPinned),
            "cuda_managed" => Some(Self::CudaManaged),
            _ => match name.split_once(':').unwrap_or((name, "0")) {
                ("cuda", ordinal) => ordinal.parse().ok().map(Self::Cuda),
                (kind, id) => other_device(kind, id),
            },
        };
        device.ok_or_else(|| {
            Error::invalid(format!(
                "{name:?} is not a `device`; choose \"cpu\", \"cuda:N\", \"cuda_pinned\" or \"cuda_managed\", or for a `Backend` rocm, metal, vulkan, webgpu, opencl or oneapi"
            ))
        })
    }
}

fn other_device(kind: &str, id: &str) -> Option<Device> {
    let device_id: i32 = id.parse().ok()?;
    let device_type = match kind {
        _ if kind.starts_with("dlpack_") => DLDeviceType(kind["dlpack_".len()..].parse().ok()?),
        _ if device_id < 0 => return None,
        "rocm" => DLDeviceType::ROCM,
        "rocm_pinned" => DLDeviceType::ROCMHOST,
        "metal" => DLDeviceType::METAL,
        "vulkan" => DLDeviceType::VULKAN,
        "webgpu" => DLDeviceType::WEBGPU,
        "opencl" => DLDeviceType::OPENCL,
        "oneapi" => DLDeviceType::ONEAPI,
        _ => return None,
    };
    let device = Device::from(DLDevice { device_type, device_id });
    (device_type.0 != 0 && matches!(device, Device::Other(_))).then_some(device)
}

/// Reads the name that a type prints as, such as `float32`.
impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::from_name(name).ok_or_else(|| {
            Error::invalid(format!("{name:?} is not a `dtype`; give a name such as \"float32\""))
        })
    }
}
