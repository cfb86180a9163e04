//! Keeps a child in its tenant, whatever environment its parent gives it.
//!
//! All of this may run between `fork` or `vfork` and `exec`, so it takes no lock and does not allocate.

mod environment;
mod hooks;

pub use environment::remember;
