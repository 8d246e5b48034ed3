//! Host copies of a few parts of an array that is on a GPU.
//!
//! A mirror is as long as its buffer, so offsets mean what they did. All but the parts that were asked
//! for are zeros, which take no memory until they are touched.

use std::ops::Range;
use std::sync::Arc;

use super::node::Node;
use super::region::Region;
use crate::device::Device;
use crate::error::Result;
use crate::memory::{Block, Request, VecAllocator};
use crate::tensor::{Options, move_bytes};

impl Node {
    /// Makes the validity of these slots readable.
    pub(crate) fn mirror_validity(
        &mut self,
        slots: &[Range<usize>],
        options: &Options,
    ) -> Result<()> {
        let Some((bits, offset)) = &mut self.validity else { return Ok(()) };
        let bytes = slots.iter().map(|it| (*offset + it.start) / 8..(*offset + it.end).div_ceil(8));
        mirror(bits, bytes, options)
    }

    /// Makes these bytes of one buffer readable, as far as it has them. A buffer is mirrored only once.
    pub(crate) fn mirror_buffer(
        &mut self,
        buffer: usize,
        bytes: impl Iterator<Item = Range<usize>>,
        options: &Options,
    ) -> Result<()> {
        mirror(&mut self.buffers[buffer], bytes, options)
    }

    pub(crate) fn child_mut(&mut self, index: usize) -> &mut Self {
        &mut self.children[index]
    }
}

fn mirror(
    region: &mut Region,
    parts: impl Iterator<Item = Range<usize>>,
    options: &Options,
) -> Result<()> {
    if region.is_readable() {
        return Ok(());
    }
    let request = Request::bytes(region.len(), Device::Cpu)?.zeroed();
    let mut copy = Block::allocate(&request, Arc::new(VecAllocator))?.into_zeroed()?;
    let (source, bytes) = (region.to_buffer(), copy.as_mut_slice::<u8>()?);
    for part in parts.map(|it| it.start..it.end.min(region.len())).filter(|it| !it.is_empty()) {
        let fetched = move_bytes(source.slice(part.clone())?, Device::Cpu, &options.for_step())?;
        bytes[part].copy_from_slice(fetched.as_slice()?);
    }
    *region = copy.into();
    Ok(())
}
