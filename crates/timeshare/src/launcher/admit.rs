//! Whether a launch may go now.

use super::batch::{Batch, Kind};
use super::charges::Charges;
use super::shared::{Grant, Shared};
use super::stall::Stall;
use super::{Shape, Stream};
use crate::tuning::*;
use core::mem;
use core::sync::atomic::Ordering::*;
use gpuslice_abi::{MICROS, Nanos, SliceLimits};

const SHORTEST_NAP: Nanos = 20 * MICROS;
/// One sample in so many also measures what its marks cost.
const BLANK_EVERY: u64 = 8;

/// One launch's wait so far.
#[derive(Default)]
pub struct Wait {
    since: Option<Nanos>,
    /// When it last asked the daemon for the card, while it is waiting for that.
    asked_at: Option<Nanos>,
}

/// The marks that go round an admitted launch.
#[derive(Default)]
pub struct Ticket {
    pub(super) before: Option<Batch>,
    pub(super) blank: Option<Batch>,
    pub(super) after: Option<Batch>,
    pub(super) has_news: bool,
}

#[allow(clippy::large_enum_variant, reason = "it lives for one call, and a box would cost an allocation")]
pub(super) enum Verdict {
    Go(Ticket),
    Hold { nap: Nanos },
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Lack {
    /// Credit or a turn, which the daemon gives.
    Grant,
    /// Room in the queue, which is there after so long.
    Room(Nanos),
    /// An answer from a mark.
    Mark,
}

impl Charges {
    #[inline]
    pub(super) fn admit(
        &mut self,
        shared: &Shared,
        now: Nanos,
        stream: Stream,
        shape: Shape,
        wait: &mut Wait,
    ) -> Verdict {
        self.company = self.company.max(shared.limits.company.load(Relaxed).into());
        let grant = self.fallback.grant(shared, now);
        let kernel = self.kernels.get(shape);
        let (price, is_timed, is_piling_up) = (kernel.price(), kernel.is_timed(), kernel.is_piling_up(now));
        let is_piling_up = is_piling_up && !self.stall.as_ref().is_some_and(Stall::looks_like_a_wait);
        self.weigh(now, price, grant, wait);
        let lack =
            self.lack(shared, now, stream, is_timed, grant, wait).or(is_piling_up.then_some(Lack::Mark));
        let mut is_waived = |lack| {
            (lack == Lack::Grant && self.follows_peer(shared, now, price))
                || self.released.lets_pass(self.stall.as_ref(), shared, now, shape, price)
        };
        let lack = lack
            .filter(|&lack| shared.all_limits.is_paced(shared.number) && (is_piling_up || !is_waived(lack)));
        if lack.is_some() || wait.since.is_some() {
            self.note_wait(shared, now, lack, wait);
        }
        match lack {
            None => Verdict::Go(self.book(shared, now, stream, shape)),
            Some(lack) => Verdict::Hold { nap: self.nap(shared, now, lack, grant, wait) },
        }
    }

    /// Tells heavy from light by what the program does, anew at each launch.
    #[inline]
    fn weigh(&mut self, now: Nanos, price: Nanos, grant: Grant, wait: &Wait) {
        let is_held = wait.since.is_some() || self.sleepers > 0;
        let gap = if is_held || self.is_late { 0 } else { now.saturating_sub(self.ends_at) };
        let outruns = self.ends_at.saturating_sub(now).saturating_add(price) > LIGHT_DEPTH.min(grant.depth);
        // A high slice that wakes claims the card, so that the others' gates close.
        if outruns || (grant.gate == SliceLimits::ON_CALL && gap >= REST) {
            self.turn_heavy();
        } else {
            self.gaps = self.gaps.saturating_add(gap);
            self.is_heavy &= self.gaps < GAPS;
        }
    }

    #[inline]
    fn lack(
        &mut self,
        shared: &Shared,
        now: Nanos,
        stream: Stream,
        is_timed: bool,
        grant: Grant,
        wait: &Wait,
    ) -> Option<Lack> {
        let is_spent = shared.charged() >= grant.budget;
        // Spending its income as it comes, a kernel at a time, would cost the card a switch for each.
        if is_spent && grant.budget > 0 {
            self.turn_heavy();
        }
        if is_spent || (self.is_heavy && grant.gate == 0) {
            return Some(Lack::Grant);
        }
        // A thread that has slept waits for room for several launches.
        let (queued, low_water) =
            (self.ends_at.saturating_sub(now), grant.depth - (grant.depth / 4).min(2 * BATCH));
        if queued > if wait.since.is_some() { low_water } else { grant.depth } {
            return Some(Lack::Room(queued.saturating_sub(low_water)));
        }
        let is_full = self
            .lanes
            .get(&stream)
            .is_some_and(|lane| !lane.is_parked && lane.marked_launches >= MOST_IN_FLIGHT);
        if is_full {
            self.turn_heavy();
        }
        (is_full || (!is_timed && self.untimed >= MOST_UNTIMED)).then_some(Lack::Mark)
    }

    /// Cards that wait for each other end their turns at the same step, or one would spin to no purpose.
    fn follows_peer(&self, shared: &Shared, now: Nanos, price: Nanos) -> bool {
        let ends_at = self.ends_at.max(now).saturating_add(price);
        self.ends_at < now + SHORT_DEPTH
            && shared.is_coupled(now)
            && !shared.is_overdrawn()
            && shared.busy_peers(now).any(|peer| ends_at <= peer.ends_at.load(Relaxed))
    }

    fn note_wait(&mut self, shared: &Shared, now: Nanos, lack: Option<Lack>, wait: &mut Wait) {
        let (was_sleeping, was_asking, asks) =
            (wait.since.is_some(), wait.asked_at.is_some(), lack == Some(Lack::Grant));
        self.sleepers = (self.sleepers + u32::from(lack.is_some())).saturating_sub(was_sleeping.into());
        self.waiters = (self.waiters + u32::from(asks)).saturating_sub(was_asking.into());
        wait.since = lack.and(wait.since.or(Some(now)));
        if asks {
            // A process that was stopped has missed its turn, and asks again.
            let renewed_at = shared.own.waiting_at.swap(now, Release);
            self.news.for_daemon |= now.saturating_sub(renewed_at) > STOPPED;
        } else if was_asking && self.waiters == 0 {
            shared.own.waiting_at.store(0, Release);
            self.news.for_daemon |= !self.is_heavy;
        }
        wait.asked_at = asks.then_some(now);
    }

    fn nap(&self, shared: &Shared, now: Nanos, lack: Lack, grant: Grant, wait: &Wait) -> Nanos {
        let waited = now.saturating_sub(wait.since.unwrap_or(now));
        let queued = self.ends_at.saturating_sub(now);
        let nap = match lack {
            Lack::Room(after) => after,
            Lack::Mark => (waited / 4).min(LOOK),
            // Nobody tells of a stall, here or on another card.
            Lack::Grant if shared.busy_peers(now).next().is_some() => {
                queued.saturating_sub(SHORT_DEPTH / 2).max(LOOK / 4)
            }
            Lack::Grant if self.is_late => (now.saturating_sub(self.ends_at) / 8).max(LOOK),
            Lack::Grant if queued > 0 => queued.saturating_add(PATIENCE),
            Lack::Grant => RENEWAL,
        };
        // Of many threads that sleep, one is soon awake.
        let nap = nap.min(grant.changes_in.unwrap_or(RENEWAL)).clamp(SHORTEST_NAP, RENEWAL);
        let crowd = u64::from(self.sleepers / 4);
        nap.saturating_add((now % (crowd + 1)).saturating_mul(nap.min(LOOK)))
    }

    #[inline]
    fn draw(&mut self) -> u64 {
        self.random = self.random.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e_f767_814f);
        self.random >> 32
    }

    /// Charges a launch and puts it into a batch.
    #[inline]
    fn book(&mut self, shared: &Shared, now: Nanos, stream: Stream, shape: Shape) -> Ticket {
        let random = self.draw();
        let (kernel, lane) = (self.kernels.get(shape), self.lanes.entry(stream).or_default());
        let (price, is_sample) = (kernel.price(), kernel.is_due(random));
        let empty = |kind| Batch { kind, opened_at: now, ..Batch::default() };
        let mut ticket = Ticket::default();
        if mem::take(&mut lane.is_obstructed) {
            ticket.before = Some(empty(Kind::Obstacle));
        } else if is_sample {
            ticket.before =
                Some(if lane.open.launches > 0 { mem::take(&mut lane.open) } else { empty(Kind::Start) });
        }
        if lane.open.launches == 0 {
            self.batches += 1;
            (lane.open.number, lane.open.opened_at) = (self.batches, now);
        }
        if is_sample {
            lane.open.kind = Kind::Sample { shape, is_untimed: !kernel.is_timed() };
            self.untimed += u32::from(!kernel.is_timed());
            (kernel.untimed, kernel.launched_at) = (kernel.untimed + u32::from(!kernel.is_timed()), now);
            ticket.blank = (self.idle_pair_cost.or(self.queued_pair_cost).is_none()
                || self.batches.is_multiple_of(BLANK_EVERY))
            .then(|| empty(Kind::Blank));
        }
        if mem::replace(&mut kernel.batch, lane.open.number) != lane.open.number {
            lane.open.shapes.push(shape);
        }
        (lane.open.launches, lane.open.price) =
            (lane.open.launches + 1, lane.open.price.saturating_add(price));
        // Unmarked work on one stream would be counted again in the marks of the others.
        let is_another = self.last_stream.replace(stream) != Some(stream);
        let has_switched = is_another && self.is_heavy && price >= WORTH_A_MARK;
        if is_sample || has_switched || lane.open.is_full(now) || lane.open.launches >= MOST_IN_FLIGHT / 2 {
            ticket.after = Some(mem::take(&mut lane.open));
        }
        shared.charge(price);
        (self.launches, self.launched_at) = (self.launches + 1, now);
        (self.ends_at, self.is_late) = (self.ends_at.max(now).saturating_add(price), false);
        if is_another {
            self.unmarked_until = [0, self.unmarked_until[0].max(self.unmarked_until[1])];
        }
        self.unmarked_until[0] = if ticket.after.is_none() { self.ends_at } else { 0 };
        self.publish(shared, now);
        ticket.has_news = self.news.for_daemon || ticket.before.is_some();
        ticket
    }
}
