//! `limits`: the daemon writes it, and the tenant maps it read-only.

use crate::card_id::CardId;
use crate::format::MAX_SLICES;
use crate::residency::Orders;
use crate::units::{MILLIS, Nanos};
use core::mem::offset_of;
use core::sync::atomic::{
    AtomicU8, AtomicU32, AtomicU64,
    Ordering::{Relaxed, SeqCst},
};

#[repr(C)]
#[derive(Default)]
pub struct Limits {
    pub version: AtomicU32,
    pub slice_count: AtomicU32,
    /// One bit per slice whose launches are gated and paced. At zero a launch goes straight through.
    pub paced: AtomicU32,
    /// The booked percentage of each card's time, or zero. With it a daemon can make up for a lost record.
    pub share: AtomicU32,
    /// When any daemon was last alive.
    heartbeat: AtomicU64,
    pub orders: Orders,
    /// One bit per slice whose card is a MIG instance.
    pub instances: AtomicU32,
    pub slices: [SliceLimits; MAX_SLICES],
}

#[repr(C, align(128))]
#[derive(Default)]
pub struct SliceLimits {
    pub uuid: [AtomicU8; 16],
    pub quota: AtomicU64,
    /// The bytes that a context is charged where NVML cannot measure it.
    pub context_estimate: AtomicU64,
    /// Non-zero while the slice may fill the card. A shared futex word.
    pub gate: AtomicU32,
    /// The slice's part of the card's time in the last second, in thousandths.
    pub recent_use: AtomicU32,
    window: [AtomicU64; 3],
    correction_mark: AtomicU64,
    /// Non-zero while the slice is far ahead of its share.
    pub overdrawn: AtomicU32,
    /// How many other slices and outside programs may be using the card.
    pub company: AtomicU32,
    /// The slice may launch while `SliceUsage::charged` is below this. Zero while it yields to a high slice.
    pub budget: AtomicU64,
    /// How much card time the slice may have queued.
    pub depth: AtomicU64,
    /// When a daemon that writes the three fields above was last alive.
    granted_at: AtomicU64,
    /// One more than the ceiling, or zero on a card that has no suspendable slice.
    ceiling: AtomicU64,
    /// While the slice has work on the card: the part of the time that goes to others, in millionths.
    pub crowding: AtomicU32,
    /// Non-zero while the slice may take spare time. Reaching its budget then does not make a process heavy.
    pub may_burst: AtomicU32,
    /// In MiB: how far the quota may grow, or zero.
    limit: AtomicU32,
    /// The last wish that the daemon has refused: the MiB, and in the lowest byte a count.
    refusal: AtomicU32,
}

const _: () = assert!(size_of::<Limits>() == 2176 && offset_of!(Limits, heartbeat) == 16);
const _: () = assert!(offset_of!(SliceLimits, gate) == 32 && offset_of!(SliceLimits, window) == 40);
const _: () = assert!(offset_of!(SliceLimits, overdrawn) == 72 && offset_of!(SliceLimits, budget) == 80);

impl Limits {
    pub const HEARTBEAT_PERIOD: Nanos = 100 * MILLIS;

    /// Says that the daemon is alive and looks after `slice`.
    pub fn beat(&self, slice: usize, now: Nanos) {
        self.heartbeat.store(now, Relaxed);
        if let Some(slice) = self.slices.get(slice) {
            slice.granted_at.store(now, Relaxed);
        }
    }

    #[inline]
    pub fn is_paced(&self, slice: usize) -> bool {
        self.paced.load(Relaxed) >> slice & 1 == 1
    }

    pub fn set_paced(&self, slice: usize, is_paced: bool) {
        if is_paced {
            self.paced.fetch_or(1 << slice, SeqCst);
        } else {
            self.paced.fetch_and(!(1 << slice), SeqCst);
        }
    }

    /// The card of each slice that is granted.
    pub fn cards(&self) -> impl Iterator<Item = CardId> {
        let instances = self.instances.load(Relaxed);
        let card = move |(number, slice): (usize, &SliceLimits)| CardId {
            uuid: slice.uuid(),
            is_instance: instances >> number & 1 == 1,
        };
        self.granted().enumerate().map(card)
    }

    pub fn granted(&self) -> impl Iterator<Item = &SliceLimits> {
        self.slices.iter().take(self.slice_count.load(Relaxed) as usize)
    }
}

impl SliceLimits {
    /// The value of `gate` while a high-priority slice's gate is open. Its first launch after a rest rings at once.
    pub const ON_CALL: u32 = 2;
    const HEARTBEAT_LOST: Nanos = 350 * MILLIS;

    #[inline]
    pub fn is_granted(&self, now: Nanos) -> bool {
        self.unattended_for(now) < Self::HEARTBEAT_LOST
    }

    /// Returns for how long no daemon has looked after the slice.
    pub fn unattended_for(&self, now: Nanos) -> Nanos {
        now.saturating_sub(self.granted_at.load(Relaxed))
    }

    pub fn refuse_growth(&self, wished: u64) {
        let count = self.last_refusal().wrapping_add(1) & 0xff;
        let mib = (wished >> 20).min(0xff_ffff) as u32;
        self.refusal.store(mib << 8 | count, SeqCst);
    }

    pub fn last_refusal(&self) -> u32 {
        self.refusal.load(SeqCst)
    }

    /// Returns whether the daemon has refused a wish for at most `wished` bytes since the `earlier` refusal.
    pub fn has_refused(&self, wished: u64, earlier: u32) -> bool {
        let last = self.last_refusal();
        last != earlier && u64::from(last >> 8) <= wished.div_ceil(1 << 20)
    }

    pub fn may_grow(&self) -> bool {
        self.limit.load(Relaxed) != 0
    }

    /// The most that the quota can become.
    pub fn limit(&self) -> u64 {
        (u64::from(self.limit.load(Relaxed)) << 20).max(self.quota.load(Relaxed))
    }

    pub fn set_limit(&self, bytes: Option<u64>) {
        self.limit.store(bytes.map_or(0, |bytes| (bytes >> 20).min(u32::MAX.into()) as u32), Relaxed);
    }

    /// Returns the part of the quota that the card has room for now, or None if it always has room for all of it.
    #[inline]
    pub fn ceiling(&self) -> Option<u64> {
        self.ceiling.load(SeqCst).checked_sub(1)
    }

    pub fn set_ceiling(&self, bytes: Option<u64>) {
        self.ceiling.store(bytes.map_or(0, |bytes| bytes.saturating_add(1)), SeqCst);
    }

    pub fn uuid(&self) -> [u8; 16] {
        self.uuid.each_ref().map(|byte| byte.load(Relaxed))
    }

    /// Memory that the audit saw and the ledger lacks. Whatever the tenant has `found` by itself
    /// since then is taken off, so that nothing is charged twice.
    pub fn correction(&self, found: u64) -> u64 {
        self.correction_mark.load(Relaxed).saturating_sub(found)
    }

    pub fn set_correction(&self, bytes: u64, found: u64) {
        self.correction_mark.store(if bytes == 0 { 0 } else { bytes.saturating_add(found) }, Relaxed);
    }

    pub fn window(&self) -> Window {
        let [period, offset, length] = self.window.each_ref().map(|word| word.load(Relaxed));
        Window { period, offset, length }
    }

    pub fn set_window(&self, window: Window) {
        for (word, value) in self.window.iter().zip([window.period, window.offset, window.length]) {
            word.store(value, Relaxed);
        }
    }
}

/// When a slice may submit work while no daemon opens its gate.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Window {
    pub period: Nanos,
    pub offset: Nanos,
    pub length: Nanos,
}

impl Window {
    /// Returns the time until the window opens, which is zero while it is open.
    pub fn opens_in(&self, now: Nanos) -> Nanos {
        let Some(offset) = self.offset.checked_rem(self.period) else { return 0 };
        let since_opening = (now % self.period + self.period - offset) % self.period;
        if since_opening < self.length { 0 } else { self.period - since_opening }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_correction_shrinks_by_what_the_tenant_finds_itself() {
        let slice = SliceLimits::default();
        slice.set_correction(500, 1000);
        assert_eq!([1000, 1200, 2000].map(|found| slice.correction(found)), [500, 300, 0]);
    }

    #[test]
    fn a_window_opens_once_a_period() {
        let window = Window { period: 100, offset: 30, length: 20 };
        let waits = [1000, 1029, 1030, 1049, 1050].map(|now| window.opens_in(now));
        assert_eq!(waits, [30, 1, 0, 0, 80]);
    }
}
