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
        Self::join_keeping(field, chunks, Keep::All)
    }

    /// Its own rows, without the megabytes of a dictionary or of views' data that a few of them may refer to.
    #[cfg(feature = "python")]
    pub(crate) fn to_stored(&self) -> Result<ArrayRef> {
        let join = |keep| Self::join_keeping(self.field(), std::slice::from_ref(self), keep);
        let (whole, size) = (join(Keep::All)?, |array: &ArrayRef| array.get_buffer_memory_size());
        if size(&whole) <= (self.len().saturating_mul(1024)).max(1 << 20) {
            return Ok(whole);
        }
        Ok(join(Keep::Nothing).ok().filter(|own| size(own) < size(&whole) / 16).unwrap_or(whole))
    }

    fn join_keeping(field: &Field, chunks: &[Self], keep: Keep) -> Result<ArrayRef> {
        let on_host = |chunk: &Self| {
            let mut chunk = chunk.check_field(field).and_then(|()| chunk.to_device(Device::Cpu))?;
            chunk.node.make_mut().make_readable().map(|()| chunk)
        };
        let chunks = chunks.iter().map(on_host).collect::<Result<Vec<_>>>()?;
        let spans: Vec<_> = chunks.iter().map(|chunk| 0..chunk.len()).enumerate().collect();
        gather(field, &Vec::from_iter(chunks.iter().map(Into::into)), &spans, keep)
    }
}
