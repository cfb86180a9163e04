//! The arbiter's record of one slice, and the slice's rank for the next turn.

use super::credit::TokenBucket;
use super::crowding::Visits;
use super::policy::Terms;
use crate::tuning::{ACTIVITY_WINDOW, DRAIN_LIMIT, LEAD, LONGEST_FORECAST, POLL_PERIOD, REST};
use gpuslice_abi::Nanos;

/// A slice's state, as its files show it at one step.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Observed {
    /// Some process of the slice has the card open.
    pub attached: bool,
    /// The slice is heavy, and has work on the card. A light slice shows only in `spent`.
    pub busy: bool,
    /// Several of its processes are busy, so the card switches between them.
    pub is_split: bool,
    /// When the slice's queued work should end. It is None while that work is late.
    pub ends_at: Option<Nanos>,
    /// Its work has lately been found waiting for another of its tenant's cards.
    pub is_coupled: bool,
    /// While the slice waits: when it last asked for the card.
    pub asked_at: Option<Nanos>,
    /// The card time that the slice was charged since the previous step, less refunds.
    pub spent: i64,
    /// How often the slice has launched into an empty queue since the previous step.
    pub arrivals: u64,
}

impl Observed {
    pub fn queued(&self, at: Nanos) -> i64 {
        self.ends_at.filter(|_| self.busy).map_or(0, |end| end.saturating_sub(at).min(LONGEST_FORECAST))
            as i64
    }
}

/// A higher rank goes first, and does not wait for the turn of a lower one to end.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    Ordinary,
    Rested,
    High,
    HighAndRested,
}

/// How a slice's turns depend on its tenant's other cards.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Standing {
    #[default]
    Single,
    /// Its next turn is booked on all its cards.
    Ready,
    /// Another of its cards cannot give it a turn yet.
    HeldBack,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Contender {
    pub terms: Terms,
    pub seen: Observed,
    pub visits: Visits,
    pub standing: Standing,
    /// How much more the slice may be charged.
    pub allowance: i64,
    pub depth: Nanos,
    pub is_open: bool,
    /// A high slice keeps this one from the card.
    pub yields: bool,
    /// The slice woke with at least half its reserve, and has not had a turn since.
    pub is_rested: bool,
    /// When the slice let a turn go unused, as a stopped process does.
    pub missed_at: Option<Nanos>,
    wanted_at: Option<Nanos>,
    active_at: Option<Nanos>,
    busy_behind_gate_since: Option<Nanos>,
}

fn is_within(time: Option<Nanos>, span: Nanos, now: Nanos) -> bool {
    time.is_some_and(|time| now.saturating_sub(time) < span)
}

impl Contender {
    pub fn new(terms: Terms) -> Self {
        Self { terms, ..Self::default() }
    }

    pub fn observe(&mut self, seen: Observed, bucket: &mut TokenBucket, now: Nanos) {
        let wants_card = seen.busy || seen.asked_at.is_some();
        if !wants_card || seen.asked_at > self.missed_at {
            self.missed_at = None;
        }
        let had_work = self.seen.asked_at.is_some() || self.has_work(now.saturating_sub(REST));
        let has_woken = !had_work && !self.wanted_within(REST, now);
        let has_reserve = bucket.credit.saturating_add(seen.spent) >= bucket.reserve() / 2;
        self.is_rested = wants_card && (self.is_rested || (has_woken && has_reserve));
        if wants_card || seen.spent > 0 {
            self.active_at = Some(now);
        }
        self.allowance = self.allowance.saturating_sub(seen.spent);
        self.seen = seen;
        bucket.wants_card = wants_card;
        if had_work || self.has_work(now) || seen.asked_at.is_some() {
            self.wanted_at = Some(now);
        }
    }

    /// Returns when a busy slice's work has surely run out. A process that has lost its CPU cannot say so itself.
    pub fn dry_at(&self) -> Option<Nanos> {
        self.seen.busy.then(|| self.seen.ends_at.map_or(Nanos::MAX, |end| end.saturating_add(POLL_PERIOD)))
    }

    pub fn has_work(&self, now: Nanos) -> bool {
        self.dry_at() > Some(now)
    }

    pub fn wanted_within(&self, span: Nanos, now: Nanos) -> bool {
        is_within(self.wanted_at, span, now)
    }

    pub fn is_active(&self, now: Nanos) -> bool {
        is_within(self.active_at, ACTIVITY_WINDOW, now)
    }

    pub fn is_asking(&self) -> bool {
        self.seen.asked_at.is_some() && self.missed_at.is_none()
    }

    pub fn set_gate(&mut self, is_open: bool, now: Nanos) {
        let since = self.busy_behind_gate_since.unwrap_or(now);
        self.busy_behind_gate_since = (self.seen.busy && !is_open).then_some(since);
        self.is_open = is_open;
    }

    pub fn overrun(&self, now: Nanos) -> Nanos {
        self.busy_behind_gate_since.map_or(0, |since| now.saturating_sub(since))
    }

    /// Returns how long the slice's queued work should take, up to the longest that anyone waits for it.
    pub fn queued(&self, now: Nanos) -> Nanos {
        (self.seen.queued(now) as Nanos).min(DRAIN_LIMIT)
    }

    /// Returns until when the next turn waits for this slice's work, if it does.
    pub fn awaited_until(&self, now: Nanos) -> Option<Nanos> {
        let limit = self.busy_behind_gate_since.unwrap_or(now) + DRAIN_LIMIT;
        let until =
            self.seen.ends_at.map_or(limit, |end| end.saturating_sub(LEAD.min(self.depth / 4)).min(limit));
        (self.seen.busy && now < until).then_some(until)
    }

    pub fn rank(&self) -> Rank {
        match (self.terms.high_priority, self.is_rested) {
            (true, true) => Rank::HighAndRested,
            (true, false) => Rank::High,
            (false, true) => Rank::Rested,
            (false, false) => Rank::Ordinary,
        }
    }
}
