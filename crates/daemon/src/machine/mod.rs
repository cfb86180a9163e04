//! Commands that look at or change the machine around the daemon.

pub mod auto;
pub mod checks;
mod empty_library;
