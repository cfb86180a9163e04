//! The scheduler extender: which node and cards a pod gets, and who makes room for it.

pub mod cache;
pub mod decisions;
pub mod eviction;
pub mod extender;
pub mod preemption;
