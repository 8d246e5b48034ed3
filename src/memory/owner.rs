//! The owner of an allocation: what keeps it alive, and who else may be holding it.
//!
//! | Question | True when |
//! |---|---|
//! | `is_unique` | no other handle to this owner exists, though borrowed memory may have holders elsewhere |
//! | `is_exclusive` | we allocated the memory, took it over or hold its only loan, so every holder has a handle to this owner |
//! | `is_private` | it is exclusive, on the CPU, not exported and not shared memory, so only Rust code can write it |
//! | `is_foreign`, on a buffer | another library holds it, and may use it on CUDA streams that we cannot see |

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, fence};
use std::sync::{Arc, OnceLock};

use arrow_buffer::{Buffer, MutableBuffer};
use dlpark::OpaqueContext;

use super::allocator::Allocator;
use super::backing::{Backing, OwnerKind};
use super::fork::Lock;
use super::{deferred, registry};
use crate::cuda::Fence;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::ptr::SharedPtr;
use crate::unwind::drop_quietly;

/// `len` bytes at `base`, valid until `backing` is dropped. All that a buffer can reach is
/// initialised. An owner never leaves its `Arc`, because the registry knows it by address.
pub(crate) struct Owner {
    pub(super) base: SharedPtr,
    pub(super) len: usize,
    pub(super) device: Device,
    pub(super) backing: Backing,
    pub(super) allocator: Option<Arc<dyn Allocator>>,
    /// Allocators that were set after the owner was shared. The last one counts.
    later: OnceLock<Box<LaterAllocator>>,
    /// Changed only under the lock of the registry's shard.
    pub(super) registered: AtomicBool,
    /// The live [`Lease`]s.
    leases: AtomicUsize,
    pub(super) fence: Option<Fence>,
    #[cfg(feature = "pool")]
    pub(super) reservation: std::sync::Mutex<Option<Box<dyn arrow_buffer::MemoryReservation>>>,
}

/// Other holders may be borrowing an earlier allocator, so a new one is added to a list.
struct LaterAllocator(Arc<dyn Allocator>, OnceLock<Box<LaterAllocator>>);

// Arrow asks this of an owner. A panic cannot leave one half changed: through a shared reference
// it has only atomics and locks.
impl RefUnwindSafe for Owner {}
impl UnwindSafe for Owner {}

impl Owner {
    #[inline]
    pub(super) fn new(base: *const u8, len: usize, device: Device, backing: Backing) -> Self {
        Self {
            base: SharedPtr::new(base),
            len,
            device,
            backing,
            allocator: None,
            later: OnceLock::new(),
            registered: AtomicBool::new(false),
            leases: AtomicUsize::new(0),
            fence: Fence::new(device),
            #[cfg(feature = "pool")]
            reservation: Default::default(),
        }
    }

    #[inline]
    pub(super) fn kind(&self) -> OwnerKind {
        match self.backing {
            Backing::None | Backing::Vec(_) | Backing::Lent(_) => OwnerKind::Vec,
            Backing::Block(_) | Backing::Deferrable(..) | Backing::Hooked(_) => {
                OwnerKind::Allocator
            }
            Backing::Arrow(_) | Backing::Imported(_) => OwnerKind::Arrow,
            Backing::Bytes(_) => OwnerKind::Bytes,
            Backing::External(_) | Backing::ExternalMut(_) => OwnerKind::External,
            Backing::Dlpack(_) => OwnerKind::Dlpack,
            Backing::Cuda(_) => OwnerKind::CudaSlice,
            Backing::Backend(_) => OwnerKind::Backend,
            Backing::Shared(_) => OwnerKind::SharedMemory,
        }
    }

    /// What other libraries know the first byte by: a backend's handle, or else its address.
    #[inline]
    pub(super) fn handle(&self) -> *mut u8 {
        if let Backing::Backend(it) = &self.backing { it.handle.get() } else { self.base.get() }
    }

    #[inline]
    pub(super) fn allocator(&self) -> Option<&Arc<dyn Allocator>> {
        let later = std::iter::successors(self.later.get(), |later| later.1.get());
        later.last().map(|later| &later.0).or(self.allocator.as_ref())
    }

    pub(super) fn set_allocator(self: &mut Arc<Self>, allocator: Arc<dyn Allocator>) {
        if self.allocator().is_some_and(|own| Arc::ptr_eq(own, &allocator)) {
            return;
        }
        // With a fence, sole access would wait for the device.
        if self.fence.is_none()
            && let Ok(owner) = self.get_mut()
        {
            owner.take_allocators().for_each(drop_quietly);
            owner.allocator = Some(allocator);
            return;
        }
        let (mut slot, mut new) =
            (&self.later, Box::new(LaterAllocator(allocator, OnceLock::new())));
        while let Err(refused) = slot.set(new) {
            (slot, new) = (&slot.get().expect("it is taken").1, refused);
        }
    }

    #[inline]
    fn take_allocators(&mut self) -> impl Iterator<Item = Arc<dyn Allocator>> + use<> {
        let mut later = self.later.take();
        self.allocator.take().into_iter().chain(std::iter::from_fn(move || {
            let LaterAllocator(allocator, mut next) = *later.take()?;
            later = next.take();
            Some(allocator)
        }))
    }

    /// Whether every holder of the memory has to hold this owner.
    #[inline]
    pub(super) fn is_exclusive(&self) -> bool {
        match &self.backing {
            Backing::ExternalMut(_) | Backing::Backend(_) => true,
            Backing::Shared(mapping) => !mapping.is_lent(),
            _ => {
                matches!(self.kind(), OwnerKind::Vec | OwnerKind::Allocator | OwnerKind::CudaSlice)
            }
        }
    }

    /// Whether nothing outside Rust's borrowing rules can change the bytes.
    pub(super) fn is_private(&self) -> bool {
        // A kernel can write pinned or managed memory with no lease on it, and a forked child shared memory.
        self.device == Device::Cpu
            && !matches!(self.backing, Backing::Shared(_))
            && self.is_exclusive()
            && self.leases.load(Ordering::Acquire) == 0
    }

    /// Whether there is something to hand back, and so a reason to be found again.
    #[inline]
    pub(super) fn is_recoverable(&self) -> bool {
        self.len != 0
            && !matches!(self.kind(), OwnerKind::Arrow | OwnerKind::Dlpack | OwnerKind::Backend)
    }

    /// Makes the owner findable by its address. Called whenever memory leaves the crate.
    #[inline]
    pub(super) fn publish(self: &Arc<Self>) {
        if !self.registered.load(Ordering::Acquire) && self.is_recoverable() {
            registry::insert(self);
        }
    }

    /// An Arrow buffer of `len` bytes at `offset`, which a buffer of this owner has. The host has
    /// to be able to read them, and no transfer may be writing them.
    #[inline]
    pub(super) fn into_arrow(self: Arc<Self>, offset: usize, len: usize) -> Buffer {
        assert!(self.device.is_host_accessible() && offset + len <= self.len);
        if let Backing::Arrow(buffer) = &self.backing {
            return buffer.slice_with_length(offset, len);
        }
        // The registry is asked for the buffer's base, and Arrow counts the size that it is given, so both
        // are the owner's. An import is not in the registry, and may have gaps that must stay unseen.
        let (skip, size) = if self.is_recoverable() { (offset, self.len) } else { (0, len) };
        let base = NonNull::new(self.base.get().wrapping_add(offset - skip));
        let Some(base) = base.filter(|_| len != 0) else {
            return Buffer::default();
        };
        self.publish();
        // SAFETY: the range is initialised host memory of the owner, which the buffer keeps alive.
        // Nothing writes it meanwhile, because the owner is not unique.
        let whole = || unsafe { Buffer::from_custom_allocation(base, size, self) };
        if len == size { whole() } else { whole().slice_with_length(skip, len) }
    }

    /// Whether this is the only handle. Every alias made from it holds one, however wrapped.
    #[inline]
    pub(super) fn is_unique(self: &Arc<Self>) -> bool {
        let unique = Arc::strong_count(self) == 1;
        // Pairs with the release in the other handles' drops, after their last accesses.
        fence(Ordering::Acquire);
        unique
    }

    /// Sole access, once no device works on the memory. The owner leaves the registry, so that
    /// nobody can find it meanwhile.
    #[inline]
    pub(super) fn get_mut(self: &mut Arc<Self>) -> Result<&mut Self> {
        let is_hidden =
            || !self.registered.load(Ordering::Acquire) || registry::remove_if_unique(self);
        if !(self.is_unique() && is_hidden()) {
            return Err(Error::Shared);
        }
        // SAFETY: there was no other handle, so a new one could have come only from the registry's weak
        // reference. That did not exist, or was dropped under the lock while there still was no other.
        let owner = unsafe { self.assume_sole() };
        if let Some(fence) = &owner.fence {
            fence.wait_until_unused()?;
        }
        Ok(owner)
    }

    /// [`Arc::get_mut`] without its atomic operation.
    ///
    /// # Safety
    /// This is the only handle, and the owner is not in the registry.
    #[inline]
    pub(super) unsafe fn assume_sole(self: &mut Arc<Self>) -> &mut Self {
        debug_assert!(Arc::get_mut(self).is_some());
        // SAFETY: nothing else can reach the owner, and the handle is borrowed mutably. The pointer has the
        // `Arc`'s own permission to write.
        unsafe { &mut *Arc::as_ptr(self).cast_mut() }
    }

    /// Checks that a unique owner may write its memory.
    pub(super) fn check_exclusive(&mut self) -> Result<()> {
        let exclusive = match &self.backing {
            Backing::Arrow(buffer) if buffer.strong_count() > 1 => return Err(Error::Shared),
            // Arrow never releases a slice from the middle, and 58.4 panics when it is asked to.
            Backing::Arrow(buffer) if buffer.ptr_offset() > 0 => false,
            // Only Arrow knows whether it allocated the buffer, and only this call tells.
            Backing::Arrow(_) => {
                self.ask_arrow(|buffer| buffer.into_mutable().map(|own| (own.into(), ()))).is_some()
            }
            _ => self.is_exclusive(),
        };
        if exclusive { Ok(()) } else { Err(Error::NotExclusive) }
    }

    /// Hands the Arrow buffer to a call that consumes it, and puts back the buffer over the same memory
    /// that `ask` returns. `None` if Arrow refuses, or the backing is no Arrow buffer.
    ///
    /// Such a call can panic, since it may drop a claim in the user's `MemoryPool`. Arrow has then freed
    /// the memory, so the owner gets zeros in its place before the panic goes on.
    pub(super) fn ask_arrow<R>(
        &mut self,
        ask: impl FnOnce(Buffer) -> Result<(Buffer, R), Buffer>,
    ) -> Option<R> {
        struct ZerosOnPanic<'a>(&'a mut Owner);
        impl Drop for ZerosOnPanic<'_> {
            fn drop(&mut self) {
                let zeros = Buffer::from(MutableBuffer::from_len_zeroed(self.0.len));
                (self.0.base, self.0.backing) =
                    (SharedPtr::new(zeros.as_ptr()), Backing::Arrow(zeros));
            }
        }
        let Backing::Arrow(slot) = &mut self.backing else { return None };
        let (buffer, guard) = (std::mem::take(slot), ZerosOnPanic(self));
        let (buffer, answer) = ask(buffer).map_or_else(|it| (it, None), |it| (it.0, Some(it.1)));
        ManuallyDrop::new(guard).0.backing = Backing::Arrow(buffer);
        answer
    }

    /// For the drop: takes the backing away if a device may still use the memory, or else waits.
    fn outlast_device_work(&mut self) {
        let Some(fence) = self.fence.take() else { return };
        let group = match &self.backing {
            Backing::Deferrable(block) => Some(block.group),
            Backing::Dlpack(_) | Backing::Imported(_) if fence.is_idle() => return,
            Backing::Dlpack(_) | Backing::Imported(_) => Some(deferred::IMPORTS),
            _ => None,
        };
        if let Some(group) = group.filter(|_| fence.can_defer()) {
            let allocators = self.take_allocators().collect();
            deferred::push(std::mem::take(&mut self.backing), allocators, group, self.len, fence);
        } else if !fence.wait_before_free() {
            // Work may still be using the memory, so it is kept for as long as the process lives.
            static STRANDED: Lock<Vec<Backing>> = Lock::new(Vec::new());
            STRANDED.with(|stranded| stranded.push(std::mem::take(&mut self.backing)));
        }
    }

    /// Whether dropping this handle might wait for a device.
    #[inline]
    fn may_stall_a_drop(self: &Arc<Self>) -> bool {
        self.fence.as_ref().is_some_and(|fence| self.is_unique() && fence.may_be_in_use())
    }
}

impl Drop for Owner {
    #[inline]
    fn drop(&mut self) {
        if *self.registered.get_mut() {
            registry::remove(self);
        }
        if self.fence.is_some() {
            self.outlast_device_work();
        }
        // The last holder may be a C library. One at a time, since a second panic would abort.
        if !matches!(self.backing, Backing::None | Backing::Vec(_)) {
            drop_quietly(std::mem::take(&mut self.backing));
        }
        self.take_allocators().for_each(drop_quietly);
        #[cfg(feature = "pool")]
        {
            let claim = self.reservation.get_mut().unwrap_or_else(|poison| poison.into_inner());
            claim.take().into_iter().for_each(drop_quietly);
        }
    }
}

/// The hold on an owner of something through which foreign code might write.
pub(crate) struct Lease(Arc<Owner>);

impl Lease {
    #[inline]
    pub(super) fn new(owner: Arc<Owner>) -> Self {
        owner.publish();
        owner.leases.fetch_add(1, Ordering::Relaxed);
        Self(owner)
    }

    /// Another handle to the owner behind an export's `manager_ctx`.
    ///
    /// # Safety
    /// `raw` came from [`Lease::into_raw`] and has not been dropped.
    pub(super) unsafe fn owner(raw: *mut c_void) -> Arc<Owner> {
        // SAFETY: `raw` holds one count of a live `Arc<Owner>`, and the new handle gets its own.
        unsafe {
            Arc::increment_strong_count(raw.cast::<Owner>());
            Arc::from_raw(raw.cast())
        }
    }
}

// SAFETY: the pointer holds one count of an `Arc` whose value is `Send` and `Sync`, and an
// owner's drop does not unwind.
unsafe impl OpaqueContext for Lease {
    #[inline]
    fn into_raw(self) -> *mut c_void {
        let this = ManuallyDrop::new(self);
        // SAFETY: the `Arc` is moved out of a value that is never dropped.
        Arc::into_raw(unsafe { std::ptr::read(&raw const this.0) }).cast_mut().cast()
    }

    #[inline]
    unsafe fn drop_raw(raw: *mut c_void) {
        // SAFETY: dlpark passes the result of `into_raw`, once.
        let lease = Self(unsafe { Arc::from_raw(raw.cast::<Owner>()) });
        if let Some(around) = deferred::AROUND_WAIT.get().filter(|_| lease.0.may_stall_a_drop()) {
            _ = crate::unwind::catch(|| around(Box::new(move || drop(lease))));
        }
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        self.0.leases.fetch_sub(1, Ordering::Release);
    }
}
