//! Tensors as the columns of a record batch.

use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{Field, Schema};

use crate::array::DeviceArray;
use crate::column::ArrowOptions;
use crate::error::{Error, Rejected, Result, or_reject};
use crate::tensor::group::{Group, TensorId};
use crate::tensor::{CopyPolicy, Tensor};

impl Group {
    /// Ends the group, and gives these contiguous tensors as named columns, without a copy.
    /// `bool` becomes `arrow.bool8`.
    ///
    /// ```
    /// use arrow_device::group::Group;
    /// use arrow_device::{DType, DeviceBuffer, Layout};
    ///
    /// let mut group = Group::new();
    /// let memory = group.insert(DeviceBuffer::from_vec(vec![0_u32; 6]));
    /// let ids = group.describe(memory, DType::U32, Layout::row_major(&[3])?)?;
    /// let scores = group.describe(memory, DType::F32, Layout::strided(&[3], &[1], 3)?)?;
    /// let batch = group.into_record_batch(&[("id", ids), ("score", scores)])?;
    /// assert_eq!((batch.num_rows(), batch.num_columns()), (3, 2));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If a tensor is not contiguous or is in mapped memory, their numbers of rows differ, or a
    /// handle is foreign or stale.
    pub fn into_record_batch(
        self,
        columns: &[(&str, TensorId)],
    ) -> Result<RecordBatch, Rejected<Self>> {
        let options = ArrowOptions::new().copy(CopyPolicy::Never).bool8(true);
        let columns: Result<Vec<_>> =
            columns.iter().map(|&(name, id)| self.freeze(id)?.to_arrow(name, &options)).collect();
        Ok(or_reject!(columns.and_then(|columns| record_batch(columns, 0)), self))
    }
}

impl Tensor {
    /// A matrix's columns as a record batch, one for each name.
    ///
    /// They are views if each is contiguous, as in a column-major matrix. Otherwise all are copied
    /// into one allocation. `bool` is packed into bits column by column, unless `bool8` is set.
    ///
    /// ```
    /// use arrow_device::arrow_array::Float32Array;
    /// use arrow_device::{ArrowOptions, Tensor};
    ///
    /// let predictions = Tensor::from_vec(vec![0.25_f32, 0.75, 0.5, 0.5], &[2, 2])?;
    /// let batch = predictions.into_record_batch(["cat", "dog"], &ArrowOptions::new())?;
    /// assert_eq!(*batch["dog"], Float32Array::from(vec![0.75, 0.5]));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the tensor is not a matrix on the host with one column for each name, or the options
    /// forbid a copy that is needed.
    pub fn into_record_batch(
        mut self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        options: &ArrowOptions,
    ) -> Result<RecordBatch, Rejected<Self>> {
        let names: Vec<_> = names.into_iter().collect();
        or_reject!(options.check_handover(&mut self, names.len()), self);
        let batch = or_reject!(self.to_record_batch(&names, options), self);
        drop(self);
        Ok(options.handover.apply_to_batch(batch))
    }

    /// Like [`into_record_batch`](Self::into_record_batch), on the matrix's own device.
    /// [`Table::from_device_arrays`](crate::Table::from_device_arrays) is the reverse.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, DType, Device, Tensor};
    ///
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// let predictions = Tensor::zeros(&[10, 2], DType::F32, device)?;
    /// let batch = predictions.into_device_batch(["cat", "dog"], &ArrowOptions::new())?;
    /// assert_eq!((batch.column("dog")?.len(), batch.device()), (10, device));
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If the tensor is not a matrix with one column for each name, or the options forbid a copy that is
    /// needed.
    pub fn into_device_batch(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        options: &ArrowOptions,
    ) -> Result<DeviceArray, Rejected<Self>> {
        let names: Vec<_> = names.into_iter().collect();
        let batch = match self.device() {
            device if device.is_host_accessible() => self
                .to_record_batch(&names, options)
                .and_then(|batch| Ok(DeviceArray::from_record_batch(batch)?)),
            device => self
                .map_columns(&names, options, Self::to_device_array)
                .map(|it| DeviceArray::batch(it, self.shape()[0], device)),
        };
        Ok(or_reject!(batch, self))
    }

    fn to_record_batch(
        &self,
        names: &[impl AsRef<str>],
        options: &ArrowOptions,
    ) -> Result<RecordBatch> {
        self.buffer.check_host()?;
        record_batch(self.map_columns(names, options, Self::to_arrow)?, self.shape()[0])
    }

    /// Converts each column of a matrix, once all are contiguous.
    fn map_columns<T>(
        &self,
        names: &[impl AsRef<str>],
        options: &ArrowOptions,
        convert: impl Fn(&Self, &str, &ArrowOptions) -> Result<T>,
    ) -> Result<Vec<T>> {
        let [_, width] = self.layout.dims()?;
        if names.len() != width {
            return Err(Error::invalid(format!(
                "{} names were given for {width} columns; give one for each",
                names.len()
            )));
        }
        let mut columns = self.permute(&[1, 0])?;
        if options.tensor.copy == CopyPolicy::Always
            || (width > 0 && columns.select(0, 0)?.obstacle().is_some())
        {
            columns = columns.contiguous_with(&options.tensor)?;
        }
        let options = if options.tensor.copy == CopyPolicy::Always {
            &options.clone().copy(CopyPolicy::IfNeeded)
        } else {
            options
        };
        let column =
            |(index, name): (usize, &str)| convert(&columns.select(0, index)?, name, options);
        names.iter().map(AsRef::as_ref).enumerate().map(column).collect()
    }
}

/// `rows` counts only if there are no columns.
fn record_batch(columns: Vec<(Field, ArrayRef)>, rows: usize) -> Result<RecordBatch> {
    let rows = columns.first().map_or(rows, |(_, array)| array.len());
    if let Some((field, array)) = columns.iter().find(|(_, array)| array.len() != rows) {
        let reason = format!("it has {} rows and the first column has {rows}", array.len());
        return Err(Error::MalformedColumn { column: field.name().clone(), reason });
    }
    let (fields, arrays): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
    let options = RecordBatchOptions::new().with_row_count(Some(rows));
    Ok(RecordBatch::try_new_with_options(Arc::new(Schema::new(fields)), arrays, &options)?)
}
