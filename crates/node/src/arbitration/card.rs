//! One card's arbiter, wired to its tenants' files.

use super::Seat;
use crate::folder::{Folder, Snapshot};
use crate::os::{now, wake_all};
use gpuslice_abi::{MILLIS, Nanos, SliceLimits, Usage, Window};
use gpuslice_arbiter::{Arbiter, Observed, Policy, WHOLE_CARD};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};

/// Without a daemon, no slice waits longer than this for its window.
const FALLBACK_PERIOD: Nanos = 400 * MILLIS;
/// Busy time may be reported this late. Anything more than that allows is garbage.
const LATEST_REPORT: Nanos = 1000 * MILLIS;
const METER_PERIOD: Nanos = 1000 * MILLIS;

struct Gate {
    folder: Arc<Folder>,
    slice: usize,
    busy_total: Option<Nanos>,
    metered: Nanos,
}

impl Gate {
    fn limits(&self) -> &SliceLimits {
        &self.folder.limits.slices[self.slice]
    }

    fn observe(&mut self, snapshot: &mut Snapshot, now: Nanos, elapsed: Nanos) -> Observed {
        let usage = self.folder.usage(snapshot);
        if usage.taken_slots().next().is_none() {
            return Observed::default();
        }
        let total = usage.slices[self.slice].busy_total.load(Relaxed);
        let spent = total
            .saturating_sub(self.busy_total.replace(total).unwrap_or(total))
            .min(elapsed + LATEST_REPORT);
        self.metered += spent;
        Observed { busy: usage.is_busy(self.slice, now), waiting: usage.is_waiting(self.slice, now), spent }
    }

    fn set(&self, open: bool) {
        let gate = &self.limits().gate;
        if gate.load(Relaxed) != u32::from(open) {
            gate.store(open.into(), Release);
            if open {
                wake_all(gate);
            }
        }
    }
}

pub struct CardGates {
    arbiter: Arbiter,
    gates: Vec<Gate>,
    pub next_step: Nanos,
    stepped_at: Nanos,
    metered_since: Nanos,
}

impl CardGates {
    pub fn new(policy: Policy) -> Self {
        Self {
            arbiter: Arbiter::new(policy),
            gates: Vec::new(),
            next_step: 0,
            stepped_at: now(),
            metered_since: now(),
        }
    }

    pub fn join(&mut self, folder: Arc<Folder>, seat: &Seat) {
        self.arbiter.join(seat.terms);
        self.gates.push(Gate { folder, slice: seat.slice, busy_total: None, metered: 0 });
        self.publish_terms();
    }

    /// Returns whether any tenant is left.
    pub fn leave(&mut self, folder: &Arc<Folder>) -> bool {
        if let Some(seat) = self.gates.iter().position(|gate| Arc::ptr_eq(&gate.folder, folder)) {
            self.arbiter.leave(seat);
            self.gates.remove(seat);
            self.publish_terms();
        }
        !self.gates.is_empty()
    }

    /// Tells each slice whether it is paced, and gives it a fallback window that overlaps no other.
    fn publish_terms(&mut self) {
        let whole = self.arbiter.rates().sum::<u64>().max(WHOLE_CARD);
        let mut offset = 0;
        for (gate, rate) in self.gates.iter().zip(self.arbiter.rates()) {
            let length = FALLBACK_PERIOD * rate / whole;
            gate.limits().set_window(Window { period: FALLBACK_PERIOD, offset, length });
            offset += length;
            let (paced, bit) = (&gate.folder.limits.paced, 1 << gate.slice);
            _ = if self.arbiter.limits_anyone() {
                paced.fetch_or(bit, Release)
            } else {
                paced.fetch_and(!bit, Release)
            };
        }
        self.next_step = 0;
    }

    pub fn step(&mut self, snapshot: &mut Snapshot) {
        let now = now();
        let elapsed = now - std::mem::replace(&mut self.stepped_at, now);
        let observed: Vec<Observed> =
            self.gates.iter_mut().map(|gate| gate.observe(snapshot, now, elapsed)).collect();
        let decision = self.arbiter.step(now, &observed);
        // Closing comes first, so that two turns are never open together.
        for open in [false, true] {
            let gates = self.gates.iter().enumerate().filter(|(seat, _)| decision.is_open(*seat) == open);
            gates.for_each(|(_, gate)| gate.set(open));
        }
        for (seat, gate) in self.gates.iter().enumerate() {
            gate.limits().overdrawn.store(self.arbiter.is_overdrawn(seat).into(), Relaxed);
        }
        // Lapsed leases and lost rings are caught by a later look, which an idle card needs less often.
        let is_idle = observed.iter().all(|seat| !seat.busy && !seat.waiting);
        let look_again = now + if is_idle { METER_PERIOD / 2 } else { Usage::LEASE };
        self.next_step = decision.next_step.map_or(look_again, |at| at.min(look_again));
        self.meter(now);
    }

    fn meter(&mut self, now: Nanos) {
        let span = now - self.metered_since;
        if span >= METER_PERIOD {
            for gate in &mut self.gates {
                let thousandths = (std::mem::take(&mut gate.metered) * 1000 / span).min(1000);
                gate.limits().recent_use.store(thousandths as u32, Relaxed);
            }
            self.metered_since = now;
        }
    }
}
