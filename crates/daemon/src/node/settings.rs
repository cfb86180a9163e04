//! The settings that a daemon is started with, and how long it is to run.

use crate::config::file::Config;
use gpuslice_timeshare::Rules;
use std::path::PathBuf;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    pub config: Config,
    /// NVML's file, where the loader would not find it.
    pub nvml: Option<PathBuf>,
    /// Where the host's file system is mounted, if not at the root.
    pub host_root: Option<PathBuf>,
    /// The host's folder with the driver's libraries, where that is none of the usual ones.
    pub host_driver: Option<PathBuf>,
    /// The node's name in the cluster. Simulated cards take their UUIDs from it.
    pub node_name: Option<String>,
    /// A pool's rules, in place of the policy in `config`.
    pub rules: Option<Rules>,
    pub role: Role,
    /// Where the history is kept, if not in the state folder.
    pub history: Option<gpuslice_admin::Home>,
}

impl Settings {
    pub fn rules(&self) -> Rules {
        self.rules.unwrap_or(Rules { policy: self.config.policy.unwrap_or_default(), ..Rules::default() })
    }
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

pub struct Life {
    pub role: Role,
    /// Nobody is admitted any more.
    pub is_closing: bool,
}
