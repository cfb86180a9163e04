//! The cluster's side of Kubernetes: the webhook and the scheduler extender, and the commands for operators.

mod commands;
mod companions;
mod metrics;
mod missed_pods;
mod scheduler;
mod server;
mod state;
#[cfg(test)]
mod tests;
mod webhook;

pub use commands::inspection::{Checks, ClusterStatus, Statuses, check_cluster, cluster_status};
pub use commands::installation::ask_nodes;
pub use commands::overview::{Overview, Team, Totals, WaitingPod, cluster_overview};
pub use commands::pool_commands::PoolCommand;
pub use commands::uninstall::{Uninstall, prepare_uninstall};
pub use metrics::Metrics;
pub use scheduler::{cache, decisions, explanation, preemption};
pub use server::{Options, run};
