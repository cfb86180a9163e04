//! Shapes of work that defeat different kinds of limiter.

use super::{Progress, report};
use crate::cu;
use crate::gpu::Gpu;
use anyhow::Result;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, thread, time::Duration};

const REPORT_PERIOD: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, clap::ValueEnum)]
pub enum Shape {
    /// Kernels of 20 ms, a second of them queued at once
    Long,
    /// Kernels of 200 us, as in a training step
    Mid,
    /// Kernels of 5 us, about as short as a launch
    Tiny,
    /// Replays of a graph of 100 kernels, as in decoding
    Graph,
    /// Many tiny kernels, then a few long ones
    Mixed,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub fn run(gpu: &Gpu, shape: Shape) -> Result<()> {
    let tally = gpu.tally()?;
    let burn = |count, micros| gpu.burn(count, micros, Some(tally));
    let graph = gpu.capture(|| burn(100, 100))?;
    // It reads what the card writes, so that no driver call comes between the work and its measure.
    let reporter = thread::spawn(move || {
        while report(&Progress {
            at: gpuslice_node::now(),
            work: tally.seen.load(Relaxed),
            ..Progress::default()
        })
        .is_ok()
        {
            thread::sleep(REPORT_PERIOD);
        }
    });
    while !reporter.is_finished() {
        match shape {
            Shape::Long => burn(50, 20_000),
            Shape::Mid => burn(200, 200),
            Shape::Tiny => burn(2000, 5),
            Shape::Graph => (0..4).try_for_each(|_| cu!(cuGraphLaunch(graph, gpu.stream))),
            Shape::Mixed => burn(300, 5).and_then(|()| burn(4, 20_000)),
        }?;
        gpu.synchronize()?;
    }
    Ok(())
}
