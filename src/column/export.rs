//! A tensor as an Arrow column.

use arrow_array::{ArrayRef, make_array};
use arrow_schema::{DataType, Field};

use super::field::ArrowOptions;
use super::row_type::{RowType, Values};
use crate::array::{DeviceArray, Node};
use crate::device::Device;
use crate::dtype::{DType, Element};
use crate::error::{CopyReason, Error, Rejected, Result, or_reject};
use crate::kernel::{Isa, bits};
use crate::layout::{Axes, inverse};
use crate::memory::{DeviceBuffer, Request, scope};
use crate::tensor::{CopyPolicy, Options, Tensor};

impl Tensor {
    /// The tensor as a column called `name`, with one row for each index of the first axis.
    ///
    /// Rank 1 gives a primitive array, and higher ranks an `arrow.fixed_shape_tensor`. A contiguous
    /// tensor is not copied, except that `bool` is packed into bits.
    ///
    /// The field carries the shape of a row, so put it in the batch's schema.
    /// `RecordBatch::try_from_iter` makes fields of its own, under which the rows are flat.
    pub fn into_arrow(self, name: &str) -> Result<(Field, ArrayRef), Rejected<Self>> {
        self.into_arrow_with(name, &ArrowOptions::new())
    }

    /// Like [`into_arrow`](Self::into_arrow), with options.
    pub fn into_arrow_with(
        self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<(Field, ArrayRef), Rejected<Self>> {
        Ok(or_reject!(self.to_arrow(name, options), self))
    }

    /// The tensor as a column on its own device, by the rules of
    /// [`into_arrow_with`](Self::into_arrow_with). On a GPU, `bool` is packed by way of the host.
    pub fn into_device_array(
        self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<DeviceArray, Rejected<Self>> {
        Ok(or_reject!(self.to_device_array(name, options), self))
    }

    pub(crate) fn to_arrow(&self, name: &str, options: &ArrowOptions) -> Result<(Field, ArrayRef)> {
        self.buffer.check_host()?;
        let (field, _, node) = self.to_column(name, options)?;
        let array = make_array(node.to_data(field.data_type())?);
        Ok((field, array))
    }

    pub(crate) fn to_device_array(
        &self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<DeviceArray> {
        let (field, device, node) = self.to_column(name, options)?;
        Ok(DeviceArray::new(field.into(), device, node))
    }

    fn to_column(&self, name: &str, options: &ArrowOptions) -> Result<(Field, Device, Node)> {
        let rows = *self.shape().first().ok_or(Error::WrongRank { expected: 1, found: 0 })?;
        let dense = options.permuted.then(|| self.layout.dense_order()).flatten();
        let order = dense.filter(|order| order[0] == 0 && options.keeps_axes(self.dtype));
        let stored = order.as_ref().map(|order| self.permute(order)).transpose()?;
        let stored = stored.as_ref().unwrap_or(self);
        let row = RowType::from_stored(
            Values::Numbers(self.dtype),
            &stored.shape()[1..].iter().copied().map(Some).collect::<Axes<_>>(),
            false,
            stored.dim_names().map_or(Vec::new(), |names| names[1..].to_vec()),
            order.map_or(Axes::new(), |order| {
                inverse(&order)[1..].iter().map(|axis| axis - 1).collect()
            }),
        );
        let field = row.field(name, options, rows)?;
        let values = stored.stored_values(!options.bool8, &options.tensor)?;
        let device = values.device();
        let node = nest(field.data_type(), stored.shape(), values, &options.tensor.for_step())?;
        Ok((field, device, node))
    }

    /// The innermost buffer of this tensor's column. With `packs`, `bool` becomes bits.
    fn stored_values(&self, packs: bool, options: &Options) -> Result<DeviceBuffer> {
        if self.dtype != DType::Bool || !packs {
            return Ok(self.contiguous_with(options)?.into_span());
        }
        options.copy.decide((!self.is_empty()).then_some(CopyReason::Booleans))?;
        if self.device().is_host_accessible() {
            return self.pack_bits(options);
        }
        let bits =
            self.to_device_with(Device::Cpu, &options.for_step())?.pack_bits(&Options::new())?;
        let bits = Self::row_major(bits.clone(), DType::U8, &[bits.len()])?;
        let upload = options.clone().copy(CopyPolicy::IfNeeded);
        Ok(bits.to_device_with(self.device(), &upload)?.into_span())
    }

    /// One bit for each element of a `bool` tensor on the host, in row-major order.
    fn pack_bits(&self, options: &Options) -> Result<DeviceBuffer> {
        let (isa, request) = (Isa::best(), Request::bytes(self.len().div_ceil(8), Device::Cpu)?);
        let block = scope::allocate(&request, options.allocator.as_ref(), self.buffer.allocator())?;
        block.fill(|out| {
            if let Ok(bytes) = self.bytes() {
                return out.share_rows(out.remaining(), 8, |range, out| {
                    bits::pack(isa, &bytes[range.start * 8..bytes.len().min(range.end * 8)], out);
                    Ok(())
                });
            }
            let mut pending = Vec::new();
            self.for_each_piece(&mut |_, piece| {
                pending.extend_from_slice(piece);
                bits::pack(isa, pending.drain(..pending.len() / 8 * 8).as_slice(), out);
                Ok(())
            })?;
            bits::pack(isa, &pending, out);
            Ok(())
        })
    }
}

/// The array of `data_type`, which holds rows of `shape`, over `values`.
fn nest(
    data_type: &DataType,
    shape: &[usize],
    values: DeviceBuffer,
    options: &Options,
) -> Result<Node> {
    fn even<T: Element, const N: usize>(
        rows: usize,
        offset: impl Fn(usize) -> [u8; N],
    ) -> Result<Tensor> {
        let block =
            scope::allocate(&Request::new(&[rows + 1], T::DTYPE, Device::Cpu)?, None, None)?;
        let buffer = block.fill(|out| {
            out.extend((0..rows + 1).map(offset));
            Ok(())
        });
        Tensor::row_major(buffer?, T::DTYPE, &[rows + 1])
    }
    let rows = shape[0];
    let (child, size, offsets) = match data_type {
        DataType::FixedSizeList(child, size) => (child, *size as usize, None),
        DataType::List(child) => (
            child,
            shape[1],
            Some(even::<i32, 4>(rows, |row| ((row * shape[1]) as i32).to_ne_bytes())?),
        ),
        DataType::LargeList(child) => (
            child,
            shape[1],
            Some(even::<i64, 8>(rows, |row| ((row * shape[1]) as i64).to_ne_bytes())?),
        ),
        _ => return Ok(Node::new(rows, [values.into()], Vec::new())),
    };
    let offsets =
        offsets.map(|offsets| offsets.to_device_with(values.device(), options)).transpose()?;
    let inner = [&[rows * size], &shape[2..]].concat();
    let child = nest(child.data_type(), &inner, values, options)?;
    Ok(Node::new(rows, offsets.map(|offsets| offsets.into_span().into()), vec![child]))
}
