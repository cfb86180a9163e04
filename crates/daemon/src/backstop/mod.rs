//! The driver's own memory limit for a cgroup. It holds programs that the shim does not.

pub mod limits;
pub mod proofs;
pub mod trial;
