//! Plain, pitched and managed allocations.

use super::{measure, place::here, quota};
use crate::driver;
use crate::driver::cuda::{CUcontext, CUdeviceptr, Outcome, Ptr};
use crate::sys::Mutex;
use crate::tenant::{self, PerSlice, Slice};
use gpuslice_shim_logic::blocks::{Block, Blocks, certain_cost};

static BLOCKS: PerSlice<Mutex<Blocks>> = PerSlice::new();

/// Earmarks the cost of `least` bytes before the call. `size` gives the true size once the driver has chosen it.
fn allocate(
    made: Ptr<CUdeviceptr>,
    least: u64,
    managed: bool,
    size: impl FnOnce() -> u64,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let (context, slice) = here()?;
    let earmark = quota::earmark(slice, certain_cost(least))?;
    call()?;
    let address = made.get().unwrap_or(0);
    let block = Block { context, bytes: size(), managed };
    let cost = BLOCKS.of(slice).lock().add(address, block);
    slice.own.memory.adjust_off_card(0, if managed { cost } else { 0 });
    let exceeds_earmark = cost > earmark.bytes();
    earmark.commit(cost);
    if exceeds_earmark && !quota::fits(slice) {
        quota::ignore_failed_undo(free(address, || driver::free(address)));
        made.set(0);
        return Err(quota::refuse(slice, cost));
    }
    Ok(())
}

pub fn plain(made: Ptr<CUdeviceptr>, bytes: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    allocate(made, bytes as u64, false, || bytes as u64, call)
}

pub fn managed(made: Ptr<CUdeviceptr>, bytes: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    allocate(made, bytes as u64, true, || bytes as u64, call)
}

pub fn pitched(
    made: Ptr<CUdeviceptr>,
    pitch: Ptr<usize>,
    width: usize,
    height: usize,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    const ROW_ALIGNMENT: usize = 512;
    let area = |row: usize| row.saturating_mul(height) as u64;
    let row = width.checked_next_multiple_of(ROW_ALIGNMENT).unwrap_or(usize::MAX);
    allocate(made, area(row), false, || area(pitch.get().unwrap_or(row)), call)
}

pub(super) fn refund_context(slice: &Slice, context: CUcontext) {
    for (cost, managed) in BLOCKS.of(slice).lock().release_context(context) {
        refund(slice, cost, managed);
    }
}

fn refund(slice: &Slice, cost: u64, managed: bool) {
    slice.own.memory.adjust(cost, 0);
    slice.own.memory.adjust_off_card(if managed { cost } else { 0 }, 0);
}

fn detach(address: CUdeviceptr) -> Option<(&'static Slice, Block)> {
    for slice in tenant::slices() {
        if let Some(block) = BLOCKS.of(slice).lock().detach(address) {
            return Some((slice, block));
        }
    }
    None
}

/// Handles `cuMemFree` and `cuMemFreeAsync`, which both take any pointer. One that is not on these books is a pool's.
pub fn free(address: CUdeviceptr, call: impl FnOnce() -> Outcome) -> Outcome {
    let Some((slice, block)) = detach(address) else { return call() };
    measure::releasing(|| {
        let freed = call();
        let mut blocks = BLOCKS.of(slice).lock();
        match freed {
            Ok(()) => refund(slice, blocks.release(address, block), block.managed),
            Err(_) => blocks.reattach(address, block),
        }
        freed
    })
}
