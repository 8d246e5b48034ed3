//! Any column or batch from plain `Vec`s, and the same `Vec`s back, without a copy.
//!
//! ```
//! use std::sync::Arc;
//! use arrow_device::arrow_schema::{DataType, Field, Schema};
//! use arrow_device::vecs::{self, Bits, List, Nullable};
//!
//! let schema = Arc::new(Schema::new(vec![
//!     Field::new("score", DataType::Float32, true),
//!     Field::new("name", DataType::Utf8, false),
//! ]));
//! let scores = Nullable { values: vec![0.5_f32, 0.0], valid: Some(Bits::from_iter([true, false])) };
//! let names = List { offsets: vec![0, 3, 8], values: String::from("AdaGrace") };
//! let pointer = names.values.as_ptr();
//!
//! let batch = vecs::into_batch((scores, names), schema)?;
//! let (scores, names): (Nullable<Vec<f32>>, List<String>) = vecs::from_batch(batch)?;
//! assert_eq!((scores.values[0], names.values.as_ptr()), (0.5, pointer));
//! # Ok::<(), arrow_device::Error>(())
//! ```
//!
//! # Which type is which
//!
//! | Arrow | Rust |
//! |---|---|
//! | integers and floats | `Vec<T>` |
//! | dates, times, durations, intervals and decimals | a `Vec` of what Arrow stores, such as `i64` or `i128` |
//! | `Boolean` | [`Bits`] |
//! | `Utf8`, `Binary` | [`List<String>`](List), `List<Vec<u8>>` |
//! | `List`, `Map` | `List<V>`, `List<(K, V)>` |
//! | `LargeUtf8`, `LargeBinary`, `LargeList` | `List<_, i64>` |
//! | `FixedSizeBinary` | a flat `Vec<u8>`, or a `Vec<T>` for an element type that is stored so, such as `bf16` |
//! | `FixedSizeList`, `arrow.fixed_shape_tensor` | its items, flat and in their stored order |
//! | `Dictionary` | [`Dictionary<K, V>`] |
//! | `Struct`, a record batch | a tuple of up to 16 |
//! | any of these with nulls | [`Nullable<V>`] |
//!
//! View types, runs, unions and Arrow's null type are refused.
#![deny(unsafe_code)]

mod build;
mod claim;
mod kind;
#[allow(unsafe_code, reason = "it casts Vecs")]
mod parts;
mod types;

use arrow_array::{Array, ArrayRef, RecordBatch, RecordBatchOptions, make_array};
use arrow_schema::{Field, SchemaRef};

use self::claim::Claims;
use self::kind::{Kind, TypeLevel};
use self::parts::VecPart;
pub use self::parts::{Value, Vecs};
pub use self::types::{Bits, Dictionary, List, Nullable};
use crate::array::Node;
use crate::array::detach::{detach_array, detach_batch};
use crate::array::handover::Handover;
use crate::array::types::check_depth;
use crate::column::ArrowOptions;
use crate::error::{Rejected, Result};

/// A tuple of `Vec`s as the columns of a batch. Nothing is copied. The [module](self) has an example.
///
/// # Errors
/// [`Error::MalformedColumn`](crate::Error::MalformedColumn) if the numbers of rows differ, an offset or
/// a key is invalid, or a field forbids its nulls. Any other error means that a field's type is not that
/// of its `Vec`s. They come back as they were.
pub fn into_batch<V: Vecs>(vecs: V, schema: SchemaRef) -> Result<RecordBatch, Rejected<V>> {
    into_batch_with(vecs, schema, &ArrowOptions::new())
}

/// Like [`into_batch`]. Of the options, it uses [`lend`](ArrowOptions::lend) and [`native`](ArrowOptions::native).
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::arrow_schema::{DataType, Field, Schema};
/// use arrow_device::{ArrowOptions, VecPool, vecs};
///
/// let schema = Arc::new(Schema::new(vec![Field::new("id", DataType::Int64, false)]));
/// let pool = VecPool::new(1 << 20);
/// drop(vecs::into_batch_with((vec![7_i64; 100],), schema, &ArrowOptions::new().lend(&pool))?);
/// assert_eq!(pool.stats().idle_bytes, 800);
/// # Ok::<(), arrow_device::Error>(())
/// ```
///
/// # Errors
/// Those of `into_batch`.
pub fn into_batch_with<V: Vecs>(
    vecs: V,
    schema: SchemaRef,
    options: &ArrowOptions,
) -> Result<RecordBatch, Rejected<V>> {
    let batch = wrap(vecs, options, |parts| batch_of(V::KIND, parts, schema))?;
    Ok(if let Handover::Native = options.handover {
        Handover::Native.apply_to_batch(batch)
    } else {
        batch
    })
}

/// `Vec`s as an array of the `field`'s type. Nothing is copied. [`List`] has an example.
///
/// # Errors
/// Those of [`into_batch`].
pub fn into_array<V: Vecs>(vecs: V, field: &Field) -> Result<ArrayRef, Rejected<V>> {
    into_array_with(vecs, field, &ArrowOptions::new())
}

/// Like [`into_array`], with the options that [`into_batch_with`] uses.
///
/// ```
/// use arrow_device::arrow_schema::{DataType, Field};
/// use arrow_device::{ArrowOptions, vecs};
///
/// let field = Field::new("id", DataType::Int64, false);
/// let array = vecs::into_array_with(vec![7_i64], &field, &ArrowOptions::new().native(true))?;
/// let buffer = array.to_data().buffers()[0].clone();
/// drop(array);
/// assert_eq!(buffer.into_vec::<i64>(), Ok(vec![7])); // Arrow's own call
/// # Ok::<(), arrow_device::Error>(())
/// ```
///
/// # Errors
/// Those of [`into_batch`].
pub fn into_array_with<V: Vecs>(
    vecs: V,
    field: &Field,
    options: &ArrowOptions,
) -> Result<ArrayRef, Rejected<V>> {
    let array = wrap(vecs, options, |parts| {
        let rows = count(field, V::KIND, parts)?;
        array_of(field, V::KIND, parts, rows.unwrap_or(0))
    })?;
    Ok(if let Handover::Native = options.handover { Handover::Native.apply(array) } else { array })
}

/// Calls `make` on the `Vec`s' buffers, and puts those together again if it fails.
fn wrap<V: Vecs, R>(
    vecs: V,
    options: &ArrowOptions,
    make: impl FnOnce(&[Option<VecPart>]) -> Result<R>,
) -> Result<R, Rejected<V>> {
    let mut parts = Vec::with_capacity(V::KIND.parts());
    vecs.dismantle(&mut parts);
    // Lent first, so that Vecs which the arrays do not keep, such as empty ones, return to the pool too.
    if let Handover::Lent(pool) = &options.handover {
        parts.iter_mut().flatten().for_each(|part| pool.adopt(&mut part.buffer));
    }
    make(&parts).map_err(|error| error.reject(V::assemble(&mut parts.into_iter())))
}

fn count(field: &Field, kind: &'static Kind, parts: &[Option<VecPart>]) -> Result<Option<usize>> {
    check_depth(field.data_type())?;
    build::count(&TypeLevel::new(field, None), kind, parts)
}

fn array_of(
    field: &Field,
    kind: &'static Kind,
    parts: &[Option<VecPart>],
    rows: usize,
) -> Result<ArrayRef> {
    let node = build::build(&TypeLevel::new(field, None), kind, parts, rows, &|_| false)?;
    Ok(make_array(node.to_data(field.data_type())?))
}

fn batch_of(
    kind: &'static Kind,
    parts: &[Option<VecPart>],
    schema: SchemaRef,
) -> Result<RecordBatch> {
    let kinds = kind::columns(kind, schema.fields())?;
    let (columns, mut rows) = (|| schema.fields().iter().zip(build::fields(kinds, parts)), None);
    for (field, (kind, parts)) in columns() {
        rows = rows.or(count(field, kind, parts)?);
    }
    let rows = rows.unwrap_or(0);
    let arrays = columns().map(|(field, (kind, parts))| array_of(field, kind, parts, rows));
    let (arrays, options) =
        (arrays.collect::<Result<_>>()?, RecordBatchOptions::new().with_row_count(Some(rows)));
    Ok(RecordBatch::try_new_with_options(schema, arrays, &options)?)
}

/// The `Vec`s under a batch, as a tuple, with their pointers and capacities. This never copies, and if
/// any buffer is refused, the whole batch comes back. The [module](self) has an example.
///
/// The `Vec`s may have come from [`into_batch`], from any other call of this crate or from Arrow, also by
/// way of the C interface. An empty one comes back as a new `Vec`.
///
/// # Errors
/// - Those of [`DeviceBuffer::into_vec`](crate::DeviceBuffer::into_vec), such as
///   [`Error::Shared`](crate::Error::Shared). The message of the [`Rejected`] names the column and the
///   buffer. [`from_batch_or_copy`] copies such buffers.
/// - [`Error::Null`](crate::Error::Null) for a null at a level without a [`Nullable`], unless it lies
///   inside another null. A dictionary's null value counts even if no row has it, and its `row` is then 0.
/// - Any other error means that a column's type is not that of its `Vec`s, and says which that is.
pub fn from_batch<V: Vecs>(batch: RecordBatch) -> Result<V, Rejected<RecordBatch>> {
    Ok(V::assemble(&mut batch_parts(batch, V::KIND, false)?))
}

/// Like [`from_batch`], but each buffer that cannot be had is copied. Slices come back with only their
/// own rows, and offsets that start at 0. A slice that nothing else holds is moved within its allocation.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::arrow_array::{ArrayRef, RecordBatch, StringArray};
/// use arrow_device::vecs::{self, List};
///
/// let names: ArrayRef = Arc::new(StringArray::from(vec!["Ada", "Grace"]));
/// let batch = RecordBatch::try_from_iter([("name", names)])?;
/// let (names,): (List<String>,) = vecs::from_batch_or_copy(batch.slice(1, 1))?;
/// assert_eq!(names, List { offsets: vec![0, 5], values: "Grace".into() });
/// # Ok::<(), arrow_device::Error>(())
/// ```
///
/// # Errors
/// Those of `from_batch` that concern types and nulls, [`Error::InvalidValue`](crate::Error::InvalidValue) for
/// a byte that is no `bool`, and [`Error::OutOfMemory`](crate::Error::OutOfMemory).
pub fn from_batch_or_copy<V: Vecs>(batch: RecordBatch) -> Result<V, Rejected<RecordBatch>> {
    Ok(V::assemble(&mut batch_parts(batch, V::KIND, true)?))
}

/// Like [`from_batch`], for one array.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::arrow_array::Int32Array;
/// use arrow_device::vecs::{self, Nullable};
///
/// let ages: Nullable<Vec<i32>> = vecs::from_array(Arc::new(Int32Array::from(vec![30, 41])))?;
/// assert_eq!(ages, Nullable { values: vec![30, 41], valid: None });
/// # Ok::<(), arrow_device::Error>(())
/// ```
///
/// # Errors
/// Those of `from_batch`.
pub fn from_array<V: Vecs>(array: ArrayRef) -> Result<V, Rejected<ArrayRef>> {
    Ok(V::assemble(&mut array_parts(array, V::KIND, false)?))
}

/// Like [`from_batch_or_copy`], for one array.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::arrow_array::BooleanArray;
/// use arrow_device::vecs::{self, Bits};
///
/// let flags = BooleanArray::from(vec![false, true, false]);
/// let tail: Bits = vecs::from_array_or_copy(Arc::new(flags.slice(1, 2)))?;
/// assert_eq!(tail, Bits::from_iter([true, false]));
/// # Ok::<(), arrow_device::Error>(())
/// ```
///
/// # Errors
/// Those of `from_batch_or_copy`.
pub fn from_array_or_copy<V: Vecs>(array: ArrayRef) -> Result<V, Rejected<ArrayRef>> {
    Ok(V::assemble(&mut array_parts(array, V::KIND, true)?))
}

fn batch_parts(
    batch: RecordBatch,
    kind: &'static Kind,
    may_copy: bool,
) -> Result<impl Iterator<Item = Option<VecPart>>, Rejected<RecordBatch>> {
    let (schema, mut claims) = (batch.schema(), Claims::new(may_copy));
    let buffers = detach_batch(batch, |arrays, nodes| {
        for (index, kind) in kind::columns(kind, schema.fields())?.iter().enumerate() {
            add_column(&mut claims, schema.field(index), kind, &arrays[index], &nodes[index])?;
        }
        Ok(claims.take())
    })?;
    Ok(claims.into_parts(buffers))
}

fn array_parts(
    array: ArrayRef,
    kind: &'static Kind,
    may_copy: bool,
) -> Result<impl Iterator<Item = Option<VecPart>>, Rejected<ArrayRef>> {
    let (field, mut claims) =
        (Field::new("", array.data_type().clone(), true), Claims::new(may_copy));
    let buffers = detach_array(array, |array, node| {
        add_column(&mut claims, &field, kind, array, node).map(|()| claims.take())
    })?;
    Ok(claims.into_parts(buffers))
}

fn add_column(
    claims: &mut Claims,
    field: &Field,
    kind: &'static Kind,
    array: &ArrayRef,
    node: &Node,
) -> Result<()> {
    // The array's own type is the one that describes its buffers.
    let mut at = TypeLevel::new(field, None);
    at.data_type = array.data_type();
    claims.add(&at, kind, node, 0..node.len(), &Some)
}
