//! Runs the trials, each under every system.

use super::goals::{Baseline, Goal};
use super::loads::{Load, PROCESSES};
use super::plan::{Plan, Scenario, Words};
use super::results::{Figure, Got, Latency, MemoryGot, Outcome, Results, Run, Verdict};
use super::scenarios::{Setup, Tenant, Trial};
use super::systems::{Quota, System};
use super::{figures, notebooks};
use crate::deadline;
use crate::host::{HostLoad, on_host};
use crate::process::Process;
use crate::progress::Progress;
use crate::shares::start_all;
use crate::stage::Stage;
use crate::workers::{Shape, launch_cost::LaunchCost};
use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use gpuslice_daemon::now;
use gpuslice_timeshare::Policy;
use indicatif::{ProgressBar, ProgressStyle};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;
use std::{ops::Range, path::Path, process::Command, thread};

const QUOTA_MIB: usize = 2048;
const LONGEST_PROBE: Duration = Duration::from_secs(60);
/// A trial may take this long beyond its estimate, to measure its loads alone.
const BASELINE_SECONDS: u64 = 8;
/// Reports that come after the end of the span cover its last moments.
const AFTERMATH: Duration = Duration::from_millis(100);

/// A load with the bare card to itself.
#[derive(Clone)]
struct Alone {
    rate: f64,
    latency: Option<Latency>,
}

struct Runner<'a> {
    stage: &'a Stage,
    plan: &'a Plan,
    alone: BTreeMap<Load, Result<Alone, String>>,
    bar: ProgressBar,
}

/// Fails if a tenant's reports cannot measure its work.
fn check_reports(tenants: &[Tenant], reports: &[Vec<Progress>]) -> Result<()> {
    for (tenant, reports) in tenants.iter().zip(reports) {
        if tenant.load == Load::Processes {
            let sources: BTreeSet<_> = reports.iter().map(|report| report.source).collect();
            ensure!(sources.len() == PROCESSES, "only {} of {PROCESSES} processes ran", sources.len());
        }
    }
    let shrinks = |pair: &[Progress]| pair[0].source == pair[1].source && pair[1].work < pair[0].work;
    for (tenant, reports) in tenants.iter().zip(reports) {
        if tenant.load == Load::Command {
            ensure!(!reports.windows(2).any(shrinks), "its count went down; print the total since the start");
        }
    }
    Ok(())
}

impl Runner<'_> {
    /// Runs the tenants together. Returns each one's reports, and the span that counts.
    fn observe(
        &self,
        system: System,
        policy: Policy,
        tenants: &[Tenant],
        span: Duration,
    ) -> Result<(Vec<Vec<Progress>>, Range<u64>)> {
        self.stage.settle()?;
        // The other systems need the card without our MPS.
        let needs_mps = policy == Policy::Parallel && matches!(system, System::Gpuslice);
        let _mps = if needs_mps { Some(self.stage.parallel()?) } else { None };
        let folder = self.stage.folder()?;
        let computes = !self.stage.status.simulated;
        let command = |(number, &Tenant { load, core, high_priority, .. }): (usize, &Tenant)| {
            let mib = load.mib().min(self.stage.free_mib() / tenants.len().max(2));
            let quota = Quota { number, mib, core, high_priority, policy, folder: folder.path() };
            let rest = span / 3 + Duration::from_secs(1);
            Ok(system.command(self.stage, &quota, load.words(self.plan, mib, rest, computes)?))
        };
        let commands = tenants.iter().enumerate().map(command).collect::<Result<Vec<_>>>()?;
        let (mut running, since) = start_all(commands)?;
        let has_late_start = tenants.iter().any(|tenant| tenant.load == Load::Late);
        thread::sleep(span + Duration::from_secs(has_late_start.into()));
        let until = now();
        thread::sleep(AFTERMATH);
        for worker in &mut running {
            worker.process.ensure_running()?;
        }
        let reports: Vec<_> = running.iter().map(|worker| worker.reports()).collect();
        Process::end_gently(running.into_iter().map(|worker| worker.process));
        check_reports(tenants, &reports)?;
        Ok((reports, since..until))
    }

    fn measure_alone(&self, load: Load) -> Result<Alone> {
        self.bar.set_message(format!("{load}, alone on the bare card"));
        let is_steady = matches!(load, Load::Shape(shape) if shape != Shape::Huge);
        let span = Duration::from_secs(if is_steady { 2 } else { self.plan.seconds.max(4) });
        let tenant = Tenant { load, core: None, high_priority: false, due: None };
        let (reports, span) = self.observe(System::Bare, Policy::Native, &[tenant], span)?;
        let rate = figures::Curves::new(&reports[0]).rate(&span);
        ensure!(rate > 0.0, "its count did not grow twice; report more often, or raise --seconds");
        Ok(Alone { rate, latency: figures::latency(&reports[0], &span) })
    }

    /// Each load is measured alone only once, even if that fails.
    fn alone(&mut self, load: Load) -> Result<Alone> {
        if !self.alone.contains_key(&load) {
            let measured = self.measure_alone(load);
            self.alone.insert(load, measured.map_err(|error| format!("{load} on the bare card: {error:#}")));
        }
        self.alone[&load].clone().map_err(anyhow::Error::msg)
    }

    fn together(
        &mut self,
        system: System,
        trial: &Trial,
        tenants: &[Tenant],
        stretch: u32,
    ) -> Result<Vec<Got>> {
        let wholes =
            tenants.iter().map(|tenant| self.alone(tenant.load.yardstick())).collect::<Result<Vec<_>>>()?;
        self.bar.set_message(format!("{}, under {}", trial.title, system.name()));
        let span = Duration::from_secs(self.plan.seconds) * stretch;
        let (reports, span) =
            on_host(trial.is_host_busy, || self.observe(system, trial.policy, tenants, span))?;
        let turn =
            reports.iter().find_map(|reports| reports.first()?.rests_until).filter(|&at| at < span.end);
        let got = |((tenant, reports), whole): ((&Tenant, &Vec<Progress>), Alone)| Got {
            label: tenant.load.to_string(),
            ..figures::got(reports, &span, turn, whole.rate, tenant.due)
        };
        Ok(tenants.iter().zip(&reports).zip(wholes).map(got).collect())
    }

    /// One of our own workers, in a small slice.
    fn worker(&self, system: System, number: usize, core: u32, folder: &Path, words: &str) -> Command {
        let quota = Quota {
            number,
            mib: QUOTA_MIB,
            core: Some(core),
            high_priority: false,
            policy: Policy::Hybrid,
            folder,
        };
        let words = [self.stage.program.clone().into(), "worker".into()]
            .into_iter()
            .chain(words.split(' ').map(Into::into));
        system.command(self.stage, &quota, words.collect())
    }

    fn launch_cost(&self, system: System, core: u32) -> Result<Option<LaunchCost>> {
        self.stage.settle()?;
        let folder = self.stage.folder()?;
        Process::start(&mut self.worker(system, 0, core, folder.path(), "launch-cost"))?.answer(LONGEST_PROBE)
    }

    /// One program takes all that it can. Two seconds later, its neighbour asks for half its own quota.
    fn greed(&self, system: System) -> Result<MemoryGot> {
        const SECOND: u64 = 1_000_000_000;
        self.stage.settle()?;
        let folder = self.stage.folder()?;
        let start = now() + 3 * SECOND;
        let asks = [(start, self.stage.free_mib()), (start + 2 * SECOND, QUOTA_MIB / 2)];
        let grower = |(number, (from, mib))| {
            self.worker(system, number, 50, folder.path(), &format!("grower {from} {mib}"))
        };
        let (mut running, _) = start_all(asks.into_iter().enumerate().map(grower))?;
        thread::sleep(Duration::from_nanos((start + 3 * SECOND).saturating_sub(now()).max(SECOND)));
        let is_working = running[1].rate(now() - SECOND / 2).is_ok_and(|rate| rate > 0.0);
        let reports = [0, 1].map(|number| running[number].reports());
        Process::end_gently(running.into_iter().map(|worker| worker.process));
        let held = reports.each_ref().map(|reports| reports.last().map_or(0, |last| last.held_mib));
        let point = |report: &Progress| {
            Some([report.at.checked_sub(start - SECOND / 2)? as f64 / SECOND as f64, report.held_mib as f64])
        };
        Ok(MemoryGot {
            quota_mib: QUOTA_MIB,
            held_mib: held[0],
            neighbour_survived: is_working && held[1] >= asks[1].1,
            over_time: reports.map(|reports| reports.iter().filter_map(point).collect()),
        })
    }

    fn try_run(&mut self, system: System, trial: &Trial) -> Result<Run> {
        let mut run = Run { system: system.name(), ..Run::default() };
        match &trial.setup {
            Setup::Together(tenants, stretch) => {
                run.tenants = self.together(system, trial, tenants, *stretch)?
            }
            Setup::Notebooks => run.wakes = Some(notebooks::run(self.stage)?),
            Setup::Greedy => run.memory = Some(self.greed(system)?),
            Setup::LaunchCost { core } => run.launch_nanos = self.launch_cost(system, *core)?,
        }
        Ok(run)
    }

    /// A failure becomes part of the results, so that the other runs go on.
    fn run(&mut self, system: System, trial: &Trial) -> Run {
        self.try_run(system, trial).unwrap_or_else(|error| Run {
            system: system.name(),
            error: Some(format!("{error:#}")),
            ..Run::default()
        })
    }

    fn trial(&mut self, scenario: Scenario, trial: &Trial) -> Result<Outcome> {
        self.stage.client()?.set_policy(trial.policy.as_default().unwrap_or_default(), Vec::new())?;
        let first = if let Setup::Together(tenants, _) = &trial.setup { Some(tenants[0].load) } else { None };
        let latency_alone = match first {
            // If this fails, the targets that need it get no verdict.
            Some(server @ Load::Server { .. }) => self.alone(server).ok().and_then(|alone| alone.latency),
            _ => None,
        };
        let mut runs = vec![self.run(System::Gpuslice, trial)];
        if trial.needs_bare_run() {
            runs.push(self.run(System::Bare, trial));
        }
        if let Some(prefix) = &self.plan.extras.compare
            && scenario != Scenario::Suspension
        {
            runs.push(self.run(System::Other(prefix), trial));
        }
        let driver = runs.iter().find(|run| run.system == System::BARE && run.error.is_none());
        let fill_the_card = !matches!(first, Some(Load::Model(_) | Load::Command));
        let baseline = Baseline { driver, latency_alone: latency_alone.as_ref(), fill_the_card };
        let figure = |goal: &Goal| {
            let verdict = |run: &Run| {
                goal.judge(run, &baseline).map(|(measured, met)| Verdict {
                    system: run.system,
                    measured,
                    met,
                })
            };
            Figure { target: goal.target(), verdicts: runs.iter().filter_map(verdict).collect() }
        };
        // Simulated kernels compute nothing, so there is nothing to check.
        let applies = |goal: &&Goal| !(self.stage.status.simulated && matches!(goal, Goal::NoFaults));
        let figures = trial.goals.iter().filter(applies).map(figure).collect();
        Ok(Outcome {
            scenario,
            title: trial.title.clone(),
            policy: trial.policy.to_string(),
            latency_alone,
            runs,
            figures,
        })
    }
}

/// Returns why the scenario cannot run here, if it cannot.
fn reason_to_skip(scenario: Scenario, stage: &Stage, plan: &Plan) -> Option<String> {
    let has_torch = || {
        let mut command = stage.bare(&plan.extras.python);
        Process::start(command.args(["-c", "import torch, torchvision"]))?.finish(LONGEST_PROBE)
    };
    match scenario {
        Scenario::Suspension => stage.overbooked().ok()?.err(),
        Scenario::Parallel if stage.status.simulated => {
            Some("a simulated card shows nothing of what MPS gains".into())
        }
        Scenario::Parallel => stage.parallel().err().map(|refusal| refusal.to_string()),
        Scenario::Models if stage.status.simulated => Some("PyTorch needs a real card".into()),
        Scenario::Models => {
            has_torch().err().map(|error| format!("--python lacks PyTorch or torchvision ({error:#})"))
        }
        _ => None,
    }
}

fn chosen(plan: &Plan) -> Vec<Scenario> {
    let is_chosen = |scenario: &Scenario| match scenario {
        Scenario::Command => plan.command.is_some(),
        _ => plan.scenarios.contains(scenario) || (plan.scenarios.is_empty() && plan.command.is_none()),
    };
    Scenario::value_variants().iter().copied().filter(is_chosen).collect()
}

/// Orders the trials: the first of each scenario, then the second of each, and so on.
fn broadest_first(trials: Vec<(Scenario, Trial)>) -> Vec<(Scenario, Trial)> {
    let scenarios = trials.chunk_by(|one, next| one.0 == next.0);
    let mut ranked: Vec<_> = scenarios.flat_map(|own| own.iter().enumerate()).collect();
    ranked.sort_by_key(|(rank, _)| *rank);
    ranked.into_iter().map(|(_, trial)| trial.clone()).collect()
}

/// Calls `so_far` after each trial. A trial that would not end before the deadline is left out.
pub fn measure(
    stage: &Stage,
    plan: &Plan,
    mut so_far: impl FnMut(&Results) -> Result<()>,
) -> Result<Results> {
    if let Some(program) = &plan.extras.gpu_burn {
        program.metadata().with_context(|| format!("--gpu-burn {program:?}"))?;
    }
    let line = |Words(words): &Words| words.join(" ");
    let mut results = Results {
        version: stage.status.version.clone(),
        hardware: stage.hardware(),
        simulated: stage.status.simulated,
        driver: stage.status.driver_version.clone(),
        date: jiff::Timestamp::now().strftime("%Y-%m-%d %H:%M UTC").to_string(),
        host: HostLoad::default(),
        planned: 0,
        seconds_left: 0,
        seconds: plan.seconds,
        compared: plan.extras.compare.as_ref().map(line),
        command: plan.command.as_ref().map(line),
        skipped: Vec::new(),
        trials: Vec::new(),
    };
    let mut trials = Vec::new();
    for scenario in chosen(plan) {
        match reason_to_skip(scenario, stage, plan) {
            Some(reason) => results.skipped.push((scenario, reason)),
            None => trials
                .extend(scenario.trials(plan, results.simulated).into_iter().map(|trial| (scenario, trial))),
        }
    }
    if let ([], [(scenario, reason), ..]) = (&trials[..], &results.skipped[..]) {
        anyhow::bail!("the {scenario} scenario cannot run: {reason}");
    }
    if deadline::is_set() {
        trials = broadest_first(trials);
    }
    let style = ProgressStyle::with_template("{bar:20} {prefix}: {wide_msg}")?;
    let bar = ProgressBar::new(trials.len() as u64).with_style(style);
    bar.enable_steady_tick(Duration::from_secs(1));
    let mut runner = Runner { stage, plan, alone: BTreeMap::new(), bar: bar.clone() };
    let seconds =
        |trials: &[(Scenario, Trial)]| trials.iter().map(|(_, trial)| trial.seconds(plan)).sum::<u64>();
    results.planned = trials.len();
    results.seconds_left = seconds(&trials);
    for (number, (scenario, trial)) in trials.iter().enumerate() {
        if Duration::from_secs(trial.seconds(plan) + BASELINE_SECONDS) > deadline::time_left() {
            continue;
        }
        bar.set_prefix(results.progress(number + 1));
        stage.settle()?;
        let outcome = results.host.watch(|| runner.trial(*scenario, trial))??;
        results.trials.push(outcome);
        results.seconds_left = seconds(&trials[number + 1..]);
        bar.inc(1);
        bar.suspend(|| so_far(&results))?;
    }
    bar.finish_and_clear();
    stage.client()?.set_policy(Policy::default(), Vec::new())?;
    Ok(results)
}
