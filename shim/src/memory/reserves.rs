//! What pools and graphs keep in reserve. They are charged that, and not their live blocks.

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
    /// None for a pool of host memory, or one that another process owns.
    pub slice: Option<&'static Slice>,
    pub charged: u64,
    pub managed: bool,
    /// The program has destroyed it with blocks still live. The driver would keep their memory where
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
/// What each card's reserve for graphs is charged.
static FOR_GRAPHS: PerSlice<Mutex<u64>> = PerSlice::new();

/// For an amount that is read from the driver after it has changed.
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

/// Returns its slice. `find` is asked for that only if the pool is new.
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
        contexts::active_slices().for_each(|slice| _ = recharge_graphs(slice));
    }
    RESERVES.pools.lock().retain(|&handle, pool| {
        let is_gone =
            pool.doomed && driver::pool_used(handle) == Ok(0) && driver::destroy_pool(handle).is_ok();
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
