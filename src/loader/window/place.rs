//! Writing each row from its decoder straight to its place in its batch.
//!
//! A tile goes through the same jobs as any other rows, and says nothing of a fault. The window is then read again
//! and kept as it is stored, so that the fault is reported at its batch.

use std::ops::Range;
use std::sync::Arc;

use super::assemble::Assembler;
use super::opened::{BatchValue, Opened};
use crate::column::Selection;
use crate::error::{Origin, Result};
use crate::loader::parallel;
use crate::memory::Allocator;
use crate::table::batch::Batch;
use crate::tensor::scatter::{Scatter, row_bytes};
use crate::tensor::{Options, Tensor};

/// So many bytes of rows are converted at a time, and stay in the cache until they are placed.
const TILE_BYTES: usize = 256 << 10;
/// Fewer are gathered before another thread has started.
const BYTES_OF_A_THREAD: usize = 1 << 20;

/// The outputs of a loader, if each has rows of one known size.
pub(in crate::loader) struct Placer {
    assembler: Assembler,
    models: Vec<Tensor>,
    /// For tiles, and for batches.
    tiles: Options,
    results: Arc<dyn Allocator>,
}

fn tensors(opened: &Opened, rows: Range<usize>, options: &Options) -> Option<Vec<Tensor>> {
    let values = opened.make(&Selection::Range(rows), options).ok()?;
    values
        .into_iter()
        .map(|it| if let BatchValue::Tensor(it) = it { Some(it) } else { None })
        .collect()
}

/// The bytes of a row of all outputs, as far as their types tell.
pub(in crate::loader) fn output_bytes(mut assembler: Assembler) -> usize {
    let end = assembler.len();
    let values = assembler
        .open(end..end, None)
        .and_then(|it| it.make(&Selection::Range(0..0), &Options::new()));
    let bytes =
        |value: &BatchValue| if let BatchValue::Tensor(it) = value { row_bytes(it) } else { 0 };
    values.iter().flatten().map(bytes).fold(0, usize::saturating_add)
}

impl Placer {
    /// Rows that are far larger than their `stored` bytes, such as short ones padded to a great length, are better kept.
    pub(in crate::loader) fn suits(assembler: &Assembler, stored: usize) -> bool {
        assembler.has_fixed_rows() && output_bytes(assembler.clone()) / 4 <= stored + 16
    }

    pub(in crate::loader) fn new(
        mut assembler: Assembler,
        scratch: Arc<dyn Allocator>,
        results: Arc<dyn Allocator>,
    ) -> Option<Self> {
        let (end, tiles) = (assembler.len(), Options::new().allocator(scratch));
        let models = tensors(&assembler.open(end..end, None).ok()?, 0..0, &tiles)?;
        (!models.is_empty()).then_some(Self { assembler, models, tiles, results })
    }

    /// See [`Scatter::new`].
    pub(in crate::loader) fn window(
        &self,
        rows: usize,
        batches: impl Iterator<Item = impl Iterator<Item = usize>>,
    ) -> Result<Scatter> {
        Scatter::new(rows, batches, &self.models, Arc::clone(&self.results))
    }

    /// The window's batches, if every row has been placed.
    pub(in crate::loader) fn finish(
        &self,
        window: &Scatter,
        threads: usize,
    ) -> Option<Result<Vec<Vec<Tensor>>>> {
        window.is_complete().then(|| {
            let threads = threads.min(window.narrow_bytes() / BYTES_OF_A_THREAD);
            let outputs = parallel::each(self.models.len(), threads, |output| window.take(output))?;
            let count = outputs.first().map_or(0, Vec::len);
            let mut outputs = Vec::from_iter(outputs.into_iter().map(Vec::into_iter));
            Ok((0..count).map(|_| outputs.iter_mut().flat_map(Iterator::next).collect()).collect())
        })
    }

    /// Places some `rows` of a batch. The first has these numbers in the window and in the source.
    pub(in crate::loader) fn place(
        &self,
        window: &Scatter,
        batch: &Batch,
        rows: Range<usize>,
        [first, source_row]: [usize; 2],
    ) -> Option<()> {
        let (mut assembler, len) = (self.assembler.clone(), rows.len());
        let start = assembler.len();
        assembler.push_batch(batch, rows, source_row, Origin::Fragment).ok()?;
        let opened = assembler.open(start..start + len, None).ok()?;
        // Many outputs are converted one after the other, so the largest decides.
        let step =
            (TILE_BYTES / self.models.iter().map(row_bytes).max().unwrap_or(0).max(8)).max(1);
        (0..len).step_by(step).try_for_each(|row| {
            let end = len.min(row + step);
            window.write(first + row..first + end, &tensors(&opened, row..end, &self.tiles)?)
        })
    }
}
