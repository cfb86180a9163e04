//! The edits that give a container a slice, in the form of a CDI spec.

use gpuslice_abi::{CONTAINER_FOLDER, USAGE_FILE};
use serde::{Deserialize, Serialize};
use std::path::Path;

/// The content of a container's `/etc/ld.so.preload`.
pub const PRELOAD_LIST: &str = "/run/gpuslice/libgpuslice.so\n";
/// Images set this variable to "all", which NVIDIA's toolkit would obey if it is the runtime.
pub const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    pub container_path: String,
    pub host_path: String,
    pub options: Vec<String>,
}

/// The host's root, writable. The path means the same in the agent's pod and on the host, which share their pids.
pub const HOST_ROOT: &str = "/proc/1/root";

/// Spells a path as the host does.
/// The agent may reach a folder through `HOST_ROOT`, and a runtime cannot mount from there.
pub fn for_runtime(path: &Path) -> std::path::PathBuf {
    path.strip_prefix(HOST_ROOT).map_or(path.into(), |rest| Path::new("/").join(rest))
}

impl Mount {
    pub fn new(container_path: impl Into<String>, host_path: &Path, read_only: bool) -> Self {
        let options = vec!["rbind".into(), if read_only { "ro" } else { "rw" }.into()];
        Self {
            container_path: container_path.into(),
            host_path: for_runtime(host_path).display().to_string(),
            options,
        }
    }

    pub fn is_read_only(&self) -> bool {
        self.options.iter().any(|option| option == "ro")
    }

    pub fn of_slice(preload_list: &Path, shim: &Path, tenant: &Path) -> [Self; 4] {
        [
            Self::new("/etc/ld.so.preload", preload_list, true),
            Self::new(PRELOAD_LIST.trim_end(), shim, true),
            Self::new(CONTAINER_FOLDER, tenant, true),
            Self::new(format!("{CONTAINER_FOLDER}/{USAGE_FILE}"), &tenant.join(USAGE_FILE), false),
        ]
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: String,
    pub host_path: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Edits {
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    pub mounts: Vec<Mount>,
}
