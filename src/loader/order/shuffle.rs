//! Seeded permutations. The generator is spelled out here, because a dependency's could change.

/// SplitMix64, seeded for one thing to shuffle.
#[derive(Clone, Copy)]
pub(in crate::loader) struct Shuffle(u64);

impl Shuffle {
    /// For an epoch's table, or its fragments.
    pub(in crate::loader) fn of_epoch(seed: u64, epoch: u64) -> Self {
        Self(0).keyed(seed).keyed(epoch)
    }

    /// For one window of one of the epoch's runs.
    pub(in crate::loader) fn of_window(self, run: usize, window: usize) -> Self {
        self.keyed(run as u64).keyed(window as u64)
    }

    /// For the steps of one window, in every run.
    pub(in crate::loader) fn of_steps(self, window: usize) -> Self {
        self.keyed(u64::MAX).keyed(window as u64)
    }

    /// Hashes before and after, or nearby keys would share their sequences.
    fn keyed(mut self, key: u64) -> Self {
        Self(Self(self.next() ^ key).next())
    }

    fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    /// Fisher and Yates's shuffle. The bias of an index is below `items.len() / 2^64`.
    pub(in crate::loader) fn apply<T>(mut self, items: &mut [T]) {
        for last in (1..items.len()).rev() {
            items.swap(last, ((u128::from(self.next()) * (last as u128 + 1)) >> 64) as usize);
        }
    }
}
