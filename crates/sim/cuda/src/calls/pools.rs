//! Stream-ordered allocation.

use crate::device::round_up;
use crate::driver::driver;
use crate::ffi::{Address, Error, Handle, MemoryProperties, Outcome, Ptr, require};
use crate::process::{device, device_at};
use crate::state::graphs::Node;
use crate::state::pools::{Pool, Role};

const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const USED_NOW: u32 = 7;

fn allocate(made: Ptr<Address>, bytes: u64, pool: Option<Handle>, stream: Handle) -> Outcome {
    let mut driver = driver()?;
    let stream = driver.resolve(stream)?;
    let device = driver.streams.get(stream)?.device;
    if bytes == 0 {
        return made.set(0);
    }
    let bytes = round_up(bytes, 512)?;
    let address = driver.regions.add(bytes, false)?;
    if !driver.capture(stream, || Node::Allocate { device, address, bytes })? {
        let pool = pool.map_or_else(|| driver.pools.of(device, Role::Current), Ok)?;
        driver.pools.place(pool, address, bytes).inspect_err(|_| _ = driver.regions.remove(address))?;
    }
    made.set(address)
}

api! {
    fn cuMemAllocAsync | cuMemAllocAsync_ptsz(made: Ptr<Address>, bytes: u64, stream: Handle) {
        allocate(made, bytes, None, stream)
    }
    fn cuMemAllocFromPoolAsync | cuMemAllocFromPoolAsync_ptsz(made: Ptr<Address>, bytes: u64, pool: Handle, stream: Handle) {
        allocate(made, bytes, Some(pool), stream)
    }
    fn cuMemFreeAsync | cuMemFreeAsync_ptsz(address: Address, stream: Handle) {
        let mut driver = driver()?;
        let stream = driver.resolve(stream)?;
        if address == 0 || driver.capture(stream, || Node::Free(address))? { Ok(()) } else { driver.free(address) }
    }
    fn cuDeviceGetDefaultMemPool(found: Ptr<Handle>, ordinal: i32) {
        found.set(driver()?.pools.of(device(ordinal)?, Role::Default)?)
    }
    fn cuDeviceGetMemPool(found: Ptr<Handle>, ordinal: i32) {
        found.set(driver()?.pools.of(device(ordinal)?, Role::Current)?)
    }
    fn cuDeviceSetMemPool(ordinal: i32, pool: Handle) {
        let pools = &mut driver()?.pools;
        pools.table.get(pool)?;
        pools.roles.insert((device(ordinal)?.ordinal, Role::Current), pool);
        Ok(())
    }
    fn cuMemPoolCreate(made: Ptr<Handle>, properties: Ptr<MemoryProperties>) {
        let reserve = device_at(properties.get()?.location)?.map(|device| device.hold(0)).transpose()?;
        made.set(driver()?.pools.table.add(Pool { reserve, ..Pool::default() }))
    }
    // Documented: a pool's memory stays until its last block is freed.
    fn cuMemPoolDestroy(handle: Handle) {
        let pools = &mut driver()?.pools;
        require(!pools.roles.iter().any(|(&(_, role), &pool)| role == Role::Default && pool == handle))?;
        pools.roles.retain(|_, pool| *pool != handle);
        let pool = pools.table.get(handle)?;
        (pool.destroyed, pool.threshold) = (true, 0);
        if pool.used == 0 { pools.table.remove(handle).map(drop) } else { Ok(()) }
    }
    fn cuMemPoolTrimTo(pool: Handle, keep: u64) {
        driver()?.pools.table.get(pool)?.trim(keep);
        Ok(())
    }
    fn cuMemPoolSetAttribute(pool: Handle, attribute: u32, value: Ptr<u64>) {
        let mut driver = driver()?;
        let pool = driver.pools.table.get(pool)?;
        if attribute == RELEASE_THRESHOLD {
            pool.threshold = value.get()?;
        }
        Ok(())
    }
    fn cuMemPoolGetAttribute(pool: Handle, attribute: u32, value: Ptr<u64>) {
        let mut driver = driver()?;
        // Reported by NVIDIA's own CCCL.
        driver.refuse_during_capture()?;
        let pool = driver.pools.table.get(pool)?;
        match attribute {
            _ if pool.destroyed => Err(Error::InvalidValue),
            RELEASE_THRESHOLD => value.set(pool.threshold),
            RESERVED_NOW => value.set(pool.reserved()),
            USED_NOW => value.set(pool.used),
            _ => Err(Error::NotSupported),
        }
    }
}
