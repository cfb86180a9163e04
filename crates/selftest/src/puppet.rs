//! Processes that take and give back memory on command, for tests with several of them.

use crate::routes::{ROUTES, Undo};
use anyhow::{Context, Result, bail};
use gpuslice_bench::gpu::{self, Gpu, MIB};
use gpuslice_bench::workers::report;
use nix::unistd::{ForkResult, fork, pause};

pub fn hold(mib: usize) -> Result<()> {
    let _gpu = Gpu::open()?;
    report(&gpu::allocate(mib * MIB).is_ok())?;
    Ok(std::io::read_to_string(std::io::stdin()).map(drop)?)
}

struct Puppet {
    gpu: Gpu,
    taken: Vec<Undo>,
}

impl Puppet {
    /// Returns whether it was granted.
    fn take(&mut self, route: &str) -> Result<bool> {
        let route = ROUTES.iter().find(|known| known.name == route).context("no such route")?;
        match (route.take)(&self.gpu) {
            Ok(undo) => self.taken.push(undo),
            Err(failure) if failure.code == gpu::OUT_OF_MEMORY => return Ok(false),
            Err(failure) => bail!(failure),
        }
        Ok(true)
    }

    fn undo(&mut self, pick: usize) -> Result<()> {
        let Some(index) = pick.checked_rem(self.taken.len()) else { return Ok(()) };
        Ok(self.taken.swap_remove(index)()?)
    }

    fn obey(&mut self, command: &str) -> Result<bool> {
        match command.split_once(' ').unwrap_or((command, "")) {
            ("take", route) => return self.take(route),
            ("undo", pick) => self.undo(pick.parse()?)?,
            ("fail", _) => return Ok(gpu::allocate(1 << 50).is_ok() || gpu::allocate(0).is_ok()),
            ("launch", _) => self.gpu.burn(1, 10, None).and_then(|()| self.gpu.synchronize())?,
            // The child outlives the parent for a while, and keeps its memory alive.
            // SAFETY: the child only waits for its alarm.
            ("fork", _) if matches!(unsafe { fork() }?, ForkResult::Child) => {
                (0..3).for_each(|stream| _ = nix::unistd::close(stream));
                nix::unistd::alarm::set(1);
                loop {
                    pause();
                }
            }
            ("churn", _) => (0..).try_for_each(|round: usize| {
                self.take(["plain", "odd_sizes", "stream_ordered", "vmm_released", "array"][round % 5])?;
                self.gpu.burn(2, 10, None)?;
                self.undo(0)
            })?,
            ("fork" | "look", _) => {}
            _ => bail!("no such command"),
        }
        Ok(true)
    }
}

/// Answers each line of stdin with whether it succeeded and the MiB that are free.
pub fn run() -> Result<()> {
    let mut puppet = Puppet { gpu: Gpu::open()?, taken: Vec::new() };
    std::io::stdin().lines().try_for_each(|line| report(&(puppet.obey(&line?)?, gpu::memory_info()?.0 / MIB)))
}
