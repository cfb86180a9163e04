//! Turns a kernel into work. A few kernels are known by name; the others cost time by their grid.

use crate::driver::Driver;
use crate::ffi::{Address, Handle, Outcome, Ptr, require};
use crate::state::work::{Effect, Op};
use gpuslice_sim::Nanos;

/// Measured: the kernel `burn` runs at this speed.
const ROUNDS_PER_MICROSECOND: u64 = 15;
/// Assumed: as many threads as the card holds at once take this long.
const WAVE: Nanos = 50_000;
/// Assumed: no kernel takes less.
const SHORTEST: Nanos = 2_000;

pub type Arguments = Ptr<Ptr<u8>>;

fn argument<T: Copy>(arguments: Arguments, index: usize) -> Outcome<T> {
    arguments.at(index).get()?.cast().get()
}

fn work(name: &str, arguments: Arguments, threads: u64, resident: u64) -> Outcome<Op> {
    Ok(match name {
        "burn" => {
            let rounds = u64::from(argument::<u32>(arguments, 0)?);
            let total: Address = argument(arguments, 1)?;
            let mirror: Address = argument(arguments, 2)?;
            let effect = if total == 0 { Effect::None } else { Effect::Count { total, mirror, rounds } };
            Op::Work((rounds * 1000).div_ceil(ROUNDS_PER_MICROSECOND), effect)
        }
        // The next two kernels depend on each other, as the kernels of a collective do.
        "await_flag" => Op::AwaitValue { address: argument(arguments, 0)?, at_least: 1 },
        "set_flag" => {
            let pattern = 1u32.to_ne_bytes();
            Op::Work(SHORTEST, Effect::Fill { address: argument(arguments, 0)?, bytes: 4, pattern })
        }
        _ => Op::Work((threads.saturating_mul(WAVE) / resident).max(SHORTEST), Effect::None),
    })
}

impl Driver {
    /// Loads a kernel, and grows the context's stack and heap for it. Returns its work.
    pub fn prepare_kernel(
        &mut self,
        context: Handle,
        function: Handle,
        sides: [u32; 6],
        arguments: Arguments,
    ) -> Outcome<Op> {
        let module = self.modules.functions.get(function)?.module;
        self.load_module(module)?;
        let context = self.contexts.get(context)?;
        let function = self.modules.functions.get(function)?;
        let threads = sides.iter().fold(1u64, |threads, &side| threads.saturating_mul(side.into()));
        require(threads > 0)?;
        let op = work(&function.name, arguments, threads, context.device.model.resident_threads())?;
        context.prepare_launch(function.local_bytes, function.uses_heap)?;
        Ok(op)
    }
}
