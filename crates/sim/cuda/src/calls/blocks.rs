//! Plain, pitched, managed and pinned allocations.

use crate::device::{PAGE, round_up};
use crate::driver::driver;
use crate::ffi::{Address, Error, Outcome, Ptr, require};
use crate::operations::engine;
use crate::state::blocks::ALIGNMENT;
use crate::state::contexts;
use gpuslice_sim::costing;

#[repr(C)]
#[derive(Clone, Copy)]
struct IpcHandle([u64; 8]);

fn pin(made: Ptr<Address>, bytes: u64) -> Outcome {
    let mut driver = driver()?;
    driver.contexts.current()?;
    made.set(driver.regions.add(bytes, true)?)
}

api! {
    fn cuMemAlloc_v2(made: Ptr<Address>, bytes: u64) {
        require(!made.is_null())?;
        made.set(driver()?.allocate(bytes, false)?)
    }
    fn cuMemAllocPitch_v2(made: Ptr<Address>, pitch: Ptr<u64>, width: u64, height: u64, element: u32) {
        require(!made.is_null() && matches!(element, 4 | 8 | 16))?;
        let row = round_up(width, ALIGNMENT)?;
        pitch.set(row)?;
        made.set(driver()?.allocate(row.saturating_mul(height), false)?)
    }
    fn cuMemAllocManaged(made: Ptr<Address>, bytes: u64, flags: u32) {
        require(!made.is_null() && matches!(flags, 1 | 2))?;
        made.set(driver()?.allocate(bytes, true)?)
    }
    fn cuMemFree_v2(address: Address) {
        if address == 0 {
            return Ok(());
        }
        // Assumed, since numba relies on it: no context need be current.
        let owner = driver()?.blocks.containing(address).map(|block| block.context);
        engine::synchronize_context(owner.unwrap_or_else(contexts::current))?;
        driver()?.free(address)
    }
    fn cuMemGetInfo_v2(free: Ptr<u64>, total: Ptr<u64>) {
        costing(6_600, || {
            let device = driver()?.contexts.current()?.device;
            let (free_bytes, total_bytes) = device.card(|card| card.room_for(device.client));
            free.offer(free_bytes)?;
            total.offer(total_bytes)
        })
    }
    fn cuMemHostAlloc(made: Ptr<Address>, bytes: u64, _flags: u32) {
        pin(made, bytes)
    }
    fn cuMemAllocHost_v2(made: Ptr<Address>, bytes: u64) {
        pin(made, bytes)
    }
    fn cuMemHostGetDevicePointer_v2(found: Ptr<Address>, host: Address, _flags: u32) {
        require(driver()?.regions.containing(host, 1)?.on_host)?;
        found.set(host)
    }
    fn cuMemFreeHost(host: Address) {
        engine::synchronize_context(contexts::current())?;
        let regions = &mut driver()?.regions;
        require(regions.containing(host, 0)?.on_host)?;
        regions.remove(host)
    }
    // Assumed: an importer takes no memory. Here it does not see the contents either.
    fn cuIpcGetMemHandle(made: Ptr<IpcHandle>, address: Address) {
        let mut driver = driver()?;
        driver.obstacles.has_ipc_handle = true;
        let page = driver.blocks.pages.get(&(address - address % PAGE)).ok_or(Error::InvalidValue)?;
        let bytes = *page.blocks.get(&address).ok_or(Error::InvalidValue)?;
        made.set(IpcHandle([bytes; 8]))
    }
    fn cuIpcOpenMemHandle_v2(made: Ptr<Address>, handle: IpcHandle, _flags: u32) {
        made.set(driver()?.regions.add(handle.0[0], false)?)
    }
    fn cuIpcCloseMemHandle(address: Address) {
        driver()?.regions.remove(address)
    }
}
