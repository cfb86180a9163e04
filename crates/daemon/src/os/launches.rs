//! How a process was started, and beside which others, from `/proc`. All of it may block.

use super::processes::{ProcessId, arguments};
use super::sync::since_boot;
use gpuslice_admin::command_label;
use procfs::process::Process;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;

/// Each launcher's variables for the number of ranks on this machine, and for the rank among those:
/// torchrun and its like, Open MPI, MPICH and MVAPICH.
const RANK_VARIABLES: [[&str; 2]; 4] = [
    ["LOCAL_WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["MPI_LOCALNRANKS", "MPI_LOCALRANKID"],
    ["MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"],
];
/// NVIDIA's services that start CUDA.
const SERVICES: [&str; 5] =
    ["nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nv-hostengine", "nvvs", "dcgm-exporter"];
/// So many scripts may stand between a launcher and a rank.
const MOST_WRAPPERS: usize = 2;
/// More children than this are a sweep.
const MOST_PEERS: usize = 64;

/// A process as it was at its start.
#[derive(Debug, Clone)]
pub struct Started {
    pub id: ProcessId,
    pub label: String,
    pub process_group: i32,
    pub visible: Option<String>,
    /// Its rank and the number of ranks on this machine, where a launcher has said that there are several.
    pub rank: Option<(usize, usize)>,
}

/// The processes that one parent has started side by side.
#[derive(Debug, Clone)]
pub struct Launch {
    pub launcher: ProcessId,
    pub process_group: i32,
    /// With the one that was asked about.
    pub children: Vec<Started>,
}

/// A user could give any program such a name, so its file must be root's.
pub fn is_service(pid: i32) -> bool {
    let link = format!("/proc/{pid}/exe");
    let name = std::fs::read_link(&link).ok().and_then(|file| Some(file.file_name()?.to_str()?.to_string()));
    name.is_some_and(|name| SERVICES.contains(&&*name))
        && std::fs::metadata(link).is_ok_and(|file| file.uid() == 0)
}

impl Started {
    pub fn read(id: ProcessId) -> Option<Self> {
        let process = Process::new(id.pid).ok()?;
        let environment = process.environ().unwrap_or_default();
        let text = |name: &str| Some(environment.get(OsStr::new(name))?.to_string_lossy().into_owned());
        let number = |name: &str| text(name)?.trim().parse().ok();
        let rank = RANK_VARIABLES.iter().find_map(|[count, own]| Some((number(own)?, number(count)?)));
        Some(Self {
            id,
            label: command_label(&arguments(id.pid)),
            process_group: process.stat().ok()?.pgrp,
            visible: text("CUDA_VISIBLE_DEVICES"),
            rank: rank.filter(|(_, count)| *count > 1),
        })
    }

    pub fn age_in_millis(&self) -> u64 {
        since_boot().saturating_sub(self.id.started * 1000 / procfs::ticks_per_second())
    }
}

fn only_child(parent: ProcessId) -> Option<ProcessId> {
    <[_; 1]>::try_from(parent.children()).ok().map(|[child]| child)
}

impl Launch {
    /// Of its nearest ancestor that has several children, and the same user.
    pub fn of(process: ProcessId) -> Option<Self> {
        let user = process.user()?;
        let ancestors =
            process.lineage().skip(1).take(MOST_WRAPPERS + 1).take_while(|above| above.user() == Some(user));
        let (wrappers, launcher) = ancestors.enumerate().find(|(_, above)| only_child(*above).is_none())?;
        let children = Some(launcher.children()).filter(|children| children.len() <= MOST_PEERS)?;
        // A wrapper that has not started its program yet stands for it.
        let unwrapped = |child| (0..wrappers).fold(child, |parent, _| only_child(parent).unwrap_or(parent));
        Some(Self {
            launcher,
            process_group: Started::read(launcher)?.process_group,
            children: children.into_iter().map(unwrapped).filter_map(Started::read).collect(),
        })
    }
}
