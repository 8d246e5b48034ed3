//! Collecting the rows that arrive, for each of a loader's outputs.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::Arc;

use arrow_schema::Fields;

use super::carry::Carried;
use super::opened::{Opened, OutputBuilder, Places};
use crate::array::names::NameIndex;
use crate::array::{DeviceArray, Node};
use crate::column::{ColumnBuilder, RowShapes};
use crate::error::{Error, Origin, Result};
use crate::layout::checked_size;
use crate::loader::options::LoaderOptions;
use crate::loader::output::{Output, OutputKind};
use crate::memory::Allocator;
use crate::table::batch::Batch;
use crate::table::path::Path;

/// A loader's outputs, and the rows that have arrived of the columns that they read. Rows are
/// numbered in the order of their arrival.
#[derive(Clone)]
pub(in crate::loader) struct Assembler {
    fields: Fields,
    /// Whether each column is an output, so that a batch may have no others.
    reads_all: bool,
    /// Whether a column that a batch lacks gives nulls.
    may_lack: bool,
    outputs: Vec<(Output, Inputs)>,
    /// One for each value of a batch.
    names: Vec<String>,
    /// Of the chunks that are still held.
    places: Places,
}

/// The columns of an output, each with its place among the source's fields.
#[derive(Clone)]
enum Inputs {
    Tensors(Vec<(Path, ColumnBuilder)>),
    Arrow(Path, Carried),
}

impl Assembler {
    /// Reports whatever the types alone show to be unsuitable.
    pub(in crate::loader) fn new(fields: &Fields, options: &LoaderOptions) -> Result<Self> {
        let (mut chosen, reads_all) = (options.outputs.clone(), options.outputs.is_empty());
        if reads_all {
            chosen.extend(fields.iter().map(|field| Output::column(field.name())));
        }
        let (index, mut outputs) = (NameIndex::default(), Vec::new());
        let may_lack = options.missing_as_null;
        for output in chosen {
            let find =
                |name: &str| Path::find(fields, &index, name).map(|it| it.optional(may_lack));
            let inputs = Inputs::new(&output, find)?;
            outputs.push((output, inputs));
        }
        let (fields, places) = (fields.clone(), Places::default());
        let assembler = Self { fields, reads_all, may_lack, outputs, names: Vec::new(), places };
        let (names, mut seen) = (assembler.list_names(), HashSet::new());
        if let Some(name) = names.iter().find(|&name| !seen.insert(name)) {
            return Err(Error::invalid(format!("two outputs are called {name:?}; rename one")));
        }
        Ok(Self { names, ..assembler })
    }

    fn list_names(&self) -> Vec<String> {
        let mut names = Vec::new();
        for (output, inputs) in &self.outputs {
            names.extend([output.name.clone()].into_iter().chain(output.mask_name()));
            if let (OutputKind::Ragged(_), Inputs::Tensors(columns)) = (&output.kind, inputs) {
                names.push(format!("{}_offsets", output.name));
                names.extend(columns[0].1.has_shapes().then(|| format!("{}_shapes", output.name)));
            }
        }
        names
    }

    pub(in crate::loader) fn names(&self) -> &[String] {
        &self.names
    }

    /// The number of rows that have arrived.
    pub(in crate::loader) fn len(&self) -> usize {
        self.places.end()
    }

    pub(in crate::loader) fn places(&self) -> &Places {
        &self.places
    }

    /// [`push`](Self::push) for some `rows` of a batch.
    pub(in crate::loader) fn push_batch(
        &mut self,
        batch: &Batch,
        rows: Range<usize>,
        source_row: usize,
        origin: Origin,
    ) -> Result<()> {
        let (fields, may_lack) = (self.fields.clone(), self.may_lack);
        if self.reads_all
            && let Err(error) = batch.check_names(&fields, origin)
        {
            match batch.fields().iter().find(|it| fields.find(it.name()).is_none()) {
                Some(extra) => return Err(extra_column(extra.name(), origin)),
                None if may_lack => {}
                None => return Err(advise(error)),
            }
        }
        self.push(rows.len(), source_row, origin, |position| {
            let name = fields[position].name();
            let is_missing =
                matches!(batch.position(name, position), Err(Error::UnknownColumn { .. }));
            if may_lack && is_missing {
                return Ok((DeviceArray::nulls(name, rows.len()), Vec::new()));
            }
            let (array, parents) = batch
                .column(name, position, origin)
                .map_err(|it| if is_missing { advise(it) } else { it })?;
            Ok((
                array.slice(rows.clone())?,
                parents.iter().map(|it| it.slice(rows.clone())).collect(),
            ))
        })
    }

    /// Appends `len` rows that start at `source_row` of the source, and whose column at each position
    /// `column` gives, with the structs around it. Their lists are checked now, and never again. After an error, only the rows before
    /// them may be opened.
    pub(in crate::loader) fn push(
        &mut self,
        len: usize,
        source_row: usize,
        origin: Origin,
        column: impl Fn(usize) -> Result<(DeviceArray, Vec<Node>)>,
    ) -> Result<()> {
        let end = checked_size(self.len().checked_add(len))?;
        let follow = |path: &Path| path.follow(column(path.column)?, origin);
        for (output, inputs) in &mut self.outputs {
            match inputs {
                Inputs::Arrow(path, carried) => {
                    let (array, parents) = follow(path)?;
                    carried.push(&array, &parents, origin)?;
                }
                Inputs::Tensors(columns) => {
                    for (path, input) in columns {
                        let ((array, parents), before) = (follow(path)?, input.len());
                        input.push(array.detached(), &parents, origin, &output.options)?;
                        input.check_lengths_from(before)?;
                    }
                }
            }
        }
        self.places.push(end, source_row);
        Ok(())
    }

    /// Whether later rows could tell nothing more about the outputs' types.
    pub(in crate::loader) fn knows_row_types(&self) -> bool {
        self.outputs.iter().all(|(_, inputs)| match inputs {
            Inputs::Tensors(columns) => columns.iter().all(|(_, input)| input.knows_row_type()),
            Inputs::Arrow(_, carried) => carried.knows_type(),
        })
    }

    /// Whether all rows of each output have one size, which is known.
    pub(in crate::loader) fn has_fixed_rows(&self) -> bool {
        self.knows_row_types()
            && self.outputs.iter().all(|(output, inputs)| match (&output.kind, inputs) {
                (OutputKind::Padded(_, padding), Inputs::Tensors(columns)) => {
                    padding.stated_length(0).is_some_and(|it| it > 0)
                        && columns[0].1.ragged_axes() == 1
                }
                (OutputKind::Column(_), Inputs::Tensors(columns)) => {
                    columns[0].1.row_type().permutation().is_none()
                }
                (kind, _) => matches!(kind, OutputKind::Matrix(_) | OutputKind::RowIndex),
            })
    }

    /// For a source that goes on, and has not told the shape that a fill has to have.
    pub(in crate::loader) fn check_shapes(&self) -> Result<()> {
        for (output, inputs) in &self.outputs {
            if let Inputs::Tensors(columns) = inputs
                && (output.options.fill.is_some() || output.is_ragged())
                && let Some((_, input)) = columns.iter().find(|(_, input)| !input.knows_shape())
            {
                return Err(input.unknown_shape());
            }
        }
        Ok(())
    }

    /// Lets go of the chunks that end by `row`.
    pub(in crate::loader) fn drop_before(&mut self, row: usize) {
        let first = self.places.start();
        let count @ 1.. = self.places.drop_before(row) else { return };
        for (_, inputs) in &mut self.outputs {
            match inputs {
                Inputs::Tensors(columns) => {
                    columns.iter_mut().for_each(|(_, input)| input.drop_before(row - first))
                }
                Inputs::Arrow(_, carried) => carried.drop_chunks(count),
            }
        }
    }

    /// Prepares `rows` to be read, which fixes the outputs' types. If they will be asked for in a random
    /// order, `scratch` is the memory for whatever makes that faster.
    pub(in crate::loader) fn open(
        &mut self,
        rows: Range<usize>,
        scratch: Option<&Arc<dyn Allocator>>,
    ) -> Result<Opened> {
        let has_ragged =
            self.outputs.iter().any(|(it, _)| matches!(it.kind, OutputKind::Ragged(_)));
        if has_ragged && self.list_names() != self.names {
            return Err(Error::invalid(
                "a ragged output has no type at first, and holds tensors later; give the first batch or file their type",
            ));
        }
        let parts: Vec<_> = self.places.parts(rows.clone()).collect();
        let held = rows.start - self.places.start()..rows.end - self.places.start();
        let builder = |(output, inputs): &mut (Output, Inputs)| match inputs {
            Inputs::Arrow(_, carried) => Ok(OutputBuilder::Arrow(carried.open(&parts)?)),
            Inputs::Tensors(columns) => {
                let slice = |(_, input): &mut (Path, ColumnBuilder)| {
                    input.fix_row_type().map(|()| input.slice(held.clone()))
                };
                OutputBuilder::new(output, columns.iter_mut().map(slice).collect::<Result<_>>()?)
            }
        };
        let builders = self.outputs.iter_mut().map(builder).collect::<Result<_>>()?;
        Ok(Opened::new(builders, self.places.select(&parts), scratch))
    }
}

/// For a batch whose columns are not the first one's.
fn advise(error: Error) -> Error {
    Error::invalid(format!(
        "{error}. For nulls in place of a column, pass `missing=\"null\"`, or in Rust `missing_as_null`"
    ))
}

/// A stream cannot tell all its columns before its first batch, as other sources do.
fn extra_column(name: &str, origin: Origin) -> Error {
    Error::invalid(format!(
        "{origin} has the column {name:?}, which the first lacks; add it there, or choose the columns to read. \
         Unless the source is a stream, `missing=\"null\"`, or in Rust `missing_as_null`, gives nulls in its place"
    ))
}

impl Inputs {
    fn new(output: &Output, find: impl Fn(&str) -> Result<Path>) -> Result<Self> {
        output.check()?;
        let mut paths = Vec::with_capacity(output.columns().len());
        for column in output.columns() {
            match (find(column)?, &output.kind) {
                (path, OutputKind::Arrow(_)) => {
                    let carried = Carried::new(&output.name, &path.field)?;
                    return Ok(Self::Arrow(path, carried));
                }
                (path, OutputKind::Matrix(_)) => path.spread(&mut paths)?,
                (path, _) => paths.push(path),
            }
        }
        let shapes = if output.is_ragged() { RowShapes::Ragged } else { RowShapes::Uniform };
        let columns =
            paths.iter().map(|path| ColumnBuilder::new(&path.field, shapes, &output.options));
        let columns = columns.collect::<Result<Vec<_>>>()?;
        // A column of Arrow's null type gets its real type from a later chunk.
        if columns.iter().all(|input| input.row_type().has_dtype() && !input.lacks_lists()) {
            OutputBuilder::new(output, columns.clone())?;
        }
        Ok(Self::Tensors(paths.into_iter().zip(columns).collect()))
    }
}
