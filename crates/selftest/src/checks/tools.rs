//! Checks what NVIDIA's own tools show inside a slice.

use super::slice::QUOTA_MIB;
use crate::report::SKIPPED;
use anyhow::{Result, ensure};
use gpuslice_bench::{process::Process, stage::Stage};
use std::time::Duration;

const LIMIT: Duration = Duration::from_secs(15);

/// `nvidia-smi` takes its list of processes from a private part of NVML, so that list is recorded and not judged.
pub fn nvidia_smi(stage: &Stage) -> Result<String> {
    if stage.status.simulated || Process::start(stage.bare("nvidia-smi").arg("--help")).is_err() {
        return Ok(format!("{SKIPPED}, as it needs a real card and nvidia-smi"));
    }
    let ask = |query: &str| {
        let mut command = stage.slice(QUOTA_MIB, None);
        Process::start(command.args(["nvidia-smi", query, "--format=csv,noheader,nounits"]))?.finish(LIMIT)
    };
    let mut neighbour = Process::start(&mut stage.own_in_slice(QUOTA_MIB, None, &["probe", "hold", "64"]))?;
    ensure!(neighbour.first_line::<bool>()?, "the other tenant was refused its memory");
    let memory = ask("--query-gpu=memory.total,memory.used")?;
    ensure!(memory.trim() == format!("{QUOTA_MIB}, 0"), "its total and use are {}", memory.trim());
    let processes = ask("--query-compute-apps=pid")?.lines().count();
    Ok(format!("the slice's memory, and {processes} of others' processes"))
}
