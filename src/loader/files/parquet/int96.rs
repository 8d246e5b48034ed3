//! Spark's timestamps, which the decoder wraps around if nanoseconds cannot count them.

use std::sync::Arc;

use arrow_schema::{DataType, Field, TimeUnit};
use parquet::basic::Type;
use parquet::column::reader::{ColumnReaderImpl, get_column_reader, get_typed_column_reader};
use parquet::data_type::{Int96, Int96Type};

use super::column::ColumnPages;
use crate::array::types::child_types;
use crate::error::{Error, Result};
use crate::loader::files::handle::{Handle, damaged};

/// The Julian day of 1970-01-01.
const EPOCH: i128 = 2_440_588;
const NANOSECONDS_OF_A_DAY: i128 = 86_400_000_000_000;

/// Reads a column beside the decoder, only to check it.
pub(super) struct Int96Check {
    reader: ColumnReaderImpl<Int96Type>,
    name: String,
    /// The definition level of a value that is there.
    defined: i16,
}

impl Int96Check {
    /// From the row `start` on, if the column is of this kind and `field` holds nanoseconds.
    pub(super) fn open(
        field: &Field,
        column: &ColumnPages,
        file: &Arc<Handle>,
        start: usize,
    ) -> Result<Option<Self>> {
        fn has_nanoseconds(data_type: &DataType) -> bool {
            matches!(data_type, DataType::Timestamp(TimeUnit::Nanosecond, _))
                || child_types(data_type).into_iter().any(has_nanoseconds)
        }
        let descriptor = column.descriptor();
        if descriptor.physical_type() != Type::INT96 || !has_nanoseconds(field.data_type()) {
            return Ok(None);
        }
        let (defined, pages) = (descriptor.max_def_level(), column.pages(file).map_err(damaged)?);
        let mut reader = get_typed_column_reader(get_column_reader(descriptor, pages));
        reader.skip_records(start).map_err(damaged)?;
        Ok(Some(Self { reader, name: field.name().clone(), defined }))
    }

    /// Checks the next `rows`, of which the first has this number in the file.
    pub(super) fn check(&mut self, rows: usize, first: usize) -> Result<()> {
        let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let read = self.reader.read_records(
            rows,
            Some(&mut definitions),
            Some(&mut repetitions),
            &mut values,
        );
        read.map_err(damaged)?;
        let fits = |value: &Int96| {
            let &[low, high, day] = value.data() else { return false };
            let within_day = (i64::from(high) << 32) | i64::from(low);
            let days = i128::from(day.cast_signed()) - EPOCH;
            i64::try_from(days * NANOSECONDS_OF_A_DAY + i128::from(within_day)).is_ok()
        };
        let Some(value) = values.iter().position(|it| !fits(it)) else { return Ok(()) };
        let mut defined = (0..definitions.len()).filter(|&it| definitions[it] == self.defined);
        let level = defined.nth(value).unwrap_or(value);
        let starts = repetitions.get(..=level).map(|it| it.iter().filter(|&&it| it == 0).count());
        let row = first + starts.map_or(level, |count| count.saturating_sub(1));
        Err(Error::invalid(format!(
            "row {row} of column {:?} is an INT96 timestamp outside the years 1677 to 2262, which nanoseconds cannot count; for microseconds, give `pyarrow.dataset.dataset(path, format=ParquetFileFormat(coerce_int96_timestamp_unit=\"us\"))`",
            self.name
        )))
    }
}
