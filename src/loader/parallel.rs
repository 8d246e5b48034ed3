//! Work for each file or fragment, when a loader is made.

use std::sync::atomic::{AtomicUsize, Ordering};

use crate::error::{Error, Result};
use crate::unwind;

/// What `work` gives for each number below `count`, on at most `threads`, or the error of the lowest that fails.
pub(super) fn each<T: Send>(
    count: usize,
    threads: usize,
    work: impl Fn(usize) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let next = AtomicUsize::new(0);
    let one = |index| {
        let panicked = |text| Err(Error::External(format!("it panicked: {text}").into()));
        let outcome = unwind::catch(|| work(index)).unwrap_or_else(panicked);
        (index, outcome.inspect_err(|_| next.store(count, Ordering::Relaxed)))
    };
    let many = || {
        let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
        numbers.take_while(|&index| index < count).map(one).collect::<Vec<_>>()
    };
    let mut all = std::thread::scope(|scope| {
        let helpers = (1..threads.min(count))
            .filter_map(|_| std::thread::Builder::new().spawn_scoped(scope, many).ok());
        let (helpers, mut all) = (helpers.collect::<Vec<_>>(), many());
        all.extend(helpers.into_iter().flat_map(|it| it.join().expect("panics are caught")));
        all
    });
    all.sort_unstable_by_key(|(index, _)| *index);
    all.into_iter().map(|(_, outcome)| outcome).collect()
}
