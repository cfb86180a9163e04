//! The cluster's side of Kubernetes: the webhook and the scheduler extender, and the commands for operators.

mod commands;
mod metrics;
mod scheduler;
mod server;
mod state;
#[cfg(test)]
mod tests;
mod webhook;

pub use commands::inspection::{Checks, Statuses, check_cluster, cluster_status};
pub use commands::pool_commands::PoolCommand;
pub use commands::uninstall::{Uninstall, prepare_uninstall};
pub use scheduler::{cache, decisions, preemption};
pub use server::{Options, run};
