//! The results of a run of the benchmark. These types are also the format of the JSON.

use super::plan::Scenario;
use super::systems::System;
use crate::host::HostLoad;
use crate::workers::launch_cost::LaunchCost;
use serde::Serialize;
use std::fmt;

pub const HEADLINE: &str = "Work done on the shared card, against the driver's own time-slicing";

#[derive(Debug, Serialize)]
pub struct Results {
    pub version: String,
    pub hardware: String,
    pub simulated: bool,
    pub driver: String,
    /// The time at which the run began, in UTC.
    pub date: String,
    pub host: HostLoad,
    /// The number of trials that there are to be.
    pub planned: usize,
    /// An estimate of the time that the remaining trials will take.
    pub seconds_left: u64,
    pub seconds: u64,
    /// The prefix of the system named "compared".
    pub compared: Option<String>,
    pub command: Option<String>,
    /// Scenarios that were left out, with the reason.
    pub skipped: Vec<(Scenario, String)>,
    pub trials: Vec<Outcome>,
}

#[derive(Debug, Serialize)]
pub struct Outcome {
    pub scenario: Scenario,
    pub title: String,
    pub policy: String,
    /// The latency of the first tenant with the bare card to itself.
    pub latency_alone: Option<Latency>,
    pub runs: Vec<Run>,
    pub figures: Vec<Figure>,
}

/// One trial under one system.
#[derive(Debug, Default, Serialize)]
pub struct Run {
    pub system: &'static str,
    pub error: Option<String>,
    pub tenants: Vec<Got>,
    pub memory: Option<MemoryGot>,
    pub launch_nanos: Option<LaunchCost>,
    pub wakes: Option<WakesGot>,
}

/// The times are medians.
#[derive(Debug, Clone, Serialize)]
pub struct WakesGot {
    /// Wakes after which a call failed, or the data had changed.
    pub failures: u32,
    pub wake_ms: f64,
    pub beyond_copying_ms: f64,
    pub neighbour_share: f64,
}

#[derive(Debug, Clone, Serialize)]
pub struct MemoryGot {
    pub quota_mib: usize,
    pub held_mib: usize,
    /// The neighbour got its memory afterwards, and went on working.
    pub neighbour_survived: bool,
    /// Seconds and MiB, of the greedy program and of its neighbour.
    pub over_time: [Vec<[f64; 2]>; 2],
}

/// Shares are work done, in percent of the same work on the bare card.
#[derive(Debug, Clone, Default, Serialize)]
pub struct Got {
    pub label: String,
    pub due: Option<f64>,
    pub got: f64,
    pub lowest_second: Option<f64>,
    pub highest_second: Option<f64>,
    /// The share while another tenant was still idle.
    pub got_before: Option<f64>,
    pub most_behind_ms: Option<f64>,
    pub faults: u64,
    pub latency: Option<Latency>,
    /// Seconds, and the share round that time.
    pub over_time: Vec<[f64; 2]>,
}

#[derive(Debug, Clone, Serialize)]
pub struct Latency {
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub sorted_ms: Vec<f64>,
}

#[derive(Debug, Serialize)]
pub struct Figure {
    pub target: String,
    /// There is a verdict for each system that the target could be measured under.
    pub verdicts: Vec<Verdict>,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    pub system: &'static str,
    pub measured: String,
    pub met: bool,
}

impl Figure {
    pub fn under(&self, system: &str) -> Option<&Verdict> {
        self.verdicts.iter().find(|verdict| verdict.system == system)
    }

    pub fn own(&self) -> Option<&Verdict> {
        self.under(System::GPUSLICE)
    }
}

impl Outcome {
    pub fn own_error(&self) -> Option<&str> {
        self.runs.iter().find(|run| run.system == System::GPUSLICE)?.error.as_deref()
    }
}

impl Results {
    /// Counts how many targets gpuslice met, and how many it missed.
    pub fn tally(&self) -> [usize; 2] {
        let own = || self.trials.iter().flat_map(|trial| &trial.figures).filter_map(Figure::own);
        [true, false].map(|met| own().filter(|verdict| verdict.met == met).count())
    }

    /// The trials of the `sharing` scenario whose tenants are alike.
    pub fn headline_trials(&self) -> impl Iterator<Item = &Outcome> + Clone {
        let shared = self.trials.iter().filter(|trial| trial.scenario == Scenario::Sharing);
        shared.filter(|trial| trial.figures.len() == 1 && trial.runs.iter().any(|run| run.tenants.len() > 1))
    }

    /// Returns each headline trial's title, with its one figure: the work done against the driver's time-slicing.
    pub fn headline(&self) -> Vec<(&str, &Figure)> {
        self.headline_trials().map(|trial| (&trial.title[..], &trial.figures[0])).collect()
    }

    pub fn progress(&self, trial: usize) -> String {
        let left = match self.seconds_left {
            0 => String::new(),
            seconds @ ..100 => format!(", about {seconds} s left"),
            seconds => format!(", about {} min left", (seconds + 30) / 60),
        };
        format!("trial {trial} of {}{left}", self.planned)
    }

    pub fn failures(&self) -> usize {
        self.trials.iter().filter_map(Outcome::own_error).count()
    }
}

/// Writes what gpuslice got, and then what the other systems got.
impl fmt::Display for Figure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Verdict { system, measured, .. } in &self.verdicts {
            match *system {
                System::GPUSLICE => f.write_str(measured)?,
                _ => write!(f, " [{system}: {measured}]")?,
            }
        }
        Ok(())
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}: {}", self.scenario, self.title)?;
        for run in &self.runs {
            let Some(error) = &run.error else { continue };
            writeln!(f, "  FAILED  {}: {}", run.system, error.replace(char::is_control, "?"))?;
        }
        for figure in &self.figures {
            let Some(own) = figure.own() else { continue };
            writeln!(f, "  {:8}{}: {figure}", if own.met { "met" } else { "MISSED" }, figure.target)?;
        }
        Ok(())
    }
}
