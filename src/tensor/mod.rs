//! [`Tensor`]: a buffer, an element type and a layout.

mod bits;
mod copy;
#[cfg(feature = "cuda")]
mod cuda;
mod debug;
#[cfg(feature = "cuda")]
pub(crate) mod gpu;
pub mod group;
#[cfg(feature = "ndarray")]
mod ndarray;
mod options;
mod owner;
pub(crate) mod scatter;
mod shape;
mod transfer;
mod values;
mod view;

use std::ffi::c_void;
use std::sync::Arc;

pub use self::options::{CopyPolicy, Options};
pub(crate) use self::transfer::move_bytes;
pub use self::view::{View, ViewMut};
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Error, Rejected, Result, or_reject};
use crate::layout::Layout;
use crate::memory::{Allocator, DeviceBuffer, OwnerKind, Request, scope};

/// A strided array of one element type, on any device. Cloning shares the memory.
///
/// ```
/// use arrow_device::Tensor;
///
/// let matrix = Tensor::from_vec((0..6).collect::<Vec<i32>>(), &[2, 3])?;
/// let transposed = matrix.permute(&[1, 0])?;
/// assert_eq!(transposed.strides(), &[1, 3]);
/// assert_eq!(transposed.to_vec::<i32>()?, [0, 3, 1, 4, 2, 5]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone)]
pub struct Tensor {
    /// Holds every element. The bytes between an import's elements may not be ours to read, so
    /// this is never shown whole.
    pub(crate) buffer: DeviceBuffer,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
    /// One for each axis.
    names: Option<Arc<[String]>>,
}

impl Tensor {
    /// Describes elements of `dtype` in `buffer`.
    ///
    /// ```
    /// use arrow_device::{DType, DeviceBuffer, Layout, Tensor};
    ///
    /// let bytes = DeviceBuffer::from_vec(vec![0_u8; 24]);
    /// let matrix = Tensor::new(bytes, DType::F32, Layout::row_major(&[2, 3])?)?;
    /// assert_eq!(matrix.to_vec::<f32>()?, [0.0; 6]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If an element lies outside the buffer.
    pub fn new(
        buffer: DeviceBuffer,
        dtype: DType,
        layout: Layout,
    ) -> Result<Self, Rejected<DeviceBuffer>> {
        or_reject!(layout.check_within(dtype.size(), buffer.len()), buffer);
        Ok(Self { buffer, dtype, layout, names: None })
    }

    /// Says where copies of its memory come from. See [`DeviceBuffer::with_allocator`].
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::{AlignedAllocator, Tensor};
    ///
    /// let aligned = Arc::new(AlignedAllocator::new(4096)?);
    /// let matrix = Tensor::from_vec(vec![0_u8; 6], &[2, 3])?.with_allocator(aligned);
    /// let transposed = matrix.permute(&[1, 0])?.contiguous()?;
    /// assert_eq!(transposed.host_ptr().unwrap().addr() % 4096, 0);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    #[must_use]
    pub fn with_allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { buffer: self.buffer.with_allocator(allocator), ..self }
    }

    /// A row-major tensor of zero bytes on `device`.
    ///
    /// ```
    /// use arrow_device::{DType, Device, Tensor};
    ///
    /// let mut counts = Tensor::zeros(&[2, 2], DType::I64, Device::Cpu)?;
    /// counts.view_mut::<i64>()?[[0, 1]] += 1;
    /// assert_eq!(counts.into_vec::<i64>()?, [0, 1, 0, 0]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::Overflow`], [`Error::OutOfMemory`], or a device that cannot be used.
    pub fn zeros(shape: &[usize], dtype: DType, device: Device) -> Result<Self> {
        Self::zeros_from(shape, dtype, device, None)
    }

    /// Like [`zeros`](Self::zeros), in memory from `allocator`.
    ///
    /// # Errors
    /// Those of [`zeros`](Self::zeros), and the allocator's.
    pub fn zeros_in(
        shape: &[usize],
        dtype: DType,
        device: Device,
        allocator: Arc<dyn Allocator>,
    ) -> Result<Self> {
        Self::zeros_from(shape, dtype, device, Some(&allocator))
    }

    fn zeros_from(
        shape: &[usize],
        dtype: DType,
        device: Device,
        allocator: Option<&Arc<dyn Allocator>>,
    ) -> Result<Self> {
        let request = Request::new(shape, dtype, device)?.zeroed();
        Self::row_major(scope::allocate(&request, allocator, None)?.into_zeroed()?, dtype, shape)
    }

    pub(crate) fn row_major(buffer: DeviceBuffer, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::row_major(shape)?;
        if layout
            .len()
            .checked_mul(dtype.size())
            .is_some_and(|bytes| bytes > 0 && bytes <= buffer.len())
        {
            return Ok(Self { buffer, dtype, layout, names: None });
        }
        Ok(Self::new(buffer, dtype, layout)?)
    }

    /// Names the axes, one name each and `""` for none. A tensor column stores all but the first.
    ///
    /// ```
    /// use arrow_device::{DType, Device, Tensor};
    ///
    /// let images = Tensor::zeros(&[5, 8, 8], DType::U8, Device::Cpu)?.with_dim_names(["", "y", "x"])?;
    /// let (field, array) = images.into_arrow("image")?;
    /// assert_eq!(Tensor::from_arrow(&field, array)?.dim_names().unwrap(), ["", "y", "x"]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// Unless there is one name for each axis.
    pub fn with_dim_names(
        self,
        names: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, Rejected<Self>> {
        let names: Arc<[String]> = names.into_iter().map(Into::into).collect();
        if names.len() != self.rank() {
            let reason = format!(
                "{} names were given for {} axes; give one for each",
                names.len(),
                self.rank()
            );
            return Err(Error::invalid(reason).reject(self));
        }
        Ok(Self { names: names.iter().any(|name| !name.is_empty()).then_some(names), ..self })
    }

    /// The name of each axis, if any has one.
    pub fn dim_names(&self) -> Option<&[String]> {
        self.names.as_deref()
    }

    /// The element type.
    #[inline]
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the memory lives.
    #[inline]
    pub fn device(&self) -> Device {
        self.buffer.device()
    }

    /// Where the elements lie in the tensor's memory.
    #[inline]
    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// The length of each axis.
    #[inline]
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The step along each axis, in elements.
    #[inline]
    pub fn strides(&self) -> &[isize] {
        self.layout.strides()
    }

    /// The number of axes.
    #[inline]
    pub fn rank(&self) -> usize {
        self.layout.rank()
    }

    /// The number of elements.
    #[inline]
    pub fn len(&self) -> usize {
        self.layout.len()
    }

    /// Whether there are no elements.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.layout.is_empty()
    }

    /// Whether the elements are adjacent in row-major order.
    pub fn is_contiguous(&self) -> bool {
        self.layout.is_contiguous()
    }

    /// What the memory belongs to.
    pub fn owner_kind(&self) -> OwnerKind {
        self.buffer.owner_kind()
    }

    /// The address of the element whose indices are all 0, if the host can read it.
    pub fn host_ptr(&self) -> Option<*const u8> {
        self.buffer.host_ptr().map(|_| self.ptr().cast_const())
    }

    /// The address of the element whose indices are all 0, as [`DeviceBuffer::device_ptr`] gives it.
    pub fn device_ptr(&self) -> Option<*const c_void> {
        self.buffer.device_ptr().map(|_| self.exported_ptr().cast())
    }

    /// The [`Backend::Buffer`](crate::Backend::Buffer) that holds the elements, if that is a `T`, and the
    /// offset in bytes of the element whose indices are all 0.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// # mod wgpu { pub struct Buffer; }
    /// assert!(Tensor::from(vec![1, 2]).backend_buffer::<wgpu::Buffer>().is_none()); // it is on the host
    /// ```
    pub fn backend_buffer<T: std::any::Any>(&self) -> Option<(&T, usize)> {
        let (buffer, offset) = self.buffer.backend_buffer()?;
        Some((buffer, offset + self.layout.offset() * self.dtype.size()))
    }

    /// [`ptr`](Self::ptr) as other libraries are told it.
    pub(crate) fn exported_ptr(&self) -> *const u8 {
        self.buffer.exported_ptr().wrapping_add(self.layout.offset() * self.dtype.size())
    }

    /// The bytes of a contiguous tensor's elements, under the same owner.
    ///
    /// ```
    /// use arrow_device::Tensor;
    ///
    /// let bytes = Tensor::from_vec(vec![0_f32; 6], &[2, 3])?.into_buffer()?.into_bytes()?;
    /// assert_eq!(bytes.len(), 24);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::CopyRequired`] if the tensor is not contiguous.
    pub fn into_buffer(self) -> Result<DeviceBuffer, Rejected<Self>> {
        or_reject!(self.check_contiguous(), self);
        Ok(self.into_span())
    }

    /// The bytes from the lowest element to the highest.
    pub(crate) fn into_span(self) -> DeviceBuffer {
        let (span, size) = (self.layout.span(), self.dtype.size());
        self.buffer.narrow(span.start * size, span.len() * size)
    }

    /// The address of the element whose indices are all 0, on whichever device.
    #[inline]
    pub(crate) fn ptr(&self) -> *mut u8 {
        self.buffer.ptr().wrapping_add(self.layout.offset() * self.dtype.size())
    }

    pub(crate) fn is_aligned(&self) -> bool {
        self.is_empty() || self.ptr().addr().is_multiple_of(self.dtype.align())
    }

    pub(crate) fn check_contiguous(&self) -> Result<()> {
        if self.is_contiguous() { Ok(()) } else { Err(CopyReason::NotContiguous.into()) }
    }

    pub(crate) fn check_dtype(&self, expected: DType) -> Result<()> {
        if self.dtype == expected {
            Ok(())
        } else {
            Err(Error::WrongDType { expected, found: self.dtype })
        }
    }

    pub(crate) fn check_rank(&self, expected: usize) -> Result<()> {
        if self.rank() == expected {
            Ok(())
        } else {
            Err(Error::WrongRank { expected, found: self.rank() })
        }
    }
}
