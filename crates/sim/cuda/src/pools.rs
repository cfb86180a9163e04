//! Stream-ordered allocation. A simulated pool never fragments.

use crate::driver::{Device, Driver, Holding, Table, device, device_at, driver, round_up};
use crate::ffi::{Address, Error, Handle, MemoryProperties, Outcome, Ptr, require};
use crate::graphs::Node;
use std::collections::BTreeMap;

/// Measured.
const GROWTH: u64 = 32 << 20;
const RELEASE_THRESHOLD: u32 = 4;
const RESERVED_NOW: u32 = 5;
const USED_NOW: u32 = 7;

#[derive(Default)]
pub struct Pool {
    /// None in a pool of host memory.
    reserve: Option<Holding>,
    pub used: u64,
    threshold: u64,
    destroyed: bool,
}

impl Pool {
    pub fn reserved(&self) -> u64 {
        self.reserve.as_ref().map_or(self.used, Holding::bytes)
    }

    pub fn make_room(&mut self, bytes: u64) -> Outcome {
        let needed = round_up(self.used.saturating_add(bytes), GROWTH)?.max(self.reserved());
        self.reserve.as_mut().map_or(Ok(()), |reserve| reserve.resize(needed))
    }

    pub fn trim(&mut self, keep: u64) {
        let kept = keep.min(self.reserved()).max(self.used).next_multiple_of(GROWTH);
        let _ = self.reserve.as_mut().map(|reserve| reserve.resize(kept));
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    Default,
    Current,
    /// Documented: graphs draw on one reserve per device, which shrinks only when trimmed.
    Graphs,
}

#[derive(Default)]
pub struct Pools {
    pub table: Table<Pool>,
    roles: BTreeMap<(usize, Role), Handle>,
    /// Address to pool and size.
    live: BTreeMap<Address, (Handle, u64)>,
    /// Freed, but queued work may still use the address.
    retired: Vec<Address>,
}

impl Pools {
    pub fn of(&mut self, device: &'static Device, role: Role) -> Outcome<Handle> {
        if let Some(&handle) = self.roles.get(&(device.ordinal, role)) {
            return Ok(handle);
        }
        let threshold = match role {
            Role::Current => return self.of(device, Role::Default),
            Role::Default => 0,
            Role::Graphs => u64::MAX,
        };
        let handle = self.table.add(Pool { reserve: Some(device.hold(0)?), threshold, ..Pool::default() });
        self.roles.insert((device.ordinal, role), handle);
        Ok(handle)
    }

    pub fn place(&mut self, handle: Handle, address: Address, bytes: u64) -> Outcome {
        require(!self.live.contains_key(&address))?;
        let pool = self.table.get(handle)?;
        pool.make_room(bytes)?;
        pool.used += bytes;
        self.live.insert(address, (handle, bytes));
        Ok(())
    }
}

impl Driver {
    pub fn free_pooled(&mut self, address: Address) -> Outcome {
        let (handle, bytes) = self.pools.live.remove(&address).ok_or(Error::InvalidValue)?;
        let pool = self.pools.table.get(handle)?;
        pool.used -= bytes;
        // A graph uses the same address at every launch.
        if !self.pools.roles.iter().any(|(&(_, role), &pool)| role == Role::Graphs && pool == handle) {
            self.pools.retired.push(address);
        }
        Ok(())
    }

    /// Measured: a freed block's memory goes back at the next synchronisation.
    pub fn release_freed_memory(&mut self) {
        self.pools.table.0.retain(|_, pool| !pool.destroyed || pool.used > 0);
        self.pools.table.0.values_mut().for_each(|pool| pool.trim(pool.threshold));
        if self.is_idle() {
            self.pools.retired.drain(..).for_each(|address| _ = self.regions.remove(address));
        }
    }
}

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
