//! Whose turn it is.

use crate::credit::{self, Purse};
use crate::seat::{Lead, Observed, Rank, Seat};
use crate::{LONGEST_TURN, MILLIS, Nanos, OVERDRAFT, Policy, Rate, Rules, Terms, WHOLE_CARD};

/// More than a card has slices, since an init container and its successor have a seat each.
pub const MOST_SEATS: usize = 64;

const SHORTEST_TURN: Nanos = 2 * MILLIS;
/// Small shares get shorter turns, so that theirs comes round about this often.
const ROUND: Nanos = 400 * MILLIS;
const SHORTEST_SLEEP: Nanos = MILLIS / 10;
/// What a light slice pays for cutting a turn short: the card idles at both hand-overs.
const CUT_IN_FEE: i64 = MILLIS as i64 / 2;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Decision {
    open: u64,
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
        rank: Rank,
    },
    /// The next turn waits for work that is still on the card.
    Draining,
}

fn turn_length(purse: &Purse) -> Nanos {
    (purse.income(ROUND) as Nanos).clamp(SHORTEST_TURN, LONGEST_TURN)
}

/// Since when it has had the credit for a whole turn. This order spreads a large share's turns evenly.
fn overdue(purse: &Purse) -> i64 {
    purse.time_to_earn(purse.credit - turn_length(purse) as i64)
}

/// The arbiter of one card. Seats are numbered in the order of joining, without gaps.
#[derive(Debug, Clone)]
pub struct Arbiter {
    rules: Rules,
    seats: Vec<Seat>,
    purses: Vec<Purse>,
    turn: Turn,
    stepped_at: Option<Nanos>,
    was_limiting: bool,
}

impl Arbiter {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            seats: Vec::new(),
            purses: Vec::new(),
            turn: Turn::Free,
            stepped_at: None,
            was_limiting: false,
        }
    }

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
        match &mut self.turn {
            Turn::Held { seat, .. } if *seat > left => *seat -= 1,
            Turn::Held { seat, .. } if *seat == left => self.turn = Turn::Draining,
            _ => {}
        }
        self.entitle();
    }

    fn entitle(&mut self) {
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
        self.purses[seat].credit < -OVERDRAFT
    }

    /// For how long a seat's work has gone on behind its closed gate.
    pub fn overrun(&self, seat: usize, now: Nanos) -> Nanos {
        self.seats[seat].overrun(now)
    }

    /// What the seat's tenant should observe on its other cards.
    pub fn lead(&self, asked: usize) -> Lead {
        match self.turn {
            _ if !self.limits_anyone() => Lead::None,
            Turn::Held { seat, until, .. } if seat == asked => Lead::HoldsUntil(until),
            _ if self.purses[asked].wants_card => Lead::Waits,
            _ => Lead::None,
        }
    }

    /// False when no slice needs a gate, as when one has the whole card to itself. One that has only
    /// borrowed it stays paced, or a newcomer would wait for its whole queue.
    pub fn limits_anyone(&self) -> bool {
        let has_booked_part = |seat: &Seat| seat.terms.percent.is_some_and(|percent| percent < 100);
        self.rules.policy != Policy::Native
            && (self.seats.iter().any(has_booked_part)
                || self.rates().any(|rate| rate < WHOLE_CARD)
                || self.purses.len() > 1)
    }

    /// `observed` has one entry per seat.
    pub fn step(&mut self, now: Nanos, observed: &[Observed]) -> Decision {
        let elapsed = self.stepped_at.replace(now).map_or(0, |before| now.saturating_sub(before));
        // Slices that were on the card together split the time.
        let sharing = self.seats.iter().filter(|seat| seat.seen.busy).count().max(1) as Nanos;
        if self.was_limiting {
            credit::settle(&mut self.purses, elapsed, observed.iter().map(|seat| seat.spent / sharing));
        }
        let mut attachment_changed = false;
        for ((seat, purse), seen) in self.seats.iter_mut().zip(&mut self.purses).zip(observed) {
            attachment_changed |= seat.seen.attached != seen.attached;
            seat.observe(*seen, purse, now);
        }
        if attachment_changed {
            self.entitle();
        }
        self.was_limiting = self.limits_anyone();
        if self.was_limiting {
            self.turn = self.next_turn(now);
        } else {
            self.purses.iter_mut().for_each(|purse| purse.credit = 0);
            self.turn = Turn::Free;
        }
        let decision = self.decision(now);
        for (number, seat) in self.seats.iter_mut().enumerate() {
            seat.note_gate(decision.is_open(number), now);
        }
        decision
    }

    fn next_turn(&mut self, now: Nanos) -> Turn {
        let best = self.most_deserving(now, |_| true);
        match self.turn {
            // Whoever has started through an open gate keeps the card, unless a high slice wants it.
            Turn::Free => {
                let goes_first = |seat: &Seat| seat.seen.busy || seat.terms.high_priority;
                return self.start(self.most_deserving(now, goes_first).or(best), now);
            }
            Turn::Held { seat, until, rank } if now < until && self.purses[seat].wants_card => {
                let outranks =
                    |&best: &usize| best != seat && self.seats[best].rank(now) > rank.max(Rank::Ordinary);
                let Some(rival) = best.filter(outranks) else { return self.turn };
                if self.seats[rival].rank(now) == Rank::Rested {
                    self.purses[rival].credit = (self.purses[rival].credit - CUT_IN_FEE).max(0);
                }
            }
            _ => {}
        }
        // A high slice that has started through its open gate has nothing to wait for.
        let has_started = |best: usize| self.seats[best].terms.high_priority && self.seats[best].seen.busy;
        if best.is_some_and(has_started) || self.drain_limit(best, now).is_none() {
            self.start(best, now)
        } else {
            Turn::Draining
        }
    }

    /// When the first of the slices that the `next` turn waits for is given up.
    fn drain_limit(&self, next: Option<usize>, now: Nanos) -> Option<Nanos> {
        let others = self.seats.iter().enumerate().filter(|(number, _)| Some(*number) != next);
        others.filter_map(|(_, seat)| seat.awaited_until(now)).min()
    }

    fn start(&mut self, seat: Option<usize>, now: Nanos) -> Turn {
        let Some(seat) = seat else { return Turn::Free };
        let length = turn_length(&self.purses[seat]);
        let (until, rank) = (self.seats[seat].follows_until(now), self.seats[seat].rank(now));
        self.seats[seat].is_rested = false;
        Turn::Held { seat, until: until.unwrap_or(now + length), rank }
    }

    fn most_deserving(&self, now: Nanos, among: impl Fn(&Seat) -> bool) -> Option<usize> {
        let all = self.seats.iter().zip(&self.purses).enumerate();
        all.filter(|(_, (seat, purse))| {
            purse.wants_card && purse.credit >= seat.needs(purse, now) && among(seat)
        })
        .max_by_key(|(_, (seat, purse))| (seat.rank(now), overdue(purse)))
        .map(|(number, _)| number)
    }

    fn decision(&self, now: Nanos) -> Decision {
        let needs = |seat: usize| self.seats[seat].needs(&self.purses[seat], now);
        let solvency = |among: fn(&Purse) -> bool| {
            let needs = |seat| if among(&self.purses[seat]) { needs(seat) } else { i64::MIN };
            credit::next_solvency(&self.purses, needs)
                .map(|wait| now.saturating_add(wait.max(SHORTEST_SLEEP)))
        };
        let solvent = |among: fn(&Purse) -> bool| {
            let all = self.purses.iter().enumerate();
            all.filter(|(seat, purse)| among(purse) && purse.credit >= needs(*seat))
                .fold(0, |open, (seat, _)| open | 1 << seat)
        };
        // A high slice at rest finds its gate open, which spares its request a round trip and the drain.
        let on_call = solvent(|purse| purse.high_priority && !purse.wants_card);
        let (open, deadlines) = match self.turn {
            _ if !self.limits_anyone() => (u64::MAX, [None, None]),
            Turn::Free => (solvent(|_| true), [None, solvency(|_| true)]),
            Turn::Held { seat, until, rank: Rank::HighAndRested } => (1 << seat, [Some(until), None]),
            Turn::Held { seat, until, .. } => {
                (1 << seat | on_call, [Some(until), solvency(|purse| purse.high_priority)])
            }
            Turn::Draining => {
                (on_call, [self.drain_limit(self.most_deserving(now, |_| true), now), solvency(|_| true)])
            }
        };
        Decision { open, next_step: deadlines.into_iter().flatten().min() }
    }
}
