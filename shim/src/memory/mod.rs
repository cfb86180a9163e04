//! The memory quota. The ledger counts what the driver takes, not what the program asked for.
//!
//! No lock is held across a driver call that can wait for the card.

pub mod blocks;
pub mod pools;
pub mod vmm;

use crate::cuda::{CUdevice, CUresult, MemoryProperties, OUT_OF_MEMORY, Outcome, Ptr};
use crate::lock::Mutex;
use crate::tenant::{self, Slice, Tenant};
use crate::{driver, nvml, sys};
use core::sync::atomic::{AtomicBool, Ordering::*};
use gpuslice_abi::{Claim, MICROS, MILLIS, Nanos, Shortfall};
use gpuslice_shim_logic::{blocks::Blocks, handles::Handles};

/// NVML's figure for a process leaves out 5 MiB of each context on an H200.
const UNATTRIBUTED: u64 = 6 << 20;
/// How long to wait for another thread's or process's claim to be settled. It covers a new context.
const CLAIM_PATIENCE: Nanos = 500 * MILLIS;

/// What is not tied to one card.
#[derive(Default)]
pub struct Memory {
    pools: pools::Pools,
    handles: Mutex<Handles>,
    refused: AtomicBool,
}

/// What this process holds on one slice.
#[derive(Default)]
pub struct Books {
    pub blocks: Blocks,
    /// Contexts and all else that only a measurement shows.
    measured: u64,
}

pub fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

impl Tenant {
    /// Brings the ledger up to date with memory that went back unseen.
    fn tidy(&self) {
        self.folder.sweep(self.slot);
        self.refresh_pools();
    }

    pub fn try_claim<'a>(&self, slice: &'a Slice, bytes: u64) -> Option<Claim<'a>> {
        if let Ok(claim) = slice.account.claim(bytes, slice.quota()) {
            return Some(claim);
        }
        let deadline = sys::now() + CLAIM_PATIENCE;
        loop {
            self.tidy();
            match slice.account.claim(bytes, slice.quota()) {
                Ok(claim) => return Some(claim),
                Err(Shortfall::Full) if self.trim_pools(slice) => {}
                // Uneven pauses, so that two rivals do not keep withdrawing together.
                Err(Shortfall::Contended) if sys::now() < deadline => sys::sleep(sys::now() % (400 * MICROS)),
                Err(_) => return None,
            }
        }
    }

    fn claim<'a>(&self, slice: &'a Slice, bytes: u64) -> Outcome<Claim<'a>> {
        self.try_claim(slice, bytes).ok_or_else(|| self.refuse(slice, bytes))
    }

    /// Whether the tenant is within its quota, after a charge that could not be claimed beforehand.
    pub fn fits(&self, slice: &Slice) -> bool {
        let within = || slice.account.held_by_tenant() <= slice.quota();
        within() || {
            self.tidy();
            within() || (self.trim_pools(slice) && within())
        }
    }

    pub fn first_refusal(&self) -> bool {
        !self.memory.refused.swap(true, Relaxed)
    }

    fn refuse(&self, slice: &Slice, asked: u64) -> CUresult {
        if self.first_refusal() {
            let [asked, used, quota] = [asked, slice.account.held_by_tenant(), slice.quota()].map(mib);
            sys::warn(format_args!(
                "out of memory: {asked} MiB asked for, with {used} MiB of the slice's {quota} MiB in use"
            ));
        }
        OUT_OF_MEMORY
    }

    pub fn measure(&self, slice: &Slice) {
        self.measure_claimed(slice, None);
    }

    /// Charges whatever NVML sees beyond the books, in place of `claim`. Returns how much that grew.
    pub fn measure_claimed(&self, slice: &Slice, claim: Option<Claim>) -> u64 {
        self.refresh_pools();
        let contexts = self.context_count(slice);
        let mut books = slice.books.lock();
        // Other threads may allocate meanwhile. Their bytes must not be charged a second time.
        let own = slice.account.presence();
        let explained = || own.claimed.load(SeqCst).saturating_add(own.held.load(SeqCst));
        let before = explained();
        let figure = nvml::own_memory(slice.limits.uuid());
        let not_counted_by_nvml =
            books.measured + books.blocks.managed() + claim.as_ref().map_or(0, Claim::bytes);
        let explained = before.max(explained()).saturating_sub(not_counted_by_nvml);
        let measured = match figure {
            Some(figure) => figure.saturating_sub(explained) + contexts * UNATTRIBUTED,
            None => contexts.saturating_mul(slice.limits.context_estimate.load(Relaxed)),
        };
        let before = core::mem::replace(&mut books.measured, measured);
        slice.account.adjust(before, measured);
        measured.saturating_sub(before)
    }

    /// None for memory of the host.
    fn slice_at(&self, properties: MemoryProperties) -> Outcome<Option<&Slice>> {
        const ON_DEVICE: u32 = 1;
        const MANAGED: u32 = 2;
        match properties {
            MemoryProperties { location_kind: ON_DEVICE, location_id, .. } => {
                self.slice_on(location_id).map(Some)
            }
            MemoryProperties { kind: MANAGED, .. } => Ok(self.slices.first()),
            _ => Ok(None),
        }
    }
}

pub fn info(free: Ptr<usize>, total: Ptr<usize>, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let tenant = tenant::get()?;
    let slice = tenant.slice_of(driver::current_context()?)?;
    tenant.tidy();
    let left = slice.quota().saturating_sub(slice.account.held_by_tenant()) as usize;
    free.set(free.get().map_or(left, |on_card| on_card.min(left)));
    total.set(slice.quota() as usize);
    Ok(())
}

pub fn total(bytes: Ptr<usize>, device: CUdevice, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    bytes.set(tenant::get()?.slice_on(device).map_or(0, Slice::quota) as usize);
    Ok(())
}
