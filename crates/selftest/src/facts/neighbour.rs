//! A busy context, beside which the card's switching shows.

use anyhow::Result;
use gpuslice_bench::gpu::Outcome;
use gpuslice_bench::process::Running;
use gpuslice_daemon::now;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

pub const SPAN: Duration = Duration::from_secs(1);

/// Another process that keeps the card full.
pub struct Neighbour {
    running: Running,
    alone: f64,
}

impl Neighbour {
    pub fn start() -> Result<Self> {
        let mut running =
            Running::start(Command::new(std::env::current_exe()?).args(["worker", "load", "mid"]))?;
        running.wait_until_ready()?;
        let since = now();
        sleep(SPAN);
        Ok(Self { alone: running.rate(since)?, running })
    }

    /// Repeats `step` for `SPAN`. Returns the part of its speed that the neighbour keeps, and the steps per second.
    pub fn beside(&mut self, mut step: impl FnMut() -> Outcome) -> Result<(f64, f64)> {
        let since = now();
        let began = Instant::now();
        let mut steps = 0.0;
        while began.elapsed() < SPAN {
            step()?;
            steps += 1.0;
        }
        Ok((self.running.rate(since)? / self.alone, steps / began.elapsed().as_secs_f64()))
    }
}
