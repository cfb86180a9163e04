//! `usage`: the tenant's processes write it, and the daemon reads copies and trusts none of it.

use crate::format::{MAX_PROCESSES, MAX_SLICES};
use crate::ledger::{Holdings, tenant_total};
use crate::units::{MILLIS, Nanos};
use core::mem::offset_of;
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::*};

const PEAK_STEP: u64 = 8 << 20;

#[repr(C)]
pub struct Usage {
    /// Slots from this one on have never been taken.
    pub slot_count: AtomicU32,
    _padding: AtomicU32,
    /// The most that each slice has held, in steps of `PEAK_STEP`. The first release's shim keeps other things here.
    peaks: [AtomicU16; MAX_SLICES],
    /// When work on one of the tenant's cards was last found waiting for another.
    pub coupled_at: AtomicU64,
    /// The latest wish for a larger quota: the MiB, and in the lowest byte the slice.
    wish: AtomicU64,
    pub slices: [SliceUsage; MAX_SLICES],
    pub slots: [Slot; MAX_PROCESSES],
}

/// The counters of one slice that all of the tenant's processes share.
#[repr(C, align(64))]
#[derive(Default)]
pub struct SliceUsage {
    /// The card time that the slice has been charged. It falls when an estimate proves too high.
    pub charged: AtomicU64,
    /// While the slice is busy: since when its work has been overdue, or zero.
    pub stalled_since: AtomicU64,
    /// While the slice is busy: when its queued work should end.
    pub ends_at: AtomicU64,
    /// How often the slice has launched into an empty queue. Each time, the card may have to switch to it.
    pub arrivals: AtomicU64,
    /// The bytes that the last context took. A process earmarks as many before it makes the next.
    pub context_bytes: AtomicU64,
    /// The sum of all bytes that were charged only after the driver had taken them. See `SliceLimits::correction`.
    pub found: AtomicU64,
    /// Requests that the quota had no room for, and the bytes of the last.
    pub refusals: AtomicU64,
    pub last_refused: AtomicU64,
}

/// One process. It owns the slot while it holds a lock on the slot's first byte.
#[repr(C, align(64))]
#[derive(Default)]
pub struct Slot {
    /// The pid in the process's own namespace, so only a hint to the daemon. It is zero in a free slot.
    pub pid: AtomicU32,
    /// The thread that opened the driver, under whose id older drivers list the process.
    pub opener: AtomicU32,
    /// One bit for each slice on which NVML has no figure for the process, so that estimates stand in.
    pub estimating: AtomicU32,
    /// Where the locks on its exported descriptors are: a number for their range, and the device node.
    pub descriptor_tag: AtomicU32,
    pub descriptor_device: [AtomicU8; 16],
    /// For each slice, the pages of its exports that it has let go of while a descriptor was open.
    kept: [AtomicU16; MAX_SLICES],
    pub slices: [Presence; MAX_SLICES],
}

/// One process on one slice.
#[repr(C, align(64))]
#[derive(Default)]
pub struct Presence {
    pub memory: Holdings,
    /// A heartbeat, renewed while the process fills the card; otherwise zero.
    pub busy_at: AtomicU64,
    /// A heartbeat, renewed while a thread waits at the gate; otherwise zero.
    pub waiting_at: AtomicU64,
}

const _: () = assert!(size_of::<Slot>() == 1088 && offset_of!(Slot, slices) == 64);
const _: () = assert!(offset_of!(Usage, slices) == 64 && offset_of!(Usage, slots) == 1088);

impl Usage {
    /// A heartbeat lapses after this long, so that a killed or stopped process holds up nobody.
    pub const HEARTBEAT_LIFE: Nanos = 100 * MILLIS;

    /// Makes an empty `Usage` on the heap, since it is too large for a stack.
    #[allow(unsafe_code)]
    pub fn boxed() -> alloc::boxed::Box<Self> {
        // SAFETY: it is made of atomics, for which zero is valid.
        unsafe { alloc::boxed::Box::new_zeroed().assume_init() }
    }

    pub const fn slot_offset(slot: usize) -> usize {
        offset_of!(Self, slots) + slot * size_of::<Slot>()
    }

    pub fn taken_slots(&self) -> impl Iterator<Item = &Slot> + Clone {
        self.slots.iter().take(self.slot_count.load(SeqCst) as usize)
    }

    pub fn presences(&self, slice: usize) -> impl Iterator<Item = &Presence> + Clone {
        self.taken_slots().filter_map(move |slot| slot.slices.get(slice))
    }

    pub fn held(&self, slice: usize) -> u64 {
        tenant_total(self.holdings(slice), false)
    }

    /// Raises the slice's peak to what it holds, plus `more` bytes that are about to be added.
    #[inline]
    pub fn note_peak(&self, slice: usize, more: u64) {
        let steps = self.held(slice).saturating_add(more).div_ceil(PEAK_STEP).min(u16::MAX.into()) as u16;
        if let Some(peak) = self.peaks.get(slice).filter(|peak| peak.load(Relaxed) < steps) {
            peak.fetch_max(steps, Relaxed);
        }
    }

    /// A wish may be overwritten before the daemon has read it, so a process repeats it until it has an answer.
    pub fn set_wish(&self, slice: usize, bytes: u64) {
        self.wish.store(bytes.div_ceil(1 << 20) << 8 | slice as u64, SeqCst);
    }

    /// The slice, and the quota that it wants.
    pub fn wish(&self) -> (usize, u64) {
        let wish = self.wish.load(SeqCst);
        ((wish & 0xff) as usize, (wish >> 8).saturating_mul(1 << 20))
    }

    pub fn peak(&self, slice: usize) -> u64 {
        self.peaks.get(slice).map_or(0, |peak| u64::from(peak.load(Relaxed)) * PEAK_STEP)
    }

    pub fn holdings(&self, slice: usize) -> impl Iterator<Item = &Holdings> + Clone {
        self.presences(slice).map(|process| &process.memory)
    }

    pub fn is_busy(&self, slice: usize, now: Nanos) -> bool {
        self.busy_at(slice, now).is_some()
    }

    pub fn busy_at(&self, slice: usize, now: Nanos) -> Option<Nanos> {
        self.presences(slice).filter_map(|process| within(&process.busy_at, Self::HEARTBEAT_LIFE, now)).max()
    }

    pub fn waiting_at(&self, slice: usize, now: Nanos) -> Option<Nanos> {
        self.presences(slice)
            .filter_map(|process| within(&process.waiting_at, Self::HEARTBEAT_LIFE, now))
            .max()
    }

    pub fn is_coupled(&self, now: Nanos, memory: Nanos) -> bool {
        within(&self.coupled_at, memory, now).is_some()
    }
}

/// The time in `word`, if it is set and lies within `span` of `now`.
fn within(word: &AtomicU64, span: Nanos, now: Nanos) -> Option<Nanos> {
    Some(word.load(Acquire)).filter(|&time| time != 0 && time.abs_diff(now) < span)
}

impl Presence {
    pub fn is_busy(&self, now: Nanos) -> bool {
        within(&self.busy_at, Usage::HEARTBEAT_LIFE, now).is_some()
    }

    /// Returns whether the process is busy, or waits at the gate.
    pub fn wants_card(&self, now: Nanos) -> bool {
        self.is_busy(now) || within(&self.waiting_at, Usage::HEARTBEAT_LIFE, now).is_some()
    }
}

impl SliceUsage {
    pub fn report_refusal(&self, bytes: u64) {
        self.last_refused.store(bytes, Relaxed);
        self.refusals.fetch_add(1, Release);
    }
}

impl Slot {
    /// The unit in which the driver exports memory.
    pub const PAGE: u64 = 2 << 20;

    /// Returns whether NVML means this process by `id`.
    pub fn is_known_as(&self, id: u32) -> bool {
        id != 0 && (id == self.pid.load(Relaxed) || id == self.opener.load(Relaxed))
    }

    pub fn holds_memory(&self) -> bool {
        tenant_total(self.slices.iter().map(|process| &process.memory), true) > 0
    }

    pub fn kept(&self, slice: usize) -> u64 {
        self.kept.get(slice).map_or(0, |pages| u64::from(pages.load(SeqCst)) * Self::PAGE)
    }

    /// Adds to the exported pages that only a descriptor keeps alive. Returns false if the counter would overflow.
    pub fn keep(&self, slice: usize, pages: u64) -> bool {
        let more = |kept: u16| kept.checked_add(pages.try_into().ok()?);
        self.kept.get(slice).is_some_and(|kept| kept.fetch_update(SeqCst, SeqCst, more).is_ok())
    }

    /// Refunds what is kept beyond `pages` of each slice. Any process may do this.
    pub fn keep_at_most(&self, pages: impl Fn(usize) -> u64) {
        for (slice, (kept, process)) in self.kept.iter().zip(&self.slices).enumerate() {
            let before = kept.load(SeqCst);
            if before == 0 {
                continue;
            }
            let after = pages(slice).min(before.into()) as u16;
            if kept.compare_exchange(before, after, SeqCst, SeqCst).is_ok() {
                let refund = u64::from(before - after) * Self::PAGE;
                process.memory.adjust_exported(refund, 0);
                process.memory.adjust(refund, 0);
            }
        }
    }

    /// Clears the slot of a process that has ended. Up to `pages` of its exports on each slice stay charged.
    /// The caller must hold the slot's lock.
    pub fn clear(&self, pages: impl Fn(usize) -> u64) {
        for (slice, (kept, process)) in self.kept.iter().zip(&self.slices).enumerate() {
            let exported = (process.memory.exported() / Self::PAGE).min(u16::MAX.into());
            let left = if exported == 0 { 0 } else { pages(slice).min(exported) };
            kept.store(left as u16, SeqCst);
            process.memory.clear(left * Self::PAGE);
            process.busy_at.store(0, SeqCst);
            process.waiting_at.store(0, SeqCst);
        }
        self.estimating.store(0, SeqCst);
        self.opener.store(0, SeqCst);
        self.pid.store(0, SeqCst);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_heartbeat_lapses_and_cannot_be_dated_ahead() {
        let usage = Usage::boxed();
        usage.slot_count.store(u32::MAX, Relaxed);
        let renewed = 1000 * MILLIS;
        usage.slots[3].slices[0].busy_at.store(renewed, Relaxed);
        assert!(usage.is_busy(0, renewed + MILLIS));
        assert!(!usage.is_busy(1, renewed + MILLIS));
        assert!(!usage.is_busy(0, renewed + Usage::HEARTBEAT_LIFE));
        assert!(!usage.is_busy(0, renewed - Usage::HEARTBEAT_LIFE));
    }
}
