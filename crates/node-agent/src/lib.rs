//! `gpuslice node`: the daemon, with the device plugin and the DRA driver that offer its cards to Kubernetes.

mod agent;
mod api;
mod checks;
mod cluster;
mod containers;
mod dra;
#[allow(unsafe_code)]
mod host;
mod kubelet;
mod lifecycle;
mod options;
mod reconcile;
mod state_folder;
#[cfg(test)]
mod tests;
mod web;

pub use containers::nested::run_nested;
pub use lifecycle::run;
pub use options::Options;
