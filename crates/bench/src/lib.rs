//! Programs that use a GPU, and the means to run them as tenants and measure them from outside.

pub mod bench;
pub mod deadline;
pub mod demo;
#[allow(unsafe_code)]
pub mod gpu;
mod host;
pub mod process;
pub mod progress;
pub mod shares;
pub mod stage;
#[allow(unsafe_code)]
pub mod workers;
