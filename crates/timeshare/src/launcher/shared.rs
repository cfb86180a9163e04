//! The launcher's view of the tenant's files.

use crate::tuning::LATELY;
use core::sync::atomic::Ordering::*;
use gpuslice_abi::{Limits, Nanos, Presence, SliceLimits, SliceUsage, Usage};

#[derive(Clone, Copy)]
pub struct Shared<'a> {
    pub all_limits: &'a Limits,
    pub all_usage: &'a Usage,
    /// The slice's place in the two above.
    pub number: usize,
    pub limits: &'a SliceLimits,
    pub usage: &'a SliceUsage,
    pub own: &'a Presence,
}

/// What the slice may do now.
#[derive(Debug, Clone, Copy)]
pub(super) struct Grant {
    pub gate: u32,
    pub budget: Nanos,
    pub depth: Nanos,
    /// When it is worth asking again, if nobody will say so.
    pub changes_in: Option<Nanos>,
}

impl Shared<'_> {
    /// None while there is no daemon.
    #[inline]
    pub(super) fn grant(&self, now: Nanos) -> Option<Grant> {
        self.limits.is_granted(now).then(|| Grant {
            gate: self.limits.gate.load(Acquire),
            budget: self.limits.budget.load(Relaxed),
            depth: self.limits.depth.load(Relaxed),
            changes_in: None,
        })
    }

    #[inline]
    pub(super) fn charged(&self) -> Nanos {
        self.usage.charged.load(Relaxed)
    }

    #[inline]
    pub(super) fn charge(&self, time: Nanos) {
        self.usage.charged.fetch_add(time, Relaxed);
    }

    pub(super) fn refund(&self, time: Nanos) {
        let _ = self.usage.charged.fetch_update(Relaxed, Relaxed, |total| Some(total.saturating_sub(time)));
    }

    pub(super) fn is_overdrawn(&self) -> bool {
        self.limits.overdrawn.load(Relaxed) != 0
    }

    /// How many other processes may take turns with this one on the card.
    pub(super) fn company(&self) -> u64 {
        let has_context =
            |process: &&Presence| process.memory.held() > 0 && !core::ptr::eq(*process, self.own);
        let siblings = self.all_usage.presences(self.number).filter(has_context).count();
        u64::from(self.limits.company.load(Relaxed)) + siblings as u64
    }

    /// The tenant's other cards that have a deep queue.
    pub(super) fn busy_peers(&self, now: Nanos) -> impl Iterator<Item = &SliceUsage> {
        let slices = self.all_usage.slices.iter().zip(self.all_limits.granted()).enumerate();
        slices
            .filter(move |(number, _)| *number != self.number && self.all_usage.is_busy(*number, now))
            .map(|(_, (peer, _))| peer)
    }

    pub(super) fn is_coupled(&self, now: Nanos) -> bool {
        self.all_usage.is_coupled(now, LATELY)
    }
}
