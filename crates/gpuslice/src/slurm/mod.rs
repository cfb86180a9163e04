//! `gpuslice slurm-task-prolog`. Slurm runs it before each task, and does what its lines say.

mod allocation;

use anyhow::{Context, Result, ensure};
use gpuslice_admin::environment::{enter_slice, folder_variable, leave_slice};
use gpuslice_admin::{Application, Client, Home, Tenure, api::SLURM_REQUEST};
use gpuslice_allocation::Memory;
use gpuslice_daemon::visible_uuids;
use std::io::{self, Write};
use std::process::{Command, ExitCode};
use std::{env, num::NonZeroU32, time::Duration};

/// A job waits for room, since the job before it may still be ending.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
/// A step that has a part of a card has one of these. So may a job that was submitted from such a step.
const SIGNS_OF_A_PART: [&str; 2] = ["SLURM_SHARDS_ON_NODE", "CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"];
/// The job that the slice in the environment belongs to.
const JOB_VARIABLE: &str = "GPUSLICE_SLURM_JOB";
const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";

/// Returns the cards' UUIDs, one a line. This must run outside any slice, since inside one NVML shows only its cards.
pub fn visible_cards(home: &Home) -> Result<String> {
    // Where no daemon answers, the cards are taken to be real.
    let status = Client::connect(home).and_then(|client| client.status());
    let simulator = status.ok().and_then(|status| status.simulator);
    Ok(visible_uuids(simulator.as_deref()).context("NVML does not start")?.join("\n"))
}

/// Under a device cgroup Slurm numbers the job's own cards, so its card goes to the daemon by UUID.
fn card() -> Result<String> {
    let named = env::var(VISIBLE_DEVICES).context("Slurm names no card in CUDA_VISIBLE_DEVICES")?;
    let Ok(index) = named.trim().parse::<usize>() else { return Ok(named) };
    let mut list = Command::new(env::current_exe()?);
    leave_slice(list.arg("visible-cards"));
    let uuids = String::from_utf8(list.output()?.stdout)?;
    let uuid = uuids.lines().nth(index).filter(|uuid| !uuid.is_empty());
    Ok(uuid.with_context(|| format!("NVML does not show the job its card {index}"))?.into())
}

/// Returns the job's part of a card in millionths, or None if it has no such part.
fn part_of_card(job: u32, units_per_card: NonZeroU32) -> Result<Option<u32>> {
    let node = env::var("SLURMD_NODENAME").context("SLURMD_NODENAME is not set")?;
    let Some(units) = allocation::units_of(job, &node)? else { return Ok(None) };
    ensure!(
        !units.is_spread,
        "the job's shards lie on several cards, and a slice needs them on one; ask for at most {units_per_card}, or for whole cards"
    );
    let millionths = units.count.saturating_mul(1_000_000) / u64::from(units_per_card.get());
    Ok(Some(millionths.min(1_000_000) as u32))
}

/// All tasks and steps of a job on this node share one slice.
fn book(job: u32, part: u32, task: &mut Command) -> Result<()> {
    let application = Application {
        name: Some(format!("slurm-{job}").parse()?),
        memory: Some(Memory::millionths(part)?),
        core: Some((part / 10_000).max(1).try_into()?),
        candidates: Some(card()?),
        request_id: Some(format!("{SLURM_REQUEST}{job}")),
        for_parent: true,
        wait: true,
        ..Application::for_command(&[env::var("SLURM_JOB_NAME").unwrap_or_default()])
    };
    let reason_to_wait = std::cell::Cell::new(None);
    let on_wait = |reason: &str| reason_to_wait.set(Some(reason.to_string()));
    let booked = Client::book(&Home::locate()?, application, Tenure::Process, Some(LONGEST_WAIT), on_wait);
    let (_, admitted) = booked.map_err(|cause| match reason_to_wait.take() {
        Some(reason) => anyhow::anyhow!("the job has got no slice within a minute: {reason}"),
        None => cause.into(),
    })?;
    enter_slice(task, &admitted);
    task.env(JOB_VARIABLE, job.to_string());
    Ok(())
}

/// Returns the changes to the task's environment, as the variables of a command that is never run.
fn changes(units_per_card: NonZeroU32) -> Result<Command> {
    let mut task = Command::new("");
    let job = env::var("SLURM_JOB_ID").ok().and_then(|job| job.parse::<u32>().ok());
    let job = job.context("SLURM_JOB_ID is not set; only Slurm's TaskProlog runs this")?;
    let may_have_part = SIGNS_OF_A_PART.iter().any(|name| env::var_os(name).is_some());
    let part = if may_have_part { part_of_card(job, units_per_card)? } else { None };
    let is_inherited =
        env::var_os(folder_variable()).is_some() && env::var(JOB_VARIABLE) != Ok(job.to_string());
    match part {
        Some(part) => book(job, part, &mut task)?,
        None if is_inherited => {
            leave_slice(&mut task);
            task.env_remove(JOB_VARIABLE).env_remove(SIGNS_OF_A_PART[0]);
            // `leave_slice` removes this variable, but Slurm has set it anew for this job.
            if let Some(cards) = env::var_os(VISIBLE_DEVICES) {
                task.env(VISIBLE_DEVICES, cards);
            }
        }
        None => {}
    }
    Ok(task)
}

/// Slurm shows the user only lines that start with `print`.
pub fn task_prolog(units_per_card: NonZeroU32) -> Result<ExitCode> {
    let task = match changes(units_per_card) {
        Ok(task) => task,
        Err(cause) => {
            writeln!(io::stdout(), "print gpuslice: {}", crate::tables::plain(&format!("{cause:#}")))?;
            return Ok(ExitCode::FAILURE);
        }
    };
    for (name, value) in task.get_envs() {
        match value {
            Some(value) => writeln!(io::stdout(), "export {}={}", name.display(), value.display())?,
            None => writeln!(io::stdout(), "unset {}", name.display())?,
        }
    }
    Ok(ExitCode::SUCCESS)
}
