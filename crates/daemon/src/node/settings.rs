//! What a daemon is started with.

use crate::audit::violations::OnViolation;
use gpuslice_allocation::Strategy;
use gpuslice_sim::Simulated;
use gpuslice_timeshare::Rules;
use std::{net::SocketAddr, path::PathBuf};

#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// Empty for the machine's own cards.
    pub simulate: Vec<Simulated>,
    /// NVML's file, where the loader would not find it.
    pub nvml: Option<PathBuf>,
    /// Where the host's file system is mounted, if not at the root.
    pub host_root: Option<PathBuf>,
    /// For CDI specs, in place of the usual one.
    pub cdi_folder: Option<PathBuf>,
    pub rules: Rules,
    pub placement: Strategy,
    pub on_violation: OnViolation,
    /// Where Prometheus may read.
    pub metrics: Option<SocketAddr>,
    pub role: Role,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Role {
    /// Started by hand or by systemd.
    #[default]
    Foreground,
    /// Started by `run`. It logs to a file, and ends when it is idle.
    OnDemand,
    /// Part of `gpuslice node`, which tells it of pods.
    Kubernetes,
}
