//! Keeps in SQLite who has booked and used what.

mod gaps;
pub mod place;
pub(crate) mod recorder;
pub mod report;
mod spans;
pub(crate) mod store;
pub(crate) mod workloads;
