//! Sources that come in counted fragments, any of which can be read without the others.

use std::ops::Range;
use std::sync::Arc;

use arrow_array::{RecordBatch, RecordBatchReader};
use arrow_buffer::BooleanBuffer;
use arrow_schema::{ArrowError, DataType, FieldRef, Fields, SchemaRef};

use crate::array::names::NameIndex;
use crate::array::types::{item, with_item};
use crate::error::Result;
use crate::loader::order::FragmentRows;
use crate::memory::Allocator;
use crate::table::batch::Batch;

/// Data in parts whose row counts are known, such as the pages of a database or the chunks of your own format.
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
#[derive(Clone)]
pub(crate) struct Catalog {
    pub(crate) fields: Fields,
    /// The different fields that fragments are known to have, each with the name of the first.
    pub(crate) variants: Vec<(Arc<str>, Fields)>,
    /// Columns that are there only when they are named, and that a fragment's own come before.
    pub(crate) partitions: Fields,
    pub(crate) fragments: Vec<Fragment>,
    /// Known for files, whose batches are ours to use up.
    pub(crate) sizes: Option<Sizes>,
    /// Gives the reader for one pass over the source. It is told whether it may start threads.
    pub(crate) begin: Arc<dyn Fn(bool) -> Arc<dyn Reader> + Send + Sync>,
}

/// About how many bytes reading takes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Sizes {
    /// For a decoded row.
    pub(crate) row: usize,
    /// For each open fragment.
    pub(crate) reader: usize,
    /// For footers and reading ahead.
    pub(crate) fixed: usize,
}

#[derive(Clone)]
pub(crate) struct Fragment {
    pub(crate) name: Arc<str>,
    /// The rows that the loader counts, and those that it has before any filter.
    pub(crate) rows: usize,
    pub(crate) stored_rows: usize,
    /// A bit for each stored row, unless all or none are counted.
    pub(crate) chosen: Option<BooleanBuffer>,
    /// Whether starting in its middle is cheap, so that several threads can share it.
    pub(crate) seeks: bool,
}

impl Fragment {
    pub(crate) fn new(name: Arc<str>, rows: usize, seeks: bool) -> Self {
        Self { name, rows, stored_rows: rows, chosen: None, seeks }
    }

    /// Where it has the counted `row`.
    pub(super) fn stored_row(&self, mut row: usize) -> usize {
        let Some(chosen) = &self.chosen else { return row };
        let words = chosen.bit_chunks();
        for (index, word) in words.iter_padded().enumerate() {
            if let Some(bit) = (row < word.count_ones() as usize).then_some(row) {
                let rest = (0..bit).fold(word, |word, _| word & (word - 1));
                return 64 * index + rest.trailing_zeros() as usize;
            }
            row -= word.count_ones() as usize;
        }
        self.stored_rows
    }

    /// The stored rows from the first of the counted `rows` to their last.
    pub(super) fn stored(&self, rows: Range<usize>) -> Range<usize> {
        self.stored_row(rows.start)..self.stored_row(rows.end - 1) + 1
    }
}

/// One pass over a source. Its rows are the stored ones.
pub(crate) trait Reader: Send + Sync {
    fn read(&self, wanted: Wanted<'_>) -> Result<Batches>;

    /// Learns what will be read, a window at a time. A reader that fetches ahead takes the first `urgent`
    /// windows, and as many more as it has room for.
    fn expect(
        &self,
        _paths: &[String],
        _urgent: usize,
        _: &mut dyn Iterator<Item = Vec<FragmentRows>>,
    ) {
    }
}

impl<F: Fn(Wanted<'_>) -> Result<Batches> + Send + Sync> Reader for F {
    fn read(&self, wanted: Wanted<'_>) -> Result<Batches> {
        self(wanted)
    }
}

/// Some rows to read.
#[cfg_attr(not(feature = "files"), allow(dead_code))]
pub(crate) struct Wanted<'a> {
    pub(crate) fragment: usize,
    pub(crate) rows: Range<usize>,
    /// The names of the outermost columns that are read, and the outputs' own, such as `a.b`.
    pub(crate) columns: &'a [String],
    pub(crate) paths: &'a [String],
    /// For batches that are kept as long as a window, and not used up at once.
    pub(crate) scratch: Option<&'a Arc<dyn Allocator>>,
}

impl Catalog {
    /// For a source that keeps nothing between reads.
    pub(crate) fn new(
        fields: Fields,
        fragments: Vec<Fragment>,
        read: impl Fn(Wanted<'_>) -> Result<Batches> + Send + Sync + 'static,
    ) -> Self {
        let reader: Arc<dyn Reader> = Arc::new(read);
        let begin = Arc::new(move |_| Arc::clone(&reader));
        Self {
            fields,
            variants: Vec::new(),
            partitions: Fields::empty(),
            fragments,
            sizes: None,
            begin,
        }
    }

    pub(in crate::loader) fn of(source: impl Fragments + 'static) -> Self {
        let fragment = |(index, rows)| Fragment::new(source.name(index).into(), rows, false);
        let fragments = source.row_counts().into_iter().enumerate().map(fragment).collect();
        Self::new(source.schema().fields().clone(), fragments, move |wanted| {
            let reader = source.read(wanted.fragment, wanted.rows, wanted.columns)?;
            Ok(Box::new(reader.map(|batch: Result<RecordBatch, _>| Ok(batch?.into()))))
        })
    }
}

/// The fields of `first`, and then those that only `later` has, also inside structs.
pub(crate) fn merged(first: &Fields, later: &Fields) -> Fields {
    fn merge(first: &FieldRef, later: &FieldRef) -> FieldRef {
        let data_type = match (first.data_type(), later.data_type()) {
            (DataType::Null, _) => return later.as_ref().clone().with_name(first.name()).into(),
            (DataType::Struct(own), DataType::Struct(other)) => {
                DataType::Struct(merged(own, other))
            }
            (own, other) => match item(own).zip(item(other)) {
                Some((item, other)) => with_item(own, merge(item, other)),
                None => return Arc::clone(first),
            },
        };
        first.as_ref().clone().with_data_type(data_type).into()
    }
    let (index, mut all) = (NameIndex::default(), first.to_vec());
    for field in later {
        match index.position(first, field.name()) {
            Ok(Some(position)) => all[position] = merge(&first[position], field),
            Ok(None) => all.push(Arc::clone(field)),
            Err(_) => {}
        }
    }
    all.into()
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
