//! The three kinds of source, each of which gives an epoch's rows a window at a time.

mod counted;
mod decode;
pub(crate) mod fragments;
mod stream;
mod table;
mod windows;

pub(super) use self::counted::Counted;
#[cfg(feature = "files")]
pub(super) use self::decode::decoder_panic;
pub(crate) use self::stream::Stream;
pub(super) use self::stream::StreamWindows;
pub(super) use self::table::TableWindows;
pub(super) use self::windows::FragmentWindows;
