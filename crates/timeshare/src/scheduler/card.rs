//! One card's arbiter, wired to its tenants' files.

use super::arbiter::Arbiter;
use super::files::Files;
use super::gate::Gate;
use super::policy::Policy;
use crate::mechanisms::Mechanism;
use crate::tuning::{ACTIVITY_WINDOW, SLOWEST_ROUND};
use alloc::vec::Vec;
use core::sync::atomic::Ordering::Relaxed;
use gpuslice_abi::{Nanos, Rate, Usage, WHOLE_CARD, Window};

pub struct CardScheduler<F> {
    pub arbiter: Arbiter,
    /// One for each contender.
    pub gates: Vec<Gate<F>>,
    pub next_step: Nanos,
    /// The rates that were last written to the tenants' files. It is emptied when the terms change.
    published: Vec<Rate>,
    locks_checked_at: Nanos,
    use_shown_at: Nanos,
}

impl<F: Files> CardScheduler<F> {
    pub fn new(without: Option<Mechanism>, now: Nanos) -> Self {
        let mut arbiter = Arbiter::default();
        arbiter.without = without;
        Self {
            arbiter,
            gates: Vec::new(),
            next_step: Nanos::MAX,
            published: Vec::new(),
            locks_checked_at: 0,
            use_shown_at: now,
        }
    }

    pub fn contender_of(&self, files: &F) -> Option<usize> {
        self.gates.iter().position(|gate| gate.files == *files)
    }

    pub fn change(&mut self, change: impl FnOnce(&mut Arbiter)) {
        change(&mut self.arbiter);
        self.published.clear();
        self.next_step = 0;
    }

    pub fn observe(&mut self, now: Nanos) {
        // Checking the locks costs a system call for each slice, and only one policy needs the answer.
        let check_locks = self.arbiter.rules.policy == Policy::Preemptive
            && now - self.locks_checked_at >= Usage::HEARTBEAT_LIFE;
        if check_locks {
            self.locks_checked_at = now;
        }
        let mut observed = Vec::with_capacity(self.gates.len());
        for gate in &mut self.gates {
            observed.push(gate.observe(now, check_locks));
        }
        self.arbiter.observe(now, &observed);
    }

    pub fn decide(&mut self, now: Nanos) {
        let grants = self.arbiter.decide(now);
        if !self.arbiter.rates().eq(self.published.iter().copied()) {
            self.publish_terms();
        }
        // Closing comes first, so that two turns are never open together.
        let mut order: Vec<usize> = (0..grants.len()).collect();
        order.sort_by_key(|&number| grants[number].is_open);
        for number in order {
            let gate = &self.gates[number];
            let contender = &self.arbiter.contenders[number];
            let limits = gate.limits();
            let may_burst = self.arbiter.buckets[number].spare_allowance() > 0;
            limits.overdrawn.store(self.arbiter.is_overdrawn(number).into(), Relaxed);
            limits.company.store(self.arbiter.company(number, now), Relaxed);
            limits.crowding.store(self.arbiter.crowding(number, now) as u32, Relaxed);
            limits.may_burst.store(may_burst.into(), Relaxed);
            gate.gauge().overrun.store(contender.overrun(now), Relaxed);
            gate.set(grants[number], contender.terms.high_priority);
        }
        let look_again = now + ACTIVITY_WINDOW / 2;
        let planned = self.arbiter.next_step(now).map_or(look_again, |at| at.min(look_again));
        self.next_step = if self.gates.is_empty() { Nanos::MAX } else { planned };
        let span = now - self.use_shown_at;
        if span >= ACTIVITY_WINDOW {
            for gate in &mut self.gates {
                gate.show_use(span);
            }
            self.use_shown_at = now;
        }
    }

    /// Tells each slice whether it is paced, and gives it a fallback window that overlaps no other.
    fn publish_terms(&mut self) {
        self.published = self.arbiter.rates().collect();
        let whole = self.published.iter().sum::<u64>().max(WHOLE_CARD);
        let mut offset = 0;
        for (gate, &rate) in self.gates.iter().zip(&self.published) {
            let length = SLOWEST_ROUND * rate / whole;
            gate.limits().set_window(Window { period: SLOWEST_ROUND, offset, length });
            offset += length;
            gate.gauge().rate.store(rate, Relaxed);
            gate.files.limits().set_paced(gate.slice, self.arbiter.limits_anyone());
        }
    }
}
