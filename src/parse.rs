//! Devices and element types from the names that they print as.

use std::str::FromStr;

use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};

/// Reads `cpu`, `cuda:N`, `cuda_pinned` and `cuda_managed`. A bare `cuda` is `cuda:0`, and
/// PyTorch's `cpu:0` is `cpu`.
impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let device = match name {
            "cpu" | "cpu:0" => Some(Self::Cpu),
            "cuda" => Some(Self::Cuda(0)),
            "cuda_pinned" => Some(Self::CudaPinned),
            "cuda_managed" => Some(Self::CudaManaged),
            _ => {
                name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda)
            }
        };
        device.ok_or_else(|| {
            Error::invalid(format!(
                "{name:?} is not a `device`; choose \"cpu\", \"cuda:N\", \"cuda_pinned\" or \"cuda_managed\""
            ))
        })
    }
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
