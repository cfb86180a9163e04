//! The trial of a limit. A child of the daemon, with no shim, limits its own cgroup and runs into that.

use crate::error::{Error, OnPath};
use crate::gpu::driver::CUDA_FILE;
use crate::gpu::library::start_nvml;
use crate::gpu::reading::{in_words, memory_of};
use crate::gpu::trials::Trial;
use crate::os::cgroups::Removal;
use crate::os::{nvml::LimitCalls, trial_program};
use gpuslice_admin::environment::leave_slice;
use nvml_wrapper::Device;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const BLOCK: u64 = 32 << 20;

pub fn start(nvml: &Path, card_uuid: &str, cgroup: PathBuf) -> Result<Trial, Error> {
    fs::create_dir_all(&cgroup).on("create", &cgroup)?;
    // The daemon's file may have been replaced, and this link still leads to the running program.
    let program = Path::new("/proc/self/exe");
    let mut command = Command::new(program);
    leave_slice(&mut command);
    command.arg("try-memory-limit").arg(nvml).arg(card_uuid).arg(&cgroup);
    command.env("CUDA_VISIBLE_DEVICES", card_uuid);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    let removal = Removal(vec![cgroup]);
    Ok(Trial { child: command.spawn().on("start", program)?, _belongings: Box::new(removal) })
}

fn run_into_limit(calls: &LimitCalls, device: &Device, cgroup: &Path, cuda: &Path) -> Result<(), String> {
    let failed = |cause| in_words(&cause);
    // The driver does not count what was taken before a cgroup's first limit.
    let generous = memory_of(device).map_err(failed)?.total / 2;
    calls.set(device, cgroup, generous).map_err(failed)?;
    let driver = trial_program::load(cuda)?;
    trial_program::initialize(driver)?;
    trial_program::open_context(driver)?;
    let used = calls.used(device, cgroup).map_err(failed)?;
    calls.set(device, cgroup, used + BLOCK / 2).map_err(failed)?;
    if trial_program::allocate(driver, BLOCK as usize).is_ok() {
        return Err("the driver gave it memory beyond its limit".into());
    }
    // Success under a higher limit shows that the limit caused the refusal, and that a slice can grow.
    calls.set(device, cgroup, generous).map_err(failed)?;
    trial_program::allocate(driver, BLOCK as usize).map(drop)
}

/// Runs in the child: enters the cgroup, runs into a limit there, and clears that limit again.
pub fn try_memory_limit(nvml_path: PathBuf, card_uuid: &str, cgroup: &Path) -> Result<(), String> {
    let entered = fs::write(cgroup.join("cgroup.procs"), std::process::id().to_string());
    entered.map_err(|cause| format!("cannot enter {cgroup:?}: {cause}"))?;
    let calls = LimitCalls::find(&nvml_path).ok_or("the driver has no such limits")?;
    let (nvml, ..) = start_nvml(nvml_path.clone()).map_err(|cause| in_words(&cause))?;
    let device = nvml.device_by_uuid(card_uuid).map_err(|cause| in_words(&cause))?;
    let outcome = run_into_limit(&calls, &device, cgroup, &nvml_path.with_file_name(CUDA_FILE));
    let cleared = calls.clear(&device, cgroup).map_err(|cause| in_words(&cause));
    outcome.and(cleared)
}
