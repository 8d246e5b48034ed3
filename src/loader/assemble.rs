//! Making one batch's tensors from rows of columns.

use std::collections::HashSet;
use std::ops::Range;

use arrow_schema::Fields;

use super::options::{Form, LoaderOptions, Output};
use crate::array::names::NameIndex;
use crate::column::{ArrowOptions, Chunks, ColumnKind, Padder, Piece, Reader, Rows, Selection};
use crate::error::{Error, Result};
use crate::memory::scope;
use crate::table::Order;
use crate::table::matrix::Matrix;
use crate::table::path::Path;
use crate::tensor::{Options, Tensor};

/// A loader's outputs, and the rows that have arrived of the columns that they read.
pub(super) struct Assembler {
    outputs: Vec<(Output, Vec<Input>)>,
    /// One for each tensor of a batch.
    names: Vec<String>,
}

/// One column of an output.
struct Input {
    /// Among the source's fields.
    path: Path,
    chunks: Chunks,
}

impl Assembler {
    /// Reports whatever the types alone show to be unsuitable.
    pub(super) fn new(fields: &Fields, options: &LoaderOptions) -> Result<Self> {
        let mut chosen = options.outputs.clone();
        if chosen.is_empty() {
            chosen.extend(fields.iter().map(|field| Output::column(field.name())));
        }
        let (index, mut names, mut outputs) = (NameIndex::default(), Vec::new(), Vec::new());
        for output in chosen {
            names.push(output.name.clone());
            let (columns, rows) = match &output.form {
                Form::Column(column) => (std::slice::from_ref(column), Rows::Uniform),
                Form::Matrix(columns) => {
                    output.options.check_for_matrix().map(|()| (&columns[..], Rows::Uniform))?
                }
                Form::Padded(column, _) => {
                    names.extend(output.mask_name());
                    (std::slice::from_ref(column), Rows::Ragged)
                }
            };
            let mut paths = Vec::with_capacity(columns.len());
            for column in columns {
                match (Path::find(fields, &index, column)?, &output.form) {
                    (path, Form::Matrix(_)) => path.spread(&mut paths)?,
                    (path, _) => paths.push(path),
                }
            }
            let input = |path: Path| {
                Ok(Input { chunks: Chunks::new(&path.field, rows, &output.options)?, path })
            };
            let inputs: Vec<Input> = paths.into_iter().map(input).collect::<Result<_>>()?;
            // A column of Arrow's null type gets its real type from a later chunk.
            if inputs
                .iter()
                .all(|input| input.chunks.row_type().has_dtype() && !input.chunks.lacks_lists())
            {
                OutputBuilder::new(
                    &output,
                    inputs.iter().map(|input| input.chunks.clone()).collect(),
                )?;
            }
            outputs.push((output, inputs));
        }
        let mut seen = HashSet::new();
        if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
            return Err(Error::invalid(format!("two outputs are called {name:?}; rename one")));
        }
        Ok(Self { outputs, names })
    }

    pub(super) fn names(&self) -> &[String] {
        &self.names
    }

    /// Appends batch `number`, whose column at each position `piece` gives. Its lists are checked now, and
    /// never again. After an error, only the rows before it may be opened.
    pub(super) fn push(
        &mut self,
        number: usize,
        piece: impl Fn(usize) -> Result<Piece>,
    ) -> Result<()> {
        for (output, inputs) in &mut self.outputs {
            for Input { path, chunks } in inputs {
                let before = chunks.len();
                chunks
                    .push(path.follow(piece(path.column)?, number)?.detached(), &output.options)?;
                chunks.check_lengths_from(before)?;
            }
        }
        Ok(())
    }

    fn inputs(&self) -> impl Iterator<Item = (&Output, &Chunks)> {
        self.outputs
            .iter()
            .flat_map(|(output, inputs)| inputs.iter().map(move |input| (output, &input.chunks)))
    }

    /// Whether later rows could tell nothing more about the outputs' types.
    pub(super) fn knows_row_types(&self) -> bool {
        self.inputs().all(|(_, chunks)| chunks.knows_row_type())
    }

    /// For a stream that goes on, and has not told the shape that a fill has to have.
    pub(super) fn check_shapes(&self) -> Result<()> {
        let fills = |output: &Output| {
            output.options.fill.is_some() || matches!(output.form, Form::Padded(..))
        };
        let unknown = self.inputs().find(|(output, chunks)| fills(output) && !chunks.knows_shape());
        unknown.map_or(Ok(()), |(_, chunks)| Err(chunks.unknown_shape()))
    }

    /// Lets go of the chunks that end by `row`, and returns how many rows they had.
    pub(super) fn drop_before(&mut self, row: usize) -> usize {
        let inputs = self.outputs.iter_mut().flat_map(|(_, inputs)| inputs);
        inputs.fold(row, |_, input| input.chunks.drop_before(row))
    }

    /// Prepares `rows` to be read, which fixes the outputs' types. With `scattered`, they will be
    /// asked for in a random order.
    pub(super) fn open(&mut self, rows: Range<usize>, scattered: bool) -> Result<Opened> {
        let (mut builders, mut starts) = (Vec::new(), None);
        for (output, inputs) in &mut self.outputs {
            let slice = |input: &mut Input| {
                input.chunks.fix_row_type().map(|()| input.chunks.slice(rows.clone()))
            };
            let columns: Vec<Chunks> = inputs.iter_mut().map(slice).collect::<Result<_>>()?;
            starts = starts.or_else(|| Some(columns.first()?.starts().to_vec()));
            builders.push(OutputBuilder::new(output, columns)?);
        }
        let starts = starts.unwrap_or(vec![0, rows.len()]);
        if scattered {
            builders.iter_mut().for_each(|builder| builder.join_columns(&starts));
        }
        Ok(Opened { builders, starts })
    }
}

/// Some rows, from which batches can be made.
pub(super) struct Opened {
    builders: Vec<OutputBuilder>,
    starts: Vec<usize>,
}

impl Opened {
    /// The first row of each chunk, and then the number of rows.
    pub(super) fn starts(&self) -> &[usize] {
        &self.starts
    }

    pub(super) fn len(&self) -> usize {
        self.starts[self.starts.len() - 1]
    }

    /// One tensor for each of the assembler's names.
    pub(super) fn make(&self, rows: &Selection<'_>, options: &Options) -> Result<Vec<Tensor>> {
        let mut tensors = Vec::with_capacity(self.builders.len());
        for builder in &self.builders {
            match builder {
                OutputBuilder::Column(column) => {
                    tensors.push(column.to_tensor(rows.clone(), options)?)
                }
                OutputBuilder::Padded(padder, masked) => {
                    let (values, mask) = padder.pad(rows.clone(), *masked, options)?;
                    tensors.extend([values].into_iter().chain(mask));
                }
                OutputBuilder::Matrix(matrix) => {
                    tensors.push(matrix.to_tensor(rows.clone(), Order::RowMajor, options)?)
                }
            }
        }
        Ok(tensors)
    }
}

/// One output, ready to be read.
enum OutputBuilder {
    Column(Box<Reader>),
    /// And whether it has a mask.
    Padded(Box<Padder>, bool),
    Matrix(Matrix),
}

/// The largest matrix that is made whole to be shuffled.
const MOST_JOINED: usize = 1 << 30;

impl OutputBuilder {
    fn new(output: &Output, mut columns: Vec<Chunks>) -> Result<Self> {
        let options = &output.options;
        Ok(match output.form {
            Form::Column(_) => Self::Column(Reader::new(columns.remove(0), options)?.into()),
            Form::Padded(_, padding) => Self::Padded(
                Padder::new(columns.remove(0), padding, options)?.into(),
                output.mask_name().is_some(),
            ),
            Form::Matrix(_) => Self::Matrix(Matrix::new(columns, options)?),
        })
    }

    /// A scattered row of many columns costs a cache miss for each. Making the whole matrix first
    /// is many times cheaper, where there is room. If that fails, the batches report why in turn.
    fn join_columns(&mut self, starts: &[usize]) {
        let (Self::Matrix(matrix), rows) = (&*self, starts[starts.len() - 1]) else { return };
        if matrix.num_columns() < 4 || matrix.row_bytes().saturating_mul(rows) > MOST_JOINED {
            return;
        }
        let join = || {
            let options = &Options::new();
            let whole = matrix.to_tensor(Selection::Range(0..rows), Order::RowMajor, options)?;
            let lists = ArrowOptions::new().kind(ColumnKind::FixedSizeList).bool8(true);
            let array = whole.to_device_array("", &lists)?;
            // The same chunks as the other outputs', so that the same picks serve.
            let pieces = starts.windows(2).map(|chunk| Ok(array.slice(chunk[0]..chunk[1])?.into()));
            Reader::new(Chunks::collect(array.field(), pieces, Rows::Uniform, options)?, options)
        };
        if let Ok(column) = scope::with_allocator(None, join) {
            *self = Self::Column(column.into());
        }
    }
}
