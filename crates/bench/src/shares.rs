//! Shares as work done, against the same work on the bare card in the same run.

use crate::process::Running;
use crate::stage::Stage;
use crate::workers::Shape;
use anyhow::Result;
use gpuslice_daemon::now;
use std::{collections::BTreeMap, process::Command, thread, time::Duration};

/// Measuring starts only after this time, since a slice begins with a burst on what it saved while it started.
const SETTLE: Duration = Duration::from_millis(1200);
const BARE_SPAN: Duration = Duration::from_millis(2000);
const LARGEST_SLICE_MIB: usize = 2048;

/// Starts workers, and returns them once all have settled, with the time.
pub fn start_all(commands: impl IntoIterator<Item = Command>) -> Result<(Vec<Running>, u64)> {
    let mut running = Vec::new();
    for mut command in commands {
        running.push(Running::start(&mut command)?);
    }
    for worker in &mut running {
        worker.wait_until_ready()?;
    }
    thread::sleep(SETTLE);
    Ok((running, now()))
}

/// Each worker's work per second while all run together.
pub fn rates(commands: impl IntoIterator<Item = Command>, span: Duration) -> Result<Vec<f64>> {
    let (mut running, since) = start_all(commands)?;
    thread::sleep(span);
    running.iter_mut().map(|worker| worker.rate(since)).collect()
}

pub fn bare_rate(command: Command) -> Result<f64> {
    Ok(rates([command], BARE_SPAN)?[0])
}

pub struct Meter<'a> {
    stage: &'a Stage,
    bare: BTreeMap<Shape, f64>,
}

impl<'a> Meter<'a> {
    pub fn new(stage: &'a Stage) -> Self {
        Self { stage, bare: BTreeMap::new() }
    }

    /// Returns the command for a load in a slice with this share. Without a share, it runs on the bare card.
    pub fn load(&self, shape: Shape, core: Option<u32>) -> Command {
        let words = ["worker", "load", &shape.to_string()];
        let mib = (self.stage.free_mib() / 20).min(LARGEST_SLICE_MIB);
        if core.is_some() { self.stage.own_in_slice(mib, core, &words) } else { self.stage.own_bare(&words) }
    }

    /// Returns the work that each load does while all run together, in percent of the bare card.
    pub fn measure(&mut self, loads: &[(Shape, Option<u32>)], span: Duration) -> Result<Vec<f64>> {
        for &(shape, _) in loads {
            if !self.bare.contains_key(&shape) {
                let rate = bare_rate(self.load(shape, None))?;
                self.bare.insert(shape, rate);
            }
        }
        let rates = rates(loads.iter().map(|&(shape, core)| self.load(shape, core)), span)?;
        Ok(rates.iter().zip(loads).map(|(rate, (shape, _))| rate * 100.0 / self.bare[shape]).collect())
    }
}
