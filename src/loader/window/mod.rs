//! A window's rows as batches: kept as they are stored and gathered from there, or placed as they are decoded.

pub(super) mod assemble;
mod carry;
pub(crate) mod opened;
pub(super) mod place;

use std::ops::Range;
use std::sync::{Arc, Mutex};

use smallvec::SmallVec;

use self::opened::Opened;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// The rows of one batch: a range from each of the rank's runs.
pub(super) type Ranges = SmallVec<[Range<usize>; 1]>;

/// Some steps of an epoch.
pub(super) struct Window {
    /// The step after its last.
    pub(super) end: usize,
    /// The steps before this are as they would be had the source not failed.
    pub(super) repeatable_end: usize,
    pub(super) contents: Contents,
}

pub(super) enum Contents {
    /// Rows from which each batch is made in its turn.
    Rows {
        opened: Arc<Opened>,
        picks: Option<Vec<usize>>,
        /// A step's places among the `picks` if there are any, or else among the opened rows.
        rows_of: Box<dyn Fn(usize) -> Ranges + Send + Sync>,
    },
    /// The batches of the steps that are taken, in their order.
    Placed(Mutex<std::vec::IntoIter<Vec<Tensor>>>),
}

/// One epoch of a source.
pub(super) trait Windows: Send {
    /// The window that has `step`, which is past the last window. `None` ends the epoch.
    fn window(&mut self, step: usize) -> Result<Option<Window>>;

    /// How many threads may make batches of one window together.
    fn threads(&self) -> usize {
        1
    }

    /// Says where in the source an error from the last window lies.
    fn locate(&self, error: Error) -> Error {
        error
    }
}

/// The steps that one reader of an epoch takes: `first`, and every `stride`th after it.
#[derive(Clone, Copy)]
pub(super) struct Turns {
    pub(super) first: usize,
    pub(super) stride: usize,
}

impl Turns {
    pub(super) fn next_step(self) -> usize {
        self.first.saturating_add(self.stride)
    }
}
