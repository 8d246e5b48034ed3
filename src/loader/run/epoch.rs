//! One pass over the data, and the thread that works ahead on it.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, sync_channel};
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use arrow_array::{RecordBatch, RecordBatchOptions};
use arrow_schema::Schema;

use super::schedule::{Helper, Made, Schedule};
use crate::error::{Error, Result};
use crate::loader::state::Position;
use crate::loader::window::opened::BatchValue;
use crate::tensor::Tensor;

/// The batches of one epoch, from [`Loader::epoch`](crate::loader::Loader::epoch).
///
/// An error comes after the batches before it, and ends the epoch. Dropping the epoch never blocks:
/// its thread ends, and drops the source, as soon as any read in progress returns.
///
/// ```
/// use arrow_device::loader::{Loader, LoaderOptions};
/// use arrow_device::Error;
///
/// # let x = arrow_device::Tensor::from(vec![0_i64, 1, 2, 3, 4]).into_arrow("x")?.1;
/// # let batch = arrow_device::arrow_array::RecordBatch::try_from_iter([("x", x)])?;
/// // The column `x` of `batch` holds 0 to 4.
/// let epoch = Loader::from_table(batch.into(), LoaderOptions::new(2))?.epoch(0)?;
/// let sizes = epoch.map(|batch| Ok(batch?["x"].len())).collect::<Result<Vec<_>, Error>>()?;
/// assert_eq!(sizes, [2, 2, 1]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct Epoch {
    pub(crate) names: Vec<String>,
    state: EpochState,
    remaining: Option<usize>,
    has_nothing_more: bool,
    pub(super) is_for_cuda: bool,
    pub(crate) progress: Arc<Progress>,
    stop: Arc<AtomicBool>,
}

/// How far the consumer of an epoch has come. Prefetched batches do not count.
pub(crate) struct Progress {
    start: Position,
    step: AtomicUsize,
    /// Whether anything has been taken, and whether that was the epoch's end.
    has_begun: AtomicBool,
    has_ended: AtomicBool,
}

impl Progress {
    pub(in crate::loader) fn new(start: Position) -> Arc<Self> {
        let (has_begun, has_ended) = Default::default();
        Arc::new(Self { start, step: start.step.into(), has_begun, has_ended })
    }

    /// Where it starts, unless it has begun.
    pub(in crate::loader) fn unused_start(&self) -> Option<Position> {
        (!self.has_begun.load(Ordering::Relaxed)).then_some(self.start)
    }

    /// The next step of this epoch, which may be past its last.
    pub(crate) fn in_epoch(&self) -> Position {
        Position { step: self.step.load(Ordering::Relaxed), ..self.start }
    }

    #[cfg(feature = "extension-module")]
    pub(crate) fn rewind(&self, step: usize) {
        self.step.store(step, Ordering::Relaxed);
    }

    /// The next step, or once the epoch has ended the start of the next epoch.
    pub(crate) fn position(&self) -> Position {
        self.in_epoch().resumed(self.has_ended.load(Ordering::Relaxed), None)
    }
}

enum EpochState {
    Inline(Box<Schedule>),
    Prefetching(Receiver<Option<Result<Made>>>, Option<Box<Helper>>, JoinHandle<()>),
    Ended,
}

impl Epoch {
    pub(in crate::loader) fn start(
        (schedule, helper): (Schedule, Option<Helper>),
        names: Vec<String>,
        prefetch: usize,
        remaining: Option<usize>,
        progress: Arc<Progress>,
        stop: Arc<AtomicBool>,
    ) -> Result<Self> {
        let state = match prefetch.checked_sub(1) {
            None => EpochState::Inline(Box::new(schedule)),
            // The batch that the thread is waiting to send counts as one.
            Some(queued) => {
                let (sender, receiver) = sync_channel(queued);
                let work = move || schedule.run(|batch| sender.send(batch).is_ok());
                let thread =
                    std::thread::Builder::new().name("arrow-device-loader".into()).spawn(work);
                EpochState::Prefetching(
                    receiver,
                    helper.map(Box::new),
                    thread.map_err(|error| Error::External(error.into()))?,
                )
            }
        };
        Ok(Self {
            names,
            state,
            remaining,
            has_nothing_more: false,
            is_for_cuda: false,
            progress,
            stop,
        })
    }

    /// The next batch's values in the order of `names`, unless `patience` runs out first.
    pub(crate) fn poll(&mut self, patience: Duration) -> Poll<Option<Result<Vec<BatchValue>>>> {
        // The batches that have been dropped are for the caller's thread to find.
        if self.is_for_cuda {
            crate::memory::deferred::collect();
        }
        let next = match &mut self.state {
            _ if self.has_nothing_more => return Poll::Ready(None),
            EpochState::Ended => return Poll::Ready(None),
            EpochState::Inline(schedule) => schedule.next(),
            EpochState::Prefetching(receiver, helper, _) => {
                match receive(receiver, helper.as_deref_mut(), patience) {
                    Ok(batch) => Some(batch),
                    Err(RecvTimeoutError::Timeout) => return Poll::Pending,
                    Err(RecvTimeoutError::Disconnected) => {
                        let panicked = self.stop().is_some_and(|thread| thread.join().is_err());
                        panicked
                            .then(|| Err(Error::External("the loader's source panicked".into())))
                    }
                }
            }
        };
        self.progress.has_begun.store(true, Ordering::Relaxed);
        match &next {
            Some(Ok((_, step))) => {
                self.remaining = self.remaining.map(|remaining| remaining - 1);
                step.inspect(|&step| self.progress.step.store(step, Ordering::Relaxed));
            }
            // An error is not the epoch's end: its rows are still to come after a resumption.
            _ => {
                self.progress.has_ended.store(next.is_none(), Ordering::Relaxed);
                self.remaining = self.remaining.map(|_| 0);
                self.has_nothing_more = true;
            }
        }
        Poll::Ready(next.map(|made| made.map(|(values, _)| values)))
    }

    /// The next batch's values, each with its name.
    fn next_named(&mut self) -> Option<Result<impl Iterator<Item = (String, BatchValue)>>> {
        loop {
            if let Poll::Ready(next) = self.poll(Duration::MAX) {
                return Some(next?.map(|values| self.names.iter().cloned().zip(values)));
            }
        }
    }

    /// Yields each batch's tensors, and beside them its [`Output::arrow`](crate::loader::Output::arrow)
    /// columns, which the epoch itself leaves out.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{ArrayRef, Float32Array, RecordBatch, StringArray, cast::AsArray};
    /// use arrow_device::loader::{Loader, LoaderOptions, Output};
    ///
    /// let batch = RecordBatch::try_from_iter([
    ///     ("x", Arc::new(Float32Array::from(vec![0.5, 1.5])) as ArrayRef),
    ///     ("id", Arc::new(StringArray::from(vec!["a", "b"]))),
    /// ])?;
    /// let options = LoaderOptions::new(2).output(Output::column("x")).output(Output::arrow("id"));
    /// for batch in Loader::from_table(batch.into(), options)?.epoch(0)?.with_arrow() {
    ///     let (tensors, columns) = batch?;
    ///     assert_eq!(tensors["x"].as_slice::<f32>()?, [0.5, 1.5]);
    ///     assert_eq!(columns["id"].as_string::<i32>().value(1), "b");
    /// }
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn with_arrow(
        mut self,
    ) -> impl Iterator<Item = Result<(HashMap<String, Tensor>, RecordBatch)>> + Send {
        fn sort(
            values: impl Iterator<Item = (String, BatchValue)>,
        ) -> Result<(HashMap<String, Tensor>, RecordBatch)> {
            let (mut tensors, mut columns, mut rows) = (HashMap::new(), (vec![], vec![]), 0);
            for (name, value) in values {
                match value {
                    BatchValue::Tensor(tensor) => {
                        rows = tensor.shape()[0];
                        tensors.insert(name, tensor);
                    }
                    BatchValue::Arrow(field, array) => {
                        rows = array.len();
                        columns.extend([(field, array)]);
                    }
                }
            }
            let (schema, options) = (Schema::new(columns.0), RecordBatchOptions::new());
            let options = options.with_row_count(Some(rows));
            Ok((tensors, RecordBatch::try_new_with_options(schema.into(), columns.1, &options)?))
        }
        std::iter::from_fn(move || Some(self.next_named()?.and_then(sort)))
    }

    /// Ends the epoch, and returns its thread, which may still be in a read.
    pub(crate) fn stop(&mut self) -> Option<JoinHandle<()>> {
        self.stop.store(true, Ordering::Relaxed);
        match std::mem::replace(&mut self.state, EpochState::Ended) {
            EpochState::Prefetching(.., thread) => Some(thread),
            _ => None,
        }
    }
}

/// The next batch, from the thread or from the `helper`.
fn receive(
    receiver: &Receiver<Option<Result<Made>>>,
    mut helper: Option<&mut Helper>,
    patience: Duration,
) -> Result<Result<Made>, RecvTimeoutError> {
    let batch = loop {
        if let Some(batch) = helper.as_deref_mut().and_then(Helper::take_own) {
            break batch;
        }
        let sent = match receiver.try_recv() {
            // The thread has the next batch ready, and only has to wake.
            Ok(None) => receiver.recv_timeout(patience)?,
            Ok(batch) => batch,
            Err(_) if helper.as_deref_mut().is_some_and(Helper::help) => None,
            Err(_) => receiver.recv_timeout(patience)?,
        };
        if let Some(batch) = sent {
            break batch;
        }
    };
    helper.into_iter().for_each(Helper::advance);
    Ok(batch)
}

impl Iterator for Epoch {
    type Item = Result<HashMap<String, Tensor>>;

    fn next(&mut self) -> Option<Self::Item> {
        let tensor = |(name, value)| match value {
            BatchValue::Tensor(tensor) => Some((name, tensor)),
            BatchValue::Arrow(..) => None,
        };
        Some(self.next_named()?.map(|values| values.filter_map(tensor).collect()))
    }

    /// For a table or files, the upper bound is exact unless there is an error.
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
