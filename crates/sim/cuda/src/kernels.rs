//! Launches. A few kernels are known by name; the others cost time by their grid.

use crate::driver::driver;
use crate::engine::{self, Effect, Op};
use crate::ffi::{Address, Error, Handle, Outcome, Ptr, require};
use crate::graphs::Node;
use gpuslice_sim::{Nanos, costing};

/// Measured.
const LAUNCH_COST: Nanos = 4_200;
const ROUNDS_PER_MICROSECOND: u64 = 15;
/// Assumed: the time for as many threads as the card holds at once, and the least that a kernel takes.
const WAVE: Nanos = 50_000;
const SHORTEST: Nanos = 2_000;

type Arguments = Ptr<Ptr<u8>>;

#[repr(C)]
#[derive(Clone, Copy)]
struct Configuration {
    sides: [u32; 6],
    shared_bytes: u32,
    stream: Handle,
}

fn argument<T: Copy>(arguments: Arguments, index: usize) -> Outcome<T> {
    arguments.at(index).get()?.cast().get()
}

fn work(name: &str, arguments: Arguments, threads: u64, resident: u64) -> Outcome<Op> {
    Ok(match name {
        "burn" => {
            let rounds = u64::from(argument::<u32>(arguments, 0)?);
            let (total, mirror): (Address, Address) = (argument(arguments, 1)?, argument(arguments, 2)?);
            let effect = if total == 0 { Effect::None } else { Effect::Count { total, mirror, rounds } };
            Op::Work((rounds * 1000).div_ceil(ROUNDS_PER_MICROSECOND), effect)
        }
        // A pair that depend on each other, as the kernels of a collective do.
        "await_flag" => Op::AwaitValue { address: argument(arguments, 0)?, at_least: 1 },
        "set_flag" => {
            let pattern = 1u32.to_ne_bytes();
            Op::Work(SHORTEST, Effect::Fill { address: argument(arguments, 0)?, bytes: 4, pattern })
        }
        _ => Op::Work((threads.saturating_mul(WAVE) / resident).max(SHORTEST), Effect::None),
    })
}

fn launch(function: Handle, sides: [u32; 6], stream: Handle, arguments: Arguments) -> Outcome {
    costing(LAUNCH_COST, || {
        engine::wait_for_queue_space()?;
        let driver = &mut *driver()?;
        let stream = driver.resolve(stream)?;
        let module = driver.modules.functions.get(function)?.module;
        driver.load_module(module)?;
        let context = driver.contexts.get(driver.streams.get(stream)?.context)?;
        let function = driver.modules.functions.get(function)?;
        let threads = sides.iter().fold(1u64, |threads, &side| threads.saturating_mul(side.into()));
        require(threads > 0)?;
        let op = work(&function.name, arguments, threads, context.device.model.resident_threads())?;
        context.prepare_launch(function.local_bytes, function.uses_heap)?;
        driver.enqueue(stream, Node::Op(op))
    })
}

api! {
    4000 fn cuLaunchKernel | cuLaunchKernel_ptsz(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, _shared: u32, stream: Handle,
        arguments: Arguments, _extra: usize,
    ) {
        launch(function, [gx, gy, gz, bx, by, bz], stream, arguments)
    }
    9000 fn cuLaunchCooperativeKernel | cuLaunchCooperativeKernel_ptsz(
        function: Handle, gx: u32, gy: u32, gz: u32, bx: u32, by: u32, bz: u32, _shared: u32, stream: Handle,
        arguments: Arguments,
    ) {
        launch(function, [gx, gy, gz, bx, by, bz], stream, arguments)
    }
    11060 fn cuLaunchKernelEx | cuLaunchKernelEx_ptsz(
        configuration: Ptr<Configuration>, function: Handle, arguments: Arguments, _extra: usize,
    ) {
        let Configuration { sides, stream, .. } = configuration.get()?;
        launch(function, sides, stream, arguments)
    }
    2000 fn cuLaunchGridAsync(function: Handle, width: u32, height: u32, stream: Handle) {
        launch(function, [width, height, 1, 256, 1, 1], stream, Ptr::NULL)
    }
    2000 fn cuLaunchGrid(function: Handle, width: u32, height: u32) {
        launch(function, [width, height, 1, 256, 1, 1], 0, Ptr::NULL)
    }
    10000 fn cuLaunchHostFunc | cuLaunchHostFunc_ptsz(stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        engine::submit(stream, Op::Call(function.ok_or(Error::InvalidValue)?, data))
    }
}
