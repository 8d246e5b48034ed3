//! Columns and batches from `Vec`s and back, and `Vec`s that come home by themselves.

mod columns;
mod kernels;
mod native;
mod pool;
mod random;
mod refusals;

use std::sync::Arc;

use arrow_array::{ArrayRef, make_array};
use arrow_device::DeviceArray;
use arrow_device::vecs::List;
use arrow_schema::{DataType, Field, Schema, SchemaRef};

fn field(data_type: DataType) -> Field {
    Field::new("x", data_type, true)
}

fn schema(fields: impl IntoIterator<Item = (&'static str, DataType)>) -> SchemaRef {
    Arc::new(Schema::new(Vec::from_iter(fields.into_iter().map(|it| Field::new(it.0, it.1, true)))))
}

fn text(offsets: &[i32], values: &str) -> List<String> {
    List { offsets: offsets.to_vec(), values: values.into() }
}

/// Through Arrow's own export and import.
fn through_c(array: ArrayRef) -> ArrayRef {
    let (exported, schema) = arrow_array::ffi::to_ffi(&array.to_data()).unwrap();
    // SAFETY: Arrow has just exported it.
    make_array(unsafe { arrow_array::ffi::from_ffi(exported, &schema) }.unwrap())
}

/// Through this crate's export and import.
fn through_our_c(array: ArrayRef) -> ArrayRef {
    let array = DeviceArray::from_arrow(field(array.data_type().clone()), array).unwrap();
    let (exported, schema) = array.into_ffi().unwrap();
    // SAFETY: our own export.
    unsafe { DeviceArray::from_ffi(exported, &schema) }.unwrap().to_arrow().unwrap()
}
