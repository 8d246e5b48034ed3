//! What keeps an allocation alive, and frees it.

use std::any::Any;
use std::sync::{Arc, Mutex, PoisonError};

use arrow_buffer::Buffer;
use bytes::Bytes;
use dlpark::AllocationDeleter;

use super::heap::Heap;
use super::mapping::Mapping;
use crate::cuda;
use crate::ptr::SharedPtr;

/// What a [`DeviceBuffer`](super::DeviceBuffer)'s memory belongs to.
///
/// ```
/// use arrow_device::{DeviceBuffer, OwnerKind};
///
/// let arrow = DeviceBuffer::from_vec(vec![1_u8]).into_arrow()?;
/// assert_eq!(DeviceBuffer::from(arrow).owner_kind(), OwnerKind::Vec);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum OwnerKind {
    /// A `Vec`, or a result that can become one.
    Vec,
    /// A block from an [`Allocator`](super::Allocator).
    Allocator,
    /// An Arrow buffer that was not made here, or an array imported through the C interface.
    Arrow,
    /// A [`Bytes`].
    Bytes,
    /// The caller's own value, read-only or writable, or a pointer with a release callback.
    External,
    /// A tensor imported through DLPack.
    Dlpack,
    /// A device, pinned or managed slice of cudarc's. The buffer's device tells which.
    CudaSlice,
    /// A buffer of a [`Backend`](super::Backend).
    Backend,
    /// Memory of a [`SharedAllocator`](super::SharedAllocator), in this process or another.
    SharedMemory,
}

impl OwnerKind {
    pub(super) fn describe(self) -> &'static str {
        match self {
            Self::Vec => "a Vec",
            Self::Allocator => "an allocator's block",
            Self::Arrow => "an Arrow buffer",
            Self::Bytes => "a Bytes",
            Self::External => "an external owner",
            Self::Dlpack => "a DLPack tensor",
            Self::CudaSlice => "a CUDA slice",
            Self::Backend => "a backend's buffer",
            Self::SharedMemory => "shared memory",
        }
    }
}

/// The value that frees the memory when it is dropped.
#[derive(Default)]
pub(crate) enum Backing {
    /// There is no memory, or it has been handed back.
    #[default]
    None,
    Vec(Heap),
    Block(#[expect(dead_code, reason = "held for its drop")] Release),
    Deferrable(Box<Deferrable>),
    /// A block with a release hook, whose memory could still become a `Vec`.
    Hooked(Box<Hooked>),
    /// A `Vec` whose memory goes to a hook. If the `Vec` is handed back first, the hook gets `None`.
    Lent(Box<Hooked>),
    Arrow(Buffer),
    Bytes(Bytes),
    /// An `Arc` keeps the value in place; moving a `Box` would invalidate pointers into it.
    External(Arc<dyn Any + Send + Sync>),
    /// A `Mutex` around a value that has lent its memory for writing. Its cell lets the value be
    /// referred to, as `Any` has to, without ending that loan.
    ExternalMut(Arc<dyn Any + Send + Sync>),
    Dlpack(Import),
    /// What keeps an array of Arrow's C interface alive.
    Imported(#[expect(dead_code, reason = "held for its drop")] Arc<dyn Send + Sync>),
    #[allow(dead_code, reason = "only feature `cuda` makes one")]
    Cuda(cuda::Slice),
    Backend(Box<Resident>),
    Shared(Arc<Mapping>),
}

impl Backing {
    /// The caller's own value, which can be handed back.
    pub(super) fn value(&self) -> Option<&Arc<dyn Any + Send + Sync>> {
        match self {
            Self::External(value) => Some(value),
            Self::Cuda(slice) => slice.value(),
            Self::Backend(resident) => resident.buffer.as_ref(),
            _ => None,
        }
    }

    /// The memory of a `Vec`, whether it is lent or not.
    pub(super) fn heap(&self) -> Option<&Heap> {
        let backing = if let Self::Lent(lent) = self { &lent.inner } else { self };
        if let Self::Vec(heap) = backing { Some(heap) } else { None }
    }

    /// The block of the global allocator that holds the memory, under any hooks.
    #[inline]
    pub(super) fn heap_mut(&mut self) -> Option<&mut Heap> {
        let mut backing = self;
        while let Self::Hooked(hooked) | Self::Lent(hooked) = backing {
            backing = &mut hooked.inner;
        }
        if let Self::Vec(heap) = backing { Some(heap) } else { None }
    }

    /// Takes the memory of a `Vec`, whether it is lent or not.
    #[inline]
    pub(super) fn take_heap(&mut self) -> Option<Heap> {
        let backing = if let Self::Lent(lent) = self { &mut lent.inner } else { self };
        match std::mem::take(backing) {
            Self::Vec(heap) => Some(heap),
            other => {
                *backing = other;
                None
            }
        }
    }
}

/// Where a deferred block returns to: the address of its pool's state, or 0 for the driver.
pub(crate) type PoolId = usize;

/// A block of the CUDA driver's, of a pool or of a framework. No code of the user's waits for its release, so that can be put off.
pub(crate) struct Deferrable {
    pub(super) _inner: Backing,
    pub(super) group: PoolId,
    /// The end of the framework's own work on it.
    pub(super) earlier_use: Option<Arc<cuda::Event>>,
}

type Hook = Box<dyn FnOnce(Backing) + Send>;

/// A backing, and the hook that is given it on drop.
pub(crate) struct Hooked {
    inner: Backing,
    /// The mutex is there to be `Sync`.
    hook: Mutex<Option<Hook>>,
}

impl Hooked {
    pub(super) fn new(inner: Backing, hook: impl FnOnce(Backing) + Send + 'static) -> Box<Self> {
        Box::new(Self { inner, hook: Mutex::new(Some(Box::new(hook))) })
    }
}

impl Drop for Hooked {
    fn drop(&mut self) {
        if let Some(hook) = self.hook.get_mut().unwrap_or_else(PoisonError::into_inner).take() {
            hook(std::mem::take(&mut self.inner));
        }
    }
}

/// A callback that runs when it is dropped.
pub(super) type Release = AllocationDeleter;

/// What is kept of an imported DLPack tensor.
pub(crate) struct Import {
    pub(crate) _deleter: AllocationDeleter,
    /// The producer's `data`, which on some devices is a handle and not an address.
    pub(crate) data: SharedPtr,
    pub(crate) legacy: bool,
}

/// A backend's buffer.
pub(crate) struct Resident {
    /// `None` for an empty upload. It is dropped before its backend.
    pub(super) buffer: Option<Arc<dyn Any + Send + Sync>>,
    pub(super) handle: SharedPtr,
    /// An `AnyBackend`, which is defined on top of this module.
    pub(super) backend: Arc<dyn Any + Send + Sync>,
}
