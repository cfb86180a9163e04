//! The kubelet's device plugin protocol, its other sockets and its checkpoint.

pub mod checkpoint;
pub mod client;
pub mod plugin;
pub mod sockets;
