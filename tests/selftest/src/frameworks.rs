//! Frameworks in a slice, against the same framework on the bare card.

use crate::report::Report;
use anyhow::{Context, Result, ensure};
use gpuslice_bench::stage::{Process, Stage};
use serde_json::Value;
use std::{path::Path, process::Command, time::Duration};

const PYTORCH: &str = include_str!("pytorch.py");
const QUOTA_MIB: usize = 4096;
const LIMIT: Duration = Duration::from_secs(45);

fn run(command: &mut Command) -> Result<Value> {
    Process::start(command.args(["-c", PYTORCH, &QUOTA_MIB.to_string()]))?.answer(LIMIT)
}

fn judge_operation(bare: &Value, sliced: &Value) -> Result<String> {
    let number = |value: &Value, key| value[key].as_f64().with_context(|| format!("no {key} in {value}"));
    let (expected, got) = (number(bare, "checksum")?, number(sliced, "checksum")?);
    ensure!(
        (got - expected).abs() <= expected.abs() * 1e-3,
        "the result is {got}, and {expected} on the bare card"
    );
    let (kernels, gated) = (number(sliced, "kernels")?, number(sliced, "gated")?);
    ensure!(kernels > 0.0, "the profiler saw no kernel, so nothing is shown");
    ensure!(gated >= kernels, "of {kernels} kernels that the profiler saw, only {gated} passed the gate");
    Ok(format!("same result; {kernels} kernels, {gated} gated launches"))
}

fn judge_memory(memory: &Value) -> Result<String> {
    ensure!(memory["total_mib"] == QUOTA_MIB && memory["refused"] == true, "{memory}");
    Ok("sees the quota, and gets its own out-of-memory error past it".into())
}

pub fn record(stage: &Stage, python: &Path, report: &mut Report) -> Result<()> {
    report.table(
        "PyTorch",
        "Its profiler counts the kernels that ran, and the shim those that it gated.",
        ["Check", "Result"],
    )?;
    if stage.status.simulated {
        return report.row(["all", "skipped: the simulator cannot run the CUDA runtime"]);
    }
    if Process::start(Command::new(python).args(["-c", "import torch"]))
        .and_then(|mut process| process.finish(LIMIT))
        .is_err()
    {
        return report
            .row(["all", &format!("skipped: {python:?} cannot import torch; name another with --python")]);
    }
    let bare = run(&mut stage.bare(python))?;
    let sliced = run(stage.slice(QUOTA_MIB, Some(50)).arg(python))?;
    for (name, result) in sliced["operations"].as_object().context("PyTorch gave no results")? {
        report.check(name, judge_operation(&bare["operations"][name], result))?;
    }
    report.check("memory", judge_memory(&sliced["memory"]))
}
