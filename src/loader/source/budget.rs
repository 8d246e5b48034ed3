//! How many rows an epoch over fragments holds, and at how many places it reads.

use super::Counted;
use super::fragments::Sizes;
use crate::error::{Error, Result};
use crate::kernel::threads::max_threads;
use crate::loader::options::LoaderOptions;
use crate::loader::window::place::{Placer, output_bytes};
use crate::memory::vec_with_capacity;

/// Without `memory`: what the windows of an unshuffled epoch and the open fragments of any may hold, and what a
/// shuffled one may hold without a warning.
const UNSHUFFLED_BYTES: usize = 256 << 20;
const READER_BYTES: usize = 512 << 20;
const QUIET_BYTES: usize = 2 << 30;
/// Fragments that can be opened anywhere are read at this many places at least, and any at this many at most.
const PLACES: [usize; 2] = [64, 512];
/// For each row of a window, its place in the order.
const ORDER_BYTES: usize = 24;

/// What `memory` has chosen for each run. The order depends on it, so a state stores it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choice {
    pub(crate) window: usize,
    pub(crate) places: usize,
}

/// What the source's sizes allow.
#[derive(Clone, Copy)]
pub(in crate::loader) struct Budget {
    sizes: Sizes,
    /// What a row of a window takes, and one of a batch.
    row: usize,
    output: usize,
    seeks: bool,
}

fn mebibytes(bytes: usize) -> usize {
    bytes.div_ceil(1 << 20)
}

impl Budget {
    /// `None` where that would take a read, and no `memory` asks for one.
    pub(in crate::loader) fn new(
        source: &Counted,
        options: &LoaderOptions,
    ) -> Result<Option<Self>> {
        if source.catalog().sizes.is_none() && options.memory.is_none() {
            return Ok(None);
        }
        let (sizes, assembler) = (source.sizes()?, source.assembler());
        let is_placed = source.catalog().sizes.is_some()
            && options.bucket_by.is_none()
            && Placer::suits(&assembler, sizes.row);
        let output = output_bytes(assembler);
        // A window that is kept as it is stored may also have a copy of its matrix.
        let row = if is_placed {
            output.max(sizes.row)
        } else {
            sizes.row.saturating_add(output.min(sizes.row) / 2)
        };
        let seeks = source.catalog().fragments.iter().all(|it| it.seeks || it.rows == 0);
        // A pool rounds sizes up by as much as an eighth.
        Ok(Some(Self {
            sizes,
            row: row.saturating_add(row / 8 + ORDER_BYTES),
            output: output.max(sizes.row),
            seeks,
        }))
    }

    /// What is held beside the windows and the open fragments.
    fn fixed(&self, batch_rows: usize, options: &LoaderOptions) -> usize {
        self.output
            .saturating_mul(batch_rows)
            .saturating_mul(options.prefetch + 2)
            .saturating_add(self.sizes.fixed)
    }

    /// The same for every rank, and with `splits` for every world size. It does not depend on the machine.
    pub(in crate::loader) fn choose(
        &self,
        memory: usize,
        rows: usize,
        options: &LoaderOptions,
    ) -> Result<Choice> {
        let (runs, each) = (options.splits.unwrap_or(1), options.rows_per_run());
        let (fixed, reader) =
            (self.fixed(each.saturating_mul(runs), options), self.sizes.reader.max(1));
        // Fragments that can be opened anywhere need a reader only while a thread is at work on them.
        let readers = if self.seeks { 1 } else { runs };
        let steps = self.row.saturating_mul(each).saturating_mul(2 * runs);
        let least = fixed.saturating_add(steps).saturating_add(reader.saturating_mul(readers));
        if memory < least {
            return Err(Error::invalid(format!(
                "a `memory` of {memory} bytes cannot hold one page of each column and the batches in flight; give at least {}MiB",
                mebibytes(least)
            )));
        }
        let (room, of_a_run) = (memory - fixed, rows.div_ceil(options.runs()).max(1));
        let for_readers = (room / 3 / reader).clamp(readers, (room - steps) / reader);
        let left = |readers: usize| (room - readers * reader) / runs / self.row;
        let cap = options.window.unwrap_or(usize::MAX).max(1);
        if of_a_run <= left(for_readers.min(4 * readers)) && of_a_run <= cap {
            return Ok(Choice { window: of_a_run, places: (for_readers / runs).clamp(1, 4) });
        }
        let window = (left(for_readers) / 2 / each * each).max(each).min(cap);
        let places = (for_readers / runs).clamp(if self.seeks { PLACES[0] } else { 1 }, PLACES[1]);
        Ok(Choice { window, places: places.min(window).max(1) })
    }

    /// The rows in a window of an unshuffled epoch without `memory`.
    pub(in crate::loader) fn unshuffled_window(&self, options: &LoaderOptions) -> usize {
        let fitting = UNSHUFFLED_BYTES / 2 / self.row / options.own_runs();
        options.window_rows().min(fitting / options.rows_per_run() * options.rows_per_run())
    }

    /// How many fragments may be open at once, beside windows of so many rows in all.
    pub(in crate::loader) fn readers(&self, held_rows: usize, options: &LoaderOptions) -> usize {
        let held = self
            .row
            .saturating_mul(held_rows)
            .saturating_add(self.fixed(options.batch_size, options));
        match options.memory {
            _ if !self.seeks => usize::MAX,
            Some(memory) => memory.saturating_sub(held) / self.sizes.reader.max(1),
            None => (READER_BYTES / self.sizes.reader.max(1)).max(max_threads()),
        }
        .max(1)
    }

    /// What the windows of a shuffled epoch without `memory` hold, if that deserves a warning.
    pub(in crate::loader) fn excess(&self, rows: usize, options: &LoaderOptions) -> Option<usize> {
        let own = options
            .window_rows()
            .saturating_mul(2 * options.own_runs())
            .min(rows.div_ceil(options.world_size));
        Some(own.saturating_mul(self.row)).filter(|&it| {
            it > QUIET_BYTES
                && (options.shuffle || options.bucket_by.is_some())
                && options.memory.is_none()
        })
    }
}

pub(in crate::loader) fn warning(bytes: usize) -> String {
    format!("an epoch will hold about {}MiB; set `memory` to choose how much", mebibytes(bytes))
}

/// A decoder aborts where it cannot allocate, so an epoch that needs this much finds out first.
pub(in crate::loader) fn check_room(bytes: usize) -> Result<()> {
    vec_with_capacity::<u8>(bytes).map(|room| drop(std::hint::black_box(room)))
}

pub(crate) fn overrun(bytes: usize) -> String {
    format!(
        "some rows are larger than expected, so the loader holds {}MiB, which is more than its `memory`; lower the `window`",
        mebibytes(bytes)
    )
}
