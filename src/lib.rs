//! Zero-copy exchange.

mod column;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod device_array;
mod dlpack;
mod dtype;
pub mod env;
mod error;
mod kernel;
mod layout;
pub mod loader;
mod memory;
#[cfg(feature = "python")]
pub mod python;
mod table;
mod tensor;

#[cfg(feature = "ndarray")]
pub use ndarray;
#[cfg(feature = "python")]
pub use pyo3;
pub use {arrow_array, arrow_buffer, arrow_schema, bytemuck, bytes, dlpark, half, num_complex};

pub use self::column::{ArrowOptions, Column, ColumnKind, IntoVec, Ragged};
pub use self::device::Device;
pub use self::device_array::{DeviceArray, DeviceStream, ffi};
pub use self::dtype::{DType, Element, Scalar};
pub use self::error::{CopyReason, Error, Rejected};
pub use self::kernel::threads::set_max_threads;
pub use self::layout::Layout;
pub use self::memory::{
    AlignedAllocator, Allocator, Block, DeviceBuffer, OwnerKind, Pool, PoolStats, Request,
    VecAllocator,
};
pub use self::table::{Order, PadOptions, Side, Table};
pub use self::tensor::{CopyPolicy, Options, Tensor, View, ViewMut, group};
#[cfg(feature = "cuda")]
pub use {
    self::memory::cuda::{CudaAllocator, release_staging},
    cudarc,
};

#[cfg(doctest)]
#[doc = include_str!("../tests/compile_fail.md")]
mod compile_fail {}
