//! Questions about a module's function or a library's kernel.

use crate::driver::driver;
use crate::ffi::{Error, Handle, Outcome, Ptr, require};
use crate::state::modules::Function;

const MOST_THREADS: u32 = 0;
const LOCAL_SIZE: u32 = 3;
const REGISTERS: u32 = 4;
const LARGEST_BLOCK: u32 = 1024;

#[derive(PartialEq, Eq)]
enum Kind {
    Function,
    Kernel,
}

/// Reported: a call for functions refuses a library's kernel, and the other way round.
fn with<T>(kind: Kind, handle: Handle, action: impl FnOnce(&mut Function) -> Outcome<T>) -> Outcome<T> {
    let mut driver = driver()?;
    let function = driver.modules.functions.get(handle)?;
    if function.is_kernel == (kind == Kind::Kernel) { action(function) } else { Err(Error::InvalidHandle) }
}

fn attribute(function: &Function, number: u32) -> u32 {
    match number {
        MOST_THREADS => LARGEST_BLOCK,
        LOCAL_SIZE => function.local_bytes as u32,
        REGISTERS => 32,
        _ => 0,
    }
}

fn argument(function: &Function, index: usize, offset: Ptr<u64>, size: Ptr<u64>) -> Outcome {
    let own_size = *function.argument_sizes.get(index).ok_or(Error::InvalidValue)?;
    // Each argument is aligned to its size.
    let end_of = |end: u64, size: &u64| end.next_multiple_of(*size) + size;
    let end = function.argument_sizes[..=index].iter().fold(0, end_of);
    offset.set(end - own_size)?;
    size.offer(own_size)
}

/// Returns how many blocks of this size a multiprocessor holds, and how many multiprocessors the card has.
fn occupancy(function: Handle, block: u32) -> Outcome<(u32, u32)> {
    let mut driver = driver()?;
    driver.modules.functions.get(function)?;
    require((1..=LARGEST_BLOCK).contains(&block))?;
    let model = driver.contexts.current()?.device.model;
    Ok((model.threads_per_multiprocessor / block, model.multiprocessors))
}

api! {
    fn cuFuncGetAttribute(value: Ptr<u32>, number: u32, function: Handle) {
        with(Kind::Function, function, |function| value.set(attribute(function, number)))
    }
    fn cuKernelGetAttribute(value: Ptr<u32>, number: u32, kernel: Handle, _ordinal: i32) {
        with(Kind::Kernel, kernel, |kernel| value.set(attribute(kernel, number)))
    }
    fn cuFuncGetParamInfo(function: Handle, index: usize, offset: Ptr<u64>, size: Ptr<u64>) {
        with(Kind::Function, function, |function| argument(function, index, offset, size))
    }
    fn cuKernelGetParamInfo(kernel: Handle, index: usize, offset: Ptr<u64>, size: Ptr<u64>) {
        with(Kind::Kernel, kernel, |kernel| argument(kernel, index, offset, size))
    }
    fn cuFuncGetParamCount(function: Handle, count: Ptr<usize>) {
        with(Kind::Function, function, |function| count.set(function.argument_sizes.len()))
    }
    fn cuKernelGetParamCount(kernel: Handle, count: Ptr<usize>) {
        with(Kind::Kernel, kernel, |kernel| count.set(kernel.argument_sizes.len()))
    }
    fn cuFuncSetBlockShape(function: Handle, x: u32, y: u32, z: u32) {
        with(Kind::Function, function, |function| {
            function.block = [x, y, z];
            Ok(())
        })
    }
    // These change nothing that is simulated.
    fn cuFuncSetAttribute | cuFuncSetCacheConfig | cuFuncSetSharedSize | cuParamSetSize | cuParamSetv | cuParamSeti
        | cuParamSetf(function: Handle) {
        with(Kind::Function, function, |_| Ok(()))
    }
    fn cuKernelSetAttribute(_number: u32, _value: i32, kernel: Handle, _ordinal: i32) {
        with(Kind::Kernel, kernel, |_| Ok(()))
    }
    fn cuOccupancyMaxActiveBlocksPerMultiprocessor | cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: Ptr<u32>, function: Handle, block: u32,
    ) {
        blocks.set(occupancy(function, block)?.0)
    }
    fn cuOccupancyMaxPotentialBlockSize | cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid: Ptr<u32>, block: Ptr<u32>, function: Handle, _shared_by_block: usize, _shared: usize, limit: u32,
    ) {
        let best = if limit == 0 { LARGEST_BLOCK } else { limit.min(LARGEST_BLOCK) };
        let (blocks, multiprocessors) = occupancy(function, best)?;
        grid.set(blocks * multiprocessors).and(block.set(best))
    }
}
