//! The executor for a GPU: it describes a job's columns to the kernels in `kernel/cuda/`, and launches them.
//!
//! `typed.rs` has the common jobs, and leaves any fault to the general kernels. Such a kernel reports only its lowest faulty row. That row is fetched, and the host's executor says what is
//! wrong with it. A function returns `None` where the kernels cannot serve, or the host finds no fault in
//! that row. The caller then goes by way of the host.

mod describe;
mod excerpt;
mod jobs;
mod matrix;
mod probe;
mod ragged;
mod rows;
mod setup;
mod typed;

pub(super) use self::jobs::{locate_rows, row_validity, run, take, write_matrix};
pub(super) use self::probe::scan;
pub(super) use self::ragged::longest;
pub(super) use self::typed::pad;
