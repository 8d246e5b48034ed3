//! Which rows make each step of an epoch, from row counts and options alone.
//!
//! A stored state resumes into this order, so under its format nothing here may change a result.

mod bucket;
mod deal;
mod lanes;
mod shuffle;
mod steps;

pub(super) use self::bucket::bucket;
pub(super) use self::deal::Deal;
pub(crate) use self::lanes::FragmentRows;
pub(super) use self::lanes::Lanes;
pub(super) use self::shuffle::Shuffle;
pub(super) use self::steps::Steps;

/// `total * part / whole`, rounded down, for a `part` of at most `whole`.
pub(super) fn share(total: usize, part: usize, whole: usize) -> usize {
    (total as u128 * part as u128 / whole as u128) as usize
}
