//! `gpuslice bench`: the same tenants on the bare card, under gpuslice, and under any other system.

mod answers;
mod figures;
mod goals;
mod loads;
mod notebooks;
mod page;
mod plots;
mod results;
mod runner;
mod scenarios;
mod systems;
mod words;

pub use plots::{css_colour, lines};
pub use results::{HEADLINE, Results};
pub use runner::measure;
pub use scenarios::Scenario;

use crate::stage::Stage;
use anyhow::{Context, Result, ensure};
use std::io::{self, Write};
use std::{fs, path::Path, path::PathBuf, str::FromStr};

pub const PAGE_STYLE: &str = include_str!("page.css");

/// A command line, split as a shell would split it.
#[derive(Debug, Clone)]
pub struct Words(Vec<String>);

impl FromStr for Words {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let words = shlex::split(text).ok_or("a quote is not closed")?;
        if words.is_empty() { Err("it is empty; give a command") } else { Ok(Self(words)) }
    }
}

/// What to measure besides gpuslice and its own loads.
#[derive(Debug, Clone, clap::Args)]
pub struct Extras {
    /// Also run each tenant behind this prefix. {mem}, {core}, {priority}, {policy}, {seat} and {dir} are filled in
    #[arg(long, value_name = "PREFIX")]
    pub compare: Option<Words>,
    /// The gpu_burn program, to use in place of our own burner
    #[arg(long, value_name = "PROGRAM")]
    pub gpu_burn: Option<PathBuf>,
    /// The Python that has the frameworks
    #[arg(long, value_name = "PROGRAM", default_value = "python3")]
    pub python: PathBuf,
}

#[derive(Debug, Clone, clap::Args)]
pub struct Plan {
    /// By default, all that can run
    #[arg(value_name = "SCENARIO", value_delimiter = ',', ignore_case = true)]
    pub scenarios: Vec<Scenario>,
    /// For how long each trial is measured, from 2 to 600
    #[arg(long, default_value = "5", value_parser = clap::value_parser!(u64).range(2..=600))]
    pub seconds: u64,
    /// A program for the `command` scenario. It prints its count of work done so far, a line at a time
    #[arg(long, value_name = "COMMAND")]
    pub command: Option<Words>,
    #[command(flatten)]
    pub extras: Extras,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    #[command(flatten)]
    plan: Plan,
    /// Write NAME.json and NAME.html
    #[arg(long, value_name = "NAME", default_value = "gpuslice-bench")]
    out: PathBuf,
    /// Use a simulated card even where there is a driver
    #[arg(long, value_name = "CARD")]
    simulate: Option<String>,
}

impl Results {
    /// Writes `name` with each of two extensions, and returns the page's path.
    pub fn save(&self, name: &Path) -> Result<PathBuf> {
        let is_ours = name.extension().is_some_and(|extension| extension == "html" || extension == "json");
        let path = |extension| {
            if is_ours { name.with_extension(extension) } else { name.with_added_extension(extension) }
        };
        for (path, text) in
            [(path("json"), serde_json::to_string(self)?), (path("html"), page::render(self)?)]
        {
            fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(path("html"))
    }
}

/// Fails if a trial could not be run. A figure that misses its target is only marked.
pub fn run(Options { plan, out, simulate }: Options) -> Result<()> {
    let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let lacks_command = plan.scenarios.contains(&Scenario::Command) && plan.command.is_none();
    ensure!(!lacks_command, "the command scenario needs a program; name it with --command");
    ensure!(!out.is_dir(), "--out {out:?} is a folder; add a name for the files");
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {folder:?}"))?;
    let stage = Stage::new(simulate.as_deref())?;
    let _ = writeln!(io::stdout(), "Card: {}", stage.hardware());
    // Saved after each trial, so that a run that is cut short is not lost.
    let results = measure(&stage, &plan, |results| {
        results.save(&out)?;
        let last = results.trials.last().map(ToString::to_string).unwrap_or_default();
        let _ = write!(io::stdout(), "\n{}\n{last}", results.progress(results.trials.len()));
        Ok(())
    })?;
    let (page, [met, missed]) = (results.save(&out)?, results.tally());
    for (scenario, reason) in &results.skipped {
        let _ = writeln!(io::stdout(), "\n{scenario}: left out, as {reason}");
    }
    let own = results
        .headline()
        .into_iter()
        .filter_map(|(title, figure)| Some(format!("\n  {:>7}  {title}", figure.own()?.measured)));
    let lines: String = own.collect();
    if !lines.is_empty() {
        let _ = writeln!(io::stdout(), "\n{HEADLINE}:{lines}");
    }
    let answers: String = answers::answers(&results).iter().map(|answer| format!("\n{answer}")).collect();
    let _ = writeln!(io::stdout(), "{answers}\n{}", results.host);
    let _ = writeln!(io::stdout(), "\nTargets met: {met}. Missed: {missed}. See {}", page.display());
    let failed =
        results.trials.iter().flat_map(|trial| &trial.runs).filter(|run| run.error.is_some()).count();
    ensure!(failed == 0, "{failed} runs failed; the others are in the results");
    Ok(())
}
