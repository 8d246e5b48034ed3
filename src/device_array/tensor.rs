//! A column on a device as a tensor there, and the reverse.

use arrow_schema::{DataType, Field};

use super::DeviceArray;
use super::node::Node;
use crate::column::ArrowOptions;
use crate::column::chunk::Chunk;
use crate::column::export::list_level;
use crate::column::plan::{Plan, tensor_fields};
use crate::column::reader::Reader;
use crate::device::Device;
use crate::dtype::DType;
use crate::error::{CopyReason, Rejected, Result, or_reject};
use crate::memory::DeviceBuffer;
use crate::tensor::{CopyPolicy, Options, Tensor};

impl DeviceArray {
    /// The column as a tensor on its device, by the rules of [`Column::to_tensor`](crate::Column::to_tensor).
    ///
    /// On a GPU, numbers, fixed-size lists and fixed-shape tensors without nulls are a view and call
    /// no driver. Other lists' offsets and any validity are fetched to be checked, and the values
    /// are still a view. What needs a copy goes by way of the host.
    pub fn to_tensor(&self, options: &Options) -> Result<Tensor> {
        let plan = Plan::new(&self.field)?;
        if let Some((values, dtype)) = self.dense_values(&plan, options) {
            let reader = Reader::from_chunks(&self.field, plan, Vec::new())?.measured()?;
            return reader.finish(values, dtype, &[self.len()], 0);
        }
        if self.device.is_host_accessible() {
            self.check_alignment(options.copy)?;
            let chunk = Chunk::new(&self.to_data()?, plan.levels.len());
            let reader = Reader::from_chunks(&self.field, plan, vec![chunk])?.measured()?;
            return reader.to_tensor(&reader.conversion(options)?, 0..self.len(), options);
        }
        let view = self.device_view(plan, options)?;
        if let (false, Ok(tensor)) = (options.copy.decide(view.as_ref().err().copied())?, view) {
            return Ok(tensor);
        }
        let step = options.for_step();
        let on_host = self.to_device_with(Device::Cpu, &step)?.to_tensor(&Options {
            dtype: options.dtype,
            fill: options.fill,
            ..step
        })?;
        on_host.to_device_with(self.device, options)
    }

    /// [`to_arrow`](Self::to_arrow) copies misaligned buffers, which `copy` may forbid.
    pub(crate) fn check_alignment(&self, copy: CopyPolicy) -> Result<()> {
        if copy == CopyPolicy::Never && !self.node.is_aligned(self.field.data_type()) {
            return Err(CopyReason::Misaligned.into());
        }
        Ok(())
    }

    /// The values of numbers in fixed-size lists, if they are the result as they lie. Most columns
    /// are that, and the general way costs as much again as their import.
    fn dense_values(&self, plan: &Plan, options: &Options) -> Option<(DeviceBuffer, DType)> {
        let dtype = options.dtype.unwrap_or(plan.encoding.dtype());
        let is_plain = plan.obstacle(dtype).is_none() && dtype != DType::Bool;
        if !is_plain || options.fill.is_some() || options.copy == CopyPolicy::Always {
            return None;
        }
        let (mut node, mut data_type) = (&self.node, self.field.data_type());
        let (mut start, mut len) = (node.offset, node.len);
        while let (DataType::FixedSizeList(item, size), Some(0)) = (data_type, node.null_count) {
            (node, data_type) = (&node.children[0], item.data_type());
            (start, len) = (start * *size as usize + node.offset, len * *size as usize);
        }
        if node.null_count != Some(0) || !node.children.is_empty() || len == 0 {
            return None;
        }
        let values =
            node.buffers[0].slice(start * dtype.size()..(start + len) * dtype.size()).ok()?;
        values.ptr().addr().is_multiple_of(dtype.align()).then_some((values, dtype))
    }

    fn device_view(&self, plan: Plan, options: &Options) -> Result<Result<Tensor, CopyReason>> {
        let dtype = options.dtype.unwrap_or(plan.encoding.dtype());
        if let Some(reason) = plan.obstacle(dtype) {
            return Ok(Err(reason));
        }
        // Everything but the values comes to the host, where the usual checks find the rows.
        let mut skeleton = self.node.clone();
        let (values, data_type) = skeleton.take_values(self.field.data_type());
        skeleton.move_to(self.device, Device::Cpu, &options.for_step())?;
        let chunk = Chunk::new(&skeleton.to_unchecked_data(&data_type)?, plan.levels.len());
        let reader = Reader::from_chunks(&self.field, plan, vec![chunk])?.measured()?;

        let filled = reader.conversion(options)?.fill().is_some();
        let (slots, offset) = match reader.chunks.first() {
            Some(chunk) => {
                (reader.explain(reader.locate(chunk, 0, 0..chunk.len, filled))?, chunk.leaf.offset)
            }
            None => (Ok(0..0), 0),
        };
        let Ok(slots) = slots else { return Ok(Err(slots.unwrap_err())) };
        let bytes = values
            .slice((offset + slots.start) * dtype.size()..(offset + slots.end) * dtype.size())?;
        let tensor = reader.finish(bytes, dtype, &[self.len()], 0)?;
        Ok(if tensor.is_aligned() { Ok(tensor) } else { Err(CopyReason::Misaligned) })
    }
}

impl Node {
    /// Takes out the innermost values, and drops bitmaps without nulls. What is left is valid for
    /// the returned type, whose values have no size.
    fn take_values(&mut self, data_type: &DataType) -> (DeviceBuffer, DataType) {
        self.validity.take_if(|_| self.null_count == Some(0));
        let (mut rest, mut fields) = (data_type.clone(), Vec::new());
        let (place, child) = match &mut rest {
            DataType::List(child)
            | DataType::LargeList(child)
            | DataType::ListView(child)
            | DataType::LargeListView(child)
            | DataType::FixedSizeList(child, _) => (0, child),
            DataType::Struct(both) => {
                let (place, _) = tensor_fields(both).expect("the plan found both fields");
                fields = both.to_vec();
                (place, &mut fields[place])
            }
            _ => {
                let empty = self.buffers[0].clone().narrow(0, 0);
                return (
                    std::mem::replace(&mut self.buffers[0], empty),
                    DataType::FixedSizeBinary(0),
                );
            }
        };
        let (values, child_type) = self.children[place].take_values(child.data_type());
        *child = Field::new(child.name(), child_type, true).into();
        (values, if fields.is_empty() { rest } else { DataType::Struct(fields.into()) })
    }

    /// The array of `data_type`, which [`Tensor::column_field`] made for `shape`, over `values`.
    fn nest(
        data_type: &DataType,
        shape: &[usize],
        values: DeviceBuffer,
        options: &Options,
    ) -> Result<Self> {
        let Some((child, child_shape, offsets)) = list_level(data_type, shape)? else {
            return Ok(Self::new(shape[0], vec![values], Vec::new()));
        };
        let offsets = offsets
            .map(|offsets| offsets.to_device_with(values.device(), options).map(Tensor::into_span));
        Ok(Self::new(
            shape[0],
            offsets.into_iter().collect::<Result<_>>()?,
            vec![Self::nest(child.data_type(), &child_shape, values, options)?],
        ))
    }
}

impl Tensor {
    /// The tensor as a column on its own device, by the rules of
    /// [`into_arrow_with`](Self::into_arrow_with). On a GPU, `bool` is packed by way of the host.
    pub fn into_device_array(
        self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<DeviceArray, Rejected<Self>> {
        Ok(or_reject!(self.to_device_array(name, options), self))
    }

    pub(crate) fn to_device_array(
        &self,
        name: &str,
        options: &ArrowOptions,
    ) -> Result<DeviceArray> {
        let (field, physical): (Field, _) = self.column_field(name, options)?;
        let step = options.tensor.for_step();
        let values = if self.dtype == DType::Bool
            && !options.bool8
            && !self.device().is_host_accessible()
        {
            options.tensor.copy.decide((!self.is_empty()).then_some(CopyReason::Booleans))?;
            let bits =
                physical.to_device_with(Device::Cpu, &step)?.stored_values(&ArrowOptions::new())?;
            let bits = Self::row_major(bits.clone(), DType::U8, &[bits.len()])?;
            bits.to_device_with(self.device(), &options.tensor.clone().copy(CopyPolicy::IfNeeded))?
                .into_span()
        } else {
            physical.stored_values(options)?
        };
        let device = values.device();
        let node = Node::nest(field.data_type(), physical.shape(), values, &step)?;
        Ok(DeviceArray { field: field.into(), device, node })
    }
}
