//! Programs that use a GPU, and the means to run them as tenants and measure them from outside.

mod demo;
#[allow(unsafe_code)]
pub mod gpu;
pub mod shares;
pub mod stage;
#[allow(unsafe_code)]
pub mod workers;

pub use demo::demo;
