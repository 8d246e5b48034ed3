//! The operations on a column, one in each file.
//!
//! An operation describes its result as a `Job`. `run.rs` serves that with a view if `view.rs` finds one,
//! and otherwise has an executor copy.

mod pad;
mod run;
mod small_matrix;
mod take;
mod to_masked;
mod to_ragged;
mod to_tensor;
mod unpad;
mod view;

use arrow_schema::FieldRef;

pub(crate) use self::small_matrix::small_matrix;
pub(crate) use self::to_tensor::to_tensor;
pub(super) use self::unpad::unpad;
use super::input::{ColumnBuilder, RowShapes};
use crate::array::DeviceArray;
use crate::error::{Origin, Result};
use crate::tensor::Options;

impl ColumnBuilder {
    /// A builder for arrays on any device, which learns a shape on a GPU without a download.
    pub(crate) fn on_any_device(
        field: &FieldRef,
        shapes: RowShapes,
        options: &Options,
    ) -> Result<Self> {
        let builder = Self::new(field, shapes, options)?;
        #[cfg(feature = "cuda")]
        let builder = builder.with_scan(super::cuda::scan);
        Ok(builder)
    }

    /// All the arrays of a column, which is where every operation starts.
    pub(crate) fn collect(
        field: &FieldRef,
        arrays: impl Iterator<Item = Result<DeviceArray>>,
        shapes: RowShapes,
        options: &Options,
    ) -> Result<Self> {
        let mut builder = Self::on_any_device(field, shapes, options)?;
        builder.reserve(arrays.size_hint().0);
        for (number, array) in arrays.enumerate() {
            builder.push(array?, &[], Origin::Batch(number), options)?;
        }
        Ok(builder)
    }
}
