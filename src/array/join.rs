//! Whole arrays as one valid array on the host, for joining chunks, for pickling and after a download.

use arrow_array::ArrayRef;
use arrow_schema::Field;

use super::DeviceArray;
use super::gather::{Keep, gather};
use crate::device::Device;
use crate::error::Result;

impl DeviceArray {
    /// The chunks of `field` one after the other, under offsets and keys that no other library can write.
    pub(crate) fn join(field: &Field, chunks: &[Self]) -> Result<ArrayRef> {
        let on_host = |chunk: &Self| {
            let mut chunk = chunk.check_field(field).and_then(|()| chunk.to_device(Device::Cpu))?;
            chunk.node.make_mut().make_readable().map(|()| chunk)
        };
        let chunks = chunks.iter().map(on_host).collect::<Result<Vec<_>>>()?;
        let spans: Vec<_> = chunks.iter().map(|chunk| 0..chunk.len()).enumerate().collect();
        gather(field, &Vec::from_iter(chunks.iter().map(Into::into)), &spans, Keep::All)
    }
}
