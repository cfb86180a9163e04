//! The launcher's view of the tenant's files.

use crate::mechanisms::Mechanism;
use crate::tuning::{TIME_SLICE, VISIT_COST};
use core::{ptr, sync::atomic::Ordering::*};
use gpuslice_abi::{Limits, Nanos, Presence, Rate, SliceLimits, SliceUsage, Usage, WHOLE_CARD};

#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub all_limits: &'a Limits,
    pub all_usage: &'a Usage,
    /// The slice's place in the two above.
    pub number: usize,
    pub limits: &'a SliceLimits,
    pub usage: &'a SliceUsage,
    pub own: &'a Presence,
    /// The mechanism that a benchmark has switched off.
    pub without: Option<Mechanism>,
}

/// The limits under which the slice may launch now.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Permit {
    pub gate: u32,
    pub budget: Nanos,
    pub depth: Nanos,
    /// Without a daemon, nobody announces a change. This is how soon it is worth asking again.
    pub changes_in: Option<Nanos>,
}

/// The other processes on the card.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Company {
    /// How many of them may have work.
    pub count: u64,
    /// The part of the time that they take while this process has work.
    pub crowding: Rate,
}

impl Company {
    /// Returns for how long work that finds its queue empty may wait for the card.
    pub fn longest_wait(self) -> Nanos {
        self.count.saturating_mul(TIME_SLICE + VISIT_COST).saturating_add(VISIT_COST)
    }
}

impl Shared<'_> {
    pub(super) fn has(&self, mechanism: Mechanism) -> bool {
        self.without != Some(mechanism)
    }

    /// Returns None while there is no daemon.
    pub(super) fn permit(&self, now: Nanos) -> Option<Permit> {
        self.limits.is_granted(now).then(|| Permit {
            gate: self.limits.gate.load(Acquire),
            budget: self.limits.budget.load(Relaxed),
            depth: self.limits.depth.load(Relaxed),
            changes_in: None,
        })
    }

    pub(super) fn charged(&self) -> Nanos {
        self.usage.charged.load(Relaxed)
    }

    pub(super) fn charge(&self, time: Nanos) {
        self.usage.charged.fetch_add(time, Relaxed);
    }

    /// Charges or refunds the difference.
    pub(super) fn correct(&self, paid: Nanos, due: Nanos) {
        let corrected = |total: Nanos| Some(total.saturating_add(due).saturating_sub(paid));
        // The update cannot fail, since `corrected` always gives a value.
        let _ = self.usage.charged.fetch_update(Relaxed, Relaxed, corrected);
    }

    pub(super) fn is_overdrawn(&self) -> bool {
        self.limits.overdrawn.load(Relaxed) != 0
    }

    /// The daemon tells of other slices and outsiders. The slice's own processes are added here.
    pub(super) fn company(&self, now: Nanos) -> Company {
        let siblings = self.all_usage.presences(self.number).filter(|other| !ptr::eq(*other, self.own));
        let with_context = siblings.clone().filter(|sibling| sibling.memory.held() > 0).count() as u64;
        let busy = siblings.filter(|sibling| sibling.is_busy(now)).count() as u64;
        let crowding = if self.limits.is_granted(now) { self.limits.crowding.load(Relaxed) } else { 0 };
        let left = WHOLE_CARD.saturating_sub(crowding.into());
        Company {
            count: u64::from(self.limits.company.load(Relaxed)) + with_context,
            crowding: WHOLE_CARD - left / (busy + 1),
        }
    }

    /// The tenant's other cards that have a deep queue.
    pub(super) fn busy_peers(&self, now: Nanos) -> impl Iterator<Item = &SliceUsage> {
        let slices = self.all_usage.slices.iter().zip(self.all_limits.granted()).enumerate();
        slices
            .filter(move |(number, _)| *number != self.number && self.all_usage.is_busy(*number, now))
            .map(|(_, (peer, _))| peer)
    }
}
