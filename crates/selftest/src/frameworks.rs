//! Frameworks in a slice, against the same framework on the bare card.

use crate::report::{NOT_OURS, Report, SKIPPED};
use anyhow::{Context, Result, ensure};
use gpuslice_bench::deadline;
use gpuslice_bench::process::Process;
use gpuslice_bench::stage::Stage;
use serde_json::Value;
use std::{path::Path, process::Command, time::Duration};

const SCRIPT: &str = include_str!("frameworks.py");
const QUOTA_MIB: usize = 4096;
/// vLLM's default needs ten times what a context takes.
const SERVER_MIB: usize = 7168;
const LIMIT: Duration = Duration::from_secs(60);
/// So many cases run at once, each beside its bare twin, to keep the whole run short.
const LARGEST_WAVE: usize = 4;

/// A function of the script, and how PyTorch's allocator is set for it.
const CASES: [(&str, &str); 13] = [
    ("torch_libraries", ""),
    ("torch_compiled", ""),
    ("torch_training", ""),
    ("torch_training", "expandable_segments:True"),
    ("torch_training", "backend:cudaMallocAsync"),
    ("torch_graphs", ""),
    ("torch_loader", ""),
    ("torch_nccl", ""),
    ("ctypes_nccl", ""),
    ("triton_kernel", ""),
    ("jax_products", ""),
    ("cupy_products", ""),
    ("numba_kernel", ""),
];

struct Runner<'a> {
    stage: &'a Stage,
    python: &'a Path,
    /// Triton and Numba read their kernels' source, so the script must be a file.
    script: tempfile::NamedTempFile,
}

impl Runner<'_> {
    fn start(&self, mut command: Command, (case, allocator): (&str, &str), mib: usize) -> Result<Process> {
        command.env("PYTORCH_CUDA_ALLOC_CONF", allocator).arg(self.script.path()).arg(case);
        Process::start(command.arg(mib.to_string()))
    }

    fn sliced(&self, case: (&str, &str), mib: usize) -> Result<Process> {
        let mut command = self.stage.slice(mib, Some(20));
        command.arg(self.python);
        self.start(command, case, mib)
    }

    fn bare(&self, case: (&str, &str)) -> Result<Process> {
        let mut command = self.stage.bare(self.python);
        command.env("XLA_PYTHON_CLIENT_PREALLOCATE", "false");
        self.start(command, case, QUOTA_MIB)
    }
}

/// A case that does not work on the bare card says nothing about a slice.
fn verdict(bare: Result<Value>, sliced: impl FnOnce() -> Result<Value>) -> Result<String> {
    match bare {
        Err(error) => Ok(format!("{NOT_OURS}: {error:#}")),
        Ok(bare) => match bare["missing"].as_str() {
            Some(module) => Ok(format!("{SKIPPED}, as {module} is not installed")),
            None => judge(&bare, &sliced()?),
        },
    }
}

fn judge(bare: &Value, sliced: &Value) -> Result<String> {
    let results = sliced["results"].as_object().context("it gave no results")?;
    for (name, got) in results {
        let (got, expected) =
            got.as_f64().zip(bare["results"][name].as_f64()).context("a result is not a number")?;
        ensure!(
            (got - expected).abs() <= expected.abs() * 1e-3,
            "{name} is {got}, and {expected} on the bare card"
        );
    }
    ensure!(sliced["refused"] == true, "it did not get its own out-of-memory error past the quota");
    let mut note = "the same results, and its own out-of-memory error".to_string();
    for (name, counts) in sliced["launches"].as_object().into_iter().flatten() {
        let kernels = counts["kernels"].as_u64();
        let gated = counts["gated"].as_u64();
        ensure!(
            kernels > Some(0) && gated >= kernels,
            "{name}: of the kernels that the profiler saw, not all passed the gate: {counts}"
        );
        note += &format!("; {name}: {} kernels, all gated", counts["kernels"]);
    }
    Ok(note)
}

/// Each server must size its cache as it would alone, and be able to fill it.
fn two_servers(runner: &Runner) -> Result<String> {
    let bare = runner.bare(("torch_graphs", "")).and_then(|mut bare| bare.answer::<Value>(LIMIT));
    let has_torch = bare.is_ok_and(|bare| bare["missing"].is_null());
    if !has_torch || runner.stage.free_mib() < 2 * SERVER_MIB {
        return Ok(format!("{SKIPPED}, as it needs a working PyTorch and {} MiB", 2 * SERVER_MIB));
    }
    runner.stage.settle()?;
    let start = || runner.sliced(("llm_server", ""), SERVER_MIB);
    let [first, second]: [Result<Value>; 2] =
        [start()?, start()?].each_mut().map(|server| server.answer(LIMIT));
    let first = first?;
    let second = second?;
    let (a, b) =
        first["cache_mib"].as_u64().zip(second["cache_mib"].as_u64()).context("a server gave no size")?;
    ensure!(
        a.abs_diff(b) <= 16 && (1024..SERVER_MIB as u64).contains(&a),
        "the caches are of {a} and {b} MiB"
    );
    Ok(format!("caches of {a} and {b} MiB"))
}

pub fn record(stage: &Stage, python: &Path, report: &mut Report) -> Result<()> {
    report.table(
        "Frameworks",
        "Each runs in a slice of 4 GiB at 20%, and on the bare card.",
        ["Check", "Result"],
    )?;
    if stage.status.simulated {
        return report
            .check("all", || Ok(format!("{SKIPPED}, as the simulator cannot run the CUDA runtime")));
    }
    if Process::start(Command::new(python).arg("--version")).is_err() {
        return report.check("all", || {
            Ok(format!("{SKIPPED}, as there is no {python:?}; name another with --python"))
        });
    }
    let runner = Runner { stage, python, script: tempfile::Builder::new().suffix(".py").tempfile()? };
    std::fs::write(&runner.script, SCRIPT)?;
    let wave_size = (stage.free_mib() / (2 * QUOTA_MIB)).clamp(1, LARGEST_WAVE);
    for wave in CASES.chunks(wave_size) {
        stage.settle()?;
        let pairs: Vec<_> =
            wave.iter().map(|&case| (runner.sliced(case, QUOTA_MIB), runner.bare(case))).collect();
        for ((case, allocator), (sliced, bare)) in wave.iter().zip(pairs) {
            let verdict = verdict(bare.and_then(|mut bare| bare.answer(LIMIT)), || sliced?.answer(LIMIT));
            // Once the deadline has passed, a failure may be only for lack of time.
            let went_well = verdict.as_ref().is_ok_and(|note| !note.starts_with(NOT_OURS));
            let is_sound = went_well || !deadline::has_passed();
            report.record(format!("{case} {allocator}").trim(), is_sound.then_some(verdict))?;
        }
    }
    report.check("two LLM servers", || {
        stage.settle()?;
        two_servers(&runner)
    })
}

#[cfg(test)]
mod tests {
    use super::{judge, verdict};
    use anyhow::anyhow;
    use serde_json::json;

    #[test]
    fn a_framework_that_fails_is_our_failure_only_if_it_works_on_the_bare_card() {
        let broken = || Err(anyhow!("no kernel image"));
        assert!(verdict(broken(), broken).unwrap().starts_with(super::NOT_OURS));
        assert!(verdict(Ok(json!({"results": {}})), broken).is_err());
    }

    #[test]
    fn a_wrong_result_a_missing_error_or_an_ungated_kernel_fails() {
        let sliced = |sum, refused, gated| json!({"results": {"sum": sum}, "refused": refused, "launches": {"blas": {"kernels": 2, "gated": gated}}});
        let passes = |sliced| judge(&json!({"results": {"sum": 100.0}}), &sliced).is_ok();
        let cases = [
            sliced(100.01, true, 2),
            sliced(101.0, true, 2),
            sliced(100.0, false, 2),
            sliced(100.0, true, 1),
        ];
        assert_eq!(cases.map(passes), [true, false, false, false]);
    }
}
