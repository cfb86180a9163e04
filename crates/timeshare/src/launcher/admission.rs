//! Decides whether a launch may go now, and how long it sleeps if not.

use super::fallback::Fallback;
use super::handles::Stream;
use super::pricing::{Quote, Shape};
use super::queue::Queue;
use super::shared::{Permit, Shared};
use crate::mechanisms::Mechanism;
use crate::tuning::*;
use core::mem;
use core::sync::atomic::Ordering::*;
use gpuslice_abi::{MICROS, Nanos, SliceLimits, WHOLE_CARD};

/// A launch that asks to go.
pub struct Launch {
    pub(super) stream: Stream,
    pub(super) shape: Shape,
    pub(super) quote: Quote,
    /// While the launch waits: what it lacked when it last asked, and when the wait began.
    pub(super) wait: Option<(Lack, Nanos)>,
}

impl Launch {
    pub fn new(stream: Stream, shape: Shape) -> Self {
        Self { stream, shape, quote: Quote::default(), wait: None }
    }
}

/// The reason why a launch must wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Lack {
    /// Credit or a turn, which the daemon gives.
    Permit,
    /// Room in the queue, which should be there after this time.
    Room(Nanos),
    /// An answer from a mark.
    Mark,
}

/// How a process uses the card.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Pace {
    /// The process launches at any time.
    #[default]
    Light,
    /// The process launches only in its slice's turns. It has left the card idle for `gaps` since it last filled it.
    Heavy { gaps: Nanos },
}

impl Pace {
    /// The next state, once the process `fills` the card, or else has left it idle for `gap`.
    fn after(self, fills: bool, gap: Nanos) -> Self {
        match self {
            _ if fills => Self::Heavy { gaps: 0 },
            Self::Heavy { gaps } if gap < IDLE_UNTIL_LIGHT - gaps => Self::Heavy { gaps: gaps + gap },
            Self::Heavy { .. } | Self::Light => Self::Light,
        }
    }
}

#[derive(Default)]
pub(super) struct Admission {
    pace: Pace,
    permit: Permit,
    fallback: Fallback,
    /// The daemon has been told that the process is heavy and has work on the card.
    is_busy: bool,
    /// Threads that wait, and those of them that wait for the daemon.
    sleepers: u32,
    askers: u32,
    /// While the program times something: how much more work may go without credit or a turn.
    pub stopwatch: Option<Nanos>,
    /// The daemon should hear of a change.
    pub has_news: bool,
}

impl Admission {
    pub fn is_heavy(&self) -> bool {
        self.pace != Pace::Light
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn has_sleepers(&self) -> bool {
        self.sleepers > 0
    }

    pub fn note_stall(&mut self) {
        self.pace = self.pace.after(true, 0);
    }

    /// Renews the permit and the pace, and returns what keeps the launch from going, if anything does.
    pub fn lack(&mut self, shared: &Shared, queue: &Queue, launch: &Launch, now: Nanos) -> Option<Lack> {
        let permit = self.fallback.permit(shared, now);
        let depth = queue.depth(now);
        let gap = if self.sleepers > 0 { 0 } else { queue.idle(now) };
        let is_yielding = permit.budget == 0;
        let is_spent = shared.charged() >= permit.budget;
        let is_full = queue.is_full(launch.stream);
        // A queue that grows slowly is fed by a busy host, which would lose its time by waiting for a turn.
        let outruns = depth + launch.quote.price > (LIGHT_DEPTH + queue.age(now)).min(permit.depth);
        // A slice that spent its income as it comes, a kernel at a time, would cost the card a switch for each.
        let overspends = is_spent
            && !is_yielding
            && shared.limits.may_burst.load(Relaxed) == 0
            && shared.has(Mechanism::TurnsWhenSpent);
        // A high slice that wakes takes the card, so that the others' gates close.
        let takes_card = permit.gate == SliceLimits::ON_CALL && gap >= REST;
        self.pace = self.pace.after(is_full || outruns || overspends || takes_card, gap);
        self.permit = permit;

        // Beside a neighbour that has taken the card, a measurement is spoilt anyway.
        let is_crowded = || u64::from(shared.limits.crowding.load(Relaxed)) > WHOLE_CARD / 2;
        let is_being_timed = self.stopwatch > Some(0) && !is_yielding && !is_crowded();
        let lacks_turn = self.is_heavy() && permit.gate == 0;
        if (is_spent || lacks_turn) && !is_being_timed {
            return Some(Lack::Permit);
        }
        // A thread that has slept waits for room for several launches.
        let low_water = permit.depth - (permit.depth / 4).min(2 * BATCH);
        let deepest = if launch.wait.is_some() { low_water } else { permit.depth };
        if depth > deepest {
            return Some(Lack::Room(depth - low_water));
        }
        let is_blind = launch.quote.is_unpriced && queue.unpriced() >= MOST_UNPRICED;
        (is_full || is_blind).then_some(Lack::Mark)
    }

    /// Keeps count of the threads that wait, and asks the daemon for the card on their behalf.
    pub fn note_wait(&mut self, shared: &Shared, launch: &mut Launch, lack: Option<Lack>, now: Nanos) {
        let (lacked, since) = launch.wait.unzip();
        let asks = lack == Some(Lack::Permit);
        let has_asked = lacked == Some(Lack::Permit);
        self.sleepers = (self.sleepers + u32::from(lack.is_some())).saturating_sub(lacked.is_some().into());
        self.askers = (self.askers + u32::from(asks)).saturating_sub(has_asked.into());
        if asks {
            // A process that was stopped has missed its turn, and asks again.
            let renewed_at = shared.own.waiting_at.swap(now, Release);
            self.has_news |= now.saturating_sub(renewed_at) > RENEWAL + RENEWAL / 4;
        } else if has_asked && self.askers == 0 {
            shared.own.waiting_at.store(0, Release);
            self.has_news |= !self.is_heavy();
        }
        launch.wait = lack.map(|lack| (lack, since.unwrap_or(now)));
    }

    /// Returns how long a waiting launch sleeps before it asks again, or None if the launch does not wait.
    pub fn nap(&self, shared: &Shared, queue: &Queue, launch: &Launch, now: Nanos) -> Option<Nanos> {
        let (lack, since) = launch.wait?;
        let depth = queue.depth(now);
        let has_busy_peer = shared.busy_peers(now).next().is_some();
        let nap = match lack {
            // The kernel ahead may end sooner than its price says.
            Lack::Room(after) => after.min(POLL_PERIOD.max(after / 4)),
            Lack::Mark => (now.saturating_sub(since) / 4).min(POLL_PERIOD),
            // Nothing wakes this thread when work stalls, here or on another card, so it looks again in time.
            Lack::Permit if has_busy_peer => depth.saturating_sub(SHORT_DEPTH / 2).max(POLL_PERIOD / 4),
            Lack::Permit if queue.is_late() => (now.saturating_sub(queue.ends_at()) / 8).max(POLL_PERIOD),
            Lack::Permit if depth > 0 => depth.saturating_add(STALL_MARGIN),
            Lack::Permit => RENEWAL,
        };
        let nap = nap.min(self.permit.changes_in.unwrap_or(RENEWAL)).clamp(20 * MICROS, RENEWAL);
        // Many sleepers spread their naps, since one of them will be awake soon anyway.
        let crowd = u64::from(self.sleepers / 4);
        Some(nap.saturating_add((now % (crowd + 1)).saturating_mul(nap.min(POLL_PERIOD))))
    }

    /// Tells the daemon whether this process fills the card, and until when. Returns whether it has just begun to.
    pub fn publish(&mut self, shared: &Shared, queue: &Queue, now: Nanos) -> bool {
        let is_busy = self.is_heavy() && queue.idle(now) < LINGER;
        let was_busy = mem::replace(&mut self.is_busy, is_busy);
        if is_busy {
            shared.usage.ends_at.store(queue.ends_at(), Relaxed);
            shared.own.busy_at.store(now, Release);
        } else if was_busy {
            shared.own.busy_at.store(0, Release);
        }
        self.has_news |= is_busy != was_busy;
        is_busy && !was_busy
    }
}
