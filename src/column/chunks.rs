//! Collecting the chunks of a column under one row type.

use std::ops::Range;
use std::sync::Arc;

use arrow_schema::{Field, FieldRef};
use smallvec::SmallVec;

use super::chunk::Chunk;
use super::device::probe::{self, Probed};
use super::fault::{Outcome, Problem, allow_stop};
use super::level::Place;
use super::piece::Piece;
use super::row_type::{Conflict, RowType};
use super::storage::{Encoding, Storage};
use super::survey::{Goal, Survey, is_complete};
use crate::array::Region;
use crate::array::types::stands_for;
use crate::device::Device;
use crate::error::{Error, Label, Origin, Result, brief};
use crate::layout::{Axes, checked_size, overlaps};
use crate::tensor::Options;

/// Whether a column's outermost lists have to be equally long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Rows {
    Uniform,
    Ragged,
}

/// The chunks of a column so far, and the row type that they agree on.
///
/// That comes from the caller, else from the fields, else from the first rows that tell.
#[derive(Clone)]
pub(crate) struct Chunks {
    field: FieldRef,
    /// The latest field that a chunk had, and what it says. The next is likely to have the same.
    latest: (FieldRef, Arc<Storage>),
    /// The first storage whose rank is known, which says how many axes are ragged.
    model: Arc<Storage>,
    row: RowType,
    rows: Rows,
    /// Whether a result has been made, so that the row type can no longer change.
    is_fixed: bool,
    /// Where results belong: the first device that the host cannot read, or else the CPU.
    device: Device,
    /// Empty chunks are left out.
    list: SmallVec<[Chunk; 1]>,
    /// The first row of each chunk, and then the number of rows.
    starts: Axes<usize>,
    /// The number that errors give to row 0.
    first_row: usize,
}

impl Chunks {
    /// No rows yet. The same `options` go to each later call.
    pub(crate) fn new(field: &FieldRef, rows: Rows, options: &Options) -> Result<Self> {
        let storage = Storage::shared(field, options)?;
        if rows == Rows::Ragged
            && storage.ragged_axes.is_none()
            && storage.encoding != Encoding::Null
        {
            let hint = "its rows are not lists or tensors; `to_tensor` serves it";
            return Err(Error::unsupported(field, hint));
        }
        Ok(Self {
            field: Arc::clone(field),
            row: storage.row.clone(),
            latest: (Arc::clone(field), Arc::clone(&storage)),
            model: storage,
            rows,
            is_fixed: false,
            device: Device::Cpu,
            list: SmallVec::new(),
            starts: Axes::from_slice(&[0]),
            first_row: 0,
        })
    }

    /// All of a column.
    pub(crate) fn collect(
        field: &FieldRef,
        pieces: impl IntoIterator<Item = Result<Piece>>,
        rows: Rows,
        options: &Options,
    ) -> Result<Self> {
        let mut chunks = Self::new(field, rows, options)?;
        let pieces = pieces.into_iter();
        chunks.list.reserve(pieces.size_hint().0);
        chunks.starts.reserve(pieces.size_hint().0);
        for (number, piece) in pieces.enumerate() {
            chunks.push(piece?, Origin::Batch(number), options)?;
        }
        Ok(chunks)
    }

    /// Appends a chunk if its row type agrees, and learns from its rows what is still unknown.
    pub(crate) fn push(&mut self, piece: Piece, origin: Origin, options: &Options) -> Result<()> {
        let Piece { field, device, node, parents } = piece;
        if field != self.latest.0 {
            let storage = Storage::new(&field, options);
            self.admit(field, storage, options, origin)?;
        }
        self.device = if self.device == Device::Cpu { device.or_cpu() } else { self.device };
        if node.len() == 0 {
            return Ok(());
        }
        let under_parents = |storage: &Arc<Storage>| match parents {
            0 => Arc::clone(storage),
            count => Arc::new(storage.under_structs(count)),
        };
        let mut chunk = Chunk::new(node, under_parents(&self.latest.1), device, options)?;
        if chunk.storage().lacks_rank
            && let Some(rank) = self.rank_of(&mut chunk, options)?
        {
            let field = Arc::clone(&self.latest.0);
            self.admit(
                Arc::clone(&field),
                Storage::with_rank(&field, options, Some(rank)),
                options,
                origin,
            )?;
            chunk = chunk.with_storage(under_parents(&self.latest.1));
        }
        let start = self.len();
        let end = checked_size(start.checked_add(chunk.len()))?;
        if !self.is_fixed && !self.knows_shape() {
            self.learn_shape(&mut chunk, options)?;
        }
        self.starts.push(end);
        self.list.push(chunk);
        Ok(())
    }

    /// Checks what the field of a chunk says, where that differs from the last chunk's.
    fn admit(
        &mut self,
        field: FieldRef,
        storage: Result<Storage>,
        options: &Options,
        origin: Origin,
    ) -> Result<()> {
        let storage = storage
            .map_err(|_| mismatch(&self.field, &self.row, &field, None, origin, Conflict::Shape))?;
        let conflict = |conflict| {
            mismatch(&self.field, &self.row, &field, Some(&storage.row), origin, conflict)
        };
        let checked = self.row.check(&storage.row, options.dtype.is_some());
        let was_untyped = self.is_fixed && !self.row.has_dtype() && storage.row.has_dtype();
        if was_untyped && (options.dtype.is_none() || checked.is_err()) {
            return Err(conflict(Conflict::Untyped));
        }
        checked.map_err(conflict)?;
        // Arrow's null type has no lists, even under a stated shape.
        let is_known = |storage: &Storage| {
            !storage.row.is_open()
                && (storage.encoding != Encoding::Null || storage.ragged_axes.is_some())
        };
        let model = &self.model;
        let is_other_kind = match storage.ragged_axes.zip(model.ragged_axes) {
            None => is_known(&storage) && (storage.ragged_axes.is_none() || is_known(model)),
            // Lists of only nulls would be taken for tensors of whichever rank is learnt later.
            Some(_) if storage.lacks_rank != model.lacks_rank => {
                storage.row.is_open() && model.row.is_open()
            }
            Some((own, first)) => own != first,
        };
        if self.rows == Rows::Ragged && is_other_kind {
            return Err(conflict(Conflict::Shape));
        }
        let storage = Arc::new(storage);
        if !self.is_fixed {
            if !is_known(&self.model) && storage.dims.len() >= self.model.dims.len() {
                self.model = Arc::clone(&storage);
            }
            self.row.complete_from(&storage.row);
        }
        self.latest = (field, storage);
        Ok(())
    }

    /// The rank of the first tensor that is not null.
    fn rank_of(&self, chunk: &mut Chunk, options: &Options) -> Result<Option<usize>> {
        if chunk.is_away() {
            match probe::first_telling_row(chunk, &[None], 0, options)? {
                Probed::Row(row) => {
                    let excerpt = chunk.excerpt(row..row + 1, false, options)?;
                    return self.explain(self.len(), first_rank(excerpt.rows(), row..row + 1));
                }
                Probed::NoRow => return Ok(None),
                Probed::NoKernels => chunk.fetch(false, options)?,
            }
        }
        self.explain(self.len(), first_rank(chunk.rows(), 0..chunk.len()))
    }

    /// From a GPU, only the rows that tell something are fetched. Mostly that is the first.
    fn learn_shape(&mut self, chunk: &mut Chunk, options: &Options) -> Result<()> {
        let mut row = 0;
        while chunk.is_away() {
            self.learn_from(&chunk.excerpt(row..row + 1, false, options)?, row..row + 1)?;
            if self.knows_shape() {
                return Ok(());
            }
            match probe::first_telling_row(chunk, &self.item_dims(), self.ragged_axes(), options)? {
                Probed::Row(next) if next > row => row = next,
                Probed::NoRow => return Ok(()),
                _ => chunk.fetch(false, options)?,
            }
        }
        self.learn_from(chunk, 0..chunk.len())
    }

    fn learn_from(&mut self, chunk: &Chunk, rows: Range<usize>) -> Result<()> {
        let (ragged, mut dims) = (self.ragged_axes(), self.row.stored_dims());
        let mut survey = Survey::new(self.item_dims(), Goal::Learn);
        let outcome = match self.rows {
            Rows::Uniform => survey.visit(chunk.rows(), rows),
            Rows::Ragged => survey.visit_items(chunk.rows(), rows),
        };
        self.explain(self.len(), allow_stop(outcome))?;
        dims[ragged..].copy_from_slice(&survey.into_dims()[ragged..]);
        self.row.set_stored_dims(&dims);
        Ok(())
    }

    /// Checks the length of every list in the latest chunk, if that has rows from `row` on. Otherwise
    /// lists are checked as they are read.
    pub(crate) fn check_lengths_from(&self, row: usize) -> Result<()> {
        let (Some(chunk), Rows::Uniform, true) = (self.list.last(), self.rows, row < self.len())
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
    pub(super) fn item_dims(&self) -> Axes<Option<usize>> {
        let mut dims = self.row.stored_dims();
        dims[..self.ragged_axes()].fill(Some(1));
        dims
    }

    /// How many of the stored axes may differ from row to row.
    #[inline]
    pub(super) fn ragged_axes(&self) -> usize {
        if self.rows == Rows::Ragged { self.model.ragged_axes.unwrap_or(0) } else { 0 }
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
        self.rows == Rows::Ragged && self.model.ragged_axes.is_none()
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

    /// The error for a stream whose first `rows` have not told its shape.
    pub(crate) fn unknown_shape(&self) -> Error {
        Error::invalid(format!(
            "{} is {:?}, and its first {} rows hold no list that tells the rest; state its `shape`, or raise the `window`",
            Label(self.field.name()),
            self.row,
            self.len(),
        ))
    }

    /// These rows alone. Errors still count rows from the column's start.
    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        let (mut list, mut starts) = (SmallVec::new(), Axes::from_slice(&[0]));
        for (index, part) in self.parts(rows.clone()) {
            let chunk = &self.list[index];
            starts.push(starts[list.len()] + part.len());
            list.push(chunk.slice(part));
        }
        let (field, latest, model) = (self.field.clone(), self.latest.clone(), self.model.clone());
        let (row, first_row) = (self.row.clone(), self.first_row + rows.start);
        Self { field, latest, model, row, list, starts, first_row, ..*self }
    }

    /// Drops the chunks that end by `row`.
    pub(crate) fn drop_before(&mut self, row: usize) {
        let count = self.starts[1..].partition_point(|&end| end <= row);
        let rows = self.starts[count];
        self.list.drain(..count);
        self.starts.drain(..count);
        self.starts.iter_mut().for_each(|start| *start -= rows);
        self.first_row += rows;
    }

    /// Whether any buffer of any chunk passes `test`.
    pub(crate) fn any_buffer(&self, test: &mut dyn FnMut(&Region) -> bool) -> bool {
        self.list.iter().any(|chunk| chunk.node().any_buffer(test))
    }

    pub(crate) fn field(&self) -> &FieldRef {
        &self.field
    }

    #[inline]
    pub(crate) fn row_type(&self) -> &RowType {
        &self.row
    }

    /// What the column's field says, or the first chunk's that says more than Arrow's null type.
    pub(super) fn model(&self) -> &Storage {
        &self.model
    }

    pub(crate) fn device(&self) -> Device {
        self.device
    }

    /// The number of rows.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.starts[self.list.len()]
    }

    #[inline]
    pub(super) fn list(&self) -> &[Chunk] {
        &self.list
    }

    /// For changing where the chunks' buffers are.
    pub(super) fn list_mut(&mut self) -> &mut [Chunk] {
        &mut self.list
    }

    /// The first row of each chunk, and then the number of rows.
    #[inline]
    pub(crate) fn starts(&self) -> &[usize] {
        &self.starts
    }

    /// The index of the chunk that has `row`.
    #[inline]
    pub(super) fn chunk_of(&self, row: usize) -> usize {
        self.starts.partition_point(|&start| start <= row) - 1
    }

    /// The index of each chunk that has some of `rows`, and those rows counted from its start.
    #[inline]
    pub(super) fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
        overlaps(&self.starts, rows)
    }

    /// Turns a fault that counts rows from `start` into an error that names the column.
    #[inline]
    pub(super) fn explain<T>(&self, start: usize, outcome: Outcome<T>) -> Result<T> {
        outcome.map_err(|fault| fault.into_error(self.field.name(), self.first_row + start))
    }
}

fn first_rank(place: Place<'_>, rows: Range<usize>) -> Outcome<Option<usize>> {
    let mut rank = None;
    allow_stop(place.for_each_list(rows, &mut |level, mut slots| {
        let Some(slot) = slots.find(|&slot| !level.is_null(slot)) else { return Ok(()) };
        rank = level.stored_shape(slot)?.map(|shape| shape.len());
        Problem::Stop.at(slot)
    }))?;
    Ok(rank)
}

/// Checks that `origin`, which has a column under `later`, can follow one that has it under
/// `first`. What only an option could settle is left to the call that reads the column.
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
