//! The `gather` kernel, which copies or checks chosen rows of one column.

use super::describe::{Described, Reading};
use crate::column::input::Chunk;
use crate::column::schema::Link;
use crate::dtype::DType;
use crate::error::Result;
use crate::kernel::cuda::arguments::{GpuGather, GpuIntegers, GpuNumber, GpuRows};
use crate::kernel::cuda::{GATHER, team_shift};
use crate::memory::cuda::{Launch, Queue};
use crate::tensor::{Options, Tensor};

/// Dictionaries and list views can repeat a list any number of times, and a kernel checks each repeat.
/// Past this many checks the host takes over, since its survey visits each list once.
const MOST_CHECKS: u128 = 1 << 32;

/// A team takes as many short rows as have about this many elements.
const GROUP: usize = 4096;

/// Where a column's rows go.
#[derive(Clone, Copy)]
pub(super) enum Target {
    /// To this address, this many bytes apart.
    Copy(u64, isize),
    /// The rows are only checked, and not copied.
    Check,
}

/// The `gather` kernel for one column, ready to be queued.
pub(super) struct Gathering {
    job: GpuGather,
    /// Whether the indices are in the launch's table, so that their address is still an offset there.
    has_listed_rows: bool,
    pub(super) can_fail: bool,
}

/// Which rows are read.
pub(super) enum Chosen<'a> {
    Range(std::ops::Range<usize>),
    /// Row numbers that the host has checked.
    Listed(Vec<u64>),
    /// Row numbers in a tensor on the same GPU, which the kernel checks.
    Indices(&'a Tensor),
}

impl Chosen<'_> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Range(rows) => rows.len(),
            Self::Listed(rows) => rows.len(),
            Self::Indices(indices) => indices.len(),
        }
    }
}

impl Gathering {
    /// A fault is reported as `key` plus its position among the chosen rows. `None` if there is so much to
    /// check that the host should.
    pub(super) fn new(
        launch: &mut Launch,
        (chunks, reading): (&[Chunk], &Reading),
        (chosen, to): (Chosen<'_>, Target),
        key: usize,
        options: &Options,
    ) -> Result<Option<Self>> {
        let Described { mut column, can_fail, is_dense, is_deep, cells, share } =
            reading.describe(launch, chunks, options)?;
        let (count, number) = (chosen.len(), GpuNumber::of(DType::U64));
        let (first, indices) = match &chosen {
            Chosen::Range(rows) => (rows.start, GpuIntegers::default()),
            Chosen::Listed(rows) => (0, GpuIntegers { address: launch.push(rows), number }),
            Chosen::Indices(indices) => {
                let address =
                    launch.read(&indices.contiguous_with(&options.for_step())?.into_span());
                (0, GpuIntegers { address, number: GpuNumber::of(indices.dtype) })
            }
        };
        let is_grouped = match to {
            _ if !matches!(chosen, Chosen::Range(_)) || reading.width() == 0 => false,
            Target::Copy(_, pitch) => {
                pitch as usize == cells * reading.size() && (is_dense || cells < 32)
            }
            Target::Check => is_dense,
        };
        // A team goes through its chunks one by one, so it should not get many.
        let group =
            if is_grouped { (GROUP / cells).min(count / chunks.len().max(1)).max(1) } else { 1 };
        let writes = matches!(to, Target::Copy(target, _) if target != 0);
        let work = if writes || is_deep { cells } else { 1 };
        column.key = key as u64;
        let team_shift =
            team_shift((group * work).min(1 << 40), if is_dense || group == 1 { share } else { 4 });
        let mut job = GpuGather { group: group as u64, ..Default::default() };
        (job.rows.first, job.rows.count) = (first as u64, count as u64);
        job.rows = GpuRows { team_shift, indices, column, ..job.rows };
        if let Target::Copy(target, pitch) = to {
            (job.rows.target, job.rows.pitch) = (target, pitch as u64);
        }
        let has_listed_rows = matches!(chosen, Chosen::Listed(_));
        let can_fail = can_fail || matches!(chosen, Chosen::Indices(..));
        let is_too_long = !writes && can_fail && count as u128 * work as u128 > MOST_CHECKS;
        Ok((!is_too_long).then_some(Self { job, has_listed_rows, can_fail }))
    }

    /// Makes it a fault if the rows' values do not lie at `address`, `pitch` bytes apart.
    pub(super) fn expect_values(&mut self, address: u64, pitch: usize) {
        (self.job.expected, self.job.expected_pitch) = (address, pitch as u64);
    }

    /// # Safety
    /// The queue is that of the launch that this was made for, which has a report. A target has room
    /// for each row in a buffer that the launch writes.
    pub(super) unsafe fn push(&self, queue: &Queue<'_>) -> Result<()> {
        let mut job = self.job;
        (job.rows.table, job.rows.report) = (queue.table, queue.table);
        if self.has_listed_rows {
            job.rows.indices.address += queue.table;
        }
        if job.rows.target == 0 && !self.can_fail {
            return Ok(());
        }
        let threads = u128::from(job.rows.count.div_ceil(job.group)) << job.rows.team_shift;
        // SAFETY: the kernel checks each row's number, and the column has been described to this launch.
        // The caller vouches for the rest.
        unsafe { queue.push(GATHER, threads, &job) }
    }

    /// Runs this kernel alone. If it can fail, waits for it and returns the key of its fault.
    ///
    /// # Safety
    /// As for [`push`](Self::push).
    pub(super) unsafe fn run(&self, launch: Launch) -> Result<Option<usize>> {
        if self.job.rows.target == 0 && !self.can_fail {
            return Ok(None);
        }
        // SAFETY: passed on from the caller.
        let report = launch.run(|queue| unsafe { self.push(queue) })?;
        if self.can_fail { Ok(report.read()?.0) } else { Ok(None) }
    }
}

/// How the ragged rows of some chunks are shared among threads, if an item has this many `cells`.
pub(super) struct Workload {
    /// The cells of an average row, if no items are shared.
    pub(super) per_row: usize,
    /// Whether sharing could make so many cells that the host should check them.
    pub(super) is_too_long: bool,
}

impl Workload {
    pub(super) fn new(chunks: &[Chunk], cells: usize) -> Self {
        let (mut rows, mut stored, mut most) = (0_u128, 0_u128, 0_u128);
        for chunk in chunks {
            let (mut node, mut is_shared) = (chunk.node(), false);
            for level in &chunk.layout().levels {
                node = level.path().fold(node, |node, child| &node.children()[child]);
                is_shared |= matches!(level.link, Link::Dictionary(_) | Link::ListView(_));
                if !level.is_transparent {
                    break;
                }
            }
            let (len, items) = (chunk.len() as u128, node.len() as u128);
            (rows, stored) = (rows + len, stored + items);
            most = most.saturating_add(if is_shared { items * len } else { items });
        }
        let per_row =
            stored.saturating_mul(cells as u128).min(MOST_CHECKS).div_ceil(rows.max(1)) as usize;
        Self { per_row, is_too_long: most.saturating_mul(cells as u128) > MOST_CHECKS }
    }
}
