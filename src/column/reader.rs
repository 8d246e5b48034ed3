//! A column that is ready to be read: its shape is fixed, and so is what its values become.

use std::ops::Range;
use std::sync::Arc;

use super::chunk::Chunk;
use super::chunks::Chunks;
use super::fault::Outcome;
use super::storage::Encoding;
use super::survey::{Goal, Survey};
use crate::array::Region;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::kernel::Isa;
use crate::kernel::cast::{Cast, Value};
use crate::layout::{Axes, checked_size, element_count};
use crate::memory::vec_with_capacity;
use crate::tensor::{Options, Tensor};

/// A row, by its chunk and its place there. Columns of one table share their chunks' borders, so
/// they can share these.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pick {
    pub(crate) chunk: usize,
    pub(crate) row: usize,
}

/// The rows that make a result.
#[derive(Clone, Debug)]
pub(crate) enum Selection<'a> {
    Range(Range<usize>),
    Picks(&'a [Pick]),
}

impl Selection<'_> {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Range(rows) => rows.len(),
            Self::Picks(picks) => picks.len(),
        }
    }

    #[inline]
    pub(super) fn part(&self, part: Range<usize>) -> Self {
        match self {
            Self::Range(rows) => Self::Range(rows.start + part.start..rows.start + part.end),
            Self::Picks(picks) => Self::Picks(&picks[part]),
        }
    }
}

#[derive(Clone)]
pub(crate) struct Reader {
    chunks: Chunks,
    /// A row's stored shape, in which ragged axes count as 1.
    dims: Axes<usize>,
    /// The cast from the first chunk's elements. Every other chunk's has one too.
    cast: Cast,
    /// One element of the result.
    fill: Option<Value>,
    /// The same for a null row, if those are kept aside.
    row_fill: Option<Value>,
    /// How all chunks store their values, if they do so alike.
    encoding: Option<Encoding>,
    /// Whether any chunk has a null among its innermost values.
    has_null_values: bool,
    /// See [`index_rows`](Self::index_rows).
    dense: Option<Arc<[Region]>>,
}

impl Reader {
    /// Reads the values as the options' `dtype`, or else as their own type.
    pub(crate) fn new(chunks: Chunks, options: &Options) -> Result<Self> {
        let dtype = options.dtype.unwrap_or(chunks.row_type().dtype());
        Self::with_dtype(chunks, dtype, options)
    }

    /// Reads the values as `dtype`, which is the options' own if they have one.
    pub(crate) fn with_dtype(mut chunks: Chunks, dtype: DType, options: &Options) -> Result<Self> {
        let (dims, field) = (fix_dims(&mut chunks)?, chunks.field());
        let cast_from = |encoding: Encoding| {
            if matches!(encoding, Encoding::Decimal { .. })
                && !options.dtype.is_some_and(DType::is_float)
            {
                let hint = "decimals can only be rounded to floats; ask for a float `dtype`";
                return Err(Error::unsupported(field, hint));
            }
            let from = if encoding == Encoding::Null { dtype } else { encoding.dtype() };
            // An empty column can declare any row size, so check it for overflow.
            let size = from.size().max(dtype.size());
            dims.iter().try_rfold(size, |size, &dim| checked_size(size.checked_mul(dim)))?;
            let unsupported =
                || Error::UnsupportedCast { column: Some(field.name().clone()), from, to: dtype };
            Cast::new(Isa::best(), from, dtype).ok_or_else(unsupported)
        };
        let first = chunks.list().first().map_or(chunks.model(), |chunk| chunk.storage()).encoding;
        let (cast, mut encoding, mut has_null_values) = (cast_from(first)?, Some(first), false);
        for leaf in chunks.list().iter().map(|chunk| chunk.rows().leaf()) {
            has_null_values |= leaf.may_have_nulls();
            if leaf.encoding != first {
                encoding = cast_from(leaf.encoding).map(|_| None)?;
            }
        }
        let fill = options.encoded_fill(field.name(), dtype)?;
        Ok(Self {
            chunks,
            dims,
            cast,
            fill,
            row_fill: None,
            encoding,
            has_null_values,
            dense: None,
        })
    }

    /// For telling only where the values are, whatever their types.
    pub(super) fn for_validity(mut chunks: Chunks) -> Result<Self> {
        let dims = fix_dims(&mut chunks)?;
        let cast =
            Cast::new(Isa::best(), DType::Bool, DType::Bool).expect("a type converts to itself");
        Ok(Self {
            chunks,
            dims,
            cast,
            fill: None,
            row_fill: None,
            encoding: None,
            has_null_values: true,
            dense: None,
        })
    }

    /// Finds each chunk's values once, for a reader that is asked for scattered rows many times.
    pub(crate) fn index_rows(&mut self) {
        let values = |chunk: &Chunk| {
            let slots = chunk.dense_slots(0..chunk.len(), self.width(0))?;
            let (region, bytes) = chunk.rows().leaf().locate(slots);
            (!bytes.is_empty() && region.is_readable()).then(|| region.slice(bytes))
        };
        if self.is_stored_as_read() && !self.has_null_values {
            self.dense = self.chunks.list().iter().map(values).collect();
        }
    }

    /// Each chunk's rows as they are in the result, if they have been indexed.
    #[inline]
    pub(super) fn dense(&self) -> Option<&[Region]> {
        self.dense.as_deref()
    }

    #[inline]
    pub(crate) fn chunks(&self) -> &Chunks {
        &self.chunks
    }

    /// The same rows with their offsets, keys and bitmaps on the host, and with `values` those too.
    pub(super) fn fetched(&self, values: bool, options: &Options) -> Result<Self> {
        let mut reader = self.clone();
        reader.chunks.list_mut().iter_mut().try_for_each(|chunk| chunk.fetch(values, options))?;
        Ok(reader)
    }

    /// A reader of which the host can read this row alone.
    pub(super) fn excerpt(&self, row: usize, values: bool, options: &Options) -> Result<Self> {
        let (mut reader, Pick { chunk, row }) = (self.clone(), self.pick(row));
        let chunk = &mut reader.chunks.list_mut()[chunk];
        *chunk = chunk.excerpt(row..row + 1, values, options)?;
        Ok(reader)
    }

    /// Whether the CUDA kernels can read every chunk, and write the result's elements.
    pub(super) fn suits_kernels(&self) -> bool {
        matches!(self.dtype().size(), 1 | 2 | 4 | 8 | 16)
            && self.chunks.model().suits_kernels()
            && self.chunks.list().iter().all(Chunk::suits_kernels)
    }

    /// Whether it has offsets, keys or bitmaps that only a GPU can read.
    #[inline]
    pub(super) fn is_away(&self) -> bool {
        self.chunks.device() != Device::Cpu && self.chunks.list().iter().any(Chunk::is_away)
    }

    /// The result's element type.
    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        self.cast.to
    }

    #[inline]
    pub(super) fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The elements in one slot that has the stored axes from `axis` on.
    #[inline]
    pub(crate) fn width(&self, axis: usize) -> usize {
        self.dims[axis..].iter().product()
    }

    /// The conversion of values that some chunk stores in this way.
    #[inline]
    pub(super) fn cast(&self, encoding: Encoding) -> Cast {
        if encoding.dtype() == self.cast.from {
            return self.cast;
        }
        Cast::new(Isa::best(), encoding.dtype(), self.cast.to).expect("every chunk was checked")
    }

    /// The bytes that are moved for each byte of the result.
    pub(super) fn weight(&self) -> usize {
        self.cast.from.size().div_ceil(self.cast.to.size())
    }

    /// What stands for a null whose slot has the stored axes from `axis` on.
    #[inline]
    pub(super) fn fill(&self, axis: usize) -> Option<&[u8]> {
        self.fill.as_deref().or(self.row_fill.as_deref().filter(|_| axis == 0))
    }

    /// Keeps null rows aside: a view has whatever lies under them, and a copy the fill or zero.
    pub(crate) fn masked(self) -> Self {
        Self { row_fill: Some(Value::from_elem(0, self.dtype().size())), ..self }
    }

    /// Whether a null whose slot has the stored axes from `axis` on is kept aside.
    pub(super) fn masks(&self, axis: usize) -> bool {
        axis == 0 && self.row_fill.is_some()
    }

    /// The stored element type, if all chunks keep values of one type as a tensor does.
    #[inline]
    pub(super) fn plain_dtype(&self) -> Option<DType> {
        if let Some(Encoding::Plain(dtype)) = self.encoding { Some(dtype) } else { None }
    }

    /// Whether the stored values are the result as they are.
    #[inline]
    pub(super) fn is_stored_as_read(&self) -> bool {
        self.plain_dtype().is_some() && self.cast.is_identity()
    }

    #[inline]
    pub(super) fn has_null_values(&self) -> bool {
        self.has_null_values
    }

    /// For checking rows that have no values. With `fills_all`, no null is a fault.
    pub(super) fn survey(&self, fills_all: bool) -> Survey {
        let filled = (0..=1).take_while(|&axis| fills_all || self.fill(axis).is_some()).count();
        let refuses_nulls_from = if filled > 1 { usize::MAX } else { filled };
        Survey::new(
            self.dims.iter().copied().map(Some).collect(),
            Goal::Check { refuses_nulls_from },
        )
    }

    #[inline]
    pub(super) fn pick(&self, row: usize) -> Pick {
        let chunk = self.chunks.chunk_of(row);
        Pick { chunk, row: row - self.chunks.starts()[chunk] }
    }

    /// Finds each row, or names the first index that is not one.
    pub(crate) fn picks<I: Copy + TryInto<i128>>(&self, indices: &[I]) -> Result<Vec<Pick>> {
        let (mut picks, rows) = (vec_with_capacity(indices.len())?, self.chunks.len());
        for &index in indices {
            let index = index.try_into().unwrap_or(i128::MAX);
            match usize::try_from(index) {
                Ok(row) if row < rows => picks.push(self.pick(row)),
                _ => {
                    let column = self.chunks.field().name().clone();
                    return Err(Error::NoSuchRow { column, index, rows });
                }
            }
        }
        Ok(picks)
    }

    /// The same for a tensor of integers on any device.
    pub(super) fn picks_at(&self, indices: &Tensor) -> Result<Vec<Pick>> {
        let indices = indices.to_device(Device::Cpu)?;
        match indices.dtype() {
            DType::U64 => self.picks(indices.contiguous()?.as_slice::<u64>()?),
            _ => self.picks(
                indices.contiguous_with(&Options::new().dtype(DType::I64))?.as_slice::<i64>()?,
            ),
        }
    }

    /// Calls `visit` for each part of a selection that is adjacent rows of one chunk.
    #[inline]
    pub(super) fn for_each_part<'a>(
        &'a self,
        rows: &Selection<'_>,
        mut visit: impl FnMut(&'a Chunk, Range<usize>) -> Outcome,
    ) -> Result<()> {
        let (chunks, list, starts) = (&self.chunks, self.chunks.list(), self.chunks.starts());
        let mut visit =
            |index: usize, rows| chunks.explain(starts[index], visit(&list[index], rows));
        match rows {
            Selection::Range(rows) => {
                chunks.parts(rows.clone()).try_for_each(|(index, rows)| visit(index, rows))
            }
            Selection::Picks(picks) => {
                picks.iter().try_for_each(|pick| visit(pick.chunk, pick.row..pick.row + 1))
            }
        }
    }
}

/// Ends the learning, and returns a row's stored shape.
fn fix_dims(chunks: &mut Chunks) -> Result<Axes<usize>> {
    chunks.fix_row_type()?;
    let dims: Axes<usize> = chunks.item_dims().iter().map(|dim| dim.unwrap_or(0)).collect();
    element_count(&dims).map(|_| dims)
}
