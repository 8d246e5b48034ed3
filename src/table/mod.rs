//! Many columns or chunks to tensors, and back.

mod batch;
