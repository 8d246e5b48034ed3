//! Batches of rows that have about the same length.

use super::Shuffle;

/// Sorts one run's `picks` of some full steps, each of which takes `each` of them, by their `lengths`. Then it shuffles
/// the steps. Runs that are given the same `shuffle` and equally many steps have rows of like length in each.
pub(in crate::loader) fn bucket(
    picks: &mut [usize],
    each: usize,
    lengths: &[usize],
    shuffle: Option<Shuffle>,
) {
    picks.sort_by_key(|&row| lengths[row]);
    if let Some(shuffle) = shuffle {
        let mut steps = Vec::from_iter(picks.chunks(each));
        shuffle.apply(&mut steps);
        let shuffled = steps.concat();
        picks.copy_from_slice(&shuffled);
    }
}
