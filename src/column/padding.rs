//! The options of `pad`, and where they put each row's items.

use std::ops::Range;

use super::fault::{Outcome, Problem};
use crate::error::{Error, Result};

/// The most axes that can be given a length.
const MAX_LENGTHS: usize = 8;

/// An end of a row.
///
/// ```
/// use arrow_device::{Options, PadOptions, Side};
///
/// # let lists = arrow_device::Ragged::new(vec![1, 2, 3].into(), vec![0, 1, 3].into())?;
/// # let (field, array) = lists.into_arrow("tokens")?;
/// # let prompts = arrow_device::Column::new(field, [array]);
/// // The prompts are [1] and [2, 3].
/// let (values, _) = prompts.pad(&PadOptions::new().side(Side::Left), &Options::new())?;
/// assert_eq!(values.as_slice::<i32>()?, [0, 1, 2, 3]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Side {
    /// Before the first item.
    Left,
    /// After the last item.
    #[default]
    Right,
}

/// How [`Column::pad`](crate::Column::pad) evens out rows.
///
/// ```
/// use arrow_device::{Column, Options, PadOptions, Ragged, Side, Tensor};
///
/// let lists = Ragged::new(Tensor::from(vec![1, 2, 3, 4]), Tensor::from(vec![0, 1, 4]))?;
/// let (field, array) = lists.into_arrow("tokens")?;
/// let last_two = PadOptions::new().length(2).truncate(Side::Left);
/// let (values, _) = Column::new(field, [array]).pad(&last_two, &Options::new())?;
/// assert_eq!(values.as_slice::<i32>()?, [1, 0, 3, 4]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct PadOptions {
    lengths: [Option<usize>; MAX_LENGTHS],
    /// How many lengths were given, if they are one for each axis.
    axes: Option<usize>,
    max_length: Option<usize>,
    multiple_of: Option<usize>,
    pub(crate) side: Side,
    pub(crate) truncate: Option<Side>,
}

impl PadOptions {
    /// Pads on the right to the longest row.
    pub fn new() -> Self {
        Self::default()
    }

    /// Pads to this length. A longer row is an error unless [`truncate`](Self::truncate) is set.
    /// For tensors it is the length of their first axis.
    pub fn length(self, length: usize) -> Self {
        Self { axes: None, ..self.lengths(&[length]) }
    }

    /// Pads each axis of tensors to its length, or for `None` to the longest. There may be up to eight.
    ///
    /// ```
    /// use arrow_device::{Column, Options, PadOptions, Ragged, Tensor};
    ///
    /// let images = Ragged::new(Tensor::from(vec![9_u8; 8]), Tensor::from(vec![0, 2, 8]))?;
    /// let images = images.with_shapes(Tensor::from_vec(vec![1, 2, 2, 3], &[2, 2])?)?;
    /// let (field, array) = images.into_arrow("image")?;
    /// let padding = PadOptions::new().lengths(&[Some(4), None]);
    /// assert_eq!(Column::new(field, [array]).pad(&padding, &Options::new())?.0.shape(), [2, 4, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn lengths<L: Copy + Into<Option<usize>>>(self, lengths: &[L]) -> Self {
        let stated =
            std::array::from_fn(|axis| lengths.get(axis).and_then(|&length| length.into()));
        Self { lengths: stated, axes: Some(lengths.len()), ..self }
    }

    /// Pads to the longest row, but never past this length. A longer row is an error unless
    /// [`truncate`](Self::truncate) is set. For tensors it bounds their first axis.
    ///
    /// ```
    /// use arrow_device::{Column, Options, PadOptions, Ragged, Side, Tensor};
    ///
    /// let lists = Ragged::new(Tensor::from(vec![7; 11]), Tensor::from(vec![0, 1, 11]))?;
    /// let (field, array) = lists.into_arrow("tokens")?;
    /// let column = Column::new(field, [array]);
    /// let width = |padding| column.pad(&padding, &Options::new()).map(|(values, _)| values.shape()[1]);
    /// assert_eq!(width(PadOptions::new().max_length(512).multiple_of(8))?, 16);
    /// assert_eq!(width(PadOptions::new().max_length(8).truncate(Side::Right))?, 8);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn max_length(self, length: usize) -> Self {
        Self { max_length: Some(length), ..self }
    }

    /// Rounds the padded length up to a multiple of this, as tensor cores like it, but never past
    /// [`max_length`](Self::max_length), which has an example. For tensors it is that of their first axis.
    pub fn multiple_of(self, multiple: usize) -> Self {
        Self { multiple_of: Some(multiple), ..self }
    }

    /// Puts the padding on this side, of every axis.
    pub fn side(self, side: Side) -> Self {
        Self { side, ..self }
    }

    /// Cuts a longer row's excess from this side.
    pub fn truncate(self, side: Side) -> Self {
        Self { truncate: Some(side), ..self }
    }

    /// Checks the options for rows that have this many ragged axes.
    pub(crate) fn check(&self, column: &str, axes: usize) -> Result<()> {
        let reason = match self.axes {
            Some(found) if found > MAX_LENGTHS => {
                return Err(Error::limit("the number of lengths", MAX_LENGTHS, found));
            }
            Some(found) if found != axes => {
                format!(
                    "{} has {axes} axes to pad, and {found} lengths were given; give one for each, and state the `shape` if no row tells the axes",
                    crate::error::Label(column)
                )
            }
            _ if self.multiple_of == Some(0) => "`multiple_of` has to be at least 1".into(),
            _ if self.lengths[0].and(self.max_length).is_some() => {
                "`length` and `max_length` exclude each other; give one of them".into()
            }
            _ => return Ok(()),
        };
        Err(Error::invalid(reason))
    }

    /// The length of one axis before any rounding, if that does not depend on the rows.
    pub(crate) fn stated_length(&self, axis: usize) -> Option<usize> {
        self.lengths.get(axis).copied().flatten()
    }

    /// The greatest length that a row may keep along `axis`, if the options set one.
    #[inline]
    pub(crate) fn limit(&self, axis: usize) -> Option<usize> {
        self.stated_length(axis).or(self.max_length.filter(|_| axis == 0))
    }

    /// The length that one axis is padded to, if the longest row has `longest`.
    pub(crate) fn room(&self, axis: usize, longest: usize) -> Result<usize> {
        let length = self.stated_length(axis).unwrap_or(longest);
        if axis > 0 {
            return Ok(length);
        }
        let rounded = length.checked_next_multiple_of(self.multiple_of.unwrap_or(1));
        rounded.into_iter().chain(self.max_length).min().ok_or(Error::Overflow)
    }

    /// For an axis of `len` items that is padded to `room`: the items kept, and the padding before them.
    #[inline]
    pub(crate) fn fit(
        &self,
        axis: usize,
        len: usize,
        room: usize,
    ) -> Outcome<(Range<usize>, usize)> {
        let length = self.limit(axis).unwrap_or(room).min(room);
        let kept = match self.truncate {
            _ if len <= length => 0..len,
            Some(Side::Right) => 0..length,
            Some(Side::Left) => len - length..len,
            None => return Problem::TooLong { len, length }.at(0),
        };
        let start = if self.side == Side::Left { room - kept.len() } else { 0 };
        Ok((kept, start))
    }

    pub(crate) fn pads_on(&self) -> Side {
        self.side
    }
}
