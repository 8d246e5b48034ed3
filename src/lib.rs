//! Zero-copy exchange between Apache Arrow, Rust's own memory, DLPack tensors and CUDA.
//!
//! ```
//! use arrow_device::Tensor;
//!
//! let tensor = Tensor::from_vec(vec![0_f32; 24], &[2, 3, 4])?;
//! let (field, array) = tensor.into_arrow("embedding")?; // an ordinary Arrow column
//! let dlpack = Tensor::from_arrow(&field, array)?.into_dlpack()?; // for PyTorch, JAX or CuPy
//! let values: Vec<f32> = unsafe { Tensor::from_dlpack(dlpack) }?.into_vec()?; // the same Vec
//! # Ok::<(), arrow_device::Error>(())
//! ```
//!
//! | To do this | Start at |
//! |---|---|
//! | make any column or batch from `Vec`s, and get them back | [`vecs`], [`IntoVec`] |
//! | have `Vec`s come back by themselves, for the next batch | [`VecPool`] |
//! | put any other owner into Arrow, and get it back | [`DeviceBuffer`] |
//! | view, rearrange, cast or export strided elements | [`Tensor`] |
//! | turn a column into a tensor, pad it, or take rows | [`Column`], [`Ragged`] |
//! | learn a column's element type and shape from its field | [`RowType`] |
//! | turn a table into a matrix | [`Table`] |
//! | put Arrow arrays on a GPU, or pass them through C | [`DeviceArray`], [`DeviceStream`] |
//! | use another device, such as one of wgpu's | [`Backend`] |
//! | pass memory to another process | [`SharedAllocator`] |
//! | feed a training loop | [`loader`] |
//! | choose where results are allocated | [`Allocator`], [`Pool`], [`env`](mod@env) |
//! | fill one allocation from many threads | [`group`] |
//!
//! A call makes a view where the layout allows one, and otherwise one copy, which [`CopyPolicy`]
//! can forbid. A call that consumes its input and fails hands it back in a [`Rejected`].
//!
//! Features: `cuda`, `files` (a loader over Parquet and Arrow files), `ndarray`, `pool` (accounting in
//! Arrow's `MemoryPool`), and `python` (our types in your own PyO3 module).
//! `extension-module` is only for building the wheel.

#![cfg_attr(docsrs, feature(doc_cfg))]
// Without CUDA, its functions are safe and its public types are private.
#![cfg_attr(not(feature = "cuda"), allow(unused_unsafe, unreachable_pub))]

mod array;
mod column;
#[cfg(feature = "cuda")]
pub mod cuda;
#[cfg(not(feature = "cuda"))]
#[path = "cuda/absent.rs"]
mod cuda;
mod device;
mod dlpack;
mod dtype;
pub mod env;
mod error;
mod kernel;
mod layout;
pub mod loader;
mod memory;
mod parse;
mod ptr;
#[cfg(feature = "python")]
pub mod python;
mod table;
mod tensor;
mod unwind;
pub mod vecs;

pub use arrow_array;
pub use arrow_buffer;
pub use arrow_schema;
pub use bytemuck;
pub use bytes;
pub use dlpark;
pub use half;
#[cfg(feature = "ndarray")]
pub use ndarray;
pub use num_complex;
#[cfg(feature = "python")]
pub use pyo3;

pub use self::array::{DeviceArray, DeviceStream, ffi};
pub use self::column::{
    ArrowOptions, Column, ColumnKind, IntoVec, PadOptions, Ragged, RowType, Side,
};
pub use self::device::Device;
pub use self::dtype::{DType, Element, Scalar};
pub use self::error::{CopyReason, Error, Rejected};
pub use self::kernel::threads::set_max_threads;
pub use self::layout::Layout;
pub use self::memory::{
    AlignedAllocator, Allocator, Backend, Block, DeviceBuffer, OwnerKind, Pool, PoolStats, Request,
    SharedAllocator, VecAllocator, VecPool,
};
pub use self::table::{Order, Table};
pub use self::tensor::{CopyPolicy, Options, Tensor, View, ViewMut, group};
#[cfg(feature = "cuda")]
pub use {
    self::memory::cuda::{CudaAllocator, load_cuda_kernels, release_cuda_staging},
    cudarc,
};

#[cfg(doctest)]
#[doc = include_str!("../tests/compile_fail.md")]
mod compile_fail {}

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/ownership.md")]
#[doc = include_str!("../docs/types.md")]
#[doc = include_str!("../docs/loader.md")]
#[doc = include_str!("../docs/devices.md")]
mod manual {}
