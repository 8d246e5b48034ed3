//! Recipes for other Rust libraries, to copy from. `docs/neighbours.md` explains them.
#![deny(unsafe_code)]

#[cfg(feature = "host")]
pub mod burn;
#[cfg(feature = "host")]
pub mod candle;
#[cfg(feature = "host")]
pub mod datafusion;
#[cfg(feature = "host")]
pub mod image;
#[cfg(feature = "s3")]
pub mod object_store;
#[cfg(feature = "host")]
pub mod ort;
#[cfg(feature = "host")]
pub mod polars;
#[cfg(feature = "host")]
pub mod safetensors;
#[cfg(feature = "wgpu")]
pub mod wgpu;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
