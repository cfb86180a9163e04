//! The user's choice of what the benchmark measures.

use serde::Serialize;
use std::{fmt, path::PathBuf, str::FromStr};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Scenario {
    /// Work done on a shared card, against the driver's own time-slicing
    Sharing,
    /// Shares, for each shape of work, alone and together
    Accuracy,
    /// A request's time in a small slice, and a steady tenant beside it
    Bursts,
    /// Shares and work done while other programs want all the host's processors
    Busy,
    /// xGPU's examples of its policies
    Policies,
    /// Work done under the parallel policy, against the driver's own time-slicing
    Parallel,
    /// Twenty busy tenants
    Twenty,
    /// A steady tenant beside workloads that defeat limiters
    #[value(alias = "neighbor")]
    Neighbour,
    /// An idle tenant lends its time, then wants it back
    Lending,
    /// A server's latency beside three burners
    Priority,
    /// A program asks for the whole card, beside a neighbour
    Memory,
    /// More notebooks than the card has memory for, beside a resident tenant
    Suspension,
    /// What a slice costs a program that has the card to itself
    Overhead,
    /// ResNet-50 training and graph-replayed decoding, in PyTorch
    Models,
    /// The program that --command names
    Command,
}

impl fmt::Display for Scenario {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A command line, split as a shell would split it.
#[derive(Debug, Clone)]
pub struct Words(pub(super) Vec<String>);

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
