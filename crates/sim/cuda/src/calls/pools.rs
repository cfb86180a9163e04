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
    let is_captured = driver.capture(stream, || Node::Allocate { device, address, bytes })?;
    if is_captured {
        return made.set(address);
    }
    let pool = match pool {
        Some(pool) => pool,
        None => driver.pools.of(device, Role::Current)?,
    };
    if let Err(error) = driver.pools.place(pool, address, bytes) {
        // The region was added above, so removing it cannot fail.
        let _ = driver.regions.remove(address);
        return Err(error);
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
        if address == 0 {
            return Ok(());
        }
        let is_captured = driver.capture(stream, || Node::Free(address))?;
        if is_captured { Ok(()) } else { driver.free(address) }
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
        let reserve = match device_at(properties.get()?.location)? {
            Some(device) => Some(device.hold(0)?),
            None => None,
        };
        made.set(driver()?.pools.table.add(Pool { reserve, ..Pool::default() }))
    }
    // Documented: a pool's memory stays until its last block is freed.
    fn cuMemPoolDestroy(handle: Handle) {
        let pools = &mut driver()?.pools;
        require(!pools.has_role(handle, Role::Default))?;
        pools.roles.retain(|_, pool| *pool != handle);
        let pool = pools.table.get(handle)?;
        pool.destroyed = true;
        pool.threshold = 0;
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
        // Reported by NVIDIA's own CCCL: a capture forbids this call.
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
