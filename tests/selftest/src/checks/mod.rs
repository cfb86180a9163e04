//! Checks that run inside a slice. None depends on speed: a hang is caught by the caller's deadline.

mod compute;
mod memory;

use crate::routes::ROUTES;
use anyhow::{Context, Result};
use gpuslice_bench::gpu::{self, Gpu, MIB};
use gpuslice_bench::stage::Process;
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
    memory::CHECKS.iter().chain(compute::CHECKS)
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
    all().find(|check| check.0 == name).context("no such check")?.1(&Gpu::open()?)
}

/// The truth that the ledger is held against. It assumes that nothing else on the card changes.
pub fn used_on_card() -> Result<usize> {
    static NVML: OnceLock<Nvml> = OnceLock::new();
    let nvml = match NVML.get() {
        Some(nvml) => nvml,
        None => Nvml::init().map(|nvml| NVML.get_or_init(|| nvml))?,
    };
    Ok(nvml.device_by_uuid(std::env::var("CUDA_VISIBLE_DEVICES")?)?.memory_info()?.used as usize)
}

pub fn hold(mib: usize) -> Result<()> {
    let _gpu = Gpu::open()?;
    gpuslice_bench::workers::report(&gpu::allocate(mib * MIB).is_ok())?;
    Ok(std::io::read_to_string(std::io::stdin()).map(drop)?)
}

/// A sibling process with a context and `mib` more.
pub fn start_holder(mib: usize) -> Result<Process> {
    let mut holder =
        Process::start(Command::new(std::env::current_exe()?).args(["probe", "hold", &mib.to_string()]))?;
    anyhow::ensure!(holder.first_line::<bool>()?, "a sibling was refused {mib} MiB");
    Ok(holder)
}
