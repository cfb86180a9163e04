//! Who booked and used what, kept in SQLite.

pub mod place;
pub(crate) mod recorder;
pub mod report;
mod spans;
pub(crate) mod store;
pub(crate) mod workloads;
