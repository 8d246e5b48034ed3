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
pub(crate) use self::owner::{Backing, Import, drop_quietly};
pub use self::pool::{Pool, PoolStats};
