//! Memory that remembers its owner, and the allocators that make it.

mod allocator;
mod arrow;
mod block;
mod buffer;
#[cfg(feature = "cuda")]
pub(crate) mod cuda;
mod fork;
mod host;
mod owner;
mod pool;
mod recover;
mod registry;
pub(crate) mod scope;
pub(crate) mod validate;

pub use self::allocator::{Allocator, Request};
pub use self::block::Block;
pub use self::buffer::DeviceBuffer;
pub use self::host::{AlignedAllocator, VecAllocator};
pub use self::owner::OwnerKind;
pub(crate) use self::owner::{Backing, Import, Lease};
pub use self::pool::{Pool, PoolStats};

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
