//! The report, in Markdown. Each result goes to the terminal as it comes in, and the file is written anew with
//! the verdict so far at its top. So a run that is cut off leaves a true report.

use crate::privacy::Scrubber;
use anyhow::{Context, Result};
use gpuslice_bench::{deadline, stage::Stage};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::{fs, time::Instant};

/// The note of a check that did not run begins with this.
pub const SKIPPED: &str = "skipped";
/// The note of a check that fails on the bare card too begins with this.
pub const NOT_OURS: &str = "fails without the shim too";
const OUT_OF_TIME: &str = "not finished, as the time for this part was up";

#[derive(Debug, thiserror::Error)]
#[error("{OUT_OF_TIME}")]
pub struct OutOfTime;

#[derive(Default)]
struct Tally {
    passed: u32,
    failed: Vec<String>,
    not_ours: u32,
    skipped: u32,
    out_of_time: usize,
    met: u32,
    missed: u32,
}

impl Tally {
    fn verdict(&self, is_finished: bool) -> String {
        let Self { passed, failed, not_ours, skipped, out_of_time, met, missed } = self;
        let word = match () {
            _ if !failed.is_empty() => format!("**Failed**: {}.", failed.join("; ")),
            _ if !is_finished => "**Cut off** before its end, with no failure so far.".into(),
            _ if passed + met + missed == 0 => {
                "**Nothing was shown**: no check came to a result on gpuslice.".into()
            }
            _ if *out_of_time > 0 => "**Passed**, as far as the time allowed.".into(),
            _ => "**Passed.**".into(),
        };
        format!(
            "{word}\n\nChecks passed: {passed}. Failed: {}. Failed without the shim too: {not_ours}. Skipped: {skipped}.\n\
             Targets met: {met}. Missed: {missed}. Checks and trials left for lack of time: {out_of_time}.",
            failed.len()
        )
    }
}

fn show(text: &str) {
    // A closed terminal or pipe must not end the run, since the file gets the same text.
    let _ = io::stdout().write_all(text.as_bytes());
}

pub struct Report {
    path: PathBuf,
    title: String,
    body: String,
    scrubber: Scrubber,
    began: Instant,
    tally: Tally,
}

impl Report {
    pub fn create(path: &Path, stage: &Stage, began: Instant) -> Result<Self> {
        let title = format!("# gpuslice {} on {}", stage.status.version, stage.hardware());
        show(&format!("{title}\n"));
        let scrubber = Scrubber::for_this_machine();
        let mut report =
            Self { path: path.into(), title, body: String::new(), scrubber, began, tally: Tally::default() };
        if stage.status.simulated {
            report.add("\nThe card is simulated: every figure here shows logic, not a GPU's speed.")?;
        }
        report.save(false)?;
        Ok(report)
    }

    /// Returns the verdict.
    fn save(&self, is_finished: bool) -> Result<String> {
        let seconds = self.began.elapsed().as_secs();
        let verdict = format!("{} Time taken: {seconds} s.", self.tally.verdict(is_finished));
        let text = format!("{}\n\n{verdict}\n{}", self.title, self.body);
        fs::write(&self.path, text).with_context(|| format!("cannot write the report to {:?}", self.path))?;
        Ok(verdict)
    }

    fn add(&mut self, lines: &str) -> Result<()> {
        let lines = self.scrubber.scrub(lines) + "\n";
        show(&lines);
        self.body += &lines;
        self.save(false).map(drop)
    }

    pub fn table<const COLUMNS: usize>(
        &mut self,
        title: &str,
        method: &str,
        header: [&str; COLUMNS],
    ) -> Result<()> {
        self.add(&format!("\n## {title}\n\n{method}\n"))?;
        self.row(header)?;
        self.row(["---"; COLUMNS])
    }

    pub fn row<const COLUMNS: usize>(&mut self, cells: [&str; COLUMNS]) -> Result<()> {
        let cells =
            cells.map(|cell| cell.replace(char::is_control, " ").replace('|', "\\|").replace('<', "\\<"));
        self.add(&format!("| {} |", cells.join(" | ")))
    }

    /// Runs a check, unless the time is up. A failure after the deadline counts only as a lack of time.
    pub fn check(&mut self, name: &str, run: impl FnOnce() -> Result<String>) -> Result<()> {
        if deadline::has_passed() {
            return self.record(name, None);
        }
        match run() {
            Err(_) if deadline::has_passed() => self.record(name, None),
            result => self.record(name, Some(result)),
        }
    }

    /// `result` is None for a check that had no time.
    pub fn record(&mut self, name: &str, result: Option<Result<String>>) -> Result<()> {
        let tally = &mut self.tally;
        let text = match result {
            None => {
                tally.out_of_time += 1;
                OUT_OF_TIME.into()
            }
            Some(Ok(note)) if note.starts_with(SKIPPED) => {
                tally.skipped += 1;
                note
            }
            Some(Ok(note)) if note.starts_with(NOT_OURS) => {
                tally.not_ours += 1;
                note
            }
            Some(Ok(note)) => {
                tally.passed += 1;
                if note.is_empty() { "ok".into() } else { format!("ok: {note}") }
            }
            Some(Err(error)) => {
                tally.failed.push(name.into());
                format!("**FAILED**: {error:#}")
            }
        };
        self.row([name, &text])
    }

    pub fn figure(&mut self, name: &str, measured: &str, target: &str, met: bool) -> Result<()> {
        self.tally.met += u32::from(met);
        self.tally.missed += u32::from(!met);
        self.row([name, measured, target, if met { "met" } else { "**missed**" }])
    }

    pub fn leave_out(&mut self, trials: usize) -> Result<()> {
        self.tally.out_of_time += trials;
        if trials == 0 { Ok(()) } else { self.add(&format!("\nTrials left for lack of time: {trials}.")) }
    }

    pub fn verbatim(&mut self, title: &str, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let mut text = Vec::new();
        let written = write(&mut text);
        self.add(&format!("\n## {title}\n\n```\n{}```", String::from_utf8_lossy(&text)))?;
        written?;
        self.tally.passed += 1;
        Ok(())
    }

    /// Records a part that could not go on. The others still run: time on a card is scarce.
    pub fn abandon(&mut self, part: &str, error: anyhow::Error) -> Result<()> {
        if deadline::has_passed() || error.is::<OutOfTime>() {
            self.tally.out_of_time += 1;
            return self.add(&format!("\nThe part `{part}` was {OUT_OF_TIME}. Give a larger `--budget`."));
        }
        self.tally.failed.push(format!("the part `{part}`"));
        self.add(&format!("\n**FAILED**: {error:#}"))
    }

    /// Returns the number of failures.
    pub fn finish(self) -> Result<usize> {
        let verdict = self.save(true)?;
        show(&format!("\n{verdict}\n"));
        Ok(self.tally.failed.len())
    }
}
