//! The one error type, and the parts of its messages.

mod rejected;

use std::fmt;

use arrow_schema::{ArrowError, DataType, Field};

pub use self::rejected::Rejected;
pub(crate) use self::rejected::or_reject;
use crate::device::Device;
use crate::dtype::{DType, Scalar};

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
///
/// Each message names the cause and the way out. Variants and their fields may be added, so match
/// with `..`. An allocator or backend of your own reports [`OutOfMemory`](Self::OutOfMemory),
/// [`UnsupportedDevice`](Self::UnsupportedDevice), [`Allocator`](Self::Allocator) or
/// [`External`](Self::External).
///
/// ```
/// use arrow_device::{DType, Error, Options, Tensor};
///
/// let error = Tensor::from(vec![1, 300]).contiguous_with(&Options::new().dtype(DType::U8)).unwrap_err();
/// assert!(matches!(error, Error::Cast { row: 1, .. }));
/// ```
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's text explains its fields")]
pub enum Error {
    /// Something else holds the same allocation.
    #[error(
        "the memory is shared; drop its other holders (clones, slices, arrays, exports) or make a copy"
    )]
    Shared,

    /// The memory was borrowed from elsewhere, where it may have holders that we cannot see. So
    /// is a slice from the middle of a buffer that Arrow allocated.
    #[error(
        "the memory is borrowed, or is a slice that Arrow will not release, so it cannot be changed in place; `make_mut` copies it first"
    )]
    NotExclusive,

    /// The memory belongs to `found`, and `expected` was asked for.
    #[error("the memory belongs to {found}, not to {expected}; {}", recovery(found))]
    #[non_exhaustive]
    WrongOwner { expected: &'static str, found: &'static str },

    /// The values are only a part of their allocation, starting `offset` bytes in.
    #[error(
        "the values are a part of their allocation, from byte {offset}; on the host, the `into_vec_or_copy` of a `DeviceBuffer` or a `Tensor` moves or copies them to the start of one"
    )]
    #[non_exhaustive]
    PartOfAllocation { offset: usize },

    /// The allocation's size or alignment is not that of a `Vec` of `element`.
    #[error(
        "the allocation's size or alignment is not that of a Vec<{element}>; the `into_vec_or_copy` of a `DeviceBuffer` or a `Tensor` copies it into one"
    )]
    #[non_exhaustive]
    AllocationLayout { element: &'static str },

    /// The host cannot read memory on `device`.
    #[error("the host cannot read memory on {device}; bring it to the cpu with `to_device` first")]
    #[non_exhaustive]
    NotOnHost { device: Device },

    /// The allocator or operation does not serve `device`.
    #[error("this allocator or operation does not serve the device {device}; choose one that does{}", backend_hint(*device))]
    UnsupportedDevice { device: Device },

    /// The address is not a multiple of `align`.
    #[error("the values are not aligned to {align} bytes; make a copy to align them")]
    #[non_exhaustive]
    Misaligned { align: usize },

    /// `bytes` is not a whole number of elements of `element_size` bytes.
    #[error(
        "{bytes} bytes are not a whole number of {element_size}-byte elements; slice them or choose another type"
    )]
    #[non_exhaustive]
    ElementSize { bytes: usize, element_size: usize },

    /// The bytes of the element at `index` are not a valid `element`.
    #[error("element {index} is not a valid {element}; read the values as integers instead")]
    #[non_exhaustive]
    InvalidValue { element: &'static str, index: usize },

    /// Foreign code could turn the bytes into an invalid `element` while they are borrowed.
    #[error(
        "foreign code may still write this memory, so it cannot be borrowed as {element}; copy it with `to_vec`"
    )]
    #[non_exhaustive]
    ForeignWritable { element: &'static str },

    /// `what` reaches `index`, outside a length of `len`.
    #[error("{what} {index} is out of bounds for a length of {len}")]
    #[non_exhaustive]
    OutOfBounds { what: &'static str, index: i128, len: usize },

    /// A size does not fit the address space.
    #[error("the shape, strides or offset overflow the address space; use smaller ones")]
    Overflow,

    /// `what` is `found`, past the documented `limit`.
    #[error("{what} is {found}, past the limit of {limit}")]
    #[non_exhaustive]
    Limit { what: &'static str, limit: usize, found: usize },

    /// The elements are `found`, and `expected` was asked for.
    #[error(
        "the elements are {found}, not {expected}; ask for {found}, or cast them with the `dtype` option of a copy such as `contiguous_with`"
    )]
    #[non_exhaustive]
    WrongDType { expected: DType, found: DType },

    /// The tensor has `found` axes, and `expected` are needed.
    #[error("the rank is {found} where {expected} is needed; reshape the tensor")]
    #[non_exhaustive]
    WrongRank { expected: usize, found: usize },

    /// The shape is `found`, and `expected` is needed.
    #[error("the shape is {found:?} where {expected:?} is needed")]
    #[non_exhaustive]
    WrongShape { expected: Vec<usize>, found: Vec<usize> },

    /// An argument makes no sense, for `reason`.
    #[error("{reason}")]
    #[non_exhaustive]
    InvalidArgument { reason: String },

    /// No view is possible, for `reason`, and the call does not copy or was told not to. `hint` says
    /// what to do.
    #[error("a copy is needed because {reason}; {hint}")]
    #[non_exhaustive]
    CopyRequired { reason: CopyReason, hint: &'static str },

    /// `row` of `column` is or holds a null. `hint` says what to do.
    #[error("{} has a null in row {row}; {hint}", Label(column))]
    #[non_exhaustive]
    Null { column: String, row: usize, hint: &'static str },

    /// `value` does not fit `dtype`. A tensor has no `column`, and its `row` is along axis 0.
    #[error(
        "{}row {row}: {value} does not fit {dtype}; choose a `dtype` that holds it",
        Named(column)
    )]
    #[non_exhaustive]
    Cast { column: Option<String>, row: usize, value: String, dtype: DType },

    /// There is no conversion between the two types.
    #[error("{}{from} cannot be cast to {to}; keep the `dtype` as it is", Named(column))]
    #[non_exhaustive]
    UnsupportedCast { column: Option<String>, from: DType, to: DType },

    /// The `fill` value does not fit `dtype`.
    #[error(
        "{}: the fill value {fill} does not fit {dtype}; choose another `fill` or `dtype`",
        Label(column)
    )]
    #[non_exhaustive]
    Fill { column: String, fill: Scalar, dtype: DType },

    /// There is no such `column` among the `known` ones.
    #[error("there is no column {column:?}; choose among {known:?}")]
    #[non_exhaustive]
    UnknownColumn { column: String, known: Vec<String> },

    /// `column` has only `rows` rows, and `index` is not one.
    #[error("{} has no row {index}; indices have to be at least 0 and below {rows}", Label(column))]
    #[non_exhaustive]
    NoSuchRow { column: String, index: i128, rows: usize },

    /// `row` of `column` has `len` items, more than the `length` to pad to.
    #[error(
        "{} has {len} items in row {row}, more than the `length` or `max_length` of {length}; raise that, or set `truncate`",
        Label(column)
    )]
    #[non_exhaustive]
    TooLong { column: String, row: usize, len: usize, length: usize },

    /// No type holds both `column`'s `dtype` and the `others` before it exactly.
    #[error(
        "{} is {dtype} and those before it are {others}, and no type holds both exactly; choose a `dtype`",
        Label(column)
    )]
    #[non_exhaustive]
    NoCommonDType { column: String, dtype: DType, others: DType },

    /// The call does not serve the column's type. `hint` says what does.
    #[error("{} has type {}: {hint}", Label(column), brief(data_type))]
    #[non_exhaustive]
    UnsupportedType { column: String, data_type: DataType, hint: &'static str },

    /// A list or tensor in `row` has the shape `found`, and earlier ones `expected`. `hint` says
    /// what to do.
    #[error(
        "{} holds ragged lists: row {row} has the shape {found:?} where others have {expected:?}; {hint}",
        Label(column)
    )]
    #[non_exhaustive]
    Ragged {
        column: String,
        row: usize,
        expected: Vec<usize>,
        found: Vec<usize>,
        hint: &'static str,
    },

    /// The column's extension metadata is broken, for `reason`.
    #[error(
        "{} has invalid extension metadata: {reason}; mend it, or remove the extension name to read the storage",
        Label(column)
    )]
    #[non_exhaustive]
    Metadata { column: String, reason: String },

    /// The column's data contradicts its type, its other chunks or itself, for `reason`.
    #[error("{} is inconsistent: {reason}", Label(column))]
    #[non_exhaustive]
    MalformedColumn { column: String, reason: String },

    /// A C structure from another library breaks its specification, for `reason`.
    #[error("the producer's descriptor cannot be used: {reason}")]
    #[non_exhaustive]
    Descriptor { reason: String },

    /// Parts `first` and `second` of a split address the same byte. They are equal if one part
    /// addresses a byte twice.
    #[error("{} the same memory twice, so it cannot be written; choose disjoint layouts, or make a copy", SplitParts(*first, *second))]
    #[non_exhaustive]
    Overlap { first: usize, second: usize },

    /// Whether parts `first` and `second` overlap was not settled in `effort` steps.
    #[error("whether {} the same memory twice is unknown after {effort} steps; choose simpler strides", SplitParts(*first, *second))]
    #[non_exhaustive]
    OverlapUnknown { first: usize, second: usize, effort: usize },

    /// Parts `first` and `second` of a split interleave in memory that maps whole byte ranges.
    #[error(
        "layouts {first} and {second} interleave, and mapped memory splits only into disjoint byte ranges; write them one after the other"
    )]
    #[non_exhaustive]
    Interleaved { first: usize, second: usize },

    /// The handle was made by another group.
    #[error("the handle belongs to another group; use it with the group that made it")]
    ForeignHandle,

    /// What the handle named has left its group.
    #[error("what the handle named has been removed or taken out of its group")]
    StaleHandle,

    /// This thread has no environment allocator.
    #[error("this thread has no environment allocator; set one with `env::with_allocator`")]
    NoAllocator,

    /// `bytes` could not be allocated on `device`.
    #[error(
        "cannot allocate {bytes} bytes on {device}; free some memory or work in smaller batches"
    )]
    OutOfMemory { bytes: usize, device: Device },

    /// An allocator failed. `kind` names an exception, as in DLPack's allocator interface.
    #[error("the allocator failed with {kind}: {message}")]
    Allocator { kind: String, message: String },

    /// CUDA cannot be used at all, for `reason`.
    #[error("CUDA is not available: {reason}")]
    #[non_exhaustive]
    CudaUnavailable { reason: &'static str },

    /// There are only `count` CUDA devices.
    #[error("there is no device cuda:{ordinal}; choose an ordinal below {count}")]
    #[non_exhaustive]
    NoSuchDevice { ordinal: u32, count: u32 },

    /// The CUDA driver's `call` returned the error with this `code` and `name`.
    #[error("{call} failed with {name} ({code})")]
    #[non_exhaustive]
    Cuda { call: &'static str, code: u32, name: String },

    /// The CUDA driver could not compile the crate's kernels, and gave this `code` and `log`.
    #[error(
        "the CUDA driver refused our kernels ({code}), so copies go by way of the host; they need a driver from CUDA 12.0 and a GPU from Volta on. Its log: {log}"
    )]
    #[non_exhaustive]
    KernelsRefused { code: u32, log: String },

    /// The `error` came from the file or other fragment of a loader's source that is called `name`.
    /// Its row, if it has one, is counted from the start of that.
    #[error("in {name:?}: {error}")]
    #[non_exhaustive]
    Fragment {
        name: String,
        #[source]
        error: Box<Error>,
    },

    /// An error from Arrow.
    #[error(transparent)]
    Arrow(#[from] ArrowError),

    /// An error from the caller's own code.
    #[error(transparent)]
    External(Box<dyn std::error::Error + Send + Sync>),
}

impl Error {
    #[cold]
    pub(crate) fn invalid(reason: impl Into<String>) -> Self {
        Self::InvalidArgument { reason: reason.into() }
    }

    #[cold]
    pub(crate) fn unsupported(column: &Field, hint: &'static str) -> Self {
        let (column, data_type) = (column.name().clone(), column.data_type().clone());
        Self::UnsupportedType { column, data_type, hint }
    }

    #[cold]
    pub(crate) fn descriptor(reason: impl Into<String>) -> Self {
        Self::Descriptor { reason: reason.into() }
    }

    #[cold]
    pub(crate) fn changed_type(
        column: &str,
        origin: Origin,
        found: &DataType,
        first: &DataType,
    ) -> Self {
        let (found, first) = (brief(found), brief(first));
        let reason = format!(
            "{origin} has it as {found}, where it has been {first}; convert them to one type first"
        );
        Self::MalformedColumn { column: column.into(), reason }
    }

    #[cold]
    pub(crate) fn out_of_bounds(what: &'static str, index: usize, len: usize) -> Self {
        Self::OutOfBounds { what, index: index as i128, len }
    }

    #[cold]
    pub(crate) fn limit(what: &'static str, limit: usize, found: usize) -> Self {
        Self::Limit { what, limit, found }
    }

    #[cold]
    pub(crate) fn in_fragment(self, name: &str) -> Self {
        Self::Fragment { name: name.into(), error: Box::new(self) }
    }

    /// The row that the error is about.
    pub(crate) fn row_mut(&mut self) -> Option<&mut usize> {
        match self {
            Self::Null { row, .. }
            | Self::Cast { row, .. }
            | Self::TooLong { row, .. }
            | Self::Ragged { row, .. } => Some(row),
            _ => None,
        }
    }
}

/// A column in a message. One that comes alone, as from Python, often has no name.
pub(crate) struct Label<'a>(pub(crate) &'a str);

impl fmt::Display for Label<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            "" => f.write_str("the column"),
            name => write!(f, "column {name:?}"),
        }
    }
}

/// Where some rows came from, in a message about their type.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Batch(usize),
    /// The file or fragment that [`Error::Fragment`] names.
    Fragment,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Batch(number) => write!(f, "batch {number}"),
            Self::Fragment => f.write_str("this one"),
        }
    }
}

fn backend_hint(device: Device) -> &'static str {
    match device.is_opaque() {
        true => {
            ". Memory goes there through a `Backend` in Rust's options, and comes back only if a backend made it or took it over"
        }
        false => "",
    }
}

/// How to get at memory that belongs to the owner described as `found`.
fn recovery(found: &str) -> &'static str {
    match found {
        "an external owner" | "a CUDA slice" | "a backend's buffer" => {
            "`into_owner` with the type that went in hands that back, and on the host `to_vec` copies the values"
        }
        _ => {
            "on the host, the `into_vec_or_copy` of a `DeviceBuffer` or a `Tensor` gives the values as a Vec"
        }
    }
}

/// The start of a type, which for a whole table would bury the advice after it.
pub(crate) fn brief(data_type: &DataType) -> String {
    let text = data_type.to_string();
    text.char_indices().nth(80).map_or(text.clone(), |(end, _)| format!("{}...", &text[..end]))
}

/// The start of a message about a column, if there is one.
struct Named<'a>(&'a Option<String>);

impl fmt::Display for Named<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|name| write!(f, "{}, ", Label(name)))
    }
}

/// The subject and verb of a message about one or two parts of a split.
struct SplitParts(usize, usize);

impl fmt::Display for SplitParts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self(first, second) if first == second => write!(f, "layout {first} addresses"),
            Self(first, second) => write!(f, "layouts {first} and {second} address"),
        }
    }
}

impl From<Error> for ArrowError {
    fn from(error: Error) -> Self {
        match error {
            Error::Arrow(error) => error,
            error => Self::ExternalError(Box::new(error)),
        }
    }
}

/// Why a view was impossible.
///
/// ```
/// use arrow_device::{CopyPolicy, CopyReason, Error, Options, Tensor};
///
/// let reversed = Tensor::from(vec![1, 2]).slice(0, .., -1)?;
/// let view = reversed.contiguous_with(&Options::new().copy(CopyPolicy::Never));
/// assert!(matches!(view, Err(Error::CopyRequired { reason: CopyReason::NotContiguous, .. })));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[non_exhaustive]
pub enum CopyReason {
    /// The elements are gapped, reversed, broadcast or permuted.
    #[error("the elements are not adjacent in row-major order")]
    NotContiguous,
    /// The address does not suit the element type.
    #[error("the values are misaligned")]
    Misaligned,
    /// Arrow's booleans are bits and a tensor's are bytes.
    #[error("Arrow stores booleans as bits, and tensors as the bytes 0 and 1")]
    Booleans,
    /// The column is dictionary, run-end or decimal encoded.
    #[error("the column is dictionary, run-end or decimal encoded")]
    Encoded,
    /// The rows lie in several chunks.
    #[error("the rows lie in several chunks")]
    Chunks,
    /// Nulls have to be filled.
    #[error("nulls have to be filled")]
    Nulls,
    /// Another element type was asked for.
    #[error("another dtype was asked for")]
    Cast,
    /// The consumer may write, and the memory is read-only.
    #[error("the memory is read-only and the consumer may write to it")]
    ReadOnly,
    /// The memory is on another device.
    #[error("the memory is on another device")]
    Device,
    /// Arrow is to own the memory, which is shared or is not a whole `Vec`.
    #[error("Arrow can own only a whole Vec that nothing else holds")]
    NotNative,
}

impl From<CopyReason> for Error {
    fn from(reason: CopyReason) -> Self {
        let hint = match reason {
            CopyReason::NotNative => "allow one with the `copy` option, or leave `native` out",
            CopyReason::NotContiguous | CopyReason::Misaligned => {
                "allow one with the `copy` option, or for a tensor make it with `contiguous`"
            }
            _ => "allow one with the `copy` option",
        };
        Self::CopyRequired { reason, hint }
    }
}
