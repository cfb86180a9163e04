//! One card: its slices, their credit, and what each may do.

use super::contender::{Contender, Observed, Rank, Standing};
use super::credit::{self, TokenBucket};
use super::crowding::{self, Outsiders};
use super::holder::{Booked, Turn};
use super::policy::{Policy, Rules, Spare, Terms};
use crate::mechanisms::Mechanism;
use crate::tuning::{DEPTH, LIGHT_DEPTH, LONGEST_TURN, POLL_PERIOD, SHORT_DEPTH, SWITCHING_LOSS, TICK, TURN};
use alloc::vec::Vec;
use gpuslice_abi::{Nanos, Rate, WHOLE_CARD, part_of};

/// Contenders are numbered in the order of joining, without gaps.
#[derive(Debug, Default)]
pub struct Arbiter {
    pub(super) rules: Rules,
    pub(super) contenders: Vec<Contender>,
    pub(super) buckets: Vec<TokenBucket>,
    pub(super) turn: Option<Turn>,
    pub(super) booked: Option<Booked>,
    pub outsiders: Outsiders,
    pub without: Option<Mechanism>,
    /// At the last step, no slice with credit wanted the card.
    pub(super) has_spare_time: bool,
    observed_at: Option<Nanos>,
}

/// The limits under which a slice may launch until the next step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct GateOrder {
    pub is_open: bool,
    /// How much more the slice may be charged. It is None while the slice yields to a high one.
    pub allowance: Option<i64>,
    pub depth: Nanos,
    /// Its waiting threads can now go on.
    pub wakes: bool,
}

impl Arbiter {
    pub(super) fn has(&self, mechanism: Mechanism) -> bool {
        self.without != Some(mechanism)
    }

    pub fn set_rules(&mut self, rules: Rules) {
        self.rules = rules;
        self.entitle();
    }

    pub fn join(&mut self, terms: Terms) {
        self.contenders.push(Contender::new(terms));
        self.buckets.push(TokenBucket::default());
        self.entitle();
    }

    /// Debt stays, so that resizing is no way out of it.
    pub fn set_terms(&mut self, contender: usize, terms: Terms) {
        self.contenders[contender].terms = terms;
        self.entitle();
    }

    /// Later contenders move down by one.
    pub fn leave(&mut self, left: usize) {
        self.contenders.remove(left);
        self.buckets.remove(left);
        let moved = |contender: usize| (contender != left).then(|| contender - usize::from(contender > left));
        self.booked = self.booked.and_then(|old| Some(Booked { contender: moved(old.contender)?, ..old }));
        self.turn = self.turn.and_then(|old| Some(Turn { contender: moved(old.contender)?, ..old }));
        self.entitle();
    }

    fn entitle(&mut self) {
        let slices: Vec<_> =
            self.contenders.iter().map(|contender| (contender.terms, contender.seen.attached)).collect();
        let entitlements = self.rules.entitlements(&slices);
        for ((bucket, (terms, _)), entitlement) in self.buckets.iter_mut().zip(slices).zip(entitlements) {
            bucket.high_priority = terms.high_priority;
            bucket.set_entitlement(entitlement);
        }
    }

    /// Returns the rate that each contender gets when all are busy.
    pub fn rates(&self) -> impl Iterator<Item = Rate> {
        self.buckets.iter().map(|bucket| bucket.entitlement.rate)
    }

    /// Returns whether the contender has more debt than any turn leaves.
    pub fn is_overdrawn(&self, contender: usize) -> bool {
        self.buckets[contender].credit < -2 * LONGEST_TURN as i64
    }

    fn others(&self, of: usize) -> impl Iterator<Item = &Contender> {
        self.contenders[..of].iter().chain(&self.contenders[of + 1..])
    }

    /// Counts the other slices and outsiders that have used the card lately.
    pub fn company(&self, of: usize, now: Nanos) -> u32 {
        self.outsiders
            .count
            .saturating_add(self.others(of).filter(|other| other.is_active(now)).count() as u32)
    }

    pub fn crowding(&self, of: usize, now: Nanos) -> Rate {
        let duty = if self.has(Mechanism::BusyOutsiders) { self.outsiders.duty() } else { 0 };
        let others = self.others(of).map(|other| (other.has_work(now), other.visits));
        if self.has(Mechanism::Crowding) { crowding::crowding(others, duty) } else { 0 }
    }

    /// Returns false where no slice can ever be contended. One that has only borrowed the whole card stays
    /// paced, or a newcomer would wait for all that it has queued.
    pub fn limits_anyone(&self) -> bool {
        let has_booked_all =
            matches!(self.contenders[..], [Contender { terms: Terms { percent: Some(100), .. }, .. }]);
        self.rules.policy != Policy::Native
            && !(has_booked_all && self.rates().all(|rate| rate == WHOLE_CARD))
    }

    /// `observed` has one entry per contender. `decide` must follow.
    pub fn observe(&mut self, now: Nanos, observed: &[Observed]) {
        let elapsed = self.observed_at.map_or(0, |before| now.saturating_sub(before));
        self.observed_at = Some(now);
        let held = if self.contenders.iter().any(|contender| contender.seen.busy) { elapsed } else { 0 };
        let is_short = |bucket: &TokenBucket| bucket.wants_card && bucket.credit >= bucket.reserve();
        let charges_switches = self.buckets.iter().any(is_short) && self.has(Mechanism::SwitchFees);
        let mut light_work = 0;
        let mut attachment_changed = false;
        for ((contender, bucket), seen) in self.contenders.iter_mut().zip(&mut self.buckets).zip(observed) {
            let is_light = !contender.seen.busy && !seen.busy;
            let work = if is_light { seen.spent.max(0) as Nanos } else { 0 };
            contender.visits.observe(work, seen.arrivals * u64::from(is_light), held > 0, elapsed);
            light_work += work;
            // Switches cost time that nobody is charged for. Once a slice goes short, those that cause them pay.
            let switching =
                if contender.seen.is_split { SWITCHING_LOSS } else { contender.visits.switching() };
            let pays = charges_switches && (!seen.busy || contender.seen.is_split);
            let fee = if pays { part_of(held, switching) as i64 } else { 0 };
            bucket.settle(elapsed, seen.spent + fee);
            attachment_changed |= contender.seen.attached != seen.attached;
            contender.observe(*seen, bucket, now);
        }
        self.outsiders.observe(held + light_work, elapsed);
        if self.has(Mechanism::Forgiveness) {
            credit::forgive(&mut self.buckets);
        }
        if attachment_changed {
            self.entitle();
        }
        self.has_spare_time = !self.is_wanted(now) && self.has(Mechanism::Savings);
        if self.has_spare_time {
            let wait = self.longest_queue(now);
            credit::share_spare_time(&mut self.buckets, wait);
        }
        if !self.limits_anyone() {
            for bucket in &mut self.buckets {
                bucket.credit = 0;
            }
        }
    }

    /// Returns whether a slice with credit is waiting for the card, or using it.
    fn is_wanted(&self, now: Nanos) -> bool {
        (0..self.contenders.len()).any(|number| {
            let can_go = self.contenders[number].standing != Standing::HeldBack;
            can_go && self.buckets[number].wants_card && self.is_solvent(number, now)
        })
    }

    pub fn decide(&mut self, now: Nanos) -> Vec<GateOrder> {
        let started = self.move_turn(now);
        let mut orders = Vec::with_capacity(self.contenders.len());
        for number in 0..self.contenders.len() {
            orders.push(self.grant(number, started, now));
        }
        orders
    }

    fn grant(&mut self, number: usize, started: Option<usize>, now: Nanos) -> GateOrder {
        let is_beside_high =
            self.others(number).any(|other| other.terms.high_priority && other.is_active(now));
        let holds = self.holds(number);
        let holders_rank = self.turn.map(|turn| turn.rank);
        let contender = &mut self.contenders[number];
        let bucket = &self.buckets[number];
        let is_high = contender.terms.high_priority;
        let yields = !is_high && holders_rank >= Some(Rank::High);
        // A high slice at rest finds its gate open, which spares its request a round trip.
        let is_on_call = is_high
            && bucket.credit >= 0
            && !bucket.wants_card
            && holders_rank != Some(Rank::HighAndRested)
            && self.without != Some(Mechanism::OnCall);
        let needs_no_turn = is_on_call || (self.without == Some(Mechanism::Turns) && bucket.credit >= 0);
        if !holds {
            let slack = if needs_no_turn { bucket.turn_length() } else { LIGHT_DEPTH };
            let spare = if self.has_spare_time { bucket.spare_allowance() } else { 0 };
            contender.allowance = bucket.credit + slack as i64 + spare;
            contender.depth = if bucket.entitlement.spare == Spare::Borrowed { TURN } else { DEPTH };
        }
        if is_beside_high {
            contender.depth = SHORT_DEPTH;
        }
        let is_freed = (contender.yields && !yields) || needs_no_turn;
        contender.set_gate(holds || needs_no_turn, now);
        contender.yields = yields;
        GateOrder {
            is_open: contender.is_open,
            allowance: (!yields).then_some(contender.allowance),
            depth: contender.depth,
            wakes: started == Some(number) || (is_freed && contender.seen.asked_at.is_some()),
        }
    }

    /// Returns when to step again if no slice rings before then.
    pub fn next_step(&self, now: Nanos) -> Option<Nanos> {
        let is_active = self.contenders.iter().any(|contender| contender.is_active(now));
        let solvency = self
            .buckets
            .iter()
            .filter_map(TokenBucket::solvent_in)
            .min()
            .map(|wait| now.saturating_add(wait));
        let deadlines = [is_active.then_some(now + TICK), solvency, self.turn_deadline(now)];
        deadlines.into_iter().flatten().min().map(|at| at.max(now + POLL_PERIOD / 10))
    }
}
