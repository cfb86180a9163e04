//! The benchmark's figures, as a table of the report.

use crate::report::Report;
use anyhow::Result;
use gpuslice_bench::bench::{Extras, Plan, measure};
use gpuslice_bench::stage::Stage;
use std::path::Path;

/// Trials are shorter than the benchmark's own, since time on a card is scarce.
const SECONDS: u64 = 3;

/// The plots go to `page`.
pub fn record(stage: &Stage, extras: &Extras, page: &Path, report: &mut Report) -> Result<()> {
    let method =
        format!("Shares are work done, in percent of the same work on the bare card. Plots are in {page:?}.");
    report.table("Shares and overhead", &method, ["Trial", "Measured", "Target", ""])?;
    let plan = Plan { scenarios: Vec::new(), seconds: SECONDS, command: None, extras: extras.clone() };
    let results = measure(stage, &plan, |results| {
        let Some(trial) = results.trials.last() else { return Ok(()) };
        if let Some(error) = trial.own_error() {
            report.check(&trial.title, || Err(anyhow::anyhow!("{error}")))?;
        }
        for figure in &trial.figures {
            let Some(own) = figure.own() else { continue };
            report.figure(&trial.title, &figure.to_string(), &figure.target, own.met)?;
        }
        results.save(page).map(drop)
    })?;
    for (scenario, reason) in &results.skipped {
        report.row([&scenario.to_string(), reason, "", "skipped"])?;
    }
    report.leave_out(results.planned - results.trials.len())
}
