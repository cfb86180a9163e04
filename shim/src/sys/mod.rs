//! The system: the kernel, the C library and the loader. Nothing here knows of GPUs.

mod clock;
pub mod elf;
mod environment;
mod files;
pub mod loader;
mod lock;
mod per_process;
mod process;
#[cfg(panic = "abort")]
mod runtime;
mod sanitizers;
mod scratch;
mod subprocess;
mod threads;

pub use clock::*;
pub use environment::*;
pub use files::*;
pub use lock::Mutex;
pub use per_process::{PerProcess, note_fork};
pub use process::*;
pub use scratch::with_scratch;
pub use subprocess::*;
pub use threads::*;
