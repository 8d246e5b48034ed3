//! Some rows of a column, in one array.

use std::ops::Range;
use std::sync::Arc;

use super::excerpt;
use super::level::Place;
use super::storage::Storage;
use crate::array::{Node, Region, SharedNode};
use crate::device::Device;
use crate::error::Result;
use crate::tensor::Options;

/// Unless it [is away](Self::is_away), the host can read all its buffers but perhaps those of its values.
#[derive(Clone)]
pub(super) struct Chunk {
    node: SharedNode,
    storage: Arc<Storage>,
    /// See [`Place::dense_start`].
    dense_start: Option<usize>,
    gpu: Option<Box<OnGpu>>,
}

/// A chunk as it is on a GPU whose kernels can read it, whatever has been fetched since.
#[derive(Clone)]
struct OnGpu {
    node: SharedNode,
    device: Device,
    is_away: bool,
}

impl Chunk {
    /// An array on `device`.
    #[inline]
    pub(super) fn new(
        node: SharedNode,
        storage: Arc<Storage>,
        device: Device,
        options: &Options,
    ) -> Result<Self> {
        let mut chunk = Self::readable(node, storage);
        if device != Device::Cpu {
            chunk.arrive_from(device, options)?;
        }
        Ok(chunk)
    }

    #[inline]
    fn readable(mut node: SharedNode, storage: Arc<Storage>) -> Self {
        if node.has_uncounted_nulls() {
            node.make_mut().count_nulls();
        }
        Self { dense_start: Place::new(&node, &storage).dense_start(), node, storage, gpu: None }
    }

    fn arrive_from(&mut self, device: Device, options: &Options) -> Result<()> {
        if !matches!(device, Device::Cuda(_)) || !self.suits_kernels() {
            return self.fetch(false, options);
        }
        // This learns the lengths of binary data, which the C interface does not tell.
        self.node.make_mut().fetch(&|_| false, options)?;
        let values = self.rows().leaf().buffers().as_ptr_range();
        let is_away = self
            .node
            .any_buffer(&mut |it| !it.is_readable() && !values.contains(&std::ptr::from_ref(it)));
        self.gpu = Some(Box::new(OnGpu { node: self.node.clone(), device, is_away }));
        Ok(())
    }

    /// Makes the offsets, keys and bitmaps readable, and with `values` those too.
    pub(super) fn fetch(&mut self, values: bool, options: &Options) -> Result<()> {
        let node = self.node.make_mut();
        let leaf = Place::new(node, &self.storage).leaf().buffers().as_ptr_range();
        node.fetch(&|region| values || !leaf.contains(&std::ptr::from_ref(region)), options)?;
        node.count_nulls();
        self.dense_start = self.rows().dense_start();
        self.gpu.iter_mut().for_each(|gpu| gpu.is_away = false);
        Ok(())
    }

    /// A chunk of which the host can read `rows` alone, and only with `values` their values.
    pub(super) fn excerpt(
        &self,
        rows: Range<usize>,
        values: bool,
        options: &Options,
    ) -> Result<Self> {
        let node = excerpt::of_rows(&self.node, &self.storage, rows, values, options)?;
        Ok(Self { node: node.into(), gpu: None, ..self.clone() })
    }

    /// Some rows of a chunk on the host.
    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        Self::readable(self.node.slice(rows).into(), Arc::clone(&self.storage))
    }

    /// The same array, read in another way.
    pub(super) fn with_storage(self, storage: Arc<Storage>) -> Self {
        Self { dense_start: Place::new(&self.node, &storage).dense_start(), storage, ..self }
    }

    /// Whether it has offsets, keys or bitmaps that only a GPU can read.
    #[inline]
    pub(super) fn is_away(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.is_away)
    }

    pub(super) fn suits_kernels(&self) -> bool {
        let is_elsewhere =
            &mut |it: &Region| it.device() != Device::Cpu && !it.to_buffer().suits_kernels();
        self.gpu.is_some() || (self.storage.suits_kernels() && !self.node.any_buffer(is_elsewhere))
    }

    /// The GPU whose kernels can read it where it is, or else the CPU.
    pub(super) fn device(&self) -> Device {
        self.gpu.as_ref().map_or(Device::Cpu, |gpu| gpu.device)
    }

    /// Its buffers on `device`, to which they are copied if they are elsewhere.
    pub(super) fn node_on(&self, device: Device, options: &Options) -> Result<SharedNode> {
        let mut node = self.gpu.as_ref().map_or(&self.node, |gpu| &gpu.node).clone();
        if self.device() != device {
            node.make_mut().move_to(device, options)?;
        }
        Ok(node)
    }

    #[inline]
    pub(super) fn node(&self) -> &Node {
        &self.node
    }

    #[inline]
    pub(super) fn len(&self) -> usize {
        self.node.len()
    }

    #[inline]
    pub(super) fn rows(&self) -> Place<'_> {
        Place::new(&self.node, &self.storage)
    }

    #[inline]
    pub(super) fn storage(&self) -> &Storage {
        &self.storage
    }

    /// The innermost slots of `rows` of `width` values each, if no list has to be read to find them.
    #[inline]
    pub(super) fn dense_slots(&self, rows: Range<usize>, width: usize) -> Option<Range<usize>> {
        self.dense_start.map(|start| start + rows.start * width..start + rows.end * width)
    }
}
