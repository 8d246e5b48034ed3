//! Blocks of Rust's global allocator.

use std::alloc::{Layout, alloc, alloc_zeroed};

use crate::ptr::SharedPtr;

/// A block of the global allocator, or no block if the layout's size is 0.
pub(crate) struct Heap {
    pub(super) ptr: SharedPtr,
    pub(super) layout: Layout,
}

impl Heap {
    /// `None` if the memory cannot be had.
    pub(super) fn allocate(layout: Layout, zeroed: bool) -> Option<Self> {
        let ptr = match (layout.size(), zeroed) {
            (0, _) => std::ptr::without_provenance_mut(layout.align()),
            // SAFETY: the size is not 0.
            (_, true) => unsafe { alloc_zeroed(layout) },
            // SAFETY: the size is not 0.
            (_, false) => unsafe { alloc(layout) },
        };
        (!ptr.is_null()).then(|| {
            advise_huge_pages(ptr, layout.size());
            Self { ptr: SharedPtr::new(ptr), layout }
        })
    }

    /// A `Vec` of `len` elements over the block.
    ///
    /// # Safety
    /// The layout is that of a whole number of `T`s, which are not zero-sized, and the block starts with
    /// `len` valid ones.
    pub(super) unsafe fn into_vec<T>(self, len: usize) -> Vec<T> {
        let heap = std::mem::ManuallyDrop::new(self);
        // SAFETY: the block is the global allocator's and has been forgotten. The caller vouches for the rest.
        unsafe {
            Vec::from_raw_parts(heap.ptr.get().cast(), len, heap.layout.size() / size_of::<T>())
        }
    }
}

impl Drop for Heap {
    fn drop(&mut self) {
        if self.layout.size() != 0 {
            // SAFETY: a `Heap` is the only owner of a block allocated with this layout.
            unsafe { std::alloc::dealloc(self.ptr.get(), self.layout) };
        }
    }
}

pub(super) const HUGE_PAGE: usize = 2 << 20;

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

/// Gives freed memory back to the system. glibc keeps hundreds of megabytes otherwise.
#[cfg(feature = "extension-module")]
pub(crate) fn trim_heap() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it releases only memory that has been freed.
    unsafe {
        libc::malloc_trim(0)
    };
}
