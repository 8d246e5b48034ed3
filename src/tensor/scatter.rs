//! Filling many tensors from many threads, each row at a place that is known before the row is.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError};

use super::Tensor;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::kernel::{Isa, gather};
use crate::memory::{Allocator, Block, Request, vec_with_capacity};
use crate::ptr::SharedPtr;

/// Rows of at most this many bytes share their cache lines, which the threads would keep taking from each other.
/// So they are written in the order of their arrival, and gathered at the end.
const NARROW: usize = 32;

const NOWHERE: [u32; 2] = [u32::MAX; 2];

/// Batches of tensors whose rows arrive in another order.
pub(crate) struct Scatter {
    rows: usize,
    /// The rows of each batch, end to end, and where each batch lies in that. Only narrow outputs keep the rows.
    picks: Vec<usize>,
    batches: Vec<Range<usize>>,
    /// For wide outputs, each row's batch and its row there, or [`NOWHERE`]. Each such place is given once.
    places: Vec<[u32; 2]>,
    outputs: Vec<Output>,
    allocator: Arc<dyn Allocator>,
    /// Which rows some call has begun to write, and how many have been written.
    claimed: Mutex<Vec<bool>>,
    written: AtomicUsize,
}

struct Output {
    /// A tensor without rows.
    model: Tensor,
    /// One for each batch, or for narrow rows one for them all.
    blocks: Mutex<Vec<Block>>,
    /// Where each block starts.
    targets: Vec<SharedPtr>,
}

/// The bytes of a row of `tensor`.
pub(crate) fn row_bytes(tensor: &Tensor) -> usize {
    tensor.shape()[1..].iter().product::<usize>() * tensor.dtype.size()
}

fn shape_of(model: &Tensor, rows: usize) -> Vec<usize> {
    [&[rows], &model.shape()[1..]].concat()
}

fn allocate(model: &Tensor, rows: usize, allocator: &Arc<dyn Allocator>) -> Result<Block> {
    Block::allocate(
        &Request::new(&shape_of(model, rows), model.dtype, Device::Cpu)?,
        Arc::clone(allocator),
    )
}

impl Scatter {
    /// For fewer than 2³² `rows`. Each of `batches` lists those that it takes, and no row is listed twice.
    pub(crate) fn new(
        rows: usize,
        batches: impl Iterator<Item = impl Iterator<Item = usize>>,
        models: &[Tensor],
        allocator: Arc<dyn Allocator>,
    ) -> Result<Self> {
        assert!(rows < u32::MAX as usize);
        let (mut picks, mut claimed) = (vec_with_capacity(rows)?, vec_with_capacity(rows)?);
        claimed.resize(rows, false);
        let batches = Vec::from_iter(batches.map(|own| {
            let start = picks.len();
            own.for_each(|row| picks.push(row));
            start..picks.len()
        }));
        let mut places = Vec::new();
        if models.iter().any(|it| row_bytes(it) > NARROW) {
            places = vec_with_capacity(rows)?;
            places.resize(rows, NOWHERE);
            for (batch, own) in
                (0..u32::try_from(batches.len()).expect("each has a row")).zip(&batches)
            {
                for (place, &row) in (0..).zip(&picks[own.clone()]) {
                    assert!(std::mem::replace(&mut places[row], [batch, place]) == NOWHERE);
                }
            }
        }
        if models.iter().all(|it| row_bytes(it) > NARROW) {
            picks = Vec::new();
        }
        let output = |model: &Tensor| {
            let mut blocks: Vec<Block> = match row_bytes(model) {
                ..=NARROW => vec![allocate(model, rows, &allocator)?],
                _ => batches
                    .iter()
                    .map(|it| allocate(model, it.len(), &allocator))
                    .collect::<Result<_>>()?,
            };
            let start =
                |block: &mut Block| Ok(SharedPtr::new(block.as_uninit_mut()?.as_mut_ptr().cast()));
            let targets = blocks.iter_mut().map(start).collect::<Result<_>>()?;
            Ok(Output { model: model.clone(), blocks: Mutex::new(blocks), targets })
        };
        let outputs = models.iter().map(output).collect::<Result<_>>()?;
        let (claimed, written) = (Mutex::new(claimed), AtomicUsize::new(0));
        Ok(Self { rows, picks, batches, places, outputs, allocator, claimed, written })
    }

    /// Writes these `rows` from one tensor for each model, unless one is not row-major or is unlike its model.
    pub(crate) fn write(&self, rows: Range<usize>, tensors: &[Tensor]) -> Option<()> {
        let bytes = |(tensor, Output { model, .. }): (&Tensor, &Output)| {
            let is_alike = (tensor.dtype, tensor.shape().split_first()?)
                == (model.dtype, (&rows.len(), &model.shape()[1..]));
            (is_alike && tensor.layout.is_contiguous()).then(|| tensor.clone().into_span())
        };
        let sources: Vec<_> =
            tensors.iter().zip(&self.outputs).map(bytes).collect::<Option<_>>()?;
        let sources: Vec<_> =
            sources.iter().map(|it| it.as_slice::<u8>().ok()).collect::<Option<_>>()?;
        (sources.len() == self.outputs.len()).then_some(())?;
        {
            let own =
                &mut self.claimed.lock().unwrap_or_else(PoisonError::into_inner)[rows.clone()];
            assert!(!own.contains(&true), "a row is written twice");
            own.fill(true);
        }
        for (source, Output { model, targets, .. }) in sources.into_iter().zip(&self.outputs) {
            let len = row_bytes(model);
            assert_eq!(source.len(), rows.len() * len);
            // SAFETY: a narrow output's block has room for all rows, and each place is a row of a wide output's block for
            // that batch, which no other row has. No other call has these rows. The blocks are only given up once every
            // row has been counted, which these are not. The source is borrowed, so it is no target.
            unsafe {
                match len {
                    _ if source.is_empty() => {}
                    ..=NARROW => targets[0]
                        .get()
                        .add(rows.start * len)
                        .copy_from_nonoverlapping(source.as_ptr(), source.len()),
                    _ => copy(source, len, &self.places[rows.clone()], targets),
                }
            }
        }
        self.written.fetch_add(rows.len(), Ordering::Release);
        Some(())
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.written.load(Ordering::Acquire) == self.rows
    }

    /// How many bytes [`take`](Self::take) gathers, over all outputs.
    pub(crate) fn narrow_bytes(&self) -> usize {
        self.outputs.iter().map(|it| row_bytes(&it.model)).filter(|&it| it <= NARROW).sum::<usize>()
            * self.rows
    }

    /// Takes out one output's tensor of each batch, once it [is complete](Self::is_complete).
    pub(crate) fn take(&self, output: usize) -> Result<Vec<Tensor>> {
        assert!(self.is_complete());
        let Output { model, blocks, .. } = &self.outputs[output];
        let blocks = std::mem::take(&mut *blocks.lock().unwrap_or_else(PoisonError::into_inner));
        // SAFETY: each of a block's rows is the place of one row, and all of those have been written.
        let mut buffers = blocks.into_iter().map(|block| unsafe { block.assume_init() });
        let (len, mut tensors) = (row_bytes(model), Vec::with_capacity(self.batches.len()));
        let narrow = if len <= NARROW { buffers.next() } else { None };
        for own in &self.batches {
            let buffer = match &narrow {
                Some(all) => allocate(model, own.len(), &self.allocator)?.fill(|out| {
                    if len > 0 {
                        gather::take(
                            Isa::best(),
                            all.as_slice()?,
                            &self.picks[own.clone()],
                            len,
                            len,
                            out,
                        );
                    }
                    Ok::<_, Error>(())
                })?,
                None => buffers.next().expect("an output is taken once"),
            };
            let tensor = Tensor::row_major(buffer, model.dtype, &shape_of(model, own.len()))?;
            tensors.push(Tensor { names: model.names.clone(), ..tensor });
        }
        Ok(tensors)
    }
}

/// # Safety
/// Each place but [`NOWHERE`] is a row of `len` bytes in its target, which nothing else accesses meanwhile.
unsafe fn copy(source: &[u8], len: usize, places: &[[u32; 2]], targets: &[SharedPtr]) {
    let target = |&[batch, row]: &[u32; 2]| {
        Some(targets.get(batch as usize)?.get().wrapping_add(row as usize * len))
    };
    let ahead = (2048 / len).clamp(1, 16);
    for (index, (row, place)) in source.chunks_exact(len).zip(places).enumerate() {
        // A store to a line that is not in the cache holds up all later ones.
        if let Some(later) = places.get(index + ahead).and_then(target) {
            (0..len.min(2048))
                .step_by(64)
                .for_each(|it| gather::prefetch_line(later.wrapping_add(it)));
            gather::prefetch_line(later.wrapping_add(len - 1));
        }
        if let Some(target) = target(place) {
            // SAFETY: passed on from the caller.
            unsafe { target.copy_from_nonoverlapping(row.as_ptr(), len) };
        }
    }
}
