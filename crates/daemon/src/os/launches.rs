//! Reads from `/proc` how a process was started, and beside which others. Any call here may block.

use super::processes::{ProcessId, arguments};
use super::sync::since_boot;
use gpuslice_admin::command_label;
use procfs::process::Process;
use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;

/// Each launcher's variables for the number of ranks on this machine, and for the rank among those:
/// torchrun and its like, Open MPI, MPICH, MVAPICH, and older launchers of PyTorch.
const RANK_VARIABLES: [[&str; 2]; 5] = [
    ["LOCAL_WORLD_SIZE", "LOCAL_RANK"],
    ["OMPI_COMM_WORLD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"],
    ["MPI_LOCALNRANKS", "MPI_LOCALRANKID"],
    ["MV2_COMM_WORLD_LOCAL_SIZE", "MV2_COMM_WORLD_LOCAL_RANK"],
    ["WORLD_SIZE", "LOCAL_RANK"],
];
/// NVIDIA's services that start CUDA.
const SERVICES: [&str; 5] =
    ["nvidia-cuda-mps-control", "nvidia-cuda-mps-server", "nv-hostengine", "nvvs", "dcgm-exporter"];
/// So many programs may stand between a launcher and a rank.
const MOST_WRAPPERS: usize = 3;
/// More processes than this are a sweep.
const MOST_RELATIVES: usize = 128;
/// A loop starts its commands within so many milliseconds, and a person seldom does.
const ONE_GO: u64 = 3000;

/// A process as it was at its start.
#[derive(Debug, Clone)]
pub struct Started {
    pub id: ProcessId,
    pub label: String,
    pub process_group: i32,
    pub visible: Option<String>,
    /// The process's rank and the number of ranks on this machine, where a launcher has said that there are several.
    pub rank: Option<(usize, usize)>,
}

/// Processes that one launcher has started side by side, and that may be the ranks of one job.
#[derive(Debug, Clone)]
pub struct Launch {
    pub launcher: ProcessId,
    /// The peers include the process that was asked about, so there are at least two.
    pub peers: Vec<Started>,
}

/// Tells whether the process is one of NVIDIA's services.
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

    /// The process's start, in milliseconds since the boot.
    fn time(&self) -> u64 {
        self.id.started * 1000 / procfs::ticks_per_second()
    }

    pub fn age_in_millis(&self) -> u64 {
        since_boot().saturating_sub(self.time())
    }

    /// Without a launcher's variables, peers must run the same program, from one script or in one go. That leaves out
    /// commands that are typed one by one, and notebooks' kernels.
    fn is_peer_of(&self, other: &Self, launchers_group: i32) -> bool {
        if let Some((own, _)) = self.rank {
            return other.rank.is_some_and(|(rank, _)| rank != own);
        }
        let is_one_script = [self, other].iter().all(|process| process.process_group == launchers_group);
        self.label == other.label && (is_one_script || self.time().abs_diff(other.time()) <= ONE_GO)
    }
}

/// Returns the children for a `depth` of 1, the grandchildren for 2, and so on.
/// Returns None if a generation is too large.
fn descendants(ancestor: ProcessId, depth: usize) -> Option<Vec<ProcessId>> {
    let mut generation = vec![ancestor];
    for _ in 0..depth {
        generation = generation.iter().flat_map(ProcessId::children).collect();
        if generation.len() > MOST_RELATIVES {
            return None;
        }
    }
    Some(generation)
}

impl Launch {
    /// Finds the nearest ancestor under which the process has peers. Only its own user's processes count.
    pub fn of(own: &Started) -> Option<Self> {
        let user = own.id.user();
        let ancestors = own.id.lineage().enumerate().skip(1).take(MOST_WRAPPERS + 1);
        ancestors.take_while(|(_, above)| above.user() == user).find_map(|(depth, launcher)| {
            let group = Process::new(launcher.pid).ok()?.stat().ok()?.pgrp;
            let relatives = descendants(launcher, depth)?.into_iter().filter(|other| other.user() == user);
            let is_peer = |other: &Started| other.id == own.id || own.is_peer_of(other, group);
            let peers = Vec::from_iter(relatives.filter_map(Started::read).filter(is_peer));
            (peers.len() > 1).then_some(Self { launcher, peers })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_that_are_typed_one_by_one_are_no_peers_and_a_scripts_or_a_loops_are() {
        let started = |label: &str, process_group, seconds| Started {
            id: ProcessId { pid: 0, started: seconds * procfs::ticks_per_second() },
            label: label.into(),
            process_group,
            visible: None,
            rank: None,
        };
        assert!(started("train", 1, 0).is_peer_of(&started("train", 1, 60), 1));
        assert!(started("train", 2, 0).is_peer_of(&started("train", 3, 1), 1));
        assert!(!started("train", 2, 0).is_peer_of(&started("train", 3, 60), 1));
        assert!(!started("train", 1, 0).is_peer_of(&started("serve", 1, 0), 1));
    }
}
