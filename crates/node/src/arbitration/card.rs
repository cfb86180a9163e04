//! One card's arbiter, wired to its tenants' files.

use super::Seat;
use crate::folder::{Folder, Snapshot};
use crate::os::{now, wake_all};
use gpuslice_abi::{MILLIS, Nanos, SliceLimits, Usage, Window};
use gpuslice_timeshare::{Arbiter, Lead, Observed, Policy, Rate, Rules, Terms, WHOLE_CARD};
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::{cell::Cell, rc::Rc, sync::Arc};

/// Without a daemon, no slice waits longer than this for its window.
const FALLBACK_PERIOD: Nanos = 400 * MILLIS;
/// Busy time may be reported this late. Anything more than that allows is garbage.
const LATEST_REPORT: Nanos = 1000 * MILLIS;
const COUPLING_MEMORY: Nanos = 5000 * MILLIS;
const METER_PERIOD: Nanos = 1000 * MILLIS;

struct Gate {
    folder: Arc<Folder>,
    slice: usize,
    high_priority: bool,
    /// Set by the tenant's first slice, and read by its others.
    lead: Rc<Cell<Lead>>,
    seen: Observed,
    busy_total: Option<Nanos>,
    metered: Nanos,
    seen_at: Nanos,
}

impl Gate {
    fn limits(&self) -> &SliceLimits {
        &self.folder.limits.slices[self.slice]
    }

    fn lead_to_follow(&self) -> Lead {
        if self.slice == 0 { Lead::None } else { self.lead.get() }
    }

    /// Counts the time since the last look as what was seen then. Busy time is what the tenant reports.
    fn count_time(&mut self, now: Nanos) {
        let (gauge, span) =
            (&self.folder.gauges[self.slice], now.saturating_sub(std::mem::replace(&mut self.seen_at, now)));
        if self.folder.limits.is_paced(self.slice) && !self.seen.busy {
            if self.seen.waiting { &gauge.throttled } else { &gauge.idle }.fetch_add(span, Relaxed);
        }
    }

    fn observe(
        &mut self,
        snapshot: &mut Snapshot,
        now: Nanos,
        elapsed: Nanos,
        check_locks: bool,
    ) -> Observed {
        self.count_time(now);
        let (usage, lead) = (self.folder.usage(snapshot), self.lead_to_follow());
        if usage.taken_slots().next().is_none() {
            self.seen = Observed { lead, ..Observed::default() };
            return self.seen;
        }
        let total = usage.slices[self.slice].busy_total.load(Relaxed);
        let spent = total
            .saturating_sub(self.busy_total.replace(total).unwrap_or(total))
            .min(elapsed + LATEST_REPORT);
        self.metered += spent;
        self.folder.gauges[self.slice].busy.fetch_add(spent, Relaxed);
        let (busy, waiting) = (usage.is_busy(self.slice, now), usage.is_waiting(self.slice, now));
        let attached =
            busy || waiting || if check_locks { self.folder.has_gpu_processes() } else { self.seen.attached };
        let coupled_at = usage.stalls.coupled_at.load(Relaxed);
        let coupled = coupled_at != 0 && coupled_at.abs_diff(now) < COUPLING_MEMORY;
        self.seen = Observed { attached, busy, waiting, spent, lead, coupled };
        self.seen
    }

    fn set(&self, open: bool) {
        let gate = &self.limits().gate;
        let is_on_call = open && self.high_priority && !self.seen.busy;
        let value = if is_on_call { SliceLimits::ON_CALL } else { open.into() };
        if gate.load(Relaxed) != value {
            gate.store(value, Release);
            if open {
                wake_all(gate);
            }
        }
    }
}

pub struct CardGates {
    arbiter: Arbiter,
    gates: Vec<Gate>,
    /// Empty when the terms have changed since they were written out.
    published: Vec<Rate>,
    pub next_step: Nanos,
    stepped_at: Nanos,
    locks_checked_at: Nanos,
    metered_since: Nanos,
}

impl CardGates {
    pub fn new(rules: Rules) -> Self {
        Self {
            arbiter: Arbiter::new(rules),
            gates: Vec::new(),
            published: Vec::new(),
            next_step: Nanos::MAX,
            stepped_at: now(),
            locks_checked_at: 0,
            metered_since: now(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.gates.is_empty()
    }

    pub fn is_due(&self, now: Nanos) -> bool {
        self.next_step <= now || self.gates.iter().any(|gate| gate.seen.lead != gate.lead_to_follow())
    }

    fn seat_of(&self, folder: &Arc<Folder>) -> Option<usize> {
        self.gates.iter().position(|gate| Arc::ptr_eq(&gate.folder, folder))
    }

    fn change(&mut self, change: impl FnOnce(&mut Arbiter)) {
        change(&mut self.arbiter);
        self.published.clear();
        self.next_step = 0;
    }

    pub fn join(&mut self, folder: Arc<Folder>, seat: &Seat, lead: Rc<Cell<Lead>>) {
        let (seen, high_priority) = (Observed::default(), seat.terms.high_priority);
        self.gates.push(Gate {
            folder,
            slice: seat.slice,
            high_priority,
            lead,
            seen,
            busy_total: None,
            metered: 0,
            seen_at: now(),
        });
        self.change(|arbiter| arbiter.join(seat.terms));
    }

    pub fn leave(&mut self, folder: &Arc<Folder>) {
        if let Some(seat) = self.seat_of(folder) {
            self.gates.remove(seat);
            self.change(|arbiter| arbiter.leave(seat));
        }
    }

    pub fn set_terms(&mut self, folder: &Arc<Folder>, terms: Terms) {
        if let Some(seat) = self.seat_of(folder) {
            self.change(|arbiter| arbiter.set_terms(seat, terms));
        }
    }

    pub fn set_rules(&mut self, rules: Rules) {
        self.change(|arbiter| arbiter.set_rules(rules));
    }

    /// Tells each slice whether it is paced, and gives it a fallback window that overlaps no other.
    fn publish_terms(&mut self) {
        self.published = self.arbiter.rates().collect();
        let whole = self.published.iter().sum::<u64>().max(WHOLE_CARD);
        let mut offset = 0;
        for (gate, &rate) in self.gates.iter().zip(&self.published) {
            let length = FALLBACK_PERIOD * rate / whole;
            gate.limits().set_window(Window { period: FALLBACK_PERIOD, offset, length });
            offset += length;
            gate.folder.gauges[gate.slice].rate.store(rate, Relaxed);
            let (paced, bit) = (&gate.folder.limits.paced, 1 << gate.slice);
            _ = if self.arbiter.limits_anyone() {
                paced.fetch_or(bit, Release)
            } else {
                paced.fetch_and(!bit, Release)
            };
        }
    }

    pub fn step(&mut self, snapshot: &mut Snapshot) {
        let now = now();
        let elapsed = now - std::mem::replace(&mut self.stepped_at, now);
        // It costs a system call for each slice, and only one policy asks.
        let check_locks =
            self.arbiter.rules().policy == Policy::Preemptive && now - self.locks_checked_at >= Usage::LEASE;
        if check_locks {
            self.locks_checked_at = now;
        }
        let observed: Vec<Observed> =
            self.gates.iter_mut().map(|gate| gate.observe(snapshot, now, elapsed, check_locks)).collect();
        let decision = self.arbiter.step(now, &observed);
        // Closing comes first, so that two turns are never open together.
        for open in [false, true] {
            let gates = self.gates.iter().enumerate().filter(|(seat, _)| decision.is_open(*seat) == open);
            gates.for_each(|(_, gate)| gate.set(open));
        }
        if !self.arbiter.rates().eq(self.published.iter().copied()) {
            self.publish_terms();
        }
        for (seat, gate) in self.gates.iter().enumerate() {
            gate.limits().overdrawn.store(self.arbiter.is_overdrawn(seat).into(), Relaxed);
            gate.folder.gauges[gate.slice].overrun.store(self.arbiter.overrun(seat, now), Relaxed);
            if gate.slice == 0 {
                gate.lead.set(self.arbiter.lead(seat));
            }
        }
        // Lapsed leases and lost rings are caught by a later look, which an idle card needs less often.
        let is_idle = observed.iter().all(|seat| !seat.busy && !seat.waiting);
        let look_again = now + if is_idle { METER_PERIOD / 2 } else { Usage::LEASE };
        let planned = decision.next_step.map_or(look_again, |at| at.min(look_again));
        self.next_step = if self.is_empty() { Nanos::MAX } else { planned };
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
