//! Where memory lives.

use std::fmt;

use dlpark::ffi::{DLDevice, DLDeviceType};

/// The place where memory lives.
///
/// It converts to and from DLPack's [`DLDevice`], which is also how to name a device that has no
/// variant here. It prints as, and parses from, a name such as `cpu` or `cuda:0`, and also
/// parses from `rocm:1`, `metal`, `vulkan`, `webgpu`, `opencl` or `oneapi`.
///
/// ```
/// use arrow_device::Device;
///
/// let device: Device = "cuda:1".parse()?;
/// assert_eq!((device, device.is_host_accessible()), (Device::Cuda(1), false));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// Ordinary host memory.
    #[default]
    Cpu,
    /// The memory of the CUDA device with this ordinal. The host cannot read it.
    Cuda(u32),
    /// Page-locked host memory, which CUDA copies without staging.
    CudaPinned,
    /// CUDA managed memory, which both the host and the devices can read.
    CudaManaged,
    /// Any other DLPack device, which [`DLDevice::from`] describes. Its memory is passed along, and
    /// copied only by a [`Backend`](crate::Backend), unless it is ROCm's pinned host memory. A later
    /// release may give such a device a variant of its own.
    Other(Unnamed),
}

/// Opaque, because a variant's own fields could be changed to those of a device with a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[expect(unnameable_types)]
pub struct Unnamed {
    device_type: u32,
    id: i32,
}

impl Device {
    /// Whether the host can read memory on this device through an ordinary pointer.
    #[inline]
    pub const fn is_host_accessible(self) -> bool {
        match self {
            Self::Cpu | Self::CudaPinned | Self::CudaManaged => true,
            Self::Cuda(_) => false,
            Self::Other(other) => other.device_type == DLDeviceType::ROCMHOST.0,
        }
    }

    /// Whether neither the host nor CUDA can read this device, so that an address on it may be a mere handle.
    #[inline]
    pub(crate) const fn is_opaque(self) -> bool {
        matches!(self, Self::Other(_)) && !self.is_host_accessible()
    }

    /// The CPU for any memory that the host can read, and else this device.
    pub(crate) const fn or_cpu(self) -> Self {
        if self.is_host_accessible() { Self::Cpu } else { self }
    }

    /// Whether memory on this device can stand where memory on `wanted` was asked for.
    #[inline]
    pub(crate) fn serves(self, wanted: Self) -> bool {
        self == wanted || (wanted == Self::Cpu && self.is_host_accessible())
    }
}

impl From<DLDevice> for Device {
    #[inline]
    fn from(device: DLDevice) -> Self {
        match (device.device_type, u32::try_from(device.device_id)) {
            (DLDeviceType::CPU, _) => Self::Cpu,
            (DLDeviceType::CUDA, Ok(ordinal)) => Self::Cuda(ordinal),
            (DLDeviceType::CUDAHOST, _) => Self::CudaPinned,
            (DLDeviceType::CUDAMANAGED, _) => Self::CudaManaged,
            (DLDeviceType(device_type), _) => {
                Self::Other(Unnamed { device_type, id: device.device_id })
            }
        }
    }
}

impl From<Device> for DLDevice {
    #[inline]
    fn from(device: Device) -> Self {
        let (device_type, device_id) = match device {
            Device::Cpu => (DLDeviceType::CPU, 0),
            Device::Cuda(ordinal) => (DLDeviceType::CUDA, ordinal.cast_signed()),
            Device::CudaPinned => (DLDeviceType::CUDAHOST, 0),
            Device::CudaManaged => (DLDeviceType::CUDAMANAGED, 0),
            Device::Other(Unnamed { device_type, id }) => (DLDeviceType(device_type), id),
        };
        Self { device_type, device_id }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
            Self::CudaPinned => f.write_str("cuda_pinned"),
            Self::CudaManaged => f.write_str("cuda_managed"),
            Self::Other(Unnamed { device_type, id }) => write!(f, "dlpack_{device_type}:{id}"),
        }
    }
}
