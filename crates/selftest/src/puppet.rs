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

/// The child lives for a second. If it outlives its parent, it keeps the parent's memory alive.
fn fork_lingering_child() -> Result<()> {
    // SAFETY: the child only waits for its alarm.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        return Ok(());
    }
    for stream in 0..3 {
        // The child must not keep its parent's pipes open. One that is closed already is as good.
        let _ = nix::unistd::close(stream);
    }
    nix::unistd::alarm::set(1);
    loop {
        pause();
    }
}

struct Puppet {
    gpu: Gpu,
    taken: Vec<Undo>,
}

impl Puppet {
    /// Returns whether the memory was granted.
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
        let undo = self.taken.swap_remove(index);
        Ok(undo()?)
    }

    /// Takes memory, works and gives memory back, until the process is ended.
    fn churn(&mut self) -> Result<()> {
        for route in ["plain", "odd_sizes", "stream_ordered", "vmm_released", "array"].iter().cycle() {
            self.take(route)?;
            self.gpu.burn(2, 10, None)?;
            self.undo(0)?;
        }
        Ok(())
    }

    fn obey(&mut self, command: &str) -> Result<bool> {
        match command.split_once(' ').unwrap_or((command, "")) {
            ("take", route) => return self.take(route),
            ("undo", pick) => self.undo(pick.parse()?)?,
            // The driver refuses both of these sizes.
            ("fail", _) => return Ok(gpu::allocate(1 << 50).is_ok() || gpu::allocate(0).is_ok()),
            ("launch", _) => {
                self.gpu.burn(1, 10, None)?;
                self.gpu.synchronize()?;
            }
            ("fork", _) => fork_lingering_child()?,
            ("churn", _) => self.churn()?,
            ("look", _) => {}
            _ => bail!("no such command"),
        }
        Ok(true)
    }
}

/// Answers each line of stdin with whether it succeeded and the MiB that are free.
pub fn run() -> Result<()> {
    let mut puppet = Puppet { gpu: Gpu::open()?, taken: Vec::new() };
    for line in std::io::stdin().lines() {
        let went_well = puppet.obey(&line?)?;
        let (free, _) = gpu::memory_info()?;
        report(&(went_well, free / MIB))?;
    }
    Ok(())
}
