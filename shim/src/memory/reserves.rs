//! The memory that pools and graphs keep in reserve. They are charged for that, and not for their live blocks.

use crate::driver::cuda::{CUmemoryPool, CUstream};
use crate::driver::{self, Relaxed};
use crate::sys::{self, Mutex, PerProcess};
use crate::tenant::{PerSlice, Slice, contexts};
use alloc::collections::BTreeMap;
use core::sync::atomic::{AtomicBool, Ordering};
use gpuslice_abi::{MILLIS, Nanos};

const LONGEST_DRAIN: Nanos = 5000 * MILLIS;

#[derive(Clone, Copy, Default)]
pub struct Pool {
    /// A pool of host memory, or one that another process owns, has no slice.
    pub slice: Option<&'static Slice>,
    pub charged: u64,
    pub managed: bool,
    /// The program has destroyed the pool with blocks still live. The driver would keep their memory where
    /// we could no longer see it, so the real destruction waits for them.
    pub doomed: bool,
}

#[derive(Default)]
pub struct Reserves {
    pub pools: Mutex<BTreeMap<CUmemoryPool, Pool>>,
    has_pools: AtomicBool,
    graphs_allocate: AtomicBool,
}

pub static RESERVES: PerProcess<Reserves> = PerProcess::new();
/// The charge for each card's reserve for graphs.
static FOR_GRAPHS: PerSlice<Mutex<u64>> = PerSlice::new();

/// Changes a charge to an amount that was read from the driver after the driver had changed it.
pub fn follow(slice: &Slice, before: u64, after: u64) {
    if after > before {
        slice.usage.found.fetch_add(after - before, Ordering::Relaxed);
    }
    slice.own.memory.adjust(before, after);
    slice.folder.usage.note_peak(slice.number, 0);
}

impl Pool {
    pub fn set_charge(&mut self, bytes: u64) {
        let before = core::mem::replace(&mut self.charged, bytes);
        let Some(slice) = self.slice else { return };
        follow(slice, before, bytes);
        if self.managed {
            slice.own.memory.adjust_off_card(before, bytes);
        }
    }

    /// Returns the new charge.
    pub fn recharge(&mut self, handle: CUmemoryPool) -> u64 {
        if let Some(reserved) = self.slice.and_then(|_| driver::pool_reserved(handle).ok()) {
            self.set_charge(reserved);
        }
        self.charged
    }
}

/// Returns the pool's slice. `find` is asked for that only if the pool is new.
pub fn note_pool(
    handle: CUmemoryPool,
    find: impl FnOnce() -> Option<&'static Slice>,
) -> Option<&'static Slice> {
    RESERVES.has_pools.store(true, Ordering::Relaxed);
    RESERVES.pools.lock().entry(handle).or_insert_with(|| Pool { slice: find(), ..Pool::default() }).slice
}

pub fn note_graph_allocation() {
    RESERVES.graphs_allocate.store(true, Ordering::Relaxed);
}

pub fn graphs_allocate() -> bool {
    RESERVES.graphs_allocate.load(Ordering::Relaxed)
}

/// Returns the reserve before and after.
pub fn recharge_graphs(slice: &Slice) -> (u64, u64) {
    let mut charged = FOR_GRAPHS.of(slice).lock();
    let reserved = driver::graph_reserve(slice.device).unwrap_or(*charged);
    let before = core::mem::replace(&mut *charged, reserved);
    follow(slice, before, reserved);
    (before, reserved)
}

pub fn refresh() {
    if !RESERVES.has_pools.load(Ordering::Relaxed) && !graphs_allocate() {
        return;
    }
    let _relaxed = Relaxed::enter();
    if graphs_allocate() {
        for slice in contexts::active_slices() {
            recharge_graphs(slice);
        }
    }
    RESERVES.pools.lock().retain(|&handle, pool| {
        let is_due = pool.doomed && driver::pool_used(handle) == Ok(0);
        let is_gone = if is_due { driver::destroy_pool(handle).is_ok() } else { false };
        if is_gone {
            pool.set_charge(0);
        } else {
            pool.recharge(handle);
        }
        !is_gone
    });
}

/// Takes the reserves back, as the driver does on a full card. Returns whether any came.
pub fn trim(slice: &Slice) -> bool {
    let _relaxed = Relaxed::enter();
    let mut shrank = false;
    if graphs_allocate() && driver::trim_graphs(slice.device).is_ok() {
        let (before, after) = recharge_graphs(slice);
        shrank = after < before;
    }
    let is_on_slice = |pool: &Pool| pool.slice.is_some_and(|own| own.number == slice.number);
    for (&handle, pool) in RESERVES.pools.lock().iter_mut().filter(|(_, pool)| is_on_slice(pool)) {
        let before = pool.charged;
        // A pool that cannot be trimmed merely keeps its charge.
        let _ = driver::trim_pool(handle);
        shrank |= pool.recharge(handle) < before;
    }
    shrank
}

/// Blocks that were freed on a stream go back only once it has run that far. It may never get there.
pub fn reclaim(slice: &Slice, stream: CUstream) {
    let _relaxed = Relaxed::enter();
    let deadline = sys::now() + LONGEST_DRAIN;
    while !driver::synchronize_if_done(stream) && sys::now() < deadline {
        sys::sleep(MILLIS / 10);
    }
    trim(slice);
}
