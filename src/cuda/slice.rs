//! Dropping one of cudarc's slices on any thread.

use std::any::Any;
use std::sync::Arc;

use cudarc::driver::CudaContext;

use super::context::{Held, enter};
use super::status::retry_once;

/// A slice of any kind and element type, and the context that it has to be dropped in.
pub(crate) struct Slice {
    value: Option<Arc<dyn Any + Send + Sync>>,
    context: Held<CudaContext>,
}

impl Slice {
    pub(crate) fn new(slice: impl Any + Send + Sync, context: Arc<CudaContext>) -> Self {
        Self { value: Some(Arc::new(slice)), context: context.into() }
    }

    pub(crate) fn value(&self) -> Option<&Arc<dyn Any + Send + Sync>> {
        self.value.as_ref()
    }
}

impl Drop for Slice {
    fn drop(&mut self) {
        // cudarc frees without making the context current, which fails on another thread.
        let value = std::cell::Cell::new(self.value.take());
        retry_once(|| {
            enter(&self.context, || {
                drop(value.take());
                Ok(())
            })
        });
    }
}
