//! One card: its slices, their credit, and what each may do.

use super::contender::{Contender, Observed, Rank};
use super::credit::{self, TokenBucket};
use super::gang::Booked;
use super::losses::Losses;
use super::truce::Truce;
use super::turns::Turn;
use super::{Policy, Rules, Terms};
use crate::tuning::{DEPTH, LIGHT_DEPTH, OVERDRAFT, SHORT_DEPTH, TICK};
use crate::{Rate, WHOLE_CARD};
use alloc::vec::Vec;
use gpuslice_abi::{MICROS, Nanos};

const SHORTEST_SLEEP: Nanos = 100 * MICROS;

/// Contenders are numbered in the order of joining, without gaps.
#[derive(Debug, Default)]
pub struct Arbiter {
    rules: Rules,
    pub(super) contenders: Vec<Contender>,
    pub(super) buckets: Vec<TokenBucket>,
    pub(super) turn: Option<Turn>,
    pub(super) booked: Option<Booked>,
    /// Processes on the card that no slice holds.
    pub outsiders: u32,
    /// How far beyond `SHORTEST_LEAD` turns open early.
    pub(super) extra_lead: Nanos,
    losses: Losses,
    truce: Truce,
    observed_at: Option<Nanos>,
}

/// What a slice may do until the next step.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grant {
    pub is_open: bool,
    /// None while it yields.
    pub allowance: Option<i64>,
    pub depth: Nanos,
    /// Its waiting threads can now go on.
    pub wakes: bool,
}

impl Arbiter {
    pub fn rules(&self) -> Rules {
        self.rules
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
        self.booked =
            self.booked.and_then(|booked| Some(Booked { contender: moved(booked.contender)?, ..booked }));
        self.turn = self.turn.and_then(|mut turn| {
            turn.contender = moved(turn.contender)?;
            Some(turn)
        });
        self.entitle();
    }

    fn entitle(&mut self) {
        self.truce = Truce::default();
        let slices: Vec<_> =
            self.contenders.iter().map(|contender| (contender.terms, contender.seen.attached)).collect();
        let entitlements = self.rules.entitlements(&slices);
        for ((bucket, (terms, _)), entitlement) in self.buckets.iter_mut().zip(slices).zip(entitlements) {
            let has_shrunk = entitlement.rate < bucket.entitlement.rate;
            (bucket.entitlement, bucket.high_priority) = (entitlement, terms.high_priority);
            // Credit from a larger share would let the slice pass its new one.
            if has_shrunk {
                bucket.credit = bucket.credit.min(bucket.savings());
            }
        }
    }

    /// What each contender gets when all are busy.
    pub fn rates(&self) -> impl Iterator<Item = Rate> {
        self.buckets.iter().map(|bucket| bucket.entitlement.rate)
    }

    pub fn is_overdrawn(&self, contender: usize) -> bool {
        self.buckets[contender].credit < -(OVERDRAFT as i64)
    }

    /// How many others have used the card lately. One that is idle may start at any moment.
    pub fn company(&self, of: usize, now: Nanos) -> u32 {
        let others = self
            .contenders
            .iter()
            .enumerate()
            .filter(|(number, contender)| *number != of && contender.is_active(now));
        self.outsiders.saturating_add(others.count() as u32).max((self.contenders.len() > 1).into())
    }

    /// False where no slice can ever be contended. One that has only borrowed the whole card stays
    /// paced, or a newcomer would wait for all that it has queued.
    pub fn limits_anyone(&self) -> bool {
        let has_booked_all =
            matches!(self.contenders[..], [Contender { terms: Terms { percent: Some(100), .. }, .. }]);
        self.rules.policy != Policy::Native
            && !(has_booked_all && self.rates().all(|rate| rate == WHOLE_CARD))
    }

    /// `observed` has one entry per contender. `decide` must follow.
    pub fn observe(&mut self, now: Nanos, observed: &[Observed]) {
        let elapsed = self.observed_at.replace(now).map_or(0, |before| now.saturating_sub(before));
        let fees = self.losses.share_out(
            &self.contenders,
            &self.buckets,
            observed,
            self.outsiders,
            now - elapsed..now,
        );
        self.truce.observe(&self.contenders, &self.buckets, observed, now - elapsed..now);
        credit::settle(
            &mut self.buckets,
            elapsed,
            observed.iter().zip(fees).map(|(seen, fee)| seen.spent + fee),
        );
        let mut attachment_changed = false;
        for ((contender, bucket), seen) in self.contenders.iter_mut().zip(&mut self.buckets).zip(observed) {
            attachment_changed |= contender.seen.attached != seen.attached;
            contender.observe(*seen, bucket, now);
        }
        if attachment_changed {
            self.entitle();
        }
        if !self.limits_anyone() {
            self.buckets.iter_mut().for_each(|bucket| bucket.credit = 0);
        }
    }

    pub fn decide(&mut self, now: Nanos) -> Vec<Grant> {
        let is_high_and_active =
            |contender: &Contender| contender.terms.high_priority && contender.is_active(now);
        let high_contenders =
            self.contenders.iter().filter(|contender| is_high_and_active(contender)).count();
        let is_truce = self.truce.holds(now);
        self.turn.take_if(|_| is_truce);
        let started = if is_truce { None } else { self.move_turn(now) };
        let (holder, rank) = self.turn.map(|turn| (turn.contender, turn.rank)).unzip();
        let grant = |(number, (contender, bucket)): (usize, (&mut Contender, &TokenBucket))| {
            let (is_high, holds) = (contender.terms.high_priority, holder == Some(number));
            let yields = !is_high && rank >= Some(Rank::High);
            // A high slice at rest finds its gate open, which spares its request a round trip.
            let is_on_call =
                is_high && bucket.credit >= 0 && !bucket.wants_card && rank != Some(Rank::HighAndRested);
            let needs_no_turn = is_on_call || (is_truce && bucket.credit >= 0);
            if !holds {
                contender.depth = DEPTH;
                let slack = if needs_no_turn { bucket.turn_length() } else { LIGHT_DEPTH };
                contender.allowance = bucket.credit.saturating_add(slack as i64);
            }
            if high_contenders > usize::from(is_high_and_active(contender)) {
                contender.depth = SHORT_DEPTH;
            }
            let is_freed = (contender.yields && !yields) || (is_truce && needs_no_turn);
            let wakes = started == Some(number) || (is_freed && contender.seen.asked_at.is_some());
            contender.set_gate(holds || needs_no_turn, now);
            contender.yields = yields;
            Grant {
                is_open: contender.is_open,
                allowance: (!yields).then_some(contender.allowance),
                depth: contender.depth,
                wakes,
            }
        };
        self.contenders.iter_mut().zip(&self.buckets).enumerate().map(grant).collect()
    }

    /// When to step again if no slice rings before then.
    pub fn next_step(&self, now: Nanos) -> Option<Nanos> {
        let is_active = self.contenders.iter().any(|contender| contender.is_active(now));
        let solvency = credit::next_solvency(&self.buckets).map(|wait| now.saturating_add(wait));
        let deadlines = [is_active.then_some(now + TICK), solvency, self.turn_deadline(now)];
        deadlines.into_iter().flatten().min().map(|at| at.max(now + SHORTEST_SLEEP))
    }
}
