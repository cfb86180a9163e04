//! `gpuslice bench`: the same tenants on the bare card, under gpuslice, and under any other system.

mod answers;
mod figures;
mod goals;
mod loads;
mod notebooks;
mod page;
mod plan;
mod plots;
mod results;
mod runner;
mod scenarios;
mod systems;
mod words;

pub use plan::{Extras, Plan, Scenario, Words};
pub use plots::{css_colour, lines};
pub use results::{HEADLINE, Results};
pub use runner::measure;

use crate::stage::Stage;
use anyhow::{Context, Result, ensure};
use std::io::{self, Write};
use std::{fs, path::Path, path::PathBuf};

pub const PAGE_STYLE: &str = include_str!("page.css");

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
        let json = serde_json::to_string(self)?;
        let html = page::render(self)?;
        for (path, text) in [(path("json"), json), (path("html"), html)] {
            fs::write(&path, text).with_context(|| format!("cannot write {path:?}"))?;
        }
        Ok(path("html"))
    }
}

fn print(text: &str) {
    // The results go to files, so the run goes on if nobody reads its output.
    let _ = io::stdout().write_all(text.as_bytes());
}

/// Fails if a trial could not be run. A figure that misses its target is only marked.
pub fn run(Options { plan, out, simulate }: Options) -> Result<()> {
    let folder = out.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let lacks_command = plan.scenarios.contains(&Scenario::Command) && plan.command.is_none();
    ensure!(!lacks_command, "the command scenario needs a program; name it with --command");
    ensure!(!out.is_dir(), "--out {out:?} is a folder; add a name for the files");
    tempfile::tempfile_in(folder).with_context(|| format!("cannot write in {folder:?}"))?;
    let stage = Stage::new(simulate.as_deref())?;
    print(&format!("Card: {}\n", stage.hardware()));
    // The results are saved after each trial, so that a run that is cut short is not lost.
    let results = measure(&stage, &plan, |results| {
        results.save(&out)?;
        let last = results.trials.last().map(ToString::to_string).unwrap_or_default();
        print(&format!("\n{}\n{last}", results.progress(results.trials.len())));
        Ok(())
    })?;
    let page = results.save(&out)?;
    for (scenario, reason) in &results.skipped {
        print(&format!("\n{scenario}: left out, as {reason}\n"));
    }
    let own = results
        .headline()
        .into_iter()
        .filter_map(|(title, figure)| Some(format!("\n  {:>7}  {title}", figure.own()?.measured)));
    let lines: String = own.collect();
    if !lines.is_empty() {
        print(&format!("\n{HEADLINE}:{lines}\n"));
    }
    let answers: String = answers::answers(&results).iter().map(|answer| format!("\n{answer}")).collect();
    print(&format!("{answers}\n{}\n", results.host));
    let [met, missed] = results.tally();
    print(&format!("\nTargets met: {met}. Missed: {missed}. See {}\n", page.display()));
    let failed =
        results.trials.iter().flat_map(|trial| &trial.runs).filter(|run| run.error.is_some()).count();
    ensure!(failed == 0, "{failed} runs failed; the others are in the results");
    Ok(())
}
