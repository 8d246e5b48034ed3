//! What each row of a column is, however it is stored.

use std::fmt;
use std::sync::Arc;

use arrow_schema::{DataType, TimeUnit};

use crate::dtype::DType;
use crate::error::Result;
use crate::layout::{Axes, check_rank, element_count, inverse};
use crate::tensor::Tensor;

/// The element type and shape of each row of a column, as its field states them before any data.
///
/// Columns with the same row type give the same tensors, whether they are stored as lists, large
/// lists, dictionaries or a tensor type. So it is what a function needs to check its input and to
/// declare its output.
///
/// ```
/// use arrow_device::arrow_schema::{DataType, Field};
/// use arrow_device::{ArrowOptions, DType, RowType};
///
/// let points = DataType::new_fixed_size_list(DataType::Float32, 3, true);
/// let input = RowType::of(&Field::new("cloud", DataType::new_list(points, true), true))?;
/// assert_eq!((input.dtype(), input.shape()), (DType::F32, &[None, Some(3)][..]));
///
/// let output = RowType::new(DType::F32, &[2, 5])?.to_field("y", &ArrowOptions::new())?;
/// assert_eq!(output.extension_type_name(), Some("arrow.fixed_shape_tensor"));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct RowType {
    values: Values,
    shape: Axes<Option<usize>>,
    /// Whether more axes may follow these, as they may under Arrow's null type.
    is_open: bool,
    labels: Option<Arc<Labels>>,
}

/// What the elements are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Values {
    Numbers(DType),
    Times(DType, Clock),
    Decimals,
    /// Arrow's null type, which leaves the element type open.
    Unknown,
}

/// The unit that a temporal type counts in. Chunks with different units cannot be read as one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Clock {
    Days,
    Timestamp(TimeUnit),
    TimeOfDay(TimeUnit),
    Duration(TimeUnit),
}

/// The names and order of a row's axes, which only tensor extension types have.
#[derive(Debug, PartialEq, Eq)]
struct Labels {
    /// In the stored order, `""` where there is none. Empty if none has a name.
    names: Vec<String>,
    /// Axis `i` of a row is its stored axis `permutation[i]`. Empty if they are stored in order.
    permutation: Axes<usize>,
}

/// Why two row types cannot be those of one column.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Conflict {
    /// The element types differ, which a stated `dtype` resolves.
    Element,
    Clock,
    Shape,
    Axes,
    /// A typed chunk came after results had been made from chunks of Arrow's null type.
    Untyped,
}

impl Values {
    pub(crate) fn of(dtype: DType, data_type: &DataType) -> Self {
        let clock = match *data_type {
            DataType::Date32 => Clock::Days,
            DataType::Date64 => Clock::Timestamp(TimeUnit::Millisecond),
            DataType::Timestamp(unit, _) => Clock::Timestamp(unit),
            DataType::Time32(unit) | DataType::Time64(unit) => Clock::TimeOfDay(unit),
            DataType::Duration(unit) => Clock::Duration(unit),
            _ => return Self::Numbers(dtype),
        };
        Self::Times(dtype, clock)
    }
}

impl RowType {
    /// Rows of this shape. An empty shape is one number.
    ///
    /// # Errors
    /// If a tensor of such rows would have more than 64 axes, or a row's size overflows.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        check_rank(shape.len() + 1)?;
        element_count(shape)?;
        let shape = shape.iter().copied().map(Some).collect();
        Ok(Self { values: Values::Numbers(dtype), shape, is_open: false, labels: None })
    }

    /// `dims` and `names` are in the stored order. The last two arguments may be empty.
    pub(crate) fn from_stored(
        values: Values,
        dims: &[Option<usize>],
        is_open: bool,
        mut names: Vec<String>,
        mut permutation: Axes<usize>,
    ) -> Self {
        if names.iter().all(String::is_empty) {
            names.clear();
        }
        if permutation.is_sorted() {
            permutation.clear();
        }
        let labels = (!names.is_empty() || !permutation.is_empty())
            .then(|| Arc::new(Labels { names, permutation }));
        let mut row = Self { values, shape: Axes::from_slice(dims), is_open, labels };
        if row.labels.is_some() {
            row.set_stored_dims(dims);
        }
        row
    }

    /// The element type of the column's tensors, unless another is asked for. For decimals, which are
    /// read only as floats, and for Arrow's null type it is `F64`.
    pub fn dtype(&self) -> DType {
        match self.values {
            Values::Numbers(dtype) | Values::Times(dtype, _) => dtype,
            Values::Decimals | Values::Unknown => DType::F64,
        }
    }

    /// The axes of the column's tensors after the first, with `None` where only the data can tell
    /// the length.
    pub fn shape(&self) -> &[Option<usize>] {
        &self.shape
    }

    /// False for Arrow's null type, which goes with any other.
    pub(crate) fn has_dtype(&self) -> bool {
        self.values != Values::Unknown
    }

    /// False for times and decimals, whose meaning a tensor's `dtype` does not keep.
    #[cfg(feature = "python")]
    pub(crate) fn has_plain_numbers(&self) -> bool {
        matches!(self.values, Values::Numbers(_))
    }

    pub(crate) fn is_open(&self) -> bool {
        self.is_open
    }

    /// The axes' names in the stored order, if any has one.
    pub(crate) fn stored_names(&self) -> Option<&[String]> {
        Some(&self.labels.as_ref()?.names[..]).filter(|names| !names.is_empty())
    }

    /// For each axis of a row, its position among the stored axes. `None` if the order is the same.
    #[inline]
    pub(crate) fn permutation(&self) -> Option<&[usize]> {
        Some(&self.labels.as_ref()?.permutation[..]).filter(|axes| !axes.is_empty())
    }

    /// The position of a row's `axis` among the stored axes.
    pub(crate) fn stored_axis(&self, axis: usize) -> usize {
        self.permutation().map_or(axis, |axes| axes[axis])
    }

    /// The shape in the stored order.
    #[inline]
    pub(crate) fn stored_dims(&self) -> Axes<Option<usize>> {
        match self.permutation() {
            None => Axes::from_slice(&self.shape),
            Some(axes) => inverse(axes).iter().map(|&axis| self.shape[axis]).collect(),
        }
    }

    pub(crate) fn set_stored_dims(&mut self, dims: &[Option<usize>]) {
        for axis in 0..dims.len() {
            self.shape[axis] = dims[self.stored_axis(axis)];
        }
    }

    /// Checks that rows of the `other` type can follow these. With `casts`, their elements may differ.
    pub(crate) fn check(&self, other: &Self, casts: bool) -> Result<(), Conflict> {
        let (short, long) =
            if self.shape.len() < other.shape.len() { (self, other) } else { (other, self) };
        let agree =
            |(a, b): (&Option<usize>, &Option<usize>)| a.zip(*b).is_none_or(|(a, b)| a == b);
        if (short.shape.len() != long.shape.len() && !short.is_open)
            || !self.shape.iter().zip(&other.shape).all(agree)
        {
            return Err(Conflict::Shape);
        }
        let names = self.stored_names().zip(other.stored_names());
        let has_no_values = |row: &Self| row.is_open && row.labels.is_none();
        if names.is_some_and(|(a, b)| a != b)
            || (self.permutation() != other.permutation()
                && !has_no_values(self)
                && !has_no_values(other))
        {
            return Err(Conflict::Axes);
        }
        match (self.values, other.values) {
            (a, b) if a == b => Ok(()),
            (Values::Unknown, _) | (_, Values::Unknown) => Ok(()),
            (Values::Times(..), _) | (_, Values::Times(..)) => Err(Conflict::Clock),
            _ if casts => Ok(()),
            _ => Err(Conflict::Element),
        }
    }

    /// Fills in unknown lengths and types from `other`, which has passed [`check`](Self::check).
    pub(crate) fn complete_from(&mut self, other: &Self) {
        if self.is_open && other.shape.len() >= self.shape.len() {
            self.shape.resize(other.shape.len(), None);
            (self.is_open, self.labels) = (other.is_open, other.labels.clone());
        }
        self.shape.iter_mut().zip(&other.shape).for_each(|(own, other)| *own = own.or(*other));
        if self.values == Values::Unknown {
            self.values = other.values;
        }
    }

    /// Settles what is still unknown from the stored axis `first` on: a list's length becomes 0, and
    /// Arrow's null type counts as one number.
    pub(crate) fn close(&mut self, first: usize) {
        let mut dims = self.stored_dims();
        dims.iter_mut().skip(first).for_each(|dim| *dim = dim.or(Some(0)));
        self.set_stored_dims(&dims);
        self.is_open = false;
    }

    /// Names and orders the axes of a tensor that has `outer` axes of its own, and then a row's
    /// stored axes from `first` on.
    pub(crate) fn arrange(&self, mut tensor: Tensor, outer: usize, first: usize) -> Result<Tensor> {
        if let Some(names) = self.stored_names() {
            let inner = names[first..].iter().map(String::as_str);
            tensor = tensor.with_dim_names(std::iter::repeat_n("", outer).chain(inner))?;
        }
        let Some(axes) = self.permutation() else { return Ok(tensor) };
        let inner = axes[first..].iter().map(|axis| axis - first + outer);
        tensor.permute(&(0..outer).chain(inner).collect::<Axes<_>>())
    }
}

/// Prints as `float32[?, 3]`, with the axes' names and their stored order if there are any.
impl fmt::Debug for RowType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.values {
            Values::Numbers(dtype) => write!(f, "{dtype}"),
            Values::Times(dtype, clock) => write!(f, "{dtype} ({clock:?})"),
            Values::Decimals => f.write_str("decimal"),
            Values::Unknown => f.write_str("null"),
        }?;
        if !self.shape.is_empty() {
            f.write_str(&describe_shape(&self.shape))?;
        }
        self.stored_names().map_or(Ok(()), |names| write!(f, " named {names:?}"))?;
        self.permutation().map_or(Ok(()), |axes| write!(f, " under the permutation {axes:?}"))
    }
}

/// A shape for a message, with `?` for an unknown length.
pub(crate) fn describe_shape(shape: &[Option<usize>]) -> String {
    let lengths = shape.iter().map(|length| length.map_or("?".into(), |length| length.to_string()));
    format!("[{}]", lengths.collect::<Vec<_>>().join(", "))
}
