//! A ragged column as values plus offsets.

use crate::array::Node;
use crate::column::fault::{Outcome, Problem, malformed, relocate};
use crate::column::input::{ResolvedColumn, Selection};
use crate::column::job::{Arrangement, Items, Job};
use crate::column::schema::{Extents, Link};
use crate::column::walk::RaggedRow;
use crate::dtype::DType;
use crate::error::{CopyReason, Result};
use crate::memory::vec_with_capacity;
use crate::tensor::{CopyPolicy, Options, Tensor};

impl ResolvedColumn {
    /// The values, the offsets and, for tensors, the shapes. The last two are on the host, where they are read.
    pub(crate) fn to_ragged_parts(
        &self,
        options: &Options,
    ) -> Result<(Tensor, Tensor, Option<Tensor>)> {
        if self.is_away() {
            return self.fetched(false, options)?.to_ragged_parts(options);
        }
        let input = self.input();
        let (rows, axes, model) = (input.len(), input.ragged_axes(), input.model());
        let (values, items, extents) = self.join(self.all(), options)?;

        let (stored_offsets, stored_shapes) = self
            .stored_integers()
            .filter(|_| options.copy != CopyPolicy::Always && items.run.is_ok())
            .unwrap_or_default();
        let copy = |integers, shape: &[usize], dtype| own_tensor(integers, shape, dtype, options);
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
            return Ok((values, offsets, None));
        }
        values.check_rank(1)?;
        let shapes = stored_shapes.map_or_else(|| copy(extents, &[rows, axes], DType::I32), Ok)?;
        Ok((values, offsets, Some(shapes)))
    }

    /// Like [`to_ragged_parts`](Self::to_ragged_parts) for some `rows` on the host, with `i64` offsets.
    pub(crate) fn take_ragged(
        &self,
        rows: Selection<'_>,
        options: &Options,
    ) -> Result<(Tensor, Tensor, Option<Tensor>)> {
        let (len, axes) = (rows.len(), self.input().ragged_axes());
        let (values, items, extents) = self.join(rows, options)?;
        let shapes = self
            .input()
            .has_shapes()
            .then(|| own_tensor(extents, &[len, axes], DType::I64, options));
        Ok((
            values,
            own_tensor(items.offsets, &[len + 1], DType::I64, options)?,
            shapes.transpose()?,
        ))
    }

    /// The number of items in each row, on the host. A row that is null or malformed has none.
    pub(crate) fn lengths(&self) -> Result<Vec<usize>> {
        let mut lengths = vec_with_capacity(self.input().len())?;
        for chunk in self.input().chunks() {
            let rows = (0..chunk.len()).map(|row| RaggedRow::find(chunk.rows(), row));
            lengths.extend(rows.map(|row| row.ok().flatten().map_or(0, |it| it.len())));
        }
        Ok(lengths)
    }

    /// The items of `rows` end to end, and what [`measure_rows`](Self::measure_rows) finds.
    fn join(&self, rows: Selection<'_>, options: &Options) -> Result<(Tensor, Items, Vec<i64>)> {
        let (row, axes) = (self.input().row_type(), self.input().ragged_axes());
        let (items, extents) = self.measure_rows(&rows)?;
        let values =
            Job::new(self, rows, Arrangement::Joined(&items), &[items.len()], axes).run(options)?;
        let values = if axes < self.dims().len() { row.arrange(values, 1, axes)? } else { values };
        Ok((values, items, extents))
    }

    /// The offset of each row's items in the result, and for tensors all rows' shapes, end to end.
    fn measure_rows(&self, rows: &Selection<'_>) -> Result<(Items, Vec<i64>)> {
        let input = self.input();
        let axes = if input.model().has_shapes() { input.ragged_axes() } else { 0 };
        let mut extents = vec_with_capacity(rows.len().saturating_mul(axes))?;
        let mut offsets: Vec<i64> = vec_with_capacity(rows.len() + 1)?;
        let (mut run, mut chunk) = (Ok(0..0), 0);
        if let Selection::Range(rows) = rows {
            let mut parts = input.parts(rows.clone());
            chunk = parts.next().map_or(0, |(index, _)| index);
            parts.next().inspect(|_| run = Err(CopyReason::Chunks));
        }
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
        self.for_each_part(rows, |chunk, mut rows| {
            rows.try_for_each(|row| {
                relocate(RaggedRow::find(chunk.rows(), row).and_then(&mut push), |_| row)
            })
        })?;
        Ok((Items { offsets, run: run.map(|slots| (chunk, slots)) }, extents))
    }

    /// Views of the offsets and the shapes, where a single chunk without null rows stores them as a
    /// `Ragged` has them.
    fn stored_integers(&self) -> Option<(Option<Tensor>, Option<Tensor>)> {
        let [chunk] = self.input().chunks() else { return None };
        let (node, kind) = (chunk.rows().node(), chunk.layout().levels.first()?);
        let parts = kind.tensors.as_ref().map_or(&[][..], |_| node.children());
        if parts.iter().chain([node]).any(Node::may_have_nulls)
            || Some(kind.axes.len()) != chunk.layout().ragged_axes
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

/// The `integers` in the memory of the options' allocator.
fn own_tensor(
    integers: Vec<i64>,
    shape: &[usize],
    dtype: DType,
    options: &Options,
) -> Result<Tensor> {
    let options = Options { allocator: options.allocator.clone(), ..Options::new() };
    Tensor::from_vec(integers, shape)?
        .contiguous_with(&options.dtype(dtype).copy(CopyPolicy::Always))
}
