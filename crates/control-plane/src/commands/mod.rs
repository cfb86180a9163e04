//! The operators' commands for a cluster: `pool`, `status`, `doctor`, and the step before an uninstall.

pub mod inspection;
pub mod installation;
pub mod overview;
pub mod pool_commands;
pub mod pool_template;
mod trial_pod;
pub mod uninstall;
