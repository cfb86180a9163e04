//! The kernel and the C libraries. All of the daemon's `unsafe` is here.

pub mod acl;
pub mod cgroups;
pub mod errand;
pub mod launches;
pub mod mapping;
pub mod marks;
pub mod nvml;
pub mod pci;
pub mod processes;
pub mod scanner;
pub mod startup;
pub mod stderr;
pub mod sync;
pub mod trial_program;
