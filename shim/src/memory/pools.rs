//! Stream-ordered allocations.

use super::reserves::{self, RESERVES};
use super::{place, quota};
use crate::driver;
use crate::driver::cuda::{CUdeviceptr, CUmemoryPool, CUstream, MANAGED, MemoryProperties, Outcome, Ptr};
use crate::suspension::room;
use crate::tenant::{self, PerSlice, Slice};
use core::sync::atomic::{AtomicUsize, Ordering};
use gpuslice_abi::{Earmark, Obstacle};

/// A pool grows in steps of this size. A larger request is earmarked before the call.
/// So is a smaller one, once the process has had a refusal; until then it is checked after the call.
const GROWTH: u64 = 32 << 20;

/// Each card's current pool. Zero while it is not known.
static CURRENT: PerSlice<AtomicUsize> = PerSlice::new();

#[inline]
fn current_pool(stream: CUstream) -> Outcome<(CUmemoryPool, &'static Slice)> {
    let slice = match tenant::slices() {
        [only] => only,
        _ => place::slice_of(driver::context_of(stream)?)?,
    };
    let mut pool = CURRENT.of(slice).load(Ordering::Acquire);
    if pool == 0 {
        pool = driver::current_pool(slice.device)?;
        reserves::note_pool(pool, || Some(slice));
        CURRENT.of(slice).store(pool, Ordering::Release);
    }
    Ok((pool, slice))
}

fn slice_of_pool(handle: CUmemoryPool) -> Option<&'static Slice> {
    let by_default = |slice: &&Slice| driver::default_pool(slice.device) == Ok(handle);
    reserves::note_pool(handle, || tenant::slices().iter().find(by_default))
}

/// Returns what a pool must add to its reserve to serve `bytes`, if it is not fragmented.
fn growth(pool: CUmemoryPool, bytes: u64) -> u64 {
    let spare = driver::pool_reserved(pool).unwrap_or(0).saturating_sub(driver::pool_used(pool).unwrap_or(0));
    bytes.saturating_sub(spare)
}

/// Earmarks the pool's growth for a request of `bytes`. If that does not fit, the reserves are taken back first.
fn earmark_growth(
    slice: &Slice,
    pool: CUmemoryPool,
    bytes: u64,
    stream: CUstream,
) -> Outcome<Earmark<'static>> {
    if let Ok(earmark) = quota::earmark_now(slice, growth(pool, bytes)) {
        return Ok(earmark);
    }
    reserves::reclaim(slice, stream);
    quota::try_earmark(slice, growth(pool, bytes)).ok_or_else(|| quota::refuse(slice, bytes))
}

/// Without `pool`, the current pool of the stream's card serves.
pub fn allocate(
    made: Ptr<CUdeviceptr>,
    bytes: usize,
    pool: Option<CUmemoryPool>,
    stream: CUstream,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let bytes = bytes as u64;
    if driver::is_captured(stream) {
        reserves::note_graph_allocation();
        return call();
    }
    let (pool, slice) = match pool {
        Some(pool) => (pool, slice_of_pool(pool)),
        None => current_pool(stream).map(|(pool, slice)| (pool, Some(slice)))?,
    };
    let Some(slice) = slice else { return call() };
    let earmark = match bytes {
        ..=GROWTH if !tenant::has_refused() => None,
        _ if bytes > slice.limits.limit() => return Err(quota::refuse(slice, bytes)),
        _ => Some(earmark_growth(slice, pool, bytes, stream)?),
    };
    // Another thread may charge this call's growth, so the charge is compared with that before the call.
    let before = RESERVES.pools.lock().get(&pool).map_or(0, |known| known.charged);
    call()?;
    let after = match RESERVES.pools.lock().get_mut(&pool) {
        Some(known) => known.recharge(pool),
        None => 0,
    };
    drop(earmark);
    if after > before && !quota::fits(slice) {
        quota::ignore_failed_undo(driver::free_async(made.get().unwrap_or(0), stream));
        made.set(0);
        reserves::reclaim(slice, stream);
        return Err(quota::refuse(slice, bytes));
    }
    Ok(())
}

/// Makes a call that creates or finds a pool with these properties, and notes the pool's slice.
pub fn note(
    found: Ptr<CUmemoryPool>,
    properties: Option<MemoryProperties>,
    call: impl FnOnce() -> Outcome,
) -> Outcome {
    let slice = properties.map_or(Ok(None), place::slice_at)?;
    let managed = properties.is_some_and(|properties| properties.kind == MANAGED);
    if managed {
        room::pin(Obstacle::ManagedMemory)?;
    }
    call()?;
    let handle = found.get().unwrap_or(0);
    reserves::note_pool(handle, || slice);
    RESERVES.pools.lock().entry(handle).and_modify(|pool| pool.managed = managed);
    Ok(())
}

/// Makes a call after which a card may have another current pool.
pub fn change_current(call: impl FnOnce() -> Outcome) -> Outcome {
    let result = call();
    for slice in tenant::slices() {
        CURRENT.of(slice).store(0, Ordering::Release);
    }
    result
}

pub fn destroy(handle: CUmemoryPool, call: impl FnOnce() -> Outcome) -> Outcome {
    let mut known = RESERVES.pools.lock();
    let card = known.get(&handle).and_then(|pool| pool.slice).map(|slice| slice.device);
    let created_on = card.filter(|&device| driver::default_pool(device) != Ok(handle));
    if let Some(device) = created_on
        && driver::pool_used(handle).is_ok_and(|used| used > 0)
    {
        known.entry(handle).and_modify(|pool| pool.doomed = true);
        return driver::stop_using_pool(device, handle);
    }
    call()?;
    if let Some(mut pool) = known.remove(&handle) {
        pool.set_charge(0);
    }
    Ok(())
}

/// Makes a call at which pools may give memory back, and refunds that for the tenant's other processes to use.
pub fn may_shrink(call: impl FnOnce() -> Outcome) -> Outcome {
    let result = call();
    reserves::refresh();
    result
}
