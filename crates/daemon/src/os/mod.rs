//! The kernel and the C libraries. All of the daemon's `unsafe` is here.

pub mod acl;
pub mod mapping;
pub mod nvml;
pub mod processes;
pub mod scanner;
pub mod startup;
pub mod sync;
pub mod trial_program;
