//! Arrow's PyCapsule protocols, as a consumer.

use std::ffi::CStr;
use std::ptr::NonNull;

use arrow_array::ffi::FFI_ArrowArray;
use arrow_schema::{DataType, Field, FieldRef};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::critical_section::with_critical_section;
use pyo3::types::{PyCapsule, PyList, PyString};

use super::versions::note_version;
use crate::array::ffi::{ArrowDeviceArray, ArrowDeviceArrayStream, RawStream};
use crate::array::schema::import_field;
use crate::array::stream::Item;
use crate::array::types::child_types;
use crate::array::{DeviceArray, DeviceStream, Holding};
use crate::device::Device;

/// The device protocol comes first, because the plain one may copy or fail for data on a device.
#[inline]
pub(super) fn find_array(
    object: &Bound<'_, PyAny>,
    holding: Holding,
) -> PyResult<Option<DeviceArray>> {
    let py = object.py();
    if let Some(pair) = call(object, intern!(py, "__arrow_c_device_array__"))? {
        return array::<ArrowDeviceArray>(object, &pair, c"arrow_device_array", holding).map(Some);
    }
    let pair = call(object, intern!(py, "__arrow_c_array__"))?;
    pair.map(|pair| array::<FFI_ArrowArray>(object, &pair, c"arrow_array", holding)).transpose()
}

/// Has pyarrow check that the strings and binary values of its `object` end within their buffers. The C
/// interface tells a buffer's size only by the last offset, which NumPy may have written since.
fn check_last_offsets(object: &Bound<'_, PyAny>, field: &Field) -> PyResult<()> {
    fn has_bytes(data_type: &DataType) -> bool {
        use DataType::*;
        matches!(data_type, Utf8 | LargeUtf8 | Binary | LargeBinary)
            || (!data_type.is_primitive() && child_types(data_type).into_iter().any(has_bytes))
    }
    let is_pyarrow = |class: Bound<'_, PyAny>| {
        class.getattr("__module__").is_ok_and(|name| name.to_string().starts_with("pyarrow"))
    };
    if has_bytes(field.data_type())
        && object.get_type().mro().iter().any(is_pyarrow)
        && object.getattr_opt("is_cpu")?.map_or(Ok(true), |it| it.is_truthy())?
    {
        let (py, validate) = (object.py(), intern!(object.py(), "validate"));
        // A table's stream cuts each column where any other's chunk ends, which makes other offsets the last.
        match call(object, intern!(py, "to_batches"))?.filter(|it| it.is_instance_of::<PyList>()) {
            Some(batches) => {
                batches.try_iter()?.try_for_each(|it| call(&it?, validate).map(drop))?
            }
            None => drop(call(object, validate)?),
        }
    }
    Ok(())
}

/// A data frame is asked only for the `wanted` columns.
pub(super) fn find_stream(
    object: &Bound<'_, PyAny>,
    wanted: Option<&[String]>,
    holding: Holding,
) -> PyResult<Option<DeviceStream>> {
    let (py, object) = (object.py(), &super::frames::prepare(object, wanted)?);
    if let Some(capsule) = call(object, intern!(py, "__arrow_c_device_stream__"))? {
        // SAFETY: a capsule of this name holds such a stream.
        let stream = unsafe {
            take(&capsule, c"arrow_device_array_stream", ArrowDeviceArrayStream::empty())
        }?;
        // SAFETY: as for an array's import.
        return Ok(Some(py.detach(|| unsafe { DeviceStream::from_ffi(stream) })?));
    }
    let capsule = call(object, intern!(py, "__arrow_c_stream__"));
    let Some(capsule) = capsule.inspect_err(|error| note_version(object, error))? else {
        return Ok(None);
    };
    let released = RawStream::<(), FFI_ArrowArray>::default();
    // SAFETY: a capsule of this name holds such a stream.
    let mut stream = unsafe { take(&capsule, c"arrow_array_stream", released) }?;
    // SAFETY: its producer keeps the specification.
    let field = py.detach(|| unsafe { stream.field() })?;
    check_last_offsets(object, &field)?;
    let scratch = (holding == Holding::Whole).then(super::pools::results);
    // SAFETY: as for an array's import.
    Ok(Some(unsafe { DeviceStream::import(stream, field, Device::Cpu, scratch) }))
}

/// The field of a schema, a field or a type.
pub(super) fn find_field(object: &Bound<'_, PyAny>) -> PyResult<Option<FieldRef>> {
    call(object, intern!(object.py(), "__arrow_c_schema__"))?.as_ref().map(read_field).transpose()
}

/// The field in a schema's capsule.
pub(super) fn read_field(capsule: &Bound<'_, PyAny>) -> PyResult<FieldRef> {
    // SAFETY: by its name the capsule holds a schema, and it is alive.
    Ok(import_field(unsafe { pointer(capsule, c"arrow_schema")?.as_ref() })?)
}

/// `name` is that of the capsule which holds an `I`.
#[inline]
fn array<I: Item>(
    object: &Bound<'_, PyAny>,
    pair: &Bound<'_, PyAny>,
    name: &CStr,
    holding: Holding,
) -> PyResult<DeviceArray> {
    let (schema, array): (Bound<'_, PyAny>, Bound<'_, PyAny>) = pair.extract()?;
    let field = read_field(&schema)?;
    check_last_offsets(object, &field)?;
    // SAFETY: a capsule of this name holds an `I`.
    let array = unsafe { take(&array, name, I::released()) }?;
    // SAFETY: the producer keeps the specification. That forbids writing its buffers, which Python cannot
    // be kept from. Our own code checks offsets as it reads them, and gives Arrow's kernels checked copies.
    // An extension module that takes an array out relies on the producer, as with Arrow's own import.
    Ok(unsafe { DeviceArray::import(array.into(), field, holding) }?)
}

/// Moves a capsule's structure out, and leaves `released` there.
///
/// # Safety
/// A capsule called `name` holds a `T`.
unsafe fn take<T>(capsule: &Bound<'_, PyAny>, name: &CStr, released: T) -> PyResult<T> {
    let pointer = pointer::<T>(capsule, name)?;
    // SAFETY: the caller vouches for the type. Without a GIL, the critical section keeps another
    // thread from moving the same structure out.
    Ok(with_critical_section(capsule, || unsafe { pointer.replace(released) }))
}

fn pointer<T>(capsule: &Bound<'_, PyAny>, name: &CStr) -> PyResult<NonNull<T>> {
    Ok(capsule.cast::<PyCapsule>()?.pointer_checked(Some(name))?.cast())
}

/// The result of a method, if the object has it.
fn call<'py>(
    object: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> PyResult<Option<Bound<'py, PyAny>>> {
    object.getattr_opt(name)?.map(|method| method.call0()).transpose()
}
