//! Allocators on top of Rust's global one.

use std::alloc::{Layout, alloc, alloc_zeroed};

use super::owner::{Backing, Heap};
use super::{Allocator, Block, Request};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ptr::SharedPtr;

/// Host memory with its element type's alignment, so that `into_vec` can hand it over. This is
/// the default.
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
        let layout = Layout::from_size_align(request.size(), request.align())
            .map_err(|_| request.out_of_memory())?;
        let ptr = match (layout.size(), request.is_zeroed()) {
            (0, _) => std::ptr::without_provenance_mut(layout.align()),
            // SAFETY: the size is not 0.
            (_, true) => unsafe { alloc_zeroed(layout) },
            // SAFETY: the size is not 0.
            (_, false) => unsafe { alloc(layout) },
        };
        if ptr.is_null() {
            return Err(request.out_of_memory());
        }
        advise_huge_pages(ptr, layout.size());
        let backing = Backing::Vec(Heap { ptr: SharedPtr::new(ptr), layout });
        // SAFETY: the memory is fresh, `backing` frees it, and `alloc_zeroed` zeroed it.
        unsafe {
            let block = Block::from_backing(ptr, layout.size(), Device::Cpu, backing);
            Ok(if request.is_zeroed() { block.assume_zeroed() } else { block })
        }
    }
}

/// Host memory with a chosen alignment, 64 bytes by default.
///
/// A `Vec` frees with its element's alignment, so these blocks cannot become one.
#[derive(Clone, Copy, Debug)]
pub struct AlignedAllocator {
    align: usize,
}

impl AlignedAllocator {
    /// An allocator for `align` bytes, a power of two.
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
        Ok(VecAllocator.allocate(&request.clone().aligned(align)?)?.on_release(drop))
    }
}

const HUGE_PAGE: usize = 2 << 20;

/// Faulting in small pages costs several times as much as copying into them.
fn advise_huge_pages(ptr: *mut u8, len: usize) {
    #[cfg(all(target_os = "linux", not(miri)))]
    if len >= 2 * HUGE_PAGE {
        let skip = ptr.addr().next_multiple_of(HUGE_PAGE) - ptr.addr();
        let whole = (len - skip) / HUGE_PAGE * HUGE_PAGE;
        // SAFETY: the range is page-aligned and inside the block, and this advice changes no
        // contents. If it fails, the pages stay small.
        unsafe { libc::madvise(ptr.add(skip).cast(), whole, libc::MADV_HUGEPAGE) };
    }
    let _ = (ptr, len);
}
