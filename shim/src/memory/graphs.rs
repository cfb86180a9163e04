//! Graphs. Their allocations come from one reserve per card, which grows at an upload or a launch.

use super::measure;
use crate::cuda::{CUgraphExec, CUstream, OUT_OF_MEMORY, Outcome, Ptr};
use crate::driver;
use crate::suspension::room;
use crate::tenant::{self, Slice, Tenant};
use alloc::vec::Vec;
use core::ffi::c_uint;
use core::sync::atomic::Ordering::Relaxed;

const ALLOCATION_NODE: c_uint = 10;

impl Tenant {
    pub(super) fn note_graph_allocation(&self) {
        self.memory.graphs_allocate.store(true, Relaxed);
    }

    pub(super) fn graphs_allocate(&self) -> bool {
        self.memory.graphs_allocate.load(Relaxed)
    }
}

impl Slice {
    /// Returns the reserve before and after.
    pub(super) fn recharge_graphs(&self) -> (u64, u64) {
        let mut charged = self.memory.graph_reserve.lock();
        let reserved = driver::graph_reserve(self.device).unwrap_or(*charged);
        let before = core::mem::replace(&mut *charged, reserved);
        self.follow(before, reserved);
        (before, reserved)
    }
}

pub fn add_allocation(call: impl FnOnce() -> Outcome) -> Outcome {
    tenant::joined().inspect(|tenant| tenant.note_graph_allocation());
    call()
}

pub fn add_node(kind: Ptr<c_uint>, call: impl FnOnce() -> Outcome) -> Outcome {
    if kind.get() == Some(ALLOCATION_NODE) { add_allocation(call) } else { call() }
}

/// Makes a call that may upload a graph. Returns a slice that it took over its quota, and by how much
/// its reserve grew. The driver is asked, since another thread may bring the books up to date meanwhile.
fn overdraft(tenant: &Tenant, call: impl FnOnce() -> Outcome) -> Outcome<Option<(&Slice, u64)>> {
    if tenant.graphs_allocate() {
        room::reserve_quota()?;
    }
    let slices = tenant.active_slices().filter(|_| tenant.graphs_allocate());
    let before: Vec<_> =
        slices.map(|slice| (slice, driver::graph_reserve(slice.device).unwrap_or(0))).collect();
    call()?;
    let growths =
        before.into_iter().map(|(slice, before)| (slice, slice.recharge_graphs().1.saturating_sub(before)));
    Ok(growths.filter(|&(slice, growth)| growth > 0 && slice.used() > slice.quota()).last())
}

/// A flag may ask for the upload too.
pub fn instantiate(made: Ptr<CUgraphExec>, call: impl FnOnce() -> Outcome) -> Outcome {
    let (tenant, undo) = (tenant::get()?, || _ = made.get().map(driver::destroy_graph));
    let Some((slice, growth)) = overdraft(tenant, call)? else { return measure::measured(|| Ok(()), undo) };
    undo();
    tenant.trim_pools(slice);
    Err(tenant.refuse(slice, growth))
}

/// Only the driver knows how a graph's allocations overlap, so the reserve is read after the upload.
pub fn upload(stream: CUstream, call: impl Fn() -> Outcome) -> Outcome {
    let tenant = tenant::get()?;
    let Some((slice, growth)) = overdraft(tenant, &call)? else { return Ok(()) };
    // Making room trims the reserve too, so the graph is uploaded again if there is room for it.
    tenant.reclaim(slice, stream);
    drop(tenant.claim(slice, growth)?);
    let Some((slice, growth)) = overdraft(tenant, &call)? else { return Ok(()) };
    tenant.reclaim(slice, stream);
    Err(tenant.refuse(slice, growth))
}

#[inline]
pub fn launch(graph: CUgraphExec, stream: CUstream, call: impl Fn() -> Outcome) -> Outcome {
    let Some(tenant) = tenant::joined() else { return call() };
    let may_allocate = tenant.graphs_allocate() && !tenant.compute.is_captured(stream);
    // Any other error is for the launch to give.
    if may_allocate && upload(stream, || driver::upload_graph(graph, stream)) == Err(OUT_OF_MEMORY) {
        return Err(OUT_OF_MEMORY);
    }
    call()?;
    if tenant.memory.code.launched.insert(graph) {
        tenant.active_slices().for_each(|slice| _ = tenant.measure(slice, None));
    }
    Ok(())
}
