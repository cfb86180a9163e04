//! The `suspension` scenario: more notebooks than fit, used one after another, beside a busy resident tenant.

use super::results::WakesGot;
use crate::process::{Process, Running};
use crate::shares::bare_rate;
use crate::stage::Stage;
use crate::workers::launch_cost::median;
use anyhow::{Context, Result, ensure};
use gpuslice_daemon::now;
use std::time::Duration;

pub const NOTEBOOKS: usize = 6;
pub const NEIGHBOUR_CORE: u32 = 50;
const QUOTA_MIB: usize = 2560;
const DATA_MIB: usize = 1536;
/// Three notebooks fit in this much, with their contexts. The neighbour books the rest of the card.
const SHARED_MIB: usize = 7680;
const LONGEST_WAKE: Duration = Duration::from_secs(120);

/// Returns the driver's time for copying the notebook `woken` in, and others out since the last call.
/// `outs` keeps each notebook's count of moves out from one call to the next.
fn copying_seconds(stage: &Stage, woken: usize, outs: &mut [u64]) -> Result<f64> {
    let tenants = stage.client()?.status()?.tenants;
    let suspensions = tenants.iter().filter_map(|tenant| tenant.suspension.as_ref());
    let mut seconds = 0.0;
    for (number, (suspension, known_outs)) in suspensions.zip(outs).enumerate() {
        let out = suspension.moves_out.unwrap_or_default();
        if out.count > *known_outs {
            seconds += out.last_copy_seconds;
        }
        *known_outs = out.count;
        if number == woken {
            seconds += suspension.moves_in.unwrap_or_default().last_copy_seconds;
        }
    }
    Ok(seconds)
}

pub fn run(stage: &Stage) -> Result<WakesGot> {
    let stage = &stage.overbooked()?.map_err(anyhow::Error::msg)?;
    let load = ["worker", "load", "mid"];
    let whole = bare_rate(stage.own_bare(&load))?;
    stage.settle()?;
    let rest = stage.free_mib().checked_sub(SHARED_MIB).context("the card is too small")?;
    let mut neighbour = Running::start(&mut stage.own_in_slice(rest, Some(NEIGHBOUR_CORE), &load))?;
    neighbour.wait_until_ready()?;
    let start = |number| {
        let mut command = stage.suspendable(&format!("notebook-{number}"), QUOTA_MIB);
        let mut notebook =
            Process::start(command.arg(&stage.program).args(["worker", "notebook", &DATA_MIB.to_string()]))?;
        ensure!(notebook.first_line::<bool>()?, "a notebook was refused its memory");
        Ok(notebook)
    };
    let mut notebooks = (0..NOTEBOOKS).map(start).collect::<Result<Vec<_>>>()?;
    // The moves during the start are counted now, so that no wake is charged with them.
    let mut outs = [0; NOTEBOOKS];
    copying_seconds(stage, 0, &mut outs)?;
    let since = now();
    let mut failures = 0;
    let mut wakes = Vec::new();
    let mut added = Vec::new();
    for (number, notebook) in notebooks.iter_mut().enumerate() {
        let (went_well, micros): (bool, f64) = notebook.ask("work", LONGEST_WAKE)?;
        // The same work again shows what of that time was the wake.
        let (_, work_micros): (bool, f64) = notebook.ask("work", LONGEST_WAKE)?;
        failures += u32::from(!went_well);
        let wake_ms = (micros - work_micros) / 1e3;
        let copying_ms = copying_seconds(stage, number, &mut outs)? * 1e3;
        wakes.push(wake_ms);
        added.push(wake_ms - copying_ms);
    }
    let neighbour_share = neighbour.rate(since)? * 100.0 / whole;
    Ok(WakesGot { failures, wake_ms: median(wakes), beyond_copying_ms: median(added), neighbour_share })
}
