//! The three kinds of source, each of which gives an epoch's rows a window at a time.

pub(crate) mod budget;
mod counted;
mod decode;
pub(super) mod filter;
pub(crate) mod fragments;
mod stream;
mod table;
mod windows;

use std::sync::Arc;

pub(super) use self::counted::Counted;
#[cfg(feature = "files")]
pub(super) use self::decode::decoder_panic;
pub(crate) use self::stream::BatchStream;
pub(super) use self::stream::StreamWindows;
pub(super) use self::table::TableWindows;
pub(super) use self::windows::{FragmentWindows, Resources};
use super::order::{Deal, Steps};
use super::window::opened::Opened;

/// A loader's rows, and how they are shared out.
#[derive(Clone)]
pub(super) enum Source {
    /// The names are those of the outputs.
    Table(Arc<Opened>, Vec<String>, Steps),
    Fragments(Arc<Counted>, Steps),
    /// Each epoch brings its own [`BatchStream`].
    Stream(Deal),
}
