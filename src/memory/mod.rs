//! Memory that remembers its owner, and the allocators that make it.

mod allocator;
mod arrow;
mod backend;
mod backing;
mod block;
mod buffer;
mod copy;
pub(crate) mod cuda;
pub(crate) mod deferred;
pub(crate) mod fork;
mod heap;
mod host;
mod ledger;
mod lend;
mod mapping;
mod owner;
mod pool;
mod recover;
mod registry;
mod request;
pub(crate) mod scope;
mod shared;
pub(crate) mod validate;
mod wrap;

pub use self::allocator::{Allocator, Block};
pub(crate) use self::backend::AnyBackend;
pub use self::backend::Backend;
pub use self::backing::OwnerKind;
pub(crate) use self::backing::{Backing, Import};
pub use self::buffer::DeviceBuffer;
#[cfg(feature = "extension-module")]
pub(crate) use self::heap::trim_heap;
pub use self::host::{AlignedAllocator, VecAllocator};
pub use self::ledger::PoolStats;
pub use self::lend::VecPool;
#[cfg(feature = "extension-module")]
pub(crate) use self::mapping::Mapping;
pub(crate) use self::owner::Lease;
pub use self::pool::Pool;
pub(crate) use self::pool::Room;
pub use self::request::Request;
pub use self::shared::SharedAllocator;

/// A fork that is already under way when a lock is first used does not wait for it. Python forks only with
/// the GIL, so calling this on import rules that out.
#[cfg(feature = "extension-module")]
pub(crate) fn install_fork_handlers() {
    fork::install_handlers::<fork::Gate>();
    fork::install_handlers::<registry::Shard>();
}

/// Working memory whose size comes from the input, so that its lack has to be an error.
pub(crate) fn vec_with_capacity<T>(len: usize) -> crate::error::Result<Vec<T>> {
    let mut values = Vec::new();
    let lack = |_| crate::error::Error::OutOfMemory {
        bytes: len.saturating_mul(size_of::<T>()),
        device: crate::device::Device::Cpu,
    };
    values.try_reserve_exact(len).map_err(lack)?;
    Ok(values)
}
