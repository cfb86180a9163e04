//! Costs that cannot be known before a call are measured right after it: they are whatever NVML
//! shows for this process beyond the other books. Where NVML has no figure, estimates stand in.

use super::here;
use crate::cuda::{CUcontext, Outcome};
use crate::nvml;
use crate::tenant::{self, Slice, Tenant};
use alloc::collections::BTreeMap;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use gpuslice_abi::{Claim, orphaned};

/// NVML's figure for a process leaves out 5 MiB of each context on an H200.
const UNATTRIBUTED: u64 = 6 << 20;

/// A context may have had this much of its heap from the start.
const DEFAULT_HEAP: u64 = 8 << 20;
const TRIES: usize = 3;

/// Something of a context's that takes memory.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Item {
    Object(usize),
    /// A module, and an address in it.
    Global(usize, u64),
    Limit(u32),
}

#[derive(Default)]
pub struct Measured {
    taken: u64,
    estimates: BTreeMap<(CUcontext, Item), u64>,
    /// Memory that the driver will take at some later launch, charged from now on.
    promises: BTreeMap<(CUcontext, Item), u64>,
    promised: u64,
    /// The sum of the estimates at the last measurement.
    estimated: u64,
    /// The last measurement may be too high, so a refusal is worth another.
    pub is_doubtful: bool,
}

impl Measured {
    pub fn forget_context(&mut self, context: CUcontext) {
        self.estimates.retain(|(owner, _), _| *owner != context);
        self.promises.retain(|(owner, _), _| *owner != context);
    }

    /// A promise is kept once about as much memory turns up unclaimed.
    fn keep_promises(&mut self, mut growth: u64) {
        self.promises.retain(|_, &mut bytes| {
            let is_kept = growth > 0 && growth + DEFAULT_HEAP >= bytes;
            growth = growth.saturating_sub(if is_kept { bytes } else { 0 });
            !is_kept
        });
    }
}

fn sum(amounts: &BTreeMap<(CUcontext, Item), u64>) -> u64 {
    amounts.values().fold(0, |sum, &bytes| sum.saturating_add(bytes))
}

impl Slice {
    /// When an exporter lets go, NVML shows the memory for an importer. This much of that is charged already.
    fn inheritable(&self) -> u64 {
        let usage = self.folder.usage;
        let kept = usage.taken_slots().map(|slot| slot.kept(self.number));
        kept.fold(orphaned(usage.holdings(self.number)), u64::saturating_add).min(self.own.memory.imported())
    }

    pub(super) fn estimate(&self, context: CUcontext, item: Item, bytes: u64) {
        self.memory.measured.lock().estimates.insert((context, item), bytes);
    }

    pub(super) fn promise(&self, context: CUcontext, item: Item, bytes: u64) {
        self.memory.measured.lock().promises.insert((context, item), bytes);
    }
}

impl Tenant {
    /// NVML's figure less the other books, and whether no other thread changed those meanwhile. If one
    /// did, the result is too low.
    fn sample(&self, slice: &Slice, taken: u64, claimed: u64) -> Option<(u64, bool)> {
        let own = &slice.own.memory;
        let state = || (own.granted(), own.on_card(), own.claimed(), self.memory.releasing.load(SeqCst));
        let before @ (granted, on_card, ..) = state();
        let figure = nvml::own_memory(self.slot, slice.limits.uuid())?;
        self.refresh_pools();
        let is_exact = state() == before && before == (granted, on_card, claimed, 0);
        let explained = on_card
            .saturating_add(own.granted().wrapping_sub(granted))
            .saturating_sub(taken + claimed + self.slot.kept(slice.number));
        Some((figure.saturating_sub(explained), is_exact))
    }

    /// Charges the result in place of `claim`, and returns how much the charge grew.
    pub fn measure(&self, slice: &Slice, claim: Option<Claim>) -> u64 {
        self.refresh_pools();
        let (contexts, own, claimed) =
            (self.context_count(slice), &slice.own.memory, claim.as_ref().map_or(0, Claim::bytes));
        let mut books = slice.memory.measured.lock();
        let mut sample = None;
        for _ in 0..TRIES {
            sample = self.sample(slice, books.taken, claimed);
            if !matches!(sample, Some((_, false))) {
                break;
            }
        }
        let estimated = sum(&books.estimates);
        let released = core::mem::replace(&mut books.estimated, estimated).saturating_sub(estimated);
        let expected = (books.taken + claimed).saturating_sub(released);
        let own_part = |bytes: u64| {
            let all = bytes + contexts * UNATTRIBUTED;
            all - slice.inheritable().min(all.saturating_sub(expected))
        };
        let taken = match sample {
            Some((bytes, true)) => own_part(bytes),
            Some((bytes, false)) => own_part(bytes).max(expected),
            None => (contexts * slice.limits.context_estimate.load(Relaxed)).saturating_add(estimated),
        };
        match sample.is_none() && contexts > 0 {
            true => self.slot.estimating.fetch_or(1 << slice.number, Relaxed),
            false => self.slot.estimating.fetch_and(!(1 << slice.number), Relaxed),
        };
        books.is_doubtful = matches!(sample, Some((_, false)));
        if sample.is_some() {
            let unclaimed = taken.saturating_sub(books.taken + claimed);
            books.keep_promises(unclaimed);
        }
        let promised = sum(&books.promises);
        let (before, after) = (books.taken + books.promised, taken.saturating_add(promised));
        own.adjust_off_card(books.promised, promised);
        slice.follow(before, after);
        (books.taken, books.promised) = (taken, promised);
        after.saturating_sub(before)
    }

    /// For after a call: one that took the tenant over its quota is undone, and fails.
    pub(super) fn settle(&self, slice: &Slice, claim: Option<Claim>, undo: impl FnOnce()) -> Outcome {
        let growth = self.measure(slice, claim);
        if growth == 0 || self.fits(slice) {
            return Ok(());
        }
        undo();
        self.measure(slice, None);
        Err(self.refuse(slice, growth))
    }

    /// For a call that gives memory back before the books do, which a measurement must know.
    pub(super) fn releasing<T>(&self, call: impl FnOnce() -> T) -> T {
        self.memory.releasing.fetch_add(1, SeqCst);
        let result = call();
        self.memory.releasing.fetch_sub(1, SeqCst);
        result
    }

    /// The slices on which this process has a context.
    pub(super) fn active_slices(&self) -> impl Iterator<Item = &Slice> {
        self.slices.iter().filter(|slice| self.context_count(slice) > 0)
    }
}

/// For a call that takes an unknown amount in the current context.
pub fn measured(call: impl FnOnce() -> Outcome, undo: impl FnOnce()) -> Outcome {
    call()?;
    here().map_or(Ok(()), |(tenant, _, slice)| tenant.settle(slice, None, undo))
}

/// For a call that ends `object`, in whichever context it lives.
pub fn released(object: usize, call: impl FnOnce() -> Outcome) -> Outcome {
    call()?;
    let Some(tenant) = tenant::joined() else { return Ok(()) };
    for slice in tenant.active_slices() {
        slice.memory.measured.lock().estimates.retain(
            |(_, item), _| !matches!(*item, Item::Object(owner) | Item::Global(owner, _) if owner == object),
        );
        tenant.measure(slice, None);
    }
    Ok(())
}
