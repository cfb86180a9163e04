//! Checks that run inside a slice. None depends on speed: a hang is caught by the caller's deadline.

mod compute;
mod memory;
pub mod sharing;
mod slice;
mod tools;

pub use slice::{start_holder, used_on_card};

use crate::report::{NOT_OURS, Report, SKIPPED};
use crate::routes::ROUTES;
use anyhow::{Context, Result, anyhow};
use gpuslice_bench::gpu::{self, Gpu};
use gpuslice_bench::{deadline, process::Process, stage::Stage};
use slice::{Check, QUOTA_MIB};
use std::{process::Command, time::Duration};

const ROUTE_PREFIX: &str = "quota_holds_for_";
const ONE_QUEUE_PREFIX: &str = "with_one_hardware_queue_";
const WITH_ONE_QUEUE: [&str; 2] =
    ["a_kernel_may_wait_for_one_not_yet_launched", "streams_and_threads_come_and_go"];
const LIMIT: Duration = Duration::from_secs(15);

fn all() -> impl Iterator<Item = &'static Check> {
    compute::CHECKS.iter().chain(memory::CHECKS).chain(sharing::CHECKS)
}

pub fn names() -> impl Iterator<Item = String> {
    let routes = ROUTES.iter().map(|route| format!("{ROUTE_PREFIX}{}", route.name));
    all().map(|(name, _)| name.to_string()).chain(routes)
}

pub fn run_here(name: &str) -> Result<()> {
    if let Some(route) = ROUTES.iter().find(|route| name.strip_prefix(ROUTE_PREFIX) == Some(route.name)) {
        let before = used_on_card()?;
        return memory::quota_holds(&Gpu::open()?, route, before);
    }
    let (_, check) = all().find(|check| check.0 == name).context("no such check")?;
    let outcome = check(&Gpu::open()?);
    if gpu::if_present(outcome)?.is_none() {
        print!("{SKIPPED}, as this driver is too old to have the calls");
    }
    Ok(())
}

/// `probe` is our own program, with or without a slice around it.
fn run_in_child(stage: &Stage, mut probe: Command, name: &str) -> Result<String> {
    stage.settle()?;
    let plain_name = name.strip_prefix(ONE_QUEUE_PREFIX);
    if plain_name.is_some() {
        probe.env("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    }
    probe.args(["probe", "check", plain_name.unwrap_or(name)]);
    Ok(Process::start(&mut probe)?.finish(LIMIT)?.trim().into())
}

/// Tells our fault from the check's or the driver's.
fn blame(in_slice: anyhow::Error, bare: Result<String>) -> Result<String> {
    match bare {
        Ok(_) => Err(anyhow!("{in_slice:#}; its calls work without the shim")),
        Err(_) if deadline::has_passed() => {
            Err(anyhow!("{in_slice:#}; no time was left to try without the shim"))
        }
        Err(bare) => Ok(format!("{NOT_OURS}: {bare:#}. In the slice: {in_slice:#}")),
    }
}

fn judge(stage: &Stage, name: &str) -> Option<Result<String>> {
    match run_in_child(stage, stage.own_in_slice(QUOTA_MIB, Some(50), &[]), name) {
        Ok(note) => Some(Ok(note)),
        Err(_) if deadline::has_passed() => None,
        Err(error) => Some(blame(error, run_in_child(stage, stage.own_bare(&[]), name))),
    }
}

pub fn record(stage: &Stage, report: &mut Report) -> Result<()> {
    let method =
        "Each runs in a slice of its own, with pacing on. One that fails is run again without the shim.";
    report.table("Driver checks", method, ["Check", "Result"])?;
    report.check("what nvidia-smi lists beside another tenant", || tools::nvidia_smi(stage))?;
    let with_one_queue = WITH_ONE_QUEUE.map(|name| format!("{ONE_QUEUE_PREFIX}{name}"));
    for name in with_one_queue.into_iter().chain(names()) {
        let result = if deadline::has_passed() { None } else { judge(stage, &name) };
        report.record(&name, result)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_ours_only_if_the_check_works_without_the_shim() {
        assert!(blame(anyhow!("hung"), Ok(String::new())).is_err());
        assert!(blame(anyhow!("hung"), Err(anyhow!("hung"))).unwrap().starts_with(NOT_OURS));
    }
}
