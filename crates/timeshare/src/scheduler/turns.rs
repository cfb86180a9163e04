//! Whose turn it is.
//!
//! Heavy slices hold the card one at a time: left to switch between busy contexts by itself, a card
//! loses a tenth of its time. Light slices need no turn.

use super::arbiter::Arbiter;
use super::seat::{Rank, Seat, Standing};
use crate::tuning::{ABSENCE, DEPTH, LIGHT_DEPTH, LONGEST_LEAD, LONGEST_TURN, SHORTEST_LEAD, TURN};
use gpuslice_abi::Nanos;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Turn {
    pub seat: usize,
    pub rank: Rank,
    until: Nanos,
    /// The turn is lost at this time, unless it has been started.
    lapses_at: Option<Nanos>,
    /// Until it has been started: when the work before it runs out.
    needed_at: Option<Nanos>,
}

impl Arbiter {
    pub(super) fn holds(&self, seat: usize) -> bool {
        self.turn.is_some_and(|turn| turn.seat == seat)
    }

    /// When the work of all but `next` is nearly done, if it is not yet.
    pub(super) fn free_at(&self, next: usize, now: Nanos) -> Option<Nanos> {
        let others = self.seats.iter().enumerate().filter(|(number, _)| *number != next);
        others.filter_map(|(_, seat)| seat.awaited_until(SHORTEST_LEAD + self.extra_lead, now)).max()
    }

    /// Launches are charged ahead, so credit is judged for the time when the card is next free.
    pub(super) fn is_solvent(&self, seat: usize, now: Nanos) -> bool {
        let wait = self.seats.iter().map(|seat| seat.queued(now)).max().unwrap_or(0);
        self.purses[seat].credit + self.purses[seat].income(wait) >= 0
    }

    /// A high slice that has started through its open gate has been charged for that already.
    fn has_started(&self, seat: usize) -> bool {
        self.seats[seat].seen.busy && self.seats[seat].is_open && !self.holds(seat)
    }

    fn most_deserving(&self, now: Nanos) -> Option<usize> {
        let claims = |&(number, seat): &(usize, &Seat)| {
            let may_be_next = match seat.standing {
                Standing::Single => true,
                Standing::Ready => self.booked.is_none(),
                Standing::HeldBack => false,
            };
            let wants_more = seat.is_asking() || (seat.has_work(now) && self.holds(number));
            may_be_next && (self.has_started(number) || (wants_more && self.is_solvent(number, now)))
        };
        let order = |&(number, seat): &(usize, &Seat)| (seat.rank(), self.purses[number].overdue());
        self.seats.iter().enumerate().filter(claims).max_by_key(order).map(|(number, _)| number)
    }

    fn goes_on(&self, turn: &Turn, now: Nanos) -> bool {
        let seat = &self.seats[turn.seat];
        match turn.lapses_at {
            Some(at) if seat.seen.spent <= 0 => now < at,
            _ => now < turn.until && seat.allowance > 0 && seat.has_work(now),
        }
    }

    /// The seat that is to have the next turn, if it is time to choose.
    pub(super) fn next_holder(&self, now: Nanos) -> Option<usize> {
        let current = self.turn.filter(|turn| self.goes_on(turn, now));
        self.most_deserving(now).filter(|&best| {
            current.is_none_or(|turn| best != turn.seat && self.seats[best].rank() > turn.rank)
        })
    }

    /// Returns the seat whose turn starts now.
    pub(super) fn move_turn(&mut self, now: Nanos) -> Option<usize> {
        let goes_on = self.turn.is_some_and(|turn| self.goes_on(&turn, now));
        if let Some(turn) = &mut self.turn {
            let seat = &mut self.seats[turn.seat];
            turn.lapses_at = turn.lapses_at.filter(|_| seat.seen.spent <= 0);
            // These steps settle where about one start in five is late.
            if let Some(needed_at) = turn.needed_at.take_if(|_| seat.seen.spent > 0) {
                let lead = SHORTEST_LEAD + self.extra_lead;
                let lead = if now > needed_at { lead + lead / 4 } else { lead - lead / 16 };
                self.extra_lead = lead.clamp(SHORTEST_LEAD, LONGEST_LEAD) - SHORTEST_LEAD;
            }
            if !goes_on && turn.lapses_at.is_some() {
                seat.missed_at = Some(now);
            }
        }
        if let Some(booked) = self.booked.take_if(|booked| booked.is_due) {
            // Without arrears, which differ from card to card.
            let length = self.purses[booked.seat].turn_length() + self.seats[booked.seat].queued(now);
            return self.start(booked.seat, length, now);
        }
        let next = self.next_holder(now);
        // Others use the time before a booked turn.
        let room = self.booked.map_or(Nanos::MAX, |booked| booked.at.saturating_sub(now));
        let starts = |&seat: &usize| {
            let cuts_in = self.seats[seat].is_rested || self.has_started(seat);
            (cuts_in || self.free_at(seat, now).is_none())
                && room >= self.seats[seat].queued(now) + LIGHT_DEPTH / 2
        };
        match next {
            Some(seat) if starts(&seat) => return self.start(seat, room, now),
            None if goes_on => {}
            _ => self.turn = None,
        }
        None
    }

    fn start(&mut self, number: usize, room: Nanos, now: Nanos) -> Option<usize> {
        let has_started = self.has_started(number);
        let cuts_in = (self.seats[number].rank() == Rank::Rested || self.seats[number].has_cut_in)
            && self.free_at(number, now).is_some();
        let before =
            self.seats.iter().filter(|seat| seat.has_work(now)).filter_map(|seat| seat.seen.ends_at).max();
        let needed_at =
            before.filter(|_| self.seats[number].rank() == Rank::Ordinary && !self.seats[number].seen.busy);
        let (seat, purse) = (&mut self.seats[number], &self.purses[number]);
        let arrears = (purse.credit.max(0) as Nanos).min(LONGEST_TURN);
        if !has_started {
            seat.allowance =
                purse.turn_length().max(arrears).min(room.saturating_sub(seat.queued(now))) as i64;
        }
        seat.depth = DEPTH.max(arrears);
        let lapses_at = (!seat.has_work(now)).then_some(now + ABSENCE);
        self.turn =
            Some(Turn { seat: number, rank: seat.rank(), until: now + TURN.min(room), lapses_at, needed_at });
        (seat.is_rested, seat.has_cut_in) = (false, cuts_in);
        Some(number)
    }

    pub(super) fn turn_deadline(&self, now: Nanos) -> Option<Nanos> {
        let of_turn = match self.turn {
            Some(turn) if self.seats[turn.seat].allowance <= 0 => Some(now),
            Some(turn) => {
                let seat = &self.seats[turn.seat];
                turn.lapses_at.or(seat.dry_at().map(|dry_at| dry_at.min(turn.until)))
            }
            None => self.most_deserving(now).and_then(|next| self.free_at(next, now)),
        };
        let of_booking = self.booked.map(|booked| booked.at.max(self.free_at(booked.seat, now).unwrap_or(0)));
        of_turn.into_iter().chain(of_booking.filter(|&at| at > now)).min()
    }
}
