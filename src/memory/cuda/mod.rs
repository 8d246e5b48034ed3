//! CUDA's memory as buffers: its allocators, cudarc's slices, and transfers.

mod allocator;
mod order;
mod slice;
mod staging;
mod transfer;

pub use self::allocator::CudaAllocator;
pub(crate) use self::allocator::pinned_pool;
pub(super) use self::slice::Slice;
pub(crate) use self::staging::CHUNK;
pub use self::staging::release_cuda_staging;
pub(crate) use self::transfer::Transfer;
