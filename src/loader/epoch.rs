//! One pass over the data, and the thread that works ahead on it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use super::schedule::Schedule;
use crate::error::{Error, Result};
use crate::tensor::Tensor;

/// The batches of one epoch, from [`Loader::epoch`](super::Loader::epoch).
///
/// An error comes after the batches before it, and ends the epoch. Dropping the epoch never blocks:
/// its thread ends, and drops the source, as soon as any read in progress returns.
pub struct Epoch {
    pub(crate) names: Vec<String>,
    state: State,
    remaining: Option<usize>,
    stop: Arc<AtomicBool>,
}

enum State {
    Inline(Box<Schedule>),
    Prefetching(Receiver<Result<Vec<Tensor>>>, JoinHandle<()>),
    Ended,
}

impl Epoch {
    pub(super) fn start(
        schedule: Schedule,
        names: Vec<String>,
        prefetch: usize,
        remaining: Option<usize>,
        stop: Arc<AtomicBool>,
    ) -> Result<Self> {
        let state = match prefetch.checked_sub(1) {
            None => State::Inline(Box::new(schedule)),
            // The batch that the thread is waiting to send counts as one.
            Some(queued) => {
                let (sender, receiver) = sync_channel(queued);
                let work = move || _ = { schedule }.try_for_each(|batch| sender.send(batch));
                let thread =
                    std::thread::Builder::new().name("arrow-device-loader".into()).spawn(work);
                State::Prefetching(receiver, thread.map_err(|error| Error::External(error.into()))?)
            }
        };
        Ok(Self { names, state, remaining, stop })
    }

    /// The next batch's tensors in the order of `names`, unless `patience` runs out first.
    pub(crate) fn poll(&mut self, patience: Duration) -> Poll<Option<Result<Vec<Tensor>>>> {
        let next = match &mut self.state {
            State::Ended => None,
            State::Inline(schedule) => schedule.next(),
            State::Prefetching(receiver, _) => match receiver.recv_timeout(patience) {
                Ok(batch) => Some(batch),
                Err(RecvTimeoutError::Timeout) => return Poll::Pending,
                Err(RecvTimeoutError::Disconnected) => {
                    let panicked = self.stop().is_some_and(|thread| thread.join().is_err());
                    panicked.then(|| Err(Error::External("the loader's source panicked".into())))
                }
            },
        };
        self.remaining = self
            .remaining
            .map(|remaining| if matches!(next, Some(Ok(_))) { remaining - 1 } else { 0 });
        Poll::Ready(next)
    }

    /// Ends the epoch, and returns its thread, which may still be in a read.
    pub(crate) fn stop(&mut self) -> Option<JoinHandle<()>> {
        self.stop.store(true, Ordering::Relaxed);
        match std::mem::replace(&mut self.state, State::Ended) {
            State::Prefetching(_, thread) => Some(thread),
            _ => None,
        }
    }
}

impl Iterator for Epoch {
    type Item = Result<HashMap<String, Tensor>>;

    fn next(&mut self) -> Option<Self::Item> {
        loop {
            if let Poll::Ready(next) = self.poll(Duration::MAX) {
                return Some(
                    next?.map(|tensors| self.names.iter().cloned().zip(tensors).collect()),
                );
            }
        }
    }

    /// For a table, the upper bound is exact unless there is an error.
    fn size_hint(&self) -> (usize, Option<usize>) {
        (0, self.remaining)
    }
}

impl Drop for Epoch {
    fn drop(&mut self) {
        self.stop();
    }
}

impl fmt::Debug for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Epoch")
            .field("names", &self.names)
            .field("remaining", &self.remaining)
            .finish_non_exhaustive()
    }
}
