//! `gpuslice selftest`: everything that needs a card, in one run and one report.

#[allow(unsafe_code)]
mod checks;
#[allow(unsafe_code)]
mod facts;
mod figures;
mod frameworks;
mod links;
mod modes;
mod parts;
mod privacy;
#[allow(unsafe_code)]
mod puppet;
mod report;
#[allow(unsafe_code)]
mod routes;
mod suspension;

use anyhow::{Result, ensure};
pub use checks::names as check_names;
use gpuslice_bench::bench::Extras;
use gpuslice_bench::deadline;
use gpuslice_bench::gpu::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
use gpuslice_bench::gpu::{Gpu, attribute};
use gpuslice_bench::stage::Stage;
use gpuslice_bench::workers::report as tell;
use parts::Part;
use report::{OutOfTime, Report};
pub use routes::ROUTES;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

#[derive(Debug, clap::Args)]
pub struct Options {
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "gpuslice-report.md")]
    report: PathBuf,
    /// Run only these parts
    #[arg(long, value_name = "PARTS", value_delimiter = ',')]
    only: Vec<Part>,
    /// End within this time, from 10s to 24h, and leave out what does not fit
    #[arg(long, value_name = "DURATION", default_value = "8m", value_parser = budget)]
    budget: Duration,
    /// Use a simulated card even where there is a driver
    #[arg(long, value_name = "CARD")]
    simulate: Option<String>,
    #[command(flatten)]
    extras: Extras,
}

fn budget(text: &str) -> Result<Duration, &'static str> {
    let allowed = Duration::from_secs(10)..=Duration::from_secs(86_400);
    let span = humantime::parse_duration(text.trim()).ok().filter(|span| allowed.contains(span));
    span.ok_or("give a time from 10s to 24h with its unit, such as 8m")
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
    /// Prints how many the card seems to have
    Multiprocessors,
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
            Self::Multiprocessors => {
                let _gpu = Gpu::open()?;
                tell(&attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?)
            }
            Self::Import => checks::sharing::import(),
        }
    }
}

/// The last part ends so long before the budget does, which leaves time to clear up.
const MARGIN: Duration = Duration::from_secs(4);

/// Ends the process at `end`, in case a call hangs where no deadline reaches. The report is whole at any time, and
/// the children end with us.
fn end_at(end: Instant) {
    std::thread::spawn(move || {
        std::thread::sleep(end.saturating_duration_since(Instant::now()));
        eprintln!("gpuslice: the time is up in the midst of a step; the report has all that came before it");
        // SAFETY: the call ends the process without the exit handlers, which may hang too.
        #[allow(unsafe_code)]
        unsafe {
            nix::libc::_exit(1)
        }
    });
}

fn run_part(part: Part, stage: &Stage, extras: &Extras, page: &Path, report: &mut Report) -> Result<()> {
    ensure!(deadline::time_left() >= part.least_time(), OutOfTime);
    stage.settle()?;
    match part {
        Part::Links => links::record(stage, report),
        Part::Checks => checks::record(stage, report),
        Part::Facts => facts::record(stage, report),
        Part::Modes => modes::record(stage, report),
        Part::Demo => report.verbatim("Demo", |out| gpuslice_bench::demo::run(stage, out)),
        Part::Shares => figures::record(stage, extras, page, report),
        Part::Suspension => suspension::record(stage, &extras.python, report),
        Part::Frameworks => frameworks::record(stage, &extras.python, report),
    }
}

/// Fails if a check fails. A figure that misses its target is only marked.
pub fn selftest(Options { report: path, only, budget, simulate, extras }: Options) -> Result<()> {
    let began = Instant::now();
    end_at(began + budget);
    let stage = Stage::new(simulate.as_deref())?;
    let mut report = Report::create(&path, &stage, began)?;
    let mut parts = <Part as clap::ValueEnum>::value_variants().to_vec();
    parts.retain(|part| only.is_empty() || only.contains(part));
    for (number, &part) in parts.iter().enumerate() {
        let left = (budget - MARGIN).saturating_sub(began.elapsed());
        deadline::set(Instant::now() + parts::allowance(&parts[number..], left));
        if let Err(error) = run_part(part, &stage, &extras, &path.with_added_extension("html"), &mut report) {
            report.abandon(&part.name(), error)?;
        }
    }
    let failures = report.finish()?;
    ensure!(failures == 0, "{failures} checks failed; see {path:?}");
    Ok(())
}
