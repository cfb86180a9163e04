//! A server that is idle most of the time, and times each request.

use super::{Progress, report};
use crate::gpu::{Burn, Gpu};
use anyhow::Result;
use gpuslice_daemon::now;
use std::{thread, time::Duration};

const KERNEL_MICROS: u32 = 100;

pub fn run(gpu: &Gpu, request_millis: u32) -> Result<()> {
    let (kernels, mut work) = (request_millis * 1000 / KERNEL_MICROS, 0);
    for request in 0u64.. {
        let began = now();
        gpu.burn(kernels, KERNEL_MICROS, None)?;
        gpu.synchronize()?;
        work += u64::from(kernels * Burn::rounds(KERNEL_MICROS));
        report(&Progress { work, latency: Some(now() - began), ..Progress::now() })?;
        // Pauses of 10 to 30 ms, spread so that they keep step with no round of turns.
        thread::sleep(Duration::from_micros(10_000 + request * 12_361 % 20_000));
    }
    Ok(())
}
