//! The slice in which checks run, and the helpers that they all use.

use anyhow::Result;
use gpuslice_bench::gpu::{self, Gpu, MIB, Outcome};
use gpuslice_bench::process::Process;
use gpuslice_bench::workers::launch_cost::past_shim;
use nvml_wrapper::Nvml;
use std::{process::Command, sync::OnceLock};

pub const QUOTA_MIB: usize = 2048;
pub const QUOTA: usize = QUOTA_MIB * MIB;

pub type Check = (&'static str, fn(&Gpu) -> Result<()>);

macro_rules! checks {
    ($($name:ident),* $(,)?) => {
        pub const CHECKS: &[super::slice::Check] = &[$((stringify!($name), $name)),*];
    };
}
pub(super) use checks;

/// This is false while a check that has failed is run again on the bare card.
pub fn is_in_slice() -> bool {
    std::env::var_os("GPUSLICE_TENANT").is_some()
}

/// As `ensure`, for something that only a slice promises. On the bare card the condition is not even evaluated.
macro_rules! promised {
    ($condition:expr, $($message:tt)*) => {
        anyhow::ensure!(!super::slice::is_in_slice() || $condition, $($message)*)
    };
}
pub(super) use promised;

/// Returns the free memory. On the bare card, that is cut to what a slice would have, so that a check takes
/// no more there.
pub fn free() -> Outcome<usize> {
    Ok(gpu::memory_info()?.0.min(QUOTA))
}

/// Asks NVML past the shim for the card's use, to compare the ledger with. Checks assume that nothing else
/// on the card changes.
pub fn used_on_card() -> Result<usize> {
    type MemoryQuery = unsafe extern "C" fn(usize, *mut [usize; 3]) -> i32;
    static NVML: OnceLock<Nvml> = OnceLock::new();
    let nvml = match NVML.get() {
        Some(nvml) => nvml,
        None => {
            let nvml = Nvml::init()?;
            NVML.get_or_init(|| nvml)
        }
    };
    // Outside a slice the card is named by its UUID, and inside one it is the first.
    let card =
        nvml.device_by_uuid(std::env::var("CUDA_VISIBLE_DEVICES")?).or_else(|_| nvml.device_by_index(0))?;
    let mut memory = [0; 3];
    // SAFETY: this is the query's type; it writes the total, the free and the used.
    let code = unsafe {
        let query = past_shim::<MemoryQuery>(c"nvmlDeviceGetMemoryInfo")?;
        query(card.handle() as usize, &mut memory)
    };
    anyhow::ensure!(code == 0, "NVML gave error {code}");
    Ok(memory[2])
}

/// A sibling process with a context and `mib` more.
pub fn start_holder(mib: usize) -> Result<Process> {
    let mut holder =
        Process::start(Command::new(std::env::current_exe()?).args(["probe", "hold", &mib.to_string()]))?;
    anyhow::ensure!(holder.first_line::<bool>()?, "a sibling was refused {mib} MiB");
    Ok(holder)
}
