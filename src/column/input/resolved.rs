//! A column that is ready to be read, and ways to choose its rows.

use std::ops::Range;

use arrow_schema::Field;
use once_cell::race::OnceBox;

use super::builder::{ColumnBuilder, RowShapes};
use super::chunk::Chunk;
use super::index::ChunkIndex;
use super::survey::{Goal, Survey};
use crate::array::{DeviceArray, Node};
use crate::column::fault::Outcome;
use crate::column::schema::metadata::element_field;
use crate::column::schema::{Encoding, list_size};
use crate::column::walk::{Chunks, Tree};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{Error, Origin, Result};
use crate::kernel::cast::{Cast, ElementBytes};
use crate::kernel::{Isa, gather};
use crate::layout::{Axes, checked_size, element_count};
use crate::memory::vec_with_capacity;
use crate::tensor::{Options, Tensor};

/// The rows that make a result.
#[derive(Clone, Debug)]
pub(crate) enum Selection<'a> {
    Range(Range<usize>),
    Picks(&'a [usize]),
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
    pub(crate) fn part(&self, part: Range<usize>) -> Self {
        match self {
            Self::Range(rows) => Self::Range(rows.start + part.start..rows.start + part.end),
            Self::Picks(picks) => Self::Picks(&picks[part]),
        }
    }
}

/// A column that is ready to be read: its shape is fixed, and so are its cast and its fill.
#[derive(Clone)]
pub(crate) struct ResolvedColumn {
    input: ColumnBuilder,
    /// A row's stored shape, in which ragged axes count as 1.
    dims: Axes<usize>,
    /// The cast from the first chunk's elements. The other chunks' casts have been checked to exist.
    cast: Cast,
    /// What a null becomes, as the bytes of one element of the result.
    fill: Option<ElementBytes>,
    /// What a null row is filled with, if null rows are [kept aside](Self::masked).
    row_fill: Option<ElementBytes>,
    /// How all chunks store their values, if they do so alike.
    encoding: Option<Encoding>,
    /// Whether any chunk has a null among its innermost values.
    has_null_values: bool,
    /// For scattered rows of several chunks, made on first use. Not `OnceLock`s, which a fork could leave locked.
    index: OnceBox<ChunkIndex>,
    tree: OnceBox<Option<Chunks>>,
}

impl ResolvedColumn {
    /// Reads the values as the options' `dtype`, or else as their own type.
    pub(crate) fn new(input: ColumnBuilder, options: &Options) -> Result<Self> {
        let dtype = options.dtype.unwrap_or(input.row_type().dtype());
        Self::with_dtype(input, dtype, options)
    }

    /// Reads the values as `dtype`, which is the options' own if they have one.
    pub(crate) fn with_dtype(
        input: ColumnBuilder,
        dtype: DType,
        options: &Options,
    ) -> Result<Self> {
        let column = Self::for_validity(input)?;
        let (input, dims, field) = (&column.input, &column.dims, column.input.field());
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
        let first = input.chunks().first().map_or(input.model(), |chunk| chunk.layout()).encoding;
        let (cast, mut encoding, mut has_null_values) = (cast_from(first)?, Some(first), false);
        for leaf in input.chunks().iter().map(|chunk| chunk.rows().leaf()) {
            has_null_values |= leaf.may_have_nulls();
            if leaf.encoding != first {
                encoding = cast_from(leaf.encoding).map(|_| None)?;
            }
        }
        let fill = options.encoded_fill(field.name(), dtype)?;
        Ok(Self { cast, fill, encoding, has_null_values, ..column })
    }

    /// A column from which only a mask will be made, so that its values need no cast.
    pub(crate) fn for_validity(mut input: ColumnBuilder) -> Result<Self> {
        input.fix_row_type()?;
        let dims: Axes<usize> = input.item_dims().iter().map(|dim| dim.unwrap_or(0)).collect();
        element_count(&dims)?;
        let cast =
            Cast::new(Isa::best(), DType::Bool, DType::Bool).expect("a type converts to itself");
        let (fill, row_fill, encoding, index, tree) = Default::default();
        Ok(Self { input, dims, cast, fill, row_fill, encoding, has_null_values: true, index, tree })
    }

    /// The rows of a matrix on any device as a column.
    pub(crate) fn of_matrix(matrix: &Tensor, options: &Options) -> Result<Self> {
        let ([rows, width], values) = (matrix.layout.dims()?, matrix.contiguous_with(options)?);
        let item = element_field(Field::LIST_FIELD_DEFAULT_NAME, matrix.dtype);
        let field = Field::new_fixed_size_list("", item, list_size(width)?, true).into();
        let values = Node::new(rows * width, [values.into_span().into()], Vec::new());
        let mut input = ColumnBuilder::new(&field, RowShapes::Uniform, options)?;
        let array = DeviceArray::new(field, matrix.device(), Node::new(rows, [], vec![values]));
        input.push(array, &[], Origin::Batch(0), options)?;
        Self::new(input, options)
    }

    /// The arrays of all chunks, if those store their rows alike. They are found once, since a loader asks for
    /// scattered rows many times.
    pub(crate) fn tree(&self) -> Option<Tree<'_>> {
        if let [only] = self.input.chunks() {
            return Some(Tree::One(only.rows()));
        }
        let find = || Box::new(Chunks::new(self.input.chunks().iter().map(Chunk::rows)));
        let chunks = self.tree.get_or_init(find).as_ref()?;
        Some(Tree::Many(self.input.chunks()[0].rows(), chunks.arrays()))
    }

    /// The chunks, and the row type that they agree on.
    #[inline]
    pub(crate) fn input(&self) -> &ColumnBuilder {
        &self.input
    }

    /// Every row.
    pub(crate) fn all(&self) -> Selection<'static> {
        Selection::Range(0..self.input.len())
    }

    /// This column after `change` has moved the buffers of its chunks.
    pub(crate) fn with_chunks(
        &self,
        change: impl FnOnce(&mut [Chunk]) -> Result<()>,
    ) -> Result<Self> {
        let mut column = Self { tree: OnceBox::new(), ..self.clone() };
        change(column.input.chunks_mut()).map(|()| column)
    }

    /// This column with its offsets, keys and bitmaps copied to the host, and with `values` its values too.
    pub(crate) fn fetched(&self, values: bool, options: &Options) -> Result<Self> {
        self.with_chunks(|chunks| chunks.iter_mut().try_for_each(|it| it.fetch(values, options)))
    }

    /// Whether some chunk has offsets, keys or bitmaps that only a GPU can read.
    #[inline]
    pub(crate) fn is_away(&self) -> bool {
        self.input.device() != Device::Cpu && self.input.chunks().iter().any(Chunk::is_away)
    }

    /// The result's element type.
    #[inline]
    pub(crate) fn dtype(&self) -> DType {
        self.cast.to
    }

    #[inline]
    pub(crate) fn dims(&self) -> &[usize] {
        &self.dims
    }

    /// The elements in one slot that has the stored axes from `axis` on.
    #[inline]
    pub(crate) fn width(&self, axis: usize) -> usize {
        self.dims[axis..].iter().product()
    }

    /// The cast for a chunk whose values have this `encoding`.
    #[inline]
    pub(crate) fn cast(&self, encoding: Encoding) -> Cast {
        if encoding.dtype() == self.cast.from {
            return self.cast;
        }
        Cast::new(Isa::best(), encoding.dtype(), self.cast.to).expect("every chunk was checked")
    }

    /// The bytes that are read for each byte of the result, which decides how many threads copy.
    pub(crate) fn weight(&self) -> usize {
        self.cast.from.size().div_ceil(self.cast.to.size())
    }

    /// The fill for a null at the depth of the stored `axis`, where 0 is a whole row.
    #[inline]
    pub(crate) fn fill(&self, axis: usize) -> Option<&[u8]> {
        self.fill.as_deref().or(self.row_fill.as_deref().filter(|_| axis == 0))
    }

    /// Keeps null rows aside: a view has whatever lies under them, and a copy the fill or zero.
    pub(crate) fn masked(self) -> Self {
        Self { row_fill: Some(ElementBytes::from_elem(0, self.dtype().size())), ..self }
    }

    /// Whether a null at the depth of the stored `axis` is kept aside, as only whole rows can be.
    pub(crate) fn masks(&self, axis: usize) -> bool {
        axis == 0 && self.row_fill.is_some()
    }

    /// The stored element type, if all chunks keep values of one type as a tensor does.
    #[inline]
    pub(crate) fn plain_dtype(&self) -> Option<DType> {
        if let Some(Encoding::Plain(dtype)) = self.encoding { Some(dtype) } else { None }
    }

    /// Whether the stored values need neither decoding nor a cast.
    #[inline]
    pub(crate) fn is_stored_as_read(&self) -> bool {
        self.plain_dtype().is_some() && self.cast.is_identity()
    }

    #[inline]
    pub(crate) fn has_null_values(&self) -> bool {
        self.has_null_values
    }

    /// A survey that checks rows without values, which no copy visits. With `fills_all`, no null is a fault.
    pub(crate) fn survey(&self, fills_all: bool) -> Survey {
        let filled = (0..=1).take_while(|&axis| fills_all || self.fill(axis).is_some()).count();
        let refuses_nulls_from = if filled > 1 { usize::MAX } else { filled };
        let dims = self.dims.iter().copied().map(Some).collect();
        Survey::new(dims, Goal::Check { refuses_nulls_from })
    }

    /// The chunk that has `row`, and the row's place there.
    #[inline]
    pub(crate) fn place_of(&self, row: usize) -> (usize, usize) {
        self.places()(row)
    }

    /// [`place_of`](Self::place_of), for many rows.
    #[inline]
    pub(crate) fn places(&self) -> impl Fn(usize) -> (usize, usize) {
        let starts = self.input.starts();
        let index =
            (starts.len() > 2).then(|| self.index.get_or_init(|| ChunkIndex::new(starts).into()));
        move |row| index.map_or((0, row), |index| index.find(starts, row))
    }

    /// A copy of `indices`, or else an error that names the first that is no row.
    pub(crate) fn picks<I: Copy + TryInto<i128>>(&self, indices: &[I]) -> Result<Vec<usize>> {
        let wide = |index: I| index.try_into().unwrap_or(i128::MAX);
        self.checked_picks(indices, |index| usize::try_from(wide(index)).unwrap_or(usize::MAX))
    }

    /// `narrow` gives an index that is no row for one that is none.
    fn checked_picks<I: Copy + TryInto<i128>>(
        &self,
        indices: &[I],
        narrow: impl Fn(I) -> usize,
    ) -> Result<Vec<usize>> {
        let (mut picks, rows) = (vec_with_capacity(indices.len())?, self.input.len());
        let wide = |&index: &I| index.try_into().unwrap_or(i128::MAX);
        for part in indices.chunks(1024) {
            picks.extend(part.iter().copied().map(&narrow));
            let own = &picks[picks.len() - part.len()..];
            if !gather::are_below(Isa::best(), own, rows)
                && let Some(position) = own.iter().position(|&row| row >= rows)
            {
                let (column, index) = (self.input.field().name().clone(), wide(&part[position]));
                return Err(Error::NoSuchRow { column, index, rows });
            }
        }
        Ok(picks)
    }

    /// Like [`picks`](Self::picks), for a tensor of integers on any device.
    pub(crate) fn picks_at(&self, indices: &Tensor) -> Result<Vec<usize>> {
        let indices = indices.to_device(Device::Cpu)?;
        match indices.dtype() {
            DType::U64 => self.picks(indices.contiguous()?.as_slice::<u64>()?),
            _ => self.checked_picks(
                indices.contiguous_with(&Options::new().dtype(DType::I64))?.as_slice::<i64>()?,
                |index| usize::try_from(index.cast_unsigned()).unwrap_or(usize::MAX),
            ),
        }
    }

    /// Calls `visit` for each part of a selection that is adjacent rows of one chunk.
    #[inline]
    pub(crate) fn for_each_part<'a>(
        &'a self,
        rows: &Selection<'_>,
        mut visit: impl FnMut(&'a Chunk, Range<usize>) -> Outcome,
    ) -> Result<()> {
        let (input, chunks, starts) = (&self.input, self.input.chunks(), self.input.starts());
        let mut visit =
            |index: usize, rows| input.explain(starts[index], visit(&chunks[index], rows));
        match rows {
            Selection::Range(rows) => {
                input.parts(rows.clone()).try_for_each(|(index, rows)| visit(index, rows))
            }
            Selection::Picks(picks) => {
                let mut places = picks.iter().map(|&row| self.place_of(row));
                places.try_for_each(|(chunk, row)| visit(chunk, row..row + 1))
            }
        }
    }
}
