//! A program that works, and from a given moment takes memory until it has enough or is refused.

use super::output::report;
use crate::gpu::{self, Gpu, MIB};
use crate::progress::Progress;
use anyhow::Result;
use gpuslice_daemon::now;

const PIECE_MIB: usize = 128;
/// This much memory comes a piece at a time, slowly enough to be seen. The rest comes at once.
const GRADUAL_MIB: usize = 4096;

/// A refusal is reported as a fault.
pub fn run(gpu: &Gpu, from: u64, mib: usize) -> Result<()> {
    let mut progress = Progress::now();
    loop {
        gpu.burn(1, 1000, None)?;
        gpu.synchronize()?;
        while now() >= from && progress.held_mib < mib && progress.faults == 0 {
            match gpu::allocate(PIECE_MIB * MIB) {
                Ok(_) => progress.held_mib += PIECE_MIB,
                Err(_) => progress.faults = 1,
            }
            if progress.held_mib < GRADUAL_MIB {
                break;
            }
        }
        progress.at = now();
        progress.work += 1;
        report(&progress)?;
        std::thread::sleep(std::time::Duration::from_millis(30));
    }
}
