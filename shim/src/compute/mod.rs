//! The compute quota. `gpuslice_timeshare::launcher` decides; this is its way to the driver.
//!
//! A launch that need not wait takes three locks for a moment, and makes no system call.

mod copies;
mod launches;
mod port;
mod queues;
mod routes;
mod shapes;
mod streams;
mod timing;
mod watcher;

pub use copies::{copy, copy_area, copy_batch, transfer};
pub use gpuslice_timeshare::launcher::{Break, Shape};
pub use launches::{Work, destroy_graph, interrupt, is_unlimited, launch, launch_on_each};
pub use shapes::Kernel;
pub use streams::{begin_capture, create_stream, destroy_stream, end_capture, synchronize, while_ending};
pub use timing::{create_event, destroy_event, read_elapsed, record_event};
