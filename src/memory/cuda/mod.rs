//! CUDA's memory as buffers: its allocators, cudarc's slices, and transfers.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

mod allocator;
#[cfg(feature = "cuda")]
mod launch;
#[cfg(feature = "cuda")]
mod order;
mod queue;
#[cfg(feature = "cuda")]
mod slice;
pub(crate) mod staging;
mod transfer;

pub use self::allocator::CudaAllocator;
#[cfg(feature = "cuda")]
pub use self::allocator::release_cuda_staging;
pub(crate) use self::allocator::{Purpose, own_pool};
#[cfg(feature = "cuda")]
pub use self::launch::load_cuda_kernels;
#[cfg(feature = "cuda")]
pub(crate) use self::launch::{Launch, Queue, Report};
pub(crate) use self::staging::CHUNK;
pub(crate) use self::transfer::Transfer;
