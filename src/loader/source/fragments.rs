//! Sources that come in counted fragments, any of which can be read without the others.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_schema::{ArrowError, Fields, SchemaRef};

use crate::array::names::NameIndex;
use crate::error::Result;
use crate::memory::Allocator;
use crate::table::batch::Batch;

/// Data in parts whose row counts are known, such as the row groups of files in an object store.
///
/// A [`Loader`](crate::loader::Loader) over it shuffles, shares out and resumes from the counts alone,
/// and calls [`read`](Self::read) from several threads for just the rows that it needs.
///
/// ```
/// use std::ops::Range;
/// use std::sync::Arc;
/// use arrow_device::arrow_array::{Int64Array, RecordBatch, RecordBatchIterator, RecordBatchReader};
/// use arrow_device::arrow_schema::{ArrowError, DataType, Field, Schema, SchemaRef};
/// use arrow_device::loader::{Fragments, Loader, LoaderOptions};
///
/// /// Ten fragments of a hundred counting numbers.
/// struct Numbers;
///
/// impl Fragments for Numbers {
///     fn schema(&self) -> SchemaRef {
///         Arc::new(Schema::new(vec![Field::new("n", DataType::Int64, false)]))
///     }
///
///     fn row_counts(&self) -> Vec<usize> {
///         vec![100; 10]
///     }
///
///     fn read(&self, fragment: usize, rows: Range<usize>, _: &[String])
///     -> Result<Box<dyn RecordBatchReader + Send>, ArrowError> {
///         let numbers = Int64Array::from_iter_values(rows.map(|row| (100 * fragment + row) as i64));
///         let batch = RecordBatch::try_new(self.schema(), vec![Arc::new(numbers)]);
///         Ok(Box::new(RecordBatchIterator::new([batch], self.schema())))
///     }
/// }
///
/// let mut loader = Loader::from_fragments(Numbers, LoaderOptions::new(50).shard(3, 4))?;
/// assert_eq!(loader.num_batches(), Some(5));
/// assert_eq!(loader.epoch(0)?.next().unwrap()?["n"].as_slice::<i64>()?[0], 750);
/// # Ok::<(), arrow_device::Error>(())
/// ```
pub trait Fragments: Send + Sync {
    /// The columns. Batches may differ from it as far as their [row types](crate::RowType) agree.
    fn schema(&self) -> SchemaRef;

    /// The number of rows in each fragment. Every rank has to give the same, in the same order.
    fn row_counts(&self) -> Vec<usize>;

    /// Exactly these rows of a fragment, in order, with at least these columns.
    ///
    /// The reader is asked for its batches only as they are needed, and may be dropped early.
    ///
    /// # Errors
    /// Any of your own. The loader reports it as an [`Error::Fragment`](crate::Error::Fragment)
    /// with this fragment's name.
    fn read(
        &self,
        fragment: usize,
        rows: Range<usize>,
        columns: &[String],
    ) -> Result<Box<dyn RecordBatchReader + Send>, ArrowError>;

    /// What errors call a fragment. Adjacent ones with the same name count their rows as one file's. A
    /// state is refused if the names have changed, but for folders that they all start with.
    fn name(&self, fragment: usize) -> String {
        format!("fragment {fragment}")
    }
}

pub(crate) type Batches = Box<dyn Iterator<Item = Result<Batch>> + Send>;

/// What a loader knows of any such source: the caller's, files or Python's.
pub(crate) struct Catalog {
    pub(crate) fields: Fields,
    /// The different fields that fragments are known to have, each with the name of the first.
    pub(crate) variants: Vec<(Arc<str>, Fields)>,
    pub(crate) fragments: Vec<Fragment>,
    pub(crate) read: Box<dyn Fn(Wanted<'_>) -> Result<Batches> + Send + Sync>,
}

pub(crate) struct Fragment {
    pub(crate) name: Arc<str>,
    pub(crate) rows: usize,
    /// Whether starting in its middle is cheap, so that several threads can share it.
    pub(crate) seeks: bool,
}

/// Some rows to read.
#[cfg_attr(not(feature = "files"), allow(dead_code))]
pub(crate) struct Wanted<'a> {
    pub(crate) fragment: usize,
    pub(crate) rows: Range<usize>,
    /// The names of the outermost columns that are read, and the outputs' own, such as `a.b`.
    pub(crate) columns: &'a [String],
    pub(crate) paths: &'a [String],
    /// For memory that lives as long as a window.
    pub(crate) scratch: &'a Arc<dyn Allocator>,
}

impl Catalog {
    pub(in crate::loader) fn new(source: impl Fragments + 'static) -> Self {
        let fragment =
            |(index, rows)| Fragment { name: source.name(index).into(), rows, seeks: false };
        Self {
            fields: source.schema().fields().clone(),
            variants: Vec::new(),
            fragments: source.row_counts().into_iter().enumerate().map(fragment).collect(),
            read: Box::new(move |Wanted { fragment, rows, columns, .. }| {
                let reader = source.read(fragment, rows, columns)?;
                Ok(Box::new(reader.map(|batch: Result<RecordBatch, _>| Ok(batch?.into()))))
            }),
        }
    }
}

/// The positions of the outermost columns that `paths` name or lie in, in rising order.
pub(in crate::loader) fn outermost(fields: &Fields, paths: &[String]) -> Result<Vec<usize>> {
    let index = NameIndex::default();
    let positions = paths.iter().map(|path| Ok(index.path(fields, path)?[0]));
    let mut positions = positions.collect::<Result<Vec<_>>>()?;
    positions.sort_unstable();
    positions.dedup();
    Ok(positions)
}
