//! Some rows of a column, in one array.

use std::ops::Range;
use std::sync::Arc;

use crate::array::{Node, Region, SharedNode};
use crate::column::schema::ColumnLayout;
use crate::column::walk::Place;
use crate::cuda;
use crate::device::Device;
use crate::error::Result;
use crate::tensor::Options;

/// One array of a column. The host can read its offsets, keys and bitmaps unless it [is away](Self::is_away).
#[derive(Clone)]
pub(crate) struct Chunk {
    node: SharedNode,
    layout: Arc<ColumnLayout>,
    /// See [`Place::dense_start`].
    dense_start: Option<usize>,
    gpu: Option<Box<OnGpu>>,
}

/// A chunk's original buffers on a GPU, kept for the kernels even after the host has fetched copies.
#[derive(Clone)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
struct OnGpu {
    node: SharedNode,
    device: Device,
    is_away: bool,
}

impl Chunk {
    /// An array on `device`.
    #[inline]
    pub(crate) fn new(
        node: SharedNode,
        layout: Arc<ColumnLayout>,
        device: Device,
        options: &Options,
    ) -> Result<Self> {
        let mut chunk = Self::readable(node, layout);
        if device != Device::Cpu {
            chunk.arrive_from(device, options)?;
        }
        Ok(chunk)
    }

    #[inline]
    fn readable(mut node: SharedNode, layout: Arc<ColumnLayout>) -> Self {
        if node.has_uncounted_nulls() {
            node.make_mut().count_nulls();
        }
        Self { dense_start: Place::new(&node, &layout).dense_start(), node, layout, gpu: None }
    }

    fn arrive_from(&mut self, device: Device, options: &Options) -> Result<()> {
        if !cuda::IS_BUILT || !matches!(device, Device::Cuda(_)) || !self.suits_kernels() {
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

    /// Copies the offsets, keys and bitmaps to the host, and with `values` the values too.
    pub(crate) fn fetch(&mut self, values: bool, options: &Options) -> Result<()> {
        let node = self.node.make_mut();
        let leaf = Place::new(node, &self.layout).leaf().buffers().as_ptr_range();
        node.fetch(&|region| values || !leaf.contains(&std::ptr::from_ref(region)), options)?;
        node.count_nulls();
        self.dense_start = self.rows().dense_start();
        self.gpu.iter_mut().for_each(|gpu| gpu.is_away = false);
        Ok(())
    }

    /// Some rows of a chunk on the host.
    pub(crate) fn slice(&self, rows: Range<usize>) -> Self {
        Self::readable(self.node.slice(rows).into(), Arc::clone(&self.layout))
    }

    /// This chunk's array under another layout.
    pub(crate) fn with_layout(self, layout: Arc<ColumnLayout>) -> Self {
        Self { dense_start: Place::new(&self.node, &layout).dense_start(), layout, ..self }
    }

    /// Whether the chunk has offsets, keys or bitmaps that only a GPU can read.
    #[inline]
    pub(crate) fn is_away(&self) -> bool {
        self.gpu.as_ref().is_some_and(|gpu| gpu.is_away)
    }

    pub(crate) fn suits_kernels(&self) -> bool {
        let is_elsewhere =
            &mut |it: &Region| it.device() != Device::Cpu && !it.to_buffer().suits_kernels();
        self.gpu.is_some() || (self.layout.suits_kernels() && !self.node.any_buffer(is_elsewhere))
    }

    #[inline]
    pub(crate) fn node(&self) -> &Node {
        &self.node
    }

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.node.len()
    }

    #[inline]
    pub(crate) fn rows(&self) -> Place<'_> {
        Place::new(&self.node, &self.layout)
    }

    #[inline]
    pub(crate) fn layout(&self) -> &ColumnLayout {
        &self.layout
    }

    /// The innermost slots of `rows` of `width` values each, if no list has to be read to find them.
    #[inline]
    pub(crate) fn dense_slots(&self, rows: Range<usize>, width: usize) -> Option<Range<usize>> {
        self.dense_start.map(|start| start + rows.start * width..start + rows.end * width)
    }
}

#[cfg(feature = "cuda")]
impl Chunk {
    /// The GPU whose kernels can read the chunk without a transfer, or else the CPU.
    pub(crate) fn device(&self) -> Device {
        self.gpu.as_ref().map_or(Device::Cpu, |gpu| gpu.device)
    }

    /// The buffers on the chunk's own device, also once the host has fetched a copy.
    pub(crate) fn original(&self) -> &SharedNode {
        self.gpu.as_ref().map_or(&self.node, |gpu| &gpu.node)
    }

    /// The chunk's buffers on `device`, to which they are copied if they are elsewhere.
    pub(crate) fn node_on(&self, device: Device, options: &Options) -> Result<SharedNode> {
        let mut node = self.original().clone();
        if self.device() != device {
            node.make_mut().move_to(device, &|region| region.device() != device, options)?;
        }
        Ok(node)
    }

    /// This chunk over an excerpt of its array, of which the host can read some rows.
    pub(crate) fn with_excerpt(&self, node: Node) -> Self {
        Self { node: node.into(), gpu: None, ..self.clone() }
    }
}
