//! A program that holds data and a graph, and uses the card only when it is told to.

use super::{launch_cost::past_shim, output::report};
use crate::cu;
use crate::gpu::{self, Gpu, MIB};
use anyhow::{Result, bail, ensure};
use nvml_wrapper::Nvml;
use std::time::Instant;

/// Only so much of each block is written, since a simulated card's memory is the host's.
const STAMP_WORDS: usize = 1024;
const BLOCK_MIB: usize = 512;

fn stamp(block: u64) -> [u32; STAMP_WORDS] {
    std::array::from_fn(|word| (block >> 20) as u32 ^ word as u32)
}

/// Allocates and stamps `mib` more. Returns false if some of it is refused.
fn take(blocks: &mut Vec<u64>, mib: usize) -> Result<bool> {
    for from in (0..mib).step_by(BLOCK_MIB) {
        let Ok(block) = gpu::allocate((mib - from).min(BLOCK_MIB) * MIB) else { return Ok(false) };
        cu!(cuMemcpyHtoD_v2(block, stamp(block).as_ptr().cast(), 4 * STAMP_WORDS))?;
        blocks.push(block);
    }
    Ok(true)
}

/// Asks NVML what `torch.cuda.utilization` and its like ask.
fn monitor() -> Result<()> {
    let nvml = Nvml::init()?;
    let card = nvml.device_by_index(0)?;
    ensure!(gpuslice_daemon::memory_of(&card)?.used > 0, "its memory does not show");
    card.utilization_rates()?;
    Ok(())
}

/// Replays the graph, and returns whether that worked and every block still has its stamp.
fn work(gpu: &Gpu, graph: gpu::sys::CUgraphExec, blocks: &[u64]) -> bool {
    let replayed = cu!(cuGraphLaunch(graph, gpu.stream)).and_then(|()| gpu.synchronize());
    replayed.is_ok() && blocks.iter().all(|&block| gpu::read(block) == Ok(stamp(block)))
}

/// Reports whether the program has got its memory. Then it obeys each line of stdin, and reports whether that went
/// well and how many microseconds it took.
#[allow(unsafe_code)]
pub fn run(gpu: &Gpu, mib: usize) -> Result<()> {
    let graph = gpu.capture(|| gpu.burn(2, 20, None))?;
    let mut blocks = Vec::new();
    let has_memory = take(&mut blocks, mib)?;
    report(&has_memory)?;
    for line in std::io::stdin().lines() {
        let line = line?;
        let began = Instant::now();
        let went_well = match line.split_once(' ').unwrap_or((&line, "")) {
            ("work", _) => work(gpu, graph, &blocks),
            ("take", mib) => take(&mut blocks, mib.parse()?)?,
            ("free", _) => gpu::memory_info().is_ok(),
            ("unhooked", _) => {
                gpu::attribute(gpu::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_WARP_SIZE).is_ok()
            }
            ("monitor", _) => monitor().is_ok(),
            ("name", _) => Nvml::init().and_then(|nvml| nvml.device_by_index(0)?.name()).is_ok(),
            ("managed", _) => cu!(made => cuMemAllocManaged(made, MIB, 1)).is_ok(),
            // SAFETY: that is the call's type.
            ("past", _) => unsafe { past_shim::<extern "C" fn() -> i32>(c"cuCtxSynchronize")?() == 0 },
            _ => bail!("no such command"),
        };
        report(&(went_well, began.elapsed().as_micros()))?;
    }
    Ok(())
}
