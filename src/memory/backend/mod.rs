//! [`Backend`], and the buffers that one makes.

mod transfer;

use std::any::Any;
use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use super::DeviceBuffer;
use super::backing::{Backing, Resident};
use super::owner::Owner;
use crate::device::Device;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::layout::checked_size;
use crate::ptr::SharedPtr;

/// A device that the host cannot read, such as a GPU behind wgpu, Metal or ROCm.
///
/// Give one to [`Options::backend`](crate::Options::backend), and `to_device_with` uploads tensors,
/// arrays and batches with it. They remember it, so that they come back with a plain `to_device`.
/// Any other copy of them goes by way of the host.
///
/// Every size, offset and length that a backend is given is a multiple of 4, and lies within a buffer
/// that it made. No size or length is 0. Calls come from any thread, and each has to see the effects of
/// those before it.
///
/// The trait is safe to implement: a handle is never dereferenced, and offsets, keys and text are
/// validated when they are downloaded.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::{Backend, Device, Error, Options, Tensor};
///
/// struct Pretend; // keeps its "device memory" in Vecs
///
/// impl Backend for Pretend {
///     type Buffer = Vec<u8>;
///
///     fn device(&self) -> Device {
///         "webgpu".parse().unwrap()
///     }
///     fn allocate(&self, size: usize) -> Result<Vec<u8>, Error> {
///         Ok(vec![0; size])
///     }
///     fn upload(&self, source: &[u8], target: &mut Vec<u8>, offset: usize) -> Result<(), Error> {
///         Ok(target[offset..][..source.len()].copy_from_slice(source))
///     }
///     fn download(&self, source: &Vec<u8>, offset: usize, target: &mut [u8]) -> Result<(), Error> {
///         Ok(target.copy_from_slice(&source[offset..][..target.len()]))
///     }
///     fn copy(&self, source: &Vec<u8>, offset: usize, target: &mut Vec<u8>, len: usize) -> Result<(), Error> {
///         self.download(source, offset, &mut target[..len])
///     }
/// }
///
/// let options = Options::new().backend(Arc::new(Pretend));
/// let there = Tensor::from(vec![1_u8, 2, 3]).to_device_with(Pretend.device(), &options)?;
/// assert_eq!(there.to_device(Device::Cpu)?.to_vec::<u8>()?, [1, 2, 3]);
/// assert_eq!(there.into_owner::<Vec<u8>>()?, [1, 2, 3, 0]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub trait Backend: Send + Sync + 'static {
    /// The device's own kind of buffer, which frees its memory when it is dropped.
    /// [`into_owner`](DeviceBuffer::into_owner) hands it back.
    type Buffer: Any + Send + Sync;

    /// Where the buffers live. CUDA's devices, and those that the host can read, are refused.
    fn device(&self) -> Device;

    /// A buffer of at least `size` bytes, with any contents.
    ///
    /// # Errors
    /// Return [`Error::OutOfMemory`] if there is no room.
    fn allocate(&self, size: usize) -> Result<Self::Buffer>;

    /// Writes `source` to `target`, from its byte `offset` on.
    ///
    /// # Errors
    /// Return the device's failure as [`Error::External`].
    fn upload(&self, source: &[u8], target: &mut Self::Buffer, offset: usize) -> Result<()>;

    /// Fills `target` with the bytes of `source` from `offset` on, and returns when they have arrived.
    ///
    /// # Errors
    /// Return the device's failure as [`Error::External`].
    fn download(&self, source: &Self::Buffer, offset: usize, target: &mut [u8]) -> Result<()>;

    /// Copies `len` bytes of `source`, from `offset` on, to the start of `target`.
    ///
    /// # Errors
    /// Return the device's failure as [`Error::External`].
    fn copy(
        &self,
        source: &Self::Buffer,
        offset: usize,
        target: &mut Self::Buffer,
        len: usize,
    ) -> Result<()>;

    /// What DLPack and Arrow's C interface give other libraries for `buffer`, which must not be null.
    /// It is asked for once. By default it is the address of `buffer`, which stays in place.
    fn handle(&self, buffer: &Self::Buffer) -> *const c_void {
        std::ptr::from_ref(buffer).cast()
    }
}

type AnyBuffer = dyn Any + Send + Sync;

/// [`Backend`] without its buffer's type.
trait UntypedBackend: Send + Sync {
    fn allocate(&self, size: usize) -> Result<Arc<AnyBuffer>>;
    fn upload(&self, source: &[u8], target: &mut AnyBuffer, offset: usize) -> Result<()>;
    fn download(&self, source: &AnyBuffer, offset: usize, target: &mut [u8]) -> Result<()>;
    fn copy(&self, source: &AnyBuffer, at: usize, target: &mut AnyBuffer, len: usize)
    -> Result<()>;
    fn handle(&self, buffer: &AnyBuffer) -> *const c_void;
}

const OWN_BUFFERS: &str = "a backend is given only its own buffers";

impl<B: Backend> UntypedBackend for B {
    fn allocate(&self, size: usize) -> Result<Arc<AnyBuffer>> {
        Ok(Arc::new(Backend::allocate(self, size)?))
    }

    fn upload(&self, source: &[u8], target: &mut AnyBuffer, offset: usize) -> Result<()> {
        Backend::upload(self, source, target.downcast_mut().expect(OWN_BUFFERS), offset)
    }

    fn download(&self, source: &AnyBuffer, offset: usize, target: &mut [u8]) -> Result<()> {
        Backend::download(self, source.downcast_ref().expect(OWN_BUFFERS), offset, target)
    }

    fn copy(
        &self,
        source: &AnyBuffer,
        offset: usize,
        target: &mut AnyBuffer,
        len: usize,
    ) -> Result<()> {
        let (source, target) = source.downcast_ref().zip(target.downcast_mut()).expect(OWN_BUFFERS);
        Backend::copy(self, source, offset, target, len)
    }

    fn handle(&self, buffer: &AnyBuffer) -> *const c_void {
        Backend::handle(self, buffer.downcast_ref().expect(OWN_BUFFERS))
    }
}

/// Any backend, and the device that it named when it was asked, once.
pub(crate) struct AnyBackend {
    device: Device,
    calls: Arc<dyn UntypedBackend>,
}

/// A backend's memory has no address. This stands in for one, so that only an offset can misalign it.
const NO_ADDRESS: *const u8 = std::ptr::without_provenance(1 << 12);

impl AnyBackend {
    pub(crate) fn new<B: Backend>(backend: Arc<B>) -> Arc<Self> {
        Arc::new(Self { device: backend.device(), calls: backend })
    }

    pub(crate) fn device(&self) -> Device {
        self.device
    }

    /// Refuses a device whose handles we would take for addresses.
    pub(crate) fn check(&self) -> Result<()> {
        if self.device.is_opaque() {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "a `Backend` cannot serve {}, whose memory is used through addresses; write an `Allocator` for it",
            self.device
        )))
    }

    /// The handle of `buffer`, if each of its `len` bytes can be named from there.
    fn checked_handle(&self, buffer: &AnyBuffer, len: usize) -> Result<SharedPtr> {
        let handle = self.calls.handle(buffer);
        if handle.is_null() || handle.addr().checked_add(checked_size(Some(len))?).is_none() {
            return Err(Error::invalid(format!(
                "the backend of {} gave the handle {handle:?} for {len} bytes; give one that is not null, and has room for that offset",
                self.device
            )));
        }
        Ok(SharedPtr::new(handle.cast()))
    }

    fn own(
        self: &Arc<Self>,
        buffer: Option<Arc<AnyBuffer>>,
        handle: SharedPtr,
        len: usize,
    ) -> DeviceBuffer {
        // Nothing reads the owner's address, because the device is opaque.
        assert!(self.device.is_opaque());
        let resident = Resident { buffer, handle, backend: Arc::<Self>::clone(self) };
        DeviceBuffer::whole(Owner::new(
            NO_ADDRESS,
            len,
            self.device,
            Backing::Backend(Box::new(resident)),
        ))
    }
}

impl fmt::Debug for AnyBackend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Backend({})", self.device)
    }
}

impl DeviceBuffer {
    /// Takes over the first `len` bytes of a buffer on `backend`'s device, such as a shader's output. It has
    /// to hold `len` rounded up to a multiple of 4. [`into_owner`](Self::into_owner) hands it back.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::{Backend, DeviceBuffer, Error};
    ///
    /// fn adopt<B: Backend>(gpu: Arc<B>) -> Result<DeviceBuffer, Error> {
    ///     let output = gpu.allocate(1024)?;
    ///     Ok(DeviceBuffer::from_backend(gpu, output, 1024)?)
    /// }
    /// ```
    ///
    /// # Errors
    /// If the backend names a device that [`Backend::device`] rules out, or gives a null handle.
    pub fn from_backend<B: Backend>(
        backend: Arc<B>,
        buffer: B::Buffer,
        len: usize,
    ) -> Result<Self, Rejected<B::Buffer>> {
        let (backend, buffer) = (AnyBackend::new(backend), Arc::new(buffer));
        let handle = backend.check().and_then(|()| backend.checked_handle(&*buffer, len));
        let handle = or_reject!(handle, Arc::into_inner(buffer).expect("it has not been shared"));
        Ok(backend.own(Some(buffer), handle, len))
    }

    /// The [`Backend::Buffer`] that holds the bytes, if that is a `T`, and the offset of the first byte in it.
    /// An empty upload has none.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// # mod wgpu { pub struct Buffer; }
    /// let on_host = DeviceBuffer::from_vec(vec![0_u8; 4]);
    /// assert!(on_host.backend_buffer::<wgpu::Buffer>().is_none());
    /// ```
    pub fn backend_buffer<T: Any>(&self) -> Option<(&T, usize)> {
        Some((self.resident()?.buffer.as_ref()?.downcast_ref()?, self.offset))
    }

    fn resident(&self) -> Option<&Resident> {
        if let Backing::Backend(resident) = &self.owner.backing { Some(resident) } else { None }
    }

    /// The backend that made the memory, or took it over.
    #[inline]
    pub(crate) fn backend(&self) -> Option<Arc<AnyBackend>> {
        Arc::clone(&self.resident()?.backend).downcast().ok()
    }

    /// Equal for two live buffers only if they are the same bytes, also where they have no address.
    pub(crate) fn identity(&self) -> [usize; 3] {
        let owner = self.resident().map_or(0, |_| Arc::as_ptr(&self.owner).addr());
        [owner, self.ptr().addr(), self.len]
    }

    /// For a backend's memory, all of its buffer up to this one's end, and where this one starts there.
    pub(crate) fn with_skipped_bytes(&self) -> Option<(Self, usize)> {
        let from_start = Self { offset: 0, len: self.offset + self.len, ..self.clone() };
        self.resident().map(|_| (from_start, self.offset))
    }
}
