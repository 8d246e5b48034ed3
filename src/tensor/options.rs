//! How a result is to be made.

use std::sync::Arc;

use crate::cuda::Stream;
use crate::device::Device;
use crate::dtype::{DType, Scalar};
use crate::error::{CopyReason, Error, Result};
use crate::kernel::cast::{self, ElementBytes};
use crate::memory::{Allocator, AnyBackend, Backend};

/// Whether a call may copy.
///
/// ```
/// use arrow_device::{CopyPolicy, Options, Tensor};
///
/// let tensor = Tensor::from(vec![1, 2]);
/// let with = |policy| tensor.contiguous_with(&Options::new().copy(policy));
/// assert_eq!(with(CopyPolicy::Never)?.host_ptr(), tensor.host_ptr());
/// assert_ne!(with(CopyPolicy::Always)?.host_ptr(), tensor.host_ptr());
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum CopyPolicy {
    /// A view where the layout allows one, else one copy.
    #[default]
    IfNeeded,
    /// A view, or [`Error::CopyRequired`](crate::Error::CopyRequired) with the reason.
    Never,
    /// A copy that shares nothing with the input.
    Always,
}

impl CopyPolicy {
    /// Whether to copy, given what stands in the way of a view.
    pub(crate) fn decide(self, obstacle: Option<CopyReason>) -> Result<bool> {
        match (self, obstacle) {
            (Self::Never, Some(reason)) => Err(reason.into()),
            _ => Ok(self == Self::Always || obstacle.is_some()),
        }
    }
}

/// Options for the calls that make a tensor.
///
/// ```
/// use std::sync::Arc;
/// use arrow_device::arrow_array::{ArrayRef, Int64Array};
/// use arrow_device::arrow_schema::{DataType, Field};
/// use arrow_device::{Column, DType, Options};
///
/// let ages: ArrayRef = Arc::new(Int64Array::from(vec![Some(30), None]));
/// let column = Column::new(Field::new("age", DataType::Int64, true), [ages]);
/// let options = Options::new().dtype(DType::F32).fill(-1);
/// assert_eq!(column.to_tensor(&options)?.as_slice::<f32>()?, [30.0, -1.0]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Options {
    pub(crate) dtype: Option<DType>,
    pub(crate) fill: Option<Scalar>,
    /// Whether the fill is only the nearest float to the caller's number, so that no integer may take it.
    pub(crate) fill_is_rounded: bool,
    pub(crate) row_shape: Option<Arc<[Option<usize>]>>,
    pub(crate) stored: Option<DType>,
    pub(crate) copy: CopyPolicy,
    pub(crate) allocator: Option<Arc<dyn Allocator>>,
    pub(crate) stream: Option<Arc<Stream>>,
    pub(crate) backend: Option<Arc<AnyBackend>>,
}

impl Options {
    /// The input's own type, nulls refused, and a copy only if needed.
    pub fn new() -> Self {
        Self::default()
    }

    /// Casts to this type.
    ///
    /// Rounding into a float is allowed. Changing an integer's value, turning NaN or a fraction
    /// into an integer, or a finite number into infinity, is an error that names the row.
    ///
    /// ```
    /// use arrow_device::{DType, Options, Tensor};
    ///
    /// let to_int = Options::new().dtype(DType::I32);
    /// assert_eq!(Tensor::from(vec![2.0]).contiguous_with(&to_int)?.as_slice::<i32>()?, [2]);
    /// assert!(Tensor::from(vec![2.5]).contiguous_with(&to_int).is_err());
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn dtype(self, dtype: DType) -> Self {
        Self { dtype: Some(dtype), ..self }
    }

    /// Replaces nulls with this value, which has to fit the result's type.
    pub fn fill(self, fill: impl Into<Scalar>) -> Self {
        Self { fill: Some(fill.into()), fill_is_rounded: false, ..self }
    }

    /// States the shape of a column's rows, which is otherwise the field's or the first rows'.
    ///
    /// It has to agree with what the field declares, and a flat list is read in this shape. The
    /// lengths are `usize`s, or `Option<usize>`s in which `None` leaves an axis free.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Column, ColumnKind, Options, Tensor};
    ///
    /// let flat = Tensor::from_vec(vec![0_u8; 128], &[2, 64])?;
    /// let (field, lists) = flat.into_arrow_with("pixels", &ArrowOptions::new().kind(ColumnKind::List))?;
    /// let column = Column::new(field, [lists]);
    /// assert_eq!(column.to_tensor(&Options::new().row_shape(&[8, 8]))?.shape(), [2, 8, 8]);
    /// assert_eq!(column.to_tensor(&Options::new().row_shape(&[None, Some(4)]))?.shape(), [2, 16, 4]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn row_shape<L: Copy + Into<Option<usize>>>(self, shape: &[L]) -> Self {
        Self { row_shape: Some(shape.iter().map(|&length| length.into()).collect()), ..self }
    }

    /// States what the bytes of a binary column are, which is never guessed. Each row is then a list of
    /// such numbers in the machine's byte order, and [`dtype`](Self::dtype) still casts them.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{ArrayRef, BinaryArray};
    /// use arrow_device::arrow_schema::{DataType, Field};
    /// use arrow_device::{Column, DType, Options, bytemuck};
    ///
    /// let blobs: ArrayRef = Arc::new(BinaryArray::from_vec(vec![bytemuck::bytes_of(&[0.5_f32, 2.0])]));
    /// let column = Column::new(Field::new("vector", DataType::Binary, false), [blobs]);
    /// assert_eq!(column.to_tensor(&Options::new().stored(DType::F32))?.as_slice::<f32>()?, [0.5, 2.0]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn stored(self, dtype: DType) -> Self {
        Self { stored: Some(dtype), ..self }
    }

    /// The fill as one element of a `column` that is read as `dtype`.
    pub(crate) fn encoded_fill(&self, column: &str, dtype: DType) -> Result<Option<ElementBytes>> {
        // A fill that lost digits on its way into a float would be another integer.
        let is_changed =
            self.fill_is_rounded && !dtype.is_float() && dtype.complex_part().is_none();
        let misfit = |fill| Error::Fill { column: column.into(), fill, dtype };
        self.fill
            .map(|fill| {
                cast::encode(fill, dtype).filter(|_| !is_changed).ok_or_else(|| misfit(fill))
            })
            .transpose()
    }

    /// Refuses the options that describe one column.
    pub(crate) fn check_for_matrix(&self) -> Result<()> {
        if self.row_shape.is_some() || self.stored.is_some() {
            return Err(Error::invalid(
                "a `shape` or `stored` describes one column, and a matrix has many; convert that column by itself",
            ));
        }
        Ok(())
    }

    /// Forbids or forces a copy.
    pub fn copy(self, copy: CopyPolicy) -> Self {
        Self { copy, ..self }
    }

    /// Takes the memory of a copy from this allocator.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::{DType, Options, Pool, Tensor};
    ///
    /// let pool = Arc::new(Pool::new(1 << 20));
    /// let options = Options::new().dtype(DType::F32).allocator(pool.clone());
    /// for _ in 0..3 {
    ///     Tensor::from(vec![0_u8; 1000]).contiguous_with(&options)?;
    /// }
    /// assert_eq!(pool.stats().hits, 2);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    pub fn allocator(self, allocator: Arc<dyn Allocator>) -> Self {
        Self { allocator: Some(allocator), ..self }
    }

    /// Copies to `backend`'s device with it. What is there already remembers its own.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::{Backend, Error, Options, Tensor};
    ///
    /// fn upload(tensor: &Tensor, gpu: Arc<impl Backend>) -> Result<Tensor, Error> {
    ///     tensor.to_device_with(gpu.device(), &Options::new().backend(gpu))
    /// }
    /// ```
    pub fn backend<B: Backend>(self, backend: Arc<B>) -> Self {
        Self { backend: Some(AnyBackend::new(backend)), ..self }
    }

    /// The backend, if it serves `device`.
    pub(crate) fn backend_for(&self, device: Device) -> Option<&Arc<AnyBackend>> {
        self.backend.as_ref().filter(|backend| backend.device() == device)
    }

    pub(crate) fn check_backend(&self) -> Result<()> {
        self.backend.as_deref().map_or(Ok(()), AnyBackend::check)
    }

    /// These options for a result on `device`. Unless they have a backend for that, it is the `source`'s.
    pub(crate) fn inheriting(&self, source: Option<Arc<AnyBackend>>, device: Device) -> Self {
        Self { backend: self.backend_for(device).cloned().or(source), ..self.clone() }
    }

    /// The options for collecting a column whose values are not read, and so may differ in type.
    pub(crate) fn for_validity(&self) -> Self {
        self.clone().dtype(DType::Bool)
    }

    /// The options for a copy that is only a step on the way: nothing but the stream and the backend.
    pub(crate) fn for_step(&self) -> Self {
        Self { stream: self.stream.clone(), backend: self.backend.clone(), ..Self::new() }
    }

    /// The options for the upload of a result that the host has made for another device.
    pub(crate) fn for_upload(&self) -> Self {
        Self { allocator: self.allocator.clone(), ..self.for_step() }
    }
}
