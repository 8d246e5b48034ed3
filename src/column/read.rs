//! A column's rows as one tensor, or as values plus offsets.

use super::device;
use super::fault::{Outcome, Problem, malformed, relocate};
use super::job::{Form, Items, Job};
use super::metadata::TensorMetadata;
use super::ragged::Ragged;
use super::ragged_row::RaggedRow;
use super::reader::{Pick, Reader, Selection};
use super::storage::{Extents, Link};
use crate::array::Node;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Result};
use crate::memory::vec_with_capacity;
use crate::tensor::{CopyPolicy, Options, Tensor};

impl Reader {
    /// Every row.
    pub(crate) fn all(&self) -> Selection<'static> {
        Selection::Range(0..self.chunks().len())
    }

    /// `rows` as a tensor: a view if possible, else as `options` allow.
    pub(crate) fn to_tensor(&self, rows: Selection<'_>, options: &Options) -> Result<Tensor> {
        let outer = [rows.len()];
        self.stacked(Job::new(self, rows, Form::Stacked, &outer, 0), options)
    }

    /// The `picks` as a tensor whose first axes have the shape of their indices.
    pub(super) fn take(
        &self,
        picks: &[Pick],
        shape: &[usize],
        options: &Options,
    ) -> Result<Tensor> {
        let job = Job::new(self, Selection::Picks(picks), Form::Stacked, shape, 0);
        self.chunks().row_type().arrange(job.run(options)?, shape.len(), 0)
    }

    /// The same for a tensor of indices, which stays on its GPU if the column is there too.
    pub(super) fn take_at(&self, indices: &Tensor, options: &Options) -> Result<Tensor> {
        let is_beside =
            indices.device() == self.chunks().device() && indices.device() != Device::Cpu;
        if is_beside
            && !indices.is_empty()
            && indices.buffer.suits_kernels()
            && options.copy != CopyPolicy::Never
            && let Some(rows) = device::take(self, indices, options)?
        {
            return self.chunks().row_type().arrange(rows, indices.rank(), 0);
        }
        self.take(&self.picks_at(indices)?, indices.shape(), options)
    }

    /// False wherever the tensor of all rows needs a fill.
    pub(crate) fn validity(&self, options: &Options) -> Result<Tensor> {
        let job = Job::new(self, self.all(), Form::Stacked, &[self.chunks().len()], 0);
        self.stacked(job.validity(), options)
    }

    fn stacked(&self, job: Job<'_>, options: &Options) -> Result<Tensor> {
        self.chunks().row_type().arrange(job.run(options)?, 1, 0)
    }

    /// All of a ragged column. Its offsets and shapes are on the host, where they are read.
    pub(crate) fn to_ragged(&self, options: &Options) -> Result<Ragged> {
        if self.is_away() {
            return self.fetched(false, options)?.to_ragged(options);
        }
        let (chunks, row) = (self.chunks(), self.chunks().row_type());
        let (rows, axes, model) = (chunks.len(), chunks.ragged_axes(), chunks.model());
        let (items, extents) = self.measure_rows()?;
        let values =
            Job::new(self, self.all(), Form::Joined(&items), &[items.len()], axes).run(options)?;
        let values = if axes < self.dims().len() { row.arrange(values, 1, axes)? } else { values };

        let (stored_offsets, stored_shapes) = self
            .stored_integers()
            .filter(|_| options.copy != CopyPolicy::Always && items.run.is_ok())
            .unwrap_or_default();
        let copy = |integers: Vec<i64>, shape: &[usize], dtype| {
            let options = Options { allocator: options.allocator.clone(), ..Options::new() };
            Tensor::from_vec(integers, shape)?
                .contiguous_with(&options.dtype(dtype).copy(CopyPolicy::Always))
        };
        let outermost = model.levels.iter().find(|level| !level.is_transparent);
        let is_large = i32::try_from(items.len()).is_err()
            || outermost.is_some_and(|level| {
                matches!(level.link, Link::List(DType::I64) | Link::ListView(DType::I64))
            });
        let dtype = if is_large { DType::I64 } else { DType::I32 };
        let offsets = stored_offsets
            .filter(|it| it.dtype() == dtype)
            .map_or_else(|| copy(items.offsets, &[rows + 1], dtype), Ok)?;
        if !model.has_shapes() {
            return Ok(Ragged::of_column(values, offsets, None));
        }
        values.check_rank(1)?;
        let shapes = stored_shapes.map_or_else(|| copy(extents, &[rows, axes], DType::I32), Ok)?;
        let (names, permutation) =
            (row.stored_names().map(<[_]>::to_vec), row.permutation().map(<[_]>::to_vec));
        let metadata = TensorMetadata { shape: Vec::new(), names, permutation };
        Ok(Ragged::of_column(values, offsets, Some((shapes, metadata))))
    }

    /// Where each row's items go, and for tensors the lengths of each row's axes in turn.
    fn measure_rows(&self) -> Result<(Items, Vec<i64>)> {
        let chunks = self.chunks();
        let axes = if chunks.model().has_shapes() { chunks.ragged_axes() } else { 0 };
        let mut extents = vec_with_capacity(chunks.len().saturating_mul(axes))?;
        let mut offsets: Vec<i64> = vec_with_capacity(chunks.len() + 1)?;
        let mut run = if chunks.list().len() > 1 { Err(CopyReason::Chunks) } else { Ok(0..0) };
        offsets.push(0);
        let mut push = |row: Option<RaggedRow<'_>>| -> Outcome {
            let end = offsets[offsets.len() - 1];
            let Some(row) = row else {
                extents.extend(std::iter::repeat_n(0, axes));
                offsets.push(end);
                return self.fill(0).map_or_else(|| Problem::Null.at(0), |_| Ok(()));
            };
            match i64::try_from(row.len()).ok().and_then(|len| end.checked_add(len)) {
                Some(end) => offsets.push(end),
                None => return malformed("the lists' lengths overflow", 0),
            }
            if axes > 0 {
                extents.extend(row.shape()?.iter().map(|&extent| extent as i64));
            }
            match (&mut run, row.slots(0..row.len())) {
                _ if row.sparse.is_some() => run = Err(CopyReason::Encoded),
                (_, slots) if slots.is_empty() => {}
                (Ok(run), slots) if run.start == run.end => *run = slots,
                (Ok(run), slots) if run.end == slots.start => run.end = slots.end,
                (Ok(_), _) => run = Err(CopyReason::NotContiguous),
                (Err(_), _) => {}
            }
            Ok(())
        };
        self.for_each_part(&self.all(), |chunk, mut rows| {
            rows.try_for_each(|row| {
                relocate(RaggedRow::find(chunk, row).and_then(&mut push), |_| row)
            })
        })?;
        Ok((Items { offsets, run }, extents))
    }

    /// Views of the offsets and the shapes, where a single chunk without null rows stores them as a
    /// [`Ragged`] has them.
    fn stored_integers(&self) -> Option<(Option<Tensor>, Option<Tensor>)> {
        let [chunk] = self.chunks().list() else { return None };
        let (node, kind) = (chunk.rows().node(), chunk.storage().levels.first()?);
        let parts = kind.tensors.as_ref().map_or(&[][..], |_| node.children());
        if parts.iter().chain([node]).any(Node::may_have_nulls)
            || Some(kind.axes.len()) != chunk.storage().ragged_axes
        {
            return None;
        }
        let view = |node: &Node, skip: usize, dtype: DType, shape: &[usize]| {
            let buffer = node.buffers()[0]
                .to_buffer()
                .slice((node.offset() + skip) * dtype.size()..)
                .ok()?;
            Tensor::row_major(buffer, dtype, shape).ok().filter(Tensor::is_aligned)
        };
        let (lists, skip) = match &kind.tensors {
            Some(tensors) => (&parts[tensors.values], node.offset()),
            None => (node, 0),
        };
        let offsets = match kind.link {
            Link::List(dtype) if lists.integers(0, dtype).get(skip) == Some(0) => {
                view(lists, skip, dtype, &[node.len() + 1])
            }
            _ => None,
        };
        let shapes = kind.tensors.as_ref().and_then(|tensors| match tensors.extents {
            Extents::List(field, Link::Fixed(rank), dtype @ DType::I32) => {
                let first = (parts[field].offset() + skip) * rank;
                view(&parts[field].children()[0], first, dtype, &[node.len(), rank])
            }
            _ => None,
        });
        Some((offsets, shapes))
    }
}
