//! What an allocator is asked for.

use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::layout::{Axes, checked_size, element_count};

/// What an [`Allocator`](super::Allocator) is asked for: room for one row-major tensor.
///
/// ```
/// use arrow_device::{DType, Device, Request};
///
/// let request = Request::new(&[2, 3], DType::F32, Device::Cpu)?.aligned(64)?;
/// assert_eq!((request.size(), request.align()), (24, 64));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Request {
    shape: Axes<usize>,
    dtype: DType,
    device: Device,
    size: usize,
    align: usize,
    zeroed: bool,
}

impl Request {
    /// Uninitialised memory with the element type's alignment.
    ///
    /// # Errors
    /// [`Error::Overflow`] if the size exceeds `isize::MAX`, and [`Error::Limit`] for more than 64
    /// axes.
    pub fn new(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        let size = checked_size(element_count(shape)?.checked_mul(dtype.size()))?;
        let (shape, align) = (Axes::from_slice(shape), dtype.align());
        Ok(Self { shape, dtype, device, size, align, zeroed: false })
    }

    pub(crate) fn bytes(size: usize, device: Device) -> Result<Self> {
        Self::new(&[size], DType::U8, device)
    }

    /// Raises the alignment to at least `align`.
    ///
    /// # Errors
    /// If `align` is not a power of two.
    pub fn aligned(self, align: usize) -> Result<Self> {
        if !align.is_power_of_two() {
            return Err(Error::invalid(format!("the alignment {align} must be a power of two")));
        }
        Ok(Self { align: self.align.max(align), ..self })
    }

    /// Says that the memory will be zeroed, which some allocators can do for free.
    #[must_use]
    pub fn zeroed(self) -> Self {
        Self { zeroed: true, ..self }
    }

    /// The tensor's shape.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The tensor's element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the memory has to be.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The size in bytes, at most `isize::MAX`.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The least alignment in bytes, a power of two.
    pub fn align(&self) -> usize {
        self.align
    }

    /// Whether zeroed memory would save work.
    pub fn is_zeroed(&self) -> bool {
        self.zeroed
    }

    pub(crate) fn out_of_memory(&self) -> Error {
        Error::OutOfMemory { bytes: self.size, device: self.device }
    }
}
