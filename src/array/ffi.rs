//! The structures of Arrow's
//! [C Device Data Interface](https://arrow.apache.org/docs/format/CDeviceDataInterface.html).
//!
//! [`DeviceArray`](crate::DeviceArray) and [`DeviceStream`](crate::DeviceStream) make and take them
//! with `into_ffi` and `from_ffi`. Dropping one releases it.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::fmt;

use arrow_array::ffi::{FFI_ArrowArray, FFI_ArrowSchema};
use dlpark::ffi::{DLDevice, DLDeviceType};

use super::types::check_nesting;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::memory::DeviceBuffer;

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

/// What one of our exported arrays holds. Each child has its own, since a consumer may move it out.
struct Exported {
    _holder: Box<dyn Send>,
    /// The owner of each buffer that is not null, on a device where a handle does not tell it.
    owners: Vec<Option<DeviceBuffer>>,
    buffers: Vec<*const c_void>,
    _children: Vec<RawArray>,
    child_pointers: Vec<*mut RawArray>,
}

impl RawArray {
    /// An empty array over these buffers, which `holder` keeps alive. Its drop must not unwind.
    /// With `has_dictionary`, that is the last child.
    pub(super) fn export(
        buffers: Vec<*const c_void>,
        mut children: Vec<Self>,
        has_dictionary: bool,
        holder: Box<dyn Send>,
        owners: Vec<Option<DeviceBuffer>>,
    ) -> Self {
        let first = children.as_mut_ptr();
        let mut child_pointers: Vec<_> =
            (0..children.len()).map(|index| first.wrapping_add(index)).collect();
        let dictionary = if has_dictionary { child_pointers.pop() } else { None };
        let mut private =
            Exported { _holder: holder, owners, buffers, _children: children, child_pointers };
        Self {
            length: 0,
            null_count: 0,
            offset: 0,
            n_buffers: private.buffers.len() as i64,
            n_children: private.child_pointers.len() as i64,
            buffers: private.buffers.as_mut_ptr(),
            children: private.child_pointers.as_mut_ptr(),
            dictionary: dictionary.unwrap_or(std::ptr::null_mut()),
            release: Some(RELEASE),
            private_data: Box::into_raw(Box::new(private)).cast(),
        }
    }

    /// Whether [`export`](Self::export) made it.
    pub(super) fn is_own(&self) -> bool {
        self.release.is_some_and(|release| std::ptr::fn_addr_eq(release, RELEASE))
    }

    /// The `owners` that [`export`](Self::export) was given, and none for another producer's array.
    pub(super) fn owners(&self) -> &[Option<DeviceBuffer>] {
        // SAFETY: an array with our release callback holds an `Exported` until that is called.
        if self.is_own() { unsafe { &(*self.private_data.cast::<Exported>()).owners } } else { &[] }
    }
}

/// A static, because a function can have several addresses.
static RELEASE: unsafe extern "C" fn(*mut RawArray) = release;

unsafe extern "C" fn release(array: *mut RawArray) {
    // SAFETY: the consumer passes a live array of ours, once. Dropping the children releases those
    // that it has not moved out, and the holder's drop does not unwind.
    unsafe {
        drop(Box::from_raw((*array).private_data.cast::<Exported>()));
        (*array).release = None;
    }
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
///
/// ```
/// use arrow_device::ffi::ArrowDeviceArray;
/// use arrow_device::DeviceArray;
///
/// # let ids = arrow_device::Tensor::from(vec![7]).into_device_array("id", &Default::default())?;
/// # let (exported, schema) = ids.into_ffi()?;
/// # let producer = |out: *mut ArrowDeviceArray| unsafe { out.write(exported) };
/// let mut array = ArrowDeviceArray::empty();
/// producer(&raw mut array); // a C function fills it in
/// // SAFETY: the producer follows the specification.
/// assert_eq!(unsafe { DeviceArray::from_ffi(array, &schema) }?.len(), 1);
/// # Ok::<(), arrow_device::Error>(())
/// ```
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
    /// An array that is ready.
    pub(super) fn new(array: RawArray, device: Device) -> Self {
        let (device_type, device_id) = describe(device);
        Self { array, device_id, device_type, sync_event: std::ptr::null_mut(), reserved: [0; 3] }
    }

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
    ///
    /// # Errors
    /// [`Error::Descriptor`] if the device's type or number is not valid.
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
        Self::new(unsafe { std::mem::transmute::<FFI_ArrowArray, RawArray>(array) }, Device::Cpu)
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

/// The start of C's `ArrowSchema`. `FFI_ArrowSchema` has the same layout, and shows its text only
/// by checking or copying it.
#[repr(C)]
struct RawSchema {
    format: *const c_char,
    name: *const c_char,
    metadata: *const c_char,
    flags: i64,
    n_children: i64,
    children: *const *const RawSchema,
    dictionary: *const RawSchema,
    release: *const c_void,
}

/// Appends everything that a schema says, such that different schemas give different bytes.
pub(super) fn fingerprint(schema: &FFI_ArrowSchema, bytes: &mut Vec<u8>) -> Result<()> {
    let schema: *const RawSchema = std::ptr::from_ref(schema).cast();
    // SAFETY: an `FFI_ArrowSchema` starts with a `RawSchema`.
    if unsafe { (*schema).release.is_null() } {
        return Err(Error::descriptor("the schema has been released"));
    }
    // SAFETY: one that has not been released follows the specification.
    unsafe { flatten(schema, 0, bytes) }
}

/// # Safety
/// Every pointer in the tree is null or as the specification has it.
unsafe fn flatten(schema: *const RawSchema, depth: usize, bytes: &mut Vec<u8>) -> Result<()> {
    check_nesting(depth)?;
    let malformed = || Error::descriptor("the schema has a null pointer or a negative count");
    // SAFETY: passed on from the caller. The metadata is a count, and then that many keys and
    // values, each after its length.
    unsafe {
        let schema =
            schema.as_ref().filter(|schema| !schema.format.is_null()).ok_or_else(malformed)?;
        for text in [schema.format, schema.name] {
            bytes.extend_from_slice(
                if text.is_null() { c"" } else { CStr::from_ptr(text) }.to_bytes_with_nul(),
            );
        }
        let mut end = 0;
        if !schema.metadata.is_null() {
            let count = |at: usize| {
                usize::try_from(schema.metadata.add(at).cast::<i32>().read_unaligned())
                    .map_err(|_| malformed())
            };
            end = (0..2 * count(0)?).try_fold(4, |end, _| Ok::<_, Error>(end + 4 + count(end)?))?;
        }
        let counts =
            [end as i64, schema.flags, schema.n_children, i64::from(schema.dictionary.is_null())];
        bytes.extend_from_slice(bytemuck::bytes_of(&counts));
        if end > 0 {
            bytes.extend_from_slice(std::slice::from_raw_parts(schema.metadata.cast(), end));
        }
        let children = usize::try_from(schema.n_children)
            .ok()
            .filter(|&count| count == 0 || !schema.children.is_null());
        for index in 0..children.ok_or_else(malformed)? {
            flatten(schema.children.add(index).read_unaligned(), depth + 1, bytes)?;
        }
        if schema.dictionary.is_null() {
            Ok(())
        } else {
            flatten(schema.dictionary, depth + 1, bytes)
        }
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
///
/// ```
/// use arrow_device::ffi::ArrowDeviceArrayStream;
/// use arrow_device::DeviceStream;
///
/// # let field = arrow_device::arrow_schema::Field::new("id", arrow_device::arrow_schema::DataType::Int32, true);
/// # let exported = DeviceStream::new(field, arrow_device::Device::Cpu, []).into_ffi();
/// # let producer = |out: *mut ArrowDeviceArrayStream| unsafe { out.write(exported) };
/// let mut stream = ArrowDeviceArrayStream::empty();
/// producer(&raw mut stream); // a C function fills it in
/// // SAFETY: the producer follows the specification.
/// assert_eq!(unsafe { DeviceStream::from_ffi(stream) }?.field().name(), "id");
/// # Ok::<(), arrow_device::Error>(())
/// ```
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

// The sizes and offsets that the specification's structures have.
#[cfg(target_pointer_width = "64")]
const _: () = {
    use std::mem::offset_of as at;
    type Array = ArrowDeviceArray;
    type Raw = RawStream<i32, Array>;
    assert!(
        size_of::<RawArray>() == 80 && at!(RawArray, buffers) == 40 && at!(RawArray, release) == 64
    );
    assert!(at!(Array, array) == 0 && at!(Array, device_id) == 80 && at!(Array, device_type) == 88);
    assert!(
        at!(Array, sync_event) == 96 && at!(Array, reserved) == 104 && size_of::<Array>() == 128
    );
    assert!(at!(Raw, head) == 0 && at!(Raw, get_schema) == 8 && at!(Raw, get_next) == 16);
    assert!(
        at!(Raw, get_last_error) == 24 && at!(Raw, release) == 32 && at!(Raw, private_data) == 40
    );
    assert!(size_of::<ArrowDeviceArrayStream>() == 48);
    assert!(size_of::<RawStream<(), FFI_ArrowArray>>() == 40);
};
