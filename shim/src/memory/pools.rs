//! Stream-ordered allocations. A pool is charged its reserve, not its live blocks.

use crate::cuda::{CUdeviceptr, CUmemoryPool, CUstream, MANAGED, MemoryProperties, Outcome, Ptr};
use crate::driver::{self, Relaxed};
use crate::lock::Mutex;
use crate::suspension::room;
use crate::sys;
use crate::tenant::{self, Slice, Tenant};
use alloc::collections::BTreeMap;
use core::sync::atomic::{AtomicBool, Ordering};
use gpuslice_abi::{MILLIS, Nanos, Obstacle};

/// A pool grows in steps of this size. So little is checked after the call; more is claimed before it.
const GROWTH: u64 = 32 << 20;

const LONGEST_DRAIN: Nanos = 5000 * MILLIS;

#[derive(Clone, Copy)]
struct Pool {
    /// None for a pool of host memory, or one that another process owns.
    slice: Option<usize>,
    charged: u64,
    managed: bool,
    /// The program has destroyed it with blocks still live. The driver would keep their memory where
    /// we could no longer see it, so the real destruction waits for them.
    doomed: bool,
}

#[derive(Default)]
pub struct Pools {
    known: Mutex<BTreeMap<CUmemoryPool, Pool>>,
    in_use: AtomicBool,
}

impl Tenant {
    fn set_charge(&self, pool: &mut Pool, bytes: u64) {
        let before = core::mem::replace(&mut pool.charged, bytes);
        if let Some(slice) = pool.slice.and_then(|number| self.slice_numbered(number)) {
            slice.follow(before, bytes);
            if pool.managed {
                slice.own.memory.adjust_off_card(before, bytes);
            }
        }
    }

    /// Returns the new charge.
    fn recharge(&self, handle: CUmemoryPool, pool: &mut Pool) -> u64 {
        if let Some(reserved) = pool.slice.and_then(|_| driver::pool_reserved(handle).ok()) {
            self.set_charge(pool, reserved);
        }
        pool.charged
    }

    pub fn refresh_pools(&self) {
        if !self.memory.pools.in_use.load(Ordering::Relaxed) && !self.graphs_allocate() {
            return;
        }
        let _relaxed = Relaxed::enter();
        self.active_slices().filter(|_| self.graphs_allocate()).for_each(|slice| _ = slice.recharge_graphs());
        self.memory.pools.known.lock().retain(|&handle, pool| {
            let gone =
                pool.doomed && driver::pool_used(handle) == Ok(0) && driver::destroy_pool(handle).is_ok();
            if gone {
                self.set_charge(pool, 0)
            } else {
                _ = self.recharge(handle, pool)
            }
            !gone
        });
    }

    /// Takes back what pools and graphs keep in reserve, as the driver does on a full card. Returns whether any came.
    pub(super) fn trim_pools(&self, slice: &Slice) -> bool {
        let _relaxed = Relaxed::enter();
        let mut shrank = self.graphs_allocate() && driver::trim_graphs(slice.device).is_ok() && {
            let (before, after) = slice.recharge_graphs();
            after < before
        };
        let mut known = self.memory.pools.known.lock();
        for (&handle, pool) in known.iter_mut().filter(|(_, pool)| pool.slice == Some(slice.number)) {
            let before = pool.charged;
            let _ = driver::trim_pool(handle);
            shrank |= self.recharge(handle, pool) < before;
        }
        shrank
    }

    /// Blocks that were freed on a stream go back only once it has run that far. It may never get there.
    pub(super) fn reclaim(&self, slice: &Slice, stream: CUstream) {
        let (_relaxed, deadline) = (Relaxed::enter(), sys::now() + LONGEST_DRAIN);
        while !driver::synchronize_if_done(stream) && sys::now() < deadline {
            sys::sleep(MILLIS / 10);
        }
        self.trim_pools(slice);
    }

    fn note_pool(&self, handle: CUmemoryPool, slice: impl FnOnce() -> Option<usize>) -> Option<&Slice> {
        self.memory.pools.in_use.store(true, Ordering::Relaxed);
        let mut known = self.memory.pools.known.lock();
        let pool = known.entry(handle).or_insert_with(|| Pool {
            slice: slice(),
            charged: 0,
            managed: false,
            doomed: false,
        });
        self.slice_numbered(pool.slice?)
    }

    #[inline]
    fn current_pool(&self, stream: CUstream) -> Outcome<(CUmemoryPool, &Slice)> {
        let slice = match self.slices.as_slice() {
            [only] => only,
            _ => self.slice_of(driver::context_of(stream)?)?,
        };
        let mut pool = slice.memory.current_pool.load(Ordering::Acquire);
        if pool == 0 {
            pool = driver::current_pool(slice.device)?;
            self.note_pool(pool, || Some(slice.number));
            slice.memory.current_pool.store(pool, Ordering::Release);
        }
        Ok((pool, slice))
    }

    fn slice_of_pool(&self, handle: CUmemoryPool) -> Option<&Slice> {
        let by_default = |slice: &&Slice| driver::default_pool(slice.device) == Ok(handle);
        self.note_pool(handle, || self.slices.iter().find(by_default).map(|slice| slice.number))
    }
}

/// What a pool must add to its reserve to serve `bytes`, if it is not fragmented.
fn growth(pool: CUmemoryPool, bytes: u64) -> u64 {
    let spare = driver::pool_reserved(pool).unwrap_or(0).saturating_sub(driver::pool_used(pool).unwrap_or(0));
    bytes.saturating_sub(spare)
}

/// Without `pool`, the current pool of the stream's card serves.
pub fn allocate(
    made: Ptr<CUdeviceptr>,
    bytes: usize,
    pool: Option<CUmemoryPool>,
    stream: CUstream,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let (tenant, bytes) = (tenant::get()?, bytes as u64);
    if tenant.compute.is_captured(stream) {
        tenant.note_graph_allocation();
        return call();
    }
    let (pool, slice) = match pool {
        Some(pool) => (pool, tenant.slice_of_pool(pool)),
        None => tenant.current_pool(stream).map(|(pool, slice)| (pool, Some(slice)))?,
    };
    let Some(slice) = slice else { return call() };
    let claim = match bytes {
        ..=GROWTH if !tenant.has_refused() => None,
        _ if bytes > slice.quota() => return Err(tenant.refuse(slice, bytes)),
        _ => Some(slice.claim_now(growth(pool, bytes)).or_else(|_| {
            tenant.reclaim(slice, stream);
            tenant.try_claim(slice, growth(pool, bytes)).ok_or_else(|| tenant.refuse(slice, bytes))
        })?),
    };
    // Another thread may charge this call's growth, so the charge is compared with that before the call.
    let before = tenant.memory.pools.known.lock().get(&pool).map_or(0, |known| known.charged);
    call()?;
    let grew = tenant
        .memory
        .pools
        .known
        .lock()
        .get_mut(&pool)
        .is_some_and(|known| tenant.recharge(pool, known) > before);
    drop(claim);
    if grew && !tenant.fits(slice) {
        let _ = driver::free_async(made.get().unwrap_or(0), stream);
        made.set(0);
        tenant.reclaim(slice, stream);
        return Err(tenant.refuse(slice, bytes));
    }
    Ok(())
}

/// For calls that make or find a pool with these properties.
pub fn note(
    found: Ptr<CUmemoryPool>,
    properties: Option<MemoryProperties>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let tenant = tenant::get()?;
    let slice = properties.map_or(Ok(None), |properties| tenant.slice_at(properties))?;
    let managed = properties.is_some_and(|properties| properties.kind == MANAGED);
    if managed {
        room::pin(Obstacle::ManagedMemory)?;
    }
    call()?;
    let handle = found.get().unwrap_or(0);
    tenant.note_pool(handle, || slice.map(|slice| slice.number));
    tenant.memory.pools.known.lock().entry(handle).and_modify(|pool| pool.managed = managed);
    Ok(())
}

/// For calls after which a card may have another current pool.
pub fn change_current(call: impl FnOnce() -> Outcome) -> Outcome {
    let result = call();
    tenant::get()?.slices.iter().for_each(|slice| slice.memory.current_pool.store(0, Ordering::Release));
    result
}

pub fn destroy(handle: CUmemoryPool, call: impl FnOnce() -> Outcome) -> Outcome {
    let tenant = tenant::get()?;
    let mut known = tenant.memory.pools.known.lock();
    let card =
        known.get(&handle).and_then(|pool| tenant.slice_numbered(pool.slice?)).map(|slice| slice.device);
    let created_on = card.filter(|&device| driver::default_pool(device) != Ok(handle));
    if let Some(device) = created_on.filter(|_| driver::pool_used(handle).is_ok_and(|used| used > 0)) {
        known.entry(handle).and_modify(|pool| pool.doomed = true);
        return driver::stop_using_pool(device, handle);
    }
    call()?;
    known.remove(&handle).iter_mut().for_each(|pool| tenant.set_charge(pool, 0));
    Ok(())
}

/// For calls at which pools give memory back: the tenant's other processes may then have it.
pub fn may_shrink(call: impl FnOnce() -> Outcome) -> Outcome {
    let result = call();
    tenant::joined().inspect(|tenant| tenant.refresh_pools());
    result
}
