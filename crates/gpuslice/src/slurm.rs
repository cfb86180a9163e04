//! `gpuslice slurm-task-prolog`. Slurm runs it before each task, and takes variables from what it prints.

use anyhow::{Result, ensure};
use gpuslice_admin::environment::enter_slice;
use gpuslice_admin::{Application, Client, Home, Tenure};
use gpuslice_allocation::Memory;
use gpuslice_daemon::visible_uuids;
use std::{env, num::NonZeroU32, process::Command, time::Duration};

/// The job before may still be ending.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
const MPS_PERCENT: &str = "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE";

fn number(name: &str) -> Option<u32> {
    env::var(name).ok()?.trim().parse().ok().filter(|number| *number > 0)
}

/// In millionths of a card. None for a job that has no part of one.
fn part_of_card(shards_per_card: NonZeroU32) -> Option<u32> {
    let of_shards = number("SLURM_SHARDS_ON_NODE")
        .map(|shards| u64::from(shards) * 1_000_000 / u64::from(shards_per_card.get()));
    let of_mps = || number(MPS_PERCENT).map(|percent| u64::from(percent) * 10_000);
    of_shards.or_else(of_mps).map(|part| part.min(1_000_000) as u32)
}

/// Under a device cgroup Slurm numbers the job's own cards, so they go to the daemon by UUID.
fn cards(home: &Home) -> Option<String> {
    let list = env::var("CUDA_VISIBLE_DEVICES").ok()?;
    let simulator =
        Client::connect(home).and_then(|client| client.status()).ok().and_then(|status| status.simulator);
    let uuids = visible_uuids(simulator.as_deref()).unwrap_or_default();
    let named = list
        .split(',')
        .map(|entry| entry.parse().ok().and_then(|index: usize| uuids.get(index)).map_or(entry, |uuid| uuid));
    Some(Vec::from_iter(named).join(","))
}

/// All tasks of a job on this node share one slice.
pub fn task_prolog(home: &Home, shards_per_card: NonZeroU32) -> Result<String> {
    let Some((job, part)) = number("SLURM_JOB_ID").zip(part_of_card(shards_per_card)) else {
        let is_unknown = env::var(MPS_PERCENT).is_ok_and(|percent| percent == "0");
        ensure!(
            !is_unknown,
            "Slurm gives this job 0% of a card; it does that where one node has both shard and mps"
        );
        return Ok(String::new());
    };
    let application = Application {
        name: Some(format!("slurm-{job}").parse()?),
        memory: Some(Memory::millionths(part)?),
        core: Some((part / 10_000).max(1).try_into()?),
        candidates: cards(home),
        request_id: Some(format!("slurm {job}")),
        for_parent: true,
        wait: true,
        ..Application::for_command(&[env::var("SLURM_JOB_NAME").unwrap_or_default()])
    };
    let (_, admitted) = Client::book(home, application, Tenure::Process, Some(LONGEST_WAIT), |_| {})?;
    let mut task = Command::new("");
    enter_slice(&mut task, &admitted);
    let lines = task
        .get_envs()
        .filter_map(|(name, value)| Some(format!("export {}={}\n", name.display(), value?.display())));
    Ok(lines.collect())
}
