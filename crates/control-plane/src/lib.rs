//! The cluster's side of Kubernetes: the webhook and the scheduler extender, and the commands for operators.

mod admission;
pub mod cache;
mod certificate;
pub mod decisions;
mod eviction;
mod extender;
mod inspection;
mod installation;
mod metrics;
mod ownership;
mod pool_commands;
mod pool_template;
pub mod preemption;
mod server;
mod state;
mod uninstall;
mod webhook;

pub use inspection::{Checks, Statuses, check_cluster, cluster_status};
pub use pool_commands::PoolCommand;
pub use server::{Options, run};
pub use uninstall::prepare_uninstall;
