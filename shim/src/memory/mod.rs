//! The memory quota. The ledger counts what the driver takes, not what the program asked for.
//!
//! No lock is held across a driver call that can wait for the card.

pub mod arrays;
pub mod blocks;
pub mod code;
pub mod descriptors;
pub mod graphs;
mod ledger;
pub mod limits;
pub mod measure;
pub mod pools;
pub mod vmm;

pub use ledger::{explain_refusal, mib};

use crate::cuda::{CUcontext, CUdevice, INVALID_DEVICE, MANAGED, MemoryProperties, Outcome, Ptr};
use crate::driver;
use crate::lock::Mutex;
use crate::suspension::gate;
use crate::tenant::{self, Slice, Tenant};
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use gpuslice_shim_logic::{blocks::Blocks, handles::Handles};

/// What is not tied to one card.
#[derive(Default)]
pub struct Memory {
    pools: pools::Pools,
    handles: Mutex<Handles>,
    descriptors: Mutex<descriptors::Descriptors>,
    code: code::Code,
    graphs_allocate: AtomicBool,
    /// Sparse arrays or multicast objects may keep a released handle's memory.
    handles_are_bound: AtomicBool,
    releasing: AtomicU32,
    refused: AtomicBool,
}

/// What this process holds on one slice.
#[derive(Default)]
pub struct SliceMemory {
    blocks: Mutex<Blocks>,
    measured: Mutex<measure::Measured>,
    graph_reserve: Mutex<u64>,
    /// Zero while it is not known.
    current_pool: AtomicUsize,
}

impl Tenant {
    /// None for memory of the host.
    fn slice_at(&self, properties: MemoryProperties) -> Outcome<Option<&Slice>> {
        const ON_DEVICE: u32 = 1;
        match properties {
            MemoryProperties { location_kind: ON_DEVICE, location_id, .. } => {
                self.slice_on(location_id).map(Some)
            }
            MemoryProperties { kind: MANAGED, .. } => Ok(self.slices.first()),
            _ => Ok(None),
        }
    }

    /// Refunds all that ended with a context.
    pub fn release_context(&self, slice: &Slice, context: CUcontext) {
        for (cost, managed) in slice.memory.blocks.lock().release_context(context) {
            blocks::refund(slice, cost, managed);
        }
        slice.memory.measured.lock().forget_context(context);
        self.memory.code.forget_all();
        self.measure(slice, None);
    }
}

/// The tenant, with the current context and its slice.
#[inline]
fn here() -> Outcome<(&'static Tenant, CUcontext, &'static Slice)> {
    let (tenant, context) = (tenant::get()?, driver::current_context()?);
    Ok((tenant, context, tenant.slice_of(context)?))
}

pub fn info(free: Ptr<usize>, total: Ptr<usize>, call: impl FnOnce() -> Outcome) -> Outcome {
    let slice = match gate::glance() {
        Some(_on_card) => call().and_then(|()| here()).map(|(tenant, _, slice)| (tenant.tidy(), slice).1)?,
        None => tenant::get()?.slices.first().ok_or(INVALID_DEVICE)?,
    };
    let left = slice.quota().saturating_sub(slice.used()) as usize;
    free.set(
        free.get()
            .filter(|_| !slice.folder.makes_room(slice.number))
            .map_or(left, |on_card| on_card.min(left)),
    );
    total.set(slice.quota() as usize);
    Ok(())
}

pub fn total(bytes: Ptr<usize>, device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    match gate::glance() {
        Some(_on_card) => call()?,
        None => tenant::get()?.slice_on(device).map(drop)?,
    }
    bytes.set(tenant::get()?.slice_on(device).map_or(0, Slice::quota) as usize);
    Ok(())
}
