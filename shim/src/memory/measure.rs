//! Costs that cannot be known before a call are measured right after it: they are whatever NVML
//! shows for this process beyond the other books. Where NVML has no figure, estimates stand in.

use super::reserves;
use crate::driver::{cuda::CUcontext, nvml};
use crate::sys::{Mutex, PerProcess};
use crate::tenant::{PerSlice, Slice, contexts};
use alloc::collections::BTreeMap;
use core::sync::atomic::{
    AtomicBool, AtomicU32,
    Ordering::{Relaxed, SeqCst},
};
use gpuslice_abi::{Earmark, orphaned};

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
struct Measured {
    taken: u64,
    estimates: BTreeMap<(CUcontext, Item), u64>,
    /// Memory that the driver will take at some later launch, charged from now on.
    promises: BTreeMap<(CUcontext, Item), u64>,
    promised: u64,
    /// The sum of the estimates at the last measurement.
    estimated: u64,
    /// The last measurement may be too high, so a refusal is worth another.
    is_doubtful: bool,
}

static BOOKS: PerSlice<Mutex<Measured>> = PerSlice::new();
/// The number of calls under way in which the driver frees memory before the books show it.
static RELEASING: PerProcess<AtomicU32> = PerProcess::new();
/// Sparse arrays or multicast objects may keep a released handle's memory, which only a measurement shows.
pub static HANDLES_ARE_BOUND: PerProcess<AtomicBool> = PerProcess::new();

impl Measured {
    /// Drops each promise that the driver seems to have kept: about as much memory has turned up unexplained.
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

/// When an exporter lets go, NVML shows the memory as an importer's. Returns how much of that is charged already.
fn inheritable(slice: &Slice) -> u64 {
    let usage = slice.folder.usage;
    let kept = usage.taken_slots().map(|slot| slot.kept(slice.number));
    kept.fold(orphaned(usage.holdings(slice.number)), u64::saturating_add).min(slice.own.memory.imported())
}

pub fn estimate(slice: &Slice, context: CUcontext, item: Item, bytes: u64) {
    BOOKS.of(slice).lock().estimates.insert((context, item), bytes);
}

pub fn promise(slice: &Slice, context: CUcontext, item: Item, bytes: u64) {
    BOOKS.of(slice).lock().promises.insert((context, item), bytes);
}

pub fn forget_context(slice: &Slice, context: CUcontext) {
    let mut books = BOOKS.of(slice).lock();
    books.estimates.retain(|(owner, _), _| *owner != context);
    books.promises.retain(|(owner, _), _| *owner != context);
}

pub fn forget_object(slice: &Slice, object: usize) {
    let is_its = |item: Item| matches!(item, Item::Object(owner) | Item::Global(owner, _) if owner == object);
    BOOKS.of(slice).lock().estimates.retain(|(_, item), _| !is_its(*item));
}

/// Returns whether another measurement may give room.
pub fn is_doubtful(slice: &Slice) -> bool {
    HANDLES_ARE_BOUND.load(Relaxed) || BOOKS.of(slice).lock().is_doubtful
}

/// Returns NVML's figure less the other books, and whether that is exact. It is too low if another thread changed
/// those books meanwhile.
fn take_sample(slice: &Slice, taken: u64, earmarked: u64) -> Option<(u64, bool)> {
    let own = &slice.own.memory;
    let state = || (own.granted(), own.on_card(), own.earmarked(), RELEASING.load(SeqCst));
    let before @ (granted, on_card, ..) = state();
    let figure = nvml::own_memory(slice.slot, slice.card)?;
    reserves::refresh();
    let is_exact = state() == before && before == (granted, on_card, earmarked, 0);
    let explained = on_card
        .saturating_add(own.granted().wrapping_sub(granted))
        .saturating_sub(taken + earmarked + slice.slot.kept(slice.number));
    Some((figure.saturating_sub(explained), is_exact))
}

/// Measures the process's memory and charges it, in place of the bytes of `earmark`. Returns how much the charge grew.
pub fn measure(slice: &Slice, earmark: Option<Earmark>) -> u64 {
    reserves::refresh();
    let contexts = contexts::count(slice);
    let own = &slice.own.memory;
    let earmarked = earmark.as_ref().map_or(0, Earmark::bytes);
    let mut books = BOOKS.of(slice).lock();
    let mut sample = None;
    for _ in 0..TRIES {
        sample = take_sample(slice, books.taken, earmarked);
        if !matches!(sample, Some((_, false))) {
            break;
        }
    }
    let estimated = sum(&books.estimates);
    let released = books.estimated.saturating_sub(estimated);
    books.estimated = estimated;
    let expected = (books.taken + earmarked).saturating_sub(released);
    let own_part = |bytes: u64| {
        let all = bytes + contexts * UNATTRIBUTED;
        all - inheritable(slice).min(all.saturating_sub(expected))
    };
    let taken = match sample {
        Some((bytes, true)) => own_part(bytes),
        Some((bytes, false)) => own_part(bytes).max(expected),
        None => (contexts * slice.limits.context_estimate.load(Relaxed)).saturating_add(estimated),
    };
    if sample.is_none() && contexts > 0 {
        slice.slot.estimating.fetch_or(1 << slice.number, Relaxed);
    } else {
        slice.slot.estimating.fetch_and(!(1 << slice.number), Relaxed);
    }
    books.is_doubtful = matches!(sample, Some((_, false)));
    if sample.is_some() {
        let unexplained = taken.saturating_sub(books.taken + earmarked);
        books.keep_promises(unexplained);
    }
    let promised = sum(&books.promises);
    let before = books.taken + books.promised;
    let after = taken.saturating_add(promised);
    own.adjust_off_card(books.promised, promised);
    reserves::follow(slice, before, after);
    books.taken = taken;
    books.promised = promised;
    after.saturating_sub(before)
}

/// Makes a call in which the driver frees memory before the books show it. A measurement meanwhile is not exact.
pub fn releasing<T>(call: impl FnOnce() -> T) -> T {
    RELEASING.fetch_add(1, SeqCst);
    let result = call();
    RELEASING.fetch_sub(1, SeqCst);
    result
}
