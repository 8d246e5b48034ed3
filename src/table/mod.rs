//! Several columns as a matrix, and back.
#![forbid(unsafe_code)]

pub(crate) mod batch;
mod columns;
pub(crate) mod matrix;
mod pandas;
pub(crate) mod path;
mod promote;

use std::fmt;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{RecordBatch, StructArray};
use arrow_schema::{DataType, FieldRef, Fields};
use smallvec::SmallVec;

use self::batch::Batch;
use self::matrix::Matrix;
pub use self::matrix::Order;
use self::path::Path;
use self::promote::common_dtype;
use crate::array::names::NameIndex;
use crate::array::types::stands_for;
use crate::array::{DeviceArray, Node};
use crate::column::{
    Column, ColumnBuilder, RowShapes, Selection, check_fields, ops, record_fields,
};
use crate::device::Device;
use crate::error::{Error, Origin, Result};
use crate::tensor::{Options, Tensor};

/// Columns of equal length, in any number of batches. Making one copies no values.
///
/// ```
/// use arrow_device::arrow_array::RecordBatch;
/// use arrow_device::{Options, Order, Table, Tensor};
///
/// let batch = RecordBatch::try_from_iter([
///     ("age", Tensor::from(vec![30_u8, 40]).into_arrow("age")?.1),
///     ("score", Tensor::from(vec![0.5_f32, 0.25]).into_arrow("score")?.1),
/// ])?;
/// let matrix = Table::from(batch).to_matrix(Order::RowMajor, &Options::new())?;
/// assert_eq!(matrix.as_slice::<f32>()?, [30.0, 0.5, 40.0, 0.25]);
/// # Ok::<(), arrow_device::Error>(())
/// ```
#[derive(Clone)]
pub struct Table {
    /// The first batch's columns.
    schema: Fields,
    /// The columns that the schema's `pandas` metadata calls the index, until columns are chosen.
    index: Option<Arc<[String]>>,
    /// The chosen columns, and where they are in the schema unless they are all of it.
    fields: Fields,
    paths: Option<Vec<Path>>,
    names: NameIndex,
    batches: Arc<[Batch]>,
    rows: usize,
}

impl Table {
    /// The batches one after the other.
    ///
    /// They need the same columns, in any order. Each may store a column differently, as long as
    /// its [`RowType`](crate::RowType) agrees. Different element types are read only under a stated
    /// [`Options::dtype`].
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{Int32Array, RecordBatch};
    /// use arrow_device::Table;
    ///
    /// let batch = |ids| RecordBatch::try_from_iter([("id", Arc::new(Int32Array::from(ids)) as _)]);
    /// assert_eq!(Table::from_batches(&[batch(vec![1, 2])?, batch(vec![3])?])?.num_rows(), 3);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no batch, or their columns' names or row types disagree.
    pub fn from_batches(batches: &[RecordBatch]) -> Result<Self> {
        let first = batches.first().ok_or_else(|| {
            Error::invalid("there are no batches to tell the columns' types; pass an empty one")
        })?;
        Self::new(
            first.schema_ref().fields().clone(),
            batches.iter().map(|batch| Ok(batch.clone().into())),
        )
        .map(|table| table.with_pandas(first.schema_ref().metadata().get("pandas")))
    }

    /// Record batches or struct arrays on any device, by the rules of [`from_batches`](Self::from_batches).
    /// The matrix is then made on their device.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Device, Options, Order, Table, Tensor};
    ///
    /// let device = Device::Cpu; // or Device::Cuda(0)
    /// let matrix = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?.to_device(device)?;
    /// let batch = matrix.into_device_batch(["a", "b"], &ArrowOptions::new())?;
    /// let swapped = Table::from_device_arrays(&[batch])?.select(["b", "a"])?;
    /// let matrix = swapped.to_matrix(Order::RowMajor, &Options::new())?;
    /// assert_eq!(matrix.to_device(Device::Cpu)?.to_vec::<i32>()?, [2, 1, 4, 3]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// If there is no array, one is not a struct, or their columns differ.
    pub fn from_device_arrays(arrays: &[DeviceArray]) -> Result<Self> {
        let first = arrays.first().ok_or_else(|| {
            Error::invalid("there are no batches to tell the columns' types; pass an empty one")
        })?;
        Self::of_arrays(first.field(), arrays.to_vec())
    }

    /// Any number of arrays of the `field`. Structs that are tensors stay one column.
    pub(crate) fn of_arrays(field: &FieldRef, arrays: Vec<DeviceArray>) -> Result<Self> {
        if matches!(field.data_type(), DataType::Struct(_)) && record_fields(field).is_none() {
            return Self::new(
                vec![field.clone()].into(),
                arrays.into_iter().map(|it| Ok(Batch::of_column(it))),
            );
        }
        let table = Self::new(
            batch::columns(field)?.clone(),
            arrays.into_iter().map(Batch::from_device_array),
        )?;
        Ok(table.with_pandas(field.metadata().get("pandas")))
    }

    /// The fields of a column of structs. A null struct is a null in each. Structs that are tensors, as
    /// Spark's vectors are, stay one column.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::Array;
    /// use arrow_device::arrow_array::{ArrayRef, Int32Array, StructArray};
    /// use arrow_device::arrow_schema::Field;
    /// use arrow_device::{Column, Table};
    ///
    /// let floors: ArrayRef = Arc::new(Int32Array::from(vec![2, 5]));
    /// let homes = StructArray::try_from(vec![("floor", floors)])?;
    /// let column = Column::new(Field::new("home", homes.data_type().clone(), true), [Arc::new(homes) as _]);
    /// assert_eq!(Table::from_structs(&column)?.fields()[0].name(), "floor");
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnsupportedType`] unless the column holds structs, or chunks whose fields disagree.
    pub fn from_structs(column: &Column) -> Result<Self> {
        let field = column.field();
        let DataType::Struct(fields) = field.data_type() else {
            return Err(Error::unsupported(
                field,
                "only structs have columns; `to_tensor` serves it",
            ));
        };
        if !column.device_arrays.is_empty() {
            return Self::from_device_arrays(&column.device_arrays);
        }
        if record_fields(field).is_none() {
            return Self::new(
                vec![field.clone()].into(),
                column.arrays().map(|it| Ok(Batch::of_column(it?))),
            );
        }
        let batches = column.chunks().iter().map(|chunk| match chunk.as_struct_opt() {
            Some(array) if stands_for(field.data_type(), chunk.data_type()) => {
                Ok(Batch::with_fields(array.clone(), fields.clone()))
            }
            Some(array) => Ok(array.clone().into()),
            None => Err(Error::invalid(format!(
                "a chunk of a column of structs is {}; give them one type",
                chunk.data_type()
            ))),
        });
        Self::new(fields.clone(), batches)
    }

    pub(crate) fn new(
        fields: Fields,
        batches: impl IntoIterator<Item = Result<Batch>>,
    ) -> Result<Self> {
        let (batches, mut rows) = (batches.into_iter().collect::<Result<Arc<[_]>>>()?, 0_usize);
        for (number, batch) in batches.iter().enumerate() {
            rows = rows.checked_add(batch.len()).ok_or(Error::Overflow)?;
            if !std::ptr::eq(&fields[..], &batch.fields()[..]) {
                batch.check_names(&fields, Origin::Batch(number))?;
                for (usual, field) in fields.iter().enumerate() {
                    let later = &batch.fields()[batch.position(field.name(), usual)?];
                    check_fields(field, later, Origin::Batch(number))?;
                }
            }
        }
        let (schema, names) = (fields.clone(), NameIndex::default());
        Ok(Self { schema, index: None, fields, paths: None, names, batches, rows })
    }

    /// This table under a schema whose `pandas` metadata is this.
    pub(crate) fn with_pandas(self, json: Option<&String>) -> Self {
        Self { index: json.map(|json| pandas::index_columns(json)), ..self }
    }

    /// Only these columns, in this order. Unless a column is really called so, `"a.b"` names a field
    /// of a struct, at any depth.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, Options, Order, Table, Tensor};
    ///
    /// let batch = Tensor::from_vec(vec![1, 2, 3], &[1, 3])?.into_record_batch(["a", "b", "c"], &ArrowOptions::new())?;
    /// let matrix = Table::from(batch).select(["c", "a"])?.to_matrix(Order::RowMajor, &Options::new())?;
    /// assert_eq!(matrix.as_slice::<i32>()?, [3, 1]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::UnknownColumn`], or a name that several columns have.
    pub fn select(&self, names: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self> {
        let find = |name: &str| {
            let path = Path::find(&self.fields, &self.names, name)?;
            let outer = self.path(path.column);
            Ok(path.after(&outer))
        };
        let paths =
            names.into_iter().map(|name| find(name.as_ref())).collect::<Result<Vec<_>>>()?;
        Ok(Self {
            schema: self.schema.clone(),
            index: None,
            fields: paths.iter().map(|path| path.field.clone()).collect(),
            paths: Some(paths),
            names: NameIndex::default(),
            batches: Arc::clone(&self.batches),
            rows: self.rows,
        })
    }

    /// The columns' names and types.
    pub fn fields(&self) -> &Fields {
        &self.fields
    }

    /// The number of rows.
    pub fn num_rows(&self) -> usize {
        self.rows
    }

    /// A new matrix with one row for each of the table's, cast and filled in the same pass.
    ///
    /// A column of lists or tensors takes as many places as each has elements, and a struct those of
    /// its fields. An index that pandas has stored is left out, unless it is [chosen](Self::select).
    ///
    /// Without [`Options::dtype`], the type is the narrowest that holds every column's type exactly, so
    /// `i32` beside `f32` gives `f64`, and `i64` beside a float or a `u64` is an error.
    ///
    /// ```
    /// use std::sync::Arc;
    /// use arrow_device::arrow_array::{ArrayRef, Int64Array, Float32Array, RecordBatch};
    /// use arrow_device::{DType, Options, Order, Table};
    ///
    /// let batch = RecordBatch::try_from_iter([
    ///     ("age", Arc::new(Int64Array::from(vec![Some(30), None])) as ArrayRef),
    ///     ("score", Arc::new(Float32Array::from(vec![0.5, 0.25]))),
    /// ])?;
    /// let options = Options::new().dtype(DType::F32).fill(-1);
    /// let features = Table::from(batch).to_matrix(Order::RowMajor, &options)?;
    /// assert_eq!(features.as_slice::<f32>()?, [30.0, 0.5, -1.0, 0.25]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// [`Error::NoCommonDType`] as above, and those of [`Column::to_tensor`] for the leftmost
    /// column that has one. A `row_shape`, `stored` and `CopyPolicy::Never` are refused.
    pub fn to_matrix(&self, order: Order, options: &Options) -> Result<Tensor> {
        options.check_for_matrix()?;
        let by_columns = order == Order::ColumnMajor;
        match self.small_matrix(by_columns, options) {
            Some(transposed) if by_columns => transposed?.permute(&[1, 0]),
            Some(matrix) => matrix,
            None => self.matrix(options)?.to_tensor(Selection::Range(0..self.rows), order, options),
        }
    }

    /// The short route for a small matrix, if every column is an outermost one and on the CPU.
    fn small_matrix(&self, by_columns: bool, options: &Options) -> Option<Result<Tensor>> {
        let mut positions = Vec::with_capacity(self.fields.len());
        for column in self.features() {
            positions.push(self.paths.as_ref().map_or(Some(column), |it| it[column].outermost())?);
        }
        let batches = self.batches.iter().map(|it| it.plain_columns(&self.schema, &positions));
        let batches = batches.collect::<Option<SmallVec<[_; 1]>>>()?;
        let common =
            |dtypes: &mut dyn Iterator<Item = _>| common_dtype(dtypes.map(|it| ("", it))).ok();
        ops::small_matrix(&batches, (&self.schema, &positions), common, by_columns, options)
    }

    /// Like [`to_matrix`](Self::to_matrix), into a tensor of the right shape, in its type, with its
    /// strides and on its device.
    ///
    /// ```
    /// use arrow_device::{ArrowOptions, DType, Device, Options, Table, Tensor};
    ///
    /// let batch = Tensor::from_vec(vec![1, 2, 3, 4], &[2, 2])?.into_record_batch(["a", "b"], &ArrowOptions::new())?;
    /// let mut input = Tensor::zeros(&[2, 2], DType::F32, Device::Cpu)?; // kept from request to request
    /// Table::from(batch).write_matrix(&mut input, &Options::new())?;
    /// assert_eq!(input.as_slice::<f32>()?, [1.0, 2.0, 3.0, 4.0]);
    /// # Ok::<(), arrow_device::Error>(())
    /// ```
    ///
    /// # Errors
    /// - [`Error::WrongShape`], or [`Error::WrongDType`] if the options state another.
    /// - [`Error::Shared`], [`Error::NotExclusive`] or [`Error::Overlap`] if `out` cannot be
    ///   written.
    /// - Those of `to_matrix`. After one that names a row, some of `out` has been written.
    pub fn write_matrix(&self, out: &mut Tensor, options: &Options) -> Result<()> {
        if let Device::Cuda(_) = out.device() {
            out.buffer.check_writable_on_gpu()?;
            return self.matrix_for(out, options)?.job(self.rows).run_into_gpu(out, options);
        }
        out.buffer.check_host()?;
        out.buffer.check_writable()?;
        self.matrix_for(out, options)?.job(self.rows).run_into(&mut out.grid_mut()?, options)
    }

    /// The columns in the type of `out`, if that has their shape and shares no memory with them.
    pub(crate) fn matrix_for(&self, out: &Tensor, options: &Options) -> Result<Matrix> {
        out.check_dtype(options.dtype.unwrap_or(out.dtype))?;
        let matrix = self.matrix(&options.clone().dtype(out.dtype))?;
        matrix.check_output(self.rows, out).map(|()| matrix)
    }

    fn matrix(&self, options: &Options) -> Result<Matrix> {
        options.check_for_matrix()?;
        let mut paths = Vec::with_capacity(self.fields.len());
        for column in self.features() {
            self.path(column).spread(&mut paths)?;
        }
        let mut columns = Vec::with_capacity(paths.len());
        for path in &paths {
            let mut column =
                ColumnBuilder::on_any_device(&path.field, RowShapes::Uniform, options)?;
            column.reserve(self.batches.len());
            for batch in 0..self.batches.len() {
                let (array, parents) = self.follow(batch, path)?;
                column.push(array, &parents, Origin::Batch(batch), options)?;
            }
            columns.push(column);
        }
        Matrix::new(columns, options)
    }

    /// The columns of a matrix: all but a stored index, unless that is all there is.
    fn features(&self) -> impl Iterator<Item = usize> {
        let index = self.index.as_deref().unwrap_or_default();
        let index =
            if self.fields.iter().all(|field| index.contains(field.name())) { &[] } else { index };
        (0..self.fields.len())
            .filter(move |&it| index.is_empty() || !index.contains(self.fields[it].name()))
    }

    #[inline]
    fn path(&self, index: usize) -> Path {
        self.paths
            .as_ref()
            .map_or_else(|| Path::new(&self.schema, index), |paths| paths[index].clone())
    }

    #[inline]
    fn follow(&self, batch: usize, path: &Path) -> Result<(DeviceArray, Vec<Node>)> {
        let name = self.schema[path.column].name();
        let origin = Origin::Batch(batch);
        path.follow(self.batches[batch].column(name, path.column, origin)?, origin)
    }

    /// One batch's part of the column at `index`, and the structs around it that may have nulls.
    pub(crate) fn column(&self, batch: usize, index: usize) -> Result<(DeviceArray, Vec<Node>)> {
        self.follow(batch, &self.path(index))
    }

    /// The number of rows in each batch.
    pub(crate) fn batch_lengths(&self) -> impl Iterator<Item = usize> {
        self.batches.iter().map(Batch::len)
    }

    pub(crate) fn check_host(&self) -> Result<()> {
        let away =
            self.batches.iter().map(Batch::device).find(|device| !device.is_host_accessible());
        away.map_or(Ok(()), |device| Err(Error::NotOnHost { device }))
    }
}

impl From<RecordBatch> for Table {
    fn from(batch: RecordBatch) -> Self {
        let schema = batch.schema();
        Self::from(StructArray::from(batch)).with_pandas(schema.metadata().get("pandas"))
    }
}

/// A null struct is a null in each column.
impl From<StructArray> for Table {
    fn from(array: StructArray) -> Self {
        Self::new(array.fields().clone(), [Ok(array.into())]).expect("an array has its own fields")
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names: Vec<_> = self.fields.iter().map(|field| field.name()).collect();
        f.debug_struct("Table")
            .field("columns", &names)
            .field("rows", &self.rows)
            .field("batches", &self.batches.len())
            .finish()
    }
}
