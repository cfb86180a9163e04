//! Checks what the driver offers beyond a plain card: compute modes, its own memory limit, MPS and MIG.

use crate::report::{Report, SKIPPED};
use anyhow::{Context, Result, ensure};
use gpuslice_admin::api::{Card, StatusResponse, StopRequest};
use gpuslice_bench::{deadline, process::Process, stage::Stage};
use gpuslice_daemon::{NVML_FILE, cgroup_beside_this_process};
use nix::unistd::geteuid;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, process::Command};

const METHOD: &str = "It changes no mode and makes no MIG instance, so it tries what the machine has.";
const QUOTA_MIB: usize = 2048;
const PATIENCE: Duration = Duration::from_secs(15);

fn await_status(
    stage: &Stage,
    what: &str,
    holds: impl Fn(&StatusResponse) -> bool,
) -> Result<StatusResponse> {
    let began = Instant::now();
    loop {
        let status = stage.client()?.status()?;
        if holds(&status) {
            return Ok(status);
        }
        ensure!(!deadline::is_over(began, PATIENCE), "this never came: {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

fn own_card<'a>(stage: &Stage, status: &'a StatusResponse) -> Option<&'a Card> {
    status.cards.iter().find(|card| card.uuid == stage.card.uuid)
}

/// One of our probes, in a slice of `QUOTA_MIB` on that card.
fn probe_on(stage: &Stage, card: &Card, options: &[&str], words: &[&str]) -> Command {
    let mut command = stage.own_bare(&["run", &format!("--memory={QUOTA_MIB}Mi")]);
    command.env("CUDA_VISIBLE_DEVICES", &card.uuid).args(options);
    command.arg("--").arg(&stage.program).arg("probe").args(words);
    command
}

/// A slice on `card` must be granted a quarter of its quota, and be refused twice its quota.
fn check_quota(stage: &Stage, card: &Card) -> Result<()> {
    let gets = |mib: usize| {
        await_status(stage, "the last tenant's end", |status| status.tenants.is_empty())?;
        Process::start(&mut probe_on(stage, card, &[], &["hold", &mib.to_string()]))?.first_line::<bool>()
    };
    ensure!(gets(QUOTA_MIB / 4)?, "it was refused memory within its quota");
    ensure!(!gets(QUOTA_MIB * 2)?, "it got twice its quota");
    Ok(())
}

fn compute_modes(stage: &Stage) -> Result<String> {
    let describe = |card: &Card| {
        let lacks = Vec::from_iter(card.unsupported.iter().map(|sign| format!(", no {sign}")));
        format!("card {}: {}{}", card.index, card.compute_mode, lacks.concat())
    };
    let status = stage.client()?.status()?;
    let takes_one_tenant = |card: &&Card| card.compute_mode == "exclusive" && card.mps_runs_all.is_none();
    for card in status.cards.iter().filter(takes_one_tenant) {
        let mut first = Process::start(&mut probe_on(stage, card, &[], &["hold", "1"]))?;
        ensure!(first.first_line::<bool>()?, "card {} refused its first tenant", card.index);
        let second = probe_on(stage, card, &[], &["start"]).output()?;
        let is_explained = String::from_utf8_lossy(&second.stderr).contains("exclusive");
        ensure!(!second.status.success() && is_explained, "card {} took a second tenant", card.index);
    }
    Ok(Vec::from_iter(status.cards.iter().map(describe)).join("; "))
}

/// Returns None where the machine or the user cannot have one.
fn make_cgroup() -> Option<PathBuf> {
    let cgroup = cgroup_beside_this_process(&format!("selftest-{}", std::process::id()))?;
    if !geteuid().is_root() {
        return None;
    }
    fs::create_dir(&cgroup).ok()?;
    Some(cgroup)
}

fn driver_limit(stage: &Stage) -> Result<String> {
    let branch = stage.status.driver_version.split('.').next().and_then(|branch| branch.parse::<u32>().ok());
    if branch < Some(615) {
        return Ok(format!("{SKIPPED}, as it came with driver 615"));
    }
    let Some(cgroup) = make_cgroup() else {
        return Ok(format!("{SKIPPED}, as it needs root and a cgroup of version 2"));
    };
    let nvml = Path::new(stage.status.simulator.as_deref().unwrap_or_default()).join(NVML_FILE);
    // Only the machine's own daemon gives jobs cgroups, so this is the trial that it would make.
    let mut trial = stage.own_bare(&["try-memory-limit"]);
    trial.arg(nvml).arg(&stage.card.uuid).arg(&cgroup);
    let outcome = Process::start(&mut trial).and_then(|mut trial| trial.finish(PATIENCE));
    fs::remove_dir(&cgroup)?;
    outcome?;
    Ok("a program without the shim is held to its limit, and gets more once that is raised".into())
}

/// One client is stopped in the midst of its work, and the other must go on.
fn check_ending(stage: &Stage) -> Result<()> {
    let puppet = |name| Process::start(&mut probe_on(stage, &stage.card, &["--name", name], &["puppet"]));
    let mut stays = puppet("stays")?;
    let mut goes = puppet("goes")?;
    stays.ask::<(bool, u64)>("launch", PATIENCE)?;
    goes.ask::<(bool, u64)>("launch", PATIENCE)?;
    goes.tell("churn")?;
    let are_clients = |status: &StatusResponse| {
        let is_audited =
            status.tenants.iter().flat_map(|tenant| &tenant.slices).all(|slice| slice.unchecked.is_none());
        is_audited && own_card(stage, status).is_some_and(|card| card.mps_runs_all == Some(true))
    };
    await_status(stage, "NVML's listing both as clients of MPS", are_clients)?;
    std::thread::sleep(Duration::from_secs(2));
    stage.client()?.stop(StopRequest { name: "goes".into(), ..StopRequest::default() })?;
    await_status(stage, "the end of a stopped client", |status| status.tenants.len() == 1)?;
    stays.ask::<(bool, u64)>("launch", PATIENCE).map(drop).context("the other client has not survived")
}

fn under_parallel(stage: &Stage) -> Result<String> {
    let count = |options: &[&str]| {
        Process::start(&mut probe_on(stage, &stage.card, options, &["multiprocessors"]))?
            .answer::<u32>(PATIENCE)
    };
    let all = count(&[])?;
    let quarter = count(&["--core=25"])?;
    ensure!(quarter * 3 <= all, "a share of 25 has {quarter} of {all} multiprocessors");
    check_quota(stage, &stage.card)?;
    check_ending(stage)?;
    Ok(format!(
        "a share of 25 has {quarter} of {all} multiprocessors; quotas hold; a stopped client harms no other"
    ))
}

fn mps(stage: &Stage) -> Result<String> {
    stage.settle()?;
    match stage.parallel() {
        Ok(_mps) => under_parallel(stage),
        Err(refusal) => Ok(format!("{SKIPPED}, as {refusal}")),
    }
}

fn mig(stage: &Stage) -> Result<String> {
    let Some(instance) = stage.status.cards.iter().find(|card| card.parent.is_some()) else {
        return Ok(format!("{SKIPPED}, as no card has an instance"));
    };
    check_quota(stage, instance)?;
    Ok(format!("a slice of {} is held to its quota", instance.name))
}

pub fn record(stage: &Stage, report: &mut Report) -> Result<()> {
    report.table("Modes", METHOD, ["Mechanism", "Result"])?;
    report.check("Compute modes", || compute_modes(stage))?;
    report.check("The driver's memory limit", || driver_limit(stage))?;
    report.check("MPS", || mps(stage))?;
    report.check("MIG", || mig(stage))
}
