//! `gpuslice selftest`: everything that needs a card, in one run and one report.

#[allow(unsafe_code)]
mod checks;
#[allow(unsafe_code)]
mod facts;
mod figures;
mod frameworks;
#[allow(unsafe_code)]
mod puppet;
mod report;
#[allow(unsafe_code)]
mod routes;
mod suspension;

use anyhow::{Result, ensure};
use gpuslice_bench::bench::Extras;
use gpuslice_bench::process::Process;
use gpuslice_bench::stage::Stage;
use gpuslice_bench::workers::report as tell;
use report::Report;
pub use routes::ROUTES;
use std::path::{Path, PathBuf};
use std::time::Duration;

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Part {
    Checks,
    Facts,
    Demo,
    Shares,
    Frameworks,
    Suspension,
}

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "gpuslice-report.md")]
    report: PathBuf,
    /// Run only these parts
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<Part>,
    /// Use a simulated card even where there is a driver
    #[arg(long, value_name = "CARD")]
    simulate: Option<String>,
    #[command(flatten)]
    extras: Extras,
}

/// What the self-test runs in its own child processes.
#[derive(Debug, clap::Subcommand)]
pub enum Probe {
    Check {
        name: String,
    },
    /// Only starts the driver
    Start,
    Facts,
    Controls,
    Puppet,
    Import,
    /// Holds this much memory until stdin closes
    Hold {
        mib: usize,
    },
}

impl Probe {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Check { name } => checks::run_here(&name),
            Self::Start => gpuslice_bench::gpu::initialize(),
            Self::Facts => tell(&facts::measure_here()?),
            Self::Controls => tell(&facts::controls::measure_here()?),
            Self::Hold { mib } => puppet::hold(mib),
            Self::Puppet => puppet::run(),
            Self::Import => checks::sharing::import(),
        }
    }
}

const CHECK_LIMIT: Duration = Duration::from_secs(30);

fn run_checks(stage: &Stage, report: &mut Report) -> Result<()> {
    report.table("Driver checks", "Each runs in a slice of its own, with pacing on.", ["Check", "Result"])?;
    for name in checks::names() {
        stage.settle()?;
        let mut command = stage.own_in_slice(checks::QUOTA_MIB, Some(50), &["probe", "check", &name]);
        let result = Process::start(&mut command).and_then(|mut process| process.finish(CHECK_LIMIT));
        report.check(&name, result.map(|note| note.trim().into()))?;
    }
    Ok(())
}

fn run_part(part: Part, stage: &Stage, extras: &Extras, page: &Path, report: &mut Report) -> Result<()> {
    stage.settle()?;
    match part {
        Part::Checks => run_checks(stage, report),
        Part::Facts => facts::record(stage, report),
        Part::Demo => report.verbatim("Demo", |out| gpuslice_bench::demo(stage, out)),
        Part::Shares => figures::record(stage, extras, page, report),
        Part::Suspension => suspension::record(stage, &extras.python, report),
        Part::Frameworks => frameworks::record(stage, &extras.python, report),
    }
}

/// Fails if a check fails. A figure that misses its target is only marked.
pub fn selftest(Options { report: path, only, simulate, extras }: Options) -> Result<()> {
    let stage = Stage::new(simulate.as_deref())?;
    let mut report = Report::create(&path, &stage)?;
    let parts = <Part as clap::ValueEnum>::value_variants()
        .iter()
        .filter(|part| only.is_empty() || only.contains(part));
    for &part in parts {
        if let Err(error) = run_part(part, &stage, &extras, &path.with_added_extension("html"), &mut report) {
            report.abandon(error)?;
        }
    }
    let failures = report.finish()?;
    ensure!(failures == 0, "{failures} checks failed; see {path:?}");
    Ok(())
}
