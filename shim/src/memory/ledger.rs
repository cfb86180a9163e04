//! Room under the quota, and refusals.

use crate::cuda::{CUresult, OUT_OF_MEMORY, Outcome};
use crate::folder::Sweep;
use crate::tenant::{self, Slice, Tenant};
use crate::{nvml, sys};
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::{Claim, MICROS, MILLIS, Nanos, Shortfall};

/// How long a refusal waits for what may still clear the way: another claim, the memory of a process
/// that has ended, or the next audit.
const PATIENCE: Nanos = 1000 * MILLIS;

pub fn mib(bytes: u64) -> u64 {
    bytes.div_ceil(1 << 20)
}

impl Slice {
    pub fn quota(&self) -> u64 {
        self.limits.quota.load(Relaxed)
    }

    pub fn used(&self) -> u64 {
        self.folder.used(self.number)
    }

    #[inline]
    pub fn claim_now(&self, bytes: u64) -> Result<Claim<'static>, Shortfall> {
        let quota = self.quota();
        let room = quota.saturating_sub(self.folder.correction(self.number));
        let claim = self.own.memory.claim(self.folder.usage.holdings(self.number), bytes, room)?;
        // A resize lowers the quota and then reads the claims, so one of the two sides sees the other.
        if self.quota() < quota {
            return Err(Shortfall::Contended);
        }
        if !self.await_room() {
            return Err(Shortfall::Full);
        }
        self.folder.usage.note_peak(self.number, bytes);
        Ok(claim)
    }

    /// For an amount that is read from the driver after it has changed.
    pub fn follow(&self, before: u64, after: u64) {
        if after > before {
            self.usage.found.fetch_add(after - before, Relaxed);
        }
        self.own.memory.adjust(before, after);
        self.folder.usage.note_peak(self.number, 0);
    }
}

impl Tenant {
    /// Brings the ledger up to date with memory that went back unseen.
    pub(super) fn tidy(&self) -> Sweep {
        self.refresh_pools();
        self.refund_closed_descriptors();
        let handles_are_bound = self.memory.handles_are_bound.load(Relaxed);
        for slice in
            self.slices.iter().filter(|slice| handles_are_bound || slice.memory.measured.lock().is_doubtful)
        {
            self.measure(slice, None);
        }
        self.folder.sweep()
    }

    /// Repeats `attempt` for as long as room may still come for `bytes` more.
    #[cold]
    pub fn persist<T>(
        &self,
        slice: &Slice,
        bytes: u64,
        patience: Nanos,
        attempt: impl Fn() -> Result<T, Shortfall>,
    ) -> Option<T> {
        let deadline = sys::now() + patience;
        loop {
            let sweep = self.tidy();
            let shortfall = match attempt() {
                Ok(granted) => return Some(granted),
                Err(Shortfall::Full) if self.trim_pools(slice) => continue,
                Err(shortfall) => shortfall,
            };
            let only_by_audit = self.folder.correction(slice.number) > 0
                && self.folder.usage.held(slice.number).saturating_add(bytes) <= slice.quota();
            let may_clear =
                shortfall == Shortfall::Contended || only_by_audit || sweep == Sweep::MemoryLingers;
            if !may_clear || bytes > slice.quota() || sys::now() > deadline {
                return None;
            }
            // Uneven pauses, so that two claimants do not keep withdrawing together.
            sys::sleep(sys::now() % (1000 * MICROS));
        }
    }

    #[inline]
    pub fn try_claim(&self, slice: &Slice, bytes: u64) -> Option<Claim<'static>> {
        slice
            .claim_now(bytes)
            .ok()
            .or_else(|| self.persist(slice, bytes, PATIENCE, || slice.claim_now(bytes)))
    }

    #[inline]
    pub(super) fn claim(&self, slice: &Slice, bytes: u64) -> Outcome<Claim<'static>> {
        self.try_claim(slice, bytes).ok_or_else(|| self.refuse(slice, bytes))
    }

    /// Whether the tenant is within its quota, after a charge that could not be claimed beforehand.
    pub fn fits(&self, slice: &Slice) -> bool {
        let within = || (slice.used() <= slice.quota()).then_some(()).ok_or(Shortfall::Full);
        (within().is_ok() || self.persist(slice, 0, PATIENCE, within).is_some()) && slice.await_room()
    }

    /// For a call whose cost cannot be known or undone: it is made only from within the quota.
    pub(super) fn require_fit(&self, slice: &Slice) -> Outcome {
        if self.fits(slice) { Ok(()) } else { Err(self.refuse(slice, 1)) }
    }

    pub(super) fn has_refused(&self) -> bool {
        self.memory.refused.load(Relaxed)
    }

    pub fn first_refusal(&self) -> bool {
        !self.memory.refused.swap(true, Relaxed)
    }

    #[cold]
    pub(super) fn refuse(&self, slice: &Slice, asked: u64) -> CUresult {
        slice.usage.report_refusal(asked);
        if self.first_refusal() {
            let [asked, used, quota] = [asked, slice.used(), slice.quota()].map(mib);
            sys::warn(format_args!(
                "out of memory: {asked} MiB asked for, with {used} MiB of the slice's {quota} MiB in use"
            ));
        }
        OUT_OF_MEMORY
    }
}

/// For when the driver itself is out of memory, although the quota has room.
#[cold]
pub fn explain_refusal() {
    let Some(tenant) = tenant::joined().filter(|tenant| !tenant.has_refused()) else { return };
    let squeezed = |slice: &Slice| {
        let (free, left) =
            (nvml::free_memory(slice.limits.uuid())?, slice.quota().saturating_sub(slice.used()));
        (free < left).then_some([free >> 20, left >> 20])
    };
    let Some([free, left]) = tenant.slices.iter().find_map(squeezed).filter(|_| tenant.first_refusal())
    else {
        return;
    };
    // The daemon may need its next look to know who it is.
    let deadline = sys::now() + PATIENCE;
    while tenant.folder.outsiders().is_none() && sys::now() < deadline {
        sys::sleep(20 * MILLIS);
    }
    let cause = tenant.folder.outsiders().unwrap_or_else(|| "see `gpuslice status`".into());
    sys::warn(format_args!(
        "out of memory: the slice has {left} MiB left, but the card only {free} MiB; {cause}"
    ));
}
