//! What the arbiter knows of one slice, and the slice's claim to the next turn.

use crate::credit::Purse;
use crate::{LONGEST_TURN, MILLIS, Nanos, OVERDRAFT, Terms};

/// A slice that wakes after this long is a light one, and not between two steps of a loop.
const REST: Nanos = 5 * MILLIS;
/// Work that goes on for longer behind a closed gate is no longer waited for.
const DRAIN_LIMIT: Nanos = 500 * MILLIS;

/// Where a tenant with several cards stands on its first one. Its other slices follow, because a
/// kernel may wait for its peer on another card.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Lead {
    #[default]
    None,
    Waits,
    HoldsUntil(Nanos),
}

/// What a slice reports.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Observed {
    /// Some process of it has the card open.
    pub attached: bool,
    pub busy: bool,
    pub waiting: bool,
    /// Busy time since the previous step.
    pub spent: Nanos,
    pub lead: Lead,
    /// Work on one of its cards has lately waited for another.
    pub coupled: bool,
}

/// A higher rank goes first. Each above `Ordinary` cuts short the turn of a lower one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    AheadOfLead,
    Ordinary,
    Rested,
    Following,
    High,
    HighAndRested,
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Seat {
    pub terms: Terms,
    pub seen: Observed,
    /// It woke with its savings in hand, and has not had a turn since.
    pub is_rested: bool,
    idle_since: Option<Nanos>,
    busy_behind_gate_since: Option<Nanos>,
}

impl Seat {
    pub fn new(terms: Terms) -> Self {
        Self { terms, idle_since: Some(0), ..Self::default() }
    }

    pub fn observe(&mut self, seen: Observed, purse: &mut Purse, now: Nanos) {
        self.seen = seen;
        purse.wants_card = seen.busy || seen.waiting;
        if !purse.wants_card {
            self.is_rested = false;
            self.idle_since.get_or_insert(now);
        } else if let Some(since) = self.idle_since.take() {
            self.is_rested = now - since >= REST && purse.credit >= purse.savings() / 2;
        }
    }

    pub fn note_gate(&mut self, is_open: bool, now: Nanos) {
        let since = self.busy_behind_gate_since.unwrap_or(now);
        self.busy_behind_gate_since = (self.seen.busy && !is_open).then_some(since);
    }

    pub fn overrun(&self, now: Nanos) -> Nanos {
        self.busy_behind_gate_since.map_or(0, |since| now.saturating_sub(since))
    }

    /// Until when the next turn waits for this slice's work, if it does.
    pub fn awaited_until(&self, now: Nanos) -> Option<Nanos> {
        let limit = self.busy_behind_gate_since.unwrap_or(now) + DRAIN_LIMIT;
        (self.seen.busy && now < limit).then_some(limit)
    }

    pub fn follows_until(&self, now: Nanos) -> Option<Nanos> {
        match self.seen.lead {
            Lead::HoldsUntil(until) if now < until => Some(until),
            _ => None,
        }
    }

    /// The least credit with which it may start a turn.
    pub fn needs(&self, purse: &Purse, now: Nanos) -> i64 {
        match self.seen.lead {
            _ if self.follows_until(now).is_some() && self.seen.coupled => -OVERDRAFT,
            _ if self.follows_until(now).is_some() => -(LONGEST_TURN as i64),
            // By itself it would only spin.
            Lead::Waits if self.seen.coupled => i64::MAX / 2,
            // Time that would otherwise be lost is used even without the lead.
            Lead::Waits if purse.wants_card => purse.savings() * 9 / 10,
            _ => 0,
        }
    }

    pub fn rank(&self, now: Nanos) -> Rank {
        match self.seen.lead {
            _ if self.terms.high_priority && self.is_rested => Rank::HighAndRested,
            _ if self.terms.high_priority => Rank::High,
            _ if self.follows_until(now).is_some() => Rank::Following,
            Lead::Waits => Rank::AheadOfLead,
            _ if self.is_rested => Rank::Rested,
            _ => Rank::Ordinary,
        }
    }
}
