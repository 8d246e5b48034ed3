//! Tensors as the columns of a record batch.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{Field, Schema};

use crate::column::ArrowOptions;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::tensor::CopyPolicy;
use crate::tensor::group::{Group, TensorId};

impl Group {
    /// Ends the group, and gives these contiguous tensors as named columns, without a copy.
    /// `bool` becomes `arrow.bool8`.
    pub fn into_record_batch(
        self,
        columns: &[(&str, TensorId)],
    ) -> Result<RecordBatch, Rejected<Self>> {
        let options = ArrowOptions::new().copy(CopyPolicy::Never).bool8(true);
        let columns: Result<Vec<_>> =
            columns.iter().map(|&(name, id)| self.freeze(id)?.to_arrow(name, &options)).collect();
        Ok(or_reject!(columns.and_then(|columns| record_batch(columns, 0)), self))
    }
}

/// `rows` counts only if there are no columns.
pub(super) fn record_batch(columns: Vec<(Field, ArrayRef)>, rows: usize) -> Result<RecordBatch> {
    let rows = columns.first().map_or(rows, |(_, array)| array.len());
    if let Some((field, array)) = columns.iter().find(|(_, array)| array.len() != rows) {
        let reason = format!("it has {} rows and the first column has {rows}", array.len());
        return Err(Error::MalformedColumn { column: field.name().clone(), reason });
    }
    let (fields, arrays): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
}
