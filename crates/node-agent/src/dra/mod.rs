//! Dynamic Resource Allocation: the cards as devices, and tenants for claims.

pub mod devices;
pub mod plugin;
mod position;
pub mod resource_slice;
pub mod sharing;
