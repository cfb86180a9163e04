//! Checks that run inside a slice. None depends on speed: a hang is caught by the caller's deadline.

mod compute;
mod memory;
pub mod sharing;

use crate::report::SKIPPED;
use crate::routes::ROUTES;
use anyhow::{Context, Result};
use gpuslice_bench::gpu::{self, Gpu, MIB};
use gpuslice_bench::process::Process;
use gpuslice_bench::workers::launch_cost::past_shim;
use nvml_wrapper::Nvml;
use std::{process::Command, sync::OnceLock};

pub const QUOTA_MIB: usize = 2048;
const QUOTA: usize = QUOTA_MIB * MIB;
const ROUTE_PREFIX: &str = "quota_holds_for_";

type Check = (&'static str, fn(&Gpu) -> Result<()>);

macro_rules! checks {
    ($($name:ident),* $(,)?) => {
        pub const CHECKS: &[super::Check] = &[$((stringify!($name), $name)),*];
    };
}
use checks;

fn all() -> impl Iterator<Item = &'static Check> {
    memory::CHECKS.iter().chain(sharing::CHECKS).chain(compute::CHECKS)
}

pub fn names() -> impl Iterator<Item = String> {
    let routes = ROUTES.iter().map(|route| format!("{ROUTE_PREFIX}{}", route.name));
    routes.chain(all().map(|(name, _)| name.to_string()))
}

pub fn run_here(name: &str) -> Result<()> {
    if let Some(route) = ROUTES.iter().find(|route| name.strip_prefix(ROUTE_PREFIX) == Some(route.name)) {
        let before = used_on_card()?;
        return memory::quota_holds(&Gpu::open()?, route, before);
    }
    let (check, gpu) = (all().find(|check| check.0 == name).context("no such check")?.1, Gpu::open()?);
    if gpu::if_present(check(&gpu))?.is_none() {
        print!("{SKIPPED}, as this driver is too old to have the calls");
    }
    Ok(())
}

/// The truth that the ledger is held against. It assumes that nothing else on the card changes.
pub fn used_on_card() -> Result<usize> {
    static NVML: OnceLock<Nvml> = OnceLock::new();
    let nvml = match NVML.get() {
        Some(nvml) => nvml,
        None => Nvml::init().map(|nvml| NVML.get_or_init(|| nvml))?,
    };
    // Outside a slice the card is named by its UUID, and inside one it is the first.
    let card =
        nvml.device_by_uuid(std::env::var("CUDA_VISIBLE_DEVICES")?).or_else(|_| nvml.device_by_index(0))?;
    let mut memory = [0; 3];
    // SAFETY: this is the query's type; it writes the total, the free and the used.
    let code = unsafe {
        past_shim::<unsafe extern "C" fn(usize, *mut [usize; 3]) -> i32>(c"nvmlDeviceGetMemoryInfo")?(
            card.handle() as usize,
            &mut memory,
        )
    };
    anyhow::ensure!(code == 0, "NVML gave error {code}");
    Ok(memory[2])
}

/// A sibling process with a context and `mib` more.
pub fn start_holder(mib: usize) -> Result<Process> {
    let mut holder =
        Process::start(Command::new(std::env::current_exe()?).args(["probe", "hold", &mib.to_string()]))?;
    anyhow::ensure!(holder.first_line::<bool>()?, "a sibling was refused {mib} MiB");
    Ok(holder)
}
