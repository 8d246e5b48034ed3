//! Reading parts of fragments on several threads.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread::JoinHandle;

use super::fragments::Batches;
use crate::error::{Error, Result};
use crate::loader::order::FragmentRows;
use crate::table::batch::Batch;
use crate::unwind;

/// Opens these rows of a fragment, and is told whether its batches will be kept.
pub(super) type Open = dyn Fn(usize, Range<usize>, bool) -> Result<Batches> + Send + Sync;

/// Uses up some rows of a batch, the first of which has this number in its fragment.
pub(super) type Sink = Box<dyn Fn(&Batch, Range<usize>, usize) + Send>;

/// A part's rows, as ranges of batches.
pub(super) type Decoded = Vec<(Batch, Range<usize>)>;

/// An open fragment, which one part hands on to the next of its lane.
pub(super) struct OpenFragment {
    fragment: usize,
    batches: Batches,
    /// The latest batch and its first row in the fragment.
    latest: Option<(Batch, usize)>,
    /// The rows that `batches` has still to give.
    unread: Range<usize>,
}

struct Task {
    part: FragmentRows,
    sink: Option<Sink>,
    earlier: Option<Receiver<OpenFragment>>,
    later: Sender<OpenFragment>,
    result: Sender<Result<Decoded>>,
}

/// Threads that take tasks in the order in which they were given. So a task that waits for an earlier
/// one's cursor waits for a thread that is at work.
pub(super) struct Decoders {
    queue: Option<Sender<Task>>,
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<()>>,
    most_threads: usize,
    /// See [`Shared::work`].
    spent: Option<OpenFragment>,
}

struct Shared {
    open: Box<Open>,
    tasks: Mutex<Receiver<Task>>,
    /// Set when the epoch or this is dropped.
    stop: Arc<AtomicBool>,
}

impl Decoders {
    /// With no threads, the work is done by [`wait`](Self::wait).
    pub(super) fn new(open: Box<Open>, most_threads: usize, stop: Arc<AtomicBool>) -> Self {
        let (queue, tasks) = channel();
        let shared = Arc::new(Shared { open, tasks: Mutex::new(tasks), stop });
        Self { queue: Some(queue), shared, threads: Vec::new(), most_threads, spent: None }
    }

    /// Queues a part. It goes on from the `cursor` of its lane if it can, and leaves its own there
    /// if the lane goes on in that fragment. With a `sink`,
    /// its rows go to that, and its result has none.
    pub(super) fn start(
        &mut self,
        part: FragmentRows,
        sink: Option<Sink>,
        cursor: &mut Option<Receiver<OpenFragment>>,
    ) -> Receiver<Result<Decoded>> {
        let ((later, next), (result, decoded)) = (channel(), channel());
        let earlier = std::mem::replace(cursor, Some(next).filter(|_| part.rows.end < part.end));
        let task = Task { part, sink, earlier, later, result };
        _ = self.queue.as_ref().expect("it is taken only on drop").send(task);
        if self.threads.len() < self.most_threads {
            let shared = Arc::clone(&self.shared);
            let thread = std::thread::Builder::new().name("arrow-device-decoder".into());
            self.threads.extend(thread.spawn(move || {
                let mut spent = None;
                while shared.work(&mut spent) {}
            }));
        }
        decoded
    }

    /// The rows of the earliest part that has not been waited for.
    pub(super) fn wait(&mut self, decoded: &Receiver<Result<Decoded>>) -> Result<Decoded> {
        while self.threads.is_empty() {
            match decoded.try_recv() {
                Ok(decoded) => return decoded,
                Err(_) => self.shared.work(&mut self.spent),
            };
        }
        decoded.recv().unwrap_or_else(|_| Err(Error::invalid("a decoding thread has ended")))
    }
}

impl Drop for Decoders {
    /// Waits for reads in progress, which may be inside Python code that must not outlive the epoch's
    /// own thread.
    fn drop(&mut self) {
        self.shared.stop.store(true, Ordering::Relaxed);
        self.queue = None;
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

impl Shared {
    /// Does the next task, and tells whether there was one. The last task's fragment, if no lane wants it, is `spent`.
    /// It stays open until this one has its first batch, so that a dictionary that they share is not read again.
    fn work(&self, spent: &mut Option<OpenFragment>) -> bool {
        let task = self.tasks.lock().unwrap_or_else(PoisonError::into_inner).recv();
        let Ok(Task { part, sink, earlier, later, result }) = task else { return false };
        let decoded = unwind::catch(|| {
            let before = spent.take().filter(|it| it.fragment == part.fragment);
            let (decoded, cursor) = self.read(&part, sink, earlier, before)?;
            *spent = later.send(cursor).err().map(|it| OpenFragment { latest: None, ..it.0 });
            Ok(decoded)
        });
        _ = result.send(decoded.unwrap_or_else(|text| Err(decoder_panic(&text))));
        true
    }

    fn read(
        &self,
        part: &FragmentRows,
        sink: Option<Sink>,
        earlier: Option<Receiver<OpenFragment>>,
        mut spent: Option<OpenFragment>,
    ) -> Result<(Decoded, OpenFragment)> {
        let (FragmentRows { fragment, rows, end, .. }, mut decoded) = (part.clone(), Vec::new());
        let earlier = earlier.and_then(|earlier| earlier.recv().ok());
        self.check_running()?;
        let mut cursor = match earlier.filter(|it| (it.fragment, it.unread.end) == (fragment, end))
        {
            Some(cursor) => cursor,
            None => {
                let batches = (self.open)(fragment, rows.start..end, sink.is_none())?;
                OpenFragment { fragment, batches, latest: None, unread: rows.start..end }
            }
        };
        loop {
            if let Some((batch, first)) = &cursor.latest {
                let (start, end) = (rows.start.max(*first), rows.end.min(cursor.unread.start));
                match &sink {
                    _ if start >= end => {}
                    Some(sink) => sink(batch, start - first..end - first, start),
                    None => decoded.push((batch.clone(), start - first..end - first)),
                }
            }
            if cursor.unread.start >= rows.end {
                break;
            }
            self.check_running()?;
            cursor.advance()?;
            drop(spent.take());
        }
        // Rows past the count would be lost.
        while rows.end == end && cursor.advance()? {}
        Ok((decoded, cursor))
    }

    fn check_running(&self) -> Result<()> {
        match self.stop.load(Ordering::Relaxed) {
            true => Err(Error::invalid("the epoch has been stopped")),
            false => Ok(()),
        }
    }
}

impl OpenFragment {
    /// Takes the next batch, and tells whether there was one.
    fn advance(&mut self) -> Result<bool> {
        self.latest = None;
        match self.batches.next().transpose()? {
            None if self.unread.is_empty() => Ok(false),
            None => Err(miscounted("fewer")),
            Some(batch) if batch.len() > self.unread.len() => Err(miscounted("more")),
            Some(batch) => {
                let first = self.unread.start;
                self.unread.start += batch.len();
                self.latest = Some((batch, first));
                Ok(true)
            }
        }
    }
}

pub(super) fn miscounted(found: &str) -> Error {
    Error::invalid(format!(
        "it gave {found} rows than it was said to have; restore it, or make the loader again"
    ))
}

pub(in crate::loader) fn decoder_panic(text: &str) -> Error {
    Error::invalid(format!("its decoder panicked ({text}); if it is damaged, write it again"))
}
