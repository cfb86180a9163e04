//! The command line.

use crate::asking::Asking;
use crate::draining;
use crate::faults::Fault;
use crate::scope::Scope;
use crate::usage::Usage;
use clap::error::{ContextKind, ErrorKind};
use clap::{Args, Parser, Subcommand};
use gpuslice_allocation::{Memory, Share, TenantName};
use gpuslice_daemon::config::simulation::Simulation;
use gpuslice_timeshare::Policy;
use std::time::Duration;
use std::{ffi::OsString, net::SocketAddr, path::PathBuf};

/// Share NVIDIA GPUs between unmodified CUDA programs, with memory and compute quotas.
#[derive(Parser)]
#[command(version, after_help = "GPUSLICE_HOME names the folder that holds the daemon's socket and tenants.")]
pub struct Arguments {
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Show three programs sharing a card, simulated where there is no driver
    Demo,
    /// Run a command in a slice of a card
    Run(Run),
    /// Make a slice that lasts, for `run --in` or for a container, and print the name to give Docker or Podman as --device
    Create(Create),
    /// Free a slice that `create` made
    Delete {
        #[arg(help = "The tenant's name, as `status` shows it")]
        name: String,
    },
    /// Show the cards and their tenants
    Status {
        #[arg(long, help = "Print JSON, for programs")]
        json: bool,
        /// Also list each tenant's GPU processes, with their memory
        #[arg(long)]
        processes: bool,
        /// For a cluster: only its totals, teams and waiting pods
        #[arg(long, conflicts_with = "processes")]
        overview: bool,
        #[command(flatten)]
        scope: Scope,
    },
    /// Watch the cards and slices, asked against got
    Top {
        #[command(flatten)]
        scope: Scope,
    },
    /// Check all that slices need, and give the fix for each failure
    Doctor {
        /// Also write the evidence for a bug report
        #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "gpuslice-bundle.json")]
        bundle: Option<PathBuf>,
        #[command(flatten)]
        scope: Scope,
    },
    /// End a tenant's processes and free its slices
    Stop {
        #[arg(
            help = "The name of a tenant or a waiting job, as `status` shows it",
            required_unless_present = "user"
        )]
        name: Option<String>,
        /// All of this user's jobs, running and waiting
        #[arg(long, conflicts_with = "name")]
        user: Option<String>,
        /// What the job is told on its stderr
        #[arg(long, value_name = "TEXT")]
        reason: Option<String>,
    },
    /// Wait for a job of `run --detach` to end, and exit with its code
    Wait {
        /// As `run --detach` has printed it
        name: TenantName,
    },
    /// Show your limits, your jobs, your place in the queue, and what you have used
    Me {
        /// Another user's, in place of your own
        #[arg(long)]
        user: Option<String>,
    },
    /// Let no new job onto some cards, as before a repair
    Drain(draining::Drain),
    /// Let jobs onto drained cards again
    Undrain(draining::Cards),
    /// Move a waiting job to the head of the queue
    Promote {
        /// The job's name, as `status` shows it
        name: String,
    },
    /// Show who booked and used what
    Usage(Usage),
    /// Give every program on this machine a slice at its first use of CUDA. Without a word, say whether that is on
    Auto { switch: Option<Switch> },
    /// Hold a Slurm job to its shards; Slurm's TaskProlog runs this
    SlurmTaskProlog {
        /// As in gres.conf
        #[arg(long, value_name = "COUNT", default_value = "20")]
        shards_per_card: std::num::NonZeroU32,
    },
    /// Change a tenant's memory or share while it runs
    Resize {
        /// The tenant's name, as `status` shows it
        name: String,
        /// Memory on each card, such as 4Gi, 512Mi or 25%
        #[arg(long, value_name = "AMOUNT", allow_hyphen_values = true)]
        memory: Option<Memory>,
        /// Percentage of each card's time, or `none` to share the unbooked time
        #[arg(long, value_name = "PERCENT", allow_negative_numbers = true)]
        core: Option<NewShare>,
    },
    /// Move a suspendable tenant's memory to the host. It comes back at its next use of the card
    Suspend {
        /// The tenant's name, as `status` shows it
        name: String,
    },
    /// Bring a suspended tenant back to its card
    Resume {
        /// The tenant's name, as `status` shows it
        name: String,
    },
    /// List the policies, or change how cards divide their time
    Policy {
        /// A name, or a number from 0 to 7
        #[arg(allow_negative_numbers = true)]
        policy: Option<Policy>,
        /// Only for these cards, by index or UUID
        #[arg(long, value_name = "CARDS", value_delimiter = ',', requires = "policy")]
        card: Vec<String>,
    },
    /// Run the node daemon in the foreground
    Daemon {
        /// The settings file, which options override. The daemon of /var/lib/gpuslice reads /etc/gpuslice/config.toml
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Simulate these cards in place of the machine's own: t4, v100, a100, h100, rtx4090. With h100@535, on an older driver.
        /// With h100+short-slices, with another timing. With t4+exclusive or h100+3g.40gb+1g.10gb, in that mode.
        /// Or a .toml file that describes cards and their links
        #[arg(long, value_name = "CARDS", value_delimiter = ',')]
        simulate: Vec<Simulation>,
        /// How each card's time is divided; see `gpuslice policy`. By default, hybrid
        #[arg(long, value_name = "NAME", value_parser = |text: &str| text.parse().and_then(Policy::as_default))]
        policy: Option<Policy>,
        /// Which card a slice goes to: by default spread, where it and its neighbours get most time; or binpack, the fullest
        #[arg(long, value_name = "WAY")]
        placement: Option<gpuslice_allocation::Strategy>,
        /// Let suspendable slices book this many times a card's memory, from 1 to 20. By default, 1
        #[arg(long, value_name = "FACTOR", allow_negative_numbers = true)]
        overbook: Option<gpuslice_allocation::Factor>,
        /// For a process without the shim, or a tenant over its quota: report it; by default protect others, by ending it once it takes their memory; or end it
        #[arg(long, value_name = "ACTION")]
        on_violation: Option<gpuslice_daemon::OnViolation>,
        /// Serve metrics for Prometheus, by default on 127.0.0.1:2112
        #[arg(long, value_name = "ADDRESS", num_args = 0..=1, default_missing_value = "127.0.0.1:2112")]
        metrics: Option<SocketAddr>,
        /// Where `create` writes its specs for container runtimes. By default, /var/run/cdi
        #[arg(long, value_name = "FOLDER")]
        cdi_folder: Option<PathBuf>,
        /// Where tenants' files are kept, best on a tmpfs. By default /run/gpuslice for the daemon of /var/lib/gpuslice, and otherwise the state folder
        #[arg(long, value_name = "FOLDER")]
        runtime_folder: Option<PathBuf>,
        #[command(flatten)]
        log: Log,
        #[arg(long, hide = true)]
        detach: bool,
    },
    /// List and change node pools in Kubernetes
    Pool(gpuslice_control_plane::PoolCommand),
    /// Run the daemon with its device plugin; the Helm chart does this
    Node {
        #[command(flatten)]
        options: gpuslice_node_agent::Options,
        #[command(flatten)]
        log: Log,
    },
    /// Run the webhook and the scheduler extender; the Helm chart does this
    Control {
        #[command(flatten)]
        options: gpuslice_control_plane::Options,
        #[command(flatten)]
        log: Log,
    },
    /// Have the cluster's nodes clean up, before the chart is removed without Helm
    PrepareUninstall(gpuslice_control_plane::Uninstall),
    #[command(hide = true)]
    NestedRuntime { words: Vec<OsString> },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages into a folder
    Manual { folder: PathBuf },
    /// Use the daemon's simulated cards
    #[command(subcommand)]
    Sim(Sim),
    /// Measure sharing on an idle card, beside the bare card, and write JSON and an HTML page
    Bench(gpuslice_bench::bench::Options),
    /// Check and measure gpuslice on an idle card, and write a report
    Selftest(gpuslice_selftest::Options),
    #[command(hide = true)]
    VisibleCards,
    #[command(hide = true)]
    KeepFiles,
    #[command(hide = true)]
    TryCheckpoint { driver: PathBuf, shim: PathBuf, folder: PathBuf },
    #[command(hide = true)]
    TryMemoryLimit { nvml: PathBuf, card: String, cgroup: PathBuf },
    #[command(subcommand, hide = true)]
    Worker(gpuslice_bench::workers::Worker),
    #[command(subcommand, hide = true)]
    Probe(gpuslice_selftest::Probe),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Switch {
    On,
    Off,
}

#[derive(Args, Default)]
pub struct Log {
    /// Log one JSON object a line
    #[arg(long)]
    pub log_json: bool,
}

#[derive(Args)]
pub struct Create {
    /// The tenant's name
    pub name: TenantName,
    #[command(flatten)]
    pub asking: Asking,
    /// The user who is to own it. Only for the daemon's user and root
    #[arg(long)]
    pub user: Option<String>,
    /// Join the queue where there is no room now. With --wait=10m, give up after that long
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, value_parser = crate::times::duration)]
    pub wait: Option<Option<Duration>>,
    /// End its programs and delete it then: at the end of a date such as 2027-01-31, at "2027-01-31 18:00", or after a time such as 3d
    #[arg(long, value_name = "WHEN", value_parser = crate::times::time_until)]
    pub until: Option<Duration>,
}

#[derive(Args)]
pub struct Run {
    #[command(flatten)]
    pub asking: Asking,
    /// The tenant's name. By default, the program and its pid
    #[arg(long)]
    pub name: Option<TenantName>,
    /// Join the queue where there is no room now. With --wait=10m, give up after that long
    #[arg(long, value_name = "DURATION", num_args = 0..=1, require_equals = true, value_parser = crate::times::duration)]
    pub wait: Option<Option<Duration>>,
    /// End the job once it has run for this long, such as 90m or 2d
    #[arg(long, value_name = "DURATION", value_parser = crate::times::duration)]
    pub time: Option<Duration>,
    /// End with one line: what the job used, and what to ask for next time
    #[arg(long)]
    pub summary: bool,
    /// Let the job wait and run without the terminal, and print its name
    #[arg(long)]
    pub detach: bool,
    /// Where a detached job's output is added. By default, NAME.log in this folder
    #[arg(long, value_name = "FILE", requires = "detach")]
    pub log: Option<PathBuf>,
    /// Run in this slice, which `create` has made, in place of a new one
    #[arg(long = "in", value_name = "NAME", conflicts_with_all = ["Asking", "name", "wait", "time", "summary"])]
    pub within: Option<String>,
    #[command(flatten)]
    pub command: Command,
}

#[derive(Clone, Copy)]
pub struct NewShare(pub Option<Share>);

impl std::str::FromStr for NewShare {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim().eq_ignore_ascii_case("none") {
            return Ok(Self(None));
        }
        let share = text
            .parse()
            .map_err(|_| "give a whole percentage from 1 to 100, or `none` to share the unbooked time")?;
        Ok(Self(Some(share)))
    }
}

#[derive(Subcommand)]
pub enum Sim {
    /// Run a command on them, with no shim and no slice
    Exec(Command),
    /// Give one of them a fault, to try health checks and alerts
    Fault {
        /// The card's index
        card: usize,
        /// An Xid such as 79; hang; mig; or none, as after a reset
        fault: Fault,
    },
    /// Change the compute mode of one of them, as `nvidia-smi --compute-mode` would
    Mode {
        /// The card's index
        card: usize,
        /// default, exclusive or prohibited
        mode: gpuslice_sim::ComputeMode,
    },
    /// Divide one of them into MIG instances, as `nvidia-smi mig` would
    Mig {
        /// The card's index
        card: usize,
        /// Such as 3g.40gb,1g.10gb; or off
        #[arg(value_delimiter = ',', required = true)]
        profiles: Vec<String>,
    },
}

#[derive(Args)]
pub struct Command {
    /// The program and its arguments
    #[arg(value_name = "COMMAND", required = true, trailing_var_arg = true)]
    pub words: Vec<OsString>,
}

/// Other tools' words for our options and commands, each with ours. They differ too much for clap to suggest it.
const NEAR_MISSES: [(&[&str], &str); 14] = [
    (&["--mem", "--gpu-memory", "--vram", "-m"], "--memory"),
    (&["--gpus", "--gpu", "--devices", "-g"], "--cards for how many, or --card for which"),
    (&["--device"], "--card"),
    (&["--cores", "--share", "--compute"], "--core"),
    (&["--timeout", "--walltime"], "--time"),
    (&["--queue"], "--wait"),
    (&["--background", "--output", "-d", "-o"], "--detach, with --log FILE"),
    (&["limits", "quota", "whoami"], "me"),
    (&["ps", "ls", "list", "queue", "squeue"], "status"),
    (&["kill", "cancel", "scancel"], "stop"),
    (&["rm", "remove"], "delete"),
    (&["exec", "start", "submit"], "run"),
    (&["history", "report", "sacct"], "usage"),
    (&["watch", "monitor"], "top"),
];

fn suggestion(error: &clap::Error) -> Option<String> {
    let context =
        |kinds: [ContextKind; 2]| kinds.into_iter().find_map(|kind| error.get(kind)).map(ToString::to_string);
    if !matches!(error.kind(), ErrorKind::UnknownArgument | ErrorKind::InvalidSubcommand) {
        return None;
    }
    let typed = context([ContextKind::InvalidSubcommand, ContextKind::InvalidArg])?;
    let known =
        NEAR_MISSES.iter().find(|(words, _)| words.contains(&&*typed)).map(|(_, meant)| meant.to_string());
    known.or_else(|| context([ContextKind::SuggestedSubcommand, ContextKind::SuggestedArg]))
}

/// Clap's error as one line, with the way out.
pub fn one_line(error: &clap::Error) -> String {
    let argument = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let line = match error.kind() {
        ErrorKind::MissingRequiredArgument if argument.contains("COMMAND") => {
            "no command was given; put it after `--`, as in `-- python train.py`".into()
        }
        ErrorKind::ValueValidation => {
            let value = error.get(ContextKind::InvalidValue).map(ToString::to_string).unwrap_or_default();
            let reason = std::error::Error::source(error).map(ToString::to_string).unwrap_or_default();
            format!("{} {value:?}: {reason}", argument.split(' ').next().unwrap_or_default())
        }
        _ => {
            let text = error.to_string();
            let cause = text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
            let hint = suggestion(error).map(|meant| format!("try {meant}, or ")).unwrap_or_default();
            format!("{}; {hint}see `gpuslice help`", cause.split_whitespace().collect::<Vec<_>>().join(" "))
        }
    };
    line.replace(char::is_control, "?")
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::fs;

    #[test]
    fn the_manuals_commands_parse() {
        let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
        let pages = fs::read_dir(root.join("docs"))
            .unwrap()
            .map(|entry| entry.unwrap().path())
            .chain([root.join("README.md")]);
        let text =
            pages.map(|page| fs::read_to_string(page).unwrap()).collect::<String>().replace("\\\n", "");
        let blocks = text.split("```sh\n").skip(1).filter_map(|rest| rest.split("```").next());
        let commands: Vec<&str> =
            blocks.flat_map(str::lines).filter(|line| line.starts_with("gpuslice ")).collect();
        assert!(commands.len() > 20);
        for command in commands {
            let words =
                shlex::split(command).unwrap().into_iter().take_while(|word| !["&", ">"].contains(&&**word));
            assert_eq!(
                Arguments::try_parse_from(words).err().map(|error| error.to_string()),
                None,
                "{command}"
            );
        }
    }
}
