//! Collecting the chunks of a column under one row type.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Field, FieldRef};
use smallvec::SmallVec;

use super::chunk::Chunk;
use super::survey::{Goal, Survey, is_complete};
use crate::array::types::stands_for;
use crate::array::{DeviceArray, Node, Region};
use crate::column::fault::{Outcome, Problem, allow_stop};
use crate::column::row_type::{Conflict, RowType};
use crate::column::schema::{ColumnLayout, Encoding};
use crate::column::walk::Place;
use crate::device::Device;
use crate::error::{Error, Label, Origin, Result, brief};
use crate::layout::{Axes, checked_size, overlaps};
use crate::memory::AnyBackend;
use crate::tensor::Options;

/// Whether a column's outermost lists have to be equally long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RowShapes {
    Uniform,
    Ragged,
}

/// Learns from some rows of a chunk that the host can read. Unless nothing is left to learn, it returns
/// the stored axes as far as they are known, and how many of them are ragged.
pub(crate) type Learn<'a> =
    dyn FnMut(&Chunk, Range<usize>) -> Result<Option<(Axes<Option<usize>>, usize)>> + 'a;

/// Passes to [`Learn`] the rows of a chunk that may tell an unknown length.
type Scan = fn(&mut Chunk, &Options, &mut Learn<'_>) -> Result<()>;

/// The chunks of a column so far, and the row type that they agree on.
///
/// The row type comes from the caller, else from the fields, else from the first rows that are not null.
#[derive(Clone)]
pub(crate) struct ColumnBuilder {
    field: FieldRef,
    /// The last chunk's field and layout, which the next chunk most likely has too.
    latest: (FieldRef, Arc<ColumnLayout>),
    /// The first layout whose rank is known, which says how many axes are ragged.
    model: Arc<ColumnLayout>,
    row: RowType,
    shapes: RowShapes,
    /// Whether a result has been made, so that the row type can no longer change.
    is_fixed: bool,
    /// Where results belong: the first device that the host cannot read, or else the CPU.
    device: Device,
    /// That device's backend, if it has one.
    backend: Option<Arc<AnyBackend>>,
    /// Empty chunks are left out.
    chunks: SmallVec<[Chunk; 1]>,
    /// The first row of each chunk, and then the number of rows.
    starts: Axes<usize>,
    /// The number that errors give to row 0.
    first_row: usize,
    scan: Scan,
}

impl ColumnBuilder {
    /// No rows yet. The same `options` go to each later call.
    pub(crate) fn new(field: &FieldRef, shapes: RowShapes, options: &Options) -> Result<Self> {
        let layout = ColumnLayout::shared(field, options)?;
        if shapes == RowShapes::Ragged
            && layout.ragged_axes.is_none()
            && layout.encoding != Encoding::Null
        {
            let hint = "its rows are not lists or tensors; `to_tensor` serves it";
            return Err(Error::unsupported(field, hint));
        }
        Ok(Self {
            field: Arc::clone(field),
            row: layout.row.clone(),
            latest: (Arc::clone(field), Arc::clone(&layout)),
            model: layout,
            shapes,
            is_fixed: false,
            device: Device::Cpu,
            backend: None,
            chunks: SmallVec::new(),
            starts: Axes::from_slice(&[0]),
            first_row: 0,
            scan: scan_on_host,
        })
    }

    /// Has `scan` find the rows that tell a shape. By default all of a chunk's offsets are fetched.
    #[cfg(feature = "cuda")]
    pub(crate) fn with_scan(self, scan: Scan) -> Self {
        Self { scan, ..self }
    }

    pub(crate) fn reserve(&mut self, chunks: usize) {
        self.chunks.reserve(chunks);
        self.starts.reserve(chunks);
    }

    /// Appends an array if its row type agrees, and learns from its rows what is still unknown.
    ///
    /// `parents` are the structs that the array is a field of, from the outermost. A row is null where
    /// one of them is.
    pub(crate) fn push(
        &mut self,
        array: DeviceArray,
        parents: &[Node],
        origin: Origin,
        options: &Options,
    ) -> Result<()> {
        let (field, device, mut node) = array.into_parts();
        if field != self.latest.0 {
            let layout = ColumnLayout::new(&field, options);
            self.admit(field, layout, options, origin)?;
        }
        self.device = if self.device == Device::Cpu { device.or_cpu() } else { self.device };
        if device.is_opaque() && device == self.device && self.backend.is_none() {
            self.backend = node.backend();
        }
        if node.len() == 0 {
            return Ok(());
        }
        for parent in parents.iter().rev() {
            node = parent.with_fields(vec![node.into_inner()]).into();
        }
        let under_parents = |layout: &Arc<ColumnLayout>| match parents.len() {
            0 => Arc::clone(layout),
            count => Arc::new(layout.under_structs(count)),
        };
        let mut chunk = Chunk::new(node, under_parents(&self.latest.1), device, options)?;
        if chunk.layout().lacks_rank
            && let Some(rank) = self.rank_of(&mut chunk, options)?
        {
            let field = Arc::clone(&self.latest.0);
            let layout = ColumnLayout::with_rank(&field, options, Some(rank));
            self.admit(field, layout, options, origin)?;
            chunk = chunk.with_layout(under_parents(&self.latest.1));
        }
        let start = self.len();
        let end = checked_size(start.checked_add(chunk.len()))?;
        if !self.is_fixed && !self.knows_shape() {
            (self.scan)(&mut chunk, options, &mut |chunk, rows| {
                self.learn_from(chunk, rows)?;
                Ok((!self.knows_shape()).then(|| (self.item_dims(), self.ragged_axes())))
            })?;
        }
        self.starts.push(end);
        self.chunks.push(chunk);
        Ok(())
    }

    /// Checks a chunk's field against the row type, when that field is not the last chunk's.
    fn admit(
        &mut self,
        field: FieldRef,
        layout: Result<ColumnLayout>,
        options: &Options,
        origin: Origin,
    ) -> Result<()> {
        let layout = layout
            .map_err(|_| mismatch(&self.field, &self.row, &field, None, origin, Conflict::Shape))?;
        let conflict = |conflict| {
            mismatch(&self.field, &self.row, &field, Some(&layout.row), origin, conflict)
        };
        let checked = self.row.check(&layout.row, options.dtype.is_some());
        let was_untyped = self.is_fixed && !self.row.has_dtype() && layout.row.has_dtype();
        if was_untyped && (options.dtype.is_none() || checked.is_err()) {
            return Err(conflict(Conflict::Untyped));
        }
        checked.map_err(conflict)?;
        // Arrow's null type has no lists, even under a stated shape.
        let is_known = |layout: &ColumnLayout| {
            !layout.row.is_open()
                && (layout.encoding != Encoding::Null || layout.ragged_axes.is_some())
        };
        let model = &self.model;
        let is_other_kind = match layout.ragged_axes.zip(model.ragged_axes) {
            None => is_known(&layout) && (layout.ragged_axes.is_none() || is_known(model)),
            // Lists of only nulls would be taken for tensors of whichever rank is learnt later.
            Some(_) if layout.lacks_rank != model.lacks_rank => {
                layout.row.is_open() && model.row.is_open()
            }
            Some((own, first)) => own != first,
        };
        if self.shapes == RowShapes::Ragged && is_other_kind {
            return Err(conflict(Conflict::Shape));
        }
        let layout = Arc::new(layout);
        if !self.is_fixed {
            if !is_known(&self.model) && layout.dims.len() >= self.model.dims.len() {
                self.model = Arc::clone(&layout);
            }
            self.row.complete_from(&layout.row);
        }
        self.latest = (field, layout);
        Ok(())
    }

    fn rank_of(&self, chunk: &mut Chunk, options: &Options) -> Result<Option<usize>> {
        let mut rank = None;
        (self.scan)(chunk, options, &mut |chunk, rows| {
            rank = self.explain(self.len(), first_rank(chunk.rows(), rows))?;
            Ok(rank.is_none().then(|| (Axes::from_slice(&[None]), 0)))
        })?;
        Ok(rank)
    }

    fn learn_from(&mut self, chunk: &Chunk, rows: Range<usize>) -> Result<()> {
        let (ragged, mut dims) = (self.ragged_axes(), self.row.stored_dims());
        let mut survey = Survey::new(self.item_dims(), Goal::Learn);
        let outcome = match self.shapes {
            RowShapes::Uniform => survey.visit(chunk.rows(), rows),
            RowShapes::Ragged => survey.visit_items(chunk.rows(), rows),
        };
        self.explain(self.len(), allow_stop(outcome))?;
        dims[ragged..].copy_from_slice(&survey.into_dims()[ragged..]);
        self.row.set_stored_dims(&dims);
        Ok(())
    }

    /// Checks the length of every list in the latest chunk, if that has rows from `row` on. Otherwise
    /// lists are checked as they are read.
    pub(crate) fn check_lengths_from(&self, row: usize) -> Result<()> {
        let (Some(chunk), RowShapes::Uniform, true) =
            (self.chunks.last(), self.shapes, row < self.len())
        else {
            return Ok(());
        };
        if chunk.dense_slots(0..0, 0).is_some() || self.row.shape().is_empty() {
            return Ok(());
        }
        let mut survey =
            Survey::new(self.item_dims(), Goal::Check { refuses_nulls_from: usize::MAX });
        self.explain(row, survey.visit(chunk.rows(), 0..chunk.len()))
    }

    /// The stored axes, of which the ragged ones count as 1.
    pub(crate) fn item_dims(&self) -> Axes<Option<usize>> {
        let mut dims = self.row.stored_dims();
        dims[..self.ragged_axes()].fill(Some(1));
        dims
    }

    /// How many of the stored axes may differ from row to row.
    #[inline]
    pub(crate) fn ragged_axes(&self) -> usize {
        if self.shapes == RowShapes::Ragged { self.model.ragged_axes.unwrap_or(0) } else { 0 }
    }

    /// Whether the ragged rows are tensors, and not lists.
    pub(crate) fn has_shapes(&self) -> bool {
        !self.lacks_lists() && self.model.has_shapes()
    }

    /// Whether later rows could tell no length that is still unknown.
    pub(crate) fn knows_shape(&self) -> bool {
        !self.row.shape().contains(&None) || is_complete(&self.item_dims())
    }

    /// Whether later chunks could tell nothing more at all.
    pub(crate) fn knows_row_type(&self) -> bool {
        self.is_fixed || (self.knows_shape() && !self.row.is_open() && !self.lacks_lists())
    }

    /// Whether the rows are to be ragged, and only Arrow's null type has been seen.
    pub(crate) fn lacks_lists(&self) -> bool {
        self.shapes == RowShapes::Ragged && self.model.ragged_axes.is_none()
    }

    /// Ends the learning, so that every result from now on has the same type.
    pub(crate) fn fix_row_type(&mut self) -> Result<()> {
        if self.lacks_lists() {
            let hint = "nothing says that its rows are lists; cast it to a list type";
            return Err(Error::unsupported(&self.field, hint));
        }
        if !std::mem::replace(&mut self.is_fixed, true) {
            self.row.close(self.ragged_axes());
        }
        Ok(())
    }

    /// The error for a stream whose rows so far have not told its shape.
    pub(crate) fn unknown_shape(&self) -> Error {
        Error::invalid(format!(
            "{} is {:?}, and its first {} rows hold no list that tells the rest; state its `shape`, or raise the `window`",
            Label(self.field.name()),
            self.row,
            self.len(),
        ))
    }

    /// A builder with only these `rows`. Errors still count rows from the column's start.
    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        let (mut list, mut starts) = (SmallVec::new(), Axes::from_slice(&[0]));
        for (index, part) in self.parts(rows.clone()) {
            let chunk = &self.chunks[index];
            starts.push(starts[list.len()] + part.len());
            list.push(chunk.slice(part));
        }
        let (field, latest, model) = (self.field.clone(), self.latest.clone(), self.model.clone());
        let (row, first_row) = (self.row.clone(), self.first_row + rows.start);
        let backend = self.backend.clone();
        Self { field, latest, model, row, backend, chunks: list, starts, first_row, ..*self }
    }

    /// Drops the chunks that end by `row`.
    pub(crate) fn drop_before(&mut self, row: usize) {
        let count = self.starts[1..].partition_point(|&end| end <= row);
        let rows = self.starts[count];
        self.chunks.drain(..count);
        self.starts.drain(..count);
        self.starts.iter_mut().for_each(|start| *start -= rows);
        self.first_row += rows;
    }

    /// Whether any buffer of any chunk passes `test`.
    pub(crate) fn any_buffer(&self, test: &mut dyn FnMut(&Region) -> bool) -> bool {
        self.chunks.iter().any(|chunk| chunk.node().any_buffer(test))
    }

    pub(crate) fn field(&self) -> &FieldRef {
        &self.field
    }

    #[inline]
    pub(crate) fn row_type(&self) -> &RowType {
        &self.row
    }

    /// The layout of the column's field, or if that is Arrow's null type, of the first chunk with a real type.
    pub(crate) fn model(&self) -> &ColumnLayout {
        &self.model
    }

    pub(crate) fn device(&self) -> Device {
        self.device
    }

    pub(crate) fn backend(&self) -> Option<Arc<AnyBackend>> {
        self.backend.clone()
    }

    /// The number of rows.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.starts[self.chunks.len()]
    }

    #[inline]
    pub(crate) fn chunks(&self) -> &[Chunk] {
        &self.chunks
    }

    /// The chunks, for moving their buffers between devices.
    pub(crate) fn chunks_mut(&mut self) -> &mut [Chunk] {
        &mut self.chunks
    }

    /// The first row of each chunk, and then the number of rows.
    #[inline]
    pub(crate) fn starts(&self) -> &[usize] {
        &self.starts
    }

    /// The index of each chunk that has some of `rows`, and those rows counted from its start.
    #[inline]
    pub(crate) fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        overlaps(&self.starts, rows)
    }

    /// Turns a fault that counts rows from `start` into an error that names the column.
    #[inline]
    pub(crate) fn explain<T>(&self, start: usize, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|fault| fault.into_error(self.field.name(), self.first_row + start))
    }
}

fn scan_on_host(chunk: &mut Chunk, options: &Options, learn: &mut Learn<'_>) -> Result<()> {
    if chunk.is_away() {
        chunk.fetch(false, options)?;
    }
    learn(chunk, 0..chunk.len()).map(drop)
}

/// The rank of the first tensor that is not null.
fn first_rank(place: Place<'_>, rows: Range<usize>) -> Outcome<Option<usize>> {
    let mut rank = None;
    allow_stop(place.for_each_list(rows, &mut |level, mut slots| {
        let Some(slot) = slots.find(|&slot| !level.is_null(slot)) else { return Ok(()) };
        rank = level.stored_shape(slot)?.map(|shape| shape.len());
        Problem::Stop.at(slot)
    }))?;
    Ok(rank)
}

/// Checks that a column whose field was `first` may have the field `later` in the batch or file `origin`.
/// Differences that an option could settle are left to the call that reads the column.
pub(crate) fn check_fields(first: &FieldRef, later: &FieldRef, origin: Origin) -> Result<()> {
    if first == later {
        return Ok(());
    }
    match (RowType::of(first), RowType::of(later)) {
        (Ok(row), Ok(other)) => row
            .check(&other, true)
            .map_err(|conflict| mismatch(first, &row, later, Some(&other), origin, conflict)),
        (Ok(row), Err(_))
            if row.has_dtype() && !stands_for(first.data_type(), later.data_type()) =>
        {
            Err(mismatch(first, &row, later, None, origin, Conflict::Shape))
        }
        _ => Ok(()),
    }
}

#[cold]
fn mismatch(
    first: &Field,
    row: &RowType,
    later: &Field,
    other: Option<&RowType>,
    origin: Origin,
    conflict: Conflict,
) -> Error {
    let advice = match conflict {
        Conflict::Element => "give a `dtype` to read both as one",
        Conflict::Untyped => "state its `dtype` and `shape`, or raise the `window`",
        Conflict::Clock => "cast them to one unit first",
        Conflict::Shape | Conflict::Axes => "convert them to one type first, or read them apart",
    };
    let rows = other.map_or(String::new(), |other| format!(" with rows of {other:?}"));
    let reason = format!(
        "{origin} has it as {}{rows}, where it has been {} with rows of {row:?}; {advice}",
        brief(later.data_type()),
        brief(first.data_type()),
    );
    Error::MalformedColumn { column: first.name().clone(), reason }
}
