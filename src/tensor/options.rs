//! How a result is to be made.

use std::sync::Arc;

use crate::dtype::{DType, Scalar};
use crate::error::{CopyReason, Result};
use crate::memory::Allocator;

/// Whether a call may copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CopyPolicy {
    /// A view where the layout allows one, else one copy.
    #[default]
    IfNeeded,
    /// A view, or [`Error::CopyRequired`](crate::Error::CopyRequired) with the reason.
    Never,
    /// A copy that shares nothing with the input.
    Always,
}

impl CopyPolicy {
    /// Whether to copy, given what stands in the way of a view.
    pub(crate) fn decide(self, obstacle: Option<CopyReason>) -> Result<bool> {
        match (self, obstacle) {
            (Self::Never, Some(reason)) => Err(reason.into()),
            _ => Ok(self == Self::Always || obstacle.is_some()),
        }
    }
}

/// Options for the calls that make a tensor.
///
/// ```
/// use arrow_device::{DType, Options};
///
/// let options = Options::new().dtype(DType::F32).fill(f32::NAN);
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) dtype: Option<DType>,
    pub(crate) fill: Option<Scalar>,
    pub(crate) copy: CopyPolicy,
    pub(crate) allocator: Option<Arc<dyn Allocator>>,
    #[cfg(feature = "cuda")]
    pub(crate) stream: Option<Arc<cudarc::driver::CudaStream>>,
}

impl Options {
    /// The input's own type, nulls refused, and a copy only if needed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Casts to this type.
    ///
    /// Rounding into a float is allowed. Changing an integer's value, turning NaN or a fraction
    /// into an integer, or a finite number into infinity, is an error that names the row.
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Replaces nulls with this value, which has to fit the result's type.
    pub fn fill(self, fill: impl Into<Scalar>) -> Self {
        Self { fill: Some(fill.into()), ..self }
    }

    /// Forbids or forces a copy.
    pub fn copy(self, copy: CopyPolicy) -> Self {
        Self { copy, ..self }
    }

    /// Takes the memory of a copy from this allocator.
    pub fn allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator: Some(allocator), ..self }
    }

    /// Queues transfers on this stream, of the device at either end, and not on one of our own.
    #[cfg(feature = "cuda")]
    pub fn stream(self, stream: Arc<cudarc::driver::CudaStream>) -> Self {
        Self { stream: Some(stream), ..self }
    }

    /// The options for a copy that is only a step on the way: nothing but the stream.
    pub(crate) fn for_step(&self) -> Self {
        Self {
            #[cfg(feature = "cuda")]
            stream: self.stream.clone(),
            ..Self::new()
        }
    }
}
