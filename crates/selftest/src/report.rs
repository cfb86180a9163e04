//! The report: Markdown, written to its file and the terminal as each result comes in.

use anyhow::{Context, Result};
use gpuslice_bench::stage::Stage;
use std::io::{self, Write};
use std::{fs::File, path::Path, time::Instant};

/// How the note of a check that did not run begins.
pub const SKIPPED: &str = "skipped";

pub struct Report {
    file: File,
    began: Instant,
    failures: u32,
    misses: u32,
}

impl Write for Report {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let _ = io::stdout().write_all(bytes);
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Report {
    pub fn create(path: &Path, stage: &Stage) -> Result<Self> {
        let file = File::create(path).with_context(|| format!("cannot write the report to {path:?}"))?;
        let mut report = Self { file, began: Instant::now(), failures: 0, misses: 0 };
        writeln!(report, "# gpuslice {} on {}", stage.status.version, stage.hardware())?;
        if stage.status.simulated {
            writeln!(report, "\nThe card is simulated: every figure here shows logic, not a GPU's speed.")?;
        }
        Ok(report)
    }

    pub fn table<const COLUMNS: usize>(
        &mut self,
        title: &str,
        method: &str,
        header: [&str; COLUMNS],
    ) -> Result<()> {
        writeln!(self, "\n## {title}\n\n{method}\n")?;
        self.row(header)?;
        self.row(["---"; COLUMNS])
    }

    pub fn row<const COLUMNS: usize>(&mut self, cells: [&str; COLUMNS]) -> Result<()> {
        let cells = cells.map(|cell| cell.replace(char::is_control, " ").replace('|', "\\|"));
        Ok(writeln!(self, "| {} |", cells.join(" | "))?)
    }

    pub fn check(&mut self, name: &str, result: Result<String>) -> Result<()> {
        self.failures += u32::from(result.is_err());
        let text = match result {
            Ok(note) if note.is_empty() => "ok".into(),
            Ok(note) if note.starts_with(SKIPPED) => note,
            Ok(note) => format!("ok: {note}"),
            Err(error) => format!("**FAILED**: {error:#}"),
        };
        self.row([name, &text])
    }

    pub fn figure(&mut self, name: &str, measured: &str, target: &str, met: bool) -> Result<()> {
        self.misses += u32::from(!met);
        self.row([name, measured, target, if met { "met" } else { "**missed**" }])
    }

    pub fn verbatim(&mut self, title: &str, write: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        writeln!(self, "\n## {title}\n\n```")?;
        let written = write(self);
        writeln!(self, "```")?;
        written
    }

    /// For a part that could not go on. The others still run: time on a card is scarce.
    pub fn abandon(&mut self, error: anyhow::Error) -> Result<()> {
        self.failures += 1;
        Ok(writeln!(self, "\n**FAILED**: {error:#}")?)
    }

    /// Returns the number of failures.
    pub fn finish(mut self) -> Result<u32> {
        let (failures, misses, seconds) = (self.failures, self.misses, self.began.elapsed().as_secs());
        writeln!(self, "\nChecks failed: {failures}. Targets missed: {misses}. Time taken: {seconds} s.")?;
        Ok(failures)
    }
}
