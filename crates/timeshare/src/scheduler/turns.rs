//! Whose turn it is.
//!
//! Heavy slices hold the card one at a time: left to switch between busy contexts by itself, a card
//! loses a tenth of its time. Light slices need no turn.

use super::arbiter::Arbiter;
use super::contender::{Contender, Standing};
use super::holder::Turn;
use crate::mechanisms::Mechanism;
use crate::tuning::{ABSENCE, DEPTH, LIGHT_DEPTH, LONGEST_TURN, TURN};
use gpuslice_abi::{Nanos, WHOLE_CARD};

impl Arbiter {
    pub(super) fn holds(&self, contender: usize) -> bool {
        self.turn.is_some_and(|turn| turn.contender == contender)
    }

    /// Returns when the work of all but `next` will be nearly done, or None if it already is.
    pub(super) fn free_at(&self, next: usize, now: Nanos) -> Option<Nanos> {
        let others = self.contenders.iter().enumerate().filter(|(number, _)| *number != next);
        others.filter_map(|(_, contender)| contender.awaited_until(now)).max()
    }

    /// Launches are charged ahead, so credit is judged for the time when the card is next free.
    pub(super) fn is_solvent(&self, contender: usize, now: Nanos) -> bool {
        self.buckets[contender].debt_after(self.longest_queue(now)) == 0
    }

    pub(super) fn longest_queue(&self, now: Nanos) -> Nanos {
        self.contenders.iter().map(|contender| contender.queued(now)).max().unwrap_or(0)
    }

    /// A high slice that has started through its open gate has been charged for that already.
    fn has_started(&self, contender: usize) -> bool {
        self.contenders[contender].seen.busy && self.contenders[contender].is_open && !self.holds(contender)
    }

    fn most_deserving(&self, now: Nanos) -> Option<usize> {
        let is_candidate = |&(number, contender): &(usize, &Contender)| {
            let may_be_next = match contender.standing {
                Standing::Single => true,
                Standing::Ready => self.booked.is_none(),
                Standing::HeldBack => false,
            };
            let wants_more = contender.is_asking() || (contender.has_work(now) && self.holds(number));
            may_be_next && (self.has_started(number) || (wants_more && self.is_solvent(number, now)))
        };
        let order =
            |&(number, contender): &(usize, &Contender)| (contender.rank(), self.buckets[number].overdue());
        self.contenders.iter().enumerate().filter(is_candidate).max_by_key(order).map(|(number, _)| number)
    }

    fn goes_on(&self, turn: &Turn, now: Nanos) -> bool {
        let contender = &self.contenders[turn.contender];
        match turn.lapses_at {
            Some(at) if contender.seen.spent <= 0 => now < at,
            _ => now < turn.until && contender.allowance > 0 && contender.has_work(now),
        }
    }

    /// The contender that is to have the next turn, if it is time to choose.
    pub(super) fn next_holder(&self, now: Nanos) -> Option<usize> {
        let current = self.turn.filter(|turn| self.goes_on(turn, now));
        self.most_deserving(now).filter(|&best| {
            current.is_none_or(|turn| best != turn.contender && self.contenders[best].rank() > turn.rank)
        })
    }

    /// Returns the contender whose turn starts now.
    pub(super) fn move_turn(&mut self, now: Nanos) -> Option<usize> {
        let goes_on = self.turn.is_some_and(|turn| self.goes_on(&turn, now));
        if let Some(turn) = &mut self.turn {
            let contender = &mut self.contenders[turn.contender];
            if contender.seen.spent > 0 {
                turn.lapses_at = None;
            }
            if !goes_on && turn.lapses_at.is_some() {
                contender.missed_at = Some(now);
            }
        }
        if let Some(booked) = self.booked.take_if(|booked| booked.is_due) {
            // The turn's length leaves out arrears, which differ from card to card.
            let length =
                self.buckets[booked.contender].turn_length() + self.contenders[booked.contender].queued(now);
            return self.start(booked.contender, length, now);
        }
        let next = self.next_holder(now);
        // Others use the time before a booked turn.
        let room = self.booked.map_or(Nanos::MAX, |booked| booked.at.saturating_sub(now));
        let starts = |&contender: &usize| {
            let is_rested = self.contenders[contender].is_rested && self.has(Mechanism::CuttingIn);
            let cuts_in = is_rested || self.has_started(contender);
            (cuts_in || self.free_at(contender, now).is_none())
                && room >= self.contenders[contender].queued(now) + LIGHT_DEPTH / 2
        };
        match next {
            Some(contender) if starts(&contender) => return self.start(contender, room, now),
            None if goes_on => {}
            _ => self.turn = None,
        }
        None
    }

    fn start(&mut self, number: usize, room: Nanos, now: Nanos) -> Option<usize> {
        let has_started = self.has_started(number);
        let contender = &mut self.contenders[number];
        let bucket = &self.buckets[number];
        let arrears = (bucket.credit.max(0) as Nanos).min(LONGEST_TURN);
        if !has_started {
            contender.allowance =
                bucket.turn_length().max(arrears).min(room.saturating_sub(contender.queued(now))) as i64;
        }
        // Time that is only spare, as most of a small slice's is, must soon be free for whoever comes back for it.
        let is_small = bucket.turn_length() < TURN / 2;
        let is_spare = is_small || (self.has_spare_time && bucket.entitlement.rate < WHOLE_CARD);
        contender.depth = if is_spare { TURN } else { DEPTH.max(arrears) };
        let lapses_at = (!contender.has_work(now)).then_some(now + ABSENCE);
        self.turn =
            Some(Turn { contender: number, rank: contender.rank(), until: now + TURN.min(room), lapses_at });
        contender.is_rested = false;
        Some(number)
    }

    pub(super) fn turn_deadline(&self, now: Nanos) -> Option<Nanos> {
        let of_turn = match self.turn {
            Some(turn) if self.contenders[turn.contender].allowance <= 0 => Some(now),
            Some(turn) => {
                let contender = &self.contenders[turn.contender];
                turn.lapses_at.or(contender.dry_at().map(|dry_at| dry_at.min(turn.until)))
            }
            None => self.most_deserving(now).and_then(|next| self.free_at(next, now)),
        };
        let of_booking =
            self.booked.map(|booked| booked.at.max(self.free_at(booked.contender, now).unwrap_or(0)));
        of_turn.into_iter().chain(of_booking.filter(|&at| at > now)).min()
    }
}
