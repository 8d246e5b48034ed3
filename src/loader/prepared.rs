//! An epoch that has its source and its destination, and can be started at any step.

use std::sync::Arc;

use super::assemble::Assembler;
use super::destination::Destination;
use super::epoch::{Epoch, Progress};
use super::options::LoaderOptions;
use super::order::{Shuffle, Steps};
use super::schedule::{Schedule, Turns, Windows};
use super::source::{BatchStream, FragmentWindows, Source, StreamWindows, TableWindows};
use super::state::Position;
use crate::device::Device;
use crate::error::Result;
use crate::kernel::threads::max_threads;
use crate::memory::Allocator;

pub(crate) struct Prepared {
    pub(super) source: Source,
    /// Without one, an epoch of a stream has no rows.
    pub(super) stream: Option<(BatchStream, Assembler)>,
    pub(super) options: LoaderOptions,
    pub(super) destination: Destination,
    pub(super) scratch: Arc<dyn Allocator>,
}

impl Prepared {
    /// Takes the step of `start`, and every `stride`th after it.
    pub(crate) fn start(self, start: Position, stride: usize) -> Result<Epoch> {
        let Self { source, stream, options, destination, scratch } = self;
        // Files keep the other cores busy, and uploads have to be queued in order.
        let is_helped = matches!(source, Source::Table(..))
            && options.device == Device::Cpu
            && max_threads() > 1;
        let shuffle = options.shuffle.then(|| Shuffle::of_epoch(start.seed, start.epoch));
        let (LoaderOptions { rank, prefetch, .. }, stop) = (options.clone(), Arc::default());
        let turns = Turns { first: start.step, stride };
        let left = |steps: Steps| steps.of_rank(rank).saturating_sub(start.step).div_ceil(stride);
        let (names, remaining, windows): (_, _, Option<Box<dyn Windows>>) = match (source, stream) {
            (Source::Table(opened, names, steps), _) => {
                let windows = TableWindows { opened, steps, rank, shuffle };
                (names, Some(left(steps)), Some(Box::new(windows)))
            }
            (Source::Fragments(source, steps), _) => {
                let (names, stop) = (source.names().to_vec(), Arc::clone(&stop));
                let windows =
                    FragmentWindows::new((source, steps), &options, shuffle, turns, scratch, stop);
                (names, Some(left(steps)), Some(Box::new(windows)))
            }
            (Source::Stream(_), Some(stream)) => {
                let (names, stop) = (stream.1.names().to_vec(), Arc::clone(&stop));
                let windows = StreamWindows::new(stream, options, shuffle, scratch, stop)?;
                (names, None, Some(Box::new(windows)))
            }
            (Source::Stream(_), None) => (Vec::new(), Some(0), None),
        };
        let schedule = Schedule::new(windows, turns, destination);
        let helper = is_helped.then(|| schedule.helper());
        Epoch::start((schedule, helper), names, prefetch, remaining, Progress::new(start), stop)
    }
}
