//! What the command line does on this machine: it calls the daemon, starts one, and checks on it.

pub mod auto;
pub mod checks;
pub mod connection;
pub mod environment;
