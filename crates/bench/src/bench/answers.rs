//! The three things that a reader wants to know first. No I/O.

use super::plan::Scenario;
use super::results::{Got, Outcome, Results, Run};
use super::systems::System;
use std::fmt;

pub struct Answer {
    pub question: &'static str,
    /// The verdict is None if this run did not measure it.
    pub is_good: Option<bool>,
    pub text: String,
}

impl fmt::Display for Answer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.question, self.text)
    }
}

fn own_run(trial: &Outcome) -> Option<&Run> {
    trial.runs.iter().find(|run| run.system == System::GPUSLICE && run.error.is_none())
}

fn is_met(trial: &Outcome) -> bool {
    trial.figures.iter().filter_map(|figure| figure.own()).all(|verdict| verdict.met)
}

fn memory(results: &Results) -> Option<(bool, String)> {
    let (trial, got) =
        results.trials.iter().find_map(|trial| Some((trial, own_run(trial)?.memory.as_ref()?)))?;
    let neighbour = if got.neighbour_survived {
        "still got its own memory, and ran on"
    } else {
        "was refused its own memory"
    };
    let text = format!(
        "{}. A program with a quota of {} MiB asked for the whole card, and got {} MiB besides its \
         context. Its neighbour {neighbour}.",
        if is_met(trial) { "Yes" } else { "No" },
        got.quota_mib,
        got.held_mib,
    );
    Some((is_met(trial), text))
}

/// A share within this many points counts as held. That is the loosest of the trials' own targets.
const NEAR: f64 = 2.0;

fn shares(results: &Results) -> Option<(bool, String)> {
    // Each entry is a tenant's distance from its due, with its trial's title.
    let mut offs = Vec::new();
    for trial in &results.trials {
        let Some(run) = own_run(trial) else { continue };
        for Got { due, got, .. } in &run.tenants {
            if let Some(due) = due {
                offs.push((got - due, &trial.title));
            }
        }
    }
    let &(worst, title) = offs.iter().max_by(|a, b| a.0.abs().total_cmp(&b.0.abs()))?;
    let near = offs.iter().filter(|(off, _)| off.abs() <= NEAR).count();
    let has_dues = |trial: &&Outcome| {
        own_run(trial).is_some_and(|run| run.tenants.iter().any(|tenant| tenant.due.is_some()))
    };
    let missed = results.trials.iter().filter(has_dues).filter(|trial| !is_met(trial)).count();
    let is_good = near == offs.len() && missed == 0;
    let mut sentences = vec![
        if is_good { "Yes." } else { "Not always." }.into(),
        format!("{near} of {} tenants got their share of the card to within {NEAR} points.", offs.len()),
        format!(
            "The furthest was {:.1} points {}, in \"{title}\".",
            worst.abs(),
            if worst > 0.0 { "over" } else { "under" }
        ),
    ];
    if missed > 0 {
        sentences.push(format!("A target was missed in {missed} of their trials."));
    }
    Some((is_good, sentences.join(" ")))
}

fn cost(results: &Results) -> Option<(bool, String)> {
    let sum = |run: &Run| run.tenants.iter().map(|tenant| tenant.got).sum::<f64>();
    let of_driver = |trial: &Outcome| {
        let driver = trial.runs.iter().find(|run| run.system == System::BARE)?;
        Some(sum(own_run(trial)?) * 100.0 / sum(driver)).filter(|percent| percent.is_finite())
    };
    let shared = results.headline_trials();
    let overhead = results.trials.iter().filter(|trial| trial.scenario == Scenario::Overhead);
    let percents = || shared.clone().filter_map(of_driver);
    let work = percents().reduce(f64::min).zip(percents().reduce(f64::max)).map(|(least, most)| {
        format!("A shared card does {least:.0} to {most:.0}% of the work that it does without gpuslice.")
    });
    let added = overhead
        .clone()
        .filter_map(|trial| own_run(trial)?.launch_nanos.as_ref())
        .map(|cost| (cost.hooked - cost.bare) * 100.0 / cost.bare);
    let launch =
        added.reduce(f64::max).map(|percent| format!("Starting a kernel takes up to {percent:.1}% longer."));
    let text = Vec::from_iter(work.into_iter().chain(launch)).join(" ");
    (!text.is_empty()).then(|| (shared.chain(overhead).all(is_met), text))
}

pub fn answers(results: &Results) -> [Answer; 3] {
    let all = [
        ("Does memory hold?", memory(results)),
        ("Do shares hold?", shares(results)),
        ("What does it cost?", cost(results)),
    ];
    all.map(|(question, answer)| Answer {
        question,
        is_good: answer.as_ref().map(|answer| answer.0),
        text: answer.map_or("This run did not measure that.".into(), |answer| answer.1),
    })
}
