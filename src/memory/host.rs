//! Allocators on top of Rust's global one.

use super::heap::HUGE_PAGE;
use super::{Allocator, Block, Request};
use crate::device::Device;
use crate::error::{Error, Result};

/// Host memory with its element type's alignment, so that `into_vec` can hand it over. This is
/// the default.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{DType, Device, Tensor, VecAllocator};
///
/// let zeros = Tensor::zeros_in(&[3], DType::I32, Device::Cpu, Arc::new(VecAllocator::new()))?;
/// assert_eq!(zeros.into_vec::<i32>()?, [0; 3]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct VecAllocator;

impl VecAllocator {
    /// The allocator.
    pub const fn new() -> Self {
        Self
    }
}

impl Allocator for VecAllocator {
    fn allocate(&self, request: &Request) -> Result<Block> {
        if request.device() != Device::Cpu {
            return Err(Error::UnsupportedDevice { device: request.device() });
        }
        Block::on_heap(request).ok_or_else(|| request.out_of_memory())
    }
}

/// Host memory with a chosen alignment, 64 bytes by default.
///
/// A `Vec` frees with its element's alignment, so these blocks cannot become one.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{AlignedAllocator, DType, Device, Tensor};
///
/// let pages = Arc::new(AlignedAllocator::new(4096)?);
/// let tensor = Tensor::zeros_in(&[10], DType::F32, Device::Cpu, pages)?;
/// assert_eq!(tensor.host_ptr().unwrap().addr() % 4096, 0);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
pub struct AlignedAllocator {
    align: usize,
}

impl AlignedAllocator {
    /// An allocator that aligns to `align` bytes.
    ///
    /// # Errors
    /// If `align` is not a power of two.
    pub fn new(align: usize) -> Result<Self> {
        Ok(Self { align: Request::bytes(0, Device::Cpu)?.aligned(align)?.align() })
    }
}

impl Default for AlignedAllocator {
    fn default() -> Self {
        Self { align: 64 }
    }
}

impl Allocator for AlignedAllocator {
    fn allocate(&self, request: &Request) -> Result<Block> {
        // A large block starts on a huge page, so that none of it is left to small ones.
        let align =
            if request.size() >= 4 * HUGE_PAGE { HUGE_PAGE.max(self.align) } else { self.align };
        Ok(VecAllocator.allocate(&request.clone().aligned(align)?)?.always_released_to(drop))
    }
}
