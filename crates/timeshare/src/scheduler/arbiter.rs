//! One card: its slices, their credit, and what each may do.

use super::credit::{self, Purse};
use super::gang::Booked;
use super::losses::Losses;
use super::seat::{Observed, Rank, Seat};
use super::truce::Truce;
use super::turns::Turn;
use super::{Policy, Rules, Terms};
use crate::tuning::{DEPTH, LIGHT_DEPTH, OVERDRAFT, SHORT_DEPTH, TICK};
use crate::{Rate, WHOLE_CARD};
use alloc::vec::Vec;
use gpuslice_abi::{MICROS, Nanos};

const SHORTEST_SLEEP: Nanos = 100 * MICROS;

/// Seats are numbered in the order of joining, without gaps.
#[derive(Debug, Default)]
pub struct Arbiter {
    rules: Rules,
    pub(super) seats: Vec<Seat>,
    pub(super) purses: Vec<Purse>,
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
        self.seats.push(Seat::new(terms));
        self.purses.push(Purse::default());
        self.entitle();
    }

    /// Debt stays, so that resizing is no way out of it.
    pub fn set_terms(&mut self, seat: usize, terms: Terms) {
        self.seats[seat].terms = terms;
        self.entitle();
    }

    /// Later seats move down by one.
    pub fn leave(&mut self, left: usize) {
        self.seats.remove(left);
        self.purses.remove(left);
        let moved = |seat: usize| (seat != left).then(|| seat - usize::from(seat > left));
        self.booked = self.booked.and_then(|booked| Some(Booked { seat: moved(booked.seat)?, ..booked }));
        self.turn = self.turn.and_then(|mut turn| {
            turn.seat = moved(turn.seat)?;
            Some(turn)
        });
        self.entitle();
    }

    fn entitle(&mut self) {
        self.truce = Truce::default();
        let slices: Vec<_> = self.seats.iter().map(|seat| (seat.terms, seat.seen.attached)).collect();
        let entitlements = self.rules.entitlements(&slices);
        for ((purse, (terms, _)), entitlement) in self.purses.iter_mut().zip(slices).zip(entitlements) {
            let has_shrunk = entitlement.rate < purse.entitlement.rate;
            (purse.entitlement, purse.high_priority) = (entitlement, terms.high_priority);
            // Credit from a larger share would let the slice pass its new one.
            if has_shrunk {
                purse.credit = purse.credit.min(purse.savings());
            }
        }
    }

    /// What each seat gets when all are busy.
    pub fn rates(&self) -> impl Iterator<Item = Rate> {
        self.purses.iter().map(|purse| purse.entitlement.rate)
    }

    pub fn is_overdrawn(&self, seat: usize) -> bool {
        self.purses[seat].credit < -(OVERDRAFT as i64)
    }

    /// How many others have used the card lately. One that is idle may start at any moment.
    pub fn company(&self, of: usize, now: Nanos) -> u32 {
        let others =
            self.seats.iter().enumerate().filter(|(number, seat)| *number != of && seat.is_active(now));
        self.outsiders.saturating_add(others.count() as u32).max((self.seats.len() > 1).into())
    }

    /// False where no slice can ever have a rival. One that has only borrowed the whole card stays
    /// paced, or a newcomer would wait for all that it has queued.
    pub fn limits_anyone(&self) -> bool {
        let has_booked_all = matches!(self.seats[..], [Seat { terms: Terms { percent: Some(100), .. }, .. }]);
        self.rules.policy != Policy::Native
            && !(has_booked_all && self.rates().all(|rate| rate == WHOLE_CARD))
    }

    /// `observed` has one entry per seat. `decide` must follow.
    pub fn observe(&mut self, now: Nanos, observed: &[Observed]) {
        let elapsed = self.observed_at.replace(now).map_or(0, |before| now.saturating_sub(before));
        let fees =
            self.losses.share_out(&self.seats, &self.purses, observed, self.outsiders, now - elapsed..now);
        self.truce.observe(&self.seats, &self.purses, observed, now - elapsed..now);
        credit::settle(
            &mut self.purses,
            elapsed,
            observed.iter().zip(fees).map(|(seen, fee)| seen.spent + fee),
        );
        let mut attachment_changed = false;
        for ((seat, purse), seen) in self.seats.iter_mut().zip(&mut self.purses).zip(observed) {
            attachment_changed |= seat.seen.attached != seen.attached;
            seat.observe(*seen, purse, now);
        }
        if attachment_changed {
            self.entitle();
        }
        if !self.limits_anyone() {
            self.purses.iter_mut().for_each(|purse| purse.credit = 0);
        }
    }

    pub fn decide(&mut self, now: Nanos) -> Vec<Grant> {
        let is_high_and_active = |seat: &Seat| seat.terms.high_priority && seat.is_active(now);
        let high_seats = self.seats.iter().filter(|seat| is_high_and_active(seat)).count();
        let is_truce = self.truce.holds(now);
        self.turn.take_if(|_| is_truce);
        let started = if is_truce { None } else { self.move_turn(now) };
        let (holder, rank) = self.turn.map(|turn| (turn.seat, turn.rank)).unzip();
        let grant = |(number, (seat, purse)): (usize, (&mut Seat, &Purse))| {
            let (is_high, holds) = (seat.terms.high_priority, holder == Some(number));
            let yields = !is_high && rank >= Some(Rank::High);
            // A high slice at rest finds its gate open, which spares its request a round trip.
            let is_on_call =
                is_high && purse.credit >= 0 && !purse.wants_card && rank != Some(Rank::HighAndRested);
            let needs_no_turn = is_on_call || (is_truce && purse.credit >= 0);
            if !holds {
                seat.depth = DEPTH;
                let slack = if needs_no_turn { purse.turn_length() } else { LIGHT_DEPTH };
                seat.allowance = purse.credit.saturating_add(slack as i64);
            }
            if high_seats > usize::from(is_high_and_active(seat)) {
                seat.depth = SHORT_DEPTH;
            }
            let is_freed = (seat.yields && !yields) || (is_truce && needs_no_turn);
            let wakes = started == Some(number) || (is_freed && seat.seen.asked_at.is_some());
            seat.set_gate(holds || needs_no_turn, now);
            seat.yields = yields;
            Grant {
                is_open: seat.is_open,
                allowance: (!yields).then_some(seat.allowance),
                depth: seat.depth,
                wakes,
            }
        };
        self.seats.iter_mut().zip(&self.purses).enumerate().map(grant).collect()
    }

    /// When to step again if no slice rings before then.
    pub fn next_step(&self, now: Nanos) -> Option<Nanos> {
        let is_active = self.seats.iter().any(|seat| seat.is_active(now));
        let solvency = credit::next_solvency(&self.purses).map(|wait| now.saturating_add(wait));
        let deadlines = [is_active.then_some(now + TICK), solvency, self.turn_deadline(now)];
        deadlines.into_iter().flatten().min().map(|at| at.max(now + SHORTEST_SLEEP))
    }
}
