//! Shared memory in Python: `share`, and what a receiver is told in place of the values.
//!
//! A description is never stored, so it has no version:
//!
//! | Of | Description |
//! |---|---|
//! | a buffer | its descriptor's index, its offset and its length, or else its bytes |
//! | a tensor | its buffer, dtype, shape, strides, offset, axis names, and whether it is writable |
//! | an array or batch | an empty one of the same field, and its node |
//! | a node | its length, offset, bitmap with the first bit, buffers and children |

use std::sync::Arc;

use arrow_array::new_empty_array;
use arrow_schema::DataType;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use super::to_arrow::move_arrow;
use crate::array::types::child_types;
use crate::array::{Node, Region};
use crate::memory::Mapping;
use crate::python::array::{PyArray, PyBatch};
use crate::python::run;
use crate::python::source::ArrowData;
use crate::python::tensor::{PyTensor, import};
use crate::{
    Allocator, CopyPolicy, DType, Device, DeviceArray, DeviceBuffer, Error, Layout, Options,
    SharedAllocator, Tensor,
};

type Object<'py> = Bound<'py, PyAny>;

pub(super) fn allocator() -> PyResult<Arc<dyn Allocator>> {
    // SAFETY: Python may write any memory that it is given at any time. A receiver shares only values for
    // which all bytes are valid, and checks its own copy of the rest.
    Ok(Arc::new(unsafe { SharedAllocator::new() }?))
}

fn is_shared(region: &Region) -> bool {
    region.device() == Device::Cpu && Mapping::find(region.ptr(), region.len()).is_some()
}

fn is_text(data_type: &DataType) -> bool {
    matches!(data_type, DataType::Utf8 | DataType::LargeUtf8 | DataType::Utf8View)
}

/// Whether all that a receiver does not copy is in shared memory.
fn has_shared_values(node: &Node, data_type: &DataType) -> bool {
    let skip = usize::from(matches!(data_type, DataType::RunEndEncoded(..)));
    let mut children = node.children().iter().zip(child_types(data_type)).skip(skip);
    match node.buffers().last().filter(|_| node.children().is_empty()) {
        Some(values) => {
            values.is_empty()
                || data_type == &DataType::Boolean
                || is_text(data_type)
                || is_shared(values)
        }
        None => children.all(|(child, data_type)| has_shared_values(child, data_type)),
    }
}

/// `to_device`, into shared memory.
#[pyfunction]
pub(super) fn share<'py>(data: &Object<'py>) -> PyResult<Object<'py>> {
    let (py, options) =
        (data.py(), Options::new().allocator(allocator()?).copy(CopyPolicy::Always));
    if let Some(source) = ArrowData::find(data)? {
        return move_arrow(data, source, |array| {
            let node = array.node();
            match node.any_buffer(&mut is_shared)
                && has_shared_values(node, array.field().data_type())
            {
                true => Ok(array),
                false => array.to_device_with(Device::Cpu, &options),
            }
        });
    }
    match import(data, true)? {
        (tensor, _) if !is_shared(&tensor.buffer.clone().into()) => {
            run(py, || tensor.to_device_with(Device::Cpu, &options))?.into_pyobject(py)
        }
        _ if data.is_instance_of::<PyTensor>() => Ok(data.clone()),
        (tensor, writable) => PyTensor::create(py, tensor, writable),
    }
}

fn array_of<'a>(object: &'a Object<'_>) -> PyResult<&'a DeviceArray> {
    match object.cast::<PyBatch>() {
        Ok(batch) => Ok(&batch.get().0),
        Err(_) => Ok(&object.cast::<PyArray>()?.get().0),
    }
}

struct Sender<'py> {
    py: Python<'py>,
    /// The mappings that the description refers to.
    mappings: Vec<Arc<Mapping>>,
}

impl<'py> Sender<'py> {
    fn buffer(&mut self, region: &Region) -> PyResult<Object<'py>> {
        let Some((mapping, offset)) = Mapping::find(region.ptr(), region.len()) else {
            return Ok(PyBytes::new(self.py, region.bytes()).into_any());
        };
        let known = self.mappings.iter().position(|it| Arc::ptr_eq(it, &mapping));
        let index = known.unwrap_or(self.mappings.len());
        self.mappings.extend(known.is_none().then_some(mapping));
        (index, offset, region.len()).into_bound_py_any(self.py)
    }

    fn node(&mut self, node: &Node) -> PyResult<Object<'py>> {
        let bitmap =
            node.validity().map(|(bits, first)| PyResult::Ok((self.buffer(bits)?, *first)));
        let buffers: PyResult<Vec<_>> = node.buffers().iter().map(|it| self.buffer(it)).collect();
        let children: PyResult<Vec<_>> = node.children().iter().map(|it| self.node(it)).collect();
        (node.len(), node.offset(), bitmap.transpose()?, buffers?, children?)
            .into_bound_py_any(self.py)
    }
}

/// The descriptors of a `Tensor`, `Array` or `Batch`, which stay open while it lives, and its description.
/// None if it holds no shared memory.
#[pyfunction]
pub(super) fn describe_shared<'py>(
    data: &Object<'py>,
) -> PyResult<Option<(Vec<i32>, Object<'py>)>> {
    let (py, mut sender) = (data.py(), Sender { py: data.py(), mappings: Vec::new() });
    let description = if let Ok(own) = data.cast::<PyTensor>() {
        let PyTensor { tensor, writable, .. } = own.get();
        let (region, layout) = (tensor.buffer.clone().into(), tensor.layout());
        if !is_shared(&region) {
            return Ok(None);
        }
        let (buffer, dtype, names) =
            (sender.buffer(&region)?, tensor.dtype().to_string(), tensor.dim_names());
        (buffer, dtype, layout.shape(), layout.strides(), layout.offset(), names, *writable)
            .into_bound_py_any(py)?
    } else {
        let array = array_of(data)?;
        if !array.node().any_buffer(&mut is_shared) {
            return Ok(None);
        }
        let (field, node) = (array.field(), run(py, || array.to_parts())?);
        let empty = run(py, || {
            Ok(DeviceArray::from_arrow(field.clone(), new_empty_array(field.data_type()))?)
        })?;
        (empty, sender.node(&node)?).into_bound_py_any(py)?
    };
    Ok(Some((sender.mappings.iter().map(|it| system::descriptor(it)).collect(), description)))
}

/// The whole of each descriptor that came with a description.
struct Receiver(Vec<DeviceBuffer>);

impl Receiver {
    fn buffer(&self, description: &Object<'_>) -> PyResult<DeviceBuffer> {
        if let Ok(bytes) = description.cast::<PyBytes>() {
            return Ok(DeviceBuffer::from_vec(bytes.as_bytes().to_vec()));
        }
        let (index, offset, len): (usize, usize, usize) = description.extract()?;
        let (whole, end) = (self.0.get(index), offset.saturating_add(len));
        whole.and_then(|whole| whole.slice(offset..end).ok()).ok_or_else(|| {
            Error::descriptor(format!(
                "the shared memory holds {} bytes, and {end} are claimed; send the data again",
                whole.map_or(0, DeviceBuffer::len)
            ))
            .into()
        })
    }

    fn node(&self, description: &Object<'_>, data_type: &DataType) -> PyResult<Node> {
        type Objects<'py> = Vec<Object<'py>>;
        let (len, offset, bitmap, buffers, children): (
            _,
            _,
            Option<(Object<'_>, _)>,
            Objects<'_>,
            Objects<'_>,
        ) = description.extract()?;
        let region = |buffer: &Object<'_>| self.buffer(buffer).map(Region::from);
        let bitmap = bitmap.map(|(bits, first)| region(&bits).map(|it| (it, first))).transpose()?;
        let mut buffers: Vec<_> = buffers.iter().map(region).collect::<PyResult<_>>()?;
        // Readers trust that checked text stays UTF-8.
        for text in buffers.iter_mut().skip(1).filter(|_| is_text(data_type)) {
            *text =
                run(description.py(), || text.to_buffer().to_vec::<u8>().map(DeviceBuffer::from))?
                    .into();
        }
        let children = children.iter().zip(child_types(data_type));
        let children = children.map(|(child, it)| self.node(child, it)).collect::<PyResult<_>>()?;
        Ok(Node::from_parts(data_type, len, offset, bitmap, buffers, children)?)
    }
}

/// All the bytes of a descriptor, which stays the caller's.
#[pyfunction]
pub(super) fn map_file(descriptor: i32) -> PyResult<Tensor> {
    let bytes = system::map(descriptor)?;
    Ok(Tensor::row_major(bytes.clone(), DType::U8, &[bytes.len()])?)
}

/// The reverse of `describe_shared`, with what `map_file` has made of each descriptor.
#[pyfunction]
pub(super) fn map_shared<'py>(
    files: Vec<Tensor>,
    description: &Object<'py>,
) -> PyResult<Object<'py>> {
    let py = description.py();
    let receiver = Receiver(files.into_iter().map(|file| file.buffer).collect());
    if description.len()? == 2 {
        let (empty, node): (Object<'_>, Object<'_>) = description.extract()?;
        let field = array_of(&empty)?.field();
        let node = receiver.node(&node, field.data_type())?;
        let unchecked = DeviceArray::new(field.clone(), Device::Cpu, node);
        // The sender can still write offsets and keys, so Arrow gets checked copies of them.
        let checked = || DeviceArray::join(field, &[unchecked]);
        return run(py, || Ok(DeviceArray::from_arrow(field.clone(), checked()?)?))?
            .into_pyobject(py);
    }
    type Names = Option<Vec<String>>;
    let (buffer, dtype, shape, strides, offset, names, writable): (
        Object<'_>,
        String,
        Vec<_>,
        Vec<_>,
        _,
        Names,
        _,
    ) = description.extract()?;
    let dtype = DType::from_name(&dtype)
        .ok_or_else(|| PyValueError::new_err(format!("the dtype {dtype:?} is unknown")))?;
    let layout = Layout::strided(&shape, &strides, offset)?;
    let mut tensor = Tensor::new(receiver.buffer(&buffer)?, dtype, layout)?;
    if let Some(names) = names {
        tensor = tensor.with_dim_names(names)?;
    }
    PyTensor::create(py, tensor, writable)
}

#[cfg(unix)]
mod system {
    use std::fs::File;
    use std::os::fd::{AsRawFd, FromRawFd};

    use super::{DeviceBuffer, Mapping, PyResult};

    pub(super) fn descriptor(mapping: &Mapping) -> i32 {
        mapping.lend().as_raw_fd()
    }

    pub(super) fn map(descriptor: i32) -> PyResult<DeviceBuffer> {
        // SAFETY: this command takes an integer, and fails for a number that is no open descriptor.
        let file = match unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) } {
            ..0 => return Err(std::io::Error::last_os_error().into()),
            // SAFETY: the descriptor is new, and nothing else has it.
            own => unsafe { File::from_raw_fd(own) },
        };
        let len = usize::try_from(file.metadata()?.len())?;
        // SAFETY: as in `allocator`.
        Ok(unsafe { DeviceBuffer::map_shared(file.into(), 0, len) }?)
    }
}

#[cfg(not(unix))]
mod system {
    use super::{DeviceBuffer, Mapping, PyResult};

    pub(super) fn descriptor(_: &Mapping) -> i32 {
        unreachable!("only Unix makes a mapping")
    }

    pub(super) fn map(_: i32) -> PyResult<DeviceBuffer> {
        super::allocator().map(|_| unreachable!("only Unix has the allocator"))
    }
}
