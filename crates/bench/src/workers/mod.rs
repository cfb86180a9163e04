//! The programs that run as tenants. Each tells of its progress in lines of JSON.

mod allocation_cost;
mod burner;
mod greedy;
mod grower;
pub mod launch_cost;
mod load;
mod notebook;
mod output;
pub mod server;

use crate::gpu::Gpu;
use anyhow::Result;
use std::time::Duration;

pub use greedy::Refusal;
pub use load::Shape;
pub use output::report;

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
    /// Takes this much memory from a time on the monotonic clock, and works throughout
    Grower { from: u64, mib: usize },
    /// Keeps the card busy with one shape of work
    Load {
        shape: Shape,
        /// Stays idle for this long first
        #[arg(long, default_value = "0")]
        rest_millis: u64,
    },
    /// Holds this much memory, and uses the card only when it is told to
    Notebook { mib: usize },
    /// Serves requests of this length, with pauses between them
    Server { request_millis: u32 },
    /// Times launches through the shim and past it
    LaunchCost,
    /// Times small allocations through the shim and past it
    AllocationCost { live_blocks: usize },
}

impl Worker {
    pub fn run(self) -> Result<()> {
        let gpu = Gpu::open()?;
        match self {
            Self::Burner { most_mib, check } => burner::run(&gpu, most_mib, check),
            Self::Greedy { mib } => report(&greedy::run(&gpu, mib)?),
            Self::Grower { from, mib } => grower::run(&gpu, from, mib),
            Self::Load { shape, rest_millis } => load::run(&gpu, shape, Duration::from_millis(rest_millis)),
            Self::Notebook { mib } => notebook::run(&gpu, mib),
            Self::Server { request_millis } => server::run(&gpu, request_millis),
            Self::AllocationCost { live_blocks } => report(&allocation_cost::run(&gpu, live_blocks)?),
            Self::LaunchCost => report(&launch_cost::run(&gpu)?),
        }
    }
}
