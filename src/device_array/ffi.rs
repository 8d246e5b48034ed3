//! The structures of Arrow's
//! [C Device Data Interface](https://arrow.apache.org/docs/format/CDeviceDataInterface.html).
//!
//! [`DeviceArray`](crate::DeviceArray) and [`DeviceStream`](crate::DeviceStream) make and take them
//! with `into_ffi` and `from_ffi`. Dropping one releases it.

use std::ffi::{c_char, c_int, c_void};
use std::fmt;

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use dlpark::ffi::{DLDevice, DLDeviceType};

use crate::device::Device;
use crate::error::{Error, Result};

/// C's `ArrowArray`. Arrow's own `FFI_ArrowArray` has the same layout, and cannot be filled in.
#[repr(C)]
#[derive(Debug)]
pub(crate) struct RawArray {
    pub(super) length: i64,
    pub(super) null_count: i64,
    pub(super) offset: i64,
    pub(super) n_buffers: i64,
    pub(super) n_children: i64,
    pub(super) buffers: *mut *const c_void,
    pub(super) children: *mut *mut RawArray,
    pub(super) dictionary: *mut RawArray,
    pub(super) release: Option<unsafe extern "C" fn(*mut RawArray)>,
    pub(super) private_data: *mut c_void,
}

impl Drop for RawArray {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: a structure that has a release callback is live, and this is its holder.
            unsafe { release(self) };
        }
    }
}

/// C's `ArrowDeviceArray`.
#[repr(C)]
#[derive(Debug)]
pub struct ArrowDeviceArray {
    pub(super) array: RawArray,
    pub(super) device_id: i64,
    pub(super) device_type: i32,
    pub(super) sync_event: *mut c_void,
    pub(super) reserved: [i64; 3],
}

// SAFETY: consumers use and release an array on any thread, as Arrow's own `FFI_ArrowArray` does.
unsafe impl Send for ArrowDeviceArray {}
// SAFETY: through a shared reference, its fields are only read.
unsafe impl Sync for ArrowDeviceArray {}

impl ArrowDeviceArray {
    /// A released array, for a producer to fill in.
    pub fn empty() -> Self {
        FFI_ArrowArray::empty().into()
    }

    /// Moves the array out of `raw`, and leaves a released one there.
    ///
    /// # Safety
    /// `raw` is valid for reads and writes, and holds a released array or one that follows the
    /// specification.
    pub unsafe fn from_raw(raw: *mut Self) -> Self {
        // SAFETY: passed on from the caller.
        unsafe { raw.replace(Self::empty()) }
    }

    /// Whether there is no array, which is how a stream ends.
    pub fn is_released(&self) -> bool {
        self.array.release.is_none()
    }

    /// Null if the data is ready. For CUDA, otherwise a pointer to the event that it is ready after.
    pub fn sync_event(&self) -> *mut c_void {
        self.sync_event
    }

    /// Where the buffers live.
    pub fn device(&self) -> Result<Device> {
        device_of(self.device_type, self.device_id)
    }

    /// The plain array, for memory that the host can read now.
    #[cfg(feature = "python")]
    pub(crate) fn into_plain(self) -> FFI_ArrowArray {
        // SAFETY: both types are C's `ArrowArray`.
        unsafe { std::mem::transmute::<RawArray, FFI_ArrowArray>(self.array) }
    }
}

/// An array of the plain C Data Interface, which is on the CPU.
impl From<FFI_ArrowArray> for ArrowDeviceArray {
    fn from(array: FFI_ArrowArray) -> Self {
        // SAFETY: both types are C's `ArrowArray`.
        let array = unsafe { std::mem::transmute::<FFI_ArrowArray, RawArray>(array) };
        let (device_type, device_id) = describe(Device::Cpu);
        Self { array, device_id, device_type, sync_event: std::ptr::null_mut(), reserved: [0; 3] }
    }
}

/// Arrow's device types are DLPack's, but it gives the CPU the id -1.
pub(super) fn describe(device: Device) -> (i32, i64) {
    let DLDevice { device_type, device_id } = device.into();
    (device_type.0.cast_signed(), if device == Device::Cpu { -1 } else { device_id.into() })
}

pub(super) fn device_of(device_type: i32, id: i64) -> Result<Device> {
    match (u32::try_from(device_type).map(DLDeviceType), i32::try_from(id)) {
        (Ok(device_type @ DLDeviceType(1..)), Ok(device_id))
            if device_type != DLDeviceType::CUDA || id >= 0 =>
        {
            Ok(DLDevice { device_type, device_id }.into())
        }
        _ => Err(Error::descriptor(format!("no device has type {device_type} and id {id}"))),
    }
}

/// C's `ArrowDeviceArrayStream` for `Head = i32`, and its `ArrowArrayStream` for `Head = ()`.
#[repr(C)]
pub(crate) struct RawStream<Head, Item> {
    pub(super) head: Head,
    pub(super) get_schema: Option<unsafe extern "C" fn(*mut Self, *mut FFI_ArrowSchema) -> c_int>,
    pub(super) get_next: Option<unsafe extern "C" fn(*mut Self, *mut Item) -> c_int>,
    pub(super) get_last_error: Option<unsafe extern "C" fn(*mut Self) -> *const c_char>,
    pub(super) release: Option<unsafe extern "C" fn(*mut Self)>,
    pub(super) private_data: *mut c_void,
}

// SAFETY: the specification lets any thread use a stream, one at a time.
unsafe impl<Head: Send, Item> Send for RawStream<Head, Item> {}
// SAFETY: nothing is called through a shared reference.
unsafe impl<Head: Sync, Item> Sync for RawStream<Head, Item> {}

impl<Head: Default, Item> Default for RawStream<Head, Item> {
    fn default() -> Self {
        Self {
            head: Head::default(),
            get_schema: None,
            get_next: None,
            get_last_error: None,
            release: None,
            private_data: std::ptr::null_mut(),
        }
    }
}

impl<Head, Item> Drop for RawStream<Head, Item> {
    fn drop(&mut self) {
        if let Some(release) = self.release {
            // SAFETY: a structure that has a release callback is live, and this is its holder.
            unsafe { release(self) };
        }
    }
}

/// C's `ArrowDeviceArrayStream`.
#[repr(transparent)]
pub struct ArrowDeviceArrayStream(pub(super) RawStream<i32, ArrowDeviceArray>);

impl ArrowDeviceArrayStream {
    /// A released stream, for a producer to fill in.
    pub fn empty() -> Self {
        Self(RawStream::default())
    }

    /// Moves the stream out of `raw`, and leaves a released one there.
    ///
    /// # Safety
    /// `raw` is valid for reads and writes, and holds a released stream or one that follows the
    /// specification.
    pub unsafe fn from_raw(raw: *mut Self) -> Self {
        // SAFETY: passed on from the caller.
        unsafe { raw.replace(Self::empty()) }
    }

    /// Whether there is no stream.
    pub fn is_released(&self) -> bool {
        self.0.release.is_none()
    }
}

impl fmt::Debug for ArrowDeviceArrayStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ArrowDeviceArrayStream")
            .field("device_type", &self.0.head)
            .field("released", &self.is_released())
            .finish()
    }
}

#[cfg(all(test, target_pointer_width = "64"))]
#[test]
fn sizes_and_offsets_match_the_specification() {
    use std::mem::offset_of as at;
    type Array = ArrowDeviceArray;
    type Stream = RawStream<i32, Array>;
    assert_eq!(
        [size_of::<RawArray>(), at!(RawArray, buffers), at!(RawArray, release)],
        [80, 40, 64]
    );
    assert_eq!(
        [
            at!(Array, array),
            at!(Array, device_id),
            at!(Array, device_type),
            at!(Array, sync_event),
            at!(Array, reserved),
            size_of::<Array>()
        ],
        [0, 80, 88, 96, 104, 128]
    );
    assert_eq!(
        [
            at!(Stream, head),
            at!(Stream, get_schema),
            at!(Stream, get_next),
            at!(Stream, get_last_error),
            at!(Stream, release),
            at!(Stream, private_data)
        ],
        [0, 8, 16, 24, 32, 40]
    );
    assert_eq!(
        [size_of::<ArrowDeviceArrayStream>(), size_of::<RawStream<(), FFI_ArrowArray>>()],
        [48, 40]
    );
}
