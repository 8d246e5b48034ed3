//! An address that threads can share.

/// A pointer for threads that use disjoint parts of what it points to, or only read it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SharedPtr(*mut u8);

// SAFETY: an address grants no access by itself; each dereference has its own proof.
unsafe impl Send for SharedPtr {}
// SAFETY: as for `Send`.
unsafe impl Sync for SharedPtr {}

impl SharedPtr {
    #[inline]
    pub(crate) const fn new(ptr: *const u8) -> Self {
        Self(ptr.cast_mut())
    }

    #[inline]
    pub(crate) const fn get(self) -> *mut u8 {
        self.0
    }
}
