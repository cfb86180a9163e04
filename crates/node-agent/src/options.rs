//! The agent's command line.

use crate::containers::handover::Way;
use gpuslice_daemon::config::simulation::Simulation;
use std::{net::SocketAddr, path::PathBuf};

#[derive(Debug, Clone, clap::Args)]
pub struct Options {
    /// This node's name in the cluster
    #[arg(long)]
    pub name: String,
    /// This pod's name. `status --cluster` reads the key to the agent's pages from its annotation
    #[arg(long)]
    pub pod: Option<String>,
    /// Simulate these cards in place of the machine's own
    #[arg(long, value_name = "CARDS", value_delimiter = ',')]
    pub simulate: Vec<Simulation>,
    /// How containers get the driver
    #[arg(long, value_name = "WAY", default_value = "mounts")]
    pub handover: Way,
    /// Where the host's file system is mounted
    #[arg(long, value_name = "FOLDER", default_value = "/")]
    pub host_root: PathBuf,
    /// The host's folder that holds libnvidia-ml.so, where it is none of the usual ones
    #[arg(long, value_name = "FOLDER")]
    pub driver_folder: Option<PathBuf>,
    /// The kubelet's folder
    #[arg(long, value_name = "FOLDER", default_value = "/var/lib/kubelet")]
    pub kubelet: PathBuf,
    /// As for `daemon`
    #[arg(long, value_name = "ACTION", default_value = "protect")]
    pub on_violation: gpuslice_daemon::OnViolation,
    /// As for `daemon`. It must have the same path on the host
    #[arg(long, value_name = "FOLDER")]
    pub runtime_folder: Option<PathBuf>,
    /// Where to answer Prometheus and probes
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:2112")]
    pub metrics: SocketAddr,
}
