//! Streams of arrays, and their two C interfaces.

use std::ffi::{CStr, CString, c_char, c_int};
use std::fmt;
use std::sync::Arc;

use arrow_array::RecordBatchReader;
use arrow_array::ffi::FFI_ArrowSchema;
use arrow_schema::{ArrowError, FieldRef};

use super::ffi::RawArray;
use super::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream, RawStream, describe, device_of};
use super::merge;
use super::schema::{export_field, import_field};
use super::{DeviceArray, Holding, batch_field};
use crate::device::Device;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::memory::Allocator;
use crate::unwind;

/// An iterator of [`DeviceArray`]s that share a field and a kind of device. It ends after an error.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::arrow_array::{Int32Array, RecordBatch, RecordBatchIterator};
/// use arrow_device::{Device, DeviceStream};
///
/// let batch = RecordBatch::try_from_iter([("id", Arc::new(Int32Array::from(vec![7, 8])) as _)])?;
/// let reader = RecordBatchIterator::new([Ok(batch.clone())], batch.schema());
/// let device = Device::Cpu; // or Device::Cuda(0)
/// let arrays: Vec<_> = DeviceStream::from_reader(reader, device).collect::<Result<_, _>>()?;
/// assert_eq!((arrays[0].len(), arrays[0].device()), (2, device));
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub struct DeviceStream {
    field: FieldRef,
    device: Device,
    arrays: Option<Box<dyn Iterator<Item = Result<DeviceArray>> + Send>>,
}

impl DeviceStream {
    /// Any arrays of `field`'s type on devices of `device`'s kind. Each is checked as it comes.
    pub fn new(
        field: impl Into<FieldRef>,
        device: Device,
        arrays: impl IntoIterator<Item = Result<DeviceArray>, IntoIter: Send + 'static>,
    ) -> Self {
        Self { field: field.into(), device, arrays: Some(Box::new(arrays.into_iter())) }
    }

    /// The batches of `reader`, each moved to `device` when it is asked for.
    pub fn from_reader(reader: impl RecordBatchReader + Send + 'static, device: Device) -> Self {
        let field = batch_field(&reader.schema());
        let upload = move |batch| DeviceArray::from_record_batch(batch)?.to_device(device);
        Self::new(field, device, reader.map(move |batch| upload(batch?)))
    }

    /// The field of every array.
    pub fn field(&self) -> &FieldRef {
        &self.field
    }

    /// The kind of device of every array. For an imported stream, a CUDA ordinal here is 0 and each
    /// array has its own.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Exports the stream. An error or a panic in it reaches the consumer as an error with its text.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Device, DeviceStream, Tensor};
    ///
    /// let ids = Tensor::from(vec![7, 8]).into_device_array("id", &ArrowOptions::new())?;
    /// let exported = DeviceStream::new(ids.field().clone(), Device::Cpu, [Ok(ids)]).into_ffi();
    /// // SAFETY: the export is our own.
    /// assert_eq!(unsafe { DeviceStream::from_ffi(exported) }?.count(), 1);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn into_ffi(self) -> ArrowDeviceArrayStream {
        let device_type = describe(self.device).0;
        ArrowDeviceArrayStream(self.export(device_type))
    }

    /// Imports a stream, and asks it for its schema.
    ///
    /// # Errors
    /// If the stream is released or lacks a callback, or its schema fails or is malformed.
    ///
    /// # Safety
    /// The stream follows the specification, and each array what [`DeviceArray::from_ffi`] needs.
    pub unsafe fn from_ffi(
        mut stream: ArrowDeviceArrayStream,
    ) -> Result<Self, Rejected<ArrowDeviceArrayStream>> {
        // SAFETY: passed on from the caller.
        let field = or_reject!(unsafe { stream.0.field() }, stream);
        or_reject!(super::types::check_readable(&field), stream);
        let device = or_reject!(device_of(stream.0.head, 0), stream);
        // SAFETY: passed on from the caller.
        Ok(unsafe { Self::import(stream.0, field, device, None) })
    }

    /// # Safety
    /// As for [`from_ffi`](Self::from_ffi).
    pub(crate) unsafe fn import<Head: Send + 'static, I: Item>(
        mut stream: RawStream<Head, I>,
        field: FieldRef,
        device: Device,
        scratch: Option<Arc<dyn Allocator>>,
    ) -> Self {
        let each = field.clone();
        let next = move |merged: &mut dyn FnMut(&RawArray) -> bool| loop {
            let mut item = I::released();
            // SAFETY: `field` found the callbacks, and the caller vouches for the rest.
            unsafe {
                let status = stream.get_next?(&raw mut stream, &raw mut item);
                let array: ArrowDeviceArray = item.into();
                return match stream.check(status) {
                    Ok(()) if array.is_released() => None,
                    Ok(()) if matches!(array.device(), Ok(Device::Cpu)) && merged(&array.array) => {
                        continue;
                    }
                    outcome => Some(outcome.and_then(|()| {
                        Ok(DeviceArray::import(array, each.clone(), Holding::EachColumn)?)
                    })),
                };
            }
        };
        // SAFETY: `next` passes on only arrays of this stream that are on the CPU.
        Self::new(field, device, unsafe { merge::tiny_chunks(next, scratch) })
    }

    pub(crate) fn export<Head, I: Item>(self, head: Head) -> RawStream<Head, I> {
        RawStream {
            head,
            get_schema: Some(get_schema),
            get_next: Some(get_next),
            get_last_error: Some(get_last_error),
            release: Some(release),
            private_data: Box::into_raw(Box::new(Private { stream: self, error: None })).cast(),
        }
    }
}

#[cfg(feature = "python")]
impl DeviceArray {
    /// The device that Python is told. CUDA's host memory counts as the CPU's, since pyarrow refuses its own names.
    pub(crate) fn label(&self) -> Device {
        if let Device::Other(_) = self.device { self.device } else { self.device.or_cpu() }
    }

    /// A stream of this one array.
    pub(crate) fn into_stream(self) -> DeviceStream {
        DeviceStream::new(self.field.clone(), self.label(), [Ok(self)])
    }
}

impl Iterator for DeviceStream {
    type Item = Result<DeviceArray>;

    fn next(&mut self) -> Option<Self::Item> {
        let mut arrays = self.arrays.take()?;
        let array = arrays.next()?.and_then(|array| {
            array.check_field(&self.field)?;
            if describe(array.device).0 != describe(self.device).0
                && !array.device.serves(self.device)
            {
                return Err(Error::invalid(format!(
                    "an array on {} is in a stream of arrays on {}",
                    array.device, self.device
                )));
            }
            Ok(array)
        });
        self.arrays = array.is_ok().then_some(arrays);
        Some(array)
    }
}

impl fmt::Debug for DeviceStream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceStream")
            .field("field", &self.field)
            .field("device", &self.device)
            .finish_non_exhaustive()
    }
}

/// What a C stream yields.
pub(crate) trait Item: Into<ArrowDeviceArray> + 'static {
    fn released() -> Self;
    fn from_exported(array: ArrowDeviceArray) -> Self;
}

impl Item for ArrowDeviceArray {
    fn released() -> Self {
        Self::empty()
    }

    fn from_exported(array: ArrowDeviceArray) -> Self {
        array
    }
}

#[cfg(feature = "python")]
impl Item for arrow_array::ffi::FFI_ArrowArray {
    fn released() -> Self {
        Self::empty()
    }

    fn from_exported(array: ArrowDeviceArray) -> Self {
        array.into_plain()
    }
}

impl<Head, I> RawStream<Head, I> {
    /// # Safety
    /// The stream is released, or follows the specification.
    pub(crate) unsafe fn field(&mut self) -> Result<FieldRef> {
        let (Some(get_schema), Some(_), Some(_)) = (self.get_schema, self.get_next, self.release)
        else {
            return Err(Error::descriptor("the stream has been released, or lacks a callback"));
        };
        let mut schema = FFI_ArrowSchema::empty();
        // SAFETY: passed on from the caller.
        unsafe {
            let status = get_schema(self, &raw mut schema);
            self.check(status)?;
        }
        import_field(&schema)
    }

    /// # Safety
    /// The stream follows the specification, and `status` is from its latest call.
    unsafe fn check(&mut self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the text is null, or a string that lasts until the next call.
        let text = unsafe {
            self.get_last_error
                .map(|get| get(self))
                .filter(|text| !text.is_null())
                .map(|text| CStr::from_ptr(text))
        };
        let text = text.map_or_else(
            || format!("the stream failed with code {status}"),
            |text| text.to_string_lossy().into_owned(),
        );
        Err(ArrowError::CDataInterface(text).into())
    }
}

struct Private {
    stream: DeviceStream,
    error: Option<CString>,
}

/// Runs one callback of an exported stream, and writes its result to `out`.
///
/// # Safety
/// `stream` is a live export of ours that nothing else is using, and `out` is valid for a write.
unsafe fn answer<Head, I, T>(
    stream: *mut RawStream<Head, I>,
    out: *mut T,
    body: impl FnOnce(&mut DeviceStream) -> Result<T>,
) -> c_int {
    const EIO: c_int = 5;
    const ENOMEM: c_int = 12;
    // SAFETY: passed on from the caller.
    let private = unsafe { &mut *(*stream).private_data.cast::<Private>() };
    // An error may be the user's, so it is printed and dropped in here too.
    let outcome = unwind::catch(|| {
        body(&mut private.stream).map_err(|error| {
            (
                if matches!(error, Error::OutOfMemory { .. }) { ENOMEM } else { EIO },
                error.to_string(),
            )
        })
    });
    let (status, text) = match outcome {
        Ok(Ok(value)) => {
            // SAFETY: passed on from the caller.
            unsafe { out.write(value) };
            return 0;
        }
        Ok(Err(failure)) => failure,
        Err(text) => (EIO, format!("the stream's source panicked: {text}")),
    };
    private.error = CString::new(text.replace('\0', "\\0")).ok();
    status
}

unsafe extern "C" fn get_schema<Head, I>(
    stream: *mut RawStream<Head, I>,
    out: *mut FFI_ArrowSchema,
) -> c_int {
    // SAFETY: the consumer follows the specification.
    unsafe { answer(stream, out, |stream| export_field(&stream.field)) }
}

unsafe extern "C" fn get_next<Head, I: Item>(
    stream: *mut RawStream<Head, I>,
    out: *mut I,
) -> c_int {
    let next = |stream: &mut DeviceStream| {
        let Some(array) = stream.next().transpose()? else { return Ok(I::released()) };
        array
            .export(if stream.device == Device::Cpu { Device::Cpu } else { array.device })
            .map(I::from_exported)
    };
    // SAFETY: the consumer follows the specification.
    unsafe { answer(stream, out, next) }
}

unsafe extern "C" fn get_last_error<Head, I>(stream: *mut RawStream<Head, I>) -> *const c_char {
    // SAFETY: the consumer passes a live export of ours.
    let private = unsafe { &*(*stream).private_data.cast::<Private>() };
    private.error.as_deref().map_or(std::ptr::null(), CStr::as_ptr)
}

unsafe extern "C" fn release<Head, I>(stream: *mut RawStream<Head, I>) {
    // SAFETY: the consumer passes a live export of ours, once.
    unsafe {
        unwind::drop_quietly(Box::from_raw((*stream).private_data.cast::<Private>()));
        (*stream).release = None;
    }
}
