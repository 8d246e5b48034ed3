//! Recipes for other Rust libraries, to copy from. `docs/neighbours.md` explains them.
#![deny(unsafe_code)]

pub mod burn;
pub mod candle;
pub mod datafusion;
pub mod image;
pub mod ort;
pub mod polars;
pub mod safetensors;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
