//! The daemon's sockets, its thread for the node, and its life from start to end.

pub mod admin;
pub mod auto;
pub mod connections;
pub mod daemon;
mod growth;
pub mod handle;
