//! An epoch that has its source and its destination, and can be started at any step.

use std::sync::Arc;

use super::destination::Destination;
use super::epoch::{Epoch, Progress};
use super::schedule::Schedule;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::threads::max_threads;
use crate::loader::options::LoaderOptions;
use crate::loader::order::{Shuffle, Steps};
use crate::loader::source::{
    BatchStream, FragmentWindows, Resources, Source, StreamWindows, TableWindows,
};
use crate::loader::state::Position;
use crate::loader::window::assemble::Assembler;
use crate::loader::window::{Turns, Windows};

pub(crate) struct Prepared {
    pub(in crate::loader) source: Source,
    /// Without one, an epoch of a stream has no rows.
    pub(in crate::loader) stream: Option<(BatchStream, Assembler)>,
    pub(in crate::loader) options: LoaderOptions,
    pub(in crate::loader) destination: Destination,
    pub(in crate::loader) resources: Resources,
}

impl Prepared {
    #[cfg(feature = "extension-module")]
    pub(crate) fn excess(&self) -> Arc<std::sync::OnceLock<usize>> {
        Arc::clone(&self.resources.excess)
    }

    /// Takes the step of `start`, and every `stride`th after it.
    pub(crate) fn start(self, start: Position, stride: usize) -> Result<Epoch> {
        let Self { source, stream, options, destination, resources } = self;
        // Files keep the other cores busy, and uploads have to be queued in order.
        let is_helped = matches!(source, Source::Table(..))
            && options.device == Device::Cpu
            && max_threads() > 1;
        let is_for_cuda = !matches!(options.device, Device::Cpu | Device::Other(_));
        let shuffle = options.shuffle.then(|| Shuffle::of_epoch(start.seed, start.epoch));
        let (LoaderOptions { rank, prefetch, .. }, stop) = (options.clone(), Arc::default());
        let turns = Turns { first: start.step, stride };
        let left = |steps: Steps| steps.of_rank(rank).saturating_sub(start.step).div_ceil(stride);
        let buckets = options
            .bucket_output()
            .map(|it| (it, options.steps_per_window(options.rows_per_run())));
        let (names, remaining, windows): (_, _, Option<Box<dyn Windows>>) = match (source, stream) {
            (Source::Table(opened, names, steps), _) => {
                let windows = TableWindows { opened, steps, rank, shuffle, buckets };
                (names, Some(left(steps)), Some(Box::new(windows)))
            }
            (Source::Fragments(source, steps), _) => {
                let (names, stop) = (source.names().to_vec(), Arc::clone(&stop));
                let windows = FragmentWindows::new(
                    (source, steps),
                    &options,
                    shuffle,
                    turns,
                    resources,
                    stop,
                );
                (names, Some(left(steps)), Some(Box::new(windows)))
            }
            (Source::Stream(_), Some(stream)) => {
                let (names, stop) = (stream.1.names().to_vec(), Arc::clone(&stop));
                let windows =
                    StreamWindows::new(stream, options, shuffle, resources.scratch, stop)?;
                (names, None, Some(Box::new(windows)))
            }
            (Source::Stream(_), None) => (Vec::new(), Some(0), None),
        };
        let schedule = Schedule::new(windows, turns, destination);
        let helper = is_helped.then(|| schedule.helper());
        let mut epoch = Epoch::start(
            (schedule, helper),
            names,
            prefetch,
            remaining,
            Progress::new(start),
            stop,
        )?;
        epoch.is_for_cuda = is_for_cuda;
        Ok(epoch)
    }
}
