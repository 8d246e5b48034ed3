//! Tensors to and from DLPack. The structures and their allocation are dlpark's.

#[cfg(feature = "cuda")]
mod cuda;
mod export;
pub(crate) mod import;

use std::sync::atomic::{AtomicUsize, Ordering};

use dlpark::ManagedTensorBase;

/// The address of the deleter that our exports carry, for each of the two ABIs. Seeing it on an
/// import tells that `manager_ctx` is one of our leases.
static OWN_DELETERS: [AtomicUsize; 2] = [const { AtomicUsize::new(0) }; 2];

/// Where our deleter for `managed`'s ABI is noted, and the address of the one that it has.
#[inline]
fn deleter_of<M: ManagedTensorBase>(managed: &M) -> (&'static AtomicUsize, usize) {
    let address = managed.deleter().map_or(0, |deleter| deleter as usize);
    (&OWN_DELETERS[usize::from(managed.version().is_some())], address)
}

#[inline]
fn note_own(managed: &impl ManagedTensorBase) {
    let (noted, address) = deleter_of(managed);
    if noted.load(Ordering::Relaxed) != address {
        noted.store(address, Ordering::Relaxed);
    }
}

/// A false "no" is harmless, since the registry is asked next. Functions at one address behave
/// alike, so after a "yes" the deleter treats `manager_ctx` as a lease.
fn is_own(managed: &impl ManagedTensorBase) -> bool {
    let (noted, address) = deleter_of(managed);
    address != 0 && noted.load(Ordering::Relaxed) == address
}
