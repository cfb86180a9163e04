//! Graphs. Their allocations come from one reserve per card, which grows at an upload or a launch.

use super::code::LAUNCHED;
use super::{growth, measure::measure, quota, reserves, unknown};
use crate::driver;
use crate::driver::cuda::{CUgraphExec, CUstream, OUT_OF_MEMORY, Outcome, Ptr};
use crate::suspension::room;
use crate::tenant::{Slice, contexts};
use alloc::vec::Vec;
use core::ffi::c_uint;

const ALLOCATION_NODE: c_uint = 10;

pub fn add_allocation(call: impl FnOnce() -> Outcome) -> Outcome {
    reserves::note_graph_allocation();
    call()
}

pub fn add_node(kind: Ptr<c_uint>, call: impl FnOnce() -> Outcome) -> Outcome {
    if kind.get() == Some(ALLOCATION_NODE) { add_allocation(call) } else { call() }
}

/// Asks for a quota that covers what the slice holds. Returns whether it was given, and has room on the card.
fn try_to_grow(slice: &Slice) -> bool {
    growth::make_room(slice, 0) && room::await_room(slice)
}

/// Makes a call that may upload a graph. Returns a slice that it took over its quota, and by how much
/// its reserve grew. The driver is asked, since another thread may bring the books up to date meanwhile.
fn overdraft(call: impl FnOnce() -> Outcome) -> Outcome<Option<(&'static Slice, u64)>> {
    if reserves::graphs_allocate() {
        room::reserve_quota()?;
    }
    let mut before = Vec::new();
    if reserves::graphs_allocate() {
        for slice in contexts::active_slices() {
            before.push((slice, driver::graph_reserve(slice.device).unwrap_or(0)));
        }
    }
    call()?;
    let mut overdrawn = None;
    for (slice, before) in before {
        let (_, now) = reserves::recharge_graphs(slice);
        if now <= before || slice.used() <= slice.quota() {
            continue;
        }
        if !try_to_grow(slice) {
            overdrawn = Some((slice, now - before));
        }
    }
    Ok(overdrawn)
}

/// A flag may ask for the graph to be uploaded too, so the reserve is watched as in `upload`.
pub fn instantiate(made: Ptr<CUgraphExec>, call: impl FnOnce() -> Outcome) -> Outcome {
    let undo = || {
        if let Some(graph) = made.get() {
            quota::ignore_failed_undo(driver::destroy_graph(graph));
        }
    };
    let Some((slice, growth)) = overdraft(call)? else { return unknown::taking(|| Ok(()), undo) };
    undo();
    reserves::trim(slice);
    Err(quota::refuse(slice, growth))
}

/// Only the driver knows how a graph's allocations overlap, so the reserve is read after the upload.
pub fn upload(stream: CUstream, call: impl Fn() -> Outcome) -> Outcome {
    let Some((slice, growth)) = overdraft(&call)? else { return Ok(()) };
    // Making room trims the reserve too, so the graph is uploaded again. The earmark only waits for that room.
    reserves::reclaim(slice, stream);
    drop(quota::earmark(slice, growth)?);
    let Some((slice, growth)) = overdraft(&call)? else { return Ok(()) };
    reserves::reclaim(slice, stream);
    Err(quota::refuse(slice, growth))
}

#[inline]
pub fn launch(graph: CUgraphExec, stream: CUstream, call: impl Fn() -> Outcome) -> Outcome {
    let may_allocate = reserves::graphs_allocate() && !driver::is_captured(stream);
    if may_allocate {
        let uploaded = upload(stream, || driver::upload_graph(graph, stream));
        // Any other error is for the launch to give.
        if uploaded == Err(OUT_OF_MEMORY) {
            return uploaded;
        }
    }
    call()?;
    if LAUNCHED.insert(graph) {
        for slice in contexts::active_slices() {
            measure(slice, None);
        }
    }
    Ok(())
}
