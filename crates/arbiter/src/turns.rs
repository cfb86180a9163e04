//! Whose turn it is.

use crate::credit::{self, Purse};
use crate::{MILLIS, Nanos, Policy, Rate, Terms, WHOLE_CARD};

const LONGEST_TURN: Nanos = 20 * MILLIS;
const SHORTEST_TURN: Nanos = 2 * MILLIS;
/// Small shares get shorter turns, so that theirs comes round about this often.
const ROUND: Nanos = 400 * MILLIS;
/// A holder whose work goes on for longer is no longer waited for.
const DRAIN_LIMIT: Nanos = 500 * MILLIS;
const SHORTEST_SLEEP: Nanos = MILLIS / 10;

/// What a slice reports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Observed {
    pub busy: bool,
    pub waiting: bool,
    /// Busy time since the previous step.
    pub spent: Nanos,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Decision {
    open: u32,
    /// When to step again if no slice turns busy, idle or waiting before then.
    pub next_step: Option<Nanos>,
}

impl Decision {
    pub fn is_open(&self, seat: usize) -> bool {
        self.open >> seat & 1 == 1
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Turn {
    /// Every slice with credit may start, without asking first.
    #[default]
    Free,
    Held {
        seat: usize,
        until: Nanos,
    },
    Draining {
        seat: usize,
        until: Nanos,
    },
}

/// The arbiter of one card. Seats are numbered in the order of joining, without gaps; at most 32.
#[derive(Debug, Clone, Default)]
pub struct Arbiter {
    policy: Policy,
    terms: Vec<Terms>,
    purses: Vec<Purse>,
    turn: Turn,
    stepped_at: Option<Nanos>,
    busy_seats: u64,
}

impl Arbiter {
    pub fn new(policy: Policy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub fn join(&mut self, terms: Terms) {
        self.terms.push(terms);
        self.purses.push(Purse::default());
        self.entitle();
    }

    /// Later seats move down by one.
    pub fn leave(&mut self, left: usize) {
        self.terms.remove(left);
        self.purses.remove(left);
        match &mut self.turn {
            Turn::Held { seat, .. } | Turn::Draining { seat, .. } if *seat > left => *seat -= 1,
            Turn::Held { seat, .. } | Turn::Draining { seat, .. } if *seat == left => self.turn = Turn::Free,
            _ => {}
        }
        self.entitle();
    }

    fn entitle(&mut self) {
        for (purse, entitlement) in self.purses.iter_mut().zip(self.policy.entitlements(&self.terms)) {
            purse.entitlement = entitlement;
        }
    }

    /// What each seat gets when all are busy.
    pub fn rates(&self) -> impl Iterator<Item = Rate> {
        self.purses.iter().map(|purse| purse.entitlement.rate)
    }

    /// Whether a seat owes more than any ordinary overshoot.
    pub fn is_overdrawn(&self, seat: usize) -> bool {
        self.purses[seat].credit < -(5 * LONGEST_TURN as i64)
    }

    /// False when one slice has the whole card to itself, and so needs no gate.
    pub fn limits_anyone(&self) -> bool {
        self.rates().any(|rate| rate < WHOLE_CARD) || self.purses.len() > 1
    }

    /// `observed` has one entry per seat.
    pub fn step(&mut self, now: Nanos, observed: &[Observed]) -> Decision {
        let elapsed = self.stepped_at.replace(now).map_or(0, |before| now.saturating_sub(before));
        // Slices that were on the card together split the time.
        let sharing = self.busy_seats.max(1);
        credit::settle(&mut self.purses, elapsed, observed.iter().map(|seat| seat.spent / sharing));
        self.busy_seats = observed.iter().filter(|seat| seat.busy).count() as u64;
        for (purse, seat) in self.purses.iter_mut().zip(observed) {
            purse.wants_card = seat.busy || seat.waiting;
        }
        if !self.limits_anyone() {
            self.purses.iter_mut().for_each(|purse| purse.credit = 0);
        }
        self.turn = self.next_turn(now, observed);
        self.decision(now)
    }

    fn next_turn(&self, now: Nanos, observed: &[Observed]) -> Turn {
        let best = self.most_deserving(|_| true);
        let start = |seat: Option<usize>| {
            seat.map_or(Turn::Free, |seat| {
                let length = self.purses[seat].income(ROUND) as Nanos;
                Turn::Held { seat, until: now + length.clamp(SHORTEST_TURN, LONGEST_TURN) }
            })
        };
        let hand_over = |seat: usize, until: Nanos| {
            let drained = !observed[seat].busy || now >= until;
            if drained || best == Some(seat) { start(best) } else { Turn::Draining { seat, until } }
        };
        match self.turn {
            // Whoever has started through an open gate keeps the card.
            Turn::Free => start(self.most_deserving(|seat| observed[seat].busy).or(best)),
            Turn::Held { seat, until } => {
                let outranked = !self.terms[seat].high_priority
                    && best.is_some_and(|best| self.terms[best].high_priority);
                let goes_on = now < until && self.purses[seat].wants_card && !outranked;
                if goes_on { self.turn } else { hand_over(seat, now + DRAIN_LIMIT) }
            }
            Turn::Draining { seat, until } => hand_over(seat, until),
        }
    }

    fn most_deserving(&self, among: impl Fn(usize) -> bool) -> Option<usize> {
        let eligible =
            |&seat: &usize| self.purses[seat].wants_card && self.purses[seat].credit >= 0 && among(seat);
        let rank = |&seat: &usize| (self.terms[seat].high_priority, self.purses[seat].lag());
        (0..self.purses.len()).filter(eligible).max_by_key(rank)
    }

    fn decision(&self, now: Nanos) -> Decision {
        let solvency =
            credit::next_solvency(&self.purses).map(|wait| now.saturating_add(wait.max(SHORTEST_SLEEP)));
        match self.turn {
            Turn::Free => {
                let solvent = self.purses.iter().enumerate().filter(|(_, purse)| purse.credit >= 0);
                Decision { open: solvent.fold(0, |open, (seat, _)| open | 1 << seat), next_step: solvency }
            }
            Turn::Held { seat, until } => Decision { open: 1 << seat, next_step: Some(until) },
            Turn::Draining { until, .. } => {
                Decision { open: 0, next_step: Some(solvency.map_or(until, |at| at.min(until))) }
            }
        }
    }
}
