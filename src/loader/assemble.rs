//! Making one batch's tensors from rows of a table.

use std::sync::Arc;

use arrow_schema::Fields;

use super::options::{Form, LoaderOptions, Output};
use crate::column::convert::Conversion;
use crate::column::gather::Selection;
use crate::column::reader::Reader;
use crate::column::{ArrowOptions, Column, ColumnKind, positions};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::layout::Axes;
use crate::memory::{Allocator, Pool, scope};
use crate::table::matrix::Matrix;
use crate::table::pad::Padder;
use crate::table::{Order, Table};
use crate::tensor::{Options, Tensor};

/// The outputs of one epoch, checked against its columns.
pub(super) struct Recipe {
    /// Each with the positions of its columns.
    outputs: Vec<(Output, Vec<usize>)>,
    /// One for each tensor of a batch.
    pub(super) names: Vec<String>,
    /// The lengths of each column's lists so far, which later rows have to have too.
    dims: Vec<Option<Axes<Option<usize>>>>,
}

impl Recipe {
    /// Reports whatever the types alone show to be unsuitable.
    pub(super) fn new(fields: &Fields, options: &LoaderOptions) -> Result<Self> {
        let mut outputs = options.outputs.clone();
        if outputs.is_empty() {
            outputs.extend(fields.iter().map(|field| Output::column(field.name())));
        }
        let (mut names, mut wanted) = (Vec::new(), Vec::new());
        for output in &outputs {
            names.push(output.name.clone());
            names.extend(
                matches!(output.form, Form::Padded(..)).then(|| format!("{}_mask", output.name)),
            );
            wanted.push(match &output.form {
                Form::Column(column) | Form::Padded(column, _) => std::slice::from_ref(column),
                Form::Matrix(columns) => columns,
            });
        }
        let mut found = positions(fields, wanted.iter().copied().flatten())?.into_iter();
        let found: Vec<Vec<usize>> =
            wanted.iter().map(|columns| found.by_ref().take(columns.len()).collect()).collect();
        let mut seen = std::collections::HashSet::new();
        if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
            return Err(Error::invalid(format!("two outputs are called {name:?}; rename one")));
        }
        let mut recipe = Self {
            outputs: outputs.into_iter().zip(found).collect(),
            names,
            dims: vec![None; fields.len()],
        };
        recipe.open(&Table::from_data(fields.clone(), [])?, false)?;
        Ok(recipe)
    }

    /// With `scattered`, the rows will be asked for in a random order.
    pub(super) fn open(&mut self, table: &Table, scattered: bool) -> Result<Vec<Maker>> {
        let mut regular = |index: usize| {
            let mut reader = table.reader(index)?;
            reader.plan.dims = self.dims[index].clone().unwrap_or(reader.plan.dims);
            let reader = reader.measured()?;
            reader.check_lengths()?;
            // A length of 0 may only mean that no list has been seen.
            self.dims[index] = Some(
                (reader.plan.dims.iter().zip(&reader.dims))
                    .map(|(known, &found)| known.or((found > 0).then_some(found)))
                    .collect(),
            );
            Ok(reader)
        };
        let maker = |(output, columns): &(Output, Vec<usize>)| {
            Ok(match output.form {
                Form::Column(_) => regular(columns[0]).and_then(|reader: Reader| {
                    Ok(Maker::Column(reader.conversion(&output.options)?, reader))
                })?,
                Form::Padded(_, padding) => Maker::Padded(Padder::new(
                    table.reader(columns[0])?.measured_ragged()?,
                    padding,
                    &output.options,
                )?),
                Form::Matrix(_) => Maker::Matrix(Matrix::new(
                    columns.iter().map(|&index| regular(index)).collect::<Result<_>>()?,
                    &output.options,
                )?),
            })
        };
        let makers = self.outputs.iter().map(maker);
        makers
            .map(|maker: Result<Maker>| if scattered { Ok(maker?.joined(table)) } else { maker })
            .collect()
    }
}

/// The largest matrix that is made whole to be shuffled.
const MOST_JOINED: usize = 1 << 30;

impl Maker {
    /// A scattered row of many columns costs a cache miss for each. Making the whole matrix first
    /// is many times cheaper, where there is room. If that fails, the batches report why in turn.
    fn joined(self, table: &Table) -> Self {
        let Self::Matrix(matrix) = &self else { return self };
        if matrix.columns() < 4 || matrix.row_bytes().saturating_mul(table.num_rows()) > MOST_JOINED
        {
            return self;
        }
        let join = || {
            let whole = matrix.to_tensor(
                &Selection::Range(0..table.num_rows()),
                Order::RowMajor,
                &Options::new(),
            )?;
            let (field, array) = whole
                .to_arrow("", &ArrowOptions::new().kind(ColumnKind::FixedSizeList).bool8(true))?;
            // The same chunks as the table's, so that its picks serve.
            let mut end = 0;
            let chunks = table.batch_lengths().map(|len| {
                end += len;
                array.slice(end - len, len)
            });
            let reader = Column::new(field, chunks).reader()?;
            Ok::<_, Error>(Self::Column(reader.conversion(&Options::new())?, reader))
        };
        scope::with_allocator(None, join).unwrap_or(self)
    }
}

/// One output, ready to be read from one table.
pub(super) enum Maker {
    Column(Conversion, Reader),
    Padded(Padder),
    Matrix(Matrix),
}

/// Where batches are made, and where they go.
pub(super) struct Destination {
    device: Device,
    /// For the tensors that are yielded.
    result: Options,
    /// For those that are made on the host, which may be the same.
    assembly: Options,
    /// Dropping pinned memory waits for its upload, so that is put off by one batch.
    uploading: Vec<Tensor>,
    /// Last, so that it outlives the options' hold on the same stream.
    #[cfg(feature = "cuda")]
    _stream: Option<crate::cuda::Held<crate::cuda::Stream>>,
}

/// The most memory that a loader keeps idle. It holds no more than its batches have needed at once.
const POOL_CAP: usize = 1 << 30;

impl Destination {
    /// The pool that a loader's epochs share.
    pub(super) fn pool(device: Device) -> Result<Arc<dyn Allocator>> {
        Ok(Arc::new(match device {
            Device::Cpu => Pool::new(POOL_CAP),
            #[cfg(feature = "cuda")]
            _ => Pool::with_source(
                POOL_CAP,
                Arc::new(crate::memory::cuda::CudaAllocator::default_for(device)?),
            ),
            #[cfg(not(feature = "cuda"))]
            _ => return Err(Error::unreachable_device(device)),
        }))
    }

    pub(super) fn new(device: Device, allocator: Arc<dyn Allocator>) -> Result<Self> {
        let result = Options::new().allocator(allocator);
        let (result, assembly) = match device {
            #[cfg(feature = "cuda")]
            Device::Cuda(ordinal) => (
                result.stream(crate::cuda::new_stream(ordinal)?),
                Options::new().allocator(crate::memory::cuda::pinned_pool(ordinal)),
            ),
            _ => (result.clone(), result),
        };
        Ok(Self {
            #[cfg(feature = "cuda")]
            _stream: result.stream.clone().map(Into::into),
            device,
            result,
            assembly,
            uploading: Vec::new(),
        })
    }

    pub(super) fn make(&mut self, makers: &[Maker], rows: &Selection<'_>) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::with_capacity(makers.len());
        for maker in makers {
            match (maker, rows) {
                (Maker::Column(conversion, reader), Selection::Range(rows)) => {
                    tensors.push(reader.to_tensor(conversion, rows.clone(), &self.assembly)?)
                }
                (Maker::Column(conversion, reader), _) => {
                    tensors.push(reader.copy(conversion, rows, &self.assembly)?)
                }
                (Maker::Padded(padder), _) => {
                    tensors.extend(<[Tensor; 2]>::from(padder.pad(rows, &self.assembly)?))
                }
                (Maker::Matrix(matrix), _) => {
                    tensors.push(matrix.to_tensor(rows, Order::RowMajor, &self.assembly)?)
                }
            }
        }
        if self.device == Device::Cpu {
            return Ok(tensors);
        }
        let moved =
            tensors.iter().map(|tensor| tensor.to_device_with(self.device, &self.result)).collect();
        if !self.device.is_host_accessible() {
            self.uploading = tensors;
        }
        moved
    }
}
