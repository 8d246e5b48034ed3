//! Running an epoch: its threads, its prefetched batches and their device.

pub(super) mod destination;
pub(crate) mod epoch;
pub(crate) mod prepared;
mod schedule;
