//! Many tensors in few allocations, written from many threads without `unsafe`.
//!
//! ```
//! use arrow_device::group::Group;
//! use arrow_device::{DType, DeviceBuffer, Layout};
//!
//! let mut group = Group::new();
//! let memory = group.insert(DeviceBuffer::from_vec(vec![0_u32; 6]));
//! let ids = group.describe(memory, DType::U32, Layout::strided(&[3], &[2], 0)?)?;
//! let scores = group.describe(memory, DType::F32, Layout::strided(&[3], &[2], 1)?)?;
//!
//! let mut parts = group.split_mut(&[ids, scores])?;
//! parts[0].write::<u32>()?.view_mut().fill(7);
//! parts[1].write::<f32>()?.view_mut().fill(0.5);
//!
//! let tensors = group.into_tensors(&[ids, scores])?;
//! assert_eq!(tensors[1].to_vec::<f32>()?, [0.5; 3]);
//! # Ok::<(), arrow_device::Error>(())
//! ```

mod guard;

use std::any::{Any, type_name};
use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use self::guard::{GroupMemory, GroupTensor};
pub use self::guard::{MappedMemory, Part, ReadGuard, WriteGuard};
use super::Tensor;
use crate::dtype::{DType, Element};
use crate::error::{Error, Rejected, Result, or_reject};
use crate::layout::{Layout, overlap};
use crate::memory::{DeviceBuffer, validate};

/// Owns allocations, and descriptions of the tensors in them. A call that fails changes nothing.
///
/// ```
/// use arrow_device::group::Group;
/// use arrow_device::{DType, DeviceBuffer, Layout};
///
/// let mut group = Group::new();
/// let memory = group.insert(DeviceBuffer::from_vec(vec![0_f32; 6]));
/// let points = group.describe(memory, DType::F32, Layout::row_major(&[3, 2])?)?;
/// group.write::<f32>(points)?.view_mut().fill(0.5);
/// assert_eq!(group.take(points)?.into_vec::<f32>()?, [0.5; 6]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct Group {
    id: u64,
    /// Slots are never reused, so a handle cannot come to name something else.
    allocations: Vec<Option<GroupMember>>,
    tensors: Vec<Option<Description>>,
}

/// Names an allocation in one [`Group`].
///
/// ```
/// use arrow_device::group::Group;
/// use arrow_device::{DeviceBuffer, Error};
///
/// let mut group = Group::new();
/// let memory = group.insert(DeviceBuffer::from_vec(vec![1_u8]));
/// assert!(matches!(Group::new().take_buffer(memory), Err(Error::ForeignHandle)));
/// assert_eq!(group.take_buffer(memory)?.into_vec::<u8>()?, [1]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct AllocationId(GroupKey);

/// Names a tensor in one [`Group`].
///
/// ```
/// use arrow_device::group::Group;
/// use arrow_device::{DType, DeviceBuffer, Error, Layout};
///
/// let mut group = Group::new();
/// let memory = group.insert(DeviceBuffer::from_vec(vec![1_u8]));
/// let tensor = group.describe(memory, DType::U8, Layout::row_major(&[1])?)?;
/// group.remove(tensor)?;
/// assert!(matches!(group.dtype(tensor), Err(Error::StaleHandle)));
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TensorId(GroupKey);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct GroupKey {
    group: u64,
    index: usize,
}

struct GroupMember {
    memory: GroupMemory,
    /// How many descriptions name it.
    tensors: usize,
}

struct Description {
    allocation: AllocationId,
    dtype: DType,
    layout: Layout,
}

impl Group {
    /// An empty group.
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self {
            id: NEXT.fetch_add(1, Ordering::Relaxed),
            allocations: Vec::new(),
            tensors: Vec::new(),
        }
    }

    /// Adds an allocation. To be written, it needs what [`DeviceBuffer::as_mut_slice`] needs.
    pub fn insert(&mut self, buffer: DeviceBuffer) -> AllocationId {
        self.push(GroupMemory::Buffer(buffer))
    }

    /// Adds memory of your own that has to be mapped to be used.
    pub fn insert_mapped(&mut self, memory: impl MappedMemory) -> AllocationId {
        self.push(GroupMemory::Mapped(Box::new(memory)))
    }

    fn push(&mut self, memory: GroupMemory) -> AllocationId {
        self.allocations.push(Some(GroupMember { memory, tensors: 0 }));
        AllocationId(GroupKey { group: self.id, index: self.allocations.len() - 1 })
    }

    /// Describes a tensor in an allocation. The layout counts elements of `dtype` from the
    /// allocation's start. Descriptions may overlap.
    ///
    /// # Errors
    /// If an element is misaligned or outside the allocation, or the handle is foreign or stale.
    pub fn describe(
        &mut self,
        allocation: AllocationId,
        dtype: DType,
        layout: Layout,
    ) -> Result<TensorId> {
        let slot = self.allocation_mut(allocation)?;
        match &slot.memory {
            GroupMemory::Mapped(memory) => layout.check_within(dtype.size(), memory.size())?,
            GroupMemory::Buffer(_) if layout.is_empty() => {}
            GroupMemory::Buffer(buffer) => {
                layout.check_within(dtype.size(), buffer.len())?;
                validate::alignment(buffer.ptr(), dtype.align())?;
            }
        }
        slot.tensors += 1;
        self.tensors.push(Some(Description { allocation, dtype, layout }));
        Ok(TensorId(GroupKey { group: self.id, index: self.tensors.len() - 1 }))
    }

    /// A tensor's element type.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::StaleHandle`].
    pub fn dtype(&self, tensor: TensorId) -> Result<DType> {
        Ok(self.tensor(tensor)?.0.dtype)
    }

    /// A tensor's layout. [`Layout::dims`] checks its rank.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::StaleHandle`].
    pub fn layout(&self, tensor: TensorId) -> Result<&Layout> {
        Ok(&self.tensor(tensor)?.0.layout)
    }

    /// Opens a tensor for reading.
    ///
    /// # Errors
    /// Those of [`Tensor::view`], a mapping's, or a foreign or stale handle.
    pub fn read<T: Element>(&self, tensor: TensorId) -> Result<ReadGuard<'_, T>> {
        let place = self.place(tensor)?;
        if let GroupMemory::Buffer(buffer) = place.memory {
            buffer.check_readable::<T>()?;
        }
        // SAFETY: the memory is readable as `T`, and the group cannot write it while borrowed.
        unsafe { place.read() }
    }

    /// Opens a tensor for writing.
    ///
    /// # Errors
    /// Those of [`split_mut`](Self::split_mut) and [`Part::write`].
    pub fn write<T: Element>(&mut self, tensor: TensorId) -> Result<WriteGuard<'_, T>> {
        self.split_mut(&[tensor])?.remove(0).into_guard()
    }

    /// Sole access to several tensors at once, in the order given. Nothing is mapped yet. [`Part`]
    /// has an example.
    ///
    /// # Errors
    /// An error names the parts by their positions in `tensors`.
    /// - [`Error::Overlap`] if a byte is addressed twice. Each pair whose ranges meet is compared
    ///   in at most 100,000 steps, after which the answer is [`Error::OverlapUnknown`].
    /// - [`Error::Interleaved`] in [`MappedMemory`], where the byte ranges have to be disjoint.
    /// - Those of [`DeviceBuffer::as_mut_slice`], or a foreign or stale handle.
    pub fn split_mut(&mut self, tensors: &[TensorId]) -> Result<Vec<Part<'_>>> {
        let mut by_allocation = BTreeMap::<usize, Vec<usize>>::new();
        for (position, &tensor) in tensors.iter().enumerate() {
            by_allocation
                .entry(self.tensor(tensor)?.0.allocation.0.index)
                .or_default()
                .push(position);
        }
        for (index, positions) in by_allocation {
            let descriptions = positions
                .iter()
                .filter_map(|&position| self.tensors[tensors[position].0.index].as_ref());
            let regions: Vec<_> =
                descriptions.map(|tensor| (&tensor.layout, tensor.dtype.size())).collect();
            let name = |region: usize| positions[region];
            overlap::check_disjoint(&regions, name)?;
            match self.allocations[index].as_mut().map(|allocation| &mut allocation.memory) {
                Some(GroupMemory::Buffer(buffer)) => {
                    buffer.check_host().and_then(|()| buffer.check_writable())?
                }
                _ => overlap::check_spans_disjoint(&regions, name)?,
            }
        }
        // SAFETY: the buffers are writable on the host, the tensors are disjoint, and the parts
        // hold the group's mutable borrow.
        tensors.iter().map(|&tensor| Ok(unsafe { Part::new(self.place(tensor)?) })).collect()
    }

    /// Forgets a tensor's description. Its allocation stays.
    ///
    /// # Errors
    /// [`Error::ForeignHandle`] or [`Error::StaleHandle`].
    pub fn remove(&mut self, tensor: TensorId) -> Result<()> {
        self.allocation_mut(self.tensor(tensor)?.0.allocation)?.tensors -= 1;
        self.tensors[tensor.0.index] = None;
        Ok(())
    }

    /// Takes out a tensor together with its allocation.
    ///
    /// # Errors
    /// Those of [`take_buffer`](Self::take_buffer).
    pub fn take(&mut self, tensor: TensorId) -> Result<Tensor> {
        let frozen = self.freeze(tensor)?;
        self.take_buffer(self.tensor(tensor)?.0.allocation)?;
        Ok(frozen)
    }

    /// Takes out a buffer.
    ///
    /// # Errors
    /// [`Error::Shared`] if several tensors name it, [`Error::WrongOwner`] for mapped memory, or a
    /// foreign or stale handle.
    pub fn take_buffer(&mut self, allocation: AllocationId) -> Result<DeviceBuffer> {
        let buffer = self.allocation(allocation)?.memory.buffer()?.clone();
        self.take_memory(allocation).map(|_| buffer)
    }

    /// Takes out memory of your own.
    ///
    /// # Errors
    /// [`Error::Shared`] if several tensors name it, [`Error::WrongOwner`] unless it is an `M`, or
    /// a foreign or stale handle.
    pub fn take_mapped<M: MappedMemory>(&mut self, allocation: AllocationId) -> Result<M> {
        let wrong =
            || Error::WrongOwner { expected: type_name::<M>(), found: "another kind of memory" };
        if !matches!(&self.allocation(allocation)?.memory, GroupMemory::Mapped(memory) if (&**memory as &dyn Any).is::<M>())
        {
            return Err(wrong());
        }
        match self.take_memory(allocation)? {
            GroupMemory::Mapped(memory) => {
                (memory as Box<dyn Any>).downcast().map(|memory| *memory).map_err(|_| wrong())
            }
            GroupMemory::Buffer(_) => Err(wrong()),
        }
    }

    fn take_memory(&mut self, allocation: AllocationId) -> Result<GroupMemory> {
        if self.allocation(allocation)?.tensors > 1 {
            return Err(Error::Shared);
        }
        self.allocations[allocation.0.index]
            .take()
            .map(|taken| taken.memory)
            .ok_or(Error::StaleHandle)
    }

    /// Ends the group, and gives these tensors, which share its allocations.
    ///
    /// # Errors
    /// [`Error::WrongOwner`] for mapped memory, or a foreign or stale handle.
    pub fn into_tensors(self, tensors: &[TensorId]) -> Result<Vec<Tensor>, Rejected<Self>> {
        Ok(or_reject!(tensors.iter().map(|&tensor| self.freeze(tensor)).collect(), self))
    }

    pub(crate) fn freeze(&self, tensor: TensorId) -> Result<Tensor> {
        let (description, memory) = self.tensor(tensor)?;
        Ok(Tensor::new(memory.buffer()?.clone(), description.dtype, description.layout.clone())?)
    }

    fn index(&self, handle: GroupKey) -> Result<usize> {
        if handle.group == self.id { Ok(handle.index) } else { Err(Error::ForeignHandle) }
    }

    fn allocation(&self, id: AllocationId) -> Result<&GroupMember> {
        self.allocations[self.index(id.0)?].as_ref().ok_or(Error::StaleHandle)
    }

    fn allocation_mut(&mut self, id: AllocationId) -> Result<&mut GroupMember> {
        let index = self.index(id.0)?;
        self.allocations[index].as_mut().ok_or(Error::StaleHandle)
    }

    fn tensor(&self, id: TensorId) -> Result<(&Description, &GroupMemory)> {
        let description = self.tensors[self.index(id.0)?].as_ref().ok_or(Error::StaleHandle)?;
        Ok((description, &self.allocation(description.allocation)?.memory))
    }

    fn place(&self, id: TensorId) -> Result<GroupTensor<'_>> {
        self.tensor(id).map(|(Description { dtype, layout, .. }, memory)| GroupTensor {
            dtype: *dtype,
            layout,
            memory,
        })
    }
}

impl GroupMemory {
    fn buffer(&self) -> Result<&DeviceBuffer> {
        match self {
            Self::Buffer(buffer) => Ok(buffer),
            Self::Mapped(_) => {
                Err(Error::WrongOwner { expected: "a DeviceBuffer", found: "mapped memory" })
            }
        }
    }
}

impl Default for Group {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let allocations = self.allocations.iter().flatten();
        f.debug_struct("Group")
            .field("allocations", &allocations.clone().count())
            .field("tensors", &allocations.map(|allocation| allocation.tensors).sum::<usize>())
            .finish()
    }
}
