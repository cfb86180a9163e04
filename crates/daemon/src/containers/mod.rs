//! Gives a container all that it needs for a slice: the driver's files, the shim, and a CDI spec that names them.

pub mod cdi;
pub mod driver;
pub mod edits;
pub mod rooted;
