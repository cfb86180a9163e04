//! The scheduler extender: which node and cards a pod gets, and who makes room for it.

pub mod agents;
pub(crate) mod anti_affinity;
pub mod budgets;
pub mod cache;
pub mod decisions;
pub mod displacement;
pub mod eviction;
pub mod explanation;
pub mod extender;
pub mod fragmentation;
mod intake;
mod node_map;
pub mod preemption;
pub mod probing;
pub mod reminder;
pub mod suitability;
pub(crate) mod waiting;
pub(crate) mod watch_lag;
