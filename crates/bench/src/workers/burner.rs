//! A stress test in the manner of gpu_burn: the same sum into every buffer, queued all at once.

use super::output::report;
use crate::cu;
use crate::gpu::{self, Gpu, MIB, Outcome, THREADS_PER_BLOCK, argument, sys::CUdeviceptr};
use crate::progress::Progress;
use anyhow::{Result, ensure};

const BUFFER: usize = 64 * MIB;
const WORDS: u32 = (BUFFER / 4) as u32;
const BLOCKS: u32 = WORDS / THREADS_PER_BLOCK;
const ROUNDS: u32 = 1024;

/// Computes the word that the `stir` kernel writes at `index`.
fn stirred(index: u32, seed: u32) -> u32 {
    (0..ROUNDS).fold(index ^ seed, |x, _| {
        let x = x.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        x ^ x >> 15
    })
}

/// The card compares the buffers with each other, and the host a sample of one with its own sums.
fn count_faults(gpu: &Gpu, buffers: &[CUdeviceptr], counter: CUdeviceptr, seed: u32) -> Outcome<u64> {
    let compare = gpu.kernel(c"compare")?;
    cu!(cuMemsetD32Async(counter, 0, 1, gpu.stream))?;
    for pair in buffers.windows(2) {
        gpu::launch(
            compare,
            BLOCKS,
            gpu.stream,
            &mut [argument(&pair[0]), argument(&pair[1]), argument(&counter)],
        )?;
    }
    gpu.synchronize()?;
    let index = seed.wrapping_mul(2_654_435_761) % WORDS;
    let sample_is_wrong = gpu::read::<u32>(buffers[0] + u64::from(index) * 4)? != stirred(index, seed);
    Ok(u64::from(gpu::read::<u32>(counter)?) + u64::from(sample_is_wrong))
}

pub fn run(gpu: &Gpu, most_mib: usize, check: bool) -> Result<()> {
    let stir = gpu.kernel(c"stir")?;
    let counter = gpu::allocate(4)?;
    let (free, _) = gpu::memory_info()?;
    let count = (free / 10 * 9).min(most_mib * MIB) / BUFFER;
    ensure!(count >= 2, "the burner needs room for two buffers of {} MiB", BUFFER / MIB);
    let buffers = (0..count).map(|_| gpu::allocate(BUFFER)).collect::<Outcome<Vec<_>>>()?;
    let mut progress = Progress { held_mib: count * BUFFER / MIB, ..Progress::now() };
    for seed in 1u32.. {
        report(&Progress { at: gpuslice_daemon::now(), ..progress })?;
        for buffer in &buffers {
            gpu::launch(
                stir,
                BLOCKS,
                gpu.stream,
                &mut [argument(buffer), argument(&seed), argument(&ROUNDS)],
            )?;
        }
        if check {
            progress.faults += count_faults(gpu, &buffers, counter, seed)?;
        }
        gpu.synchronize()?;
        progress.work += count as u64;
    }
    Ok(())
}
