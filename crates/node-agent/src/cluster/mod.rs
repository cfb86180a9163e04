//! The agent's reads from the API server, and its writes there.

pub mod cache;
pub mod platform;
pub mod publish;
pub mod quotas;
pub mod snapshot;
pub mod volcano;
