//! The options that choose between this machine and a cluster.

use clap::Args;
use std::path::Path;

#[derive(Args)]
pub struct Scope {
    /// For all nodes of the cluster that kubectl would use, in place of this machine
    #[arg(long)]
    cluster: bool,
    /// Where the chart is installed. By default it is looked for
    #[arg(long, short)]
    pub namespace: Option<String>,
}

/// kubectl takes the binary for a plugin when it is named `kubectl-gpuslice`.
pub fn is_kubectl_plugin() -> bool {
    std::env::args_os().next().is_some_and(|program| Path::new(&program).ends_with("kubectl-gpuslice"))
}

impl Scope {
    pub fn is_cluster(&self) -> bool {
        self.cluster || self.namespace.is_some() || is_kubectl_plugin()
    }
}
