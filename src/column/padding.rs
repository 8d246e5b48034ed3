//! How ragged rows are evened out.

use std::ops::Range;

use super::fault::{Outcome, Problem};

/// An end of a row.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Side {
    /// Before the first item.
    Left,
    /// After the last item.
    #[default]
    Right,
}

/// How [`Column::pad`](crate::Column::pad) evens out rows.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct PadOptions {
    length: Option<usize>,
    side: Side,
    truncate: Option<Side>,
}

impl PadOptions {
    /// Pads on the right to the longest row.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pads to this length. A longer row is an error unless [`truncate`](Self::truncate) is set.
    /// For tensors it is the length of their first axis.
    pub fn length(self, length: usize) -> Self {
        Self { length: Some(length), ..self }
    }

    /// Puts the padding on this side, of every axis.
    pub fn side(self, side: Side) -> Self {
        Self { side, ..self }
    }

    /// Cuts a longer row's excess from this side.
    pub fn truncate(self, side: Side) -> Self {
        Self { truncate: Some(side), ..self }
    }

    /// The length that one axis is padded to, if that does not depend on the rows.
    pub(super) fn stated_length(&self, axis: usize) -> Option<usize> {
        self.length.filter(|_| axis == 0)
    }

    /// The part of a row of `len` that is kept in `room`, and where it goes.
    #[inline]
    pub(super) fn fit(&self, len: usize, room: usize) -> Outcome<(Range<usize>, usize)> {
        let kept = match self.truncate {
            _ if len <= room => 0..len,
            Some(Side::Right) => 0..room,
            Some(Side::Left) => len - room..len,
            None => return Problem::TooLong { len, length: room }.at(0),
        };
        let start = if self.side == Side::Left { room - kept.len() } else { 0 };
        Ok((kept, start))
    }
}
