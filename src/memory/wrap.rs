//! Making a [`DeviceBuffer`] over memory that exists: the caller's, or an owner's that comes back.

use std::alloc::Layout;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use bytemuck::{NoUninit, Pod};

use super::backing::{Backing, Release};
use super::heap::Heap;
use super::owner::{Lease, Owner};
use super::{DeviceBuffer, registry};
use crate::device::Device;
use crate::ptr::SharedPtr;

impl DeviceBuffer {
    /// Takes over a `Vec`, which [`into_vec`](Self::into_vec) hands back.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let buffer = DeviceBuffer::from_vec(vec![1_i32, 2, 3]);
    /// let arrow = buffer.into_arrow()?;
    /// assert_eq!(arrow.typed_data::<i32>(), [1, 2, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    #[inline]
    pub fn from_vec<T: NoUninit + Send + Sync>(values: Vec<T>) -> Self {
        let mut values = ManuallyDrop::new(values);
        let len = size_of_val(values.as_slice());
        let layout = Layout::array::<T>(values.capacity()).expect("a Vec's layout is valid");
        let ptr = SharedPtr::new(values.as_mut_ptr().cast());
        // Written in place, since `Arc::new` would build the owner on the stack and stall on copying it.
        let (owner, backing) = (Arc::<Owner>::new_uninit(), Backing::Vec(Heap { ptr, layout }));
        // SAFETY: nothing else has the new `Arc`, and this initialises it.
        let owner = unsafe {
            Arc::as_ptr(&owner).cast::<Owner>().cast_mut().write(Owner::new(
                ptr.get(),
                len,
                Device::Cpu,
                backing,
            ));
            owner.assume_init()
        };
        Self { owner, offset: 0, len }
    }

    /// Borrows the memory of any value, such as a memory map or an `Arc<[f32]>`, for reading.
    /// [`into_owner`](Self::into_owner) hands the value back.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::DeviceBuffer;
    ///
    /// let weights: Arc<[f32]> = Arc::from([0.5, 1.5]);
    /// let arrow = DeviceBuffer::from_owner(weights.clone()).into_arrow()?;
    /// assert_eq!(arrow.as_ptr(), weights.as_ptr().cast());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn from_owner<O, T>(owner: O) -> Self
    where
        O: AsRef<[T]> + Send + Sync + 'static,
        T: NoUninit,
    {
        let owner = Arc::new(owner);
        let values = (*owner).as_ref();
        let (ptr, len) = (values.as_ptr().cast(), size_of_val(values));
        Self::whole(Owner::new(ptr, len, Device::Cpu, Backing::External(owner)))
    }

    /// Takes over any value that can lend its memory for writing, such as a `Box<[f32]>` or a writable
    /// memory map. The buffer is then as writable as a `Vec`'s, and [`into_owner`](Self::into_owner)
    /// hands the value back. `as_mut` is called once, when the value is where it will stay.
    ///
    /// ```
    /// use arrow_device::DeviceBuffer;
    ///
    /// let pixels: Box<[u8]> = Box::new([0; 4]);
    /// let mut buffer = DeviceBuffer::from(DeviceBuffer::from_owner_mut(pixels).into_arrow()?);
    /// buffer.as_mut_slice::<u8>()?.fill(7);
    /// assert_eq!(*buffer.into_owner::<Box<[u8]>>()?, [7; 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn from_owner_mut<O, T>(owner: O) -> Self
    where
        O: AsMut<[T]> + Send + Sync + 'static,
        T: Pod,
    {
        let owner = Arc::new(Mutex::new(owner));
        // The loan lasts for as long as the backing does, since nothing locks the mutex again.
        let values: *mut [T] = owner.lock().expect("nothing else has held it").as_mut();
        let (ptr, len) = (values.cast::<u8>(), values.len() * size_of::<T>());
        Self::whole(Owner::new(ptr, len, Device::Cpu, Backing::ExternalMut(owner)))
    }

    /// Borrows `len` bytes on `device` for reading. `release` is called exactly once, on any
    /// thread, when the last holder is gone. A panic in it is reported and goes no further.
    ///
    /// ```
    /// use std::sync::mpsc::channel;
    /// use arrow_device::{Device, DeviceBuffer};
    ///
    /// static FRAME: [u8; 3] = [1, 2, 3]; // as a camera's driver might lend it
    /// let (returned, wait) = channel();
    /// let give_back = move || returned.send(()).unwrap();
    /// // SAFETY: the bytes last for ever, and nothing writes them.
    /// let buffer = unsafe { DeviceBuffer::from_raw(FRAME.as_ptr(), 3, Device::Cpu, give_back) };
    /// assert_eq!(buffer.into_arrow()?.as_slice(), [1, 2, 3]);
    /// assert!(wait.try_recv().is_ok());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Safety
    /// Until `release` is called, `ptr` points to `len` initialised bytes of one allocation on
    /// `device`, and nothing writes them while they are read. `ptr` may be null if `len` is 0.
    pub unsafe fn from_raw(
        ptr: *const u8,
        len: usize,
        device: Device,
        release: impl FnOnce() + Send + 'static,
    ) -> Self {
        let backing = Backing::External(Arc::new(Release::new(release)));
        Self::whole(Owner::new(ptr, len, device, backing))
    }

    /// # Safety
    /// The bytes that will be read among these `len` stay valid until `backing` is dropped.
    #[inline]
    pub(crate) unsafe fn from_backing(
        ptr: *const u8,
        len: usize,
        device: Device,
        backing: Backing,
    ) -> Self {
        if matches!(device, Device::Cuda(_)) && len > 0 {
            // A loop that only imports makes no other call that would release its earlier imports.
            super::deferred::make_room(super::deferred::AROUND_WAIT.get().copied());
        }
        Self::whole(Owner::new(ptr, len, device, backing))
    }

    /// The `len` bytes at `ptr` under the owner behind one of our own exports.
    ///
    /// # Safety
    /// `lease` is the `manager_ctx` of a live export.
    pub(crate) unsafe fn from_lease(
        lease: *mut c_void,
        ptr: *const u8,
        len: usize,
        device: Device,
    ) -> Option<Self> {
        // SAFETY: passed on from the caller.
        let owner = unsafe { Lease::owner(lease) };
        let offset = ptr.addr().wrapping_sub(owner.handle().addr());
        covers(&owner, offset, len, device).then_some(Self { owner, offset, len })
    }

    /// The owner of the `len` bytes at `offset` from `base`, in place of the `wrapper` that keeps them
    /// alive. If no owner is known, the wrapper comes back.
    #[inline]
    pub(crate) fn find<W>(
        wrapper: W,
        base: *const u8,
        offset: usize,
        len: usize,
        device: Device,
    ) -> Result<Self, W> {
        // An empty range can carry an address without holding what is there.
        if len == 0 {
            return Err(wrapper);
        }
        let owner =
            registry::find_owner(wrapper, base.addr(), |owner| covers(owner, offset, len, device))?;
        Ok(Self { owner, offset, len })
    }
}

/// Whether the range lies in the owner's initialised part, which spare capacity is not.
#[inline]
fn covers(owner: &Owner, offset: usize, len: usize, device: Device) -> bool {
    owner.device.serves(device) && offset <= owner.len && len <= owner.len - offset
}

impl<T: NoUninit + Send + Sync> From<Vec<T>> for DeviceBuffer {
    fn from(values: Vec<T>) -> Self {
        Self::from_vec(values)
    }
}
