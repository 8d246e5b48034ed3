//! Collecting a column's arrays under one row type, and fixing its shape.
//!
//! A [`ColumnBuilder`] takes the arrays one by one, as [`Chunk`]s. It becomes a [`ResolvedColumn`], from
//! which every operation reads.

mod builder;
mod chunk;
mod find;
mod index;
mod resolved;
mod survey;

#[cfg(feature = "cuda")]
pub(super) use self::builder::Learn;
pub(crate) use self::builder::{ColumnBuilder, RowShapes, check_fields};
pub(super) use self::chunk::Chunk;
pub(super) use self::find::find;
pub(crate) use self::resolved::{ResolvedColumn, Selection};
