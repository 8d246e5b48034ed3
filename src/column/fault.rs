//! Errors found deep inside a column, which know their slot but not yet their row.

use crate::dtype::DType;
use crate::error::Error;

/// Something wrong at one slot of a level. Each level above turns that into a slot of its own,
/// until it is a row.
#[derive(Debug)]
pub(crate) struct Fault {
    slot: usize,
    pub(crate) problem: Problem,
}

#[derive(Debug)]
pub(crate) enum Problem {
    Null,
    Misfit {
        value: String,
        dtype: DType,
    },
    Ragged {
        expected: Vec<usize>,
        found: Vec<usize>,
        hint: &'static str,
    },
    TooLong {
        len: usize,
        length: usize,
    },
    Malformed(String),
    /// An error that has nothing to do with the row, such as a lack of memory.
    Other(Error),
    /// Not an error: the visitor ends the walk early. [`allow_stop`] turns this into `Ok`.
    Stop,
}

pub(crate) type Outcome<T = ()> = Result<T, Box<Fault>>;

impl Problem {
    #[cold]
    pub(crate) fn at<T>(self, slot: usize) -> Outcome<T> {
        Err(Box::new(Fault { slot, problem: self }))
    }
}

#[cold]
pub(crate) fn malformed<T>(reason: impl Into<String>, slot: usize) -> Outcome<T> {
    Problem::Malformed(reason.into()).at(slot)
}

/// Changes the slot that a failure names.
#[inline]
pub(crate) fn relocate<T>(outcome: Outcome<T>, slot: impl FnOnce(usize) -> usize) -> Outcome<T> {
    outcome.map_err(|mut fault| {
        fault.slot = slot(fault.slot);
        fault
    })
}

/// Treats [`Problem::Stop`] as success.
pub(crate) fn allow_stop(outcome: Outcome) -> Outcome {
    outcome
        .or_else(|fault| if matches!(fault.problem, Problem::Stop) { Ok(()) } else { Err(fault) })
}

impl From<Error> for Box<Fault> {
    fn from(error: Error) -> Self {
        Self::new(Fault { slot: 0, problem: Problem::Other(error) })
    }
}

impl Fault {
    /// The error for a fault in a chunk of `column` that starts at `first_row`.
    #[cold]
    pub(crate) fn into_error(self, column: &str, first_row: usize) -> Error {
        let (row, column) = (first_row + self.slot, column.into());
        match self.problem {
            Problem::Null => Error::Null {
                column,
                row,
                hint: "give a `fill` value, or drop such rows. For whole rows that are null, `to_masked` also serves",
            },
            Problem::Misfit { value, dtype } => {
                Error::Cast { column: Some(column), row, value, dtype }
            }
            Problem::Ragged { expected, found, hint } => {
                Error::Ragged { column, row, expected, found, hint }
            }
            Problem::TooLong { len, length } => Error::TooLong { column, row, len, length },
            Problem::Malformed(reason) => {
                Error::MalformedColumn { column, reason: format!("in row {row}, {reason}") }
            }
            Problem::Other(error) => error,
            Problem::Stop => unreachable!("whoever stops a visit also catches that"),
        }
    }
}
