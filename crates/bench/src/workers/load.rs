//! Shapes of work that defeat different kinds of limiter.

use super::output::report;
use crate::cu;
use crate::gpu::{self, Gpu, MIB, Outcome};
use crate::progress::Progress;
use anyhow::Result;
use gpuslice_daemon::now;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::{fmt, ptr::null_mut, thread, time::Duration};

const REPORT_PERIOD: Duration = Duration::from_millis(50);
/// A load that starts late reports more often, since the first moments matter.
const FINE_REPORT_PERIOD: Duration = Duration::from_millis(2);
const COPY_BYTES: usize = 256 * MIB;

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
    /// Kernels of a second
    Huge,
    /// Kernels of 1 ms on eight streams
    Streams,
    /// Kernels of 200 us, with a host function after every ten
    Callbacks,
    /// Copies within the card
    Copies,
    /// A small model's requests: short kernels with the host's work between, on a card that is 93% idle
    Sparse,
    /// Bursts of ten kernels of 5 us, as with small batches; three quarters idle
    Eager,
    /// 2 ms of kernels, then 4 ms on the host, as in decoding with sampling there
    Token,
    /// 40 ms of kernels, and 25 ms on the host while they run, as in training
    Step,
}

impl Shape {
    /// Returns whether the shape's work on the host can leave the card idle.
    pub fn rests(self) -> bool {
        matches!(self, Self::Callbacks | Self::Sparse | Self::Eager | Self::Token | Self::Step)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

unsafe extern "C" fn nothing(_: *mut c_void) {}

pub fn run(gpu: &Gpu, shape: Shape, rest: Duration) -> Result<()> {
    let tally = gpu.tally()?;
    let burn = |count, micros| gpu.burn(count, micros, Some(tally));
    let graph = gpu.capture(|| burn(100, 100))?;
    let stream_count = if shape == Shape::Streams { 8 } else { 0 };
    let streams = (0..stream_count).map(|_| gpu::new_stream()).collect::<Outcome<Vec<_>>>()?;
    let block = if shape == Shape::Copies { gpu::allocate(2 * COPY_BYTES)? } else { 0 };
    let copy = || cu!(cuMemcpyDtoDAsync_v2(block + COPY_BYTES as u64, block, COPY_BYTES, gpu.stream));
    let call_host = || cu!(cuLaunchHostFunc(gpu.stream, Some(nothing), null_mut()));
    let rests_until = (!rest.is_zero()).then(|| now() + rest.as_nanos() as u64);
    // The reporter reads what the card writes, so that no driver call comes between the work and its measure.
    let reporter = thread::spawn(move || -> Result<()> {
        let mut told = None;
        loop {
            let work = tally.seen.load(Relaxed);
            // `Huge` reports only changes, since only the moments at which its kernels end tell their rate.
            if told != Some(work) || shape != Shape::Huge {
                told = Some(work);
                report(&Progress { work, rests_until, ..Progress::now() })?;
            }
            thread::sleep(if rests_until.is_some() { FINE_REPORT_PERIOD } else { REPORT_PERIOD });
        }
    });
    nix::sys::prctl::set_timerslack(1000)?;
    // The host's work is a sleep, so that several such tenants need no core each.
    let host = |micros| thread::sleep(Duration::from_micros(micros));
    thread::sleep(rest);
    while !reporter.is_finished() {
        match shape {
            Shape::Long => burn(50, 20_000)?,
            Shape::Mid => burn(200, 200)?,
            Shape::Tiny => burn(2000, 5)?,
            Shape::Graph => {
                for _ in 0..4 {
                    cu!(cuGraphLaunch(graph, gpu.stream))?;
                }
            }
            Shape::Mixed => {
                burn(300, 5)?;
                burn(4, 20_000)?;
            }
            Shape::Huge => burn(4, 1_000_000)?,
            Shape::Streams => {
                for &stream in streams.iter().cycle().take(80) {
                    gpu.burn_on(stream, 1, 1000, Some(tally))?;
                }
            }
            Shape::Callbacks => {
                for _ in 0..20 {
                    burn(10, 200)?;
                    call_host()?;
                }
            }
            Shape::Copies => {
                for _ in 0..100 {
                    copy()?;
                    burn(1, 1)?;
                }
            }
            Shape::Sparse => {
                for _ in 0..20 {
                    for micros in [2, 4, 10] {
                        burn(1, micros)?;
                    }
                    host(210);
                }
            }
            Shape::Eager => {
                for _ in 0..100 {
                    burn(10, 5)?;
                    host(150);
                }
            }
            Shape::Token => {
                burn(20, 100)?;
                gpu.synchronize()?;
                host(4000);
            }
            Shape::Step => {
                burn(200, 200)?;
                host(25_000);
            }
        }
        for &stream in &streams {
            cu!(cuStreamSynchronize(stream))?;
        }
        gpu.synchronize()?;
    }
    Ok(())
}
