//! Columns that stay Arrow arrays.

use std::ops::Range;

use arrow_array::ArrayRef;
use arrow_schema::{DataType, Field, FieldRef};

use crate::array::gather::{Span, converts, gather};
use crate::array::types::check_readable;
use crate::column::Piece;
use crate::error::{Error, Origin, Result, brief};

/// The chunks of one such column. Empty ones are left out.
#[derive(Clone)]
pub(super) struct Carried {
    column: String,
    /// The first field that has a type, under the output's name.
    field: FieldRef,
    /// Whether a batch has been made, so that the type can no longer change.
    is_fixed: bool,
    chunks: Vec<ArrayRef>,
}

impl Carried {
    pub(super) fn new(name: &str, column: &FieldRef) -> Result<Self> {
        check_readable(column)?;
        let field = column.as_ref().clone().with_name(name).with_nullable(true).into();
        Ok(Self { column: column.name().clone(), field, is_fixed: false, chunks: Vec::new() })
    }

    pub(super) fn push(&mut self, piece: &Piece, origin: Origin) -> Result<()> {
        let found = piece.field();
        // A chunk of nulls or of empty lists has Arrow's null type where a later one has the real one.
        let says_more = !converts(&self.field, found) || has_wider_keys(found, &self.field);
        if !self.is_fixed && says_more && converts(found, &self.field) {
            self.field = Self::new(self.field.name(), found)?.field;
        }
        if !converts(&self.field, found) {
            let reason = format!(
                "{origin} has it as {}, where it has been {}; convert them to one type first",
                brief(found.data_type()),
                brief(self.field.data_type()),
            );
            return Err(Error::MalformedColumn { column: self.column.clone(), reason });
        }
        self.chunks.extend(Some(piece.to_arrow()?).filter(|array| !array.is_empty()));
        Ok(())
    }

    pub(super) fn knows_type(&self) -> bool {
        self.is_fixed || !self.field.data_type().is_null()
    }

    pub(super) fn drop_chunks(&mut self, count: usize) {
        self.chunks.drain(..count);
    }

    /// These rows of these chunks alone, which fixes the type.
    pub(super) fn open(&mut self, parts: &[Span]) -> Self {
        self.is_fixed = true;
        let slice = |(chunk, rows): &Span| self.chunks[*chunk].slice(rows.start, rows.len());
        let (column, field) = (self.column.clone(), self.field.clone());
        Self { column, field, is_fixed: true, chunks: parts.iter().map(slice).collect() }
    }

    /// The `spans` as one array, which shares memory with a chunk only if it may be `shared`.
    pub(super) fn take(&self, spans: &[Span], shared: bool) -> Result<(FieldRef, ArrayRef)> {
        let wanted = self.field.data_type();
        if let ([(chunk, rows)], true) = (spans, shared)
            && self.chunks[*chunk].data_type() == wanted
        {
            return Ok((self.field.clone(), self.chunks[*chunk].slice(rows.start, rows.len())));
        }
        // A table may have far more chunks than a batch has rows.
        let mut used: Vec<usize> = spans.iter().map(|(chunk, _)| *chunk).collect();
        used.sort_unstable();
        used.dedup();
        let arrays: Vec<_> = used.iter().map(|&chunk| self.chunks[chunk].clone()).collect();
        let renumber = |(chunk, rows): &(usize, Range<usize>)| {
            (used.partition_point(|other| other < chunk), rows.clone())
        };
        let array =
            gather(&self.field, &arrays, &spans.iter().map(renumber).collect::<Vec<_>>(), shared);
        let named = |error: Error| Error::MalformedColumn {
            column: self.column.clone(),
            reason: error.to_string(),
        };
        Ok((self.field.clone(), array.map_err(named)?))
    }
}

/// pandas chooses a dictionary's keys by each file's own number of values.
fn has_wider_keys(later: &Field, first: &Field) -> bool {
    match (later.data_type(), first.data_type()) {
        (DataType::Dictionary(later, values), DataType::Dictionary(first, same)) => {
            later.primitive_width() > first.primitive_width() && values == same
        }
        _ => false,
    }
}
