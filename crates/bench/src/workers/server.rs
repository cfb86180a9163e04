//! A server that is idle most of the time, and times each request.

use super::output::report;
use crate::gpu::{Burn, Gpu};
use crate::progress::Progress;
use anyhow::Result;
use gpuslice_daemon::now;
use std::{thread, time::Duration};

const KERNEL_MICROS: u32 = 100;
/// A request of this many milliseconds or more counts as long.
pub const LONG_REQUEST: u32 = 50;

pub fn run(gpu: &Gpu, request_millis: u32) -> Result<()> {
    let kernels = request_millis * 1000 / KERNEL_MICROS;
    let mut work = 0;
    let request_micros = u64::from(request_millis) * 1000;
    // Long requests need a tenth of the card. Short ones come every 10 to 30 ms.
    let (shortest_pause, spread) = if request_millis >= LONG_REQUEST {
        (6 * request_micros, 6 * request_micros)
    } else {
        (10_000, 20_000)
    };
    for request in 0u64.. {
        let began = now();
        gpu.burn(kernels, KERNEL_MICROS, None)?;
        gpu.synchronize()?;
        work += u64::from(kernels * Burn::rounds(KERNEL_MICROS));
        report(&Progress { work, latency: Some(now() - began), ..Progress::now() })?;
        // The pauses are spread, so that they keep step with no round of turns or other server.
        let draw = (request + u64::from(std::process::id())) * 618 % 1000;
        thread::sleep(Duration::from_micros(shortest_pause + spread * draw / 1000));
    }
    Ok(())
}
