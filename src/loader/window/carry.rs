//! Columns that stay Arrow arrays.

use arrow_array::{ArrayRef, make_array};
use arrow_buffer::NullBuffer;
use arrow_schema::{DataType, Field, FieldRef};

use crate::array::gather::{Keep, Span, converts, gather};
use crate::array::types::check_readable;
use crate::array::{DeviceArray, Node, Region};
use crate::device::Device;
use crate::error::{Error, Origin, Result};

/// The chunks of one such column. Empty ones are left out.
#[derive(Clone)]
pub(in crate::loader) struct Carried {
    column: String,
    /// The first field that has a type, under the output's name.
    field: FieldRef,
    /// Whether a batch has been made, so that the type can no longer change.
    is_fixed: bool,
    chunks: Vec<DeviceArray>,
}

impl Carried {
    pub(in crate::loader) fn new(name: &str, column: &FieldRef) -> Result<Self> {
        check_readable(column)?;
        let field = column.as_ref().clone().with_name(name).with_nullable(true).into();
        Ok(Self { column: column.name().clone(), field, is_fixed: false, chunks: Vec::new() })
    }

    /// Appends an array, which is null wherever one of the structs around it is.
    pub(in crate::loader) fn push(
        &mut self,
        array: &DeviceArray,
        parents: &[Node],
        origin: Origin,
    ) -> Result<()> {
        let found = array.field();
        // A chunk of nulls or of empty lists has Arrow's null type where a later one has the real one.
        let says_more = !converts(&self.field, found) || has_wider_keys(found, &self.field);
        if !self.is_fixed && says_more && converts(found, &self.field) {
            self.field = Self::new(self.field.name(), found)?.field;
        }
        if !converts(&self.field, found) {
            let first = self.field.data_type();
            return Err(Error::changed_type(&self.column, origin, found.data_type(), first));
        }
        if !array.is_empty() {
            let node = self.admit(array, parents)?;
            self.chunks.push(DeviceArray::new(found.clone(), Device::Cpu, node));
        }
        Ok(())
    }

    /// The array's rows, validated, and with the nulls of its `parents` as its own.
    fn admit(&self, array: &DeviceArray, parents: &[Node]) -> Result<Node> {
        let (mut node, data_type) = (array.node().clone(), array.field().data_type());
        node.make_readable()?;
        let mut node = node.trimmed(data_type)?;
        let data = node.to_data(data_type)?;
        data.validate_full()?;
        if !parents.is_empty() && !data_type.is_null() {
            let mut nulls = data.nulls().cloned();
            for parent in parents {
                nulls = NullBuffer::union(nulls.as_ref(), parent.to_nulls()?.as_ref());
            }
            // This refuses a type that has no bitmap.
            node = node.with_nulls(data.into_builder().nulls(nulls).build()?.nulls());
        }
        let earlier = self.chunks.last().filter(|it| it.field().data_type() == data_type);
        node.own_dictionaries(data_type, earlier.map(DeviceArray::node)).map(|()| node)
    }

    pub(in crate::loader) fn knows_type(&self) -> bool {
        self.is_fixed || !self.field.data_type().is_null()
    }

    pub(in crate::loader) fn drop_chunks(&mut self, count: usize) {
        self.chunks.drain(..count);
    }

    /// These rows of these chunks alone, which fixes the type.
    pub(in crate::loader) fn open(&mut self, parts: &[Span]) -> Result<Self> {
        self.is_fixed = true;
        let chunks = parts.iter().map(|(chunk, rows)| self.chunks[*chunk].slice(rows.clone()));
        let (column, field) = (self.column.clone(), self.field.clone());
        Ok(Self { column, field, is_fixed: true, chunks: chunks.collect::<Result<_>>()? })
    }

    /// The `spans` as one array, which shares memory with a chunk only if it may be `shared`.
    pub(in crate::loader) fn take(
        &self,
        spans: &[Span],
        shared: bool,
    ) -> Result<(FieldRef, ArrayRef)> {
        let wanted = self.field.data_type();
        if let ([(chunk, rows)], true) = (spans, shared)
            && let chunk = &self.chunks[*chunk]
            && chunk.field().data_type() == wanted
            && !chunk.node().any_buffer(&mut Region::may_change)
        {
            let data = chunk.node().slice(rows.clone()).to_data(wanted)?;
            return Ok((self.field.clone(), make_array(data)));
        }
        // A table may have far more chunks than a batch has rows.
        let mut used: Vec<usize> = spans.iter().map(|(chunk, _)| *chunk).collect();
        used.sort_unstable();
        used.dedup();
        let arrays: Vec<_> = used.iter().map(|&chunk| (&self.chunks[chunk]).into()).collect();
        let renumber = |(chunk, rows): &Span| (used.partition_point(|it| it < chunk), rows.clone());
        let spans: Vec<_> = spans.iter().map(renumber).collect();
        let keep = if shared { Keep::Memory } else { Keep::Nothing };
        let named = |error: Error| Error::MalformedColumn {
            column: self.column.clone(),
            reason: error.to_string(),
        };
        Ok((self.field.clone(), gather(&self.field, &arrays, &spans, keep).map_err(named)?))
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
