//! NVIDIA's Multi-Process Service, through which the kernels of several processes run at the same time.

pub mod clients;
mod control;
pub mod keeper;

pub use control::CONTROL_PROGRAM;
