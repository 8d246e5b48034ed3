//! CUDA's memory as buffers: its allocators, cudarc's slices, and transfers.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

mod allocator;
#[cfg(feature = "cuda")]
mod order;
#[cfg(feature = "cuda")]
mod slice;
mod staging;
mod transfer;

pub use self::allocator::CudaAllocator;
pub(crate) use self::allocator::pinned_pool;
pub(crate) use self::staging::CHUNK;
#[cfg(feature = "cuda")]
pub use self::staging::release_cuda_staging;
pub(crate) use self::transfer::Transfer;
