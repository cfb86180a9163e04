//! Jobs that wait for room. The rules of who goes next are in `gpuslice_allocation`.

pub mod exits;
pub mod waiters;
