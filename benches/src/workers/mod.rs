//! The programs that run as tenants. Each tells of its progress in lines of JSON.

mod allocation_cost;
mod burner;
mod greedy;
pub mod launch_cost;
mod load;

use crate::gpu::Gpu;
use anyhow::Result;
use serde::{Deserialize, Serialize};
use std::io::Write;

pub use greedy::Refusal;
pub use load::Shape;

#[derive(Debug, Clone, clap::Subcommand)]
pub enum Worker {
    /// Fills 90% of the free memory with results, over and over
    Burner {
        #[arg(long)]
        most_mib: usize,
        #[arg(long)]
        check: bool,
    },
    /// Tries to hold this much memory
    Greedy { mib: usize },
    /// Keeps the card busy with one shape of work
    Load { shape: Shape },
    /// Times launches through the shim and past it
    LaunchCost,
    /// Times small allocations through the shim and past it
    AllocationCost { live_blocks: usize },
}

/// Counts since the worker began.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// On the monotonic clock, in nanoseconds.
    pub at: u64,
    pub work: u64,
    pub faults: u64,
    pub held_mib: usize,
}

/// Fails once nobody listens, which is how a worker whose starter has died comes to an end.
pub fn report(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(value)?)?)
}

impl Worker {
    pub fn run(self) -> Result<()> {
        let gpu = Gpu::open()?;
        match self {
            Self::Burner { most_mib, check } => burner::run(&gpu, most_mib, check),
            Self::Greedy { mib } => report(&greedy::run(&gpu, mib)?),
            Self::Load { shape } => load::run(&gpu, shape),
            Self::AllocationCost { live_blocks } => report(&allocation_cost::run(&gpu, live_blocks)?),
            Self::LaunchCost => report(&launch_cost::run(&gpu)?),
        }
    }
}
