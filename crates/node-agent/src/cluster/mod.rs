//! The API server: what the node reads from it, and what it writes there.

pub mod cache;
pub mod platform;
pub mod publish;
pub mod quotas;
pub mod snapshot;
pub mod volcano;
